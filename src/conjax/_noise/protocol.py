"""The interface that every noise precision implements."""

import abc

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from .._linalg import Filter, norm
from .._transforms.isolation import replace_nonfinite, set_nan_unless

Whitened = tuple[Float[Array, "n m"], Float[Array, ""]]


class AbstractPrecision(eqx.Module):
    """The precision P of one data set's noise, up to the factor τ. Subclass it for your own."""

    @abc.abstractmethod
    def whiten(self, rows: Float[Array, "n m"], mask: Bool[Array, " n"]) -> Whitened:
        """Whitens the noise of some columns.

        Here P is the precision of the observed rows alone: the inverse of their covariance.

        Args:
            rows: The columns of X or y, `(n, m)`, with zeros in the unobserved rows.
            mask: `(n,)` booleans, False for unobserved rows.

        Returns:
            `W @ rows` for some W with WᵀW = P, with zeros in the unobserved rows; and log|P|.
        """

    @property
    def stacked(self) -> bool:
        """Whether every array has a leading axis over data sets. If not, `scan` shares them."""
        return False

    # Only this package calls the methods below. Their defaults follow from `whiten`, and the
    # built-in forms override them for speed.

    def _whiten_all(self, rows: Float[Array, "n m"]) -> tuple[Array, Array]:
        """`whiten` with every row observed, for which some forms have a faster method."""
        return self.whiten(rows, jnp.ones(len(rows), bool))

    def _get_filter(self, dtype: DTypeLike) -> Filter | None:
        """The filter over a few lags that `_whiten_all` applies, or None if it is not one."""
        return None

    def _estimate_gross_lengths(
        self, columns: Float[Array, "n m"], mask: Bool[Array, " n"] | None
    ) -> Float[Array, " m"]:
        """About (Σᵢ Pᵢᵢxᵢ²)^½ for each column, which is zero in masked rows.

        Whitening can cancel most of a column but not its rounding, so the rank rule needs this.
        """
        scrambled = generate_signs(columns) * columns
        return norm(whiten_columns(self, scrambled, mask)[0], axis=0)

    def _compute_diagonal(
        self, like: Float[Array, "n m"], mask: Bool[Array, " n"] | None
    ) -> Float[Array, " n"]:
        """The diagonal of the observed rows' P, for rows such as `like`, in O(n²) memory."""
        root, _ = whiten_columns(self, jnp.eye(len(like), dtype=like.dtype), mask)
        return jnp.sum(root**2, axis=0)

    def _mask_unweighted(self, mask: Bool[Array, " n"] | None) -> Bool[Array, " n"] | None:
        """The mask, less the rows to which this precision gives weight 0."""
        return mask


def generate_signs(like: Float[Array, "n m"]) -> Float[Array, "n 1"]:
    """The Thue–Morse sequence, which follows no trend and no period."""
    return 1 - 2 * (lax.population_count(jnp.arange(len(like))[:, None]) % 2).astype(like.dtype)


def whiten_columns(
    P: AbstractPrecision, columns: Float[Array, "n m"], mask: Bool[Array, " n"] | None
) -> Whitened:
    """Applies P's W to columns that may hold anything in masked rows."""
    if mask is not None:
        columns = jnp.where(mask[:, None], columns, 0)
    # P never sees a NaN, which would reach its gradient from a model that nothing reads.
    finite = replace_nonfinite(columns)
    whitened, log_determinant = P._whiten_all(finite) if mask is None else P.whiten(finite, mask)
    if jnp.shape(whitened) != columns.shape or jnp.shape(log_determinant) != ():
        raise ValueError(
            f"{type(P).__name__}.whiten must return rows of shape {columns.shape} and a scalar, "
            f"but gave shapes {jnp.shape(whitened)} and {jnp.shape(log_determinant)}."
        )
    log_determinant = jnp.asarray(log_determinant, columns.dtype)
    is_valid = jnp.isfinite(log_determinant) & jnp.isfinite(columns)
    return set_nan_unless(is_valid, whitened.astype(columns.dtype)), log_determinant
