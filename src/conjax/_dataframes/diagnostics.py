"""Residuals and leave-one-out densities of the rows of a fit."""

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from .._core import statistics as stats
from .._core.statistics import Statistics
from .._groups.rows import GroupedRows, expand_ranges
from .._inference.influence import Influence
from .estimable import Marginals
from .estimation import compress_frame_rows, get_batch_size, infer, select_models
from .fitting import ArrangedRows, Estimate
from .marginals import GroupPosteriors, Summary, compute_log_densities
from .status import Status

_GRAM_TOLERANCE = 1e-10
"""Relative to the columns' lengths. Another order of the rows changes only the rounding."""


def _measure_influence(
    estimate: Estimate, rows: GroupedRows
) -> tuple[Influence, Float[np.ndarray, " n"], Int[np.ndarray, " n"]]:
    """The influence, the fitted value and the status of each row."""
    fitted, status = estimate.posteriors.predict_rows(rows, noise=False)
    sigma = np.where(
        status == Status.OK, estimate.posteriors.estimate_noise()[0][rows.groups], np.nan
    )
    influence = Influence(rows.y - fitted.loc, rows.get_weights(), fitted.scale, sigma, fitted.df)
    return influence, fitted.loc, status


def summarize_residuals(
    estimate: Estimate, rows: GroupedRows, series: ArrangedRows | None
) -> tuple[Summary, Int[np.ndarray, " n"]]:
    """With AR noise, `series` has the same rows, whose innovations are then standardized."""
    influence, fitted, status = _measure_influence(estimate, rows)
    columns = {"fitted": fitted, "residual": influence.residuals}
    order = slice(None)
    if series is not None:
        influence = _measure_influence(estimate, series.whiten())[0]
        order = series.order
    standardized = np.where(influence.weights > 0, influence.standardize(), np.nan)
    for name, values in {"standardized": standardized, "leverage": influence.leverage}.items():
        columns[name] = np.full(len(rows.y), np.nan)
        columns[name][order] = values
    return columns, status


def compute_loo(estimate: Estimate, arranged: ArrangedRows) -> Float[np.ndarray, " n"]:
    """log p(yᵢ | all other rows), for the fit's own rows. It is NaN where that is undefined."""
    rows, _, noise = arranged
    targets = rows if noise is None else noise.condition_on_other_rows(rows)
    df, scale, errors, is_dominant = _measure_influence(estimate, targets)[0].leave_out()
    # A pooled posterior is not a prior conditioned on rows, so it has no such refit.
    if is_dominant.any() and estimate.population is None:
        indices = np.flatnonzero(is_dominant)
        held_out = targets.select(indices)._replace(groups=np.arange(len(indices)))
        posteriors = _refit_without_rows(estimate, arranged, indices)
        marginals, status = posteriors.predict_rows(held_out, noise=True)
        df[indices] = marginals.df
        scale[indices] = np.where(status == Status.OK, marginals.scale, np.nan)
        errors[indices] = held_out.y - marginals.loc
    return compute_log_densities(Marginals(df, np.zeros_like(df), scale), errors)


@jax.enable_x64()
def _refit_without_rows(
    estimate: Estimate, arranged: ArrangedRows, indices: Int[np.ndarray, " m"]
) -> GroupPosteriors:
    """For each of `indices`, the posterior of its group without that row.

    The whitened rows that none of them affects are compressed once. Each refit adds the others.
    """
    rows, _, noise = arranged
    is_affected: Bool[np.ndarray, " n"] = np.zeros(len(rows.y), bool)
    is_affected[indices] = True
    if noise is not None:
        is_affected |= np.roll(is_affected, 1)
    groups = rows.groups[indices]
    is_shared = ~is_affected & np.isin(rows.groups, groups)
    shared = compress_frame_rows(arranged.whiten().select(is_shared), estimate.keys)

    affected = np.flatnonzero(is_affected)
    affected = affected[np.argsort(rows.groups[affected], kind="stable")]
    starts, stops = (np.searchsorted(rows.groups[affected], groups, s) for s in ("left", "right"))
    refits, members = expand_ranges(starts, stops - starts)
    is_other = affected[members] != indices[refits]
    refits = refits[is_other]
    others = affected[members[is_other]]
    if noise is None:
        added = rows.select(others)
    else:
        added = noise.whiten_after(rows, others, others - 1 - (others - 1 == indices[refits]))
    models = np.resize(groups, get_batch_size(indices))
    statistics = stats.merge(
        select_models(shared, models), compress_frame_rows(added._replace(groups=refits), indices)
    )
    prior = select_models(estimate.prior, models) if estimate.prior.batch_shape else estimate.prior
    return GroupPosteriors(infer(statistics, prior)[2])


@jax.enable_x64()
def has_same_statistics(estimate: Estimate, arranged: ArrangedRows) -> bool:
    """Whether these rows have the count and the Gram matrix of [X | y] that the fit's own had."""
    statistics = compress_frame_rows(arranged.whiten(), estimate.keys)
    if not np.array_equal(statistics.count, estimate.statistics.count):
        return False
    actual, expected = _read_rows(statistics), _read_rows(estimate.statistics)
    norms = np.hypot.reduce(expected, axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        actual, expected = (rows / np.where(norms > 0, norms, 1) for rows in (actual, expected))
        return not np.any(abs(actual.mT @ actual - expected.mT @ expected) > _GRAM_TOLERANCE)


def _read_rows(statistics: Statistics) -> Float[np.ndarray, "models m m"]:
    root, projection, residual = map(np.asarray, stats.get_factor_values(statistics))
    return np.block([[root, projection], [0 * root[:, :1], np.sqrt(residual[:, None])]])
