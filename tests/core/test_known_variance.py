"""`NormalGamma.from_known_variance`, against Gaussian conditioning in covariance form."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import conjax as cx
from tests import oracle, problems
from tests.compilations import jit_unoptimized
from tests.derivatives import assert_derivatives_match_differences
from tests.oracle import assert_close

rng = np.random.default_rng(0)
MEAN, PRECISION, _, _ = problems.draw_prior(rng, 3)
X, y = problems.draw_gaussian_data(rng, 8, 3)
WEIGHTS = rng.uniform(0.5, 2, 8)
VARIANCE = 0.7
build_prior = cx.NormalGamma.from_known_variance


def condition_gaussian(X, y, weights, variance=VARIANCE, precision=PRECISION):
    """The distribution of β given y, and log p(y)."""
    prior_covariance = variance * np.linalg.inv(precision)
    total = X @ prior_covariance @ X.T + np.diag(variance / weights)
    gain = np.linalg.solve(total, X @ prior_covariance).T
    posterior = stats.multivariate_normal(
        MEAN + gain @ (y - X @ MEAN), prior_covariance - gain @ X @ prior_covariance
    )
    return posterior, stats.multivariate_normal(X @ MEAN, total).logpdf(y)


def test_read_outs_are_normal(dtype):
    @jax.jit
    def read_state(X, y, weights):
        prior = build_prior(MEAN, PRECISION, VARIANCE)
        state = cx.update(prior, X, y, weights)
        noise = cx.noise_variance(state)
        return {
            "mean": state.mean,
            "covariance": state.covariance,
            "std": state.std,
            "evidence": state.log_evidence,
            "upper": cx.coefficients(state).interval(0.95)[1],
            "contrast": cx.contrast(state, X[0]).cdf(0.3),
            "prediction": cx.predict(state, X, weights).log_prob(y),
            "credibility": cx.credibility(state, np.eye(3)[1:]),
            "noise": jnp.array([noise.mean, noise.std, *noise.interval()]),
            "tau": cx.map_estimate(state, joint=True)[1],
            "density": cx.log_prob(state, MEAN, 1 / VARIANCE),
            "divergence": cx.kl_divergence(state, build_prior(MEAN, PRECISION, 2.0)),
        }, (state.ok, state.a, state.b, cx.log_prob(state, MEAN, 1.0))

    posterior, evidence = condition_gaussian(X, y, WEIGHTS)
    mean, covariance = posterior.mean, posterior.cov
    std = np.sqrt(np.diag(covariance))
    variances = np.diag(X @ covariance @ X.T)
    relative = PRECISION / 2 @ covariance
    distance = (mean - MEAN) @ PRECISION / 2 @ (mean - MEAN)
    expected = {
        "mean": mean,
        "covariance": covariance,
        "std": std,
        "evidence": evidence,
        "upper": stats.norm(mean, std).ppf(0.975),
        "contrast": stats.norm(X[0] @ mean, variances[0] ** 0.5).cdf(0.3),
        "prediction": stats.norm(X @ mean, np.sqrt(variances + VARIANCE / WEIGHTS)).logpdf(y),
        "credibility": stats.chi2(2).cdf(mean[1:] @ np.linalg.solve(covariance[1:, 1:], mean[1:])),
        "noise": [VARIANCE, 0, VARIANCE, VARIANCE],
        "tau": 1 / VARIANCE,
        "density": posterior.logpdf(MEAN),
        "divergence": (np.trace(relative) + distance - 3 - np.linalg.slogdet(relative)[1]) / 2,
    }
    actual, limits = read_state(X, y, WEIGHTS)
    for name, value in expected.items():
        assert actual[name].dtype == dtype
        assert_close(actual[name], value, dtype)
    assert limits == (True, np.inf, np.inf, -np.inf)


@pytest.mark.slow
def test_draws_have_the_posterior_moments():
    state = cx.update(build_prior(MEAN, PRECISION, VARIANCE), X, y, WEIGHTS)
    beta, tau = cx.sample(state, jax.random.key(0), (40_000,))
    posterior, _ = condition_gaussian(X, y, WEIGHTS)
    assert_close(tau, np.full(40_000, 1 / VARIANCE))
    whitened = (beta - posterior.mean[None]) @ np.linalg.cholesky(np.linalg.inv(posterior.cov))
    np.testing.assert_allclose(whitened.T @ whitened / len(beta), np.eye(3), atol=0.03)


@pytest.mark.slow
def test_held_out_densities_and_forgetting():
    @jit_unoptimized
    def evaluate(X, y):
        prior = build_prior(MEAN, PRECISION, VARIANCE)
        first = cx.update(prior, X[:4], y[:4])
        discounted = cx.forget(first, 0.6, prior)
        last = cx.update(discounted, X[4:], y[4:])
        return cx.loo(prior, X, y), last.mean, last.covariance, last.log_evidence

    densities, mean, covariance, evidence = evaluate(X, y)
    ones = np.ones(8)
    others = [
        condition_gaussian(np.delete(X, i, 0), np.delete(y, i), ones[1:])[1] for i in range(8)
    ]
    assert_close(densities, condition_gaussian(X, y, ones)[1] - np.array(others))
    weights = np.repeat([0.6, 1], 4)
    expected, joint = condition_gaussian(X, y, weights)
    assert_close(mean, expected.mean)
    assert_close(covariance, expected.cov)
    first, discounted = (condition_gaussian(X[:4], y[:4], w[:4])[1] for w in (ones, weights))
    assert_close(evidence, first + joint - discounted)


@pytest.mark.slow
def test_bayes_factors_between_kinds_of_noise():
    gamma_prior = MEAN, PRECISION, 2.5, 1.5

    @jit_unoptimized
    def compare(X, y):
        first = cx.update(build_prior(MEAN, PRECISION, VARIANCE), X, y)
        second = cx.update(build_prior(MEAN, 2 * PRECISION, 0.9), X, y)
        gamma = cx.update(cx.NormalGamma(*gamma_prior), X, y)
        pairs = (first, second), (first, gamma), (gamma, second)
        return jnp.array([cx.compare_evidence(*pair) for pair in pairs])

    first = condition_gaussian(X, y, np.ones(8))[1]
    second = condition_gaussian(X, y, np.ones(8), 0.9, 2 * PRECISION)[1]
    gamma = oracle.compute_posterior(gamma_prior, (X, y)).log_evidence
    assert_close(compare(X, y), [first - second, first - gamma, gamma - second])


@pytest.mark.slow
def test_a_flat_prior_gives_the_restricted_likelihood_even_for_a_perfect_fit():
    Y = np.c_[y, X @ MEAN]
    variances = np.array([VARIANCE, 2.0])
    state = cx.update(build_prior(np.zeros((2, 3)), 0.0, variances), X, Y)
    squares = np.array([np.linalg.lstsq(X, y)[1][0], 0])
    constant = 8 * np.log(2 * np.pi) + np.linalg.slogdet(X.T @ X)[1]
    expected = -(constant + 5 * np.log(variances) + squares / variances) / 2
    assert_close(state.restricted_log_evidence, expected)
    assert np.all(np.isnan(state.log_evidence))


@pytest.mark.slow
def test_derivatives():
    def evaluate(mean, precision, variance, X, y):
        state = cx.update(build_prior(mean, precision, variance), X, y)
        return state.log_evidence + state.std.sum() + cx.predict(state, X[0]).log_prob(y[0])

    point = MEAN, np.diag(PRECISION), VARIANCE, X, y
    assert_derivatives_match_differences(evaluate, point, second_order=False)


@pytest.mark.slow
def test_an_invalid_variance_stays_in_its_model():
    def sum_evidence(mean, variances):
        states = jax.vmap(lambda variance: build_prior(mean, PRECISION, variance))(variances)
        states = cx.update(states, X, y, WEIGHTS)
        return states.log_evidence[0], (states.ok, states.mean)

    differentiate = jax.jit(jax.grad(sum_evidence, has_aux=True))
    gradient, (ok, means) = differentiate(MEAN, np.array([VARIANCE, 0, -1, np.nan, np.inf]))
    posterior, _ = condition_gaussian(X, y, WEIGHTS)
    assert_close(gradient, PRECISION @ (posterior.mean - MEAN) / VARIANCE)
    assert ok.tolist() == [True] + 4 * [False] and np.all(np.isnan(means[1:]))


def test_files_and_pickles_keep_the_variance(tmp_path):
    state = build_prior(MEAN, 1.0, VARIANCE)
    cx.save(tmp_path / "state.npz", state)
    for restored in (cx.load(tmp_path / "state.npz"), pickle.loads(pickle.dumps(state))):
        chex.assert_trees_all_equal(restored, state, strict=True)
        assert restored.has_known_variance
    assert "variance=0.7" in repr(state)


def test_bad_input_raises():
    known = build_prior(MEAN, 1.0, VARIANCE)
    unknown = cx.NormalGamma(MEAN, 1.0, 1.0, 1.0)
    for variance in (0.0, -1.0, np.inf):
        with pytest.raises(ValueError, match="variance must be positive and finite"):
            build_prior(MEAN, 1.0, variance)
    with pytest.raises(ValueError, match="variance must be a scalar"):
        build_prior(MEAN, 1.0, [1.0, 2.0])
    for call in (
        lambda: cx.forget(known, 0.5, unknown),
        lambda: cx.combine(unknown, known),
        lambda: cx.kl_divergence(known, unknown),
        lambda: unknown.at[()].set(known),
    ):
        with pytest.raises(ValueError, match="known variance"):
            call()
    with pytest.raises(ValueError, match="from_known_variance"):
        cx.empirical_bayes(known, cx.compress(X, y))
