"""Helpers that let code run unchanged on a mesh of devices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from .primitives import get_operand_types


def is_partitioned(context: mlir.LoweringRuleContext) -> bool:
    """Whether XLA will split this program over devices. Inside `shard_map` it is already split."""
    axis_context = context.module_context.axis_context
    return isinstance(axis_context, mlir.ShardingContext) and axis_context.num_devices > 1


def is_sharded_along(array: Array, axis: int) -> bool:
    return jax.typeof(array).sharding.spec[axis] is not None


def has_explicit_axes(*arrays: Array) -> bool:
    return any(jax.typeof(array).sharding.mesh.explicit_axes for array in arrays)


def lower_without_mesh(function: Callable, context: mlir.LoweringRuleContext, operands: Sequence):
    """Traces `function` on plain arrays, which it may slice and carry through loops freely."""
    plain = [ShapedArray(like.shape, like.dtype) for like in get_operand_types(context)]
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        return mlir.lower_fun(function)(context.replace(avals_in=plain), *operands)


def partition_over_models(
    function: Callable, context: mlir.LoweringRuleContext, batch_rank: int
) -> Callable:
    """Lets each device run `function` on its own models. XLA cannot partition a custom call.

    Operands and results have `batch_rank` leading axes over models, of length 1 where shared.
    Unless their types say otherwise, the first is taken to be partitioned over the whole mesh.
    """
    mesh = max(
        (like.sharding.mesh for like in get_operand_types(context)), key=lambda mesh: mesh.size
    )
    if mesh.empty or not batch_rank or not is_partitioned(context):
        return function
    result = context.avals_out[0]
    axes = list(result.sharding.spec)[:batch_rank]
    if not any(axes):
        if result.shape[0] % mesh.size:
            return function
        axes = [mesh.axis_names]

    def get_spec(like: ShapedArray) -> PartitionSpec:
        return PartitionSpec(
            *(a if n > 1 else None for a, n in zip(axes, like.shape, strict=False))
        )

    return jax.shard_map(
        function,
        mesh=AbstractMesh(
            mesh.axis_sizes, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names)
        ),
        in_specs=tuple(map(get_spec, get_operand_types(context))),
        out_specs=PartitionSpec(*axes),
        check_vma=False,
    )


def unify_varying_axes(*trees: Any) -> tuple:
    """Inside `shard_map`, marks all leaves as varying over the mesh axes that any varies over.

    A loop's carry and a primitive's operands need that. Elsewhere this does nothing.
    """
    axes = frozenset().union(*(jax.typeof(leaf).mat.varying for leaf in jax.tree.leaves(trees)))

    def vary(leaf: Array) -> Array:
        missing = tuple(axes - jax.typeof(leaf).mat.varying)
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(vary, trees)


def unify_sharding(tree: Any, axes: Sequence[int | None] | None = None) -> Any:
    """On a mesh with explicit axes, gives all leaves one sharding along these axes, or their first.

    `vmap` needs that of its arguments, but leaves its own constant results unsharded.
    """
    leaves, structure = jax.tree.flatten(tree)
    pairs = list(zip(leaves, axes or [0] * len(leaves), strict=True))
    mapped = [(jax.typeof(leaf).sharding, axis) for leaf, axis in pairs if axis is not None]
    sharded, sharded_axis = next(((x, axis) for x, axis in mapped if x.spec[axis]), (None, 0))
    if sharded is None:
        return tree

    def shard(leaf: Array, axis: int) -> Array:
        spec = list(jax.typeof(leaf).sharding.spec)
        spec[axis] = sharded.spec[sharded_axis]
        return jax.sharding.reshard(leaf, sharded.update(spec=PartitionSpec(*spec)))

    return structure.unflatten(leaf if axis is None else shard(leaf, axis) for leaf, axis in pairs)


def replicate_axes(tree: Any, axes: slice = slice(None)) -> Any:
    """On a mesh with explicit axes, gives each device the whole of these axes of each array."""

    def replicate(leaf: Array) -> Array:
        sharding = jax.typeof(leaf).sharding
        spec = list(sharding.spec)
        if not any(spec[axes]):
            return leaf
        spec[axes] = [None] * len(spec[axes])
        return jax.sharding.reshard(leaf, sharding.update(spec=PartitionSpec(*spec)))

    return jax.tree.map(lambda leaf: replicate(leaf) if isinstance(leaf, Array) else leaf, tree)


def replicate_indexed_axes(tree: Any, indices: tuple, batch_rank: int) -> Any:
    """Replicates the batch axes from the first that `indices` select from, as indexing requires."""
    indices = tuple(index for index in indices if index is not None)
    axis = 0
    for index in indices:
        if index is ...:
            axis += batch_rank - len(indices) + 1
        elif isinstance(index, slice) and index == slice(None):
            axis += 1
        else:
            return replicate_axes(tree, slice(axis, batch_rank))
    return tree


def reshard_like(like: Array, array: Array) -> Array:
    """Undoes `replicate_axes`."""
    sharding = jax.typeof(like).sharding
    return jax.sharding.reshard(array, sharding) if any(sharding.spec) else array


def map_shards(function: Callable, batch: Any) -> Any:
    """`function(batch)`, where the leading axis of every leaf runs over independent models.

    If that is sharded on an explicit mesh, each device takes its own, so loops may slice them.
    """
    batch = unify_sharding(batch)
    sharding = jax.typeof(jax.tree.leaves(batch)[0]).sharding
    if sharding.spec[0] is None:
        return function(batch)
    models = PartitionSpec(sharding.spec[0])
    return jax.shard_map(function, mesh=sharding.mesh, in_specs=models, out_specs=models)(batch)


def use_automatic_axes(function: Callable) -> Callable:
    """Leaves the sharding inside `function` to XLA, and gives every device all of its results."""

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        axes = jax.sharding.get_abstract_mesh().explicit_axes
        if not axes:
            return function(*arguments)
        return jax.sharding.auto_axes(function, axes=axes, out_sharding=PartitionSpec())(*arguments)

    return run
