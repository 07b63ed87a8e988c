"""Scales and interpolates the natural parameters of one model."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from .. import _linalg as la
from .._linalg import Compensated
from . import statistics as stats
from .batching import cast_floats
from .evidence import compute_log_normalizer_ratio, convert_to_prior
from .normal_gamma import NormalGamma, assemble_state
from .parameters import compute_parameters
from .state import AbstractState, get_parameters, rebuild_state
from .statistics import Statistics


def scale_precision(prior: NormalGamma, log_scale: Array, rank: Array) -> NormalGamma:
    """A `prior` without data, with Λ₀ times exp(`log_scale`). `rank` is that of Λ₀."""
    factor = la.separate_mean_tangent(prior._statistics._factor)
    factor = la.scale_factor(factor, jnp.exp(log_scale))
    log_determinant = prior._metadata.log_root_determinant + rank * log_scale / 2
    return assemble_state(
        stats.from_factor(factor, prior.response_shape),
        prior._metadata._replace(log_root_determinant=log_determinant),
    )


def interpolate_states[State: AbstractState](state: State, prior: State, weight: Array) -> State:
    """`weight·state + (1 − weight)·prior` in natural parameters, with the evidence of `state`."""

    def interpolate(number: Compensated, target: Compensated) -> Compensated:
        return number.add((1 - weight) * (target.value - number.value))

    prior = cast_floats(prior, state.dtype)
    model = get_parameters(state, deflate=True)
    old, target = model._statistics, prior._statistics
    removed = jnp.hypot(weight**0.5 * old._removed, (1 - weight) ** 0.5 * target._removed)
    statistics = Statistics(
        la.interpolate_factors(old._factor, target._factor, weight),
        interpolate(old._count, target._count),
        old._log_scale,
        lax.stop_gradient(removed),
    )
    noise = state._metadata.noise
    metadata = state._metadata._replace(
        noise=type(noise)(*map(interpolate, noise, prior._metadata.noise)),
        is_flat=jnp.where(weight < 1, prior._metadata.is_flat, state._metadata.is_flat),
    )
    # The evidence so far moves into the log likelihood's constant, and its other terms restart.
    statistics, metadata = convert_to_prior(compute_parameters(statistics, metadata, deflate=True))
    # Under a prior with b₀ = 0 no density of τ is normalised, and flat directions do not enter.
    has_rate = prior._metadata.noise.has_scale
    flat_count = jnp.sum(model.is_unidentified & has_rate, dtype=state.dtype)
    metadata = metadata._replace(flat_count=jnp.where(has_rate, metadata.flat_count, 0))
    log_scale = old._log_scale.add(compute_log_normalizer_ratio(model, flat_count))
    return rebuild_state(
        state,
        dataclasses.replace(statistics, _log_scale=log_scale),
        metadata._replace(is_proper=metadata.is_proper & state._metadata.is_proper),
    )
