"""How the threads of a GPU share the work of `update_qr`. It depends on the shapes alone."""

from typing import NamedTuple

from ..._transforms.chunks import divide_up
from .launch import MAX_SHARED_NUMBERS, WARP_SIZE

MAX_COLUMNS = 1024
"""Of X and Y together, in one team."""

_MAX_TEAM_SIZE = 256
"""A block of more threads cannot give each its 255 registers."""

_MAX_THREAD_ROWS = 16
_MAX_THREAD_COLUMNS = 4
_MAX_ROW_THREADS = 8

_MIN_COLUMN_THREADS = 4
"""Four float64 numbers fill a 32-byte memory transaction."""

_SATURATING_THREADS = 2**15
"""About as many as a large card runs at once with 255 registers each."""


class Tiling(NamedTuple):
    """A team of `row_threads` × `column_threads` threads holds a block of rows in registers.

    Each thread has `thread_rows` consecutive rows of `thread_columns` columns. A team takes one
    model's X with `team_responses` of its responses, over one of `segment_count` row ranges.
    """

    row_threads: int
    column_threads: int
    thread_rows: int
    thread_columns: int
    team_responses: int
    segment_count: int

    @property
    def team_size(self) -> int:
        return self.row_threads * self.column_threads

    @property
    def block_size(self) -> int:
        return max(self.team_size, WARP_SIZE)

    @property
    def teams_per_block(self) -> int:
        return self.block_size // self.team_size

    @property
    def pivot_stride(self) -> int:
        """Twice an odd number, so that 16-byte reads of pivot columns have no bank conflict."""
        return self.thread_rows + (2 - self.thread_rows) % 4

    def fits_shared_memory(self, p: int) -> bool:
        """Whether the increments of a block's triangles fit beside its pivot columns."""
        numbers = p * (p + self.team_responses) + 2 * self.row_threads * self.pivot_stride
        return self.teams_per_block * numbers <= MAX_SHARED_NUMBERS


def _round_up_to_power(count: int) -> int:
    return 1 << (count - 1).bit_length()


def prefers_library(model_count: int, n: int, p: int) -> bool:
    """Whether cuSOLVER and cuBLAS are faster. They spread one wide model over the whole card."""
    return p > MAX_COLUMNS * 3 // 4 or (p > MAX_COLUMNS // 4 and n > 64 * model_count)


def choose_tiling(model_count: int, n: int, p: int, k: int) -> Tiling:
    """Fills the card with models, then with threads along the rows, then with row segments."""
    # Every team factors X again, so X takes at most a quarter of a team that splits the responses.
    capacity = min(max(WARP_SIZE * _MAX_THREAD_COLUMNS, _round_up_to_power(4 * p)), MAX_COLUMNS)
    tile_count = divide_up(k, capacity - (p - 1))
    team_responses = divide_up(k, tile_count)
    # The first column is only ever a pivot column, so no thread holds it.
    column_count = p - 1 + team_responses
    column_threads = _round_up_to_power(
        max(divide_up(column_count, _MAX_THREAD_COLUMNS), min(column_count, _MIN_COLUMN_THREADS))
    )

    # A block of p rows or more amortises the traffic to the triangle.
    spare_threads = divide_up(_SATURATING_THREADS, model_count * tile_count * column_threads)
    row_threads = min(
        _round_up_to_power(max(spare_threads, p // _MAX_THREAD_ROWS)),
        _round_up_to_power(divide_up(n, _MAX_THREAD_ROWS)),
        _MAX_ROW_THREADS,
        _MAX_TEAM_SIZE // column_threads,
    )

    # A segment leaves p + 1 rows for the next launch, which it must far outnumber.
    block_rows = row_threads * _MAX_THREAD_ROWS
    segment_count = min(spare_threads // row_threads, n // max(2 * block_rows, 4 * (p + 1)))
    if segment_count < 3:
        segment_count = 1
    block_count = divide_up(n, segment_count * block_rows)
    return Tiling(
        row_threads=row_threads,
        column_threads=column_threads,
        thread_rows=divide_up(n, segment_count * block_count * row_threads),
        thread_columns=divide_up(column_count, column_threads),
        team_responses=team_responses,
        segment_count=segment_count,
    )
