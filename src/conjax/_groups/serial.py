"""AR(1) noise within each group of a long table, on the host.

Row t has the noise uₜ/√wₜ, where u is stationary with the coefficient φ of its group. If the row
before it lies d steps earlier and ρ = φᵈ, then the noise precision is P = LᵀDL, with

    (Lv)ₜ = vₜ − cₜvₜ₋₁,    cₜ = ρ√(wₜ₋₁/wₜ),    Dₜ = wₜ/(1 − ρ²).

L has a unit diagonal, so the rows L[X | y] with the weights D also have the same evidence.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .rows import GroupedRows


class SerialNoise(NamedTuple):
    """The noise of rows that are sorted by group and then by time."""

    steps: Int[np.ndarray, " n"]
    """Each row's position in time, which increases within a group."""
    coefficients: Float[np.ndarray, " n"]
    """The φ of each row's group."""

    def select(self, indices: Int[np.ndarray, " m"]) -> "SerialNoise":
        return SerialNoise(self.steps[indices], self.coefficients[indices])

    def _factor_precision(self, rows: GroupedRows) -> tuple[np.ndarray, np.ndarray]:
        """c and D. The first row of each group has c = 0."""
        is_first = np.diff(rows.groups, prepend=-1) != 0
        distances = np.where(is_first, 1, np.diff(self.steps, prepend=0))
        correlations = np.where(is_first, 0, self.coefficients)
        has_gap = distances > 1
        correlations[has_gap] **= distances[has_gap]
        weights = rows.get_weights()
        multipliers = correlations * np.sqrt(np.roll(weights, 1) / weights)
        return multipliers, weights / ((1 - correlations) * (1 + correlations))

    def whiten(self, rows: GroupedRows) -> GroupedRows:
        """Rows with independent noise that give the same posterior."""
        multipliers, diagonal = self._factor_precision(rows)
        return _map_columns(lambda v: v - multipliers * np.roll(v, 1), rows, diagonal)

    def whiten_after(
        self, rows: GroupedRows, indices: Int[np.ndarray, " m"], previous: Int[np.ndarray, " m"]
    ) -> GroupedRows:
        """Whitens the rows `indices` as if each directly followed the row `previous`."""
        is_same_group = (previous >= 0) & (rows.groups[previous] == rows.groups[indices])
        pairs = np.column_stack([previous, indices]).ravel()
        labels = np.cumsum(np.column_stack([np.ones_like(indices), ~is_same_group]))
        whitened = self.select(pairs).whiten(rows.select(pairs)._replace(groups=labels))
        return whitened.select(slice(1, None, 2))._replace(groups=rows.groups[indices])

    def condition_on_other_rows(self, rows: GroupedRows) -> GroupedRows:
        """P[X | y]/diag P, with the weights diag P: each row less what its neighbors predict."""
        multipliers, diagonal = self._factor_precision(rows)
        weights = diagonal + np.roll(multipliers**2 * diagonal, -1)

        def condition_column(column: np.ndarray) -> np.ndarray:
            scaled = diagonal * (column - multipliers * np.roll(column, 1))
            return (scaled - np.roll(multipliers * scaled, -1)) / weights

        return _map_columns(condition_column, rows, weights)


def _map_columns(
    function: Callable[[np.ndarray], np.ndarray], rows: GroupedRows, weights: np.ndarray
) -> GroupedRows:
    return GroupedRows(list(map(function, rows.X)), function(rows.y), weights, rows.groups)
