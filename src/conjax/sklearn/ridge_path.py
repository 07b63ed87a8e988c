"""The posterior and the evidence at every ridge strength α, from one SVD.

Let U diag(s) Vᵀ be the factor of the standardised features, and c = Uᵀz for the projection z of
the responses. Along V, the coefficients have mean sc/(α + s²) and precision α + s². Elsewhere they
have mean 0 and precision α. With b∘ the rate at α = 0, and up to a constant,

    b(α) = b∘ + ½ Σ c²α/(α + s²),    log p(y | α) = −½ Σ log(1 + s²/α) − a log b(α).
"""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import brentq

from .. import _linalg as la
from .standardization import StandardizedData

GRID_STEP = 0.25
"""The spacing in log α of the grid that searches and integrals start from."""

_TAIL_LENGTH = 30.0
"""How far the grid extends in log α below the lowest possible maximum of the evidence."""


@dataclass(frozen=True)
class RidgePath:
    """The SVD of rank r, for v varying features and k responses. Methods take g values of log α."""

    basis: Float[np.ndarray, "r v"]
    """Vᵀ."""
    singular_values: Float[np.ndarray, " r"]
    components: Float[np.ndarray, "r k"]
    """c."""
    shape: float
    """a, which is the same for every α."""
    min_rates: Float[np.ndarray, " k"]
    """b∘."""
    is_response_varying: Bool[np.ndarray, " k"]
    """The responses whose evidence counts."""

    def compute_rate_growth(self, log_alphas: Float[np.ndarray, " g"]) -> Float[np.ndarray, "g k"]:
        """b(α)/b∘ − 1."""
        shrinkage = 1 / (1 + self._compute_signal_ratios(log_alphas))
        return shrinkage @ (self.components**2 / (2 * self.min_rates))

    def compute_log_evidence(self, log_alphas: Float[np.ndarray, " g"]) -> Float[np.ndarray, " g"]:
        """The sum over the varying responses, up to a constant."""
        log_determinants = np.log1p(self._compute_signal_ratios(log_alphas)).sum(axis=1)
        log_rates = np.log1p(self.compute_rate_growth(log_alphas)[:, self.is_response_varying])
        return -np.sum(log_determinants[:, None] / 2 + self.shape * log_rates, axis=1)

    def compute_evidence_slope(self, log_alpha: float) -> float:
        """The derivative of `compute_log_evidence` in log α."""
        (ratios,) = self._compute_signal_ratios(np.array([log_alpha]))
        shrinkage = 1 / (1 + ratios)
        squares = self.components[:, self.is_response_varying] ** 2 / 2
        rates = self.min_rates[self.is_response_varying] + shrinkage @ squares
        rate_slopes = (ratios * shrinkage**2) @ squares
        return float(np.sum(ratios @ shrinkage / 2 - self.shape * rate_slopes / rates))

    def build_grid(self) -> Float[np.ndarray, " g"]:
        """Values of log α from below every maximum of the evidence to where αε exceeds all s²."""
        if not self.singular_values.size:
            return np.zeros(1)
        log_squares = 2 * np.log(self.singular_values)
        # While α < s²/max_signal, every term of the evidence rises with α.
        max_signal = 1 + self.shape * np.max(self.components**2 / self.min_rates)
        start = min(log_squares[-1], 0) - math.log(max_signal) - _TAIL_LENGTH
        stop = log_squares[0] - math.log(np.finfo(float).eps)
        return np.arange(stop, start, -GRID_STEP)[::-1]

    def find_best_alpha(self) -> float:
        """The α with the most evidence, or 1 if the evidence does not depend on it."""
        if not (self.singular_values.size and self.is_response_varying.any()):
            return 1.0
        grid = self.build_grid()
        best = grid[np.argmax(self.compute_log_evidence(grid))]
        lower = best - GRID_STEP
        upper = best + GRID_STEP
        if self.compute_evidence_slope(lower) > 0 > self.compute_evidence_slope(upper):
            root, _ = brentq(self.compute_evidence_slope, lower, upper, full_output=True)
            return math.exp(root)
        # Near α = ∞ the values are constant up to rounding, but the slope keeps its sign.
        return math.exp(grid[-1] if self.compute_evidence_slope(upper) > 0 else best)

    def _compute_signal_ratios(
        self, log_alphas: Float[np.ndarray, " g"]
    ) -> Float[np.ndarray, "g r"]:
        """s²/α."""
        return np.exp(-log_alphas)[:, None] * self.singular_values**2


def build_ridge_path(data: StandardizedData, count: float, row_weight: float) -> RidgePath:
    """Decomposes `data` as `count` rows, with weights in units of `row_weight`."""
    tolerance = la.get_rank_tolerance(np.float64)
    unit = math.sqrt(row_weight)
    features = data.root[data.intercept_count :, data.is_feature_varying]
    features = features / (unit * data.scales[data.is_feature_varying])
    responses = data.projection[data.intercept_count :] / unit

    # With few distinct rows, most hold only rounding error, and the SVD is faster without them.
    row_norms = np.linalg.norm(features, axis=1)
    is_row_kept = row_norms > tolerance * row_norms.max(initial=0)
    left, singular_values, basis = np.linalg.svd(features[is_row_kept], full_matrices=False)
    components = left.T @ responses[is_row_kept]
    rank = np.count_nonzero(singular_values > tolerance * singular_values.max(initial=0))

    unexplained = responses.copy()
    unexplained[is_row_kept] -= left[:, :rank] @ components[:rank]
    min_rates = (data.prior_rate + data.residual / 2) / row_weight
    return RidgePath(
        basis[:rank],
        singular_values[:rank],
        components[:rank],
        (count - data.intercept_count) / 2,
        min_rates + np.sum(unexplained**2, axis=0) / 2,
        data.is_response_varying,
    )
