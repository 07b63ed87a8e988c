"""The factor of β′ = Fβ + w, where w has the covariance Q = GᵀG, given the factor of β.

Integrating β out of exp(−‖Rβ − Z‖²/2)·N(β′; Fβ, Q) leaves c·exp(−‖R′β′ − Z′‖²/2). The constant c is
|R′|/|R|, and it has a limit as R becomes singular.

A random walk, F = I. With the upper triangular L for which LLᵀ = I + RQRᵀ,

    R′ = L⁻¹R,   Z′ = L⁻¹Z,   c = 1/|L|.                                                    (1)

That holds at any rank of R and of Q. For another F and a nonsingular R, the covariance is

    (R′ᵀR′)⁻¹ = (FR⁻¹)(FR⁻¹)ᵀ + Q,   and   Z′ = R′FR⁻¹Z.                                    (2)

A singular R needs a nonsingular F instead: (1) then applies to the factor of the rows RF⁻¹.

Derivatives. Let (A, c, q) be the old Gram matrix, as in `tangents.py`, and write F and Q in the old
and the new basis. The new Gram matrix is a minimum over β, whose optimality conditions have the
matrix M = [[A, Fᵀ], [F, −Q]]. With W = [[0, c], [I, 0]] and the offsets moved into c,

    [[A′, −c′], [−c′ᵀ, q′ − q]] = −WᵀM⁻¹W,   log c = −½log|det M|.                           (3)

M is nonsingular in all the cases above. In bases that whiten β and β′, it is well conditioned.

In a joint factor, the responses are further columns, with F = I and Q = 0.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from .._kernels import Compensated, CompensatedFactor, Rows, update_qr
from .._transforms.control_flow import call_if_any
from .._transforms.derivatives import attach_jvp, compute_sparse_jvp, define_jvp
from .._transforms.isolation import replace_nonfinite
from .arithmetic import get_diagonal, matmul, norm, replace_zeros
from .factor import Factor
from .gram import Basis, Gram, compute_basis, compute_factor_gram
from .operations import add_rows
from .tangents import define_gram_jvp
from .triangular import solve, solve_right

_MAX_INCREMENT = 0.25
"""A row that shrinks by more is replaced, since its increment would cancel it."""


class Transition(NamedTuple):
    """Q and F, with the root of Q."""

    covariance: Float[Array, "p p"]
    root: Float[Array, "*p p"]
    """G, or its diagonal. It is NaN if Q or F is invalid, and it is never differentiated."""
    matrix: Float[Array, "p p"] | None
    """F, or None for the identity."""


class Propagated(NamedTuple):
    factor: Factor
    log_constant: Float[Array, ""]
    removed: Float[Array, " p"]
    """As in `find_dependent_columns`, for the new factor."""


def propagate_factor(
    factor: Factor,
    transition: Transition,
    removed: Float[Array, " p"],
    is_singular: Bool[Array, ""],
) -> Propagated:
    """The factor after `transition`, with log c. `is_singular` is the rank rule's verdict on R."""
    values = _propagate_values(*lax.stop_gradient((factor, transition, removed)), is_singular)
    new = _attach_gram_jvp(values.factor, factor, transition)
    arguments = new.drop_errors(), factor.drop_errors(), transition
    log_constant = attach_jvp(_differentiate_log_constant, values.log_constant, arguments)
    return Propagated(new, log_constant, values.removed)


def _propagate_values(
    factor: Factor, transition: Transition, removed: Array, is_singular: Array
) -> Propagated:
    _, noise_root, matrix = transition
    if matrix is None:
        return _add_noise(factor, noise_root, removed)
    regular = _propagate_covariance(factor, noise_root, matrix)

    def propagate_singular() -> Propagated:
        mapped = _map_rows(factor, matrix, removed)
        new = _add_noise(mapped.factor, noise_root, mapped.removed)
        new = new._replace(log_constant=new.log_constant + mapped.log_constant)
        return jax.tree.map(functools.partial(jnp.where, is_singular), new, regular)

    return call_if_any(is_singular, propagate_singular, regular)


def _add_columns(root: Float[Array, "p p"], columns: Float[Array, "p n"]) -> Compensated:
    """The upper triangular L with LLᵀ = root·rootᵀ + columns·columnsᵀ, by QR in reversed order."""
    zeros = jnp.zeros((len(root), 1), root.dtype)
    start = CompensatedFactor(*map(Compensated.from_value, (jnp.flip(root).T, zeros, zeros[:1])))
    rows = Rows(columns[::-1].T, jnp.zeros((columns.shape[1], 1), root.dtype))
    return Compensated(*(jnp.flip(part).T for part in update_qr(start, rows).root))


def _get_rows(factor: Factor, p: int) -> Compensated:
    """[R | Z]."""
    return jax.tree.map(lambda *parts: jnp.hstack(parts)[:p], factor.root, factor.projection)


def _replace_rows(factor: Factor, rows: Compensated) -> Factor:
    """`factor` with another [R | Z]."""
    p = len(rows.value)
    width = len(factor.root.value)
    return Factor.from_sums(
        jax.tree.map(lambda old, new: jnp.vstack([new[:, :width], old[p:]]), factor.root, rows),
        jax.tree.map(
            lambda old, new: jnp.vstack([new[:, width:], old[p:]]), factor.projection, rows
        ),
        factor.residual,
    )


def _pad_matrix(matrix: Float[Array, "p p"], factor: Factor, diagonal: int) -> Array:
    """`matrix`, extended along its diagonal over the responses of a joint factor."""
    response_count = len(factor.root.value) - len(matrix)
    corner = jnp.full(response_count, diagonal, matrix.dtype)
    return jnp.pad(matrix, (0, response_count)) + jnp.diag(jnp.pad(corner, (len(matrix), 0)))


def _add_noise(factor: Factor, noise_root: Array, removed: Array) -> Propagated:
    """Equation (1)."""
    p = len(noise_root)
    old = _get_rows(factor, p)
    root = old.value[:, :p]
    identity = jnp.eye(p, dtype=root.dtype)
    columns = root * noise_root[None] if noise_root.ndim == 1 else matmul(root, noise_root.T)
    divisor = _add_columns(identity, columns)
    quotient = solve(divisor.value, old.value)
    # A small Q is applied very many times, so it enters as an increment: R′ = R − (L − I)R′.
    excess = (divisor.value - identity) + divisor.error
    pivot_excess = get_diagonal(excess)
    new = jax.tree.map(
        functools.partial(jnp.where, pivot_excess[:, None] < _MAX_INCREMENT),
        old.add(-matmul(excess, quotient)),
        Compensated.from_value(quotient),
    )
    return Propagated(
        _replace_rows(factor, new),
        -jnp.sum(jnp.log1p(pivot_excess)),
        # The rounding error of a column shrinks along with it.
        removed * (_measure_columns(quotient[:, :p]) / _measure_columns(root)),
    )


def _measure_columns(matrix: Float[Array, "p p"]) -> Float[Array, " p"]:
    return replace_zeros(jnp.max(jnp.abs(matrix), axis=0))


def _propagate_covariance(factor: Factor, noise_root: Array, matrix: Array) -> Propagated:
    """Equation (2)."""
    p = len(matrix)
    root, projection = jnp.split(_get_rows(factor, p).value, [p], axis=1)
    mapped = solve_right(matrix, root)
    noise_columns = jnp.diag(noise_root) if noise_root.ndim == 1 else noise_root.T
    covariance_root = _add_columns(jnp.zeros_like(root), jnp.hstack([mapped, noise_columns])).value
    right = jnp.hstack([jnp.eye(p, dtype=root.dtype), matmul(mapped, projection)])
    return Propagated(
        _replace_rows(factor, Compensated.from_value(solve(covariance_root, right))),
        -jnp.sum(jnp.log(get_diagonal(covariance_root) * get_diagonal(root))),
        jnp.zeros_like(root[0]),
    )


def _map_rows(factor: Factor, matrix: Array, removed: Array) -> Propagated:
    """The factor of Fβ, from the rows RF⁻¹."""
    root, projection, _ = factor.values
    inverse = jnp.linalg.inv(matrix)
    empty = jax.tree.map(jnp.zeros_like, factor)._replace(residual=factor.residual)
    gross_lengths = jnp.maximum(norm(root[:, : len(matrix)], axis=0), removed)
    return Propagated(
        add_rows(empty, Rows(matmul(root, _pad_matrix(inverse, factor, 1)), projection)),
        -jnp.linalg.slogdet(matrix)[1],
        jnp.max(gross_lengths[:, None] * jnp.abs(inverse), axis=0),
    )


class _System(NamedTuple):
    """The terms of equation (3), in units that give M entries of at most about 1."""

    matrix: Float[Array, "m m"]
    cross: Float[Array, "p k"]
    """c."""
    offset: Float[Array, "p k"]
    """The new basis' offset, less the image of the old one's."""
    response: Float[Array, " k"]
    new_units: Float[Array, " p"]


def _estimate_units(factor: Factor, basis: Basis) -> Float[Array, " p"]:
    """The lengths of the columns of V. A dependent column gets a small part of its length in X."""
    root = lax.stop_gradient(factor.root.value)
    floor = float(jnp.finfo(root.dtype).eps) ** 0.5 * norm(root, axis=0)
    return replace_zeros(jnp.maximum(norm(matmul(root, basis.inverse), axis=0), floor))


def _build_system(basis: Basis, new: Factor, old: Factor, transition: Transition) -> _System:
    old_basis = compute_basis(old)
    gram = compute_factor_gram(old, old_basis)
    old_units = _estimate_units(old, old_basis)
    new_units = _estimate_units(new, basis)
    whitener = new_units[:, None] * basis.matrix
    mapped = (
        whitener
        if transition.matrix is None
        else matmul(whitener, _pad_matrix(transition.matrix, old, 1))
    )
    mapped = matmul(mapped, old_basis.inverse)
    offset = new_units[:, None] * basis.offset - matmul(mapped, old_basis.offset)
    mapped = mapped / old_units[None]
    covariance = matmul(matmul(whitener, _pad_matrix(transition.covariance, old, 0)), whitener.T)
    design = gram.design / old_units[:, None] / old_units[None]
    matrix = jnp.block([[design, mapped.T], [mapped, -covariance]])
    return _System(matrix, gram.cross / old_units[:, None], offset, gram.response, new_units)


@define_jvp(lambda inverse, _, tangents: -matmul(inverse, matmul(tangents[0], inverse)))
def _invert_system(matrix: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """The inverse. It is finite for an invalid model too, so that cotangents of 0 stay 0."""
    return replace_nonfinite(jnp.linalg.inv(matrix))


def _compute_new_gram(basis: Basis, new: Factor, old: Factor, transition: Transition) -> Gram:
    """Equation (3)."""
    matrix, cross, offset, response, units = _build_system(basis, new, old, transition)
    p = len(units)
    inverse = _invert_system(matrix)
    right = jnp.vstack([cross, offset])
    solution = matmul(inverse, right)
    return Gram(
        -units[:, None] * inverse[p:, p:] * units[None],
        units[:, None] * solution[p:],
        response - jnp.sum(right * solution, axis=0),
    )


@define_gram_jvp(_compute_new_gram)
def _attach_gram_jvp(new: Factor, old: Factor, transition: Transition) -> Factor:
    return new


def _differentiate_log_constant(_: Array, arguments: tuple, tangents: tuple) -> Array:
    """−½tr(M⁻¹dM). The bases and units have no tangents, so they only add a constant to log c."""

    def build_matrix(new: Factor, old: Factor, transition: Transition) -> Array:
        return _build_system(compute_basis(new), new, old, transition).matrix

    matrix, tangent = compute_sparse_jvp(build_matrix, replace_nonfinite(arguments), tangents)
    return -jnp.sum(_invert_system(matrix) * tangent) / 2
