"""A `vmap` that processes its batch in chunks, so that intermediate arrays stay small."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from .chunks import concatenate_chunks, lower_by_platform
from .derivatives import compute_sparse_jvp
from .primitives import define_batching, get_operand_types
from .sharding import is_partitioned, lower_without_mesh, unify_varying_axes

Axes = tuple[int | None, ...]

_MIN_MAPPED_TO_SHARED = 16
"""The least ratio of a chunk's mapped entries to the shared ones, whose work it repeats."""

# `axes` are those of the outermost `vmap`. `function` includes any inner ones.
_chunked_p = Primitive("conjax_map_in_chunks")
_chunked_p.multiple_results = True


def map_in_chunks[Tree](function: Callable[..., Tree], *arguments: Any) -> Tree:
    """`function(*arguments)`, for pytrees of arrays. It must not close over traced values.

    An enclosing `vmap` is not chunked if it is differentiated, or if the first result is unbatched.
    """
    leaves, structure = jax.tree.flatten(unify_varying_axes(*arguments))
    # The rules trace this several times, and `jit` caches the trace.
    flat = jax.jit(lambda *leaves: function(*structure.unflatten(leaves)))
    results = _chunked_p.bind(
        *leaves, function=lambda *leaves: jax.tree.leaves(flat(*leaves)), axes=()
    )
    return jax.tree.structure(flat.eval_shape(*leaves)).unflatten(results)


def _call_unchunked(*operands: Any, function: Callable, axes: Axes) -> list[Array]:
    return (jax.vmap(function, axes) if axes else function)(*operands)


def _get_result_types(*types: ShapedArray, **parameters: Any) -> list:
    return jax.make_jaxpr(functools.partial(_call_unchunked, **parameters))(*types).out_avals


def _find_result_axes(function: Callable, operands: list[Array], axes: Axes) -> list[int | None]:
    """0 for each result that `vmap` batches, and None for the others."""
    flags = []
    probe = custom_vmap(lambda results: results)

    @probe.def_vmap
    def _(size: int, is_batched: list, results: list[Array]) -> tuple[list[Array], list[bool]]:
        flags.extend(is_batched[0])
        return results, is_batched[0]

    jax.eval_shape(jax.vmap(lambda *operands: probe(function(*operands)), axes), *operands)
    return [0 if is_batched else None for is_batched in flags]


def _batch(operands: list[Array], outer_axes: Axes, **parameters: Any) -> tuple[list, list]:
    inner = functools.partial(_call_unchunked, **parameters)
    axes = tuple(outer_axes)
    result_axes = _find_result_axes(inner, operands, axes)
    if result_axes[0] is None:
        return jax.vmap(inner, axes, result_axes)(*operands), result_axes
    return _chunked_p.bind(*operands, function=inner, axes=axes), [0] * len(result_axes)


def _differentiate(operands: tuple, tangents: tuple, **parameters: Any) -> tuple[list, list]:
    sparse = tuple(None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents)
    unchunked = functools.partial(_call_unchunked, **parameters)
    return compute_sparse_jvp(unchunked, tuple(operands), sparse)


def _lower(
    chunk_size: int, context: mlir.LoweringRuleContext, *operands, function: Callable, axes: Axes
):
    unchunked = functools.partial(_call_unchunked, function=function, axes=axes)
    # Slicing a batch that is partitioned over devices would gather it.
    if not axes or is_partitioned(context):
        return mlir.lower_fun(unchunked)(context, *operands)
    sizes = [like.size for like in get_operand_types(context)]
    mapped_size = sum(size for size, axis in zip(sizes, axes, strict=True) if axis is not None)
    max_size = max(chunk_size // 2, _MIN_MAPPED_TO_SHARED * (sum(sizes) - mapped_size))
    if mapped_size <= max_size:
        return mlir.lower_fun(unchunked)(context, *operands)
    model_count = context.avals_out[0].shape[0]

    def call_chunked(*arrays: Array) -> list[Array]:
        def compute_chunk(start: Array | int, size: int) -> list[Array]:
            def take(array: Array, axis: int | None) -> Array:
                if axis is None:
                    return array
                return lax.dynamic_slice_in_dim(
                    array, start, size, axis, allow_negative_indices=False
                )

            return unchunked(*map(take, arrays, axes))

        max_models = model_count * max_size // mapped_size
        return concatenate_chunks(compute_chunk, model_count, max_models)

    return lower_without_mesh(call_chunked, context, operands)


_chunked_p.def_impl(_call_unchunked)
_chunked_p.def_abstract_eval(_get_result_types)
ad.primitive_jvps[_chunked_p] = _differentiate
define_batching(_chunked_p, _batch)
lower_by_platform(_chunked_p, _lower)
