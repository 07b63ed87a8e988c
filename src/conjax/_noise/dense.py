"""Noise with a dense covariance or precision matrix."""

import functools

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float

from .._host import AnyArray, move_to_device
from .._linalg import (
    cholesky,
    compute_log_determinant,
    get_diagonal,
    is_symmetric,
    matmul,
    norm,
    solve,
)
from .._transforms.caching import jit
from .._transforms.isolation import set_nan_unless
from .._transforms.tracing import make_eager
from .._validation import as_real, check_concrete_values
from .protocol import AbstractPrecision, Whitened, generate_signs


def _compute_root(matrix: Float[Array, "n n"], dtype: DTypeLike) -> Float[Array, "n n"]:
    """The Cholesky factor, or NaN unless the matrix is symmetric and clearly definite."""
    root = cholesky(matrix.astype(dtype))
    noise = 4 * float(jnp.finfo(dtype).eps) * get_diagonal(matrix).astype(dtype)
    return set_nan_unless(is_symmetric(matrix) & jnp.all(get_diagonal(root) ** 2 > noise), root)


@jit
@functools.partial(jnp.vectorize, signature="(n,n)->()")
def _is_definite(matrix: Float[Array, "*S n n"]) -> Bool[Array, "*S"]:
    return jnp.all(jnp.isfinite(_compute_root(matrix, matrix.dtype)))


class Covariance(AbstractPrecision):
    """Noise with covariance V/τ, so that P = V⁻¹. The inverse is never formed.

    Args:
        V: A symmetric positive definite matrix `(n, n)`, or `(S, n, n)` for `scan`.

    Raises:
        ValueError: If `V` is not square, or is concrete and not symmetric positive definite.
    """

    V: Float[AnyArray, "*S n n"]

    def __init__(self, V: ArrayLike | list):
        matrix = as_real("V", V)
        if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
            raise ValueError(
                f"V must be a square matrix, but got shape {matrix.shape}. "
                "For independent noise, pass P = 1 / variances."
            )
        check_concrete_values(
            make_eager(_is_definite), "V must be finite, symmetric and positive definite", matrix
        )
        self.V = move_to_device(matrix)

    def _compute_root(
        self, mask: Bool[Array, " n"] | None, dtype: DTypeLike
    ) -> Float[Array, "n n"]:
        """The Cholesky factor of V, with the identity in masked rows."""
        V = jnp.asarray(self.V)
        if mask is None:
            return _compute_root(V, dtype)
        identity = jnp.eye(len(mask), dtype=V.dtype)
        return _compute_root(jnp.where(mask[:, None] & mask[None], V, identity), dtype)

    def whiten(self, rows: Float[Array, "n m"], mask: Bool[Array, " n"] | None) -> Whitened:
        root = self._compute_root(mask, rows.dtype)
        return solve(root, rows, transpose=True), -2 * compute_log_determinant(root)

    def _whiten_all(self, rows: Float[Array, "n m"]) -> Whitened:
        return self.whiten(rows, None)

    def _estimate_gross_lengths(
        self, columns: Float[Array, "n m"], mask: Bool[Array, " n"] | None
    ) -> Float[Array, " m"]:
        # For random signs s, the mean square of (Wᵀs)ᵢ is Pᵢᵢ.
        gains = solve(self._compute_root(mask, columns.dtype), generate_signs(columns))
        return norm(gains * columns, axis=0)

    @property
    def stacked(self) -> bool:
        return self.V.ndim > 2


def _fill_unweighted(P: Float[Array, "*S n n"]) -> Float[Array, "*S n n"]:
    """Gives weight 1 to the rows of P that are all zero. They count as masked."""
    on_diagonal = jnp.broadcast_to(jnp.eye(P.shape[-1], dtype=bool), P.shape)
    return jnp.where(on_diagonal & jnp.all(P == 0, axis=-1, keepdims=True), 1, P)


@jit
def is_precision(P: Float[Array, "*S n n"]) -> Bool[Array, "*S"]:
    return _is_definite(_fill_unweighted(P))


class DensePrecision(AbstractPrecision):
    """P itself, as a matrix."""

    P: Float[AnyArray, "*S n n"]

    def whiten(self, rows: Float[Array, "n m"], mask: Bool[Array, " n"]) -> Whitened:
        # With the unobserved rows first, the rest of the Cholesky factor belongs to the Schur
        # complement, which is the precision of the observed rows.
        order = jnp.argsort(mask, stable=True)
        root = _compute_root(_fill_unweighted(jnp.asarray(self.P))[order][:, order], rows.dtype)
        whitened = matmul(root, rows[order])[jnp.argsort(order)]
        log_pivots = jnp.where(mask[order], jnp.log(get_diagonal(root)), 0)
        return jnp.where(mask[:, None], whitened, 0), 2 * jnp.sum(log_pivots)

    def _estimate_gross_lengths(
        self, columns: Float[Array, "n m"], mask: Bool[Array, " n"] | None
    ) -> Float[Array, " m"]:
        gains = jnp.sqrt(get_diagonal(jnp.asarray(self.P))).astype(columns.dtype)
        return norm(gains[:, None] * columns, axis=0)

    @property
    def stacked(self) -> bool:
        return self.P.ndim > 2

    def _mask_unweighted(self, mask: Bool[Array, " n"] | None) -> Bool[Array, " n"]:
        has_weight = jnp.any(self.P != 0, axis=-1)
        return has_weight if mask is None else mask & has_weight
