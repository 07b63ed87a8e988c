"""Pads rows outside `jit`, so that one compiled program serves a range of row counts.

Padding on the device would itself compile for each count, so rows are padded on the host. Results
are trimmed there too, until a count is frequent enough to compile a slice for it.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator

import jax
import numpy as np
from jax import Array

from .._host import AnyArray, allocate_aligned, copy_host_array
from .._noise import Weights
from .._transforms.caching import jit
from .._transforms.chunks import divide_up
from .._transforms.tracing import create_module, is_eager
from .datasets import DataSet

_NEGLIGIBLE_COST = 2**16
"""In multiplications, about the cost of dispatching a call. Rows are padded at least to this."""

_MAX_MIN_ROWS = 512
"""More rows would be split into segments, which compiles a second kernel."""

_MAX_DOUBLED_COST = 2**22
"""Up to this cost, about a millisecond, rows are padded to a power of two."""

_SIZES_PER_DOUBLING = 8
"""Above that cost. So padding adds at most an eighth."""

_CALLS_PER_COMPILE = 100
"""Trimming this many results on the host takes as long as compiling a slice, which is faster."""

_MAX_COPIED_BYTES = 2**22
"""A larger JAX array is read in place, since a copy would take longer than the fit."""


def get_padded_size(count: int, min_size: int, max_power_of_two: int) -> int:
    """Rounds `count` up to a power of two, or above `max_power_of_two` by at most an eighth."""
    power = 1 << (count - 1).bit_length()
    step = power if count <= max_power_of_two else power // (2 * _SIZES_PER_DOUBLING)
    step = max(step, min_size)
    return max(divide_up(count, step), 1) * step


def choose_row_count(
    arrays: list[AnyArray], response_shape: tuple[int, ...], relative_cost: int
) -> int | None:
    """The row count to pad `arrays` to, of which X is the first, or None to leave them.

    `relative_cost` is the time that a row takes, in units of its time in `update`.
    """
    n, p = arrays[0].shape
    # A single row has a program of its own, which is faster.
    if not is_eager() or n <= 1 or not all(map(_is_on_host, arrays)):
        return None
    row_cost = max(relative_cost, 1) * (p + 8) * (p + math.prod(response_shape))
    min_size = min(1 << (_NEGLIGIBLE_COST // row_cost // 2).bit_length(), _MAX_MIN_ROWS)
    return get_padded_size(n, min_size, _MAX_DOUBLED_COST // row_cost)


def _is_on_host(array: AnyArray) -> bool:
    if not isinstance(array, Array):
        return True
    is_small = array.nbytes <= _MAX_COPIED_BYTES
    return is_small and not array.committed and jax.default_backend() == "cpu"


def pad_array(array: AnyArray, size: int) -> np.ndarray:
    """A copy on the host, with `size` rows of which the new ones are 0."""
    padded = allocate_aligned((size, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    padded[len(array) :] = 0
    return padded


def pad_rows(data: DataSet, relative_cost: int = 1, *others: AnyArray) -> DataSet:
    """`data` from `check_data(copy=False)`, safe from changes to the caller's X and y.

    If its rows are independent, masked rows are added as `choose_row_count` says. `others`
    are the arrays that the caller must pad as well.
    """
    X, y, P, mask, nuisance = data
    size = None
    if P is None or isinstance(P, Weights):
        arrays = [X, y, mask, nuisance, None if P is None else P.weights, *others]
        arrays = [array for array in arrays if array is not None]
        size = choose_row_count(arrays, data.response_shape, relative_cost)
    if size is None:
        return DataSet(copy_host_array(X), copy_host_array(y), P, mask, nuisance)
    if isinstance(P, Weights) and P.weights.ndim:
        P = create_module(Weights, weights=pad_array(P.weights, size), per_data_set=False)
    return DataSet(
        pad_array(X, size),
        pad_array(y, size),
        P,
        np.arange(size) < len(X) if mask is None else pad_array(mask, size),
        None if nuisance is None else pad_array(nuisance, size),
    )


def trim_rows[Tree](result: Tree, count: int, axis: int) -> Tree:
    """The first `count` entries along `axis`, of each leaf that padding has made longer."""
    leaves, structure = jax.tree.flatten(result)
    padded = {index: leaf for index, leaf in enumerate(leaves) if leaf.shape[axis] > max(count, 1)}
    if not padded:
        return result
    is_frequent = next(_get_call_counter(count, *(x.shape for x in leaves))) >= _CALLS_PER_COMPILE
    if is_frequent or any(leaf.committed for leaf in padded.values()):
        trimmed = _slice_on_device(padded, count, axis)
    else:
        trimmed = jax.device_put(_slice(jax.tree.map(np.asarray, padded), count, axis))
    return structure.unflatten([trimmed.get(index, leaf) for index, leaf in enumerate(leaves)])


@functools.lru_cache(maxsize=64)
def _get_call_counter(*key: Hashable) -> Iterator[int]:
    return itertools.count()


def _slice[Tree](tree: Tree, count: int, axis: int) -> Tree:
    return jax.tree.map(lambda leaf: leaf[(slice(None),) * axis + (slice(count),)], tree)


_slice_on_device = jit(_slice, static_argnums=(1, 2))
