"""Zellner's g-prior."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .. import _linalg as la
from .._core.compilation import jit_data_function
from .._core.datasets import DataSet, check_data, whiten
from .._core.normal_gamma import NormalGamma, build_state
from .._host import get_float_dtype
from .._noise import Precision
from .._validation import Data, as_real, check_concrete_values

_EXCLUSION_PENALTY = 2.0**24
"""√precision of an excluded coefficient over its column's length. It fixes the coefficient at 0."""

_MAX_EXCLUDED_FRACTION = 4 * float(np.finfo(np.float32).eps)
"""A column with more of its length outside the earlier ones holds more than rounding error."""


def g_prior(
    X: Data, g: ArrayLike, P: Precision = None, mask: Data | None = None, *, intercept: bool = False
) -> NormalGamma:
    """Builds Zellner's prior, β | τ ~ N(0, g(τXᵀPX)⁻¹) with p(τ) ∝ 1/τ.

    A column that is zero, or a combination of those before it, is left out of the model, with its
    coefficient held at 0. So `X * subset` gives every subset one shape, and one `vmap` fits all.

    Args:
        X: The design that `update` will get, `(n, p)`.
        g: The ratio of the prior's variance to that of the least-squares estimate.
        P: The noise precision that `update` will get.
        mask: The mask that `update` will get.
        intercept: Whether the first column of X is an intercept. Its prior is then flat, and that
            of the others is the g-prior of the centred columns.

    Returns:
        An improper prior. Compare posteriors from such priors with `compare_evidence`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `g` is not a positive scalar, or the data are invalid as in `update`.
    """
    design = as_real("X", X)
    scale = as_real("g", g)
    if scale.shape:
        raise ValueError(f"g must be a scalar, but got shape {scale.shape}. Use `jax.vmap`.")
    check_concrete_values(lambda g: (g > 0) & (g < np.inf), "g must be positive and finite", scale)
    data = check_data(design, np.zeros(design.shape[:1], design.dtype), P, mask)
    return (_build_with_intercept if intercept else _build_without_intercept)(data, scale)


def _build_g_prior(data: DataSet, g: Array, intercept: bool) -> NormalGamma:
    dtype = get_float_dtype(data.X.dtype)
    p = data.X.shape[1]
    whitened = whiten(data._replace(nuisance=data.X[:, :1] if intercept else None), dtype)
    is_slope = jnp.arange(p) >= int(intercept)
    scale = 1 / jnp.sqrt(jnp.where(g > 0, g, jnp.nan)).astype(dtype)
    columns = whitened.rows.apply_scale(whitened.rows.X) * jnp.where(is_slope, scale, 0)[None]
    removed = jnp.zeros(p, dtype) if whitened.removed is None else whitened.removed * scale
    data_factor = la.factor_columns(columns)

    data_root = lax.stop_gradient(data_factor.root.value)
    lengths = la.replace_zeros(jnp.hypot(la.norm(data_root, axis=0), removed))
    tolerance = min(la.get_rank_tolerance(dtype), _MAX_EXCLUDED_FRACTION)
    vectors = la.orthonormalize_columns(data_root, tolerance * lengths).vectors
    is_excluded = jnp.all(vectors == 0, axis=0) & is_slope
    penalty_rows = jnp.diag(jnp.where(is_excluded, _EXCLUSION_PENALTY * lengths, 0))
    factor = la.add_rows(data_factor, la.Rows(penalty_rows, jnp.zeros_like(penalty_rows[:, :1])))

    root = la.read_factor(factor).root
    is_flat = la.find_dependent_columns(root, removed)
    log_determinant = jnp.sum(jnp.log(jnp.where(is_flat, 1, la.get_diagonal(root))))
    a = jnp.asarray(-0.5 * intercept, dtype)
    return build_state(factor, a, jnp.zeros((), dtype), log_determinant, is_flat)


_build_with_intercept = jit_data_function(functools.partial(_build_g_prior, intercept=True))
_build_without_intercept = jit_data_function(functools.partial(_build_g_prior, intercept=False))
