"""A mask for each response."""

import jax
import numpy as np
import pytest

import conjax as cx
from tests import oracle, problems
from tests.oracle import assert_close, assert_posterior_close

K = 3


def draw_problem(n=12):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 2))
    mask = rng.uniform(size=(n, K)) < 0.7
    mask[0] = False
    return problems.draw_prior(rng, 2), X, np.where(mask, rng.normal(size=(n, K)), np.nan), mask


def test_each_response_is_fitted_to_its_own_rows_and_updates_chain(dtype):
    (mean, precision, a, _), X, Y, mask = draw_problem()
    means = mean * np.arange(K)[:, None]
    rates = np.arange(1.0, K + 1)
    weights = np.r_[np.nan, np.linspace(1, 2, len(X) - 1)]
    states = cx.NormalGamma(means, precision, a, rates)
    for rows in (slice(5), slice(5, None)):
        states = cx.update(states, X[rows], Y[rows], weights[rows], mask[rows])
    assert states.batch_shape == (K,) and states.response_shape == ()
    for j, rows in enumerate(mask.T):
        data = X[rows], Y[rows, j], np.diag(1 / weights[rows])
        expected = oracle.compute_posterior((means[j], precision, a, rates[j]), data)
        assert_posterior_close(states[j], expected, dtype)


@pytest.mark.slow
def test_rolling_puts_responses_before_time():
    hyperparameters, X, Y, mask = draw_problem()
    priors = cx.NormalGamma(*hyperparameters).repeat_models(2)[:, None]
    windows = cx.rolling(priors, X, Y, 6, mask=mask)
    assert windows.batch_shape == (2, K, len(X))
    for j, end in [(0, 5), (2, 11)]:
        rows = np.flatnonzero(mask[:, j] & (abs(np.arange(len(X)) - end + 2.5) < 3))
        expected = oracle.compute_posterior(hyperparameters, (X[rows], Y[rows, j]))
        assert_close(windows.mean[1, j, end], expected.mean)


@pytest.mark.slow
def test_gradients_with_correlated_noise_equal_those_of_separate_fits():
    hyperparameters, X, Y, mask = draw_problem()
    prior = cx.NormalGamma(*hyperparameters)

    def compute_evidence(y, mask):
        return cx.update(prior, X, y, cx.AR(0.4), mask).log_evidence.sum()

    gradient = jax.jit(jax.grad(compute_evidence))
    expected = [gradient(Y[:, j], mask[:, j]) for j in range(K)]
    assert_close(gradient(Y, mask).T, expected)


def test_states_that_cannot_take_the_masks_raise():
    hyperparameters, X, Y, mask = draw_problem()
    with pytest.raises(ValueError, match=r"length 3 or 1.*\(2,\)"):
        cx.update(cx.NormalGamma(*hyperparameters).repeat_models(2), X, Y, mask=mask)
    with pytest.raises(TypeError, match="share their observed rows"):
        cx.update(cx.NormalWishart(np.zeros((K, 2)), 1.0, 5.0, 1.0), X, Y, mask=mask)
    with pytest.raises(ValueError, match=r"shape \(12, 3\), but got \(12, 2\)"):
        cx.update(cx.NormalGamma(*hyperparameters), X, Y, mask=mask[:, :2])
