"""`pool`. Most tests have one shape, so that they share a compiled program."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats

import conjax as cx
from benchmarks import pooling_coverage as coverage
from conjax._tuning.variates import draw_variates
from tests.tuning.pooling_oracle import sample_posterior

pytestmark = pytest.mark.optimised

SIZES = np.array([12, 12, 10, 9, 8, 8, 7, 6, 5, 3, 2, 1, 0, 0])
MASK = np.arange(12)[None] < SIZES[:, None]
MONTE_CARLO_TOLERANCE = 0.3
"""In posterior standard deviations: three standard errors for two runs with an error of 0.07."""


class Result(NamedTuple):
    """The read-outs of each group, and last of the prior."""

    mean: np.ndarray
    std: np.ndarray
    a: np.ndarray
    b: np.ndarray
    ok: np.ndarray
    log_evidence: np.ndarray
    covariance: np.ndarray


@jax.jit
def read_states(prior, posterior):
    states = jax.tree.map(lambda old, new: jnp.append(old, new[None], 0), posterior, prior)
    return Result(*(getattr(states, name) for name in Result._fields))


compress_each = jax.jit(jax.vmap(lambda X, y, mask: cx.compress(X, y, mask=mask)))


def run_pool(X, y, mask=MASK, *, converges=True) -> Result:
    prior, posterior, converged = cx.pool(compress_each(X, y, mask))
    assert converged == converges
    return jax.device_get(read_states(prior, posterior))


def simulate_data(group_count=14, spread=(1.0, 0.5)):
    rng = np.random.default_rng(0)
    X = np.dstack([np.ones((group_count, 12)), rng.normal(2, 1, (group_count, 12))])
    coefficients = rng.normal([3, -1], spread, (group_count, 2))
    noise = np.exp(rng.normal(0, 0.5, (group_count, 1))) * rng.normal(size=(group_count, 12))
    return X, np.matvec(X, coefficients) + noise


def assert_same_posteriors(actual, expected, tolerance):
    assert np.max(abs(actual.mean - expected.mean) / expected.std) < tolerance
    assert_allclose(actual.std, expected.std, rtol=tolerance)
    assert_allclose(np.sqrt(actual.b / actual.a), np.sqrt(expected.b / expected.a), rtol=tolerance)


def take_models(result, indices):
    return Result(*(leaf[indices] for leaf in result))


@pytest.mark.slow
def test_any_order_of_groups_is_within_monte_carlo_error_of_a_numpy_sampler():
    X, y = simulate_data()
    beta = sample_posterior(X, y, MASK, 700).coefficients
    rng = np.random.default_rng(1)
    errors = []
    for _ in range(10):
        order = rng.permutation(len(X))
        actual = take_models(run_pool(X[order], y[order], MASK[order]), np.argsort(order))
        errors.append([actual.mean - beta.mean(0), actual.std - beta.std(0)] / beta.std(0))
    assert np.max(np.abs(errors)) < MONTE_CARLO_TOLERANCE
    assert np.all(np.sqrt(np.mean(np.square(errors), axis=(0, 2))) < 0.07)


@pytest.mark.slow
@pytest.mark.parametrize("spread", [(1.0, 0.5), (0.0, 0.0)], ids=str)
def test_long_chain_matches_a_numpy_sampler(spread, monkeypatch):
    """Without the early stop, the Monte Carlo error is too small to hide a bias."""
    monkeypatch.setattr("conjax._tuning.convergence._TARGET_ERROR", 0)
    X, y = simulate_data(spread=spread)
    beta, tau, *_ = sample_posterior(X, y, MASK, 3000)
    prior, posterior, _ = cx.pool(compress_each(X, y, MASK), max_steps=30_000)
    actual = take_models(jax.device_get(read_states(prior, posterior)), slice(-1))
    assert np.max(abs(actual.mean - beta.mean(0)) / beta.std(0)) < 0.04
    assert_allclose(actual.std, beta.std(0), rtol=0.04)
    correlations = [np.corrcoef(each.T)[0, 1] for each in beta.swapaxes(0, 1)]
    assert_allclose(actual.covariance[:, 0, 1] / actual.std.prod(1), correlations, atol=0.03)
    has_shape = actual.a > 2.2
    assert has_shape.sum() >= 9
    log_mean = special.digamma(actual.a) - np.log(actual.b)
    log_std = np.sqrt(special.polygamma(1, actual.a))
    assert_allclose(log_mean[has_shape], np.log(tau).mean(0)[has_shape], atol=0.03)
    assert_allclose(log_std[has_shape], np.log(tau).std(0)[has_shape], rtol=0.04)
    # This includes the groups whose shape is raised to 2.
    half_width = stats.t.ppf(0.975, 2 * actual.a) * np.sqrt(actual.b / actual.a)
    assert_allclose(2 * stats.norm.sf(half_width * np.sqrt(tau)).mean(0), 0.05, atol=0.015)


def test_states_are_proper_and_an_empty_group_gets_the_prior():
    result = run_pool(*simulate_data())
    assert result.ok.all() and np.all(result.log_evidence == 0)
    assert_same_posteriors(take_models(result, [-3, -2]), take_models(result, [-1, -1]), 1e-12)


def test_results_follow_units_and_origins():
    X, y = simulate_data()
    expected = run_pool(X, y)
    transform = np.array([[1e-3, 5e7], [0, 1e5]])
    actual = run_pool(X @ transform, 1e-20 * (y + X @ [1e3, 7]))
    covariance = transform @ actual.covariance @ transform.T * 1e40
    assert_allclose(actual.mean @ transform.T * 1e20 - [1e3, 7], expected.mean, atol=1e-6)
    assert_allclose(covariance, expected.covariance, rtol=1e-5)
    assert_allclose([actual.a, actual.b * 1e40], [expected.a, expected.b], rtol=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf, None])
def test_invalid_or_empty_model_does_not_change_the_others(value):
    X, y = simulate_data()
    expected = run_pool(X, y)
    # An empty group moves to the front, where it gets invalid rows.
    X, y, mask = (np.roll(each, 1, axis=0) for each in (X, y, MASK))
    if value is not None:
        mask[0] = True
        y[0, 3] = value
    actual = run_pool(X, y, mask)
    assert list(actual.ok) == [value is None] + [True] * len(X)
    assert np.isnan(actual.mean[0]).all() == (value is not None)
    others = take_models(expected, np.r_[: len(X) - 1, -1])
    assert_same_posteriors(take_models(actual, slice(1, None)), others, 1e-9)


def test_constant_responses_do_not_collapse_the_noise():
    X, y = simulate_data()
    expected = run_pool(X, y)
    y[[1, 4]] = 0
    actual = run_pool(X, y)
    assert actual.ok.all()
    ratios = np.sqrt(actual.b / actual.a / (expected.b / expected.a))
    assert_allclose(np.delete(ratios, [1, 4]), 1, atol=0.3)
    y[1:] = 0
    run_pool(X, y, converges=False)


def test_small_noise_beside_a_large_spread_gives_least_squares():
    X, y = simulate_data(spread=(1e6, 1e6))
    actual = run_pool(X, y)
    for group in np.flatnonzero(SIZES > 4):
        expected = sm.OLS(y[group, MASK[group]], X[group, MASK[group]]).fit()
        assert np.all(abs(actual.mean[group] - expected.params) < 1e-3 * expected.bse)
        assert np.all(actual.std[group] < 3 * expected.bse)


@pytest.mark.parametrize("fault", ["collinear", "perfect", "empty"])
def test_improper_posterior_is_nan_and_not_converged(fault):
    X, y = simulate_data()
    X = X[..., [1, 1]] * [1, 3] if fault == "collinear" else X
    y = X @ [0.3, 0.7] if fault == "perfect" else y
    result = run_pool(X, y, MASK & (fault != "empty"), converges=False)
    assert cx.pool(compress_each(X, y, MASK & (fault != "empty"))).status == cx.TuningStatus.INVALID
    assert np.isnan(result.mean).all() and not result.ok.any()


def test_too_few_rows_for_the_noise_do_not_converge():
    mask = (np.arange(len(MASK)) < 3)[:, None] & (np.arange(12) < 1)[None]
    run_pool(*simulate_data(), mask, converges=False)


def test_bad_arguments():
    X, y = simulate_data()
    with pytest.raises(ValueError, match=r"batch of statistics.*shape \(\)"):
        cx.pool(cx.compress(X[0], y[0]))
    with pytest.raises(ValueError, match="at most 61 coefficients, but got 62"):
        jax.eval_shape(lambda X: cx.pool(cx.compress(X, X)), np.ones((3, 62)))
    with pytest.raises(ValueError, match="max_steps.*got 0"):
        cx.pool(compress_each(X, y, MASK), max_steps=0)
    with pytest.raises(TypeError, match="statistics"):
        cx.pool(X)


@pytest.mark.parametrize("shape", [0.05, 0.6, 3.0, 1e4])
def test_variates_have_their_distributions(shape):
    count = 200_000
    variates = jax.jit(draw_variates, static_argnums=3)(
        jnp.array(7), np.arange(count), np.full(count, shape), 2
    )
    assert stats.kstest(variates.gamma, stats.gamma(shape).cdf).statistic < 0.005
    assert stats.kstest(np.ravel(variates.normal), "norm").pvalue > 0.01
    assert stats.kstest(variates.uniform, "uniform").pvalue > 0.01


@pytest.mark.slow
def test_float32_agrees_with_float64():
    X, y = simulate_data(spread=(1e3, 1.0))
    expected = run_pool(X, y)
    with jax.enable_x64(False):
        actual = run_pool(X.astype(np.float32), y.astype(np.float32))
    assert actual.mean.dtype == np.float32
    assert_same_posteriors(actual, expected, MONTE_CARLO_TOLERANCE)


@pytest.mark.slow
def test_too_few_steps_do_not_converge():
    _, posterior, converged = cx.pool(compress_each(*simulate_data(), MASK), max_steps=499)
    assert not converged and posterior.ok.all()


@pytest.mark.slow
def test_responses_and_batch_axes_are_models():
    X, y = simulate_data()
    # Pairs of responses share a design, and the last response is invalid.
    X = np.repeat(X[::2], 2, axis=0)
    y[-1, 0] = np.nan
    expected = run_pool(X, y, np.ones_like(MASK))
    statistics = jax.vmap(jax.vmap(cx.compress))(X[None, ::2], y.reshape(1, 7, 2, 12).mT)
    _, posterior, converged = cx.pool(statistics)
    assert converged and posterior.batch_shape == (1, 7, 2)
    assert_allclose(posterior.mean.reshape(-1, 2), expected.mean[:-1], rtol=1e-7)
    assert_allclose(posterior.std.reshape(-1, 2), expected.std[:-1], rtol=1e-7)


@pytest.mark.slow
def test_vmap_equals_separate_calls():
    X, y = simulate_data()
    responses = np.stack([y, y * np.nan, simulate_data(spread=(0.0, 30.0))[1]])
    result = jax.jit(jax.vmap(lambda y: cx.pool(compress_each(X, y, MASK))))(responses)
    assert list(result.converged) == [True, False, True]
    means = result.posterior.mean
    for index in (0, 2):
        assert_allclose(means[index], run_pool(X, responses[index]).mean[:-1], rtol=1e-7)


@pytest.mark.slow
def test_gradient_matches_finite_differences():
    """Some groups have fewer rows than coefficients, and one holds NaN."""
    X, y = simulate_data()
    y[0, 0] = np.nan

    def compute_loss(X, y):
        _, posterior, _ = cx.pool(compress_each(X, y, MASK))
        return jnp.sum(posterior.mean[1:] ** 2) + jnp.sum(posterior.std[1:])

    def compute_expected(step):
        result = run_pool(X + step * directions[0], y + step * directions[1])
        return np.sum(result.mean[1:-1] ** 2) + np.sum(result.std[1:-1])

    lowered = jax.jit(jax.grad(compute_loss, (0, 1))).lower(X, y)
    products = [line for line in lowered.as_text().splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
    gradients = lowered.compile()(X, y)
    rng = np.random.default_rng(2)
    for _ in range(3):
        directions = rng.normal(size=X.shape), rng.normal(size=y.shape)
        expected = (compute_expected(1e-5) - compute_expected(-1e-5)) / 2e-5
        assert_allclose(sum(map(np.vdot, gradients, directions)), expected, rtol=1e-4)


@pytest.mark.slow
def test_many_groups_recover_the_population_in_float32(float32):
    rng = np.random.default_rng(3)
    count = 2000
    mean = np.array([5e4, -0.02])
    covariance = np.array([[4, 0.01], [0.01, 1e-4]])
    X = np.dstack([np.ones((count, 8)), rng.normal(100, 100, (count, 8))])
    noise = rng.normal(size=(count, 8)) / np.sqrt(rng.gamma(5, 1 / 10, (count, 1)))
    y = np.matvec(X, rng.multivariate_normal(mean, covariance, count)) + noise
    mask = np.arange(8) < rng.integers(0, 9, (count, 1))
    prior = take_models(run_pool(X, y, mask), -1)
    assert np.all(abs(prior.mean - mean) < 0.15 * np.sqrt(np.diag(covariance)))
    assert_allclose(prior.covariance, covariance, rtol=0.2)
    assert_allclose([prior.a, prior.b], [5, 10], rtol=0.25)


def list_coverage_cases():
    cases = []
    for group_count, replicate_count in {5: 150, 30: 60, 1000: 1}.items():
        for ratio in (1, 100):
            for name, spread in coverage.SPREADS.items():
                is_default = (group_count, ratio, name) in [(5, 1, "0.3"), (5, 100, "10")]
                scenario = coverage.Scenario(group_count, spread, ratio)
                marks = () if is_default else pytest.mark.slow
                case_id = f"{group_count}-{ratio}-{name}"
                cases.append(pytest.param(scenario, replicate_count, marks=marks, id=case_id))
    return cases


@pytest.mark.parametrize("scenario, replicate_count", list_coverage_cases())
def test_intervals_cover(scenario, replicate_count):
    result = coverage.measure_coverage(scenario, replicate_count)
    assert min(result.coefficients, result.predictions) >= 0.9
    assert min(result.new_coefficients, result.new_predictions) >= 0.9
    # Intervals that are too wide would also cover.
    assert result.predictions < 0.98
    assert result.error_ratio <= 1.05
    assert result.converged >= 0.98


@pytest.mark.slow
def test_grunfeld_slopes_are_covered():
    """The firms' noise differs a hundredfold, and their coefficients are not a normal sample."""
    table = sm.datasets.grunfeld.load_pandas().data.sort_values(["firm", "year"])
    X = sm.add_constant(table[["value", "capital"]]).to_numpy().reshape(11, 20, 3)
    y = table["invest"].to_numpy().reshape(11, 20)
    solver = np.linalg.pinv(X)
    truth = np.matvec(solver, y)
    fitted = np.matvec(X, truth)
    noise_std = np.std(y - fitted, axis=1, ddof=3, keepdims=True)
    terms = np.broadcast_to(np.eye(3), (11, 3, 3))
    covered = []
    errors = []
    for noise in np.random.default_rng(0).normal(size=(100, 11, 20)):
        y = fitted + noise_std * noise
        parameters, _ = jax.device_get(coverage.pool_groups(X, y, np.full(11, 20)))
        parameters = [each[:-1] for each in parameters]
        covered.append(coverage.is_covered(parameters, terms, truth, noise=False))
        errors.append([parameters[0] - truth, np.matvec(solver, y) - truth])
    assert np.all(np.mean(covered, axis=(0, 1))[1:] > [0.85, 0.9])
    pooled, flat = np.mean(np.square(errors), axis=(0, 2))
    assert np.all(pooled < flat)
