"""`predict_joint`, against dense conditioning of the joint distribution of old and new rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import conjax as cx
from tests import oracle, problems, wishart_oracle
from tests.compilations import jit_unoptimized
from tests.oracle import assert_close

rng = np.random.default_rng(0)
MEAN, PRECISION, A, B = np.array([0.5, -1, 0.2]), np.array([2.0, 0.5, 1]), 2.5, 1.5
X, y = problems.draw_gaussian_data(rng, 10, 3)
OLD, NEW = np.s_[:6], np.s_[6:]
IS_OLD = np.arange(10) < 6
WEIGHTS = rng.uniform(0.5, 2, 4)
DENSE = problems.draw_positive_definite(rng, 4)
PHI = [0.5, 0.3]


class Doubled(cx.AbstractPrecision):
    """P = 2I, with a W that is not triangular."""

    name: str

    def whiten(self, rows, mask):
        return 2**0.5 * rows[::-1], len(rows) * jnp.log(2.0)


def build_prior():
    return cx.NormalGamma(MEAN, PRECISION, A, B)


def condition_student(V, y=y, is_observed=IS_OLD):
    """The new rows given the observed old ones, where the noise of all ten has the covariance V."""
    shape = B / A * (V + X / PRECISION @ X.T)
    old_shape = shape[is_observed][:, is_observed]
    gain = np.linalg.solve(old_shape, shape[is_observed][:, NEW]).T
    errors = (y - X @ MEAN)[is_observed]
    df = 2 * A + len(errors)
    inflation = (2 * A + errors @ np.linalg.solve(old_shape, errors)) / df
    return stats.multivariate_t(
        X[NEW] @ MEAN + gain @ errors,
        inflation * (shape[NEW, NEW] - gain @ shape[is_observed][:, NEW]),
        df,
        allow_singular=True,
    )


def embed_new_noise(V):
    covariance = np.eye(10)
    covariance[NEW, NEW] = V
    return covariance


def read_prediction(prediction, y):
    return (
        prediction.mean,
        prediction.covariance,
        prediction.marginals.scale,
        prediction.log_prob(y),
    )


def assert_prediction_close(actual, expected, y, dtype="float64"):
    covariance = expected.shape * expected.df / (expected.df - 2)
    values = expected.loc, covariance, np.diag(expected.shape) ** 0.5, expected.logpdf(y)
    for result, value in zip(actual, values, strict=True):
        assert result.dtype == dtype
        assert_close(result, value, dtype)


@pytest.mark.slow
def test_every_form_of_precision():
    forms = [
        (WEIGHTS, np.diag(1 / WEIGHTS)),
        (DENSE, np.linalg.inv(DENSE)),
        (cx.Covariance(DENSE), DENSE),
        (Doubled("not an array"), np.eye(4) / 2),
    ]
    state = cx.update(build_prior(), X[OLD], y[OLD])
    for P, V in forms:
        actual = jit_unoptimized(read_prediction)(cx.predict_joint(state, X[NEW], P), y[NEW])
        assert_prediction_close(actual, condition_student(embed_new_noise(V)), y[NEW])


def test_an_ar_forecast_conditions_on_the_last_rows(dtype):
    @jax.jit
    def forecast(X, y):
        state = cx.update(build_prior(), X[OLD], y[OLD], cx.AR(PHI))
        prediction = cx.predict_joint(state, X[NEW], cx.AR(PHI), past=(X[4:6], y[4:6]))
        return read_prediction(prediction, y[NEW])

    expected = condition_student(oracle.compute_ar_correlation(PHI, 10))
    assert_prediction_close(forecast(X, y), expected, y[NEW], dtype)


@pytest.mark.slow
def test_forecasts_from_vmap_with_a_gap_in_the_past():
    is_observed = IS_OLD & (np.arange(10) != 4)
    mask = is_observed[OLD]
    responses = np.stack([y, -y])

    def forecast(y):
        past = X[OLD], jnp.where(mask, y[OLD], jnp.nan), mask
        state = cx.update(build_prior(), *past[:2], cx.AR(PHI), mask)
        return cx.predict_joint(state, X[NEW], cx.AR(PHI), past=past)

    actual = jit_unoptimized(lambda Y: read_prediction(jax.vmap(forecast)(Y), Y[:, NEW]))(responses)
    for index, response in enumerate(responses):
        expected = condition_student(oracle.compute_ar_correlation(PHI, 10), response, is_observed)
        assert_prediction_close([part[index] for part in actual], expected, response[NEW])


@pytest.mark.slow
def test_without_noise_and_with_a_weight_of_zero():
    @jax.jit
    def evaluate(X, y):
        state = cx.update(build_prior(), X[OLD], y[OLD])
        unweighted = cx.predict_joint(state, X[NEW], np.array([1.0, 1, 1, 0]))
        return (
            read_prediction(cx.predict_joint(state, X[6:9], noise=False), y[6:9]),
            cx.predict_joint(state, X[jnp.array([6, 7, 6])], noise=False).log_prob(y[6:9]),
            read_prediction(unweighted, y[NEW].at[3].set(jnp.nan)),
        )

    def drop_last_row(joint):
        return stats.multivariate_t(joint.loc[:3], joint.shape[:3, :3], joint.df)

    latent, repeated, (mean, covariance, scale, density) = evaluate(X, y)
    assert_prediction_close(latent, drop_last_row(condition_student(embed_new_noise(0))), y[6:9])
    assert np.isnan(repeated)
    weighted = mean[:3], covariance[:3, :3], scale[:3], density
    assert_prediction_close(weighted, drop_last_row(condition_student(np.eye(10))), y[6:9])
    assert covariance[3, 3] == scale[3] == np.inf


def assert_draws_match(draws, mean, covariance):
    deviations = np.asarray(draws).reshape(len(draws), -1) - mean.ravel()
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), deviations.T)
    np.testing.assert_allclose(whitened @ whitened.T / len(draws), np.eye(mean.size), atol=0.05)
    np.testing.assert_allclose(whitened.mean(axis=1), 0, atol=0.03)
    return np.sum(whitened**2, axis=0)


@pytest.mark.slow
def test_draws_are_coherent():
    @jit_unoptimized
    def draw(key):
        states = cx.update(build_prior(), X[OLD], y[OLD], cx.AR(PHI)).repeat_models(2)
        prediction = cx.predict_joint(states, X[NEW], cx.AR(PHI), past=(X[OLD], y[OLD]))
        return prediction.sample(key, (20_000,))

    expected = condition_student(oracle.compute_ar_correlation(PHI, 10))
    draws = np.asarray(draw(jax.random.key(0)))
    inflation = expected.df / (expected.df - 2)
    squares = assert_draws_match(draws[:, 0], expected.loc, inflation * expected.shape)
    assert stats.kstest(squares * inflation / 4, stats.f(4, expected.df).cdf).pvalue > 0.01
    assert abs(np.corrcoef(draws[:, 0, 0], draws[:, 1, 0])[0, 1]) < 0.03


@pytest.mark.slow
def test_known_variances_and_correlated_responses():
    means = np.stack([MEAN, -MEAN])
    Y = np.c_[y, y + X[:, 0] ** 2]
    variances = np.array([0.5, 2.0])
    wishart = means, np.diag(PRECISION), 8.0, np.diag(variances)

    @jit_unoptimized
    def evaluate(X, Y, key):
        results = []
        for prior in (
            cx.NormalGamma.from_known_variance(means, PRECISION, variances),
            cx.NormalWishart(means, PRECISION, 8.0, variances),
        ):
            prediction = cx.predict_joint(cx.update(prior, X[OLD], Y[OLD]), X[NEW], WEIGHTS)
            densities = prediction.log_prob(jnp.stack([Y[NEW], -Y[NEW]]))
            # The draws of Σ are tested with `sample`, and would triple the compilation.
            draws = prediction.sample(key, (20_000,)) if prior.has_known_variance else None
            results.append((prediction.covariance, densities, draws))
        return results

    known, correlated = evaluate(X, Y, jax.random.key(0))
    posterior = wishart_oracle.compute_posterior(wishart, X[OLD], Y[OLD])
    mean = X[NEW] @ posterior.mean.T
    V = np.diag(1 / WEIGHTS)
    rows = V + X[NEW] @ np.linalg.solve(posterior.precision, X[NEW].T)
    assert_close(known[0], variances[:, None, None] * rows)
    normals = [stats.multivariate_normal(mean[:, j], variances[j] * rows) for j in range(2)]
    expected = [[normals[j].logpdf(sign * Y[NEW, j]) for j in range(2)] for sign in (1, -1)]
    assert_close(known[1], expected)
    assert_draws_match(known[2], mean, np.kron(rows, np.diag(variances)))

    covariance = np.kron(rows, posterior.scale / (posterior.df - 3))
    assert_close(correlated[0].reshape(8, 8), covariance)
    expected = [
        wishart_oracle.compute_posterior(posterior.parameters, X[NEW], sign * Y[NEW], V)
        for sign in (1, -1)
    ]
    assert_close(correlated[1], [each.log_evidence for each in expected])


@pytest.mark.slow
def test_the_gradient_of_a_forecast():
    def evaluate(phi):
        state = cx.update(build_prior(), X[OLD], y[OLD], cx.AR(phi))
        prediction = cx.predict_joint(state, X[NEW], cx.AR(phi), past=(X[5:6], y[5:6]))
        return prediction.log_prob(y[NEW]) + prediction.mean.sum()

    def evaluate_oracle(phi):
        expected = condition_student(oracle.compute_ar_correlation([phi], 10))
        return expected.logpdf(y[NEW]) + expected.loc.sum()

    differentiate = jit_unoptimized(jax.grad(evaluate))
    expected = (evaluate_oracle(0.4 + 1e-5) - evaluate_oracle(0.4 - 1e-5)) / 2e-5
    np.testing.assert_allclose(differentiate(0.4), expected, rtol=1e-7)


@pytest.mark.slow
def test_a_nan_stays_in_its_own_model():
    @jax.jit
    def compute_gradient(responses):
        def evaluate(rows):
            prior = cx.NormalGamma.from_known_variance(MEAN, PRECISION, 1.0)
            states = jax.vmap(lambda y: cx.update(prior, X[OLD], y))(responses)
            prediction = cx.predict_joint(states, rows)
            draws = prediction.sample(jax.random.key(0))
            values = (
                draws.sum(axis=1) + prediction.log_prob(y[NEW]) + prediction.covariance[:, 0, 1]
            )
            return values[0], values

        return jax.grad(evaluate, has_aux=True)(X[NEW])

    expected, _ = compute_gradient(np.stack([y[OLD], y[OLD]]))
    actual, values = compute_gradient(np.stack([y[OLD], np.nan * y[OLD]]))
    assert_close(actual, expected)
    assert np.isnan(values).tolist() == [False, True]


def test_bad_input_raises():
    state = build_prior()
    cases = [
        (lambda: cx.predict_joint(state, X[0]), r"X must have shape \(n, 3\)"),
        (lambda: cx.predict_joint(state, X, WEIGHTS), r"weights \(10,\)"),
        (lambda: cx.predict_joint(state, X, past=X), "past must be a tuple"),
        (lambda: cx.predict_joint(state, X, past=(X[:, :2], y)), "past: X has 2 columns"),
        (lambda: cx.predict_joint(state, X, past=(X, X)), "past: y has 3 responses"),
        (lambda: cx.predict_joint(state, X, noise=False, past=(X, y)), "noise=False"),
        (lambda: cx.predict_joint(state, X, noise=False).log_prob(y), "no joint density"),
        (lambda: cx.predict_joint(state, X, noise=False).log_prob(y[1:]), r"shape \(10,\)"),
    ]
    for call, message in cases:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
