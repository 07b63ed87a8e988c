"""Streaming Householder QR by one team of GPU threads.

The team loads a block of rows into registers, with a cyclic distribution of the columns.
In step j the owners of column j publish it in shared memory, and every thread reflects its own
later columns. Inner products are summed along the rows by warp shuffles. Control flow around
barriers and shuffles is uniform, so a team beyond the last one repeats it and stores no result.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ..._transforms.chunks import divide_up
from ..arithmetic import (
    Column,
    build_reflector,
    compute_dot,
    compute_increment,
    compute_multiplier,
    reflect_column,
    scale_entry,
)
from ..emitter import FLOAT64, Index, Tensor, Value, unravel_index
from .launch import WARP_SIZE, CudaEmitter
from .tiling import Tiling

_CHAIN_COUNT = 2


class Pair(NamedTuple):
    """Two matrices side by side: X and Y, or R and Z."""

    design: Tensor
    responses: Tensor


class Team:
    """One thread's view of its team. `increments` sums what the rows add to [R | Z]."""

    def __init__(
        self, gpu: CudaEmitter, tiling: Tiling, model_count: int, rows: Any, scratch: Tensor | None
    ):
        self.gpu = gpu
        self.tiling = tiling
        self.rows = rows
        _, self.n, self.p = rows.X.shape
        self.k = rows.Y.shape[2]

        local_index = gpu.thread_index // tiling.team_size
        index = gpu.get_global_index() // tiling.team_size
        grid = model_count, tiling.segment_count, divide_up(self.k, tiling.team_responses)
        self.is_in_grid = index < math.prod(grid)
        self.model, self.segment, tile = unravel_index(index % math.prod(grid), grid)
        # The last tile of responses overlaps the one before it.
        self._first_own_response = tile * tiling.team_responses
        self.first_response = gpu.minimum(self._first_own_response, self.k - tiling.team_responses)

        # Adjacent lanes load adjacent columns, and the rows of a column stay within one warp.
        lane_count = min(tiling.column_threads, WARP_SIZE // tiling.row_threads)
        self.member = gpu.thread_index % tiling.team_size
        warp, self.row_thread, lane = unravel_index(
            self.member, (tiling.column_threads // lane_count, tiling.row_threads, lane_count)
        )
        self.column_thread = warp * lane_count + lane
        self._row_distances = [lane_count << i for i in range(tiling.row_threads.bit_length() - 1)]

        # Padding goes before column 1, where the steps drop it first. For 7 columns and 4 threads,
        # slot 0 holds columns (padding, padding, 1, 2), and slot 1 holds columns (3, 4, 5, 6).
        width = self.p + tiling.team_responses
        self._first_columns = range(
            width - tiling.thread_columns * tiling.column_threads, width, tiling.column_threads
        )
        self.columns = [gpu.maximum(self.column_thread + first, 0) for first in self._first_columns]

        # Steps alternate between two buffers, so each needs one barrier.
        self._pivot_columns = gpu.allocate_shared(
            tiling.teams_per_block, 2, tiling.row_threads, tiling.pivot_stride
        ).view(local_index)
        if scratch is None:
            shared = gpu.allocate_shared(tiling.teams_per_block, self.p, width)
            self.increments = shared.view(local_index)
        else:
            self.increments = scratch.view(index)

    def iterate_entries(self, is_response: bool) -> Iterator[tuple[Value, Value, Tensor]]:
        """This thread's share of R or Z: each entry's row, column and increment."""
        width = self.tiling.team_responses if is_response else self.p
        for index in self.gpu.loop(self.member, self.p * width, self.tiling.team_size):
            row, column = unravel_index(index, (self.p, width))
            if is_response:
                yield row, self.first_response + column, self.increments.view(row, self.p + column)
            else:
                yield row, column, self.increments.view(row, column)

    def iterate_results(self, is_response: bool) -> Iterator[tuple[Value, Value, Value]]:
        """`iterate_entries` for the entries that no other team stores."""
        for row, column, increment in self.iterate_entries(is_response):
            is_own = self._owns_response(column) if is_response else self._owns_response(0)
            with self.gpu.when(is_own):
                yield row, column, increment[()]

    def _owns_response(self, response: Index) -> Value:
        """The team that stores response 0 also stores R."""
        return self.is_in_grid & ~(self._first_own_response > response)

    def add_rows(self, triangle: Pair | None) -> Iterator[tuple[Value, Value]]:
        """Adds the team's rows to `triangle`, or to zeros, by changing `increments` alone.

        Then yields each response that this thread is to store, with its residual sum of squares.
        """
        gpu, tiling = self.gpu, self.tiling
        block_rows = tiling.row_threads * tiling.thread_rows
        segment_rows = divide_up(self.n, tiling.segment_count * block_rows) * block_rows
        block = gpu.allocate(FLOAT64, tiling.thread_columns, tiling.thread_rows)
        squares = gpu.allocate(FLOAT64, tiling.thread_columns)
        response_slots = [
            slot
            for slot, first in enumerate(self._first_columns)
            if first + tiling.column_threads > self.p
        ]
        for slot in response_slots:
            squares[slot] = 0

        for start in gpu.loop(0, segment_rows, block_rows):
            gpu.synchronize()
            first_row = self.segment * segment_rows + start + self.row_thread * tiling.thread_rows
            self._load_block(block, first_row, segment_rows * tiling.segment_count > self.n)
            # Registers have static indices, so each slot of pivot columns has a loop of its own.
            for slot, first in enumerate(self._first_columns):
                stop = min(first - 1 + tiling.column_threads, self.p)
                if first <= self.p:
                    for j in gpu.loop(max(first - 1, 0), stop):
                        self._reflect_block(block, triangle, slot, j)
            for slot in response_slots:
                column = self._read_column(block.view(slot))
                squares[slot] += compute_dot(column, column, _CHAIN_COUNT)

        gpu.synchronize()
        for slot in response_slots:
            total = self._sum_along_rows(squares[slot])
            response = self.first_response + self.columns[slot] - self.p
            with gpu.when(self._owns_response(response) & self.row_thread.equals(0)):
                yield response, total

    def _load_block(self, block: Tensor, first_row: Value, is_padded: bool) -> None:
        """Loads this thread's rows from `first_row` on, with zeros for those beyond the data."""
        gpu = self.gpu
        rows = self.rows
        row_count = self.tiling.thread_rows
        # The last rows are loaded again in place of those beyond them, so no load is conditional.
        base = gpu.minimum(first_row, self.n - row_count)

        def load_entry(column: Tensor, index: Index) -> Value:
            entry = column[base + index]
            if rows.scale is not None:
                entry = scale_entry(entry, rows.scale[self.model, base + index])
            return gpu.select(first_row - base > index, 0, entry) if is_padded else entry

        data = Pair(rows.X.view(self.model), rows.Y.view(self.model))
        for slot in range(self.tiling.thread_columns):
            column = self._get_column(data, slot)
            for index in range(row_count):
                block[slot, index] = load_entry(column, index)
        for first in range(0, row_count, self.tiling.column_threads):
            index = self.column_thread + first
            entry = load_entry(data.design.T.view(0), gpu.minimum(index, row_count - 1))
            with gpu.when(index < row_count):
                self._pivot_columns[0, self.row_thread, index] = entry

    def _reflect_block(
        self, block: Tensor, triangle: Pair | None, first_slot: int, j: Value
    ) -> None:
        """Step `j`, whose next pivot column lies in `first_slot`."""
        gpu = self.gpu
        increments = self.increments.view(j)
        slots = range(first_slot, self.tiling.thread_columns)
        # The loads precede the barrier, and the stores of other threads follow it.
        totals = [increments[j], *(increments[self.columns[slot]] for slot in slots)]
        entries = totals
        if triangle is not None:
            values = [triangle.design[j, j], *(self._get_column(triangle, s)[j] for s in slots)]
            entries = [v + t for v, t in zip(values, totals, strict=True)]
        gpu.synchronize()

        vector = gpu.allocate(FLOAT64, self.tiling.thread_rows)
        for index, entry in enumerate(self._read_column(self._get_pivot_column(j))):
            vector[index] = entry
        reflector, pivot_increment = build_reflector(entries[0], vector, self._sum_along_rows)
        new_totals = []
        for slot, entry, total in zip(slots, entries[1:], totals[1:], strict=True):
            column = self._read_column(block.view(slot))
            product = self._sum_along_rows(compute_dot(reflector.vector, column, _CHAIN_COUNT))
            increment = compute_increment(reflector, entry, product)
            multiplier = compute_multiplier(reflector, entry, increment)
            reflect_column(reflector, multiplier, block.view(slot))
            new_totals.append(total + increment)

        with gpu.when(self.columns[first_slot].equals(j + 1)):
            next_vector = self._get_pivot_column(j + 1)
            for index in range(self.tiling.thread_rows):
                next_vector[index] = block[first_slot, index]
        for slot, total in zip(slots, new_totals, strict=True):
            with gpu.when(self.row_thread.equals(0) & (self.columns[slot] > j)):
                increments[self.columns[slot]] = total
        with gpu.when(self.member.equals(0)):
            increments[j] = totals[0] + pivot_increment

    def _get_column(self, pair: Pair, slot: int) -> Tensor:
        """This thread's column of `pair` in `slot`."""
        gpu = self.gpu
        index = self.columns[slot]
        first = self._first_columns[slot]
        design = pair.design.T.view(index)
        response = pair.responses.T.view(self.first_response + index - self.p)
        if first + self.tiling.column_threads <= self.p:
            return design
        if first >= self.p:
            return response
        return replace(
            design,
            pointer=gpu.select(index < self.p, design.pointer, response.pointer),
            strides=(gpu.select(index < self.p, design.strides[0], response.strides[0]),),
        )

    def _get_pivot_column(self, j: Value) -> Tensor:
        """This thread's rows of column `j`. Its alignment lets LLVM move two numbers at a time."""
        column = self._pivot_columns.view(j % 2, self.row_thread)
        self.gpu.declarations["llvm.assume"] = "declare void @llvm.assume(i1)"
        self.gpu.append(f'call void @llvm.assume(i1 true) ["align"({column.pointer}, i64 16)]')
        return column

    def _read_column(self, column: Tensor) -> Column:
        return [column[index] for index in range(self.tiling.thread_rows)]

    def _sum_along_rows(self, value: Value) -> Value:
        for distance in self._row_distances:
            value += self.gpu.exchange(value, distance)
        return value
