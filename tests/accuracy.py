"""The documented accuracy bound: ten times the error of Householder QR."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from tests import oracle


class Moments(NamedTuple):
    """The fields that the bound covers, as NumPy arrays with any batch axes."""

    mean: np.ndarray
    std: np.ndarray
    b: np.ndarray

    def select(self, index):
        return Moments(*(field[index] for field in self))


def read_moments(state):
    return Moments(np.asarray(state.mean), np.asarray(state.std), np.asarray(state.b))


def fit_by_householder_qr(X, y):
    """Mean, std and b under the flat prior, in the data's dtype."""
    n, p = X.shape
    (root,) = scipy.linalg.qr(np.c_[X, y], mode="r")
    inverse = scipy.linalg.solve_triangular(root[:p, :p], np.eye(p, dtype=X.dtype))
    b = root[p, p] ** 2 / 2
    mean = scipy.linalg.solve_triangular(root[:p, :p], root[:p, p])
    return mean, np.linalg.norm(inverse, axis=1) * np.sqrt(b / ((n - p) / 2 - 1)), b


def fit_batch_by_householder_qr(X, y):
    """Factors each model in the data's dtype, and solves in float64."""
    _, n, p = X.shape
    geqrf = scipy.linalg.get_lapack_funcs("geqrf", dtype=X.dtype)
    factors = np.triu([geqrf(rows)[0][: p + 1] for rows in np.dstack([X, y])]).astype(float)
    roots = factors[:, :p, :p]
    mean = np.linalg.solve(roots, factors[:, :p, p:])[..., 0]
    b = factors[:, p, p] ** 2 / 2
    noise_std = np.sqrt(b / ((n - p) / 2 - 1))
    return Moments(mean, np.linalg.norm(np.linalg.inv(roots), axis=2) * noise_std[:, None], b)


def compute_errors(actual, expected, X):
    """Relative errors of mean, std and b. The mean's is in units where columns have norm 1."""
    mean, std, b = actual
    column_norms = np.linalg.norm(X.astype(float), axis=-2)
    mean_error = np.linalg.norm((mean - expected.mean) * column_norms, axis=-1)
    mean_error /= np.linalg.norm(expected.mean * column_norms, axis=-1)
    std_error = np.abs(std / expected.std - 1).max(axis=-1)
    return np.array([mean_error, std_error, abs(b / expected.b - 1)])


def assert_as_accurate_as_qr(state, X, y):
    """QR's error is itself random, so it is the root mean square over row permutations."""
    expected = oracle.compute_posterior(oracle.build_flat_prior(X.shape[1]), (X, y))
    permutations = [np.random.default_rng(seed).permutation(len(X)) for seed in range(10)]
    qr_errors = [
        compute_errors(fit_by_householder_qr(X[rows], y[rows]), expected, X)
        for rows in permutations
    ]
    rms_qr_error = np.sqrt(np.mean(np.square(qr_errors), axis=0))
    actual = compute_errors(read_moments(state), expected, X)
    np.testing.assert_array_less(
        actual, np.maximum(10 * rms_qr_error, oracle.TOLERANCE[X.dtype.name])
    )


def assert_batch_as_accurate_as_qr(moments, X, y):
    """Checks every model of a batch that is too large for the 60-digit oracle.

    The reference is QR in float64. QR's own error is its largest deviation from that over the
    batch, when it factors the rows in reverse order and in the data's dtype.
    """
    expected = fit_batch_by_householder_qr(X.astype(float), y.astype(float))
    qr_errors = compute_errors(fit_batch_by_householder_qr(X[:, ::-1], y[:, ::-1]), expected, X)
    bounds = np.maximum(10 * qr_errors.max(axis=1), oracle.TOLERANCE[X.dtype.name])
    np.testing.assert_array_less(compute_errors(moments, expected, X).max(axis=1), bounds)
