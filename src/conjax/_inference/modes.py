"""The modes of a normal-gamma distribution (P448)."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .. import _linalg as la
from .._core.parameters import KnownVarianceParameters, Parameters, WishartParameters
from .._core.state import AbstractState, map_models
from .._transforms.isolation import set_nan_unless


def map_estimate(
    state: AbstractState, *, joint: bool = False
) -> tuple[Float[Array, "... p"], Float[Array, "..."]]:
    """Computes the maximum a posteriori estimates.

    Args:
        state: The posterior.
        joint: Whether to return the joint mode of (β, τ). By default, each estimate is the mode
            of its own marginal.

    Returns:
        β̂ = μ, and τ̂ = (a − 1)/b, or (a + p/2 − 1)/b with `joint`. τ̂ is 0 where that numerator is
        negative, and 1/variance if that is known. For a `NormalWishart`, τ̂ is the matrix
        (df − k − 1)·scale⁻¹, or (df + p − k − 1)·scale⁻¹ with `joint`.

    Raises:
        TypeError: If `state` is not a state.
    """
    return map_models(state, _compute_joint_mode if joint else _compute_marginal_modes)


def _compute_marginal_modes(model: Parameters, extra_shape: float = 0.0) -> tuple[Array, Array]:
    numerator = model.a + extra_shape - 1
    if isinstance(model, WishartParameters):
        inverse = la.invert(model.invertible_scale_root)
        tau = 2 * jnp.maximum(numerator, 0) * la.matmul(inverse, inverse.T)
        return model.get_mean(), set_nan_unless(model.is_ok(), tau)
    if isinstance(model, KnownVarianceParameters):
        tau = 1 / model.variance
    else:
        tau = jnp.where(numerator > 0, numerator, 0) / jnp.where(numerator > 0, model.b, 1)
    return model.get_mean(), model.reshape_responses(set_nan_unless(model.is_identified, tau))


def _compute_joint_mode(model: Parameters) -> tuple[Array, Array]:
    return _compute_marginal_modes(model, len(model.root) / 2)
