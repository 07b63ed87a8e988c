"""Polynomials and roots, elementwise."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax


def evaluate_polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Σ coefficients[n]·xⁿ, unrolled so that it fuses. JAX 0.11 has no `lax.polynomial`."""
    total = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def find_root(equation: Callable[[Array], tuple[Array, Array]], start: Array, steps: int) -> Array:
    """The root of a concave or convex function, differentiated implicitly.

    `equation` gives the function's value and slope. Newton's method then converges from any start.
    """

    def improve(_: Array, x: Array) -> Array:
        value, slope = equation(x)
        return x - value / slope

    return lax.custom_root(
        lambda x: equation(x)[0],
        start,
        lambda _, start: lax.fori_loop(0, steps, improve, start),
        lambda linear, value: value / linear(jnp.ones_like(value)),
    )
