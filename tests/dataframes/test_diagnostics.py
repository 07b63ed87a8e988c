"""Noise, R², residuals, contrasts, named priors and comparisons, against statsmodels and refits."""

import dataclasses
import pickle
import pickletools
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import conjax as cx
from conjax._dataframes import sample
from conjax._dataframes.terms import parse_contrasts
from tests.dataframes.shops import FORMULA, build_design, generate_shops, to_polars

pytestmark = pytest.mark.usefixtures("float32")


@pytest.fixture
def data():
    """Shop d lacks the reference level, so its design is rank-deficient."""
    frame = generate_shops()
    return frame.assign(kind=frame.kind.mask(frame.shop == "d", "old"))


def fit_wls(rows, weights):
    with warnings.catch_warnings(action="ignore"):
        return sm.WLS(rows.y.to_numpy(), build_design(rows), get_weights(rows, weights)).fit()


def get_weights(rows, weights):
    return rows[weights].to_numpy() if weights else np.ones(len(rows))


def refit_each_row(rows, weights=None):
    """log p(yᵢ | the others) under the flat prior, or NaN if the others cannot predict yᵢ."""
    X, y, w = build_design(rows), rows.y.to_numpy(), get_weights(rows, weights)
    densities = np.full(len(y), np.nan)
    for index, others in enumerate(~np.eye(len(y), dtype=bool)):
        design, response = (X[others].T * w[others] ** 0.5).T, y[others] * w[others] ** 0.5
        beta, _, rank, _ = np.linalg.lstsq(design, response)
        if np.linalg.matrix_rank(np.vstack([design, X[index]])) == rank:
            df = len(response) - rank
            variance = np.sum((response - design @ beta) ** 2) / df
            variance *= np.sum((X[index] @ np.linalg.pinv(design)) ** 2) + 1 / w[index]
            densities[index] = stats.t.logpdf(y[index], df, X[index] @ beta, variance**0.5)
    return pd.Series(densities, rows.index)


@pytest.mark.parametrize("weights", [None, "w"])
def test_groups_residuals_and_contrasts_equal_statsmodels(data, weights):
    data = data.sample(frac=1, random_state=0)
    fit = cx.fit(FORMULA, data, by="shop", weights=weights)
    groups = fit.summarize_groups().set_index("shop")
    residuals = fit.compute_residuals(data)
    contrasts = fit.compute_contrast(
        ["Intercept + kind[T.old] - 2 * x - 1", {"x": 0.5}, "kind[T.old]"], 0.9
    )
    assert list(groups) == ["n", "sigma", "r_squared", "loo", "status"]
    assert list(groups.status) == ["ok", "ok", "ok", "not estimable"]
    assert list(contrasts.status) == ["ok"] * 11 + ["not estimable"]
    assert list(contrasts) == list(fit.summary()) and residuals.index.equals(data.index)
    for key, rows in data.groupby("shop"):
        model = fit_wls(rows, weights)
        expected = len(rows), model.scale**0.5, model.rsquared, refit_each_row(rows, weights).sum()
        assert_allclose(groups.loc[key].iloc[:4].astype(float), expected, rtol=1e-10)
        leverage = np.diag(model.model.wexog @ np.linalg.pinv(model.model.wexog))
        standardized = model.wresid / np.sqrt(model.scale * (1 - leverage))
        expected = np.c_[model.fittedvalues, model.resid, standardized, leverage]
        assert_allclose(residuals.loc[rows.index].iloc[:, :4], expected, rtol=1e-8)
        test = model.t_test([[1, -2, 1], [0, 0.5, 0]])
        actual = contrasts[contrasts.shop == key][:2]
        assert_allclose(actual[["lower", "upper"]], test.conf_int(0.1) - [[1], [0]], rtol=1e-9)


@pytest.mark.parametrize("formula", ["y ~ 0 + x + kind", "y ~ 0 + x + w + x:w"])
def test_r_squared_is_centered_if_the_terms_span_a_constant(formula, monkeypatch):
    monkeypatch.setattr(sample, "MAX_KEPT_VALUES", 100)
    data = generate_shops()
    fit = cx.fit(formula, data[:3].assign(kind=["old", "new", "old"]), by="shop")
    data.loc[:2, "kind"] = ["old", "new", "old"]
    expected = [smf.ols(formula, rows).fit().rsquared for _, rows in data.groupby("shop")]
    for fitted in (fit.update(data[3:]), cx.fit(formula, data, by="shop")):
        assert_allclose(fitted.summarize_groups().r_squared, expected, rtol=1e-10)


def test_groups_without_a_noise_estimate_get_nan_and_a_status(data):
    extra = [
        data[:2].assign(shop="e"),
        data[:5].assign(shop="f", y=np.nan),
        data[:9].assign(shop="g", y=0.3),
    ]
    data = pd.concat([*extra, data], ignore_index=True)
    fit = cx.fit(FORMULA, data, by="shop")
    groups = fit.summarize_groups()[4:]
    assert list(groups.status) == ["too few rows", "too few rows", "perfect fit"]
    assert groups.loo.isna().all() and list(groups.sigma.isna()) == [True, True, False]
    assert list(groups.r_squared.isna()) == [False, True, True]
    assert fit.compute_residuals(data).standardized[:16].isna().all()


def test_residuals_of_unusable_rows_get_a_status(data):
    fit = cx.fit(FORMULA, data, by="shop", weights="w")
    rows = data[data.shop == "a"][:6].reset_index(drop=True)
    for row, change in enumerate(
        [("y", None), ("kind", "?"), ("shop", "z"), ("x", np.inf), ("w", 0)]
    ):
        rows.loc[row, change[0]] = change[1]
    expected = ["missing value", "unknown level", "unknown group", "invalid value", "ok", "ok"]
    for frame in (rows, to_polars(rows), pa.Table.from_pandas(rows)):
        residuals = fit.compute_residuals(frame)
        assert type(residuals) is type(frame) and list(np.asarray(residuals["status"])) == expected
        assert np.isnan(np.asarray(residuals["residual"])).tolist() == [True] * 4 + [False] * 2
        assert np.isnan(np.asarray(residuals["standardized"])).tolist() == [True] * 5 + [False]
    assert not len(fit.compute_residuals(rows[:0]))


def test_code_that_is_not_elementwise_has_residuals_on_its_own_rows(data):
    fit = cx.fit("y ~ x.rank() + kind", data, by="shop")
    ranked = data.assign(x=data.x.rank())
    expected = cx.fit(FORMULA, ranked, by="shop").compute_residuals(ranked)
    pd.testing.assert_frame_equal(fit.compute_residuals(data), expected)
    with pytest.raises(ValueError, match="fitted to 200 rows, and data has 50"):
        fit.compute_residuals(data[:50])


TERMS = ("Intercept", "a", "a:b", "g[T.x-y]", "I(a ** 2)", "floor area", "np.log(a)", "e")


def test_contrasts_are_parsed_by_term_name():
    cases = {
        "2*a-a:b": {"a": 2, "a:b": -1},
        "-(g[T.x-y] + a) / 4": {"g[T.x-y]": -0.25, "a": -0.25},
        "I(a ** 2) + I(a**2) * 1e-1": {"I(a ** 2)": 1.1},
        "`floor area` - floor area * 3 + 1e+2 * e": {"floor area": -2, "e": 100},
        "(np.log(a))": {"np.log(a)": 1},
    }
    expected = [[weights.get(term, 0) for term in TERMS] for weights in cases.values()]
    assert_allclose(parse_contrasts(list(cases), TERMS).matrix, expected)
    for contrast, message in [
        ("a * e", "linear combination"),
        ("a = e", "For a = b"),
        ("a e", "linear combination"),
        ("", "linear combination"),
        ("a - a", "not 0"),
        ("a / 0", "finite"),
        ("g + a", r"'g'.*Did you mean 'g\[T.x-y\]'.*'Intercept', 'a', 'a:b'"),
        ("print(a)", r"names 'print\(a\)'"),
        ([1, -1], "must be an expression"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            parse_contrasts(contrast, TERMS)


def test_comparison_equals_refits_in_any_units_and_order(data):
    def compare(frame, shuffled):
        fits = {
            "weighted": cx.fit(FORMULA, frame, by="shop", weights="w"),
            "by kind": cx.fit(FORMULA, frame, by="kind"),
            "by shop": cx.fit(FORMULA, frame[:99], by="shop").update(frame[99:]),
        }
        return cx.compare_fits(fits, shuffled)

    actual = compare(data, data.sample(frac=1, random_state=0))
    densities = pd.DataFrame(
        {
            name: pd.concat(refit_each_row(rows, weights) for _, rows in data.groupby(by))
            for name, by, weights in [
                ("by shop", "shop", None),
                ("weighted", "shop", "w"),
                ("by kind", "kind", None),
            ]
        }
    )
    differences = densities.sub(densities["by shop"], axis=0)
    assert list(actual.name) == list(densities) and set(actual.n) == {200}
    expected = np.c_[densities.sum(), differences.sum(), differences.std() * 200**0.5]
    assert_allclose(actual[["loo", "difference", "standard_error"]], expected, rtol=1e-9)
    scaled = to_polars(data.assign(x=data.x * 1e-7, y=data.y * 1e9))
    assert_allclose(compare(scaled, scaled)[:, 2:4].to_numpy(), expected[:, 1:], rtol=1e-8)


@pytest.mark.slow
def test_rows_that_dominate_a_group_are_refitted(data):
    first = {shop: data.index[data.shop == shop][:2] for shop in "abcd"}
    data.loc[first["a"][0], "y"] = 1e10
    data.loc[first["b"], ["x", "y"]] = [[1e8, 5.0], [3.0, 1e9]]
    data.loc[first["d"][0], "kind"] = "new"
    fit = cx.fit(FORMULA, data, by="shop", weights="w")
    expected = [refit_each_row(rows, "w") for _, rows in data.groupby("shop")]
    totals = [densities.sum(skipna=False) for densities in expected]
    assert_allclose(fit.summarize_groups().loo, totals, rtol=1e-8)
    comparison = cx.compare_fits({"fit": fit}, data)
    assert comparison.n[0] == 199
    assert_allclose(comparison.loo, pd.concat(expected).sum(), rtol=1e-8)


def test_comparison_refuses_other_responses_and_rows(data):
    data = data.assign(z=data.x.mask(data.index == 7))
    fit = cx.fit(FORMULA, data, by="shop")
    changed = data.assign(y=data.y.mask(data.index == 3, 0.0))
    for other, frame, message in [
        (cx.fit("I(2 * y) ~ x + kind", data, by="shop"), data, "different responses"),
        (cx.fit("y ~ z + kind", data, by="shop"), data, "different rows: only one has row 7"),
        (cx.fit(FORMULA, data[:150], by="shop"), data, "'b' has other rows.*150.*200"),
        (cx.fit(FORMULA, changed, by="shop"), data, "'b' has other rows.*other values"),
        (fit, data.assign(shop=data.shop.replace("a", "z")), "'a' has other rows"),
        ("y ~ x", data, "maps 'b' to a str"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            cx.compare_fits({"a": fit, "b": other}, frame)


def test_a_fit_owns_its_rows_and_a_long_stream_discards_them(data, monkeypatch):
    y = data.y.to_numpy(copy=True)
    frame = pd.DataFrame({**data, "y": y}, copy=False)
    fit = cx.fit(FORMULA, frame, by="shop")
    expected = fit.summarize_groups()
    y[:] = 0
    pd.testing.assert_frame_equal(fit.summarize_groups(), expected)
    is_early = data.shop != "a"
    early = cx.fit(FORMULA, data[is_early], by="shop")
    pd.testing.assert_frame_equal(early.update(data[~is_early]).summarize_groups(), expected)
    monkeypatch.setattr(sample, "MAX_KEPT_VALUES", 799)
    streamed = early.update(data[~is_early])
    pd.testing.assert_frame_equal(streamed.summarize_groups(), expected.assign(loo=np.nan))
    assert_allclose(cx.compare_fits({"a": streamed}, data).loo, expected.loo.sum())


@pytest.mark.slow
def test_a_named_prior_is_in_the_units_of_its_coefficient(data):
    # Shop c has no information about x, and shop e too few rows for a noise estimate of its own.
    data = pd.concat([data.assign(x=data.x.mask(data.shop == "c", 0)), data[:4].assign(shop="e")])
    fit = cx.fit(FORMULA, data, by="shop", prior={"x": (0.9, 0.02)})
    summary = fit.summary().set_index(["shop", "term"])
    assert_allclose(summary.loc["c", "x"][["mean", "std"]].astype(float), [0.9, 0.02], rtol=1e-9)
    models = {key: fit_wls(rows, None) for key, rows in data.groupby("shop")}
    totals = np.sum([(model.ssr, model.df_resid) for model in models.values()], axis=0)
    for index, key in [(0, "a"), (3, "d"), (4, "e")]:
        model = models[key]
        squares, df = totals if key == "e" else (model.ssr, model.df_resid)
        root = np.sqrt(squares / (df - 2)) / 0.02
        # The prior is one more row.
        X, y = np.vstack([model.model.exog, [0, root, 0]]), np.append(model.model.endog, 0.9 * root)
        with warnings.catch_warnings(action="ignore"):
            expected = sm.OLS(y, X).fit().conf_int()[1]
        assert_allclose(summary.loc[key, "x"][["lower", "upper"]].astype(float), expected, 1e-9)
        assert_allclose(fit.prior[index].precision[1, 1], root**2, rtol=1e-5)
    with jax.enable_x64():
        rows = data[data.shop == "a"]
        expected = cx.loo(fit.prior[0], build_design(rows), rows.y.to_numpy()).sum()
    assert_allclose(fit.summarize_groups().loo[0], expected, rtol=1e-9)
    scaled = data.assign(x=data.x * 1e3, y=data.y * 1e-6)
    rescaled = cx.fit(FORMULA, scaled[:99], by="shop", prior={"x": (0.9e-9, 0.02e-9)})
    assert_allclose(
        rescaled.update(scaled[99:]).summary()["std"][1::3] * 1e9, summary["std"][1::3], rtol=1e-9
    )


def test_bad_priors_name_the_cause(data):
    for prior, message in [
        ({"z": (0, 1)}, r"prior names 'z'.*'Intercept', 'x', 'kind\[T.old\]'"),
        ({"kind": (0, 1)}, r"Did you mean 'kind\[T.old\]'"),
        ({"x": (0, 0)}, "std above 0"),
        ({"x": 1.0}, r"must be \(mean, std\)"),
        ({"x": (np.nan, 1)}, "finite mean"),
        ({"x": (0, 1), "`x`": (0, 1)}, "each term once"),
    ]:
        with pytest.raises(ValueError, match=message):
            cx.fit(FORMULA, data, by="shop", prior=prior)
    with pytest.raises(ValueError, match="at least 3 degrees of freedom"):
        cx.fit(FORMULA, data.assign(y=1.0), by="shop", prior={"x": (0, 1)})
    with pytest.raises(ValueError, match="no population"):
        cx.fit(FORMULA, data, by="shop", prior="flat").summarize_population()


@pytest.mark.slow
def test_a_known_variance_gives_normal_results(data):
    prior = cx.NormalGamma.from_known_variance(np.zeros(3), 0.0, 100.0)
    fit = cx.fit(FORMULA, data, by="shop", prior=prior)
    groups = fit.summarize_groups()
    assert_allclose(groups.sigma, 10)
    for index, (_, rows) in enumerate(data.groupby("shop")):
        model = fit_wls(rows, None)
        assert_allclose(fit.summary()["std"][3 * index + 1], model.bse[1] * 10 / model.scale**0.5)
        complement = 1 - np.diag(model.model.exog @ np.linalg.pinv(model.model.exog))
        densities = stats.norm.logpdf(model.resid / complement, scale=10 / complement**0.5)
        assert_allclose(groups.loo[index], densities.sum(), rtol=1e-9)


TIME_CONVERSIONS = {
    "dates": lambda times: times.dt.date,
    "nanoseconds": lambda times: times.dt.as_unit("ns"),
    "time zones": lambda times: times.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
    "periods": lambda times: times.dt.to_period("D"),
    "durations": lambda times: times - pd.Timestamp(0),
    "Arrow": lambda times: times.astype("timestamp[ms][pyarrow]"),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", TIME_CONVERSIONS)
def test_times_are_regressors_in_days(data, form):
    data = data.assign(x=(data.x + 19_000).mask(data.index == 5))
    times = TIME_CONVERSIONS[form](pd.to_datetime(data.x, unit="D"))
    frames = [data.assign(x=times)]
    if form != "periods":
        frames.append(pa.Table.from_pandas(frames[0]))
    for formula in (FORMULA, "y ~ center(x) + kind", "y ~ np.sqrt(x) + kind"):
        expected = cx.fit(formula, data, by="shop")
        for frame in frames:
            fit = cx.fit(formula, frame, by="shop")
            assert_allclose(fit.summary()["upper"], expected.summary()["upper"], rtol=1e-10)
            assert_allclose(fit.predict(frame[:9])["mean"], expected.predict(data[:9])["mean"])
            assert ("x is in days" in repr(fit)) == (formula == FORMULA)
            with pytest.raises(TypeError, match="'x' holds"):
                fit.predict(data)


@pytest.mark.parametrize("library", [lambda frame: frame, to_polars])
def test_a_pickle_is_versioned_and_names_no_private_class(data, library):
    frame = library(data.assign(kind=data.kind == "old"))
    fit = cx.fit("y ~ scale(x) + kind", frame, by="shop", weights="w")
    stored = pickle.dumps(fit)
    strings = {
        argument for _, argument, _ in pickletools.genops(stored) if isinstance(argument, str)
    }
    assert not [name for name in strings if name.startswith(("conjax._", "narwhals"))]
    loaded = pickle.loads(stored)
    assert repr(loaded.update(frame)) == repr(fit.update(frame))
    assert loaded.summarize_groups().equals(fit.summarize_groups())
    with pytest.raises(ValueError, match="version 2.*newer conjax"):
        object.__new__(cx.Fit).__setstate__(fit.__getstate__() | {"version": 2})
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.dropped = 1


def test_a_stored_pickle_of_version_1_loads_and_updates():
    """The file holds the fit of `early` to the first 100 rows."""
    data = generate_shops()
    early = cx.fit("y ~ center(x) + kind", data[:100], by="shop", weights="w")
    loaded = pickle.loads((Path(__file__).parent / "fit_version_1.pickle").read_bytes())
    expected = early.update(data[100:]).summarize_groups()
    pd.testing.assert_frame_equal(loaded.update(data[100:]).summarize_groups(), expected)
