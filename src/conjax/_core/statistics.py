"""Sufficient statistics, and their sums. Unless it says otherwise, a function takes one model."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from .. import _linalg as la
from .._host import get_float_dtype
from .._linalg import Compensated
from .._noise import WhitenedRows
from .._transforms.caching import jit
from .._transforms.isolation import set_nan_unless
from .batching import AbstractBatched, cast_floats, check_type, check_x64_mode, map_batch
from .storage import Arrays, read_compensated, write_compensated


class Statistics(AbstractBatched):
    """Data reduced to O(p²) numbers, free of any prior. `compress` and `merge` return these."""

    __module__ = "conjax"

    # Inside a `NormalWishart`, this is the joint factor of `_linalg/joint.py`.
    _factor: la.Factor
    _count: Compensated
    # The log likelihood's constant: ½log|P|, less ½log|ZᵀPZ| for nuisance regressors Z.
    _log_scale: Compensated
    # The length that whitening and nuisance regressors removed from each column, for the rank rule.
    _removed: Float[Array, "*batch p"]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes that index models."""
        return self._count.value.shape

    @property
    def response_shape(self) -> tuple[int, ...]:
        """`()` for one response, `(k,)` for many."""
        return self._log_scale.value.shape[len(self.batch_shape) :]

    @property
    def num_coefficients(self) -> int:
        """The number of columns, p."""
        return self._removed.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        """float32 or float64."""
        return self._removed.dtype

    @property
    def count(self) -> Float[Array, "*batch"]:
        """The number of observed rows, less the number of nuisance regressors."""
        check_x64_mode("statistics", self)
        return self._count.value

    @property
    def _is_joint(self) -> bool:
        return self._factor.root.value.shape[-1] > self.num_coefficients

    def _get_arrays(self) -> Arrays:
        root, projection, residual, _ = jax.tree.map(np.asarray, self._factor)
        arrays = {
            **write_compensated("root", root),
            **write_compensated("count", self._count),
            **write_compensated("log_scale", self._log_scale),
            "removed": np.asarray(self._removed),
        }
        if self._is_joint:
            return arrays
        shape = self.batch_shape + self.response_shape
        p = self.num_coefficients
        return arrays | {
            **write_compensated(
                "projection", jax.tree.map(lambda x: x.mT.reshape(*shape, p), projection)
            ),
            **write_compensated("residual", jax.tree.map(lambda x: x.reshape(shape), residual)),
        }

    @staticmethod
    def _build_fields(arrays: Arrays) -> dict[str, Any]:
        return {
            "_factor": _build_factor(arrays),
            "_count": read_compensated("count", arrays),
            "_log_scale": read_compensated("log_scale", arrays),
            "_removed": arrays["removed"],
        }

    def __repr__(self) -> str:
        return (
            f"Statistics(num_coefficients={self.num_coefficients}, "
            f"response_shape={self.response_shape}, batch_shape={self.batch_shape}, "
            f"dtype={self.dtype})"
        )


def _build_factor(arrays: Arrays) -> la.Factor:
    root = read_compensated("root", arrays)
    if "projection" in arrays:
        batch_shape = arrays["count"].shape
        shape = *batch_shape, math.prod(arrays["residual"].shape[len(batch_shape) :])
        p = arrays["removed"].shape[-1]
        projection = jax.tree.map(
            lambda x: x.reshape(*shape, p).mT, read_compensated("projection", arrays)
        )
        residual = jax.tree.map(lambda x: x.reshape(shape), read_compensated("residual", arrays))
    else:
        projection = jax.tree.map(lambda x: np.zeros_like(x[..., :1]), root)
        residual = jax.tree.map(lambda x: x[..., 0, :], projection)
    zeros: Any = np.zeros_like(projection.value)
    return la.Factor(root, projection, residual, zeros)


def from_factor(factor: la.Factor, response_shape: tuple[int, ...]) -> Statistics:
    """Statistics with a count of 0, such as those of a prior."""
    root = factor.root.value
    zeros = functools.partial(jnp.zeros, dtype=root.dtype)
    count, log_scale = (Compensated.from_value(zeros(shape)) for shape in [(), response_shape])
    return Statistics(factor, count, log_scale, zeros(len(root)))


def create_empty(p: int, response_shape: tuple[int, ...], dtype: DTypeLike) -> Statistics:
    return from_factor(la.create_empty_factor(p, math.prod(response_shape), dtype), response_shape)


def from_joint_factor(factor: la.Factor, k: int) -> Statistics:
    """`from_factor`, where the last `k` columns are the responses."""
    statistics = from_factor(factor, (k,))
    return dataclasses.replace(statistics, _removed=statistics._removed[k:])


def read_qr_factor(statistics: Statistics) -> la.QRFactor:
    """R, Z and s, with their derivatives."""
    return la.read_factor(statistics._factor)


def get_factor_values(statistics: Statistics) -> la.QRFactor:
    """R, Z and s of a batch, as they are stored. They must not be differentiated."""
    return statistics._factor.values


def extract_rows(
    statistics: Statistics,
) -> tuple[Float[Array, "*models m m"], Float[Array, "*models"], Float[Array, "*models p"]]:
    """Each response of each model as plain arrays, for algorithms that are not conjugate.

    They are the rows of `la.convert_to_rows`, which are NaN if the noise precision was invalid; the
    row count; and the `removed` lengths that the rank rule takes.
    """

    def extract(model: Statistics) -> tuple[Array, Array, Array]:
        responses = model.response_shape
        rows = la.convert_to_rows(model._factor)
        rows = rows.reshape(responses + rows.shape[1:])
        count, removed = lax.stop_gradient((model.count, model._removed))
        return (
            set_nan_unless(jnp.isfinite(model._log_scale.value), rows),
            jnp.broadcast_to(count, responses),
            jnp.broadcast_to(removed, responses + removed.shape),
        )

    return map_batch(extract, statistics)


def replace_count(statistics: Statistics, count: Array, total_weight: Array) -> Statistics:
    """The same sums, from `count` rows that share `total_weight` equally."""
    log_scale = jnp.full(statistics.response_shape, count / 2 * jnp.log(total_weight / count))
    return dataclasses.replace(
        statistics,
        _count=Compensated.from_value(count),
        _log_scale=Compensated.from_value(log_scale),
    )


def drop_errors(statistics: Statistics) -> Statistics:
    """A batch in about half the memory, for use where no long chain of sums follows."""
    return dataclasses.replace(statistics, _factor=statistics._factor.drop_errors())


def restore_errors(statistics: Statistics) -> Statistics:
    """Undoes `drop_errors`, with errors of 0."""
    return dataclasses.replace(statistics, _factor=statistics._factor.restore_errors())


def repeat_response(statistics: Statistics, response_shape: tuple[int, ...]) -> Statistics:
    """Broadcasts a single response to `response_shape`."""
    if statistics.response_shape == response_shape:
        return statistics
    return Statistics(
        statistics._factor.map_responses(lambda x: jnp.repeat(x, response_shape[0], axis=-1)),
        statistics._count,
        jax.tree.map(lambda x: jnp.broadcast_to(x, response_shape), statistics._log_scale),
        statistics._removed,
    )


def select(condition: Bool[Array, ""], if_true: Statistics, if_false: Statistics) -> Statistics:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def add_rows(
    statistics: Statistics, data: WhitenedRows, response_shape: tuple[int, ...]
) -> Statistics:
    """Adds `data`, whose responses have `response_shape`. A single response is broadcast."""
    broadcast = repeat_response(statistics, response_shape)
    if not data.rows.X.size:
        return broadcast
    if statistics._is_joint:
        data = data._replace(rows=la.join_rows(data.rows), source=None)
    removed = statistics._removed
    return Statistics(
        # The kernels broadcast a single response themselves, without a copy for each.
        la.add_rows(statistics._factor, data.rows, data.source),
        statistics._count.add(data.row_count),
        broadcast._log_scale.add(data.log_scale),
        removed if data.removed is None else jnp.hypot(removed, data.removed),
    )


def add(first: Statistics, second: Statistics) -> Statistics:
    """The sum. It keeps the rounding error of `first`, and drops that of `second`."""
    return Statistics(
        la.add_factors(first._factor, second._factor),
        first._count.add(second.count),
        first._log_scale.add(second._log_scale.value),
        jnp.hypot(first._removed, second._removed),
    )


def add_without_errors(first: Statistics, second: Statistics) -> Statistics:
    """`add`, from and to the form of `drop_errors`."""
    return drop_errors(add(restore_errors(first), restore_errors(second)))


def subtract(total: Statistics, part: Statistics, count: int) -> Statistics:
    """Subtracts `count` copies of `part` from a `total` that holds at least `count` + 1."""
    return Statistics(
        la.subtract_factor(total._factor, part._factor, jnp.asarray(count, part.dtype)),
        total._count.add(-count * part.count),
        total._log_scale.add(-count * part._log_scale.value),
        total._removed,
    )


def deflate(statistics: Statistics, candidates: Bool[Array, " p"]) -> Statistics:
    """Applies `la.deflate_dependent_columns`, for `candidates` among the coefficients."""
    padding = 0, len(statistics._factor.root.value) - len(candidates)
    removed, candidates = (jnp.pad(x, padding) for x in (statistics._removed, candidates))
    factor = la.deflate_dependent_columns(statistics._factor, removed, candidates)
    return dataclasses.replace(statistics, _factor=factor)


def sum_batch(batch: Statistics) -> Statistics:
    """The sum of a `batch` with one batch axis."""
    return Statistics(
        la.sum_factors(batch._factor),
        Compensated.from_value(jnp.sum(batch.count)),
        Compensated.from_value(jnp.sum(batch._log_scale.value, axis=0)),
        la.norm(lax.stop_gradient(batch._removed), axis=0),
    )


def merge(*statistics: Statistics, axis: int | None = None) -> Statistics:
    """Merges the statistics of independent data sets. It is associative and commutative.

    Args:
        *statistics: One or more results of `compress` or `merge`. Their batch axes broadcast.
        axis: A batch axis along which to merge the result as well.

    Returns:
        The statistics of all the data together, in the widest dtype among the arguments.

    Raises:
        TypeError: If there is no argument, or one is not a `Statistics`.
        ValueError: If their shapes do not agree, or `axis` is out of range.
    """
    if not statistics:
        raise TypeError("merge needs at least one Statistics, but got none.")
    for argument in statistics:
        check_type("Each argument of merge", argument, Statistics)
    shapes = {(argument.num_coefficients, argument.response_shape) for argument in statistics}
    if len(shapes) > 1:
        raise ValueError(
            "The statistics must agree in their number of coefficients and shape of responses, "
            f"but got {sorted(shapes)}."
        )
    merged = functools.reduce(_merge_pair, statistics)
    if axis is None:
        return merged
    if not -len(merged.batch_shape) <= axis < len(merged.batch_shape):
        raise ValueError(f"axis is {axis}, but the batch shape is {merged.batch_shape}.")
    return merge_along(merged, axis % len(merged.batch_shape))


@jit
def _merge_pair(first: Statistics, second: Statistics) -> Statistics:
    def add_to_larger(first: Statistics, second: Statistics) -> Statistics:
        is_larger = first.count >= second.count
        return add(select(is_larger, first, second), select(is_larger, second, first))

    dtype = get_float_dtype(first.dtype, second.dtype)
    return map_batch(add_to_larger, cast_floats(first, dtype), cast_floats(second, dtype))


@functools.partial(jit, static_argnames="axis")
def merge_along(statistics: Statistics, axis: int) -> Statistics:
    last_axis = len(statistics.batch_shape) - 1
    sum_last_axis = sum_batch
    for _ in range(last_axis):
        sum_last_axis = jax.vmap(sum_last_axis)
    return sum_last_axis(jax.tree.map(lambda leaf: jnp.moveaxis(leaf, axis, last_axis), statistics))
