"""The difference of two log evidences (P11), term by term, so that large terms do not cancel."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from .._special import compute_gamma_log_density, compute_log_gamma_ratio
from .._transforms.isolation import set_nan_unless
from .evidence import compute_log_normalizer_ratio, read_gamma_terms, read_residual
from .noise_priors import KnownVariance
from .parameters import Parameters

type _Comparison = tuple[Float[Array, "*k"], Bool[Array, "*#k"]]
"""A difference of log evidences, and whether improper priors of the noise have one constant."""


def compute_log_bayes_factor(first: Parameters, second: Parameters) -> Float[Array, "*k"]:
    """It is summed over the responses if they are correlated in either model."""
    first_prior, second_prior = first._metadata, second._metadata
    first_volume, second_volume = (
        model._metadata.log_root_determinant - model.log_root_determinant
        for model in (first, second)
    )
    is_known = any(isinstance(x.noise, KnownVariance) for x in (first_prior, second_prior))
    compare = _compare_known_noise if is_known else _compare_gamma_noise
    difference, has_same_constant = compare(first, second, first_volume - second_volume)
    difference += first._statistics._log_scale.subtract(second._statistics._log_scale)

    # The arbitrary constants of improper priors must cancel.
    has_same_constant &= first_prior.flat_count == second_prior.flat_count
    are_comparable = (first_prior.is_proper & second_prior.is_proper) | has_same_constant
    has_same_count = first._statistics.count == second._statistics.count
    is_valid = first.is_ok() & second.is_ok() & has_same_count & are_comparable
    return first.sum_responses(second.sum_responses(set_nan_unless(is_valid, difference)))


def _compare_gamma_noise(first: Parameters, second: Parameters, volume: Array) -> _Comparison:
    """`volume` plus the terms in a and b."""
    terms = read_gamma_terms(first), read_gamma_terms(second)
    priors = [(each.prior_shape, each.prior.b.value) for each in terms]
    posteriors = [(each.shape, each.rate) for each in terms]
    a_difference = terms[0].prior.a.subtract(terms[1].prior.a)
    b_difference = terms[0].prior.b.subtract(terms[1].prior.b)
    prior_term = _subtract_log_normalizers(priors[0], priors[1], (a_difference, b_difference))
    b_difference += terms[0].residual.subtract(terms[1].residual) / 2
    posterior_term = _subtract_log_normalizers(
        posteriors[0], posteriors[1], (a_difference, b_difference)
    )
    coupling = terms[0].log_coupling - terms[1].log_coupling
    termwise = volume + coupling + (posterior_term - prior_term)
    # If the priors differ by more than the data add, it is the termwise sum that would cancel.
    first_ratio, second_ratio = map(compute_log_normalizer_ratio, (first, second))
    is_prior_larger = abs(prior_term) > abs(first_ratio) + abs(second_ratio)
    # After `forget`, the metadata no longer show which parts of an improper prior were improper.
    (a1, b1), (a2, b2) = priors
    has_same_constant = jnp.where(
        terms[0].was_proper & terms[1].was_proper,
        first._metadata.flat_count > 0,
        (a1 == a2) & (b1 == b2),
    )
    return jnp.where(is_prior_larger, first_ratio - second_ratio, termwise), has_same_constant


def _compare_known_noise(first: Parameters, second: Parameters, volume: Array) -> _Comparison:
    """As `_compare_gamma_noise`, where the variance is known in one model or in both.

    A model with a gamma prior is evaluated at the other's variance, since for any τ,
    p(y) = p(y | τ)·p(τ)/p(τ | y).
    """
    noises = first._metadata.noise, second._metadata.noise
    variances = [noise.variance.value for noise in noises if isinstance(noise, KnownVariance)]
    v1, v2 = variances[0], variances[-1]
    flat_count = first._metadata.flat_count
    has_same_constant = flat_count > 0
    difference = volume - (first._statistics.count - flat_count) / 2 * _subtract_logs(
        v1, v2, v1 - v2
    )
    residuals = []
    for sign, model in ((1, first), (-1, second)):
        if isinstance(model._metadata.noise, KnownVariance):
            residuals.append(read_residual(model))
            continue
        terms = read_gamma_terms(model)
        is_usable = terms.was_proper & model.is_ok()
        prior_density, posterior_density = (
            compute_gamma_log_density(1 / v1, *(jnp.where(is_usable, x, 1) for x in pair))
            for pair in ((terms.prior_shape, terms.prior.b.value), (terms.shape, terms.rate))
        )
        difference += sign * (prior_density - posterior_density + terms.log_coupling)
        has_same_constant &= terms.was_proper
        residuals.append(terms.residual)
    excess = residuals[0].subtract(residuals[1]) + residuals[1].value * ((v2 - v1) / v2)
    return difference - excess / (2 * v1), has_same_constant


def _subtract_logs(first: Array, second: Array, difference: Array) -> Array:
    """log `first` − log `second`, given `first` − `second`."""
    is_close = abs(difference) < second / 2
    close = jnp.log1p(jnp.where(is_close, difference, 0) / second)
    return jnp.where(is_close, close, jnp.log(first) - jnp.log(second))


def _subtract_log_normalizers(
    first: tuple[Array, Array], second: tuple[Array, Array], differences: tuple[Array, Array]
) -> Array:
    """log Γ(a) − a log b for `first` = (a, b), less that for `second`; 0 if either is improper."""
    is_proper = (first[0] > 0) & (first[1] > 0) & (second[0] > 0) & (second[1] > 0)
    a1, b1, a2, b2 = (jnp.where(is_proper, value, 1) for value in (*first, *second))
    da, db = (jnp.where(is_proper, difference, 0) for difference in differences)
    sign = jnp.where(da >= 0, 1, -1).astype(da.dtype)
    gamma_term = sign * compute_log_gamma_ratio(jnp.where(da >= 0, a2, a1), sign * da)
    return gamma_term - a2 * _subtract_logs(b1, b2, db) - da * jnp.log(b1)
