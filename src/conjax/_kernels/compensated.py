"""Numbers that carry their rounding error, so that long sums lose no small terms."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float


class Compensated(NamedTuple):
    """The number `value + error`, where `error` is what rounding took from `value`.

    Derivatives belong to `value` alone.
    """

    value: Float[Array, "..."]
    error: Float[Array, "..."]

    @staticmethod
    def from_value(value: Float[Array, "..."]) -> "Compensated":
        return Compensated(value, jnp.zeros_like(value))

    def add(self, increment: Array) -> "Compensated":
        """Knuth's two-sum. `increment` must broadcast to the shape of `value`."""
        increment = jnp.broadcast_to(increment, self.value.shape) + self.error
        total = self.value + increment
        added = total - self.value
        error = (self.value - (total - added)) + (increment - added)
        return Compensated(total, lax.stop_gradient(error))

    def subtract(self, other: "Compensated") -> Array:
        """The difference, which keeps its digits if the two numbers are close."""
        return (self.value - other.value) + lax.stop_gradient(self.error - other.error)

    def round_to(self, dtype: DTypeLike) -> "Compensated":
        """The same number in `dtype`, with as much of it in `value` as fits. It needs x64."""
        limits = jnp.finfo(dtype)
        value, error = (part.astype(jnp.float64) for part in self)
        # XLA may drop a round trip through `astype`, but not `reduce_precision`.
        total = lax.reduce_precision(value + error, limits.nexp, limits.nmant)
        remainder = jnp.where(jnp.isfinite(total), value - total + error, 0)
        return Compensated(total.astype(dtype), remainder.astype(dtype))
