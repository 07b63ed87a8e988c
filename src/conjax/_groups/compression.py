"""`compress` for each group of rows.

The rows are partitioned into chunks of one size, of which a large group has several, and the
chunks are compressed as one batch. A binary tree of merges then sums each group's chunks.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, Int

from .._core import statistics as stats
from .._core.compilation import factor_before_rounding
from .._core.datasets import DataSet, check_independent_rows, expand_rows
from .._core.padding import get_padded_size, pad_array, pad_rows, trim_rows
from .._core.posterior import compress_checked
from .._core.statistics import Statistics
from .._host import AnyArray
from .._noise import Precision
from .._transforms.caching import jit
from .._transforms.chunks import CPU_CHUNK_SIZE, call_with_platform_scale, divide_up
from .._transforms.control_flow import scan_steps
from .._transforms.isolation import set_nan_unless
from .._transforms.sharding import replicate_axes
from .._validation import Data, as_array, as_count, check_concrete_values
from .sorting import sort_into_chunks

_ROW_COST = 4
"""The time that a row takes, relative to `update`."""

_MIN_GROUPS = 16
_MAX_DOUBLED_GROUPS = 256

_MAX_CHUNK_ROWS = 512
"""A chunk has two thirds of the mean group's rows up to this, and at least 2(p + 1)."""


def compress_groups(
    X: Data, y: Data, groups: Data, num_groups: int, P: Precision = None, mask: Data | None = None
) -> Statistics:
    """Applies `compress` to each group of rows in a long table.

    Args:
        X: The design, `(n, p)`, with the rows of all groups in any order.
        y: The response, `(n,)` or `(n, k)`.
        groups: Each row's group, an integer from 0 to `num_groups - 1`. Groups may be empty.
            Under `jit`, an unmasked row with any other id makes every group NaN.
        num_groups: The number of groups. It fixes a shape, so it cannot be traced.
        P: The noise precision: None, a scalar, or weights `(n,)`.
        mask: `(n,)` booleans, False for unobserved rows.

    Returns:
        Statistics with the batch shape `(num_groups,)`.

    Raises:
        TypeError: If an argument has the wrong type, such as labels in `groups`.
        ValueError: If the shapes do not agree, a concrete id is out of range, or `P` is invalid
            or describes correlated noise.
    """
    data = check_independent_rows(X, y, P, mask, "compress_groups")
    ids = as_array("groups", groups)
    num_groups = as_count("num_groups", num_groups)
    if ids.size and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(
            f"groups must hold integers, but got dtype {ids.dtype}. "
            "Number the labels with `np.unique(labels, return_inverse=True)`."
        )
    if ids.shape != data.X.shape[:1]:
        raise ValueError(f"groups must have shape {data.X.shape[:1]}, but got {ids.shape}.")
    check_concrete_values(
        lambda ids, mask: ((ids >= 0) & (ids < num_groups)) | (mask is not None and ~mask),
        f"Every id in groups must lie between 0 and num_groups - 1 = {num_groups - 1}",
        ids,
        data.mask,
    )
    if isinstance(ids, np.ndarray):
        # A large id must not wrap around into range when JAX narrows it to 32 bits.
        ids = np.clip(ids, np.int64(-1), np.int64(num_groups)).astype(np.int32)
    padded = pad_rows(data, _ROW_COST, ids)
    if padded.mask is data.mask:
        return _compress_groups(padded, ids, num_groups=num_groups)
    ids = pad_array(ids, len(padded.X))
    group_count = get_padded_size(num_groups, _MIN_GROUPS, _MAX_DOUBLED_GROUPS)
    return trim_rows(_compress_groups(padded, ids, num_groups=group_count), num_groups, axis=0)


@functools.partial(factor_before_rounding, jit=functools.partial(jit, static_argnames="num_groups"))
def _compress_groups(data: DataSet, ids: Array, num_groups: int) -> Statistics:
    n, p = data.X.shape
    width = p + math.prod(data.response_shape)
    data = expand_rows(data)
    ids = replicate_axes(ids)
    if n == 0:
        return jax.vmap(lambda: compress_checked(data), axis_size=num_groups)()
    is_observed = jnp.asarray(data.mask)
    is_in_range = (ids.astype(int) >= 0) & (ids.astype(int) < num_groups)
    ids = jnp.where(is_observed & is_in_range, ids.astype(jnp.int32), num_groups)

    chunk_rows = max(2 * (p + 1), min(n // num_groups * 2 // 3, _MAX_CHUNK_ROWS))
    max_merges = n // chunk_rows
    max_chunks = max_merges + num_groups
    step_count = divide_up(max_chunks * chunk_rows * width, CPU_CHUNK_SIZE)
    step_chunks = divide_up(max_chunks, min(step_count, max_chunks))
    chunk_count = divide_up(max_chunks, step_chunks) * step_chunks
    chunks = sort_into_chunks(ids, num_groups, chunk_count, chunk_rows)

    # As one vector, a chunk's statistics take one gather or scatter instead of one for each leaf.
    empty = stats.create_empty(p, data.response_shape, data.dtype)
    _, unravel = ravel_pytree(stats.drop_errors(empty))

    def compress_chunk(indices: Array) -> Array:
        rows = jax.tree.map(lambda leaf: _take(leaf, indices), data._replace(mask=None))
        return ravel_pytree(stats.drop_errors(compress_checked(rows._replace(mask=indices < n))))[0]

    def compress_chunks(scale: int) -> Array:
        batch_size = min(scale, step_count) * step_chunks
        return lax.map(compress_chunk, chunks.indices, batch_size=batch_size)

    def add(first: Array, second: Array) -> Array:
        return ravel_pytree(stats.add_without_errors(unravel(first), unravel(second)))[0]

    parts = call_with_platform_scale(compress_chunks)
    tile_size = max(1, min(max_merges // 16, CPU_CHUNK_SIZE // (8 * p * width)))
    merged = _merge_chunks(add, parts, chunks.positions, max_merges, tile_size)
    merged = set_nan_unless(
        jnp.all(is_in_range | ~is_observed), _take(merged, chunks.first_of_group)
    )
    return stats.restore_errors(jax.vmap(unravel)(merged))


def _take(array: AnyArray, indices: Array) -> Array:
    """The rows at `indices`. One past the end gives the last row, which is then ignored."""
    return jnp.take(array, indices, axis=0, mode="clip")


def _merge_chunks(
    add: Callable[[Array, Array], Array],
    parts: Float[Array, "chunks entries"],
    positions: Int[Array, " chunks"],
    max_merges: int,
    tile_size: int,
) -> Float[Array, "chunks entries"]:
    """At level l, each chunk whose position ends in l zero bits is added to the one 2ˡ before it.

    The merges are listed level by level and run `tile_size` at a time, so one loop runs them all.
    """
    level_count = max_merges.bit_length()
    if not level_count:
        return parts
    distances = positions & -positions
    levels = jnp.where(positions > 0, lax.population_count(distances - 1), level_count)
    tile_count = max_merges // tile_size + level_count
    sources = sort_into_chunks(levels, level_count, tile_count, tile_size).indices
    # An unused entry keeps its index past the end, so its write is dropped.
    targets = sources - distances.at[sources].get(mode="fill", fill_value=0)

    def merge_tile(parts: Array, pairs: tuple[Array, Array]) -> tuple[Array, None]:
        target, source = pairs
        sums = jax.vmap(add)(_take(parts, target), _take(parts, source))
        return parts.at[target].set(sums, mode="drop"), None

    return scan_steps(merge_tile, parts, (targets, sources))[0]
