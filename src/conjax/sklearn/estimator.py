"""scikit-learn's interface: argument checks, fitted attributes and pickling."""

import functools
import math
from numbers import Real
from typing import Any, Self, cast

import jax
import numpy as np
from jaxtyping import Float
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from .. import _padding
from .._core.normal_gamma import NormalGamma
from .._core.statistics import Statistics
from .averaging import AveragedPosterior
from .inference import condition_on_ridge, infer_with_prior, infer_with_ridge
from .repeats import RowDigests
from .totals import Totals, build_columns

MAX_RANK = 5000
"""The limit on the lesser of the numbers of rows and features."""

MAX_STATE_FEATURES = 10_000
"""The limit for `posterior_`, which is p × p however few the rows are."""


class BayesianLinearRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Bayesian linear regression, in float64.

    The default prior is a ridge on standardised features with a flat intercept, so results do not
    depend on units.

    Args:
        alpha: The strength of that ridge, as in `Ridge` after `StandardScaler`. None averages
            over it, with a uniform prior on the fraction of y's variance that the features
            explain. Outputs share it.
        fit_intercept: Whether to add an intercept.
        prior: A `NormalGamma` to use instead, with the intercept as its first coefficient.

    Attributes:
        coef_: The posterior means, `(features,)` or `(outputs, features)`.
        intercept_: The posterior mean of the intercept, or 0.
        alpha_: `alpha`, or with `alpha=None` the strength with the most evidence. It is NaN under
            a given `prior`.
    """

    __module__ = "conjax.sklearn"

    # Pickles of every release hold these attributes by name.
    _statistics: Statistics | np.ndarray
    _observed_count: int
    _fixed_alpha: float | None = None
    _total_weight: float
    _distinct: RowDigests
    _posterior: NormalGamma | AveragedPosterior
    _unit_weight: float

    def __init__(
        self,
        alpha: float | None = None,
        *,
        fit_intercept: bool = True,
        prior: NormalGamma | None = None,
    ):
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.prior = prior

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fits the model, and discards any earlier fit.

        Args:
            X: The features, `(n, features)`.
            y: The responses, `(n,)` or `(n, outputs)`.
            sample_weight: A weight for each row. A weight of 2 counts its row twice.

        Returns:
            The estimator.

        Raises:
            ValueError: If a parameter or the data are invalid, or if the data and a given `prior`
                do not identify the coefficients. An earlier fit is then unchanged.
        """
        return self._fit_rows(X, y, sample_weight, is_first=True)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Adds rows. The result is that of `fit` on all rows so far.

        Args:
            X: The features, `(n, features)`.
            y: The responses, `(n,)` or `(n, outputs)`.
            sample_weight: As in `fit`.

        Returns:
            The estimator.

        Raises:
            ValueError: As in `fit`, or if the shapes or `fit_intercept` have changed.
        """
        return self._fit_rows(X, y, sample_weight, is_first=not hasattr(self, "coef_"))

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predicts new responses.

        Args:
            X: The features, `(n, features)`.
            return_std: Whether to return the standard deviation of a new response too.

        Returns:
            The predictive mean, `(n,)` or `(n, outputs)`, or the pair of it and that deviation.

        Raises:
            NotFittedError: If the estimator has not been fitted.
            ValueError: If `X` is invalid or has other features than in `fit`.
        """
        check_is_fitted(self, "coef_")
        X = validate_data(self, X, dtype=np.float64, reset=False)
        mean = X @ self.coef_.T + self.intercept_
        if not return_std:
            return mean
        if isinstance(self._posterior, AveragedPosterior):
            return mean, self._posterior.compute_predictive_std(X).reshape(mean.shape)
        columns = build_columns(X, self._get_totals().has_intercept)
        with jax.enable_x64():
            std = _padding.compute_predictive_std(self._posterior, columns, self._unit_weight)
        return mean, std

    @functools.cached_property
    def alpha_(self) -> float:
        check_is_fitted(self, "coef_")
        # No other result needs this search, and `fit` sets the attribute in every other case.
        return self._unit_weight * cast(AveragedPosterior, self._posterior).path.find_best_alpha()

    @property
    def posterior_(self) -> NormalGamma:
        """The posterior in JAX's current float, with the intercept as its first coefficient.

        With `alpha=None`, it has the means and variances of the posterior averaged over the ridge.
        For that case, and for small or wide data, it is built on each access in O(p³) time.
        """
        check_is_fitted(self, "coef_")
        if (feature_count := self.coef_.shape[-1]) > MAX_STATE_FEATURES:
            raise ValueError(
                f"posterior_ holds a p × p matrix, so it takes at most {MAX_STATE_FEATURES:,} "
                f"features, but the fit has {feature_count:,}. `coef_` and `predict` work."
            )
        state = self._posterior
        totals = self._get_totals()
        with jax.enable_x64():
            if isinstance(state, AveragedPosterior) and self._fixed_alpha is not None:
                state = condition_on_ridge(totals, self._fixed_alpha).posterior
            if isinstance(state, AveragedPosterior):
                state = state.match_moments(totals.response_shape)
        return _padding.move_to_current_mode(state)

    def __getstate__(self) -> dict[str, Any]:
        # An average is computed again on loading, so that a pickle names no private class.
        attributes = cast(dict[str, Any], super().__getstate__())
        is_averaged = isinstance(attributes.get("_posterior"), AveragedPosterior)
        return attributes | {"_posterior": None} if is_averaged else attributes

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        with jax.enable_x64():
            if "_statistics" in state and "_observed_count" not in state:
                self._observed_count = int(state["_statistics"].count)
            if "_posterior" in state and state["_posterior"] is None:
                self._posterior = infer_with_ridge(self._get_totals(), self._fixed_alpha).posterior

    def _get_totals(self) -> Totals:
        factor = self._statistics
        response_shape = self.coef_.shape[:-1]
        if isinstance(factor, Statistics):
            p = factor.num_coefficients
        else:
            p = factor.shape[1] - math.prod(response_shape)
        has_intercept = p > self.coef_.shape[-1]
        sums = self._observed_count, self._total_weight, self._distinct
        return Totals(factor, response_shape, *sums, has_intercept)

    def _fit_rows(self, X: Any, y: Any, sample_weight: Any, is_first: bool) -> Self:
        self._check_parameters()
        # A call that raises must leave an earlier fit unchanged, so attributes are set at the end.
        validated = type(self)() if is_first else self
        X, y = validate_data(
            validated,
            X,
            y,
            reset=is_first,
            skip_check_array=_are_clean_arrays(X, y),
            dtype=np.float64,
            multi_output=True,
            y_numeric=True,
        )
        y = y.astype(float, copy=False)
        weights = _check_weights(sample_weight, len(y), is_first)
        has_intercept = bool(self.fit_intercept)
        alpha = None if self.alpha is None else float(self.alpha)
        totals = Totals.create_empty(X, y, has_intercept) if is_first else self._get_totals()
        with jax.enable_x64():
            self._check_shapes(X, y, totals)
            totals = totals.add_rows(X, y, weights)
            if self.prior is None:
                inference = infer_with_ridge(totals, alpha)
            else:
                inference = infer_with_prior(totals, self.prior)

        if is_first:
            vars(self).pop("feature_names_in_", None)
            vars(self).update({name: x for name, x in vars(validated).items() if name[-1] == "_"})
        self._statistics = totals.factor
        self._observed_count = totals.observed_count
        self._fixed_alpha = alpha
        self._total_weight = totals.weight
        self._distinct = totals.digests
        self._posterior = inference.posterior
        self._unit_weight = inference.row_weight
        vars(self).pop("alpha_", None)
        if alpha is not None or self.prior is not None:
            self.alpha_ = math.nan if alpha is None else alpha
        self.coef_ = inference.mean[..., -X.shape[1] :].copy()
        self.intercept_ = inference.mean[..., 0].copy()[()] if self.fit_intercept else 0.0
        return self

    def _check_parameters(self) -> None:
        if self.alpha is not None and not (
            isinstance(self.alpha, Real) and 0 < self.alpha < np.inf
        ):
            raise ValueError(f"alpha must be None or a positive number, but got {self.alpha!r}.")
        if not isinstance(self.fit_intercept, bool | np.bool_):
            raise ValueError(f"fit_intercept must be a boolean, but got {self.fit_intercept!r}.")
        if self.prior is None:
            return
        if not isinstance(self.prior, NormalGamma):
            raise ValueError(
                f"prior must be None or a NormalGamma, but got {type(self.prior).__name__}."
            )
        if self.prior.batch_shape:
            raise ValueError(
                f"prior must be one model, but got the batch shape {self.prior.batch_shape}."
            )
        if self.alpha is not None:
            raise ValueError(f"alpha must be None if prior is given, but got {self.alpha!r}.")

    def _check_shapes(self, X: np.ndarray, y: np.ndarray, earlier: Totals) -> None:
        feature_count = X.shape[1]
        p = feature_count + self.fit_intercept
        row_count = earlier.observed_count + len(X)
        if min(row_count, feature_count) > MAX_RANK:
            raise ValueError(
                f"The data have {row_count:,} rows and {feature_count:,} features; the limit for "
                f"the lesser of these is {MAX_RANK:,}."
            )
        if y.shape[1:] != earlier.response_shape:
            raise ValueError(f"y has shape {y.shape}, but coef_ has shape {self.coef_.shape}.")
        if earlier.has_intercept != self.fit_intercept:
            raise ValueError(
                f"fit_intercept has changed to {self.fit_intercept} since the first fit. "
                "Call `fit` again."
            )
        if self.prior is not None and self.prior.num_coefficients != p:
            raise ValueError(
                f"prior has {self.prior.num_coefficients} coefficients, but X has {feature_count} "
                f"features{', and the intercept needs one too' if self.fit_intercept else ''}."
            )


def _are_clean_arrays(X: Any, y: Any) -> bool:
    """Whether scikit-learn's checks, which take a third of a small fit, would change nothing."""
    if not all(type(x) is np.ndarray and x.dtype == np.float64 and x.size for x in (X, y)):
        return False
    has_valid_shapes = X.ndim == 2 and y.ndim in (1, 2) and len(X) == len(y)
    with np.errstate(all="ignore"):
        return has_valid_shapes and math.isfinite(X.sum() + y.sum())


def _check_weights(sample_weight: Any, n: int, is_first: bool) -> Float[np.ndarray, " n"] | None:
    if sample_weight is None:
        return None
    weights = check_array(
        np.full(n, sample_weight) if isinstance(sample_weight, Real) else sample_weight,
        ensure_2d=False,
        dtype="float64",
        input_name="sample_weight",
        ensure_non_negative=True,
    )
    if weights.shape != (n,):
        raise ValueError(f"sample_weight must have shape {(n,)}, but got {weights.shape}.")
    if is_first and not weights.any():
        raise ValueError(f"sample_weight must have a positive weight, but all {n} are zero.")
    return weights
