"""Gram matrices of rows and of factors in a well-conditioned basis, and their tangents.

In plain coordinates, a Gram matrix squares the condition number. These are Gram matrices of

    V = X U⁻¹   and   r = Y − V u,

where the basis (U, u) is computed from a factor's value. U never has a tangent. The equation
numbers are those of `tangents.py`.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._kernels import MAX_BASIS_COLUMNS, Rows, project_on_basis, reduce_rows
from .._transforms.derivatives import define_jvp, filter_nonzero_tangents, instantiate_zeros
from .._transforms.isolation import replace_nonfinite
from .arithmetic import add_trees, get_diagonal, inner, matmul, norm, replace_zeros, sum_arrays
from .factor import Factor
from .triangular import invert

_MAX_UNREDUCED_ROWS = 32
"""With more rows, a QR kernel is faster than narrow matrix products."""


class Gram(NamedTuple):
    """A = VᵀV, c = Vᵀr and the diagonal q of rᵀr."""

    design: Float[Array, "*models p p"]
    cross: Float[Array, "*models p k"]
    response: Float[Array, "*models k"]

    def scale(self, weight: Array | float) -> "Gram":
        return Gram(*(weight * block for block in self))


class Basis(NamedTuple):
    """U, u and U⁻¹."""

    matrix: Float[Array, "p p"]
    offset: Float[Array, "p k"]
    inverse: Float[Array, "p p"]


def compute_basis(factor: Factor) -> Basis:
    """[R | Z] with each row divided by its pivot, which makes the columns of V and r orthogonal.

    A pivot near rounding noise would give huge entries, which later rows would have to cancel. So
    such a row tends to that of the identity, continuously, and rounding cannot switch the basis.
    """
    root, projection, _ = lax.stop_gradient(factor.values)
    pivots = get_diagonal(root)
    min_pivots = float(jnp.finfo(root.dtype).eps) ** 0.25 * norm(root, axis=0)
    bounded = replace_zeros(jnp.maximum(pivots, min_pivots))
    weights = (pivots / bounded / bounded)[:, None]
    matrix = jnp.where(jnp.eye(len(root), dtype=bool), 1, root * weights)
    return Basis(matrix, projection * weights, invert(matrix))


def _change_basis(gram: Gram, T: Float[Array, "p p"], S: Float[Array, "p k"]) -> Gram:
    """Equation (2): the Gram matrix of VT and r + VS."""
    cross = gram.cross + matmul(gram.design, S)
    return Gram(
        inner(T, matmul(gram.design, T)),
        inner(T, cross),
        gram.response + jnp.sum(S * (gram.cross + cross), axis=0),
    )


def _compute_shift_tangent(gram: Gram, shift: Float[Array, "p k"]) -> Gram:
    """Equation (3): the tangent of `gram` if r has the tangent V·`shift`."""
    response = 2 * jnp.sum(shift * gram.cross, axis=0)
    return Gram(jnp.zeros_like(gram.design), matmul(gram.design, shift), response)


def _express_in_basis(X: Array, Y: Array, basis: Basis) -> tuple[Array, Array]:
    """V and r."""
    X, Y = replace_nonfinite((X, Y))
    V = matmul(X, basis.inverse)
    return V, Y - matmul(V, basis.offset)


def _differentiate_column_gram(gram: Gram, arguments: tuple, tangents: tuple) -> Gram:
    """Equation (1), and (3) for a tangent of u."""
    X, Y, basis = arguments
    dX, dY, d_basis = tangents
    is_narrow = X.shape[1] <= MAX_BASIS_COLUMNS and Y.shape[1] == 1
    # The terms of dX and dY can cancel, so both must see the same rounding of V and r.
    V, r = _express_in_basis(X, Y, basis)
    project = functools.partial(project_on_basis, X, Y, basis.inverse, basis.offset)
    terms = [] if d_basis.offset is None else [_compute_shift_tangent(gram, -d_basis.offset)]
    if dX is not None:
        products = project(dX) if is_narrow else (inner(V, dX), inner(r, dX))
        # Applying the basis to these small products, and not to dX, saves a large product.
        V_dV, r_dV = (matmul(product, basis.inverse) for product in products)
        cross = r_dV.T - matmul(V_dV, basis.offset)
        terms.append(Gram(V_dV + V_dV.T, cross, -2 * jnp.sum(r_dV.T * basis.offset, axis=0)))
    if dY is not None:
        V_dY, r_dY = project(dY) if is_narrow else (inner(V, dY), r * dY)
        terms.append(Gram(jnp.zeros_like(basis.matrix), V_dY, 2 * jnp.sum(r_dY, axis=0)))
    return add_trees(*terms)


@define_jvp(_differentiate_column_gram)
def _compute_column_gram(X: Array, Y: Array, basis: Basis) -> Gram:
    """The value is used only if u has a tangent, or in a second derivative."""
    if X.shape[1] <= MAX_BASIS_COLUMNS and len(X) > _MAX_UNREDUCED_ROWS:
        reduced = reduce_rows(Rows(X[None], Y[None]))
        X, Y = reduced.X[0], reduced.Y[0]
    V, r = _express_in_basis(X, Y, basis)
    return Gram(inner(V, V), inner(V, r), jnp.sum(r**2, axis=0))


def compute_row_gram(rows: Rows, basis: Basis) -> Gram:
    """The Gram matrix of `rows`, in which NaN and inf count as 0."""
    if rows.scale is not None:
        rows = replace_nonfinite(rows)
    return _compute_column_gram(rows.apply_scale(rows.X), rows.apply_scale(rows.Y), basis)


def transform_tangent(
    factor: Factor, tangent: Factor, basis: Basis, mean_tangents: list[Array]
) -> Gram:
    """The Gram tangent that `factor` stores, plus that of `mean_tangents`, in another `basis`."""
    own_basis = compute_basis(factor)
    d_gram = Gram(*instantiate_zeros(tangent.values, factor.values))
    if mean_tangents:
        # Under a narrow prior they nearly cancel, so they are summed before A multiplies them.
        shift = matmul(own_basis.matrix, sum_arrays(mean_tangents))
        gram = compute_factor_gram(factor, own_basis)
        d_gram = add_trees(d_gram, _compute_shift_tangent(gram, shift))
    T = matmul(own_basis.matrix, basis.inverse)
    return _change_basis(d_gram, T, own_basis.offset - matmul(T, basis.offset))


def _differentiate_factor_gram(_: Gram, arguments: tuple, tangents: tuple) -> Gram:
    factor, basis = arguments
    tangent, d_basis = tangents
    basis_term = None if d_basis.offset is None else -matmul(basis.inverse, d_basis.offset)
    mean_tangents = filter_nonzero_tangents(tangent.mean_tangent, basis_term)
    return transform_tangent(factor, tangent, basis, mean_tangents)


@define_jvp(_differentiate_factor_gram)
def compute_factor_gram(factor: Factor, basis: Basis) -> Gram:
    """The Gram matrix of the rows that `factor` stands for."""
    root, projection, residual = factor.values
    gram = compute_row_gram(Rows(root, projection), basis)
    return gram._replace(response=gram.response + residual)
