"""The primitive that makes rows orthogonal, by one-sided Jacobi rotations."""

import functools

from jax import Array
from jax.core import ShapedArray
from jaxtyping import Float

from .._transforms.primitives import define_batching
from .lowering import add_batch_axis, bind_primitive, define_primitive, get_result_type


def rotate_until_orthogonal(
    rows: Float[Array, "p m"], initial_overlap: Float[Array, ""]
) -> tuple[Float[Array, "p m"], Float[Array, ""]]:
    """Rotates pairs of `rows` until their first p entries are orthogonal.

    Sweeps over all pairs run while the largest squared cosine of the last one, or at first
    `initial_overlap`, is above `FINAL_OVERLAP`. The second result is that of the last sweep.
    """
    rows, overlap = bind_primitive(_rotate_p, rows, initial_overlap.reshape(1, 1), batch_rank=0)
    return rows, overlap[0, 0]


def _get_result_types(*types: ShapedArray, batch_rank: int) -> list[ShapedArray]:
    return [get_result_type(types, batch_rank, like.shape[-2:], like.dtype) for like in types]


_rotate_p = define_primitive(
    "rotate_until_orthogonal",
    _get_result_types,
    lambda backend, *operands: backend.rotate_until_orthogonal(*operands),
)
define_batching(_rotate_p, functools.partial(add_batch_axis, _rotate_p))
