"""Calls outside `jit` share programs across row counts."""

import jax
import numpy as np
import pytest

import conjax as cx
from conjax._core.padding import get_padded_size
from conjax._transforms import caching
from tests import oracle, problems
from tests.compilations import count_compilations
from tests.oracle import assert_close, assert_posterior_close


@pytest.mark.slow
def test_a_thousand_row_counts_share_their_programs():
    rng = np.random.default_rng(0)
    hyperparameters = problems.draw_prior(rng, 2)
    prior = cx.NormalGamma(*hyperparameters)
    X, y = problems.draw_gaussian_data(rng, 2025, 2)
    groups = rng.integers(9, size=len(y))

    def run_all(n):
        return (
            cx.update(prior, X[:n], y[:n]),
            cx.compress_groups(X[:n], y[:n], groups[:n], 9 + n % 16 // 3),
            cx.loo(prior, X[:n], y[:n]),
            cx.rolling(prior, X[:n], y[:n], 10),
            cx.predict(prior, X[:n]),
        )

    run_all(2025)
    with count_compilations() as compilations:
        for n in range(2024, 1024, -1):
            posterior, statistics, densities, windows, predictions = run_all(n)
            assert statistics.batch_shape == (9 + n % 16 // 3,)
            assert densities.shape == windows.batch_shape == predictions.loc.shape == (n,)
    # Each of the six group counts is frequent, and gets a program that slices its results.
    assert len(compilations) <= 6

    def compute_expected(rows):
        return oracle.compute_posterior(hyperparameters, (X[:n][rows], y[:n][rows]))

    expected = compute_expected(slice(None))
    assert_posterior_close(posterior, expected)
    assert_close(densities[-1], expected.log_evidence - compute_expected(slice(-1)).log_evidence)
    assert_close(windows.mean[-1], compute_expected(slice(-10, None)).mean)
    assert_close(cx.condition(prior, statistics).mean[8], compute_expected(groups[:n] == 8).mean)
    assert_close(predictions.loc, X[:n] @ hyperparameters[0])


def test_small_jax_arrays_with_weights_and_masks_share_a_program():
    rng = np.random.default_rng(1)
    hyperparameters = problems.draw_prior(rng, 3)
    prior = cx.NormalGamma(*hyperparameters)
    X, y = problems.draw_gaussian_data(rng, 90, 3)
    weights = rng.uniform(1, 2, len(y))
    cx.update(prior, X, y, weights)
    mask = np.arange(50) % 3 > 0
    arrays = jax.device_put((X[:50], np.where(mask, y[:50], np.nan), weights[:50], mask))
    with count_compilations() as compilations:
        posterior = cx.update(prior, *arrays)
    assert not compilations
    data = X[:50][mask], y[:50][mask], np.diag(1 / weights[:50][mask])
    assert_posterior_close(posterior, oracle.compute_posterior(hyperparameters, data))


def test_a_frequent_row_count_keeps_its_results():
    rng = np.random.default_rng(2)
    prior = cx.NormalGamma(*problems.draw_prior(rng, 3))
    X = rng.normal(size=(37, 3))
    first, *_, last = (cx.predict(prior, X) for _ in range(102))
    assert last.loc.shape == (37,)
    jax.tree.map(np.testing.assert_array_equal, first, last)


def test_padding_adds_at_most_an_eighth_to_costly_rows():
    counts = np.arange(1, 70_000)
    sizes = np.array([get_padded_size(int(count), 1, 64) for count in counts])
    assert np.all(sizes >= counts) and len(set(sizes)) < 100
    assert np.all(sizes < 2 * counts) and np.all(sizes[64:] <= 1.125 * counts[64:])


def test_old_programs_are_dropped(monkeypatch):
    monkeypatch.setattr(caching, "MAX_TRACES", 3)
    negate = caching.jit(lambda x: -x)
    cache_sizes = []
    for length in range(1, 8):
        np.testing.assert_array_equal(negate(np.ones(length)), -np.ones(length))
        cache_sizes.append(negate._cache_size())
    assert 2 <= max(cache_sizes) <= 3
