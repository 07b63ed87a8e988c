"""NumPy arrays on their way to a device."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

AnyArray = Array | np.ndarray
"""NumPy input stays on the host until `jit` transfers it, which is the cheapest way."""

_ALIGNMENT = 64
"""JAX reads an array with this alignment in place, and copies any other."""

_MIN_ALIGNED_BYTES = 2**16


def get_float_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The widest of `dtypes`, or float32 if x64 is off."""
    return jax.dtypes.canonicalize_dtype(np.result_type(*dtypes))


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def copy_host_array(array: AnyArray) -> AnyArray:
    """Copies a NumPy array, since the caller may overwrite it before JAX has read it."""
    if not isinstance(array, np.ndarray):
        return array
    if array.nbytes < _MIN_ALIGNED_BYTES:
        return array.copy()
    # JAX makes no further copy of an aligned array.
    aligned = allocate_aligned(array.shape, array.dtype)
    aligned[...] = array
    return aligned


def move_to_device(array: AnyArray) -> AnyArray:
    """`array` as a JAX array, unless that would round it to float32."""
    return jnp.asarray(array) if get_float_dtype(array.dtype) == array.dtype else array
