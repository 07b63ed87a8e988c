"""What a fit keeps of its data, apart from the statistics of each group."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .._groups.rows import GroupedRows, concatenate_rows
from .._inference.determination import solve_for_constant, update_constant_factor
from .frames import Frame
from .keys import merge_keys
from .model import Rows

MAX_KEPT_VALUES = 2**24
"""An update past this many rows × columns discards the rows, so a stream takes bounded memory."""


class Sample(NamedTuple):
    keys: Frame | None
    """The distinct values of the key columns. The `groups` of the blocks are indices into it."""
    blocks: tuple[GroupedRows, ...] | None
    """All rows so far, unless they were discarded."""
    constant_factor: Float[np.ndarray, "_ m"] | None
    """The factor of [X | 1] in the discarded rows, if X has no intercept but spans a constant."""
    dropped_count: int

    @staticmethod
    def from_rows(rows: Rows, terms: tuple[str, ...]) -> "Sample":
        factor = None if "Intercept" in terms else np.zeros((0, len(terms) + 1))
        blocks = (rows.assign_groups(rows.groups).copy_values(),)
        return Sample(rows.keys, blocks, factor, rows.missing_count)

    def add_rows(
        self, rows: Rows, *, keeps_all: bool
    ) -> tuple["Sample", GroupedRows, Int[np.ndarray, " old_keys"]]:
        """The larger sample; `rows` with its key indices; and the new index of each old key."""
        keys = None
        old_indices = new_indices = np.zeros(1, int)
        if self.keys is not None and rows.keys is not None:
            old_indices, new_indices, keys = merge_keys(self.keys, rows.keys)
        added = rows.assign_groups(new_indices[rows.groups])
        blocks = None
        if self.blocks is not None:
            row_count = sum(len(block.y) for block in (*self.blocks, added))
            if keeps_all or row_count * (len(rows.X) + 1) <= MAX_KEPT_VALUES:
                blocks = self.blocks
                if not np.array_equal(old_indices, np.arange(len(old_indices))):
                    blocks = [block._replace(groups=old_indices[block.groups]) for block in blocks]
                blocks = _append_block(blocks, added.copy_values())
        factor = self.constant_factor if blocks else self._compute_constant_factor(added)
        sample = Sample(keys, blocks, factor, self.dropped_count + rows.missing_count)
        return sample, added, old_indices

    def find_constant(self, terms: tuple[str, ...]) -> Float[np.ndarray, " p"] | None:
        """The coefficients that give 1 in every row, if there are any."""
        if "Intercept" in terms:
            return np.array([term == "Intercept" for term in terms], float)
        factor = self._compute_constant_factor()
        return None if factor is None else solve_for_constant(factor)

    def _compute_constant_factor(self, *added: GroupedRows) -> Float[np.ndarray, "_ m"] | None:
        designs = [block.X for block in (*(self.blocks or ()), *added)]
        return functools.reduce(update_constant_factor, designs, self.constant_factor)


def _append_block(blocks: Sequence[GroupedRows], block: GroupedRows) -> tuple[GroupedRows, ...]:
    """Joins blocks of similar size, so that many small updates leave only a few."""
    *earlier, last = *blocks, block
    while earlier and len(earlier[-1].y) <= 2 * len(last.y):
        last = concatenate_rows([earlier.pop(), last])
    return *earlier, last
