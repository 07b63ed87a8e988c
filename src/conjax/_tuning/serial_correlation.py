"""`estimate_ar` for each group of a long table on the host, through a few compiled shapes."""

import jax
import numpy as np
from jaxtyping import Float, Int

from .._groups.rows import GroupedRows
from .._host import AnyArray
from .._transforms.caching import jit
from .autoregression import estimate_ar

_MIN_LENGTH = 32
_ROWS_PER_CALL = 2**14
_MAX_PADDING_RATIO = 8
_MAX_FREE_ROWS = 2**20
"""Padding up to this many rows takes less time than compiling for another length."""


@jit
@jax.vmap
def _estimate_series(table: AnyArray, mask: AnyArray) -> jax.Array:
    return estimate_ar(table[:, :-1], table[:, -1], mask=mask)[0]


def estimate_group_coefficients(
    rows: GroupedRows, steps: Int[np.ndarray, " n"], group_count: int
) -> Float[np.ndarray, " groups"]:
    """The AR(1) coefficient of each group, which is 0 for one without rows. It needs x64.

    The rows are sorted by group, and then by their positions in time, `steps`.
    """
    table = np.stack([*rows.X, rows.y], axis=1)
    if rows.weights is not None:
        table *= np.sqrt(rows.weights)[:, None]
    positions = steps - steps[np.searchsorted(rows.groups, np.arange(group_count))[rows.groups]]
    lengths = np.zeros(group_count, int)
    np.maximum.at(lengths, rows.groups, positions + 1)

    coefficients = np.zeros(group_count)
    while lengths.any():
        length = max(1 << (int(lengths.max()) - 1).bit_length(), _MIN_LENGTH)
        takes_all = length == _MIN_LENGTH or np.count_nonzero(lengths) * length <= _MAX_FREE_ROWS
        is_selected = lengths > (0 if takes_all else length // _MAX_PADDING_RATIO)
        members = np.flatnonzero(is_selected[rows.groups])
        slots = (np.cumsum(is_selected) - 1)[rows.groups[members]] * length + positions[members]
        estimates = _estimate_padded(table, members, slots, length)
        coefficients[is_selected] = estimates[: np.count_nonzero(is_selected)]
        lengths[is_selected] = 0
    return coefficients


def _estimate_padded(
    table: Float[np.ndarray, "n m"],
    members: Int[np.ndarray, " k"],
    slots: Int[np.ndarray, " k"],
    length: int,
) -> Float[np.ndarray, " series"]:
    """Puts the rows `members` at the increasing `slots` of consecutive series of `length` rows."""
    size = max(_ROWS_PER_CALL, length)
    estimates = []
    for start in range(0, slots[-1] + 1, size):
        part = slice(*np.searchsorted(slots, [start, start + size]))
        padded = np.zeros((size, table.shape[1]))
        mask = np.zeros(size, bool)
        padded[slots[part] - start] = table[members[part]]
        mask[slots[part] - start] = True
        series = padded.reshape(-1, length, table.shape[1])
        estimates.append(np.asarray(_estimate_series(series, mask.reshape(-1, length))))
    return np.concatenate(estimates)
