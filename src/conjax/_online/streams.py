"""Updates from an iterable of batches, in bounded memory."""

import math
from collections.abc import Iterable

import jax
import numpy as np

from .._core.broadcasting import broadcast_responses
from .._core.datasets import DataSet, check_data_tuple
from .._core.posterior import scan, update
from .._core.stacking import pad_and_stack
from .._core.state import AbstractState, check_state
from .._extras import import_extra
from .._noise import Weights, find_observed_rows

_BUFFER_SIZE = 2**21
"""The number of entries of X and y that `_Buffer` collects before an update."""


class StreamError(ValueError):
    """A batch that `stream` could not use. None of its rows entered the posterior.

    Attributes:
        position: The batch's index, from 0.
        state: The posterior from all batches before it.
    """

    __module__ = "conjax"

    def __init__(self, message: str, position: int, state: AbstractState):
        super().__init__(message, position, state)
        self.position = position
        self.state = state

    def __str__(self) -> str:
        return f"{self.args[0]} The posterior up to there is this error's `state`."


def stream[State: AbstractState](
    state: State, batches: Iterable[tuple], *, progress: bool = False
) -> State:
    """Applies `update` for each batch of an iterable, in bounded memory.

    Args:
        state: The prior, or an earlier posterior.
        batches: Tuples `(X, y)` or `(X, y, P)`, of any sizes.
        progress: Whether to show a tqdm bar that counts the batches.

    Returns:
        The posterior after the last batch.

    Raises:
        TypeError: If `state` is not a state, or `batches` is not iterable.
        StreamError: If a batch is invalid, holds NaN or inf, or cannot be read. The error carries
            the posterior up to that batch.
    """
    check_state("state", state)
    if progress:
        batches = import_extra("tqdm.auto", "progress").tqdm(batches, unit="batch")
    iterator = iter(batches)
    buffer = _Buffer(state)
    position = 0
    try:
        for batch in iterator:
            buffer.add_batch(check_data_tuple("the batch", batch, copy=False))
            position += 1
    except Exception as error:
        message = f"Batch {position} failed with {type(error).__name__}: {str(error).rstrip('.')}."
        raise StreamError(message, position, buffer.flush()) from error
    return buffer.flush()


class _Buffer[State: AbstractState]:
    """Collects rows with independent noise in arrays of one shape, so that they compile once."""

    def __init__(self, state: State):
        self.state = state
        self.row_count = 0
        self.has_batches = False
        self.arrays: list[np.ndarray] = []

    def add_batch(self, data: DataSet) -> None:
        state = broadcast_responses(self.state, data.X.shape[1], data.response_shape, "X")
        if state is not self.state and self.has_batches:
            raise ValueError(f"y has {data.y.shape[1]} responses, but earlier batches had one")
        _check_finite(data, state.dtype)
        dtype = np.result_type(state.dtype, data.X.dtype, data.y.dtype)
        if self.row_count and dtype != self.arrays[0].dtype:
            state = self.flush()
        self.state = state
        self.has_batches = True
        n = len(data.X)
        if data.P is None or isinstance(data.P, Weights):
            weights = np.broadcast_to(1 if data.P is None else data.P.weights, n)
            self._append_rows(np.asarray(data.X, dtype), np.asarray(data.y, dtype), weights)
        elif n:
            # Correlated rows cannot be split, so they are padded to a power of 2.
            self.state = scan(self.state, *pad_and_stack([data], 1 << (n - 1).bit_length()))

    def _append_rows(self, *parts: np.ndarray) -> None:
        X, y, _ = parts
        capacity = max(_BUFFER_SIZE // (X.shape[1] + math.prod(y.shape[1:])), 2 * X.shape[1])
        while count := min(len(parts[0]), capacity - self.row_count):
            if not self.row_count:
                self.arrays = [np.zeros((capacity, *part.shape[1:]), X.dtype) for part in parts]
            for array, part in zip(self.arrays, parts, strict=True):
                array[self.row_count : self.row_count + count] = part[:count]
            self.row_count += count
            parts = tuple(part[count:] for part in parts)
            if self.row_count == capacity:
                self.flush()

    def flush(self) -> State:
        if self.row_count:
            # Waiting for the previous update keeps at most two buffers alive. The unused rows
            # have weight 0.
            self.state = update(jax.block_until_ready(self.state), *self.arrays)
            self.row_count = 0
        return self.state


def _check_finite(data: DataSet, dtype: np.dtype) -> None:
    for name, values in (("X", data.X), ("y", data.y)):
        with np.errstate(over="ignore"):
            is_finite = np.isfinite(np.asarray(values, dtype))
        if is_finite.all():
            continue
        is_invalid = ~is_finite.reshape(len(values), -1).all(axis=1)
        is_invalid = np.asarray(find_observed_rows(data.P, is_invalid, len(values)))
        if is_invalid.any():
            raise ValueError(f"row {is_invalid.argmax()} of {name} is NaN or inf in {dtype}")
