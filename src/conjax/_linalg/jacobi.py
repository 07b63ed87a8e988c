"""Singular values that keep their digits when columns are in very different units."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from .._kernels import FINAL_OVERLAP, rotate_until_orthogonal
from .arithmetic import get_diagonal, inner, norm, replace_zeros

_MAX_JACOBI_COLUMNS = 12
"""With more, LAPACK's SVD comes first, and Jacobi rotations run only if they are needed."""


def orthogonalize_rows(rows: Float[Array, "p m"]) -> tuple[Float[Array, "p m"], Bool[Array, ""]]:
    """Rotates `rows` until their first p entries are orthogonal, and flags convergence.

    Those columns should be no longer than 1, except for any of length 1/ε, which stand for
    infinite ones. What lies along these may be lost. The result is not differentiable.
    """
    overlap = jnp.ones((), rows.dtype)
    if len(rows) > _MAX_JACOBI_COLUMNS:
        rows, overlap = _initialize_by_svd(rows)
    rows, overlap = rotate_until_orthogonal(rows, overlap)
    return rows, overlap <= FINAL_OVERLAP


def _initialize_by_svd(rows: Float[Array, "p m"]) -> tuple[Float[Array, "p m"], Float[Array, ""]]:
    """LAPACK's rotation of `rows`, and 1 if their columns are graded and need sweeps."""
    p = len(rows)
    eps = float(jnp.finfo(rows.dtype).eps)
    order = jnp.argsort(-norm(rows[:, :p], axis=0))
    rows = jnp.linalg.qr(jnp.hstack([rows[:, order], rows[:, p:]]), mode="r")
    # An infinite column now has a row to itself. A finite substitute keeps the other rows' digits.
    is_infinite = abs(get_diagonal(rows[:, :p])) > eps**-0.25
    rows = jnp.where(is_infinite[:, None], 0, rows)
    lengths = norm(rows[:, :p], axis=0)
    max_length = replace_zeros(jnp.max(lengths))
    substitutes = is_infinite * 2 * p**0.5 * max_length
    rows += jnp.eye(*rows.shape, dtype=rows.dtype) * substitutes[:, None]
    is_graded = jnp.any((lengths < eps**0.5 * max_length) & (lengths > eps**2 * max_length))
    return inner(jnp.linalg.svd(rows[:, :p])[0], rows), is_graded.astype(rows.dtype)
