"""The units of the default prior, read from the data on the host."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from .. import _linalg as la
from .totals import Totals

_PRIOR_RATE_FRACTION = 1e-12
"""2b₀ over a response's sum of squares. With b₀ = 0, a perfect fit has an unbounded evidence."""

_CONSTANT_RESPONSE_RATE = 1e-200
"""b₀ for a response whose sum of squares is 0."""

_CONSTANT_FEATURE_ROOT = 2.0**110
"""The root of the precision that fixes a constant feature's coefficient at 0, over its norm."""


class StandardizedData(NamedTuple):
    """The result of `Totals.read_factor`, and what the ridge prior takes from it.

    Sums of squares are weighted, and taken about the mean if there is an intercept.
    """

    root: Float[np.ndarray, "m p"]
    projection: Float[np.ndarray, "m k"]
    residual: Float[np.ndarray, " k"]
    intercept_count: int
    """1 if the first column is the intercept, and otherwise 0."""
    scales: Float[np.ndarray, " p"]
    """The root of the prior's precision at alpha = 1: a varying feature's standard deviation."""
    is_feature_varying: Bool[np.ndarray, " p"]
    is_response_varying: Bool[np.ndarray, " k"]
    prior_rate: Float[np.ndarray, " k"]


def standardize_totals(totals: Totals) -> StandardizedData:
    """Raises `ValueError` if the sums of squares have overflowed."""
    root, projection, residual = totals.read_factor()
    intercept_count = int(totals.has_intercept)
    tolerance = la.get_rank_tolerance(np.float64)
    with np.errstate(over="ignore"):
        squares = residual + np.sum(projection[intercept_count:] ** 2, axis=0)
    if not (np.isfinite(root).all() and np.isfinite(squares).all()):
        raise ValueError(
            f"X or y overflows float64: y has the sum of squares {squares.max()}, and X's factor "
            f"has an entry of {abs(root).max()}. Rescale them."
        )

    centered_norms = _compute_column_norms(root[intercept_count:])
    norms = np.hypot(centered_norms, intercept_count * root[0])
    is_feature_varying = centered_norms > tolerance * norms
    constant_scales = _CONSTANT_FEATURE_ROOT * np.where(norms > 0, norms, 1)
    scales = np.where(is_feature_varying, centered_norms, constant_scales) / np.sqrt(totals.weight)
    scales[:intercept_count] = 0

    prior_rate = _PRIOR_RATE_FRACTION * squares / 2
    is_response_varying = np.sqrt(squares) > tolerance * intercept_count * abs(projection[0])
    return StandardizedData(
        root,
        projection,
        residual,
        intercept_count,
        scales,
        is_feature_varying,
        is_response_varying,
        np.where(prior_rate > 0, prior_rate, _CONSTANT_RESPONSE_RATE),
    )


def _compute_column_norms(matrix: Float[np.ndarray, "m p"]) -> Float[np.ndarray, " p"]:
    """Euclidean norms whose squares need not be in range."""
    magnitudes = np.max(abs(matrix), axis=0, initial=0)
    return magnitudes * np.linalg.norm(matrix / np.where(magnitudes > 0, magnitudes, 1), axis=0)
