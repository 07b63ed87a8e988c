"""The priors of the noise that a state can have.

Their types differ, so a compiled program holds the arithmetic of only one. Unless it says
otherwise, a method takes one model.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from .._linalg import Compensated, get_diagonal
from .._transforms.isolation import replace_invalid
from .._validation import is_nonnegative
from .storage import Arrays, read_compensated, write_compensated


def compute_checksums(columns: Float[Array, "n m"]) -> Float[Array, " m"]:
    """A sum for each column, in which no term cancels and each depends on its sign and index."""
    weights = jnp.sqrt(jnp.arange(1, len(columns) + 1, dtype=columns.dtype))[:, None]
    return jnp.sum(weights * (2 * jnp.abs(columns) + columns), axis=0)


class GammaPrior(NamedTuple):
    """τ ~ Gamma(a₀, rate b₀)."""

    a: Compensated
    """With the batch shape."""
    b: Compensated
    """With the batch shape and the response shape."""

    @staticmethod
    def from_values(a: Float[Array, ""], b: Float[Array, "*k"]) -> "GammaPrior":
        return GammaPrior(Compensated.from_value(a), Compensated.from_value(b))

    @property
    def response_shape(self) -> tuple[int, ...]:
        return self.b.value.shape

    @property
    def is_normalized(self) -> Bool[Array, "*k"]:
        return (self.a.value > 0) & (self.b.value > 0)

    @property
    def hyperparameters(self) -> tuple[Array, ...]:
        return self.a.value, self.b.value

    @property
    def has_scale(self) -> Bool[Array, ""]:
        """Whether the prior says anything about the scale of the noise."""
        return jnp.any(self.b.value > 0)

    def compute_marginal_shape(self, flat_count: Float[Array, ""]) -> Float[Array, "*#k"]:
        """a₀ + f/2, the shape of τ's marginal: a flat direction leaves a factor √τ in the prior."""
        return self.a.value + flat_count / 2

    def repeat_response(self, k: int) -> "GammaPrior":
        return self._replace(b=jax.tree.map(lambda x: jnp.broadcast_to(x, (k,)), self.b))

    def get_arrays(self) -> Arrays:
        return write_compensated("prior_a", self.a) | write_compensated("prior_b", self.b)


class KnownVariance(NamedTuple):
    """τ = 1/variance. It is the limit of `GammaPrior` for large a₀, with b₀ = a₀·variance."""

    variance: Compensated
    """With the batch shape and the response shape. It is always positive and finite."""

    @property
    def response_shape(self) -> tuple[int, ...]:
        return self.variance.value.shape

    @property
    def is_normalized(self) -> Bool[Array, "*k"]:
        return self.variance.value > 0

    @property
    def hyperparameters(self) -> tuple[Array, ...]:
        return (self.variance.value,)

    @property
    def has_scale(self) -> Bool[Array, ""]:
        return jnp.array(True)

    def repeat_response(self, k: int) -> "KnownVariance":
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (k,)), self)

    def get_arrays(self) -> Arrays:
        return write_compensated("variance", self.variance)


class WishartPrior(NamedTuple):
    """Σ ~ inverse Wishart(ν₀, S₀). The rows of S₀'s root are also in the state's joint factor."""

    df: Compensated
    """With the batch shape."""
    scale_root: Compensated
    """The upper triangular T₀ with T₀ᵀT₀ = S₀. If that is singular, some pivot is exactly 0."""

    @property
    def response_shape(self) -> tuple[int, ...]:
        return self.scale_root.value.shape[-1:]

    @property
    def is_normalized(self) -> Bool[Array, ""]:
        pivots = get_diagonal(self.scale_root.value)
        return (self.df.value > len(pivots) - 1) & jnp.all(pivots > 0)

    @property
    def hyperparameters(self) -> tuple[Array, ...]:
        return self.df.value, compute_checksums(lax.stop_gradient(self.scale_root.value))

    @property
    def has_scale(self) -> Bool[Array, ""]:
        return jnp.any(self.scale_root.value != 0)

    def get_arrays(self) -> Arrays:
        arrays = write_compensated("prior_df", self.df)
        return arrays | write_compensated("prior_scale_root", self.scale_root)


type NoisePrior = GammaPrior | KnownVariance | WishartPrior


def read_noise_prior(arrays: dict[str, np.ndarray]) -> NoisePrior:
    """The inverse of `get_arrays`."""
    if "prior_df" in arrays:
        return WishartPrior(
            *(read_compensated(x, arrays) for x in ("prior_df", "prior_scale_root"))
        )
    if "variance" in arrays:
        return KnownVariance(read_compensated("variance", arrays))
    return GammaPrior(read_compensated("prior_a", arrays), read_compensated("prior_b", arrays))


def create_gamma_prior(
    a: Array, b: Array, response_shape: tuple[int, ...], dtype: DTypeLike
) -> tuple[GammaPrior, Bool[Array, "*k"]]:
    """The prior from a user's arguments, and whether they are valid."""
    a = jnp.asarray(a, dtype)
    b = jnp.broadcast_to(jnp.asarray(b, dtype), response_shape)
    return GammaPrior.from_values(a, b), jnp.isfinite(a) & is_nonnegative(b)


def create_known_variance(
    variance: Array, response_shape: tuple[int, ...], dtype: DTypeLike
) -> tuple[KnownVariance, Bool[Array, "*k"]]:
    """As `create_gamma_prior`. An invalid variance is replaced by 1."""
    variance = jnp.broadcast_to(jnp.asarray(variance, dtype), response_shape)
    is_valid = (variance > 0) & (variance < np.inf)
    variance = replace_invalid(is_valid, variance, jnp.ones_like(variance))
    return KnownVariance(Compensated.from_value(variance)), is_valid
