"""`update_qr` on a CPU. Few models are split by rows, and the triangles are merged."""

import functools
from collections.abc import Callable
from typing import Any

from ..._transforms.chunks import divide_up
from .. import portable
from ..arithmetic import add_increment
from ..emitter import Value
from ..operands import CompensatedFactor, Rows, count_models, get_segment_types, get_update_types
from . import target as targets
from .lanes import slice_matrix
from .launch import CpuEmitter, Kernel, launch_kernel
from .panels import MAX_PANEL_ROWS, PanelTask
from .streaming import Blocking, Task

_ARE_RESPONSES = False, True, True
"""For each field of a `CompensatedFactor`, whether its columns are responses."""

_MAX_LANE_NUMBERS = 3840
"""The entries of a block with one item in each lane. More do not fit the L1 cache."""

_MAX_INLINE_COLUMNS = 16
_MIN_TILE_COLUMNS = 256
_MIN_SEGMENT_ROWS = 512

_TARGET_ITEM_COUNT = 128
"""Enough for the lanes and threads of a large CPU. Results do not depend on the actual threads."""


def update_qr(
    factor: CompensatedFactor, rows: Rows, *, needs_root_error: bool = True
) -> CompensatedFactor:
    _, n, p = rows.X.shape
    k = rows.Y.shape[2]
    if count_models((factor, rows)) == n == 1 and p + k <= _MAX_INLINE_COLUMNS:
        # XLA compiles a `lax.scan` of these into one function, which FFI calls would prevent.
        return portable.rotate_row(factor, rows)
    item_count = count_models((factor, rows)) * _count_tiles(p, k)
    # A segment leaves p + 1 rows for the next call, which it must far outnumber.
    max_segments = n // max(_MIN_SEGMENT_ROWS, 8 * (p + 1))
    segment_count = max(min(_TARGET_ITEM_COUNT // item_count, max_segments), 1)
    # A power of two divides evenly over lanes and threads.
    segment_count = 2 ** (segment_count.bit_length() - 1)
    if segment_count > 1:
        result_types = get_segment_types(rows, segment_count)
        triangles = _launch_tasks(_emit_reduce_segments, None, rows, result_types, segment_count)
        return update_qr(factor, triangles, needs_root_error=needs_root_error)
    result_types = get_update_types(factor, rows, needs_root_error)
    return _launch_tasks(_emit_update_qr, factor, rows, result_types, 1)


def _count_tiles(p: int, k: int) -> int:
    """Each tile of responses factors X again, so they must outnumber its columns."""
    return divide_up(k, max(_MIN_TILE_COLUMNS - p, 4 * p))


def _launch_tasks(
    emit: Callable,
    factor: CompensatedFactor | None,
    rows: Rows,
    result_types: Any,
    segment_count: int,
) -> Any:
    target = targets.get_host_target()
    _, n, p = rows.X.shape
    k = rows.Y.shape[2]
    tile_count = _count_tiles(p, k)
    item_count = count_models(result_types) * segment_count * tile_count
    segment_rows = divide_up(n, segment_count)
    fits_cache = (p + k) * target.max_block_rows * target.lane_count <= _MAX_LANE_NUMBERS
    lane_count = target.lane_count if fits_cache and 2 * item_count >= target.lane_count else 1
    max_block_rows = target.max_block_rows if lane_count > 1 else MAX_PANEL_ROWS
    block_rows = divide_up(segment_rows, divide_up(segment_rows, max_block_rows))
    blocking = Blocking(lane_count, p, divide_up(k, tile_count), block_rows)
    numbers = (segment_rows + 8) * (p + 8) * (p + 2 * blocking.response_count) * lane_count
    return launch_kernel(
        Kernel(emit, blocking, target),
        (factor, rows),
        result_types,
        task_count=divide_up(item_count, lane_count),
        task_cycles=divide_up(numbers, 2 * target.lane_count),
    )


def _create_task(cpu: CpuEmitter, blocking: Blocking, *arguments: Any) -> Task:
    fits_registers = blocking.block_rows <= cpu.target.max_block_rows
    return (Task if fits_registers else PanelTask)(cpu, blocking, *arguments)


def _emit_update_qr(
    cpu: CpuEmitter, blocking: Blocking, index: Value, operands: Any, result: Any
) -> None:
    factor, rows = operands
    task = _create_task(cpu, blocking, index, (result.root.value.shape[0], 1), rows)
    triangle = task.allocate(blocking.p + 1)
    scratch = list(zip(task.split(triangle), task.split(task.increments), strict=True))
    for is_response, matrices, sources in zip(_ARE_RESPONSES, scratch, factor, strict=True):
        for matrix, source in zip(matrices, sources, strict=True):
            task.lanes.load(matrix, task.locate(source, is_response))

    task.add_rows(triangle)

    add = functools.partial(add_increment, scalar_type=result.root.value.element_type)
    for is_response, matrices, pair in zip(_ARE_RESPONSES, scratch, result, strict=True):
        task.lanes.store(matrices, [task.locate(x, is_response) for x in pair if x], add)


def _emit_reduce_segments(
    cpu: CpuEmitter, blocking: Blocking, index: Value, operands: Any, results: Any
) -> None:
    _, rows = operands
    X, Y, _ = results
    p = blocking.p
    task = _create_task(cpu, blocking, index, (X.shape[0], X.shape[1] // (p + 1)), rows)
    task.clear(task.increments)
    task.add_rows(None)

    last_row = task.increments.view(p)
    for column in cpu.loop(0, p + blocking.response_count):
        last_row[column] = cpu.select(column < p, 0, cpu.sqrt(last_row[column]))
    first_rows = [segment * (p + 1) for segment in task.segments]
    for result, start, width in [(X, 0, p), (Y, p, blocking.response_count)]:
        matrix = slice_matrix(task.increments, (0, start), (p + 1, width))
        task.lanes.store([matrix], [task.locate(result, result is Y, first_rows)])
