"""Samples, and the densities that they follow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import conjax as cx
from tests import oracle, problems
from tests.oracle import assert_close


@pytest.mark.slow_cases("float32")
def test_samples_log_prob_and_kl_divergence_agree_with_scipy(dtype):
    rng = np.random.default_rng(3)
    mean, precision, a, b = problems.draw_prior(rng, 3)
    other = problems.draw_prior(rng, 3)[:2] + (4.0, 3.0)
    q, p = cx.NormalGamma(mean, precision, a, b), cx.NormalGamma(*other)
    beta, tau = cx.sample(q, jax.random.key(0), (200_000,))
    assert stats.kstest(tau, stats.gamma(a, scale=1 / b).cdf).pvalue > 1e-3
    whitened = (beta - mean[None]) * np.sqrt(tau)[:, None] @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(3), atol=0.02)
    first = np.asarray(beta[0], float), float(tau[0])
    expected = stats.multivariate_normal.logpdf(first[0], mean, np.linalg.inv(first[1] * precision))
    assert_close(
        cx.log_prob(q, *first), expected + stats.gamma.logpdf(first[1], a, scale=1 / b), dtype
    )
    assert cx.log_prob(q, mean, -1) == -np.inf
    ratios = np.asarray(cx.log_prob(q, beta, tau) - cx.log_prob(p, beta, tau), float)
    assert abs(cx.kl_divergence(q, p) - ratios.mean()) < 4 * stats.sem(ratios)
    assert abs(cx.kl_divergence(q, q)) < oracle.TOLERANCE[dtype]


def test_results_stay_accurate_for_a_large_gamma_shape(float32):
    q, p = (cx.NormalGamma([0.0], 1, a, a) for a in (2.0**26, 2.0**27))
    np.testing.assert_allclose(cx.kl_divergence(q, p), (1 - np.log(2)) / 2, rtol=1e-5)
    np.testing.assert_allclose(cx.log_prob(q, [0], 1), np.log(2**13 / (2 * np.pi)), rtol=1e-5)
    tau = np.asarray(cx.sample(q, jax.random.key(0), (50_000,))[1], float)
    np.testing.assert_allclose(tau.std(), 2.0**-13, rtol=0.02)


@pytest.mark.slow
def test_draws_are_independent_and_reparameterised():
    def draw_samples(a):
        states = jax.vmap(lambda: cx.NormalGamma(jnp.zeros((2, 1)), 1, a, 2), axis_size=2)()
        return cx.sample(states, jax.random.key(1), (100, 200))

    beta, tau = draw_samples(3.0)
    assert beta.shape == (100, 200, 2, 2, 1) and tau.shape == (100, 200, 2, 2)
    for values in (beta, tau):
        np.testing.assert_allclose(np.corrcoef(values.reshape(-1, 4).T), np.eye(4), atol=0.03)
    for a in (0.4, 3.0, 1e6):
        np.testing.assert_allclose(jax.grad(lambda a: draw_samples(a)[1].mean())(a), 0.5, rtol=0.02)
