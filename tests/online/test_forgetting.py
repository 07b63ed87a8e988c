"""Exponential forgetting."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import gammaln

import conjax as cx
from tests import oracle, problems
from tests.derivatives import assert_derivatives_match_differences
from tests.oracle import assert_close, assert_posterior_close


def scan_with_forgetting(prior, factor, X, y):
    def step(state, row):
        return cx.update(cx.forget(state, factor, prior), *row), None

    return jax.lax.scan(step, prior, (X[:, None], y[:, None]))[0]


@pytest.mark.parametrize("is_flat", [False, True])
def test_forgetting_weights_old_rows(dtype, is_flat):
    rng = np.random.default_rng(4)
    hyperparameters = oracle.build_flat_prior(3) if is_flat else problems.draw_prior(rng, 3)
    X, y = problems.draw_gaussian_data(rng, 30, 3)
    prior = cx.NormalGamma(*hyperparameters)
    weights = 0.9 ** np.arange(30)[::-1]
    states = jax.vmap(lambda factor: scan_with_forgetting(prior, factor, X, y))(jnp.array([0.9, 1]))
    expected = oracle.compute_posterior(hyperparameters, (X, y, np.diag(1 / weights)))
    expected.a = hyperparameters[2] + weights.sum() / 2
    assert_posterior_close(states[0], expected, dtype, evidence=None)
    assert_posterior_close(
        states[1], cx.update(prior, X, y), dtype, evidence="restricted_log_evidence"
    )
    assert np.isnan(states.log_evidence).all() == is_flat
    forgotten = cx.forget(states, 0.5, prior)
    assert_close(forgotten.restricted_log_evidence, states.restricted_log_evidence, dtype)


def test_forgetting_does_not_discount_the_prior(float32):
    prior = cx.NormalGamma(*problems.UNIT_PRIOR)
    steps = 200_000
    state = scan_with_forgetting(
        prior, 0.9, jnp.tile(jnp.array([1.0, 0]), (steps, 1)), jnp.ones(steps)
    )
    assert_close(state.mean, [10 / 11, 0], "float32")
    assert_close(state.precision, [[11, 0], [0, 1]], "float32")
    step_evidence = cx.log_predictive(cx.forget(state, 0.9, prior), [[1, 0]], [1])
    np.testing.assert_allclose(state.log_evidence, steps * step_evidence, rtol=1e-3)


@pytest.mark.slow_cases("1")
@pytest.mark.parametrize("factor", [1, 1 - 2.0**-17])
def test_slow_forgetting_does_not_drift(float32, factor):
    X, y = problems.draw_gaussian_data(np.random.default_rng(6), 300_000, 2)
    state = scan_with_forgetting(cx.NormalGamma(np.zeros(2), 1, 2.0**23, 1), factor, X, y)
    weights = factor ** np.arange(len(y))[::-1]
    precision = X.T @ (weights[:, None] * X) + np.eye(2)
    mean = np.linalg.solve(precision, X.T @ (weights * y))
    assert_close(state.precision, precision, "float32")
    assert_close(state.mean, mean, "float32")
    assert_close(state.b, 1 + (weights @ (y - X @ mean) ** 2 + mean @ mean) / 2, "float32")
    np.testing.assert_allclose(state.a - 2.0**23, weights.sum() / 2, atol=1)


def test_an_invalid_factor_raises_or_gives_nan():
    prior = cx.NormalGamma(*problems.UNIT_PRIOR)
    with pytest.raises(ValueError, match="between 0 and 1"):
        cx.forget(prior, 1.5, prior)
    assert np.isnan(jax.jit(cx.forget)(prior, 1.5, prior).mean).all()


@pytest.mark.slow
def test_derivatives_of_forget_and_rolling_match_finite_differences(second_order):
    def compute_evidence(X, y, factor, scale):
        prior = cx.NormalGamma(jnp.ones(2), scale, 2, 1)
        return (
            scan_with_forgetting(prior, factor, X, y).log_evidence
            + cx.rolling(prior, X, y, 3).b.sum()
        )

    assert_derivatives_match_differences(
        compute_evidence,
        (*problems.draw_gaussian_data(np.random.default_rng(5), 7, 2), 0.8, 1.5),
        second_order=second_order,
    )


@pytest.mark.slow
def test_evidence_through_forgetting_before_the_coefficients_are_identified(second_order):
    """A column that starts as a multiple of the intercept is as good as one that starts at 0."""
    X, y = problems.draw_gaussian_data(np.random.default_rng(0), 30, 3)
    X[:, 0], X[:12, 1] = 1, 0

    def compute_evidence(factor, X):
        return scan_with_forgetting(cx.flat_prior(3), factor, X, y).restricted_log_evidence

    compute_value_and_gradient = jax.jit(
        jax.value_and_grad(jax.grad(compute_evidence) if second_order else compute_evidence)
    )
    shifted = X + np.array([0, 0.3, 0])
    (low, _), (high, _), (value, _) = (
        compute_value_and_gradient(0.9 + step, X) for step in (-1e-5, 1e-5, 0)
    )
    np.testing.assert_allclose(
        compute_value_and_gradient(0.9, shifted), [value, (high - low) / 2e-5], rtol=1e-6
    )
    if not second_order:
        root = np.linalg.qr(np.c_[X, y], mode="r")
        reml = gammaln(13.5) - 13.5 * np.log(root[3, 3] ** 2 / 2) - 15 * np.log(2 * np.pi)
        assert_close(
            compute_value_and_gradient(1.0, shifted)[0], reml - np.log(abs(np.diag(root)[:3])).sum()
        )


@pytest.mark.slow
def test_checkpoints_bound_the_memory_of_a_long_scan():
    X, y = problems.draw_gaussian_data(np.random.default_rng(6), 1, 3, (40, 40))

    def compute_evidence(factor, wrap):
        prior = cx.NormalGamma(jnp.zeros(3), 1, 1, 1)

        def step(state, row):
            return cx.update(cx.forget(state, factor, prior), *row), None

        return jax.lax.scan(
            wrap(lambda state, rows: jax.lax.scan(step, state, rows)), prior, (X, y)
        )[0].log_evidence

    plain, checkpointed = (
        jax.jit(jax.grad(compute_evidence), static_argnums=1).lower(0.9, wrap).compile()
        for wrap in (lambda function: function, jax.checkpoint)
    )
    assert_close(checkpointed(0.9), plain(0.9))
    assert (
        10 * checkpointed.memory_analysis().temp_size_in_bytes
        < plain.memory_analysis().temp_size_in_bytes
    )
