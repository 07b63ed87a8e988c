"""Decides from the syntax tree whether an operation reads only its own row.

This is an allowlist. An operation that it does not match is assumed to read other rows.
"""

import ast
import enum
from typing import NamedTuple

import numpy as np

from .names import find_column_names, get_column_name
from .transforms import NAMESPACE, SPLINE_NAMES


class MissingPolicy(enum.Enum):
    """What an operation does with an operand that is missing in a row."""

    PROPAGATE = enum.auto()
    """The result is missing."""
    ACCEPT = enum.auto()
    """The operation receives NaN, and may fill it."""
    SELECT = enum.auto()
    """As ACCEPT, but the result is missing where the first operand, a condition, is."""
    UNKNOWN = enum.auto()
    """The operation receives NaN, and a result in that row may be a fill or an accident."""


class Operation(NamedTuple):
    """An elementwise operation. Its other subexpressions are parameters, the same for all rows."""

    operands: list[ast.expr]
    missing_policy: MissingPolicy = MissingPolicy.PROPAGATE
    is_arithmetic: bool = False
    """Whether boolean and integer operands must be converted to float64."""
    is_stateful: bool = False
    needs_numbers: bool = False
    """Whether dates and durations must be converted to days."""
    is_logical: bool = False
    """Whether the operands must be booleans. On integers, Python's operator would be bitwise."""


class _Signature(NamedTuple):
    """The names of the arguments after the first, which is always an operand."""

    operands: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    missing_policy: MissingPolicy = MissingPolicy.PROPAGATE


_METHODS = {
    **dict.fromkeys(("abs", "copy"), _Signature()),
    **dict.fromkeys(("astype", "to_numpy"), _Signature(parameters=("dtype",))),
    **dict.fromkeys(
        ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow"), _Signature(("other",))
    ),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), _Signature(("other",))),
    **dict.fromkeys(
        ("isna", "isnull", "notna", "notnull"), _Signature(missing_policy=MissingPolicy.ACCEPT)
    ),
    **dict.fromkeys(
        ("where", "mask"), _Signature(("cond", "other"), missing_policy=MissingPolicy.SELECT)
    ),
    "apply": _Signature(parameters=("func",), missing_policy=MissingPolicy.UNKNOWN),
    "between": _Signature(("left", "right"), ("inclusive",)),
    "clip": _Signature(("lower", "upper")),
    "combine_first": _Signature(("other",), missing_policy=MissingPolicy.ACCEPT),
    "fillna": _Signature(("value",), missing_policy=MissingPolicy.ACCEPT),
    "isin": _Signature(parameters=("values",)),
    "map": _Signature(parameters=("func", "na_action"), missing_policy=MissingPolicy.UNKNOWN),
    "replace": _Signature(
        parameters=("to_replace", "value", "regex"), missing_policy=MissingPolicy.ACCEPT
    ),
    "round": _Signature(parameters=("decimals",)),
}
_FUNCTIONS = {
    **dict.fromkeys(("abs", "exp10", "np.sinc"), _Signature()),
    **dict.fromkeys(("np.float32", "np.float64", "np.int32", "np.int64"), _Signature()),
    **dict.fromkeys(("np.array", "np.asarray"), _Signature(parameters=("dtype",))),
    **dict.fromkeys(("round", "np.round", "np.around"), _Signature(parameters=("decimals",))),
    "C": _Signature(parameters=("contrasts", "levels", "spans_intercept")),
    "hashed": _Signature(parameters=("levels", "contrasts", "spans_intercept")),
    "np.clip": _Signature(("a_min", "a_max", "min", "max")),
    "np.digitize": _Signature(parameters=("bins", "right")),
    "np.interp": _Signature(parameters=("xp", "fp", "left", "right", "period")),
    "np.isclose": _Signature(("b",), ("rtol", "atol")),
    "np.isin": _Signature(parameters=("test_elements",)),
    "np.nan_to_num": _Signature((), ("copy", "nan", "posinf", "neginf"), MissingPolicy.ACCEPT),
    "np.where": _Signature(("x", "y"), missing_policy=MissingPolicy.SELECT),
}
_LOOKUP_FUNCTIONS = (
    *("C", "digitize", "interp", "isin", "map", "polyval", "replace"),
    *SPLINE_NAMES,
)
_REDUCTIONS = ("max", "mean", "median", "min", "prod", "std", "sum", "var")
_NAN_ACCEPTING_UFUNCS = (np.isnan, np.isnat, np.isfinite, np.fmin, np.fmax)
_NON_ELEMENTWISE_ACCESSOR_MEMBERS = ("cat", "get_dummies", "extractall", "freq", "tz", "unit")


def match_operation(node: ast.expr) -> Operation | None:
    """The elementwise operation at the root of `node`, or None if it may read other rows."""
    if _discards_reordered_index(node):
        return None
    match node:
        case ast.BinOp(left, ast.BitAnd() | ast.BitOr(), right):
            # pandas has three-valued logic: True | missing is True.
            return Operation([left, right], MissingPolicy.ACCEPT, is_logical=True)
        case ast.BinOp(left, ast.BitXor(), right):
            return Operation([left, right], is_logical=True)
        case ast.BinOp(left, ast.FloorDiv() | ast.Mod(), right):
            return Operation([left, right])
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.Pow(), right):
            return Operation([left, right], is_arithmetic=True)
        case ast.UnaryOp(ast.UAdd() | ast.USub(), operand):
            return Operation([operand], is_arithmetic=True)
        case ast.UnaryOp(ast.Invert(), operand):
            return Operation([operand], is_logical=True)
        case ast.Compare(left, [operator], [right]):
            is_membership = isinstance(operator, ast.In | ast.NotIn | ast.Is | ast.IsNot)
            return None if is_membership else Operation([left, right])
        case ast.Attribute(ast.Attribute(operand, "dt"), member):
            return None if member in _NON_ELEMENTWISE_ACCESSOR_MEMBERS else Operation([operand])
        case (
            ast.Attribute(operand, "values")
            | ast.Attribute(ast.Call(ast.Attribute(_, "isocalendar")) as operand)
            | ast.Subscript(ast.Attribute(operand, "str"))
        ):
            return Operation([operand])
        case ast.Call():
            return _match_call(node)
    return None


def _discards_reordered_index(node: ast.expr) -> bool:
    """Whether `node` makes an array of code that may reorder rows, so that positions align it."""
    match node:
        case (
            ast.Attribute(operand, "values")
            | ast.Call(ast.Attribute(operand, "to_numpy"))
            | ast.Call(ast.Attribute(ast.Name("np"), "array" | "asarray"), [operand, *_])
        ):
            return get_column_name(operand) is None and match_operation(operand) is None
    return False


def _match_call(call: ast.Call) -> Operation | None:
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    arguments = [*call.args, *keywords.values()]
    if None in keywords or any(map(_hides_columns, arguments)):
        return None
    name = ast.unparse(call.func)
    function = getattr(np, name[3:], None) if name.startswith("np.") else NAMESPACE.get(name)
    if isinstance(function, np.ufunc):
        if function.signature or keywords or len(call.args) != function.nin:
            return None
        missing_policy = (
            MissingPolicy.ACCEPT if function in _NAN_ACCEPTING_UFUNCS else MissingPolicy.PROPAGATE
        )
        has_float_loop = any(loop.startswith("d") for loop in function.types)
        has_time_loop = any(loop.startswith(("m", "M")) for loop in function.types)
        return Operation(
            call.args, missing_policy, is_arithmetic=has_float_loop, needs_numbers=not has_time_loop
        )
    if getattr(function, "__is_stateful_transform__", False) and call.args:
        return Operation(call.args[:1], is_arithmetic=True, is_stateful=True, needs_numbers=True)
    if name in _FUNCTIONS and call.args:
        is_partial_where = name == "np.where" and len(call.args) != 3
        return None if is_partial_where else _bind_arguments(_FUNCTIONS[name], call.args, keywords)
    if name == "np.polyval" and len(call.args) == 2 and not keywords:
        return (
            None
            if find_column_names(call.args[0])
            else Operation(call.args[1:], is_arithmetic=True)
        )
    if name.startswith("np.") and (operation := _match_column_list(name[3:], call)):
        return operation
    match call.func:
        case ast.Attribute(ast.Attribute(operand, "dt" | "str"), member):
            if member not in _NON_ELEMENTWISE_ACCESSOR_MEMBERS and "ambiguous" not in keywords:
                return Operation(
                    [operand], MissingPolicy.ACCEPT if "na" in keywords else MissingPolicy.PROPAGATE
                )
        case ast.Attribute(operand, method) if method in _METHODS and find_column_names(operand):
            operation = _bind_arguments(_METHODS[method], [operand, *call.args], keywords)
            if (
                operation
                and operation.missing_policy is MissingPolicy.SELECT
                and len(operation.operands) > 1
            ):
                receiver, condition, *others = operation.operands
                return operation._replace(operands=[condition, receiver, *others])
            return operation
    return None


def _match_column_list(name: str, call: ast.Call) -> Operation | None:
    """Matches a NumPy function that combines listed columns, as `np.mean([a, b], axis=0)` does."""
    if not call.args or not isinstance(call.args[0], ast.List | ast.Tuple):
        return None
    operands = call.args[0].elts
    if any(isinstance(operand, ast.Starred | ast.List | ast.Tuple) for operand in operands):
        return None
    options = [ast.unparse(option) for option in (*call.args[1:], *call.keywords)]
    if name in ("column_stack", "maximum.reduce", "minimum.reduce") and not options:
        return Operation(operands, is_arithmetic=True)
    if name.removeprefix("nan") in _REDUCTIONS and options in (["0"], ["axis=0"]):
        missing_policy = MissingPolicy.ACCEPT if name.startswith("nan") else MissingPolicy.PROPAGATE
        return Operation(operands, missing_policy, is_arithmetic=True)
    return None


def broadcasts_parameters(call: ast.Call) -> bool:
    """Whether `call` pairs an array parameter with the rows. Otherwise it is a lookup table."""
    return ast.unparse(call.func).rpartition(".")[2] not in _LOOKUP_FUNCTIONS


def _hides_columns(argument: ast.expr) -> bool:
    """Whether `argument` reads columns in a way that cannot be evaluated ahead of the call."""
    is_closure = isinstance(argument, ast.Lambda) and bool(find_column_names(argument))
    return is_closure or isinstance(argument, ast.Starred)


def _bind_arguments(
    signature: _Signature, positional: list[ast.expr], keywords: dict[str | None, ast.expr]
) -> Operation | None:
    names = signature.operands + signature.parameters
    if len(positional) > len(names) + 1 or not set(keywords) <= set(names):
        return None
    bound = dict(zip(names, positional[1:], strict=False)) | keywords
    operands = [positional[0], *(bound[name] for name in signature.operands if name in bound)]
    parameters = [bound[name] for name in signature.parameters if name in bound]
    if isinstance(bound.get("func"), ast.Constant):
        # `x.apply("rank")` calls a method of the whole column.
        return None
    # A literal such as {np.nan: 0} or [None, "a"] states what a missing value becomes.
    lists_missing = any(map(_lists_missing_value, parameters))
    return Operation(operands, MissingPolicy.ACCEPT if lists_missing else signature.missing_policy)


def _lists_missing_value(node: ast.expr) -> bool:
    match node:
        case ast.Dict(items) | ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return any(item and ast.unparse(item) in ("np.nan", "None") for item in items)
    return False


class _Desugarer(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        match ast.unparse(node.func), arguments:
            case "I", [operand]:
                return operand
            case "pow", [base, exponent]:
                return ast.BinOp(base, ast.Pow(), exponent)
            case ("np.logical_and" | "np.logical_or") as name, [left, right]:
                left, right = (
                    ast.Compare(operand, [ast.NotEq()], [ast.Constant(0)])
                    for operand in (left, right)
                )
                return ast.BinOp(left, ast.BitOr() if name.endswith("or") else ast.BitAnd(), right)
            case "np.select", [ast.List(conditions), ast.List(choices), *default] if len(
                node.args
            ) >= 2 and len(conditions) == len(choices):
                result = default[0] if default else ast.Constant(0)
                for branch in reversed(list(zip(conditions, choices, strict=True))):
                    result = ast.Call(ast.Attribute(ast.Name("np"), "where"), [*branch, result])
                return result
        return node


def desugar(tree: ast.expr) -> ast.expr:
    """Rewrites `I`, `pow`, `np.select` and `np.logical_*` as the operations that they equal."""
    return _Desugarer().visit(tree)
