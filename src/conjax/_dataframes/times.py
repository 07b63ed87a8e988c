"""Dates and durations as regressors, which are measured in days."""

from typing import Any, Literal

import numpy as np
import pandas as pd

TimeKind = Literal["datetime", "time-zoned", "duration"]

TIME_UNITS: dict[str, str] = {
    "datetime": "days since 1970-01-01",
    "time-zoned": "days since 1970-01-01 UTC",
    "duration": "days",
}


def get_time_kind(values: Any) -> TimeKind | None:
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return "time-zoned"
    if isinstance(dtype, pd.PeriodDtype):
        return "datetime"
    kinds: dict[str, TimeKind] = {"M": "datetime", "m": "duration"}
    return kinds.get(getattr(dtype, "kind", ""))


def convert_to_days(values: Any) -> Any:
    """A Series of times in the unit of `TIME_UNITS`. Any other values are returned as they are."""
    kind = get_time_kind(values)
    if kind is None:
        return values
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.start_time
    times = (values.dt.tz_convert(None) if kind == "time-zoned" else values).to_numpy()
    durations = times if kind == "duration" else times - np.datetime64(0, "D")
    return pd.Series(durations / np.timedelta64(1, "D"), values.index)
