"""Diagnostic plots of standardized residuals."""

from statistics import NormalDist

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from . import frames
from .figures import convert_times, label_time_axis, set_title
from .frames import Frame
from .keys import convert_to_index
from .matching import compute_frame_residuals
from .state import FitState

_MAX_POINTS = 4000
_EXTREME_COUNT = 200
"""A subsample keeps this many rows with the largest residuals, and with the most leverage."""
_MAX_BINS = 20
_MIN_BIN_ROWS = 15


def plot_residuals(state: FitState, frame: Frame) -> Figure:
    table = compute_frame_residuals(state, frame)
    rows = np.flatnonzero(np.isfinite(np.asarray(table["standardized"])))
    if not len(rows):
        raise ValueError(
            "No row has a standardized residual. `compute_residuals` gives each row's status."
        )
    fitted, residuals, leverage = (
        np.asarray(table[name])[rows] for name in ("fitted", "standardized", "leverage")
    )
    order_by = state.options.order_by
    times = pd.Index(rows)
    if order_by is not None:
        times = convert_to_index(frames.select_columns(frame, [order_by])[order_by][rows])
    shown = _select_points(residuals, leverage)

    figure = plt.figure(figsize=(9, 7), layout="constrained")
    grid = figure.subplots(2, 2, sharey=True, gridspec_kw={"hspace": 0.08})
    by_fitted, by_quantile, by_leverage, by_time = grid.flat
    panels = {by_fitted: fitted, by_leverage: leverage, by_time: convert_times(times)}
    for axes, values in panels.items():
        axes.axhline(0, color="0.6", linewidth=0.8)
        _draw_points(axes, values[shown], residuals[shown])
    for axes in (by_fitted, by_time):
        _draw_bins(axes, panels[axes], residuals)
    _draw_quantiles(by_quantile, residuals, shown)
    by_fitted.set_xlabel("Fitted value")
    by_leverage.set_xlabel("Leverage")
    label_time_axis(by_time, order_by or "Row", times)
    figure.supylabel("Standardized residual", fontsize="medium")
    if handles := by_fitted.get_legend_handles_labels()[0]:
        figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)
    sample = f", of which {len(shown):,} are drawn" if len(shown) < len(rows) else ""
    set_title(figure, state.model.formula, f"Residuals of {len(rows):,} rows{sample}")
    return figure


def _select_points(
    residuals: Float[np.ndarray, " n"], leverage: Float[np.ndarray, " n"]
) -> Int[np.ndarray, " m"]:
    n = len(residuals)
    if n <= _MAX_POINTS:
        return np.arange(n)
    extremes = [
        np.argpartition(-abs(x), _EXTREME_COUNT)[:_EXTREME_COUNT] for x in (residuals, leverage)
    ]
    sample = np.random.default_rng(0).choice(n, _MAX_POINTS - 2 * _EXTREME_COUNT, replace=False)
    return np.unique(np.concatenate([sample, *extremes]))


def _draw_points(axes: Axes, x: np.ndarray, y: Float[np.ndarray, " m"]) -> None:
    size, alpha = (4, 0.6) if len(y) < 1000 else (2.5, 0.35)
    axes.plot(x, y, "o", color="C0", markersize=size, alpha=alpha, markeredgewidth=0)


def _draw_bins(axes: Axes, x: np.ndarray, residuals: Float[np.ndarray, " n"]) -> None:
    """The mean and the spread of all rows, in bins of about equal size. Ties share a bin."""
    order = np.argsort(x)[: np.count_nonzero(~pd.isna(x))]
    x = x[order]
    bin_count = min(len(x) // _MIN_BIN_ROWS, _MAX_BINS)
    edges = np.unique(np.searchsorted(x, x[np.arange(bin_count) * len(x) // max(bin_count, 1)]))
    if len(edges) < 2:
        return
    bins = np.split(residuals[order], edges[1:])
    centers = x[(edges + np.append(edges[1:], len(x))) // 2]
    means = np.array([values.mean() for values in bins])
    spreads = np.array([values.std() for values in bins])
    axes.plot(centers, means, color="C1", label="Local mean")
    style = {"color": "C1", "linestyle": "--", "linewidth": 0.9}
    axes.plot(centers, means + spreads, label="± local standard deviation", **style)
    axes.plot(centers, means - spreads, **style)


def _draw_quantiles(
    axes: Axes, residuals: Float[np.ndarray, " n"], shown: Int[np.ndarray, " m"]
) -> None:
    ranks = np.empty(len(residuals), int)
    ranks[np.argsort(residuals)] = np.arange(len(residuals))
    probabilities = (ranks[shown] + 0.5) / len(residuals)
    quantiles = np.array([NormalDist().inv_cdf(probability) for probability in probabilities])
    axes.axline((0, 0), slope=1, color="0.6", linewidth=0.8)
    _draw_points(axes, quantiles, residuals[shown])
    axes.set_xlabel("Normal quantile")
