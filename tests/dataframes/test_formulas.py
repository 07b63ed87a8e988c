"""A formula means what it says, on the first data and on later ones."""

import pickle
import re

import numpy as np
import pandas as pd
import patsy
import polars as pl
import pytest
from numpy.testing import assert_allclose

import conjax as cx

pytestmark = pytest.mark.usefixtures("float32")


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    row_count = 60
    frame = pd.DataFrame(rng.uniform(1, 9, (row_count, 3)), columns=["x", "z", "y"])
    return frame.assign(
        g=rng.choice(["a", "b", "c"], row_count),
        flag=rng.random(row_count) < 0.5,
        t=pd.date_range("2020-01-01", periods=row_count, freq="19D"),
    )


@pytest.fixture
def incomplete(data):
    return data.assign(x=data.x.mask(data.index % 7 == 3), g=data.g.mask(data.index % 11 == 5))


def get_means(fit):
    return fit.summary()["mean"].to_numpy()


def assert_equals_least_squares(fit, column, y):
    """`fit` has an intercept and `column`, without the rows in which that or `y` is NaN."""
    X = np.column_stack([np.ones(len(y)), np.asarray(column, float)])
    is_complete = np.isfinite(X[:, 1] + np.asarray(y))
    assert fit.dropped == np.sum(~is_complete)
    assert_allclose(get_means(fit), np.linalg.lstsq(X[is_complete], y[is_complete])[0], rtol=1e-8)


def test_a_quantile_is_that_of_the_first_data():
    x = np.array([1, 2, 3, 50, 4, 5, 6, 7, 8, 9, 2.5])
    data = pd.DataFrame({"x": x, "y": 2 * np.minimum(x, 9) + 0.1 * (-1) ** np.arange(11)})
    fit = cx.fit("y ~ I(x.clip(upper=x.quantile(0.9)))", data)
    assert_allclose(fit.predict(data[3:4])["mean"], 17.95, atol=0.005)
    both = pd.concat([data, data[3:4]])
    assert_equals_least_squares(fit.update(data[3:4]), np.minimum(both.x, 9), both.y)


@pytest.mark.parametrize(
    "term",
    [
        "I(x - x.mean())",
        "I(x / np.max(x))",
        "I(x > np.median(x))",
        "I(x / len(x) + x.iloc[0])",
        "I(center(x) * center(x))",
        "I((t - t.min()).dt.days)",
        "I(t.dt.isocalendar().week)",
        "I(g == g.mode()[0])",
        "g.map(z.groupby(g).mean())",
        "x.isin(x.nlargest(9))",
        "np.interp(x, np.sort(x), np.sort(z))",
        "np.digitize(x, np.quantile(x, [0.3, 0.6]))",
        "np.select([x < 3, x < 6], [0, z], default=z.max())",
        "bs(x, knots=np.quantile(x, [0.5]), degree=1)",
        "cr(x, df=2, constraints='center')",
        "poly(x, 2)",
        "np.mean([x, z - z.mean()], axis=0)",
        "np.maximum.reduce([x, z])",
        "np.column_stack([x, z])",
        "np.polyval([1, 2, 0], x)",
        "np.float32(x)",
        "scale(x):flag",
        "C(g.str.upper())",
        "x.map(lambda value: np.log(value))",
        "Q('x')",
    ],
)
def test_a_row_predicts_the_same_alone_as_in_the_fit(data, term):
    fit = pickle.loads(pickle.dumps(cx.fit(f"y ~ {term}", data)))
    fitted = fit.predict(data)["mean"]
    # Least-squares residuals are orthogonal to the fitted values.
    assert abs((data.y - fitted) @ fitted) < 1e-8
    for row in (0, 17, data.x.argmax()):
        assert_allclose(fit.predict(data[row : row + 1])["mean"], fitted[row], rtol=1e-12)


@pytest.mark.parametrize(
    "term",
    [
        "x.rank()",
        "x.cummax()",
        "x.apply('cumsum')",
        "I(x.groupby(g).transform('mean'))",
        "x.shift(1, fill_value=0)",
        "x.fillna(0, limit=1)",
        "x.map(lambda value: value - x.mean())",
        "I(g.astype('category').cat.codes)",
        "I(x * np.arange(60))",
        "np.maximum.accumulate(x)",
        "center(np.sort(x))",
        "np.mean([x, z.rank()], axis=0)",
        "scale(x, center=x.groupby(g).transform('mean'))",
        "standardize(x, rescale=z)",
        "np.nan_to_num(x.where(flag), nan=z.to_numpy())",
    ],
)
def test_code_that_is_not_elementwise_fits_but_takes_no_new_data(data, term):
    fit = cx.fit(f"y ~ {term}", data)
    assert set(fit.summary().status) == {"ok"}
    for call in (fit.predict, fit.update):
        with pytest.raises(ValueError, match="not known to be elementwise"):
            call(data)


def test_a_response_that_is_not_elementwise_still_predicts(data):
    fit = cx.fit("y.rank() ~ x", data)
    assert_allclose(fit.predict(data)["mean"].mean(), 30.5)
    with pytest.raises(ValueError, match="not known to be elementwise"):
        fit.update(data)


def test_a_running_sum_includes_the_dropped_rows(data):
    data = data.assign(y=data.y.mask(data.index == 9))
    assert_equals_least_squares(cx.fit("y ~ x.cumsum()", data), data.x.cumsum(), data.y)


@pytest.mark.parametrize(
    "code", ["x.sort_values().values", "x[::-1].to_numpy()", "np.array(x.groupby(g).mean()[g])"]
)
def test_an_array_is_aligned_by_position(data, code):
    column = eval(code, {"np": np}, data)
    assert_equals_least_squares(cx.fit(f"y ~ I({code})", data), column, data.y)


MISSING_VALUE_CASES = {
    "x.replace(np.nan, 0)": lambda d: d.x.fillna(0),
    "x.fillna(x.mean())": lambda d: d.x.fillna(d.x.mean()),
    "I(np.log(x).fillna(z))": lambda d: np.log(d.x).fillna(d.z),
    "np.nan_to_num(x)": lambda d: d.x.fillna(0),
    "np.fmax(x, 5)": lambda d: np.fmax(d.x, 5),
    "np.sum([x, z, flag], axis=0)": lambda d: d.x + d.z + d.flag,
    "np.nanmean([x, z], axis=0)": lambda d: d[["x", "z"]].mean(axis=1),
    "x.isna()": lambda d: d.x.isna(),
    "x.where(x.notna(), z)": lambda d: d.x.fillna(d.z),
    "np.where(flag, x, z)": lambda d: np.where(d.flag, d.x, d.z),
    "np.select([x.isna(), x > 5], [0, 1], 2)": lambda d: np.where(d.x > 5, 1, 2) * d.x.notna(),
    "I(x.isna() | (x > 5))": lambda d: ~(d.x <= 5),
    "I(~((x > 5) & flag))": lambda d: (~((d.x > 5) & d.flag)).mask(d.x.isna() & d.flag),
    "I(~((x > 5) | ~flag))": lambda d: ((d.x <= 5) & d.flag).mask(d.x.isna() & d.flag),
    "I(g.str.upper().str.contains('A', na=False))": lambda d: d.g == "a",
    "I(g.astype('category').fillna('new') == 'new')": lambda d: d.g.isna(),
    "np.logical_or(x.isna(), x > 5)": lambda d: ~(d.x <= 5),
    "g.isin(['a', np.nan])": lambda d: ~d.g.isin(["b", "c"]),
    "g.str.contains('a', na=False)": lambda d: d.g == "a",
    "I(g.fillna('a') == 'a')": lambda d: ~d.g.isin(["b", "c"]),
    "g.map({'a': 1, 'b': 2, 'c': 4})": lambda d: d.g.map({"a": 1, "b": 2, "c": 4}),
    "I(x > 5)": lambda d: (d.x > 5).mask(d.x.isna()),
    "np.where(x > 5, 1, 0)": lambda d: (d.x > 5).mask(d.x.isna()),
    "I(g == 'a')": lambda d: (d.g == "a").mask(d.g.isna()),
    "I(x - np.median(x))": lambda d: d.x - d.x.median(),
    "center(x)": lambda d: d.x - d.x.mean(),
}


@pytest.mark.parametrize("term", MISSING_VALUE_CASES)
def test_a_row_is_dropped_only_if_its_value_is_missing(incomplete, term):
    fit = cx.fit(f"y ~ {term}", incomplete)
    column = np.asarray(MISSING_VALUE_CASES[term](incomplete), float)
    assert_equals_least_squares(fit, column, incomplete.y)
    expected = get_means(fit)[0] + get_means(fit)[1] * column
    assert_allclose(fit.predict(incomplete)["mean"], expected)
    # Alone, a column of None has no type.
    for row in (3, 5):
        alone = incomplete[row : row + 1].astype(object)
        assert_allclose(fit.predict(alone.where(alone.notna(), None))["mean"], expected[row])


@pytest.mark.parametrize(
    "term",
    ["x.ffill()", "x.interpolate()", "np.where(x > 0, x, 0)", "x.map(lambda value: value > 5)"],
)
def test_code_that_may_hide_a_missing_value_raises(incomplete, term):
    with pytest.raises(ValueError, match="gives a value in row 3.*'x' is nan"):
        cx.fit(f"y ~ {term}", incomplete)
    assert (
        cx.fit(f"y ~ {term}", incomplete.assign(y=incomplete.y + incomplete.x)).dropped
        == incomplete.x.isna().sum()
    )


def test_the_left_side_is_arithmetic():
    data = pd.DataFrame({"x": range(4), "before": [5, 9, 2, 20], "after": [6.1, 11.9, 6.9, 27.1]})
    assert_allclose(get_means(cx.fit("after - before ~ x", data)), [1, 2])


@pytest.mark.parametrize("response", ["y / z", "y * z", "y**2", "-y", "y - 1", "2 * np.log(y) - z"])
def test_each_operator_on_the_left_side_is_applied(data, response):
    expected = eval(response, {"np": np}, data)
    assert_equals_least_squares(cx.fit(f"{response} ~ x", data), data.x, expected)


@pytest.mark.parametrize(
    "formula, message",
    [
        ("y ~ x + x**2", r"I\(x \*\* 2\)"),
        ("y ~ x^2", r"I\(x \*\* 2\)"),
        ("y ~ np.log(x)**2", r"I\(np.log\(x\) \*\* 2\)"),
        ("y ~ x*x", "'x' on both sides"),
        ("y ~ x:(x + z)", "'x' on both sides"),
        ("y ~ 0 + 3:g", r"I\(3 \* x\)"),
        ("y ~ x - z", "removes 'z'"),
        ("y ~ -x + z", "removes 'x'"),
        ("y ~ z:(x - 1)", "removes '1'"),
        ("y ~ . - unknown", "removes 'unknown'"),
        ("y ~ x + C(x > 0)", "only one level"),
        ("y ~ offset(x)", "Cannot evaluate.*'offset'"),
        ("y ~ I(np.log(x - 5) > 0)", "not finite in row"),
        ("y ~ I(lag(x) > 5)", "not finite in row 0"),
        ("y ~ x + (1|g)", "`by=`"),
        ("y ~ x + (z", "Cannot parse"),
        ("y ~ x + 'z'", "Cannot parse"),
        ("y ~ 0", "no terms"),
        ("y ~ x ~ z", "response ~ terms"),
        ("y ~ bs(x, knots=[20])", "knots must lie between"),
        ("y ~ poly(flag, 2)", "at least 3 distinct values"),
    ],
)
def test_a_formula_with_an_invalid_or_ineffective_part_raises(data, formula, message):
    with pytest.raises(ValueError, match=message) as error:
        cx.fit(formula, data)
    assert "\x1b" not in str(error.value)


@pytest.mark.parametrize(
    "formula, terms",
    [
        ("y ~ (x + z)**2", ("Intercept", "x", "z", "x:z")),
        ("y ~ x*z - x:z", ("Intercept", "x", "z")),
        ("y ~ x:z + x - 1", ("x", "x:z")),
        ("y~-1+x", ("x",)),
        ("y ~ 0 + x - 1", ("x",)),
        ("y - z ~ . - g - t - y", ("Intercept", "x", "flag")),
        ("y ~ x * flag", ("Intercept", "x", "flag", "x:flag")),
        ("y ~ x:flag", ("Intercept", "x:flag[False]", "x:flag[True]")),
    ],
)
def test_operators_expand_to_the_expected_terms(data, formula, terms):
    assert cx.fit(formula, data).terms == terms


@pytest.mark.parametrize(
    "term, compute_column",
    [
        ("exp10(x / 9)", lambda d: 10 ** (d.x / 9)),
        ("exp2(x)", lambda d: 2**d.x),
        ("log10(x)", lambda d: np.log(d.x) / np.log(10)),
        ("scale(x)", lambda d: (d.x - d.x.mean()) / d.x.std()),
        ("scale(x, center=2, scale=3)", lambda d: (d.x - 2) / 3),
        ("standardize(x)", lambda d: (d.x - d.x.mean()) / d.x.std(ddof=0)),
        ("I(flag + (x > 5))", lambda d: 1 * d.flag + 1 * (d.x > 5)),
        ("I(-flag)", lambda d: -1 * d.flag),
        ("np.exp(flag)", lambda d: np.where(d.flag, np.e, 1)),
        ("I(t.dt.year ** 3)", lambda d: d.t.dt.year.astype(float) ** 3),
        ("I(g.astype('category').map({'a': 0, 'b': 1, 'c': 2}))", lambda d: d.g.map("abc".find)),
    ],
)
def test_transforms_equal_their_definitions(data, term, compute_column):
    fit = cx.fit(f"y ~ {term}", data)
    column = np.asarray(compute_column(data), float)
    assert_allclose(get_means(fit)[1], np.cov(column, data.y)[0, 1] / column.var(ddof=1))
    assert_allclose(get_means(fit)[0], data.y.mean() - get_means(fit)[1] * column.mean())


@pytest.mark.parametrize(
    "term",
    [
        "bs(x, knots=[6, 3], degree=1)",
        "bs(x, df=3, degree=2)",
        "cr(x, df=3, constraints='center')",
        "cc(x, df=3, constraints='center')",
        "C(g, Sum)",
        "C(g, Poly)",
        "C(g, Diff)",
        "C(g, Helmert)",
        "C(g, Treatment('b'))",
    ],
)
def test_splines_and_contrasts_equal_patsy(data, term):
    expected = np.linalg.lstsq(patsy.dmatrix(term, data), data.y)[0]
    assert_allclose(get_means(cx.fit(f"y ~ {term}", data)), expected, rtol=1e-9)


@pytest.mark.parametrize("values", [[0.1] * 6, [5.0] * 6, [0.1 + 0.2, 0.3] * 3])
@pytest.mark.parametrize("term", ["scale(c)", "standardize(c)", "poly(c, 1)"])
def test_rounding_error_is_not_scaled_up(data, term, values):
    prior = cx.NormalGamma(np.zeros(3), 1, 1, 1)
    with pytest.raises(ValueError, match=f"{re.escape(term)}.*data that vary"):
        cx.fit(f"y ~ x + {term}", data[:6].assign(c=values), prior=prior)


def test_a_centred_constant_is_zero(data):
    summary = cx.fit("y ~ 0 + x + center(c)", data[:6].assign(c=0.1)).summary()
    assert list(summary.status) == ["ok", "not estimable"]


def test_an_unused_level_adds_no_column(data):
    data = data.assign(g=pd.Categorical(data.g, ["none", "c", "a", "b"], ordered=True))
    indicators = np.column_stack([data.g == level for level in "cab"])
    X = np.column_stack(
        [np.ones(len(data)), indicators[:, 1:], indicators * data[["x"]].to_numpy()]
    )
    expected = np.linalg.lstsq(X, data.y)[0]
    assert_allclose(get_means(cx.fit("y ~ g + x:g", data)), expected)
    assert_allclose(get_means(cx.fit("y ~ g + x:C(g)", data)), expected)


@pytest.mark.parametrize("term", ["b", "I(b == True)"])
def test_a_boolean_without_an_intercept_has_both_levels(term):
    data = pd.DataFrame({"b": [False, False, True, True], "y": [2, 4, 9, 11]})
    assert_allclose(cx.fit(f"y ~ 0 + {term}", data).predict(data)["mean"], [3, 3, 10, 10])
    assert_allclose(cx.fit("y ~ 0 + b", data).predict(pd.DataFrame({"b": [0.5]}))["mean"], 6.5)


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.from_pandas])
@pytest.mark.parametrize("template", ["{}", "${},000"])
def test_a_non_numeric_cell_is_named(data, convert, template):
    text = data.x.astype(int).map(template.format).mask(data.index == 4, "-")
    frame = convert(data.assign(x=text))
    for formula in ("y ~ x", "y ~ z:x", "y ~ I(2 * x)", "x ~ z"):
        with pytest.raises(TypeError, match="'x' holds numbers as text, and '-' in row 4"):
            cx.fit(formula, frame)
    assert len(cx.fit("y ~ C(x)", frame).terms) == text.nunique()


def test_a_labelled_prior_is_not_read_by_position():
    labelled = pd.Series({"x": 2.0, "Intercept": 1.0})
    for arguments in [(labelled, 1.0), (np.zeros(2), labelled)]:
        with pytest.raises(TypeError, match=r"labels \['x', 'Intercept'\].*fit.terms"):
            cx.NormalGamma(*arguments, 1, 1)
    assert_allclose(cx.NormalGamma(pd.Series([1.0, 2.0]), 1, 1, 1).mean, [1, 2])


@pytest.mark.parametrize(
    "term, message",
    [
        ("I(x^2)", "For a power"),
        ("I((t - t.min()).dt.days^2)", "For a power"),
        ("I(x * (10^3))", "For a power"),
        ("I(t.dt.month > 3 & flag)", "parentheses around each comparison"),
        ("I(flag | x)", "take booleans"),
        ("I(~t.dt.month)", "take booleans"),
    ],
)
def test_logical_operators_reject_numbers_other_than_indicators(data, term, message):
    with pytest.raises(ValueError, match=message):
        cx.fit(f"y ~ {term}", data)


@pytest.mark.parametrize(
    "term", ["I(~flag)", "I(flag & (x > 5))", "I((x > 5) | flag)", "I(flag ^ (x > 5))"]
)
def test_logical_operators_take_indicators_as_booleans(data, term):
    data = data.assign(flag=data.flag.astype("boolean").mask(data.index % 7 == 3))
    expected = eval(term[1:], {}, data).to_numpy(float, na_value=np.nan)
    fit = cx.fit(f"y ~ {term}", data.astype({"flag": "Int64"}))
    assert_equals_least_squares(fit, expected, data.y)


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.from_pandas])
@pytest.mark.parametrize(
    "term, compute_column",
    [
        ("I(k.astype(str).str[-1] == '0')", lambda k: k % 10 == 0),
        ("I(k.astype(str).str.len())", lambda k: 1 + (k > 9).astype("Int64")),
        ("I((k // 10).astype('str') == '1')", lambda k: k > 9),
        ("I((k / 2).astype(str) == '1.0')", lambda k: k == 2),
    ],
)
def test_integers_convert_to_text_without_a_fraction(data, term, compute_column, convert):
    data = data.assign(k=data.t.dt.month.astype("Int64").mask(data.index == 3))
    fit = cx.fit(f"y ~ {term}", convert(data))
    column = compute_column(data.k).to_numpy(float, na_value=np.nan)
    assert_equals_least_squares(fit, column, data.y)
    expected = get_means(fit)[0] + get_means(fit)[1] * column
    assert_allclose(fit.predict(data.astype({"k": float}))["mean"], expected)
    assert list(fit.predict(data[3:4]).status) == ["missing value"]


@pytest.mark.parametrize("method", ["astype", "map", "apply"])
def test_rounded_integers_do_not_convert_to_text(data, method):
    with pytest.raises(ValueError, match="rounds integers"):
        cx.fit(f"y ~ C(k.{method}(str))", data.assign(k=2**53 + data.index % 3))


@pytest.mark.parametrize(
    "term, message",
    [
        ("sqrt(x)", "Write np.sqrt"),
        ("factor(g)", "no function 'factor'.*such as C"),
        ("pd.cut(x, 3)", "no module but `np`"),
        ("I(3 < x < 6)", r"\(a < x\) & \(x < b\)"),
        ("max(x, 3)", "np.maximum"),
        ("x.diff()", "row 0.*To drop such rows"),
        ("np.log(a.b)", "write it as `a.b`"),
    ],
)
def test_an_error_says_how_to_change_the_formula(data, term, message):
    with pytest.raises(ValueError, match=message):
        cx.fit(f"y ~ {term}", data.assign(**{"a.b": data.z}))
