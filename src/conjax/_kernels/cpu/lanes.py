"""Moves matrices between XLA's buffers and the SIMD layout of a task's scratch memory.

A task has one item, such as a model, in each lane. An element of its scratch matrices is then a
vector with that entry of each item, so scalar arithmetic serves all of them at once. A task may
instead have one item, with scalar elements, and take vectors along its rows.

No access leaves its matrix: the last vector of a row overlaps its neighbour, and lanes beyond
the last item repeat it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..emitter import INDEX, Index, Tensor, Value, get_lane_count, get_vector_type, unravel_index
from .launch import CpuEmitter

type Position = tuple[Index, Index]


def pack_lanes(scalars: Sequence[Value]) -> Value:
    if len(scalars) == 1:
        return scalars[0]
    emitter = scalars[0].emitter
    vector = emitter.as_value(0, get_vector_type(scalars[0].type, len(scalars)))
    for lane, scalar in enumerate(scalars):
        vector = emitter.emit(vector.type, f"insertelement {vector}, {scalar}, i32 {lane}")
    return vector


def unpack_lanes(vector: Value) -> list[Value]:
    return [
        vector.emitter.emit(vector.scalar_type, f"extractelement {vector}, i32 {lane}")
        for lane in range(get_lane_count(vector.type))
    ]


def _transpose(vectors: Sequence[Value]) -> list[Value]:
    """Transposes a square matrix, by swapping blocks of each size in turn."""
    size = len(vectors)
    emitter = vectors[0].emitter
    rows = list(vectors)

    def shuffle(row: int, distance: int) -> Value:
        low = [i - distance + size if i & distance else i for i in range(size)]
        mask = ", ".join(f"i32 {i + (row & distance)}" for i in low)
        operands = f"{rows[row & ~distance]}, {rows[row | distance]}, <{size} x i32> <{mask}>"
        return emitter.emit(rows[0].type, f"shufflevector {operands}")

    for bit in reversed(range(size.bit_length() - 1)):
        rows = [shuffle(row, 1 << bit) for row in range(size)]
    return rows


def slice_matrix(matrix: Tensor, corner: tuple[int, int], shape: tuple[int, int]) -> Tensor:
    return replace(matrix.shift(*corner), shape=shape)


def as_column(vector: Tensor) -> Tensor:
    return replace(vector, shape=(*vector.shape, 1), strides=(*vector.strides, 0))


class Lanes:
    """The `count` items of one task. `items` holds their coordinates in `grid`."""

    def __init__(self, cpu: CpuEmitter, task: Value, grid: Sequence[Index], count: int):
        self.cpu = cpu
        self.count = count
        last = math.prod(grid) - 1
        indices = [cpu.minimum(task * count + lane, last) for lane in range(count)]
        self.items = [unravel_index(index, grid) for index in indices]

    def allocate(self, *shape: int) -> Tensor:
        return self.cpu.allocate_scratch(self.count, *shape)

    def get_tile_start(self, tile: Value, size: int, total: Index) -> Value:
        """The last tile overlaps its neighbour, and both store the same values there."""
        return self.cpu.minimum(tile * size, self.cpu.as_value(total, INDEX) - size)

    def load(self, scratch: Tensor, sources: Sequence[Tensor]) -> Tensor:
        """Fills the matrix `scratch` from the corner of each item's source, and returns it.

        If `scratch` is narrower than a vector, it must be as wide as the sources.
        """
        for length, positions in self._iterate_vectors(scratch, sources[0]):
            vectors = [source.as_vectors(length)[positions[0]] for source in sources]
            values = _transpose(vectors) if length == self.count else [pack_lanes(vectors)]
            for position, value in zip(positions, values, strict=True):
                self._get_view(scratch, length)[position] = value
        return scratch

    def store(
        self,
        scratch: Sequence[Tensor],
        targets: Sequence[Sequence[Tensor]],
        compute: Callable[..., Sequence[Value]] = lambda *values: values,
    ) -> None:
        """The reverse of `load`, for the leading results of an elementwise function of matrices."""
        for length, positions in self._iterate_vectors(scratch[0], targets[0][0]):
            views = [self._get_view(matrix, length) for matrix in scratch]
            results = [compute(*(view[position] for view in views)) for position in positions]
            for matrices, *values in zip(targets, *results, strict=False):
                if self.count > 1:
                    values = _transpose(values) if length > 1 else unpack_lanes(values[0])
                for matrix, value in zip(matrices, values, strict=True):
                    matrix.as_vectors(length)[positions[0]] = value

    def _get_view(self, scratch: Tensor, length: int) -> Tensor:
        return scratch.as_vectors(length) if self.count == 1 else scratch

    def _iterate_vectors(
        self, scratch: Tensor, buffer: Tensor
    ) -> Iterator[tuple[int, list[Position]]]:
        """Runs of consecutive numbers in `buffer`: each one's length, and elements of `scratch`."""
        cpu = self.cpu
        length = self.cpu.target.lane_count
        shape: Any = scratch.shape
        height, width = shape
        is_broadcast = width > 1 and buffer.strides[1] == 0
        if width >= length and not is_broadcast:
            for row in cpu.loop(0, height):
                for start in cpu.loop(0, width, length):
                    start = cpu.minimum(start, width - length)
                    yield length, [(row, start + i) for i in range(self.count)]
        elif self.count > 1 and height * width >= length and not is_broadcast:
            for start in cpu.loop(0, height * width, length):
                start = cpu.minimum(start, height * width - length)
                yield length, [((start + i) // width, (start + i) % width) for i in range(length)]
        else:
            for row in cpu.loop(0, height):
                for column in cpu.loop(0, width):
                    yield 1, [(row, column)]
