"""Concrete values within a trace."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.core import Tracer, eval_context
from jax.extend.core import find_top_trace
from jax.sharding import AbstractMesh

with eval_context():
    _EAGER_TRACE = find_top_trace(())


def is_eager() -> bool:
    """Whether no transformation, such as `jit` or `vmap`, is tracing the caller."""
    return find_top_trace(()) is _EAGER_TRACE


def is_concrete(*values: Any) -> bool:
    return not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(values))


def make_eager[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Makes a JAX function of concrete values return concrete results, even during a trace."""

    def run(*values: Any) -> Result:
        # Inside `shard_map`, the mesh must be suspended along with the trace.
        with eval_context(), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            result = function(*values)
        # `shard_map` cannot close over an array that is placed on its mesh.
        return jax.device_get(result) if jax.sharding.get_abstract_mesh().manual_axes else result

    return run


def create_module[Module: eqx.Module](cls: type[Module], **fields: Any) -> Module:
    """Builds a module without its constructor, which takes about as long as a small update."""
    module = object.__new__(cls)
    vars(module).update(fields)
    return module
