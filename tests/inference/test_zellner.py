"""Zellner's g-prior."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import conjax as cx
from tests import problems
from tests.oracle import assert_close


@pytest.mark.slow_cases("float32")
def test_g_prior_has_its_closed_form(dtype):
    X, y = problems.draw_correlated_data(np.random.default_rng(5), 30, 4, offset=2, noise=1)
    g = 12.0

    def compute_evidence(X):
        return cx.update(cx.g_prior(X, g, intercept=True), X, y).restricted_log_evidence

    fit = sm.OLS(y, X[:, :3]).fit()
    expected = (30 - 3) / 2 * np.log1p(g) - 29 / 2 * np.log1p(g * (1 - fit.rsquared))
    for subset in (X[:, :3], X * [1, 1, 1, 0]):
        assert_close(compute_evidence(subset) - compute_evidence(X[:, :1]), expected, dtype)
    assert_close(
        cx.update(cx.g_prior(X[:, :3], g), X[:, :3], y).mean, fit.params * g / (1 + g), dtype
    )
    assert_close(compute_evidence(np.c_[X, 3 * X[:, 1] + 1]), compute_evidence(X), dtype)


def test_attitude_inclusion_probabilities_match_published_values(dtype, reference_data):
    table = pd.read_csv(reference_data / "attitude.csv")
    X, y = sm.add_constant(table.iloc[:, -6:]).to_numpy(), table["rating"]
    subsets = np.array([(1, *bits) for bits in itertools.product([0, 1], repeat=6)])
    states = jax.vmap(lambda X: cx.update(cx.g_prior(X, 30, intercept=True), X, y))(
        X * subsets[:, None]
    )
    actual = np.asarray(jax.nn.softmax(states.restricted_log_evidence)) @ subsets[:, 1:]
    published = [0.9996351, 0.1737658, 0.4056392, 0.1665853, 0.1535886, 0.2129325]
    np.testing.assert_allclose(actual, published, atol={"float64": 1e-7, "float32": 2e-5}[dtype])
