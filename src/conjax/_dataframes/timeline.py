"""The order in time of a fit with `order_by`: its series, its windows and their lookup.

The keys of such a fit are the distinct pairs of a group and a time, in sorted order. A row that was
dropped keeps its key, so it leaves a gap.
"""

from typing import NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from .._groups.windows import Windows
from .frames import Frame
from .keys import check_key_kind, convert_to_index, factorize_keys, locate_keys
from .times import get_time_kind


def check_order_column(column: nw.Series, window: int | np.timedelta64 | None) -> None:
    times = convert_to_index(column[:0] if column.dtype.is_numeric() else column.drop_nulls()[:1])
    if get_time_kind(times) is not None or (not len(times) and not column.dtype.is_numeric()):
        return
    if not column.dtype.is_numeric() and times.dtype.kind not in "iuf":
        raise TypeError(
            f"order_by must name a column of dates, durations or numbers, but {column.name!r} "
            f"holds values such as {times[0]!r}. Convert it, as with `pd.to_datetime`."
        )
    if isinstance(window, np.timedelta64):
        raise TypeError(
            f"window is a duration, but column {column.name!r} holds numbers. Convert it to "
            "dates, or give window as a number of rows."
        )


class Timeline(NamedTuple):
    keys: Frame
    """The `by` columns, and then the `order_by` column."""
    series: Int[np.ndarray, " keys"]
    """The index of each key's group."""
    series_keys: Frame | None

    @staticmethod
    def from_keys(keys: Frame) -> "Timeline":
        if len(keys.columns) == 1:
            return Timeline(keys, np.zeros(len(keys), int), None)
        return Timeline(keys, *factorize_keys(keys[:, :-1]))

    @property
    def times(self) -> pd.Index:
        return _read_times(self.keys)

    def check_distinct(self, key_indices: Int[np.ndarray, " n"], advice: str) -> None:
        """Raises if rows with these sorted keys have no definite order."""
        repeats = key_indices[1:][np.diff(key_indices) == 0]
        if len(repeats):
            values = zip(self.keys.columns, self.keys.row(int(repeats[0])), strict=True)
            raise ValueError(
                f"Several rows have {', '.join(f'{name} = {value}' for name, value in values)}, "
                f"so order_by does not put them in order. {advice}"
            )

    def find_windows(
        self, key_indices: Int[np.ndarray, " n"], window: int | np.timedelta64
    ) -> tuple[Windows, Bool[np.ndarray, " keys"]]:
        """The rows, of these sorted keys, in the window that ends at each key; and which windows
        hold fewer keys than a `window` of rows asks for."""
        indices = np.arange(len(self.keys))
        if isinstance(window, np.timedelta64):
            clock, width = _read_clock(self.times, window)
            is_incomplete = np.zeros(len(indices), bool)
            starts = self._find_first_after(clock, clock - width)
        else:
            self.check_distinct(
                key_indices, "Name their groups in `by`, or give window as a duration."
            )
            clock = indices - _find_run_starts(self.series)
            width = window
            is_incomplete = clock < width - 1
            starts = indices - np.minimum(clock, width - 1)
        splits = _find_run_starts(self.series, clock // width)
        first_rows = np.append(0, np.cumsum(np.bincount(key_indices, minlength=len(indices))))
        return Windows(first_rows[starts], first_rows[splits], first_rows[1:]), is_incomplete

    def locate_windows(self, keys: Frame) -> tuple[Int[np.ndarray, " m"], Bool[np.ndarray, " m"]]:
        """For each of `keys`, its group's last window that ends no later, or −1; and whether the
        fit has that group."""
        series = np.zeros(len(keys), int)
        if self.series_keys is not None:
            series = locate_keys(keys[:, :-1], self.series_keys)
        if not len(keys):
            return series, series >= 0
        times = self.times
        new_times = _read_times(keys)
        check_key_kind(keys.columns[-1], new_times, times)
        if get_time_kind(times) == "time-zoned":
            new_times = pd.DatetimeIndex(new_times).tz_convert(pd.DatetimeIndex(times).tz)
        ranks, _ = pd.factorize(times.append(new_times), sort=True)
        last = self._find_first_after(ranks[: len(times)], ranks[len(times) :], series) - 1
        return np.where((last >= 0) & (self.series[last] == series), last, -1), series >= 0

    def _find_first_after(
        self,
        clock: Int[np.ndarray, " keys"],
        limits: Int[np.ndarray, " m"],
        series: Int[np.ndarray, " m"] | None = None,
    ) -> Int[np.ndarray, " m"]:
        """The first key of each of `series` with a `clock` above its limit, or that series' end."""
        distinct = np.sort(pd.unique(clock))

        def encode(series: np.ndarray, values: np.ndarray) -> np.ndarray:
            return series * (len(distinct) + 1) + np.searchsorted(distinct, values, "right")

        queries = encode(self.series if series is None else series, limits)
        return np.searchsorted(encode(self.series, clock), queries, "right")


def _read_times(keys: Frame) -> pd.Index:
    return convert_to_index(keys.get_column(keys.columns[-1]))


def _find_run_starts(*columns: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """For each index, the first of the consecutive ones that agree with it in all `columns`."""
    changes = np.any([column != np.roll(column, 1) for column in columns], axis=0)
    return np.maximum.accumulate(np.where(changes, np.arange(len(changes)), 0))


def _read_clock(times: pd.Index, window: np.timedelta64) -> tuple[Int[np.ndarray, " n"], int]:
    """`times` and `window` as integers, in the unit of `times`."""
    if isinstance(times, pd.PeriodIndex):
        times = times.to_timestamp()
    if isinstance(times, pd.DatetimeIndex) and times.tz is not None:
        if window % np.timedelta64(1, "D"):
            times = times.tz_convert(None)
        else:
            # Whole days are calendar days. The clock stands still where daylight saving ends.
            ranks, distinct = pd.factorize(times, sort=True)
            local_times = pd.DatetimeIndex(distinct).tz_localize(None).to_numpy()
            times = pd.Index(np.maximum.accumulate(local_times)[ranks])
    values = times.to_numpy()
    clock = values.view(np.int64) - values.view(np.int64).min()
    # Python's integers hold any duration in nanoseconds.
    nanoseconds = int(window.astype(np.int64)) * _get_tick(window.dtype)
    return clock, min(-(-nanoseconds // _get_tick(values.dtype)), int(clock.max()) + 1)


def _get_tick(dtype: np.dtype) -> int:
    """The nanoseconds in one unit of a pandas time."""
    return {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}[np.datetime_data(dtype)[0]]
