"""Loops that process models or rows in chunks of bounded memory."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from .sharding import unify_varying_axes

CPU_CHUNK_SIZE = 2**20
"""The number of array entries in a chunk that stays in a CPU's cache."""

ACCELERATOR_CHUNK_SIZE = 2**25
"""The number of array entries in a chunk that occupies a whole accelerator."""

CPU_CHUNK_MODELS = 64
"""The models in a chunk whose loops XLA vectorises across models, on a CPU.

With more, small matrices leave the L1 cache. With under 40, XLA does not vectorise the loops.
"""

_VECTOR_LENGTH = 8


def divide_up(dividend: Any, divisor: int) -> Any:
    return -(-dividend // divisor)


def lower_by_platform(primitive: Primitive, lower: Callable) -> None:
    """Registers a lowering rule whose first argument is the platform's chunk size."""
    mlir.register_lowering(primitive, functools.partial(lower, ACCELERATOR_CHUNK_SIZE))
    mlir.register_lowering(primitive, functools.partial(lower, CPU_CHUNK_SIZE), platform="cpu")


def call_with_platform_scale[Tree](function: Callable[[int], Tree]) -> Tree:
    """`function(scale)`, where the platform's chunks are `scale` times as large as a CPU's."""
    scale = ACCELERATOR_CHUNK_SIZE // CPU_CHUNK_SIZE
    return lax.platform_dependent(cpu=lambda: function(1), default=lambda: function(scale))


def concatenate_chunks[Tree](
    compute_chunk: Callable[[Array | int, int], Tree], length: int, max_size: int
) -> Tree:
    """Concatenates `compute_chunk(start, size)` on axis 0. The last chunk may overlap."""
    max_size = max(max_size, 1)
    if length <= max_size:
        return compute_chunk(0, length)
    size = divide_up(length, divide_up(length, max_size))
    if max_size >= CPU_CHUNK_MODELS:
        size = min(divide_up(size, _VECTOR_LENGTH) * _VECTOR_LENGTH, max_size)
    compute_from = jax.jit(lambda start: compute_chunk(start, size))

    def allocate(chunk: jax.ShapeDtypeStruct) -> Array:
        return unify_varying_axes(jnp.empty((length, *chunk.shape[1:]), chunk.dtype), chunk)[0]

    def store_chunk(index: Array, results: Tree) -> Tree:
        start = jnp.minimum(index * size, length - size)
        return jax.tree.map(
            lambda result, chunk: lax.dynamic_update_slice_in_dim(result, chunk, start, 0),
            results,
            compute_from(start),
        )

    results = jax.tree.map(allocate, compute_from.eval_shape(0))
    return lax.fori_loop(0, divide_up(length, size), store_chunk, results)
