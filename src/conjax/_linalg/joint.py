"""The joint factor of a design and its responses, which keeps the responses' cross products.

It is the factor of the p + k columns [X | Y], with one response of zeros. Its root is

    [[R, Z],
     [0, T]]

with the R and Z of the regression of Y on X, and with TᵀT = EᵀE for the residuals E. So that matrix
is never a difference that cancels.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._kernels import Compensated, Rows
from .arithmetic import get_diagonal, inner, matmul
from .factor import Factor
from .gram import Basis, Gram, compute_basis, compute_factor_gram
from .tangents import define_gram_jvp, read_factor
from .triangular import invert, replace_zero_pivots


def join_columns(left: Float[Array, "n p"], right: Float[Array, "n k"]) -> Float[Array, "n m"]:
    """`jnp.hstack`, which fails if `vmap` maps only one part over an explicit axis of a mesh."""
    padded_left = jnp.pad(left, ((0, 0), (0, right.shape[1])))
    return padded_left + jnp.pad(right, ((0, 0), (left.shape[1], 0)))


def join_rows(rows: Rows) -> Rows:
    """The rows to add to a joint factor."""
    return Rows(join_columns(rows.X, rows.Y), jnp.zeros_like(rows.Y[:, :1]), rows.scale)


def _join_blocks(upper_left: Array, upper_right: Array, lower_right: Array) -> Array:
    left = jnp.pad(upper_left, ((0, len(lower_right)), (0, 0)))
    return join_columns(left, join_columns(upper_right.T, lower_right.T).T)


def _build_design_factor(root: Compensated) -> Factor:
    """The factor with a response of zeros. Products with 0 are batched along with `root`."""
    zeros = 0 * root.value[:, :1]
    return Factor.from_sums(root, *map(Compensated.from_value, (zeros, zeros[0])))


def _build_design_gram(design: Float[Array, "m m"]) -> Gram:
    return Gram(design, jnp.zeros_like(design[:, :1]), jnp.zeros_like(design[0, :1]))


def _transform_design_gram(factor: Factor, columns: Array) -> Array:
    """CᵀXᵀXC for the `columns` C, differentiable in both."""
    basis = compute_basis(factor)
    coordinates = matmul(basis.matrix, columns)
    return inner(coordinates, matmul(compute_factor_gram(factor, basis).design, coordinates))


def _compute_joined_gram(basis: Basis, design: Factor, solution: Array, residual: Factor) -> Gram:
    p = len(solution)
    upper, lower = basis.inverse[:p], basis.inverse[p:]
    explained = _transform_design_gram(design, upper + matmul(solution, lower))
    return _build_design_gram(explained + _transform_design_gram(residual, lower))


@define_gram_jvp(_compute_joined_gram)
def join_factors(design: Factor, solution: Float[Array, "p k"], residual: Factor) -> Factor:
    """The joint factor of Y = X·`solution` + E, from the factors of X and of E, with XᵀE = 0."""
    root = design.root.value
    joined = _join_blocks(root, matmul(root, solution), residual.root.value)
    return _build_design_factor(Compensated.from_value(joined))


def _compute_joint_gram(joint: Factor, basis: Basis, response_basis: Basis) -> Array:
    """The Gram matrix of the columns [V | r·W⁻¹], for the matrix W of `response_basis`."""
    basis = lax.stop_gradient(basis)
    cross_inverse = -matmul(basis.inverse, matmul(basis.offset, response_basis.inverse))
    joint_basis = Basis(
        _join_blocks(basis.matrix, basis.offset, response_basis.matrix),
        jnp.zeros_like(joint.projection.value),
        _join_blocks(basis.inverse, cross_inverse, response_basis.inverse),
    )
    return compute_factor_gram(joint, joint_basis).design


def _drop_mean_tangent(joint: Factor) -> Factor:
    """The response of zeros has no tangent, though a loop's carry may give it an array for one."""
    return joint._replace(mean_tangent=lax.stop_gradient(joint.mean_tangent))


def extract_regression(joint: Factor, p: int) -> Factor:
    """The ordinary factor of the other columns as responses to the first `p`."""

    def compute_gram(basis: Basis, joint: Factor) -> Gram:
        identity = jnp.eye(basis.offset.shape[1], dtype=basis.offset.dtype)
        gram = _compute_joint_gram(joint, basis, Basis(identity, identity[:, :1], identity))
        return Gram(gram[:p, :p], gram[:p, p:], get_diagonal(gram)[p:])

    @define_gram_jvp(compute_gram)
    def extract(joint: Factor) -> Factor:
        return Factor.from_sums(
            jax.tree.map(lambda root: root[:p, :p], joint.root),
            jax.tree.map(lambda root: root[:p, p:], joint.root),
            Compensated.from_value(jnp.sum(joint.root.value[p:, p:] ** 2, axis=0)),
        )

    return extract(_drop_mean_tangent(joint))


def extract_residuals(joint: Factor, p: int) -> Factor:
    """The factor of the residuals of the other columns, from their regression on the first `p`."""

    def compute_gram(response_basis: Basis, joint: Factor) -> Gram:
        """The Schur complement, with A⁻¹ = WWᵀ as in `tangents.py`."""
        regression = extract_regression(joint.restore_errors(), p)
        basis = compute_basis(regression)
        gram = _compute_joint_gram(joint, basis, response_basis)
        W = matmul(basis.matrix, invert(replace_zero_pivots(read_factor(regression).root)))
        explained = inner(W, gram[:p, p:])
        return _build_design_gram(gram[p:, p:] - inner(explained, explained))

    @define_gram_jvp(compute_gram)
    def extract(joint: Factor) -> Factor:
        return _build_design_factor(jax.tree.map(lambda root: root[p:, p:], joint.root))

    return extract(_drop_mean_tangent(joint))
