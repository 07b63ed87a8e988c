"""Evaluates one factor of a formula, and finds the rows in which it has no valid value."""

import ast
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .design import LEVELS_HINT, Design, Kind, infer_kind
from .expressions import (
    Columns,
    Evaluation,
    drop_infinite,
    evaluate_expression,
    find_absent_rows,
    find_incomplete_rows,
)
from .formulas import Expression
from .names import decode_aliases
from .status import InvalidRows, Status
from .transforms import SPLINE_NAMES, TransformError


class CheckedFactor(NamedTuple):
    evaluation: Evaluation
    missing_rows: pd.Index
    """The rows in which the factor has no value because a column that it reads has none."""
    invalid_rows: list[InvalidRows]


def evaluate_factor(
    expression: Expression, columns: Columns, rows: pd.Index, state: dict[str, Any]
) -> CheckedFactor:
    """`evaluate_expression`, with the cause for each of `rows` that gets no finite value."""
    label = expression.label
    # NumPy warns of each NaN, which is reported below with its row.
    with warnings.catch_warnings(action="ignore"):
        try:
            evaluation = evaluate_expression(expression.tree, columns, rows, state)
        except TransformError as error:
            raise ValueError(f"Cannot evaluate {label!r}: {error}") from None
        except Exception as error:
            reason = decode_aliases(f"{type(error).__name__}: {error}")
            raise ValueError(
                f"Cannot evaluate {label!r}. {_suggest_fix(error) or reason}"
            ) from error

    values = evaluation.values
    ambiguous = evaluation.ambiguous_rows
    absent = find_absent_rows(rows, values)
    is_float = isinstance(values, pd.DataFrame) or values.dtype.kind == "f"
    finite = drop_infinite(values) if is_float else values
    if len(finite) == len(rows) and ambiguous.empty:
        # pandas' set operations take longer than the rest, even on empty sets.
        return CheckedFactor(evaluation, absent, [])
    absent = absent.difference(ambiguous)
    missing = find_incomplete_rows(columns, expression.column_names, absent)
    absent = absent.union(find_absent_rows(values.index, finite))
    invalid_rows = []
    if len(ambiguous):
        message = (
            f"{label!r} gives a value in row {ambiguous[0]}, counting from 0, where "
            f"{_describe_inputs(expression, columns, ambiguous[0])}. That may or may not be an "
            "intended imputation. Add the result as a column, drop the row, or call `fillna` on "
            "the input with a scalar or another column."
        )
        invalid_rows.append(InvalidRows(ambiguous, Status.MISSING_VALUE, message))
    if len(undefined := absent.difference(missing)):
        message = _describe_undefined(expression, columns, undefined[0])
        invalid_rows.append(InvalidRows(undefined, Status.INVALID_VALUE, message))
    return CheckedFactor(evaluation, missing, invalid_rows)


def _suggest_fix(error: Exception) -> str | None:
    """A replacement for Python's message where that does not say how to change the formula."""
    if isinstance(error, NameError) and error.name:
        if hasattr(np, error.name):
            return f"There is no function {error.name!r}. Write np.{error.name}."
        return (
            f"There is no function {error.name!r}. A formula can call `np` and transforms such "
            "as C, poly, bs and cr. Add the result of any other function as a column."
        )
    if isinstance(error, ValueError) and "truth value of a Series" in str(error):
        return (
            "`and`, `or`, `not`, `in`, `if`, `max`, `min` and chained comparisons do not work on "
            "columns. Write (a < x) & (x < b), `|`, `~`, isin, np.where, np.maximum or np.minimum."
        )
    return None


def _describe_inputs(expression: Expression, columns: Columns, row: int) -> str:
    return " and ".join(
        f"{name!r} is {columns[name].iloc[row]}" for name in expression.column_names
    )


def _describe_undefined(expression: Expression, columns: Columns, row: int) -> str:
    if expression.is_column:
        return (
            f"Column {expression.column_names[0]!r} is infinite in row {row}, counting from 0. "
            "Mark such values as missing to drop their rows."
        )
    inputs = _describe_inputs(expression, columns, row)
    message = f"{expression.label!r} is not finite in row {row}, counting from 0"
    message += f", where {inputs}." if inputs else "."
    names = [node.id for node in ast.walk(expression.tree) if isinstance(node, ast.Name)]
    if set(names) & set(SPLINE_NAMES):
        message += " A spline ends at lower_bound and upper_bound, unless extrapolation='extend'."
    else:
        message += " To drop such rows, add the result to the data as a column, with NaN in them."
    return message


def check_levels(
    expression: Expression, evaluation: Evaluation, design: Design
) -> list[InvalidRows]:
    """The rows with a level that `design` cannot encode. Raises if the kind has changed."""
    values = evaluation.values
    label = expression.label
    if values.empty:
        return []
    kind = infer_kind(label, evaluation)
    expected_kind: Kind = design.kinds.get(expression.source, kind)
    if kind != expected_kind and {kind, expected_kind} != {"numerical", "boolean"}:
        raise TypeError(f"{label!r} holds {kind} values, but held {expected_kind} ones in the fit.")
    if kind != "categorical":
        return []
    if values.dtype == float and (abs(values.to_numpy()) >= 2**53).any():
        raise ValueError(
            f"{label!r} has numbers as large as {abs(values.to_numpy()).max():.17g}, which "
            "cannot be told apart in float64. Convert them to text."
        )
    rows = design.find_unknown_levels(expression.source, values)
    if rows.empty:
        return []
    (level,) = values.loc[rows[:1]].tolist()
    message = f"{label!r} has the level {level!r}, which is not among those of the fit."
    return [InvalidRows(rows, Status.UNKNOWN_LEVEL, f"{message} {LEVELS_HINT}")]
