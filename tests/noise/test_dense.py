"""Dense noise covariances."""

import jax
import numpy as np

import conjax as cx
from tests import oracle


def test_many_designs_are_whitened_in_bounded_memory(on_cpu):
    rng = np.random.default_rng(7)
    V = oracle.compute_ar_correlation([0.7], 50)
    X = rng.normal(size=(40_001, 50, 2))
    y = rng.normal(size=(40_001, 50))
    intercept = np.ones((50, 1))

    def compute_mean(X, y):
        return cx.update(cx.flat_prior(2), X, y, cx.Covariance(V), nuisance=intercept).mean

    compiled = jax.jit(jax.vmap(compute_mean)).lower(X, y).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < X.nbytes
    designs = np.dstack([X, np.broadcast_to(intercept, (len(X), 50, 1))])
    weighted = designs.mT @ np.linalg.inv(V)
    expected = np.linalg.solve(weighted @ designs, weighted @ y[..., None])[:, :2, 0]
    oracle.assert_each_close(compiled(X, y), expected)
