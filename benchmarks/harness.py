"""Runs a workload's candidates in turn and reports medians from that one run."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

ROUND_COUNT = 7
MAX_SECONDS_PER_CANDIDATE = 3
OPENBLAS_SPIN_SECONDS = 0.12
"""OpenBLAS's threads busy-wait after a call, which would slow the next candidate."""


@dataclass
class Candidate:
    function: Callable
    arguments: tuple = ()

    def run(self) -> Any:
        return jax.block_until_ready(self.function(*self.arguments))

    def measure_seconds(self) -> float:
        start = time.perf_counter()
        self.run()
        return time.perf_counter() - start

    def get_temporary_bytes(self) -> int | None:
        if not hasattr(self.function, "lower"):
            return None
        return self.function.lower(*self.arguments).compile().memory_analysis().temp_size_in_bytes


def jit_candidate(function: Callable, *arguments: Any) -> Candidate:
    return Candidate(jax.jit(function), jax.block_until_ready(jax.device_put(arguments)))


@dataclass
class Workload:
    subject: Candidate
    """The conjax implementation."""
    peers: dict[str, Candidate]
    expected: tuple[np.ndarray, ...]
    """The leading entries of each result, from a float64 QR or another accurate method."""
    inputs: tuple = ()
    flops: float = 0
    timed_fractions: dict[str, float] = field(default_factory=dict)
    """For a peer that is too slow for the whole workload, the fraction that it is timed on."""


@dataclass
class Measurement:
    seconds: float
    first_call_seconds: float
    error: float


def _compute_max_error(results: tuple, expected_results: tuple[np.ndarray, ...]) -> float:
    """Returns the largest relative error over `results`, with each leading entry as a vector."""
    errors = []
    for actual, expected in zip(results, expected_results, strict=False):
        actual = actual[: len(expected)]
        actual = np.asarray(actual.cpu() if hasattr(actual, "cpu") else actual, float)
        expected = expected[: len(actual)].reshape(len(actual), -1)
        distance = np.linalg.norm(actual.reshape(expected.shape) - expected, axis=1)
        errors.append(np.max(distance / np.linalg.norm(expected, axis=1)))
    return float(np.max(errors)) if errors else np.nan


def measure_workload(workload: Workload) -> dict[str, Measurement]:
    candidates = {"conjax": workload.subject, **workload.peers}
    is_on_cpu = jax.default_backend() == "cpu"
    if not is_on_cpu:
        candidates.pop("NumPy", None)
    first_call_seconds = {
        name: candidate.measure_seconds() for name, candidate in candidates.items()
    }
    durations = {name: [] for name in candidates}
    for _ in range(ROUND_COUNT):
        for name, candidate in candidates.items():
            if sum(durations[name]) > MAX_SECONDS_PER_CANDIDATE:
                continue
            time.sleep(OPENBLAS_SPIN_SECONDS * is_on_cpu)
            durations[name].append(candidate.measure_seconds())
            repeat_count = (
                0 if durations[name][-1] > 0.2 else 100 if durations[name][-1] < 1e-3 else 3
            )
            durations[name] += [candidate.measure_seconds() for _ in range(repeat_count)]
    return {
        name: Measurement(
            float(np.median(durations[name])) / workload.timed_fractions.get(name, 1),
            first_call_seconds[name],
            _compute_max_error(candidate.run(), workload.expected) if workload.expected else 0,
        )
        for name, candidate in candidates.items()
    }


def measure_floor_seconds(workload: Workload, dtype: str) -> float:
    """Returns the time to read the input, or to do the flops at a matmul's rate if longer."""
    square_matrix = np.ones((1024, 1024), dtype)
    read = jit_candidate(
        lambda *arrays: [array.ravel().sum() for array in arrays], *workload.inputs
    )
    product = jit_candidate(
        lambda matrix: jax.numpy.matmul(matrix, matrix, precision="highest"), square_matrix
    )
    read_seconds = min(read.measure_seconds() for _ in range(6))
    product_seconds = min(product.measure_seconds() for _ in range(6))
    return max(read_seconds, workload.flops * product_seconds / (2 * 1024**3))
