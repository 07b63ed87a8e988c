"""Applies the options of `fit` to its rows: groups, windows or AR noise, and then the prior."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from .._core import statistics as stats
from .._core.normal_gamma import NormalGamma, flat_prior
from .._core.posterior import condition_flat
from .._core.statistics import Statistics
from .._groups.rows import GroupedRows
from .._groups.serial import SerialNoise
from .._groups.windows import compress_windows
from .._padding import copy_to_host
from .._tuning.absolute_priors import build_absolute_priors, estimate_noise_variances
from .._tuning.pooling import PopulationDraws
from .._tuning.serial_correlation import estimate_group_coefficients
from .estimation import check_model_count, compress_frame_rows, get_batch_size, infer, select_models
from .frames import Frame
from .marginals import GroupPosteriors, Summary
from .options import Options
from .priors import NamedPrior, align_named_prior
from .status import Status
from .timeline import Timeline


@dataclasses.dataclass(frozen=True, eq=False)
class Estimate:
    """A model for each group or window. With keys, the batches end in padding without data."""

    keys: Frame | None
    statistics: Statistics
    built_prior: NormalGamma | None
    """None stands for the flat prior, which most uses never need to compile."""
    posterior: NormalGamma
    converged: bool
    population: PopulationDraws | None
    ar_coefficients: Float[np.ndarray, " groups"] | None = None
    is_incomplete: Bool[np.ndarray, " models"] | None = None
    """Which windows start before their group does."""

    @functools.cached_property
    def prior(self) -> NormalGamma:
        """One model, or a batch if the prior was given by name."""
        if self.built_prior is not None:
            return self.built_prior
        with jax.enable_x64():
            return copy_to_host(flat_prior(self.statistics.num_coefficients))

    @property
    def group_count(self) -> int:
        return 1 if self.keys is None else len(self.keys)

    @property
    def row_counts(self) -> Int[np.ndarray, " groups"]:
        return np.asarray(self.statistics.count)[: self.group_count].astype(int)

    @functools.cached_property
    def posteriors(self) -> GroupPosteriors:
        return GroupPosteriors(self.posterior)

    def withhold_results(
        self, columns: Summary, status: Int[np.ndarray, "n ..."], models: Any
    ) -> tuple[Summary, Int[np.ndarray, "n ..."]]:
        """Applies the statuses that no posterior shows, to results of the models at `models`."""
        if not self.converged:
            return columns, np.full_like(status, Status.POOLING_DID_NOT_CONVERGE)
        if self.is_incomplete is None:
            return columns, status
        is_withheld = self.is_incomplete[models].reshape((-1,) + (1,) * (status.ndim - 1))
        columns = {name: np.where(is_withheld, np.nan, values) for name, values in columns.items()}
        return columns, np.where(is_withheld, np.int8(Status.INCOMPLETE_WINDOW), status)


class ArrangedRows(NamedTuple):
    """Rows whose `groups` are the models of an `Estimate`, with their noise if it is correlated."""

    rows: GroupedRows
    order: Int[np.ndarray, " n"] | slice = slice(None)
    """The original index of each row."""
    noise: SerialNoise | None = None

    def whiten(self) -> GroupedRows:
        return self.rows if self.noise is None else self.noise.whiten(self.rows)


def arrange_series(
    rows: GroupedRows, timeline: Timeline, coefficients: Float[np.ndarray, " groups"] | None = None
) -> tuple[ArrangedRows, Float[np.ndarray, " groups"]]:
    """Sorts rows by group and time, and estimates the AR `coefficients` unless they are given."""
    order = np.argsort(rows.groups, kind="stable")
    steps = rows.groups[order]
    timeline.check_distinct(steps, "Name their groups in `by`, or average them.")
    rows = rows.select(order)._replace(groups=timeline.series[steps])
    if coefficients is None:
        coefficients = estimate_group_coefficients(rows, steps, int(timeline.series[-1]) + 1)
    return ArrangedRows(rows, order, SerialNoise(steps, coefficients[rows.groups])), coefficients


@jax.enable_x64()
def estimate_models(
    rows: GroupedRows, keys: Frame | None, options: Options, terms: tuple[str, ...]
) -> Estimate:
    """Fits `rows`, whose `groups` are indices into `keys`."""
    if keys is None or options.order_by is None:
        return _apply_prior(compress_frame_rows(rows, keys), keys, options, terms)
    timeline = Timeline.from_keys(keys)
    if options.window is None:
        arranged, coefficients = arrange_series(rows, timeline)
        statistics = compress_frame_rows(arranged.whiten(), timeline.series_keys)
        estimate = _apply_prior(statistics, timeline.series_keys, options, terms)
        return dataclasses.replace(estimate, ar_coefficients=coefficients)

    check_model_count(len(keys), len(terms), "windows")
    rows = rows.select(np.argsort(rows.groups, kind="stable"))
    windows, is_incomplete = timeline.find_windows(rows.groups, options.window)
    batch_size = get_batch_size(keys)
    estimate = _apply_prior(compress_windows(rows, windows, batch_size), keys, options, terms)
    is_incomplete = np.pad(is_incomplete, (0, batch_size - len(keys)))
    return dataclasses.replace(estimate, is_incomplete=is_incomplete)


@jax.enable_x64()
def update_models(
    estimate: Estimate,
    old_indices: Int[np.ndarray, " old_keys"],
    rows: GroupedRows,
    keys: Frame | None,
    options: Options,
    terms: tuple[str, ...],
) -> Estimate:
    """Adds `rows` to the statistics of `estimate`, whose groups move to `old_indices`."""
    earlier = estimate.statistics
    if keys is not None:
        # A new group starts from the first padding model, which has no data.
        sources = np.full(get_batch_size(keys), estimate.group_count)
        sources[old_indices] = np.arange(len(old_indices))
        earlier = select_models(earlier, sources)
    statistics = stats.merge(earlier, compress_frame_rows(rows, keys))
    return _apply_prior(statistics, keys, options, terms)


def _apply_prior(
    statistics: Statistics, keys: Frame | None, options: Options, terms: tuple[str, ...]
) -> Estimate:
    prior = options.prior
    if isinstance(prior, dict):
        prior = _convert_named_prior(prior, statistics, terms)
    return Estimate(keys, *infer(statistics, prior))


def _convert_named_prior(
    prior: NamedPrior, statistics: Statistics, terms: tuple[str, ...]
) -> NormalGamma:
    flat = GroupPosteriors(copy_to_host(condition_flat(statistics)))
    variances = estimate_noise_variances(*flat.estimate_noise(), flat.status == Status.OK)
    if variances is None:
        raise ValueError(
            "A prior by name is scaled by the residuals of the flat fit, which need at least 3 "
            "degrees of freedom and some noise. Add rows, or pass a NormalGamma, which has a "
            "prior for the noise too."
        )
    return build_absolute_priors(*align_named_prior(prior, terms), variances)
