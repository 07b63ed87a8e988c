"""A plain Gibbs sampler in NumPy for the model of docs/pooling.md, from the rows themselves.

It shares no code with `pool`, makes only centered moves, and uses Metropolis steps for the noise
shape. Many short chains run side by side, on the first axis of every array.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

CHAIN_COUNT = 100
WARMUP_COUNT = 200


class Draws(NamedTuple):
    coefficients: np.ndarray
    """Of shape (draws, groups, p)."""
    precisions: np.ndarray
    """Of shape (draws, groups)."""
    population_mean: np.ndarray
    """Of shape (draws, p)."""
    population_std: np.ndarray
    """Of shape (draws, p)."""


def _draw_normal(rng, precision, information):
    covariance = np.linalg.inv(precision)
    noise = np.matvec(np.linalg.cholesky(covariance), rng.normal(size=information.shape))
    return np.matvec(covariance, information) + noise


def _compute_log_posterior(shape, variance, tau):
    """The density of log a, where 1/√a is half-normal and a is tilted by exp(−a/10⁴)."""
    log_likelihood = stats.gamma.logpdf(tau, shape, scale=1 / (shape * variance))
    log_prior = stats.halfnorm.logpdf(shape**-0.5) - np.log(shape) / 2 - shape / 1e4
    return log_likelihood.sum(axis=1, keepdims=True) + log_prior


def sample_posterior(X, y, mask, sweep_count: int) -> Draws:
    """A group without rows gets draws from the population."""
    rng = np.random.default_rng(0)
    group_count, _, p = X.shape
    root = np.linalg.cholesky(X[mask].T @ X[mask] / mask.sum()).T
    common, (residual,), *_ = np.linalg.lstsq(X[mask], y[mask])
    # In these units, the spread's prior has the scale 5.
    to_data = np.linalg.inv(root) * np.sqrt(residual / mask.sum())
    design = (X * mask[..., None]) @ to_data
    response = (y - X @ common) * mask
    gram = design.mT @ design
    cross = np.vecmat(response, design)

    mean = np.zeros((CHAIN_COUNT, p))
    inverse = np.tile(np.eye(p), (CHAIN_COUNT, 1, 1))
    tau = np.ones((CHAIN_COUNT, group_count))
    shape = np.ones((CHAIN_COUNT, 1))
    variance = np.ones((CHAIN_COUNT, 1))
    draws = []
    for _ in range(sweep_count):
        precision = inverse[:, None] + tau[..., None, None] * gram
        information = np.matvec(inverse, mean)[:, None] + tau[..., None] * cross
        beta = _draw_normal(rng, precision, information)
        mean = _draw_normal(rng, group_count * inverse, np.matvec(inverse, beta.sum(axis=1)))
        xi_squared = rng.gamma(p / 2 + 1, 2 / (1 / 25 + np.diagonal(inverse, 0, 1, 2)))
        offsets = beta - mean[:, None]
        scatter = offsets.mT @ offsets + xi_squared[:, None] * np.eye(p)
        normal = rng.normal(size=(CHAIN_COUNT, p, p + 1 + group_count))
        wishart_root = np.linalg.cholesky(np.linalg.inv(scatter)) @ normal
        inverse = wishart_root @ wishart_root.mT

        squares = np.sum((response - np.matvec(design, beta)) ** 2, axis=-1)
        tau = rng.gamma(shape + mask.sum(axis=1) / 2, 1 / (shape * variance + squares / 2))
        variance = rng.gamma(group_count * shape + 0.5, 1 / (shape * tau.sum(1, keepdims=True)))
        proposal = shape * np.exp(rng.normal(size=shape.shape))
        new, old = (_compute_log_posterior(each, variance, tau) for each in (proposal, shape))
        shape = np.where(np.log(rng.uniform(size=shape.shape)) < new - old, proposal, shape)
        std = np.sqrt(np.diagonal(to_data @ np.linalg.inv(inverse) @ to_data.T, 0, 1, 2))
        draws.append((common + beta @ to_data.T, tau, common + mean @ to_data.T, std))
    return Draws(*(np.concatenate(each) for each in zip(*draws[WARMUP_COUNT:], strict=True)))
