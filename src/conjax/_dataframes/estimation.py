"""From a frame's rows to statistics and posteriors, in padded batches on the host."""

import math
from collections.abc import Sized
from typing import Any, Literal

import jax
import numpy as np

from .. import _padding
from .._core.batching import cast_floats
from .._core.normal_gamma import NormalGamma
from .._core.padding import get_padded_size
from .._core.posterior import condition, condition_flat
from .._core.statistics import Statistics
from .._groups.rows import GroupedRows
from .._padding import copy_to_host
from .._tuning.pooling import PopulationDraws, pool_with_draws

MAX_PRECISION_ENTRIES = 10**8
"""The limit on groups × coefficients², the total size of the precision matrices."""


def get_batch_size(groups: Sized) -> int:
    """The padded group count, with at least one empty group. Padding is costly, so it is small."""
    return get_padded_size(len(groups) + 1, min_size=16, max_power_of_two=0)


def select_models[Tree](batch: Tree, models: Any) -> Tree:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[models], batch)


def check_model_count(group_count: int, p: int, noun: str = "groups") -> None:
    if group_count * p**2 > MAX_PRECISION_ENTRIES:
        raise ValueError(
            f"{group_count:,} {noun} of {p:,} coefficients are too many: {noun} × coefficients² "
            f"may be at most {MAX_PRECISION_ENTRIES:,}. Fit them in parts."
        )


def compress_frame_rows(rows: GroupedRows, all_keys: Sized | None) -> Statistics:
    check_model_count(1 if all_keys is None else len(all_keys), len(rows.X))
    if all_keys is None:
        return select_models(_padding.compress_rows(rows.X, rows.y, rows.weights), None)
    return _padding.compress_grouped_rows(
        rows.X, rows.y, rows.weights, rows.groups, get_batch_size(all_keys)
    )


def infer(
    statistics: Statistics, given: NormalGamma | Literal["flat", "pooled"]
) -> tuple[Statistics, NormalGamma | None, NormalGamma, bool, PopulationDraws | None]:
    converged = True
    draws = None
    if given == "pooled":
        (prior, posterior, converged), draws = pool_with_draws(statistics)
        if math.isnan(prior.a):
            raise ValueError(
                "prior='pooled' needs all groups together to identify the terms and to leave some "
                "noise, but the terms are collinear or fit perfectly."
            )
    elif given == "flat":
        prior = None
        posterior = condition_flat(statistics)
    else:
        prior = cast_floats(given, float)
        posterior = condition(prior, statistics)
    return *copy_to_host((statistics, prior, posterior)), bool(converged), draws
