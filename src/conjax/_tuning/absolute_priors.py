"""Conjugate priors with standard deviations in the coefficients' own units.

A conjugate prior gives βⱼ the variance σ²/λⱼ. With λⱼ = v/sⱼ², where v is the posterior mean of σ²
under the flat prior, that variance averages to sⱼ² over what the residuals say about σ.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from .._core.normal_gamma import NormalGamma
from .._host import AnyArray
from .._transforms.caching import jit


def estimate_noise_variances(
    sigma: Float[np.ndarray, " models"],
    df: Float[np.ndarray, " models"],
    has_noise: Bool[np.ndarray, " models"],
) -> Float[np.ndarray, " models"] | None:
    """Each model's v, from its flat fit. None if all models together have df ≤ 2.

    A model with df ≤ 2 or without noise has no v. It gets that of all the residuals together.
    """
    df = np.where(has_noise, df, 0)
    squares = np.where(has_noise, df * sigma**2, 0)
    if df.sum() <= 2:
        return None
    return np.where(df > 2, squares / np.maximum(df - 2, 1), squares.sum() / (df.sum() - 2))


@jit
def build_absolute_priors(
    means: Float[AnyArray, " p"], stds: Float[AnyArray, " p"], variances: Float[AnyArray, " models"]
) -> NormalGamma:
    """A prior for each of `variances`. A coefficient whose std is inf is flat, as is log σ."""
    shape = -jnp.sum(jnp.isinf(stds), dtype=float) / 2
    return jax.vmap(lambda v: NormalGamma(means, (jnp.sqrt(v) / stds) ** 2, shape, 0.0))(variances)
