import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st

import conjax as cx
from tests import oracle, problems
from tests.oracle import assert_close, assert_posterior_close


def draw_uneven_datasets(rng, p):
    """Data sets with a form of P each, and the same with covariances for the oracle."""
    weights = rng.uniform(0.5, 2, 7)
    V = problems.draw_positive_definite(rng, 5)
    P = problems.draw_positive_definite(rng, 6)
    forms = [
        (9, None, np.eye(9)),
        (2, 3.0, np.eye(2) / 3),
        (7, weights, np.diag(1 / weights)),
        (5, cx.Covariance(V), V),
        (6, P, np.linalg.inv(P)),
        (8, cx.AR([0.5, -0.3]), oracle.compute_ar_correlation([0.5, -0.3], 8)),
    ]
    data = [problems.draw_gaussian_data(rng, n, p) for n, _, _ in forms]
    return ([(*Xy, form[index]) for Xy, form in zip(data, forms, strict=True)] for index in (1, 2))


@pytest.mark.slow_cases("float32-3", "*-14")
@pytest.mark.parametrize("p", [3, 14])
def test_every_way_to_combine_data_sets_agrees_with_the_oracle(dtype, p):
    rng = np.random.default_rng(0)
    hyperparameters = problems.draw_prior(rng, p)
    datasets, with_covariances = draw_uneven_datasets(rng, p)
    prior = cx.NormalGamma(*hyperparameters)
    expected = oracle.compute_posterior(hyperparameters, *with_covariances)
    statistics = [cx.compress(*dataset) for dataset in datasets]
    stacked = cx.stack(datasets)
    states = [
        functools.reduce(lambda state, data: cx.update(state, *data), datasets[::-1], prior),
        cx.scan(prior, *stacked),
        cx.scan(prior, *stacked, history=True)[-1],
        cx.condition(prior, cx.merge(*statistics)),
        cx.condition(prior, cx.merge(jax.vmap(cx.compress)(*stacked), axis=0)),
        cx.combine(prior, *(cx.condition(prior, part) for part in statistics)),
    ]
    for state in states:
        assert_posterior_close(state, expected, dtype)
        assert_close(state.covariance, expected.covariance, dtype)
        assert_close(state.std, expected.std, dtype)
        assert state.ok
        chex.assert_trees_all_equal_shapes_and_dtypes(state, prior)


def test_history_holds_every_posterior():
    rng = np.random.default_rng(1)
    hyperparameters = problems.draw_prior(rng, 3)
    Xs, ys = problems.draw_gaussian_data(rng, 6, 3, (4,))
    states = cx.scan(cx.NormalGamma(*hyperparameters), Xs, ys, history=True)
    assert states.batch_shape == (4,)
    for count, state in enumerate(states, 1):
        assert_posterior_close(
            state,
            oracle.compute_posterior(hyperparameters, *zip(Xs[:count], ys[:count], strict=True)),
        )


def test_map_estimates_are_the_modes():
    rng = np.random.default_rng(2)
    mean, precision, a, b = problems.draw_prior(rng, 3)
    X, y = problems.draw_gaussian_data(rng, 12, 3)
    state = cx.update(cx.NormalGamma(mean, precision, a, b), X, y)
    beta, tau = cx.map_estimate(state)
    e, d = y - X @ beta, beta - mean
    assert_close(tau, (2 * a + 12 - 2) / (2 * b + e @ e + d @ precision @ d))

    def compute_log_joint(beta, tau):
        squares = jnp.sum((y - X @ beta) ** 2) + (beta - mean) @ precision @ (beta - mean)
        return (a - 1 + 15 / 2) * jnp.log(tau) - tau * (b + squares / 2)

    for gradient in jax.grad(compute_log_joint, (0, 1))(*cx.map_estimate(state, joint=True)):
        np.testing.assert_allclose(gradient, 0, atol=1e-12)
    assert cx.map_estimate(cx.NormalGamma([0.0], 1, 0.5, 0))[1] == 0


def test_flat_prior_is_generalised_least_squares(dtype):
    rng = np.random.default_rng(3)
    X, y = problems.draw_gaussian_data(rng, 20, 4)
    V = problems.draw_positive_definite(rng, 20)
    state = cx.update(cx.flat_prior(4), X, y, cx.Covariance(V))
    fit = sm.GLS(y, X, V).fit()
    assert_close(state.mean, fit.params, dtype)
    assert_close(state.b / state.a, fit.scale, dtype)
    assert np.isnan(state.log_evidence)
    expected = oracle.compute_posterior(oracle.build_flat_prior(4), (X, y, V))
    assert_close(state.restricted_log_evidence, expected.unnormalised_log_evidence, dtype)


@pytest.mark.parametrize("rotate", [False, True])
def test_a_semidefinite_prior_matches_the_oracle(dtype, rotate):
    rng = np.random.default_rng(4)
    X, y = problems.draw_gaussian_data(rng, 12, 4)
    differences = np.diff(np.diag([1.0, 2, 4, 8]), axis=0) if rotate else np.diag([0.0, 2, 3, 0])
    precision = differences.T @ differences
    hyperparameters = rng.normal(size=4), precision, 1.0, 1.0
    prior = cx.NormalGamma(*hyperparameters)
    assert np.isnan(prior.mean).all() and not prior.ok
    state, expected = cx.update(prior, X, y), oracle.compute_posterior(hyperparameters, (X, y))
    assert_posterior_close(state, expected, dtype, evidence=None)
    assert np.isnan(state.log_evidence)
    eigenvalues = np.linalg.eigvalsh(precision)
    flat_count = np.sum(eigenvalues <= 1e-9)
    normaliser = np.log(eigenvalues[flat_count:]).sum() / 2 - math.lgamma(1 + flat_count / 2)
    assert_close(
        state.restricted_log_evidence, expected.unnormalised_log_evidence + normaliser, dtype
    )


def test_combine_identifies_coefficients_that_no_part_identifies():
    Xs, ys = problems.draw_gaussian_data(np.random.default_rng(5), 2, 3, (4,))
    prior = cx.flat_prior(3)
    state = cx.combine(prior, *jax.vmap(cx.update, (None, 0, 0))(prior, Xs, ys))
    assert_posterior_close(
        state,
        oracle.compute_posterior(oracle.build_flat_prior(3), *zip(Xs, ys, strict=True)),
        evidence=None,
    )


def test_as_prior_resets_the_evidence(dtype):
    rng = np.random.default_rng(6)
    first, second = problems.draw_gaussian_data(rng, 9, 3), problems.draw_gaussian_data(rng, 7, 3)
    before = oracle.compute_posterior(oracle.build_flat_prior(3), first)
    prior = cx.update(cx.flat_prior(3), *first).as_prior()
    assert prior.log_evidence == 0
    expected = oracle.compute_posterior((before.mean, before.precision, before.a, before.b), second)
    assert_posterior_close(cx.update(prior, *second), expected, dtype)


@pytest.mark.parametrize(("a", "b"), [(2.0**30, 2.0**30), (1, 2.0**-125)])
def test_evidence_under_an_extreme_prior_matches_the_oracle(dtype, a, b):
    hyperparameters = np.zeros(2), 1.0, a, b
    data = problems.X_SMALL, 4 * problems.Y_SMALL
    state = cx.update(cx.NormalGamma(*hyperparameters), *data)
    assert_close(
        state.log_evidence, oracle.compute_posterior(hyperparameters, data).log_evidence, dtype
    )


@pytest.mark.slow_cases("float32-2-*", "float64-15-3", "float32-15-1")
@pytest.mark.parametrize("k", [1, 3, 40])
@pytest.mark.parametrize("n", [2, 15])
def test_many_responses_equal_separate_fits(dtype, n, k):
    rng = np.random.default_rng(7)
    hyperparameters = problems.draw_prior(rng, 3)
    X = rng.normal(size=(n, 3))
    Y = rng.normal(size=(n, k))
    prior = cx.NormalGamma(*hyperparameters)
    weights = rng.uniform(0.5, 2, n)
    state = cx.update(prior, X, Y, weights)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, prior.broadcast(k))
    vmapped = jax.vmap(lambda y: cx.update(prior, X, y, weights), 1)(Y)
    assert state.precision.shape == (3, 3) and state.covariance.shape == (k, 3, 3)
    fields = {
        name: np.asarray(getattr(state, name))
        for name in ("mean", "b", "std", "covariance", "log_evidence")
    }
    roots = np.sqrt(weights)
    for j in range(k):
        expected = oracle.compute_posterior(hyperparameters, (X * roots[:, None], Y[:, j] * roots))
        expected.log_evidence += np.log(roots).sum()
        assert_posterior_close(vmapped[j], expected, dtype)
        assert_close(state.precision, expected.precision, dtype)
        for name, values in fields.items():
            assert_close(values[j], getattr(expected, name), dtype)


@pytest.mark.parametrize("redundant", [False, True])
def test_nuisance_is_integrated_out(dtype, redundant):
    rng = np.random.default_rng(8)
    Xs, ys = problems.draw_gaussian_data(rng, 8, 2, (2,))
    Zs = rng.normal(size=(2, 8, 2))
    V = oracle.compute_ar_correlation([0.6], 8)
    given = (
        np.concatenate([Zs, 0 * Zs[..., :1], Zs[..., :1] + Zs[..., 1:]], -1) if redundant else Zs
    )
    state = cx.scan(cx.NormalGamma(np.zeros(2), 1, 3, 2), Xs, ys, cx.AR(0.6), nuisance=given)
    zeros = np.zeros((8, 2))
    joint = [(np.c_[Xs[0], Zs[0], zeros], ys[0], V), (np.c_[Xs[1], zeros, Zs[1]], ys[1], V)]
    expected = oracle.compute_posterior(
        (np.zeros(6), np.diag([1, 1, 0, 0, 0, 0]), 3 - 2, 2), *joint
    )
    assert_close(state.mean, expected.mean[:2], dtype)
    assert_close(state.covariance, expected.covariance[:2, :2], dtype)
    normalisers = 2 * np.log(2 * np.pi) + 3 * np.log(2) - np.log(2)
    assert_close(state.log_evidence, expected.unnormalised_log_evidence + normalisers, dtype)


@given(st.integers(0, 10**6), st.lists(st.integers(0, 24), max_size=4))
def test_order_and_chunking_do_not_matter(seed, split_indices):
    rng = np.random.default_rng(seed)
    prior = cx.NormalGamma(*problems.draw_prior(rng, 3))
    X, y = problems.draw_gaussian_data(rng, 24, 3)
    masks = [
        np.isin(np.arange(24), rows)
        for rows in np.split(rng.permutation(24), sorted(split_indices))
    ]
    expected = cx.update(prior, X, y)
    state = prior
    for mask in masks:
        state = cx.update(state, X, y, mask=mask)
    assert_posterior_close(state, expected)
    assert_posterior_close(
        cx.condition(prior, cx.merge(*(cx.compress(X, y, mask=m) for m in masks))), expected
    )


@pytest.mark.parametrize(
    ("dtype", "max_exponent"), [("float32", 60), ("float64", 480)], indirect=["dtype"]
)
@pytest.mark.parametrize("shape", [(1, 3), (300, 40)])
def test_results_follow_a_change_of_units(dtype, max_exponent, shape):
    fit = jax.jit(jax.vmap(lambda X, y: cx.update(cx.flat_prior(2), X, y)))
    X, y = problems.draw_gaussian_data(np.random.default_rng(9), shape[1] + 3, 2, shape[:1])
    unscaled = fit(X, y)

    @given(
        st.tuples(*[st.integers(-max_exponent, max_exponent)] * 2),
        st.integers(-max_exponent // 2, max_exponent // 2),
    )
    def check_scaling(column_powers, response_power):
        columns, response = 2.0 ** np.array(column_powers), 2.0**response_power
        state = fit(X * columns, y * response)
        for field in ("mean", "std"):
            rescaled = np.asarray(getattr(state, field), float) * columns / response
            assert_close(rescaled, getattr(unscaled, field), dtype)
        assert_close(np.asarray(state.b, float) / response**2, unscaled.b, dtype)

    check_scaling()
