"""Parses formulas, and rejects those in which an operator or operand would have no effect."""

import ast
import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from formulaic import SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import ASTNode, Factor, Token

from .elementwise import desugar
from .names import (
    decode_aliases,
    encode_alias,
    encode_quoted_names,
    find_column_names,
    get_column_name,
    parse_code,
)

_PRODUCT_OPERATORS = (":", "*", "/", "in")


class Expression(NamedTuple):
    """The response, or one factor of the predictors."""

    source: str
    """Its text in the formula, which is also formulaic's key for a factor."""
    tree: ast.expr

    @property
    def label(self) -> str:
        return decode_aliases(self.source)

    @property
    def column_names(self) -> list[str]:
        return find_column_names(self.tree)

    @property
    def is_column(self) -> bool:
        return get_column_name(self.tree) is not None


class ParsedFormula(NamedTuple):
    response: Expression
    factors: list[Expression]
    terms: SimpleFormula


def parse_formula(formula: str, columns: Sequence[str], excluded: Sequence[str]) -> ParsedFormula:
    """A dot stands for the `columns` that are neither in the response nor `excluded`."""
    if not isinstance(formula, str):
        raise TypeError(f"formula must be a string, but got {type(formula).__name__}.")
    try:
        parsed = _parse_sides(encode_quoted_names(formula), columns, excluded)
    except (FormulaicError, SyntaxError) as error:
        # formulaic appends the formula, with ANSI colour codes, after a blank line.
        reason = decode_aliases(str(error).split("\n\n")[0])
        raise ValueError(
            f"Cannot parse the formula {formula!r}. Put backticks around names with spaces, and "
            f"I() around chained calls. {reason}"
        ) from None
    if "`1`" in formula or any(factor.source == "Intercept" for factor in parsed.factors):
        raise ValueError(
            f"The formula {formula!r} reads a column named 'Intercept' or '1', which conflicts "
            "with the intercept. Rename it."
        )
    return parsed


def preserve_integer_text(expression: Expression, integer_columns: Sequence[str]) -> Expression:
    """Makes `k.astype(str)` give "2" rather than "2.0" for one of the `integer_columns`."""

    def is_integer(node: ast.expr) -> bool:
        match node:
            case ast.BinOp(
                left, ast.Add() | ast.Sub() | ast.Mult() | ast.FloorDiv() | ast.Mod(), right
            ):
                return is_integer(left) and is_integer(right)
            case ast.Constant(int()):
                return True
        return get_column_name(node) in integer_columns

    tree = copy.deepcopy(expression.tree)
    for node in ast.walk(tree):
        match node:
            case ast.Call(
                ast.Attribute(receiver, "astype" | "map" | "apply") as method,
                [ast.Name("str") | ast.Constant("str" | "string")],
            ) if is_integer(receiver):
                arguments = [ast.Name("_format_integer"), ast.Constant("ignore")]
                method.value = ast.Call(ast.Attribute(receiver, "map"), arguments)
    return expression._replace(tree=tree)


def _parse_sides(formula: str, columns: Sequence[str], excluded: Sequence[str]) -> ParsedFormula:
    tokens = list(tokenize(formula))
    operators = [token for token in tokens if token.kind is Token.Kind.OPERATOR]
    if any("|" in operator.token for operator in operators):
        raise ValueError(
            f"A formula cannot have `|`, but got {decode_aliases(formula)!r}. For coefficients "
            "that vary by group, name the column in `by=`; prior='pooled' then makes them random "
            "effects. For a logical or, use I(a | b)."
        )
    tildes = [operator for operator in operators if "~" in operator.token]
    if len(tildes) != 1 or tildes[0] is tokens[0]:
        raise ValueError(
            f"The formula must read 'response ~ terms', but got {decode_aliases(formula)!r}."
        )
    left_tokens = tokens[: next(i for i, token in enumerate(tokens) if token is tildes[0])]
    split = formula.index("~", cast(int, tildes[0].source_start))
    response = _parse_response(formula[:split].strip(), left_tokens, columns)

    unused = []
    if any(token.token == "." for token in tokens):
        excluded = [*excluded, *response.column_names]
        unused = [name for name in columns if name not in excluded]
        if invalid := [name for name in unused if not isinstance(name, str) or name == "1"]:
            raise ValueError(f"A formula cannot name the column {invalid[0]!r}. Rename it.")
    context = {"__formulaic_variables_available__": unused, "__formulaic_variables_used_lhs__": []}
    parser = DefaultFormulaParser()
    right_side = formula[split + 1 :]
    _check_operators(parser.get_ast(right_side), context, excluded if unused else [])
    terms = list(cast(Any, parser.get_terms(right_side, context=context)).root)
    if not terms:
        raise ValueError(f"The formula {decode_aliases(formula)!r} has no terms.")
    factors = dict.fromkeys(factor for term in terms for factor in term.factors)
    expressions = [_parse_factor(factor, columns) for factor in factors if factor.expr != "1"]
    return ParsedFormula(response, expressions, cast(SimpleFormula, SimpleFormula(terms)))


def _parse_factor(factor: Factor, columns: Sequence[str]) -> Expression:
    if factor.eval_method is Factor.EvalMethod.LITERAL:
        # formulaic omits it from the term's name, and squares it for some categorical terms.
        raise ValueError(f"To multiply a term by {factor.expr}, write I({factor.expr} * x).")
    is_name = factor.eval_method is Factor.EvalMethod.LOOKUP
    code = encode_alias(decode_aliases(factor.expr, "")) if is_name else factor.expr
    return Expression(factor.expr, desugar(parse_code(code, columns)))


def _parse_response(source: str, tokens: list[Token], columns: Sequence[str]) -> Expression:
    """The left side is a Python expression, so `after - before` is a difference."""

    def convert_to_code(token: Token) -> str:
        if token.kind is Token.Kind.NAME:
            return encode_alias(decode_aliases(token.token, ""))
        return f"({token.token})" if token.kind is Token.Kind.PYTHON else token.token

    tree = parse_code(" ".join(map(convert_to_code, tokens)), columns)
    match tree:
        case ast.BinOp(left, ast.Add(), right) if len(tokens) > 1:
            if find_column_names(left) and find_column_names(right):
                raise ValueError(
                    f"The formula must have one response, but has {decode_aliases(source)!r}. "
                    "For a sum, wrap it in I()."
                )
    if not find_column_names(tree):
        raise ValueError(f"The response {source!r} must read a column.")
    return Expression(source, desugar(tree))


def _check_operators(
    node: Any, context: dict[str, Any], removable: Sequence[str], is_top_level: bool = True
) -> None:
    """Raises for an operator that would discard an operand, as in `x**2`, `x:x` and `x - z`.

    Args:
        node: A node of formulaic's syntax tree for the right side.
        context: What formulaic needs to expand a dot.
        removable: The names that may be subtracted although they are not terms.
        is_top_level: Whether `node` starts the right side, and so includes its intercept.
    """
    if not isinstance(node, ASTNode):
        return
    symbol = node.operator.symbol
    for index, operand in enumerate(node.args):
        _check_operators(operand, context, removable, is_top_level and not index and symbol in "+-")
    operands = [list(operand.to_terms(context=context)) for operand in node.args]
    if symbol == "-":
        present = operands[0] if len(operands) == 2 else []
        for term in operands[-1]:
            is_redundant = str(term) in removable or (is_top_level and str(term) == "1")
            if term not in present and not is_redundant:
                raise ValueError(
                    f"The formula removes {decode_aliases(str(term))!r}, which is not among the "
                    "terms before it. For a subtraction, write I(a - b)."
                )
    elif symbol in ("**", "^"):
        if [str(term) for term in operands[1]] == ["1"]:
            return
        if len(operands[0]) == 1 or len(operands[1]) != 1:
            base = decode_aliases(" + ".join(map(str, operands[0])))
            raise ValueError(
                f"In a formula, `{symbol}` expands a sum of terms into interactions, so it has no "
                f"effect on {base!r}. For a power, write I({base} ** 2)."
            )
    elif symbol in _PRODUCT_OPERATORS:
        left, right = (
            {factor.expr for term in terms for factor in term.factors} for terms in operands
        )
        if shared := sorted(left & right - {"1"}):
            name = decode_aliases(shared[0])
            raise ValueError(
                f"The formula has {name!r} on both sides of `{symbol}`, and the interaction of a "
                f"factor with itself is that factor. For a square, write I({name} ** 2)."
            )
