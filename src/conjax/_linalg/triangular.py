"""Solves with an upper triangular matrix R, and the rule for its rank."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from .. import _kernels
from .._transforms.control_flow import call_if_any
from .._transforms.derivatives import define_jvp
from .._transforms.sharding import has_explicit_axes, unify_varying_axes
from .arithmetic import MAX_UNROLLED_LENGTH, get_diagonal, matmul, norm, replace_zeros


def solve(
    root: Float[Array, "p p"], right: Float[Array, "p k"], *, transpose: bool = False
) -> Float[Array, "p k"]:
    """R⁻¹B, or R⁻ᵀB with `transpose`."""
    root, right = unify_varying_axes(root, right)
    solve_root = functools.partial(_kernels.solve_triangular, root)
    return lax.custom_linear_solve(
        functools.partial(matmul, root.T if transpose else root),
        right,
        solve=lambda _, right: solve_root(right, transpose=transpose),
        transpose_solve=lambda _, right: solve_root(right, transpose=not transpose),
    )


@define_jvp(lambda inverse, _, tangents: -matmul(inverse, matmul(tangents[0], inverse)))
def invert(root: Float[Array, "p p"]) -> Float[Array, "p p"]:
    return solve(root, jnp.eye(len(root), dtype=root.dtype))


def solve_right(
    rows: Float[Array, "n p"], root: Float[Array, "p p"], *, transpose: bool = False
) -> Float[Array, "n p"]:
    """BR⁻¹, or BR⁻ᵀ. The inverse takes cubic time, so it is not formed for a few wide rows."""
    row_count = rows.shape[0]
    # In an export, the row count may be symbolic.
    is_wide = isinstance(row_count, int) and len(root) > max(row_count, MAX_UNROLLED_LENGTH)
    # On a mesh with explicit axes, a solve refuses most pairs of shardings.
    if is_wide and not has_explicit_axes(rows, root):
        return solve(root, rows.T, transpose=not transpose).T
    return matmul(rows, invert(root).T if transpose else invert(root))


def cholesky(matrix: Float[Array, "p p"]) -> Float[Array, "p p"]:
    """The upper triangular R with RᵀR = `matrix`, or NaN unless that is positive definite."""
    return jnp.linalg.cholesky(matrix, upper=True)


def compute_log_determinant(root: Float[Array, "p p"]) -> Float[Array, ""]:
    return jnp.sum(jnp.log(get_diagonal(root)))


def replace_zero_pivots(root: Float[Array, "p p"]) -> Float[Array, "p p"]:
    """R with 1 for each zero pivot. A solve with it gives one solution of the singular system."""
    return jnp.where(jnp.eye(len(root), dtype=bool), replace_zeros(root), root)


def get_rank_tolerance(dtype: DTypeLike) -> float:
    """A bound on the pivot of a dependent column, relative to the terms that cancelled in it."""
    return float(jnp.finfo(dtype).eps) ** 0.8


def get_residual_tolerance(dtype: DTypeLike) -> float:
    """A bound on the residual norm of a perfect fit, relative to the norm of the fitted values."""
    # The kernels add nothing to the rounding error of float32 data.
    return min(get_rank_tolerance(dtype), float(jnp.finfo(jnp.float32).eps))


def is_rounding_noise(
    squares: Float[Array, " k"], projection: Float[Array, "p k"]
) -> Bool[Array, " k"]:
    """Whether these residual sums of squares are only the rounding error of a perfect fit."""
    return jnp.sqrt(squares) <= get_residual_tolerance(squares.dtype) * norm(projection, axis=0)


def find_dependent_columns(
    root: Float[Array, "p p"], removed: Float[Array, " p"]
) -> Bool[Array, " p"]:
    """The columns whose pivot is rounding noise.

    `removed` is the length that each column lost, to whitening or projection, before the QR.
    """
    return find_unidentified(root, removed, jnp.ones(len(root), bool))[0]


def find_unidentified(
    root: Float[Array, "p p"], removed: Float[Array, " p"], candidates: Bool[Array, " p"]
) -> tuple[Bool[Array, " p"], Bool[Array, " p"]]:
    """The dependent columns among `candidates`, and those of them whose row of R is not 0."""
    root, removed = lax.stop_gradient((root, removed))
    tolerance = get_rank_tolerance(root.dtype)
    return _kernels.find_dependent_columns(root, removed, candidates, tolerance=tolerance)


def compute_rank(root: Float[Array, "p p"], candidates: Bool[Array, " p"]) -> Float[Array, ""]:
    """The rank of R, of whose columns only the `candidates` may be dependent."""
    root = lax.stop_gradient(root)
    max_nullity = jnp.sum(candidates, dtype=root.dtype)

    def compute_nullity() -> Array:
        values = jnp.linalg.svdvals(root / replace_zeros(norm(root, axis=0))[None])
        nullity = jnp.sum(values < get_rank_tolerance(root.dtype), dtype=root.dtype)
        return jnp.minimum(nullity, max_nullity)

    # A column of zeros, as in a diagonal prior, needs no decomposition.
    is_nonzero = candidates & jnp.any(root != 0, axis=0)
    return len(root) - call_if_any(is_nonzero, compute_nullity, max_nullity)
