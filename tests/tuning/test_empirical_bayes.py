"""`empirical_bayes`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import conjax as cx
from conjax._linalg import solve_ridge
from tests import oracle, problems

EVIDENCE_TOLERANCE = {"float64": 1e-5, "float32": 2e-3}


def compute_evidence(X, Y, root, a=2.0, b=1.0):
    """Up to a constant, by QR, for the prior with mean 0 and Λ = rootᵀroot."""
    Y, p = Y.reshape(len(X), -1), X.shape[1]
    R = np.linalg.qr(np.block([[X, Y], [root, np.zeros((len(root), Y.shape[1]))]]), mode="r")
    volume = (
        np.log(np.abs(np.diag(np.linalg.qr(root.T, mode="r")))).sum()
        - np.log(np.abs(np.diag(R)[:p])).sum()
    )
    return Y.shape[1] * volume - (a + len(X) / 2) * np.log(b + np.sum(R[p:, p:] ** 2, 0) / 2).sum()


def draw_hard_problems(rng, p):
    """Padded with rows of zeros, which a mask hides."""
    X, y = problems.draw_gaussian_data(rng, 20, p)
    yield X, y, 20
    yield X, rng.normal(size=20), 20
    yield X, y - X @ np.linalg.lstsq(X, y)[0], 20
    yield X * 1e6, y * 1e-1, 20
    yield X * np.geomspace(1e-3, 1e3, p), y, 20
    yield X, 3 * y, p - 1
    yield np.c_[X[:, :-1], X[:, 0]], y, 20
    for _ in range(6):
        yield *problems.draw_correlated_data(rng, 20, p, offset=2, noise=0.3), 20


def fit_all(cases, precision, **options):
    Xs, ys, sizes = map(np.array, zip(*cases, strict=True))
    statistics = jax.vmap(lambda X, y, n: cx.compress(X, y, mask=np.arange(20) < n))(Xs, ys, sizes)
    result = cx.empirical_bayes(
        cx.NormalGamma(np.zeros(Xs.shape[2]), precision, 2, 1), statistics, **options
    )
    assert result.converged.all()
    return np.asarray(result.prior.precision, float)


@pytest.mark.slow_cases("float32-ridge", "float64-flat intercept")
@pytest.mark.parametrize(
    "root",
    [np.eye(5), np.diag([0.0, 1, 2, 3, 4])[1:], np.diff(np.eye(5), axis=0), np.eye(14)[1:]],
    ids=["ridge", "flat intercept", "differences", "wide"],
)
def test_a_common_scale_is_as_good_as_a_grid(dtype, root):
    cases = list(draw_hard_problems(np.random.default_rng(0), root.shape[1]))
    for (X, y, n), precision in zip(cases, fit_all(cases, root.T @ root), strict=True):
        best = max(
            compute_evidence(X[:n], y[:n], root * scale)
            for scale in np.linalg.norm(X) * np.geomspace(1e-10, 1e5, 400)
        )
        actual = np.sqrt(precision[-1, -1] / (root.T @ root)[-1, -1])
        assert compute_evidence(X[:n], y[:n], root * actual) > best - EVIDENCE_TOLERANCE[dtype]


@pytest.mark.slow_cases("float32")
def test_relevance_is_as_good_as_a_search_from_many_starts(dtype):
    rng = np.random.default_rng(1)
    cases = list(draw_hard_problems(rng, 3))
    for (X, y, n), precision in zip(cases, fit_all(cases, 1.0, ard=True), strict=True):
        X, y = X[:n], y[:n]

        def compute_loss(logs, X=X, y=y):
            return -compute_evidence(X, y, np.diag(np.exp(logs) * np.linalg.norm(X, axis=0)))

        starts = rng.uniform(-6, 3, (8, 3))
        best = min(
            scipy.optimize.minimize(compute_loss, start, bounds=[(-15, 15)] * 3).fun
            for start in starts
        )
        assert compute_evidence(X, y, np.sqrt(precision)) > -best - EVIDENCE_TOLERANCE[dtype]


@pytest.mark.parametrize("p", [4, 13])
def test_ridge_keeps_the_digits_of_leverage_and_its_complement(dtype, p):
    rng, eps = np.random.default_rng(4), np.finfo(dtype).eps
    rows = np.linalg.qr(rng.normal(size=(20, p + 1)), mode="r")[:p]
    rows = (rows / np.linalg.norm(rows, axis=0)).astype(dtype)
    weights = rng.permutation(np.geomspace(eps, eps**-0.5, p)).astype(dtype)
    fit = jax.jit(solve_ridge)(rows[..., None], weights[:, None])

    R, z, W = map(oracle.convert_to_mpmath, (rows[:, :p], rows[:, p], np.diag(weights)))
    inverse = (R.T * R + W * W) ** -1
    hat, penalty_residual = W * inverse * W, -W * inverse * R.T * z
    expected = [np.diag(oracle.convert_to_numpy(each)) for each in (hat, W**0 - hat)]
    for actual, expected_values in zip((fit.leverage, fit.complement), expected, strict=True):
        np.testing.assert_allclose(actual[:, 0], expected_values, rtol=oracle.TOLERANCE[dtype])
    oracle.assert_close(
        fit.penalty_residual[:, 0], oracle.convert_to_numpy(penalty_residual), dtype
    )


@pytest.mark.parametrize("ard", [False, True])
def test_responses_share_the_scales_and_flat_stays_flat(ard):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(20, 3))
    Y = X @ (rng.normal(size=(3, 4)) * [[5], [1], [0.5]]) + rng.normal(size=(20, 4))
    statistics = jax.vmap(cx.compress, (None, 0))(X, np.stack([Y, Y * np.nan]))
    result = cx.empirical_bayes(cx.NormalGamma(np.zeros(3), [0, 1, 1], 2, 1), statistics, ard=ard)
    np.testing.assert_array_equal(result.converged, [True, False])
    root = np.sqrt(result.prior.precision[0])
    assert root[0, 0] == 0
    best = scipy.optimize.minimize(
        lambda logs: -compute_evidence(X, Y, np.exp(logs)[:, None] * np.eye(3)[1:]),
        np.zeros(1 + ard),
    )
    assert compute_evidence(X, Y, root[1:]) > -best.fun - EVIDENCE_TOLERANCE["float64"]


@pytest.mark.parametrize("ard", [False, True])
def test_an_empty_batch(ard):
    def tuned(X, y):
        prior = cx.NormalGamma(np.zeros(3), 1, 1, 1)
        return cx.empirical_bayes(prior, jax.vmap(cx.compress)(X, y), ard=ard).posterior.mean

    assert jax.eval_shape(tuned, np.empty((0, 5, 3)), np.empty((0, 5))).shape == (0, 3)


def test_bad_arguments():
    statistics = cx.compress(problems.X_SMALL, problems.Y_SMALL)
    with pytest.raises(ValueError, match="diagonal"):
        cx.empirical_bayes(
            cx.NormalGamma(np.zeros(2), [[2, 1], [1, 2]], 1, 1), statistics, ard=True
        )


@pytest.mark.slow
@pytest.mark.parametrize("ard", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gradients_where_the_scale_is_at_infinity(ard):
    """The tuned prior is then a point, here at the mean that earlier data gave."""
    rng = np.random.default_rng(4)
    (X0, y0), X = problems.draw_gaussian_data(rng, 6, 2), rng.normal(size=(6, 2))
    gain = np.linalg.solve(X0.T @ X0 + np.eye(2), X0.T) if not ard else np.eye(2, 6)
    noise = rng.normal(size=6)
    noise -= 0.9 * X @ np.linalg.lstsq(X, noise)[0]

    def compute_evidence(y0):
        prior = cx.NormalGamma(y0[:2] if ard else np.zeros(2), 1, 2, 1)
        prior = prior if ard else cx.update(prior, X0, y0)
        result = cx.empirical_bayes(prior, cx.compress(X, y), ard=ard)
        return result.posterior.log_evidence, result.prior.precision

    def at_a_point(y0):
        mean = gain @ y0
        a, b = (2, 1) if ard else (5, 1 + y0 @ (y0 - X0 @ mean) / 2)
        return a * jnp.log(b) - (a + 3) * jnp.log(b + jnp.sum((y - X @ mean) ** 2) / 2)

    y = X @ gain @ y0 + noise
    gradient, precision = jax.jit(jax.grad(compute_evidence, has_aux=True))(y0)
    assert np.all(np.diag(precision) > 1e12)
    np.testing.assert_allclose(gradient, jax.jit(jax.grad(at_a_point))(y0), rtol=1e-8, atol=1e-12)


def test_gradients_trace_where_only_the_priors_means_differ():
    statistics = cx.compress(problems.X_SMALL, problems.Y_SMALL)

    def compute_evidence(mean):
        return cx.empirical_bayes(cx.NormalGamma(mean, 1, 1, 1), statistics).posterior.log_evidence

    gradient = jax.grad(lambda means: jax.vmap(compute_evidence)(means).sum())
    assert jax.eval_shape(gradient, np.ones((3, 2))).shape == (3, 2)
