"""Registers the rules of a JAX primitive."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def define_batching(primitive: Primitive, rule: Callable[..., tuple[Any, Any]]) -> None:
    """Registers `rule(operands, axes, **parameters)` for a `vmap` that maps any operand."""

    def batch(_: Any, operands: Sequence, axes: Sequence, /, **parameters: Any) -> tuple[Any, Any]:
        if any(axis is not None for axis in axes):
            return rule(operands, axes, **parameters)
        results = primitive.bind(*operands, **parameters)
        return results, [None] * len(results) if primitive.multiple_results else None

    batching.fancy_primitive_batchers[primitive] = batch


def get_operand_types(context: mlir.LoweringRuleContext) -> Sequence[ShapedArray]:
    return cast(Sequence[ShapedArray], context.avals_in)
