"""Marginal distributions of coefficients, contrasts, the noise variance and new rows."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from .. import _linalg as la
from .._core.padding import choose_row_count, pad_array, trim_rows
from .._core.parameters import KnownVarianceParameters, Parameters
from .._core.state import AbstractState, check_state, map_models
from .._host import AnyArray, copy_host_array
from .._noise import Precision, as_weights
from .._special import compute_f_tail
from .._transforms.isolation import set_nan_unless
from .._validation import Data, as_real, check_concrete_values
from .distributions import InverseGamma, PointMass, StudentT


def _as_rows(name: str, rows: Data, state: AbstractState, *, copy: bool = True) -> AnyArray:
    check_state("state", state)
    array = as_real(name, rows, copy=copy)
    p = state.num_coefficients
    if array.ndim not in (1, 2) or array.shape[-1] != p:
        raise ValueError(
            f"{name} must have shape ({p},) or (rows, {p}), with one entry for each coefficient, "
            f"but got {array.shape}. For a different {name} in each model, use `jax.vmap`."
        )
    return array


def coefficients(state: AbstractState) -> StudentT:
    """Computes the marginal distribution of each coefficient.

    Args:
        state: The posterior.

    Returns:
        Student's t distributions with 2a degrees of freedom, shaped like `state.mean`.

    Raises:
        TypeError: If `state` is not a state.
    """
    return map_models(state, _compute_coefficients)


def _compute_coefficients(model: Parameters) -> StudentT:
    scale = model.scale_by_noise(la.norm(la.invert(model.root), axis=1))
    return StudentT(2 * model.a, model.get_mean(), model.reshape_responses(scale))


def contrast(state: AbstractState, c: Data) -> StudentT:
    """Computes the marginal distribution of the linear combination cᵀβ.

    Args:
        state: The posterior.
        c: One contrast `(p,)`, or several `(m, p)`.

    Returns:
        Student's t distributions, shaped like `state.b`. Several contrasts add a last axis.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `c` does not have one entry for each coefficient.
    """
    return map_models(state, _compute_contrast, _as_rows("c", c, state))


def _compute_contrast(model: Parameters, c: Array) -> StudentT:
    rows = jnp.atleast_2d(c).astype(model.root.dtype)
    loc = set_nan_unless(model.is_identified, la.matmul(model.finite_means, rows.T))
    scale = model.scale_by_noise(la.norm(la.solve_right(rows, model.root), axis=1))
    shape = model.response_shape + c.shape[:-1]
    return StudentT(2 * model.a, loc.reshape(shape), scale.reshape(shape))


def noise_variance(state: AbstractState) -> InverseGamma | PointMass:
    """Computes the marginal distribution of σ² = 1/τ.

    Args:
        state: The posterior.

    Returns:
        Inverse gamma distributions, shaped like `state.b`; or for a known variance, point masses.

    Raises:
        TypeError: If `state` is not a state.
    """
    return map_models(state, _compute_noise_variance)


def _compute_noise_variance(model: Parameters) -> InverseGamma | PointMass:
    if isinstance(model, KnownVarianceParameters):
        return PointMass(model.reshape_responses(set_nan_unless(model.is_finite, model.variance)))
    b = model.reshape_responses(set_nan_unless(model.is_identified, model.b))
    return InverseGamma(model.a.reshape((1,) * b.ndim), b)


def credibility(state: AbstractState, C: Data) -> Float[Array, "*models"]:
    """Computes the posterior mass of the largest credible region that excludes Cβ = 0.

    Under `flat_prior`, this is 1 minus the p-value of the F test.

    Args:
        state: The posterior.
        C: One constraint `(p,)`, or one in each row of `(m, p)`.

    Returns:
        Probabilities, shaped like `state.b`. They are NaN for a model that is not `ok`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `C` has the wrong shape, or its concrete rows are not independent.
    """
    constraints = _as_rows("C", C, state)
    constraints = constraints.reshape(-1, constraints.shape[-1])
    requirement = "The rows of C must be finite and independent"
    check_concrete_values(_has_independent_rows, requirement, constraints)
    return map_models(state, _compute_credibility, constraints)


def _has_independent_rows(C: np.ndarray) -> bool:
    if not C.size or not np.isfinite(C).all():
        return False
    for axis in (0, 1):
        C = C / np.maximum(np.abs(C).max(axis, keepdims=True), np.finfo(C.dtype).tiny)
    return bool(np.linalg.matrix_rank(C) == len(C))


def _compute_credibility(model: Parameters, C: Array) -> Array:
    """The F distribution function at (Cμ)ᵀ(CΛ⁻¹Cᵀ)⁻¹(Cμ)·a/(mb), for m constraints (P134).

    With a known variance, its limit is the χ² distribution function.
    """
    C = C.astype(model.root.dtype)
    # CΛ⁻¹Cᵀ is the Gram matrix of R⁻ᵀCᵀ, and is factored without being formed.
    root = la.read_factor(la.factor_columns(la.solve_right(C, model.root).T)).root
    whitened = la.solve(root, la.matmul(C, model.means.T), transpose=True)
    squares = jnp.sum(whitened**2, axis=0)
    if isinstance(model, KnownVarianceParameters):
        ratios = squares / (2 * model.variance)
        tails = lax.igammac(jnp.full_like(ratios, len(C) / 2), la.replace_zeros(ratios))
    else:
        ratios = squares / (2 * model.b)
        compute_tails = jnp.vectorize(lambda ratio: compute_f_tail(ratio, len(C), model.a))
        tails = compute_tails(la.replace_zeros(ratios))
    tails = jnp.where(ratios == 0, 1, tails)
    is_valid = model.is_proper & ~jnp.any(la.find_dependent_columns(root, jnp.zeros_like(root[0])))
    return model.reshape_responses(set_nan_unless(is_valid, jnp.maximum(1 - tails, 0)))


def predict(state: AbstractState, X: Data, P: Precision = None, *, noise: bool = True) -> StudentT:
    """Computes the predictive distribution of y at each new row.

    Args:
        state: The posterior.
        X: New rows `(n, p)`, or one row `(p,)`.
        P: The noise precision of the new rows: None, a scalar, or weights `(n,)`.
        noise: If False, the result is the distribution of Xβ.

    Returns:
        The marginal Student's t distribution of each row, shaped like y after any batch axes.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `X` has the wrong shape, or `P` is invalid or describes correlated noise.
    """
    rows = _as_rows("X", X, state, copy=False)
    precision = as_weights(P, rows.shape[0] if rows.ndim == 2 else 1, None, "predict")
    weights = np.ones(()) if precision is None else precision.weights
    weights = weights if noise else np.full((), np.inf)
    cost = math.prod(state.batch_shape)
    size = choose_row_count([rows, weights], state.response_shape, cost) if rows.ndim == 2 else None
    if size is None:
        return map_models(state, _predict, copy_host_array(rows), weights)
    weights = pad_array(weights, size) if weights.ndim else weights
    predictions = map_models(state, _predict, pad_array(rows, size), weights)
    return trim_rows(predictions, len(rows), axis=len(state.batch_shape))


def _predict(model: Parameters, X: Array, weights: Array) -> StudentT:
    rows = jnp.atleast_2d(X).astype(model.root.dtype)
    weights = jnp.asarray(weights, model.root.dtype)
    noise = jnp.where(weights >= 0, 1 / la.replace_zeros(weights), jnp.nan)
    relative_variance = jnp.sum(la.solve_right(rows, model.root) ** 2, axis=1) + noise
    loc = set_nan_unless(model.is_identified[None], la.matmul(rows, model.finite_means.T))
    scale = model.scale_by_noise(la.safe_sqrt(relative_variance)).T
    scale += jnp.where(weights == 0, jnp.inf, 0).reshape(-1, 1)
    shape = X.shape[:-1] + model.response_shape
    return StudentT(2 * model.a, loc.reshape(shape), scale.reshape(shape))
