"""Coefficients with their intervals: of one model, of thousands of groups, or against time."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .display import format_keys
from .figures import PLAIN_TEXT, convert_times, label_time_axis, set_title, truncate_label
from .frames import Frame
from .state import FitState
from .tables import measure_population, tabulate_coefficients
from .timeline import Timeline

_MAX_LABELLED_GROUPS = 40
_MAX_LABELLED_SERIES = 10
_MAX_PANELS = 24
_MAX_SINGLE_MODEL_TERMS = 240
_MAX_GRID_COLUMNS = 4
_MAX_INTERVALS = 2000

_BOUNDS = ("lower", "mean", "upper")


def plot_coefficients(state: FitState, level: float, terms: str | Sequence[str] | None) -> Figure:
    table = tabulate_coefficients(state, level).select_terms(terms)
    limit = _MAX_SINGLE_MODEL_TERMS if table.keys is None else _MAX_PANELS
    if len(table.terms) > limit:
        raise ValueError(
            f"A plot holds at most {limit} terms, but got {len(table.terms)}. "
            "Choose some with `terms=`."
        )
    estimates = np.stack([table.columns[name] for name in _BOUNDS])
    subtitle = f"Means and {100 * level:g}% intervals"
    if table.keys is None:
        figure = _draw_single_model(estimates[:, 0], table.terms)
    elif state.options.window is not None:
        figure = _draw_windows(estimates, table.terms, Timeline.from_keys(table.keys))
    else:
        population = None
        if state.estimate.population is not None:
            summary = measure_population(state, level)
            indices = [state.model.design.terms.index(term) for term in table.terms]
            population = np.stack([summary[name][indices] for name in _BOUNDS])
        figure = _draw_groups(estimates, table.terms, table.keys, population)
    if not state.estimate.converged:
        subtitle += ": pooling did not converge"
    set_title(figure, state.model.formula, subtitle)
    return figure


def _create_grid(
    count: int,
    max_columns: int,
    panel_size: tuple[float, float],
    *,
    sharex: bool = False,
    sharey: bool = False,
) -> tuple[Figure, list[Axes]]:
    row_count = -(-count // max_columns)
    column_count = -(-count // row_count)
    size = 1.5 + panel_size[0] * column_count, 0.8 + panel_size[1] * row_count
    figure = plt.figure(figsize=size, layout="constrained")
    grid = figure.subplots(row_count, column_count, sharex=sharex, sharey=sharey, squeeze=False)
    for axes in grid.flat[count:]:
        axes.remove()
    return figure, list(grid.flat[:count])


def _draw_single_model(estimates: Float[np.ndarray, "3 terms"], terms: tuple[str, ...]) -> Figure:
    figure, panels = _create_grid(len(terms), -(-len(terms) // _MAX_PANELS), (5.5, 0.6))
    for index, axes in enumerate(panels):
        _draw_forest_plot(axes, estimates[:, index, None], [terms[index]])
        axes.spines[["top", "left", "right"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
    return figure


def _draw_groups(
    estimates: Float[np.ndarray, "3 groups terms"],
    terms: tuple[str, ...],
    keys: Frame,
    population: Float[np.ndarray, "3 terms"] | None,
) -> Figure:
    is_labelled = len(keys) <= _MAX_LABELLED_GROUPS
    height = 0.8 + 0.22 * len(keys) if is_labelled else 3
    figure, panels = _create_grid(len(terms), _MAX_GRID_COLUMNS, (3, height), sharey=is_labelled)
    for index, axes in enumerate(panels):
        if population is not None:
            lower, mean, upper = population[:, index]
            band = (axes.axvspan if is_labelled else axes.axhspan)(lower, upper)
            band.set(color="C1", alpha=0.2, linewidth=0)
            line = (axes.axvline if is_labelled else axes.axhline)(mean, color="C1", zorder=2.5)
            if not index:
                label = "Population mean and its interval"
                handles: list = [(band, line)]
                figure.legend(handles, [label], loc="outside lower center", frameon=False)
        if is_labelled:
            _draw_forest_plot(axes, estimates[:, :, index], _format_labels(keys))
        else:
            _draw_caterpillar_plot(axes, estimates[:, :, index])
        axes.set_title(truncate_label(terms[index]), fontsize="medium", **PLAIN_TEXT)
    return figure


def _format_labels(keys: Frame) -> list[str]:
    columns = format_keys(keys, np.arange(len(keys))).values()
    return [", ".join(key) for key in zip(*columns, strict=True)]


def _draw_windows(
    estimates: Float[np.ndarray, "3 windows terms"], terms: tuple[str, ...], timeline: Timeline
) -> Figure:
    """A line for each group. Many groups share one color, and have no bands."""
    figure, panels = _create_grid(len(terms), -(-len(terms) // 6), (7, 1.9), sharex=True)
    times = convert_times(timeline.times)
    starts = np.flatnonzero(np.diff(timeline.series)) + 1
    is_labelled = len(starts) < _MAX_LABELLED_SERIES
    for index, axes in enumerate(panels):
        lower, mean, upper = estimates[:, :, index]
        axes.axhline(0, color="0.6", linewidth=0.8)
        if is_labelled:
            for series, rows in enumerate(np.split(np.arange(len(times)), starts)):
                band = rows[:: -(-len(rows) // _MAX_INTERVALS)]
                color = f"C{series}"
                axes.fill_between(
                    times[band], lower[band], upper[band], color=color, alpha=0.2, linewidth=0
                )
                axes.plot(times[rows], mean[rows], color=color, linewidth=1.2)
        else:
            # A NaN separates one group's line from the next.
            points = np.insert(times, starts, times[starts]), np.insert(mean, starts, np.nan)
            axes.plot(*points, color="C0", alpha=0.5, linewidth=0.7)
        _limit_value_axis(axes, *((lower, upper) if is_labelled else (mean, mean)))
        axes.set_title(truncate_label(terms[index]), fontsize="medium", **PLAIN_TEXT)
    label_time_axis(panels[-1], timeline.keys.columns[-1], timeline.times)
    if is_labelled and timeline.series_keys is not None:
        labels = [truncate_label(label) for label in _format_labels(timeline.series_keys)]
        handles = [Line2D([], [], color=f"C{series}") for series in range(len(labels))]
        legend = figure.legend(handles, labels, loc="outside right center", frameon=False)
        for text in legend.get_texts():
            text.set(**PLAIN_TEXT)
    return figure


def _draw_forest_plot(axes: Axes, estimates: np.ndarray, labels: list[str]) -> None:
    lower, mean, upper = estimates
    rows = np.arange(len(labels))
    axes.axvline(0, color="0.6", linewidth=0.8)
    axes.hlines(rows, lower, upper, color="C0")
    axes.plot(mean, rows, "o", color="C0", markersize=4)
    for row in rows[np.isnan(lower)]:
        note = "no estimate" if np.isnan(mean[row]) else "no interval"
        axes.text(
            0.02,
            row,
            note,
            color="0.5",
            size="small",
            va="center",
            transform=axes.get_yaxis_transform(),
        )
    axes.set_yticks(rows, [truncate_label(label) for label in labels], **PLAIN_TEXT)
    axes.set_ylim(len(rows) - 0.5, -0.5)


def _draw_caterpillar_plot(axes: Axes, estimates: np.ndarray) -> None:
    """Draws the groups sorted by mean. The y limits exclude outliers, such as small groups."""
    finite = estimates[:, np.isfinite(estimates).all(axis=0)]
    lower, mean, upper = finite[:, np.argsort(finite[1])]
    count = finite.shape[1]
    ranks = np.arange(1, count + 1)
    subsample = slice(None, None, -(-(count + 1) // _MAX_INTERVALS))
    axes.axhline(0, color="0.4", linewidth=0.8)
    axes.vlines(
        ranks[subsample],
        lower[subsample],
        upper[subsample],
        color="C0",
        alpha=0.35,
        linewidth=np.clip(150 / (count + 1), 0.3, 1.5),
    )
    axes.plot(ranks, mean, color="black", linewidth=1.2)
    axes.set_xlabel(f"{count:,} of {estimates.shape[1]:,} groups, by mean")
    _limit_value_axis(axes, lower, upper)


def _limit_value_axis(axes: Axes, lower: np.ndarray, upper: np.ndarray) -> None:
    """Excludes the few intervals that are far wider than the rest."""
    is_finite = np.isfinite(lower) & np.isfinite(upper)
    if not is_finite.any():
        return
    lower, upper = lower[is_finite], upper[is_finite]
    bottom, top = np.quantile(lower, 0.1), np.quantile(upper, 0.9)
    margin = (top - bottom) / 2
    if margin > 0:
        axes.set_ylim(
            max(bottom - margin, lower.min() - margin / 10),
            min(top + margin, upper.max() + margin / 10),
        )
