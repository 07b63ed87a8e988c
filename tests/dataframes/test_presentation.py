"""The printout, the plots and the population of a fit."""

import re

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import conjax as cx
from conjax._dataframes import residual_plots
from tests.dataframes.shops import FORMULA, build_design, generate_shops
from tests.tuning.pooling_oracle import sample_posterior

matplotlib.use("agg")
pytestmark = pytest.mark.usefixtures("float32")

MARKUP = "<b>$\\nope$"


@pytest.fixture
def data():
    yield generate_shops()
    plt.close("all")


@pytest.mark.parametrize("unit", [1.0, 1e-30, 1e30])
def test_printout_shows_the_fit_and_aligns_decimals(data, unit):
    data = data.assign(x=data.x * 1e3, y=data.y * unit)
    lines = repr(cx.fit(FORMULA, data)).splitlines()
    model = smf.ols(FORMULA, data).fit()
    header = re.fullmatch(r"n = 200, σ = (\S+), R² = (\S+)", lines[2])
    assert_allclose([float(header[1]), float(header[2])], [model.scale**0.5, model.rsquared], 5e-3)
    rows = lines[-3:]
    assert len({tuple(match.start() for match in re.finditer(r"\d\.", row)) for row in rows}) == 1
    for row in rows:
        term, mean, *_ = row.split()
        assert abs(float(mean) - model.params[term]) < 0.006 * model.bse[term]


def test_printout_counts_groups_with_problems_and_lists_them_last(data):
    small = data[:9].assign(shop=[*"ABCDEFGHI"])
    text = repr(cx.fit(FORMULA, pd.concat([small, data]), by="shop"))
    assert "209 rows in 13 groups\nProblems in 9 of the groups: 9 too few rows" in text
    rows = text.split("\n\n")[1].splitlines()[1:-1]
    assert [row[0] for row in rows[::3]] == [*"abcdABCD"] and "nan" not in "".join(rows[:12])
    assert text.endswith("5 more groups are in .summary()")


def test_each_term_has_its_own_axis(data):
    fit = cx.fit(FORMULA, data.assign(x=data.x * 1e6))
    for axes, (_, row) in zip(fit.plot().axes, fit.summary().iterrows(), strict=True):
        assert axes.get_yticklabels()[0].get_text() == row.term
        assert_allclose(axes.lines[-1].get_xdata(), row["mean"])
        assert np.ptp(axes.get_xlim()) < 1.2 * np.ptp([0, row.lower, row.upper])


@pytest.mark.parametrize("max_points", [4000, 30])
def test_residual_plots_show_the_extreme_rows(data, max_points, monkeypatch):
    monkeypatch.setattr(residual_plots, "_MAX_POINTS", max_points)
    monkeypatch.setattr(residual_plots, "_EXTREME_COUNT", 5)
    data = data.assign(**{MARKUP: data.x.mask(data.index == 3)})
    fit = cx.fit(f"y ~ `{MARKUP}` + kind", data, by="shop")
    residuals = fit.compute_residuals(data).dropna()
    figure = fit.plot_residuals(data)
    figure.canvas.draw()
    quantiles = stats.norm.ppf((residuals.standardized.rank() - 0.5) / 199)
    expected = np.c_[residuals.fitted, quantiles, residuals.leverage, residuals.index]
    points = [axes.lines[1].get_xydata() for axes in figure.axes]
    shown = residuals.index.get_indexer(points[3][:, 0].astype(int))
    assert residuals.standardized.abs().argmax() in shown and residuals.leverage.argmax() in shown
    assert len(shown) == 199 if max_points > 199 else len(shown) <= max_points
    for column, actual in zip(expected.T, points, strict=True):
        assert_allclose(actual, np.c_[column, residuals.standardized][shown], atol=1e-12)
    with pytest.raises(ValueError, match="No row has a standardized residual"):
        fit.plot_residuals(data.assign(shop="new"))


@pytest.mark.slow
@pytest.mark.parametrize("group_count", [2, 12])
def test_windows_are_plotted_against_time(data, group_count):
    data[MARKUP] = pd.date_range("2024-03-01", periods=200, tz="Europe/Berlin")
    data["shop"] = [f"_{MARKUP}{row % group_count}" for row in range(200)]
    fit = cx.fit(FORMULA, data, by="shop", window=10, order_by=MARKUP)
    figure = fit.plot(terms="x")
    for each in (figure, fit.plot_residuals(data)):
        each.canvas.draw()
    drawn = np.concatenate([line.get_ydata() for line in figure.axes[0].lines[1:]])
    assert_allclose(drawn[~np.isnan(drawn)], fit.summary()["mean"][1::3].dropna())
    assert sum(len(legend.get_texts()) for legend in figure.legends) == 2 * (group_count == 2)
    assert "<b>" not in fit._repr_html_() and str(data[MARKUP][::group_count].max()) in repr(fit)


@pytest.mark.slow
def test_population_matches_a_numpy_sampler(data):
    rng = np.random.default_rng(0)
    data["shop"] = np.arange(200) // 20
    X = build_design(data)
    coefficients = rng.normal([500, -2, 30], [100, 0.5, 20], (10, 3))
    data["y"] = np.vecdot(X, coefficients[data.shop]) + 20 * rng.normal(size=200)
    fit = cx.fit(FORMULA, data, by="shop", prior="pooled")
    population = fit.summarize_population(0.9)
    y = data.y.to_numpy().reshape(10, 20)
    draws = sample_posterior(X.reshape(10, 20, 3), y, np.ones((10, 20), bool), 400)
    means = draws.population_mean
    assert list(population.term) == list(fit.terms) and set(population.status) == {"ok"}
    # Each bound is three standard errors of an estimate from 400 independent draws.
    assert np.all(abs(population["mean"] - means.mean(axis=0)) < 0.15 * means.std(axis=0))
    errors = population[["lower", "upper"]].T - np.quantile(means, [0.05, 0.95], axis=0)
    assert np.all(abs(errors) < 0.35 * means.std(axis=0))
    assert_allclose(population["std"], means.std(axis=0), rtol=0.15)
    errors = population.between_std - np.median(draws.population_std, axis=0)
    assert np.all(abs(errors) < 0.19 * draws.population_std.std(axis=0))
    (axes,) = fit.plot(0.9, terms="x").axes
    assert_allclose(axes.lines[0].get_xdata(), population["mean"][1])
    assert_allclose(axes.patches[0].get_x(), population.lower[1])
    fits = {"pooled": fit, "flat": cx.fit(FORMULA, data, by="shop")}
    assert dict(cx.compare_fits(fits, data)[["name", "exact"]].to_numpy()) == {
        "pooled": False,
        "flat": True,
    }
