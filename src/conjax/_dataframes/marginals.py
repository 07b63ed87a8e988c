"""The marginals of a fit's coefficients and predictions, each with its `Status`."""

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .. import _padding
from .._core.diagnosis import Cause, find_cause
from .._core.normal_gamma import NormalGamma
from .._core.state import get_statistics, map_models
from .._core.statistics import get_factor_values
from .._groups.rows import GroupedRows
from .._inference.distributions import StudentT
from .._inference.marginals import coefficients, contrast
from .._transforms.caching import jit
from .._validation import as_real
from .estimable import Marginals, estimate_noise, reduce_models
from .estimation import select_models
from .model import Rows
from .status import Status
from .terms import Contrasts

_STATUS_BY_CAUSE = {
    Cause.NONE: Status.OK,
    Cause.NOT_FINITE: Status.OVERFLOW,
    Cause.UNIDENTIFIED: Status.NOT_ESTIMABLE,
    Cause.TOO_FEW_ROWS: Status.TOO_FEW_ROWS,
    Cause.PERFECT_FIT: Status.PERFECT_FIT,
    Cause.UNDERFLOW: Status.UNDERFLOW,
    Cause.OVERFLOW: Status.OVERFLOW,
}

Summary = dict[str, Float[np.ndarray, "..."]]


class GroupPosteriors:
    """A padded batch of float64 posteriors on the host, of which some may be rank-deficient."""

    def __init__(self, posteriors: NormalGamma):
        self._posteriors = posteriors
        with jax.enable_x64():
            causes = np.asarray(map_models(posteriors, find_cause))
        self.status = np.array([_STATUS_BY_CAUSE[cause] for cause in Cause], np.int8)[causes]
        """For each model, the `Status` of its noise and of whatever is estimable."""
        self.is_deficient = causes == Cause.UNIDENTIFIED
        self._reduced = reduce_models(select_models(posteriors, self.is_deficient))
        self.status[self.is_deficient] = self._reduced.status

    def estimate_noise(self) -> tuple[Float[np.ndarray, " groups"], Float[np.ndarray, " groups"]]:
        """√(b/a) and 2a of each model. The former is NaN without a degree of freedom."""
        squares = np.asarray(get_factor_values(get_statistics(self._posteriors)).residual)[:, 0]
        sigma, df = estimate_noise(self._posteriors, squares)
        sigma[self.is_deficient] = self._reduced.sigma
        df[self.is_deficient] = self._reduced.df
        return sigma, df

    def compute_means(self) -> Float[np.ndarray, "groups p"]:
        """Each model's coefficients. A rank-deficient one gets one of its solutions."""
        with jax.enable_x64():
            means = np.array(coefficients(self._posteriors).loc)
        means[self.is_deficient] = self._reduced.mean
        return means

    def compute_marginals(
        self, contrasts: Contrasts | None = None
    ) -> tuple[Marginals, Int[np.ndarray, "groups m"]]:
        """Those of `contrasts`, or of the coefficients."""
        with jax.enable_x64():
            if contrasts is None:
                matrix = np.eye(self._posteriors.num_coefficients)
                marginals = _copy_to_host(coefficients(self._posteriors))
            else:
                matrix = contrasts.matrix
                marginals = _copy_to_host(contrast(self._posteriors, matrix))
        status = np.repeat(self.status[:, None], len(matrix), axis=1)
        reduced = self._reduced.compute_contrasts(matrix)
        for parameter, values in zip(marginals, reduced, strict=True):
            parameter[self.is_deficient] = values
        status[self.is_deficient[:, None] & np.isnan(marginals.loc)] = Status.NOT_ESTIMABLE
        if contrasts is not None:
            marginals.loc[...] += contrasts.offsets
        return marginals, status

    def summarize_coefficients(
        self, level: float, contrasts: Contrasts | None = None
    ) -> tuple[Summary, Int[np.ndarray, "groups m"]]:
        marginals, status = self.compute_marginals(contrasts)
        with jax.enable_x64():
            distribution = _build_row_distributions(marginals)
            summary = _summarize(distribution, level)
            return summary | {"prob_positive": np.asarray(distribution.sf(0.0))}, status

    def summarize_predictions(
        self, rows: Rows, groups: Int[np.ndarray, " n"], level: float, noise: bool
    ) -> tuple[Summary, Int[np.ndarray, " n"]]:
        """The predictions for `rows`, each from the posterior that `groups` names."""
        with jax.enable_x64():
            distribution, indices, status = self._predict_chunks(rows, groups, noise)
            summary = _summarize(distribution, level)
        return {name: values.ravel()[indices] for name, values in summary.items()}, status

    def predict_rows(
        self, rows: GroupedRows, *, noise: bool
    ) -> tuple[Marginals, Int[np.ndarray, " n"]]:
        """The marginal of each row under the posterior of its group."""
        with jax.enable_x64():
            distribution, indices, status = self._predict_chunks(rows, rows.groups, noise)
            return Marginals(*(x.ravel()[indices] for x in _copy_to_host(distribution))), status

    def _predict_chunks(
        self, rows: Rows | GroupedRows, groups: Int[np.ndarray, " n"], noise: bool
    ) -> tuple[StudentT, Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
        """The result of `predict_grouped_rows`, and each row's status."""
        status = self.status[groups]
        distribution, indices = _padding.predict_grouped_rows(
            self._posteriors, rows.X, rows.weights, groups, noise
        )
        if len(deficient := np.flatnonzero(self.is_deficient[groups])):
            weights = np.ones(len(groups)) if rows.weights is None else rows.weights
            with np.errstate(divide="ignore"):
                noise_variance = np.where(noise, 1 / weights[deficient], 0)
            reduced = self._reduced.predict(
                (np.cumsum(self.is_deficient) - 1)[groups[deficient]],
                np.column_stack([column[deficient] for column in rows.X]),
                noise_variance,
            )
            marginals = _copy_to_host(distribution)
            for parameter, values in zip(marginals, reduced, strict=True):
                parameter.flat[indices[deficient]] = values
            status[deficient[np.isnan(reduced.loc)]] = Status.NOT_ESTIMABLE
            distribution = _build_row_distributions(marginals)
        return distribution, indices, status


def compute_log_densities(
    marginals: Marginals, values: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    padding = _padding.get_padded_rows(len(values)) - len(values)
    *parameters, padded = (np.pad(array, (0, padding)) for array in (*marginals, values))
    with jax.enable_x64():
        return np.array(_build_distribution(*parameters).log_prob(padded))[: len(values)]


def check_level(level: float) -> None:
    if np.ndim(level):
        raise ValueError(f"level must be one number, but got shape {np.shape(level)}.")
    if not 0 < as_real("level", level) < 1:
        raise ValueError(f"level must lie strictly between 0 and 1, but got {level}.")


def _build_row_distributions(marginals: Marginals) -> StudentT:
    """Each row of `marginals` is of one model, so its quantile is solved once."""
    df = np.fmax.reduce(marginals.df, axis=1, keepdims=True)
    return _build_distribution(df, marginals.loc, marginals.scale)


def _copy_to_host(distribution: StudentT) -> Marginals:
    parameters = np.broadcast_arrays(distribution.df, distribution.loc, distribution.scale)
    return Marginals(*(parameter.copy() for parameter in parameters))


# Traced, the constructor takes df ≤ 0 and gives NaN for it.
_build_distribution = jit(lambda df, loc, scale: StudentT(df, loc, scale))


@jit
def _compute_std(distribution: StudentT) -> Array:
    return distribution.std


def _summarize(distribution: StudentT, level: float) -> Summary:
    check_level(level)
    lower, upper = distribution.interval(level)
    columns = distribution.loc, _compute_std(distribution), lower, upper
    return dict(zip(("mean", "std", "lower", "upper"), map(np.asarray, columns), strict=True))
