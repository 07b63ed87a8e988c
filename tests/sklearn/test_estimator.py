import pickle
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import conjax as cx
from conjax.sklearn import BayesianLinearRegressor
from tests.compilations import count_compilations

pytestmark = pytest.mark.usefixtures("float32")


def create_problem(n=60, p=4):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1))
    return X, 3 + X @ rng.normal(size=p) + rng.normal(size=n)


def predict_in_kernel_form(X, y, alpha, new_X):
    """The predictive mean and std, from n × n matrices."""
    n = len(y)
    scaler = StandardScaler().fit(X)
    Z = scaler.transform(X)
    new_Z = scaler.transform(new_X)
    centered = y - y.mean()
    kernel = np.eye(n) + Z @ Z.T / alpha
    cross_kernel = new_Z @ Z.T / alpha
    squares = centered @ np.linalg.solve(kernel, centered) + 1e-12 * centered @ centered
    gain = np.linalg.solve(kernel, cross_kernel.T).T
    variance = 1 + 1 / n + np.sum(new_Z**2, 1) / alpha - np.sum(gain * cross_kernel, 1)
    return y.mean() + gain @ centered, np.sqrt(variance * squares / (n - 3))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_check_estimator():
    results = check_estimator(BayesianLinearRegressor())
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.parametrize("n, p", [(60, 4), (15, 30)])
def test_a_fixed_alpha_gives_the_kernel_form_in_any_units(n, p):
    X, y = create_problem(n, p)
    new_X = create_problem(5, p)[0] + 1
    X[:, -1] = X[:, 0]
    X[:, -2] = new_X[:, -2] = 0.1
    units = np.logspace(-8, 8, p)
    model = BayesianLinearRegressor(2.0).fit((X + 100) * units, y * 1e30)
    assert not jax.config.jax_enable_x64 and model.alpha_ == 2
    actual = model.predict((new_X + 100) * units, return_std=True)
    assert_allclose(np.array(actual) / 1e30, predict_in_kernel_form(X, y, 2, new_X), rtol=1e-8)


def test_a_fixed_alpha_is_ridge_with_weights_and_many_outputs():
    X, y = create_problem()
    Y = np.column_stack([y, X[:, 0] - y])
    weights = np.linspace(0, 1, len(y))
    scaler = StandardScaler().fit(X, sample_weight=weights)
    ridge = Ridge(7).fit(scaler.transform(X), Y, weights)
    mean, std = BayesianLinearRegressor(7).fit(X, Y, weights).predict(X, return_std=True)
    assert_allclose(mean, ridge.predict(scaler.transform(X)), rtol=1e-10)
    assert std.shape == Y.shape


def test_weights_are_repeats_unless_their_mean_is_under_one():
    X, y = create_problem()
    counts = np.arange(len(y)) % 4

    def fit_and_predict(*data):
        return BayesianLinearRegressor().fit(*data).predict(X, return_std=True)

    assert_allclose(
        fit_and_predict(X, y, counts), fit_and_predict(X.repeat(counts, 0), y.repeat(counts))
    )
    assert_allclose(fit_and_predict(X, y, np.full(len(y), 1 / len(y))), fit_and_predict(X, y))


@pytest.mark.parametrize("p, weight", [(28, 1.5), (30, 1.5), (40, 1e4)])
def test_copies_of_few_rows_are_not_evidence_of_low_noise(p, weight):
    X, _ = create_problem(30, p)
    y = X[:, 0] + np.random.default_rng(1).normal(size=30)
    once = BayesianLinearRegressor().fit(X, y)
    weighted = BayesianLinearRegressor().fit(X, y, np.full(30, weight))
    twice = BayesianLinearRegressor().fit(X, y).partial_fit(X, y)
    assert once.alpha_ > 1
    assert_allclose([weighted.alpha_ / weight, twice.alpha_ / 2], once.alpha_, rtol=1e-8)
    for model in (weighted, twice):
        assert_allclose(model.predict(X + 1, True), once.predict(X + 1, True), rtol=1e-8)


def test_repeats_in_discrete_data_are_observations():
    rng = np.random.default_rng(2)
    X = np.eye(30)[np.arange(3000) % 30]
    exact = X @ rng.uniform(size=30)
    assert_allclose(BayesianLinearRegressor().fit(X, exact).predict(X), exact, atol=1e-8)
    outcomes = rng.uniform(size=3000) < exact
    actual = BayesianLinearRegressor().fit(X, outcomes).predict(X[:30])
    assert_allclose(actual, outcomes.reshape(-1, 30).mean(axis=0), atol=0.03)


def test_partial_fit_is_exact_through_pickles_and_errors():
    X, y = create_problem(700)
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = BayesianLinearRegressor()
    for rows in (slice(1), slice(1, 3), slice(3, 200), slice(200, 450), slice(450, None)):
        model = pickle.loads(pickle.dumps(model.partial_fit(frame[rows], y[rows])))
        with pytest.raises(ValueError, match="NaN"):
            model.partial_fit(frame[:2], [1, np.nan])
        with pytest.raises(ValueError, match="sample_weight"):
            model.fit(X[:, :2], y, -np.ones(len(y)))
    expected = BayesianLinearRegressor().fit(frame, y)
    assert_allclose(model.predict(frame, True), expected.predict(frame, True), rtol=1e-9)
    assert_allclose(model.posterior_.mean, [expected.intercept_, *expected.coef_], rtol=1e-4)
    with pytest.raises(ValueError, match="fit_intercept has changed"):
        model.set_params(fit_intercept=False).partial_fit(frame, y)


def test_degenerate_responses():
    X, y = create_problem()
    model = BayesianLinearRegressor().fit(X, 5 + X @ [1, 2, 3, 4])
    assert_allclose([model.intercept_, *model.coef_], [5, 1, 2, 3, 4], rtol=1e-9)
    for constant in (0, 7):
        actual = BayesianLinearRegressor().fit(X, 0 * y + constant).predict(X, return_std=True)
        assert_allclose(actual, [0 * y + constant, 0 * y], atol=1e-12)


def test_constant_outputs_and_features_have_no_effect():
    X, y = create_problem()
    single = BayesianLinearRegressor().fit(X, y)
    multiple = BayesianLinearRegressor().fit(X, np.c_[y, 0 * y, 0 * y + 0.1])
    assert_allclose(multiple.alpha_, single.alpha_)
    assert_allclose(np.array(multiple.predict(X, True))[..., 0], single.predict(X, True))
    assert_allclose(multiple.posterior_.std[0], single.posterior_.std, rtol=1e-5)
    actual = BayesianLinearRegressor().fit(0 * X + 0.1, y).predict(X, return_std=True)
    expected_std = np.sqrt((1 + 1 / len(y)) * len(y) * y.var() / (len(y) - 3))
    assert_allclose(actual, [0 * y + y.mean(), 0 * y + expected_std])


def test_a_given_prior_without_an_intercept():
    X, y = create_problem()
    model = BayesianLinearRegressor(fit_intercept=False, prior=cx.NormalGamma(np.zeros(4), 4, 1, 1))
    assert_allclose(model.fit(X, y).coef_, Ridge(4, fit_intercept=False).fit(X, y).coef_)
    with pytest.raises(ValueError, match="not identified"):
        model.set_params(prior=cx.flat_prior(4)).fit(X[:2], y[:2])


def test_a_grid_search_over_uneven_folds_compiles_once():
    X, y = create_problem(3903, 60)
    pipeline = make_pipeline(StandardScaler(), BayesianLinearRegressor(1.0)).fit(X, y)
    search = GridSearchCV(pipeline, {"bayesianlinearregressor__alpha": [1, 1e2, 1e4]})
    with count_compilations() as compilations:
        search.fit(X, y)
    assert not compilations and search.best_params_ == {"bayesianlinearregressor__alpha": 1}


def test_a_float64_prior_reaches_worker_processes():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 2))
    y = rng.normal(size=20)
    with jax.enable_x64():
        model = BayesianLinearRegressor(prior=cx.NormalGamma(np.full(3, 0.1), 2.0, 1, 1))
    in_workers = cross_val_predict(model, X, y, cv=2, n_jobs=2)
    assert_allclose(in_workers, cross_val_predict(model, X, y, cv=2), rtol=1e-12)


def test_a_pickle_names_no_private_class_of_the_estimator():
    model = BayesianLinearRegressor().fit(*create_problem())
    assert b"conjax.sklearn." not in pickle.dumps(model)
    assert pickle.loads(pickle.dumps(BayesianLinearRegressor(2.0))).alpha == 2


@pytest.mark.parametrize("alpha", [None, 1.0])
def test_overflow_raises(alpha):
    X, y = create_problem()
    with pytest.raises(ValueError, match="overflows float64"):
        BayesianLinearRegressor(alpha).fit(X, 1e200 * y)


@pytest.mark.parametrize("alpha", [None, 3.0])
def test_partial_fit_goes_from_few_rows_to_many(alpha):
    """The first rows are factored on the host, and the last by the kernels."""
    X, y = create_problem(30_000, 20)
    weights = np.random.default_rng(1).integers(3, size=len(y))
    model = BayesianLinearRegressor(alpha)
    for rows in np.split(np.arange(len(y)), [5, 12, 100]):
        model = pickle.loads(pickle.dumps(model.partial_fit(X[rows], y[rows], weights[rows])))
    expected = BayesianLinearRegressor(alpha).fit(X, y, weights).predict(X[:5], return_std=True)
    assert_allclose(model.predict(X[:5], return_std=True), expected, rtol=1e-9)
    if alpha is not None:
        scaled = StandardScaler().fit(X, sample_weight=weights).transform(X)
        ridge = Ridge(alpha).fit(scaled, y, weights)
        assert_allclose(expected[0], ridge.predict(scaled[:5]), rtol=1e-9)


def test_gse5859_needs_nothing_square_in_its_genes(reference_data):
    X = np.load(reference_data / "gse5859_expression.npy").astype(float).T
    y = np.random.default_rng(0).normal(size=24) + X[:, :50].sum(axis=1)
    tracemalloc.start()
    try:
        with count_compilations() as compilations:
            model = BayesianLinearRegressor(50.0).fit(X[:20], y[:20])
            actual = model.predict(X[20:], return_std=True)
            averaged = BayesianLinearRegressor().fit(X, y)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert not compilations and peak < 20 * X.nbytes
    assert_allclose(actual, predict_in_kernel_form(X[:20], y[:20], 50.0, X[20:]), rtol=1e-7)
    assert np.isfinite(averaged.coef_).all() and averaged.coef_.shape == (8793,)


def test_size_limits_raise_at_once():
    with pytest.raises(ValueError, match="5,001 rows and 5,001 features"):
        BayesianLinearRegressor().fit(np.broadcast_to(1.0, (5001, 5001)), np.ones(5001))
    model = BayesianLinearRegressor().fit(*create_problem(4, 10_001))
    with pytest.raises(ValueError, match="at most 10,000 features"):
        _ = model.posterior_
