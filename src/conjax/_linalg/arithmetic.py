"""Products, norms and sums, at full precision and without overflow."""

import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._transforms.sharding import is_sharded_along

MAX_UNROLLED_LENGTH = 12
"""Up to this length, a reduction along an axis is faster when unrolled."""

_TINY_LENGTHS = {4, 5, 6, 7}
"""Matrix sizes at which XLA's library call for each product costs ten times a reduction."""


def _are_tiny(*matrices: Array) -> bool:
    return all(matrix.ndim == 2 and set(matrix.shape) <= _TINY_LENGTHS for matrix in matrices)


def matmul(left: Array, right: Array) -> Array:
    """`left @ right` at full precision. By default, a GPU rounds float32 operands to TF32."""
    if not left.size:
        # XLA's lowering crashes when a fused kernel feeds an empty product.
        right = jnp.zeros_like(right)
    if _are_tiny(left, right):
        return jnp.sum(left[:, :, None] * right[None], axis=1)
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def inner(left: Float[Array, "*b n p"], right: Float[Array, "*c n k"]) -> Float[Array, "*d p k"]:
    """`leftᵀ @ right` at full precision, without forming the transpose."""
    if _are_tiny(left, right):
        return matmul(left.T, right)
    return jnp.einsum("...np,...nk->...pk", left, right, precision=lax.Precision.HIGHEST)


def get_diagonal(matrix: Float[Array, "*batch p p"]) -> Float[Array, "*batch p"]:
    """The diagonal as a strided slice, which XLA fuses. `jnp.diagonal` is a gather."""
    p = matrix.shape[-1]
    return matrix.reshape(*matrix.shape[:-2], p * p)[..., :: p + 1]


def replace_zeros(divisor: Array) -> Array:
    """`divisor` with 1 for each 0, for a quotient whose numerator is 0 there too."""
    return jnp.where(divisor == 0, 1, divisor)


def safe_sqrt(square: Array) -> Array:
    """The square root, with the derivative 0 at 0. An infinite one would make gradients NaN."""
    return jnp.where(square == 0, 0, jnp.sqrt(replace_zeros(square)))


def norm(array: Array, axis: int) -> Array:
    """The Euclidean norm, computed in units where no square overflows or underflows."""
    if 0 < array.shape[axis] <= MAX_UNROLLED_LENGTH and not is_sharded_along(array, axis):
        # XLA's reductions are slow along a short axis, and do not fuse with other operations.
        return _compute_hypot(jnp.unstack(array, axis=axis))
    maximum = jnp.max(jnp.abs(array), axis, keepdims=True, initial=0)
    unit = replace_zeros(lax.stop_gradient(maximum))
    return jnp.squeeze(unit, axis) * safe_sqrt(jnp.sum(jnp.square(array / unit), axis))


def _compute_hypot(arrays: Sequence[Array]) -> Array:
    unit = replace_zeros(lax.stop_gradient(functools.reduce(lax.max, map(lax.abs, arrays))))
    reciprocal = 1 / unit
    return unit * safe_sqrt(sum_arrays(lax.square(array * reciprocal) for array in arrays))


def sum_arrays(terms: Iterable[Array]) -> Array:
    return functools.reduce(lax.add, terms)


def add_trees[Tree](*trees: Tree) -> Tree:
    return jax.tree.map(lambda *terms: sum(terms[1:], terms[0]), *trees)


def sum_along(array: Array, axis: int, max_unrolled: int = MAX_UNROLLED_LENGTH) -> Array:
    """`jnp.sum`, unrolled along a short axis so that it fuses with other operations."""
    if array.shape[axis] > max_unrolled:
        return jnp.sum(array, axis)
    return sum_arrays(jnp.unstack(array, axis=axis))
