"""Running moments of each model's posterior, and the normal-gamma distribution that has them.

The sampler gives a normal β and a gamma τ for each sweep. Averaging their moments has less Monte
Carlo error than averaging draws. For τ the moments are those of log τ, which always exist.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .. import _linalg as la
from .gibbs import Conditionals

_MIN_SHAPE = 2.0
"""With 4 or more degrees of freedom, a t's 95% interval is 1.96 to 2.00 standard deviations."""
_TAIL_PROBABILITY = 0.05


class Moments(NamedTuple):
    """Means over sweeps, and sums of squares about them."""

    sweep_count: Float[Array, ""]
    mean: Float[Array, "models p"]
    scatter_root: Float[Array, "models p p"]
    """Upper triangular R, where RᵀR/sweep_count is the covariance of β."""
    log_precision: Float[Array, " models"]
    log_precision_squares: Float[Array, " models"]

    @property
    def variance(self) -> Float[Array, "models p"]:
        return jnp.sum(self.scatter_root**2, axis=1) / self.sweep_count


def initialize_moments(model_count: int, p: int, dtype: jnp.dtype) -> Moments:
    shapes = [(), (model_count, p), (model_count, p, p), (model_count,), (model_count,)]
    return Moments(*(jnp.zeros(shape, dtype) for shape in shapes))


def update_moments(moments: Moments, conditionals: Conditionals) -> Moments:
    """Adds one sweep, by Welford's recurrence and the law of total variance."""
    count = moments.sweep_count + 1
    weight = moments.sweep_count / count
    change = conditionals.mean - moments.mean
    between = la.safe_sqrt(weight) * change[:, None]
    rows = jnp.concatenate([moments.scatter_root, conditionals.covariance_root.mT, between], axis=1)
    scatter_root = jax.vmap(lambda rows: la.read_factor(la.factor_columns(rows)).root)(rows)
    log_precision = _approximate_digamma(conditionals.shape) - jnp.log(conditionals.rate)
    log_change = log_precision - moments.log_precision
    log_squares = _approximate_trigamma(conditionals.shape) + weight * log_change**2
    return Moments(
        count,
        moments.mean + change / count,
        scatter_root,
        moments.log_precision + log_change / count,
        moments.log_precision_squares + log_squares,
    )


def match_gamma(moments: Moments) -> tuple[Float[Array, " models"], Float[Array, " models"]]:
    """The shape and rate with the mean and variance of log τ, if that shape is at least 2.

    A normal-gamma distribution gives β the tails of the noise, so a smaller shape could not hold
    β's covariance. The shape is then 2, with the rate that keeps the 95% interval of the noise.
    """
    shape = _invert_trigamma(moments.log_precision_squares / moments.sweep_count)
    rate = jnp.exp(_approximate_digamma(shape) - moments.log_precision)
    is_small = shape < _MIN_SHAPE
    small_shape = jnp.where(is_small, shape, _MIN_SHAPE)
    min_shape = jnp.full_like(shape, _MIN_SHAPE)
    ratio = _approximate_squared_quantile(small_shape) / _approximate_squared_quantile(min_shape)
    return jnp.where(is_small, _MIN_SHAPE, shape), rate * ratio


# The exact digamma and trigamma functions would take as long as the rest of a sweep. These use one
# step of their recurrences and then the leading asymptotic term. `match_gamma` inverts the same
# approximations, so it recovers a single gamma distribution.


def _approximate_digamma(x: Array) -> Array:
    return jnp.log(x + 0.5) - 1 / x


def _approximate_trigamma(x: Array) -> Array:
    return 1 / (x + 0.5) + 1 / x**2


def _invert_trigamma(value: Array) -> Array:
    """Solves value·x² − s·x − 1 = 0, with s = x/(x + ½) from the previous iteration."""
    x = 0.5 + 1 / value
    for _ in range(3):
        slope = x / (x + 0.5)
        x = (slope + jnp.sqrt(slope**2 + 4 * value)) / (2 * value)
    return x


def _approximate_squared_quantile(shape: Array) -> Array:
    """q²/(2b), where ±q is the 95% interval of noise whose precision is Gamma(shape, rate b).

    With x = 2b/(2b + q²), the tail is the incomplete beta function I_x(shape, ½), whose leading
    term is x^shape / (shape·B(shape, ½)). For a shape up to 2, that gives q to about 5%.
    """
    log_scale = lax.lgamma(shape + 1) - lax.lgamma(shape + 0.5) + math.log(math.pi) / 2
    return jnp.expm1(-(math.log(_TAIL_PROBABILITY) + log_scale) / shape)
