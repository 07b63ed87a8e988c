import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import stats

import conjax as cx
from tests.derivatives import assert_derivatives_match_differences

RTOL = {"float64": 1e-8, "float32": 1e-4}
DF = np.r_[np.geomspace(0.5, 1e9, 60), 1, 2, 3, 7, 30][:, None]
TAILS = np.r_[np.geomspace(1e-12, 0.4, 40), 0.49][None]


def test_probabilities_and_quantiles_match_scipy(dtype):
    distribution = cx.StudentT(DF, 0, 1)
    t = stats.t.isf(TAILS, DF)
    tails = np.broadcast_to(TAILS, t.shape)
    for actual, expected in [
        (distribution.sf(t), tails),
        (distribution.cdf(-t), tails),
        (distribution.cdf(t), 1 - tails),
        (distribution.quantile(TAILS), -t),
        (distribution.quantile(1 - TAILS), stats.t.ppf(1 - TAILS, DF)),
        (distribution.interval(1 - 2 * TAILS)[1], stats.t.isf((1 - (1 - 2 * TAILS)) / 2, DF)),
    ]:
        assert actual.dtype == dtype
        np.testing.assert_allclose(actual, expected, rtol=RTOL[dtype])


@pytest.mark.parametrize("df", [0.01, 0.5, 19.9, 1e4, 1e9, 1e15])
def test_density_matches_mpmath_at_any_df(dtype, df):
    def compute_log_density(t, df=mpmath.mpf(df)):  # noqa: B008
        ratio = mpmath.loggamma((df + 1) / 2) - mpmath.loggamma(df / 2)
        return ratio - mpmath.log(df * mpmath.pi) / 2 - (df + 1) / 2 * mpmath.log1p(t**2 / df)

    points = [0, -0.01, 1, 30, -1e6, 1e25]
    with mpmath.workdps(50):
        expected = [float(compute_log_density(mpmath.mpf(t))) - np.log(2) for t in points]
    actual = cx.StudentT(df, 0, 2).log_prob(2 * np.array(points, float))
    np.testing.assert_allclose(actual, expected, rtol={"float64": 1e-13, "float32": 1e-5}[dtype])


def test_limits_at_infinite_arguments_and_df(dtype):
    distribution = cx.StudentT(np.array([0.7, 5, np.inf])[:, None], 1, 2)
    np.testing.assert_allclose(distribution.cdf([-np.inf, 1, np.inf]), [[0, 0.5, 1]] * 3, rtol=1e-6)
    np.testing.assert_allclose(
        distribution.quantile([0, 0.5, 1]), [[-np.inf, 1, np.inf]] * 3, atol=1e-5
    )
    np.testing.assert_allclose(distribution.sf(5)[2], stats.norm.sf(2), rtol=RTOL[dtype])
    assert np.isfinite(distribution.sample(jax.random.key(0))).all()


def test_undefined_moments_match_scipy():
    df = np.array([0.5, 1, 1.5, 2, 3])
    actual = cx.StudentT(df, 1, 2)
    expected = stats.t(df, 1, 2)
    np.testing.assert_allclose([actual.mean, actual.std], [expected.mean(), expected.std()])
    states = jax.vmap(lambda a: cx.NormalGamma([1.0], 1, a, 2))(df)
    actual = cx.noise_variance(states)
    expected = stats.invgamma(df, scale=2)
    np.testing.assert_allclose([actual.mean, actual.std], [expected.mean(), expected.std()])
    np.testing.assert_allclose(states.std[:, 0], stats.t(2 * df, 1, np.sqrt(2 / df)).std())


def test_noise_variance_intervals_match_scipy(dtype):
    a = np.r_[np.geomspace(0.25, 5e8, 50), 199, 200]
    levels = np.array([[0.01], [0.95], [1 - 1e-7]])
    actual = cx.noise_variance(jax.vmap(lambda a: cx.NormalGamma([0.0], 1, a, 3))(a)).interval(
        levels
    )
    tails = (1 - levels) / 2
    # SciPy's lower tail loses digits at very large a, where Wilson–Hilferty is accurate.
    cube = a * (1 - 1 / (9 * a) + stats.norm.ppf(tails) / (3 * np.sqrt(a))) ** 3
    expected = 3 / stats.gamma.isf(tails, a), 3 / np.where(a > 5e5, cube, stats.gamma.ppf(tails, a))
    np.testing.assert_allclose(actual, expected, rtol=RTOL[dtype])


@pytest.mark.slow
def test_derivatives_match_finite_differences():
    def reduce_to_scalar(df, loc, scale, x, q):
        distribution = cx.StudentT(df, loc, scale)
        variance = cx.InverseGamma(df * jnp.array([0.5, 100]), scale)
        parts = distribution.cdf(x), distribution.log_prob(x), distribution.quantile(q)
        return sum(map(jnp.sum, (*parts, distribution.interval(q)[1], *variance.interval(q))))

    points = [
        (np.array(df), np.zeros(2), np.ones(2), x, q)
        for df, x, q in [([3.0, 3], 0.0, 0.5), ([1.5, 40], -2.0, 0.9)]
    ]
    assert_derivatives_match_differences(reduce_to_scalar, *points, second_order=False)


def test_a_vmapped_distribution_matches_scipy():
    df, loc = jnp.array([3.0, 9]), jnp.array([[0.0, 1], [2, 3]])
    distribution = jax.vmap(lambda df, loc: cx.StudentT(df, loc, 2))(df, loc)
    np.testing.assert_allclose(
        distribution.interval(0.9), stats.t.interval(0.9, df[:, None], loc, 2)
    )


def test_draws_follow_the_distribution(dtype):
    df = np.array([0.7, 4, 1e9])
    draws = cx.StudentT(df, 1, 2).sample(jax.random.key(0), (20_000,))
    for column, column_df in zip(draws.T, df, strict=True):
        assert stats.kstest(column, stats.t(column_df, 1, 2).cdf).pvalue > 1e-3


@pytest.mark.parametrize("level", [0.0, 1.0, 95.0, -0.5, np.nan])
def test_an_invalid_level_raises_or_gives_nan(level):
    for distribution in (cx.StudentT(3, 0, 1), cx.noise_variance(cx.NormalGamma([0.0], 1, 3, 1))):
        with pytest.raises(ValueError, match="level must lie"):
            distribution.interval(level)
        assert np.isnan(
            jax.jit(lambda level, distribution=distribution: distribution.interval(level))(level)
        ).all()


def test_invalid_parameters_raise_or_give_nan():
    for call in (
        lambda: cx.StudentT(0, 0, 1),
        lambda: cx.StudentT(1, 0, -1),
        lambda: cx.StudentT(1, 0, 1).quantile(2),
    ):
        with pytest.raises(ValueError, match="must"):
            call()
    assert np.isnan(jax.jit(lambda df: cx.StudentT(df, 0, 1).cdf(1))(-1.0))
