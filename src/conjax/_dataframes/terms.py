"""Finds terms by name, and parses linear combinations of them."""

import ast
import difflib
import numbers
import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

_MAX_LISTED_TERMS = 50
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_UNKNOWN_NAME = r"(?:[^\s+\-*/()=\[]|\[[^\]]*\]|(?<=\w)\([^)]*\))+"


class Contrasts(NamedTuple):
    """The functions `matrix @ β + offsets`."""

    labels: tuple[str, ...]
    matrix: Float[np.ndarray, "m p"]
    offsets: Float[np.ndarray, " m"]


def find_term(name: Any, terms: tuple[str, ...], argument: str) -> int:
    """The index of a term. Its name may have backticks, and other spaces than in `terms`."""
    if name in terms:
        return terms.index(name)
    simplified = [re.sub(r"[\s`]", "", text) for text in (str(name), *terms)]
    if simplified[1:].count(simplified[0]) == 1:
        return simplified[1:].index(simplified[0])
    similar = [term for term in terms if term.startswith(f"{name}[")]
    similar = similar or difflib.get_close_matches(str(name), terms, n=1)
    listed = ", ".join(map(repr, terms[:_MAX_LISTED_TERMS]))
    raise ValueError(
        f"{argument} names {name!r}, which is not a term."
        + (f" Did you mean {similar[0]!r}?" if similar else "")
        + f" The terms are {listed}{', …' if len(terms) > _MAX_LISTED_TERMS else '.'}"
    )


def parse_contrasts(contrast: Any, terms: tuple[str, ...]) -> Contrasts:
    """One expression or dictionary of weights, or a list of them."""
    entries = contrast if isinstance(contrast, list | tuple) and contrast else [contrast]
    labels = []
    rows = []
    for entry in entries:
        if isinstance(entry, str):
            label, row = entry, _parse_expression(entry, terms)
        elif isinstance(entry, Mapping) and all(
            isinstance(weight, numbers.Real) for weight in entry.values()
        ):
            label, row = _read_weights(entry, terms)
        else:
            raise TypeError(
                "contrast must be an expression such as '2 * a - b', a dictionary {term: weight} "
                f"or a list of those, but got {reprlib.repr(entry)}."
            )
        if not np.isfinite(row).all() or not row[:-1].any():
            raise ValueError(
                f"The contrast {label!r} must have finite weights, of which one is not 0."
            )
        labels.append(label)
        rows.append(row)
    return Contrasts(tuple(labels), np.array(rows)[:, :-1], np.array(rows)[:, -1])


def _read_weights(weights: Mapping, terms: tuple[str, ...]) -> tuple[str, np.ndarray]:
    row = np.zeros(len(terms) + 1)
    for name, weight in weights.items():
        row[find_term(name, terms, "contrast")] += weight
    label = " + ".join(f"{float(weight):g} * {name}" for name, weight in weights.items())
    return label.replace(" + -", " - "), row


def _parse_expression(text: str, terms: tuple[str, ...]) -> np.ndarray:
    """The weight of each term, and then the constant."""
    # The longest name wins, so that `a:b` and `a[T.x-y]` are not split.
    names = "|".join(map(re.escape, sorted(terms, key=len, reverse=True)))
    end = r"(?![^\s+\-*/)])"
    token = rf"((?:{names}){end})|({_NUMBER}){end}|(`[^`]*`{end}|{_UNKNOWN_NAME})"

    def substitute_name(match: re.Match[str]) -> str:
        return match[2] or f" _{find_term(match[1] or match[3], terms, 'contrast')} "

    def evaluate(node: ast.expr) -> np.ndarray:
        match node:
            case ast.Name(name):
                return np.eye(1, len(terms) + 1, int(name[1:]))[0]
            case ast.Constant(int() | float() as value):
                return np.append(np.zeros(len(terms)), float(value))
            case ast.UnaryOp(ast.USub() | ast.UAdd() as operator, operand):
                return evaluate(operand) * (-1 if isinstance(operator, ast.USub) else 1)
            case ast.BinOp(left, operator, right):
                first, second = evaluate(left), evaluate(right)
                match operator:
                    case ast.Add():
                        return first + second
                    case ast.Sub():
                        return first - second
                    case ast.Mult() if not first[:-1].any():
                        return first[-1] * second
                    case ast.Mult() if not second[:-1].any():
                        return first * second[-1]
                    case ast.Div() if not second[:-1].any():
                        return first / second[-1]
        raise SyntaxError

    code = re.sub(token, substitute_name, text)
    try:
        with np.errstate(all="ignore"):
            return evaluate(ast.parse(code.strip(), mode="eval").body)
    except SyntaxError:
        raise ValueError(
            f"contrast must be a linear combination of terms, such as '2 * a - b', but got "
            f"{text!r}. For a = b, write 'a - b'. For an interaction, write its term, 'a:b'."
        ) from None
