"""In JAX's default mode, rounding to float32 gives no wrong result that is marked `ok`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from scipy.interpolate import BSpline

import conjax as cx
from tests import oracle

pytestmark = [pytest.mark.usefixtures("float32"), pytest.mark.optimised]

TIMES = np.arange(600) / 30
X = np.column_stack([np.ones(600), TIMES])
Y = 1.7e9 + TIMES + (-1.0) ** np.arange(600)
HALVES = [(X[:300], Y[:300]), (X[300:], Y[300:])]

ENTRY_POINTS = {
    "update": lambda prior: cx.update(prior, X, Y),
    "lists": lambda prior: cx.update(prior, X.tolist(), Y.tolist()),
    "two updates": lambda prior: cx.update(cx.update(prior, *HALVES[0]), *HALVES[1]),
    "traced prior": lambda prior: jax.jit(lambda prior: cx.update(prior, X, Y))(prior),
    "closure": lambda prior: jax.jit(lambda: cx.update(prior, X, Y))(),
    "compress": lambda prior: cx.condition(prior, cx.compress(X, Y)),
    "groups": lambda prior: cx.condition(prior, cx.compress_groups(X, Y, np.zeros(600, int), 2))[0],
    "scan": lambda prior: cx.scan(prior, *cx.stack(HALVES)),
    "stream": lambda prior: cx.stream(prior, HALVES),
    "rolling": lambda prior: cx.rolling(prior, X, Y, 600)[-1],
    "covariance": lambda prior: cx.update(prior, X, Y, cx.Covariance(np.eye(600))),
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_float64_data_are_factored_before_they_are_rounded(entry_point):
    state = ENTRY_POINTS[entry_point](cx.flat_prior(2))
    expected = oracle.compute_posterior(oracle.build_flat_prior(2), (X, Y))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {"float32", "bool"}
    assert_allclose(state.mean, expected.mean, rtol=2e-6)
    assert_allclose(state.std, expected.std, rtol=2e-6)
    assert not jax.enable_x64.value


def test_a_float32_state_takes_float64_data_with_x64_on():
    with jax.enable_x64():
        state = cx.update(cx.flat_prior(2, np.float32), jnp.asarray(X), jnp.asarray(Y))
    assert state.dtype == np.float32
    assert_allclose(state.mean[1], 0.9995, rtol=1e-5)


@pytest.mark.parametrize(
    "prior", [oracle.build_flat_prior(2), ([1.7e9, 0], 1e-3, 1, 1)], ids=["flat", "proper"]
)
def test_a_fit_to_rounded_data_is_not_ok(prior):
    state = cx.update(cx.NormalGamma(*prior), jnp.asarray(X), jnp.asarray(Y))
    assert not state.ok and np.isnan(cx.log_predictive(state, X, TIMES))
    with pytest.raises(ValueError, match="(?s)resolution of y.*enable x64"):
        cx.check(state)


def test_a_narrow_prior_is_ok():
    prior = cx.NormalGamma([100.0, 1.0], [1e14, 1.0], 1, 1)
    assert prior.ok and cx.update(prior, X, Y - 1.7e9 + 100).ok


def test_a_constant_response_has_a_mean_and_no_evidence(dtype):
    state = cx.update(cx.flat_prior(2), X.astype(dtype), np.full(600, 0.3, dtype))
    oracle.assert_close(state.mean, [0.3, 0], dtype)
    assert not state.ok and np.isnan(state.restricted_log_evidence)
    with pytest.raises(ValueError, match="perfect fit"):
        cx.check(state)


@pytest.mark.parametrize("unit", [1e-14, 1e-17, 1e-19, 1e-25])
def test_a_small_response_is_accurate_or_not_ok(unit):
    state = cx.update(cx.flat_prior(2), X, (Y - 1.7e9) * unit)
    assert state.ok == (unit == 1e-14)
    if state.ok:
        assert_allclose(
            state.std,
            oracle.compute_posterior(oracle.build_flat_prior(2), (X, Y)).std * unit,
            rtol=1e-5,
        )
    else:
        with pytest.raises(ValueError, match="underflowed"):
            cx.check(state)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["matrix", "root"])
def test_a_float64_penalty_keeps_its_rank(form):
    rng = np.random.default_rng(0)
    p = 40
    x = np.linspace(0, 1, 200)
    basis = BSpline.design_matrix(x, np.arange(-3, p + 1) / (p - 3), 3).toarray()
    y = np.sin(6 * x) + 0.3 * rng.normal(size=200)
    differences = np.diff(np.eye(p), 3, axis=0)
    penalty = differences.T @ differences

    def compute_loss(log_scale):
        precision = basis.T @ basis + np.exp(log_scale) * penalty
        b = 1 + (y @ y - y @ basis @ np.linalg.solve(precision, basis.T @ y)) / 2
        return (np.linalg.slogdet(precision)[1] - (p - 3) * log_scale) / 2 + 101 * np.log(b)

    expected = np.exp(scipy.optimize.minimize_scalar(compute_loss, bounds=(0, 15)).x)
    if form == "matrix":
        prior = cx.NormalGamma(np.zeros(p), penalty, 1, 1)
    else:
        prior = cx.NormalGamma.from_root(np.zeros(p), differences, 1, 1)
    tuned = cx.empirical_bayes(prior, cx.compress(basis, y))
    assert tuned.converged
    assert_allclose(tuned.prior.precision[0, 0], expected, rtol=0.01)
