"""`estimate_ar` against its equations in dense form, and in simulation."""

import jax
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import conjax as cx
from tests import oracle
from tests.derivatives import assert_derivatives_match_differences

ROW_COUNT = 150
RESPONSE_COUNT = 10_000
INDICES = np.arange(ROW_COUNT)
DRIFT = np.cos(np.pi * np.outer(INDICES + 0.5, np.arange(8)) / ROW_COUNT)
X = np.column_stack([INDICES // 10 % 2, INDICES // 25 % 2]).astype(float)
MASK = (np.random.default_rng(0).random(ROW_COUNT) > 0.1) & (INDICES < 145)


def simulate_responses(phi, count=RESPONSE_COUNT):
    innovations = np.random.default_rng(1).normal(size=(200 + ROW_COUNT, count))
    return 3 * X[:, :1] + lfilter([1], np.r_[1, -np.array(phi)], innovations, axis=0)[200:]


def solve_dense_equations(design, y, mask, order):
    """The moment estimate for order 1 or 2, with the published sampling bias subtracted."""
    times = np.flatnonzero(mask)
    projector = np.eye(len(times)) - design[mask] @ np.linalg.pinv(design[mask])
    residuals = projector @ y[mask]
    pairs = [abs(times[:, None] - times[None]) == lag for lag in range(1, order + 1)]

    def compute_ratios(moments):
        return np.array([np.sum(A * moments) / (A.sum(1) @ np.diag(moments)) for A in pairs])

    def compute_errors(phi):
        V = oracle.compute_ar_correlation(phi, len(y))[np.ix_(mask, mask)]
        observed = compute_ratios(np.outer(residuals, residuals))
        return compute_ratios(projector @ V @ projector) - observed

    phi = scipy.optimize.root(compute_errors, np.full(order, 0.2), method="lm", tol=1e-14).x
    bias = -2 * phi if order == 1 else -np.array([phi[0], 1 + 3 * phi[1]])
    return phi - bias / (pairs[0].sum() / 2)


@pytest.mark.slow_cases("*-2")
@pytest.mark.parametrize(
    ("dtype", "order"), [("float64", 1), ("float32", 1), ("float64", 2)], indirect=["dtype"]
)
def test_estimates_are_unbiased_and_solve_the_moment_equations(dtype, order):
    phi = [[0.6], [0.5, -0.3]][order - 1]
    Y = np.where(MASK[:, None], simulate_responses(phi), np.nan).astype(dtype)
    Y[:, -1] = 7
    Y[INDICES[MASK][5], -2] = np.nan
    Y[:, -3] = Y[:, 0] * 1e-25
    Y[:, -4] = np.exp(INDICES / 5)
    # The second column of the nuisance repeats the first.
    nuisance = np.column_stack([DRIFT[:, 0], DRIFT]).astype(dtype)
    actual = np.asarray(cx.estimate_ar(X.astype(dtype), Y, order, MASK, nuisance=nuisance))
    assert actual.shape == (RESPONSE_COUNT, order) and actual.dtype == dtype
    # Four standard errors. The autocorrelation of the residuals is too low by about 0.12.
    assert_allclose(actual[:-4].mean(axis=0), phi, atol=0.004)
    for index in range(3):
        expected = solve_dense_equations(np.c_[X, DRIFT], Y[:, index], MASK, order)
        # For order 2, the bias is subtracted from the partial autocorrelations: O(1/n²) apart.
        assert_allclose(actual[index], expected, atol=[oracle.TOLERANCE[dtype], 1e-4][order - 1])
    assert_array_equal(actual[-1], 0)
    assert np.isnan(actual[-2]).all()
    oracle.assert_close(actual[-3], actual[0], dtype)
    cx.AR(np.delete(actual, -2, axis=0))


@pytest.mark.slow
def test_estimates_of_order_three_are_unbiased():
    phi = [0.4, -0.2, 0.3]
    actual = cx.estimate_ar(np.c_[X, DRIFT[:, :3]], simulate_responses(phi), 3)
    assert_allclose(np.mean(actual, axis=0), phi, atol=0.004)


@pytest.mark.slow
def test_each_response_may_have_its_own_mask():
    Y = simulate_responses([0.4], 6)
    lengths = np.array([150, 90, 40, 3, 1, 0])
    masks = MASK[:, None] & (INDICES[:, None] < lengths[None])
    design = np.c_[X, DRIFT[:, 0]]
    actual = cx.estimate_ar(design, np.where(masks, Y, np.nan), mask=masks)
    for index, n in enumerate(lengths[:3]):
        expected = solve_dense_equations(design[:n], Y[:n, index], MASK[:n], 1)
        oracle.assert_close(actual[index], expected)
    assert_array_equal(actual[4:], 0)
    assert abs(actual[3]) < 1


@pytest.mark.slow
def test_float64_input_is_projected_before_rounding(float32):
    y = simulate_responses([0.4], 1)[:, 0]
    actual = cx.estimate_ar(np.c_[X, DRIFT], y + 1e9)
    assert actual.dtype == np.float32
    expected = solve_dense_equations(np.c_[X, DRIFT], y, INDICES >= 0, 1)
    oracle.assert_close(actual, expected, "float32")


@pytest.mark.slow
def test_gradient_matches_differences_beside_a_nan_response():
    Y = simulate_responses([0.4], 2)[:30]
    Y[3, 1] = np.nan

    def estimate_first(design, offset):
        return cx.estimate_ar(design, Y + offset[:, None], mask=MASK[:30])[0, 0]

    point = np.c_[X[:30, 0], DRIFT[:30, 0]], np.zeros(30)
    assert_derivatives_match_differences(estimate_first, point, second_order=False)


def test_invalid_arguments_are_named():
    y = np.zeros(ROW_COUNT)
    with pytest.raises(ValueError, match="order must be an integer"):
        cx.estimate_ar(X, y, 0)
    with pytest.raises(ValueError, match="mask must have one entry for each row"):
        cx.estimate_ar(X, y, mask=np.ones((ROW_COUNT, 2), bool))
    assert jax.eval_shape(lambda: cx.estimate_ar(X[:0], y[:0], 2)).shape == (2,)
