"""Streaming Householder QR within one task of a CPU.

A task copies a block of rows to scratch memory, and adds it to the triangle by one step for each
column. A step keeps its pivot column in registers while it reflects the later columns.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..._transforms.chunks import divide_up
from ..arithmetic import (
    Column,
    Reflector,
    build_reflector,
    compute_dot,
    compute_increment,
    compute_multiplier,
    reflect_column,
    scale_entry,
)
from ..emitter import INDEX, Index, Tensor, Value, get_scalar_size
from .lanes import Lanes, as_column, pack_lanes, slice_matrix
from .launch import CACHE_LINE_BYTES, CpuEmitter

_compute_dot = functools.partial(compute_dot, chain_count=2)


class Blocking(NamedTuple):
    """A task has `item_count` items: one in each lane, or one with its columns in the lanes.

    An item is one model's X, with `response_count` of its responses, over one range of rows.
    """

    item_count: int
    p: int
    response_count: int
    block_rows: int


class Task:
    """`increments` sums what the task's rows add to [R | Z], above the residual sums of squares."""

    def __init__(
        self, cpu: CpuEmitter, blocking: Blocking, index: Value, counts: Sequence[Index], rows: Any
    ):
        """`counts` are those of the models, and of the row segments of each."""
        self.cpu = cpu
        self.blocking = blocking
        self.rows = rows
        k = rows.Y.shape[2]
        width = blocking.response_count
        self.lanes = Lanes(cpu, index, (*counts, (k + width - 1) // width), blocking.item_count)
        self.models, self.segments, tiles = zip(*self.lanes.items, strict=True)
        self.first_responses = [self.lanes.get_tile_start(tile, width, k) for tile in tiles]
        step = counts[1] * blocking.block_rows
        self._segment_rows = (rows.X.shape[1] + step - 1) // step * blocking.block_rows
        self._column_lanes = cpu.target.lane_count // blocking.item_count
        self.increments = self.allocate(blocking.p + 1)

    @property
    def tile_vectors(self) -> int:
        """The vectors along a row that are reflected together."""
        return 1

    def allocate(self, height: int) -> Tensor:
        """Rows of [X | Y], padded with zeros for a tile that starts at the last vector."""
        width = self.blocking.p + self.blocking.response_count
        vector_count = divide_up(width, self._column_lanes)
        # A stride of an odd number of vectors spreads a column over the sets of the cache.
        stride = (vector_count + self.tile_vectors - 1) | 1
        matrix = self.lanes.allocate(height, stride * self._column_lanes)
        if self._column_lanes > 1:
            for row in self.cpu.loop(0, height):
                for index in range(vector_count - 1, stride):
                    self._as_vectors(matrix)[row, index * self._column_lanes] = 0
        return slice_matrix(matrix, (0, 0), (height, width))

    def split(self, matrix: Tensor) -> list[Tensor]:
        """R, Z and the row of residual sums of squares, in a matrix like `increments`."""
        p, width = self.blocking.p, self.blocking.response_count
        return [
            slice_matrix(matrix, (0, 0), (p, p)),
            slice_matrix(matrix, (0, p), (p, width)),
            slice_matrix(matrix, (p, p), (1, width)),
        ]

    def locate(
        self, tensor: Tensor, is_response: bool, first_rows: Sequence[Index] | None = None
    ) -> list[Tensor]:
        """Each item's part of an array with axes over models, rows and columns."""
        rows = first_rows or [0] * self.lanes.count
        return [
            tensor.view(model).shift(row, column if is_response else 0)
            for model, row, column in zip(self.models, rows, self.first_responses, strict=True)
        ]

    def clear(self, matrix: Tensor) -> None:
        """Sets a whole matrix from `allocate` to 0."""
        for row in self.cpu.loop(0, matrix.shape[0]):
            for column in self.cpu.loop(0, matrix.shape[1], self._column_lanes):
                self._as_vectors(matrix)[row, column] = 0

    def add_rows(self, triangle: Tensor | None) -> None:
        """Adds the rows to `triangle`, or to zeros, by changing `increments` alone."""
        cpu = self.cpu
        p = self.blocking.p
        block = self.allocate(self.blocking.block_rows)
        for start in cpu.loop(0, self._segment_rows, self.blocking.block_rows):
            first_rows = [segment * self._segment_rows + start for segment in self.segments]
            self._load_block(block, first_rows)
            self._reflect_block(block, triangle, first_rows)
            for index in cpu.loop(p - p % self._column_lanes, block.shape[1], self._column_lanes):
                column = self._read_column(self._as_vectors(block), index)
                self._as_vectors(self.increments)[p, index] += _compute_dot(column, column)

    def _prefetch(self, first_rows: Sequence[Value], j: Value) -> None:
        """Prefetches the part of the next block that is assigned to step `j`."""
        cpu, (_, p, response_count, height) = self.cpu, self.blocking
        n = cpu.as_value(self.rows.X.shape[1], INDEX)
        # The last rows of an item are followed by the first of this lane's next one.
        ahead = [cpu.select(x + height < n, x + height, self.lanes.count * n) for x in first_rows]
        line = CACHE_LINE_BYTES // get_scalar_size(self.rows.X.element_type)
        for design in self.locate(self.rows.X, False, ahead):
            for offset in range(0, height, line):
                cpu.prefetch(replace(design, strides=(1,)).shift(j * height + offset))
        if response_count >= line:
            for row in cpu.loop(j, height, p):
                for column in cpu.loop(0, response_count, line):
                    for responses in self.locate(self.rows.Y, True, ahead):
                        cpu.prefetch(responses.shift(row, column))

    def _load_block(self, block: Tensor, first_rows: Sequence[Value]) -> None:
        """Loads and scales each item's rows from its `first_rows` on."""
        cpu = self.cpu
        rows = self.rows
        lanes = self.lanes
        height = self.blocking.block_rows
        # A block that would end beyond the data starts earlier, and its first rows get scale 0.
        bases = [cpu.minimum(first, rows.X.shape[1] - height) for first in first_rows]
        repeated = [first - base for first, base in zip(first_rows, bases, strict=True)]
        p, width = self.blocking.p, self.blocking.response_count
        lanes.load(slice_matrix(block, (0, 0), (height, p)), self.locate(rows.X, False, bases))
        lanes.load(slice_matrix(block, (0, p), (height, width)), self.locate(rows.Y, True, bases))
        if rows.scale is None:
            scales = None
            height = cpu.minimum(functools.reduce(cpu.maximum, repeated), height)
        else:
            sources = self.locate(as_column(rows.scale), False, bases)
            scales = lanes.load(lanes.allocate(height, 1), sources)
        for row in cpu.loop(0, height):
            is_repeated = pack_lanes(repeated) > pack_lanes([row] * lanes.count)
            scale = cpu.as_value(1, block.element_type) if scales is None else scales[row, 0]
            scale = self._broadcast(cpu.select(is_repeated, 0, scale))
            vectors = self._as_vectors(block)
            for column in cpu.loop(0, block.shape[1], self._column_lanes):
                vectors[row, column] = scale_entry(vectors[row, column], scale)

    def _reflect_block(self, block: Tensor, triangle: Tensor | None, first_rows: Any) -> None:
        for j in self.cpu.loop(0, self.blocking.p):
            self._prefetch(first_rows, j)
            # LLVM would otherwise load whole columns early, and spill them or the reflector.
            self._eliminate_column(replace(block, is_volatile=True), triangle, j)

    def _eliminate_column(self, block: Tensor, triangle: Tensor | None, j: Value) -> None:
        cpu, step = self.cpu, self._column_lanes
        pivot = self._get_pivot(triangle, j)
        (vector, *scalars), pivot_increment = build_reflector(pivot, block.T.view(j))
        reflector = Reflector(list(map(self._broadcast, vector)), *map(self._broadcast, scalars))
        block = self._as_vectors(block)

        def update_triangle(index: Value, is_partial: bool = False) -> Value:
            product = _compute_dot(reflector.vector, (block[i, index] for i in range(len(vector))))
            return self._update_triangle(reflector, triangle, j, index, product, is_partial)

        # Each column is reflected one iteration late, which hides the latency of its multiplier.
        pending = cpu.allocate(block.element_type, 1)
        first = (j + 1) // step * step
        pending[0] = update_triangle(first, is_partial=step > 1)
        for index in cpu.loop(first + step, block.shape[1], step):
            multiplier = update_triangle(index)
            reflect_column(reflector, pending[0], block.T.view(index - step))
            pending[0] = multiplier
        reflect_column(reflector, pending[0], block.T.view((block.shape[1] - 1) // step * step))
        self.increments[j, j] += pivot_increment

    def _get_pivot(self, triangle: Tensor | None, j: Value) -> Value:
        return self.increments[j, j] if triangle is None else triangle[j, j] + self.increments[j, j]

    def _update_triangle(
        self,
        reflector: Reflector,
        triangle: Tensor | None,
        j: Value,
        index: Value,
        product: Value,
        is_partial: bool = False,
    ) -> Value:
        """Adds to row `j` at column `index`, and returns the multiplier for the block's column.

        A vector along a row `is_partial` if it may start before column j + 1.
        """
        increments = replace(self._as_vectors(self.increments), is_volatile=True)
        total = increments[j, index]
        entry = total if triangle is None else self._as_vectors(triangle)[j, index] + total
        increment = compute_increment(reflector, entry, product)
        new_total = total + increment
        if is_partial:
            offsets = pack_lanes([self.cpu.as_value(i, INDEX) for i in range(self._column_lanes)])
            new_total = self.cpu.select(offsets > self._broadcast(j - index), new_total, total)
        increments[j, index] = new_total
        return compute_multiplier(reflector, entry, increment)

    def _as_vectors(self, matrix: Tensor) -> Tensor:
        return matrix.as_vectors(self.cpu.target.lane_count)

    def _broadcast(self, element: Value) -> Value:
        return pack_lanes([element] * self._column_lanes)

    def _read_column(self, block: Tensor, index: Value) -> Column:
        return [block[row, index] for row in range(self.blocking.block_rows)]
