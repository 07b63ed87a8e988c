"""Workloads for intervals, predictions, draws, leave-one-out densities and VARs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from bayesianbandits import NormalInverseGammaRegressor
from scipy import linalg, signal, stats

import conjax as cx

from .data import generate_regressions
from .harness import Candidate, Workload, jit_candidate


def _fit_single_model(kind: str, dtype: str, n: int, new_row_count: int = 0):
    """Returns X, y, new rows of the design, the flat-prior posterior and statsmodels' OLS fit."""
    (design,), (Y,) = generate_regressions(kind, dtype, 1, n + new_row_count, 8)
    X = design[:n]
    y = Y[:n, 0]
    state = cx.update(cx.flat_prior(8), X, y)
    return X, y, design[n:], state, sm.OLS(y.astype(float), X.astype(float)).fit()


def build_intervals(model_count: int, is_df_shared: bool, kind: str, dtype: str) -> Workload:
    rng = np.random.default_rng(0)
    df = np.full(model_count, 28.0) if is_df_shared else rng.uniform(3, 300, model_count)
    arguments = [
        array.astype(dtype)
        for array in (df, rng.normal(size=model_count), rng.uniform(1, 2, model_count))
    ]
    scipy = Candidate(functools.partial(stats.t.interval, 0.95), tuple(arguments))
    subject = jit_candidate(lambda *arguments: cx.StudentT(*arguments).interval(0.95), *arguments)
    return Workload(subject, {"SciPy": scipy}, (np.array(scipy.run()[0])[:1],))


def build_predictions(new_row_count: int, kind: str, dtype: str) -> Workload:
    _, _, rows, state, fit = _fit_single_model(kind, dtype, 200, new_row_count)
    statsmodels = Candidate(lambda: fit.get_prediction(rows).conf_int(obs=True).T)
    subject = jit_candidate(lambda state, rows: cx.predict(state, rows).interval(0.95), state, rows)
    return Workload(subject, {"statsmodels": statsmodels}, (statsmodels.run()[0, :20],))


def build_draws(draw_count: int, kind: str, dtype: str) -> Workload:
    X, y, _, state, fit = _fit_single_model(kind, dtype, 200)
    bandit = NormalInverseGammaRegressor(random_state=0).fit(X.astype(float), y.astype(float))
    marginal = stats.multivariate_t(
        fit.params, fit.cov_params(), fit.df_resid, allow_singular=True, seed=0
    )
    peers = {
        "SciPy": Candidate(lambda: marginal.rvs(draw_count)),
        "bayesianbandits": Candidate(lambda: bandit.sample(np.eye(8), draw_count)),
    }
    subject = jit_candidate(
        lambda state, key: cx.sample(state, key, (draw_count,)), state, jax.random.key(0)
    )
    return Workload(subject, peers, ())


def build_leave_one_out(n: int, kind: str, dtype: str) -> Workload:
    X, y, _, state, _ = _fit_single_model(kind, dtype, n)

    def fit_with_statsmodels():
        fit = sm.OLS(y.astype(float), X.astype(float)).fit()
        one_minus_leverage = 1 - fit.get_influence().hat_matrix_diag
        variance = (fit.ssr - fit.resid**2 / one_minus_leverage) / (n - 9)
        return (
            stats.t.logpdf(
                fit.resid / one_minus_leverage, n - 9, scale=np.sqrt(variance / one_minus_leverage)
            ),
        )

    subject = jit_candidate(lambda prior, X, y: (cx.loo(prior, X, y),), cx.flat_prior(8), X, y)
    return Workload(
        subject, {"statsmodels": Candidate(fit_with_statsmodels)}, (fit_with_statsmodels()[0][:20],)
    )


def build_validation_cost(validate, model_count: int, kind: str, dtype: str) -> Workload:
    """Times the cross-validation function `validate` against one fit of the same data."""
    X, Y = generate_regressions(kind, dtype, model_count, 1000, 8)
    arguments = cx.flat_prior(8), X, Y[..., 0]
    fit = jax.vmap(lambda prior, X, y: cx.update(prior, X, y).mean, (None, 0, 0))
    return Workload(
        jit_candidate(jax.vmap(validate, (None, 0, 0)), *arguments),
        {"one fit": jit_candidate(fit, *arguments)},
        (),
    )


def _cross_validate_five_folds(prior, X, y):
    return cx.cv_log_evidence(prior, jax.vmap(cx.compress)(X.reshape(5, -1, 8), y.reshape(5, -1)))


def build_var(n: int, k: int, lag_count: int, kind: str, dtype: str) -> Workload:
    """From k series to the coefficients and the noise covariance of a VAR, under a flat prior."""
    rng = np.random.default_rng(0)
    shocks = rng.normal(size=(n, k))
    if kind == "realistic":
        shocks = 0.45 * shocks + 0.9 * rng.normal(size=(n, 1)) + 1
    series = signal.lfilter([1], [1, -0.9], shocks, axis=0).astype(dtype)
    p = 1 + k * lag_count
    prior = cx.NormalWishart(np.zeros((k, p), dtype), precision=0, df=-p, scale=0)

    def build_design(xp, series):
        lags = [series[lag_count - lag : n - lag] for lag in range(1, lag_count + 1)]
        return xp.hstack([xp.ones_like(series[lag_count:, :1]), *lags])

    def fit_with_conjax(prior, series):
        state = cx.update(prior, build_design(jnp, series), series[lag_count:])
        return state.mean, state.scale / state.df

    def fit_with_statsmodels():
        fit = sm.tsa.VAR(series.astype(float)).fit(lag_count)
        return fit.params.T, fit.sigma_u

    def fit_with_numpy():
        root = np.linalg.qr(np.hstack([build_design(np, series), series[lag_count:]]), mode="r")
        mean = linalg.solve_triangular(root[:p, :p], root[:p, p:], check_finite=False)
        return mean.T, root[p:, p:].T @ root[p:, p:] / (n - lag_count - p)

    peers = {"statsmodels": Candidate(fit_with_statsmodels), "NumPy": Candidate(fit_with_numpy)}
    return Workload(jit_candidate(fit_with_conjax, prior, series), peers, fit_with_statsmodels())


WORKLOADS = {
    "intervals-10": functools.partial(build_intervals, 10, False),
    "intervals-100k": functools.partial(build_intervals, 100_000, False),
    "intervals-100k-shared": functools.partial(build_intervals, 100_000, True),
    "predict-10": functools.partial(build_predictions, 10),
    "predict-1M": functools.partial(build_predictions, 10**6),
    "draws-1": functools.partial(build_draws, 1),
    "draws-1M": functools.partial(build_draws, 10**6),
    "loo-100": functools.partial(build_leave_one_out, 100),
    "loo-1M": functools.partial(build_leave_one_out, 10**6),
    "loo-cost": functools.partial(build_validation_cost, cx.loo, 1000),
    "cv-cost": functools.partial(build_validation_cost, _cross_validate_five_folds, 1000),
    "var-small": functools.partial(build_var, 200, 4, 4),
    "var-large": functools.partial(build_var, 700, 20, 12),
}
