"""Runs the Gibbs sampler in blocks of sweeps, until its Monte Carlo error is small.

The error comes from batch means. For each coefficient, it is the root mean square over models of
the standard error of the posterior mean, or of the posterior standard deviation, in units of that
standard deviation. A chain that still drifts has blocks that differ, and so a large error.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from .._transforms.control_flow import call_if_any
from .gibbs import Chain, Models, Population, run_sweep
from .moments import Moments, initialize_moments, update_moments

_BLOCK_LENGTH = 50
_WARMUP_BLOCK_COUNT = 2
_MIN_BLOCK_COUNT = 8
"""After the warm-up. Fewer do not estimate the error."""
_TARGET_ERROR = 0.07
"""Sampling stops once the error is below this."""
_MAX_ERROR = 0.2
"""A run that reaches `max_steps` has converged if its error is below this."""


class _Progress(NamedTuple):
    chain: Chain
    moments: Moments
    estimates: Float[Array, "2 models p"]
    """The posterior means and variances after the previous block."""
    squares: Float[Array, "2 models p"]
    """The sums of squares of the blocks' own estimates about `estimates`."""
    error: Float[Array, ""]
    draws: Population
    """One for each sweep after the warm-up, on a leading axis. The unused entries are NaN."""


def estimate_moments(
    models: Models, start: Chain, max_steps: int
) -> tuple[Moments, Population, Bool[Array, ""]]:
    """Each model's moments from at most `max_steps` sweeps, the population's draws, and a flag."""
    model_count = len(models.row_counts)
    p = len(start.population.mean)
    dtype = models.rows.dtype
    block_length = min(_BLOCK_LENGTH, max_steps)
    zeros = jnp.zeros((2, model_count, p), dtype)
    moments = initialize_moments(model_count, p, dtype)
    draws = jax.tree.map(
        lambda x: jnp.full((max_steps, *x.shape), jnp.nan, dtype), start.population
    )
    progress = _Progress(start, moments, zeros, zeros, jnp.array(jnp.inf, dtype), draws)

    # Unlike a `while_loop`, a `scan` that skips blocks can be differentiated in reverse mode.
    @jax.checkpoint
    def continue_sampling(progress: _Progress, block: Array) -> tuple[_Progress, None]:
        # This is False for a NaN error, from which a chain does not recover.
        should_continue = progress.error > _TARGET_ERROR
        run = functools.partial(_run_block, models, progress, block, block_length)
        # Under `vmap`, only `call_if_any` remains a branch. On a mesh, only the `cond` does.
        run_if_needed = functools.partial(lax.cond, should_continue, run, lambda: progress)
        return call_if_any(should_continue, run_if_needed, progress), None

    progress, _ = lax.scan(continue_sampling, progress, jnp.arange(max_steps // block_length))
    return progress.moments, progress.draws, progress.error < _MAX_ERROR


def _run_block(
    models: Models, progress: _Progress, block: Int[Array, ""], length: int
) -> _Progress:
    @jax.checkpoint
    def sweep(carry: tuple[Chain, Moments], step: Array) -> tuple[tuple, Population]:
        chain, conditionals = run_sweep(models, carry[0], step)
        return (chain, update_moments(carry[1], conditionals)), lax.stop_gradient(chain.population)

    is_first = block == _WARMUP_BLOCK_COUNT
    moments, squares = jax.tree.map(
        lambda leaf: jnp.where(is_first, 0, leaf), (progress.moments, progress.squares)
    )
    steps = block * length + jnp.arange(length)
    (chain, moments), new_draws = lax.scan(sweep, (progress.chain, moments), steps)
    # The first block after the warm-up overwrites its draws.
    first_draw = jnp.maximum(block - _WARMUP_BLOCK_COUNT, 0) * length
    store = functools.partial(lax.dynamic_update_slice_in_dim, start_index=first_draw, axis=0)
    draws = jax.tree.map(store, progress.draws, new_draws)

    block_count = lax.stop_gradient(moments.sweep_count) / length
    pair_count = block_count * (block_count - 1)
    estimates = lax.stop_gradient(jnp.stack([moments.mean, moments.variance]))
    # Welford's recurrence, in terms of the change of the running mean.
    squares += pair_count * (estimates - progress.estimates) ** 2
    variance = estimates[1]
    # The relative error of a standard deviation is half that of its variance.
    relative = jnp.stack([squares[0], squares[1] / (4 * variance)]) / variance[None]
    totals = jnp.sum(jnp.where(models.has_data[None, :, None], relative, 0), axis=1)
    error = jnp.sqrt(jnp.max(totals) / (models.observed_count * pair_count))
    error = jnp.where(block_count < _MIN_BLOCK_COUNT, jnp.inf, error)
    return _Progress(chain, moments, estimates, squares, error, draws)
