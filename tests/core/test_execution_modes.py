"""JAX's other execution modes: exported, without `jit`, and with strict promotion."""

import chex
import jax
import numpy as np
import pytest

import conjax as cx
from tests import oracle, problems
from tests.oracle import assert_close


@pytest.fixture
def data(float32):
    return [
        part.astype("float32")
        for part in problems.draw_gaussian_data(np.random.default_rng(0), 9, 2)
    ]


def fit_model(X, y):
    return cx.update(cx.NormalGamma(*problems.UNIT_PRIOR), X, y)


def test_an_export_for_two_platforms_matches_the_oracle(data):
    exported = jax.export.export(
        jax.jit(lambda *data: fit_model(*data).mean), platforms=["cpu", "cuda"]
    )
    expected = oracle.compute_posterior(problems.UNIT_PRIOR, data).mean
    assert_close(exported(*data).call(*data), expected, "float32")


def test_predict_exports_with_a_symbolic_row_count_and_update_raises(data):
    state = fit_model(*data)
    X, _ = data
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), "float32")
    std = jax.jit(lambda X: cx.predict(state, X).std)
    assert_close(jax.export.export(std)(rows).call(X), std(X), "float32")
    with pytest.raises(TypeError, match="symbolic number of rows"):
        jax.export.export(jax.jit(lambda X: fit_model(X, X[:, 0]).mean))(rows)


def test_an_export_of_states_is_serialised(data):
    pytest.importorskip("flatbuffers")

    @jax.jit
    def step(state, X, y):
        posterior = cx.update(state, X, y)
        return posterior, cx.predict(posterior, X)

    state = fit_model(*data)
    serialized = jax.export.export(step)(state, *data).serialize()
    actual = jax.export.deserialize(serialized).call(state, *data)
    chex.assert_trees_all_close(actual, step(state, *data), rtol=1e-6, atol=1e-6)
    assert isinstance(actual[0], cx.NormalGamma)


def test_a_float64_state_needs_x64():
    X, y = problems.X_SMALL, problems.Y_SMALL
    state = fit_model(X, y)
    statistics = cx.compress(X, y)
    batch = jax.tree.map(lambda leaf: leaf[None], state)
    calls = [
        lambda: state.mean,
        lambda: state.a,
        lambda: state.as_prior(),
        lambda: batch[0],
        lambda: statistics.count,
        lambda: cx.update(state, X, y),
        lambda: cx.condition(cx.flat_prior(2), statistics),
        lambda: cx.sample(state, jax.random.key(0)),
    ]
    with jax.enable_x64(False):
        for call in calls:
            with pytest.raises(ValueError, match="holds float64, but x64 is off"):
                call()
        assert "dtype=float64" in repr(state)


@pytest.mark.slow
def test_results_are_the_same_with_jit_disabled(data):
    def compute_results(X, y):
        windows = cx.rolling(cx.NormalGamma(*problems.UNIT_PRIOR), X, y, 3)
        return windows.mean, cx.predict(fit_model(X, y), X).scale

    with jax.disable_jit():
        actual = compute_results(*data)
    for actual_part, expected_part in zip(actual, compute_results(*data), strict=True):
        assert_close(actual_part, expected_part, "float32")


def test_functions_trace_under_strict_dtype_promotion(data):
    def compute_results(X, y):
        groups = cx.compress_groups(X, y, np.arange(9) % 2, 2)
        return cx.empirical_bayes(cx.g_prior(X, 2.0, intercept=True), groups).posterior.mean

    with jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(compute_results, *data).dtype == "float32"
