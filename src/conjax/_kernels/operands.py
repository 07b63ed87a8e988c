"""The operands of `update_qr`. Inside a kernel each array is a `Tensor`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from .compensated import Compensated


class CompensatedFactor(NamedTuple):
    """An upper triangular R, Z and the residual sums of squares, each with its rounding error."""

    root: Compensated
    """Of shape `(*#models, p, p)`."""
    projection: Compensated
    """Of shape `(*#models, p, #k)`."""
    residual: Compensated
    """Of shape `(*#models, 1, #k)`."""

    @staticmethod
    def create_empty(p: int, dtype: DTypeLike) -> "CompensatedFactor":
        """The factor of no rows, with a leading axis of length 1."""
        shapes = [(p, p), (p, 1), (1, 1)]
        return CompensatedFactor(
            *(Compensated.from_value(jnp.zeros((1, *shape), dtype)) for shape in shapes)
        )


class Rows(NamedTuple):
    """Rows of [X | Y], each times its `scale`. A row with scale 0 may hold anything.

    The scale is a separate operand, so that weights and masks need no copy of X and Y.
    """

    X: Float[Array, "*#models n p"]
    Y: Float[Array, "*#models n k"]
    scale: Float[Array, "*#models n"] | None = None

    def apply_scale(self, columns: Array) -> Array:
        """`columns`, taken from X or Y, with the scale applied."""
        if self.scale is None:
            return columns
        scale = self.scale[..., None].astype(columns.dtype)
        return jnp.where(scale == 0, 0, columns) * scale


def count_models(operands: Any) -> Any:
    """The length of the leading axis, which is 1 in an array that all models share."""
    return jnp.broadcast_shapes(*(leaf.shape[:1] for leaf in jax.tree.leaves(operands)))[0]


def get_update_shapes(rows: Rows) -> list[tuple[int, int]]:
    """The shapes of the fields of the `CompensatedFactor` from `update_qr`, for one model."""
    p, k = rows.X.shape[-1], rows.Y.shape[-1]
    return [(p, p), (p, k), (1, k)]


def get_update_types(factor: CompensatedFactor, rows: Rows, needs_root_error: bool) -> Any:
    count = count_models((factor, rows))
    root, projection, residual = (
        [jax.ShapeDtypeStruct((count, *shape), factor.root.value.dtype)] * 2
        for shape in get_update_shapes(rows)
    )
    root = root if needs_root_error else [root[0], None]
    return CompensatedFactor(*map(Compensated._make, (root, projection, residual)))


def get_segment_types(rows: Rows, segment_count: int) -> Any:
    """The types of the float64 rows that replace `rows`, if they are reduced in segments.

    Each segment becomes p + 1 rows: its triangle [R | Z], then [0 | residual norms].
    """
    p, k = rows.X.shape[2], rows.Y.shape[2]
    shape = count_models(rows), segment_count * (p + 1)
    return Rows._make([*(jax.ShapeDtypeStruct((*shape, width), "f8") for width in (p, k)), None])
