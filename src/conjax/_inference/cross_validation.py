"""Densities of held-out data: new data, each row in turn, or each data set in turn."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from .. import _linalg as la
from .._core import statistics as stats
from .._core.batching import check_type, map_batch
from .._core.broadcasting import broadcast_responses
from .._core.compilation import jit_data_function
from .._core.datasets import DataSet, check_data
from .._core.normal_gamma import NormalGamma
from .._core.padding import pad_rows, trim_rows
from .._core.parameters import KnownVarianceParameters, Parameters, WishartParameters
from .._core.posterior import condition, update_checked
from .._core.state import AbstractState, check_state, get_parameters, reset_evidence
from .._core.statistics import Statistics
from .._core.wishart import NormalWishart, check_independent_responses
from .._noise import Precision, Weights, condition_on_other_rows, find_observed_rows
from .._special import compute_log_gamma_ratio
from .._transforms.caching import jit
from .._transforms.control_flow import call_if_any, scan_steps
from .._transforms.isolation import set_nan_unless
from .._transforms.sharding import use_automatic_axes
from .._transforms.tracing import is_eager
from .._validation import Data

_LOO_COST = 4
"""The time that `loo` takes for a row, relative to `update`."""


def log_predictive(
    state: AbstractState, X: Data, y: Data, P: Precision = None, mask: Data | None = None
) -> Float[Array, "*models"]:
    """Computes the joint log density of a new data set.

    Args:
        state: The posterior from earlier data.
        X: The new design, `(n, p)`.
        y: The new response, `(n,)` or `(n, k)`.
        P: The noise precision, as in `update`.
        mask: `(n,)` booleans, False for unobserved rows.

    Returns:
        log p(y | X, earlier data) for each model and response, or NaN if `state` is improper.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the shapes do not agree, or a concrete P is invalid.
    """
    check_state("state", state)
    # The reset runs in the state's own dtype, which decides whether b is only rounding error.
    data = pad_rows(check_data(X, y, P, mask, copy=False))
    return _compute_log_evidence(data, reset_evidence(state))


@jit_data_function
def _compute_log_evidence(data: DataSet, prior: AbstractState) -> Array:
    return update_checked(data, prior).log_evidence


def loo(
    prior: AbstractState, X: Data, y: Data, P: Precision = None, mask: Data | None = None
) -> Float[Array, "..."]:
    """Computes the exact leave-one-out log density of each row.

    Args:
        prior: The prior, which may be improper.
        X: The design, `(n, p)`.
        y: The response, `(n,)` or `(n, k)`.
        P: The noise precision, as in `update`.
        mask: `(n,)` booleans, False for unobserved rows.

    Returns:
        log p(yᵢ | all other rows), shaped like y after any batch axes. A masked row gives 0, so
        the sum is over the observed ones. A row gives NaN if the posterior without it is improper.
        For a `NormalWishart`, each row has one density for all its responses.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the shapes do not agree, or a concrete P is invalid.
    """
    check_state("prior", prior)
    data = check_data(X, y, P, mask, copy=False)
    padded = pad_rows(data, _LOO_COST * math.prod(prior.batch_shape))
    # Refits take half of the compilation, and most data need none.
    densities = _compute_loo_without_refits(padded, prior) if is_eager() else None
    if (
        densities is None
        or not densities.is_fully_addressable
        or np.isnan(np.asarray(densities)).any()
    ):
        densities = _compute_loo_with_refits(padded, prior)
    return trim_rows(densities, len(data.X), axis=len(prior.batch_shape))


def _compute_loo(data: DataSet, prior: AbstractState, *, refit: bool) -> Array:
    """Without `refit`, the rows for which the closed form cancels give NaN."""
    prior = broadcast_responses(prior, data.X.shape[1], data.response_shape, "X")
    shape = prior.batch_shape + data.y.shape[: 1 if isinstance(prior, NormalWishart) else None]
    if not len(data.X):
        return jnp.zeros(shape, prior.dtype)
    return map_batch(functools.partial(_compute_model_loo, data, refit), prior).reshape(shape)


_compute_loo_with_refits = jit_data_function(functools.partial(_compute_loo, refit=True))
_compute_loo_without_refits = jit_data_function(functools.partial(_compute_loo, refit=False))


def _get_min_ratio(dtype: DTypeLike) -> float:
    """The least 1 − x whose cancellation `loo` accepts."""
    return float(jnp.finfo(dtype).eps) ** 0.25


def _compute_held_out_densities(
    posterior: Parameters,
    errors: Float[Array, "n k"],
    gains: Float[Array, " n"],
    log_scales: Float[Array, " n"],
) -> tuple[Float[Array, "n models"], Bool[Array, " n"]]:
    """The closed form of `loo`, and the rows for which it cancels because they dominate b.

    Leaving out a row reduces the residual sum of squares by its gain times its squared error.
    """
    if isinstance(posterior, KnownVarianceParameters):
        variance = posterior.variance[None]
        exponents = gains[:, None] * errors**2 / variance
        densities = log_scales[:, None] - (jnp.log(2 * math.pi * variance) + exponents) / 2
        return densities, jnp.zeros(len(errors), bool)
    if isinstance(posterior, WishartParameters):
        # The k responses form one density, in which |S| takes the place of 2b.
        k = errors.shape[1]
        root = posterior.invertible_scale_root
        squares = jnp.sum(la.solve_right(errors, root) ** 2, axis=1, keepdims=True)
        log_volume = k * math.log(math.pi) / 2 + la.compute_log_determinant(root)[None]
        log_volume = set_nan_unless(posterior.is_ok(), log_volume)
    else:
        k = 1
        squares = errors**2 / (2 * posterior.b[None])
        log_volume = jnp.log(2 * math.pi * posterior.b) / 2
    b_fraction = gains[:, None] * squares
    cancels = jnp.any(1 - b_fraction < _get_min_ratio(errors.dtype), axis=1)
    b_fraction = jnp.where(cancels[:, None], 0, b_fraction)
    a = jnp.where(posterior.a > 0.5, posterior.a - 0.5, jnp.nan)
    constant = compute_log_gamma_ratio(a, k / 2) - log_volume
    densities = (
        constant[None] + k * log_scales[:, None] + (a + (k - 1) / 2) * jnp.log1p(-b_fraction)
    )
    return densities, cancels


def _compute_model_loo(
    data: DataSet, refit: bool, prior: AbstractState
) -> Float[Array, "n models"]:
    n = len(data.X)
    posterior = get_parameters(update_checked(data, prior))
    mask = find_observed_rows(data.P, data.mask, n)
    is_observed = jnp.ones(n, bool) if mask is None else mask
    X = jnp.asarray(data.X, prior.dtype)
    Y = jnp.asarray(data.y, prior.dtype).reshape(n, -1)
    X, Y, weights = condition_on_other_rows(data.P, X, Y, mask)

    # Leaving a row out multiplies |Λ| by 1 − its leverage.
    complement = 1 - weights * jnp.sum(la.solve_right(X, posterior.root) ** 2, axis=1)
    errors = Y - la.matmul(X, posterior.means.T)
    # That difference cancels for a row that dominates Λ. Few rows can, so they are refitted.
    min_ratio = _get_min_ratio(prior.dtype)
    is_dominant = is_observed & (complement < min_ratio)
    complement = jnp.where(complement < min_ratio, 1, complement)
    densities, dominates_noise = _compute_held_out_densities(
        posterior, errors, weights / complement, jnp.log(weights * complement) / 2
    )
    is_dominant |= is_observed & dominates_noise

    def refit_first(is_pending: Array) -> tuple[Array, Array]:
        index = jnp.argmax(is_pending)
        # A product selects the row, since indexing under `vmap` fails across several devices.
        is_selected = jnp.arange(n) == index
        selector = is_selected[None].astype(X.dtype)
        x, y, weight = (la.matmul(selector, part) for part in (X, Y, weights))
        others = update_checked(data._replace(mask=is_observed & ~is_selected), prior)
        row = DataSet(x, y.reshape(1, *data.response_shape), Weights(weight[0]), None, None)
        density = _compute_log_evidence(row, reset_evidence(others))
        return jnp.where(jnp.any(is_pending), index, n), density.reshape(-1)

    @jax.checkpoint
    def step(is_pending: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        # A write at index n is dropped.
        default = jnp.array(n, int), jnp.zeros_like(densities[0])
        index, density = call_if_any(
            is_pending, lambda: refit_first(is_pending), default, closure=densities
        )
        return is_pending.at[index].set(False, mode="drop"), (index, density)

    if not refit:
        return jnp.where(is_observed[:, None], set_nan_unless(~is_dominant, densities), 0)
    max_refits = min(n, 2 * (X.shape[1] + Y.shape[1]) + 2)
    is_pending, (indices, refitted) = lax.scan(step, is_dominant, length=max_refits)
    densities = set_nan_unless(~is_pending, densities.at[indices].set(refitted, mode="drop"))
    return jnp.where(is_observed[:, None], densities, 0)


def cv_log_evidence(prior: NormalGamma, statistics: Statistics) -> Float[Array, "*models"]:
    """Computes the cross-validated log model evidence (cvLME).

    Args:
        prior: The prior. It may be improper, if each posterior without one data set is proper.
        statistics: Those of the data sets or folds, on the leading batch axis.

    Returns:
        Σᵢ log p(data set i | all the others), for each model and response.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `statistics` has no batch axis, or does not agree with `prior`.
    """
    check_independent_responses("prior", prior)
    check_type("statistics", statistics, Statistics)
    if not statistics.batch_shape:
        raise ValueError(
            "statistics needs a leading axis over data sets, but has batch shape (). Use "
            "`jax.vmap(conjax.compress)(Xs, ys)`."
        )
    return _compute_cv_log_evidence(prior, statistics)


@jit
@use_automatic_axes
def _compute_cv_log_evidence(prior: NormalGamma, statistics: Statistics) -> Array:
    # The sums before and after each data set give its complement without a subtraction.
    def accumulate(total: Statistics, term: Statistics) -> tuple[Statistics, Statistics]:
        return map_batch(stats.add, total, term), total

    bidirectional = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf[::-1]], axis=1), statistics)
    empty = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape[1:], leaf.dtype), bidirectional)
    _, sums = scan_steps(accumulate, empty, bidirectional)

    def compute_density(training: Statistics, held_out: Statistics) -> Array:
        return condition(reset_evidence(condition(prior, training)), held_out).log_evidence

    complements = map_batch(stats.add, sums[:, 0], sums[::-1, 1])
    return jnp.sum(jax.vmap(compute_density)(complements, statistics), axis=0)
