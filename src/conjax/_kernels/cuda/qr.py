"""`update_qr` on a GPU: one launch, after one for each level of a tree over the rows."""

from collections.abc import Callable
from typing import Any

import jax

from ..._transforms.chunks import divide_up
from .. import portable
from ..arithmetic import add_increment
from ..emitter import Value
from ..operands import CompensatedFactor, Rows, count_models, get_segment_types, get_update_types
from .launch import CudaEmitter, Kernel, launch_kernel
from .team import Pair, Team
from .tiling import Tiling, choose_tiling, prefers_library


def update_qr(
    factor: CompensatedFactor, rows: Rows, *, needs_root_error: bool = True
) -> CompensatedFactor:
    _, n, p = rows.X.shape
    k = rows.Y.shape[2]
    model_count = count_models((factor, rows))
    if prefers_library(model_count, n, p):
        return portable.update_qr(factor, rows)
    tiling = choose_tiling(model_count, n, p, k)
    if tiling.segment_count > 1:
        result_types = get_segment_types(rows, tiling.segment_count)
        triangles = _launch_teams(_emit_reduce_segments, tiling, None, rows, result_types)
        return update_qr(factor, triangles, needs_root_error=needs_root_error)
    result_types = get_update_types(factor, rows, needs_root_error)
    return _launch_teams(_emit_update_qr, tiling, factor, rows, result_types)


def _launch_teams(
    emit: Callable, tiling: Tiling, factor: CompensatedFactor | None, rows: Rows, result_types: Any
) -> Any:
    p, k = rows.X.shape[2], rows.Y.shape[2]
    tile_count = divide_up(k, tiling.team_responses)
    team_count = count_models(result_types) * tiling.segment_count * tile_count
    block_count = divide_up(team_count, tiling.teams_per_block)
    scratch_shape = block_count * tiling.teams_per_block, p, p + tiling.team_responses
    scratch = None if tiling.fits_shared_memory(p) else jax.ShapeDtypeStruct(scratch_shape, "f8")
    kernel = Kernel(emit, tiling, block_count, tiling.block_size)
    return launch_kernel(kernel, (factor, rows), (result_types, scratch))[0]


def _emit_update_qr(gpu: CudaEmitter, tiling: Tiling, operands: Any, results: Any) -> None:
    (factor, rows), (result, scratch) = operands, results
    team = Team(gpu, tiling, count_models(result), rows, scratch)
    parts = list(zip((False, True), factor[:2], result[:2], strict=True))
    for is_response, (_, error), _ in parts:
        for row, column, increment in team.iterate_entries(is_response):
            increment[()] = error[team.model, row, column]

    def store_sum(pair: Any, index: tuple, value: Value, increment: Value) -> None:
        sums = add_increment(value, increment, result.root.value.element_type)
        for tensor, part in zip(filter(None, pair), sums, strict=False):
            tensor[index] = part

    triangle = Pair(factor.root.value.view(team.model), factor.projection.value.view(team.model))
    for response, squares in team.add_rows(triangle):
        index = team.model, 0, response
        store_sum(
            result.residual,
            index,
            factor.residual.value[index],
            factor.residual.error[index] + squares,
        )

    for is_response, (old, _), pair in parts:
        for row, column, increment in team.iterate_results(is_response):
            index = team.model, row, column
            store_sum(pair, index, old[index], increment)


def _emit_reduce_segments(gpu: CudaEmitter, tiling: Tiling, operands: Any, results: Any) -> None:
    (_, rows), (triangles, scratch) = operands, results
    team = Team(gpu, tiling, count_models(triangles), rows, scratch)
    X, Y = (part.view(team.model).shift(team.segment * (team.p + 1)) for part in triangles[:2])
    for is_response in (False, True):
        for _, _, increment in team.iterate_entries(is_response):
            increment[()] = 0

    for response, squares in team.add_rows(None):
        Y[team.p, response] = gpu.sqrt(squares)

    for row, column, increment in team.iterate_results(is_response=True):
        Y[row, column] = increment
    for row, column, increment in team.iterate_results(is_response=False):
        X[row, column] = increment
        with gpu.when(row.equals(0)):
            X[team.p, column] = 0
