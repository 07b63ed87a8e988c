"""What a state stores about its prior, apart from the rows that the prior adds to the factor."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from .. import _linalg as la
from .noise_priors import NoisePrior, WishartPrior, compute_checksums, read_noise_prior
from .storage import Arrays

_MATCH_TOLERANCE = 1e-4
"""Relative. The same prior may have been built twice, with different float32 rounding."""


class PriorMetadata(NamedTuple):
    """The prior from which the evidence is counted."""

    noise: NoisePrior
    log_root_determinant: Float[Array, "*batch"]
    """½log|Λ₀|, over the directions that are not flat."""
    is_flat: Bool[Array, "*batch p"]
    """The coefficients that the flat directions involve, which only data can identify."""
    flat_count: Float[Array, "*batch"]
    """f, the number of flat directions. One direction may involve many coefficients."""
    is_proper: Bool[Array, "*models"]
    """Whether the prior is normalised, so that `log_evidence` is defined."""
    checksums: Float[Array, "*batch_and_responses 2"]
    """The checksums of R₀ and of R₀μ₀, which `matches` compares."""

    @staticmethod
    def from_factor(
        factor: la.Factor, noise: NoisePrior, log_root_determinant: Array, is_flat: Array
    ) -> "PriorMetadata":
        """The metadata of one prior, with one flat direction for each True in `is_flat`."""
        root, projection, _ = lax.stop_gradient(factor.values)
        sums = (compute_checksums(x)[:, None] for x in (root.reshape(-1, 1), projection))
        # Unlike `jnp.stack`, this broadcasts a root that `vmap` does not batch, on any device.
        checksums = jnp.where(jnp.array([[True, False]]), *sums).reshape(*noise.response_shape, 2)
        return PriorMetadata(
            noise=noise,
            log_root_determinant=log_root_determinant,
            is_flat=is_flat,
            flat_count=jnp.sum(is_flat, dtype=root.dtype),
            is_proper=noise.is_normalized & ~jnp.any(is_flat),
            checksums=checksums,
        )

    @property
    def projection_bound(self) -> Float[Array, "*batch_and_responses"]:
        """An upper bound on ‖R₀μ₀‖: no term of its checksum is less than the entry's magnitude."""
        return self.checksums[..., 1]

    def matches(self, other: "PriorMetadata") -> Bool[Array, ""]:
        """Whether two models, with one type of `noise`, have the same prior."""
        pairs = zip(*((*x.noise.hyperparameters, x.checksums) for x in (self, other)), strict=True)
        return ~jnp.stack([jnp.any(abs(x - y) > _MATCH_TOLERANCE * abs(x)) for x, y in pairs]).any()

    def repeat_response(self, k: int) -> "PriorMetadata":
        """Broadcasts one model's single response."""
        assert not isinstance(self.noise, WishartPrior)
        return self._replace(
            noise=self.noise.repeat_response(k),
            is_proper=jnp.broadcast_to(self.is_proper, (k,)),
            checksums=jnp.broadcast_to(self.checksums, (k, 2)),
        )

    def get_arrays(self) -> Arrays:
        """The fields as the NumPy arrays of the file format."""
        return {
            **self.noise.get_arrays(),
            "prior_log_root": np.asarray(self.log_root_determinant),
            "flat": np.asarray(self.is_flat),
            "flat_count": np.asarray(self.flat_count),
            "proper": np.asarray(self.is_proper),
            "signature": np.asarray(self.checksums),
        }

    @staticmethod
    def from_arrays(arrays: dict[str, Any]) -> "PriorMetadata":
        return PriorMetadata(
            noise=read_noise_prior(arrays),
            log_root_determinant=arrays["prior_log_root"],
            is_flat=arrays["flat"],
            flat_count=arrays["flat_count"],
            is_proper=arrays["proper"],
            checksums=arrays["signature"],
        )
