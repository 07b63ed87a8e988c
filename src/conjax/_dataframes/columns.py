"""Reads a column of any supported library into one of a few NumPy-backed pandas types."""

import contextlib
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from jaxtyping import Int

from .status import InvalidRows, Status

_NUMERIC_TYPES = ("integer", "floating", "mixed-integer-float", "decimal", "empty")
_MIXED_TYPES = ("mixed", "mixed-integer")
# A number as spreadsheets export it, such as "1.5e3", "$1,200" or "3,5 %".
_NUMBER_PATTERN = r"\s*[-+−]?[$€£¥]?\s*(?:\d[\d,.]*|\.\d+)(?:[eE][-+]?\d+)?\s*[%€]?\s*"


def is_text(column: nw.Series) -> bool:
    return column.dtype in (nw.String, nw.Categorical, nw.Enum)


def is_plain_text(column: nw.Series) -> bool:
    """Whether `column` may hold strings that its type does not declare to be categories."""
    return column.dtype in (nw.String, nw.Object)


def _normalize_backend(column: nw.Series) -> nw.Series:
    """Converts Arrow data to pandas' default types, which keep the order of a dictionary."""
    if column.dtype.is_nested():
        raise TypeError(
            f"Column {column.name!r} holds nested values of type {column.dtype}. "
            "Expand it into columns of scalars."
        )
    native = column.to_native()
    if isinstance(getattr(native, "dtype", None), pd.ArrowDtype):
        native = native.array.__arrow_array__()
    elif not column.implementation.is_pyarrow():
        return column
    # Without this mapping, integers with nulls among them would be rounded to floats.
    nullable = {"int64": pd.Int64Dtype(), "uint64": pd.UInt64Dtype()}
    values = native.to_pandas(types_mapper=lambda arrow_type: nullable.get(str(arrow_type)))
    return nw.from_native(values.rename(column.name), series_only=True)


def factorize_column(column: nw.Series) -> tuple[Int[np.ndarray, " n"], pd.Index]:
    """Each row's index into the distinct values, or −1 if it is missing; and those, sorted."""
    column = _normalize_backend(column)
    if column.implementation.is_pandas():
        try:
            codes, levels = pd.factorize(column.to_native(), sort=True)
        except TypeError as error:
            raise TypeError(f"Column {column.name!r} mixes types or nests them: {error}") from None
        levels = pd.Index(np.asarray(levels))
    elif is_text(column):
        # Polars does this without making a Python string for each row.
        levels = pd.Index(column.unique().drop_nulls().sort().to_list(), dtype=object)
        codes = column.replace_strict(
            list(levels), range(len(levels)), default=-1, return_dtype=nw.Int64
        ).to_numpy()
    else:
        # With nulls among them, integers would become floats.
        codes = np.full(len(column), -1)
        is_present = ~column.is_null().to_numpy()
        codes[is_present], levels = pd.factorize(column.drop_nulls().to_numpy(), sort=True)
    if pd.api.types.infer_dtype(levels) in _MIXED_TYPES:
        examples = list({type(level): level for level in levels}.values())
        raise TypeError(f"Column {column.name!r} mixes types or nests them, as in {examples}.")
    return codes, pd.Index(levels)


def read_column(column: nw.Series, is_in_code: bool) -> pd.Series:
    """Numbers as float64, booleans as nullable booleans, and dates and the rest as they are.

    Text becomes categories, which is faster, unless code in a formula would see the difference.
    """
    column = _normalize_backend(column)
    if column.dtype.is_numeric() and column.implementation.is_pandas():
        return pd.Series(column.to_native().to_numpy(float, na_value=np.nan), copy=False)
    if column.dtype.is_numeric():
        return pd.Series(column.cast(nw.Float64).to_numpy(), copy=False)
    if is_text(column):
        return _read_categories(column, is_in_code)
    values = convert_to_pandas(column)
    inferred_type = pd.api.types.infer_dtype(values)
    if inferred_type in _NUMERIC_TYPES:
        return pd.Series(values.to_numpy(float, na_value=np.nan))
    if inferred_type == "boolean":
        return values.astype("boolean")
    if inferred_type == "date":
        return pd.to_datetime(values)
    if inferred_type in ("string", *_MIXED_TYPES):
        return _read_categories(column, is_in_code)
    return values


def convert_to_pandas(column: nw.Series) -> pd.Series:
    """The column with its time zone, which NumPy would drop. This needs no PyArrow for polars."""
    column = _normalize_backend(column)
    if column.implementation.is_pandas():
        return column.to_native()
    values = pd.Series(column.to_numpy())
    zone = getattr(column.dtype, "time_zone", None)
    return values if zone is None else values.dt.tz_localize("UTC").dt.tz_convert(zone)


def _read_categories(column: nw.Series, is_in_code: bool) -> pd.Series:
    values = pd.Series(pd.Categorical.from_codes(*factorize_column(column)))
    if is_in_code and isinstance(column.dtype, nw.Enum):
        # A comparison may name a level that no row has.
        return values.cat.set_categories(list(column.dtype.categories), ordered=True)
    return values.astype(object) if is_in_code and is_plain_text(column) else values


def check_numeric_text(name: str, values: pd.Series, advice: str) -> None:
    """Raises if `values` is text, and most of its rows or distinct values are numbers."""
    if values.dtype.kind != "O":
        return
    counts = values.value_counts(sort=False)
    is_number = np.asarray(counts.index.astype(str).str.fullmatch(_NUMBER_PATTERN), bool)
    if 2 * is_number.sum() <= len(counts) and 2 * counts[is_number].sum() <= counts.sum():
        return
    message = f"Column {name!r} holds numbers as text"
    if not is_number.all():
        row = int(values.isin(counts.index[~is_number]).argmax())
        message += f", and {values.iloc[row]!r} in row {row}, counting from 0"
    raise TypeError(f"{message}. {advice}")


def convert_column(name: str, values: pd.Series, dtype: Any) -> tuple[pd.Series, list[InvalidRows]]:
    """`values` in the `dtype` of the first data, since code depends on units, zones and orders.

    It also returns the rows with a level that an ordered `dtype` lacks, which become missing.
    """
    if isinstance(dtype, pd.CategoricalDtype):
        if not dtype.ordered:
            return values.astype("category").cat.as_unordered(), []
        is_unknown = values.notna() & ~values.isin(dtype.categories)
        converted = values.astype(object).mask(is_unknown).astype(dtype)
        if not is_unknown.any():
            return converted, []
        level = values[is_unknown].tolist()[0]
        message = f"{name!r} has the level {level!r}, which is not among those of the fit."
        return converted, [
            InvalidRows(values.index[is_unknown.to_numpy()], Status.UNKNOWN_LEVEL, message)
        ]
    if values.dtype == dtype:
        return values, []
    present = values.dropna()
    if isinstance(present.dtype, pd.CategoricalDtype):
        present = present.astype(present.dtype.categories.dtype)
    if dtype == "boolean" and values.dtype == float and not present.isin([0, 1]).all():
        # A fraction stands for an average over both cases.
        return values, []
    with contextlib.suppress(TypeError, ValueError):
        converted = present.astype(dtype)
        if present.empty or (converted == present).all():
            return converted.reindex(values.index), []
    raise TypeError(
        f"Column {name!r} holds {values.dtype} values that do not convert exactly to {dtype}, "
        "which it held in the fit. Give both frames one type."
    )
