"""Statistics of rows that are sharded over devices."""

from collections.abc import Hashable

import jax
from jax import lax

from ._core.batching import check_type
from ._core.statistics import Statistics, merge_along
from ._transforms.sharding import unify_varying_axes


def merge_across(statistics: Statistics, axis_name: Hashable) -> Statistics:
    """Merges the statistics of all devices along a mesh axis, inside `jax.shard_map`.

    Args:
        statistics: Those of this device's rows. They are all that it sends.
        axis_name: The name of the mesh axis.

    Returns:
        The statistics of all rows, which are the same on each device.

    Raises:
        TypeError: If `statistics` is not a `Statistics`.
    """
    check_type("statistics", statistics, Statistics)
    statistics, _ = unify_varying_axes(statistics, lax.axis_index(axis_name))
    batch = jax.tree.map(lambda leaf: lax.all_gather(leaf, axis_name, to="invarying"), statistics)
    return merge_along(batch, 0)
