"""Prints a Markdown table with a row for each workload and dtype."""

import argparse
import functools

from . import core, dynamic, first_calls, front_ends, inference, scale, tuning, wide
from .table import print_table

WORKLOADS = core.WORKLOADS | inference.WORKLOADS | scale.WORKLOADS | tuning.WORKLOADS
WORKLOADS |= wide.WORKLOADS | dynamic.WORKLOADS | front_ends.WORKLOADS


def get_workload_builder(name: str):
    """Returns the builder for a key of `WORKLOADS`, or for a shape such as `1000x50x4`."""
    if name in WORKLOADS:
        return WORKLOADS[name]
    sizes = [int(size) for size in name.split("x")]
    builder = core.build_batch if len(sizes) == 3 else core.build_multi_response_batch
    return functools.partial(builder, *sizes)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    workload_help = f"any of {', '.join(WORKLOADS)}; or a shape, MODELSxNxP or MODELSxNxPxK"
    parser.add_argument("workloads", nargs="*", help=workload_help)
    parser.add_argument("--dtype", choices=["float64", "float32"])
    parser.add_argument("--data", choices=["white", "realistic"], default="realistic")
    parser.add_argument(
        "--first-calls", action="store_true", help="print only the table of first calls"
    )
    options = parser.parse_args()
    dtypes = [options.dtype] if options.dtype else ["float64", "float32"]

    if not options.first_calls:
        names = options.workloads or WORKLOADS
        print_table({name: get_workload_builder(name) for name in names}, dtypes, options.data)
        print()
    if options.first_calls or not options.workloads:
        first_calls.print_first_calls(options.workloads or list(first_calls.CALLS), dtypes)


main()
