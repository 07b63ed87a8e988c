"""Stationary autoregressive noise."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float

from .._linalg import Filter, matmul, norm
from .._transforms.caching import jit
from .._transforms.control_flow import scan_steps
from .._transforms.tracing import make_eager
from .._validation import as_real, check_concrete_values
from .protocol import AbstractPrecision, Whitened


def _compute_predictors(
    coefficients: Float[Array, " order"],
) -> tuple[Float[Array, "order+1 order"], Float[Array, " order+1"]]:
    """For t = 0..order, the best predictor of a row from t rows before it, and its error variance.

    This is Levinson's recursion run backwards. The variances are NaN unless every partial
    autocorrelation is inside (−1, 1), which is what makes the process stationary.
    """
    order = len(coefficients)
    lags = jnp.arange(order)

    def shorten(predictor: Array, last: Array) -> tuple[Array, tuple[Array, Array]]:
        partial = predictor[last]
        unexplained = jnp.where(jnp.abs(partial) < 1, (1 - partial) * (1 + partial), jnp.nan)
        shorter = (predictor + partial * predictor[last - 1 - lags]) / unexplained
        return jnp.where(lags < last, shorter, 0), (predictor, unexplained)

    zero_predictor, (predictors, unexplained) = lax.scan(shorten, coefficients, lags, reverse=True)
    variances = jnp.cumprod(jnp.pad(unexplained, (1, 0), constant_values=1))
    return jnp.concatenate([zero_predictor[None], predictors]), variances + 0 * variances[-1]


@functools.partial(jnp.vectorize, signature="(order)->(order)")
def to_partial_autocorrelations(coefficients: Float[Array, " order"]) -> Float[Array, " order"]:
    return jnp.diag(_compute_predictors(coefficients)[0][1:])


@functools.partial(jnp.vectorize, signature="(order)->(order)")
def from_partial_autocorrelations(partials: Float[Array, " order"]) -> Float[Array, " order"]:
    """Levinson's recursion."""
    coefficients = partials[:0]
    for partial in partials:
        coefficients = jnp.append(coefficients - partial * coefficients[::-1], partial)
    return coefficients


@jit
def _is_stationary(coefficients: Float[Array, "*S order"]) -> Bool[Array, "*S"]:
    return jnp.vectorize(lambda one: _compute_predictors(one)[1][-1] > 0, signature="(q)->()")(
        coefficients
    )


class AR(AbstractPrecision):
    """Stationary noise εₜ = φ₁εₜ₋₁ + … + φₖεₜ₋ₖ + innovation, over the rows of a data set.

    P is the inverse of its correlation matrix, so 1/τ is the variance of the noise and not of
    the innovations.

    Args:
        coefficients: φ, as a number, `(order,)`, or `(S, order)` for `scan`.

    Raises:
        ValueError: If there is no coefficient, or concrete ones are not stationary.
    """

    coefficients: Float[Array, "*S order"]

    def __init__(self, coefficients: ArrayLike | Sequence):
        phi = as_real("coefficients", coefficients)
        phi = phi.reshape(phi.shape or (1,))
        if phi.shape[-1] == 0:
            raise ValueError(
                "AR needs at least one coefficient, but got none. For white noise, pass P=None."
            )
        check_concrete_values(
            make_eager(_is_stationary),
            "The AR coefficients must be stationary",
            phi,
            hint="Every root of 1 − φ₁z − … − φₖzᵏ must lie outside the unit circle.",
        )
        self.coefficients = jnp.asarray(phi)

    @property
    def stacked(self) -> bool:
        return self.coefficients.ndim > 1

    def _get_row_predictors(
        self, rows: Array
    ) -> tuple[Float[Array, "n order"], Float[Array, " n"]]:
        predictors, variances = _compute_predictors(self.coefficients.astype(rows.dtype))
        history = jnp.minimum(jnp.arange(len(rows)), len(self.coefficients))
        return predictors[history], variances[history]

    def _whiten_all(self, rows: Float[Array, "n m"]) -> Whitened:
        n = len(rows)
        order = len(self.coefficients)
        # The first rows have shorter histories, and so predictors of their own.
        first = innovations = rows[:order]
        predictors, variances = self._get_row_predictors(first)
        for lag in range(1, len(first)):
            lagged = jnp.pad(first[:-lag], ((lag, 0), (0, 0)))
            innovations = innovations - predictors[:, lag - 1, None] * lagged
        whitened = innovations / jnp.sqrt(variances)[:, None]
        log_determinant = -jnp.sum(jnp.log(variances))
        if n <= order:
            return whitened, log_determinant
        filter = self._get_filter(rows.dtype)
        return (
            jnp.concatenate([whitened, filter.apply(rows)]),
            log_determinant + 2 * (n - order) * jnp.log(filter.taps[0]),
        )

    def _get_filter(self, dtype: DTypeLike) -> Filter:
        predictors, variances = _compute_predictors(self.coefficients.astype(dtype))
        return Filter(jnp.insert(-predictors[-1], 0, 1) * lax.rsqrt(variances[-1]))

    def whiten(self, rows: Float[Array, "n m"], mask: Bool[Array, " n"]) -> Whitened:
        return self._run_kalman_filter(rows, mask, jnp.zeros(len(rows), rows.dtype))

    def _estimate_gross_lengths(
        self, columns: Float[Array, "n m"], mask: Bool[Array, " n"] | None
    ) -> Float[Array, " m"]:
        return norm(self._get_filter(columns.dtype).taps, axis=0) * norm(columns, axis=0)

    def _compute_diagonal(
        self, like: Float[Array, "n m"], mask: Bool[Array, " n"] | None
    ) -> Float[Array, " n"]:
        n = len(like)
        if mask is not None:
            # The diagonal of V⁻¹ is the gradient of log|V + diag(δ)| at δ = 0.
            return -jax.grad(
                lambda observation_variance: self._run_kalman_filter(
                    like[:, :0], mask, observation_variance
                )[1]
            )(jnp.zeros(n, like.dtype))
        predictors, variances = self._get_row_predictors(like)
        diagonal = 1 / variances
        for lag in range(1, len(self.coefficients) + 1):
            diagonal += jnp.pad(predictors[:, lag - 1] ** 2 / variances, (0, lag))[lag:]
        return diagonal

    def _run_kalman_filter(
        self, rows: Array, mask: Array, observation_variance: Float[Array, " n"]
    ) -> Whitened:
        """Whitens by a Kalman filter whose state is the last `order` rows."""

        def step(state: tuple[Array, Array], inputs: tuple) -> tuple[tuple, tuple[Array, Array]]:
            means, covariance = state
            row, is_observed, observation_variance, predictor, variance = inputs
            cross_covariance = matmul(covariance, predictor)
            newest_covariance = jnp.append(
                variance + matmul(predictor, cross_covariance), cross_covariance[:-1]
            )
            means = jnp.concatenate([matmul(predictor, means)[None], means[:-1]])
            total_variance = newest_covariance[0] + observation_variance
            innovation = jnp.where(is_observed, row - means[0], 0)
            gain = jnp.where(is_observed, newest_covariance / total_variance, 0)
            # Computed apart, the newest row's entries become exact zeros if it is observed.
            newest = newest_covariance * jnp.where(
                is_observed, observation_variance / total_variance, 1
            )
            covariance = (
                jnp.pad(covariance[:-1, :-1], (1, 0)) - gain[:, None] * newest_covariance[None]
            )
            state = (
                means + gain[:, None] * innovation[None],
                covariance.at[0].set(newest).at[:, 0].set(newest),
            )
            return state, (
                innovation / jnp.sqrt(total_variance),
                jnp.where(is_observed, jnp.log(total_variance), 0),
            )

        order = len(self.coefficients)
        start = jnp.zeros((order, rows.shape[1]), rows.dtype), jnp.zeros((order,) * 2, rows.dtype)
        _, (whitened, log_variances) = scan_steps(
            step, start, (rows, mask, observation_variance, *self._get_row_predictors(rows))
        )
        return whitened, -jnp.sum(log_variances)
