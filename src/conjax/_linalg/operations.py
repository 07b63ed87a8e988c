"""Operations on one factor. The decorator of each states its effect on the Gram matrix."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from .._kernels import Compensated, CompensatedFactor, Rows, Source, update_qr, update_qr_filtered
from .._transforms.control_flow import call_if_any
from .._transforms.derivatives import compute_sparse_jvp, define_jvp
from .arithmetic import add_trees, get_diagonal, inner, matmul
from .factor import Factor, create_empty_factor
from .gram import Basis, Gram, compute_factor_gram, compute_row_gram
from .projection import estimate_noise_levels, orthonormalize_columns, project_out
from .tangents import define_gram_jvp, read_factor, shift_mean
from .triangular import cholesky, find_dependent_columns, replace_zero_pivots, solve


def _transform_matrix(basis: Basis, root: Array, matrix: Array) -> Gram:
    design = inner(basis.inverse, matmul(matrix, basis.inverse))
    return Gram(design, jnp.zeros_like(basis.offset), jnp.zeros_like(basis.offset[0]))


@define_gram_jvp(_transform_matrix)
def factor_matrix(root: Float[Array, "p p"], matrix: Float[Array, "p p"]) -> Factor:
    """The factor of the quadratic form of `matrix`, given its triangular `root`."""
    # Products with 0 are batched along with `root`, and keep its NaN.
    return Factor.from_values(root, 0 * root[:, :1], 0 * root[0, :1])


def _run_kernel(
    factor: Factor, rows: Rows, residual: Array | None = None, source: Source | None = None
) -> Factor:
    """Adds `rows`, and `residual` to the sums of squares."""
    squares = factor.residual if residual is None else factor.residual.add(residual)
    old = CompensatedFactor(
        factor.root, factor.projection, Compensated(*(x[None] for x in squares))
    )
    new = update_qr(old, rows) if source is None else update_qr_filtered(old, rows, source)
    return Factor.from_sums(new.root, new.projection, Compensated(*(x[0] for x in new.residual)))


@define_gram_jvp(
    lambda basis, factor, rows, *_: add_trees(
        compute_factor_gram(factor, basis), compute_row_gram(rows, basis)
    )
)
def add_rows(factor: Factor, rows: Rows, source: Source | None = None) -> Factor:
    """A `factor` with one response may stand for each response of `rows`."""
    return _run_kernel(factor, rows, source=source)


def factor_columns(columns: Float[Array, "n p"]) -> Factor:
    """The factor of a design, with a response of zeros."""
    rows = Rows(columns, jnp.zeros_like(columns[:, :1]))
    return add_rows(create_empty_factor(columns.shape[1], 1, columns.dtype), rows)


def _combine_grams(
    basis: Basis, first: Factor, second: Factor, weights: tuple[Array | int, Array | int]
) -> Gram:
    grams = (compute_factor_gram(factor, basis) for factor in (first, second))
    return add_trees(*map(Gram.scale, grams, weights))


@define_gram_jvp(lambda basis, first, second: _combine_grams(basis, first, second, (1, 1)))
def add_factors(first: Factor, second: Factor) -> Factor:
    """The sum. It keeps the rounding error of `first`, and drops that of `second`."""
    root, projection, residual = second.values
    return _run_kernel(first, Rows(root, projection), residual)


def _sum_grams(basis: Basis, factors: Factor) -> Gram:
    grams = jax.vmap(compute_factor_gram, in_axes=(0, None))(factors, basis)
    return Gram(*(jnp.sum(blocks, axis=0) for blocks in grams))


@define_gram_jvp(_sum_grams)
def sum_factors(factors: Factor) -> Factor:
    """The sum of `factors` that are stacked on a leading axis."""
    root, projection, residual = factors.values
    _, p, k = projection.shape
    rows = Rows(root.reshape(-1, p), projection.reshape(-1, k))
    return _run_kernel(create_empty_factor(p, k, root.dtype), rows, jnp.sum(residual, axis=0))


@define_gram_jvp(lambda basis, total, part, count: _combine_grams(basis, total, part, (1, -count)))
def subtract_factor(total: Factor, part: Factor, count: Array) -> Factor:
    """Subtracts `count` copies of `part` from a `total` that holds at least `count` + 1."""
    root, projection, residual = total.values
    part_root, part_projection, part_residual = part.values
    # With t = Rβ − Z, the result is ‖t‖² − count·‖Kt − d‖² plus constants. The remaining copy
    # keeps the eigenvalues of I − count·KᵀK above 1/(count + 1), so C is accurate.
    K = solve(replace_zero_pivots(root), part_root.T, transpose=True).T
    d = part_projection - matmul(K, projection)
    C = cholesky(jnp.eye(len(root), dtype=root.dtype) - count * inner(K, K))
    shift = -count * solve(C, inner(K, d), transpose=True)
    decrease = count * part_residual + jnp.sum(count * d**2 + shift**2, axis=0)
    return Factor.from_values(matmul(C, root), matmul(C, projection) + shift, residual - decrease)


@define_gram_jvp(
    lambda basis, first, second, weight: _combine_grams(basis, first, second, (weight, 1 - weight))
)
def interpolate_factors(first: Factor, second: Factor, weight: Float[Array, ""]) -> Factor:
    """`weight` times the Gram matrix of `first`, plus 1 − `weight` times that of `second`."""
    return add_factors(scale_factor(first, weight), scale_factor(second, 1 - weight))


@define_gram_jvp(lambda basis, factor, weight: compute_factor_gram(factor, basis).scale(weight))
def scale_factor(factor: Factor, weight: Float[Array, ""]) -> Factor:
    """The factor of `weight` times the Gram matrix."""

    def multiply(number: Compensated, multiplier: Array, excess: Array) -> Compensated:
        # Forgetting repeats a multiplier near 1 very many times, so that is applied as an increment
        # of `excess` = `multiplier` − 1.
        is_near_one = jnp.abs(excess) < 0.25
        value = jnp.where(is_near_one, number.value, multiplier * number.value)
        increment = jnp.where(is_near_one, excess * number.value, 0)
        return Compensated(value, multiplier * number.error).add(increment)

    root_weight = jnp.sqrt(weight)
    root_excess = (weight - 1) / (root_weight + 1)
    return Factor.from_sums(
        multiply(factor.root, root_weight, root_excess),
        multiply(factor.projection, root_weight, root_excess),
        multiply(factor.residual, weight, weight - 1),
    )


def _subtract_residual(basis: Basis, factor: Factor) -> Gram:
    gram = compute_factor_gram(factor, basis)
    return gram._replace(response=gram.response - read_factor(factor).residual)


@define_gram_jvp(_subtract_residual)
def clear_residual(factor: Factor) -> Factor:
    return factor._replace(residual=Compensated(*(0 * part for part in factor.residual)))


@define_gram_jvp(lambda basis, factor, *_: compute_factor_gram(factor, basis))
def deflate_dependent_columns(
    factor: Factor, removed: Float[Array, " p"], candidates: Bool[Array, " p"]
) -> Factor:
    """The same Gram matrix, with a row of zeros for each dependent column among `candidates`.

    Otherwise a row whose pivot is rounding noise holds an arbitrary part of the later rows and of
    the residuals. `removed` is as in `find_dependent_columns`.
    """
    root, projection, residual = factor.values
    noise = jnp.where(candidates, estimate_noise_levels(root, removed), 0)
    has_noise_pivot = jnp.any((get_diagonal(root) <= noise)[:, None] & (root != 0))

    def refactor() -> Factor:
        vectors = orthonormalize_columns(root, noise).vectors
        deflated = Factor.from_values(
            jnp.triu(inner(vectors, root)),
            inner(vectors, projection),
            residual + jnp.sum(project_out(vectors, projection) ** 2, axis=0),
        )
        return jax.tree.map(functools.partial(jnp.where, has_noise_pivot), deflated, factor)

    return call_if_any(has_noise_pivot, refactor, factor)


def _rebuild_from_solution(factor: Factor) -> Factor:
    root, projection, _ = read_factor(factor)
    rebuilt = shift_mean(factor_columns(root), solve(replace_zero_pivots(root), projection))
    is_singular = jnp.any(find_dependent_columns(root, jnp.zeros_like(root[0])))
    return jax.tree.map(functools.partial(jnp.where, is_singular), factor, rebuilt)


@define_jvp(lambda _, *point: compute_sparse_jvp(_rebuild_from_solution, *point)[1])
def separate_mean_tangent(factor: Factor) -> Factor:
    """Moves the tangent of the solution into `mean_tangent`, where no scaling can make it cancel.

    The residual of `factor` must be 0.
    """
    return factor


def compute_design_gram(factor: Factor) -> Float[Array, "p p"]:
    """RᵀR, which is differentiable at any rank."""
    root, projection, _ = lax.stop_gradient(factor.values)
    identity = jnp.eye(len(root), dtype=root.dtype)
    return compute_factor_gram(factor, Basis(identity, jnp.zeros_like(projection), identity)).design
