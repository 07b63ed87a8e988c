"""Responses as separate models, which a mask for each response needs: they share no precision."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .._transforms.caching import jit
from .batching import map_batch
from .broadcasting import check_data_shape
from .datasets import DataSet
from .normal_gamma import NormalGamma, assemble_state
from .state import AbstractState
from .statistics import Statistics

_RESPONSE_AXES = DataSet(None, 1, None, 1, None)  # pyright: ignore


def split_responses(name: str, state: AbstractState, data: DataSet) -> NormalGamma:
    """`state` with one response, and with no batch axis or a last one for each response of y."""
    check_data_shape(state, data.X.shape[1], data.response_shape, "X")
    if not isinstance(state, NormalGamma):
        raise TypeError(
            f"{name} is a {type(state).__name__}, whose responses must share their observed rows. "
            f"Pass a mask of shape {data.y.shape[:1]}."
        )
    if state.response_shape:
        return _move_responses_to_batch(state)
    (k,) = data.response_shape
    if state.batch_shape[-1:] in ((), (k,)):
        return state
    if state.batch_shape[-1] != 1:
        raise ValueError(
            f"With a mask for each of {k} responses, the last batch axis of {name} must have the "
            f"length {k} or 1, but its batch shape is {state.batch_shape}. To give each model all "
            f"responses, pass `{name}[..., None]`."
        )
    return state[..., np.zeros(k, int)]


@jit
def _move_responses_to_batch(state: NormalGamma) -> NormalGamma:
    def select_response(model: NormalGamma, index: jax.Array) -> NormalGamma:
        statistics, metadata = model._statistics, model._metadata
        noise, log_scale, is_proper, checksums = jax.tree.map(
            lambda leaf: leaf[index] if leaf.ndim else leaf,
            (metadata.noise, statistics._log_scale, metadata.is_proper, metadata.checksums),
        )
        factor = statistics._factor.map_responses(lambda leaf: leaf[..., index][..., None])
        return assemble_state(
            Statistics(factor, statistics._count, log_scale, statistics._removed),
            metadata._replace(noise=noise, is_proper=is_proper, checksums=checksums),
        )

    indices = jnp.arange(math.prod(state.response_shape))
    return map_batch(lambda model: jax.vmap(select_response, (None, 0))(model, indices), state)


def map_responses[Result](
    function: Callable[..., Result], data: DataSet, *states: NormalGamma
) -> Result:
    """`function(data, *states)` for each response with its mask, on a batch axis of the result.

    A state comes from `split_responses`, and that axis is at the index of its last one.
    """
    axes = [len(state.batch_shape) - 1 if state.batch_shape else None for state in states]
    result_axis = max([0, *(axis or 0 for axis in axes)])
    return jax.vmap(function, (_RESPONSE_AXES, *axes), result_axis)(data, *states)
