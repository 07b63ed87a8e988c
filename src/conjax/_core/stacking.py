"""Pads data sets of different sizes to one shape."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._host import AnyArray, move_to_device
from .._noise import stack_precisions
from .datasets import DataSet, check_data_tuple


def stack(datasets: Iterable[tuple]) -> tuple[AnyArray, AnyArray, Any, Array]:
    """Pads data sets of different sizes, for `scan` or `jax.vmap`.

    It runs on the host, so it cannot be traced.

    Args:
        datasets: Tuples `(X, y)` or `(X, y, P)`. They may differ in their number of rows and in
            their form of P.

    Returns:
        `(Xs, ys, Ps, mask)`, each with a leading axis over data sets. With x64 off, float64 data
        stay NumPy arrays, so nothing is rounded.

    Raises:
        TypeError: If an entry is not such a tuple.
        ValueError: If there is no data set, one is invalid, or their columns or responses differ.
    """
    checked = [check_data_tuple(f"datasets[{index}]", data) for index, data in enumerate(datasets)]
    if not checked:
        raise ValueError("stack needs at least one data set, but got none.")
    first = checked[0]
    for index, data in enumerate(checked):
        if data.X.shape[1] != first.X.shape[1] or data.response_shape != first.response_shape:
            raise ValueError(
                f"datasets[{index}] has X {data.X.shape} and y {data.y.shape}, but datasets[0] has "
                f"{first.X.shape} and {first.y.shape}. Only the rows may differ."
            )
    return pad_and_stack(checked, max(len(data.X) for data in checked))


def pad_and_stack(datasets: Sequence[DataSet], n: int) -> tuple[AnyArray, AnyArray, Any, Array]:
    """`stack`, with each data set padded to `n` rows."""
    sizes = [len(data.X) for data in datasets]
    mask = np.arange(n)[None] < np.array(sizes)[:, None]

    def pad(arrays: list[AnyArray]) -> AnyArray:
        rows = np.concatenate(arrays)
        padded = np.zeros(mask.shape + rows.shape[1:], rows.dtype)
        padded[mask] = rows
        return move_to_device(padded)

    Xs = pad([data.X for data in datasets])
    ys = pad([data.y for data in datasets])
    return Xs, ys, stack_precisions([data.P for data in datasets], sizes, n), jnp.asarray(mask)
