"""Converts arguments to arrays, and raises for those that cannot be valid."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ._host import AnyArray, copy_host_array, get_float_dtype
from ._transforms.tracing import is_concrete

Data = ArrayLike | Sequence
"""An array, or anything that NumPy converts to one."""

_FLOAT_DTYPES = {np.dtype(np.float32), np.dtype(np.float64)}


def as_array(name: str, value: Any) -> AnyArray:
    if type(value) is np.ndarray or isinstance(value, Array):
        return value
    if np.ma.is_masked(value):
        raise TypeError(
            f"{name} is a NumPy masked array. Pass its data, and mark the rows to keep in `mask`."
        )
    if hasattr(value, "todense"):
        raise TypeError(
            f"{name} is a sparse matrix. Pass `{name}.todense()`, or pass dense blocks of its rows "
            "to `conjax.stream`."
        )
    try:
        return np.asarray(value) if is_concrete(value) else jnp.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name} is not rectangular. For data sets of different sizes, use `conjax.stack`."
        ) from error


def as_real(name: str, value: Any, *, copy: bool = True) -> AnyArray:
    """A floating-point array. Lists, integers and booleans become JAX's default float."""
    array = as_array(name, value)
    if array.dtype in _FLOAT_DTYPES:
        return copy_host_array(array) if copy else array
    # A data frame with columns of several types converts to an array of objects.
    numbers = (int, float, np.bool_, np.integer, np.floating)
    if array.dtype == object and all(isinstance(entry, numbers) for entry in array.ravel()):
        return array.astype(float)
    if array.dtype.kind in "biu":
        return array.astype(float)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(np.float32 if array.dtype.itemsize <= 4 else np.float64)
    actual = f"dtype {array.dtype}" if array.ndim else type(value).__name__
    raise TypeError(f"{name} must hold real numbers, but got {actual}. Convert it to floats.")


def as_mask(mask: Any, shape: tuple[int, ...]) -> AnyArray | None:
    if mask is None:
        return None
    mask = as_array("mask", mask)
    if mask.size and mask.dtype != bool:
        raise TypeError(
            f"mask must be boolean, but got dtype {mask.dtype}. For 0s and 1s pass `mask != 0`; "
            "weights belong in P."
        )
    if mask.shape != shape:
        raise ValueError(
            f"mask must have one entry for each row, shape {shape}, but got {mask.shape}."
        )
    return copy_host_array(mask) if mask.size else mask.astype(bool)


def as_count(name: str, value: Any) -> int:
    """A positive integer that may determine a shape."""
    is_number = isinstance(value, int | np.integer | Array) and is_concrete(value)
    if not is_number or value < 1 or value % 1:
        raise ValueError(
            f"{name} must be an integer of at least 1, and not traced, but got {value!r}."
        )
    return int(value)


def as_dtype(dtype: DTypeLike | None) -> np.dtype:
    """A dtype that a state can have. None selects JAX's default float."""
    if dtype is None:
        return get_float_dtype(float)
    if np.dtype(dtype) not in _FLOAT_DTYPES:
        raise TypeError(f"dtype must be float32 or float64, but got {np.dtype(dtype)}.")
    if get_float_dtype(dtype) != np.dtype(dtype):
        raise ValueError(
            "dtype is float64, which needs `jax.config.update('jax_enable_x64', True)` first."
        )
    return np.dtype(dtype)


def as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(np.ravel(shape).tolist())


def check_unlabelled(name: str, value: Any) -> None:
    """Raises for a pandas object with text labels, which a state would drop without aligning."""
    labels = list(getattr(value, "axes", [[]])[-1])
    if any(isinstance(label, str) for label in labels):
        raise TypeError(
            f"{name} has the labels {labels}, but coefficients are matched by position. Put it in "
            "the order of the design's columns, which for a formula is `fit.terms`, and pass "
            "`.to_numpy()`."
        )


def check_float32_range(name: str, array: AnyArray) -> None:
    """Raises for float64 input that JAX, with x64 off, would round to 0 or to infinity."""
    if isinstance(array, np.ndarray) and get_float_dtype(array.dtype) != array.dtype:
        limits = np.finfo(np.float32)
        values = array[np.isfinite(array) & (array != 0)]
        outliers = values[(abs(values) < limits.tiny) | (abs(values) > limits.max)]
        if outliers.size:
            raise ValueError(
                f"{name} is out of float32's range, with the value {outliers[0]}. Rescale it, or "
                "enable x64 in JAX."
            )


def check_concrete_values(
    is_valid: Callable[..., Any], requirement: str, value: Any, *context: Any, hint: str = ""
) -> None:
    """Raises `ValueError`, with the first invalid part of `value`. Traced values are not checked.

    Args:
        is_valid: A NumPy function, or one from `make_eager`, of `value` and `context`. Its result
            spans some leading axes of `value`.
        requirement: The start of the message, such as "b must be at least 0".
        value: The array to check.
        context: Other arrays, or None.
        hint: The end of the message.
    """
    if not is_concrete(value, context):
        return
    array = np.asarray(value)
    flags = np.asarray(is_valid(array, *(x if x is None else np.asarray(x) for x in context)))
    if flags.all():
        return
    index = np.argwhere(~flags)[0].tolist()
    actual = np.array2string(array[*index, ...], separator=", ", threshold=16, edgeitems=2)
    location = f" at index {index}" if index else ""
    message = f"{requirement}, but got {' '.join(actual.split())}{location}. {hint}"
    raise ValueError(message.strip())


def is_nonnegative(value: Any) -> Any:
    """Whether each entry of a NumPy or JAX array is finite and at least 0."""
    return (value >= 0) & (value < np.inf)
