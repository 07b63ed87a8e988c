"""The functions that a formula can call: formulaic's, with corrections where they are wrong.

A stateful transform stores what it learns from the first data in `_state`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS
from formulaic.utils.stateful_transforms import stateful_transform

from .._linalg import get_rank_tolerance

SPLINE_NAMES = ("bs", "cc", "cr", "cs")


class TransformError(ValueError):
    """A transform or an operator is undefined for its arguments."""


def _check_spread(spread: np.ndarray, values: np.ndarray, requirement: str) -> None:
    """Raises if `spread` is rounding error of `values`, which a division would scale up."""
    if not np.all(spread > get_rank_tolerance(np.float64) * np.max(np.abs(values), axis=0)):
        raise TransformError(f"{requirement}. Remove the term, or fit it to data that vary.")


@stateful_transform
def scale(
    data: Any, center: Any = True, scale: Any = True, ddof: float = 1, _state: Any = None
) -> np.ndarray:
    values = np.asarray(data, float)
    if not _state:
        offset = 0.0 if center is False else center
        if center is True:
            # The second pass makes the mean of a constant column exact.
            offset = np.mean(values, axis=0)
            offset += np.mean(values - offset, axis=0)
        divisor = 1.0 if scale is False else scale
        if scale is True:
            squares = np.sum((values - offset) ** 2, axis=0)
            _check_spread(np.sqrt(squares / len(values)), values, "its argument is constant")
            divisor = np.sqrt(squares / (len(values) - ddof))
        _state.update(offset=offset, divisor=divisor)
    return (values - _state["offset"]) / _state["divisor"]


@stateful_transform
def center(data: Any, _state: Any = None) -> np.ndarray:
    return scale(data, scale=False, _state=_state)


@stateful_transform
def standardize(
    data: Any, center: Any = True, rescale: Any = True, ddof: float = 0, _state: Any = None
) -> np.ndarray:
    return scale(data, center, rescale, ddof, _state=_state)


@stateful_transform
def poly(data: Any, degree: int = 1, raw: bool = False, _state: Any = None) -> Any:
    values = np.asarray(data, float)
    is_training = not _state and not raw
    basis = TRANSFORMS["poly"](values, degree, raw, _state=_state)
    if is_training:
        # Each polynomial is (x − α) times the one before, less its projection on earlier ones.
        norms = np.sqrt([_state["norms2"][order] for order in range(degree + 1)])
        requirement = f"degree {degree} needs at least {degree + 1} distinct values"
        _check_spread(norms[1:] / norms[:-1], values, requirement)
    return basis


def _wrap_spline(spline: Callable, default_extrapolation: str) -> Callable:
    """Sorts the knots, and gives NaN in the rows out of bounds instead of raising for all."""

    @stateful_transform
    def evaluate_spline(
        data: Any,
        df: int | None = None,
        knots: Any = None,
        *arguments: Any,
        extrapolation: str = default_extrapolation,
        _state: Any = None,
        **options: Any,
    ) -> Any:
        values = np.asarray(data, float)
        knots = None if knots is None else sorted(knots)
        is_bounded = extrapolation in ("raise", "na")
        mode = "clip" if is_bounded else extrapolation
        basis = spline(values, df, knots, *arguments, extrapolation=mode, _state=_state, **options)
        lower, upper = _state["lower_bound"], _state["upper_bound"]
        if knots and not lower <= knots[0] <= knots[-1] <= upper:
            raise TransformError(
                f"its knots must lie between {lower} and {upper}. "
                "Move them, or pass lower_bound and upper_bound."
            )
        if is_bounded:
            for column in basis.values():
                column[(values < lower) | (values > upper)] = np.nan
        return basis

    return evaluate_spline


def hashed(data: Any, levels: int, contrasts: Any = None, *, spans_intercept: bool = False) -> Any:
    """Without the parameter `hash_func`, which formulaic ignores."""
    return TRANSFORMS["hashed"](data, levels, contrasts, spans_intercept=spans_intercept)


def format_integer(value: float) -> str:
    """The text of a value from an integer column, which a formula receives as float64."""
    if abs(value) >= 2**53:
        raise TransformError("float64 rounds integers from 2**53 up. Make the column text first.")
    return str(int(value) if value % 1 == 0 else value)


NAMESPACE: dict[str, Any] = {
    **TRANSFORMS,
    **{
        name: _wrap_spline(TRANSFORMS[name], "raise" if name == "bs" else "extend")
        for name in SPLINE_NAMES
    },
    "_format_integer": format_integer,
    "center": center,
    "exp10": lambda exponent: np.power(10.0, exponent),
    "hashed": hashed,
    "poly": poly,
    "scale": scale,
    "standardize": standardize,
}
