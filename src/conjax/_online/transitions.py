"""Coefficients that drift between updates."""

from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from .. import _linalg as la
from .._core.batching import map_batch
from .._core.state import AbstractState, check_state
from .._core.transition import propagate_state
from .._host import AnyArray
from .._linalg import Transition
from .._transforms.caching import jit
from .._transforms.tracing import is_concrete, make_eager
from .._validation import Data, as_real, check_concrete_values, check_unlabelled, is_nonnegative


def apply_transition[State: AbstractState](
    state: State, covariance: Data, transition: Data | None = None
) -> State:
    """Replaces β by Fβ + w, with w ~ N(0, covariance/τ).

    Alternating this with `update` is a square-root Kalman filter that also learns τ. For a
    `NormalWishart`, w has the covariance Σ between responses.

    Args:
        state: A prior or a posterior. Each model and response gets the same transition.
        covariance: The covariance of w, relative to the noise variance: a scalar, a diagonal `(p,)`
            or a semidefinite matrix `(p, p)`.
        transition: F, as a scalar, a diagonal `(p,)` or a matrix `(p, p)`. None is the identity,
            which makes β a random walk.

    Returns:
        The distribution of the new coefficients. It keeps the running evidence of `state`, so
        maximising that tunes both arguments. It is NaN if F is singular while `state` is not
        identified, or if F and `covariance` leave a coefficient with no variance.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a shape or a concrete value is invalid. An invalid traced value gives NaN.
    """
    check_state("state", state)
    covariance = _as_operator("covariance", covariance, state.num_coefficients)
    if transition is not None:
        transition = _as_operator("transition", transition, state.num_coefficients)
        check_concrete_values(np.isfinite, "transition must be finite", transition)
    root = None
    if covariance.ndim < 2:
        check_concrete_values(
            is_nonnegative, "covariance must be finite and at least 0", covariance
        )
    elif is_concrete(covariance):
        # This also keeps the decomposition out of the caller's loop.
        root = make_eager(_factor_covariance)(covariance)
        check_concrete_values(
            lambda _, root: np.isfinite(root).all(),
            "covariance must be symmetric and positive semidefinite",
            covariance,
            root,
        )
    return _apply_transition(state, covariance, root, transition)


def _as_operator(name: str, value: Data, p: int) -> AnyArray:
    check_unlabelled(name, value)
    array = as_real(name, value)
    if array.shape not in ((), (p,), (p, p)):
        raise ValueError(
            f"{name} must be a scalar, {(p,)} or {(p, p)} to match the state, but got shape "
            f"{array.shape}. For one for each model, use `jax.vmap`."
        )
    return array


@jit
def _factor_covariance(covariance: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """G with GᵀG = `covariance`, in the same form. It is NaN if there is none."""
    if covariance.ndim < 2:
        return jnp.where(is_nonnegative(covariance), jnp.sqrt(covariance), jnp.nan)
    root, is_semidefinite, _ = la.factor_semidefinite(covariance, covariance.dtype)
    return jnp.where(is_semidefinite & la.is_symmetric(covariance), root, jnp.nan)


@jit
def _apply_transition[State: AbstractState](
    state: State, covariance: AnyArray, root: Array | None, matrix: AnyArray | None
) -> State:
    def broadcast(operator: AnyArray) -> Array:
        shape = (state.num_coefficients,) * max(operator.ndim, 1)
        return jnp.broadcast_to(operator.astype(state.dtype), shape)

    def convert_to_matrix(operator: AnyArray) -> Array:
        return broadcast(operator) if operator.ndim == 2 else jnp.diag(broadcast(operator))

    if root is None:
        root = cast(Array, _factor_covariance(lax.stop_gradient(jnp.asarray(covariance))))
    covariance = convert_to_matrix(covariance)
    if matrix is not None:
        matrix = convert_to_matrix(matrix)
    transition = Transition(covariance / 2 + covariance.T / 2, broadcast(root), matrix)
    return map_batch(lambda model: propagate_state(model, transition), state)
