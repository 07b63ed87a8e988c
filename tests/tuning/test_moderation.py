import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import conjax as cx
from conjax._special import invert_trigamma
from tests.oracle import assert_close

X = np.column_stack([np.ones(6), np.arange(6) >= 3])


def simulate_responses(count, shape=2.0, seed=0):
    """Null responses on X, with τ ~ Gamma(shape, rate 2)."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=(6, count)) / np.sqrt(rng.gamma(shape, 1 / 2, count))


def compute_variances(design, Y):
    df = len(design) - design.shape[1]
    return np.linalg.lstsq(design, Y)[1] / df, np.full(Y.shape[1], df)


def estimate_prior(variances, dfs):
    """Smyth's d₀ and s₀², from section 6.2 of the 2004 paper."""
    e = np.log(variances) - special.digamma(dfs / 2) + np.log(dfs / 2)
    excess = e.var(ddof=1) - special.polygamma(1, dfs / 2).mean()
    if excess <= 0:
        return np.inf, np.exp(e.mean())
    half = optimize.brentq(lambda x: special.polygamma(1, x) - excess, 1e-4, 1e9, xtol=1e-15)
    return 2 * half, np.exp(e.mean() + special.digamma(half) - np.log(half))


def compute_p_values(posterior):
    effect = cx.contrast(posterior, [0, 1])
    return 2 * np.minimum(effect.cdf(0), effect.sf(0))


def test_many_responses_give_the_moderated_t(dtype):
    Y = simulate_responses(200)
    prior, posterior, converged = cx.moderate_variances(cx.compress(X, Y))
    variances, dfs = compute_variances(X, Y)
    prior_df, prior_variance = estimate_prior(variances, dfs)
    assert converged and prior.dtype == dtype and prior.response_shape == ()
    assert_close(2 * prior.a + 2, prior_df, dtype)
    assert_close(2 * prior.b, prior_df * prior_variance, dtype)
    moderated = (prior_df * prior_variance + dfs * variances) / (prior_df + dfs)
    t = np.linalg.lstsq(X, Y)[0][1] / np.sqrt(moderated * 2 / 3)
    assert_close(compute_p_values(posterior), 2 * stats.t.sf(abs(t), prior_df + 4), dtype)


@pytest.mark.slow_cases("float64")
def test_a_batch_with_unequal_row_counts_and_degenerate_models(dtype):
    rng = np.random.default_rng(1)
    Xs = rng.normal(size=(40, 9, 2))
    Ys = rng.normal(size=(40, 9, 2)) * np.exp(rng.normal(size=(40, 1, 2)))
    row_counts = np.r_[9, 9, 9, 2, 0, rng.integers(3, 10, 35)]
    Xs[0, 0, 0] = np.nan
    Xs[1, :, 1] = 2 * Xs[1, :, 0]
    Ys[2] = np.c_[np.zeros(9), Xs[2, :, 0]]
    mask = np.arange(9) < row_counts[:, None]
    prior, posterior, converged = cx.moderate_variances(jax.vmap(cx.compress)(Xs, Ys, None, mask))
    parts = [compute_variances(Xs[i, mask[i]], Ys[i, mask[i]]) for i in range(5, 40)]
    prior_df, prior_variance = estimate_prior(*np.concatenate(parts, axis=1))
    assert converged
    assert_close(2 * prior.a + 2, prior_df, dtype)
    assert_close(2 * prior.b, prior_df * prior_variance, dtype)
    assert np.flatnonzero(~posterior.ok.all(axis=1)).tolist() == [0, 1, 4]
    assert_close(posterior.b[2:4], np.full((2, 2), prior.b), dtype)


def test_equal_variances_give_normal_marginals(dtype):
    Y = simulate_responses(200)
    Y /= np.sqrt(compute_variances(X, Y)[0])
    prior_df, prior_variance = estimate_prior(*compute_variances(X, Y))
    _, posterior, converged = cx.moderate_variances(cx.compress(X, Y))
    assert prior_df == np.inf and converged and posterior.ok.all()
    z = np.linalg.lstsq(X, Y)[0][1] / np.sqrt(prior_variance * 2 / 3)
    assert_close(compute_p_values(posterior), 2 * stats.norm.sf(abs(z)), dtype)


@pytest.mark.parametrize("usable_count", [0, 1])
def test_too_few_responses_leave_the_prior_flat(usable_count):
    Y = simulate_responses(200)
    Y[0, usable_count:] = np.nan
    prior, posterior, converged = cx.moderate_variances(cx.compress(X, Y))
    assert not converged and (prior.a, prior.b) == (-1, 0)
    assert posterior.ok.sum() == usable_count


@pytest.mark.slow
def test_vmap_learns_a_prior_for_each_set_and_follows_units():
    Y = simulate_responses(200)
    moderate = jax.jit(jax.vmap(lambda Y: cx.moderate_variances(cx.compress(X, Y))))
    prior, _, converged = moderate(np.stack([Y, 1e-40 * Y, np.nan * Y]))
    assert converged.tolist() == [True, True, False]
    assert_allclose([prior.a[1], 1e80 * prior.b[1]], [prior.a[0], prior.b[0]], rtol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("has_infinite_df", [False, True])
def test_gradients_pass_degenerate_responses(has_infinite_df):
    Y = simulate_responses(12, shape=1.0)
    if has_infinite_df:
        Y /= compute_variances(X, Y)[0] ** 0.45
    assert np.isinf(estimate_prior(*compute_variances(X, Y))[0]) == has_infinite_df
    direction = np.random.default_rng(2).normal(size=Y.shape)

    def compute_expected(Y):
        variances, dfs = compute_variances(X, Y)
        prior_df, prior_variance = estimate_prior(variances, dfs)
        return np.sum(prior_variance + (variances - prior_variance) * dfs / (prior_df + dfs))

    expected = (
        compute_expected(Y + 1e-8 * direction) - compute_expected(Y - 1e-8 * direction)
    ) / 2e-8
    gradient = differentiate_variances(np.c_[Y, np.full(6, np.nan), np.zeros(6)])
    assert_allclose(np.sum(gradient[:, :12] * direction), expected, rtol=1e-5)
    assert np.all(gradient[:, 12:] == 0)


@jax.jit
@jax.grad
def differentiate_variances(Y):
    posterior = cx.moderate_variances(cx.compress(X, Y)).posterior
    return jnp.sum(posterior.b[:12] / posterior.a)


def test_trigamma_is_inverted_over_its_range(dtype):
    expected = np.geomspace(1e-3, 1 / np.finfo(dtype).eps, 50)
    actual = jax.jit(invert_trigamma)(special.polygamma(1, expected).astype(dtype))
    assert_close(actual / expected, np.ones(50), dtype)


@pytest.mark.slow
def test_intervals_cover_with_only_two_responses():
    Ys = simulate_responses(8000).reshape(6, 4000, 2)
    moderate = jax.vmap(lambda Y: cx.moderate_variances(cx.compress(X, Y)), in_axes=1)
    assert_allclose(np.mean(compute_p_values(moderate(Ys).posterior) > 0.05), 0.93, atol=0.01)


@pytest.mark.slow
def test_false_positives_are_five_percent():
    prior, posterior, _ = cx.moderate_variances(cx.compress(X, simulate_responses(50_000)))
    assert_allclose([prior.b, 2 * posterior.a], [2, 8], rtol=0.03)
    assert_allclose(np.mean(compute_p_values(posterior) < 0.05), 0.05, atol=0.003)


@pytest.mark.slow_cases("float64")
def test_gse5859(reference_data, dtype):
    expression = np.load(reference_data / "gse5859_expression.npy")
    group = pd.read_csv(reference_data / "gse5859_samples.csv")["group"]
    design = np.column_stack([np.ones(24), group])
    prior, posterior, converged = cx.moderate_variances(cx.compress(design, expression.T))
    assert converged
    assert_allclose(2 * prior.a + 2, 3.7, atol=0.05)
    assert np.sum(stats.false_discovery_control(compute_p_values(posterior)) <= 0.05) == 18


def test_a_state_is_rejected():
    with pytest.raises(TypeError, match="must be a Statistics, but got NormalGamma"):
        cx.moderate_variances(cx.flat_prior(2))
