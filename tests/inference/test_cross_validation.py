import jax
import jax.numpy as jnp
import numpy as np
import pytest

import conjax as cx
from tests import oracle, problems
from tests.derivatives import assert_derivatives_match_differences
from tests.oracle import assert_close
from tests.precisions import ROW_COUNT, build_precision


def compute_loo_by_refitting(hyperparameters, X, y, V, mask):
    def compute_evidence(kept):
        return oracle.compute_posterior(
            hyperparameters, (X[kept], y[kept], V[kept][:, kept])
        ).unnormalised_log_evidence

    return np.array(
        [
            compute_evidence(mask) - compute_evidence(mask & (np.arange(len(y)) != i))
            for i in range(len(y))
        ]
    )


@pytest.mark.slow_cases(
    "float32-none",
    "float64-weights",
    "float32-precision",
    "float64-covariance",
    "float32-user",
    "float32-AR3",
    "float32-covariance",
    "float64-user",
)
@pytest.mark.parametrize("name", ["none", "weights", "precision", "covariance", "user", "AR3"])
def test_loo_equals_refits(dtype, name):
    rng = np.random.default_rng(0)
    hyperparameters = problems.draw_prior(rng, 2)
    X, y = problems.draw_gaussian_data(rng, ROW_COUNT, 2)
    P, V = build_precision(name)
    prior = cx.NormalGamma(*hyperparameters)
    mask = np.arange(ROW_COUNT) % 3 != 1
    actual = cx.loo(prior, X, np.where(mask, y, np.nan), P, mask)
    assert_close(actual, compute_loo_by_refitting(hyperparameters, X, y, V, mask), dtype)
    if name in ("none", "AR3"):
        assert_close(
            cx.loo(prior, X, y, P),
            compute_loo_by_refitting(hyperparameters, X, y, V, np.ones(ROW_COUNT, bool)),
            dtype,
        )


@pytest.mark.slow_cases("float64-AR1", "float32-none")
@pytest.mark.parametrize("name", ["none", "AR1"])
def test_loo_equals_refits_for_an_outlier_and_for_leverage_near_1(dtype, name):
    X, y = problems.draw_gaussian_data(np.random.default_rng(1), ROW_COUNT, 2)
    P, V = build_precision(name)
    leveraged = X.copy()
    Y = np.c_[y, y]
    leveraged[2, 0], Y[5, 1] = 1e5, 1e6
    actual = jax.vmap(lambda X: cx.loo(cx.flat_prior(2), X, Y, P))(np.stack([X, leveraged]))
    for model, design, response, row in [(0, X, 1, 5), (1, leveraged, 0, 2)]:
        expected = compute_loo_by_refitting(
            oracle.build_flat_prior(2), design, Y[:, response], V, np.ones(ROW_COUNT, bool)
        )
        assert_close(actual[model, row, response], expected[row], dtype)


def test_loo_is_nan_for_a_row_that_alone_identifies_a_coefficient(dtype):
    X, y = np.c_[np.ones(8), np.arange(8) == 3], np.random.default_rng(2).normal(size=8)
    np.testing.assert_array_equal(np.isnan(cx.loo(cx.flat_prior(2), X, y)), np.arange(8) == 3)


def test_loo_gradient_at_leverage_near_1(float32):
    X, y = np.c_[np.ones(8), np.arange(8) == 3], np.random.default_rng(2).normal(size=8)

    def compute_score(log_scale):
        return cx.loo(cx.NormalGamma(jnp.zeros(2), jnp.exp(log_scale), 1, 1), X, y).sum()

    # Only row 3's density depends on this vague prior, as the square root of its precision.
    np.testing.assert_allclose(jax.jit(jax.grad(compute_score))(np.log(1e-8)), 0.5, rtol=1e-4)


@pytest.mark.slow_cases("float64")
def test_log_predictive_is_accurate_after_very_many_rows(dtype):
    rng = np.random.default_rng(3)
    hyperparameters = np.array([1.0, -2]), 2.0**26, 2.0**25, 2.0**25
    X, y = problems.draw_gaussian_data(rng, ROW_COUNT, 2)
    P, V = build_precision("AR1")
    state = cx.NormalGamma(*hyperparameters)
    assert_close(
        cx.log_predictive(state, X, y, P),
        oracle.compute_posterior(hyperparameters, (X, y, V)).log_evidence,
        dtype,
    )
    state = cx.update(state, *problems.draw_gaussian_data(rng, 100_000, 2))
    assert_close(
        cx.log_predictive(state, X[:1], y[:1], 3), cx.predict(state, X[0], 3).log_prob(y[0]), dtype
    )


@pytest.mark.slow_cases("float32")
def test_cv_log_evidence_equals_refits(dtype):
    def compute_flat_evidence(folds):
        return oracle.compute_posterior(
            oracle.build_flat_prior(3), *folds
        ).unnormalised_log_evidence

    rng = np.random.default_rng(4)
    Xs = rng.normal(size=(4, 6, 3))
    Ys = rng.normal(size=(4, 6, 2))
    masks = rng.uniform(size=(4, 6)) < 0.7
    statistics = jax.vmap(lambda X, Y, mask: cx.compress(X, Y, cx.AR(0.4), mask))(Xs, Ys, masks)
    V = oracle.compute_ar_correlation([0.4], 6)
    expected = []
    for j in range(2):
        folds = [
            (X[kept], Y[kept, j], V[kept][:, kept])
            for X, Y, kept in zip(Xs, Ys, masks, strict=True)
        ]
        full = compute_flat_evidence(folds)
        expected.append(
            sum(full - compute_flat_evidence(folds[:i] + folds[i + 1 :]) for i in range(4))
        )
    oracle.assert_each_close(cx.cv_log_evidence(cx.flat_prior(3), statistics), expected, dtype)
    batched = np.asarray(cx.cv_log_evidence(cx.flat_prior(3), statistics[:, None]))
    oracle.assert_each_close(batched.squeeze(0), expected, dtype)
    with pytest.raises(ValueError, match="leading axis"):
        cx.cv_log_evidence(cx.flat_prior(3), statistics[0])


@pytest.mark.slow
@pytest.mark.parametrize("score", ["loo", "cv"])
def test_derivatives_match_finite_differences(second_order, score):
    def compute_score(X, y, phi, scale):
        prior = cx.NormalGamma(jnp.zeros(2), scale, 2, 1)
        mask = np.arange(8) != 2
        if score == "loo":
            return cx.loo(prior, X, y, cx.AR(phi), mask).sum()
        return cx.cv_log_evidence(prior, jax.vmap(cx.compress)(X.reshape(4, 2, 2), y.reshape(4, 2)))

    point = *problems.draw_gaussian_data(np.random.default_rng(5), 8, 2), np.array([0.3, 0.2]), 1.5
    assert_derivatives_match_differences(compute_score, point, second_order=second_order)
