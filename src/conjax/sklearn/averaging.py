"""The posterior averaged over the ridge strength α, by quadrature in log α.

For v features of variance 1 and coefficients of variance σ²/α, the signal has v/(v + α) of the
response's variance. That fraction has a uniform prior, so log α is logistic about log v.
"""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from scipy.linalg import solve_triangular

from .._core.normal_gamma import NormalGamma, build_proper_state
from .._transforms.caching import jit
from .ridge_path import RidgePath
from .standardization import StandardizedData

_LOG_WEIGHT_RANGE = 40.0
"""Nodes whose log weight is further below the maximum are dropped."""

_MAX_CURVATURE = 0.5
"""The bound on second differences of the log weights. For a normal density, the trapezoidal rule
then has a relative error of 2·exp(−2π²/_MAX_CURVATURE)."""

_CHUNK_SIZE = 2048
"""The number of rows whose predictive variances are computed together, to stay in cache."""


@dataclass(frozen=True)
class AveragedPosterior:
    """The moments of a mixture of normal-gamma distributions, one for each α.

    The notation is that of `ridge_path`, and E is the mean over α's posterior.
    """

    mean: Float[np.ndarray, "k p"]
    intercept_row: Float[np.ndarray, "intercept_count p"]
    """The first row of the factor of X, if that belongs to an intercept."""
    scales: Float[np.ndarray, " p"]
    is_feature_varying: Bool[np.ndarray, " p"]
    path: RidgePath
    rates: Float[np.ndarray, " k"]
    """E[b]."""
    rate_dispersions: Float[np.ndarray, " k"]
    """Var[b]/E[b]²."""
    row_space_rates: Float[np.ndarray, "r k"]
    """E[b/(α + s²)]."""
    null_space_rates: Float[np.ndarray, " k"]
    """E[b/α]."""
    gain_root: Float[np.ndarray, "m r"]
    """A matrix G for which GᵀG is the covariance of s/(α + s²)."""

    def compute_predictive_std(
        self, X: Float[np.ndarray, "n features"]
    ) -> Float[np.ndarray, "n k"]:
        """The standard deviation of a new response at each row, by the law of total variance."""
        path = self.path
        if path.shape <= 1:
            return np.full((len(X), len(self.rates)), np.inf if path.shape > 0.5 else np.nan)
        starts = range(0, len(X), _CHUNK_SIZE)
        chunks = [self._compute_variances(X[start : start + _CHUNK_SIZE]) for start in starts]
        return np.sqrt(np.concatenate(chunks))

    def _compute_variances(self, X: Float[np.ndarray, "n features"]) -> Float[np.ndarray, "n k"]:
        path = self.path
        pivots = np.diagonal(self.intercept_row)
        is_varying = self.is_feature_varying
        feature_means = np.sum(self.intercept_row[:, is_varying] / pivots[:, None], axis=0)
        # With rows on the last axis, NumPy's inner loops are long even if features are few.
        features = X.T[is_varying[len(pivots) :]]
        features -= feature_means[:, None]
        features /= self.scales[is_varying, None]
        coordinates = path.basis @ features

        rates = self.row_space_rates.T @ coordinates**2
        rates += (1 + np.sum(pivots**-2)) * self.rates[:, None]
        if len(path.basis) < len(features):
            null_parts = features - path.basis.T @ coordinates
            rates += np.outer(self.null_space_rates, np.einsum("in,in->n", null_parts, null_parts))
        variances = rates / (path.shape - 1)
        for variance, components in zip(variances, path.components.T, strict=True):
            deviations = (self.gain_root * components) @ coordinates
            variance += np.einsum("in,in->n", deviations, deviations)
        return variances.T

    def match_moments(self, response_shape: tuple[int, ...]) -> NormalGamma:
        """The state with the mixture's means and variances of β and σ². It needs x64.

        Responses share a state's Λ and a, so those match on average over the responses.
        """
        path = self.path
        is_counted = path.is_response_varying | ~path.is_response_varying.any()
        intercept_count = len(self.intercept_row)
        root = np.diag(self.scales)
        root[:intercept_count] = self.intercept_row
        varying = np.flatnonzero(self.is_feature_varying)
        root[np.ix_(varying, varying)] = self._compute_root(is_counted) * self.scales[varying]

        shape = path.shape
        rates = self.rates
        if shape > 2:
            # Var[σ²]/E[σ²]² is 1/(a − 2) for one state, and the dispersion of b adds to it.
            dispersion = np.mean(self.rate_dispersions[is_counted])
            shape = 2 + (path.shape - 2) / (1 + (path.shape - 1) * dispersion)
            rates = rates * (shape - 1) / (path.shape - 1)
        mean = self.mean.reshape(*response_shape, -1)
        return _build_state(root, mean, np.float64(shape), rates.reshape(response_shape))

    def _compute_root(self, is_counted: Bool[np.ndarray, " k"]) -> Float[np.ndarray, "v v"]:
        """A root of Λ = E[σ²]·Cov[β]⁻¹, for the standardised features."""
        path = self.path
        rates = self.rates[is_counted]
        # With a ≤ 1 there is no covariance, and the t distributions' squared scales are matched.
        divisor = path.shape - 1 if path.shape > 1 else path.shape
        components = path.components[:, is_counted] * np.sqrt(divisor / rates)
        between = (self.gain_root.T @ self.gain_root) * (components @ components.T) / len(rates)
        within = np.diag(np.mean(self.row_space_rates[:, is_counted] / rates, axis=1))
        lower = np.linalg.cholesky(within + between)
        root = path.basis.T @ solve_triangular(lower, path.basis, lower=True)
        if len(path.basis) == len(root):
            return root
        null_projector = np.eye(len(root)) - path.basis.T @ path.basis
        return root + null_projector / np.sqrt(np.mean(self.null_space_rates[is_counted] / rates))


_build_state = jit(build_proper_state)


def average_over_alpha(
    data: StandardizedData,
    path: RidgePath,
    row_weight: float,
    log_alphas: Float[np.ndarray, " g"],
    weights: Float[np.ndarray, " g"],
) -> AveragedPosterior:
    """Sums over values of α. `path` is that of `data`, with weights in units of `row_weight`."""
    alphas = np.exp(log_alphas)
    variances = 1 / (alphas[:, None] + path.singular_values**2)
    gains = path.singular_values * variances
    mean_gains = weights @ gains
    gain_root = np.sqrt(weights)[:, None] * (gains - mean_gains)
    if len(gain_root) > len(mean_gains):
        gain_root = np.linalg.qr(gain_root, mode="r")

    rates = path.min_rates * (1 + path.compute_rate_growth(log_alphas))
    mean_rates = weights @ rates
    weighted_rates = weights[:, None] * rates

    is_varying = data.is_feature_varying
    mean = np.zeros((len(mean_rates), len(is_varying)))
    mean[:, is_varying] = (path.components.T * mean_gains) @ path.basis / data.scales[is_varying]
    if data.intercept_count:
        mean[:, 0] = (data.projection[0] - mean @ data.root[0]) / data.root[0, 0]
    return AveragedPosterior(
        mean=mean,
        intercept_row=data.root[: data.intercept_count] / math.sqrt(row_weight),
        scales=data.scales,
        is_feature_varying=is_varying,
        path=path,
        rates=mean_rates,
        rate_dispersions=weights @ (rates / mean_rates - 1) ** 2,
        row_space_rates=variances.T @ weighted_rates,
        null_space_rates=(1 / alphas) @ weighted_rates,
        gain_root=gain_root,
    )


def build_quadrature(path: RidgePath) -> tuple[Float[np.ndarray, " g"], Float[np.ndarray, " g"]]:
    """Equally spaced values of log α, and their posterior probabilities."""
    nodes = path.build_grid()
    log_feature_count = math.log(max(path.basis.shape[1], 1))
    while True:
        logits = nodes - log_feature_count
        log_weights = path.compute_log_evidence(nodes) + logits - 2 * np.logaddexp(0, logits)
        log_weights -= log_weights.max()
        (indices,) = np.nonzero(log_weights > -_LOG_WEIGHT_RANGE)
        support = slice(max(indices[0] - 1, 0), indices[-1] + 2)
        nodes = nodes[support]
        log_weights = log_weights[support]
        if np.all(np.diff(log_weights, 2) > -_MAX_CURVATURE):
            weights = np.exp(log_weights)
            return nodes, weights / weights.sum()
        nodes = np.linspace(nodes[0], nodes[-1], 2 * len(nodes) - 1)
