"""The textbook formulas in 60-digit arithmetic. Shares no code or method with conjax."""

import itertools
from types import SimpleNamespace

import mpmath
import numpy as np
import scipy.linalg
from statsmodels.tsa.arima_process import arma_acf

mpmath.mp.dps = 60
TOLERANCE = {"float64": 1e-11, "float32": 2e-5}


def convert_to_mpmath(array):
    return mpmath.matrix(np.asarray(array, float).tolist())


def convert_to_numpy(matrix):
    return np.array(matrix.tolist(), float)


def compute_log_determinant(matrix):
    return mpmath.log(mpmath.det(matrix))


def compute_posterior(prior, *datasets):
    """From (mean, precision, a, b) and (X, y) or (X, y, V), with V the noise covariance.

    The result has the moments and the evidence only where they exist. `unnormalised_log_evidence`
    omits the prior's normalising constant.
    """
    mean0, precision0, a0, b0 = prior
    p = len(mean0)
    mean0 = convert_to_mpmath(mean0)
    precision0 = convert_to_mpmath(
        precision0 if np.ndim(precision0) == 2 else np.eye(p) * precision0
    )
    a0, b0 = mpmath.mpf(a0), mpmath.mpf(b0)
    precision = precision0
    information = precision0 * mean0
    sum_of_squares = (mean0.T * information)[0]
    n = 0
    log_det_P = 0
    for X, y, *V in datasets:
        columns = [list(map(mpmath.mpf, column)) for column in np.c_[X, y].astype(float).T.tolist()]
        weighted = columns
        if V:
            P = convert_to_mpmath(V[0]) ** -1
            weighted = [list(P * mpmath.matrix(column)) for column in columns]
            log_det_P += compute_log_determinant(P)
        gram = mpmath.zeros(p + 1)
        for i, j in itertools.combinations_with_replacement(range(p + 1), 2):
            gram[i, j] = gram[j, i] = mpmath.fdot(columns[i], weighted[j])
        precision = precision + gram[:p, :p]
        information = information + gram[:p, p]
        sum_of_squares += gram[p, p]
        n += len(X)
    inverse = precision**-1
    mean = inverse * information
    a = a0 + mpmath.mpf(n) / 2
    b = b0 + (sum_of_squares - (mean.T * information)[0]) / 2
    result = SimpleNamespace(
        mean=convert_to_numpy(mean)[:, 0],
        precision=convert_to_numpy(precision),
        a=float(a),
        b=float(b),
    )
    if a > 1:
        result.covariance = convert_to_numpy(inverse * b / (a - 1))
        result.std = np.sqrt(np.abs(np.diag(result.covariance)))
    if a > 0 and b > 0:
        unnormalised = (
            log_det_P - n * mpmath.log(2 * mpmath.pi) - compute_log_determinant(precision)
        ) / 2
        unnormalised += mpmath.loggamma(a) - a * mpmath.log(b)
        result.unnormalised_log_evidence = float(unnormalised)
        if a0 > 0 and b0 > 0 and mpmath.det(precision0) > 0:
            normaliser = compute_log_determinant(precision0) / 2 + a0 * mpmath.log(b0)
            result.log_evidence = float(unnormalised + normaliser - mpmath.loggamma(a0))
    return result


def build_flat_prior(p):
    return np.zeros(p), 0.0, -p / 2, 0.0


def compute_ar_correlation(coefficients, n):
    lags = arma_acf(np.r_[1, -np.asarray(coefficients, float)], [1], lags=n + len(coefficients))
    return scipy.linalg.toeplitz(lags[:n])


def assert_close(actual, expected, dtype="float64", tolerance_factor=1):
    """Compares at the documented tolerance of `dtype`, relative to the largest expected entry."""
    expected = np.asarray(expected, float)
    assert np.shape(actual) == expected.shape
    assert np.all(np.isfinite(expected))
    absolute_tolerance = tolerance_factor * TOLERANCE[dtype] * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=absolute_tolerance)


def assert_each_close(actual, expected, dtype="float64"):
    """`assert_close` for each model on the first axis, relative to that model's largest entry."""
    expected = np.asarray(expected, float)
    assert np.shape(actual) == expected.shape
    scales = np.abs(expected).max(axis=tuple(range(1, expected.ndim)), keepdims=True)
    assert_close(np.asarray(actual) / scales, expected / scales, dtype)


def assert_posterior_close(state, expected, dtype="float64", evidence="log_evidence"):
    for field in ("mean", "precision", "a", "b", evidence):
        if field is not None:
            assert_close(getattr(state, field), getattr(expected, field), dtype)
