"""The derivatives of a minimum, by the implicit function theorem.

At a minimum x of loss(x, θ), the gradient g is 0. So dx = −H⁻¹(∂g/∂θ)dθ for the Hessian H, and the
iterations that computed x are never differentiated.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import _linalg as la
from .._transforms.derivatives import compute_sparse_jvp, define_jvp
from .._transforms.isolation import replace_nonfinite
from .._transforms.sharding import unify_varying_axes
from .bfgs import Vector
from .newton import decompose_hessian


def _solve_hessian(hessian: Callable[[Vector], Vector], vector: Vector) -> Vector:
    """H⁻¹·`vector`, which stays finite along parameters that do not affect the loss."""
    # A column at a time takes the memory of one gradient.
    identity, _ = unify_varying_axes(jnp.eye(len(vector), dtype=vector.dtype), vector)
    matrix = replace_nonfinite(lax.map(hessian, identity))
    eps = float(jnp.finfo(vector.dtype).eps)
    root = decompose_hessian(lax.stop_gradient(matrix), eps**0.5).inverse_root
    return lax.custom_linear_solve(
        lambda x: la.matmul(matrix, x),
        vector,
        lambda _, b: la.matmul(root, la.matmul(b, root)),
        symmetric=True,
    )


def differentiate_minimum(loss: Callable[..., Array], point: Vector, *arguments: Any) -> Vector:
    """`point`, with the derivatives of the minimum of `loss(point, *arguments)` that lies there.

    Unlike `lax.custom_root`, this traces nothing unless it is differentiated.
    """

    def compute_tangent(point: Vector, operands: tuple, tangents: tuple) -> Vector:
        _, gradient_tangent = compute_sparse_jvp(
            partial(jax.grad(loss), point), operands[1:], tangents[1:]
        )
        _, hessian = jax.linearize(lambda point: jax.grad(loss)(point, *operands[1:]), point)
        return -_solve_hessian(hessian, gradient_tangent)

    return define_jvp(compute_tangent)(lambda point, *_: point)(point, *arguments)
