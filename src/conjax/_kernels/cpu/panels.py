"""Blocked Householder QR, for one item with many columns and rows.

A panel is one SIMD vector of columns. Its reflectors V are built one at a time, and then applied
to each tile A of later columns at once: the products VᵀA, a short recurrence for the multipliers
M, and A − VM. Both matrix products keep a tile in registers, where a single reflector would load
and store each entry for two FMAs.

Reflector c meets a column that reflectors 0 to c − 1 have changed, so its product with that
column is (VᵀA)[c] − Σᵢ (VᵀV)[c, i] M[i], over i < c.
"""

import functools
import itertools
import operator
from dataclasses import replace
from typing import Any

from ..._transforms.chunks import divide_up
from ..arithmetic import Reflector, build_reflector, compute_dot
from ..emitter import Tensor, Value
from .lanes import unpack_lanes
from .streaming import Task

MAX_PANEL_ROWS = 64


class PanelTask(Task):
    @property
    def tile_vectors(self) -> int:
        """The vectors in a row of a tile. All reflectors together have 12 or more accumulators."""
        return max(3, 12 // self._column_lanes)

    def _reflect_block(self, block: Tensor, triangle: Tensor | None, first_rows: Any) -> None:
        cpu = self.cpu
        p = self.blocking.p
        width = self._column_lanes
        padded_rows = divide_up(self.blocking.block_rows, width) * width
        V = self.lanes.allocate(width, padded_rows)
        gram = self.lanes.allocate(width, width)
        scalars = cpu.allocate_scratch(width, width, len(Reflector._fields) - 1)
        for start in cpu.loop(0, p, width):
            self.clear(V)
            for j in cpu.loop(start, cpu.minimum(start + width, p)):
                self._prefetch(first_rows, j)
                reflector = self._reflect_panel(block, triangle, V.view(j - start), start, j)
                for index, scalar in enumerate(reflector[1:]):
                    scalars[j - start, index] = scalar
                for earlier in cpu.loop(0, j - start):
                    columns = self._split_rows(V.view(earlier))
                    entries = (columns[i] for i in range(len(reflector.vector)))
                    gram[j - start, earlier] = _sum_lanes(compute_dot(reflector.vector, entries, 4))
            for index in cpu.loop(start + width, block.shape[1], self.tile_vectors * width):
                self._reflect_tile(block, triangle, (V, gram, scalars), start, index)

    def _split_rows(self, v: Tensor) -> Tensor:
        """A reflector's vector, with consecutive rows in the lanes of each element."""
        length: Any = v.shape[0]
        width = self._column_lanes
        return Tensor.from_pointer(v.pointer, self._as_vectors(v).element_type, [length // width])

    def _reflect_panel(
        self, block: Tensor, triangle: Tensor | None, v: Tensor, start: Value, j: Value
    ) -> Reflector:
        """Builds reflector `j` in `v`, and applies it to the panel that begins at `start`."""
        rows = range(self.blocking.block_rows)
        for row in rows:
            v[row] = block[row, j]
        reflector, pivot_increment = build_reflector(
            self._broadcast(self._get_pivot(triangle, j)),
            self._split_rows(v),
            lambda vector: self._broadcast(_sum_lanes(vector)),
        )
        v = replace(v, is_volatile=True)
        panel = replace(self._as_vectors(block), is_volatile=True).T.view(start)
        entries = (self._broadcast(v[row]) for row in rows)
        product = compute_dot(entries, (panel[row] for row in rows), 6)
        multiplier = self._update_triangle(reflector, triangle, j, start, product, is_partial=True)
        for row in rows:
            panel[row] -= multiplier * self._broadcast(v[row])
        self.increments[j, j] += unpack_lanes(pivot_increment)[0]
        return reflector

    def _reflect_tile(
        self, block: Tensor, triangle: Tensor | None, panel: Any, start: Value, index: Value
    ) -> None:
        """Applies the reflectors from `start` on to the tile that begins at column `index`."""
        cpu = self.cpu
        width = self._column_lanes
        V, gram, scalars = panel
        V = replace(V, is_volatile=True)
        tile = replace(self._as_vectors(block), is_volatile=True).shift(0, index)
        vectors = range(self.tile_vectors)
        # These hold VᵀA, and then M. A reflector beyond column p is a vector of zeros.
        sums = cpu.allocate(tile.element_type, width, len(vectors))
        for c, t in itertools.product(range(width), vectors):
            sums[c, t] = 0
        for row in cpu.loop(0, self.blocking.block_rows):
            entries = [tile[row, t * width] for t in vectors]
            for c in range(width):
                v = self._broadcast(V[c, row])
                for t in vectors:
                    sums[c, t] += v * entries[t]

        for c in range(width):
            with cpu.when(start + c < self.blocking.p):
                reflector = Reflector([], *(scalars[c, i] for i in range(scalars.shape[1])))
                for t in vectors:
                    product = sums[c, t]
                    for i in range(c):
                        product -= self._broadcast(gram[c, i]) * sums[i, t]
                    column = index + t * width
                    sums[c, t] = self._update_triangle(
                        reflector, triangle, start + c, column, product
                    )

        for row in cpu.loop(0, self.blocking.block_rows):
            entries = [tile[row, t * width] for t in vectors]
            for c in range(width):
                v = self._broadcast(V[c, row])
                entries = [entries[t] - v * sums[c, t] for t in vectors]
            for t in vectors:
                tile[row, t * width] = entries[t]


def _sum_lanes(vector: Value) -> Value:
    return functools.reduce(operator.add, unpack_lanes(vector))
