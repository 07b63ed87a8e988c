"""The keys of groups, kept in the frame's own types."""

import narwhals as nw
import numpy as np
import pandas as pd

from .columns import convert_to_pandas, factorize_column, is_text
from .frames import Frame


def factorize_keys(keys: Frame) -> tuple[np.ndarray, Frame]:
    """Each row's group, or −1 if its key is missing; and each group's key, in sorted order."""
    first, *others = keys.iter_columns()
    groups, levels = factorize_column(first)
    for codes, values in map(factorize_column, others):
        is_present = (groups >= 0) & (codes >= 0)
        pairs = (groups * len(values) + codes)[is_present]
        groups = np.full(len(keys), -1)
        groups[is_present], levels = pd.factorize(pairs, sort=True)
    sample_rows = np.zeros(len(levels) + 1, int)
    sample_rows[groups] = np.arange(len(keys))
    return groups, nw.maybe_reset_index(keys[sample_rows[:-1]])


def locate_keys(keys: Frame, known_keys: Frame) -> np.ndarray:
    """The row of `known_keys` that has each key, or −1. The frames' types may differ."""
    pairs = [
        (convert_to_index(keys.get_column(column.name)), convert_to_index(column))
        for column in known_keys.iter_columns()
    ]
    for name, (new, old) in zip(known_keys.columns, pairs, strict=True):
        check_key_kind(name, new, old)
    new, old = (pd.MultiIndex.from_arrays(side) for side in zip(*pairs, strict=True))
    return old.get_indexer(new)


def check_key_kind(name: str, new: pd.Index, old: pd.Index) -> None:
    if len(new) and _infer_key_kind(new) != _infer_key_kind(old):
        raise TypeError(
            f"Column {name!r} holds {_infer_key_kind(new)} values, but held "
            f"{_infer_key_kind(old)} ones in the fit."
        )


def convert_to_index(column: nw.Series) -> pd.Index:
    if isinstance(column.dtype, nw.Datetime):
        return pd.DatetimeIndex(convert_to_pandas(column))
    # pandas has its own type for periods, which NumPy holds as objects.
    values = pd.Index(column.to_numpy()).infer_objects()
    return pd.DatetimeIndex(values) if values.inferred_type == "date" else values


def _infer_key_kind(values: pd.Index) -> str:
    if getattr(values, "tz", None):
        return "time-zoned"
    return "numeric" if values.dtype.kind in "iuf" else values.inferred_type


def merge_keys(old: Frame, new: Frame) -> tuple[np.ndarray, np.ndarray, Frame]:
    """The indices of the keys of `old` and of `new` in their sorted union, and that union."""
    if new.implementation != old.implementation:
        raise TypeError(
            f"data must be a {old.implementation} frame, as in the fit, but got a "
            f"{new.implementation} frame."
        )
    new_indices = locate_keys(new, old)
    added = new[np.flatnonzero(new_indices < 0)]
    if not len(added):
        return np.arange(len(old)), new_indices, old
    pairs = zip(old.iter_columns(), added.iter_columns(), strict=True)
    old_columns, new_columns = zip(*(_promote_dtypes(*pair) for pair in pairs), strict=True)
    concatenated = nw.concat([old.with_columns(*old_columns), added.with_columns(*new_columns)])
    indices, union = factorize_keys(nw.maybe_reset_index(concatenated))
    if len(union) < len(concatenated):
        raise TypeError(
            f"No type holds the keys of both {dict(old.schema)} and {dict(new.schema)}."
        )
    new_indices[new_indices < 0] = np.arange(len(old), len(concatenated))
    return indices[: len(old)], indices[new_indices], union


def _promote_dtypes(old: nw.Series, new: nw.Series) -> tuple[nw.Series, nw.Series]:
    if zone := getattr(old.dtype, "time_zone", None):
        new = new.dt.convert_time_zone(zone)
    if old.dtype.is_integer() and new.dtype.is_integer() and old.dtype != new.dtype:
        smallest = min(int(old.min()), int(new.min()))
        largest = max(int(old.max()), int(new.max()))
        common_dtype = nw.UInt64() if largest >= 2**63 else nw.Int64()
        if common_dtype == nw.UInt64 and smallest < 0:
            raise TypeError(
                f"No integer type holds all keys of column {old.name!r}, which range from "
                f"{smallest} to {largest}."
            )
    elif old.implementation.is_pandas() or old.dtype == new.dtype:
        return old, new
    elif is_text(old):
        common_dtype = nw.String()
    elif old.dtype.is_numeric():
        common_dtype = nw.Float64()
    else:
        common_dtype = new.dtype if old.dtype == nw.Date else old.dtype
    return old.cast(common_dtype), new.cast(common_dtype)
