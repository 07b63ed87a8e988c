"""Leading batch axes on states and statistics."""

import abc
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from .._transforms.caching import jit
from .._transforms.sharding import replicate_indexed_axes, reshard_like, unify_sharding
from .._transforms.tracing import create_module, is_concrete, make_eager
from .._validation import as_count
from .storage import Arrays, add_header, check_arrays


class AbstractBatched(eqx.Module):
    """A pytree whose leaves all start with the same batch axes, as `vmap` returns them."""

    # Equinox's `__getattribute__` wraps bound methods in pytrees: a fifth of a small update's time.
    __getattribute__ = object.__getattribute__

    @property
    @abc.abstractmethod
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes that index models. Responses are not among them."""

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype:
        """float32 or float64."""

    @abc.abstractmethod
    def _get_arrays(self) -> Arrays:
        """The fields as the NumPy arrays of the file format."""

    @staticmethod
    @abc.abstractmethod
    def _build_fields(arrays: Arrays) -> dict[str, Any]:
        """The inverse of `_get_arrays`, with NumPy leaves."""

    def __getstate__(self) -> tuple[Arrays, bool]:
        """The arrays of the file format, and whether the leaves are JAX arrays."""
        is_on_device = any(isinstance(leaf, Array) for leaf in jax.tree.leaves(self))
        return convert_to_arrays(self), is_on_device

    def __setstate__(self, state: tuple[Arrays, bool]) -> None:
        arrays, is_on_device = state
        fields = self._build_fields(check_arrays(arrays))
        if is_on_device:
            # A pickle keeps its dtype in either of JAX's modes.
            with jax.enable_x64():
                fields = jax.tree.map(make_eager(jnp.asarray), fields)
        vars(self).update(fields)

    def __copy__(self) -> Self:
        return create_module(type(self), **vars(self))

    def __deepcopy__(self, memo: dict) -> Self:
        return jax.tree.map(lambda leaf: copy.deepcopy(leaf, memo), self)

    def __getitem__(self, index: Any) -> Self:
        """Selects models along the batch axes.

        Args:
            index: Any NumPy index. An integer index may be traced.

        Returns:
            The models at `index`. A traced index that is out of range gives NaN.

        Raises:
            IndexError: If a concrete `index` is out of range, or has too many axes.
        """
        indices = _check_index(self, index)
        # Only a traced index can be out of range here, and filling would turn slices into gathers.
        mode = None if is_concrete(indices) else "fill"
        return (_jit_get_models if _are_integers(indices) else _get_models)(self, indices, mode)

    def __iter__(self) -> Iterator[Self]:
        if not self.batch_shape:
            raise TypeError(f"This {type(self).__name__} is one model, with no batch to iterate.")
        return (self[index] for index in range(self.batch_shape[0]))

    @property
    def at(self) -> "_Indexer[Self]":
        """`batch.at[index].set(other)` is a copy with those models replaced."""
        return _Indexer(self)

    def repeat_models(self, count: int) -> Self:
        """Builds a batch of copies, such as one prior for each arm of a bandit.

        Args:
            count: The number of copies.

        Returns:
            A batch with a new first axis of length `count`.

        Raises:
            ValueError: If `count` is not a positive integer.
        """
        check_x64_mode("The state", self)
        return _repeat_models(self, as_count("count", count))


@functools.partial(jit, static_argnums=1)
def _repeat_models[Batched: AbstractBatched](batch: Batched, count: int) -> Batched:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), batch)


def convert_to_arrays(batch: AbstractBatched) -> Arrays:
    """The arrays of the file format, with its header."""
    name = type(batch).__name__
    for leaf in jax.tree.leaves(batch, is_leaf=lambda node: node is None):
        if not eqx.is_array(leaf) or not is_concrete(leaf):
            raise TypeError(
                f"Storing a {name} needs values, but it holds a {type(leaf).__name__}. It cannot "
                "be stored under `jit` or `vmap`."
            )
    return add_header(name, batch._get_arrays())


def convert_from_arrays[Batched: AbstractBatched](cls: type[Batched], arrays: Arrays) -> Batched:
    """The inverse of `convert_to_arrays`, for the result of `check_arrays`."""
    return create_module(cls, **jax.tree.map(jnp.asarray, cls._build_fields(arrays)))


class _Indexer[Batched: AbstractBatched]:
    def __init__(self, batch: Batched, index: Any = None):
        self._batch = batch
        self._index = index

    def __getitem__(self, index: Any) -> "_Indexer[Batched]":
        return _Indexer(self._batch, index)

    def set(self, other: Batched) -> Batched:
        """Replaces the indexed models.

        Args:
            other: One model, or a batch that broadcasts to the indexed models.

        Returns:
            A copy of the batch, in its own dtype.

        Raises:
            TypeError: If `other` has another type than the batch.
            ValueError: If `other` has other numbers of coefficients or responses.
            IndexError: If a concrete index is out of range.
        """
        check_same_model("other", other, self._batch, "the batch")
        indices = _check_index(self._batch, self._index)
        set_models = _jit_set_models if _are_integers(indices) else _set_models
        return set_models(self._batch, indices, other)


def check_same_model(name: str, value: object, like: AbstractBatched, like_name: str) -> None:
    """Raises unless the models of `value` and of `like` can be in one batch."""
    check_type(name, value, type(like))
    assert isinstance(value, AbstractBatched)
    if jax.tree.structure(value) != jax.tree.structure(like):
        raise ValueError(f"{name} and {like_name} must both have a known variance, or neither.")
    if _get_model_shapes(value) != _get_model_shapes(like):
        raise ValueError(
            f"{name} must have as many coefficients and responses as {like_name}, which has "
            f"{_describe_model(like)}, but has {_describe_model(value)}."
        )


def _get_model_shapes(batch: AbstractBatched) -> list[tuple[int, ...]]:
    return [leaf.shape[len(batch.batch_shape) :] for leaf in jax.tree.leaves(batch)]


def _describe_model(batch: Any) -> str:
    return f"{batch.num_coefficients} coefficients and response shape {batch.response_shape}"


def _check_index(batch: AbstractBatched, index: Any) -> tuple:
    """`index` as a tuple, with an entry for each indexed axis."""
    check_x64_mode("The batch", batch)
    indices = index if isinstance(index, tuple) else (index,)
    indices = tuple(np.array(x) if isinstance(x, list | np.ndarray) else x for x in indices)
    # JAX would clamp an index that is out of range, so NumPy checks the concrete ones.
    concrete = tuple(x if is_concrete(x) else np.zeros(x.shape, int) for x in indices)
    try:
        np.broadcast_to(0, batch.batch_shape)[concrete]
    except IndexError as error:
        raise IndexError(f"The batch shape is {batch.batch_shape}: {error}") from None
    return indices


def _are_integers(indices: tuple) -> bool:
    """Whether one compiled program serves all such indices. A slice or a mask sets a shape."""
    types = int | np.integer | np.ndarray | Array
    return all(isinstance(x, types) and jnp.result_type(x).kind in "iu" for x in indices)


def _index_leaf(batch: AbstractBatched, indices: tuple, leaf: Array) -> Any:
    return jnp.asarray(leaf).at[indices + (slice(None),) * (leaf.ndim - len(batch.batch_shape))]


def _get_models[Batched: AbstractBatched](
    batch: Batched, indices: tuple, mode: str | None
) -> Batched:
    replicated = replicate_indexed_axes(batch, indices, len(batch.batch_shape))
    return jax.tree.map(lambda leaf: _index_leaf(batch, indices, leaf).get(mode=mode), replicated)


def _set_models[Batched: AbstractBatched](
    batch: Batched, indices: tuple, other: Batched
) -> Batched:
    def set_leaf(leaf: Array, new: Array) -> Array:
        old, new = replicate_indexed_axes(
            (leaf, new.astype(leaf.dtype)), indices, len(batch.batch_shape)
        )
        return reshard_like(leaf, _index_leaf(batch, indices, old).set(new))

    return jax.tree.map(set_leaf, batch, other)


_jit_get_models = jit(_get_models, static_argnames="mode")
_jit_set_models = jit(_set_models)


def cast_floats[Batched: AbstractBatched](batch: Batched, dtype: DTypeLike) -> Batched:
    return jax.tree.map(lambda leaf: leaf if leaf.dtype == bool else leaf.astype(dtype), batch)


def check_type(name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"{name} must be a {expected.__name__}, but got {type(value).__name__}.")
    if isinstance(value, AbstractBatched):
        check_x64_mode(name, value)


def check_x64_mode(name: str, value: AbstractBatched) -> None:
    """Raises for JAX arrays in float64 while x64 is off. JAX itself rounds NumPy arrays."""
    is_too_wide = not jax.enable_x64.value and value.dtype == np.float64
    if is_too_wide and any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value)):
        raise ValueError(
            f"{name} holds float64, but x64 is off in JAX. Use it inside `with jax.enable_x64():`, "
            "or run `jax.config.update('jax_enable_x64', True)` first."
        )


def map_batch[Result](function: Callable[..., Result], *batches: AbstractBatched) -> Result:
    """Applies a function of single models, with batch axes broadcast as in NumPy.

    An argument that is broadcast along an axis stays unbatched there, so its work is done once.
    """
    shapes = [batch.batch_shape for batch in batches]
    try:
        shape = jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"The batch shapes {shapes} do not broadcast.") from None
    if not shape:
        return function(*batches)

    def align_first_axis(batch: AbstractBatched) -> tuple[AbstractBatched, int | None]:
        if len(batch.batch_shape) < len(shape):
            return batch, None
        return (unify_sharding(batch), 0) if batch.batch_shape[0] == shape[0] else (batch[0], None)

    arguments, axes = zip(*map(align_first_axis, batches), strict=True)
    return jax.vmap(functools.partial(map_batch, function), in_axes=axes)(*arguments)
