"""Checks a data set, and converts it to rows with white noise."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from .. import _linalg as la
from .._host import AnyArray, copy_host_array, get_float_dtype
from .._noise import (
    AbstractPrecision,
    Covariance,
    DensePrecision,
    Precision,
    WhitenedRows,
    as_precision,
    as_weights,
    whiten_rows,
)
from .._transforms.isolation import replace_nonfinite, set_nan_unless
from .._transforms.sharding import replicate_axes
from .._validation import Data, as_mask, as_real


class DataSet(NamedTuple):
    """The checked arguments of `update`; with a leading axis over data sets, those of `scan`."""

    X: AnyArray
    y: AnyArray
    P: AbstractPrecision | None
    mask: AnyArray | None
    nuisance: AnyArray | None

    @property
    def response_shape(self) -> tuple[int, ...]:
        return self.y.shape[self.X.ndim - 1 :]

    @property
    def dtype(self) -> np.dtype:
        return get_float_dtype(self.X.dtype, self.y.dtype)

    @property
    def has_response_masks(self) -> bool:
        return self.mask is not None and self.mask.ndim == self.X.ndim

    def get_row_mask(self) -> AnyArray | None:
        """The rows in which any response is observed."""
        if self.mask is None or not self.has_response_masks:
            return self.mask
        return self.mask.any(axis=-1)

    @property
    def has_float64(self) -> bool:
        """Whether the rows, or a dense matrix of their noise, are in float64."""
        arrays = [self.X, self.y, self.nuisance]
        if self.P is not None and isinstance(self.P, Covariance | DensePrecision):
            arrays += jax.tree.leaves(self.P)
        return any(array is not None and array.dtype == np.float64 for array in arrays)

    def replicate_rows(self) -> "DataSet":
        """With all rows on each device, since a factor is built from all of them."""
        X, P, mask, nuisance = replicate_axes((self.X, self.P, self.mask, self.nuisance))
        return DataSet(X, replicate_axes(self.y, slice(X.ndim - 1)), P, mask, nuisance)


def check_data(
    X: Data,
    y: Data,
    P: Precision = None,
    mask: Data | None = None,
    nuisance: Data | None = None,
    *,
    stacked: bool = False,
    copy: bool = True,
    mask_responses: bool = False,
) -> DataSet:
    """The arguments of `update`, or if `stacked` those of `scan`. `copy` applies to X and y.

    With `mask_responses`, the mask may have the shape of y.
    """
    plural = "s" if stacked else ""
    design = as_real(f"X{plural}", X, copy=False)
    response = as_real(f"y{plural}", y, copy=False)
    if design.ndim != 2 + stacked or design.shape[-1] == 0:
        hint = (
            "For many models use `jax.vmap`, and for many data sets `scan`."
            if design.ndim > 2 + stacked
            else "For one predictor pass `X[..., None]`, and for one row `X[..., None, :]`."
        )
        expected = "(S, n, p)" if stacked else "(n, p)"
        raise ValueError(f"X{plural} must have shape {expected}, but got {design.shape}. {hint}")
    row_shape = design.shape[:-1]
    if not isinstance(row_shape[-1], int):
        raise TypeError(
            f"X{plural} has a symbolic number of rows, {row_shape[-1]}. Pad to a fixed one, and "
            "pass a mask."
        )
    if (
        response.shape[: len(row_shape)] != row_shape
        or response.ndim > design.ndim
        or 0 in response.shape[len(row_shape) :]
    ):
        raise ValueError(
            f"y{plural} must have shape {row_shape}, or ({', '.join(map(str, row_shape))}, k) for "
            f"k responses, to match X{plural} of shape {design.shape}, but got {response.shape}."
        )
    if nuisance is not None:
        nuisance = as_real("nuisance", nuisance)
        if nuisance.shape[:-1] != row_shape:
            raise ValueError(
                f"nuisance must have shape ({', '.join(map(str, row_shape))}, q), but got "
                f"{nuisance.shape}. For one regressor pass `nuisance[..., None]`."
            )
    if copy:
        design = copy_host_array(design)
        response = copy_host_array(response)
    is_per_response = mask_responses and mask is not None and np.ndim(mask) == design.ndim
    is_observed = as_mask(mask, response.shape if is_per_response else row_shape)
    data = DataSet(design, response, None, is_observed, nuisance)
    if P is None:
        return data
    return data._replace(P=as_precision(P, row_shape, data.get_row_mask(), f"P{plural}"))


def check_independent_rows(
    X: Data, y: Data, P: Precision, mask: Data | None, caller: str, *, mask_responses: bool = False
) -> DataSet:
    """`check_data(copy=False)`, for a `caller` that treats each row on its own."""
    data = check_data(X, y, None, mask, copy=False, mask_responses=mask_responses)
    return data._replace(P=as_weights(P, len(data.X), data.get_row_mask(), caller))


def expand_rows(data: DataSet) -> DataSet:
    """The result of `check_independent_rows`, with a mask, and with n rows in each array."""
    n = len(data.X)
    data = data.replicate_rows()
    P = jax.tree.map(lambda weights: jnp.broadcast_to(weights, (n,)), data.P)
    return data._replace(P=P, mask=jnp.ones(n, bool) if data.mask is None else data.mask)


def check_data_tuple(name: str, dataset: object, *, copy: bool = True) -> DataSet:
    """`check_data` for one of many data sets, whose errors start with its `name`."""
    if not isinstance(dataset, tuple | list) or len(dataset) not in (2, 3):
        length = f" of length {len(dataset)}" if isinstance(dataset, tuple | list) else ""
        raise TypeError(
            f"{name} must be a tuple (X, y) or (X, y, P), but got {type(dataset).__name__}{length}."
        )
    try:
        return check_data(*dataset, copy=copy)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def whiten(data: DataSet, dtype: DTypeLike) -> WhitenedRows:
    """One data set as rows whose noise has precision τI, with its nuisance projected out."""
    X = jnp.asarray(data.X, dtype)
    y = jnp.asarray(data.y, dtype)
    mask = None if data.mask is None else jnp.asarray(data.mask)
    if data.nuisance is None or not data.nuisance.size:
        return whiten_rows(data.P, X, y, mask)
    columns = jnp.concatenate([jnp.asarray(data.nuisance, dtype), X], axis=1)
    return _project_out_nuisance(whiten_rows(data.P, columns, y, mask), data.nuisance.shape[1])


def read_finite_rows(
    rows: la.Rows,
) -> tuple[Float[Array, "n p"], Float[Array, "n k"], Bool[Array, ""], Bool[Array, "n k"]]:
    """The scaled X and Y with 0 for each NaN and inf, and whether X, and each of Y, was finite."""
    X, Y = rows.apply_scale(rows.X), rows.apply_scale(rows.Y)
    return *replace_nonfinite((X, Y)), jnp.all(jnp.isfinite(X)), jnp.isfinite(Y)


def _project_out_nuisance(whitened: WhitenedRows, q: int) -> WhitenedRows:
    """Integrates out the coefficients of the first `q` columns, under a flat prior."""
    X, Y, is_X_finite, is_Y_finite = read_finite_rows(whitened.rows)
    removed = jnp.zeros(X.shape[1], X.dtype) if whitened.removed is None else whitened.removed
    nuisance = X[:, :q]
    X = X[:, q:]
    span = la.orthonormalize_columns(nuisance, la.estimate_noise_levels(nuisance, removed[:q]))
    explained = la.norm(lax.stop_gradient(la.inner(span.vectors, X)), axis=0)
    return WhitenedRows(
        la.Rows(
            set_nan_unless(is_X_finite, la.project_out(span.vectors, X)),
            set_nan_unless(is_Y_finite, la.project_out(span.vectors, Y)),
        ),
        whitened.row_count - span.rank,
        whitened.log_scale - span.log_volume,
        jnp.hypot(explained, removed[q:]),
    )


def split_shared(data: DataSet) -> tuple[DataSet, DataSet]:
    """Stacked data sets as the part with a leading axis and the rest, for `eqx.combine`."""
    if data.P is None or data.P.stacked:
        return eqx.partition(data, eqx.is_array)
    return eqx.partition(data, DataSet(True, True, False, True, True))  # pyright: ignore


def whiten_stacked(data: DataSet, dtype: DTypeLike) -> WhitenedRows:
    """Stacked data sets as one, since their whitened rows are all independent."""
    stacked, shared = split_shared(data)
    parts = jax.vmap(lambda data_set: whiten(eqx.combine(data_set, shared), dtype))(stacked)
    row_count = data.X.shape[0] * data.X.shape[1]
    return WhitenedRows(
        jax.tree.map(lambda leaf: leaf.reshape(row_count, *leaf.shape[2:]), parts.rows),
        jnp.sum(parts.row_count),
        jnp.sum(parts.log_scale),
        None if parts.removed is None else la.norm(parts.removed, axis=0),
    )
