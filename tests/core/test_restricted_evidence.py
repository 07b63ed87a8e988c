"""With f flat directions, the restricted evidence normalises τ ~ Gamma(a₀ + f/2, b₀)."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

import conjax as cx
from tests import problems
from tests.oracle import assert_close

X, y = problems.draw_gaussian_data(np.random.default_rng(0), 12, 4)
ROOTS = {
    "diagonal": np.diag([0.0, 2, 3, 0]),
    "first differences": np.diff(np.eye(4), axis=0),
    "second differences": np.diff(np.eye(4), 2, axis=0),
}


def compute_expected(root, a, b, X=X, y=y):
    """The t density of the contrasts of y that are free of the flat directions."""
    flat_columns = X @ linalg.null_space(root)
    f = flat_columns.shape[1]
    contrasts = linalg.null_space(flat_columns.T)
    penalized = X @ np.linalg.pinv(root)
    covariance = contrasts.T @ (np.eye(len(y)) + penalized @ penalized.T) @ contrasts
    density = stats.multivariate_t(shape=covariance * b / (a + f / 2), df=2 * a + f)
    # Each flat direction has the density 1/√(2π).
    log_volume = np.linalg.slogdet(2 * np.pi * flat_columns.T @ flat_columns)[1] / 2
    return density.logpdf(contrasts.T @ y) - log_volume


def build_prior(name, a, b):
    root = ROOTS[name]
    if name == "first differences":
        return cx.NormalGamma.from_root(np.zeros(4), root, a, b)
    precision = root.T @ root
    return cx.NormalGamma(
        np.zeros(4), np.diag(precision) if name == "diagonal" else precision, a, b
    )


@pytest.mark.parametrize("name", ROOTS)
def test_the_evidence_is_the_density_of_contrasts(name, dtype):
    for a in (3.0, 0.0, -0.25):
        state = cx.update(build_prior(name, a, 2.0), X, y)
        assert_close(state.restricted_log_evidence, compute_expected(ROOTS[name], a, 2.0), dtype)


@pytest.mark.parametrize("a", [1.5, 0.0])
def test_gradients_in_a_and_b(a):
    root = ROOTS["second differences"]
    expected = [
        (compute_expected(root, a + da, 2 + db) - compute_expected(root, a - da, 2 - db)) / 2e-5
        for da, db in 1e-5 * np.eye(2)
    ]
    assert_allclose(differentiate_evidence(a, 2.0), expected, rtol=1e-7)


@jax.jit
def differentiate_evidence(a, b):
    def compute_evidence(a, b):
        return cx.update(build_prior("second differences", a, b), X, y).restricted_log_evidence

    return jax.grad(compute_evidence, (0, 1))(a, b)


@pytest.mark.parametrize("name", ROOTS)
def test_every_route_gives_the_batch_value(name, tmp_path):
    prior = build_prior(name, -0.25, 2.0)
    state = prior
    for row in range(12):
        state = cx.update(cx.forget(state, 1.0, prior), X[row : row + 1], y[row : row + 1])
    halves = cx.update(prior, X[:6], y[:6]), cx.update(prior, X[6:], y[6:])
    cx.save(tmp_path / "prior.npz", prior)
    routes = [state, cx.combine(prior, *halves)]
    routes += [
        cx.update(each, X, y) for each in (prior.as_prior(), cx.load(tmp_path / "prior.npz"))
    ]
    expected = compute_expected(ROOTS[name], -0.25, 2.0)
    assert_close([each.restricted_log_evidence for each in routes], np.full(4, expected))


@pytest.mark.slow
def test_forgetting_adds_predictive_densities_while_a_coefficient_is_unidentified():
    """A flat coefficient that only the last row involves changes nothing but a constant."""
    design = np.c_[X[:, :3], np.arange(12) == 11]

    def compute_evidence(prior, row_count):
        state = prior
        for row in range(row_count):
            rows = design[row : row + 1, : prior.num_coefficients]
            state = cx.update(cx.forget(state, 0.8, prior), rows, y[row : row + 1])
        return state.restricted_log_evidence

    actual = compute_evidence(cx.NormalGamma(np.zeros(4), np.array([1.0, 1, 1, 0]), 1.0, 2.0), 12)
    expected = compute_evidence(cx.NormalGamma(np.zeros(3), 1.0, 1.5, 2.0), 11)
    assert_close(actual, expected - np.log(2 * np.pi) / 2)


def test_bayes_factors_need_equally_many_flat_directions():
    smaller_root = np.diff(np.eye(3), axis=0)
    smaller = cx.update(
        cx.NormalGamma.from_root(np.zeros(3), smaller_root, -0.25, 3.0), X[:, :3], y
    )
    first, second = (cx.update(build_prior(name, 2.0, 1.0), X, y) for name in list(ROOTS)[1:])
    expected = compute_expected(ROOTS["first differences"], 2.0, 1.0)
    expected -= compute_expected(smaller_root, -0.25, 3.0, X[:, :3])
    assert_close(cx.compare_evidence(first, smaller), expected)
    assert np.isnan(cx.compare_evidence(first, second))


@pytest.mark.slow
def test_empirical_bayes_keeps_the_normaliser():
    root = ROOTS["first differences"]
    response = y + X @ [3, -3, 3, -3]
    prior, posterior, converged = cx.empirical_bayes(
        build_prior("first differences", 1.0, 2.0), cx.compress(X, response)
    )
    tuned_root = np.sqrt(prior.precision[0, 0]) * root
    assert converged
    assert_close(posterior.restricted_log_evidence, compute_expected(tuned_root, 1, 2, y=response))


@pytest.mark.slow
def test_tuning_recovers_the_gamma_prior():
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(6), np.arange(6) >= 3])
    Y = rng.normal(size=(6, 50_000)) / np.sqrt(rng.gamma(2, 1 / 2, 50_000))
    statistics = cx.compress(design, Y)

    def build_posterior(params):
        prior = cx.NormalGamma(jnp.zeros(2), 0.0, params["shape"] - 1, params["rate"])
        return cx.condition(prior, statistics)

    start = {"shape": cx.Positive(1.0), "rate": cx.Positive(1.0)}
    params, posterior, converged = cx.tune(build_posterior, start, restricted=True)
    lower, upper = cx.contrast(posterior, [0, 1]).interval(0.95)
    assert converged
    assert_allclose([params["rate"], 2 * posterior.a], [2, 8], rtol=0.03)
    assert_allclose(np.mean((lower > 0) | (upper < 0)), 0.05, atol=0.003)
