"""Ridge regressions on many small triangles at once. Arrays have models on their last axis."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .arithmetic import replace_zeros, sum_along


class Ridge(NamedTuple):
    """The least squares of R's rows and, for each coefficient j, a penalty row wⱼeⱼ."""

    pivots: Float[Array, "p models"]
    """The diagonal of their triangle."""
    leverage: Float[Array, "p models"]
    """The leverage of each penalty row."""
    complement: Float[Array, "p models"]
    """1 − leverage, computed without cancellation."""
    penalty_residual: Float[Array, "p k models"]
    """The residual of each penalty row."""
    residual: Float[Array, "k models"]
    """The sum of squares."""


def solve_ridge(
    upper: Float[Array, "p columns models"], weights: Float[Array, "p models"]
) -> Ridge:
    """Solves for `upper` = [R | Z], with columns of length 1 or 0, and the penalty `weights` w.

    An identity matrix beside the penalty rows goes through their QR with them, and becomes their
    rows of Q. Its column j takes the place of R's when that is eliminated.
    """
    p, width, _ = upper.shape
    row = jnp.arange(p)[:, None, None]
    column = jnp.arange(width)[None, :, None]
    # A rotation of each pair of rows puts the larger on top, as reflections need for accuracy.
    diagonal = sum_along(jnp.where(row == column, upper, 0)[:, :p], axis=1)
    lengths = jnp.sqrt(diagonal**2 + weights**2)
    pair_cosine = jnp.where(lengths == 0, 1, diagonal / replace_zeros(lengths))[:, None]
    pair_sine = (weights / replace_zeros(lengths))[:, None]
    tops = jnp.where(row == column, pair_sine, pair_cosine * upper)
    bottoms = jnp.where(row == column, pair_cosine, -pair_sine * upper)

    def reflect(
        remainder: Array, step_inputs: tuple[Array, Array, Array]
    ) -> tuple[Array, tuple[Array, Array]]:
        # Without the barriers, XLA computes these again for each use, and not in vectors.
        j, top, length = step_inputs
        entries = lax.dynamic_slice_in_dim(remainder, j, 1, axis=1, allow_negative_indices=False)
        entries = lax.optimization_barrier(jnp.where(row < j, entries, 0))
        pivot = jnp.sqrt(length**2 + sum_along(entries**2, axis=0)[0])
        sines = lax.optimization_barrier(entries * (1 / replace_zeros(pivot))[None, None])
        cosine = jnp.where(pivot == 0, 1, length / replace_zeros(pivot))[None]
        product = jnp.where(column[0] == j, 0, sum_along(sines * remainder, axis=0))
        new_top = lax.optimization_barrier(cosine * top + product)
        step = lax.optimization_barrier((top + new_top) * (1 / (1 + cosine)))
        remainder = jnp.where((row < j) & (column == j), 0, remainder) - sines * step[None]
        return remainder, (new_top, pivot)

    remainder, (tops, pivots) = lax.scan(reflect, bottoms, (jnp.arange(p), tops, lengths))
    complement_rows = remainder[:, :p]
    residual_rows = remainder[:, p:]
    return Ridge(
        pivots,
        sum_along(jnp.where(column <= row, tops, 0)[:, :p] ** 2, axis=0),
        sum_along(complement_rows**2, axis=0),
        sum_along(complement_rows[:, :, None] * residual_rows[:, None], axis=0),
        sum_along(residual_rows**2, axis=0),
    )
