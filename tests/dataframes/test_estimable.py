"""Rank-deficient groups give what is estimable, and `predict` isolates invalid rows."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import statsmodels.api as sm
from numpy.testing import assert_allclose

import conjax as cx

pytestmark = pytest.mark.usefixtures("float32")


def find_estimable_rows(X, rows):
    return np.linalg.norm(rows @ scipy.linalg.null_space(X, 1e-10), axis=1) < 1e-8


def compare_with_statsmodels(summary, predictions, X, y, new_rows, weights=1.0):
    """Asserts agreement for one group. `predictions` are for `new_rows`, with weight 1."""
    # statsmodels warns of a deficient rank, which is the case under test.
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        model = sm.WLS(y, X, weights).fit()
        intervals = model.conf_int()
        predicted = model.get_prediction(new_rows, weights=1.0)
        predicted_intervals = predicted.conf_int(obs=True)
    cases = [
        (summary, np.eye(X.shape[1]), model.params, intervals),
        (predictions, new_rows, predicted.predicted_mean, predicted_intervals),
    ]
    for frame, rows, means, bounds in cases:
        is_estimable = find_estimable_rows(X, rows)
        actual = frame[["mean", "lower", "upper"]].to_numpy()
        expected = np.column_stack([means, bounds])
        expected[~is_estimable] = np.nan
        status = "perfect fit" if model.ssr < 1e-20 else "ok"
        if not model.df_resid:
            expected[:, 1:] = np.nan
            status = "too few rows"
        assert_allclose(actual, expected, rtol=1e-8, atol=1e-8)
        assert list(frame.status) == list(np.where(is_estimable, status, "not estimable"))


def test_a_level_that_one_group_lacks_is_not_estimable():
    data = pd.DataFrame(
        {"key": [*"AAAAAABBBB"], "f": [*"aabbccaabb"], "y": [1, 2, 3, 5, 6, 9, 10, 12, 15, 17]}
    )
    fit = cx.fit("y ~ f", data, by="key")
    assert_allclose(fit.summary()["mean"][3:], [11, 5, np.nan])
    assert list(fit.summary().status[3:]) == ["ok", "ok", "not estimable"]
    assert_allclose(fit.predict(data[:6:2].assign(key="B"))["mean"], [11, 16, np.nan])


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1.0, 1e-40, 1e40])
@pytest.mark.parametrize("prior", [None, "given"])
def test_small_groups_equal_statsmodels_in_any_unit(prior, unit):
    rng = np.random.default_rng(0)
    row_count = 150
    data = pd.DataFrame(
        {
            "key": rng.integers(30, size=row_count),
            "f": rng.choice([*"abc"], row_count),
            "x": rng.choice([0.1, 0.7], row_count, p=[0.8, 0.2]),
            "w": rng.uniform(0.5, 2, row_count),
            "y": rng.normal(size=row_count),
        }
    )
    X = np.column_stack([np.ones(row_count), data.f == "b", data.f == "c", data.x])
    scaled = data.assign(x=data.x * unit)
    fit = cx.fit("y ~ f + x", scaled, by="key", weights="w", prior=prior and cx.flat_prior(4))
    summary = fit.summary()
    summary.loc[summary.term == "x", ["mean", "lower", "upper"]] *= unit
    assert set(summary.status) == {"ok", "not estimable", "too few rows"}
    for key, rows in data.groupby("key"):
        predictions = fit.predict(scaled[:20].assign(key=key, w=1.0))
        arrays = X[rows.index], rows.y.to_numpy(), X[:20], rows.w.to_numpy()
        compare_with_statsmodels(summary[summary.key == key], predictions, *arrays)


def test_a_partly_flat_prior_gives_the_posterior_without_the_dependent_column():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(12, 2)), columns=["x", "y"]).assign(c=3.0)
    full = cx.fit("y ~ c + x", data, prior=cx.NormalGamma([0, 0, 1], [0, 0, 4], 2, 3))
    reduced = cx.fit("y ~ x", data, prior=cx.NormalGamma([0, 1], [0, 4], 2, 3))
    assert list(full.summary().status) == ["not estimable", "not estimable", "ok"]
    assert_allclose(full.summary().iloc[-1, 1:6].tolist(), reduced.summary().iloc[-1, 1:6].tolist())
    pd.testing.assert_frame_equal(full.predict(data), reduced.predict(data))


@pytest.mark.slow
def test_chem97_equals_statsmodels(reference_data):
    data = pd.read_csv(reference_data / "chem97.csv")
    fit = cx.fit("score ~ gcsecnt + gender + age", data, by="school")
    summary = fit.summary()
    predictions = fit.predict(data)
    assert np.isfinite(predictions["mean"]).all()
    school = summary[(summary.school == 2) & (summary.term == "gcsecnt")]
    assert_allclose(school["mean"], 2.52, atol=0.005)
    X = np.column_stack([np.ones(len(data)), data.gcsecnt, data.gender == "M", data.age])
    for (_, rows), (_, terms) in zip(
        data.groupby("school"), summary.groupby("school"), strict=True
    ):
        arrays = X[rows.index], rows.score.to_numpy(float), X[rows.index]
        compare_with_statsmodels(terms, predictions.loc[rows.index], *arrays)


def test_an_invalid_row_of_predict_affects_no_other():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(1, 2, (40, 4)), columns=["x", "z", "w", "y"])
    data = data.assign(key="A", f=["a", "b"] * 20)
    fit = cx.fit("y ~ bs(x, df=1, degree=1) + np.log(z) + f", data, by="key", weights="w")
    changes = [
        ("x", 9.0, "invalid value"),
        ("x", np.inf, "invalid value"),
        ("z", -1.0, "invalid value"),
        ("w", -1.0, "invalid value"),
        ("z", np.nan, "missing value"),
        ("key", None, "missing value"),
        ("f", "c", "unknown level"),
        ("key", "B", "unknown group"),
    ]
    changed = data.copy()
    for row, (name, value, _) in enumerate(changes):
        changed.loc[row, name] = value
    predictions = fit.predict(changed)
    pd.testing.assert_frame_equal(predictions[8:], fit.predict(data)[8:])
    assert predictions.iloc[:8, :4].isna().all(axis=None)
    for row, (_, _, status) in enumerate(changes):
        assert predictions.status[row] == fit.predict(changed[row : row + 1]).status[row] == status
    with pytest.raises(ValueError, match="row 0.*'x' is 9.0.*upper_bound"):
        fit.update(changed[:1])
