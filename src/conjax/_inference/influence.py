"""The influence of single rows on a posterior that includes them, on the host.

A row with the weight w and the residual e has the leverage h = w·xᵀΛ⁻¹x. Without that row, its
residual would be e/(1 − h), the shape a − ½, and the rate b − we²/(2(1 − h)).
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

_MIN_RATIO = np.finfo(np.float64).eps ** 0.25
"""A difference below this share of its terms has lost a quarter of its digits."""
_MIN_COMPLEMENT = np.finfo(np.float64).eps ** 0.5
"""A row with a smaller 1 − h is fitted exactly, and its residual says nothing about the noise."""


class HeldOutRows(NamedTuple):
    """The t distribution of each row's error, if the row were predicted from all the others."""

    df: Float[np.ndarray, " n"]
    scale: Float[np.ndarray, " n"]
    errors: Float[np.ndarray, " n"]
    is_dominant: Bool[np.ndarray, " n"]
    """The rows that dominate Λ or b. Their results cancel, so they need a refit."""


class Influence(NamedTuple):
    """Each row's residual, with the posterior of its model. NaN stands for what is unknown."""

    residuals: Float[np.ndarray, " n"]
    weights: Float[np.ndarray, " n"]
    fitted_scale: Float[np.ndarray, " n"]
    """The scale σ√(xᵀΛ⁻¹x) of the fitted value."""
    sigma: Float[np.ndarray, " n"]
    """√(b/a)."""
    df: Float[np.ndarray, " n"]
    """2a, which is inf if the variance is known."""

    @property
    def leverage(self) -> Float[np.ndarray, " n"]:
        return self.weights * (self.fitted_scale / self.sigma) ** 2

    def standardize(self) -> Float[np.ndarray, " n"]:
        """Each residual over its own standard deviation, σ√((1 − h)/w)."""
        complement = 1 - self.leverage
        complement = np.where(complement > _MIN_COMPLEMENT, complement, np.nan)
        return self.residuals / self.sigma * np.sqrt(self.weights / complement)

    def leave_out(self) -> HeldOutRows:
        complement = 1 - self.leverage
        df = np.where(self.df > 1, self.df - 1, np.nan)
        remaining_share = 1 - self.standardize() ** 2 / self.df
        is_dominant = (df > 0) & ((complement < _MIN_RATIO) | (remaining_share < _MIN_RATIO))
        complement = np.where((df > 0) & ~is_dominant, complement, np.nan)
        scale = self.sigma * np.sqrt(remaining_share * (1 + 1 / df) / (self.weights * complement))
        return HeldOutRows(df, scale, self.residuals / complement, is_dominant)
