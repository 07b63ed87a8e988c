"""The primitives that read a triangular factor."""

import functools

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jaxtyping import Bool, Float

from .._transforms.primitives import define_batching
from .lowering import add_batch_axis, bind_primitive, define_primitive, get_result_type


def solve_triangular(
    root: Float[Array, "p p"], right: Float[Array, "p k"], *, transpose: bool
) -> Float[Array, "p k"]:
    """R⁻¹B, or R⁻ᵀB with `transpose`."""
    (solution,) = bind_primitive(_solve_p, root, right, batch_rank=0, transpose=transpose)
    return solution


def find_dependent_columns(
    root: Float[Array, "p p"],
    removed: Float[Array, " p"],
    candidates: Bool[Array, " p"],
    *,
    tolerance: float,
) -> tuple[Bool[Array, " p"], Bool[Array, " p"]]:
    """The `candidates` that depend on earlier columns, and those of them whose row of R is not 0.

    Scale column j of R so that its length, together with `removed[j]`, is 1. Column j of the
    inverse is then the combination of columns that leaves pivot j, divided by that pivot. Column j
    is dependent if its pivot is 0, or the norm of that combination is not below 1 / `tolerance`.
    This also finds a short column that is the difference of two long ones. A kernel skips the
    models that have no candidate.
    """
    is_dependent, has_entries = bind_primitive(
        _dependent_p, root, removed, candidates, batch_rank=0, tolerance=tolerance
    )
    return is_dependent, has_entries


def _get_solve_types(
    root: ShapedArray, right: ShapedArray, *, batch_rank: int, transpose: bool
) -> list[ShapedArray]:
    dtype = jnp.result_type(root.dtype, right.dtype)
    return [get_result_type((root, right), batch_rank, right.shape[batch_rank:], dtype)]


def _get_dependent_types(
    *types: ShapedArray, batch_rank: int, tolerance: float
) -> list[ShapedArray]:
    return 2 * [get_result_type(types, batch_rank, types[0].shape[-1:], jnp.dtype(bool))]


_solve_p = define_primitive(
    "solve_triangular",
    _get_solve_types,
    lambda backend, *operands, **options: backend.solve_triangular(*operands, **options),
)
_dependent_p = define_primitive(
    "find_dependent_columns",
    _get_dependent_types,
    lambda backend, *operands, **options: backend.find_dependent_columns(*operands, **options),
)
for _primitive in (_solve_p, _dependent_p):
    define_batching(_primitive, functools.partial(add_batch_axis, _primitive))
