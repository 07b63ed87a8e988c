"""Drifting coefficients, against statsmodels' Kalman filter and a dense joint distribution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

import conjax as cx
from tests import problems
from tests.derivatives import assert_derivatives_match_differences
from tests.oracle import assert_close

X, Y = problems.draw_gaussian_data(np.random.default_rng(0), 12, 3)
MEAN = np.array([1.0, -2, 0.5])
PRECISION = problems.draw_positive_definite(np.random.default_rng(1), 3)
LOADINGS = np.array([[0.5, 0], [0.25, 0.5], [-1, 0.25]])
TREND = np.array([[1.0, 1, 0], [0, 1, 0], [0.25, 0, 0.5]])
SINGULAR = np.array([[0.5, 1, 0], [0, 0, 0], [0.25, 0, 1]])
CASES = {
    "scalar": (0.1, None),
    "semidefinite": (LOADINGS @ LOADINGS.T, None),
    "trend": (np.array([0, 0.2, 30]), TREND),
    "singular": (LOADINGS @ LOADINGS.T, SINGULAR),
}


def as_matrix(operator):
    operator = 1.0 if operator is None else operator
    return operator if np.ndim(operator) == 2 else np.eye(3) * operator


def run_filter(prior, covariance, transition, X=X, y=Y):
    def step(state, row):
        return cx.apply_transition(cx.update(state, *row), covariance, transition), None

    return jax.lax.scan(step, prior, (X[:, None], y[:, None]))[0]


def build_peer(covariance, transition, variance):
    peer = KalmanFilter(1, 3, nobs=len(X), tolerance=0)
    peer.bind(Y.copy())
    peer["design"] = X.T[None].copy()
    peer["obs_cov"] = [[variance]]
    peer["transition"] = as_matrix(transition)
    peer["selection"] = np.eye(3)
    peer["state_cov"] = variance * as_matrix(covariance)
    return peer


def compute_joint_moments(covariance, transition):
    """The mean and the unit-noise covariance of (y, the last β), as maps of independent terms."""
    n = len(X)
    coefficients = np.eye(3, 3 * (n + 1))
    rows = []
    for index, x in enumerate(X):
        rows.append(x @ coefficients)
        coefficients = as_matrix(transition) @ coefficients + np.eye(3, 3 * (n + 1), 3 * index + 3)
    terms = np.kron(np.eye(n + 1), as_matrix(covariance))
    terms[:3, :3] = np.linalg.inv(PRECISION)
    loadings = np.vstack([rows, coefficients])
    return loadings[:, :3] @ MEAN, loadings @ terms @ loadings.T + np.diag(np.arange(n + 3) < n)


@pytest.mark.slow_cases("*-semidefinite", "*-singular", "*-trend")
@pytest.mark.parametrize("case", CASES)
def test_known_variance_matches_statsmodels_from_proper_and_flat_priors(dtype, case):
    covariance, transition = CASES[case]

    @jax.jit
    def read_results(prior):
        state = run_filter(prior, covariance, transition)
        return state.mean, state.covariance, state.restricted_log_evidence

    mean, actual_covariance, evidence = read_results(
        cx.NormalGamma.from_known_variance(MEAN, PRECISION, 2.0)
    )
    peer = build_peer(covariance, transition, 2.0)
    peer.initialize_known(MEAN, 2 * np.linalg.inv(PRECISION))
    expected = peer.filter()
    assert_close(mean, expected.predicted_state[:, -1], dtype)
    assert_close(actual_covariance, expected.predicted_state_cov[..., -1], dtype)
    assert_close(evidence, expected.llf, dtype)

    mean, actual_covariance, evidence = read_results(
        cx.NormalGamma.from_known_variance(MEAN, 0, 2.0)
    )
    if case == "singular":
        assert np.isnan([*mean, evidence]).all()
        return
    peer.initialize_diffuse()
    expected = peer.filter()
    assert_close(mean, expected.predicted_state[:, -1], dtype)
    assert_close(actual_covariance, expected.predicted_state_cov[..., -1], dtype)
    assert_close(evidence, expected.llf, dtype)


@pytest.mark.slow
def test_batches_of_responses_match_the_joint_t_distribution(float32):
    dtype = "float32"
    scales = np.array([1, -1, 1e4, 0])
    responses = np.column_stack([Y, Y[::-1]])

    @jax.jit
    @jax.vmap
    def read_results(scale):
        prior = cx.NormalGamma(MEAN, PRECISION, 3, 2).broadcast(2)
        state = run_filter(prior, scale * np.array([0, 0.2, 1]), None, y=responses)
        return state.mean, state.b, state.log_evidence, state.ok

    means, rates, evidences, ok = jax.device_get(read_results(scales))
    assert_array_equal(ok.T, 2 * [scales >= 0])
    for index in np.flatnonzero(scales >= 0):
        mean, shape = compute_joint_moments(scales[index] * np.array([0, 0.2, 1]), None)
        errors = responses.T - mean[None, :-3]
        weights = np.linalg.solve(shape[:-3, :-3], errors.T).T
        assert_close(means[index], mean[None, -3:] + weights @ shape[:-3, -3:], dtype)
        assert_close(rates[index], 2 + np.sum(errors * weights, axis=1) / 2, dtype)
        marginal = stats.multivariate_t(shape=2 / 3 * shape[:-3, :-3], df=6)
        assert_close(evidences[index], marginal.logpdf(errors), dtype)


@pytest.mark.slow
def test_correlated_responses_match_the_matrix_t_distribution():
    responses = np.column_stack([Y, Y + Y[::-1] / 4])
    covariance, transition = CASES["trend"]
    prior = cx.NormalWishart(np.stack([MEAN, MEAN]), PRECISION, 4, 2.0)

    @jax.jit
    def read_results(prior):
        state = run_filter(prior, covariance, transition, y=responses)
        return state.mean, state.scale, state.log_evidence

    mean, shape = compute_joint_moments(covariance, transition)
    errors = responses - mean[:-3, None]
    weights = np.linalg.solve(shape[:-3, :-3], errors).T
    marginal = stats.matrix_t(row_spread=shape[:-3, :-3], col_spread=2 * np.eye(2), df=3)
    actual_mean, scale, evidence = read_results(prior)
    assert_close(actual_mean, mean[None, -3:] + weights @ shape[:-3, -3:])
    assert_close(scale, 2 * np.eye(2) + weights @ errors)
    assert_close(evidence, marginal.logpdf(errors))


@pytest.mark.slow
def test_derivatives_match_differences_from_proper_and_flat_priors():
    def read_results(loadings, transition, mean, scale, y):
        # The first prior is flat, and its scale then has no effect.
        prior = cx.NormalGamma(mean, jnp.maximum(scale, 0), 2, 1)
        state = run_filter(prior, loadings @ loadings.T, transition, X[:6], y)
        return state.restricted_log_evidence + state.mean[1]

    cases = [(TREND, -1.0), (TREND, 2.0), (SINGULAR, 2.0)]
    points = [(LOADINGS, transition, MEAN, scale, Y[:6]) for transition, scale in cases]
    assert_derivatives_match_differences(read_results, *points, second_order=False)


@pytest.mark.slow
def test_gradient_exists_at_zero_covariance_beside_a_nan_model(float32):
    ys = np.stack([Y, np.where(np.arange(12) == 4, np.nan, Y)])

    def compute_evidence(covariance):
        prior = cx.NormalGamma.from_known_variance(MEAN, PRECISION, 1.0)
        return jax.vmap(lambda y: run_filter(prior, covariance, None, y=y))(ys).log_evidence[0]

    compute_gradient = jax.jit(jax.grad(compute_evidence))
    for covariance in np.array([[0, 0.2, 0], [1e4, 1e4, 1e4]]):
        mean, shape = compute_joint_moments(covariance, None)
        inverse = np.linalg.inv(shape[:-3, :-3])
        weights = inverse @ (Y - mean[:-3])
        lags = np.minimum.outer(np.arange(12), np.arange(12))
        slopes = [lags * np.outer(x, x) for x in X.T]
        expected = [np.sum((np.outer(weights, weights) - inverse) * each) / 2 for each in slopes]
        assert_close(compute_gradient(covariance), expected, "float32")


@pytest.mark.slow
def test_second_derivative_matches_the_closed_form():
    """The precision of one coefficient becomes 1/(1/λ + q)."""

    def compute_precision(variance):
        state = cx.apply_transition(cx.NormalGamma(np.zeros(1), 2.0, 1, 1), variance)
        return state.precision[0, 0]

    assert_close(jax.jit(jax.hessian(compute_precision))(0.3), 2 / 0.8**3)


@pytest.mark.slow
def test_a_small_covariance_is_not_lost_to_rounding(float32):
    def step(_, state):
        return cx.apply_transition(state, 1e-8)

    prior = cx.NormalGamma.from_known_variance(MEAN, PRECISION, 1.0)
    state = jax.lax.fori_loop(0, 100_000, step, prior)
    assert_close(state.covariance, np.linalg.inv(PRECISION) + 1e-3 * np.eye(3), "float32")
    assert_close(state.mean, MEAN, "float32")
    assert_allclose(state.log_evidence, 0, atol=1e-6)


def test_invalid_arguments_are_named():
    prior = cx.flat_prior(3)
    for arguments, message in [
        ((-1.0,), "covariance must be finite and at least 0"),
        ((np.ones(2),), r"covariance must be a scalar, \(3,\) or \(3, 3\)"),
        ((1 - np.eye(3),), "positive semidefinite"),
        ((1.0, np.ones((2, 3))), "transition must be a scalar"),
        ((1.0, np.nan), "transition must be finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            cx.apply_transition(prior, *arguments)
