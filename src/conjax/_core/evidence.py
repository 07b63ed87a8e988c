"""The log evidence of one model (P11), and its reset when a posterior becomes a prior.

log p(y) = ½log|P| − (n/2)log 2π + ½log(|Λ₀|/|Λ|) + log Γ(a) − log Γ(a₀) + a₀ log b₀ − a log b

With f flat directions, τ's prior has the shape a₀ + f/2, which replaces a₀ in this formula. With a
known variance σ², the terms in a and b become −((n − f)/2)log σ² − s/(2σ²).

Correlated responses have a term for each response j = 0..k − 1, given those before it. With the
roots T₀ and T of the scale matrices, it is the formula above for

    a₀ = (ν₀ − j)/2,   b₀ = T₀ⱼⱼ²/2,   b = Tⱼⱼ²/2,

less (j/2)log(b/b₀). These terms sum to the log evidence of the normal-Wishart model.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from .. import _linalg as la
from .._linalg import Compensated
from .._special import compute_log_gamma_ratio
from .._transforms.isolation import replace_nonfinite, set_nan_unless
from .metadata import PriorMetadata
from .noise_priors import GammaPrior, KnownVariance, NoisePrior, WishartPrior
from .parameters import Parameters, WishartParameters
from .statistics import Statistics


def get_log_evidence(model: Parameters) -> Float[Array, "*k"]:
    return set_nan_unless(model._metadata.is_proper, get_restricted_log_evidence(model))


def get_restricted_log_evidence(model: Parameters) -> Float[Array, "*k"]:
    evidence = model._statistics._log_scale.value + compute_log_normalizer_ratio(model)
    return set_nan_unless(model.is_ok(), model.sum_responses(evidence))


def compute_log_normalizer_ratio(
    model: Parameters, flat_count: Float[Array, ""] | float = 0.0
) -> Float[Array, "*k"]:
    """log p(y) − ½log|P|. An improper part, of the prior or the posterior, has normaliser 1.

    `flat_count` is the number of directions in which the posterior is still flat.
    """
    prior = model._metadata
    half_count = model._statistics.count / 2
    step = half_count - (prior.flat_count - flat_count) / 2
    if isinstance(prior.noise, KnownVariance):
        variance = prior.noise.variance.value
        noise_term = -step * jnp.log(variance) - read_residual(model).value / (2 * variance)
    else:
        noise_term = _integrate_gamma(read_gamma_terms(model, flat_count), step)
    return (
        (prior.log_root_determinant - model.log_root_determinant)
        - half_count * math.log(2 * math.pi)
        + noise_term
    )


class GammaTerms(NamedTuple):
    """The gamma prior and posterior of each response's term in the evidence."""

    prior: GammaPrior
    prior_shape: Float[Array, "*#k"]
    """a₀ + f/2."""
    shape: Float[Array, "*#k"]
    rate: Float[Array, "*k"]
    """The b that `convert_to_prior` keeps, even while the read-out `b` is NaN."""
    residual: Compensated
    """2(b − b₀)."""
    was_proper: Bool[Array, "*#k"]
    is_proper: Bool[Array, "*#k"]
    log_coupling: Float[Array, "*k"] | float
    """What a correlated response adds to the term."""


def read_residual(model: Parameters) -> Compensated:
    """The residual sum of squares of each response, with its rounding error."""
    residual = Compensated(model.residual, model._factor.residual.error)
    return jax.tree.map(model.reshape_responses, residual)


def read_gamma_terms(model: Parameters, flat_count: Float[Array, ""] | float = 0.0) -> GammaTerms:
    """For a model whose variance is not known. `flat_count` is that of the posterior."""
    noise = model._metadata.noise
    if isinstance(noise, WishartPrior):
        prior, residual = _decouple_responses(noise, _read_scale_root(model))
    else:
        assert isinstance(noise, GammaPrior)
        prior, residual = noise, read_residual(model)
    prior_shape = prior.compute_marginal_shape(model._metadata.flat_count)
    shape = prior.a.value + model._statistics.count / 2 + flat_count / 2
    rate = prior.b.value + residual.value / 2
    was_proper = model.reduce_responses((prior_shape > 0) & (prior.b.value > 0))
    is_proper = model.reduce_responses((shape > 0) & (rate > 0))
    log_coupling = 0.0
    if isinstance(noise, WishartPrior):
        # The multivariate gamma function has a power of π, which only a proper prior cancels.
        log_prior_rate = jnp.log(jnp.where(was_proper, prior.b.value, math.pi))
        log_ratio = jnp.where(is_proper, jnp.log(jnp.where(is_proper, rate, 1)) - log_prior_rate, 0)
        log_coupling = -jnp.arange(len(rate), dtype=rate.dtype) / 2 * log_ratio
    return GammaTerms(
        prior, prior_shape, shape, rate, residual, was_proper, is_proper, log_coupling
    )


def _read_scale_root(model: Parameters) -> Compensated:
    assert isinstance(model, WishartParameters)
    return Compensated(model.scale_root, replace_nonfinite(model._scale_factor.root.error))


def _decouple_responses(
    prior: WishartPrior, scale_root: Compensated
) -> tuple[GammaPrior, Compensated]:
    """a₀ and b₀, and 2(b − b₀), for each response given those before it."""
    old, new = (_square_pivots(root) for root in (prior.scale_root, scale_root))
    indices = jnp.arange(len(old.value), dtype=old.value.dtype)
    df = jax.tree.map(lambda x: jnp.broadcast_to(x, indices.shape), prior.df).add(-indices)
    residual = Compensated.from_value(new.value).add(-old.value).add(new.error - old.error)
    return jax.tree.map(lambda x: x / 2, GammaPrior(df, old)), residual


def _square_pivots(root: Compensated) -> Compensated:
    """Splits each pivot into halves whose products are exact, as in Dekker's multiplication."""
    pivots, errors = (la.get_diagonal(part) for part in root)
    limits = jnp.finfo(pivots.dtype)
    high = lax.reduce_precision(lax.stop_gradient(pivots), limits.nexp, (limits.nmant - 1) // 2)
    low = pivots - high
    square = Compensated.from_value(high * high).add(2 * high * low)
    return square.add(low * low + 2 * lax.stop_gradient(pivots * errors))


def _integrate_gamma(terms: GammaTerms, step: Float[Array, ""]) -> Float[Array, "*k"]:
    """log E[τ^step·exp(−τ(b − b₀))] under the prior of τ."""
    prior, prior_shape, shape, rate, residual, was_proper, is_proper, log_coupling = terms
    increment = residual.value / 2
    a0 = jnp.where(prior_shape > 0, prior_shape, 1)
    b0 = jnp.where(was_proper, prior.b.value, 1)
    a = jnp.where(shape > 0, shape, 1)
    step = jnp.where((prior_shape > 0) & (shape > 0), step, 0)
    log_b = jnp.log(jnp.where(is_proper, rate, 1))
    # The gamma terms are arranged so that none cancel when a₀ is large.
    is_small = increment < b0
    log_b_ratio = jnp.where(
        is_small, jnp.log1p(jnp.where(is_small, increment, 0) / b0), log_b - jnp.log(b0)
    )
    normalized = compute_log_gamma_ratio(a0, step) - a0 * log_b_ratio - step * log_b
    unnormalized = jnp.where(is_proper, lax.lgamma(a) - a * log_b, 0)
    return jnp.where(was_proper, normalized, unnormalized) + log_coupling


def convert_to_prior(model: Parameters) -> tuple[Statistics, PriorMetadata]:
    """The same distribution, with a log evidence of 0."""
    statistics = model._statistics
    noise, factor = _move_sums_to_prior(model)
    metadata = PriorMetadata.from_factor(
        model._factor, noise, model.log_root_determinant, model.is_unidentified
    )
    is_proper = metadata.is_proper & model.reduce_responses(~model.is_perfect_fit)
    count, log_scale = jax.tree.map(jnp.zeros_like, (statistics._count, statistics._log_scale))
    return (
        Statistics(factor, count, log_scale, statistics._removed),
        metadata._replace(is_proper=is_proper),
    )


def _move_sums_to_prior(model: Parameters) -> tuple[NoisePrior, la.Factor]:
    """The noise's posterior as a prior, and the factor without what that prior now holds."""
    noise = model._metadata.noise
    count = model._statistics._count
    factor = model._statistics._factor

    def add_multiple(number: Compensated, term: Compensated, weight: float) -> Compensated:
        error = number.error + weight * term.error
        return Compensated(number.value, error).add(weight * term.value)

    if isinstance(noise, WishartPrior):
        return WishartPrior(add_multiple(noise.df, count, 1), _read_scale_root(model)), factor
    if isinstance(noise, GammaPrior):
        b = add_multiple(noise.b, read_residual(model), 0.5)
        noise = GammaPrior(add_multiple(noise.a, count, 0.5), b)
    return noise, la.clear_residual(factor)
