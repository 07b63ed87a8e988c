"""The gradient's pass over the rows on a CPU, with one range of a model's rows in each lane."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..._transforms.chunks import divide_up
from ..arithmetic import combine_basis_row
from ..emitter import Value
from . import target as targets
from .lanes import Lanes
from .launch import CpuEmitter, Kernel, launch_kernel

_MAX_TILE_ROWS = 64


def combine_basis_columns(*operands: Array) -> Float[Array, "*models n m"]:
    target = targets.get_host_target()
    X, *_, weights = operands
    n, p = X.shape[-2:]
    width = weights.shape[-1]
    batch_shape = jnp.broadcast_shapes(*(each.shape[:-2] for each in operands))
    tile_count = divide_up(n, _MAX_TILE_ROWS)
    height = divide_up(n, tile_count)
    return launch_kernel(
        Kernel(_emit_combine_basis_columns, (height, p, width), target),
        operands,
        jax.ShapeDtypeStruct((*batch_shape, n, width), X.dtype),
        task_count=divide_up(math.prod(batch_shape) * tile_count, target.lane_count),
        task_cycles=height * (p + 4) * (p + width),
    )


def _emit_combine_basis_columns(
    cpu: CpuEmitter, options: tuple[int, int, int], task: Value, operands: Any, result: Any
) -> None:
    height, p, width = options
    *batch_shape, n, _ = result.shape
    lanes = Lanes(cpu, task, (*batch_shape, (n + height - 1) // height), cpu.target.lane_count)
    items = [(model, lanes.get_tile_start(tile, height, n)) for *model, tile in lanes.items]
    Xs, ys, results = (
        [tensor.view(*model).shift(first_row) for model, first_row in items]
        for tensor in (*operands[:2], result)
    )
    X = lanes.load(lanes.allocate(height, p), Xs)
    y = lanes.load(lanes.allocate(height, 1), ys)
    matrices = [
        lanes.load(lanes.allocate(*shape), [tensor.view(*model) for model, _ in items])
        for tensor, shape in zip(
            operands[2:], [(p, p), (p, 1), (p, width), (1, width)], strict=True
        )
    ]
    products = lanes.allocate(height, width)
    for row in cpu.loop(0, height):
        combine_basis_row(X.view(row), y.view(row), matrices, products.view(row))
    lanes.store([products], [results])
