"""The noise of new rows, given that of the rows before them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from .. import _linalg as la
from .._transforms.isolation import replace_invalid
from .protocol import AbstractPrecision, whiten_columns
from .weights import Weights


class PrecisionRoot(NamedTuple):
    """An upper triangular W with WᵀW = P. A row with weight 0 has the pivot 0."""

    root: Float[Array, "*batch n n"] | Float[Array, "*batch n"]
    """For independent noise, only the diagonal."""

    @property
    def pivots(self) -> Float[Array, " n"]:
        return self.root if self.root.ndim == 1 else la.get_diagonal(self.root)

    def whiten(self, columns: Float[Array, "n m"]) -> Float[Array, "n m"]:
        """W·`columns`, which may hold anything in the rows with weight 0."""
        columns = jnp.where(self.pivots[:, None] == 0, 0, columns)
        return (
            self.root[:, None] * columns if self.root.ndim == 1 else la.matmul(self.root, columns)
        )

    def correlate(self, white: Float[Array, "n m"]) -> Float[Array, "n m"]:
        """W⁻¹·`white`, as if the rows with weight 0 had weight 1."""
        if self.root.ndim == 1:
            return white / la.replace_zeros(self.root)[:, None]
        return la.solve(la.replace_zero_pivots(self.root), white)

    def compute_marginal_weights(self) -> Float[Array, " n"]:
        """The reciprocal of each row's variance."""
        if self.root.ndim == 1:
            return self.root**2
        variances = jnp.sum(la.invert(la.replace_zero_pivots(self.root)) ** 2, axis=1)
        return jnp.where(self.pivots == 0, 0, 1 / variances)

    def compute_covariance(self) -> Float[Array, "n n"]:
        """P⁻¹, as if the rows with weight 0 had weight 1."""
        if self.root.ndim == 1:
            return jnp.diag(la.replace_zeros(self.root) ** -2)
        inverse = la.invert(la.replace_zero_pivots(self.root))
        return la.matmul(inverse, inverse.T)


def condition_on_past(
    P: AbstractPrecision | None,
    past: Float[Array, "m c"],
    mask: Bool[Array, " rows"] | None,
    n: int,
) -> tuple[PrecisionRoot, Float[Array, "n c"], Bool[Array, ""]]:
    """Conditions the last `n` of m + n rows, where each column of `past` is noise in the first m.

    `mask` is the result of `find_observed_rows` for all rows.

    Returns their precision, their mean for each column, and whether P is valid. If it is not, the
    first two hold finite substitutes.
    """
    m, column_count = past.shape
    means = jnp.zeros((n, column_count), past.dtype)
    if P is None:
        return PrecisionRoot(jnp.ones(n, past.dtype)), means, jnp.array(True)
    if isinstance(P, Weights):
        assert mask is not None
        scale = P.compute_scale(mask)[0][m:].astype(past.dtype)
        is_finite = jnp.isfinite(scale)
        root = replace_invalid(is_finite, scale, jnp.ones_like(scale))
        return PrecisionRoot(root), means, jnp.all(is_finite)

    # The mean ε of the new noise minimises ‖W[past; ε]‖², which is a least-squares problem.
    new_rows = jnp.eye(m + n, n, -m, dtype=past.dtype)
    columns = la.join_columns(new_rows, jnp.pad(past, ((0, n), (0, 0))))
    whitened, log_determinant = whiten_columns(P, columns, mask)
    is_valid = jnp.isfinite(log_determinant)
    whitened = replace_invalid(is_valid, whitened, columns)
    empty = la.create_empty_factor(n, column_count, past.dtype)
    root, projection, _ = la.read_factor(
        la.add_rows(empty, la.Rows(whitened[:, :n], whitened[:, n:]))
    )
    return PrecisionRoot(root), -la.solve(la.replace_zero_pivots(root), projection), is_valid
