"""The gamma function, and the gamma distribution's quantiles."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from .numerics import evaluate_polynomial, find_root

_MIN_STIRLING_ARGUMENT = 10
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def _sum_stirling_series(x: Array) -> Array:
    reciprocal = 1 / x
    return reciprocal * evaluate_polynomial(reciprocal**2, _STIRLING)


def _split_domain(x: Array, threshold: float) -> tuple[Array, Array, Array]:
    """Whether x is large, and x for each side, so that the unused one has a finite derivative."""
    is_large = x >= threshold
    return is_large, jnp.where(is_large, 1, x), jnp.where(is_large, x, threshold)


def compute_stirling_remainder(x: Array) -> Array:
    """log Γ(x) − (x − ½)log x + x − ½log 2π."""
    is_large, small, large = _split_domain(x, _MIN_STIRLING_ARGUMENT)
    direct = lax.lgamma(small) - (small - 0.5) * jnp.log(small) + small - math.log(2 * math.pi) / 2
    return jnp.where(is_large, _sum_stirling_series(large), direct)


def compute_deviance(ratio: Array) -> Array:
    """r − 1 − log r. In terms of it, a gamma density has no terms that cancel at large a."""
    return ratio - 1 - jnp.log(ratio)


def compute_gamma_log_density(x: Array, a: Array, b: Array) -> Array:
    """The log density of Gamma(a, rate b) at x > 0."""
    normalizer = (jnp.log(a) - math.log(2 * math.pi)) / 2 - compute_stirling_remainder(a)
    return normalizer - a * compute_deviance(x * b / a) - jnp.log(x)


def compute_log_gamma_ratio(a: Array, step: Array | float) -> Array:
    """log Γ(a + step) − log Γ(a), for a > 0 and step ≥ 0, however large a is."""
    is_large, small, large = _split_domain(a, _MIN_STIRLING_ARGUMENT)
    by_series = (
        (large - 0.5) * jnp.log1p(step / large)
        + step * (jnp.log(large + step) - 1)
        + (_sum_stirling_series(large + step) - _sum_stirling_series(large))
    )
    return jnp.where(is_large, by_series, lax.lgamma(small + step) - lax.lgamma(small))


# Temme's inversion: η = η₀ + Σ εₙ(η₀)/aⁿ with η₀ normal, and x/a solves λ − 1 − log λ = η²/2.
_MIN_TEMME_SHAPE = 200
_CORRECTIONS = (
    (-1 / 3, 1 / 36, 1 / 1620, -7 / 6480, 5 / 18144, -11 / 382725),
    (-7 / 405, -7 / 2592, 533 / 204120, -1579 / 2099520),
    (449 / 102060, -63149 / 20995200),
)
_LAMBDA = (1, 1, 1 / 3, 1 / 36, -1 / 270, 1 / 4320, 1 / 17010, -139 / 5443200, 1 / 204120)


def compute_gamma_quantile(a: Array, tail: Array, *, upper: bool) -> Array:
    """The point with probability `tail` ≤ ½ below it, or above it, under Gamma(a, 1).

    JAX's `gammaincinv` has a relative error of 2e-8 in the far tails once a passes a million.
    """
    a, tail = jnp.broadcast_arrays(a, tail)
    sign = -1 if upper else 1
    normal = sign * ndtri(tail)
    is_large, small, large = _split_domain(a, _MIN_TEMME_SHAPE)
    start = normal / jnp.sqrt(large)
    eta = start + sum(
        evaluate_polynomial(start, terms) / large**n for n, terms in enumerate(_CORRECTIONS, 1)
    )

    def evaluate_equation(log_x: Array) -> tuple[Array, Array]:
        x = jnp.exp(log_x)
        log_tail = jnp.log((lax.igammac if upper else lax.igamma)(small, x))
        log_density = small * log_x - x - lax.lgamma(small)
        return log_tail - jnp.log(tail), sign * jnp.exp(log_density - log_tail)

    # The tail's leading power bounds x from below; Wilson and Hilferty's cube is close elsewhere.
    log_below = jnp.log1p(-tail) if upper else jnp.log(tail)
    by_power = (log_below + lax.lgamma(small + 1)) / small
    cube_root = jnp.maximum(1 - 1 / (9 * small) + normal / (3 * jnp.sqrt(small)), 0)
    guess = lax.stop_gradient(jnp.maximum(by_power, jnp.log(small * cube_root**3)))
    underflows = by_power < math.log(jnp.finfo(a.dtype).tiny) + 1
    by_newton = jnp.where(underflows, 0, jnp.exp(find_root(evaluate_equation, guess, steps=6)))
    return jnp.where(is_large, large * evaluate_polynomial(eta, _LAMBDA), by_newton)


def compute_trigamma(x: Array) -> Array:
    """ψ′(x), the variance of the logarithm of a Gamma(x) variable."""
    return lax.polygamma(jnp.ones_like(x), x)


def invert_trigamma(value: Array) -> Array:
    """The x > 0 with ψ′(x) = `value` > 0."""

    def compute_equation(log_x: Array) -> tuple[Array, Array]:
        return jax.jvp(
            lambda log_x: jnp.log(compute_trigamma(jnp.exp(log_x)) / value),
            (log_x,),
            (jnp.ones_like(log_x),),
        )

    # The start solves 1/x + 1/x² = value, which has the limits of ψ′ at 0 and at infinity.
    start = lax.stop_gradient(jnp.log((0.5 + jnp.sqrt(0.25 + value)) / value))
    return jnp.exp(find_root(compute_equation, start, steps=4))
