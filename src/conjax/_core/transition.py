"""The evolution step of a dynamic linear model, for one model."""

import dataclasses

import jax.numpy as jnp

from .. import _linalg as la
from .._linalg import Transition, propagate_factor
from .state import AbstractState, rebuild_state


def propagate_state[State: AbstractState](state: State, transition: Transition) -> State:
    """The distribution of Fβ + w. That of the noise does not change, and nor does the evidence."""
    statistics = state._statistics
    metadata = state._metadata
    p = state.num_coefficients
    is_unidentified, _ = la.find_unidentified(
        statistics._factor.root.value[:p, :p], statistics._removed, metadata.is_flat
    )
    is_singular = jnp.any(is_unidentified)
    factor, log_constant, removed = propagate_factor(
        statistics._factor, transition, statistics._removed, is_singular
    )
    if transition.matrix is not None:
        is_reached = jnp.any((transition.matrix != 0) & metadata.is_flat[None], axis=1)
        metadata = metadata._replace(is_flat=metadata.is_flat | (is_singular & is_reached))
    # The evidence has the term −log|R|, whose change this cancels.
    log_scale = statistics._log_scale.add(log_constant)
    return rebuild_state(
        state,
        dataclasses.replace(statistics, _factor=factor, _log_scale=log_scale, _removed=removed),
        metadata,
    )
