import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from jax import lax
from scipy import stats
from scipy.interpolate import BSpline

import conjax as cx
from tests import problems
from tests.oracle import assert_close


@pytest.mark.slow
def test_ovary_reml_matches_published_values(dtype, reference_data):
    table = pd.read_csv(reference_data / "ovary.csv")
    angle = 2 * np.pi * table["Time"]
    table = table.assign(one=1, sin=np.sin(angle), cos=np.cos(angle))
    Xs, ys, _, mask = cx.stack(
        [(mare[["one", "sin", "cos"]], mare["follicles"]) for _, mare in table.groupby("Mare")]
    )
    phi, posterior, converged = cx.tune(
        lambda phi: cx.scan(cx.flat_prior(3), Xs, ys, cx.AR(phi), mask),
        cx.Stationary(0.0),
        restricted=True,
    )
    assert converged
    actual = [phi, *posterior.mean, np.sqrt(posterior.b / posterior.a)]
    published = [0.7532079, 12.2163982, -2.7747122, -0.8996047, 4.616172]
    np.testing.assert_allclose(actual, published, rtol={"float64": 1e-6, "float32": 2e-5}[dtype])


def build_ridge_model(X, y):
    return lambda scale: cx.update(cx.NormalGamma(jnp.zeros(X.shape[1]), scale, 2, 1), X, y)


@pytest.mark.slow
def test_a_scale_in_other_units_does_not_end_on_a_plateau(float32):
    X, y = problems.draw_gaussian_data(np.random.default_rng(1), 24, 3)
    units = 10.0 ** np.arange(-8, 10)
    y = y + X @ [1, 2, 0]
    results = jax.vmap(lambda unit: cx.tune(build_ridge_model(X * unit, y), cx.Positive(1.0)))(
        units
    )
    expected = cx.empirical_bayes(cx.NormalGamma(np.zeros(3), 1, 2, 1), cx.compress(X, y))
    assert results.converged.all()
    np.testing.assert_allclose(results.params / units**2, expected.prior.precision[0, 0], rtol=0.01)


@pytest.mark.slow
def test_any_pytree_reaches_scipys_optimum():
    rng = np.random.default_rng(0)
    X, y = problems.draw_gaussian_data(rng, 80, 2)
    is_late = np.arange(80) >= 40

    def model(params):
        assert params["name"] == "fixed" and params["count"] == 2
        prior = cx.NormalGamma(jnp.full(2, params["centre"]), params["scale"], 2, 1)
        early = cx.update(prior, X, y, cx.AR(params["phi"]), ~is_late)
        return cx.update(cx.forget(early, params["factor"], prior), X + 0.3, y, mask=is_late)

    start = {
        "scale": cx.Positive(1.0),
        "phi": cx.Stationary([0.1, 0.1]),
        "factor": cx.UnitInterval(0.5),
    }
    start |= {"centre": 0.0, "name": "fixed", "count": 2}
    np.testing.assert_allclose(cx.constrained(start)["phi"], [0.1, 0.1])
    result = cx.tune(model, start)

    @jax.jit
    def compute_loss(v):
        return -model(
            start | {"scale": v[0], "phi": v[1:3], "factor": v[3], "centre": v[4]}
        ).log_evidence

    bounds = [(1e-3, 1e6), (-0.45, 0.45), (-0.45, 0.45), (0, 1), (-5, 5)]
    expected = scipy.optimize.minimize(compute_loss, [1, 0, 0, 0.5, 0], bounds=bounds)
    assert result.converged and result.posterior.log_evidence >= -expected.fun - 1e-6
    assert_close(model(result.params).log_evidence, result.posterior.log_evidence)


@pytest.mark.slow
def test_each_model_converges_or_fails_on_its_own(dtype):
    Xs, ys = problems.draw_gaussian_data(np.random.default_rng(1), 30, 3, (4,))
    ys[1, 0], ys[2] = np.nan, ys[2] - Xs[2] @ np.linalg.lstsq(Xs[2], ys[2])[0]
    result = jax.jit(jax.vmap(lambda X, y: cx.tune(build_ridge_model(X, y), cx.Positive(1.0))))(
        Xs, ys
    )
    np.testing.assert_array_equal(result.converged, [True, False, True, True])
    assert result.message.startswith("1 of 4 models, first at [1]: The objective is not finite")
    expected = cx.empirical_bayes(
        cx.NormalGamma(np.zeros(3), 1, 2, 1), jax.vmap(cx.compress)(Xs, ys)
    )
    np.testing.assert_array_equal(expected.status, result.status)
    np.testing.assert_allclose(
        result.posterior.log_evidence, expected.posterior.log_evidence, atol=2e-3
    )
    # Model 1 has a NaN, and model 2 has no signal, so its optimum is at infinity.
    scales = np.asarray(expected.prior.precision)[:, 0, 0]
    np.testing.assert_allclose(np.asarray(result.params)[[0, 3]], scales[[0, 3]], rtol=1e-4)


def compute_rosenbrock(point):
    return 100 * (point[1] - point[0] ** 2) ** 2 + (1 - point[0]) ** 2


def test_a_scalar_objective_is_maximized_or_its_failure_is_named(dtype):
    status = cx.TuningStatus
    cases = [
        (lambda x: -compute_rosenbrock(x), status.CONVERGED),
        (lambda x: -1e-8 * compute_rosenbrock(x), status.CONVERGED),
        (lambda x: -compute_rosenbrock(x * jnp.array([1, 1e-8])), status.CONVERGED),
        (lambda x: 1 + x[0] * x[1], status.NOT_MAXIMUM),
        (lambda x: jnp.where(x[0] > -1, -x[0], jnp.nan), status.DIVERGED),
        (lambda x: jnp.nan * x[0], status.INVALID),
        # The gradient does not belong to the values.
        (lambda x: 1 + x[0] - lax.stop_gradient(10 * jnp.abs(x[0])), status.STALLED),
    ]
    objectives, expected = zip(*cases, strict=True)

    @jax.jit
    def maximize(index):
        return cx.tune(lambda x: lax.switch(index, objectives, x), np.zeros(2))

    results = [maximize(index) for index in range(len(cases))]
    assert [int(result.status) for result in results] == list(expected)
    actual = [result.params for result in results[:3]]
    np.testing.assert_allclose(actual, [[1, 1], [1, 1], [1, 1e8]], rtol=1e-5)


@pytest.mark.slow
def test_a_result_with_a_status_is_still_a_tuple_of_three():
    result = cx.tune(lambda x: -compute_rosenbrock(x), np.zeros(2), max_steps=2)
    params, value, converged = result
    assert_close(value, -compute_rosenbrock(params))
    assert not converged and "max_steps" in result.message
    exported = jax.export.export(jax.jit(lambda result: result))(result)
    restored = jax.export.deserialize(exported.serialize()).call(result)
    for copy in (pickle.loads(pickle.dumps(result)), result._replace(params=None), restored):
        assert len(copy) == 3 and copy.status == cx.TuningStatus.MAX_STEPS


@pytest.mark.slow
def test_a_hyperprior_gives_the_mode_and_constant_responses_stop_early(float32):
    X, y = problems.draw_gaussian_data(np.random.default_rng(2), 30, 3)
    X[:, 0] = 1
    evaluations = []

    @jax.jit
    def fit_response(y, weight):
        def model(params):
            jax.debug.callback(lambda: evaluations.append(None))
            return cx.update(cx.NormalGamma(jnp.zeros(3), params[0], 2, params[1]), X, y)

        start = cx.Positive(1.0), cx.Positive(1.0)
        return cx.tune(model, start, log_prior=lambda x: -weight * jnp.log(jnp.stack(x)) ** 2)

    def compute_loss(logs):
        shape = np.exp(logs[1]) / 2 * (np.eye(30) + X @ X.T / np.exp(logs[0]))
        return np.sum(logs**2) - stats.multivariate_t.logpdf(y, shape=shape, df=4)

    result = jax.block_until_ready(fit_response(y, 1.0))
    expected = scipy.optimize.minimize(compute_loss, [0, 0]).x
    assert result.converged
    np.testing.assert_allclose(np.log(result.params), expected, atol=1e-4)
    usual_count = len(evaluations)
    evaluations.clear()
    assert fit_response(np.full(30, 5.0), 0.0).status == cx.TuningStatus.DIVERGED
    assert 0 < len(evaluations) < 2 * usual_count


@pytest.mark.slow
def test_a_spline_penalty_converges_although_its_evidence_is_noisy(float32):
    x = np.linspace(0, 1, 300)
    B = BSpline.design_matrix(x, np.arange(-3, 41) / 37, 3).toarray()
    differences = np.diff(np.eye(40), 2, axis=0)
    penalty = differences.T @ differences

    @jax.jit
    def fit_response(y):
        def model(scale):
            return cx.update(cx.NormalGamma(jnp.zeros(40), scale * penalty, -1, 0), B, y)

        return cx.tune(model, cx.Positive(1.0), restricted=True)

    def compute_reml_loss(log_scale, y):
        precision = B.T @ B + np.exp(log_scale) * penalty
        squares = y @ y - y @ B @ np.linalg.solve(precision, B.T @ y)
        return (np.linalg.slogdet(precision)[1] - 38 * log_scale + 298 * np.log(squares)) / 2

    for frequency in (8, 6, 3):
        y = np.sin(frequency * x) + 0.3 * np.random.default_rng(frequency).normal(size=300)
        result = fit_response(y)
        expected = scipy.optimize.minimize_scalar(compute_reml_loss, (2, 6), args=(y,))
        assert result.converged
        assert compute_reml_loss(np.log(float(result.params)), y) < expected.fun + 0.01


@pytest.mark.slow_cases("ard")
@pytest.mark.parametrize("method", ["tune", "common", "ard"])
def test_the_optimum_is_differentiated_implicitly(method):
    rng = np.random.default_rng(3)
    X, direction = rng.normal(size=(30, 3)), rng.normal(size=30)
    y = X @ [2, -1, 0] + rng.normal(size=30)

    @jax.jit
    @jax.value_and_grad
    def compute_tuned_mean(step):
        if method == "tune":
            return cx.tune(
                build_ridge_model(X, y + step * direction), cx.Positive(1.0)
            ).posterior.mean[1]
        prior = cx.NormalGamma(np.zeros(3), 1, 2, 1)
        statistics = cx.compress(X, y + step * direction)
        return cx.empirical_bayes(prior, statistics, ard=method == "ard").posterior.mean[1]

    np.testing.assert_allclose(
        compute_tuned_mean(0.0)[1],
        (compute_tuned_mean(1e-3)[0] - compute_tuned_mean(-1e-3)[0]) / 2e-3,
        rtol=1e-4,
    )


def test_invalid_arguments_raise():
    X, y = problems.draw_gaussian_data(np.random.default_rng(4), 9, 2)
    for call, message in [
        (lambda: cx.tune(build_ridge_model(X, y), 1), "Write 1.0"),
        (lambda: cx.tune(build_ridge_model(X, y), np.ones(2001)), "optax"),
        (lambda: cx.tune(lambda w: cx.update(cx.flat_prior(2), X, y, w), 1.0), "restricted=True"),
        (lambda: cx.Positive(0), "above 0"),
        (lambda: cx.UnitInterval(1), "inside"),
        (lambda: cx.Stationary([0.6, 0.6]), "must be stationary"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="a posterior or a floating-point scalar, but got f"):
        cx.tune(lambda x: x, np.ones(2))
    with pytest.raises(TypeError, match="log_prior must be a function"):
        cx.tune(build_ridge_model(X, y), 1.0, log_prior=0.0)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_search_on_each_device_can_be_traced(axis_type):
    mesh = jax.make_mesh((2,), ("models",), (axis_type,), devices=jax.devices("cpu")[:2])
    rows = np.random.default_rng(0).normal(size=(4, 5))
    find_centers = jax.vmap(lambda y: cx.tune(lambda x: -jnp.sum((y - x) ** 2), 0.0).params)
    if axis_type == jax.sharding.AxisType.Auto:
        find_centers = jax.shard_map(
            find_centers, mesh=mesh, out_specs=jax.P("models"), in_specs=jax.P("models")
        )
    with jax.set_mesh(mesh):
        actual = jax.jit(find_centers).eval_shape(jax.device_put(rows, jax.P("models")))
    assert actual.shape == (4,)
