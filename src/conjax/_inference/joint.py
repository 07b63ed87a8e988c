"""The joint predictive distribution of many rows.

Given the past rows, the new ones are again a regression, y = X̃β + offset + ε. With K the
coefficients that predict the new noise from the past noise, X̃ = X − K·X_past and
offset = K·y_past. A prediction keeps that regression, and forms an n × n matrix only when asked.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray

from .. import _linalg as la
from .._core.batching import check_x64_mode
from .._core.broadcasting import check_data_shape
from .._core.datasets import DataSet, check_data
from .._core.parameters import Parameters
from .._core.state import AbstractState, check_state, get_parameters
from .._host import AnyArray
from .._noise import (
    Precision,
    PrecisionRoot,
    as_precision,
    condition_on_past,
    find_observed_rows,
    is_built_in,
)
from .._transforms.caching import jit
from .._transforms.isolation import replace_nonfinite, set_nan_unless
from .._transforms.sharding import replicate_axes
from .._transforms.tracing import create_module
from .._validation import Data, as_real, as_shape
from .cross_validation import log_predictive
from .distributions import StudentT
from .marginals import predict
from .sampling import Variates, map_draws, map_with_context, scale_by_sampled_noise


class NewRows(NamedTuple):
    """The regression of the new rows, with finite substitutes for invalid values."""

    X: Float[Array, "*batch n p"]
    offset: Float[Array, "*batch n k"]
    noise: PrecisionRoot | None
    is_valid: Bool[Array, "*batch k"]

    @property
    def batch_rank(self) -> int:
        """The number of batch axes that `vmap` has given the rows as well as the state."""
        return self.X.ndim - 2


class JointPrediction(eqx.Module):
    """The multivariate t distribution of y at n new rows. `predict_joint` returns these.

    It is multivariate normal if the noise variance is known. The responses of a `NormalWishart`
    have one matrix t distribution, and those of a `NormalGamma` are independent.
    """

    _state: AbstractState
    _rows: NewRows

    @property
    def mean(self) -> Float[Array, "..."]:
        """The centre of the distribution, shaped like y after any batch axes."""
        return _map_predictions(*self._get_parts(), _compute_mean)

    @property
    def covariance(self) -> Float[Array, "..."]:
        """`(n, n)` after any batch axes; `(k, n, n)` for k independent responses, and
        `(n, k, n, k)` for correlated ones.
        """
        return _map_predictions(*self._get_parts(), _compute_covariance)

    @property
    def marginals(self) -> StudentT:
        """The distribution of each entry of y on its own, as from `predict`."""
        return _map_predictions(*self._get_parts(), _compute_marginals)

    def log_prob(self, y: Data) -> Float[Array, "..."]:
        """Computes the joint log density.

        Args:
            y: Values shaped like `mean`. They may lack its batch axes, or have more leading axes,
                as those from `sample` do.

        Returns:
            log p(y), with the further leading axes and then the shape of `state.ok`. Without noise,
            it is NaN unless the rows of X are linearly independent.

        Raises:
            ValueError: If `y` has the wrong shape, or there is no noise and X has more rows than
                columns, so that there is no density.
        """
        values = as_real("y", y)
        batch_shape = self._state.batch_shape
        n, p = self._rows.X.shape[-2:]
        event_shape = (n, *self._state.response_shape)
        leading_shape = values.shape[: -len(event_shape)]
        sizes = zip(reversed(leading_shape), reversed(batch_shape), strict=False)
        if values.shape[-len(event_shape) :] != event_shape or any(
            x not in (1, size) for x, size in sizes
        ):
            raise ValueError(
                f"y must end in the shape {event_shape}, after axes that broadcast to the batch "
                f"shape {batch_shape}, but got {values.shape}."
            )
        if self._rows.noise is None and n > p:
            raise ValueError(
                f"With noise=False, {n} rows have no joint density, since {p} coefficients "
                "determine them. Use `marginals.log_prob`, or noise=True."
            )
        return _compute_log_prob(*self._get_parts(), values)

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...] = ()) -> Float[Array, "..."]:
        """Draws all rows from one draw of the coefficients and the noise precision.

        The draws are differentiable, and independent across models.

        Args:
            key: A JAX random key.
            shape: The leading axes of the draws.

        Returns:
            An array of shape `shape + mean.shape`. It is NaN for a model that is not `ok`.
        """
        return _sample(*self._get_parts(), key, as_shape(shape))

    def _get_parts(self) -> tuple[AbstractState, NewRows]:
        check_x64_mode("The prediction", self._state)
        return self._state, self._rows


def predict_joint(
    state: AbstractState,
    X: Data,
    P: Precision = None,
    *,
    noise: bool = True,
    past: tuple | None = None,
) -> JointPrediction:
    """Computes the joint predictive distribution of y at all new rows.

    Args:
        state: The posterior.
        X: The new rows, `(n, p)`.
        P: The noise precision, in any form that `update` takes. With `past`, it covers the m past
            rows and then the n new ones.
        noise: If False, the result is the distribution of Xβ.
        past: `(X, y)` or `(X, y, mask)` for the m rows just before the new ones, which `state`
            has already seen. The new noise is conditioned on theirs. For `AR`, the result
            is exact if they include as many consecutive observed rows as its order.

    Returns:
        The distribution, with `mean`, `covariance`, `marginals`, `log_prob` and `sample`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the shapes do not agree, a concrete `P` is invalid, or `past` is given
            without noise.
    """
    check_state("state", state)
    design = as_real("X", X)
    p = state.num_coefficients
    if design.ndim != 2 or design.shape[1] != p or not len(design):
        raise ValueError(
            f"X must have shape (n, {p}) with n ≥ 1, but got {design.shape}. For one row pass "
            "`X[None]`, and for a different X in each model use `jax.vmap`."
        )
    if past is not None and not noise:
        raise ValueError("past conditions the noise, so it cannot be used with noise=False.")
    data = _check_past(past, state)
    mask = None
    if data.mask is not None:
        pad = np.pad if isinstance(data.mask, np.ndarray) else jnp.pad
        mask = pad(data.mask, (0, len(design)), constant_values=True)
    # From here on, P and the mask also cover the new rows.
    data = data._replace(P=as_precision(P, (len(data.X) + len(design),), mask), mask=mask)
    build_rows = _build_rows if is_built_in(data.P) else _build_rows_for_subclass
    rows = build_rows(design, data, dtype=state.dtype, noise=bool(noise))
    return create_module(JointPrediction, _state=state, _rows=rows)


def _check_past(past: tuple | None, state: AbstractState) -> DataSet:
    if past is None:
        shapes = (state.num_coefficients,), state.response_shape
        X, y = (np.zeros((0, *shape), state.dtype) for shape in shapes)
        return DataSet(X, y, None, None, None)
    if not isinstance(past, tuple | list) or len(past) not in (2, 3):
        raise TypeError(
            f"past must be a tuple (X, y) or (X, y, mask), but got {type(past).__name__}."
        )
    try:
        data = check_data(past[0], past[1], None, *past[2:])
        check_data_shape(state, data.X.shape[1], data.response_shape, "X")
    except (TypeError, ValueError) as error:
        raise type(error)(f"past: {error}") from None
    if data.response_shape != state.response_shape:
        raise ValueError(f"past: y has {data.response_shape[0]} responses, but state has one.")
    return data


def _condition_rows(X: AnyArray, past: DataSet, dtype: np.dtype, noise: bool) -> NewRows:
    past = past.replicate_rows()
    X = jnp.asarray(replicate_axes(X), dtype)
    n, p = X.shape
    y = past.y if past.response_shape else past.y[:, None]
    columns = la.join_columns(jnp.asarray(past.X, dtype), jnp.asarray(y, dtype))
    mask = find_observed_rows(past.P, past.mask, len(columns) + n)
    if mask is not None:
        columns = jnp.where(mask[: len(columns), None], columns, 0)
    is_finite = jnp.all(jnp.isfinite(columns), axis=0)
    root, means, is_valid = condition_on_past(
        past.P if noise else None, replace_nonfinite(columns), mask, n
    )
    is_valid &= jnp.all(jnp.isfinite(X)) & jnp.all(is_finite[:p])
    return NewRows(
        replace_nonfinite(X) - means[:, :p],
        means[:, p:],
        root if noise else None,
        is_valid & is_finite[p:],
    )


_build_rows = jit(_condition_rows, static_argnames=("dtype", "noise"))
_build_rows_for_subclass = eqx.filter_jit(_condition_rows)


@functools.partial(jit, static_argnums=2)
def _map_predictions[Result](
    state: AbstractState, rows: NewRows, function: Callable[..., Result], *values: Array
) -> Result:
    """`function(model, rows, *values)` for each model. `values` have the batch axes."""
    return map_with_context(function, state, rows, rows.batch_rank, *values)


def _find_valid_responses(model: Parameters, rows: NewRows) -> Bool[Array, " k"]:
    """Correlated responses are valid only together."""
    is_valid = model.reduce_responses(rows.is_valid & model.is_identified)
    return jnp.broadcast_to(is_valid.reshape(-1), rows.is_valid.shape)


def _shape_like_y(
    model: Parameters, is_valid: Bool[Array, " k"], values: Float[Array, "n k"]
) -> Float[Array, "n *responses"]:
    return set_nan_unless(is_valid[None], values).reshape(len(values), *model.response_shape)


def _compute_finite_mean(model: Parameters, rows: NewRows) -> Float[Array, "n k"]:
    return la.matmul(rows.X, model.finite_means.T) + rows.offset


def _compute_mean(state: AbstractState, rows: NewRows) -> Array:
    model = get_parameters(state)
    return _shape_like_y(
        model, _find_valid_responses(model, rows), _compute_finite_mean(model, rows)
    )


def _compute_covariance(state: AbstractState, rows: NewRows) -> Array:
    model = get_parameters(state)
    basis = la.solve_right(rows.X, model.root)
    unscaled = la.matmul(basis, basis.T)
    if rows.noise is not None:
        unscaled += rows.noise.compute_covariance()
    covariance = model.compute_joint_covariance(unscaled)
    if rows.noise is not None:
        # A row with weight 0 has an infinite variance.
        indicator = jnp.diag(rows.noise.pivots == 0).astype(unscaled.dtype)
        covariance += jnp.where(model.compute_joint_covariance(indicator) > 0, jnp.inf, 0)
    return set_nan_unless(model.reduce_responses(rows.is_valid), covariance)


def _compute_marginals(state: AbstractState, rows: NewRows) -> StudentT:
    model = get_parameters(state)
    weights = None if rows.noise is None else rows.noise.compute_marginal_weights()
    marginals = predict(state, rows.X, weights, noise=rows.noise is not None)
    scale = marginals.scale.reshape(rows.offset.shape)
    scale = _shape_like_y(model, _find_valid_responses(model, rows), scale)
    return StudentT(marginals.df, _compute_mean(state, rows), scale)


@jit
def _compute_log_prob(state: AbstractState, rows: NewRows, y: AnyArray) -> Array:
    batch_rank = len(state.batch_shape)
    shape = (*state.batch_shape, rows.X.shape[-2], *state.response_shape)
    sample_shape = y.shape[: -len(shape)]
    y = jnp.broadcast_to(y.astype(state.dtype), sample_shape + shape).reshape(-1, *shape)
    densities = _map_predictions(state, rows, _evaluate_densities, jnp.moveaxis(y, 0, batch_rank))
    densities = jnp.moveaxis(densities, batch_rank, 0)
    return densities.reshape(sample_shape + densities.shape[1:])


def _evaluate_densities(state: AbstractState, rows: NewRows, values: Array) -> Array:
    """`log_predictive` of each of `values`, after a linear map that makes its noise white."""
    model = get_parameters(state)
    is_valid = model.reduce_responses(rows.is_valid)
    if rows.noise is None:
        # The uncertainty of β takes the place of the noise, in rows with a design of zeros.
        basis = la.solve_right(rows.X, model.root)
        root = la.read_factor(la.factor_columns(basis.T)).root
        is_valid &= ~jnp.any(la.find_dependent_columns(root, jnp.zeros_like(root[0])))
        root = la.replace_zero_pivots(root)
        whiten = functools.partial(la.solve, root, transpose=True)
        X = jnp.zeros_like(rows.X)
        center = _compute_finite_mean(model, rows)
        mask = None
        log_determinant = -la.compute_log_determinant(root)
    else:
        whiten = rows.noise.whiten
        X = whiten(rows.X)
        center = rows.offset
        mask = rows.noise.pivots != 0
        log_determinant = jnp.sum(jnp.log(la.replace_zeros(rows.noise.pivots)))
    log_jacobian = model.sum_responses(jnp.broadcast_to(log_determinant, model.response_shape))

    def evaluate(y: Array) -> Array:
        errors = y.reshape(center.shape) - center
        is_finite = jnp.all(
            jnp.isfinite(errors), axis=0, where=None if mask is None else mask[:, None]
        )
        whitened = whiten(replace_nonfinite(errors)).reshape(y.shape)
        density = log_predictive(state, X, whitened, mask=mask) + log_jacobian
        return set_nan_unless(is_valid & model.reduce_responses(is_finite), density)

    return jax.vmap(evaluate)(values)


@functools.partial(jit, static_argnums=3)
def _sample(
    state: AbstractState, rows: NewRows, key: PRNGKeyArray, shape: tuple[int, ...]
) -> Array:
    n, p = rows.X.shape[-2:]
    row_count = p if rows.noise is None else p + n
    return map_draws(_draw_rows, state, key, shape, row_count, rows, rows.batch_rank)


def _draw_rows(model: Parameters, rows: NewRows, variates: Variates) -> Array:
    """One draw, in O(p² + np) time for each response if the noise is independent."""
    p = rows.X.shape[1]
    scaled = scale_by_sampled_noise(model, variates)
    beta = la.solve(model.root, model.projection + scaled[:p])
    values = la.matmul(rows.X, beta) + rows.offset
    if rows.noise is not None:
        values += rows.noise.correlate(scaled[p:])
        values += jnp.where(
            rows.noise.pivots[:, None] == 0, jnp.copysign(jnp.inf, variates.white[p:]), 0
        )
    return _shape_like_y(model, _find_valid_responses(model, rows) & model.is_proper, values)
