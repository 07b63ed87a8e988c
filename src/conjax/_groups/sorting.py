"""Sorts indices by group into chunks of one size."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Int

from .._transforms.sharding import unify_varying_axes


class Chunks(NamedTuple):
    """Each group has one or more consecutive chunks, which its indices fill in their order."""

    indices: Int[Array, "chunks size"]
    """Unused entries hold n, which is past the end."""
    positions: Int[Array, " chunks"]
    """Each chunk's index within its group, or 0 if it is unused."""
    first_of_group: Int[Array, " groups"]


def sort_into_chunks(
    ids: Int[Array, " n"], group_count: int, chunk_count: int, chunk_size: int
) -> Chunks:
    """Leaves out the id `group_count`. It needs n // `chunk_size` + `group_count` chunks."""
    n = len(ids)
    ids = ids.astype(jnp.int32)
    zeros = jnp.zeros(group_count + 1, jnp.int32)
    ids, zeros = unify_varying_axes(ids, zeros)
    sizes, ranks = lax.platform_dependent(
        ids, zeros, cpu=_rank_by_counting, default=_rank_by_sorting
    )
    # `lax.div` is one operation, where `//` compiles several kernels.
    counts = lax.div(jnp.maximum(sizes[:-1] - 1, 0), jnp.int32(chunk_size)) + 1
    first_of_group = jnp.cumsum(counts, dtype=jnp.int32) - counts
    slots = first_of_group.at[ids].get(mode="fill", fill_value=chunk_count) * chunk_size + ranks
    indices = jnp.full(chunk_count * chunk_size, n, jnp.int32)
    indices = indices.at[slots].set(jnp.arange(n, dtype=jnp.int32), mode="drop")
    indices = indices.reshape(chunk_count, chunk_size)
    first_ranks = ranks.at[indices[:, 0]].get(mode="fill", fill_value=0)
    return Chunks(indices, lax.div(first_ranks, jnp.int32(chunk_size)), first_of_group)


@sequential_vmap
def _rank_by_counting(ids: Int[Array, " n"], zeros: Int[Array, " groups"]) -> tuple[Array, Array]:
    """The size of each group, and each entry's rank in its group. XLA's sort is slow on a CPU."""

    def count_entry(sizes: Array, group: Array) -> tuple[Array, Array]:
        # Reading after the write lets XLA update in place.
        sizes = lax.dynamic_update_index_in_dim(sizes, sizes[group] + 1, group, 0)
        return sizes, sizes[group] - 1

    return lax.scan(count_entry, zeros, ids)


def _rank_by_sorting(ids: Int[Array, " n"], zeros: Int[Array, " groups"]) -> tuple[Array, Array]:
    """`_rank_by_counting`, in parallel."""
    sizes = zeros.at[ids].add(1)
    indices = jnp.arange(len(ids), dtype=jnp.int32)
    sorted_indices = jnp.zeros_like(ids).at[jnp.argsort(ids)].set(indices)
    return sizes, sorted_indices - (jnp.cumsum(sizes, dtype=jnp.int32) - sizes)[ids]
