import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import conjax as cx
from tests import oracle, problems
from tests.oracle import assert_close

X, y = problems.draw_gaussian_data(np.random.default_rng(0), 30, 3)


@pytest.mark.parametrize("a, b", [(1, 1), (40, 0.1), (1e7, 2e7)])
def test_compare_evidence_equals_the_difference_of_exact_evidences(dtype, a, b):
    priors = (np.zeros(3), 0.5, 2, 3), (np.ones(2), 2.0, a, b)
    weights = np.linspace(0.5, 2, 30)
    states = (
        cx.update(cx.NormalGamma(*priors[0]), X, y, weights),
        cx.update(cx.NormalGamma(*priors[1]), X[:, :2], y),
    )
    expected = (
        oracle.compute_posterior(priors[0], (X, y, np.diag(1 / weights))).log_evidence
        - oracle.compute_posterior(priors[1], (X[:, :2], y)).log_evidence
    )
    assert_close(cx.compare_evidence(*states), expected, dtype)
    assert_close(cx.compare_evidence(*states[::-1]), -expected, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("data_dtype", ["float64", "float32"])
def test_compare_evidence_is_accurate_for_twenty_million_rows_in_float32(float32, data_dtype):
    rng = np.random.default_rng(0)
    gram = np.zeros((4, 4))
    n = 2 * 10**7
    states = [cx.NormalGamma(np.zeros(p), 1, 1, 1) for p in (3, 2)]
    for _ in range(20):
        rows = rng.normal(size=(n // 20, 4))
        rows[:, 3] = rows[:, 0] + 100 * rows[:, 3]
        rows = rows.astype(data_dtype)
        gram += rows.T.astype(float) @ rows
        states = [
            cx.update(state, rows[:, : state.num_coefficients], rows[:, 3]) for state in states
        ]

    def compute_evidence(p):
        precision = gram[:p, :p] + np.eye(p)
        b = 1 + (gram[3, 3] - gram[3, :p] @ np.linalg.solve(precision, gram[:p, 3])) / 2
        return -np.linalg.slogdet(precision)[1] / 2 - (1 + n / 2) * np.log(b)

    actual = cx.compare_evidence(*states)
    assert actual.dtype == np.float32
    assert_allclose(actual, compute_evidence(3) - compute_evidence(2), atol=1e-4)


@pytest.mark.slow
def test_compare_evidence_broadcasts_and_differentiates():
    Y = np.column_stack([y, y[::-1]])

    def compare_models(precisions, subtract):
        fit = jax.vmap(
            lambda precision: cx.update(cx.NormalGamma([0, 0, 0], precision, 1, 1), X, Y)
        )
        baseline = cx.update(cx.NormalGamma([0], precisions[0], 2, 2), X[:, :1], Y)
        return subtract(fit(precisions), baseline)

    precisions = np.array([0.5, 1, 4])
    actual, expected = (
        jax.jit(
            lambda x, subtract=subtract: jax.jvp(lambda x: compare_models(x, subtract), (x,), (x,))
        )(precisions)
        for subtract in (cx.compare_evidence, lambda p, q: p.log_evidence - q.log_evidence[None])
    )
    assert_close(actual, expected)


def test_states_that_are_not_comparable_give_nan():
    flat = cx.update(cx.flat_prior(3), X, y)
    proper = cx.update(cx.NormalGamma(np.zeros(3), 1, 1, 1), X, y)
    assert np.isnan(cx.compare_evidence(flat, cx.update(cx.flat_prior(2), X[:, :2], y)))
    assert np.isnan(cx.compare_evidence(flat, proper))
    assert np.isnan(cx.compare_evidence(proper, cx.update(proper, X, y)))
    assert abs(cx.compare_evidence(flat, flat)) < 1e-14
    with pytest.raises(ValueError, match="same y"):
        cx.compare_evidence(proper, proper.broadcast(2))


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_g_prior_ignores_collinear_columns(dtype, is_traced):
    x = np.arange(1.0, 7)
    response = np.array([1.0, 3, 2, 5, 4, 7])

    def fit(design):
        return cx.update(cx.g_prior(design, 6.0, intercept=True), design, response)

    fit = jax.jit(fit) if is_traced else fit
    r_squared = np.corrcoef(x, response)[0, 1] ** 2
    expected = 2 * np.log(7) - 2.5 * np.log1p(6 * (1 - r_squared))
    assert_allclose(expected, 1.8765, atol=1e-4)
    for columns in ([x, 2 * x], [0 * x + 0.1, x], [1e12 * x, 3e11 * (x + 1)]):
        state = fit(np.column_stack([np.ones(6), *columns]))
        assert_close(cx.compare_evidence(state, fit(np.ones((6, 1)))), expected, dtype)
