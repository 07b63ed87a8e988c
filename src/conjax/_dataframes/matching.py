"""Matches the rows of a later frame to the groups and windows of a fit."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from .._groups.rows import GroupedRows
from . import frames, keys
from .diagnostics import has_same_statistics, summarize_residuals
from .fitting import ArrangedRows, arrange_series
from .frames import Frame
from .marginals import Summary
from .model import Rows
from .state import FitState
from .status import STATUS_LABELS, Status
from .timeline import Timeline


def predict_frame(state: FitState, frame: Frame, level: float, noise: bool) -> Any:
    rows = _read_rows(state, frame, has_response=False, has_weights=noise)
    summarize = state.estimate.posteriors.summarize_predictions
    return _evaluate_rows(state, frame, rows, lambda models: summarize(rows, models, level, noise))


def compute_frame_residuals(state: FitState, frame: Frame) -> Any:
    rows = _read_rows(state, frame, has_response=True, has_weights=True)

    def summarize(models: Int[np.ndarray, " n"]) -> tuple[Summary, np.ndarray]:
        series = None
        if (coefficients := state.estimate.ar_coefficients) is not None and rows.keys is not None:
            series = _arrange_later_series(rows, rows.keys, models, coefficients)
        return summarize_residuals(state.estimate, rows.assign_groups(models), series)

    return _evaluate_rows(state, frame, rows, summarize)


def _arrange_later_series(
    rows: Rows,
    row_keys: Frame,
    models: Int[np.ndarray, " n"],
    coefficients: Float[np.ndarray, " groups"],
) -> ArrangedRows:
    """The rows with a weight, in the order of their own times. A new group has no correlation."""
    key_models = np.zeros(len(row_keys), int)
    key_models[rows.groups] = models
    timed = rows.assign_groups(rows.groups)
    used = np.flatnonzero(timed.get_weights())
    timeline = Timeline(row_keys, key_models, None)
    series, _ = arrange_series(timed.select(used), timeline, np.append(coefficients, 0))
    return series._replace(order=used[series.order])


def _read_rows(state: FitState, frame: Frame, *, has_response: bool, has_weights: bool) -> Rows:
    """The rows of `frame` that the fit can evaluate. The others get a status."""
    model, options = state.model, state.options
    if not state.estimate.converged:
        raise ValueError(
            "Pooling did not converge, as when most groups have a constant response, so this "
            "fit cannot predict. Leave such groups out, or use another prior."
        )
    if has_response and model.non_elementwise_label is not None and options.window is None:
        # Code such as `x.shift(1)` keeps its meaning on the fit's own rows.
        return read_fitted_rows(state, frame, "The fit")[0]
    needs_times = has_response or options.window is not None
    return dataclasses.replace(
        model,
        response=model.response if has_response else None,
        weights=model.weights if has_weights else None,
        key_columns=options.key_columns if needs_times else options.by,
        is_lenient=True,
    ).read(frame)[1]


def read_fitted_rows(state: FitState, frame: Frame, subject: str) -> tuple[Rows, ArrangedRows]:
    """The rows of `frame`, which must be those of the fit, in any order. It has no windows."""
    _, rows = dataclasses.replace(state.model, non_elementwise_label=None).read(frame)
    row_count = state.estimate.row_counts.sum()
    indices = rows.groups
    if rows.keys is not None and state.sample.keys is not None:
        indices = keys.locate_keys(rows.keys, state.sample.keys)[rows.groups]
    if len(indices) == row_count and np.all(indices >= 0):
        arranged = arrange_rows(state, rows.assign_groups(indices))
        if has_same_statistics(state.estimate, arranged):
            return rows, arranged
    difference = "other values" if len(indices) == row_count else f"{len(indices):,} usable rows"
    raise ValueError(
        f"{subject} has other rows than data: it was fitted to {row_count:,} rows, and data has "
        f"{difference}. Pass the frame that it was fitted to."
    )


def arrange_rows(state: FitState, rows: GroupedRows) -> ArrangedRows:
    """`rows`, whose `groups` are indices into the keys of the sample, by model."""
    coefficients = state.estimate.ar_coefficients
    if coefficients is None or state.sample.keys is None:
        return ArrangedRows(rows)
    return arrange_series(rows, Timeline.from_keys(state.sample.keys), coefficients)[0]


def _locate_models(
    state: FitState, rows: Rows
) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
    """Each row's model, and a status if it has none. It then gets a padding model, the prior."""
    known = state.estimate.keys
    if known is None or rows.keys is None:
        return np.zeros_like(rows.groups), np.zeros(len(rows.groups), np.int8)
    if state.options.window is None:
        models = keys.locate_keys(rows.keys[:, : len(known.columns)], known)
        has_group = models >= 0
    else:
        models, has_group = Timeline.from_keys(known).locate_windows(rows.keys)
    status = np.select(
        [~has_group, models < 0], [Status.UNKNOWN_GROUP, Status.INCOMPLETE_WINDOW], Status.OK
    )
    return np.where(models < 0, len(known), models)[rows.groups], status[rows.groups]


def _evaluate_rows(
    state: FitState,
    frame: Frame,
    rows: Rows,
    evaluate: Callable[[np.ndarray], tuple[Summary, np.ndarray]],
) -> Any:
    """`evaluate(models)` for `rows`, as a native frame with all the rows of `frame`."""
    models, lookup_status = _locate_models(state, rows)
    columns, status = state.estimate.withhold_results(*evaluate(models), models)
    # A proper prior gives a valid result without a model.
    is_unmatched = (lookup_status != Status.OK) & (status != Status.OK)
    rows.status[rows.positions] = np.where(is_unmatched, lookup_status, status)
    aligned = {name: np.full(len(frame), np.nan) for name in columns}
    for name, values in columns.items():
        aligned[name][rows.positions] = np.where(is_unmatched, np.nan, values)
    status_column = frames.build_label_column(frame, "status", STATUS_LABELS, rows.status)
    return frames.build_aligned_frame(frame, aligned, status_column)
