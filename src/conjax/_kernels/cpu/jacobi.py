"""Jacobi rotations on a CPU, with one model in each lane."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..._transforms.chunks import divide_up
from ..arithmetic import FINAL_OVERLAP, MAX_SWEEPS, compute_rotation
from ..emitter import Tensor, Value
from . import target as targets
from .lanes import Lanes
from .launch import CpuEmitter, Kernel, launch_kernel


def rotate_until_orthogonal(
    rows: Float[Array, "*#models p m"], overlap: Float[Array, "*#models 1 1"]
) -> tuple[Float[Array, "*models p m"], Float[Array, "*models 1 1"]]:
    target = targets.get_host_target()
    p, m = rows.shape[-2:]
    batch_shape = jnp.broadcast_shapes(rows.shape[:-2], overlap.shape[:-2])
    lane_count = target.lane_count if math.prod(batch_shape) > 1 else 1
    return launch_kernel(
        Kernel(_emit_rotations, (p, m, lane_count, rows.dtype), target),
        (rows, overlap),
        tuple(jax.ShapeDtypeStruct(batch_shape + x.shape[-2:], x.dtype) for x in (rows, overlap)),
        task_count=divide_up(math.prod(batch_shape), lane_count),
        task_cycles=8 * p * p * (m + 16),
    )


def _emit_rotations(
    cpu: CpuEmitter, options: Any, task: Value, operands: Any, results: Any
) -> None:
    p, m, lane_count, dtype = options
    lanes = Lanes(cpu, task, results[0].shape[:-2], lane_count)
    rows, overlap = (
        lanes.load(lanes.allocate(*shape), [tensor.view(*model) for model in lanes.items])
        for tensor, shape in zip(operands, [(p, m), (1, 1)], strict=True)
    )
    sums = cpu.allocate(rows.element_type, 3)

    def rotate_pair(top: Tensor, bottom: Tensor) -> None:
        for index in range(3):
            sums[index] = 0
        for j in cpu.loop(0, p):
            for index, term in enumerate([top[j] ** 2, bottom[j] ** 2, top[j] * bottom[j]]):
                sums[index] += term
        cosine, sine, pair_overlap = compute_rotation(cpu, sums[0], sums[1], sums[2], dtype)
        overlap[0, 0] = cpu.maximum(overlap[0, 0], pair_overlap)
        for j in cpu.loop(0, m):
            top[j], bottom[j] = (
                cosine * top[j] - sine * bottom[j],
                sine * top[j] + cosine * bottom[j],
            )

    for _ in cpu.loop(0, MAX_SWEEPS):
        with cpu.when(cpu.reduce_any(overlap[0, 0] > FINAL_OVERLAP)):
            overlap[0, 0] = 0
            # Pairs with one sum of indices share no row, so the CPU overlaps their latencies.
            for index_sum in cpu.loop(1, 2 * p - 2):
                for i in cpu.loop(cpu.maximum(index_sum - (p - 1), 0), (index_sum + 1) // 2):
                    rotate_pair(rows.view(i), rows.view(index_sum - i))
    for matrix, tensor in zip((rows, overlap), results, strict=True):
        lanes.store([matrix], [[tensor.view(*model) for model in lanes.items]])
