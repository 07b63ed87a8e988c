"""Tells copies of a row from independent observations that happen to be equal.

Copies add no residual, so the evidence takes them for proof that there is little noise. With about
as many features as distinct rows, every plausible ridge strength is then near 0, and averaging over
it does not help. The statistics cannot reveal this, so rows are compared by their digests.
"""

import hashlib

import numpy as np
from jaxtyping import Float

_MAX_ROWS_PER_COEFFICIENT = 4
"""With more distinct rows than this, a ridge that is too weak has little effect."""

_CHUNK_SIZE = 64

type RowDigests = frozenset[tuple[bytes, bytes]] | None
"""The SHA-256 digests of X and of y, for each distinct row. None stands for very many."""


def add_row_digests(
    previous: RowDigests,
    X: Float[np.ndarray, "n features"],
    y: Float[np.ndarray, "n *k"],
    weights: Float[np.ndarray, " n"] | None,
) -> RowDigests:
    """Adds the rows of positive weight, and stops once there are too many for copies to matter."""
    max_count = _MAX_ROWS_PER_COEFFICIENT * (X.shape[1] + 1)
    first_responses = y.reshape(len(y), -1)[: max_count + 1, 0]
    if previous is None or (weights is None and len(set(first_responses.tolist())) > max_count):
        return None
    digests = set(previous)
    for start in range(0, len(X), _CHUNK_SIZE):
        if len(digests) > max_count:
            break
        chunk = slice(start, start + _CHUNK_SIZE)
        is_observed = slice(None) if weights is None else weights[chunk] > 0
        # Adding 0 turns −0 into 0.
        parts = (map(np.ndarray.tobytes, np.c_[part[chunk][is_observed]] + 0.0) for part in (X, y))
        digests |= {
            (hashlib.sha256(features).digest(), hashlib.sha256(response).digest())
            for features, response in set(zip(*parts, strict=True))
        }
    return frozenset(digests)


def count_independent_rows(digests: RowDigests, count: float, feature_count: int) -> float:
    """The number of distinct rows if the repeats among `count` rows are copies, or else `count`."""
    if digests is None or len(digests) > _MAX_ROWS_PER_COEFFICIENT * (feature_count + 1):
        return count
    distinct_count = len(digests)
    # In a table of discrete features, equal rows are separate observations.
    has_replicates = len(dict(digests)) < distinct_count
    is_small_table = feature_count <= distinct_count and distinct_count**2 < count
    return count if has_replicates or is_small_table else distinct_count
