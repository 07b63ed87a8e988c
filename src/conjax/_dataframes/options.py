"""The options of `fit`, and their checks."""

import datetime
import numbers
import re
import reprlib
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .priors import Prior, check_prior_form

_DURATION_UNITS = {
    **{unit: unit for unit in ("ns", "us", "ms")},
    **dict.fromkeys(["s", "sec", "second", "seconds"], "s"),
    **dict.fromkeys(["min", "minute", "minutes"], "min"),
    **dict.fromkeys(["h", "hour", "hours"], "h"),
    **dict.fromkeys(["d", "D", "day", "days"], "D"),
    **dict.fromkeys(["w", "W", "week", "weeks"], "W"),
}


class Options(NamedTuple):
    by: list[str]
    weights: str | None
    prior: Prior
    window: int | np.timedelta64 | None
    order_by: str | None
    noise: str

    @property
    def key_columns(self) -> list[str]:
        """The columns that identify a row's group, and its time if the rows are ordered."""
        return self.by if self.order_by is None else [*self.by, self.order_by]


def parse_options(
    by: Any, weights: Any, prior: Any, window: Any, order_by: Any, noise: Any
) -> Options:
    keys = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
    names = [*keys, *(name for name in (weights, order_by) if name is not None)]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"by, weights and order_by must be names of columns, but got by={reprlib.repr(by)}, "
            f"weights={reprlib.repr(weights)} and order_by={reprlib.repr(order_by)}. Add their "
            "values to data."
        )
    if not isinstance(noise, str) or noise not in ("independent", "ar1"):
        raise ValueError(f"noise must be 'independent' or 'ar1', but got {reprlib.repr(noise)}.")
    options = Options(
        list(dict.fromkeys(keys)),
        weights,
        check_prior_form(prior),
        _parse_window(window),
        order_by,
        noise,
    )
    _check_combination(options)
    return options


def _check_combination(options: Options) -> None:
    is_rolling = options.window is not None
    is_serial = options.noise == "ar1"
    if options.prior == "pooled" and not options.by:
        raise ValueError("prior='pooled' learns from groups, so it needs `by`, but got none.")
    if is_rolling and (is_serial or options.prior == "pooled"):
        other = "noise='ar1'" if is_serial else "prior='pooled'"
        raise ValueError(f"window cannot be combined with {other}. Remove one of them.")
    if options.order_by is None and (is_rolling or is_serial):
        raise ValueError(
            f"{'window' if is_rolling else "noise='ar1'"} needs order_by, the column that puts "
            "the rows in order of time. If they are in order, add a column of row numbers."
        )
    if options.order_by is not None and not (is_rolling or is_serial):
        raise ValueError(f"order_by={options.order_by!r} needs window or noise='ar1'.")
    if options.order_by in options.by:
        raise ValueError(f"Column {options.order_by!r} cannot be in both by and order_by.")


def _parse_window(window: Any) -> int | np.timedelta64 | None:
    if window is None:
        return None
    if isinstance(window, str):
        match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(\w+)\s*", window)
        if match and match[2] in _DURATION_UNITS:
            window = pd.Timedelta(match[1] + _DURATION_UNITS[match[2]]) or window
    if isinstance(window, datetime.timedelta | np.timedelta64):
        duration = pd.Timedelta(window)
        if isinstance(duration, pd.Timedelta) and duration > pd.Timedelta(0):
            return duration.to_timedelta64()
    elif isinstance(window, numbers.Integral) and not isinstance(window, bool) and int(window) > 0:
        return min(int(window), 2**62)
    raise ValueError(
        "window must be a positive number of rows, or a positive duration such as '90d' in the "
        f"unit w, d, h, min, s, ms, us or ns, but got {reprlib.repr(window)}. Months and years "
        "have no fixed length, so give them in days."
    )
