"""Estimates AR noise by the method of moments.

The estimate is the process under which the residuals are expected to have the autocorrelations that
they do have. That removes the bias from fitting the design. The equations are solved for partial
autocorrelations, in which they are near the identity and the stationary region is a box.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .. import _linalg as la
from .._core.compilation import factor_before_rounding
from .._core.datasets import DataSet, check_data
from .._core.padding import pad_rows
from .._noise import from_partial_autocorrelations, to_partial_autocorrelations
from .._transforms.caching import jit
from .._transforms.chunked_vmap import map_in_chunks
from .._transforms.control_flow import create_counter, loop_while
from .._transforms.derivatives import compute_sparse_jvp, define_jvp
from .._transforms.isolation import replace_nonfinite, set_nan_unless
from .._validation import Data, as_count
from .residual_moments import (
    ResidualDesign,
    analyze_design,
    measure_autocorrelations,
    predict_autocorrelations,
)

_MAX_NEWTON_STEPS = 30


def estimate_ar(
    X: Data, y: Data, order: int = 1, mask: Data | None = None, *, nuisance: Data | None = None
) -> Float[Array, "*k order"]:
    """Estimates the coefficients of AR noise in y = Xβ + ε, corrected for the bias of residuals.

    Args:
        X: The design, `(n, p)`, of any rank. Its rows are equally spaced in time.
        y: The response, `(n,)`, or `(n, k)` for k responses with coefficients of their own.
        order: The number of coefficients.
        mask: `(n,)` booleans, or `(n, k)` for each response, False for unobserved rows. Those may
            hold NaN, and keep their position in time.
        nuisance: `(n, q)` further regressors, such as a drift.

    Returns:
        Stationary coefficients for `AR`, `(order,)` or `(k, order)`. They are 0 where the residuals
        say nothing about the noise, as after a perfect fit, and NaN where observed data are NaN.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the shapes do not agree, or `order` is not a positive integer.
    """
    data = check_data(X, y, None, mask, nuisance, copy=False, mask_responses=True)
    return _estimate_checked(pad_rows(data), order=as_count("order", order))


def _estimate_responses(data: DataSet, order: int) -> Float[Array, "*k order"]:
    data = data.replicate_rows()
    n = len(data.X)
    if n <= order:
        return jnp.zeros((*data.response_shape, order), data.dtype)
    columns = [data.X] if data.nuisance is None else [data.nuisance, data.X]
    X = jnp.concatenate(columns, axis=1, dtype=data.dtype)
    y = jnp.asarray(data.y, data.dtype)
    mask = jnp.ones(n, bool) if data.mask is None else jnp.asarray(data.mask)
    if data.has_response_masks:

        def estimate_masked(X: Array, y: Array, mask: Array) -> Array:
            return _estimate_response(analyze_design(X, mask, order), y)

        return jax.vmap(lambda y, mask: map_in_chunks(estimate_masked, X, y, mask), 1)(y, mask)
    design = analyze_design(X, mask, order)

    def estimate(y: Array) -> Array:
        return map_in_chunks(_estimate_response, design, y)

    return estimate(y) if y.ndim == 1 else jax.vmap(estimate, 1)(y)


_estimate_checked = factor_before_rounding(
    _estimate_responses, functools.partial(jit, static_argnames="order")
)


class _Equations(NamedTuple):
    """The moment equations of one response."""

    design: ResidualDesign
    target: Float[Array, " order"]
    """The partial autocorrelations of the residuals."""
    bounds: Float[Array, " order"]
    """The largest magnitude of each unknown. It is 0 for one that the data do not determine."""

    def compute_errors(self, partials: Float[Array, " order"]) -> Float[Array, " order"]:
        expected = predict_autocorrelations(self.design, partials)
        return _convert_to_partials(jnp.where(self.bounds > 0, expected, 0)) - self.target


def _estimate_response(design: ResidualDesign, y: Float[Array, " n"]) -> Float[Array, " order"]:
    y = jnp.where(design.mask, y, 0)
    autocorrelations, is_informative = measure_autocorrelations(design, replace_nonfinite(y))
    # A series cannot resolve a correlation time beyond its own length.
    margin = jnp.maximum(1 / (1 + jnp.sum(design.mask, dtype=y.dtype)), 8 * jnp.finfo(y.dtype).eps)
    bounds = jnp.where(is_informative, 1 - margin, 0)
    partials = _solve_equations(_Equations(design, _convert_to_partials(autocorrelations), bounds))
    bias = _compute_sampling_bias(partials) / jnp.maximum(design.pair_counts[0], 1)
    coefficients = from_partial_autocorrelations(jnp.clip(partials - bias, -bounds, bounds))
    return set_nan_unless(design.is_finite & jnp.all(jnp.isfinite(y)), coefficients)


def _convert_to_partials(autocorrelations: Float[Array, " order"]) -> Float[Array, " order"]:
    """The Levinson–Durbin recursion. A lag after a perfect predictor gets 0."""
    partials = autocorrelations[:1]
    for lag in range(1, len(autocorrelations)):
        predictor = from_partial_autocorrelations(partials)
        earlier = autocorrelations[:lag]
        variance = 1 - jnp.sum(predictor * earlier)
        covariance = autocorrelations[lag] - jnp.sum(predictor * earlier[::-1])
        partials = jnp.append(partials, covariance / jnp.where(variance > 0, variance, jnp.inf))
    return partials


def _solve_near_identity(matrix: Float[Array, "q q"], right: Float[Array, " q"]) -> Array:
    """Gauss–Jordan elimination, which fuses across a batch where a library call would not.

    A pivot that is not positive counts as 1, so that a Newton step keeps its direction.
    """
    for index, unit in enumerate(np.eye(len(matrix), dtype=matrix.dtype)):
        pivot = jnp.where(matrix[index, index] > 0, matrix[index, index], 1)
        multipliers = jnp.where(unit == 1, pivot - 1, matrix[:, index]) / pivot
        matrix = matrix - multipliers[:, None] * matrix[index, None]
        right = right - multipliers * right[index]
    return right


def _linearize_errors(equations: _Equations, partials: Array) -> tuple[Array, Array]:
    """The Jacobian of the errors, and the errors."""
    return jax.jacfwd(lambda x: (equations.compute_errors(x),) * 2, has_aux=True)(partials)


def _compute_step(jacobian: Array, errors: Array, is_fixed: Bool[Array, " order"]) -> Array:
    """The change in the unknowns that cancels `errors`, in the equations that are not fixed."""
    matrix = jnp.where(is_fixed[:, None], jnp.eye(len(errors), dtype=errors.dtype), jacobian)
    return _solve_near_identity(matrix, jnp.where(is_fixed, 0, -errors))


def _differentiate_solution(partials: Array, arguments: tuple, tangents: tuple) -> Array:
    (equations,) = arguments
    _, errors = compute_sparse_jvp(lambda x: x.compute_errors(partials), arguments, tangents)
    jacobian, _ = _linearize_errors(equations, partials)
    return _compute_step(jacobian, errors, jnp.abs(partials) >= equations.bounds)


@define_jvp(_differentiate_solution)
def _solve_equations(equations: _Equations) -> Float[Array, " order"]:
    """Newton's method, projected on the bounds."""
    _, target, bounds = equations
    # Convergence is quadratic, so the error after a step of this size is rounding.
    tolerance = float(jnp.finfo(target.dtype).eps) ** 0.5

    def take_step(carry: tuple) -> tuple:
        partials, _, count = carry
        jacobian, errors = _linearize_errors(equations, partials)
        is_fixed = (jnp.abs(partials) >= bounds) & (errors * partials <= 0)
        step = replace_nonfinite(_compute_step(jacobian, errors, is_fixed))
        updated = jnp.clip(partials + step, -bounds, bounds)
        return updated, jnp.abs(updated - partials), count + 1

    def should_continue(carry: tuple) -> Array:
        _, changes, count = carry
        return jnp.any(changes > tolerance) & (count < _MAX_NEWTON_STEPS)

    start = jnp.clip(target, -bounds, bounds), jnp.ones_like(target), create_counter(target)
    return loop_while(should_continue, take_step, start, closure=equations)[0]


def _compute_sampling_bias(partials: Float[Array, " order"]) -> Float[Array, " order"]:
    """n times the bias that an estimate from n rows has even without regressors.

    In the polynomial a = (1, −φ) that bias is linear, −Ba (Shaman and Stine, 1988). For one
    coefficient it is −2φ. The result is the equivalent change in `partials`.
    """
    order = len(partials)
    parity = order % 2
    matrix = np.diag(np.arange(order + 1.0))
    for index in range((order + 1) // 2):
        rows = slice(index + 2 - parity, order - index + 1, 2)
        matrix[rows, order - index] += 1
        if index >= parity:
            matrix[rows, index - parity] -= 1
    coefficients = from_partial_autocorrelations(partials)
    polynomial = jnp.insert(-coefficients, 0, 1)
    bias = la.sum_along(jnp.asarray(matrix[1:], partials.dtype) * polynomial[None], axis=1)
    return jax.jvp(to_partial_autocorrelations, (coefficients,), (bias,))[1]
