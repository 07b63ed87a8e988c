"""Exponential forgetting toward a prior."""

import functools

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._core.batching import map_batch
from .._core.broadcasting import broadcast_responses
from .._core.state import AbstractState, check_same_noise, check_state
from .._core.tempering import interpolate_states
from .._host import AnyArray
from .._transforms.caching import jit
from .._validation import as_real, check_concrete_values


def forget[State: AbstractState](state: State, factor: ArrayLike, prior: State) -> State:
    """Discounts the data in a state.

    Applied before each update, it weights data that are t steps old by factorᵗ, and keeps the
    prior whole.

    Args:
        state: The posterior.
        factor: A scalar from 0, which forgets all data, to 1, which forgets none.
        prior: The distribution to return toward. Batch axes broadcast.

    Returns:
        The state whose natural parameters are `factor·state + (1 − factor)·prior`. It keeps the
        running evidence of `state`, so maximising that tunes the factor.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the shapes do not agree, only one state has a known variance, or a concrete
            `factor` is out of range.
    """
    check_state("state", state)
    check_state("prior", prior)
    check_same_noise(state=state, prior=prior)
    weight = as_real("factor", factor)
    if weight.shape:
        raise ValueError(f"factor must be a scalar, but got shape {weight.shape}. Use `jax.vmap`.")
    check_concrete_values(_is_in_range, "factor must lie between 0 and 1", weight)
    return _forget(state, weight, prior)


def _is_in_range(weight: AnyArray) -> AnyArray:
    return (weight >= 0) & (weight <= 1)


@jit
def _forget[State: AbstractState](state: State, weight: Array, prior: State) -> State:
    prior = broadcast_responses(prior, state.num_coefficients, state.response_shape, "the state")
    weight = jnp.where(_is_in_range(weight), weight, jnp.nan).astype(state.dtype)
    return map_batch(functools.partial(interpolate_states, weight=weight), state, prior)
