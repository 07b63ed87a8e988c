"""The evidence and its gradient with fewer rows than columns, beside an n × n Cholesky."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import conjax as cx

from .harness import Workload, jit_candidate


def compute_with_conjax(precision, X, y):
    prior = cx.NormalGamma(jnp.zeros_like(precision), precision, 1.0, 1.0)
    return cx.compute_log_evidence(prior, X, y)


def compute_by_cholesky(precision, X, y):
    """Returns the log evidence up to an additive constant."""
    covariance = jnp.matmul(X / precision[None], X.T, precision="highest") + jnp.eye(len(X))
    lower = jnp.linalg.cholesky(covariance)
    whitened = jax.scipy.linalg.solve_triangular(lower, y, lower=True)
    log_b = jnp.log1p(whitened @ whitened / 2)
    return -jnp.sum(jnp.log(jnp.diag(lower))) - (1 + len(y) / 2) * log_b


def build_wide_evidence(n: int, p: int, kind: str, dtype: str) -> Workload:
    """Random Fourier features, with the gradient in the prior's precisions and in the features."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, n)
    X = np.cos(np.outer(x, rng.normal(size=p)) + rng.uniform(0, 2 * np.pi, p)) * (2 / p) ** 0.5
    y = np.sin(2 * x) + 0.1 * rng.normal(size=n)
    arguments = [array.astype(dtype) for array in (np.full(p, 0.01), X, y)]
    subject, peer = (
        jit_candidate(jax.value_and_grad(function, (0, 1)), *arguments)
        for function in (compute_with_conjax, compute_by_cholesky)
    )
    return Workload(subject, {"JAX": peer}, ())


WORKLOADS = {
    "evidence-50x2000": functools.partial(build_wide_evidence, 50, 2000),
    "evidence-317x5003": functools.partial(build_wide_evidence, 317, 5003),
}
