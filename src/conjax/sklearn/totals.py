"""What the estimator keeps of its data, in float64 on the host."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .. import _padding
from .._core.statistics import Statistics, get_factor_values, merge
from .repeats import RowDigests, add_row_digests

_MAX_HOST_COST = 2**23
"""In multiplications. Up to this, LAPACK's QR is as fast as the kernels, and compiles nothing."""


class Totals(NamedTuple):
    """The methods need x64."""

    factor: Statistics | Float[np.ndarray, "m columns"]
    """An array is the R of the weighted [X | y]. It has no more rows than the data."""
    response_shape: tuple[int, ...]
    observed_count: int
    """The number of rows with a weight above 0."""
    weight: float
    digests: RowDigests
    has_intercept: bool

    @staticmethod
    def create_empty(X: np.ndarray, y: np.ndarray, has_intercept: bool) -> "Totals":
        """For rows like those of `X` and `y`."""
        factor = np.zeros((0, has_intercept + X.shape[1] + y[0].size))
        return Totals(factor, y.shape[1:], 0, 0.0, frozenset(), has_intercept)

    def count_rows(self) -> float:
        """The number of rows, with weights as repeats. Weights with a mean under 1 are rescaled."""
        return max(self.weight, float(self.observed_count))

    def add_rows(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> "Totals":
        new_count = len(y) if weights is None else int(np.count_nonzero(weights))
        return self._replace(
            factor=self._update_factor(X, y, weights, self.observed_count + new_count),
            observed_count=self.observed_count + new_count,
            weight=self.weight + float(len(y) if weights is None else weights.sum()),
            digests=add_row_digests(self.digests, X, y, weights),
        )

    def _update_factor(
        self, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None, total_count: int
    ) -> Statistics | np.ndarray:
        columns = build_columns(X, self.has_intercept)
        old = self.factor
        if isinstance(old, np.ndarray) and (
            total_count <= X.shape[1] or len(X) * old.shape[1] ** 2 <= _MAX_HOST_COST
        ):
            rows = np.column_stack([*columns, y])
            if weights is not None:
                with np.errstate(over="ignore"):
                    rows = (rows * np.sqrt(weights)[:, None])[weights > 0]
            return np.linalg.qr(np.vstack([old, rows]), mode="r")
        statistics = _padding.compress_rows(columns, y, weights)
        if self.observed_count:
            statistics = merge(self.compress(), statistics)
        return _padding.copy_to_host(statistics)

    def compress(self) -> Statistics:
        """Statistics with the sums of the data. Their row count is arbitrary."""
        if isinstance(self.factor, Statistics):
            return self.factor
        design, responses, _ = self.read_factor()
        return _padding.compress_rows([design], responses.reshape(-1, *self.response_shape), None)

    def read_factor(
        self,
    ) -> tuple[Float[np.ndarray, "m p"], Float[np.ndarray, "m k"], Float[np.ndarray, " k"]]:
        """R, Z and s with ‖Xβ − y‖² = ‖Rβ − Z‖² + s, and with R upper trapezoidal."""
        if isinstance(self.factor, Statistics):
            root, projection, residual = map(np.asarray, get_factor_values(self.factor))
            return root, projection, residual
        (k,) = self.response_shape or (1,)
        return self.factor[:, :-k], self.factor[:, -k:], np.zeros(k)


def build_columns(X: Float[np.ndarray, "n features"], has_intercept: bool) -> _padding.Columns:
    return [np.broadcast_to(1.0, len(X)), X] if has_intercept else [X]
