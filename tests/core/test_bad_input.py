import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import conjax as cx
from conjax._host import allocate_aligned
from tests import problems
from tests.oracle import assert_close, assert_posterior_close
from tests.problems import UNIT_PRIOR
from tests.problems import X_SMALL as X
from tests.problems import Y_SMALL as y

pytestmark = pytest.mark.optimised


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"X": X[:, 0]}, ValueError, r"X must have shape \(n, p\), but got \(3,\)"),
        ({"X": X[None]}, ValueError, "vmap"),
        ({"X": X[:, :1]}, ValueError, "X has 1 columns, but the state has 2"),
        ({"X": X + 0j}, TypeError, "X must hold real numbers.*complex"),
        ({"X": [[1, 2], [3]]}, ValueError, "X is not rectangular"),
        ({"X": pd.DataFrame({"a": [1, 2, 3], "b": list("123")})}, TypeError, "X must hold real"),
        ({"y": y[:1]}, ValueError, r"y must have shape \(3,\)"),
        ({"y": 1.0}, ValueError, "y must have shape"),
        ({"y": y[None]}, ValueError, "y must have shape"),
        ({"y": ["1", "2", "4"]}, TypeError, "y must hold real numbers"),
        ({"y": np.ma.masked_equal(y, 2)}, TypeError, "masked array"),
        ({"P": np.ones(2)}, ValueError, "P must be a scalar, weights"),
        ({"P": [1, -1, 1]}, ValueError, "at least 0"),
        ({"P": np.inf}, ValueError, "finite"),
        ({"P": np.triu(np.ones((3, 3)))}, ValueError, "symmetric"),
        ({"P": np.ones((3, 3))}, ValueError, "positive definite"),
        ({"P": cx.Covariance(np.eye(2))}, ValueError, r"V in P must have shape \(3, 3\)"),
        ({"P": cx.AR([[0.1], [0.2]])}, ValueError, "for each of 2 data sets"),
        ({"mask": [0, 2]}, TypeError, "mask must be boolean"),
        ({"mask": [True]}, ValueError, "mask must have one entry for each row"),
        ({"nuisance": np.ones(3)}, ValueError, "nuisance must have shape"),
        ({"state": X}, TypeError, "state must be a NormalGamma"),
    ],
)
def test_update_errors_name_the_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        cx.update(**{"state": cx.NormalGamma(*UNIT_PRIOR), "X": X, "y": y} | arguments)


INVALID_HYPERPARAMETERS = [
    {"mean": [0, np.nan]},
    {"precision": -1.0},
    {"precision": [1, np.inf]},
    {"precision": [[1, 0.5], [0, 1]]},
    {"precision": [[1, 2], [2, 1]]},
    {"precision": [[0, 1e-9], [1e-9, 1]]},
    {"a": np.inf},
    {"b": -1e-30},
]


@pytest.mark.slow_cases("float64-*")
@pytest.mark.parametrize("change", INVALID_HYPERPARAMETERS, ids=str)
def test_invalid_hyperparameters_raise_or_invalidate_only_their_model(dtype, change):
    ((name, value),) = change.items()
    valid = {"mean": np.zeros(2), "precision": np.eye(2), "a": 1.0, "b": 1.0}
    with pytest.raises(ValueError, match=f"^{name} must"):
        cx.NormalGamma(**valid | change)
    valid_value = valid[name] if np.ndim(value) == np.ndim(valid[name]) else np.ones_like(value)
    states = jax.vmap(lambda one: cx.update(cx.NormalGamma(**valid | {name: one}), X, y))(
        jnp.array([valid_value, np.array(value, float)])
    )
    np.testing.assert_array_equal(states.ok, [True, False])
    assert np.isnan([*states.mean[1], states.b[1], states.log_evidence[1]]).all()


def test_concrete_values_are_checked_inside_jit():
    with pytest.raises(ValueError, match="positive definite"):
        jax.jit(lambda y: cx.update(cx.flat_prior(2), X, y, -np.eye(3)))(y)


@pytest.mark.parametrize(
    ("build_precision", "good", "bad"),
    [
        (lambda v: v, 1.0, -1.0),
        (lambda v: v, [1.0, 1, 1], [1, np.nan, 1]),
        (lambda v: v, np.eye(3), np.triu(np.ones((3, 3)))),
        (cx.Covariance, np.eye(3), -np.eye(3)),
        (cx.AR, 0.5, 1.0),
        (cx.AR, [0.1, 0.1, 0.1, 0.1], [0.0, 0, 0, 1.1]),
    ],
)
def test_traced_invalid_precision_invalidates_only_its_model(build_precision, good, bad):
    prior = cx.NormalGamma(*UNIT_PRIOR)
    states = jax.vmap(lambda v: cx.update(prior, X, y, build_precision(v)))(jnp.array([good, bad]))
    assert_posterior_close(states[0], cx.update(prior, X, y, build_precision(good)))
    assert np.isnan([*states.mean[1], states.b[1], states.log_evidence[1]]).all()


@pytest.mark.slow_cases(
    "float32-*-inf", "float32-40-13-*", "float64-40-3-*", "float32-1-2-*", "*-2-14-*"
)
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("n", "p", "k"), [(1, 2, 2), (2, 14, 2), (9, 2, 2), (40, 3, 2), (40, 13, 20)]
)
def test_nonfinite_data_invalidate_only_their_model_or_response(dtype, invalid_value, n, p, k):
    rng = np.random.default_rng(0)
    Xs, Ys = rng.normal(size=(200, n, p)), rng.normal(size=(200, n, k))
    fit_batch = jax.jit(
        jax.vmap(lambda X, Y: cx.update(cx.NormalGamma(jnp.zeros(p), 1, 1, 1), X, Y))
    )
    clean = fit_batch(Xs, Ys)
    is_invalid = np.zeros((200, k), bool)
    Xs[3, -1, -1] = Ys[5, 0, 0] = invalid_value
    is_invalid[3] = is_invalid[5, 0] = True
    states = fit_batch(Xs, Ys)
    np.testing.assert_array_equal(states.ok, ~is_invalid)
    for field in ("mean", "b", "std", "log_evidence"):
        actual, expected = (np.asarray(getattr(state, field)) for state in (states, clean))
        assert np.isnan(actual[is_invalid]).all()
        np.testing.assert_allclose(actual[~is_invalid], expected[~is_invalid], atol=1e-5, rtol=1e-5)


def test_check_names_the_models_and_causes():
    Xs, ys = problems.draw_gaussian_data(np.random.default_rng(1), 6, 2, (5,))
    ys[1, 0] = np.nan
    Xs[2, :, 1] = 0
    ys[4] = 0
    masks = np.arange(6)[None] < np.array([6, 6, 6, 2, 6])[:, None]
    states = jax.vmap(lambda X, y, mask: cx.update(cx.flat_prior(2), X, y, mask=mask))(
        Xs, ys, masks
    )
    cx.check(states[0])
    causes = r"(?s)4 of 5.*\[1\] have NaN.*\[2\].*not identified.*\[3\].*a ≤ 0.*\[4\].*b = 0"
    with pytest.raises(ValueError, match=causes):
        cx.check(states)
    with pytest.raises(TypeError, match="state.ok"):
        jax.jit(cx.check)(states)


def test_frames_lists_and_other_dtypes_give_the_same_posterior(dtype):
    prior = cx.NormalGamma(*UNIT_PRIOR)
    frame = pd.DataFrame({"one": [True] * 3, "x": pd.array([0, 1, 2], "Int64")}, index=[7, 3, 5])
    for design in (frame, X.astype(int).tolist(), X.astype("float16"), np.asfortranarray(X)):
        assert_posterior_close(
            cx.update(prior, design, pd.Series([1, 2, 4])), cx.update(prior, X, y), dtype
        )
    # Left to JAX, these would wrap around in 32 bits.
    large = X.astype(np.int64) * 2**33
    assert_posterior_close(
        cx.update(prior, large, y), cx.update(prior, large.astype(float), y), dtype
    )


def test_values_outside_float32_range_raise(float32):
    for call in (lambda: cx.compress(X, y, 1e-50), lambda: cx.NormalGamma([0], 1e-50, 1, 1)):
        with pytest.raises(ValueError, match="out of float32's range"):
            call()


def test_mismatched_arguments_raise():
    prior = cx.NormalGamma(*UNIT_PRIOR)
    one = cx.compress(X, y)
    two = cx.compress(X, np.c_[y, y])
    other = cx.update(cx.NormalGamma(np.zeros(2), 5, 1, 1), X, y)
    for call, message in [
        (lambda: cx.merge(one, two), "must agree"),
        (lambda: cx.merge(one, axis=0), "batch shape"),
        (lambda: cx.update(prior.broadcast(2), X, y), "has 2 responses"),
        (lambda: cx.combine(prior, other, other), "fitted from this prior"),
        (lambda: cx.combine(cx.NormalGamma([0, 1], 1, 1, 1), prior, prior), "from this prior"),
        (lambda: cx.stack([(X, y), (X[:, :1], y)]), r"datasets\[1\]"),
        (lambda: cx.stack([(X, y), (X, y, -1)]), r"datasets\[1\]: The weights"),
        (lambda: cx.scan(prior, X[None], y[None], np.ones(3)), "Ps must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("n", [900, 9000])
def test_the_caller_may_overwrite_its_buffers(dtype, n):
    Xs, ys = (
        a.astype(dtype) for a in problems.draw_gaussian_data(np.random.default_rng(0), n, 3, (40,))
    )
    weights = np.random.default_rng(1).uniform(1, 2, ys.shape).astype(dtype)
    # JAX reads only aligned arrays in place.
    buffers = [allocate_aligned(array.shape[1:], dtype) for array in (Xs, ys, weights)]

    def iterate_reused_buffers():
        for data in zip(Xs, ys, weights, strict=True):
            for buffer, part in zip(buffers, data, strict=True):
                buffer[:] = part
            yield buffers

    state = functools.reduce(
        lambda s, data: cx.update(s, *data), iterate_reused_buffers(), cx.flat_prior(3)
    )
    rows = (np.dstack([Xs, ys]) * weights[..., None].astype(float) ** 0.5).reshape(-1, 4)
    assert_close(state.b, np.linalg.lstsq(rows[:, :3], rows[:, 3])[1][0] / 2, dtype)
    np.testing.assert_array_equal(cx.stack(iterate_reused_buffers())[0], Xs)


def test_check_says_when_float32_may_be_the_cause(float32):
    seconds = np.arange(50.0)
    state = cx.update(cx.flat_prior(2), np.c_[np.ones(50), 1.7e9 + seconds], np.sin(seconds))
    with pytest.raises(ValueError, match="Centre it, or enable x64"):
        cx.check(state)
