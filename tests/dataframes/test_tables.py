"""`fit` against statsmodels. Most formulas have three terms, so that they share programs."""

import datetime
import decimal
import pickle
import sys

import jax
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import conjax as cx
from tests.compilations import count_compilations
from tests.dataframes.shops import FORMULA, generate_shops, to_polars

matplotlib.use("agg")
pytestmark = pytest.mark.usefixtures("float32")

NUMERIC_COLUMNS = ["mean", "std", "lower", "upper", "prob_positive", "n"]


@pytest.fixture
def data():
    return generate_shops()


def predict_values(fit, frame):
    return fit.predict(frame)[NUMERIC_COLUMNS[:4]].to_numpy()


def get_summary_values(fit):
    return fit.summary()[NUMERIC_COLUMNS].to_numpy()


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("by", [None, "shop"])
def test_equals_statsmodels_in_any_units(data, by, weights):
    data = data.assign(x=(data.x + 1e4) * 1e-3, y=data.y * 1e50)
    fit = cx.fit(FORMULA, data, by=by, weights=weights)
    summary = fit.summary(0.9)
    predicted = fit.predict(data, 0.9)
    noiseless = fit.predict(data, 0.9, noise=False)
    assert not jax.config.jax_enable_x64
    assert list(summary) == [by] * bool(by) + ["term", *NUMERIC_COLUMNS, "status"]
    for key, rows in data.groupby(by) if by else [(None, data)]:
        model = smf.wls(FORMULA, rows, weights=rows.w if weights else 1.0).fit()
        actual = (summary[summary.shop == key] if by else summary).set_index("term")
        actual = actual.loc[model.params.index]
        marginal = stats.t(model.df_resid, model.params, model.bse)
        assert_allclose(actual[["lower", "upper"]], model.conf_int(0.1), rtol=1e-8)
        assert_allclose(actual["mean"], model.params, rtol=1e-9)
        assert_allclose(actual["std"], marginal.std(), rtol=1e-9)
        assert_allclose(actual.prob_positive, marginal.sf(0), rtol=1e-6)
        assert set(actual.n) == {len(rows)} and set(actual.status) == {"ok"}
        prediction = model.get_prediction()
        for frame, obs in ((predicted, True), (noiseless, False)):
            bounds = frame.loc[rows.index, ["lower", "upper"]]
            assert_allclose(bounds, prediction.conf_int(obs=obs, alpha=0.1), rtol=1e-7)


def convert_keys_to_dates(data, convert):
    return data.assign(shop=convert(pd.to_datetime(data.shop.map(lambda s: f"20{ord(s) - 80}"))))


FRAME_CONVERSIONS = {
    "shuffled": lambda d: d.sample(frac=1, random_state=0),
    "repeated index": lambda d: d.set_index(d.x.rename(None) // 50),
    "keys in the index": lambda d: d.set_index(["shop", "w"]),
    "int8": lambda d: d.astype({"x": "int8"}),
    "nullable": lambda d: d.convert_dtypes(),
    "objects": lambda d: d.astype(object),
    "decimals": lambda d: d.assign(x=d.x.map(decimal.Decimal)),
    "boolean": lambda d: d.assign(kind=d.kind == "old"),
    "nullable boolean": lambda d: d.assign(kind=(d.kind == "old").astype("boolean")),
    "unused categories": lambda d: d.astype(
        {"kind": pd.CategoricalDtype(["?", "new", "old"]), "shop": pd.CategoricalDtype([*"abcde"])}
    ),
    "Arrow dictionary": lambda d: d.assign(
        shop=pd.arrays.ArrowExtensionArray(pa.array(pd.Categorical(d.shop, [*"abcde"])))
    ),
    "other columns": lambda d: d.assign(note=None, big=np.inf).rename(columns={"big": 0}),
    "dates": lambda d: convert_keys_to_dates(d, lambda dates: dates.dt.date),
    "time zones": lambda d: convert_keys_to_dates(
        d, lambda dates: dates.dt.tz_localize("Asia/Tokyo")
    ),
    "periods": lambda d: convert_keys_to_dates(d, lambda dates: dates.dt.to_period("M")),
    "large ids": lambda d: d.assign(shop=d.shop.map(lambda key: 2**62 + ord(key))),
    "polars": to_polars,
    "polars types": lambda d: to_polars(d).cast(
        {"x": pl.Int8, "kind": pl.Enum(["?", "new", "old"]), "shop": pl.Categorical}
    ),
    "polars boolean": lambda d: to_polars(d.assign(kind=d.kind == "old")),
    "polars dates": lambda d: to_polars(convert_keys_to_dates(d, lambda dates: dates.dt.date)),
}


@pytest.mark.parametrize("form", FRAME_CONVERSIONS)
def test_index_and_column_types_do_not_change_the_fit(data, form):
    reference = cx.fit(FORMULA, data, by="shop")
    frame = FRAME_CONVERSIONS[form](data)
    fit = cx.fit(FORMULA, frame, by="shop")
    assert_allclose(get_summary_values(fit).astype(float), get_summary_values(reference), rtol=1e-9)
    summary = fit.summary()
    predicted = fit.predict(frame)
    assert type(summary) is type(predicted) is type(frame)
    assert "200 rows in 4 groups" in repr(fit)
    if form not in ("objects", "keys in the index"):
        assert summary["shop"].dtype == frame["shop"].dtype
    if isinstance(frame, pd.DataFrame):
        assert predicted.index.equals(frame.index)
    expected = reference.predict(data).loc[frame.index if form == "shuffled" else data.index]
    assert_allclose(
        predicted[NUMERIC_COLUMNS[:4]].to_numpy(), expected[NUMERIC_COLUMNS[:4]], rtol=1e-9
    )
    # The first part lacks a group, which sorts between the others.
    is_early = (data.shop != "b").to_numpy() & (np.arange(len(data)) < 150)
    if form != "shuffled":
        early, late = (
            frame[np.flatnonzero(rows)] if "polars" in form else frame[rows]
            for rows in (is_early, ~is_early)
        )
        updated = cx.fit(FORMULA, early, by="shop").update(late)
        assert_allclose(
            get_summary_values(updated).astype(float), get_summary_values(reference), rtol=1e-9
        )
        assert list(updated.summary()["shop"]) == list(summary["shop"])


@pytest.mark.parametrize("library", [lambda frame: frame, to_polars])
@pytest.mark.parametrize(
    "name", ["size (m²)", "µg", "Sepal.Length", "scale", "é", "^x.*$", "class"]
)
def test_any_column_name_can_be_quoted(data, library, name):
    reference = get_summary_values(cx.fit(FORMULA, data, by="shop"))
    frame = library(data.rename(columns={"x": name}))
    for term in (f"`{name}`", f"I(`{name}` * 1)"):
        assert_allclose(
            get_summary_values(cx.fit(f"y ~ {term} + kind", frame, by="shop")), reference
        )


def test_similar_names_keep_their_own_scalings(data):
    renamed = data.rename(columns={"x": "cost $", "w": "cost %"})
    fit = cx.fit("y ~ scale(`cost $`) + scale(`cost %`)", renamed)
    assert fit.terms[1:] == ("scale(`cost $`)", "scale(`cost %`)")
    assert_allclose(
        get_summary_values(fit), get_summary_values(cx.fit("y ~ scale(x) + scale(w)", data))
    )


@pytest.mark.parametrize(
    "term",
    [
        "I(kind.map({'new': 0, 'old': 1}))",
        "I(kind.map(lambda name: name == 'old'))",
        "I(ordered > 'new')",
        "C(time)",
        "I(time.dt.day - 1)",
    ],
)
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_code_in_a_formula_sees_text_order_and_time_zones(data, library, term):
    days = np.where(data.kind == "old", "2020-01-02", "2020-01-01").astype("M8[ns]")
    if library == "pandas":
        time = pd.Series(days).dt.tz_localize("Asia/Tokyo")
        frame = data.assign(time=time, ordered=pd.Categorical(data.kind, ordered=True))
    else:
        frame = to_polars(data).with_columns(
            time=pl.Series(days).dt.replace_time_zone("Asia/Tokyo"),
            ordered=pl.col("kind").cast(pl.Enum(["new", "old"])),
        )
    fit, reference = cx.fit(f"y ~ x + {term}", frame), cx.fit(FORMULA, data)
    assert_allclose(get_summary_values(fit), get_summary_values(reference))
    assert_allclose(predict_values(fit, frame[:1]), predict_values(reference, data[:1]))


def test_a_weight_of_zero_is_as_if_the_row_were_absent(data):
    extra = data[:9].assign(kind="a third", x=1e3, w=0.0)
    both = pd.concat([data, extra]).set_index("w")
    fit, reference = (cx.fit("y ~ center(x) + kind", frame, weights="w") for frame in (both, data))
    assert_allclose(get_summary_values(fit), get_summary_values(reference))
    assert_allclose(predict_values(fit, both.iloc[:5]), predict_values(reference, data[:5]))
    assert fit.dropped == 0


def test_update_merges_keys_of_different_types(data):
    reference = get_summary_values(cx.fit(FORMULA, data, by="shop"))
    is_early = data.shop != "b"
    ids = data.shop.map(lambda key: 2**60 + ord(key))
    times = convert_keys_to_dates(data, lambda dates: dates.dt.tz_localize("US/Eastern")).shop
    for early, late in [(ids, ids.astype("uint64")), (times, times.dt.tz_convert("UTC"))]:
        fit = cx.fit(FORMULA, data.assign(shop=early)[is_early], by="shop")
        fit = fit.update(data.assign(shop=late)[~is_early])
        assert_allclose(get_summary_values(fit), reference, rtol=1e-9)
        assert fit.groups.shop.dtype == early.dtype
    with pytest.raises(TypeError, match="held time-zoned"):
        fit.predict(data.assign(shop=times.dt.tz_localize(None)))


def test_dot_and_transforms_give_the_expected_terms(data):
    assert cx.fit("y ~ .", data, by="shop", weights="w").terms == ("Intercept", "x", "kind[T.old]")
    large = data.assign(x=(data.x * 1e8).astype(int), year=2000 + (data.kind == "old"))
    fit = cx.fit("y ~ I(x**2) + C(year)", large)
    assert fit.terms == ("Intercept", "I(x ** 2)", "C(year)[T.2001]")
    assert_allclose(
        fit.summary()["mean"][1] * 1e16, smf.ols("y ~ I(x**2) + kind", data).fit().params.iloc[2]
    )


@pytest.mark.parametrize("library", [lambda frame: frame, to_polars])
def test_rows_with_missing_values_are_dropped_under_several_keys(data, library):
    data["day"] = [datetime.date(2020, 1, 1 + row % 2) for row in range(len(data))]
    incomplete = data.astype(object)
    for row, name in enumerate(["x", "y", "kind", "shop", "day", "w"]):
        incomplete.loc[row, name] = None
    incomplete.loc[0, "kind"] = "only in a dropped row"
    fit = cx.fit(FORMULA, library(incomplete), by=["shop", "day"], weights="w")
    single = data[6:].assign(key=data.shop + data.day.astype(str))
    assert_allclose(
        get_summary_values(fit), get_summary_values(cx.fit(FORMULA, single, by="key", weights="w"))
    )
    assert fit.dropped == 6 and "6 dropped" in repr(fit) and fit.groups.shape == (8, 2)
    is_missing = np.isnan(fit.predict(library(incomplete))["mean"].to_numpy())
    assert np.flatnonzero(is_missing).tolist() == [0, 2, 3, 4, 5]
    for unusable in (incomplete[:0], incomplete[:1]):
        assert_allclose(
            get_summary_values(fit.update(library(incomplete)[: len(unusable)])),
            get_summary_values(fit),
        )
        assert len(fit.predict(library(incomplete)[: len(unusable)])) == len(unusable)


def test_degenerate_groups_get_a_status_and_do_not_affect_others(data):
    extra = [
        data[:2].assign(shop="e: two rows"),
        data[data.kind == "old"][:20].assign(shop="f: one kind"),
        data[:5].assign(shop="g: all missing", y=np.nan),
        data[:20].assign(shop="h: constant", y=0.3),
    ]
    fit = cx.fit(FORMULA, pd.concat([data, *extra]), by="shop")
    summary = fit.summary()
    assert list(summary.status[12:]) == [
        *["not estimable"] * 3,
        *["not estimable", "ok", "not estimable"],
        *["not estimable"] * 3,
        *["perfect fit"] * 3,
    ]
    assert list(summary.n[12::3]) == [2, 20, 0, 20]
    assert summary["mean"].isna().equals(summary.status == "not estimable")
    assert_allclose(
        get_summary_values(fit)[:12], get_summary_values(cx.fit(FORMULA, data, by="shop"))
    )
    updated = fit.update(data[:30].assign(shop="f: one kind")).summary()
    assert updated.status[15] == "ok" and fit.summary().status[15] == "not estimable"


def test_update_keeps_the_encoding_and_survives_pickling(data):
    formula = "y ~ center(x) + C(kind, levels=['new', 'old'])"
    first, rest = data[data.kind == "old"], data[data.kind == "new"]
    fit = pickle.loads(pickle.dumps(cx.fit(formula, first))).update(rest)
    reference = cx.fit(FORMULA, data.assign(x=data.x - first.x.mean()))
    assert_allclose(get_summary_values(fit), get_summary_values(reference), rtol=1e-11)


def test_a_given_prior_applies_to_every_group(data):
    fit = cx.fit(FORMULA, data, by="shop", prior=cx.NormalGamma([1, 2, 3], [4, 5, 6], 2, 3))
    expected = []
    for _, rows in data.groupby("shop"):
        X = np.column_stack([np.ones(len(rows)), rows.x, rows.kind == "old"])
        expected.append(np.linalg.solve(X.T @ X + np.diag([4, 5, 6]), X.T @ rows.y + [4, 10, 18]))
    assert fit.posterior.batch_shape == (4,) and fit.posterior.dtype == np.float32
    assert_allclose(fit.posterior.mean, expected, rtol=1e-5)
    with jax.enable_x64():
        assert_allclose(fit.posterior.mean, expected, rtol=1e-6)
        assert fit.posterior.dtype == np.float64
    new = fit.predict(pd.DataFrame({"shop": ["z"], "x": [2], "kind": ["old"]}))
    assert_allclose(
        new[["mean", "std"]].loc[0], [8, (3 * (1 + 1 / 4 + 4 / 5 + 1 / 6)) ** 0.5], 1e-6
    )


@pytest.mark.slow
def test_pooled_groups_borrow_strength(data):
    data = pd.concat([data, data[:1].assign(shop="e")])
    fit = cx.fit(FORMULA, data, by="shop", prior="pooled")
    assert set(fit.summary().status) == {"ok"}
    assert 0.7 < fit.summary()["mean"].iloc[-2] < 1.2
    # Copies of one group are worth more than that group, and less than one common fit.
    alike = pd.concat(data[:40].assign(shop=shop) for shop in "abcde")
    pooled = cx.fit(FORMULA, alike, by="shop", prior="pooled").summary()[:3]
    common = cx.fit(FORMULA, alike).summary()
    assert np.all(abs(pooled["mean"] - common["mean"]) < 0.2 * common["std"])
    assert np.all(common["std"] < pooled["std"])
    assert np.all(pooled["std"] < cx.fit(FORMULA, data[:40]).summary()["std"])
    updated = cx.fit(FORMULA, data[:99], by="shop", prior="pooled").update(data[99:])
    assert_allclose(get_summary_values(updated), get_summary_values(fit), rtol=1e-3, atol=1e-3)
    with pytest.raises(ValueError, match="collinear"):
        cx.fit("y ~ x + I(2 * x)", data, by="shop", prior="pooled")
    mostly_constant = pd.concat([alike.assign(y=5.0), data[:40].assign(shop="f")])[39:]
    stuck = cx.fit(FORMULA, mostly_constant, by="shop", prior="pooled")
    assert set(stuck.summary().status) == {"pooling did not converge"}
    with pytest.raises(ValueError, match="Pooling did not converge"):
        stuck.predict(data)


@pytest.mark.slow
def test_pooled_fit_equals_pool(data):
    """`fit` pads its batch of groups, and `pool` here has no padding."""
    fit = cx.fit(FORMULA, data, by="shop", prior="pooled")
    X = np.c_[np.ones(len(data)), data.x, data.kind == "old"]
    groups = pd.factorize(data.shop, sort=True)[0]
    actual = fit.predict(data[:3].assign(shop="new"))
    with jax.enable_x64():
        prior, posterior, _ = cx.pool(cx.compress_groups(X, data.y.to_numpy(), groups, 4))
        for name in ("mean", "precision", "a", "b"):
            assert_allclose(getattr(fit.posterior, name), getattr(posterior, name), rtol=1e-6)
        assert_allclose(fit.summary()["std"], np.ravel(posterior.std), rtol=1e-6)
        expected = cx.predict(prior, X[:3]).interval()
    assert_allclose([actual.lower, actual.upper], expected, rtol=1e-6)


@pytest.mark.parametrize(
    "formula, change, options, message",
    [
        ("y ~ x + knd", {}, {}, "no column 'knd'.*'kind'"),
        ("y ~ center(z)", {}, {}, "no column 'z'"),
        ("y ~ x", {}, {"by": "shops"}, "no column 'shops'"),
        ("y ~ floor area", {}, {}, "backticks"),
        ("x + kind", {}, {}, "response ~ terms"),
        ("y + w ~ x", {}, {}, "one response"),
        ("y ~ x", {"x": lambda d: 1 / (d.x - d.x[7])}, {}, "'x' is infinite in row 7"),
        ("y ~ np.log(x)", {}, {}, r"'np.log\(x\)' is not finite in row"),
        ("kind ~ x", {}, {}, "response 'kind' holds text"),
        ("C(x > 0) ~ w", {}, {}, "response .* holds text"),
        ("y ~ w", {"w": lambda d: d.w.astype(str)}, {}, "'w' holds numbers as text"),
        ("y ~ C(w)", {}, {}, r"'C\(w\)' has 400 levels"),
        ("y ~ C(x):shop", {}, {}, r"'C\(x\):shop' has \d+ levels"),
        ("y ~ C(kind, levels=['old', '?'])", {}, {}, "kind.* has the level 'new'"),
        ("y ~ x", {"x": 1j}, {}, "'x' holds complex"),
        ("y ~ x", {"x": lambda d: d.x.astype(object).where(d.x > 0, "n/a")}, {}, "'x' mixes"),
        ("y ~ x", {"x": None}, {}, "'x' has no values"),
        ("y ~ C(id)", {"id": lambda d: 2**60 + d.index % 3}, {}, r"C\(id\).*told apart"),
        ("y ~ .", {"1": 2.0}, {}, "column '1'"),
        ("y ~ Intercept", {"Intercept": 2.0}, {}, "named 'Intercept'"),
        ("y ~ x", {}, {"weights": "x"}, "'x' must be at least 0"),
        ("y ~ x", {}, {"weights": "kind"}, "'kind' must be numbers"),
        ("y ~ x", {}, {"weights": np.ones(400)}, "names of columns"),
        ("y ~ x", {"term": 1}, {"by": "term"}, "Rename the column 'term'"),
        ("y ~ x", {}, {"prior": "pooled"}, "needs `by`"),
        ("y ~ x", {}, {"prior": "vague"}, "prior must be 'flat'"),
    ],
)
def test_errors_name_the_column(data, formula, change, options, message):
    data = pd.concat([data, data.assign(w=data.w + 5)], ignore_index=True)
    with pytest.raises((TypeError, ValueError), match=message):
        cx.fit(formula, data.assign(**change), **options)


def test_later_frames_are_checked_against_the_first(data):
    fit = cx.fit(FORMULA, data, by="shop")
    with pytest.raises(ValueError, match="'kind' has the level 'used'"):
        fit.update(data.assign(kind="used"))
    for call in (fit.predict, fit.update):
        with pytest.raises(TypeError, match="'shop' holds numeric values, but held string"):
            call(data.assign(shop=1))
        with pytest.raises(TypeError, match="'x' holds categorical values, but held numerical"):
            call(data.assign(x=data.kind))
        with pytest.raises(TypeError, match="'x' holds numbers as text, and '-' in row 3"):
            call(data.assign(x=data.x.astype(str).mask(data.index == 3, "-")))
    with pytest.raises(ValueError, match="a coefficient for each of"):
        cx.fit(FORMULA, data, prior=cx.flat_prior(2))
    assert_allclose(predict_values(fit, to_polars(data)), predict_values(fit, data))


def test_other_sizes_do_not_recompile(data):
    cx.fit(FORMULA, data, by="shop").summary()
    with count_compilations() as compilations:
        cx.fit(FORMULA, data[data.shop != "a"], by="shop").summary()
    assert not compilations


@pytest.mark.parametrize("groups", [0, 4, 50])
def test_labels_are_escaped_in_html_text_and_plots(data, groups):
    hostile_label = "<script>$\\nope$\x1b[2J"
    keys = [f"{hostile_label}{row % max(groups, 1)}" for row in range(len(data))]
    data = data.assign(**{"<b>": keys, "kind": data.kind.replace("old", "z$\\x$<i>")})
    fit = cx.fit(FORMULA, data, by="<b>" if groups else None)
    html = fit._repr_html_()
    assert not any(tag in html for tag in ("<script>", "<b>", "<i>")) and "&lt;i&gt;" in html
    assert "\x1b" not in repr(fit)
    figure = fit.plot()
    figure.canvas.draw()
    assert len(figure.axes) == 3
    if groups == 4:
        assert_allclose(figure.axes[1].lines[-1].get_xdata(), fit.summary()["mean"][1::3])
    plt.close(figure)


def test_a_missing_extra_gives_its_install_command(data, monkeypatch):
    monkeypatch.setitem(sys.modules, "formulaic", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install .*\[tables\]"):
        cx.fit(FORMULA, data)


def test_code_sees_new_columns_in_the_types_of_the_fit():
    rng = np.random.default_rng(0)
    levels = ["low", "mid", "high"]
    data = pd.DataFrame(
        {
            "t": pd.date_range("2020-01-01", periods=60, freq="7h", tz="UTC", unit="us"),
            "c": pd.Categorical(rng.choice(levels, 60), levels, ordered=True),
            "a": rng.integers(2, size=60),
            "b": rng.integers(2, size=60),
            "y": rng.normal(size=60),
        }
    )
    fit = cx.fit("y ~ t.astype('int64') + I(t.dt.hour) + I(c > 'low') + I(a + b)", data)
    other = data.astype({"t": "datetime64[ns, Asia/Tokyo]", "c": str, "a": bool, "b": bool})
    pd.testing.assert_frame_equal(fit.predict(other), fit.predict(data))
    pd.testing.assert_frame_equal(fit.update(other).summary(), fit.update(data).summary())
    with pytest.raises(ValueError, match="level 'top'"):
        fit.update(other.assign(c="top"))
    for times in (data.t.dt.tz_localize(None), other.t + pd.Timedelta(1, "ns"), 1.0):
        with pytest.raises(TypeError, match="Column 't' holds"):
            fit.predict(data.assign(t=times))
