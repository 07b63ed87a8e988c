"""Custom JVP rules, in which the tangent of a constant is None."""

import functools
from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from .sharding import unify_varying_axes

type Rule = Callable[[Any, tuple, tuple], Any]
"""Maps a result, the arguments and their tangents to the result's tangent.

Under `vmap`, a result must be batched wherever its tangent is.
"""


def define_jvp[Function: Callable](rule: Rule) -> Callable[[Function], Function]:
    """Decorates a function of array pytrees, so that `rule` gives its derivatives of any order."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            return attach_jvp(rule, function(*lax.stop_gradient(arguments)), arguments)

        return cast(Function, call)

    return decorate


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach_jvp(rule: Rule, result: Any, arguments: tuple) -> Any:
    """`define_jvp`, for a `result` that has been computed without tangents."""
    return result


def _apply_rule(rule: Rule, primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    # The rule reads the result with itself attached, which gives the higher derivatives.
    result = attach_jvp(rule, *primals)
    sparse = jax.tree.map(lambda dx: None if isinstance(dx, SymbolicZero) else dx, tangents[1])

    def complete(value: Array, tangent: Array | None) -> Array | SymbolicZero:
        if tangent is None:
            return SymbolicZero(jax.typeof(value).to_tangent_aval())
        return unify_varying_axes(tangent, value)[0]

    return result, jax.tree.map(complete, result, rule(result, primals[1], sparse))


attach_jvp.defjvp(_apply_rule, symbolic_zeros=True)


def compute_sparse_jvp(function: Callable, arguments: tuple, tangents: tuple) -> tuple[Any, Any]:
    """`jax.jvp` in the arguments whose tangent is not None."""
    has_tangent = jax.tree.map(lambda _, tangent: tangent is not None, arguments, tangents)
    variables, constants = eqx.partition(arguments, has_tangent)
    return jax.jvp(lambda part: function(*eqx.combine(part, constants)), (variables,), (tangents,))


def filter_nonzero_tangents(*tangents: Array | None) -> list[Array]:
    return [tangent for tangent in tangents if tangent is not None]


def instantiate_zeros(tangents: Any, primals: Any) -> Any:
    return jax.tree.map(lambda x, dx: jnp.zeros_like(x) if dx is None else dx, primals, tangents)


def create_batched_zeros(like: Array) -> Array:
    """Zeros that `vmap` batches wherever it batches `like`, as a `Rule` requires of a result."""
    return jnp.where(False, like, 0)
