"""Labels and axes that the plots share. A user's text is never parsed as TeX."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from .display import escape_unprintable
from .times import convert_to_days, get_time_kind

PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def truncate_label(label: str) -> str:
    label = escape_unprintable(label)
    return label if len(label) <= 36 else f"{label[:20]}…{label[-15:]}"


def set_title(figure: Figure, formula: str, subtitle: str) -> None:
    title = textwrap.fill(escape_unprintable(formula), int(9 * figure.get_figwidth()))
    figure.suptitle(f"{title}\n{subtitle}", fontsize="medium", **PLAIN_TEXT)


def convert_times(times: pd.Index) -> np.ndarray:
    """Coordinates for matplotlib: dates in local time, durations in days, and other numbers."""
    if isinstance(times, pd.PeriodIndex):
        times = times.to_timestamp()
    if isinstance(times, pd.DatetimeIndex):
        return times.tz_localize(None).to_numpy()
    return convert_to_days(pd.Series(times)).to_numpy(float, na_value=np.nan)


def label_time_axis(axes: Axes, name: str, times: pd.Index) -> None:
    kind = get_time_kind(times)
    axes.set_xlabel(truncate_label(name) + (" (days)" if kind == "duration" else ""), **PLAIN_TEXT)
    if kind in ("datetime", "time-zoned"):
        locator = AutoDateLocator(minticks=3, maxticks=8)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    elif times.dtype.kind in "iu":
        axes.locator_params(axis="x", integer=True)
