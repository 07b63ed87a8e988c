"""Triangular solves and the rank rule on a GPU, with one thread for each solution vector."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from ..._transforms.chunks import divide_up
from .. import portable
from ..arithmetic import classify_column, compute_length, substitute
from ..emitter import FLOAT64, Tensor, Value, unravel_index
from .launch import MAX_SHARED_NUMBERS, WARP_SIZE, CudaEmitter, Kernel, launch_kernel
from .tiling import MAX_COLUMNS

_MAX_UNROLLED_COLUMNS = 32
"""A longer solution does not stay in registers, and cuBLAS solves for it."""


def solve_triangular(
    root: Float[Array, "*#models p p"], right: Float[Array, "*#models p k"], *, transpose: bool
) -> Float[Array, "*models p k"]:
    p, k = right.shape[-2:]
    if p > _MAX_UNROLLED_COLUMNS:
        return portable.solve_triangular(root, right, transpose=transpose)
    batch_shape = jnp.broadcast_shapes(root.shape[:-2], right.shape[:-2])
    block_count = divide_up(math.prod(batch_shape) * k, 2 * WARP_SIZE)
    kernel = Kernel(_emit_solve_triangular, transpose, block_count, 2 * WARP_SIZE)
    result_type = jax.ShapeDtypeStruct((*batch_shape, p, k), jnp.result_type(root, right))
    return launch_kernel(kernel, (root, right), result_type)


def _emit_solve_triangular(gpu: CudaEmitter, transpose: bool, operands: Any, result: Any) -> None:
    *batch_shape, p, k = result.shape
    index = gpu.get_global_index()
    *model, column = unravel_index(index, (*batch_shape, k))
    root, right, result = (tensor.view(*model) for tensor in (*operands, result))
    solution = gpu.allocate(FLOAT64, p)
    with gpu.when(index < math.prod(batch_shape) * k):
        for i in range(p):
            solution[i] = right[i, column]
        substitute(root, solution, p, range, transpose=transpose)
        for i in range(p):
            result[i, column] = solution[i]


def find_dependent_columns(
    root: Float[Array, "*#models p p"],
    removed: Float[Array, "*#models p"],
    candidates: Bool[Array, "*#models p"],
    *,
    tolerance: float,
) -> tuple[Bool[Array, "*models p"], Bool[Array, "*models p"]]:
    shape = jnp.broadcast_shapes(root.shape[:-1], removed.shape, candidates.shape)
    if shape[-1] > MAX_COLUMNS:
        return portable.find_dependent_columns(root, removed, candidates, tolerance=tolerance)
    block_size = min(4 * WARP_SIZE, MAX_SHARED_NUMBERS // shape[-1])
    block_count = divide_up(math.prod(shape), block_size)
    kernel = Kernel(_emit_find_dependent_columns, tolerance, block_count, block_size)
    result_type = jax.ShapeDtypeStruct(shape, bool)
    return launch_kernel(kernel, (root, removed, candidates), (result_type, result_type))


def _emit_find_dependent_columns(
    gpu: CudaEmitter, tolerance: float, operands: Any, results: tuple[Tensor, Tensor]
) -> None:
    shape: Any = results[0].shape
    index = gpu.get_global_index()
    *model, j = unravel_index(index, shape)
    root, removed, candidates = (tensor.view(*model) for tensor in operands)
    work = gpu.allocate_shared(shape[-1], gpu.block_size).T.view(gpu.thread_index)

    def get_length(column: Value) -> Value:
        return compute_length(root, column, removed[column])

    with gpu.when(index < math.prod(shape)):
        for result in results:
            result[*model, j] = 0
        with gpu.when(candidates[j] > 0):
            flags = classify_column(root, get_length, work, j, tolerance)
            for result, flag in zip(results, flags, strict=True):
                result[*model, j] = flag.cast("zext", result.element_type)
