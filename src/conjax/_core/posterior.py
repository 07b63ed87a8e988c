"""Bayes' rule for independent data sets (P447).

A state holds the factor of the prior's rows [R₀ | R₀μ₀] and of all whitened rows so far. Adding
rows to it gives

    Λ = Λ₀ + Σ XᵀPX,   Λμ = Λ₀μ₀ + Σ XᵀPy,   a = a₀ + n/2,   b = b₀ + s/2,

where s is the factor's residual sum of squares. So b is never a difference that cancels.
"""

import functools
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import _linalg as la
from .._noise import Precision, WhitenedRows
from .._transforms.caching import jit
from .._transforms.control_flow import scan_steps
from .._transforms.isolation import set_nan_unless
from .._transforms.tracing import is_concrete, is_eager
from .._validation import Data
from . import statistics as stats
from .batching import cast_floats, check_type, map_batch
from .broadcasting import broadcast_responses, check_data_shape, replace_statistics
from .compilation import jit_data_function, would_round
from .datasets import DataSet, check_data, split_shared, whiten, whiten_stacked
from .normal_gamma import NormalGamma, flat_prior
from .padding import pad_rows
from .responses import map_responses, split_responses
from .state import AbstractState, check_same_noise, check_state, rebuild_state
from .statistics import Statistics
from .wishart import NormalWishart, check_independent_responses


def update[State: AbstractState](
    state: State,
    X: Data,
    y: Data,
    P: Precision = None,
    mask: Data | None = None,
    *,
    nuisance: Data | None = None,
) -> State:
    """Computes the posterior after one data set y = Xβ + ε, with ε ~ N(0, (τP)⁻¹).

    Args:
        state: The prior, or an earlier posterior. Each model of a batch gets the same data.
        X: The design, `(n, p)`.
        y: The response, `(n,)`, or `(n, k)` for k regressions on this design.
        P: The noise precision: None, a scalar, weights `(n,)`, a matrix `(n, n)`, or an
            `AbstractPrecision` such as `Covariance` or `AR`.
        mask: `(n,)` booleans, False for unobserved rows. Those may hold NaN. With a mask
            `(n, k)` for each response, the responses become k models on the last batch axis,
            against which the batch shape of `state` broadcasts.
        nuisance: `(n, q)` regressors of this data set alone, integrated out under a flat prior.

    Returns:
        The posterior. It has the dtype of `state`, and its structure unless y adds responses.

    Raises:
        TypeError: If an argument has the wrong type, such as a sparse X or an integer mask.
        ValueError: If the shapes do not agree, or a concrete P is invalid. A NaN in the data or
            an invalid traced P gives a model that is not `ok`.
    """
    data = pad_rows(check_data(X, y, P, mask, nuisance, copy=False, mask_responses=True))
    check_state("state", state)
    if data.has_response_masks:
        return cast(
            State, _condition(split_responses("state", state, data), compress_checked(data))
        )
    if not is_eager() and would_round(data, state) and is_concrete(data) and not is_concrete(state):
        # The data can still be factored in float64, apart from the traced state.
        check_data_shape(state, data.X.shape[-1], data.response_shape, "X")
        compress_data = _compress_jointly if isinstance(state, NormalWishart) else compress_checked
        return _condition(state, compress_data(data))
    return update_checked(data, state)


def update_checked[State: AbstractState](data: DataSet, state: State) -> State:
    """`update`, for a result of `check_data`."""
    return replace_statistics(state, _update_statistics(data, state))


@jit_data_function
def _update_statistics(data: DataSet, state: AbstractState) -> Statistics:
    # Here the shapes are checked only once, when `jit` traces them.
    check_data_shape(state, data.X.shape[-1], data.response_shape, "X")
    return _add_to_models(state, whiten(data, state.dtype), data.response_shape)


def _add_to_models(
    state: AbstractState, rows: WhitenedRows, response_shape: tuple[int, ...]
) -> Statistics:
    return map_batch(lambda model: stats.add_rows(model, rows, response_shape), state._statistics)


def scan[State: AbstractState](
    state: State,
    Xs: Data,
    ys: Data,
    Ps: Precision = None,
    mask: Data | None = None,
    *,
    history: bool = False,
    nuisance: Data | None = None,
) -> State:
    """Applies `update` for each of S data sets on a leading axis, as `stack` arranges them.

    Args:
        state: The prior, or an earlier posterior.
        Xs: The designs, `(S, n, p)`.
        ys: The responses, `(S, n)` or `(S, n, k)`.
        Ps: The noise precisions. An array has the leading axis, as have `AR` coefficients for
            each data set. A scalar, or a precision object without that axis, is shared.
        mask: `(S, n)` booleans, False for unobserved rows.
        history: Whether to return the posterior after each data set.
        nuisance: `(S, n, q)` regressors, whose coefficients differ between data sets.

    Returns:
        The last posterior, or with `history` all S of them on a new first batch axis.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the shapes do not agree, or a concrete precision is invalid.
    """
    data = check_data(Xs, ys, Ps, mask, nuisance, stacked=True)
    return (_scan_with_history if history else _scan)(data, state)


@jit_data_function
def _scan[State: AbstractState](data: DataSet, state: State) -> State:
    check_data_shape(state, data.X.shape[-1], data.response_shape, "Xs")
    rows = whiten_stacked(data, state.dtype)
    return replace_statistics(state, _add_to_models(state, rows, data.response_shape))


@jit_data_function
def _scan_with_history[State: AbstractState](data: DataSet, state: State) -> State:
    state = broadcast_responses(state, data.X.shape[-1], data.response_shape, "Xs")
    stacked, shared = split_shared(data)

    def step(state: State, data_set: DataSet) -> tuple[State, State]:
        state = update_checked(eqx.combine(data_set, shared), state)
        return state, state

    return scan_steps(step, state, stacked, closure=shared)[1]


def compress(
    X: Data,
    y: Data,
    P: Precision = None,
    mask: Data | None = None,
    *,
    nuisance: Data | None = None,
) -> Statistics:
    """Reduces a data set to O(p²) numbers, for `merge` and `condition`.

    Args:
        X: The design, `(n, p)`.
        y: The response, `(n,)` or `(n, k)`.
        P: The noise precision, as in `update`.
        mask: `(n,)` booleans, False for unobserved rows. A mask `(n, k)` gives a batch of k.
        nuisance: `(n, q)` regressors to integrate out.

    Returns:
        The statistics, in the dtype of the data as far as JAX's mode allows.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the shapes do not agree, or a concrete P is invalid.
    """
    return compress_checked(
        pad_rows(check_data(X, y, P, mask, nuisance, copy=False, mask_responses=True))
    )


@jit_data_function
def compress_checked(data: DataSet) -> Statistics:
    """`compress`, for a result of `check_data`."""
    if data.has_response_masks:
        return map_responses(compress_checked, data)
    empty = stats.create_empty(data.X.shape[-1], data.response_shape, data.dtype)
    return stats.add_rows(empty, whiten(data, data.dtype), data.response_shape)


@jit_data_function
def _compress_jointly(data: DataSet) -> Statistics:
    """`compress_checked`, in the form that a `NormalWishart` holds."""
    (k,) = data.response_shape
    empty = stats.from_joint_factor(la.create_empty_factor(data.X.shape[-1] + k, 1, data.dtype), k)
    return stats.add_rows(empty, whiten(data, data.dtype), (k,))


def condition(state: NormalGamma, statistics: Statistics) -> NormalGamma:
    """Applies `update` to compressed data, in time that does not depend on the number of rows.

    Args:
        state: The prior, or an earlier posterior.
        statistics: A result of `compress`, `compress_groups` or `merge`.

    Returns:
        The posterior, in the dtype of `state`. The batch axes of the arguments broadcast.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If their coefficients, responses or batch axes do not agree.
    """
    check_type("statistics", statistics, Statistics)
    check_independent_responses("state", state)
    return _condition(state, statistics)


@jit
def _condition[State: AbstractState](state: State, statistics: Statistics) -> State:
    def condition_model(model: State, data: Statistics) -> State:
        return rebuild_state(model, stats.add(model._statistics, data), model._metadata)

    p = statistics.num_coefficients
    state = broadcast_responses(state, p, statistics.response_shape, "the compressed X")
    return map_batch(condition_model, state, cast_floats(statistics, state.dtype))


@jit
def condition_flat(statistics: Statistics) -> NormalGamma:
    """`condition` for `flat_prior`, which has no rows to add."""
    prior = flat_prior(statistics.num_coefficients, statistics.dtype)
    return map_batch(functools.partial(replace_statistics, prior), statistics)


def combine[State: AbstractState](prior: State, *posteriors: State) -> State:
    """Combines posteriors that were fitted to separate data, each from `prior`.

    This subtracts the surplus copies of the prior. Prefer `merge`, which only adds.

    Args:
        prior: The prior of every posterior.
        *posteriors: Posteriors from independent data sets. Their batch axes broadcast.

    Returns:
        The posterior from all their data, in the dtype of `prior`.

    Raises:
        TypeError: If an argument is not a state.
        ValueError: If the shapes do not agree, or a concrete posterior has another prior. A
            traced one gives NaN.
    """
    check_state("prior", prior)
    for posterior in posteriors:
        check_state("Each posterior", posterior)
        check_same_noise(prior=prior, posterior=posterior)
        p = posterior.num_coefficients
        prior = broadcast_responses(prior, p, posterior.response_shape, "a posterior's X")
    if not posteriors:
        return prior
    shapes = [posterior.response_shape for posterior in posteriors]
    if set(shapes) != {prior.response_shape}:
        raise ValueError(f"The posteriors must all have the same responses, but got {shapes}.")
    combined, has_same_prior = _combine(prior, *posteriors)
    if is_concrete(has_same_prior) and not np.all(has_same_prior):
        index = np.argwhere(~np.asarray(has_same_prior))[0, -1]
        raise ValueError(
            f"Each posterior must have been fitted from this prior, but posterior {index} was not."
        )
    return combined


@jit
def _combine[State: AbstractState](prior: State, *posteriors: State) -> tuple[State, Array]:
    def combine_models(prior: State, *posteriors: State) -> tuple[State, Array]:
        parts = [cast_floats(posterior._statistics, prior.dtype) for posterior in posteriors]
        total = stats.sum_batch(jax.tree.map(lambda *leaves: jnp.stack(leaves), *parts))
        total = stats.subtract(total, prior._statistics, len(posteriors) - 1)
        has_same_prior = jnp.stack([prior._metadata.matches(x._metadata) for x in posteriors])
        total = jax.tree.map(functools.partial(set_nan_unless, has_same_prior.all()), total)
        return rebuild_state(prior, total, prior._metadata), has_same_prior

    return map_batch(combine_models, prior, *posteriors)
