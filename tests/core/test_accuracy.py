"""The numerical guarantees: QR's accuracy at every shape, and streams that do not drift."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import conjax as cx
from tests import oracle, problems
from tests.accuracy import (
    assert_as_accurate_as_qr,
    assert_batch_as_accurate_as_qr,
    fit_by_householder_qr,
    read_moments,
)

pytestmark = pytest.mark.optimised

NIST = "Filip Longley NoInt1 NoInt2 Norris Pontius Wampler1 Wampler2 Wampler3 Wampler4 Wampler5"


fit_batch = jax.jit(jax.vmap(lambda X, y: cx.update(cx.flat_prior(X.shape[1]), X, y)))

# These shapes put models or columns in the lanes, with one row segment or several.
SHAPES = [(1, 30, 4), (5, 40, 4), (997, 33, 4), (541, 61, 10), (190, 2001, 3), (901, 70, 13)]
SHAPES += [(9, 400, 28), (1, 13_001, 13), (12, 90, 41), (131, 11, 4)]


@pytest.mark.slow_cases("float32-9-*", "float32-541-*", "float32-190-*", "*-41", "*-13001-*")
@pytest.mark.parametrize(("models", "n", "p"), SHAPES)
def test_accuracy_matches_qr_at_any_conditioning(dtype, models, n, p):
    rng = np.random.default_rng(n)
    max_offset = 1e3 if dtype == "float32" else 1e9
    for offset, noise in [
        (0, 1),
        (3, 0.3),
        (30, 0.01),
        (max_offset, 1),
        (0, 1 / max_offset),
        (0, 1e-5),
    ]:
        X, y = (
            a.astype(dtype)
            for a in problems.draw_correlated_data(rng, n, p, (models,), offset, noise)
        )
        moments = read_moments(fit_batch(X, y))
        assert_as_accurate_as_qr(moments.select(-1), X[-1], y[-1])
        if models > 1:
            assert_batch_as_accurate_as_qr(moments, X, y)


@pytest.mark.slow_cases("float32-*-400-28")
@pytest.mark.parametrize(("models", "n", "p"), [(997, 33, 4), (901, 70, 13), (9, 400, 28)])
@pytest.mark.parametrize(
    "draw_data",
    [problems.draw_gaussian_data, problems.draw_correlated_data],
    ids=["white", "realistic"],
)
def test_ill_conditioned_models_stay_accurate_in_a_well_conditioned_batch(
    dtype, models, n, p, draw_data
):
    rng = np.random.default_rng(0)
    X, y = draw_data(rng, n, p, (models,))
    X[5, :, 2] = X[5, :, 1] * (1 + (1e-4 if dtype == "float32" else 1e-11) * rng.normal(size=n))
    # One row holds nearly all of this column.
    X[6, :, 1] = 1e-6 * rng.normal(size=n) + (np.arange(n) == n - 1)
    X[7, 0, 0] = np.nan
    X, y = X.astype(dtype), y.astype(dtype)
    states = fit_batch(X, y)
    np.testing.assert_array_equal(np.flatnonzero(~states.ok), [7])
    moments = read_moments(states)
    for model in (4, 5, 6, 8):
        assert_as_accurate_as_qr(moments.select(model), X[model], y[model])
    easy = np.delete(np.arange(models), [5, 6, 7])
    assert_batch_as_accurate_as_qr(moments.select(easy), X[easy], y[easy])


@pytest.mark.slow_cases("float32-1-*", "*-12-12", "float64-7-7")
@pytest.mark.parametrize(("n", "p"), [(1, 5), (7, 7), (12, 12)])
def test_small_updates_of_many_models_match_qr(dtype, n, p):
    rng = np.random.default_rng(14)
    models = 601
    X, y = (
        a.astype(dtype) for a in problems.draw_correlated_data(rng, 40 + n, p, (models,), 3, 0.01)
    )
    X[70, -1, 0] = np.nan
    earlier = jax.vmap(cx.compress)(X[:, :40], y[:, :40])
    states = jax.vmap(cx.update)(cx.condition(cx.flat_prior(p), earlier), X[:, 40:], y[:, 40:])
    np.testing.assert_array_equal(np.flatnonzero(~states.ok), [70])
    moments = read_moments(states)
    for model in (0, 71, -1):
        assert_as_accurate_as_qr(moments.select(model), X[model], y[model])
    valid = np.arange(models) != 70
    assert_batch_as_accurate_as_qr(moments.select(valid), X[valid], y[valid])


def test_small_updates_of_a_wide_state_match_least_squares(dtype):
    rng = np.random.default_rng(16)
    n = 37
    p = 131
    X, Y = (rng.normal(size=(6 * n, width)).astype(dtype) for width in (p, 3))
    # Zero pivots coincide with zero columns, and the columns do not divide into whole vectors.
    X[: 4 * n, [0, 70, -1]] = 0
    Y[40, 0] = np.nan
    state = cx.scan(cx.flat_prior(p), X.reshape(6, n, p), Y.reshape(6, n, 3), history=True)[-1]
    np.testing.assert_array_equal(state.ok, [False, True, True])
    mean, squares, *_ = np.linalg.lstsq(X.astype(float), Y[:, 1:])
    oracle.assert_close(state.mean[1:], mean.T, dtype)
    oracle.assert_close(state.b[1:], squares / 2, dtype)


@pytest.mark.parametrize("n", [9, 24])
def test_small_and_large_increments_in_one_batch_match_qr(n):
    rng = np.random.default_rng(17)
    p = 19
    initial_counts = np.array([220, 0, 20])
    X, y = problems.draw_correlated_data(rng, 220 + n, p, (3,), offset=1e5, noise=1e-3)
    mask = np.arange(220 + n) >= 220 - initial_counts[:, None]
    earlier = jax.vmap(cx.update, (None, 0, 0, None, 0))(
        cx.flat_prior(p), X[:, :220], y[:, :220], None, mask[:, :220]
    )
    states = jax.vmap(cx.update)(earlier, X[:, 220:], y[:, 220:])
    for model in np.flatnonzero(initial_counts + n > p):
        assert_as_accurate_as_qr(states[model], X[model, mask[model]], y[model, mask[model]])


def test_long_sums_of_equal_terms_do_not_accumulate_error():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 4001, 2))
    # The rounding errors of a constant column all have one sign.
    X[..., 0] = rng.uniform(1, 2, (100, 1))
    y = rng.uniform(30, 46, (100, 1)) + rng.normal(size=(100, 4001))
    expected = [fit_by_householder_qr(*data)[2] for data in zip(X, y, strict=True)]
    np.testing.assert_allclose(fit_batch(X, y).b, expected, rtol=oracle.TOLERANCE["float64"])


@pytest.mark.slow_cases("*-13001-*")
@pytest.mark.parametrize(("models", "n", "p"), [(997, 33, 4), (9, 400, 28), (1, 13_001, 13)])
@pytest.mark.parametrize("gap", [1, 1e-3, 1e-6])
def test_update_after_a_nearly_collinear_fit_matches_qr(models, n, p, gap):
    rng = np.random.default_rng(8)
    X, later = rng.normal(size=(2, models, n, p))
    X[..., 0], X[..., 3] = 1, X[..., 3] + X[..., 2]
    X[..., 2] = X[..., 1] + gap * X[..., 2]
    all_rows = np.concatenate([X, later], axis=1)
    y = all_rows @ rng.normal(size=p) + 1e-4 * rng.normal(size=(models, 2 * n))
    states = fit_batch(X, y[:, :n])
    updated = [read_moments(state) for state in map(cx.update, states, later, y[:, n:])]
    assert_as_accurate_as_qr(updated[-1], all_rows[-1], y[-1])
    if models > 1:
        moments = jax.tree.map(lambda *fields: np.stack(fields), *updated)
        assert_batch_as_accurate_as_qr(moments, all_rows, y)


@pytest.mark.slow_cases("float32-9-*")
@pytest.mark.parametrize(("models", "n", "p"), [(997, 33, 4), (901, 70, 13), (9, 400, 28)])
def test_later_data_identify_a_zero_column(dtype, models, n, p):
    X, y = (
        a.astype(dtype)
        for a in problems.draw_gaussian_data(np.random.default_rng(12), n, p, (models,))
    )
    X[-1, :, 2] = 0
    states = fit_batch(X, y)
    np.testing.assert_array_equal(np.flatnonzero(~states.ok), [models - 1])
    state = cx.update(states[-1], X[0], y[0])
    assert_as_accurate_as_qr(state, np.r_[X[-1], X[0]], np.r_[y[-1], y[0]])


@pytest.mark.slow_cases("float32-5-*", "float32-1-5301-*", "float64-1-100003-*", "float32-997-*")
@pytest.mark.parametrize(
    ("models", "n", "p"),
    [(997, 33, 4), (1, 600_001, 3), (1, 100_003, 13), (5, 701, 128), (1, 5301, 200)],
)
def test_large_inputs_with_weights_masks_and_a_prior_match_qr(dtype, models, n, p):
    rng = np.random.default_rng(6)
    X, y = (a.astype(dtype) for a in problems.draw_correlated_data(rng, n, p, (models,), 3, 0.03))
    weights = 4.0 ** rng.integers(-1, 2, y.shape)
    mask = rng.random(y.shape) < 0.9
    prior = cx.NormalGamma(np.ones(p), 4, 1, 1)
    holes = np.where(mask, 0, np.nan)
    states = jax.vmap(cx.update, (None, 0, 0, 0, 0))(prior, X, y + holes, weights, mask)
    means, rates = np.asarray(states.mean), np.asarray(states.b)
    for model in range(models):
        rows = (np.c_[X[model], y[model]] * np.sqrt(weights[model, :, None]))[mask[model]]
        rows = np.r_[rows, 2 * np.c_[np.eye(p), np.ones(p)]]
        mean, _, b = fit_by_householder_qr(rows[:, :p], rows[:, p])
        column_norms = np.linalg.norm(rows[:, :p], axis=0)
        oracle.assert_close(means[model] * column_norms, mean * column_norms, dtype)
        oracle.assert_close(rates[model], 1 + b, dtype)


@pytest.mark.slow_cases("float32-*")
@pytest.mark.parametrize(("n", "p", "k"), [(1024, 1, 1), (256, 1, 16), (3, 1, 681), (4, 44, 1)])
def test_extreme_aspect_ratios_match_the_normal_equations(dtype, n, p, k):
    rng = np.random.default_rng(7)
    X, Y = rng.normal(size=(n, p)), rng.normal(size=(n, k))
    state = cx.update(cx.NormalGamma(np.zeros(p), 1, 1, 1), X, Y)
    oracle.assert_close(state.mean, np.linalg.solve(X.T @ X + np.eye(p), X.T @ Y).T, dtype)


@pytest.mark.parametrize("k", [2, 3000])
def test_many_responses_with_small_residuals_match_qr(dtype, k):
    rng = np.random.default_rng(1)
    X, low_noise_y = problems.draw_correlated_data(rng, 150, 5, noise=1e-3)
    X, Y = X.astype(dtype), np.c_[rng.normal(size=(150, k - 1)), low_noise_y].astype(dtype)
    states = jax.vmap(lambda y: cx.update(cx.flat_prior(5), X, y), 1)(Y)
    moments = read_moments(states)
    for j in (0, k - 1):
        assert_as_accurate_as_qr(moments.select(j), X, Y[:, j])
    designs = np.broadcast_to(X, (k - 1, *X.shape))
    assert_batch_as_accurate_as_qr(moments.select(np.s_[:-1]), designs, Y.T[:-1])


@pytest.mark.parametrize("noise", [1e-3, 0])
def test_many_models_with_tens_of_responses_match_qr_in_float32(float32, noise):
    rng = np.random.default_rng(18)
    X, low_noise_y = problems.draw_correlated_data(rng, 50, 3, (30,), noise=noise)
    X = X.astype("float32")
    Y = np.dstack([rng.normal(size=(30, 50, 44)), low_noise_y]).astype("float32")
    moments = read_moments(fit_batch(X, Y))
    for j in (0, -1):
        assert_as_accurate_as_qr(moments.select((-1, j)), X[-1], Y[-1, :, j])
    for j in range(Y.shape[-1]):
        assert_batch_as_accurate_as_qr(moments.select(np.s_[:, j]), X, Y[..., j])


@pytest.mark.slow_cases("float32-2*", "float64-67-*")
@pytest.mark.parametrize(("n", "p"), [(67, 3), (2111, 16)])
def test_many_responses_with_weights_and_masks_match_least_squares(dtype, n, p):
    rng = np.random.default_rng(15)
    k = 600
    X = rng.normal(size=(n, p)).astype(dtype)
    mask = np.arange(n) % 7 > 0
    Y = (X @ rng.normal(size=(p, k)) + rng.normal(size=(n, k))).astype(dtype)
    Y[~mask] = np.nan
    Y[1, 0] = np.inf
    weights = 4.0 ** rng.integers(-1, 2, n)
    state = jax.jit(cx.update)(cx.flat_prior(p), X, Y, weights, mask)
    np.testing.assert_array_equal(np.flatnonzero(~state.ok), [0])
    whitened = ((np.sqrt(weights)[:, None] * part)[mask] for part in (X, Y[:, 1:]))
    mean, squares, *_ = np.linalg.lstsq(*whitened)
    oracle.assert_close(state.mean[1:], mean.T, dtype)
    oracle.assert_close(state.b[1:], squares / 2, dtype)


@pytest.mark.slow_cases(
    "float32-99-*", "float32-9-*", "float32-40-*", "float64-99-*", "float64-997-*"
)
@pytest.mark.parametrize(
    ("models", "n", "p", "k"), [(997, 33, 3, 6), (99, 70, 13, 2), (9, 400, 28, 2), (40, 90, 7, 12)]
)
def test_a_few_responses_are_independent(dtype, models, n, p, k):
    rng = np.random.default_rng(9)
    X, low_noise_y = problems.draw_correlated_data(rng, n, p, (models,), noise=1e-3)
    X = X.astype(dtype)
    Y = np.dstack([rng.normal(size=(models, n, k - 1)), low_noise_y]).astype(dtype)
    Y[0, 5, 0] = np.nan
    states = fit_batch(X, Y)
    np.testing.assert_array_equal(np.argwhere(~states.ok), [[0, 0]])
    moments = read_moments(states)
    for model, j in [(0, -1), (1, 0), (1, -1)]:
        assert_as_accurate_as_qr(moments.select((model, j)), X[model], Y[model, :, j])
    for j in range(k):
        valid = np.isfinite(Y[..., j]).all(axis=1)
        assert_batch_as_accurate_as_qr(moments.select((valid, j)), X[valid], Y[valid, :, j])


@pytest.mark.slow_cases("float32-301-14-*", "float32-5003-*", "float64-1500-*")
@pytest.mark.parametrize(
    ("dtype", "n", "p", "k"),
    [
        ("float64", 301, 14, 2),
        ("float32", 301, 14, 3),
        ("float32", 301, 23, 1),
        ("float32", 5003, 70, 2),
        ("float64", 1500, 97, 1),
    ],
    indirect=["dtype"],
)
def test_wide_models_with_a_zero_column_match_least_squares(dtype, n, p, k):
    rng = np.random.default_rng(13)
    X = rng.normal(size=(30, n, p)) + 1
    X[0, :, -1] = 0
    Y = X @ rng.normal(size=(30, p, k)) + rng.normal(size=(30, n, k))
    X = X.astype(dtype)
    Y = Y.astype(dtype)
    prior = cx.NormalGamma(np.ones(p), 4, 1, 1)
    states = jax.vmap(cx.update, (None, 0, 0))(prior, X, Y)
    means, rates = np.asarray(states.mean), np.asarray(states.b)
    for model in range(len(X)):
        design, responses = np.r_[X[model], 2 * np.eye(p)], np.r_[Y[model], np.full((p, k), 2.0)]
        mean, squares, *_ = np.linalg.lstsq(design, responses)
        oracle.assert_close(means[model], mean.T, dtype)
        oracle.assert_close(rates[model], 1 + squares / 2, dtype)


def read_nist(path):
    lines = path.read_text().splitlines()
    header = "\n".join(lines[:60])
    certified = re.findall(r"^\s*B(\d+)\s+(\S+)\s+(\S+)\s*$", header, re.MULTILINE)
    powers, mean, standard_error = np.array(certified, float).T
    noise_std = float(re.search(r"Residual\s+Standard Deviation\s+(\S+)", header)[1])
    data = np.loadtxt(lines[60:])
    y, x = data[:, 0], data[:, 1:]
    X = x**powers if x.shape[1] == 1 else np.c_[np.ones(len(y)), x]
    return X, y, mean, standard_error, noise_std


@pytest.mark.slow_cases("[37]-*", "batch-[LNPW]*")
@pytest.mark.parametrize("name", NIST.split())
@pytest.mark.parametrize("method", ["whole", "batch", 1, 3, 7])
def test_results_match_nist_certified_values(reference_data, name, method):
    X, y, mean, standard_error, noise_std = read_nist(reference_data / "nist" / f"{name}.dat")
    n = len(X)
    prior = cx.flat_prior(X.shape[1])
    if method == "whole":
        state = cx.update(prior, X, y)
    elif method == "batch":
        state = fit_batch(np.repeat(X[None], 2000, 0), np.repeat(y[None], 2000, 0))
    else:
        chunks = [
            (X[start : start + method], y[start : start + method]) for start in range(0, n, method)
        ]
        state = cx.scan(prior, *cx.stack(chunks), history=True)[-1]
    # Ten times the error of Householder QR, which rounding the powers of x also costs.
    rtol = {"Filip": 1e-6, "Wampler4": 2e-7, "Wampler5": 2e-5, "Longley": 1e-10}
    rtol = rtol.get(name, 1e-8 if name.startswith("Wampler") else 1e-11)
    np.testing.assert_allclose(state.mean, np.broadcast_to(mean, state.mean.shape), rtol=rtol)
    a = np.asarray(state.a)
    actual = np.sqrt(np.asarray(state.b) / a)
    np.testing.assert_allclose(actual, noise_std, rtol=rtol, atol=1e-15 * np.abs(y).max())
    if noise_std and np.all(a > 1):
        scale = np.asarray(state.std) * np.sqrt((a - 1) / a)[..., None]
        np.testing.assert_allclose(scale, np.broadcast_to(standard_error, scale.shape), rtol=rtol)


def scan_updates(prior, Xs, ys):
    return jax.lax.scan(lambda state, data: (cx.update(state, *data), None), prior, (Xs, ys))[0]


@pytest.mark.slow_cases("float32-100000-*")
@pytest.mark.parametrize(
    ("steps", "n", "p"), [(10**6, 1, 4), (10**5, 1, 14), (10**5, 10, 4), (10**4, 20, 14)]
)
def test_streams_do_not_drift(dtype, steps, n, p):
    X, y = problems.draw_correlated_data(
        np.random.default_rng(2), steps * n, p, offset=3, noise=0.5
    )
    X, y = X.astype(dtype), y.astype(dtype)
    state = scan_updates(cx.flat_prior(p), X.reshape(steps, n, p), y.reshape(steps, n))
    expected = fit_by_householder_qr(X.astype(float), y.astype(float))
    tolerance = {"float32": 1e-4, "float64": 1e-11}[dtype]
    for actual_field, expected_field in zip(read_moments(state), expected, strict=True):
        np.testing.assert_allclose(actual_field, expected_field, rtol=tolerance)
    assert state.a == (steps * n - p) / 2


@pytest.mark.slow_cases("float32-40")
@pytest.mark.parametrize("p", [2, 14, 40])
def test_updates_below_one_ulp_accumulate(dtype, p):
    large_value = 2.0 ** (np.finfo(dtype).nmant + 3)
    prior = cx.NormalGamma(np.zeros(p), large_value, large_value, 1)
    for n in (1, 8):
        state = scan_updates(prior, jnp.ones((4096 // n, n, p)), jnp.zeros((4096 // n, n)))
        np.testing.assert_allclose(
            np.asarray(state.precision[0, 0], float) - large_value, 4096, atol=16
        )


def test_row_count_is_exact_above_2_to_the_24(float32):
    statistics = cx.compress(jnp.ones((16, 1)), jnp.arange(16.0))
    for _ in range(21):
        statistics = cx.merge(statistics, statistics)
    start = cx.condition(cx.NormalGamma([0.0], 1, 0, 1), statistics)
    assert scan_updates(start, jnp.ones((1000, 1, 1)), jnp.ones((1000, 1))).a == 2**24 + 500


@pytest.mark.parametrize("n", [4, 50, 200_000])
def test_coefficients_are_nan_until_data_identify_them(dtype, n):
    rng = np.random.default_rng(3)
    born, year = rng.integers(1950, 1990, n), rng.integers(2000, 2020, n)
    X, y = np.c_[year, born, year - born] * [0.1, 1e4, 1e-3], rng.normal(size=n)
    state = cx.update(cx.flat_prior(3), X, y)
    assert np.isnan(state.mean).all() and np.isnan(state.std).all() and not state.ok
    new_rows = rng.normal(size=(5, 3)) * [1e2, 1e7, 1]
    updated = cx.update(state, new_rows, np.ones(5))
    expected = fit_by_householder_qr(np.r_[X, new_rows], np.r_[y, np.ones(5)])
    assert updated.ok
    oracle.assert_close(updated.b, expected[2], dtype)
    assert np.isfinite(cx.update(cx.NormalGamma(np.zeros(3), 1e-3, 1, 1), X, y).mean).all()


def test_a_column_inside_the_nuisance_is_unidentified(dtype):
    rng = np.random.default_rng(4)
    trend, y = rng.normal(size=30), rng.normal(size=30)
    for X in (np.c_[trend, np.full(30, 0.3)], np.c_[1000 + trend, 2000 - trend]):
        assert np.isnan(cx.update(cx.flat_prior(2), X, y, nuisance=np.ones((30, 1))).mean).all()


class DelegatingPrecision(cx.AbstractPrecision):
    """A user's class, which implements only `whiten`."""

    P: cx.AbstractPrecision

    def whiten(self, rows, mask):
        return self.P.whiten(rows, mask)


@pytest.mark.slow_cases("matrix")
@pytest.mark.parametrize("form", ["AR", "masked AR", "covariance", "matrix", "own"])
def test_whitening_does_not_hide_a_dependent_column(float32, form):
    rng = np.random.default_rng(10)
    n = 200
    V = oracle.compute_ar_correlation([0.999], n)
    P = cx.AR(0.999)
    P = {
        "covariance": cx.Covariance(V),
        "matrix": np.linalg.inv(V),
        "own": DelegatingPrecision(P),
    }.get(form, P)
    mask = np.arange(n) != 7 if form == "masked AR" else None

    @jax.jit
    def compute_mean(X, y):
        return cx.update(cx.flat_prior(3), X, y, P, mask).mean

    for _ in range(5):
        X, y = np.c_[np.ones(n), 1000 + np.linspace(0, rng.uniform(5, 10), n)], rng.normal(size=n)
        assert np.isnan(compute_mean(np.c_[X, X @ rng.uniform(1, 2, 2)], y)).all()
        assert np.isfinite(compute_mean(np.c_[X, rng.normal(size=n)], y)).all()


def test_a_precise_row_does_not_make_its_neighbour_unidentified(float32):
    rng = np.random.default_rng(11)
    n = 20
    deviations = np.where(np.arange(n) == 8, 1e-7, 1)
    V = deviations[:, None] * oracle.compute_ar_correlation([0.9], n) * deviations
    X, y = np.eye(n)[:, [9, 12]], deviations * rng.normal(size=n)
    weighted = np.linalg.solve(V, X).T
    mean = cx.update(cx.flat_prior(2), X, y, cx.Covariance(V)).mean
    oracle.assert_close(mean, np.linalg.solve(weighted @ X, weighted @ y), "float32")


def test_b_of_an_unidentified_model_is_correct_or_nan(dtype):
    X, y = problems.draw_gaussian_data(np.random.default_rng(5), 20, 2)
    expected = oracle.compute_posterior(oracle.build_flat_prior(2), (X, y)).b
    prior = cx.flat_prior(3)
    assert prior.b == 0
    oracle.assert_close(cx.update(prior, np.c_[0 * y, X], y).b, expected, dtype)
    b = cx.update(prior, np.c_[X[:, 0] * 3, X], y).b
    assert np.isnan(b) or np.isclose(b, expected, rtol=oracle.TOLERANCE[dtype])
