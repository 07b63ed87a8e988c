"""The root of K = I + X diag(u²) Xᵀ for a wide X, and solves with it. K is never formed.

The values come from a QR decomposition of the rows [diag(u) Xᵀ | 0] and [I | B]. A large entry of
u makes its row dominate, and a derivative through K⁻¹ would then lose the condition number's digits
twice. So derivatives are those of the same problem in the basis M ≈ T⁻¹, which is held constant:

    V = [diag(u) XᵀM; M],   VᵀV = MᵀKM = CᵀC,   T = CM⁻¹,   T⁻ᵀB = C⁻ᵀMᵀB.

V is nearly orthonormal, and its rounding error is that of a small relative change in X.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._kernels import Rows
from .._transforms.derivatives import attach_jvp, compute_sparse_jvp
from .arithmetic import inner
from .factor import create_empty_factor
from .operations import add_rows
from .triangular import cholesky, compute_log_determinant, invert, solve


def whiten_by_outer_product(
    X: Float[Array, "n p"], units: Float[Array, " p"], columns: Float[Array, "n m"]
) -> tuple[Float[Array, "n m"], Float[Array, ""]]:
    """T⁻ᵀ·`columns` and log|T|, for the upper triangular T with TᵀT = K."""
    n, p = X.shape
    design = jnp.vstack([X.T * units[:, None], jnp.eye(n, dtype=X.dtype)])
    rows = lax.stop_gradient(Rows(design, jnp.pad(columns, ((p, 0), (0, 0)))))
    root, whitened, _ = add_rows(create_empty_factor(n, 1, X.dtype), rows).values

    def differentiate(_: tuple, arguments: tuple, tangents: tuple) -> tuple:
        return compute_sparse_jvp(_whiten_in_basis, arguments, tangents)[1]

    values = whitened, compute_log_determinant(root)
    return attach_jvp(differentiate, values, (X, units, columns, root))


def _whiten_in_basis(X: Array, units: Array, columns: Array, root: Array) -> tuple[Array, Array]:
    """The results of `whiten_by_outer_product`, but for a constant in the second."""
    basis = invert(root)
    V = inner(X, basis) * units[:, None]
    C = cholesky(inner(V, V) + inner(basis, basis))
    return solve(C, inner(basis, columns), transpose=True), compute_log_determinant(C)
