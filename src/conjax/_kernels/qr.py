"""The primitive that adds rows to a triangular factor. Every fit goes through it.

Its operands have one leading axis over models. It sees a whole `vmap` batch, so it factors a
design that models share only once.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import batching, partial_eval

from .._transforms.primitives import define_batching
from .compensated import Compensated
from .lowering import bind_primitive, define_primitive, get_result_type
from .operands import CompensatedFactor, Rows, get_update_shapes

_FACTOR_LEAF_COUNT = len(CompensatedFactor._fields) * len(Compensated._fields)


def update_qr(factor: CompensatedFactor, rows: Rows) -> CompensatedFactor:
    """The triangle of one model's `factor` and `rows` together, by Householder QR in float64.

    A `factor` with one response stands for each response of `rows`.
    """
    if not rows.X.size:
        return factor
    operands = jax.tree.map(lambda leaf: leaf[None], (factor, rows))
    return jax.tree.map(lambda leaf: leaf[0], update_models(*operands))


def reduce_rows(rows: Rows) -> Rows:
    """p + 1 rows with the Gram matrix of each model's `rows`, products of responses aside."""
    reduced = update_models(CompensatedFactor.create_empty(rows.X.shape[-1], rows.Y.dtype), rows)
    X = jnp.pad(reduced.root.value, ((0, 0), (0, 1), (0, 0)))
    return Rows(
        X, jnp.concatenate([reduced.projection.value, jnp.sqrt(reduced.residual.value)], axis=1)
    )


def update_models(factor: CompensatedFactor, rows: Rows) -> CompensatedFactor:
    """`update_qr` for arrays with a leading axis over models."""
    return unflatten_factor(bind_primitive(update_qr_p, *jax.tree.leaves((factor, rows))))


def unflatten_factor(leaves: Sequence[Any]) -> CompensatedFactor:
    return CompensatedFactor._make(map(Compensated, leaves[::2], leaves[1::2]))


def unflatten_operands(leaves: Sequence[Any]) -> tuple[CompensatedFactor, Rows]:
    return unflatten_factor(leaves[:_FACTOR_LEAF_COUNT]), Rows(*leaves[_FACTOR_LEAF_COUNT:])


def _get_result_types(*types: ShapedArray, **_: bool) -> list[ShapedArray]:
    factor, rows = unflatten_operands(types)
    dtype = factor.root.value.dtype
    shapes = get_update_shapes(rows)
    return [
        get_result_type(types, 1, shape, dtype) for shape in shapes for _ in Compensated._fields
    ]


def _call_backend(backend: Any, *leaves: Array, needs_root_error: bool = True) -> CompensatedFactor:
    result = backend.update_qr(*unflatten_operands(leaves), needs_root_error=needs_root_error)
    return (
        result
        if needs_root_error
        else result._replace(root=Compensated.from_value(result.root.value))
    )


def _eliminate_dead_code(is_used: list[bool], *arguments: Any) -> tuple[list[bool], Any]:
    """A fit that is only read does not need the error of R, which is half of its memory."""
    # JAX 0.11 passes the equation alone, and JAX 0.12 another argument before it.
    equation = arguments[-1]
    options = {"needs_root_error": unflatten_factor(is_used).root.error}
    is_live = any(is_used)
    return [is_live] * len(equation.invars), equation.replace(params=options) if is_live else None


def batch_update(leaves: list[Array], axes: list[int | None], **_: bool) -> tuple[list, list]:
    """The rule for `vmap`."""
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    operands = unflatten_operands(leaves)
    factor_axes, row_axes = operand_axes = unflatten_operands(axes)
    if size and row_axes.X is None and row_axes.scale is None:
        if factor_axes.root == (None, None):
            return _batch_as_responses(operands, operand_axes, size)
        n, p = operands[1].X.shape[1:]
        if n > p + 1:
            # The design is shared, so its rows are reduced before they meet each prior.
            update = jax.vmap(lambda x, y: update_models(x, reduce_rows(y)), operand_axes)
            return jax.tree.leaves(update(*operands)), [0] * _FACTOR_LEAF_COUNT
    results = _batch_as_models(leaves, axes, size)
    return results, [0] * len(results)


def _batch_as_responses(operands: tuple, axes: tuple, size: int) -> tuple[list[Array], list]:
    """Only responses differ, so they are concatenated."""
    factor, rows = operands
    factor_axes, row_axes = axes
    k = batching.bdim_at_front(rows.Y, row_axes.Y, 1).shape[-1]

    def join_responses(leaf: Array, axis: int | None) -> Array:
        leaf = batching.bdim_at_front(leaf, axis, size)
        leaf = jnp.moveaxis(jnp.broadcast_to(leaf, (*leaf.shape[:-1], k)), 0, -2)
        return leaf.reshape(*leaf.shape[:-2], size * k)

    # One response that all models share needs no copy for each.
    def join_number(number: Compensated, axes: tuple) -> Compensated:
        is_shared = axes == (None, None) and number.value.shape[-1] == 1
        return number if is_shared else Compensated(*map(join_responses, number, axes))

    factor = CompensatedFactor(factor.root, *map(join_number, factor[1:], factor_axes[1:]))
    result = update_models(factor, rows._replace(Y=join_responses(rows.Y, row_axes.Y)))
    split = [leaf.reshape(*leaf.shape[:-1], size, k) for leaf in jax.tree.leaves(result[1:])]
    return [*result.root, *split], [None, None, *(leaf.ndim - 2 for leaf in split)]


def _batch_as_models(leaves: list[Array], axes: list[int | None], size: int) -> list[Array]:
    leaves = [batching.bdim_at_front(x, axis, 1) for x, axis in zip(leaves, axes, strict=True)]
    (model_count,) = jnp.broadcast_shapes(*(leaf.shape[1:2] for leaf in leaves))

    def flatten(leaf: Array) -> Array:
        shape = leaf.shape[2:]
        if leaf.shape[:2] == (1, 1):
            return leaf[0]
        leaf = jnp.broadcast_to(leaf, (size, model_count, *shape))
        return leaf.reshape(size * model_count, *shape)

    results = update_qr_p.bind(*map(flatten, leaves))
    return [leaf.reshape(size, model_count, *leaf.shape[1:]) for leaf in results]


update_qr_p = define_primitive("update_qr", _get_result_types, _call_backend)
partial_eval.dce_rules[update_qr_p] = _eliminate_dead_code
define_batching(update_qr_p, batch_update)
