"""Diagnoses why models are not `ok`."""

import enum

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from .._transforms.tracing import is_concrete
from .parameters import Parameters
from .state import AbstractState, map_models
from .wishart import NormalWishart


class Cause(enum.IntEnum):
    """Why a model is not `ok`. If several apply, the first is reported."""

    NONE = 0
    NOT_FINITE = enum.auto()
    UNIDENTIFIED = enum.auto()
    TOO_FEW_ROWS = enum.auto()
    PERFECT_FIT = enum.auto()
    UNDERFLOW = enum.auto()
    OVERFLOW = enum.auto()


_DESCRIPTIONS = {
    Cause.NOT_FINITE: (
        "NaN or inf: look for it in unmasked rows of X and y, and for an invalid P or prior"
    ),
    Cause.UNIDENTIFIED: (
        "coefficients that are not identified: too few rows, or collinear columns, under a flat "
        "prior"
    ),
    Cause.TOO_FEW_ROWS: "a ≤ 0: too few rows for the improper prior on the noise",
    Cause.PERFECT_FIT: "b = 0 up to rounding: a perfect fit, or noise below the resolution of y",
    Cause.UNDERFLOW: "a b that has underflowed: rescale y, or use float64",
    Cause.OVERFLOW: "a b that has overflowed: rescale y, or use float64",
}
_FLOAT32_HINTS = {
    Cause.UNIDENTIFIED: (
        "In float32, a column that varies little beside its mean, such as a timestamp, is "
        "collinear with an intercept. Centre it, or enable x64 in JAX."
    ),
    Cause.PERFECT_FIT: (
        "Float32 keeps 7 digits of y and of the coefficients. If y varies little beside its mean, "
        "centre it while it is float64, or enable x64 in JAX."
    ),
}
_WISHART_HINTS = {
    Cause.TOO_FEW_ROWS: "With k correlated responses, df must exceed k − 1.",
    Cause.PERFECT_FIT: (
        "With correlated responses, that may hold for a combination of them. Drop a response that "
        "the others determine, or give the prior a larger scale."
    ),
}
_MAX_LISTED_MODELS = 5


def find_cause(model: Parameters) -> Int[Array, "*k"]:
    """The `Cause` for each model."""
    conditions = {
        Cause.NOT_FINITE: ~model.is_finite,
        Cause.UNIDENTIFIED: ~model.is_identified,
        Cause.TOO_FEW_ROWS: ~(model.a > 0),
        Cause.PERFECT_FIT: model.is_perfect_fit,
        Cause.UNDERFLOW: model.b < model.min_b,
        Cause.OVERFLOW: ~model.is_proper,
    }
    # `jnp.select` fails for a batch that spans several devices.
    cause = jnp.array(Cause.NONE.value)
    for candidate, applies in reversed(conditions.items()):
        cause = jnp.where(applies, candidate.value, cause)
    return model.reduce_responses(cause)


def check(state: AbstractState) -> None:
    """Checks that every model of a state is `ok`.

    Args:
        state: A state with concrete values.

    Raises:
        ValueError: If a model is not `ok`. The message names the models and the likely causes.
        TypeError: If `state` is traced, or is not a state.
    """
    causes = map_models(state, find_cause)
    if not is_concrete(causes):
        raise TypeError(
            "check needs values, so it cannot run under `jit` or `vmap`. Use `state.ok`."
        )
    causes = np.asarray(causes)
    distinct = [Cause(cause) for cause in np.unique(causes) if cause != Cause.NONE]
    if not distinct:
        return
    hints = _FLOAT32_HINTS if state.dtype == np.float32 else {}
    hint_lines = [hints[cause] for cause in distinct if cause in hints]
    if isinstance(state, NormalWishart):
        hint_lines += [_WISHART_HINTS[cause] for cause in distinct if cause in _WISHART_HINTS]
    if not causes.ndim:
        raise ValueError("\n".join([f"The model has {_DESCRIPTIONS[distinct[0]]}.", *hint_lines]))
    lines = [f"{np.count_nonzero(causes)} of {causes.size} models are not ok."]
    for cause in distinct:
        indices = np.argwhere(causes == cause)
        names = ", ".join(str(index.tolist()) for index in indices[:_MAX_LISTED_MODELS])
        unlisted_count = len(indices) - _MAX_LISTED_MODELS
        more = f" and {unlisted_count} more" if unlisted_count > 0 else ""
        lines.append(f"Models {names}{more} have {_DESCRIPTIONS[cause]}.")
    raise ValueError("\n".join(lines + hint_lines))
