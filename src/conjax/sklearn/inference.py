"""The estimator's posterior under a given prior, a fixed ridge or an average over ridges."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from .._core.batching import cast_floats
from .._core.diagnosis import check
from .._core.normal_gamma import NormalGamma
from .._core.posterior import condition
from .._core.statistics import Statistics, replace_count
from .._padding import copy_to_host
from .._transforms.caching import jit
from .averaging import AveragedPosterior, average_over_alpha, build_quadrature
from .repeats import count_independent_rows
from .ridge_path import build_ridge_path
from .standardization import standardize_totals
from .totals import Totals


class Inference(NamedTuple):
    posterior: NormalGamma | AveragedPosterior
    mean: Float[np.ndarray, "*k p"]
    row_weight: float
    """The weight of a new row, which is the unit of weights in an `AveragedPosterior`."""


class _RidgePrior(NamedTuple):
    """A prior with mean 0. It becomes a state inside `_condition`, which saves a dispatch."""

    precision: Float[np.ndarray, " p"]
    a: float
    b: Float[np.ndarray, "*k"]


def infer_with_prior(totals: Totals, prior: NormalGamma) -> Inference:
    """Needs x64. Raises `ValueError` if the posterior has no mean."""
    return _condition_totals(totals, cast_floats(copy_to_host(prior), np.float64))


def infer_with_ridge(totals: Totals, alpha: float | None) -> Inference:
    """Needs x64. None averages over the ridge. With fewer rows than features, nothing is p × p."""
    if alpha is not None and isinstance(totals.factor, Statistics):
        return condition_on_ridge(totals, alpha)
    data = standardize_totals(totals)
    count = totals.count_rows()
    if alpha is None:
        feature_count = len(data.scales) - data.intercept_count
        count = count_independent_rows(totals.digests, count, feature_count)
    mean_weight = totals.weight / count
    path = build_ridge_path(data, count, mean_weight)
    is_fixed = alpha is not None
    nodes = (np.log([alpha / mean_weight]), np.ones(1)) if is_fixed else build_quadrature(path)
    posterior = average_over_alpha(data, path, mean_weight, *nodes)
    mean = posterior.mean.reshape(*totals.response_shape, -1)
    return Inference(posterior, mean, mean_weight)


def condition_on_ridge(totals: Totals, alpha: float) -> Inference:
    """Needs x64. The posterior is a state."""
    data = standardize_totals(totals)
    rate = data.prior_rate.reshape(totals.response_shape)
    prior = _RidgePrior(alpha * data.scales**2, -data.intercept_count / 2, rate)
    return _condition_totals(totals, prior)


def _condition_totals(totals: Totals, prior: NormalGamma | _RidgePrior) -> Inference:
    count = totals.count_rows()
    posterior, mean = copy_to_host(_condition(prior, totals.compress(), count, totals.weight))
    if not np.isfinite(mean).all():
        check(posterior)
    return Inference(posterior, mean, totals.weight / count)


@jit
def _condition(
    prior: NormalGamma | _RidgePrior, statistics: Statistics, count: Array, total_weight: Array
) -> tuple[NormalGamma, Float[Array, "*k p"]]:
    if isinstance(prior, _RidgePrior):
        prior = NormalGamma(np.zeros(prior.b.shape + prior.precision.shape), *prior)
    posterior = condition(prior, replace_count(statistics, count, total_weight))
    return posterior, posterior.mean
