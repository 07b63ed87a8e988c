"""Applies a precision to data. None stands for P = I, and for a mask of all rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from .._linalg import Rows, Source
from .protocol import AbstractPrecision, whiten_columns
from .weights import Weights


class WhitenedRows(NamedTuple):
    """Rows with white noise, and their term in each sum of `Statistics`."""

    rows: Rows
    row_count: Float[Array, "*S"]
    log_scale: Float[Array, "*S"]
    """½log|P|."""
    removed: Float[Array, "*S p"] | None = None
    """A bound on the length that cancelled in each column."""
    source: Source | None = None
    """The rows before whitening, if that is a filter. See `_kernels/filtered.py`."""


def find_observed_rows(P: AbstractPrecision | None, mask: Any, n: int) -> Bool[Array, " n"] | None:
    """The rows that are unmasked and have a weight above 0."""
    mask = mask if P is None else P._mask_unweighted(mask)
    return None if mask is None else jnp.broadcast_to(mask, (n,))


def whiten_rows(
    P: AbstractPrecision | None,
    X: Float[Array, "n p"],
    y: Float[Array, "n *k"],
    mask: Bool[Array, " n"] | None,
) -> WhitenedRows:
    n = len(X)
    Y = y if y.ndim == 2 else y[:, None]
    mask = find_observed_rows(P, mask, n)
    count = jnp.asarray(n if mask is None else jnp.sum(mask), X.dtype)
    if P is None or n == 0:
        scale = None if mask is None else mask.astype(X.dtype)
        return WhitenedRows(Rows(X, Y, scale), count, jnp.zeros((), X.dtype))
    if isinstance(P, Weights):
        assert mask is not None
        scale, log_determinant = (part.astype(X.dtype) for part in P.compute_scale(mask))
        return WhitenedRows(Rows(X, Y, scale), count, log_determinant / 2)
    whitened, log_determinant = whiten_columns(P, X, mask)
    observed = X if mask is None else jnp.where(mask[:, None], X, 0)
    removed = lax.stop_gradient(P._estimate_gross_lengths(observed, mask))
    filter = P._get_filter(X.dtype) if mask is None else None
    source = None if filter is None else Source(X, y, filter)
    # A separate call keeps the design unbatched where `vmap` maps the responses alone.
    rows = Rows(whitened, whiten_columns(P, Y, mask)[0])
    return WhitenedRows(rows, count, log_determinant / 2, removed, source)


def condition_on_other_rows(
    P: AbstractPrecision | None,
    X: Float[Array, "n p"],
    Y: Float[Array, "n k"],
    mask: Bool[Array, " n"] | None,
) -> tuple[Float[Array, "n p"], Float[Array, "n k"], Float[Array, " n"]]:
    """Each row's regression given the noise of the others: (PX)ᵢ/Pᵢᵢ, (PY)ᵢ/Pᵢᵢ and Pᵢᵢ."""
    weights = jnp.ones(len(X), X.dtype) if P is None else P._compute_diagonal(X, mask)
    if mask is not None:
        X, Y = (jnp.where(mask[:, None], part, 0) for part in (X, Y))
        weights = jnp.where(mask, weights, 1)
    if P is None or isinstance(P, Weights):
        return X, Y, weights

    def apply_precision(columns: Array) -> Array:
        whitened, transpose = jax.vjp(lambda part: whiten_columns(P, part, mask)[0], columns)
        return transpose(whitened)[0] / weights[:, None]

    return apply_precision(X), apply_precision(Y), weights
