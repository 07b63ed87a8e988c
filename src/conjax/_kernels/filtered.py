"""`update_qr` for rows that come from a filter, such as the whitening of AR noise.

The results are the same. But where `vmap` runs over filters on one design, that design is reduced
once, and no model's filtered copy of it is made.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import Float

from .._transforms.primitives import define_batching
from .lowering import bind_primitive
from .operands import CompensatedFactor, Rows
from .qr import (
    batch_update,
    reduce_rows,
    unflatten_factor,
    unflatten_operands,
    update_models,
    update_qr_p,
)


class Filter(NamedTuple):
    """From t = order on, row t becomes Σₗ taps[l]·rows[t − l]."""

    taps: Float[Array, " lags"]

    def get_lags(self, rows: Float[Array, "n ..."]) -> list[Float[Array, "filtered ..."]]:
        n = len(rows)
        order = len(self.taps) - 1
        return [rows[order - lag : n - lag] for lag in range(order + 1)]

    def combine(self, lagged: list[Array]) -> Array:
        first, *rest = (tap * part for tap, part in zip(self.taps, lagged, strict=True))
        return sum(rest, first)

    def apply(self, rows: Float[Array, "n ..."]) -> Float[Array, "filtered ..."]:
        return self.combine(self.get_lags(rows))


class Source(NamedTuple):
    """The rows before a filter, and that filter."""

    X: Float[Array, "n p"]
    Y: Float[Array, "n *k"]
    """Not reshaped, since under `vmap` that would copy it."""
    filter: Filter


# The operands are those of `update_qr_p`, after the leaves of `Source`, which a `vmap` drops.
_filtered_p = Primitive("conjax_update_qr_filtered")
_filtered_p.multiple_results = True
_SOURCE_LEAF_COUNT = 3


def update_qr_filtered(factor: CompensatedFactor, rows: Rows, source: Source) -> CompensatedFactor:
    operands = [leaf[None] for leaf in jax.tree.leaves((factor, rows))]
    results = bind_primitive(_filtered_p, *jax.tree.leaves(source), *operands)
    return unflatten_factor([leaf[0] for leaf in results])


def _ignore_source(*leaves: Array) -> list[Array]:
    return update_qr_p.bind(*leaves[_SOURCE_LEAF_COUNT:])


def _batch_filtered(leaves: list[Array], axes: list[int | None]) -> tuple[list[Array], list]:
    X, _, taps = leaves[:_SOURCE_LEAF_COUNT]
    X_axis, _, taps_axis = axes[:_SOURCE_LEAF_COUNT]
    if X_axis is None and taps_axis is not None:
        n, p = X.shape
        size = taps.shape[taps_axis]
        lag_count = taps.shape[1 - taps_axis]
        if size > 2 * lag_count and n > 2 * lag_count * p:
            results = jax.vmap(_reduce_then_filter, tuple(axes))(*leaves)
            return results, [0] * len(results)
    return batch_update(leaves[_SOURCE_LEAF_COUNT:], axes[_SOURCE_LEAF_COUNT:])


def _reduce_then_filter(design: Array, Y: Array, taps: Array, *leaves: Array) -> list[Array]:
    """Reduces the design and its lags as one matrix, and filters the few rows that are left."""
    factor, rows = unflatten_operands(leaves)
    filter = Filter(taps)
    order = len(taps) - 1
    first = jax.tree.map(lambda leaf: leaf[:, :order], rows)
    lagged = jnp.concatenate(filter.get_lags(design), axis=1)
    reduced = reduce_rows(Rows(lagged[None], filter.apply(Y).reshape(1, len(lagged), -1)))
    # XLA vectorises a sum of padded parts, and not their concatenation.
    padded = jnp.pad(reduced.X, ((0, 0), (order, 0), (0, 0)))
    X = jnp.pad(first.X, ((0, 0), (0, reduced.X.shape[1]), (0, 0)))
    X += filter.combine(jnp.split(padded, order + 1, axis=2))
    return jax.tree.leaves(
        update_models(factor, Rows(X, jnp.concatenate([first.Y, reduced.Y], axis=1)))
    )


_filtered_p.def_impl(_ignore_source)
_filtered_p.def_effectful_abstract_eval(
    lambda *leaves: update_qr_p.abstract_eval(*leaves[_SOURCE_LEAF_COUNT:])
)
mlir.register_lowering(_filtered_p, mlir.lower_fun(_ignore_source))
define_batching(_filtered_p, _batch_filtered)
