"""Column names inside the Python code of a formula, where each is replaced by an alias."""

import ast
import builtins
import re
import unicodedata
from collections.abc import Sequence

from .transforms import NAMESPACE

_BACKTICKS = re.compile("`([^`]*)`")
_ALIAS = re.compile("_column_((?:[0-9a-f]{2})+)_")
_PREDEFINED_NAMES = {*NAMESPACE, *dir(builtins)}


def encode_alias(name: str) -> str:
    """An identifier that stands for the column `name`."""
    return f"_column_{name.encode().hex()}_"


def decode_aliases(text: str, quote: str = "`") -> str:
    return _ALIAS.sub(lambda match: quote + bytes.fromhex(match[1]).decode() + quote, text)


def encode_quoted_names(formula: str) -> str:
    """Replaces backticks inside calls, where formulaic fails on `m²` and confuses similar names."""

    def encode(match: re.Match[str]) -> str:
        prefix = _BACKTICKS.sub("", formula[: match.start()])
        is_nested = sum(map(prefix.count, "({")) > sum(map(prefix.count, ")}"))
        return encode_alias(match[1]) if is_nested else match[0]

    return _BACKTICKS.sub(encode, formula)


def parse_code(code: str, columns: Sequence[str]) -> ast.expr:
    """The syntax tree of `code`, with an alias for each name that refers to a column."""
    tree = ast.parse(code.strip(), mode="eval").body
    nodes = list(ast.walk(tree))
    callees = [node.func for node in nodes if isinstance(node, ast.Call)]
    local_names = {node.arg for node in nodes if isinstance(node, ast.arg)} | {
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    # Python normalises identifiers, so it reads the micro sign as the letter mu.
    normalized = {
        unicodedata.normalize("NFKC", name): name for name in columns if isinstance(name, str)
    }

    class Resolver(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            match node:
                case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                    return ast.Name(encode_alias(name))
            return self.generic_visit(node)

        def visit_Name(self, node: ast.Name) -> ast.Name:
            is_predefined = node.id in _PREDEFINED_NAMES and node.id not in normalized
            if is_predefined or node in callees or node.id in local_names:
                return node
            name = decode_aliases(node.id, "")
            return ast.Name(encode_alias(name if name in columns else normalized.get(name, name)))

    return Resolver().visit(tree)


def get_column_name(node: ast.AST) -> str | None:
    """The column that `node` names, or None if it is any other expression."""
    is_alias = isinstance(node, ast.Name) and _ALIAS.fullmatch(node.id)
    return decode_aliases(ast.unparse(node), "") if is_alias else None


def find_column_names(tree: ast.AST) -> list[str]:
    return list(dict.fromkeys(filter(None, map(get_column_name, ast.walk(tree)))))
