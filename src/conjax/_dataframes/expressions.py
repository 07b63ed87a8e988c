"""Evaluates the Python code of a formula, so that it means the same on new data as in the fit.

The value of a subexpression is a scalar, or a Series or DataFrame whose index has the positions
of the rows in which it is not missing. A comparison therefore never sees NaN.
"""

import ast
import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.materializers.types.factor_values import FactorValuesMetadata
from formulaic.utils.cast import as_columns

from .elementwise import MissingPolicy, Operation, broadcasts_parameters, match_operation
from .names import encode_alias, find_column_names, get_column_name
from .times import convert_to_days
from .transforms import NAMESPACE, TransformError

Columns = dict[str, pd.Series]
Values = pd.Series | pd.DataFrame


class Evaluation(NamedTuple):
    values: Values
    metadata: FactorValuesMetadata | None
    """How formulaic encodes `values`, if a transform such as `C` or `bs` has specified that."""
    ambiguous_rows: pd.Index
    """The rows in which the code gave a value for a missing input, perhaps by accident."""
    reads_other_rows: bool


def evaluate_expression(
    tree: ast.expr, columns: Columns, rows: pd.Index, state: dict[str, Any]
) -> Evaluation:
    """Evaluates `tree` in `rows`, which are sorted positions in `columns`.

    `state` holds whole-column values, such as `x.mean()` and the knots of a spline, by their
    source code. Those that it lacks are computed from `rows`, and added to it.
    """
    evaluator = _Evaluator(columns, rows, state)
    values = evaluator.evaluate(tree)
    if not isinstance(values, Values):
        values = _drop_missing(pd.Series(values, rows))
    return Evaluation(
        values, evaluator.metadata.get(tree), evaluator.ambiguous_rows, evaluator.reads_other_rows
    )


def select_rows[Selected: Values](values: Selected, rows: pd.Index) -> Selected:
    """`values` in `rows`, which must be a subset of its index."""
    return values if len(values) == len(rows) else values.loc[rows]


def find_absent_rows(rows: pd.Index, values: Values) -> pd.Index:
    return rows[:0] if len(values) == len(rows) else rows[~rows.isin(values.index)]


def find_incomplete_rows(columns: Columns, names: list[str], rows: pd.Index) -> pd.Index:
    """Those of `rows` in which one of the columns `names` is missing."""
    if rows.empty:
        return rows
    is_incomplete = np.zeros(len(rows), bool)
    for name in names:
        is_incomplete |= select_rows(columns[name], rows).isna().to_numpy()
    return rows[is_incomplete]


class _Evaluator:
    def __init__(self, columns: Columns, rows: pd.Index, state: dict[str, Any]):
        self.columns = columns
        self.rows = rows
        self.state = state
        self.metadata: dict[ast.expr, FactorValuesMetadata] = {}
        self.ambiguous_rows = rows[:0]
        self.reads_other_rows = False

    def evaluate(self, node: ast.expr) -> Any:
        if (name := get_column_name(node)) is not None:
            return _drop_missing(select_rows(self.columns[name], self.rows))
        if operation := match_operation(node):
            return self._apply_operation(node, operation)
        return self._evaluate_whole_columns(node)

    def _apply_operation(self, node: ast.expr, operation: Operation) -> Any:
        operands = {operand: self.evaluate(operand) for operand in operation.operands}
        if operation.is_logical:
            operands = {key: _convert_to_boolean(node, value) for key, value in operands.items()}
        vectors = {key: value for key, value in operands.items() if isinstance(value, Values)}
        if operation.needs_numbers:
            vectors = {key: convert_to_days(value) for key, value in vectors.items()}
        if operation.is_arithmetic:
            vectors = {key: _convert_to_float(value) for key, value in vectors.items()}
        if operation.is_stateful:
            vectors = {key: drop_infinite(value) for key, value in vectors.items()}
        rows = self._find_defined_rows(operation, vectors)
        if vectors and rows.empty and isinstance(getattr(node, "func", None), ast.Name):
            # formulaic's transforms need at least one row.
            return pd.Series(index=rows, dtype=float)
        if operation.missing_policy is not MissingPolicy.PROPAGATE:
            fills = [value for value in operands.values() if isinstance(value, str)]
            vectors = {key: _add_categories(value, fills) for key, value in vectors.items()}

        arguments = operands | {key: _reindex(value, rows) for key, value in vectors.items()}
        if isinstance(node, ast.Call):
            for argument in (*node.args, *(keyword.value for keyword in node.keywords)):
                if not any(child in arguments for child in ast.walk(argument)):
                    arguments[argument] = parameter = self._evaluate_parameter(argument)
                    if broadcasts_parameters(node) and _has_row_count(parameter, len(rows)):
                        # Its stored values belong to the rows of the first data.
                        self.reads_other_rows = True
        state = self.state.setdefault(ast.unparse(node), {}) if operation.is_stateful else None
        result = _evaluate_with_arguments(node, arguments, state)
        if not vectors:
            return result
        values = _drop_missing(self._convert_to_values(node, result, rows))
        if operation.missing_policy is MissingPolicy.UNKNOWN:
            (receiver,) = vectors.values()
            self._mark_ambiguous(values.index.difference(receiver.index))
            return _decode_numeric_categories(values)
        return values

    def _find_defined_rows(self, operation: Operation, vectors: dict[ast.expr, Values]) -> pd.Index:
        """The rows in which `operation` has all its required operands."""
        rows = self.rows
        if operation.missing_policy is MissingPolicy.PROPAGATE:
            for values in vectors.values():
                rows = rows if len(values) == len(self.rows) else rows.intersection(values.index)
        elif operation.missing_policy is MissingPolicy.SELECT and operation.operands[0] in vectors:
            condition, *branches = operation.operands
            undecided = find_absent_rows(rows, vectors[condition])
            # `np.where(x > 0, x, 0)` may be meant to fill x, but `np.where(x > 0, 1, 0)` is not.
            present_count = sum(
                undecided.isin(vectors[branch].index) if branch in vectors else 1
                for branch in branches
            )
            if len(branches) == 2:
                self._mark_ambiguous(undecided[np.broadcast_to(present_count == 1, len(undecided))])
            rows = vectors[condition].index
        return rows

    def _evaluate_parameter(self, node: ast.expr) -> Any:
        return self._memoize(node, lambda: self._evaluate_on_rows(node, self.rows))

    def _evaluate_whole_columns(self, node: ast.expr) -> Any:
        """Code that is not elementwise. A scalar result is stored, and no other is reusable."""
        if ast.unparse(node) in self.state:
            return self.state[ast.unparse(node)]
        # A lag or a running sum must see the rows that the fit drops, too.
        all_rows = next((column.index for column in self.columns.values()), self.rows)
        result = self._evaluate_on_rows(node, all_rows)
        if not pd.api.types.is_list_like(result):
            is_final = len(self.rows) == len(all_rows)
            return (
                self._memoize(node, lambda: result) if is_final else self._evaluate_parameter(node)
            )
        self.reads_other_rows = True
        values = self._convert_to_values(node, result, all_rows)
        values = _drop_missing(select_rows(values, self.rows))
        self._mark_ambiguous(
            find_incomplete_rows(self.columns, find_column_names(node), values.index)
        )
        return values

    def _memoize(self, node: ast.expr, compute: Callable[[], Any]) -> Any:
        if not find_column_names(node):
            return compute()
        key = ast.unparse(node)
        if key not in self.state:
            self.state[key] = compute()
        return self.state[key]

    def _evaluate_on_rows(self, node: ast.expr, rows: pd.Index) -> Any:
        variables = {
            encode_alias(name): _restore_booleans(select_rows(self.columns[name], rows)).copy()
            for name in find_column_names(node)
        }
        return _evaluate_code(node, variables)

    def _mark_ambiguous(self, rows: pd.Index) -> None:
        self.ambiguous_rows = self.ambiguous_rows.union(rows)

    def _convert_to_values(self, node: ast.expr, result: Any, rows: pd.Index) -> Values:
        if isinstance(result, FactorValues):
            self.metadata[node] = result.__formulaic_metadata__
            result = as_columns(result).__wrapped__
        if isinstance(result, Values) and result.index.equals(rows):
            return result
        if isinstance(result, Values) and result.index.sort_values().equals(rows):
            # pandas aligns by index too, as after `groupby(g).rolling(3)` or `sort_values`.
            return result.loc[rows]
        is_table = isinstance(result, dict) or np.ndim(result) == 2
        values = pd.DataFrame(result) if is_table else pd.Series(result)
        if len(values) != len(rows) or isinstance(result, Values):
            raise ValueError(
                f"expected a value for each of {len(rows):,} rows, with their index, but got "
                f"{len(values):,} values"
                + (" with another index" if isinstance(result, Values) else "")
            )
        return values.set_axis(rows)


def _evaluate_code(node: ast.expr, variables: dict[str, Any]) -> Any:
    return eval(ast.unparse(node), NAMESPACE | variables)


def _evaluate_with_arguments(
    node: ast.expr, arguments: dict[ast.expr, Any], state: dict[str, Any] | None
) -> Any:
    """Evaluates `node`, with the values of its subexpressions `arguments` given."""
    names = {argument: f"_argument_{index}" for index, argument in enumerate(arguments)}
    # With this memo, `deepcopy` substitutes a name for each of those subexpressions.
    call = copy.deepcopy(node, {id(argument): ast.Name(name) for argument, name in names.items()})
    if state is not None and isinstance(call, ast.Call):
        call.keywords.append(ast.keyword("_state", ast.Name("_state")))
    return _evaluate_code(
        call, {name: arguments[key] for key, name in names.items()} | {"_state": state}
    )


def _has_row_count(parameter: Any, row_count: int) -> bool:
    return getattr(parameter, "shape", ())[:1] == (row_count,)


def _restore_booleans[Restored: Values](values: Restored) -> Restored:
    is_nullable = isinstance(values, pd.Series) and values.dtype == "boolean"
    return values.astype(bool) if is_nullable and not values.hasnans else values


def _drop_missing(values: Values) -> Values:
    if values.isna().to_numpy().any():
        values = values.dropna()
    if isinstance(values, pd.Series) and values.dtype == object:
        values = values.infer_objects()
    return _restore_booleans(values)


def drop_infinite(values: Values) -> Values:
    is_infinite = np.isinf(values.to_numpy(float))
    if not is_infinite.any():
        return values
    return values.loc[~is_infinite.reshape(len(values), -1).any(axis=1)]


def _reindex(values: Values, rows: pd.Index) -> Values:
    """`values` in `rows`, with NaN where it is missing."""
    if values.index.equals(rows):
        return values
    if isinstance(values, pd.Series) and values.dtype == bool:
        return _restore_booleans(values.astype("boolean").reindex(rows))
    return values.reindex(rows)


def _add_categories(values: Values, levels: list[str]) -> Values:
    """pandas refuses to fill categories with a new level, which for text it allows."""
    if isinstance(values, pd.Series) and isinstance(values.dtype, pd.CategoricalDtype):
        return values.cat.add_categories(pd.Index(levels).difference(values.cat.categories))
    return values


def _convert_to_float(values: Values) -> Values:
    """For booleans NumPy's `+` is a logical or, and `exp` is in float16. Integers overflow."""
    is_integral = isinstance(values, pd.Series) and values.dtype.kind in "biu"
    return values.astype(float) if is_integral else values


def _convert_to_boolean(node: ast.expr, operand: Any) -> Any:
    """An operand of the logical operator at `node`. A column of 0 and 1 counts as booleans."""
    if isinstance(operand, bool | np.bool_):
        return np.bool_(operand)
    if isinstance(operand, pd.Series) and (operand.dtype == bool or operand.isin([0, 1]).all()):
        return operand.astype(bool)
    if isinstance(getattr(node, "op", None), ast.BitXor):
        raise TransformError("`^` is the exclusive or of booleans. For a power, write `**`.")
    raise TransformError(
        "`&`, `|` and `~` take booleans, or columns of 0 and 1. Put parentheses around each "
        "comparison, as in (a > 1) & (b < 2)."
    )


def _decode_numeric_categories(values: Values) -> Values:
    """pandas maps categories to categories, even if the mapping gives numbers."""
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, pd.CategoricalDtype) and dtype.categories.dtype.kind in "biuf":
        return values.astype(dtype.categories.dtype)
    return values
