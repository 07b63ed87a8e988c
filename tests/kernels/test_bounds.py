"""Generated code has no bounds checks, so these tests look for accesses outside a buffer."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import conjax as cx


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect and pthread barriers")
@pytest.mark.parametrize("backend", ["cpu2", "cpu4", "cpu8", "cuda"])
def test_kernels_stay_within_their_buffers(backend):
    command = [sys.executable, "-X", "faulthandler", "-m", "tests.kernels.bounds", backend]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("model_count", "n"), [(0, 5), (3, 0), (0, 0)])
def test_empty_arrays_reach_no_kernel(model_count, n):
    prior = cx.NormalGamma([1.0, 2], 1, 2, 3)

    def fit(X):
        state = cx.update(prior, X, X[:, 0])
        return state.log_evidence, (state.mean, cx.predict(state, X).std)

    X = np.ones((model_count, n, 2))
    gradient, (mean, std) = jax.jit(jax.vmap(jax.grad(fit, has_aux=True)))(X)
    np.testing.assert_array_equal(mean, np.tile([1.0, 2], (model_count, 1)))
    assert gradient.shape == X.shape and std.shape == (model_count, n)


@pytest.mark.parametrize("batch_shape", [(2, 0), (0, 2)])
def test_nested_batches_may_be_empty(batch_shape):
    fit = jax.vmap(jax.vmap(lambda X: cx.update(cx.flat_prior(3), X, X[:, 0]).mean))
    assert fit(np.ones((*batch_shape, 5, 3))).shape == (*batch_shape, 3)
