"""Triangular solves and the rank rule on a CPU, with one model in each lane."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from ..._transforms.chunks import divide_up
from .. import portable
from ..arithmetic import classify_column, compute_length, substitute
from ..emitter import Value
from . import target as targets
from .lanes import Lanes, as_column, unpack_lanes
from .launch import CpuEmitter, Kernel, launch_kernel

_MAX_TILE_COLUMNS = 32
_MAX_UNROLLED_COLUMNS = 12

_MAX_NARROW_COLUMNS = 32
"""LAPACK is faster with more columns, unless many roots each have one right-hand side."""


def solve_triangular(
    root: Float[Array, "*#models p p"], right: Float[Array, "*#models p k"], *, transpose: bool
) -> Float[Array, "*models p k"]:
    target = targets.get_host_target()
    p, k = right.shape[-2:]
    batch_shape = jnp.broadcast_shapes(root.shape[:-2], right.shape[:-2])
    if p > _MAX_NARROW_COLUMNS and (k > 1 or math.prod(root.shape[:-2]) < p):
        return portable.solve_triangular(root, right, transpose=transpose)
    tile_count = divide_up(k, _MAX_TILE_COLUMNS)
    width = divide_up(k, tile_count)
    return launch_kernel(
        Kernel(_emit_solve_triangular, (p, width, transpose), target),
        (root, right),
        jax.ShapeDtypeStruct((*batch_shape, p, k), jnp.result_type(root, right)),
        task_count=divide_up(math.prod(batch_shape) * tile_count, target.lane_count),
        task_cycles=p * (p + 8) * (width + 2),
    )


def _emit_solve_triangular(
    cpu: CpuEmitter, options: tuple[int, int, bool], task: Value, operands: Any, result: Any
) -> None:
    p, width, transpose = options
    *batch_shape, _, k = result.shape
    lanes = Lanes(cpu, task, (*batch_shape, (k + width - 1) // width), cpu.target.lane_count)
    roots = [operands[0].view(*model) for *model, _ in lanes.items]
    rights, results = (
        [
            x.view(*model).shift(0, lanes.get_tile_start(tile, width, k))
            for *model, tile in lanes.items
        ]
        for x in (operands[1], result)
    )
    root = lanes.load(lanes.allocate(p, p), roots)
    solutions = lanes.load(lanes.allocate(p, width), rights)
    iterate = range if p <= _MAX_UNROLLED_COLUMNS else cpu.loop
    for column in cpu.loop(0, width):
        substitute(root, solutions.T.view(column), p, iterate, transpose=transpose)
    lanes.store([solutions], [results])


def find_dependent_columns(
    root: Float[Array, "*#models p p"],
    removed: Float[Array, "*#models p"],
    candidates: Bool[Array, "*#models p"],
    *,
    tolerance: float,
) -> tuple[Bool[Array, "*models p"], Bool[Array, "*models p"]]:
    target = targets.get_host_target()
    *batch_shape, p = shape = jnp.broadcast_shapes(root.shape[:-1], removed.shape, candidates.shape)
    if p > portable.MAX_UNGUARDED_COLUMNS and math.prod(batch_shape) < p:
        return portable.find_dependent_columns(root, removed, candidates, tolerance=tolerance)
    result_type = jax.ShapeDtypeStruct(shape, bool)
    return launch_kernel(
        Kernel(_emit_find_dependent_columns, (p, tolerance), target),
        (root, removed, candidates),
        (result_type, result_type),
        task_count=divide_up(math.prod(batch_shape), target.lane_count),
        task_cycles=p * p * (p + 32) // 2,
    )


def _emit_find_dependent_columns(
    cpu: CpuEmitter, options: tuple[int, float], task: Value, operands: Any, results: Any
) -> None:
    p, tolerance = options
    lanes = Lanes(cpu, task, results[0].shape[:-1], cpu.target.lane_count)
    roots, removals, candidates, *outputs = (
        [tensor.view(*model) for model in lanes.items] for tensor in (*operands, *results)
    )
    candidate_lanes = cpu.allocate("i8", 1)
    candidate_lanes[0] = 0
    for j in cpu.loop(0, p):
        candidate_lanes[0] |= functools.reduce(operator.or_, (each[j] for each in candidates))
        for output in (*outputs[0], *outputs[1]):
            output[j] = 0

    with cpu.when(candidate_lanes[0] > 0):
        root = lanes.load(lanes.allocate(p, p), roots)
        lengths = lanes.load(lanes.allocate(p, 1), [as_column(x) for x in removals]).T.view(0)
        work = lanes.allocate(p)
        for j in cpu.loop(0, p):
            lengths[j] = compute_length(root, j, lengths[j])
            flags = classify_column(root, lengths.__getitem__, work, j, tolerance)
            for output, flag in zip(outputs, flags, strict=True):
                for vector, mask, bit in zip(output, candidates, unpack_lanes(flag), strict=True):
                    vector[j] = bit.cast("zext", "i8") & mask[j]
