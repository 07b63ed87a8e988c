"""The statistics of windows of varying length, over host rows of any number.

As in `rolling`, the rows are cut into blocks, and a window is a suffix of one block and a prefix of
the next, so rows are only ever added. Here the blocks differ in length. So the running sums are a
segmented scan, which restarts at each block, over tiles of one shape:

1. Each lane of a tile holds consecutive rows, and sums those of its last block.
2. A sequential pass over those totals gives the sum with which each lane must start.
3. Each lane adds its rows to that start, one at a time.

The compiled programs depend on the number of columns alone.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from .._core import statistics as stats
from .._core.datasets import DataSet, whiten
from .._core.statistics import Statistics
from .._host import AnyArray, allocate_aligned
from .._noise import Weights
from .._transforms.caching import jit
from .rows import GroupedRows

_LANE_LENGTH = 32
_MAX_LANES = 128
_MAX_TILE_ENTRIES = 2**20


class Windows(NamedTuple):
    """Window i has the rows from `starts[i]` up to `stops[i]`.

    `splits[i]` is the first row of a block, and no other block starts within the window. The split
    of every block is among them.
    """

    starts: Int[np.ndarray, " windows"]
    splits: Int[np.ndarray, " windows"]
    stops: Int[np.ndarray, " windows"]


def compress_windows(rows: GroupedRows, windows: Windows, batch_size: int) -> Statistics:
    """Each window's statistics on the host, padded to `batch_size` models. It needs x64."""
    n = len(rows.y)
    lane_count = int(np.clip(_MAX_TILE_ENTRIES // (_LANE_LENGTH * len(rows.X) ** 2), 1, _MAX_LANES))
    tile_size = lane_count * _LANE_LENGTH
    table = np.stack([*rows.X, rows.y, rows.get_weights()], axis=1)
    is_boundary = np.zeros(n + 1, bool)
    is_boundary[windows.splits] = True
    prefixes = _accumulate_rows(table, is_boundary[:-1], lane_count)
    suffixes = _accumulate_rows(table[::-1], is_boundary[:0:-1], lane_count)

    def take_sums(sums: Statistics, last_rows: np.ndarray, is_used: np.ndarray) -> Statistics:
        offsets = last_rows % tile_size
        lanes, steps = np.divmod(offsets, _LANE_LENGTH)
        indices = np.where(is_used, last_rows - offsets + steps * lane_count + lanes, -1)
        return jax.tree.map(lambda leaf: leaf.take(indices, axis=0), sums)

    def sum_windows(start: int) -> Statistics:
        starts, splits, stops = (_read_tile(bounds, start, tile_size) for bounds in windows)
        return _add_pairs(
            take_sums(prefixes, stops - 1, stops > splits),
            take_sums(suffixes, n - 1 - starts, starts < splits),
        )

    return _concatenate_tiles(
        map(sum_windows, range(0, len(windows.starts), tile_size)), batch_size
    )


def _accumulate_rows(
    table: Float[np.ndarray, "n m"], is_start: Bool[np.ndarray, " n"], lane_count: int
) -> Statistics:
    """The sum of the rows [X | y | weight] from the last start up to each row, and an empty sum.

    Within each tile, the sums are ordered by step and then by lane.
    """
    tile_size = lane_count * _LANE_LENGTH
    starts = range(0, max(len(table), 1), tile_size)

    def scan_tiles() -> Iterator[Statistics]:
        shapes = jax.eval_shape(lambda: stats.create_empty(table.shape[1] - 2, (), np.float64))
        carry = jax.tree.map(lambda leaf: np.zeros(leaf.shape), shapes)
        for start in starts:
            tile = _read_tile(table, start, tile_size).reshape(lane_count, _LANE_LENGTH, -1)
            restarts = _read_tile(is_start, start, tile_size).reshape(lane_count, _LANE_LENGTH)
            carry, sums = _scan_tile(carry, tile, restarts)
            yield sums

    return _concatenate_tiles(scan_tiles(), len(starts) * tile_size + 1)


def _read_tile(array: np.ndarray, start: int, size: int) -> np.ndarray:
    """`size` entries from `start` on, with zeros past the end."""
    tile = np.zeros((size, *array.shape[1:]), array.dtype)
    tile[: len(array) - start] = array[start : start + size]
    return tile


def _concatenate_tiles(tiles: Iterator[Statistics], size: int) -> Statistics:
    """The first `size` models of `tiles` on the host, with empty models after their end."""
    first = next(tiles)
    batch = jax.tree.map(lambda leaf: allocate_aligned((size, *leaf.shape[1:]), leaf.dtype), first)
    start = 0
    for tile in itertools.chain([first], tiles):
        for target, source in zip(jax.tree.leaves(batch), jax.tree.leaves(tile), strict=True):
            target[start : start + len(source)] = np.asarray(source)[: size - start]
        start += tile.batch_shape[0]
    for target in jax.tree.leaves(batch):
        target[start:] = 0
    return batch


def _clear_if(condition: Bool[Array, ""], statistics: Statistics) -> Statistics:
    return jax.tree.map(lambda leaf: jnp.where(condition, 0, leaf), statistics)


def _add_rows(total: Statistics, rows: Float[AnyArray, "n m"], mask: Array | None) -> Statistics:
    data = DataSet(rows[:, :-2], rows[:, -2], Weights(rows[:, -1]), mask, None)
    return stats.add_rows(total, whiten(data, rows.dtype), ())


@jit
def _scan_tile(
    carry: Statistics,
    tile: Float[AnyArray, "lanes length m"],
    restarts: Bool[AnyArray, "lanes length"],
) -> tuple[Statistics, Statistics]:
    """The running sum after the tile, and after each of its rows, the latter without errors."""

    def sum_lane(rows: AnyArray, restarts: AnyArray) -> Statistics:
        steps = jnp.arange(len(rows))
        is_in_last_block = steps >= jnp.max(jnp.where(restarts, steps, 0))
        return _add_rows(jax.tree.map(jnp.zeros_like, carry), rows, is_in_last_block)

    def add_lane(before: Statistics, inputs: tuple) -> tuple[Statistics, Statistics]:
        total, has_restart = inputs
        return stats.add(_clear_if(has_restart, before), total), before

    @jax.vmap
    def add_row(total: Statistics, inputs: tuple) -> tuple[Statistics, Statistics]:
        row, is_start = inputs
        total = _add_rows(_clear_if(is_start, total), row[None], None)
        return total, stats.drop_errors(total)

    totals = jax.vmap(sum_lane)(tile, restarts)
    after, initial = lax.scan(add_lane, carry, (totals, restarts.any(axis=1)))
    _, sums = lax.scan(add_row, initial, (tile.swapaxes(0, 1), restarts.T))
    return after, jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), sums)


@jit
@jax.vmap
def _add_pairs(first: Statistics, second: Statistics) -> Statistics:
    return stats.add(stats.restore_errors(first), stats.restore_errors(second))
