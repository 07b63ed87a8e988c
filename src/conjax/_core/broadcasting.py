"""Checks a state against the shape of new data, and broadcasts it to their responses."""

from typing import cast

from .._transforms.caching import jit
from .batching import cast_floats
from .metadata import PriorMetadata
from .normal_gamma import NormalGamma
from .state import AbstractState, check_state, rebuild_state
from .statistics import Statistics


def check_data_shape(
    state: AbstractState, p: int, response_shape: tuple[int, ...], source: str
) -> None:
    """Raises unless `state` can take data with `p` columns. `source` names their design."""
    check_state("state", state)
    if p != state.num_coefficients:
        raise ValueError(
            f"{source} has {p} columns, but the state has {state.num_coefficients} coefficients. "
            "An intercept needs its own column of ones."
        )
    if state.response_shape not in ((), response_shape):
        raise ValueError(
            f"The prior has {state.response_shape[0]} responses, but there "
            f"{f'are {response_shape[0]}' if response_shape else 'is a single one'} with {source}."
        )


def broadcast_responses[State: AbstractState](
    state: State, p: int, response_shape: tuple[int, ...], source: str
) -> State:
    """`check_data_shape`, and then `state` with `response_shape`."""
    check_data_shape(state, p, response_shape, source)
    if response_shape and isinstance(state, NormalGamma):
        return cast(State, state.broadcast(*response_shape))
    return state


def replace_statistics[State: AbstractState](state: State, statistics: Statistics) -> State:
    """The state with the prior of `state`, and with the responses and dtype of `statistics`."""
    old = state._statistics._log_scale.value
    new = statistics._log_scale.value
    # Returning unchanged metadata from `jit` would take longer than a small update does.
    if old.shape == new.shape and old.dtype == new.dtype:
        return rebuild_state(state, statistics, state._metadata)
    return rebuild_state(state, statistics, _adapt_metadata(state, statistics))


@jit
def _adapt_metadata(state: AbstractState, statistics: Statistics) -> PriorMetadata:
    state = broadcast_responses(state, statistics.num_coefficients, statistics.response_shape, "X")
    return cast_floats(state, statistics.dtype)._metadata
