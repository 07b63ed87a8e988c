"""The JVP of a factor.

A singular R has no derivative, but the Gram matrix of [X | Y] is smooth at any rank and adds up
over data sets. So the tangent of a factor's (R, Z, s) is not (dR, dZ, ds). It is the tangent of

    A = VᵀV,   c = Vᵀr,   q = diag(rᵀr),   where V = X U⁻¹ and r = Y − V u,

with the factor's own basis (U, u) held constant. In that basis, A is near diagonal and c near 0.

Rows. With dV = dX U⁻¹ and dr = dY − dV u,

    dA = VᵀdV + dVᵀV,   dc = Vᵀdr + dVᵀr,   dq = 2 diag(rᵀdr).                              (1)

Sums. The tangent of a sum of factors and rows is the sum of their tangents in the basis (U′, u′)
of the result. There V′ = VT and r′ = r + VS, with T = U U′⁻¹ and S = u − T u′, so

    A′ = TᵀAT,   c′ = Tᵀ(c + AS),   q′ = q + diag(Sᵀ(2c + AS)),                             (2)

which is linear, and therefore maps tangents too.

The mean. A tangent t of a prior's mean is the tangent X t of its Y, which gives

    dA = 0,   dc = A U t,   dq = 2 diag((U t)ᵀc).                                           (3)

Under a narrow prior A is huge, and the rounding of (2) would exceed the remainder once
these terms cancel. So a factor stores t apart, as the tangent of its field `mean_tangent`, and
its whole tangent is the stored (dA, dc, dq) plus (3). A sum takes as its own t the tangent of
its least-squares solution, and stores the remainder.

Reading. For a nonsingular R, let W = U R⁻¹, so that A⁻¹ = W Wᵀ. From RᵀR = UᵀAU,

    dR = Φ R,   where Φ is upper triangular and Φ + Φᵀ = Wᵀ dA W.                           (4)

The solution is R⁻¹Z = U⁻¹(u + m) with m = A⁻¹c = WZ − u, and s = q − diag(cᵀm). With
e = dc − dA m, the tangent of m is A⁻¹e, so

    dZ = Φ Z + Wᵀe + R t,   ds = dq − diag(mᵀ(dc + e)).                                     (5)

`read_factor` applies (4) and (5). Any other reader of a factor's values must use `stop_gradient`.
Every rule here is differentiable in turn, which gives derivatives of any order.
"""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._kernels import Compensated, Rows
from .._transforms.derivatives import (
    Rule,
    attach_jvp,
    compute_sparse_jvp,
    define_jvp,
    filter_nonzero_tangents,
    instantiate_zeros,
)
from .._transforms.isolation import replace_nonfinite
from .arithmetic import inner, matmul, norm, replace_zeros, sum_arrays
from .factor import Factor, QRFactor
from .gram import Basis, Gram, compute_basis, transform_tangent
from .triangular import invert, replace_zero_pivots

_ZERO: Any = None
"""The tangent of a constant."""


def _evaluate_at_finite_values(rule: Rule) -> Rule:
    """`rule` with 0 for each NaN and inf, so that cotangents of 0 stay 0.

    `compute_row_gram` replaces those in `Rows` itself, where that takes no copy.
    """

    def evaluate(result: Any, arguments: tuple, tangents: tuple) -> Any:
        arguments = tuple(x if isinstance(x, Rows) else replace_nonfinite(x) for x in arguments)
        return rule(replace_nonfinite(result), arguments, tangents)

    return evaluate


def _build_tangent(gram: Gram, mean_tangent: Any) -> Factor:
    design, cross, response = (Compensated(block, _ZERO) for block in gram)
    return Factor(design, cross, response, mean_tangent)


def _is_factor(node: object) -> bool:
    return isinstance(node, Factor)


def _keep_mean_tangent(node: Any) -> Factor | None:
    if not _is_factor(node):
        return _ZERO
    return _build_tangent(Gram(_ZERO, _ZERO, _ZERO), node.mean_tangent)


def define_gram_jvp[Function: Callable](
    compute_gram: Callable[..., Gram],
) -> Callable[[Function], Function]:
    """Gives a function that returns a factor the tangent of `compute_gram(basis, *arguments)`."""

    def differentiate(result: Factor, arguments: tuple, tangents: tuple) -> Factor:
        basis = compute_basis(result)
        mean_tangent = d_offset = _ZERO
        mean_tangents = jax.tree.map(_keep_mean_tangent, tangents, is_leaf=_is_factor)
        if jax.tree.leaves(mean_tangents):
            # This pass only chooses t. Moving u by U t then subtracts (3) from the second pass.
            constants = lax.stop_gradient(arguments)
            _, d_gram = compute_sparse_jvp(partial(compute_gram, basis), constants, mean_tangents)
            mean_tangent = _solve_mean_tangent(d_gram, result, basis)
            d_offset = matmul(basis.matrix, mean_tangent)
        d_basis = Basis(_ZERO, d_offset, _ZERO)
        _, d_gram = compute_sparse_jvp(compute_gram, (basis, *arguments), (d_basis, *tangents))
        return _build_tangent(d_gram, mean_tangent)

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(*arguments: Any) -> Factor:
            result = function(*lax.stop_gradient(arguments))
            # An error that entered the rule would count as used, and the kernels would compute it.
            arguments = tuple(x.drop_errors() if _is_factor(x) else x for x in arguments)
            rule = _evaluate_at_finite_values(differentiate)
            attached = attach_jvp(rule, result.drop_errors(), arguments)
            return attached.replace_errors([part.error for part in result[:3]])

        return cast(Function, call)

    return decorate


def _solve_mean_tangent(d_gram: Gram, factor: Factor, basis: Basis) -> Float[Array, "p k"]:
    """U⁻¹A⁻¹dc, the tangent of the least-squares solution; or 0 if R is near singular.

    Any t gives the same derivatives up to rounding. This one leaves the least to cancel.
    """
    root = lax.stop_gradient(factor.root.value)
    lengths = replace_zeros(norm(root, axis=0))
    inverse = invert(replace_zero_pivots(root / lengths[None]))
    is_well_conditioned = jnp.sum(inverse**2) < 1 / float(jnp.finfo(root.dtype).eps)
    inverse = jnp.where(is_well_conditioned, inverse, 0) / lengths[:, None]
    return matmul(inverse, inner(matmul(basis.matrix, inverse), d_gram.cross))


def _differentiate_shift(result: Factor, arguments: tuple, tangents: tuple) -> Factor:
    factor, shift = arguments
    tangent, d_shift = tangents
    basis = compute_basis(result)
    # In this basis, the unshifted rows have the V and r of the result.
    unshifted = basis._replace(offset=basis.offset - matmul(basis.matrix, shift))
    terms = filter_nonzero_tangents(tangent.mean_tangent, d_shift)
    mean_tangent = jnp.broadcast_to(sum_arrays(terms), basis.offset.shape) if terms else _ZERO
    return _build_tangent(transform_tangent(factor, tangent, unshifted, []), mean_tangent)


@define_jvp(_evaluate_at_finite_values(_differentiate_shift))
def shift_mean(factor: Factor, shift: Float[Array, "p #k"]) -> Factor:
    """The factor of X and Y + X·`shift`. One response may stand for each column of `shift`."""
    root, projection, residual = factor.values
    projection = projection + matmul(root, shift)
    return Factor.from_values(root, projection, residual + 0 * projection[0])


def _differentiate_values(values: QRFactor, arguments: tuple, tangents: tuple) -> QRFactor:
    """Equations (4) and (5)."""
    root, projection, _ = values
    (factor,) = arguments
    (tangent,) = tangents
    dA, dc, dq = instantiate_zeros(tangent.values, factor.values)
    basis = compute_basis(factor)
    W = matmul(basis.matrix, invert(replace_zero_pivots(root)))
    m = matmul(W, projection) - basis.offset
    upper = jnp.triu(inner(W, matmul(dA, W)))
    phi = upper - jnp.tril(upper) / 2
    e = dc - matmul(dA, m)
    d_projection = matmul(phi, projection) + inner(W, e)
    if tangent.mean_tangent is not None:
        d_projection += matmul(root, tangent.mean_tangent)
    return QRFactor(matmul(phi, root), d_projection, dq - jnp.sum(m * (dc + e), axis=0))


def read_factor(factor: Factor) -> QRFactor:
    """R, Z and s with their ordinary derivatives. Those of R and Z need a nonsingular R."""
    rule = _evaluate_at_finite_values(_differentiate_values)
    return attach_jvp(rule, lax.stop_gradient(factor.values), (factor.drop_errors(),))
