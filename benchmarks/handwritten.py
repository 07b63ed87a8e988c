"""Baselines in NumPy, JAX and PyTorch. Each `fit_*` function returns the posterior mean and b."""

import jax
import jax.numpy as jnp
import numpy as np

from .data import PRIOR_PRECISION


def fit_with_numpy(X, y):
    """Solves the normal equations for a batch of models."""
    cross_product = (y[:, None] @ X)[:, 0]
    precision = X.mT @ X + PRIOR_PRECISION * np.eye(X.shape[-1], dtype=X.dtype)
    mean = np.linalg.solve(precision, cross_product[..., None])[..., 0]
    return mean, 1 + (np.einsum("mn,mn->m", y, y) - np.einsum("mp,mp->m", cross_product, mean)) / 2


def compute_cholesky_with_torch(X):
    import torch

    ridge = PRIOR_PRECISION * torch.eye(X.shape[-1], dtype=X.dtype, device=X.device)
    return torch.linalg.cholesky_ex(X.mT @ X + ridge).L


def fit_with_torch(X, y, cholesky_factor=None):
    cross_product = (y[:, None] @ X).mT
    mean = cross_product.cholesky_solve(
        compute_cholesky_with_torch(X) if cholesky_factor is None else cholesky_factor
    )
    return mean[..., 0], 1 + (y.norm(dim=1) ** 2 - (cross_product * mean).sum((1, 2))) / 2


def fit_with_torch_shared(X, Y):
    cross_product = X.mT @ Y
    mean = compute_cholesky_with_torch(X).cholesky_inverse() @ cross_product
    return mean.mT, 1 + (Y.norm(dim=0) ** 2 - (cross_product * mean).sum(0)) / 2


def compute_gradient_with_torch(X, y):
    """Returns the gradient of `compute_evidence_with_jax` with respect to X."""
    X = X.detach().requires_grad_()
    cholesky_factor = compute_cholesky_with_torch(X)
    _, b = fit_with_torch(X, y, cholesky_factor)
    half_log_determinant = cholesky_factor.diagonal(dim1=-2, dim2=-1).log().sum()
    (-half_log_determinant - (1 + y.shape[1] / 2) * b.log().sum()).backward()
    return (X.grad,)


def fit_with_numpy_shared(X, Y):
    """Solves the normal equations for all responses Y of each design X."""
    cross_product = X.mT @ Y
    mean = (
        np.linalg.inv(X.mT @ X + PRIOR_PRECISION * np.eye(X.shape[-1], dtype=X.dtype))
        @ cross_product
    )
    total_squares = np.einsum("...nk,...nk->...k", Y, Y)
    explained_squares = np.einsum("...pk,...pk->...k", cross_product, mean)
    return mean.mT, 1 + (total_squares - explained_squares) / 2


def compute_sums(X, y):
    """Returns XᵀX, Xᵀy and yᵀy."""
    with jax.default_matmul_precision("highest"):
        return X.T @ X, X.T @ y, jnp.sum(y * y, axis=0)


def solve_from_sums(gram, cross_product, total_squares):
    """Returns the posterior mean, b and the lower Cholesky factor of the precision."""
    cholesky_factor = jnp.linalg.cholesky(
        gram + PRIOR_PRECISION * jnp.eye(len(gram), dtype=gram.dtype)
    )
    mean = jax.scipy.linalg.cho_solve((cholesky_factor, True), cross_product)
    return mean.T, 1 + (total_squares - jnp.sum(cross_product * mean, axis=0)) / 2, cholesky_factor


def fit_with_jax(X, y):
    """Solves the normal equations of one model by Cholesky factorisation."""
    return solve_from_sums(*compute_sums(X, y))[:2]


def fit_with_jax_scan(Xs, ys):
    """Sums the natural parameters over data sets, and solves once at the end."""

    def step(totals, data):
        return jax.tree.map(jnp.add, totals, compute_sums(*data)), None

    zeros = jax.tree.map(jnp.zeros_like, compute_sums(Xs[0], ys[0]))
    return solve_from_sums(*jax.lax.scan(step, zeros, (Xs, ys))[0])[:2]


def fit_with_jax_history(Xs, ys):
    """Accumulates data sets from the last to the first, and solves after each."""

    def step(totals, data):
        totals = jax.tree.map(jnp.add, totals, compute_sums(*data))
        return totals, solve_from_sums(*totals)[:2]

    zeros = jax.tree.map(jnp.zeros_like, compute_sums(Xs[0], ys[0]))
    return jax.lax.scan(step, zeros, (Xs, ys), reverse=True)[1]


def fit_with_jax_qr_scan(Xs, ys):
    """Updates a triangular factor by QR, so that each step yields a factored posterior."""
    p = Xs.shape[-1]

    def step(root, data):
        return jnp.linalg.qr(jnp.vstack([root, jnp.column_stack(data)]), mode="r"), None

    initial_root = jnp.diag(jnp.append(jnp.full(p, PRIOR_PRECISION**0.5, Xs.dtype), 0))
    root, _ = jax.lax.scan(step, initial_root, (Xs, ys))
    return jax.scipy.linalg.solve_triangular(root[:p, :p], root[:p, p]), 1 + root[p, p] ** 2 / 2


def compute_evidence_with_jax(X, y):
    """Returns the log evidence up to an additive constant."""
    _, b, cholesky_factor = solve_from_sums(*compute_sums(X, y))
    return -jnp.sum(jnp.log(jnp.diag(cholesky_factor))) - (1 + len(y) / 2) * jnp.log(b)
