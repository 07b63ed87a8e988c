"""Selects from and builds the frames of pandas, polars and PyArrow."""

import difflib
from collections import Counter
from collections.abc import Iterable
from typing import Any

import narwhals as nw
import numpy as np

Frame = nw.DataFrame[Any]


def as_frame(data: Any) -> Frame:
    if not nw.dependencies.is_into_dataframe(data):
        raise TypeError(
            f"data must be a pandas, polars or PyArrow table, but got {type(data).__name__}. "
            "For a lazy frame, pass `data.collect()`."
        )
    names = data.column_names if nw.dependencies.is_pyarrow_table(data) else data.columns
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"The data have several columns named {duplicates[0]!r}. Rename them.")
    return nw.from_native(data, eager_only=True)


def get_index_names(frame: Frame) -> list:
    """The names of a pandas frame's index levels that are not also columns."""
    index = nw.maybe_get_index(frame)
    return [] if index is None else [name for name in index.names if name not in frame.columns]


def select_columns(frame: Frame, names: Iterable[str]) -> dict[str, nw.Series]:
    """The columns `names`, without a copy. A pandas frame may hold them in its index."""
    index_names = get_index_names(frame)
    names = list(dict.fromkeys(names))
    for name in names:
        if name not in frame.columns and name not in index_names:
            raise ValueError(
                _describe_missing_column(name, [str(column) for column in frame.columns])
            )
    if in_index := [name for name in names if name in index_names]:
        frame = nw.from_native(frame.to_native().reset_index(level=in_index), eager_only=True)
    return {name: nw.maybe_reset_index(frame.get_column(name)) for name in names}


def _describe_missing_column(name: str, columns: list[str]) -> str:
    # In code, Python reads the name `Sepal.Length` as an attribute of `Sepal`.
    candidates = [column for column in columns if column.startswith(f"{name}.")]
    candidates = candidates or difflib.get_close_matches(str(name), columns, n=1)
    candidates = candidates or [column for column in columns if str(name) in column][:1]
    message = f"The data have no column {name!r}."
    if name in ("pd", "pl", "math", "scipy"):
        return f"{message} A formula sees no module but `np`. Add the result as a column."
    if not candidates:
        return f"{message} They have {', '.join(map(repr, columns[:20]))}."
    quoting = (
        "" if candidates[0].isidentifier() else f" In a formula, write it as `{candidates[0]}`."
    )
    return f"{message} Did you mean {candidates[0]!r}?{quoting}"


def build_aligned_frame(
    frame: Frame, columns: dict[str, np.ndarray], last_column: nw.Series
) -> Any:
    """`columns` and `last_column` as a native frame with the library and index of `frame`."""
    numbers = nw.from_dict(columns, backend=frame.implementation)
    result = numbers.with_columns(nw.maybe_reset_index(last_column)).to_native()
    index = nw.maybe_get_index(frame)
    return result if index is None else result.set_axis(index)


def build_label_column(
    frame: Frame, name: str, names: Iterable[str], codes: np.ndarray
) -> nw.Series:
    """`names[codes]` in the library of `frame`. A gather is faster than converting objects."""
    return nw.new_series(name, list(names), backend=frame.implementation)[codes]
