"""The arithmetic of every generated kernel, in float64. The drivers only move data.

A Householder step adds a block of rows A to row j of an upper triangular [R | Z]. With the pivot
r = R[j, j] ≥ 0, the block's column v = A[:, j] and ρ = √(r² + vᵀv), it maps each later column,
an entry t of the triangle above a column a of the block, to

    t + d   and   a − v (2t + d) / (r + ρ),   where d = (vᵀa − δt) / ρ and δ = vᵀv / (r + ρ).

The pivot becomes r + δ = ρ. The increments d and δ are small when the block is small beside the
triangle, so a driver sums them apart from the triangle, and none is rounded away.
"""

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .emitter import FLOAT64, Index, Operand, Tensor, Value

type Column = Sequence[Value]
type Range = Callable[..., Iterable[Index]]
"""Python's `range`, which unrolls, or `Emitter.loop`."""

_MAX_SQUARE = 1e40
"""`build_reflector` rescales a column if ρ² is above this, or below its reciprocal."""

MAX_SWEEPS = 30
FINAL_OVERLAP = 1e-8
"""A squared cosine. Jacobi sweeps converge quadratically, so one without a larger is the last."""


def compute_dot(left: Iterable[Value], right: Iterable[Value], chain_count: int) -> Value:
    """The inner product in `chain_count` independent sums, which hide the latency of an FMA."""
    chains = []
    for index, (one, other) in enumerate(zip(left, right, strict=True)):
        if index < chain_count:
            chains.append(one * other)
        else:
            chain = index % chain_count
            chains[chain] = one.emitter.multiply_add(one, other, chains[chain])
    return functools.reduce(operator.add, chains)


class Reflector(NamedTuple):
    """v, δ, r/ρ, 1/ρ and 1/(r + ρ), in some unit of the pivot column."""

    vector: Column
    pivot_increment: Value
    cosine: Value
    inverse_pivot: Value
    inverse_pivot_sum: Value


def build_reflector(
    pivot: Value, column: Tensor, sum_rows: Callable[[Value], Value] = lambda value: value
) -> tuple[Reflector, Value]:
    """The reflector that zeroes `column` below `pivot`, and the increment of the pivot.

    A column of zeros below a zero pivot gives the identity, so it leaves a row of zeros. If other
    threads hold more of the block's rows, `sum_rows` adds up a number from each. `column` must
    have a static length, and may be overwritten.
    """
    emitter = pivot.emitter
    row_count: Any = column.shape[0]
    variables = emitter.allocate(pivot.type, 3)

    def read_column() -> Column:
        return [column[row] for row in range(row_count)]

    def assign(unit: Operand, pivot: Value) -> None:
        vector = read_column()
        for index, value in enumerate([unit, pivot, sum_rows(compute_dot(vector, vector, 4))]):
            variables[index] = value

    assign(1, pivot)
    square = pivot**2 + variables[2]
    # Scaling r and v alike changes no map, and keeps their products from overflow and underflow.
    is_extreme = emitter.reduce_any((square < 1 / _MAX_SQUARE) | (square > _MAX_SQUARE))
    with emitter.when(emitter.mark_unlikely(is_extreme)):
        unit = pivot + sum_rows(functools.reduce(operator.add, map(abs, read_column())))
        scale = emitter.select(unit < sys.float_info.min, 0, emitter.compute_inverse(unit))
        for row in range(row_count):
            column[row] *= scale
        assign(unit, pivot * scale)

    unit, pivot, squared_norm = (variables[index] for index in range(3))
    square = pivot**2 + squared_norm
    is_zero = square.equals(0)
    new_pivot, inverse_pivot = emitter.compute_root_and_inverse(square)
    inverse_sum = emitter.select(is_zero, 0, emitter.compute_inverse(pivot + new_pivot))
    reflector = Reflector(
        vector=read_column(),
        pivot_increment=squared_norm * inverse_sum,
        cosine=emitter.select(is_zero, 1, pivot * inverse_pivot),
        inverse_pivot=emitter.select(is_zero, 0, inverse_pivot),
        inverse_pivot_sum=inverse_sum,
    )
    return reflector, reflector.pivot_increment * unit


def compute_increment(reflector: Reflector, entry: Value, product: Value) -> Value:
    """d, from t and vᵀa."""
    return (product - reflector.pivot_increment * entry) * reflector.inverse_pivot


def compute_multiplier(reflector: Reflector, entry: Value, increment: Value) -> Value:
    """The multiple of v that `reflect_column` subtracts, from t and d."""
    if len(reflector.vector) == 1:
        return entry * reflector.inverse_pivot
    return (entry + entry + increment) * reflector.inverse_pivot_sum


def reflect_column(reflector: Reflector, multiplier: Value, column: Tensor) -> None:
    """Overwrites the block's `column`. If it holds one number, the block must have one row."""
    for row, v in enumerate(reflector.vector):
        # One row takes the same map as a rotation, which does not cancel if it outweighs R.
        kept = reflector.cosine * column[0] if len(reflector.vector) == 1 else column[row]
        column[row] = kept - multiplier * v


def scale_entry(entry: Value, scale: Value) -> Value:
    """`entry * scale`, which is 0 for a scale of 0 even if `entry` is NaN."""
    return entry.emitter.select(scale.equals(0), 0, entry * scale)


def add_increment(value: Value, increment: Value, scalar_type: str) -> tuple[Value, Value]:
    """`value + increment` rounded to `scalar_type`, and its rounding error in the same type.

    This is Dekker's two-sum. Where it is inexact, |increment| > |value|, and `increment` holds a
    rounding error of that size already.
    """
    total = (value + increment).astype(scalar_type)
    return total, (value - total.astype(FLOAT64) + increment).astype(scalar_type)


def substitute(
    root: Tensor,
    solution: Tensor,
    size: Index,
    iterate: Range,
    *,
    transpose: bool = False,
    divide: Callable[[Value, Value], Value] = operator.truediv,
) -> None:
    """Overwrites `solution` with R⁻¹ or R⁻ᵀ times it, for the upper triangular `root` R."""
    remainder = solution.pointer.emitter.allocate(solution.element_type, 1)
    for step in iterate(0, size):
        i = step if transpose else size - 1 - step
        remainder[0] = solution[i]
        for j in iterate(0, i) if transpose else iterate(i + 1, size):
            remainder[0] -= (root[j, i] if transpose else root[i, j]) * solution[j]
        solution[i] = divide(remainder[0], root[i, i])


def sum_terms(get_term: Callable[[Value], Value], start: Index, stop: Index, base: Value) -> Value:
    """`base` plus `get_term(i)` for each i in a range."""
    total = base.emitter.allocate(base.type, 1)
    total[0] = base
    for i in base.emitter.loop(start, stop):
        total[0] += get_term(i)
    return total[0]


def compute_length(root: Tensor, j: Value, removed: Value) -> Value:
    """The norm of column `j` of R together with `removed`, without overflow or underflow."""
    total = sum_terms(lambda i: abs(root[i, j]), 0, j + 1, removed)
    scale = j.emitter.select(total < sys.float_info.min, 0, 1 / total)
    squares = sum_terms(lambda i: (root[i, j] * scale) ** 2, 0, j + 1, (removed * scale) ** 2)
    return total * j.emitter.sqrt(squares)


def classify_column(
    root: Tensor,
    get_length: Callable[[Value], Value],
    work: Tensor,
    j: Value,
    tolerance: float,
) -> tuple[Value, Value]:
    """The results of `find_dependent_columns` for column `j`. It overwrites the vector `work`."""
    emitter = j.emitter
    zero = emitter.as_value(0, work.element_type)
    for i in emitter.loop(0, j):
        work[i] = 0
    work[j] = 1

    def divide(remainder: Value, pivot: Value) -> Value:
        return emitter.select(pivot.equals(0), 0, remainder / pivot)

    substitute(root, work, j + 1, emitter.loop, divide=divide)
    cancellation = sum_terms(lambda i: (get_length(i) * work[i]) ** 2, 0, j + 1, zero)
    is_dependent = root[j, j].equals(0) | ~(cancellation < tolerance**-2)

    row_norm = sum_terms(lambda column: abs(root[j, column]), j, work.shape[0], zero)
    return is_dependent, is_dependent & ~row_norm.equals(0)


def compute_rotation(
    operations: Any, top_square: Any, bottom_square: Any, product: Any, dtype: np.dtype
) -> tuple[Any, Any, Any]:
    """The cosine and sine that make two rows of `dtype` orthogonal, and their squared cosine.

    `operations` has `select` and `sqrt` for the type of the rows' inner products.
    """
    half_difference = (bottom_square - top_square) * 0.5
    length = operations.sqrt(half_difference**2 + product**2)
    divisor = half_difference + operations.select(half_difference < 0, 0 - length, length)
    tangent = operations.select(length > 0, product / divisor, 0)
    cosine = 1 / operations.sqrt(1 + tangent**2)
    # A row that is rounding noise keeps shrinking without becoming orthogonal.
    noise = float(np.finfo(dtype).eps) ** 4
    is_significant = (top_square > noise) & (bottom_square > noise)
    overlap = operations.select(is_significant, product**2 / (top_square * bottom_square), 0)
    return cosine, cosine * tangent, overlap


def combine_basis_row(x: Tensor, y: Tensor, matrices: Sequence[Tensor], result: Tensor) -> None:
    """Stores one row of `combine_basis_columns` in `result`. `matrices` are its last operands."""
    inverse, offset, V_weights, r_weights = matrices
    emitter = x.pointer.emitter
    p: Any = x.shape[0]
    entries = [*(x[i] for i in range(p)), y[0]]
    *row, response = (emitter.select((each - each).equals(0), each, 0) for each in entries)
    row = [compute_dot(row[: j + 1], [inverse[i, j] for i in range(j + 1)], 1) for j in range(p)]
    residual = response - compute_dot(row, [offset[i, 0] for i in range(p)], 2)
    for j in emitter.loop(0, V_weights.shape[1]):
        weights = [*(V_weights[i, j] for i in range(p)), r_weights[0, j]]
        result[j] = compute_dot([*row, residual], weights, 2)
