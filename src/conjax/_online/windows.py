"""Posteriors over a sliding window.

The rows are cut into blocks of one window's length. A window is then a suffix of one block and a
prefix of the next, and one pass through the blocks in each direction gives the statistics of all
prefixes and suffixes. So rows are only ever added.
"""

import functools
import math
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array

from .._core import statistics as stats
from .._core.batching import map_batch
from .._core.broadcasting import broadcast_responses, replace_statistics
from .._core.compilation import factor_before_rounding
from .._core.datasets import DataSet, check_independent_rows, expand_rows, whiten
from .._core.normal_gamma import NormalGamma
from .._core.padding import pad_rows, trim_rows
from .._core.responses import map_responses, split_responses
from .._core.state import AbstractState, get_statistics
from .._core.statistics import Statistics
from .._noise import Precision
from .._transforms.caching import jit
from .._transforms.chunks import (
    CPU_CHUNK_SIZE,
    call_with_platform_scale,
    concatenate_chunks,
    divide_up,
)
from .._transforms.control_flow import scan_steps
from .._validation import Data, as_count

_ROW_COST = 16
"""The time that a row takes, relative to `update`."""

_MIN_CHUNK_BLOCKS = 16
"""Only blocks run in parallel, so a chunk of rows grows with the window."""


def rolling[State: AbstractState](
    prior: State, X: Data, y: Data, window: int, P: Precision = None, mask: Data | None = None
) -> State:
    """Computes a posterior for each position of a sliding window.

    Rows are never subtracted, so an outlier or NaN has no effect once it has left the window.

    Args:
        prior: The prior of each window.
        X: The design, `(n, p)`, in the order of time.
        y: The response, `(n,)` or `(n, k)`.
        window: The number of rows in a window. The first windows hold fewer.
        P: The noise precision: None, a scalar, or weights `(n,)`.
        mask: `(n,)` booleans, False for unobserved rows. A mask `(n, k)` makes each response a
            model, as in `update`.

    Returns:
        The posterior from the window that ends at each row, on a new last batch axis.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the shapes do not agree, `window` is not a positive integer, or `P` is
            invalid or describes correlated noise.
    """
    data = check_independent_rows(X, y, P, mask, "rolling", mask_responses=True)
    if data.has_response_masks:
        prior = cast(State, split_responses("prior", prior, data))
    else:
        prior = broadcast_responses(prior, data.X.shape[1], data.response_shape, "X")
    padded = pad_rows(data, _ROW_COST * math.prod(prior.batch_shape))
    window = max(1, min(as_count("window", window), len(padded.X)))
    posteriors = _compute_posteriors(prior, padded, window=window)
    return trim_rows(posteriors, len(data.X), axis=len(posteriors.batch_shape) - 1)


@functools.partial(factor_before_rounding, jit=functools.partial(jit, static_argnames="window"))
def _compute_posteriors[State: AbstractState](prior: State, data: DataSet, window: int) -> State:
    if data.has_response_masks:
        return map_responses(
            lambda data, prior: _compute_posteriors(prior, data, window=window),
            data,
            cast(NormalGamma, prior),
        )
    n, p = data.X.shape
    data = expand_rows(data)
    max_rows = max(CPU_CHUNK_SIZE // p**2, _MIN_CHUNK_BLOCKS * window)

    def compute_for_model(prior: State) -> State:
        sum_windows = functools.partial(_sum_windows, get_statistics(prior), data, window)
        sums = call_with_platform_scale(
            lambda scale: concatenate_chunks(sum_windows, n, scale * max_rows)
        )
        return jax.vmap(lambda x: replace_statistics(prior, stats.restore_errors(x)))(sums)

    return map_batch(compute_for_model, prior)


@functools.partial(jit, static_argnums=(2, 4))
def _sum_windows(
    prior: Statistics, data: DataSet, window: int, start: Array | int, count: int
) -> Statistics:
    """The statistics, without errors, of the windows that end at `count` rows from `start` on."""
    block_count = divide_up(count, window)
    block_starts = start + window * jnp.arange(block_count)
    directions = jnp.array([1, -1])

    def add_row(total: Statistics, row: DataSet) -> Statistics:
        return stats.add_rows(total, whiten(row, prior.dtype), row.response_shape)

    def step(sums: Statistics, distance: Array) -> tuple[Statistics, Statistics]:
        index = block_starts[None] + distance * directions[:, None]
        rows = jax.tree.map(lambda x: jnp.asarray(x).at[index[..., None]].get(mode="clip"), data)
        # The row at distance 0 belongs to the prefix, so a suffix starts empty.
        is_included = (distance > 0) | (directions > 0)
        is_valid = (index >= 0) & (index < len(data.X)) & is_included[:, None]
        rows = rows._replace(mask=rows.mask & is_valid[..., None])
        sums = jax.vmap(jax.vmap(add_row))(sums, rows)
        return sums, stats.drop_errors(sums)

    def initialize(leaf: Array) -> Array:
        """Prefixes start from the prior, and suffixes from no rows."""
        pair = jnp.stack([leaf, jnp.zeros_like(leaf)])
        return jnp.broadcast_to(pair[:, None], (2, block_count, *leaf.shape))

    _, sums = scan_steps(step, jax.tree.map(initialize, prior), jnp.arange(window), closure=data)

    def sort_by_row(part: Statistics) -> Statistics:
        return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:])[:count], part)

    return jax.vmap(stats.add_without_errors)(sort_by_row(sums[:, 0]), sort_by_row(sums[::-1, 1]))
