"""Measures workloads and prints them as a Markdown table."""

import itertools
import platform
from collections.abc import Callable

import jax

from .harness import Workload, measure_floor_seconds, measure_workload

COLUMNS = "Workload|dtype|ms|Peers, ms|Ratio|Error|Peer's error|First call, s|Temp, MB|× floor"


def measure_row(name: str, workload: Workload, dtype: str) -> str:
    peers = measure_workload(workload)
    subject = peers.pop("conjax")
    fastest_peer = min(peers.values(), key=lambda peer: peer.seconds)
    temporary_size = workload.subject.get_temporary_bytes()
    cells = [
        f"{subject.seconds * 1e3:.4g}",
        ", ".join(f"{peer} {measured.seconds * 1e3:.4g}" for peer, measured in peers.items()),
        f"**{fastest_peer.seconds / subject.seconds:.2f}**",
        f"{subject.error:.0e}" if workload.expected else "",
        f"{fastest_peer.error:.0e}" if workload.expected and fastest_peer.error >= 0 else "",
        f"{subject.first_call_seconds:.1f}",
        "" if temporary_size is None else f"{temporary_size / 1e6:.0f}",
        f"{subject.seconds / measure_floor_seconds(workload, dtype):.1f}"
        if workload.inputs
        else "",
    ]
    return "| " + " | ".join([name, dtype, *cells]) + " |"


def print_table(workloads: dict[str, Callable], dtypes: list[str], kind: str) -> None:
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {platform.machine()}\n")
    print("| " + COLUMNS.replace("|", " | ") + " |\n" + "|---" * (COLUMNS.count("|") + 1) + "|")
    for name, dtype in itertools.product(workloads, dtypes):
        jax.clear_caches()
        with jax.enable_x64(dtype == "float64"):
            print(measure_row(name, workloads[name](kind, dtype), dtype), flush=True)
