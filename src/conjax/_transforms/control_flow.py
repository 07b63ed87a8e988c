"""Loops and branches that work unchanged under `vmap` and on a mesh of devices.

Inside `shard_map`, a carry must vary over the mesh axes of everything that flows into it. So each
function takes `closure`: the arrays that its body reads without receiving them.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import Bool, Int

from .primitives import define_batching
from .sharding import is_partitioned, unify_varying_axes


def scan_steps(
    step: Callable, carry: Any, xs: Any = None, *, closure: Any = (), length: int | None = None
) -> tuple[Any, Any]:
    """`lax.scan`, with a carry that varies over the mesh axes of `xs` and `closure`."""
    carry, xs, _ = unify_varying_axes(carry, xs, eqx.filter(closure, eqx.is_array))
    return lax.scan(step, carry, xs, length=length)


def loop_while[Carry](
    should_continue: Callable[[Carry], Array],
    step: Callable[[Carry], Carry],
    carry: Carry,
    *,
    closure: Any,
) -> Carry:
    """`lax.while_loop`, with a carry that varies over the mesh axes of `closure`."""
    return lax.while_loop(should_continue, step, unify_varying_axes(carry, closure)[0])


def create_counter(like: Array) -> Int[Array, ""]:
    """0, for a loop over `like`. Under `vmap`, an explicit mesh refuses a literal in the carry."""
    return jnp.sum(jnp.zeros_like(like, jnp.int32), dtype=jnp.int32)


def call_if_any[Result](
    flags: Bool[Array, "..."], function: Callable[[], Result], default: Result, *, closure: Any = ()
) -> Result:
    """`function()`, which must equal `default` if no flag is set, since it may run even then."""
    default, *_ = unify_varying_axes(default, flags, closure)
    return lax.cond(reduce_any_over_batch(flags), function, lambda: default)


def reduce_any_over_batch(flags: Bool[Array, "..."]) -> Bool[Array, ""]:
    """One flag for a whole `vmap` batch, so that a `cond` on it stays a branch.

    It is False only if no flag is set. It is True wherever the answer would need communication
    between devices.
    """
    return _any_p.bind(jnp.any(flags))


def _lower_any(context: mlir.LoweringRuleContext, flag: Any) -> Any:
    if is_partitioned(context):
        return mlir.lower_fun(jnp.ones_like, False)(context, flag)
    return [flag]


_any_p = Primitive("conjax_any_over_batch")
_any_p.def_impl(lambda flag: flag)
_any_p.def_abstract_eval(lambda flag: flag)
define_batching(_any_p, lambda flags, _: (reduce_any_over_batch(*flags), None))
mlir.register_lowering(_any_p, _lower_any)
