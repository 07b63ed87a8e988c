"""Seeded priors and data."""

import numpy as np

X_SMALL = np.array([[1.0, 0], [1, 1], [1, 2]])
Y_SMALL = np.array([1.0, 2, 4])
UNIT_PRIOR = (np.zeros(2), 1.0, 1.0, 1.0)


def draw_positive_definite(rng, n):
    root = rng.normal(size=(n, n))
    return root @ root.T / n + np.eye(n)


def draw_prior(rng, p):
    return rng.normal(size=p), draw_positive_definite(rng, p), 2.5, 1.5


def draw_gaussian_data(rng, n, p, batch=()):
    X = rng.normal(size=(*batch, n, p))
    return X, (X @ rng.normal(size=(*batch, p, 1)))[..., 0] + rng.normal(size=(*batch, n))


def draw_correlated_data(rng, n, p, batch=(), offset=10.0, noise=0.01):
    """An intercept, uncentred and correlated columns in different units, and small residuals."""
    X = 0.45 * rng.normal(size=(*batch, n, p)) + 0.9 * rng.normal(size=(*batch, n, 1))
    X = X + offset * rng.uniform(0.2, 2, p)
    X[..., 0] = 1
    y = (X @ rng.normal(size=(*batch, p, 1)))[..., 0] + noise * rng.normal(size=(*batch, n))
    return X * 10 ** rng.uniform(-2, 3, p), y
