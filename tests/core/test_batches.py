import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import conjax as cx
from tests import oracle, problems
from tests.compilations import count_compilations
from tests.oracle import assert_close, assert_posterior_close


def fit_model(scale, X, y, weights):
    return cx.update(cx.NormalGamma(jnp.ones(2), scale, 2, 1), X, y, weights)


def compute_expected(scale, X, y, weights):
    return oracle.compute_posterior((np.ones(2), scale, 2, 1), (X, y, np.diag(1 / weights)))


def draw_arguments(batch):
    rng = np.random.default_rng(0)
    return (
        rng.uniform(1, 2, batch),
        *problems.draw_gaussian_data(rng, 7, 2, batch),
        rng.uniform(1, 2, (*batch, 7)),
    )


def select_arguments(arguments, axes, index):
    """The arguments that `jax.vmap` with these `axes` passes to the model at `index`."""
    return [leaf[index] if axis == 0 else leaf for leaf, axis in zip(arguments, axes, strict=True)]


@pytest.mark.parametrize("axes", list(itertools.product([0, None], repeat=4))[:-1], ids=str)
def test_vmap_over_any_arguments_matches_the_oracle(axes):
    batched = draw_arguments((3,))
    arguments = [leaf if axis == 0 else leaf[-1] for leaf, axis in zip(batched, axes, strict=True)]
    states = jax.vmap(fit_model, axes)(*arguments)
    assert states.batch_shape == (3,)
    for model, state in enumerate(states):
        assert_posterior_close(state, compute_expected(*select_arguments(arguments, axes, model)))


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ((0, 0, 0, 0), (0, 0, 0, 0)),
        ((0, None, None, None), (None, 0, 0, 0)),
        ((None, 0, 0, 0), (0, None, None, None)),
        ((None, None, 0, None), (0, 0, None, None)),
        ((None, 0, 0, None), (None, None, 0, None)),
    ],
    ids=str,
)
def test_nested_vmap_matches_the_oracle(outer, inner):
    arguments = [
        leaf[slice(None) if first == 0 else 1, slice(None) if second == 0 else 2]
        for leaf, first, second in zip(draw_arguments((3, 4)), outer, inner, strict=True)
    ]
    states = jax.vmap(jax.jit(jax.vmap(fit_model, inner)), outer)(*arguments)
    assert states.batch_shape == (3, 4)
    covariance, log_evidence = np.asarray(states.covariance), np.asarray(states.log_evidence)
    for i, j in np.ndindex(3, 4):
        expected = compute_expected(
            *select_arguments(select_arguments(arguments, outer, i), inner, j)
        )
        assert_posterior_close(states[i, j], expected)
        assert_close(covariance[i, j], expected.covariance)
        assert_close(log_evidence[i, j], expected.log_evidence)


@pytest.mark.slow_cases("(0, 0, None, None)-9-*", "(None, *-600-*")
@pytest.mark.parametrize(("models", "n", "p"), [(600, 30, 2), (9, 400, 28)])
@pytest.mark.parametrize(
    "axes", [(None, None, None, 0), (0, None, 0, 0), (0, 0, None, None)], ids=str
)
def test_large_batches_with_shared_arguments_match_the_normal_equations(models, n, p, axes):
    rng = np.random.default_rng(3)
    X, y = problems.draw_gaussian_data(rng, n, p, (models,))
    batched = rng.uniform(1, 2, models), X, y, rng.uniform(1, 2, (models, n))

    def compute_mean(scale, *data):
        return cx.update(cx.NormalGamma(np.zeros(p), scale, 1, 1), *data).mean

    arguments = [leaf if axis == 0 else leaf[-1] for leaf, axis in zip(batched, axes, strict=True)]
    means = np.asarray(jax.jit(jax.vmap(compute_mean, axes))(*arguments))
    for model in range(models):
        scale, X, y, weights = select_arguments(arguments, axes, model)
        weighted = X.T * weights[None]
        assert_close(means[model], np.linalg.solve(weighted @ X + scale * np.eye(p), weighted @ y))


@pytest.mark.parametrize("a", [2, 1e5], ids=["weak", "strong"])
@pytest.mark.parametrize(("n", "k"), [(1, 3), (3, 900), (40, 200), (2500, 5)])
def test_b_and_its_gradient_match_for_responses_that_share_a_prior(n, k, a):
    rng = np.random.default_rng(4)
    X, Y, centre = rng.normal(size=(n, 3)), rng.normal(size=(2, n, k)), rng.normal(size=3)

    def compute_b(centre, Y):
        return cx.update(cx.NormalGamma(centre, 1, a, 1), X, Y).b

    def compute_expected_b(centre, Y):
        residuals = Y - (X @ centre)[:, None]
        shift = X.T @ residuals
        explained = shift * jnp.linalg.solve(X.T @ X + np.eye(3), shift)
        return 1 + (jnp.sum(residuals**2, 0) - jnp.sum(explained, 0)) / 2

    def evaluate_with_vjp(function):
        def evaluate(centre, Y):
            values, pull_back = jax.vjp(jax.vmap(function, (None, 0)), centre, Y)
            return values, pull_back(values)

        return jax.jit(evaluate)(centre, Y)

    jax.tree.map(assert_close, evaluate_with_vjp(compute_b), evaluate_with_vjp(compute_expected_b))


@pytest.mark.parametrize("size", [0, 1])
def test_batches_of_size_zero_and_one_match_the_oracle(size):
    arguments = draw_arguments((size,))
    states = jax.vmap(fit_model)(*arguments)
    expected = [compute_expected(*model).mean for model in zip(*arguments, strict=True)]
    assert_close(states.mean, np.reshape(expected, (size, 2)))
    assert states.ok.all()


def test_merging_no_statistics_gives_no_data():
    statistics = jax.vmap(cx.compress)(np.ones((3, 5, 2)), np.ones((3, 5)))
    state = cx.condition(cx.NormalGamma([1.0, 2], 1, 2, 3), cx.merge(statistics[:0], axis=0))
    np.testing.assert_allclose([*state.mean, state.a, state.b], [1, 2, 2, 3])


def test_condition_and_merge_broadcast():
    scales, X, y, weights = draw_arguments((3, 4))
    statistics = jax.vmap(jax.vmap(cx.compress))(X, y, weights)
    priors = jax.vmap(lambda scale: cx.NormalGamma(jnp.ones(2), scale, 2, 1))(scales[:, 0])
    states = cx.condition(priors[:, None], statistics[0])
    for i, j in np.ndindex(3, 4):
        expected = compute_expected(scales[i, 0], X[0, j], y[0, j], weights[0, j])
        assert_posterior_close(states[i, j], expected)
    for i, state in enumerate(cx.update(priors, X[0, 1], y[0, 1], weights[0, 1])):
        assert_posterior_close(state, states[i, 1])
    for axis in (0, -1):
        for index, state in enumerate(cx.condition(priors[0], cx.merge(statistics, axis=axis))):
            part = np.s_[:, index] if axis == 0 else index
            rows = X[part].reshape(-1, 2), y[part].ravel(), weights[part].ravel()
            assert_posterior_close(state, compute_expected(scales[0, 0], *rows))


def test_a_bandit_updates_one_traced_arm():
    _, X, y, _ = draw_arguments((5,))
    prior = cx.NormalGamma(*problems.UNIT_PRIOR)
    arms = jnp.array([2, 0, 2, 2, 0])

    def update_arm(states, step):
        arm, X, y = step
        return states.at[arm].set(cx.update(states[arm], X, y)), None

    states, _ = jax.lax.scan(update_arm, jax.vmap(lambda: prior, axis_size=3)(), (arms, X, y))
    for arm in range(3):
        assert_posterior_close(states[arm], cx.scan(prior, X[arms == arm], y[arms == arm]))
    assert np.isnan(jax.jit(lambda arm: states[arm].mean)(3)).all()
    for index in (3, (0, 0)):
        with pytest.raises(IndexError, match="batch shape"):
            states[index]


@pytest.mark.parametrize(
    "index",
    [-1, np.int8(1), (1, -2), [2, 0], ([0, 2], 1), np.array([True, False, True]), np.s_[1:, None]],
    ids=str,
)
def test_indices_work_as_in_numpy(index):
    rates = np.arange(1.0, 7).reshape(3, 2)
    states = jax.vmap(jax.vmap(lambda b: cx.NormalGamma(np.zeros(2), 1, 1, b)))(rates)
    np.testing.assert_array_equal(states[index].b, rates[index], strict=True)
    replaced = states.at[index].set(states[0, 0])
    rates[index] = 1
    np.testing.assert_array_equal(replaced.b, rates)


def test_jax_arrays_work_as_indices():
    states = jax.vmap(lambda b: cx.NormalGamma(np.zeros(2), 1, 1, b))(np.array([1.0, 0, 3]))
    np.testing.assert_array_equal(states[states.ok].b, [1, 3])
    np.testing.assert_array_equal(states.at[jnp.argmin(states.b)].set(states[2]).b, [1, 3, 3])


def test_a_loop_over_models_compiles_each_step_once():
    states = jax.vmap(lambda a: cx.NormalGamma(np.zeros(5), 1, a, 1))(np.arange(9.0))
    with count_compilations() as compilations:
        for index, state in enumerate(states):
            assert float(state.a) == index
            states = states.at[index].set(state)
    assert len(compilations) <= 3


def test_a_large_batch_takes_less_memory_than_its_input(float32, on_cpu):
    models, n, p = 12_007, 50, 20
    X, y = problems.draw_gaussian_data(np.random.default_rng(2), n, p, (models,))
    X[-2, :, 1] = X[-2, :, 0]
    means = jax.jit(jax.vmap(lambda X, y: cx.update(cx.flat_prior(p), X, y).mean))
    compiled = means.lower(X, y).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * X.size
    actual = np.asarray(compiled(X, y))
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(actual).any(axis=1)), [models - 2])
    valid = np.arange(models) != models - 2
    expected = np.linalg.solve((X.mT @ X)[valid], (X.mT @ y[..., None])[valid])[..., 0]
    oracle.assert_each_close(actual[valid], expected, "float32")


def test_repeat_calls_and_new_row_counts_do_not_recompile():
    rng = np.random.default_rng(1)

    def update_with_each_precision(state, rows):
        X, y = problems.draw_gaussian_data(rng, 11, 2)
        for P in (None, rng.uniform(), rng.uniform(size=11), cx.AR(rng.uniform())):
            state = cx.update(state, X, y, P, np.arange(11) < rows)
        assert state.ok
        return state

    with count_compilations() as compilations:
        state = update_with_each_precision(cx.NormalGamma(*problems.UNIT_PRIOR), 11)
        assert compilations
        compilations.clear()
        update_with_each_precision(update_with_each_precision(state, 4), 9)
        update_with_each_precision(cx.NormalGamma(np.ones(2), 3.0, 2.0, 5.0), 1)
        assert not compilations

    step = jax.jit(chex.assert_max_traces(lambda *args: cx.update(*args), n=1))
    state = cx.flat_prior(2)
    for _ in range(3):
        state = step(state, *problems.draw_gaussian_data(rng, 5, 2))


def test_results_have_the_dtype_of_the_state():
    X, y = problems.X_SMALL, problems.Y_SMALL
    for dtype, other in [("float32", "float64"), ("float64", "float32")]:
        prior = cx.flat_prior(2, dtype)
        data = (X.astype(other), y.astype(other))
        states = [jax.eval_shape(cx.update, prior, *data, P) for P in (2.0, cx.AR(0.5), np.eye(3))]
        states.append(jax.eval_shape(cx.condition, prior, jax.eval_shape(cx.compress, *data)))
        for state in [*states, cx.update(prior, *data)]:
            chex.assert_trees_all_equal_shapes_and_dtypes(state, prior)
            mean, evidence = jax.eval_shape(lambda s: (s.mean, s.restricted_log_evidence), state)
            assert mean.dtype == evidence.dtype == dtype


def test_a_float64_state_on_the_host_becomes_all_float32_without_x64():
    prior = jax.device_get(cx.NormalGamma(*problems.UNIT_PRIOR))
    with jax.enable_x64(False):
        state = cx.update(prior, problems.X_SMALL, problems.Y_SMALL)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, cx.flat_prior(2))


def test_repr_shows_the_parameters():
    state = cx.update(cx.NormalGamma(*problems.UNIT_PRIOR), problems.X_SMALL, problems.Y_SMALL)
    for part in ("mean=[0.8", "a=2.5", "b=2.36667", "batch_shape=()"):
        assert part in repr(state)
    batch_repr = repr(jax.vmap(lambda: state, axis_size=10_000)())
    assert "batch_shape=(10000,)" in batch_repr and len(batch_repr) < 400
