"""Checks and roots of symmetric matrices that users supply. None depends on units."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from .._transforms.isolation import replace_nonfinite
from .arithmetic import get_diagonal, inner, matmul, norm, replace_zeros
from .operations import factor_columns
from .tangents import read_factor
from .triangular import cholesky, get_rank_tolerance, solve


def is_symmetric(matrix: Float[Array, "*batch n n"]) -> Bool[Array, "*batch"]:
    """Finite, and symmetric up to the rounding of an ill-conditioned inverse."""
    units = jnp.sqrt(jnp.abs(get_diagonal(matrix)))
    tolerance = (
        float(jnp.finfo(matrix.dtype).eps) ** (1 / 3) * units[..., None] * units[..., None, :]
    )
    return jnp.all(jnp.abs(matrix - matrix.mT) <= tolerance, axis=(-2, -1))


class NullSpace(NamedTuple):
    """A summary of the null space of a symmetric matrix A."""

    is_flat: Bool[Array, " p"]
    """The coordinates in which some null vector is not 0."""
    dimension: Float[Array, ""]
    log_pseudodeterminant: Float[Array, ""]


class SemidefiniteRoot(NamedTuple):
    root: Float[Array, "p p"]
    """Upper triangular, and not differentiable."""
    is_semidefinite: Bool[Array, ""]
    null_space: NullSpace


def factor_semidefinite(matrix: Float[Array, "p p"], input_dtype: DTypeLike) -> SemidefiniteRoot:
    """The root and the null space of `matrix`.

    With its diagonal scaled to 1, eigenvalues within the rounding of `input_dtype` count as 0.
    """
    p = len(matrix)
    eps = float(jnp.finfo(input_dtype).eps)
    squares = lax.stop_gradient(get_diagonal(matrix))
    units = jnp.sqrt(replace_zeros(jnp.abs(squares)))
    scaled = matrix / units[:, None] / units[None]
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(scaled))
    noise = 2 * p**0.5 * eps * values[-1]
    is_null = values <= noise
    rows = jnp.sqrt(jnp.where(is_null, 0, values))[:, None] * vectors.T * units[None]
    rows = jnp.where(squares[None] == 0, 0, rows)
    root = factor_columns(rows).root.value

    null = jnp.where(is_null[None], vectors, 0)
    return SemidefiniteRoot(
        root,
        (values[0] >= -16 * noise) & jnp.all((squares[:, None] != 0) | (matrix == 0)),
        _describe_null_space(cholesky(scaled + matmul(null, null.T)), null, units, eps),
    )


def find_null_space(rows: Float[Array, "m p"], input_dtype: DTypeLike) -> NullSpace:
    """The null space of A = rowsᵀrows, which is never formed.

    With columns of length 1, singular values within `input_dtype`'s rank tolerance count as 0.
    """
    units = replace_zeros(norm(lax.stop_gradient(rows), axis=0))
    scaled = rows / units[None]
    square = factor_columns(replace_nonfinite(lax.stop_gradient(scaled))).root.value
    _, values, vectors = jnp.linalg.svd(square)
    null = jnp.where((values <= get_rank_tolerance(input_dtype))[None], vectors.T, 0)
    filled_root = read_factor(factor_columns(jnp.vstack([scaled, null.T]))).root
    return _describe_null_space(filled_root, null, units, float(jnp.finfo(input_dtype).eps))


def _describe_null_space(
    filled_root: Float[Array, "p p"],
    null: Float[Array, "p p"],
    units: Float[Array, " p"],
    eps: float,
) -> NullSpace:
    """Takes the root of K = A + N₀N₀ᵀ, and N₀, both for A at unit diagonal.

    The nonzero columns of N₀ are an orthonormal basis of the null space. So K is nonsingular, and
    N = K⁻¹N₀ follows the null space as A moves. Then pdet A = det K · det NᵀN, which also holds
    for its derivatives.
    """
    null_basis = solve(filled_root, solve(filled_root, null, transpose=True)) / units[:, None]
    is_padding = jnp.all(null == 0, axis=0)
    padding = jnp.diag(is_padding).astype(null.dtype)
    overlap = cholesky(inner(null_basis, null_basis) + padding)
    return NullSpace(
        jnp.sum(null**2, axis=1) > eps,
        jnp.sum(~is_padding, dtype=null.dtype),
        2 * jnp.sum(jnp.log(get_diagonal(filled_root) * units) + jnp.log(get_diagonal(overlap))),
    )
