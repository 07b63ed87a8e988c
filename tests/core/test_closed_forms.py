"""Small inputs with closed-form answers, each a class of bug seen in other libraries."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import conjax as cx
from tests import oracle
from tests.oracle import assert_close
from tests.problems import UNIT_PRIOR
from tests.problems import X_SMALL as X
from tests.problems import Y_SMALL as y

pytestmark = pytest.mark.optimised


@pytest.fixture
def prior(dtype):
    return cx.NormalGamma(*UNIT_PRIOR)


def assert_is_small_posterior(state, dtype):
    assert_close(state.mean, [4 / 5, 19 / 15], dtype)
    assert_close(state.precision, [[4, 3], [3, 6]], dtype)
    assert state.a == 2.5
    assert_close(state.b, 71 / 30, dtype)
    assert_close(state.log_evidence, -5.979864068140, dtype)
    assert state.mean.dtype == dtype


def test_row_by_row_updates_in_any_order_equal_one_update(prior, dtype):
    assert_is_small_posterior(cx.update(prior, X, y), dtype)
    for order in itertools.permutations(range(3)):
        state = prior
        for i in order:
            state = cx.update(state, X[[i]], y[[i]])
        assert_is_small_posterior(state, dtype)


def test_posterior_and_gradient_with_fewer_rows_than_coefficients(prior, dtype):
    row = jnp.ones((1, 2))
    response = jnp.array([3.0])
    state = cx.update(prior, row, response)
    assert_close(state.mean, [1, 1], dtype)
    assert_close(state.b, 2.5, dtype)
    for fit_model in (cx.update, lambda prior, X, y: cx.condition(prior, cx.compress(X, y))):
        gradient = jax.jit(
            jax.grad(lambda X, y, fit_model=fit_model: fit_model(prior, X, y).log_evidence, (0, 1))
        )
        X_gradient, y_gradient = gradient(row, response)
        assert_close(y_gradient, [-0.6], dtype)
        assert_close(X_gradient, [[4 / 15, 4 / 15]], dtype)


def test_precision_is_not_covariance(dtype):
    state = cx.update(cx.NormalGamma([0], [[4]], 1, 1), [[1]], [5])
    assert_close(state.mean, [1], dtype)
    assert_close(state.b, 11, dtype)


@pytest.mark.parametrize("P", [[1, 4, 9], np.diag([1, 4, 9])])
def test_weights_enter_the_evidence(prior, dtype, P):
    state = cx.update(prior, X, y, P)
    assert_close(state.b, 364 / 131, dtype)
    assert_close(state.log_evidence, -5.672863282603, dtype)


def test_dense_precision_gives_the_known_posterior(prior, dtype):
    state = cx.update(prior, X, y, [[2, -1, 0], [-1, 2, -1], [0, -1, 2]])
    assert_close(state.mean, [13 / 17, 23 / 17], dtype)
    assert_close(state.b, 45 / 17, dtype)
    assert_close(state.log_evidence, -5.629215084895, dtype)


def test_weights_are_not_counts(prior, dtype):
    weighted, twice = cx.update(prior, X, y, 2), cx.update(cx.update(prior, X, y), X, y)
    assert_close(weighted.mean, twice.mean, dtype)
    assert_close(weighted.b, twice.b, dtype)
    assert (weighted.a, twice.a) == (2.5, 4)


@pytest.mark.parametrize("extra", [100.0, np.nan])
@pytest.mark.parametrize("form", [np.asarray, np.diag])
def test_zero_weight_masks_its_row(prior, dtype, extra, form):
    state = cx.update(prior, np.r_[X, [[1, 7]]], np.r_[y, extra], form([1, 1, 1, 0]))
    assert_is_small_posterior(state, dtype)


def test_indefinite_precision_with_a_positive_diagonal_is_rejected(dtype):
    arguments = cx.NormalGamma([0], 1, 1, 1), jnp.ones((2, 1)), jnp.array([1.0, -1])
    P = jnp.array([[1.0, 2], [2, 1]])
    with pytest.raises(ValueError, match="positive definite"):
        cx.update(*arguments, P)
    state = jax.jit(cx.update)(*arguments, P)
    assert np.isnan([state.mean[0], state.b, state.log_evidence]).all()


def test_a_rank_deficient_group_has_the_known_posterior(prior, dtype):
    Xs, ys = np.stack([X, [[1, 5]] * 3]), np.stack([y, [2, 2, 2]])
    states = jax.vmap(cx.update, (None, 0, 0))(prior, Xs, ys)
    assert_is_small_posterior(states[0], dtype)
    assert_close(states.mean[1], [6 / 79, 30 / 79], dtype)
    assert_close(states.b[1], 85 / 79, dtype)


@pytest.mark.parametrize("n", [0, 3, 30])
def test_an_update_without_observed_rows_changes_nothing(prior, n):
    for before in (prior, cx.update(prior, X, y)):
        mask = np.zeros(n, bool) if n else None
        after = cx.update(before, np.full((n, 2), np.nan), np.full(n, np.nan), mask=mask)
        jax.tree.map(np.testing.assert_array_equal, after, before)
    assert prior.log_evidence == 0


def test_a_masked_nan_stays_out_of_the_gradient(prior, dtype):
    def compute_evidence(X, y):
        return cx.update(prior, X, y, mask=np.arange(4) < 3).log_evidence

    X_gradient, y_gradient = jax.jit(jax.grad(compute_evidence, (0, 1)))(
        np.r_[X, [[np.nan] * 2]], np.r_[y, np.nan]
    )
    assert_close(y_gradient, [-15 / 71, 5 / 71, -50 / 71, 0], dtype)
    np.testing.assert_array_equal(X_gradient[3], 0)


def test_b_has_no_cancellation_error(float32):
    state = cx.update(cx.NormalGamma([10000.0], 1, 1, 1), np.ones((3, 1)), [9999, 10000, 10001])
    assert_close(state.b, 2, "float32")


def test_precision_stays_positive_definite_over_a_stream(float32):
    design = np.tile([[1.0, 1, 0], [1, 0, 1]], (10_000, 1))
    state, _ = jax.lax.scan(
        lambda state, row: (cx.update(state, row, jnp.ones(1)), None),
        cx.NormalGamma(jnp.zeros(3), 1, 1, 1),
        jnp.asarray(design[:, None]),
    )
    np.testing.assert_allclose(state.mean, np.array([2, 1, 1]) * 10_000 / 30_001, rtol=1e-4)
    expected = oracle.compute_posterior((np.zeros(3), 1, 1, 1), (design, np.ones(len(design))))
    np.testing.assert_allclose(state.std, expected.std, rtol=1e-4)
