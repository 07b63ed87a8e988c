"""Projects regressors of any rank out of other columns."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .arithmetic import inner, matmul, norm
from .triangular import get_rank_tolerance


class Span(NamedTuple):
    """An orthonormal basis of some columns. A column that depends on earlier ones gives zeros."""

    vectors: Float[Array, "n q"]
    rank: Float[Array, ""]
    log_volume: Float[Array, ""]
    """Half the log determinant of the independent columns' Gram matrix."""


def project_out(vectors: Float[Array, "n q"], columns: Float[Array, "n m"]) -> Float[Array, "n m"]:
    # The second pass removes the first one's rounding.
    for _ in range(2):
        columns = columns - matmul(vectors, inner(vectors, columns))
    return columns


def estimate_noise_levels(
    columns: Float[Array, "n q"], removed: Float[Array, " q"]
) -> Float[Array, " q"]:
    """Bounds the remainder of each column if it is dependent. See `find_dependent_columns`."""
    lengths = jnp.hypot(norm(lax.stop_gradient(columns), axis=0), removed)
    return get_rank_tolerance(columns.dtype) * lengths


def orthonormalize_columns(columns: Float[Array, "n q"], noise: Float[Array, " q"]) -> Span:
    """Gram–Schmidt, which unlike Householder QR can skip a column and stay differentiable."""

    def add_column(vectors: Array, j: Array) -> tuple[Array, tuple[Array, Array]]:
        column = columns[:, j, None]
        remainder = project_out(vectors, column)[:, 0]
        is_dependent = lax.stop_gradient(norm(remainder, axis=0)) <= noise[j]
        length = jnp.where(is_dependent, 1, norm(jnp.where(is_dependent, 1, remainder), axis=0))
        vectors = vectors.at[:, j].set(jnp.where(is_dependent, 0, remainder) / length)
        return vectors, (~is_dependent, jnp.log(length))

    vectors, (is_independent, log_lengths) = lax.scan(
        add_column, jnp.zeros_like(columns), jnp.arange(columns.shape[1])
    )
    return Span(vectors, jnp.sum(is_independent, dtype=columns.dtype), jnp.sum(log_lengths))
