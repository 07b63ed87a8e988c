"""The primitives for a derivative's pass over the rows, each the transpose of the other.

V = X·inverse and r = y − V·offset are one model's rows in the basis of its factor. A kernel
computes each row of them in registers, so they are never stored. NaN and inf in X and y count as
0, which keeps them out of the gradients of other models.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad, batching
from jaxtyping import Float

from .._transforms.primitives import define_batching
from .._transforms.sharding import unify_sharding
from . import portable
from .lowering import add_batch_axis, bind_primitive, define_primitive, get_result_type

MAX_BASIS_COLUMNS = 32
"""With more columns, library products are faster."""

_BASIS_OPERAND_COUNT = 4
"""X, y, inverse and offset. The primitives are linear in the operands after these."""


def project_on_basis(
    X: Float[Array, "n p"],
    y: Float[Array, "n 1"],
    inverse: Float[Array, "p p"],
    offset: Float[Array, "p 1"],
    tangent: Float[Array, "n m"],
) -> list[Array]:
    """Vᵀ·tangent and rᵀ·tangent, for an upper triangular `inverse`."""
    return bind_primitive(_project_p, X, y, inverse, offset, tangent, batch_rank=0)


def _get_projection_types(*types: ShapedArray, batch_rank: int) -> list[ShapedArray]:
    X, *_, tangent = types
    shapes = [(height, tangent.shape[-1]) for height in (X.shape[-1], 1)]
    return [get_result_type(types, batch_rank, shape, X.dtype) for shape in shapes]


def _get_combination_types(*types: ShapedArray, batch_rank: int) -> list[ShapedArray]:
    X, *_, weights = types
    return [get_result_type(types, batch_rank, (X.shape[-2], weights.shape[-1]), X.dtype)]


def _differentiate(reference: Callable, operands: tuple, tangents: tuple, batch_rank: int) -> tuple:
    """Higher derivatives are those of the portable form."""
    indices = [index for index, dx in enumerate(tangents) if not isinstance(dx, ad.Zero)]

    def compute(*varied: Array) -> list[Array]:
        arrays = dict(enumerate(operands)) | dict(zip(indices, varied, strict=True))
        return jax.tree.leaves(reference(*arrays.values()))

    return jax.jvp(compute, [operands[i] for i in indices], [tangents[i] for i in indices])


def _transpose(other: Any, cotangents: list, X, y, inverse, offset, *_, batch_rank: int) -> list:
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    return [None] * _BASIS_OPERAND_COUNT + other.bind(
        X, y, inverse, offset, *cotangents, batch_rank=batch_rank
    )


def _batch(
    primitive: Any, reference: Callable, operands: list, axes: list, batch_rank: int
) -> tuple:
    X_axis, _, inverse_axis, _, *linear_axes = axes
    if X_axis is None and inverse_axis is None:
        # Library products reuse a shared V. Its projection of a shared tangent stays shared.
        is_shared = primitive is _project_p and linear_axes == [None]
        result_axes = [None if is_shared else 0, 0] if primitive is _project_p else [0]
        batched = jax.vmap(lambda *x: jax.tree.leaves(reference(*x)), tuple(axes), result_axes)
        return batched(*operands), result_axes
    # A transpose has the shapes of the linear operands, so each must have the batch axis.
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    linear = zip(operands[_BASIS_OPERAND_COUNT:], linear_axes, strict=True)
    operands = [
        *operands[:_BASIS_OPERAND_COUNT],
        *(batching.bdim_at_front(*x, size) for x in linear),
    ]
    axes = [*axes[:_BASIS_OPERAND_COUNT], *[0] * len(linear_axes)]
    return add_batch_axis(primitive, unify_sharding(operands, axes), axes, batch_rank=batch_rank)


_project_p = define_primitive(
    "project_on_basis",
    _get_projection_types,
    lambda _, *operands: portable.project_on_basis(*operands),
)
_combine_p = define_primitive(
    "combine_basis_columns",
    _get_combination_types,
    lambda backend, *operands: backend.combine_basis_columns(*operands),
)
for _primitive, _other, _reference in [
    (_project_p, _combine_p, portable.project_on_basis),
    (_combine_p, _project_p, portable.combine_basis_columns),
]:
    ad.primitive_jvps[_primitive] = functools.partial(_differentiate, _reference)
    ad.primitive_transposes[_primitive] = functools.partial(_transpose, _other)
    define_batching(_primitive, functools.partial(_batch, _primitive, _reference))
