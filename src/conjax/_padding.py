"""Runs host arrays of any length through programs that are compiled for a few padded shapes.

The front ends receive a new row count with every frame and fold, and must not compile for each.
They keep their results as NumPy arrays, which stay float64 when x64 is off and when pickled.
"""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float, Int

from ._core.batching import AbstractBatched, cast_floats
from ._core.datasets import check_data
from ._core.normal_gamma import NormalGamma
from ._core.padding import get_padded_size, pad_array
from ._core.posterior import compress_checked
from ._core.statistics import Statistics, create_empty, merge
from ._groups.compression import compress_groups
from ._host import allocate_aligned, get_float_dtype
from ._inference.distributions import StudentT
from ._inference.marginals import predict
from ._transforms.caching import jit

Columns = Sequence[np.ndarray]
"""A design, in parts that are each one column or several."""

_MIN_ROWS = 256
_MAX_DOUBLED_ROWS = 2**16
_MAX_ENTRIES_PER_CALL = 2**21
_MAX_ENTRIES_PER_COPY = 2**17


def get_padded_rows(count: int, min_size: int = _MIN_ROWS) -> int:
    return get_padded_size(count, min_size, _MAX_DOUBLED_ROWS)


def _round_down_to_power_of_two(size: int) -> int:
    return 1 << (size.bit_length() - 1)


def copy_to_host[Tree](tree: Tree) -> Tree:
    return jax.tree.map(np.asarray, tree)


def move_to_current_mode[Batched: AbstractBatched](tree: Batched) -> Batched:
    """A state or statistics as JAX arrays of the widest float that its mode allows."""
    return jax.device_put(cast_floats(copy_to_host(tree), get_float_dtype(np.float64)))


def _count_columns(columns: Columns) -> int:
    return sum(part.shape[1] if part.ndim == 2 else 1 for part in columns)


def _stack_columns(columns: Columns, size: int) -> Float[np.ndarray, "size p"]:
    """The design as one matrix, padded with zeros to `size` rows."""
    parts = [part if part.ndim == 2 else part[:, None] for part in columns]
    n = len(parts[0])
    p = _count_columns(parts)
    design = allocate_aligned((size, p), float)
    block_size = -(-_MAX_ENTRIES_PER_COPY // p)
    # A block at a time, so that its rows stay in cache from one column to the next.
    for start in range(0, n, block_size):
        rows = slice(start, min(start + block_size, n))
        np.concatenate([part[rows] for part in parts], axis=1, out=design[rows])
    design[n:] = 0
    return design


def compress_rows(X: Columns, y: np.ndarray, weights: np.ndarray | None) -> Statistics:
    """`compress`, in bounded memory. Padding rows get weight 0."""
    n = len(y)
    p = _count_columns(X)
    max_rows = max(_MAX_ENTRIES_PER_CALL // (p + y[:1].size), 4 * p, _MIN_ROWS)
    block_size = min(get_padded_rows(n), _round_down_to_power_of_two(max_rows))
    total = None
    for start in range(0, n, block_size):
        rows = slice(start, start + block_size)
        block_weights = np.ones(len(y[rows])) if weights is None else weights[rows]
        data = check_data(
            _stack_columns([part[rows] for part in X], block_size),
            pad_array(y[rows], block_size),
            pad_array(block_weights, block_size),
            copy=False,
        )
        # Waiting for the previous call keeps at most two blocks in memory.
        jax.block_until_ready(total)
        statistics = compress_checked(data)
        total = statistics if total is None else merge(total, statistics)
    return create_empty(p, y.shape[1:], np.float64) if total is None else total


def compress_grouped_rows(
    X: Columns,
    y: np.ndarray,
    weights: np.ndarray | None,
    groups: Int[np.ndarray, " n"],
    group_count: int,
) -> Statistics:
    """`compress_groups`, for `group_count` groups of which some may be padding."""
    size = get_padded_rows(len(y))
    padded_weights = None if weights is None else pad_array(weights, size)
    mask = np.arange(size) < len(y)
    # As JAX arrays, they are not copied again.
    design, response = jax.device_put((_stack_columns(X, size), pad_array(y, size)))
    return compress_groups(
        design, response, pad_array(groups, size), group_count, padded_weights, mask
    )


@jit
def _compute_predictive_std(state: NormalGamma, X: jax.Array, weight: jax.Array) -> jax.Array:
    return predict(state, X, weight).std


def compute_predictive_std(state: NormalGamma, X: Columns, weight: float) -> np.ndarray:
    n = len(X[0])
    design = _stack_columns(X, get_padded_rows(n))
    return np.array(_compute_predictive_std(state, design, weight))[:n]


@functools.partial(jit, static_argnums=4)
def _predict_chunks(
    states: NormalGamma, models: jax.Array, X: jax.Array, weights: jax.Array, noise: bool
) -> StudentT:
    return jax.vmap(functools.partial(predict, noise=noise))(states[models], X, weights)


def predict_grouped_rows(
    states: NormalGamma, X: Columns, weights: np.ndarray | None, groups: np.ndarray, noise: bool
) -> tuple[StudentT, Int[np.ndarray, " n"]]:
    """`predict` from each row's own model, and each row's index in the flattened result.

    Rows are partitioned into chunks of one group each, so a model is not factored for every row.
    """
    n = len(groups)
    group_sizes = np.bincount(groups)
    mean_group_size = n // max(int(np.count_nonzero(group_sizes)), 1)
    chunk_size = _round_down_to_power_of_two(max(mean_group_size // 2, 1))
    chunks_per_group = -(-group_sizes // chunk_size)
    chunk_count = get_padded_rows(int(chunks_per_group.sum()), min_size=4)
    models = pad_array(np.repeat(np.arange(len(group_sizes)), chunks_per_group), chunk_count)

    # A row's index is its rank in group order, plus the padding of all earlier groups.
    padding = chunks_per_group * chunk_size - group_sizes
    offsets = np.cumsum(padding) - padding
    # NumPy has a radix sort for integers of up to 16 bits.
    order = np.argsort(groups.astype(np.min_scalar_type(len(group_sizes))), kind="stable")
    indices = np.empty(n, int)
    indices[order] = np.arange(n) + offsets[groups[order]]

    padded_X = np.zeros((chunk_count * chunk_size, _count_columns(X)))
    padded_X[indices] = _stack_columns(X, n)
    padded_weights = np.ones(chunk_count * chunk_size)
    padded_weights[indices] = 1 if weights is None else weights
    chunked_X = padded_X.reshape(chunk_count, chunk_size, -1)
    chunked_weights = padded_weights.reshape(chunk_count, chunk_size)
    return _predict_chunks(states, models, chunked_X, chunked_weights, noise), indices
