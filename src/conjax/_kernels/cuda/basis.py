"""The gradient's pass over the rows on a GPU, with one thread for each row."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..._transforms.chunks import divide_up
from ..arithmetic import combine_basis_row
from ..emitter import unravel_index
from .launch import WARP_SIZE, CudaEmitter, Kernel, launch_kernel

_BLOCK_SIZE = 4 * WARP_SIZE


def combine_basis_columns(*operands: Array) -> Float[Array, "*models n m"]:
    X, *_, weights = operands
    shape = *jnp.broadcast_shapes(*(each.shape[:-2] for each in operands)), X.shape[-2]
    block_count = divide_up(math.prod(shape), _BLOCK_SIZE)
    kernel = Kernel(_emit_combine_basis_columns, None, block_count, _BLOCK_SIZE)
    return launch_kernel(
        kernel, operands, jax.ShapeDtypeStruct((*shape, weights.shape[-1]), X.dtype)
    )


def _emit_combine_basis_columns(gpu: CudaEmitter, _: None, operands: Any, result: Any) -> None:
    index = gpu.get_global_index()
    *model, row = unravel_index(index, result.shape[:-1])
    X, y, *matrices = (tensor.view(*model) for tensor in operands)
    with gpu.when(index < math.prod(result.shape[:-1])):
        combine_basis_row(X.view(row), y.view(row), matrices, result.view(*model, row))
