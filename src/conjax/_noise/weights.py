"""Independent noise."""

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from .._host import AnyArray
from .._validation import is_nonnegative
from .protocol import AbstractPrecision, Whitened, whiten_columns


class Weights(AbstractPrecision):
    """A diagonal P: one weight for all rows, or one for each."""

    weights: AnyArray
    per_data_set: bool = eqx.field(static=True, default=False)

    def compute_scale(self, mask: Bool[Array, " n"]) -> tuple[Float[Array, " n"], Float[Array, ""]]:
        """The diagonal of W, and log|P|."""
        weights = jnp.where(mask, self.weights, 1)
        weights = jnp.where(is_nonnegative(weights), weights, jnp.nan)
        return jnp.where(mask, jnp.sqrt(weights), 0), jnp.sum(jnp.log(weights))

    def whiten(self, rows: Float[Array, "n m"], mask: Bool[Array, " n"]) -> Whitened:
        scale, log_determinant = self.compute_scale(mask)
        return rows * scale[:, None].astype(rows.dtype), log_determinant

    def _compute_diagonal(
        self, like: Float[Array, "n m"], mask: Bool[Array, " n"] | None
    ) -> Float[Array, " n"]:
        return whiten_columns(self, jnp.ones_like(like[:, :1]), mask)[0][:, 0] ** 2

    @property
    def stacked(self) -> bool:
        return self.per_data_set

    def _mask_unweighted(self, mask: Bool[Array, " n"] | None) -> Bool[Array, "*n"]:
        has_weight = jnp.asarray(self.weights) != 0
        return has_weight if mask is None else mask & has_weight
