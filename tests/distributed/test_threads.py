"""Batched LAPACK calls that run concurrently must not exhaust XLA's thread pool and deadlock."""

import subprocess
import sys

import pytest

CONCURRENT_FITS_SCRIPT = """
import os
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import jax, numpy as np, conjax as cx

prior = cx.NormalGamma(np.zeros(22), 1, 1, 1)
designs = [np.random.default_rng(0).normal(size=(60 + i, 40, 22)) for i in range(3)]
fit = jax.vmap(lambda X: cx.update(prior, X, X[:, 0] ** 2).std)
fit_all = jax.jit(lambda designs: [fit(X) for X in designs])

def compute_expected_std(X):
    y = X[..., :1] ** 2
    inverse = np.linalg.inv(X.mT @ X + np.eye(22))
    b = 1 + (y.mT @ y - y.mT @ X @ inverse @ X.mT @ y)[:, 0] / 2
    return np.sqrt(np.diagonal(inverse, 0, 1, 2) * b / 20)

expected = np.concatenate([compute_expected_std(X) for X in designs])
print(all(np.allclose(np.concatenate(fit_all(designs)), expected, 2e-5) for _ in range(1000)))
"""


@pytest.mark.slow
def test_independent_fits_in_one_program_finish_on_two_threads():
    result = subprocess.run(
        [sys.executable, "-c", CONCURRENT_FITS_SCRIPT], capture_output=True, text=True, timeout=90
    )
    assert result.stdout.strip() == "True", result.stderr
