"""What all primitives share: result types, and the choice of a lowering by platform.

Operands have `batch_rank` leading axes over models, by default one. Such an axis has length 1 in
an operand that the models along it share.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from .._transforms.sharding import lower_without_mesh, partition_over_models, unify_varying_axes
from . import cpu, cuda, portable

CUDA_VARIABLE = "CONJAX_CUDA_KERNELS"
"""The environment variable that enables the CUDA kernels, whose tests have not run on a card."""


def define_primitive(
    name: str, get_result_types: Callable[..., list[ShapedArray]], call: Callable[..., Any]
) -> Primitive:
    """A primitive whose lowering is `call(backend, *operands, **parameters)`.

    `backend` is the module of kernels for the platform. The call is traced at lowering time,
    when the platform is known and float64 can be enabled for it alone.
    """
    primitive = Primitive(f"conjax_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(get_result_types)

    @primitive.def_impl
    def run(*operands: Any, **parameters: Any) -> Any:
        with jax.disable_jit(False):
            return jax.jit(primitive.bind, static_argnames=tuple(parameters))(
                *operands, **parameters
            )

    def lower(
        backend: Any, context: mlir.LoweringRuleContext, *operands, batch_rank=1, **parameters
    ):
        # `jax.export` refuses custom calls that it does not know.
        if context.module_context.lowering_parameters.for_export:
            backend = portable
        if backend is cuda and os.environ.get(CUDA_VARIABLE) != "1":
            backend = portable

        def compute(*arrays: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(call(backend, *arrays, **parameters))

        def get_empty_results(*_: jax.Array) -> list[jax.Array]:
            return [jnp.zeros(like.shape, like.dtype) for like in context.avals_out]

        is_empty = any(length == 0 for length in context.avals_out[0].shape)
        function = (
            get_empty_results if is_empty else partition_over_models(compute, context, batch_rank)
        )
        # An export for several platforms passes their index, which JAX takes for a default integer.
        index_type = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
        indices = [stablehlo.convert(index_type, index) for index in context.dim_var_values]
        context = context.replace(dim_var_values=indices)
        with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
            return lower_without_mesh(function, context, operands)

    mlir.register_lowering(primitive, functools.partial(lower, portable))
    mlir.register_lowering(primitive, functools.partial(lower, cpu), platform="cpu")
    mlir.register_lowering(primitive, functools.partial(lower, cuda), platform="cuda")
    return primitive


def bind_primitive(primitive: Primitive, *operands: jax.Array, **parameters: Any) -> Any:
    return primitive.bind(*unify_varying_axes(*operands), **parameters)


def get_result_type(
    operands: Sequence[ShapedArray], batch_rank: int, shape: tuple[int, ...], dtype: DTypeLike
) -> ShapedArray:
    """The type with `shape` for each model, whose batch axes are sharded as the operands' are."""
    batch_shape = jnp.broadcast_shapes(*(like.shape[:batch_rank] for like in operands))
    axes = [
        next((like.sharding.spec[axis] for like in operands if like.sharding.spec[axis]), None)
        for axis in range(batch_rank)
    ]
    # Inside `shard_map`, every operand already varies over the same mesh axes.
    like = max(operands, key=lambda like: like.sharding.mesh.size)
    sharding = like.sharding.update(spec=PartitionSpec(*axes, *[None] * len(shape)))
    return like.update(shape=batch_shape + shape, dtype=dtype, weak_type=False, sharding=sharding)


def add_batch_axis(
    primitive: Primitive,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    batch_rank: int,
    **parameters: Any,
) -> tuple[list[jax.Array], list[int]]:
    """A rule for `vmap` that copies no shared operand."""
    operands = [batching.bdim_at_front(x, axis, 1) for x, axis in zip(operands, axes, strict=True)]
    results = primitive.bind(*operands, batch_rank=batch_rank + 1, **parameters)
    return results, [0] * len(results)
