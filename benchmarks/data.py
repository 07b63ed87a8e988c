"""Seeded data, and their posterior by float64 QR."""

import numpy as np

PRIOR_PRECISION = 1e-2
"""Every candidate has the prior μ₀ = 0, Λ₀ = PRIOR_PRECISION·I, a₀ = b₀ = 1."""

CHECKED_MODEL_COUNT = 20
"""The number of leading models whose results are compared with the reference."""

MAX_DISTINCT_MODEL_COUNT = 125_000
"""A larger batch repeats this many models, since generating it would take longer than timing it."""


def generate_regressions(kind: str, dtype: str, model_count: int, n: int, p: int, k: int = 1):
    """Returns X of shape (model_count, n, p) and Y of shape (model_count, n, k).

    With `kind="realistic"`, X has an intercept and columns with correlation 0.8. Their means are
    2 to 20 standard deviations, their scales are 0.1 to 1,000, and the noise is a hundredth of
    each column's effect. With `kind="white"`, X and the noise are standard normal.
    """
    if model_count > MAX_DISTINCT_MODEL_COUNT:
        distinct = generate_regressions(kind, dtype, MAX_DISTINCT_MODEL_COUNT, n, p, k)
        return tuple(np.resize(array, (model_count, *array.shape[1:])) for array in distinct)
    rng = np.random.default_rng(0)
    X = rng.standard_normal((model_count, n, p))
    scales = np.ones(p)
    noise_std = 1.0
    if kind == "realistic":
        X = 0.45 * X + 0.9 * rng.standard_normal((model_count, n, 1)) + rng.uniform(2, 20, p)
        X[..., 0] = 1
        scales[1:] = 10 ** rng.uniform(-1, 3, p - 1)
        noise_std = 0.01
    beta = rng.standard_normal((model_count, p, k))
    Y = X @ beta + noise_std * rng.standard_normal((model_count, n, k))
    return (X * scales).astype(dtype), Y.astype(dtype)


def compute_reference(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the posterior mean and b of the first `CHECKED_MODEL_COUNT` models, by float64 QR."""
    X = X[:CHECKED_MODEL_COUNT]
    y = y[:CHECKED_MODEL_COUNT]
    p = X.shape[-1]
    prior = np.broadcast_to(PRIOR_PRECISION**0.5 * np.eye(p, p + 1), (len(X), p, p + 1))
    root = np.linalg.qr(np.concatenate([np.dstack([X, y]), prior], axis=1), mode="r")
    return np.linalg.solve(root[:, :p, :p], root[:, :p, p:])[..., 0], 1 + root[:, p, p] ** 2 / 2
