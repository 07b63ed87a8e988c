"""One table gives one fit, whichever library and column types hold it."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import conjax as cx

pytestmark = pytest.mark.usefixtures("float32")

ROW_COUNT = 48
ROW_SETS = st.sets(st.integers(0, ROW_COUNT - 1), max_size=3)
NUMERIC_COLUMNS = ["mean", "std", "lower", "upper"]


@st.composite
def draw_number_column(draw, values):
    """An Arrow array of `values`, and the same as float64, with nulls and NaN in random rows."""
    arrow_type = draw(st.sampled_from([pa.float64(), pa.float32(), pa.int64(), pa.uint8()]))
    is_null = np.isin(np.arange(ROW_COUNT), list(draw(ROW_SETS)))
    values = values.astype(float)
    if pa.types.is_floating(arrow_type):
        values[list(draw(ROW_SETS))] = np.nan
    return pa.array(values, mask=is_null).cast(arrow_type), np.where(is_null, np.nan, values)


@st.composite
def draw_table(draw):
    """An Arrow table; the same in pandas' default types; and the order of the levels of g."""
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    rows = np.arange(ROW_COUNT)
    arrays, reference = {}, {}
    numbers = {"x": rng.integers(99, size=ROW_COUNT), "y": rng.integers(99, size=ROW_COUNT)}
    for name, values in (numbers | {"key": rows % 2}).items():
        arrays[name], reference[name] = draw(draw_number_column(values))
    flags = pd.Series(rng.random(ROW_COUNT) < 0.5, dtype=object).mask(
        np.isin(rows, [*draw(ROW_SETS)])
    )
    arrays["flag"] = pa.array(flags, pa.bool_(), from_pandas=True)
    reference["flag"] = flags
    text = pd.Series(np.array(["low", "mid", "high"])[rows % 3]).mask(
        np.isin(rows, [*draw(ROW_SETS)])
    )
    levels = draw(st.none() | st.permutations(["low", "mid", "high", "unused"]))
    reference["g"] = text if levels is None else pd.Categorical(text, levels, draw(st.booleans()))
    arrays["g"] = pa.array(reference["g"])
    table = pa.table(arrays)
    return pa.concat_tables([table[:20], table[20:]]), pd.DataFrame(reference), levels


@pytest.mark.slow
@given(
    draw_table(),
    st.sampled_from(
        [
            "y ~ x + g",
            "y ~ flag + C(g, contr.poly)",
            "y ~ x.fillna(0) + I(g == 'low') + I(flag & (x > 50))",
        ]
    ),
)
def test_all_libraries_give_the_same_fit(drawn, formula):
    table, reference, levels = drawn
    # Only an Enum has an order of levels in polars.
    polars = pl.from_arrow(table).cast({"g": pl.Enum(levels) if levels else pl.Categorical})
    expected = cx.fit(formula, reference, by="key")
    expected_rows = expected.predict(reference)
    for frame in (table, table.to_pandas(types_mapper=pd.ArrowDtype), table.to_pandas(), polars):
        fit = cx.fit(formula, frame, by="key")
        assert (fit.terms, fit.dropped) == (expected.terms, expected.dropped)
        results = [
            (fit.summary(), expected.summary()),
            (fit.predict(frame), expected_rows),
            (expected.predict(frame), expected_rows),
            (
                cx.fit(formula, frame[:30], by="key").update(frame[30:]).summary(),
                expected.summary(),
            ),
        ]
        for actual, expected_frame in results:
            assert type(actual) is type(frame)
            assert np.asarray(actual["status"]).tolist() == expected_frame.status.tolist()
            for name in NUMERIC_COLUMNS:
                assert_allclose(np.asarray(actual[name]), expected_frame[name], 1e-9, 1e-9)


@pytest.mark.slow
def test_parquet_keeps_the_order_of_levels_in_both_backends():
    levels = ["low", "mid", "high"]
    data = pd.DataFrame({"g": pd.Categorical(levels * 2, levels, True), "y": [0, 1, 2, 1, 2, 3]})
    frame = pd.read_parquet(io.BytesIO(data.to_parquet()), dtype_backend="pyarrow")
    means = cx.fit("y ~ C(g, contr.poly)", frame).summary()["mean"]
    assert_allclose(means, [1.5, 2**0.5, 0], atol=1e-12)
    assert_allclose(cx.fit("y ~ I(g > 'low')", frame).summary()["mean"], [0.5, 1.5])


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_nested_column_is_named(convert):
    frame = convert({"x": [[1.0], [2.0, 3.0]], "y": [1.0, 2.0]})
    for formula, by in [("y ~ x", None), ("y ~ 1", "x")]:
        with pytest.raises(TypeError, match="Column 'x' .*nest"):
            cx.fit(formula, frame, by=by)


def test_duplicate_column_names_are_named():
    names = ["y", "x", "x"]
    for frame in (pd.DataFrame(np.eye(3), columns=names), pa.table([[1.0]] * 3, names=names)):
        with pytest.raises(ValueError, match="several columns named 'x'"):
            cx.fit("y ~ x", frame)
