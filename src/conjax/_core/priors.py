"""Checks a prior's hyperparameters, and factors them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Bool, Float

from .. import _linalg as la
from .._host import AnyArray, get_float_dtype
from .._linalg import Compensated
from .._transforms.caching import jit
from .._transforms.isolation import replace_nonfinite, set_nan_unless
from .._transforms.tracing import is_concrete, make_eager
from .._validation import (
    Data,
    as_real,
    check_concrete_values,
    check_float32_range,
    check_unlabelled,
    is_nonnegative,
)
from . import statistics as stats
from .compilation import run_in_float64
from .metadata import PriorMetadata
from .noise_priors import NoisePrior, WishartPrior, create_gamma_prior, create_known_variance
from .statistics import Statistics

_VMAP_HINT = "To build many models, use `jax.vmap`."

type Prior = tuple[Statistics, PriorMetadata]


class _FactoredPrecision(NamedTuple):
    factor: la.Factor
    """The factor of βᵀΛβ, or NaN if Λ is invalid."""
    is_flat: Bool[Array, " p"]
    flat_count: Float[Array, ""]
    log_root_determinant: Float[Array, ""]
    """½log|Λ|, over the directions that are not flat."""


type _CheckedMatrix = AnyArray | _FactoredPrecision
"""A scalar, a diagonal, or a dense matrix that has been factored."""


class PriorArguments(NamedTuple):
    """The checked arguments of a `NormalGamma`."""

    mean: AnyArray
    precision: _CheckedMatrix
    create_noise: Partial
    """From `(response_shape, dtype)` to the noise's prior, and whether that is valid."""

    @property
    def dtype(self) -> np.dtype:
        return _get_prior_dtype(self.mean, self.precision)

    @property
    def is_diagonal(self) -> bool:
        return not isinstance(self.precision, _FactoredPrecision)


def check_gamma_arguments(mean: Data, precision: Data, a: Data, b: Data) -> PriorArguments:
    mean = _check_mean(mean)
    create_noise = _check_gamma(a, b, mean.shape[:-1])
    return PriorArguments(mean, _check_matrix("precision", precision, mean, -1), create_noise)


def check_known_variance_arguments(mean: Data, precision: Data, variance: Data) -> PriorArguments:
    mean = _check_mean(mean)
    variance = _check_per_response("variance", variance, mean.shape[:-1])
    check_concrete_values(
        lambda x: (x > 0) & (x < np.inf), "variance must be positive and finite", variance
    )
    create_noise = Partial(create_known_variance, variance)
    return PriorArguments(mean, _check_matrix("precision", precision, mean, -1), create_noise)


def build_wishart_prior(mean: Data, precision: Data, df: Data, scale: Data) -> Prior:
    mean = _check_mean(mean)
    if mean.ndim != 2:
        raise ValueError(
            f"mean must have shape (k, p), with a row for each response, but got {mean.shape}."
        )
    return _build_wishart_prior(
        mean,
        _check_matrix("precision", precision, mean, -1),
        _check_finite_scalar("df", df),
        _check_matrix("scale", scale, mean, 0),
    )


def _check_matrix(name: str, value: Data, mean: AnyArray, axis: int) -> _CheckedMatrix:
    """Checks a semidefinite matrix that has the size of this `axis` of `mean`."""
    check_unlabelled(name, value)
    matrix = as_real(name, value)
    size = mean.shape[axis]
    if matrix.shape not in ((), (size,), (size, size)):
        raise ValueError(
            f"{name} must be a scalar, {(size,)} or {(size, size)} to match mean, but got "
            f"{matrix.shape}. {_VMAP_HINT}"
        )
    if matrix.ndim < 2:
        check_concrete_values(is_nonnegative, f"{name} must be finite and at least 0", matrix)
        check_float32_range(name, matrix)
        return matrix

    check_concrete_values(_is_symmetric, f"{name} must be finite and symmetric", matrix)
    if isinstance(matrix, np.ndarray):
        check_float32_range(name, np.diagonal(matrix))
    factored = _factor_in_own_dtype(_factor_matrix, matrix, mean.dtype)
    check_concrete_values(
        lambda _, root: np.isfinite(root).all(),
        f"{name} must be positive semidefinite",
        matrix,
        factored.factor.root.value,
    )
    return factored


def build_prior_from_root(mean: Data, root: Data, a: Data, b: Data) -> Prior:
    mean = _check_mean(mean)
    create_noise = _check_gamma(a, b, mean.shape[:-1])
    check_unlabelled("root", root)
    root = as_real("root", root)
    p = mean.shape[-1]
    if root.ndim != 2 or root.shape[1] != p:
        raise ValueError(
            f"root must have shape (m, {p}) to match mean, but got {root.shape}. {_VMAP_HINT}"
        )
    check_concrete_values(np.isfinite, "root must be finite", root)
    if isinstance(root, np.ndarray):
        check_float32_range("root", np.max(np.abs(root), axis=0, initial=0))
    factored = _factor_in_own_dtype(_factor_root, root, mean.dtype)
    return build_prior(PriorArguments(mean, factored, create_noise))


def _check_mean(mean: Data) -> AnyArray:
    check_unlabelled("mean", mean)
    mean = as_real("mean", mean)
    if mean.ndim not in (1, 2) or not mean.size:
        raise ValueError(
            f"mean must have shape (p,), or (k, p) for k responses, but got {mean.shape}. "
            f"{_VMAP_HINT}"
        )
    check_concrete_values(np.isfinite, "mean must be finite", mean)
    return mean


def _check_finite_scalar(name: str, value: Data) -> AnyArray:
    scalar = as_real(name, value)
    if scalar.shape:
        raise ValueError(f"{name} must be a scalar, but got shape {scalar.shape}. {_VMAP_HINT}")
    check_concrete_values(np.isfinite, f"{name} must be finite", scalar)
    return scalar


def _check_gamma(a: Data, b: Data, response_shape: tuple[int, ...]) -> Partial:
    a = _check_finite_scalar("a", a)
    b = _check_per_response("b", b, response_shape)
    check_concrete_values(is_nonnegative, "b must be finite and at least 0", b)
    return Partial(create_gamma_prior, a, b)


def _check_per_response(name: str, value: Data, response_shape: tuple[int, ...]) -> AnyArray:
    array = as_real(name, value)
    if array.shape not in ((), response_shape):
        raise ValueError(
            f"{name} must be a scalar or have one entry for each response, but got shape "
            f"{array.shape}. {_VMAP_HINT}"
        )
    check_float32_range(name, array)
    return array


def _factor_in_own_dtype(
    factor: Callable[[AnyArray, np.dtype], _FactoredPrecision],
    matrix: AnyArray,
    mean_dtype: np.dtype,
) -> _FactoredPrecision:
    """Factors a concrete `matrix` eagerly and before rounding, since its dtype decides its rank."""
    dtype = get_float_dtype(mean_dtype, matrix.dtype)
    if not is_concrete(matrix):
        return factor(matrix, dtype)
    if matrix.dtype.itemsize > dtype.itemsize:
        return run_in_float64(factor, matrix, matrix.dtype)
    return make_eager(factor)(matrix, dtype)


_is_symmetric = make_eager(jit(la.is_symmetric))


@functools.partial(jit, static_argnames="dtype")
def _factor_matrix(precision: Float[Array, "p p"], dtype: np.dtype) -> _FactoredPrecision:
    matrix = (precision / 2 + precision.T / 2).astype(dtype)
    root, is_semidefinite, null_space = la.factor_semidefinite(matrix, precision.dtype)
    root = set_nan_unless(is_semidefinite & la.is_symmetric(precision), root)
    is_flat, flat_count, log_pseudodeterminant = null_space
    factor = la.factor_matrix(root, matrix)
    return _FactoredPrecision(factor, is_flat, flat_count, log_pseudodeterminant / 2)


@functools.partial(jit, static_argnames="dtype")
def _factor_root(root: Float[Array, "m p"], dtype: np.dtype) -> _FactoredPrecision:
    rows = root.astype(dtype)
    is_flat, flat_count, log_pseudodeterminant = la.find_null_space(rows, root.dtype)
    factor = la.factor_columns(rows)
    return _FactoredPrecision(factor, is_flat, flat_count, log_pseudodeterminant / 2)


def _get_prior_dtype(mean: AnyArray, *matrices: _CheckedMatrix) -> np.dtype:
    """A scalar does not widen the dtype."""
    arrays = [x.factor.root.value if isinstance(x, _FactoredPrecision) else x for x in matrices]
    return get_float_dtype(mean.dtype, *(array.dtype for array in arrays if array.ndim))


def _finish_factoring(matrix: _CheckedMatrix, size: int, dtype: np.dtype) -> _FactoredPrecision:
    if isinstance(matrix, _FactoredPrecision):
        matrix = jax.tree.map(lambda x: x if x.dtype == bool else x.astype(dtype), matrix)
        assert isinstance(matrix, _FactoredPrecision)
        # The evidence subtracts this same sum, so it starts at exactly 0.
        root = la.replace_zero_pivots(la.read_factor(matrix.factor).root)
        log_determinant = jnp.where(
            jnp.any(matrix.is_flat), matrix.log_root_determinant, la.compute_log_determinant(root)
        )
        return matrix._replace(log_root_determinant=log_determinant)
    diagonal = jnp.broadcast_to(matrix.astype(dtype), (size,))
    root = jnp.diag(jnp.sqrt(lax.stop_gradient(diagonal)))
    root = set_nan_unless(jnp.all(is_nonnegative(diagonal)), root)
    return _FactoredPrecision(
        la.factor_matrix(root, jnp.diag(diagonal)),
        is_flat=diagonal == 0,
        flat_count=jnp.sum(diagonal == 0, dtype=dtype),
        log_root_determinant=jnp.sum(jnp.log(jnp.sqrt(la.replace_zeros(diagonal)))),
    )


def _build_metadata(
    factor: la.Factor, noise: NoisePrior, precision: _FactoredPrecision
) -> PriorMetadata:
    metadata = PriorMetadata.from_factor(
        factor, noise, precision.log_root_determinant, precision.is_flat
    )
    return metadata._replace(flat_count=precision.flat_count)


@jit
def build_prior(arguments: PriorArguments) -> Prior:
    mean, precision, create_noise = arguments
    dtype = arguments.dtype
    response_shape = mean.shape[:-1]
    p = mean.shape[-1]
    factored = _finish_factoring(precision, p, dtype)
    noise, is_valid = create_noise(response_shape, dtype)
    means = set_nan_unless(is_valid.reshape(-1), jnp.asarray(mean, dtype).reshape(-1, p))
    factor = la.shift_mean(factored.factor, means.T)
    return stats.from_factor(factor, response_shape), _build_metadata(factor, noise, factored)


@jit
def _build_wishart_prior(
    mean: Array, precision: _CheckedMatrix, df: Array, scale: _CheckedMatrix
) -> Prior:
    dtype = _get_prior_dtype(mean, precision, scale)
    k, p = mean.shape
    factored = _finish_factoring(precision, p, dtype)
    factored_scale = _finish_factoring(scale, k, dtype)
    df = jnp.asarray(df, dtype)
    means = set_nan_unless(jnp.isfinite(df), jnp.asarray(mean, dtype))
    joint = la.join_factors(factored.factor, means.T, factored_scale.factor)

    scale_root = la.read_factor(factored_scale.factor).root
    is_null, _ = la.find_unidentified(scale_root, jnp.zeros(k, dtype), factored_scale.is_flat)
    scale_root = jnp.where(jnp.diag(is_null), 0, scale_root)
    noise = WishartPrior(*map(Compensated.from_value, replace_nonfinite((df, scale_root))))
    metadata = _build_metadata(la.extract_regression(joint, p), noise, factored)
    return stats.from_joint_factor(joint, k), metadata
