"""The rows of many groups, as NumPy columns on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int


class GroupedRows(NamedTuple):
    X: list[Float[np.ndarray, " n"]]
    """The columns of the design."""
    y: Float[np.ndarray, " n"]
    weights: Float[np.ndarray, " n"] | None
    """Noise precisions above 0. None stands for ones."""
    groups: Int[np.ndarray, " n"]

    def get_weights(self) -> Float[np.ndarray, " n"]:
        return np.ones(len(self.y)) if self.weights is None else self.weights

    def select(self, indices: Any) -> "GroupedRows":
        weights = None if self.weights is None else self.weights[indices]
        X = [column[indices] for column in self.X]
        return GroupedRows(X, self.y[indices], weights, self.groups[indices])

    def copy_values(self) -> "GroupedRows":
        """The same rows, in memory that no caller can overwrite."""
        weights = None if self.weights is None else self.weights.copy()
        # One allocation takes fewer page faults than one for each column.
        *X, y = np.stack([*self.X, self.y])
        return GroupedRows(X, y, weights, self.groups)


def concatenate_rows(blocks: Sequence[GroupedRows]) -> GroupedRows:
    if len(blocks) == 1:
        return blocks[0]
    X, y, weights, groups = zip(*blocks, strict=True)
    return GroupedRows(
        [np.concatenate(parts) for parts in zip(*X, strict=True)],
        np.concatenate(y),
        None if weights[0] is None else np.concatenate(weights),
        np.concatenate(groups),
    )


def expand_ranges(
    starts: Int[np.ndarray, " m"], lengths: Int[np.ndarray, " m"]
) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
    """For each element of the m ranges in turn, the index of its range and its value."""
    ranges = np.repeat(np.arange(len(starts)), lengths)
    return ranges, np.arange(len(ranges)) + (starts - (np.cumsum(lengths) - lengths))[ranges]
