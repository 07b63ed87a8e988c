"""What the layers of all frameworks share: their arrays, their prior and a stored posterior."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from .._core.batching import check_type
from .._core.normal_gamma import NormalGamma, build_proper_state
from .._transforms.caching import jit
from .._validation import as_count, as_dtype, as_real

type Storage = dict[str, Array]
"""The leaves of a posterior by name, and a flag. Any checkpoint format can hold plain arrays."""

_FLAG_NAME = "is_stored"


class PriorArrays(NamedTuple):
    """The trainable arrays, every value of which is a proper prior."""

    mean: Float[Array, "*k p"]
    free_root: Float[Array, "p p"]
    """Λ = RᵀR. Above the diagonal, R's rows over their pivots; on it, the pivots, unconstrained."""
    free_a: Float[Array, ""]
    free_b: Float[Array, "*k"]


def create_arrays(
    in_features: int, out_features: int | None, dtype: DTypeLike | None
) -> PriorArrays:
    """The arrays for μ = 0, Λ = I and a = b = 1."""
    p = as_count("in_features", in_features)
    dtype = as_dtype(dtype)
    response_shape = () if out_features is None else (as_count("out_features", out_features),)
    shapes = (*response_shape, p), (p, p), (), response_shape
    return PriorArrays(*(jnp.asarray(np.zeros(shape, dtype)) for shape in shapes))


def _map_to_positive(free: Array) -> Array:
    """1 at 0, and like exp near it; but it grows and shrinks too slowly to overflow or vanish."""
    return jnp.exp(jnp.arcsinh(free))


@jit
def build_prior(arrays: PriorArrays) -> NormalGamma:
    # Mixed-precision training may have cast them to 16 bits, which is too few to compute in.
    mean, free_root, free_a, free_b = (jnp.asarray(as_real("The layer", x)) for x in arrays)
    unit_root = jnp.triu(free_root, 1) + jnp.eye(len(free_root), dtype=mean.dtype)
    root = _map_to_positive(jnp.diag(free_root))[:, None] * unit_root
    return build_proper_state(root, mean, _map_to_positive(free_a), _map_to_positive(free_b))


def _name_leaves(state: NormalGamma) -> Storage:
    return {
        jax.tree_util.keystr(path, simple=True, separator="_").strip("_"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


@jit
def create_storage(arrays: PriorArrays) -> Storage:
    """Storage that holds no posterior yet."""
    types = _name_leaves(jax.eval_shape(build_prior, arrays))
    return jax.tree.map(jnp.zeros_like, types) | {_FLAG_NAME: jnp.array(False)}


@jit
def write_storage(arrays: PriorArrays, posterior: NormalGamma) -> Storage:
    """Storage that holds `posterior`, in the layer's dtype."""
    check_type("posterior", posterior, NormalGamma)
    like = jax.eval_shape(build_prior, arrays)
    expected, actual = (
        f"{x.num_coefficients} coefficients, response shape {x.response_shape}, batch shape "
        f"{x.batch_shape} and {'a known' if x.has_known_variance else 'an unknown'} variance"
        for x in (like, posterior)
    )
    if actual != expected:
        raise ValueError(f"posterior must have {expected}, as the layer has, but has {actual}.")
    stored = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), posterior, like)
    return _name_leaves(lax.stop_gradient(stored)) | {_FLAG_NAME: jnp.array(True)}


@jit
def read_storage(arrays: PriorArrays, storage: Storage) -> NormalGamma:
    """The stored posterior as a constant, or the current prior if none has been stored."""
    prior = build_prior(arrays)
    leaves = lax.stop_gradient([storage[name] for name in _name_leaves(prior)])
    stored = jax.tree.structure(prior).unflatten(leaves)
    return jax.tree.map(functools.partial(jnp.where, storage[_FLAG_NAME]), stored, prior)
