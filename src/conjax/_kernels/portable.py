"""Each primitive in plain JAX, for `jax.export` and for devices without generated kernels.

Their products, solves and QR run in the vendor's library.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from .._transforms.chunks import divide_up
from .arithmetic import FINAL_OVERLAP, MAX_SWEEPS, compute_rotation
from .compensated import Compensated
from .operands import CompensatedFactor, Rows, count_models, get_update_shapes

_MAX_QR_ROWS = 2**16
"""The rows in one call of the library's QR. Taller data are added in blocks."""

MAX_UNGUARDED_COLUMNS = 64
"""With more columns, the rank rule costs more than a `cond` around it, which stalls a GPU."""


def _matmul(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def _get_diagonal(matrix: Float[Array, "*models n p"]) -> Float[Array, "*models p"]:
    return jnp.diagonal(matrix, axis1=-2, axis2=-1)


def update_qr(
    factor: CompensatedFactor, rows: Rows, *, needs_root_error: bool = True
) -> CompensatedFactor:
    n = rows.X.shape[1]
    model_count = count_models((factor, rows))
    shapes = [(model_count, *shape) for shape in get_update_shapes(rows)]
    factor = CompensatedFactor._make(
        Compensated(*(jnp.broadcast_to(part, shape) for part in number))
        for number, shape in zip(factor, shapes, strict=True)
    )
    if n == 1:
        return rotate_row(factor, rows)

    def reflect_block(
        factor: CompensatedFactor, start: Array | int, size: int
    ) -> CompensatedFactor:
        block = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size, 1), rows)
        return _reflect_rows(factor, block)

    block_count = (n - 1) // _MAX_QR_ROWS
    if block_count:
        factor = lax.fori_loop(
            0, block_count, lambda i, x: reflect_block(x, i * _MAX_QR_ROWS, _MAX_QR_ROWS), factor
        )
    return reflect_block(factor, block_count * _MAX_QR_ROWS, n - block_count * _MAX_QR_ROWS)


def _widen(factor: CompensatedFactor, rows: Rows) -> tuple[CompensatedFactor, Array, Array]:
    """`factor`, and X and Y with their scale applied, in float64 for each model."""
    model_count = count_models((factor, rows))

    def widen(array: Array) -> Array:
        return jnp.broadcast_to(array.astype(jnp.float64), (model_count, *array.shape[1:]))

    return (
        jax.tree.map(widen, factor),
        rows.apply_scale(widen(rows.X)),
        rows.apply_scale(widen(rows.Y)),
    )


def rotate_row(factor: CompensatedFactor, rows: Rows) -> CompensatedFactor:
    """The steps of `arithmetic` for one row, as Givens rotations. Their time is quadratic in p."""
    old, X, Y = _widen(factor, rows)
    p, k = X.shape[2], Y.shape[2]
    projection = jnp.broadcast_to(old.projection.value + old.projection.error, (len(X), p, k))
    triangles = jnp.concatenate([old.root.value + old.root.error, projection], axis=2)

    def rotate(row: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        j, triangle_row = step
        pivot, entry = (
            lax.dynamic_index_in_dim(x, j, 1, allow_negative_indices=False)
            for x in (triangle_row, row)
        )
        length = jnp.hypot(pivot, entry)
        inverse = 1 / jnp.where(length == 0, 1, length)
        cosine = jnp.where(entry == 0, 1, pivot * inverse)
        sine = entry * inverse
        increments = sine * row - sine**2 / (1 + cosine) * triangle_row
        increments = jnp.where(jnp.arange(p + k)[None] >= j, increments, 0)
        return cosine * row - sine * triangle_row, increments

    row = jnp.concatenate([X, Y], axis=2)[:, 0]
    row, increments = lax.scan(rotate, row, (jnp.arange(p), triangles.swapaxes(0, 1)))
    parts = [*jnp.split(increments.swapaxes(0, 1), [p], axis=2), row[:, None, p:] ** 2]
    return _add_increments(old, parts, factor.root.value.dtype)


def _reflect_rows(factor: CompensatedFactor, rows: Rows) -> CompensatedFactor:
    """The steps of `arithmetic` all at once, from the reflectors of a QR of [R; X].

    Column j of U is step j's v / (r + ρ). Let Φ be the lower triangle of UᵀU with its diagonal
    halved. The increments D of columns T above A then solve (I/2 + Φ) D = UᵀA − 2ΦT, and the
    reflected A is A − U (2T + D).
    """
    old, X, Y = _widen(factor, rows)
    p = X.shape[2]
    root = old.root.value + old.root.error
    projection = old.projection.value + old.projection.error
    # The QR takes its signs from the pivots, where −0 counts as negative.
    stacked = jnp.concatenate([jnp.where(root == 0, 0, root), X], axis=1)
    factored = jnp.linalg.qr(stacked, mode="raw")[0].mT
    U = factored[:, p:]
    gram = _matmul(U.mT, U)
    identity = jnp.eye(p)[None]
    phi = jnp.tril(gram) * (1 - identity / 2)

    def compute_increments(T: Array, A: Array) -> Array:
        right = _matmul(U.mT, A) - 2 * _matmul(phi, T)
        return lax.linalg.triangular_solve(identity / 2 + phi, right, left_side=True, lower=True)

    # δ = uᵀu (r + ρ) cannot round to a negative number.
    pivot_sums = _get_diagonal(root) + jnp.abs(_get_diagonal(factored))
    root_increments = jnp.triu(compute_increments(root, X), 1)
    root_increments += identity * (_get_diagonal(gram) * pivot_sums)[:, None]
    increments = compute_increments(projection, Y)
    residual = jnp.sum((Y - _matmul(U, 2 * projection + increments)) ** 2, axis=1, keepdims=True)

    return _add_increments(old, [root_increments, increments, residual], factor.root.value.dtype)


def _add_increments(
    factor: CompensatedFactor, increments: list[Array], dtype: DTypeLike
) -> CompensatedFactor:
    """`arithmetic.add_increment` for each field of a float64 `factor`."""
    return CompensatedFactor._make(
        Compensated(value, error + increment).round_to(dtype)
        for (value, error), increment in zip(factor, increments, strict=True)
    )


def solve_triangular(
    root: Float[Array, "*#models p p"], right: Float[Array, "*#models p k"], *, transpose: bool
) -> Float[Array, "*models p k"]:
    def solve(root: Array, right: Array) -> Array:
        # Rᵀ is already in LAPACK's layout, where R would need transposing.
        return lax.linalg.triangular_solve(
            root.T, right, left_side=True, lower=True, transpose_a=not transpose
        )

    return jnp.vectorize(solve, signature="(p,p),(p,k)->(p,k)")(root, right)


def find_dependent_columns(
    root: Float[Array, "*#models p p"],
    removed: Float[Array, "*#models p"],
    candidates: Bool[Array, "*#models p"],
    *,
    tolerance: float,
) -> tuple[Bool[Array, "*models p"], Bool[Array, "*models p"]]:
    def classify() -> tuple[Array, Array]:
        unit = jnp.maximum(jnp.max(jnp.abs(root), axis=-2), removed).astype(jnp.float64)
        unit = jnp.where(unit == 0, 1, unit)
        scaled = root / unit[..., None, :]
        lengths = jnp.sqrt(jnp.sum(scaled**2, axis=-2) + (removed / unit) ** 2)
        identity = lax.broadcast_to_rank(jnp.eye(root.shape[-1]), root.ndim)
        normalized = jnp.where(scaled == 0, identity, scaled / lengths[..., None, :])
        cancellation = jnp.sum(
            solve_triangular(normalized, identity, transpose=False) ** 2, axis=-2
        )
        is_dependent = candidates & ((_get_diagonal(root) == 0) | ~(cancellation < tolerance**-2))
        return is_dependent, is_dependent & jnp.any(root != 0, axis=-1)

    if root.shape[-1] <= MAX_UNGUARDED_COLUMNS:
        return classify()
    no_flags = jnp.zeros(
        jnp.broadcast_shapes(root.shape[:-1], removed.shape, candidates.shape), bool
    )
    return lax.cond(jnp.any(candidates), classify, lambda: (no_flags, no_flags))


def rotate_until_orthogonal(
    rows: Float[Array, "*#models p m"], overlap: Float[Array, "*#models 1 1"]
) -> tuple[Float[Array, "*models p m"], Float[Array, "*models 1 1"]]:
    """Each step rotates all of p/2 disjoint pairs, in round-robin order."""
    p = rows.shape[-2]
    half = divide_up(p, 2)
    operations = SimpleNamespace(select=jnp.where, sqrt=jnp.sqrt)

    def rotate_pairs(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        top, bottom = jnp.split(carry[0], 2)
        pairs = (top, top), (bottom, bottom), (top, bottom)
        sums = [jnp.sum(x[:, :p] * y[:, :p], axis=1, keepdims=True) for x, y in pairs]
        cosine, sine, overlaps = compute_rotation(operations, *sums, dtype=rows.dtype)
        top, bottom = cosine * top - sine * bottom, sine * top + cosine * bottom
        # The first row stays, and the others shift cyclically by one.
        shifted = top[:1], bottom[:1], top[1:-1], bottom[1:], top[-1:]
        matrix = jnp.concatenate(shifted if half > 1 else (top, bottom))
        return matrix, jnp.maximum(carry[1], jnp.max(overlaps))

    def rotate_model(matrix: Array, overlap: Array) -> tuple[Array, Array]:
        matrix, overlap, _ = lax.while_loop(
            lambda carry: (carry[1] > FINAL_OVERLAP) & (carry[2] < MAX_SWEEPS),
            lambda carry: (
                *lax.fori_loop(1, 2 * half, rotate_pairs, (carry[0], 0.0)),
                carry[2] + 1,
            ),
            (jnp.pad(matrix.astype(float), ((0, p % 2), (0, 0))), overlap[0, 0].astype(float), 0),
        )
        return matrix[:p].astype(rows.dtype), overlap.reshape(1, 1).astype(rows.dtype)

    return jnp.vectorize(rotate_model, signature="(p,m),(i,i)->(p,m),(i,i)")(rows, overlap)


def _change_basis(X: Array, y: Array, inverse: Array, offset: Array) -> tuple[Array, Array]:
    X, y = (jnp.where(jnp.isfinite(part), part, 0) for part in (X, y))
    V = _matmul(X, inverse)
    return V, y - _matmul(V, offset)


def project_on_basis(
    X: Array, y: Array, inverse: Array, offset: Array, tangent: Float[Array, "*#models n m"]
) -> tuple[Float[Array, "*models p m"], Float[Array, "*models 1 m"]]:
    V, r = _change_basis(X, y, inverse, offset)
    return _matmul(V.mT, tangent), _matmul(r.mT, tangent)


def combine_basis_columns(
    X: Array,
    y: Array,
    inverse: Array,
    offset: Array,
    V_weights: Float[Array, "*#models p m"],
    r_weights: Float[Array, "*#models 1 m"],
) -> Float[Array, "*models n m"]:
    """V·V_weights + r·r_weights."""
    V, r = _change_basis(X, y, inverse, offset)
    return _matmul(V, V_weights) + r * r_weights
