import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import conjax as cx
from tests import oracle, problems
from tests.derivatives import assert_derivatives_match_differences
from tests.oracle import assert_close


@pytest.mark.slow_cases("float32-*")
@pytest.mark.parametrize("kind", ["OLS", "WLS", "GLS"])
def test_flat_prior_equals_statsmodels(dtype, kind):
    rng = np.random.default_rng(0)
    X, y, new_rows = rng.normal(size=(25, 5)), rng.normal(size=25), rng.normal(size=(6, 5))
    weights = rng.uniform(0.5, 2, 25)
    V = problems.draw_positive_definite(rng, 25)
    P, model = {
        "OLS": (None, sm.OLS(y, X)),
        "WLS": (weights, sm.WLS(y, X, weights)),
        "GLS": (cx.Covariance(V), sm.GLS(y, X, V)),
    }[kind]
    state = cx.update(cx.flat_prior(5), X, y, P)
    fit = model.fit()
    assert_close(np.transpose(cx.coefficients(state).interval(0.9)), fit.conf_int(0.1), dtype)
    assert_close(
        np.transpose(cx.contrast(state, new_rows).interval(0.9)),
        fit.t_test(new_rows).conf_int(0.1),
        dtype,
    )
    assert_close(cx.contrast(state, new_rows[0]).loc, new_rows[0] @ fit.params, dtype)
    prediction = fit.get_prediction(new_rows, weights=weights[:6])
    for noise in (False, True):
        actual = cx.predict(state, new_rows, weights[:6], noise=noise).interval(0.9)
        assert_close(np.transpose(actual), prediction.conf_int(obs=noise, alpha=0.1), dtype)
    for rank in range(1, 6):
        expected = 1 - fit.f_test(new_rows[:rank]).pvalue
        np.testing.assert_allclose(
            cx.credibility(state, new_rows[:rank]), expected, atol=oracle.TOLERANCE[dtype]
        )


def test_scales_and_samples_of_a_wide_state_match_its_precision():
    rng = np.random.default_rng(6)
    p = 14
    mean, precision, a, b = problems.draw_prior(rng, p)
    state = cx.NormalGamma(mean, precision, a, b)
    rows = rng.normal(size=(3, p))
    variances = np.diag(rows @ np.linalg.solve(precision, rows.T))
    assert_close(cx.contrast(state, rows).scale ** 2, b / a * variances, "float64")
    assert_close(cx.predict(state, rows).scale ** 2, b / a * (1 + variances), "float64")
    beta, tau = cx.sample(state, jax.random.key(0), (100_000,))
    whitened = (beta - mean[None]) * np.sqrt(tau)[:, None] @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(p), atol=0.02)


def test_a_prediction_has_the_known_mean_and_variance(dtype):
    state = cx.update(cx.NormalGamma(*problems.UNIT_PRIOR), problems.X_SMALL, problems.Y_SMALL)
    prediction = cx.predict(state, [1, 3])
    assert prediction.df == 5
    assert_close([prediction.mean, prediction.std**2], [4.6, 923 / 225], dtype)


def compute_inferences(state, rows, beta, tau):
    distributions = cx.coefficients(state), cx.contrast(state, rows), cx.noise_variance(state)
    return (
        *(distribution.interval(0.8)[1] for distribution in distributions),
        cx.credibility(state, rows),
        cx.log_prob(state, beta, tau),
        cx.kl_divergence(state, cx.NormalGamma(jnp.zeros(3), 1, 2, 1)),
    )


@pytest.mark.slow
def test_batches_and_responses_equal_single_models(dtype):
    rng = np.random.default_rng(1)
    prior = cx.NormalGamma(*problems.draw_prior(rng, 3))
    rows = rng.normal(size=(2, 3))
    Xs, Ys = rng.normal(size=(5, 9, 3)), rng.normal(size=(5, 9, 4))
    masks = np.arange(9)[None] < np.arange(5, 10)[:, None]
    states = jax.vmap(lambda X, Y, mask: cx.update(prior, X, Y, mask=mask))(Xs, Ys, masks)
    beta, tau = cx.sample(states, jax.random.key(0))
    vmapped = jax.jit(jax.vmap(compute_inferences, (0, None, 0, 0)))
    results = jax.device_get(
        [read(states, rows, beta, tau) for read in (compute_inferences, vmapped)]
    )
    probabilities = np.asarray(cx.predict(states, rows).cdf(0.0))
    for i, j in np.ndindex(5, 4):
        state = cx.update(prior, Xs[i], Ys[i, :, j], mask=masks[i])
        expected = compute_inferences(state, rows, beta[i, j], tau[i, j])
        for result in results:
            for batched, single in zip(result, expected, strict=True):
                assert_close(batched[i, j], single, dtype)
        assert_close(probabilities[i, :, j], cx.predict(state, rows).cdf(0.0), dtype)


@pytest.mark.slow
def test_derivatives_match_finite_differences():
    rng = np.random.default_rng(2)

    def reduce_to_scalar(X, y, rows, beta):
        state = cx.update(cx.NormalGamma(jnp.ones(3), 1, 2, 1), X, y)
        more = cx.predict(state, rows).log_prob(1.0), *cx.sample(state, jax.random.key(0), (2,))
        zellner = cx.update(cx.g_prior(X, 5, intercept=True), X, y).restricted_log_evidence
        return zellner + sum(map(jnp.sum, compute_inferences(state, rows, beta, 0.7) + more))

    point = *problems.draw_gaussian_data(rng, 8, 3), rng.normal(size=(3, 3)), rng.normal(size=3)
    assert_derivatives_match_differences(reduce_to_scalar, point, second_order=False)


@pytest.mark.slow_cases("float64")
def test_intervals_cover_at_their_level(dtype):
    rng = np.random.default_rng(4)
    models = 20_000
    level = 0.9
    mean, precision, a, b = problems.draw_prior(rng, 3)
    tau = rng.gamma(a, 1 / b, models)
    beta = (
        mean
        + rng.multivariate_normal(np.zeros(3), np.linalg.inv(precision), models)
        / tau[:, None] ** 0.5
    )
    X = rng.normal(size=(7, 3))
    Y = X @ beta.T + rng.normal(size=(7, models)) / tau**0.5
    state = cx.update(cx.NormalGamma(mean, precision, a, b), X[:6], Y[:6])
    for distribution, truth in [
        (cx.coefficients(state), beta),
        (cx.predict(state, X[6]), Y[6]),
        (cx.noise_variance(state), 1 / tau),
    ]:
        lower, upper = distribution.interval(level)
        coverage = np.mean((lower < truth) & (truth < upper), axis=0)
        np.testing.assert_allclose(coverage, level, atol=4 * np.sqrt(level * (1 - level) / models))


def test_improper_states_give_nan():
    state = cx.update(cx.flat_prior(3), np.eye(3)[:2], np.ones(2))
    values = (
        *compute_inferences(state, np.eye(3), np.ones(3), 1.0),
        *cx.sample(state, jax.random.key(0)),
    )
    assert all(np.isnan(value).all() for value in (*values, cx.predict(state, np.eye(3)).mean))


def test_zero_rows_give_empty_results():
    state = cx.NormalGamma(*problems.UNIT_PRIOR)
    X = np.zeros((0, 2))
    results = cx.predict(state, X).interval()[0], cx.contrast(state, X).std, cx.loo(state, X, [])
    assert [result.shape for result in results] == [(0,)] * 3


def test_a_degenerate_row_does_not_affect_the_gradients_of_other_rows():
    rows = np.array([[0.0, 0], [1, 1]])

    def reduce_to_scalar(scale):
        state = cx.NormalGamma(jnp.zeros(2), scale, 2, 1)
        distributions = cx.predict(state, rows, noise=False), cx.predict(state, rows, [0, 1])
        stds = [distribution.std[1] for distribution in (*distributions, cx.contrast(state, rows))]
        return sum(stds) + cx.credibility(state, np.eye(2))

    assert_derivatives_match_differences(reduce_to_scalar, (1.0,), second_order=False)


def test_invalid_arguments_raise():
    state = cx.NormalGamma(*problems.UNIT_PRIOR)
    for call, message in [
        (lambda: cx.contrast(state, [1, 0, 0]), r"c must have shape \(2,\)"),
        (lambda: cx.predict(state, np.ones((4, 3))), "X must have shape"),
        (lambda: cx.predict(state, np.ones((4, 2)), cx.AR(0.5)), "independent noise"),
        (lambda: cx.credibility(state, [[1, 2], [2, 4]]), "independent"),
        (lambda: cx.log_prob(state, np.ones(3), 1), "beta must have shape"),
        (lambda: cx.kl_divergence(state, cx.flat_prior(3)), "q has 2 coefficients"),
        (lambda: cx.g_prior(np.ones((3, 2)), 0), "g must be positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert np.isnan(jax.jit(cx.credibility)(state, jnp.array([[1.0, 2], [2, 4]])))


def test_gse5859_has_the_published_count_of_significant_genes(dtype, reference_data):
    expression = np.load(reference_data / "gse5859_expression.npy")
    group = pd.read_csv(reference_data / "gse5859_samples.csv")["group"]
    state = cx.update(cx.flat_prior(2), sm.add_constant(group), expression.T)
    lower, upper = cx.contrast(state, [0, 1]).interval(0.95)
    assert np.sum((lower > 0) | (upper < 0)) == np.sum(cx.credibility(state, [0, 1]) > 0.95) == 1383
