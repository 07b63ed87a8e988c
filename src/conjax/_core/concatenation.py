"""Joins batches of states."""

import functools
from collections.abc import Iterable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._host import get_float_dtype
from .._transforms.caching import jit
from .._transforms.tracing import is_concrete, is_eager
from .batching import AbstractBatched, check_same_model


def concatenate_states[Batched: AbstractBatched](
    states: Iterable[Batched], axis: int = 0
) -> Batched:
    """Joins batches along one of their batch axes. A single model counts as a batch of one.

    Args:
        states: States of one kind, or `Statistics`. They may have different priors.
        axis: The batch axis. The other batch axes must agree.

    Returns:
        One batch with all the models in order, in the widest dtype among them.

    Raises:
        TypeError: If the entries are not states or statistics of one class.
        ValueError: If there is none, their shapes or kinds do not agree, or `axis` is out of range.
    """
    batches = list(states)
    if not batches:
        raise ValueError("concatenate_states needs at least one state, but got none.")
    first = batches[0]
    if not isinstance(first, AbstractBatched):
        raise TypeError(f"states[0] must be a state or Statistics, but got {type(first).__name__}.")
    for index, batch in enumerate(batches):
        check_same_model(f"states[{index}]", batch, first, "states[0]")
    shapes = [batch.batch_shape or (1,) for batch in batches]
    rank = len(shapes[0])
    if not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise ValueError(f"axis is {axis}, but the batch shape is {shapes[0]}.")
    axis = int(axis) % rank
    for index, shape in enumerate(shapes):
        if len(shape) != rank or np.any(np.delete(np.subtract(shape, shapes[0]), axis)):
            raise ValueError(
                f"states[{index}] has the batch shape {shape}, but states[0] has {shapes[0]}. Only "
                f"axis {axis} may differ."
            )
    is_placed = any(
        isinstance(x, Array) and is_concrete(x) and x.committed for x in jax.tree.leaves(batches)
    )
    if is_eager() and not is_placed:
        # A program would compile for each list of shapes, and slowly for a long one.
        return jax.device_put(_concatenate(batches, axis, np))
    return _concatenate_on_device(batches, axis)


def _concatenate[Batched: AbstractBatched](
    batches: list[Batched], axis: int, array_module: ModuleType
) -> Batched:
    dtype = get_float_dtype(*{batch.dtype for batch in batches})

    def join(*leaves: Array) -> Array:
        arrays = map(array_module.asarray, leaves)
        parts = [
            x if batch.batch_shape else x[None] for x, batch in zip(arrays, batches, strict=True)
        ]
        return array_module.concatenate(
            parts, axis, dtype=bool if leaves[0].dtype == bool else dtype
        )

    return jax.tree.map(join, *batches)


_concatenate_on_device = jit(functools.partial(_concatenate, array_module=jnp), static_argnums=1)
