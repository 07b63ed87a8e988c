"""Rolling windows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import conjax as cx
from tests import oracle, problems
from tests.derivatives import assert_derivatives_match_differences
from tests.oracle import assert_close


@pytest.mark.slow_cases("float32-1", "float64-50", "float32-4")
@pytest.mark.parametrize("window", [1, 4, 50])
def test_rolling_equals_a_fit_of_each_window(dtype, window):
    rng = np.random.default_rng(2)
    hyperparameters = problems.draw_prior(rng, 2)
    X, y = problems.draw_gaussian_data(rng, 14, 2)
    weights = rng.uniform(0.5, 2, 14)
    mask = np.arange(14) != 6
    states = cx.rolling(
        cx.NormalGamma(*hyperparameters), X, np.where(mask, y, np.nan), window, weights, mask
    )
    mean, compute_evidence = np.asarray(states.mean), np.asarray(states.log_evidence)
    for end in np.flatnonzero(mask):
        rows = mask & (np.arange(14) <= end) & (np.arange(14) > end - window)
        expected = oracle.compute_posterior(
            hyperparameters, (X[rows], y[rows], np.diag(1 / weights[rows]))
        )
        assert_close(mean[end], expected.mean, dtype)
        assert_close(compute_evidence[end], expected.log_evidence, dtype)


def test_rolling_fits_a_long_series_in_bounded_memory(on_cpu):
    n, p, window = 20_011, 13, 17
    prior = cx.NormalGamma(np.zeros(p), 1, 1, 1)
    X, y = problems.draw_gaussian_data(np.random.default_rng(7), n, p)
    fit = jax.jit(lambda X, y: cx.rolling(prior, X, y, window)).lower(X, y).compile()
    views = (np.pad(part, ((window - 1, 0), (0, 0))) for part in (X, y[:, None]))
    Xt, yt = (np.lib.stride_tricks.sliding_window_view(part, window, axis=0) for part in views)
    expected = np.linalg.solve(Xt @ Xt.mT + np.eye(p), Xt @ yt.mT)[..., 0]
    assert_close(fit(X, y).mean, expected, "float64")
    memory = fit.memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes


@pytest.mark.slow
def test_gradient_of_a_long_rolling_fit_matches_finite_differences():
    X, y = problems.draw_gaussian_data(np.random.default_rng(8), 40_001, 8)

    def compute_evidence(scale, shift):
        prior = cx.NormalGamma(jnp.zeros(8), scale, 1, 1)
        return cx.rolling(prior, X + shift, y, 20).log_evidence.mean()

    assert_derivatives_match_differences(compute_evidence, (1.5, 0.3), second_order=False)


def test_rows_outside_the_window_have_no_effect(dtype):
    X, y = problems.draw_correlated_data(np.random.default_rng(3), 5000, 3, offset=2, noise=1)
    clean = cx.rolling(cx.flat_prior(3), X, y, 30)
    is_affected = np.zeros(5000, bool)
    windows = [slice(stop - 30, stop) for stop in range(30, 5001)]
    expected = [np.linalg.lstsq(X[rows], y[rows])[0] for rows in windows]
    oracle.assert_each_close(np.asarray(clean.mean)[29:], expected, dtype)
    y[100] = 1e15
    X[2000, 1] = np.nan
    is_affected[:2] = is_affected[100:130] = is_affected[2000:2030] = True
    corrupted = cx.rolling(cx.flat_prior(3), X, y, 30)
    np.testing.assert_array_equal(
        np.flatnonzero(np.isnan(corrupted.mean[:, 0])), [0, 1, *range(2000, 2030)]
    )
    for field in ("mean", "b"):
        assert_close(
            getattr(corrupted, field)[~is_affected], getattr(clean, field)[~is_affected], dtype
        )


def test_an_invalid_window_raises():
    prior = cx.NormalGamma(*problems.UNIT_PRIOR)
    with pytest.raises(ValueError, match="window must be an integer"):
        cx.rolling(prior, problems.X_SMALL, problems.Y_SMALL, 0)
