"""A factor as plain rows, for code that is not written in terms of factors."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._transforms.derivatives import compute_sparse_jvp, define_jvp
from .._transforms.isolation import replace_nonfinite
from .arithmetic import inner, matmul, norm, replace_zeros
from .factor import Factor
from .gram import Basis, compute_factor_gram
from .triangular import get_rank_tolerance


def _differentiate_rows(rows: Array, arguments: tuple, tangents: tuple) -> Array:
    """A dT with TᵀdT + dTᵀT = dH, for the rows T of each response and their Gram matrix H.

    With the projection Π = T⁺T, that is dT = T⁺ᵀ·dH·(I − Π/2) at any rank. It omits only the block
    (I − Π)·dH·(I − Π), which is 0 for the Gram matrix of any differentiable rows.
    """
    rows, (factor,) = replace_nonfinite((rows, arguments))
    identity = jnp.eye(rows.shape[-1], dtype=rows.dtype)
    basis = Basis(identity[1:, 1:], jnp.zeros_like(factor.values.projection), identity[1:, 1:])
    _, gram = compute_sparse_jvp(
        lambda factor: compute_factor_gram(factor, basis), (factor,), tangents
    )

    def solve_response(rows: Array, cross: Array, response: Array) -> Array:
        d_gram = jnp.block([[gram.design, cross[:, None]], [cross[None], response[None, None]]])
        lengths = replace_zeros(norm(lax.stop_gradient(rows), axis=0))
        inverse = jnp.linalg.pinv(rows / lengths[None], rtol=get_rank_tolerance(rows.dtype))
        inverse = inverse / lengths[:, None]
        return matmul(inner(inverse, d_gram), identity - matmul(inverse, rows) / 2)

    return jax.vmap(solve_response, (0, 1, 0))(rows, gram.cross, gram.response)


@define_jvp(_differentiate_rows)
def convert_to_rows(factor: Factor) -> Float[Array, "k m m"]:
    """For each response, the rows [[R, z], [0, √s]], with m = p + 1 and the Gram matrix of [X | y].

    Their tangent is not triangular. It is right at any rank for a function of that Gram matrix.
    """
    root, projection, residual = factor.values

    def join(projection: Array, residual: Array) -> Array:
        last_column = jnp.append(projection, jnp.sqrt(residual))[:, None]
        return jnp.hstack([jnp.pad(root, ((0, 1), (0, 0))), last_column])

    return jax.vmap(join, (1, 0))(projection, residual)
