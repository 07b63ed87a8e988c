"""Autoregressive noise."""

import jax
import numpy as np
import pytest

import conjax as cx
from tests import oracle, problems
from tests.oracle import assert_close, assert_posterior_close


@pytest.mark.slow_cases("float64-2", "float32-*")
@pytest.mark.parametrize("order", [1, 2])
def test_ar_coefficients_for_each_response_match_the_oracle(dtype, order):
    rng = np.random.default_rng(5)
    hyperparameters = problems.draw_prior(rng, 3)
    X, _ = problems.draw_gaussian_data(rng, 25, 3)
    X[:, 0] = 1
    Y = rng.normal(size=(25, 9))
    phi = rng.uniform(-0.45, 0.45, (9, order))
    phi[0] = [0.95, 0][:order]
    phi[1, 0] = 2
    Y[7, 2] = np.nan

    def fit_response(y, phi):
        return cx.update(cx.NormalGamma(*hyperparameters), X, y, cx.AR(phi))

    states = jax.vmap(fit_response, (1, 0))(Y, phi)
    np.testing.assert_array_equal(np.flatnonzero(~states.ok), [1, 2])
    valid = [0, *range(3, 9)]
    for j in valid:
        V = oracle.compute_ar_correlation(phi[j], 25)
        assert_posterior_close(
            states[j], oracle.compute_posterior(hyperparameters, (X, Y[:, j], V)), dtype
        )
    compute_gradient = jax.grad(lambda phi, y: fit_response(y, phi).log_evidence)
    gradients = np.asarray(jax.vmap(compute_gradient, (0, 1))(phi, Y))
    for j in valid:
        assert_close(gradients[j], compute_gradient(phi[j], Y[:, j]), dtype)


@pytest.mark.slow_cases("shard_map")
@pytest.mark.parametrize("transform", ["jit", "shard_map"])
def test_many_ar_responses_are_fitted_in_bounded_memory(transform, on_cpu):
    rng = np.random.default_rng(6)
    X = rng.normal(size=(200, 2))
    Y = rng.normal(size=(200, 30_002))
    phi = rng.random(30_002) / 2
    prior = cx.NormalGamma(*problems.UNIT_PRIOR)
    specs = (jax.P(None, "voxels"), jax.P("voxels"))
    compute_means = jax.vmap(lambda y, phi: cx.update(prior, X, y, cx.AR(phi)).mean, (1, 0))
    if transform == "shard_map":
        mesh = jax.make_mesh(
            (2,), ("voxels",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
        )
        compute_means = jax.shard_map(compute_means, mesh=mesh, in_specs=specs, out_specs=specs[1])
    compiled = jax.jit(compute_means).lower(Y, phi).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < Y.nbytes / 2

    def multiply_by_precision(columns):
        """XᵀP columns for each φ. P is tridiagonal: (I − φ·adjacent + φ²·interior) / (1 − φ²)."""
        adjacent = X[1:].T @ columns[:-1] + X[:-1].T @ columns[1:]
        interior = X[1:-1].T @ columns[1:-1]
        return ((X.T @ columns - phi * adjacent + phi**2 * interior) / (1 - phi**2)).T

    precisions = np.stack([multiply_by_precision(X[:, [i]]) for i in range(2)], -1) + np.eye(2)
    expected = np.linalg.solve(precisions, multiply_by_precision(Y)[..., None])[..., 0]
    oracle.assert_each_close(compiled(Y, phi), expected)


def test_ar_takes_linear_memory():
    n, phi = 300_000, 0.8
    X, y = problems.draw_gaussian_data(np.random.default_rng(4), n, 2)
    rows = np.c_[X, y]
    whitened = np.r_[rows[:1], (rows[1:] - phi * rows[:-1]) / np.sqrt(1 - phi**2)]
    expected = np.linalg.lstsq(whitened[:, :2], whitened[:, 2])[0]
    for mask in (None, np.ones(n, bool)):
        assert_close(cx.update(cx.flat_prior(2), X, y, cx.AR(phi), mask).mean, expected)


@pytest.mark.parametrize("coefficients", [1.0, [-1.01], [0.6, 0.6], [np.nan], [[0.1], [2.0]]])
def test_ar_must_be_stationary(coefficients):
    with pytest.raises(ValueError, match="must be stationary"):
        cx.AR(coefficients)
