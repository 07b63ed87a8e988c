"""`NormalWishart`, against the covariance form and SciPy's densities."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import conjax as cx
from tests import oracle, problems
from tests.compilations import jit_unoptimized
from tests.oracle import assert_close
from tests.wishart_oracle import compute_log_density, compute_posterior

rng = np.random.default_rng(0)
PRIOR = MEAN, PRECISION, DF, SCALE = (
    rng.normal(size=(3, 2)),
    problems.draw_positive_definite(rng, 2),
    5.5,
    problems.draw_positive_definite(rng, 3),
)
DIAGONAL_PRIOR = MEAN, np.diag([2.0, 0.5]), DF, np.diag([1.0, 2, 3])
X = rng.normal(size=(10, 2))
Y = X @ MEAN.T + rng.normal(size=(10, 3)) @ problems.draw_positive_definite(rng, 3)
FIELDS = "mean", "precision", "df", "scale", "log_evidence"


def build_diagonal_prior():
    return cx.NormalWishart(MEAN, [2.0, 0.5], DF, [1.0, 2, 3])


def read_fields(state):
    return {name: getattr(state, name) for name in FIELDS}


def assert_fields_close(actual, expected, dtype="float64"):
    for name, value in actual.items():
        assert_close(value, getattr(expected, name), dtype)


def test_posterior_and_marginals(dtype):
    @jax.jit
    def read_state(X, Y):
        state = cx.update(cx.NormalWishart(*PRIOR), X, Y)
        return read_fields(state), {
            "noise_covariance": state.noise_covariance,
            "covariance": state.covariance,
            "coefficients": cx.coefficients(state).log_prob(MEAN),
            "predictions": cx.predict(state, X).log_prob(Y),
            "variances": cx.noise_variance(state).mean,
            "mode": cx.map_estimate(state)[1],
        }

    posterior = compute_posterior(PRIOR, X, Y)
    fields, actual = read_state(X, Y)
    assert_fields_close(fields, posterior, dtype)
    noise = stats.invwishart(posterior.df, posterior.scale).mean()
    unscaled = np.linalg.inv(posterior.precision)
    df = posterior.df - 2
    squares = np.diag(posterior.scale) / df
    spread = 1 + np.diag(X @ unscaled @ X.T)
    coefficients = stats.t(df, posterior.mean, np.outer(squares, np.diag(unscaled)) ** 0.5)
    expected = {
        "noise_covariance": noise,
        "covariance": np.diag(noise)[:, None, None] * unscaled,
        "coefficients": coefficients.logpdf(MEAN),
        "predictions": stats.t(df, X @ posterior.mean.T, np.outer(spread, squares) ** 0.5).logpdf(
            Y
        ),
        "variances": np.diag(noise),
        "mode": stats.wishart(posterior.df, np.linalg.inv(posterior.scale)).mode(),
    }
    for name, value in expected.items():
        assert actual[name].dtype == dtype
        assert_close(actual[name], value, dtype)


@pytest.mark.slow
def test_scan_with_correlated_rows_and_a_mask_under_vmap():
    mask = np.arange(10) != 7
    responses = np.stack([Y, -Y]) + np.where(mask, 0, np.nan)[:, None]

    def fit(Y):
        datasets = X.reshape(2, 5, 2), Y.reshape(2, 5, 3), cx.AR(0.6), mask.reshape(2, 5)
        return cx.scan(build_diagonal_prior(), *datasets, history=True)

    actual = jit_unoptimized(lambda responses: read_fields(jax.vmap(fit)(responses)[:, -1]))(
        responses
    )
    V = np.kron(np.eye(2), oracle.compute_ar_correlation([0.6], 5))[mask][:, mask]
    for index, response in enumerate(responses):
        expected = compute_posterior(DIAGONAL_PRIOR, X[mask], response[mask], V)
        assert_fields_close({name: value[index] for name, value in actual.items()}, expected)


@pytest.mark.slow
def test_windows_forgetting_and_combination():
    @jit_unoptimized
    def fit(X, Y):
        prior = build_diagonal_prior()
        first, second = (cx.update(prior, X[rows], Y[rows]) for rows in (np.s_[:5], np.s_[5:]))
        states = [
            cx.combine(prior, first, second),
            cx.rolling(prior, X, Y, 5)[-1],
            cx.update(cx.forget(first, 0.6, prior), X[5:], Y[5:]),
        ]
        return read_fields(cx.concatenate_states(states))

    first = compute_posterior(DIAGONAL_PRIOR, X[:5], Y[:5])
    mean, precision, _, scale = compute_posterior(
        DIAGONAL_PRIOR, X[:5], Y[:5], np.eye(5) / 0.6
    ).parameters
    discounted = compute_posterior((mean, precision, DF + 0.6 * 5, scale), X[5:], Y[5:])
    discounted.log_evidence += first.log_evidence
    whole, window = (compute_posterior(DIAGONAL_PRIOR, X[start:], Y[start:]) for start in (0, 5))
    actual = fit(X, Y)
    for index, expected in enumerate([whole, window, discounted]):
        assert_fields_close({name: value[index] for name, value in actual.items()}, expected)


@pytest.mark.slow
def test_densities_and_comparisons():
    beta, tau = MEAN + 0.3, problems.draw_positive_definite(np.random.default_rng(1), 3)
    variances = np.array([1.0, 2, 3])
    outlying = Y + 1e3 * (np.arange(10) == 4)[:, None]

    @jit_unoptimized
    def evaluate(X, Y):
        prior = build_diagonal_prior()
        state = cx.update(prior, X, Y)
        others = [
            cx.NormalWishart(MEAN, 1.0, 4.0, 1.0),
            cx.NormalGamma(MEAN, 1.0, 2.0, 1.5),
            cx.NormalGamma.from_known_variance(MEAN, 1.0, variances),
        ]
        return (
            cx.log_prob(state, beta, jnp.stack([tau, -tau])),
            cx.kl_divergence(state, prior),
            jnp.array([cx.compare_evidence(state, cx.update(other, X, Y)) for other in others]),
            cx.loo(prior, X, outlying),
        )

    density, divergence, bayes_factors, held_out = evaluate(X, Y)
    posterior = compute_posterior(DIAGONAL_PRIOR, X, Y)
    assert_close(density[0], compute_log_density(posterior.parameters, beta, tau))
    assert density[1] == -np.inf

    # KL(posterior ‖ prior) = E[log likelihood] − log evidence.
    errors = Y - X @ posterior.mean.T
    log_determinant = np.sum(special.digamma((posterior.df - np.arange(3)) / 2) + np.log(2))
    log_determinant -= np.linalg.slogdet(posterior.scale)[1]
    squares = posterior.df * np.trace(np.linalg.solve(posterior.scale, errors.T @ errors))
    squares += 3 * np.trace(np.linalg.solve(posterior.precision, X.T @ X))
    likelihood = (10 * log_determinant - 30 * np.log(2 * np.pi) - squares) / 2
    assert_close(divergence, likelihood - posterior.log_evidence)

    columns = list(zip(MEAN, Y.T, variances, strict=True))
    total = np.eye(10) + X @ X.T
    evidences = [
        compute_posterior((MEAN, np.eye(2), 4.0, np.eye(3)), X, Y).log_evidence,
        sum(
            oracle.compute_posterior((m, 1.0, 2.0, 1.5), (X, y)).log_evidence for m, y, _ in columns
        ),
        sum(stats.multivariate_normal(X @ m, v * total).logpdf(y) for m, y, v in columns),
    ]
    assert_close(bayes_factors, posterior.log_evidence - np.array(evidences))

    expected = []
    for index in range(10):
        others = (np.delete(part, index, 0) for part in (X, outlying))
        mean, precision, df, scale = compute_posterior(DIAGONAL_PRIOR, *others).parameters
        shape = (1 + X[index] @ np.linalg.solve(precision, X[index])) * scale / (df - 2)
        expected.append(
            stats.multivariate_t(mean @ X[index], shape, df - 2).logpdf(outlying[index])
        )
    assert_close(held_out, expected)


@pytest.mark.slow
def test_draws_have_the_distribution():
    count = 20_000
    beta, tau = jax.jit(
        lambda key: cx.sample(cx.NormalWishart(*PRIOR).repeat_models(2), key, (count,))
    )(jax.random.key(0))
    assert beta.shape == (count, 2, 3, 2)
    beta, tau = np.asarray(beta), np.asarray(tau)
    direction = np.array([1.0, -2, 0.5])
    squares = tau @ direction @ direction / (direction @ np.linalg.solve(SCALE, direction))
    assert stats.kstest(squares.ravel(), stats.chi2(DF).cdf).pvalue > 0.01
    # Given τ, these are standard normal, and independent across models.
    whitened = np.linalg.cholesky(tau).mT @ (beta - MEAN) @ np.linalg.cholesky(PRECISION)
    whitened = whitened.reshape(count, -1)
    np.testing.assert_allclose(whitened.T @ whitened / count, np.eye(12), atol=0.04)


@pytest.mark.slow
def test_first_and_second_derivatives():
    """Along a line through all arguments, against differences of the oracle."""
    point = MEAN, np.diag(PRECISION), DF, np.diag(SCALE), X, Y
    generator = np.random.default_rng(1)
    direction = [0.3 * generator.normal(size=np.shape(part)) for part in point]

    def move(step):
        return [part + step * change for part, change in zip(point, direction, strict=True)]

    def evaluate(step):
        *prior, X, Y = move(step)
        state = cx.update(cx.NormalWishart(*prior), X, Y)
        return state.log_evidence + state.mean[1, 0] + state.scale[0, 1]

    def evaluate_oracle(step):
        mean, precision, df, scale, X, Y = move(step)
        state = compute_posterior((mean, np.diag(precision), df, np.diag(scale)), X, Y)
        return state.log_evidence + state.mean[1, 0] + state.scale[0, 1]

    steps = np.linspace(-0.02, 0.02, 9)
    polynomial = np.polynomial.Polynomial.fit(steps, list(map(evaluate_oracle, steps)), 8)
    differentiate = jit_unoptimized(lambda step: jax.jvp(jax.grad(evaluate), (step,), (1.0,)))
    expected = [polynomial.deriv(order)(0) for order in (1, 2)]
    np.testing.assert_allclose(differentiate(0.0), expected, rtol=1e-7)


@pytest.mark.slow
def test_gradients_at_a_singular_scale_and_beside_a_nan():
    """Under the flat prior, the mean is that of OLS and the scale is EᵀE."""

    @jax.jit
    @jax.grad
    def compute_gradient(shift, responses):
        prior = cx.NormalWishart(np.zeros((3, 2)), 0.0, -2, 0.0)
        states = jax.vmap(lambda Y: cx.update(prior, X, Y + shift))(responses)
        return states.mean[0].sum() + states.scale[0].sum()

    collinear = np.c_[Y[:, 0], 2 * Y[:, 0], X[:, 0]]
    inverse = np.linalg.pinv(X)
    errors = collinear - X @ inverse @ collinear
    expected = np.repeat((inverse.sum(0) + 2 * errors.sum(1))[:, None], 3, axis=1)
    assert_close(compute_gradient(0 * Y, np.stack([collinear, np.nan * Y])), expected)


@pytest.mark.slow
def test_float32_keeps_the_scale_of_responses_far_from_zero(float32):
    """The usual formula for the scale would cancel to nothing."""
    design = np.c_[np.ones(10), X[:, 0]].astype("float32")
    responses = (Y + 1e4).astype("float32")
    mean = np.c_[np.full(3, 1e4), np.zeros(3)]
    prior = mean, np.eye(2), 1e6, 1e6 * np.eye(3)

    @jax.jit
    def fit(X, Y):
        flat = cx.update(cx.NormalWishart(mean, 0.0, -2, 0.0), X, Y)
        return flat.scale, cx.update(cx.NormalWishart(mean, 1.0, 1e6, 1e6), X, Y).log_evidence

    scale, evidence = fit(design, responses)
    design, responses = design.astype(float), responses.astype(float)
    errors = responses - design @ np.linalg.lstsq(design, responses)[0]
    assert_close(scale, errors.T @ errors, "float32")
    assert_close(evidence, compute_posterior(prior, design, responses).log_evidence, "float32")


@pytest.mark.slow
def test_check_names_the_cause(dtype):
    prior = cx.NormalWishart(np.zeros((3, 2)), 0.0, -2, 0.0)
    responses = np.stack([Y, Y, Y, np.c_[Y[:, :2] + 100, Y[:, 0] - Y[:, 1]]]).astype(dtype)
    responses[1, 0, 2] = np.nan
    masks = np.arange(10) < np.array([10, 10, 4, 10])[:, None]
    states = jax.jit(jax.vmap(lambda Y, mask: cx.update(prior, X, Y, mask=mask)))(responses, masks)
    with pytest.raises(
        ValueError,
        match=r"(?s)3 of 4.*\[1\] have NaN.*\[2\] have a ≤ 0.*\[3\] have b = 0.*combination",
    ):
        cx.check(states)


@pytest.mark.slow
def test_models_on_an_explicit_mesh():
    def fit(Y):
        state = cx.update(build_diagonal_prior(), X, Y)
        return state.scale, cx.predict_joint(state, X, past=(X, Y)).mean

    with jax.set_mesh(jax.make_mesh((2,), ("models",), (jax.sharding.AxisType.Explicit,))):
        responses = jax.device_put(np.stack([-Y, Y]), jax.P("models"))
        scales, means = jax.device_get(jax.jit(jax.vmap(fit))(responses))
    expected = compute_posterior(DIAGONAL_PRIOR, X, Y)
    assert_close(scales[1], expected.scale)
    assert_close(means[1], X @ expected.mean.T)


def test_files_and_pickles(tmp_path):
    states = build_diagonal_prior().repeat_models(2)
    cx.save(tmp_path / "states.npz", states)
    for restored in (cx.load(tmp_path / "states.npz"), pickle.loads(pickle.dumps(states))):
        chex.assert_trees_all_equal(restored, states, strict=True)
    with np.load(tmp_path / "states.npz") as arrays:
        assert arrays["format"] == "conjax.NormalWishart" and arrays["version"] == 2


def test_bad_input_raises():
    prior = build_diagonal_prior()
    independent = cx.NormalGamma(MEAN, 1.0, 1.0, 1.0)
    statistics = jax.eval_shape(cx.compress, X, Y)
    cases = [
        (lambda: cx.NormalWishart(MEAN[0], 1.0, DF, 1.0), r"mean must have shape \(k, p\)"),
        (lambda: cx.NormalWishart(MEAN, 1.0, np.nan, 1.0), "df must be finite"),
        (lambda: cx.NormalWishart(MEAN, 1.0, DF, np.eye(2)), r"scale must be a scalar, \(3,\)"),
        (lambda: cx.NormalWishart(MEAN, 1.0, DF, -1.0), "scale must be finite and at least 0"),
        (lambda: cx.update(prior, X, Y[:, 0]), "prior has 3 responses"),
        (lambda: cx.forget(prior, 0.5, independent), "must be of one kind"),
        (lambda: cx.log_prob(prior, MEAN, np.ones(3)), r"\(..., 3, 3\)"),
        (lambda: cx.condition(prior, statistics), "products between responses"),
        (lambda: cx.empirical_bayes(prior, statistics), "products between responses"),
        (lambda: cx.cv_log_evidence(prior, statistics), "products between responses"),
    ]
    for call, message in cases:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
