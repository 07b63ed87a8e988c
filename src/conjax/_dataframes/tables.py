"""The tables of a fit: its coefficients or contrasts, its groups, and its population."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from jaxtyping import Float, Int

from .._groups.rows import concatenate_rows
from .._inference.determination import compute_r_squared
from . import frames
from .diagnostics import compute_loo
from .frames import Frame
from .marginals import Summary, check_level
from .matching import arrange_rows
from .state import FitState
from .status import STATUS_LABELS, Status
from .terms import Contrasts, find_term


class Table(NamedTuple):
    """The summary of each group's coefficients. `keys` is None for a fit of one model."""

    keys: Frame | None
    terms: tuple[str, ...]
    columns: dict[str, Float[np.ndarray, "groups terms"]]
    row_counts: Int[np.ndarray, " groups"]
    status: Int[np.ndarray, "groups terms"]

    def select_terms(self, terms: str | Sequence[str] | None) -> "Table":
        selected = self.terms if terms is None else (terms,) if isinstance(terms, str) else terms
        if not len(selected):
            raise ValueError(f"terms must be among {self.terms}, but got {terms!r}.")
        indices = [find_term(term, self.terms, "terms") for term in selected]
        return self._replace(
            terms=tuple(self.terms[index] for index in indices),
            columns={name: values[:, indices] for name, values in self.columns.items()},
            status=self.status[:, indices],
        )

    def to_frame(self, template: Frame) -> Any:
        group, term = np.divmod(np.arange(len(self.row_counts) * len(self.terms)), len(self.terms))
        numeric_columns = {name: values.flatten() for name, values in self.columns.items()}
        return _join_columns(
            template,
            None if self.keys is None else self.keys[group],
            frames.build_label_column(template, "term", self.terms, term),
            numeric_columns | {"n": self.row_counts[group]},
            self.status.ravel(),
        )


def _join_columns(
    template: Frame,
    keys: Frame | None,
    labels: nw.Series | None,
    numbers: dict[str, np.ndarray],
    status: Int[np.ndarray, " n"],
) -> Any:
    if keys is not None and (shared := [name for name in keys.columns if name in numbers]):
        raise ValueError(f"Rename the column {shared[0]!r}: the summary has one of that name.")
    parts = [
        keys,
        None if labels is None else labels.to_frame(),
        nw.from_dict(numbers, backend=template.implementation),
        frames.build_label_column(template, "status", STATUS_LABELS, status).to_frame(),
    ]
    parts = [nw.maybe_reset_index(part) for part in parts if part is not None]
    return nw.concat(parts, how="horizontal").to_native()


def tabulate_coefficients(
    state: FitState, level: float, contrasts: Contrasts | None = None
) -> Table:
    estimate = state.estimate
    columns, status = estimate.posteriors.summarize_coefficients(level, contrasts)
    used = slice(estimate.group_count)
    columns = {name: values[used] for name, values in columns.items()}
    columns, status = estimate.withhold_results(columns, status[used], used)
    labels = state.model.design.terms if contrasts is None else contrasts.labels
    return Table(estimate.keys, labels, columns, estimate.row_counts, status)


def measure_groups(state: FitState) -> tuple[Summary, Int[np.ndarray, " groups"]]:
    """Each group's `sigma`, `r_squared` and AR coefficient `phi`; and its status."""
    estimate = state.estimate
    posteriors = estimate.posteriors
    used = slice(estimate.group_count)
    constant = state.sample.find_constant(state.model.design.terms)
    r_squared = compute_r_squared(estimate.statistics, posteriors.compute_means(), constant)
    columns = {"sigma": posteriors.estimate_noise()[0][used], "r_squared": r_squared[used]}
    if estimate.ar_coefficients is not None:
        columns["phi"] = np.where(np.isnan(columns["sigma"]), np.nan, estimate.ar_coefficients)
    status = posteriors.status
    status = np.where((status == Status.OK) & posteriors.is_deficient, Status.NOT_ESTIMABLE, status)
    return estimate.withhold_results(columns, status[used], used)


def tabulate_groups(state: FitState) -> Any:
    estimate = state.estimate
    columns, status = measure_groups(state)
    if state.options.window is None:
        columns["loo"] = np.full(estimate.group_count, np.nan)
        if state.sample.blocks is not None:
            arranged = arrange_rows(state, concatenate_rows(state.sample.blocks))
            densities = compute_loo(estimate, arranged)
            totals = np.bincount(arranged.rows.groups, densities, estimate.group_count)
            columns["loo"] = np.where(estimate.row_counts > 0, totals, np.nan)
    numbers = {"n": estimate.row_counts} | columns
    return _join_columns(state.template, estimate.keys, None, numbers, status)


def measure_population(state: FitState, level: float) -> Summary:
    check_level(level)
    draws = state.estimate.population
    if draws is None:
        raise ValueError("The fit has no population. Fit it with `by` and prior='pooled'.")
    lower, upper = np.quantile(draws.mean, [(1 - level) / 2, (1 + level) / 2], axis=0)
    return {
        "mean": draws.mean.mean(axis=0),
        "std": draws.mean.std(axis=0),
        "lower": lower,
        "upper": upper,
        "between_std": np.median(draws.std, axis=0),
    }


def tabulate_population(state: FitState, level: float) -> Any:
    terms = state.model.design.terms
    columns, status = state.estimate.withhold_results(
        measure_population(state, level), np.zeros(len(terms), np.int8), None
    )
    labels = frames.build_label_column(state.template, "term", terms, np.arange(len(terms)))
    return _join_columns(state.template, None, labels, columns, status)
