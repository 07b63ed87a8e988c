"""Points from which to restart a search that ended where a scale is too extreme to matter.

BFGS may start there, or overshoot the maximum into it, and the gradient there is 0.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from .bfgs import Vector

_LOG_FACTORS = range(-48, 49, 4)
"""The natural logarithms of the multiples of each scale's initial value that are tried."""


def count_trials(labels: Int[np.ndarray, " d"]) -> int:
    return int(labels.max()) * len(_LOG_FACTORS)


def get_trial_point(
    index: Int[Array, ""], optimum: Vector, start: Vector, labels: Int[np.ndarray, " d"]
) -> Vector:
    """`optimum`, with one scale at a multiple of its `start`. `labels` number the scales from 1."""
    label, position = jnp.divmod(index, len(_LOG_FACTORS))
    log_factor = _LOG_FACTORS.start + _LOG_FACTORS.step * position
    return jnp.where(labels == label + 1, start + log_factor.astype(start.dtype), optimum)
