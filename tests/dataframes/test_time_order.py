"""Rolling fits and AR noise, against RollingOLS, GLS and refits."""

import datetime
import pickle

import jax
import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import linalg, signal, stats
from statsmodels.regression.rolling import RollingWLS

import conjax as cx
from conjax._dataframes.timeline import Timeline
from conjax._groups.rows import GroupedRows
from conjax._groups.windows import Windows, compress_windows
from conjax._tuning import serial_correlation
from tests.compilations import count_compilations
from tests.dataframes.shops import FORMULA, build_design, generate_shops

pytestmark = pytest.mark.usefixtures("float32")


@pytest.fixture
def data():
    """Unsorted rows at irregular dates, with missing values and AR noise in each shop."""
    rng = np.random.default_rng(1)
    frame = generate_shops()
    days = pd.Series(rng.integers(1, 6, 200)).groupby(frame.shop).cumsum()
    noise = frame.groupby("shop").y.transform(
        lambda y: signal.lfilter([30], [1, -0.6], rng.normal(size=len(y)))
    )
    frame["date"] = pd.Timestamp("2024-02-01") + pd.to_timedelta(days, unit="D")
    frame["y"] = (frame.y + noise).mask(rng.uniform(size=200) < 0.1)
    return frame.sample(frac=1, random_state=0)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, "w"])
def test_windows_of_rows_equal_rolling_least_squares(data, weights):
    options = {"by": "shop", "weights": weights, "window": 20, "order_by": "date"}
    fit = cx.fit(FORMULA, data, **options)
    summary, groups = fit.summary(), fit.summarize_groups()
    residuals = fit.compute_residuals(data)
    assert list(summary)[:3] == ["shop", "date", "term"]
    for key, rows in data.sort_values("date").groupby("shop"):
        w = rows.w.to_numpy() if weights else None
        model = RollingWLS(rows.y.to_numpy(), build_design(rows), 20, weights=w).fit(use_t=True)
        actual = summary[summary.shop == key]
        assert list(actual.date[::3]) == list(rows.date)
        assert list(actual.status[::3]) == ["incomplete window"] * 19 + ["ok"] * (len(rows) - 19)
        assert_allclose(actual["mean"], model.params.ravel(), rtol=1e-8)
        assert_allclose(actual.upper, model.conf_int()[:, 1].ravel(), rtol=1e-8)
        expected = np.c_[model.nobs, model.mse_resid**0.5, model.rsquared][19:]
        assert_allclose(
            groups[groups.shop == key][["n", "sigma", "r_squared"]][19:], expected, 1e-8
        )
        expected = rows.y - np.vecdot(build_design(rows), model.params)
        assert_allclose(residuals.residual[rows.index], expected, rtol=1e-7)
    with count_compilations() as compilations:
        updated = cx.fit(FORMULA, data[:197], **options | {"window": 7})
    assert not compilations
    updated = pickle.loads(pickle.dumps(cx.fit(FORMULA, data[:197], **options))).update(data[197:])
    pd.testing.assert_frame_equal(updated.summary(), summary)
    with pytest.raises(ValueError, match="has a window"):
        cx.compare_fits({"rolling": fit}, data)


TIME_FORMS = {
    "pandas": (lambda frame: frame, "60d"),
    "index": (lambda frame: frame.set_index("date"), datetime.timedelta(60)),
    "polars dates": (lambda frame: pl.from_pandas(frame).cast({"date": pl.Date}), "1440h"),
    "Arrow": (pa.Table.from_pandas, np.timedelta64(60, "D")),
    "periods": (lambda frame: frame.assign(date=frame.date.dt.to_period("D")), "60 days"),
    "durations": (lambda frame: frame.assign(date=frame.date - pd.Timestamp(0)), "60d"),
    "daylight saving": (
        lambda frame: frame.assign(date=frame.date.dt.tz_localize("Europe/Berlin")),
        "60d",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", TIME_FORMS)
def test_windows_of_a_duration_hold_ties_and_predict_later_rows(data, form):
    convert, window = TIME_FORMS[form]
    # Each shop has several rows for some dates.
    data = pd.concat([data, data[:30].assign(x=5.0, y=-3.0)], ignore_index=True)
    fit = cx.fit(FORMULA, convert(data), by="shop", window=window, order_by="date")
    means = np.reshape(np.asarray(fit.summary()["mean"]), (-1, 3))
    counts = np.asarray(fit.summarize_groups()["n"])
    ends = data[["shop", "date"]].drop_duplicates().sort_values(["shop", "date"])
    assert len(ends) == len(means)
    for mean, count, (shop, date) in zip(means, counts, ends.to_numpy(), strict=True):
        is_inside = data.date.between(date - pd.Timedelta(days=60), date, "right")
        rows = data[is_inside & (data.shop == shop)].dropna()
        assert count == len(rows)
        if len(rows) > 10:
            assert_allclose(mean, np.linalg.lstsq(build_design(rows), rows.y)[0], rtol=1e-8)
    new = pd.DataFrame({"shop": [*"daz"], "x": 2.0, "kind": "old"})
    new["date"] = pd.to_datetime(["2030-01-01", "2020-01-01", "2030-01-01"])
    predicted = fit.predict(convert(new))
    assert list(np.asarray(predicted["status"])) == ["ok", "incomplete window", "unknown group"]
    assert_allclose(predicted["mean"], [means[-1] @ [1, 2, 1], np.nan, np.nan])


@pytest.mark.slow
def test_windows_span_tiles_and_forget_an_outlier():
    rng = np.random.default_rng(0)
    n, width = 10_000, 4500
    X, y = rng.normal(size=(n, 3)), rng.normal(size=n)
    y[10] = 1e30
    stops = np.arange(1, n + 1)
    windows = Windows(np.maximum(stops - width, 0), (stops - 1) // width * width, stops)
    with jax.enable_x64():
        statistics = compress_windows(GroupedRows(list(X.T), y, None, stops), windows, n)
    arrays = statistics._get_arrays()
    for stop in [4511, 8192, 9000, 9001, n]:
        rows = slice(stop - width, stop)
        actual = linalg.solve_triangular(arrays["root"][stop - 1], arrays["projection"][stop - 1])
        assert_allclose(actual, np.linalg.lstsq(X[rows], y[rows])[0], rtol=1e-9)


def test_hours_are_elapsed_time_where_the_clock_is_set_back():
    times = pd.date_range("2024-10-26", periods=150, freq="30min", tz="Europe/Berlin")
    timeline = Timeline.from_keys(nw.from_native(pd.DataFrame({"time": times})))
    windows, _ = timeline.find_windows(np.arange(150), np.timedelta64(3 * 3600, "s"))
    assert set((windows.stops - windows.starts)[5:]) == {6}
    windows, _ = timeline.find_windows(np.arange(150), np.timedelta64(86400, "s"))
    assert list((windows.stops - windows.starts)[[47, 70, 149]]) == [48, 50, 48]


def build_covariance(rows, phi, weights):
    """The covariance of the observed `rows` of one shop, which are in order of time."""
    is_observed = rows.y.notna().to_numpy()
    scales = rows.w.to_numpy() ** -0.5 if weights else np.ones(len(rows))
    covariance = linalg.toeplitz(phi ** np.arange(len(rows))) * np.outer(scales, scales)
    return covariance[is_observed][:, is_observed]


def refit_each_row(X, y, covariance):
    """log p(yᵢ | the others) under the flat prior, by kriging."""
    densities = []
    for index, others in enumerate(~np.eye(len(y), dtype=bool)):
        model = sm.GLS(y[others], X[others], covariance[others][:, others]).fit(method="qr")
        gain = np.linalg.solve(covariance[others][:, others], covariance[others, index])
        row = X[index] - gain @ X[others]
        variance = covariance[index, index] - gain @ covariance[others, index]
        scale = np.sqrt(model.scale * (variance + row @ model.normalized_cov_params @ row))
        location = row @ model.params + gain @ y[others]
        densities.append(stats.t.logpdf(y[index], model.df_resid, location, scale))
    return densities


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, "w"])
def test_ar_noise_equals_gls_at_the_reported_coefficient(data, weights):
    if weights:
        # These rows dominate their shop, and two of them are neighbors.
        rows = data[data.shop == "b"].dropna().sort_values("date").index
        data.loc[rows[[0, 1]], ["x", "y"]] = [[1e6, 2.0], [1.0, 1e7]]
        data.loc[data[data.shop == "c"].dropna().index[0], "y"] = 1e7
    options = {"by": "shop", "weights": weights, "noise": "ar1", "order_by": "date"}
    fit = cx.fit(FORMULA, data, **options)
    summary, groups = fit.summary(), fit.summarize_groups().set_index("shop")
    predicted = fit.predict(data.drop(columns="date"), noise=False)
    residuals = fit.compute_residuals(data)
    for key, rows in data.sort_values("date").groupby("shop"):
        covariance = build_covariance(rows, groups.phi[key], weights)
        X, y = build_design(rows.dropna()), rows.y.dropna().to_numpy()
        model = sm.GLS(y, X, covariance).fit()
        assert_allclose(summary[summary.shop == key][["lower", "upper"]], model.conf_int(), 1e-8)
        expected = model.scale**0.5, model.rsquared, np.sum(refit_each_row(X, y, covariance))
        assert_allclose(
            groups.loc[key, ["sigma", "r_squared", "loo"]].astype(float), expected, 1e-8
        )
        assert_allclose(predicted["mean"][rows.dropna().index], model.fittedvalues, rtol=1e-7)
        complement = 1 - np.diag(model.model.wexog @ np.linalg.pinv(model.model.wexog))
        expected = np.c_[model.resid, model.wresid / np.sqrt(model.scale * complement)]
        if complement.min() > 1e-3:
            actual = residuals.loc[rows.dropna().index, ["residual", "standardized"]]
            assert_allclose(actual, expected, rtol=1e-7)
    rows = data[data.shop == "a"].sort_values("date")
    scales = rows.w.to_numpy() ** 0.5 if weights else np.ones(len(rows))
    with jax.enable_x64():
        X, y = build_design(rows) * scales[:, None], rows.y.to_numpy() * scales
        assert_allclose(groups.phi["a"], cx.estimate_ar(X, y, mask=~np.isnan(y))[0], rtol=1e-7)
    updated = pickle.loads(pickle.dumps(cx.fit(FORMULA, data[:150], **options))).update(data[150:])
    pd.testing.assert_frame_equal(updated.summary(), summary)
    plain = cx.fit(FORMULA, data, by="shop", weights=weights)
    comparison = cx.compare_fits({"plain": plain, "ar": fit}, data[::-1]).set_index("name")
    assert_allclose(comparison.loo["ar"], groups.loo.sum())
    assert weights or comparison.index[0] == "ar"


def test_ragged_series_are_padded_to_few_lengths(monkeypatch):
    shapes = set()

    def sum_positions(table, mask):
        shapes.add(table.shape)
        return np.sum(mask * np.arange(mask.shape[1]) * table[..., -1], axis=1)

    monkeypatch.setattr(serial_correlation, "_estimate_series", sum_positions)
    lengths = np.r_[40_000, 0, 9000, np.arange(3000) % 200]
    groups = np.repeat(np.arange(len(lengths)), lengths)
    rows = GroupedRows([np.ones(len(groups))], groups + 1.0, None, groups)
    actual = serial_correlation.estimate_group_coefficients(rows, np.arange(len(groups)), 3003)
    assert_allclose(actual, lengths * (lengths - 1) / 2 * np.arange(1, 3004))
    assert len(shapes) == 2


def test_bad_options_name_the_cause(data):
    data = data.assign(text=data.date.astype(str), step=data.x.abs().astype(int))
    for options, message in [
        ({"window": 5}, "window needs order_by"),
        ({"noise": "ar1"}, "noise='ar1' needs order_by"),
        ({"order_by": "date"}, "needs window or noise"),
        ({"noise": "ar2", "order_by": "date"}, "noise must be"),
        ({"window": 5, "order_by": "dat"}, "no column 'dat'"),
        ({"window": 5, "order_by": "text"}, "'text' holds values such as '2024"),
        ({"window": "5d", "order_by": "step"}, "'step' holds numbers"),
        ({"window": 5, "order_by": "date"}, "Several rows have date = 2024.*as a duration"),
        ({"noise": "ar1", "order_by": "step", "by": "shop"}, "Several rows have shop = a, step"),
        ({"window": 5, "order_by": "date", "by": "date"}, "both by and order_by"),
        ({"window": 5, "order_by": "date", "noise": "ar1"}, "cannot be combined"),
        ({"window": 5, "order_by": "date", "by": "shop", "prior": "pooled"}, "cannot be combined"),
        *(
            ({"window": window, "order_by": "date"}, "window must be a positive")
            for window in (0, 2.5, True, "3mo", "5m", "0d", "60", datetime.timedelta(-1))
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            cx.fit(FORMULA, data, **options)
