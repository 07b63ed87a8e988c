"""Tests, sanitises and benchmarks conjax on an NVIDIA GPU. It needs none of the CPU-only peers."""

import argparse
import os
import subprocess
import sys

from conjax._kernels.lowering import CUDA_VARIABLE

from . import core
from .table import print_table

PYTEST = [sys.executable, "-m", "pytest", "-q"]
KERNEL_TESTS = ["tests/kernels/test_contract.py", "-k", "cuda"]
CORE_TESTS = ["tests/core", "tests/inference", "tests/groups", "tests/noise"]
SANITIZER_TOOLS = ["memcheck", "racecheck", "synccheck"]
WORKLOADS = [
    "tiny",
    "small",
    "weights",
    "scan",
    "gradient",
    "medium",
    "large",
    "tall",
    "shared",
    "minibatch",
    "full-card",
]


def run_tests() -> None:
    subprocess.run([*PYTEST, *KERNEL_TESTS], check=True)
    subprocess.run([*PYTEST, *CORE_TESTS], check=True)


def run_sanitizer() -> None:
    for tool in SANITIZER_TOOLS:
        # Checks only conjax's kernels. The platform allocator gives each buffer its own bounds.
        options = [f"--tool={tool}", "--error-exitcode=1", "--kernel-name=kns=conjax"]
        environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
        tests = ["-n", "0", "tests/kernels/test_contract.py", "-k", "cuda and shapes and float64"]
        subprocess.run(
            ["compute-sanitizer", *options, *PYTEST, *tests], env=environment, check=True
        )


def run_benchmarks() -> None:
    workloads = {name: core.WORKLOADS[name] for name in WORKLOADS}
    print_table(workloads, ["float64", "float32"], "realistic")


def main() -> None:
    steps = {"test": run_tests, "sanitize": run_sanitizer, "benchmark": run_benchmarks}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--step", choices=steps, help="run this step alone")
    options = parser.parse_args()
    if "full-card" not in core.WORKLOADS:
        sys.exit('JAX finds no GPU. Install its CUDA plugin, as with `pip install "jax[cuda13]"`.')
    os.environ[CUDA_VARIABLE] = "1"
    for name in [options.step] if options.step else steps:
        steps[name]()


if __name__ == "__main__":
    main()
