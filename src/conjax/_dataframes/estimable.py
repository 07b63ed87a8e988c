"""The estimable functions of models whose design is rank-deficient, computed on the host.

With unit-length columns, let R = UΣVᵀ. The singular values up to the rank tolerance ε span the
null space N. A function xᵀβ is estimable if x = Rᵀw for some w. Then Nᵀx = (RN)ᵀw, so the test is
‖Nᵀx‖ ≤ ε‖w‖, and ‖w‖² is the function's variance over σ².
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from .._core import statistics as stats
from .._core.noise_priors import KnownVariance
from .._core.normal_gamma import NormalGamma
from .._core.parameters import compute_min_b
from .._core.state import get_initial_prior, get_statistics
from .._linalg import get_rank_tolerance, get_residual_tolerance
from .status import Status

_MAX_GATHERED_ENTRIES = 2**22


class Marginals(NamedTuple):
    """The parameters of Student's t distributions, NaN where a function is not estimable."""

    df: Float[np.ndarray, "*shape"]
    loc: Float[np.ndarray, "*shape"]
    scale: Float[np.ndarray, "*shape"]


class ReducedModels(NamedTuple):
    """Posteriors restricted to the row space of their designs."""

    basis: Float[np.ndarray, "models p p"]
    """VΣ⁻¹ in the columns' own units, with ε for each singular value of the null space."""
    is_null: Bool[np.ndarray, "models p"]
    """Which columns of `basis` span the null space."""
    is_unobserved: Bool[np.ndarray, "models p"]
    """Which columns of the design are zero. They are not part of that null space."""
    mean: Float[np.ndarray, "models p"]
    """One least-squares solution."""
    sigma: Float[np.ndarray, " models"]
    df: Float[np.ndarray, " models"]
    status: Int[np.ndarray, " models"]
    """The `Status` of the functions that are estimable."""

    def compute_contrasts(self, matrix: Float[np.ndarray, "m p"]) -> Marginals:
        """The marginals of `matrix @ β`, of shape `(models, m)`."""
        return self._compute_marginals(matrix[None], np.zeros(1))

    def predict(
        self,
        models: Int[np.ndarray, " n"],
        X: Float[np.ndarray, "n p"],
        noise_variance: Float[np.ndarray, " n"],
    ) -> Marginals:
        """The marginal of each row under its own model. `noise_variance` is relative to σ²."""
        chunk_size = max(_MAX_GATHERED_ENTRIES // X.shape[1] ** 2, 1)
        chunks = []
        for start in range(0, len(X), chunk_size):
            rows = slice(start, start + chunk_size)
            gathered = ReducedModels(*(field[models[rows]] for field in self))
            chunks.append(gathered._compute_marginals(X[rows, None], noise_variance[rows, None]))
        return Marginals(*np.concatenate(chunks, axis=1)[..., 0])

    def _compute_marginals(
        self, X: Float[np.ndarray, "#models m p"], noise_variance: Float[np.ndarray, "..."]
    ) -> Marginals:
        squares = (X @ self.basis) ** 2
        null_part = np.sum(squares, axis=-1, where=self.is_null[:, None])
        leverage = np.sum(squares, axis=-1, where=~self.is_null[:, None])
        is_estimable = (null_part <= leverage) & ~np.any((X != 0) & self.is_unobserved[:, None], -1)
        with np.errstate(invalid="ignore"):
            scale = self.sigma[:, None] * np.sqrt(leverage + noise_variance)
        parameters = self.df[:, None], (X @ self.mean[..., None])[..., 0], scale
        return Marginals(*(np.where(is_estimable, parameter, np.nan) for parameter in parameters))


def estimate_noise(
    posteriors: NormalGamma,
    squares: Float[np.ndarray, " models"],
    nullity: Int[np.ndarray, " models"] | int = 0,
) -> tuple[Float[np.ndarray, " models"], Float[np.ndarray, " models"]]:
    """√(b/a) and 2a, from the residual `squares`. The former is NaN unless a is positive."""
    prior = get_initial_prior(posteriors)
    if isinstance(prior.noise, KnownVariance):
        return np.sqrt(np.asarray(prior.noise.variance.value)), np.full_like(squares, np.inf)
    # A negative a₀ takes half a degree of freedom for each flat direction. Unidentified
    # directions take none, so that df = n − rank under the flat prior.
    prior_df = 2 * np.asarray(prior.a)
    df = prior_df + np.clip(-prior_df, 0, nullity) + np.asarray(get_statistics(posteriors).count)
    return np.sqrt((2 * np.asarray(prior.b) + squares) / np.where(df > 0, df, np.nan)), df


def reduce_models(posteriors: NormalGamma) -> ReducedModels:
    """Reduces a batch of finite posteriors on the host, each with unidentified coefficients."""
    statistics = get_statistics(posteriors)
    root, projection, residual = map(np.asarray, stats.get_factor_values(statistics))
    prior = get_initial_prior(posteriors)
    tolerance = get_rank_tolerance(np.float64)
    p = root.shape[-1]
    column_norms = np.hypot.reduce(root, axis=1)
    is_unobserved = column_norms == 0
    column_norms = np.where(is_unobserved, 1, column_norms)
    scaled = root / column_norms[:, None]

    # Unit rows keep the zero columns, and those with a proper prior, out of the null space.
    def append_unit_rows(matrix: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
        return np.concatenate([matrix, np.eye(p) * is_selected[:, None]], axis=1)

    is_excluded = is_unobserved | ~np.asarray(prior.is_flat)
    values = np.linalg.svdvals(append_unit_rows(scaled, is_excluded))
    nullity = np.sum(values <= tolerance, axis=1)
    is_null = np.arange(p) >= p - nullity[:, None]
    left, values, right = np.linalg.svd(append_unit_rows(scaled, is_unobserved), False)
    basis = right.mT / np.where(is_null, tolerance, values)[:, None] / column_norms[..., None]

    left = left[:, :p] * ~is_null[:, None]
    coordinates = left.mT @ projection
    squares = residual[:, 0] + np.sum((projection - left @ coordinates) ** 2, axis=(1, 2))
    sigma, df = estimate_noise(posteriors, squares, nullity + is_unobserved.sum(axis=1))
    status = np.full(len(df), Status.OK)
    if not posteriors.has_known_variance:
        status = _diagnose_noise(df / 2, np.asarray(prior.b) + squares / 2, projection)
    mean = (basis @ coordinates)[..., 0]
    return ReducedModels(basis, is_null, is_unobserved, mean, sigma, df, status)


def _diagnose_noise(
    a: Float[np.ndarray, " models"],
    b: Float[np.ndarray, " models"],
    projection: Float[np.ndarray, "models p 1"],
) -> Int[np.ndarray, " models"]:
    min_b = compute_min_b(a)
    projection_norm = np.hypot.reduce(projection[..., 0], axis=1)
    max_rounding_error = get_residual_tolerance(np.float64) * projection_norm
    is_perfect_fit = np.sqrt(2 * np.maximum(b, min_b)) <= max_rounding_error
    is_perfect_fit |= b + projection_norm == 0
    return np.select(
        [a <= 0, is_perfect_fit, b == np.inf, b < min_b],
        [Status.TOO_FEW_ROWS, Status.PERFECT_FIT, Status.OVERFLOW, Status.UNDERFLOW],
        Status.OK,
    )
