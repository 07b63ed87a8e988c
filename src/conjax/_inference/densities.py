"""The joint density of (β, τ), and the divergence between two states."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .. import _linalg as la
from .._core.batching import map_batch
from .._core.normal_gamma import NormalGamma
from .._core.parameters import KnownVarianceParameters, Parameters, WishartParameters
from .._core.state import AbstractState, check_same_noise, check_state, get_parameters, map_models
from .._core.wishart import NormalWishart
from .._special import compute_deviance, compute_gamma_log_density, compute_stirling_remainder
from .._transforms.caching import jit
from .._transforms.isolation import replace_invalid, replace_nonfinite, set_nan_unless
from .._validation import Data, as_real

_LOG_2PI = math.log(2 * math.pi)
_MAX_TAU_ERROR = 4 * float(jnp.finfo(jnp.float32).eps)
"""The relative rounding error within which a τ equals the inverse of a known variance."""


def log_prob(state: AbstractState, beta: Data, tau: Data) -> Float[Array, "..."]:
    """Computes the joint log density of (β, τ).

    Args:
        state: The distribution.
        beta: Coefficients that broadcast against `state.mean`, as those from `sample` do.
        tau: Noise precisions that broadcast against `state.b`. For a `NormalWishart`, they are
            matrices Σ⁻¹ that broadcast against `state.scale`.

    Returns:
        log p(β, τ), in the broadcast shape. It is −inf for τ ≤ 0, and NaN for a model that is not
        `ok`. For a known variance it is log p(β) at τ = 1/variance, and −inf at any other τ.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the shapes do not broadcast.
    """
    check_state("state", state)
    coefficients = as_real("beta", beta)
    precision = as_real("tau", tau)
    if isinstance(state, NormalWishart):
        _check_wishart_shapes(state, coefficients.shape, precision.shape)
        return _compute_wishart_log_prob(state, coefficients, precision)
    model_shape = state.batch_shape + state.response_shape
    p = state.num_coefficients
    if coefficients.shape[-1:] != (p,):
        raise ValueError(f"beta must have shape (..., {p}), but got {coefficients.shape}.")
    try:
        shape = jnp.broadcast_shapes(coefficients.shape[:-1], precision.shape, model_shape)
    except ValueError:
        raise ValueError(
            f"beta {coefficients.shape} and tau {precision.shape} must broadcast against models "
            f"of shape {model_shape}."
        ) from None
    return _compute_log_prob(state, jnp.broadcast_to(coefficients, (*shape, p)), precision)


def _get_density_parameters(model: Parameters) -> tuple[Array, ...]:
    """μ, b, R, log|R| and a. Those that responses share get an axis of length 1 for them.

    For a known variance, that takes the place of b.
    """
    shared = model.root, la.compute_log_determinant(model.root), model.a
    axes = (1,) * len(model.response_shape)
    b = model.variance if isinstance(model, KnownVarianceParameters) else model.b
    b = model.reshape_responses(set_nan_unless(model.is_proper, b))
    return model.get_mean(), b, *(leaf.reshape(axes + leaf.shape) for leaf in shared)


@jit
def _compute_log_prob(state: NormalGamma, beta: Array, tau: Array) -> Array:
    mean, b, root, log_determinant, a = map_models(state, _get_density_parameters)
    beta, tau = beta.astype(state.dtype), tau.astype(state.dtype)
    with jax.numpy_rank_promotion("allow"):
        if state.has_known_variance:
            is_outside_support = ~(abs(tau * b - 1) <= _MAX_TAU_ERROR)
            tau = 1 / b
            tau_term = 0
        else:
            is_outside_support = tau <= 0
            tau = jnp.where(is_outside_support, 1, tau)
            tau_term = compute_gamma_log_density(tau, a, b)
        whitened = jnp.einsum("...ij,...j->...i", root, beta - mean, precision="highest")
        exponent = tau * jnp.sum(whitened**2, -1)
        p = state.num_coefficients
        beta_term = log_determinant + (p * (jnp.log(tau) - _LOG_2PI) - exponent) / 2
        return beta_term + tau_term - jnp.where(is_outside_support, jnp.inf, 0)


def _check_wishart_shapes(
    state: NormalWishart, beta_shape: tuple[int, ...], tau_shape: tuple[int, ...]
) -> None:
    (k,) = state.response_shape
    p = state.num_coefficients
    message = (
        f"beta {beta_shape} and tau {tau_shape} must have the shapes (..., {k}, {p}) and "
        f"(..., {k}, {k}), and broadcast against models of shape {state.batch_shape}."
    )
    if beta_shape[-2:] != (k, p) or tau_shape[-2:] != (k, k):
        raise ValueError(message)
    try:
        jnp.broadcast_shapes(beta_shape[:-2], tau_shape[:-2], state.batch_shape)
    except ValueError:
        raise ValueError(message) from None


def _get_wishart_parameters(model: WishartParameters) -> tuple[Array, ...]:
    df = jnp.where(model.a > 0, model.df, len(model.scale_root))
    return model.finite_means, model.root, df, model.invertible_scale_root, model.is_ok()


@jit
def _compute_wishart_log_prob(state: NormalWishart, beta: Array, tau: Array) -> Array:
    evaluate = jnp.vectorize(
        _evaluate_wishart_density, signature="(k,p),(k,k),(k,p),(p,p),(),(k,k),()->()"
    )
    parameters = map_models(state, _get_wishart_parameters)
    with jax.numpy_rank_promotion("allow"):
        return evaluate(beta.astype(state.dtype), tau.astype(state.dtype), *parameters)


def _evaluate_wishart_density(
    beta: Array, tau: Array, mean: Array, root: Array, df: Array, scale_root: Array, is_ok: Array
) -> Float[Array, ""]:
    """The density of τ is that of its Bartlett root U, with UᵀU = TτTᵀ, over the Jacobian."""
    k, p = mean.shape
    standardized = la.matmul(scale_root, la.matmul(replace_nonfinite(tau), scale_root.T))
    is_definite = jnp.all(la.get_diagonal(la.cholesky(lax.stop_gradient(standardized))) > 0)
    bartlett = la.cholesky(replace_invalid(is_definite, standardized, jnp.eye(k, dtype=tau.dtype)))
    pivots = la.get_diagonal(bartlett)
    indices = jnp.arange(k, dtype=tau.dtype)
    log_scale = la.compute_log_determinant(scale_root)
    tau_term = (
        jnp.sum(compute_gamma_log_density(pivots**2, (df - indices) / 2, jnp.full_like(df, 0.5)))
        - (jnp.sum(jnp.triu(bartlett, 1) ** 2) + k * (k - 1) / 2 * _LOG_2PI) / 2
        - jnp.sum((k - 1 - indices) * jnp.log(pivots))
        + (k + 1) * log_scale
    )
    deviations = la.solve_right(la.matmul(root, (replace_nonfinite(beta) - mean).T), scale_root)
    beta_term = (
        k * la.compute_log_determinant(root)
        + p * (la.compute_log_determinant(bartlett) - log_scale)
        - (jnp.sum(la.matmul(deviations, bartlett.T) ** 2) + k * p * _LOG_2PI) / 2
    )
    is_valid = is_ok & jnp.all(jnp.isfinite(beta)) & jnp.all(jnp.isfinite(tau))
    is_in_support = is_definite & la.is_symmetric(tau)
    return set_nan_unless(is_valid, jnp.where(is_in_support, beta_term + tau_term, -jnp.inf))


def kl_divergence(q: AbstractState, p: AbstractState) -> Float[Array, "*models"]:
    """Computes the Kullback–Leibler divergence KL(q ‖ p).

    Args:
        q: The distribution under which the expectation is taken.
        p: The reference distribution. Batch axes broadcast, and so does a single response.

    Returns:
        The divergence of each model, or NaN where either is not `ok`. For known variances, it is
        that between the normal distributions of β.

    Raises:
        TypeError: If an argument is not a state.
        ValueError: If the coefficients, responses or batch axes do not agree, or the states are
            of different kinds, such as one with a known variance and one without.
    """
    check_state("q", q)
    check_state("p", p)
    check_same_noise(q=q, p=p)
    response_shapes = {q.response_shape, p.response_shape} - {()}
    if q.num_coefficients != p.num_coefficients or len(response_shapes) > 1:
        raise ValueError(
            f"q has {q.num_coefficients} coefficients and responses of shape {q.response_shape}, "
            f"but p has {p.num_coefficients} and {p.response_shape}."
        )
    return _compute_divergences(q, p)


@jit
def _compute_divergences(q: AbstractState, p: AbstractState) -> Array:
    return map_batch(lambda *models: _compute_divergence(*map(get_parameters, models)), q, p)


def _compute_divergence(q: Parameters, p: Parameters) -> Array:
    relative_root = la.matmul(p.root, la.invert(q.root))
    if isinstance(q, WishartParameters) and isinstance(p, WishartParameters):
        divergence = _compute_wishart_divergence(q, p, relative_root)
        return set_nan_unless(q.is_ok() & p.is_ok(), divergence)
    mean_term = jnp.sum(la.matmul(p.root, (q.means - p.means).T) ** 2, axis=0)
    if isinstance(q, KnownVarianceParameters):
        ratios = jnp.sqrt(q.variance / p.typical_variance)
        covariance_term = jax.vmap(lambda x: _compare_covariances(x * relative_root))(ratios)
        divergence = (covariance_term + mean_term / p.typical_variance) / 2
    else:
        beta_term = (_compare_covariances(relative_root) + q.a / q.b * mean_term) / 2
        divergence = beta_term + _compute_gamma_divergence(q.a, p.a, p.b / q.b)
    divergence = set_nan_unless(q.is_proper & p.is_proper, divergence)
    return divergence.reshape(q.response_shape or p.response_shape)


def _compare_covariances(relative_root: Float[Array, "p p"]) -> Float[Array, ""]:
    """tr H − p − log|H| for the Gram matrix H of a triangular matrix, without cancellation."""
    diagonal_term = jnp.sum(compute_deviance(la.get_diagonal(relative_root) ** 2))
    return diagonal_term + jnp.sum(jnp.triu(relative_root, 1) ** 2)


def _compute_gamma_divergence(q_shape: Array, p_shape: Array, rate_ratio: Array) -> Array:
    """`rate_ratio` is the rate of p over that of q."""
    remainder, slope = jax.jvp(compute_stirling_remainder, (q_shape,), (jnp.ones_like(q_shape),))
    digamma_minus_log = slope - 1 / (2 * q_shape)
    return (
        p_shape * compute_deviance(q_shape / p_shape * rate_ratio)
        + (q_shape - p_shape) * digamma_minus_log
        + jnp.log(q_shape / p_shape) / 2
        + (compute_stirling_remainder(p_shape) - remainder)
    )


def _compute_wishart_divergence(
    q: WishartParameters, p: WishartParameters, relative_root: Float[Array, "p p"]
) -> Float[Array, ""]:
    """The divergence of Σ is in terms of the pivots' gamma distributions, as the evidence is."""
    q_mean, _, q_df, q_root, _ = _get_wishart_parameters(q)
    p_mean, _, p_df, p_root, _ = _get_wishart_parameters(p)
    k = len(q_root)
    indices = jnp.arange(k, dtype=q_df.dtype)
    relative_scale = la.solve_right(p_root, q_root)
    ratios = la.get_diagonal(relative_scale) ** 2
    pivot_terms = _compute_gamma_divergence((q_df - indices) / 2, (p_df - indices) / 2, ratios)
    deviations = la.solve_right(la.matmul(p.root, (q_mean - p_mean).T), q_root)
    squares = jnp.sum(deviations**2) + jnp.sum(jnp.triu(relative_scale, 1) ** 2)
    return (
        jnp.sum(pivot_terms + indices / 2 * compute_deviance(ratios))
        + (k * _compare_covariances(relative_root) + q_df * squares) / 2
    )
