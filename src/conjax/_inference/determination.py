"""The coefficient of determination R² from sufficient statistics, on the host.

For any β, the residual sum of squares is ‖Rβ − z‖² + s. If Xc is a column of ones, the model of a
constant has β = tc, and the total sum of squares is the least such sum over t.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from .._core.statistics import Statistics, get_factor_values
from .._linalg import get_rank_tolerance

_FIRST_BLOCK_ROWS = 256
_BLOCK_ROWS = 2**12


def compute_r_squared(
    statistics: Statistics,
    means: Float[np.ndarray, "models p"],
    constant: Float[np.ndarray, " p"] | None,
) -> Float[np.ndarray, " models"]:
    """R² at the coefficients `means`. It is about 0, and not about the mean, if c is None."""
    root, projection, residual = (np.asarray(part) for part in get_factor_values(statistics))
    projection = projection[..., 0]

    def compute_error_norm(fitted: np.ndarray | float) -> np.ndarray:
        return np.hypot(np.hypot.reduce(projection - fitted, axis=1), np.sqrt(residual[:, 0]))

    with np.errstate(all="ignore"):
        uncentered = total = compute_error_norm(0.0)
        if constant is not None:
            ones = root @ constant
            ones /= np.hypot.reduce(ones, axis=1, keepdims=True)
            total = compute_error_norm(ones * np.vecdot(ones, projection)[:, None])
        varies = total > get_rank_tolerance(np.float64) * uncentered
        return np.where(
            varies, 1 - (compute_error_norm(np.matvec(root, means)) / total) ** 2, np.nan
        )


def solve_for_constant(rows: Float[np.ndarray, "n m"]) -> Float[np.ndarray, " m-1"] | None:
    """c with Xc = 1, from rows with the Gram matrix of [X | 1]. None if there is no such c."""
    tolerance = get_rank_tolerance(np.float64)
    norms = np.hypot.reduce(rows, axis=0)
    norms[norms == 0] = 1
    scaled = rows / norms
    solution = np.linalg.lstsq(scaled[:, :-1], scaled[:, -1], tolerance)[0]
    error = np.linalg.norm(scaled[:, :-1] @ solution - scaled[:, -1])
    return solution * norms[-1] / norms[:-1] if error <= tolerance**0.75 else None


def update_constant_factor(
    factor: Float[np.ndarray, "k m"] | None, X: Sequence[Float[np.ndarray, " n"]]
) -> Float[np.ndarray, "_ m"] | None:
    """Adds rows to the factor of [X | 1]. It is None if their first block spans no constant."""
    start = 0
    while factor is not None and start < len(X[0]):
        stop = start + (_BLOCK_ROWS if start else _FIRST_BLOCK_ROWS)
        block = [column[start:stop] for column in X]
        rows = np.vstack([factor, np.column_stack([*block, np.ones_like(block[0])])])
        factor = np.linalg.qr(rows, mode="r")
        if not start and solve_for_constant(factor) is None:
            return None
        start = stop
    return factor
