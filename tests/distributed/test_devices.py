import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import conjax as cx
from tests import problems
from tests.oracle import assert_close

COLLECTIVE_PATTERN = (
    r"= (.*) (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)[-a-z]*\("
)


def make_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((8,), ("devices",), (axis_type,), devices=jax.devices("cpu"))


def run_sharded(function, mesh, *arguments):
    """The results, and the result types of the compiled program's collectives."""
    arguments = jax.device_put(arguments, NamedSharding(mesh, P("devices")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*arguments).compile()
        return jax.device_get(compiled(*arguments)), re.findall(
            COLLECTIVE_PATTERN, compiled.as_text()
        )


@pytest.mark.slow_cases("float64-*")
@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize(("dtype", "p"), [("float32", 3), ("float64", 14)], indirect=["dtype"])
def test_sharded_models_need_no_collective(dtype, p, mode):
    X, y = problems.draw_gaussian_data(np.random.default_rng(0), 40, p, (4800,))
    X[7, :, 1] = X[7, :, 0]
    prior = cx.NormalGamma(np.zeros(p), 1e-3, 1, 1)

    def fit(X, y):
        def compute_evidence(X, y):
            state = cx.update(prior, X, y)
            return state.log_evidence, state

        gradient, states = jax.vmap(jax.grad(compute_evidence, 1, has_aux=True))(X, y)
        return gradient, states.mean, states.b

    mesh = make_mesh(AxisType.Explicit if mode == "explicit" else AxisType.Auto)
    sharded = jax.shard_map(fit, mesh=mesh, in_specs=P("devices"), out_specs=P("devices"))
    actual, collectives = run_sharded(sharded if mode == "shard_map" else fit, mesh, X, y)
    assert not collectives
    for actual_part, expected_part in zip(actual, jax.jit(fit)(X, y), strict=True):
        assert_close(np.delete(actual_part, 7, 0), np.delete(expected_part, 7, 0), dtype)


@pytest.mark.slow
def test_every_loop_runs_inside_shard_map():
    X, y = problems.draw_gaussian_data(np.random.default_rng(1), 12, 2, (8,))
    prior = cx.NormalGamma(*problems.UNIT_PRIOR)

    def fit(X, y):
        state = cx.scan(
            prior, X[None], y[None], cx.AR(0.5), y[None] < 1, history=True, nuisance=X[None] ** 2
        )
        groups = cx.compress_groups(X, y, jnp.arange(12) % 2, 2)
        return (
            cx.coefficients(cx.forget(state[0], 0.9, prior)).interval()[0],
            cx.loo(prior, X, y),
            cx.rolling(prior, X, y, 5).b,
            cx.cv_log_evidence(prior, groups),
        )

    mesh = make_mesh()
    specs = {"in_specs": P("devices"), "out_specs": P("devices")}
    actual, _ = run_sharded(jax.shard_map(jax.vmap(fit), mesh=mesh, **specs), mesh, X, y)
    fit_model = jax.jit(fit)
    for model in range(8):
        for batched, expected in zip(actual, fit_model(X[model], y[model]), strict=True):
            assert_close(batched[model], expected)


def test_loops_over_chunks_trace_inside_shard_map():
    prior = cx.NormalGamma(*problems.UNIT_PRIOR)

    def fit(X, y):
        statistics = jax.vmap(cx.compress)(X, y)
        tuned = (cx.empirical_bayes(prior, statistics, ard=ard) for ard in (False, True))
        rows = X.reshape(-1, 2), y.ravel()
        groups = cx.compress_groups(*rows, (y.ravel() > 0).astype(int), 2)
        return (
            *(result.posterior.b for result in tuned),
            cx.rolling(prior, *rows, 5).b,
            groups.count,
        )

    sharded = jax.shard_map(fit, mesh=make_mesh(), in_specs=P("devices"), out_specs=P("devices"))
    actual = jax.eval_shape(sharded, np.empty((10**6, 4, 2)), np.empty((10**6, 4)))
    assert [result.shape for result in actual] == [(10**6,), (10**6,), (4 * 10**6,), (16,)]


def fit_batch(prior, X, y):
    return jax.vmap(cx.update, (None, 0, 0))(prior, X, y)


def compute_tuned_means(prior, X, y):
    def model(scale):
        return fit_batch(cx.NormalGamma(prior.mean, scale, 1, 1), X, y)

    return cx.tune(model, cx.Positive(1.0)).posterior.mean


def apply_to_statistics(function):
    return lambda prior, X, y: function(prior, jax.vmap(cx.compress)(X, y))


def apply_to_each_model(function):
    return lambda prior, X, y: jax.vmap(lambda X, y: function(prior, X, y))(X, y)


SHARDED_MODEL_CASES = {
    "interval": lambda *data: cx.coefficients(fit_batch(*data)).interval()[0],
    "sample": lambda *data: cx.sample(fit_batch(*data), jax.random.key(0), (3,))[0],
    "rolling": apply_to_each_model(lambda *data: cx.rolling(*data, 5).mean),
    "loo": apply_to_each_model(cx.loo),
    "cv": apply_to_statistics(cx.cv_log_evidence),
    "cv of each": apply_to_each_model(
        lambda prior, X, y: cx.cv_log_evidence(
            prior, cx.compress_groups(X, y, np.arange(12) % 3, 3)
        )
    ),
    "merge": apply_to_statistics(
        lambda prior, statistics: cx.condition(prior, cx.merge(statistics, axis=0)).mean
    ),
    "scale": apply_to_statistics(lambda *arguments: cx.empirical_bayes(*arguments).posterior.mean),
    "scale of each": apply_to_each_model(
        lambda prior, X, y: cx.empirical_bayes(prior, cx.compress(X, y)).posterior.mean
    ),
    "ard": apply_to_statistics(
        lambda *arguments: cx.empirical_bayes(*arguments, ard=True).posterior.mean
    ),
    "tune": compute_tuned_means,
    "pool": apply_to_statistics(lambda _, statistics: cx.pool(statistics).posterior.mean),
}


@pytest.mark.slow_cases("run-*")
@pytest.mark.parametrize("name", SHARDED_MODEL_CASES)
@pytest.mark.parametrize("mode", ["trace", "run"])
def test_functions_accept_sharded_models_on_an_explicit_mesh(name, mode):
    X, y = problems.draw_gaussian_data(np.random.default_rng(3), 12, 2, (8,))
    mesh = make_mesh(AxisType.Explicit)

    def function(X, y):
        return SHARDED_MODEL_CASES[name](cx.NormalGamma(*problems.UNIT_PRIOR), X, y)

    if mode == "run":
        # The optimisers stop within a tolerance of the optimum.
        tolerance_factor = 1e5 if name in ("tune", "pool") else 1
        assert_close(
            run_sharded(function, mesh, X, y)[0],
            jax.jit(function)(X, y),
            tolerance_factor=tolerance_factor,
        )
        return
    with jax.set_mesh(mesh):
        actual = jax.eval_shape(function, *jax.device_put((X, y), P("devices")))
    assert any(actual.sharding.spec) == (name not in ("cv", "merge"))


@pytest.mark.slow
def test_gradients_through_empirical_bayes_on_an_explicit_mesh():
    X, y = problems.draw_gaussian_data(np.random.default_rng(3), 12, 2, (8,))

    @jax.grad
    def compute_gradient(X, y):
        return SHARDED_MODEL_CASES["scale"](cx.NormalGamma(*problems.UNIT_PRIOR), X, y).sum()

    actual, _ = run_sharded(compute_gradient, make_mesh(AxisType.Explicit), X, y)
    assert_close(actual, jax.jit(compute_gradient)(X, y))


def test_check_and_indexing_work_on_an_explicit_mesh():
    means = np.arange(16.0).reshape(8, 2)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        build = jax.jit(jax.vmap(lambda mean: cx.NormalGamma(mean, 1, 1, 1)))
        states = build(jax.device_put(means, P("devices")))
        cx.check(states)
        replaced = states.at[2].set(states[5])
        assert replaced.mean.sharding.spec[0] == "devices"
        assert_close(replaced.mean, means[[0, 1, 5, 3, 4, 5, 6, 7]])
        assert_close(jax.jit(lambda states: states[None][..., 3][:, None].mean)(states), [[[6, 7]]])


def test_gradients_trace_where_models_share_some_arguments():
    X, y = problems.draw_gaussian_data(np.random.default_rng(6), 5, 2)

    def compute_evidence(mean, precision, y):
        return cx.update(cx.NormalGamma(mean, precision, 1, 1), X, y).log_evidence.sum()

    def sum_over_responses(mean, ys):
        return jax.vmap(compute_evidence, (None, None, 0))(mean, 1.0, ys).sum()

    @jax.shard_map(in_specs=(P(), P("devices")), out_specs=P())
    def sum_over_precisions(mean, precisions):
        return jax.lax.psum(compute_evidence(mean, precisions[0], y), "devices")

    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        for function, batched in [
            (sum_over_responses, np.tile(y, (8, 1))),
            (sum_over_precisions, np.ones(8)),
        ]:
            arguments = np.zeros(2), jax.device_put(batched, P("devices"))
            shared, sharded = jax.eval_shape(jax.grad(function, (0, 1)), *arguments)
            assert not any(jax.typeof(shared).sharding.spec)
            assert sharded.sharding.spec[0] == "devices"


def test_float64_constants_work_inside_shard_map(float32):
    X, y = problems.draw_gaussian_data(np.random.default_rng(6), 5, 2)

    def compute_means(means):
        return cx.update(cx.NormalGamma(means[0], X.T @ X, 1, 1), X, y).mean[None]

    means = np.arange(16.0).reshape(8, 2)
    sharded = jax.shard_map(compute_means, in_specs=P("devices"), out_specs=P("devices"))
    actual, _ = run_sharded(sharded, make_mesh(AxisType.Explicit), means)
    assert_close(actual, (means + np.linalg.lstsq(X, y)[0]) / 2, "float32")


SHARDED_ROW_CASES = {
    "layer": lambda _, X, y: cx.BayesianLinear(2)(X, y, y**2, y < 1).b,
    "AR": lambda *data: cx.update(*data, cx.AR(0.5), nuisance=data[1] ** 2).b,
    "history": lambda prior, X, y: cx.scan(prior, X[:, None], y[:, None], history=True).b,
    "rolling": lambda *data: cx.rolling(*data, 5).b,
    "loo": cx.loo,
    "groups": lambda prior, X, y: cx.condition(prior, cx.compress_groups(X, y, (y > 0) * 1, 2)).b,
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "layer" else pytest.mark.slow)
        for name in SHARDED_ROW_CASES
    ],
)
def test_functions_accept_sharded_rows_on_an_explicit_mesh(name):
    X, y = problems.draw_gaussian_data(np.random.default_rng(5), 16, 2)

    @jax.value_and_grad
    def function(X, y):
        return SHARDED_ROW_CASES[name](cx.NormalGamma(*problems.UNIT_PRIOR), X, y).sum()

    actual, _ = run_sharded(function, make_mesh(AxisType.Explicit), X, y)
    jax.tree.map(assert_close, actual, jax.jit(function)(X, y))


def test_inference_for_few_rows_of_a_wide_state_keeps_its_sharding():
    X, y = problems.draw_gaussian_data(np.random.default_rng(4), 2, 13, (8,))
    prior = cx.NormalGamma(np.zeros(13), 1, 1, 1)
    rows = X[0]

    def compute_inferences(state, rows):
        return cx.predict(state, rows).std, cx.credibility(state, rows)

    def infer_for_models_and_rows(X, y):
        return compute_inferences(fit_batch(prior, X, y), rows), jax.vmap(
            compute_inferences, (None, 0)
        )(prior, X)

    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        actual = jax.eval_shape(infer_for_models_and_rows, *jax.device_put((X, y), P("devices")))
    assert all(leaf.sharding.spec[0] == "devices" for leaf in jax.tree.leaves(actual))


@pytest.mark.slow_cases("*Auto")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_rows_exchange_only_statistics(axis_type):
    X, y = problems.draw_gaussian_data(np.random.default_rng(2), 8000, 3)
    mesh = make_mesh(axis_type)

    @jax.shard_map(mesh=mesh, in_specs=P("devices"), out_specs=P())
    def compress(X, y):
        return cx.merge_across(cx.compress(X, y), "devices")

    def build_evidence_gradient(compress):
        def compute_evidence(X, y, scale):
            return cx.condition(
                cx.NormalGamma(jnp.zeros(3), scale, 1, 1), compress(X, y)
            ).log_evidence

        return lambda X, y: jax.value_and_grad(compute_evidence, (0, 1, 2))(X, y, 2.0)

    actual, collectives = run_sharded(build_evidence_gradient(compress), mesh, X, y)
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(collectives))
    assert (
        shapes
        and max(np.prod([int(size) for size in shape.split(",")]) for shape in shapes) <= 8 * 3 * 3
    )
    jax.tree.map(assert_close, actual, jax.jit(build_evidence_gradient(cx.compress))(X, y))


@pytest.mark.slow
def test_two_processes_merge_to_the_least_squares_fit():
    """Both run in a network namespace of their own, which has loopback and nothing else."""
    unshare_command = ["unshare", "--user", "--map-root-user", "--net", "--uts"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*unshare_command, "true"], capture_output=True).returncode
    ):
        pytest.skip("cannot make a network namespace")
    script = Path(__file__).with_name("two_processes.py")
    result = subprocess.run(
        [*unshare_command, sys.executable, script], capture_output=True, text=True, timeout=180
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("agrees") == 2
