"""`compute_log_evidence` with fewer rows than coefficients."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import conjax as cx
from tests import oracle, problems
from tests.derivatives import assert_derivatives_match_differences
from tests.oracle import assert_close

N = 6
P = 11


def draw_problem(seed=0):
    """Uncentred columns, and prior precisions from vague to narrow."""
    rng = np.random.default_rng(seed)
    X, y = problems.draw_correlated_data(rng, N, P)
    precision = rng.permutation(np.logspace(-10, 4, P))
    return [np.float32(array).astype(float) for array in (X, y, rng.normal(size=P), precision)]


@pytest.mark.parametrize("is_argument", [False, True], ids=["diagonal", "dense"])
def test_the_evidence_matches_the_oracle(dtype, is_argument):
    X, y, mean, precision = draw_problem()
    Y = np.c_[y, y[::-1]]
    mask = np.arange(N) != 2
    weights = np.arange(1.0, N + 1)
    arrays = X.astype(dtype), np.where(mask[:, None], Y, np.nan).astype(dtype), weights, mask
    prior = cx.NormalGamma(mean, precision, 2.0, 0.5)
    compute = jax.jit(cx.compute_log_evidence) if is_argument else cx.compute_log_evidence
    actual = compute(prior, *jax.device_put(arrays, jax.devices()[0]))
    assert actual.dtype == dtype
    for evidence, response in zip(actual, Y.T, strict=True):
        data = X[mask], response[mask], np.diag(1 / weights[mask])
        expected = oracle.compute_posterior((mean, precision, 2.0, 0.5), data)
        assert_close(evidence, expected.log_evidence, dtype)


def test_flat_coefficients_have_a_restricted_evidence():
    X, y, mean, precision = draw_problem(1)

    @jax.jit
    @jax.vmap
    def compute(precision):
        prior = cx.NormalGamma(mean, precision, 2.0, 0.5)
        noise = cx.AR(0.5)
        return (
            cx.compute_log_evidence(prior, X, y, noise, restricted=True),
            cx.update(prior, X, y, noise).restricted_log_evidence,
        )

    flat_counts = np.array([0, 2, N, N + 1])
    actual, expected = compute(np.where(np.arange(P) < flat_counts[:, None], 0, precision))
    assert np.isnan(actual[-1]) and np.isfinite(actual[:-1]).all()
    np.testing.assert_allclose(actual, expected, rtol=1e-10)


@pytest.mark.slow
def test_posteriors_batches_and_other_priors_give_the_evidence_of_update():
    X, y, mean, precision = draw_problem(2)
    prior = cx.NormalGamma(mean, precision, 2.0, 0.5)
    posteriors = jax.vmap(lambda y: cx.update(prior, X[:3], y))(np.stack([y[:3], -y[:3]]))
    known = cx.NormalGamma.from_known_variance(mean, precision, 0.3)
    improper = cx.NormalGamma(mean, np.r_[0, precision[1:]], 2.0, 0.5)
    for state, rows in [(posteriors, 3), (known, 3), (improper, 3), (prior, 0)]:
        data = jax.device_put((X[N - rows :], y[N - rows :]), jax.devices()[0])
        expected = cx.update(state, *data).log_evidence
        np.testing.assert_allclose(cx.compute_log_evidence(state, *data), expected, rtol=1e-10)
    tall = np.tile(X, (2, 1)), np.tile(y, 2)
    assert_close(cx.compute_log_evidence(prior, *tall), cx.update(prior, *tall).log_evidence)


@pytest.mark.slow
def test_derivatives_match_finite_differences(second_order):
    rng = np.random.default_rng(3)
    is_flat = np.arange(5) == 1

    def compute(X, y, mean, log_precision, b):
        prior = cx.NormalGamma(mean, jnp.where(is_flat, 0, jnp.exp(log_precision)), 2.0, b)
        return cx.compute_log_evidence(prior, X, y, restricted=True)

    point = *problems.draw_gaussian_data(rng, 3, 5), *rng.normal(size=(2, 5)), 0.7
    assert_derivatives_match_differences(compute, point, second_order=second_order)


@pytest.mark.slow
def test_float32_gradients_are_accurate_and_free_of_another_models_nan(float32):
    X, y, mean, precision = draw_problem()
    precision = np.clip(precision, 1e-3, None)

    def compute(log_precision, Xs, function):
        prior = cx.NormalGamma(mean, jnp.exp(log_precision), 2.0, 0.5)
        return jax.vmap(lambda X: function(prior, X, y))(Xs)[0]

    gradient = jax.jit(jax.grad(compute), static_argnums=2)
    arguments = np.log(precision), np.stack([X, np.nan * X])
    actual = gradient(*arguments, cx.compute_log_evidence)
    with jax.enable_x64():
        expected = gradient(*arguments, lambda *data: cx.update(*data).log_evidence)
    assert_close(actual, expected, "float32")


def test_the_gradient_forms_nothing_square_in_p(float32):
    p = 307

    def compute(precision, X, y):
        return cx.compute_log_evidence(cx.NormalGamma(np.zeros(p), precision, 1.0, 1.0), X, y)

    gradient = jax.jit(jax.value_and_grad(compute, (0, 1)))
    program = gradient.lower(np.ones(p), np.ones((4, p)), np.ones(4)).as_text()
    assert f"4x{p}x" in program and not re.search(f"{p}x{p}x|{p * p}x", program)
