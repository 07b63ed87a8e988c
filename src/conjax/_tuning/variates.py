"""Random variates that are continuous functions of their parameters.

No sampler here rejects a proposal, and the seed is fixed. A Markov chain that is built from them is
therefore a deterministic, differentiable function of its data.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

# On a CPU, JAX's default generator takes ten times as long to compile.
_GENERATOR = "philox4x32"
_UNIFORM_BITS = 23


class Variates(NamedTuple):
    """Independent variates, with one row for each random stream."""

    normal: Float[Array, "streams p"]
    gamma: Float[Array, " streams"]
    uniform: Float[Array, " streams"]


def draw_variates(
    step: Int[Array, ""],
    streams: Int[Array, " streams"],
    gamma_shape: Float[Array, " streams"],
    normal_count: int,
) -> Variates:
    """Standard normal, Gamma(`gamma_shape`, 1) and uniform variates.

    A row depends on `step` and on its entry of `streams`, and not on the other rows. Both dtypes
    get the same variates, up to rounding.
    """

    def draw_bits(stream: Array) -> Array:
        seed = jnp.stack([step.astype(jnp.uint32), stream.astype(jnp.uint32)])
        key = jax.random.wrap_key_data(seed, impl=_GENERATOR)
        return jax.random.bits(key, (normal_count + 4,), jnp.uint32)

    # With streams on the last axis, XLA vectorizes over them.
    bits = jax.vmap(draw_bits, out_axes=1)(streams) >> (32 - _UNIFORM_BITS)
    uniform = lax.optimization_barrier((bits.astype(jnp.float32) + 0.5) * 2.0**-_UNIFORM_BITS)
    normal = (2**0.5 * lax.erf_inv(2 * uniform[3:] - 1)).astype(gamma_shape.dtype)
    log_uniform = jnp.log(uniform[1:3]).astype(gamma_shape.dtype)
    gamma = _transform_to_gamma(gamma_shape, normal[0], log_uniform)
    return Variates(normal[1:].T, gamma, uniform[0].astype(gamma_shape.dtype))


def _transform_to_gamma(
    shape: Float[Array, " m"], normal: Float[Array, " m"], log_uniform: Float[Array, "2 m"]
) -> Float[Array, " m"]:
    """Gamma(shape, 1) variates, whose distribution function is within 0.005 of the exact one.

    Wilson and Hilferty's cube of a normal variate approximates Gamma(shape + 2). The identity
    Gamma(s) = Gamma(s + 1)·U^(1/s), for a uniform U, then lowers the shape twice.
    """
    variance = 1 / (9 * (shape + 2))
    cube_root = jnp.abs(1 - variance + jnp.sqrt(variance) * normal)
    log_ratio = log_uniform[0] / (shape + 1) + log_uniform[1] / shape
    return (shape + 2) * cube_root**3 * jnp.exp(log_ratio)


def compute_histogram_quantile(
    log_weights: Float[Array, " bins"], probability: Float[Array, ""]
) -> Float[Array, ""]:
    """The quantile of a histogram whose bins divide [0, 1] evenly."""
    masses = jax.nn.softmax(log_weights)
    remaining = probability - (jnp.cumsum(masses) - masses)
    is_inside = (remaining > 0) & (remaining < masses)
    fractions = remaining / jnp.where(is_inside, masses, 1)
    return jnp.mean(jnp.where(is_inside, fractions, remaining > 0))
