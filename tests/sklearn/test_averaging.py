"""The default estimator against adaptive quadrature of the normal equations, and its coverage."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize

from benchmarks.estimator_coverage import SCENARIOS, simulate_coverage
from conjax.sklearn import BayesianLinearRegressor


def create_problem(n, p, noise_std=1.0, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1))
    return X, 3 + X @ rng.normal(size=p) / p**0.5 + noise_std * rng.normal(size=n)


def solve_ridge(X, Y, alpha, has_intercept):
    """The summed log evidence, and each output's mean and covariance of β and moments of σ²."""
    offset = has_intercept * X.mean(axis=0)
    penalties = alpha * np.mean((X - offset) ** 2, axis=0)
    design = np.c_[np.ones(len(X)), X] if has_intercept else X
    prior = np.diag(np.r_[0, penalties] if has_intercept else penalties)
    inverse = np.linalg.inv(design.T @ design + prior)
    means = Y.T @ design @ inverse
    a = (len(X) - has_intercept) / 2
    squares = np.sum((Y - design @ means.T) ** 2, axis=0) + np.sum(means @ prior * means, axis=1)
    b = (squares + 1e-12 * np.sum((Y - has_intercept * Y.mean(axis=0)) ** 2, axis=0)) / 2
    log_ratio = np.log(penalties).sum() + np.linalg.slogdet(inverse)[1]
    variances = b / (a - 1)
    noise_moments = np.c_[variances, variances * b / (a - 2)]
    return (
        np.sum(log_ratio / 2 - a * np.log(b)),
        means,
        variances[:, None, None] * inverse,
        noise_moments,
    )


def integrate_posterior(X, Y, has_intercept=True):
    """For each output: E[β], Cov[β], E[σ²] and Var[σ²], with the signal's fraction uniform."""
    p = X.shape[1]
    size = p + has_intercept
    reference = max(solve_ridge(X, Y, alpha, has_intercept)[0] for alpha in (0.1, 1, 10, 100))

    def compute_integrand(fraction):
        alpha = p * (1 - fraction) / fraction
        evidence, means, covariances, noise_moments = solve_ridge(X, Y, alpha, has_intercept)
        products = (covariances + means[:, None] * means[..., None]).reshape(len(means), -1)
        terms = np.c_[np.ones(len(means)), noise_moments, means, products]
        return np.exp(evidence - reference) * terms

    integrals, _ = integrate.quad_vec(compute_integrand, 0, 1, epsrel=1e-9)
    moments = integrals[:, 1:] / integrals[:, :1]
    means = moments[:, 2 : 2 + size]
    covariances = moments[:, 2 + size :].reshape(-1, size, size) - means[:, None] * means[..., None]
    return means, covariances, moments[:, 0], moments[:, 1] - moments[:, 0] ** 2


@pytest.mark.slow_cases("60-4-1-True", "30-29-*")
@pytest.mark.parametrize(
    "n, p, noise_std, has_intercept",
    [
        (60, 4, 1, True),
        (60, 4, 0.2, False),
        (30, 10, 5, True),
        (30, 29, 1, True),
        (15, 30, 1, True),
    ],
)
def test_moments_equal_adaptive_quadrature(n, p, noise_std, has_intercept):
    X, y = create_problem(n, p, noise_std)
    X[:, -1] = X[:, 0]
    model = BayesianLinearRegressor(fit_intercept=has_intercept).fit(X, y)
    (mean,), (covariance,), (noise_mean,), (noise_variance,) = integrate_posterior(
        X, y[:, None], has_intercept
    )
    state = model.posterior_
    assert state.ok
    assert_allclose(model.coef_, mean[-p:], rtol=1e-6)
    assert_allclose(state.mean, mean, rtol=1e-6)
    assert_allclose(state.covariance, covariance, atol=1e-7 * covariance.max())
    assert_allclose(state.b / (state.a - 1), noise_mean, rtol=1e-7)
    assert_allclose(noise_mean**2 / (state.a - 2), noise_variance, rtol=1e-6)

    new_X = create_problem(5, p, seed=1)[0]
    design = np.c_[np.ones(5), new_X] if has_intercept else new_X
    expected_std = np.sqrt(noise_mean + np.sum(design @ covariance * design, axis=1))
    assert_allclose(model.predict(new_X, True), [design @ mean, expected_std], rtol=1e-6)


def test_each_output_has_the_moments_of_the_shared_average():
    X, y = create_problem(15, 20)
    Y = np.c_[y, 100 * create_problem(15, 20, seed=1)[1]]
    model = BayesianLinearRegressor().fit(X, Y)
    means, covariances, noise_means, _ = integrate_posterior(X, Y)
    design = np.c_[np.ones(15), X + 1]
    expected_std = np.sqrt(noise_means + np.einsum("ni,kij,nj->nk", design, covariances, design))
    assert_allclose(model.predict(X + 1, True), [design @ means.T, expected_std], rtol=1e-6)
    actual, expected = (
        np.mean(np.asarray(each) / noise_means[:, None, None], axis=0)
        for each in (model.posterior_.covariance, covariances)
    )
    assert_allclose(actual, expected, atol=1e-7 * expected.max())


def test_a_narrow_posterior_of_alpha_is_resolved():
    """With 2,000 outputs, log α has a standard deviation far below the initial grid step."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 10))
    Y = X @ rng.normal(size=(10, 2000)) + 3 * rng.normal(size=(30, 2000))
    averaged = BayesianLinearRegressor().fit(X, Y)
    alphas = averaged.alpha_ * np.exp(np.linspace(-0.15, 0.15, 41))
    evidences, means, *_ = zip(*(solve_ridge(X, Y, alpha, True) for alpha in alphas), strict=True)
    weights = np.exp(evidences - np.max(evidences)) * alphas / (10 + alphas) ** 2
    assert_allclose(averaged.coef_, np.average(means, 0, weights)[:, 1:], atol=1e-9)


@pytest.mark.parametrize("n, p, noise_std", [(60, 4, 1), (60, 4, 1e-4), (15, 30, 1), (40, 140, 1)])
def test_alpha_has_the_most_evidence(n, p, noise_std):
    X, y = create_problem(n, p, noise_std)
    model = BayesianLinearRegressor().fit(X, y)

    def compute_loss(log_alpha):
        return -solve_ridge(X, y[:, None], np.exp(log_alpha), True)[0]

    start = min(np.arange(-20.0 if n > p else -8.0, 20), key=compute_loss)
    best = optimize.minimize_scalar(compute_loss, bounds=(start - 1, start + 1))
    assert compute_loss(np.log(model.alpha_)) < best.fun + 1e-6


def test_an_optimum_at_infinity_leaves_the_intervals_open():
    X, y = create_problem(30, 3)
    design = np.c_[np.ones(30), X]
    model = BayesianLinearRegressor().fit(X, y - design @ np.linalg.lstsq(design, y)[0])
    assert model.alpha_ > 1e15
    assert np.all(model.posterior_.std > 0.05)


@pytest.mark.parametrize("n, p", [(60, 6), (15, 30)])
def test_results_follow_units_and_ignore_a_constant_feature(float32, n, p):
    X, y = create_problem(n, p)
    new_X = create_problem(5, p, seed=1)[0]
    units = np.logspace(-100, 100, p + 1)
    expected = BayesianLinearRegressor().fit(X, y)
    actual = BayesianLinearRegressor().fit((np.c_[np.ones(n), X] + 100) * units, y * 1e30)
    assert not jax.config.jax_enable_x64
    assert_allclose(actual.alpha_, expected.alpha_, rtol=1e-6)
    assert_allclose(actual.coef_ * units / 1e30, np.r_[0, expected.coef_], rtol=1e-8)
    predictions = actual.predict((np.c_[np.zeros(5), new_X] + 100) * units, return_std=True)
    assert_allclose(np.divide(predictions, 1e30), expected.predict(new_X, True), rtol=1e-8)


def test_predictions_span_chunks_and_leave_the_input_unchanged():
    X, y = create_problem(60, 4)
    model = BayesianLinearRegressor().fit(X, y)
    tiled = np.asfortranarray(np.tile(X, (50, 1)))
    assert_allclose(model.predict(tiled, True), np.tile(model.predict(X, True), 50), rtol=1e-12)
    assert np.array_equal(tiled[:60], X)


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_too_few_rows_for_a_variance(n):
    X, y = create_problem(n, 3)
    model = BayesianLinearRegressor().fit(X, y)
    _, std = model.predict(X, return_std=True)
    _, fixed_std = BayesianLinearRegressor(1.0).fit(X, y).predict(X, return_std=True)
    assert np.array_equal(np.isnan(std), np.isnan(fixed_std))
    assert np.array_equal(np.isinf(std), np.isinf(fixed_std))
    assert_allclose(model.posterior_.mean, np.r_[model.intercept_, model.coef_], atol=1e-12)


@pytest.mark.slow_cases("No signal", "Strong signal", "*n < p", "Bootstrap*")
@pytest.mark.parametrize("name", SCENARIOS)
def test_intervals_cover(name):
    coverage = simulate_coverage(SCENARIOS[name], seed_count=100)
    assert coverage.coefficients >= 0.9
    assert 0.9 <= coverage.predictions <= 0.98
