"""Keeps a NaN out of the gradient of anything that does not read it.

In reverse mode an unread result has the cotangent 0, and 0 × NaN is NaN. So invalid values are
replaced by finite ones before any arithmetic, and the results are set to NaN afterwards.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Bool

from .derivatives import define_jvp

# Multiplies by NaN. Its transpose does too, but takes 0 × NaN to be 0.
_multiply_by_nan_p = Primitive("conjax_multiply_by_nan")


def _multiply_by_nan(operand: Array, *, keep_zeros: bool) -> Array:
    nan = jnp.full_like(operand, jnp.nan)
    return jnp.where(operand == 0, operand, nan) if keep_zeros else nan


def _transpose(cotangent: Array, _: Any, *, keep_zeros: bool) -> list[Array]:
    return [_multiply_by_nan_p.bind(cotangent, keep_zeros=True)]


_multiply_by_nan_p.def_impl(_multiply_by_nan)
_multiply_by_nan_p.def_abstract_eval(lambda operand, *, keep_zeros: operand)
mlir.register_lowering(_multiply_by_nan_p, mlir.lower_fun(_multiply_by_nan, False))
ad.deflinear2(_multiply_by_nan_p, _transpose)
batching.defvectorized(_multiply_by_nan_p)


def set_nan_unless(valid: Bool[Array, "..."], value: Array) -> Array:
    """`value` where `valid`, which spans its leading axes. Elsewhere it is NaN, and so is the
    derivative of anything that reads it.
    """
    valid = valid.reshape(valid.shape + (1,) * (value.ndim - valid.ndim))
    return jnp.where(valid, value, _multiply_by_nan_p.bind(value, keep_zeros=False))


@define_jvp(lambda _, __, tangents: tangents[1])
def replace_invalid(valid: Bool[Array, "..."], value: Array, substitute: Array) -> Array:
    """`jnp.where`, but with the tangent of `value` throughout, so a NaN cotangent gets through."""
    return jnp.where(valid, value, substitute)


def replace_nonfinite[Tree](tree: Tree) -> Tree:
    """`tree` with 0 for each NaN and inf, and with the same tangents."""

    def replace(leaf: Array) -> Array:
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            return leaf
        return replace_invalid(jnp.isfinite(leaf), leaf, jnp.zeros_like(leaf))

    return jax.tree.map(replace, tree)
