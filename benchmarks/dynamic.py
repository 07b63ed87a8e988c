"""Dynamic regressions: 8 coefficients that follow a random walk, with a known noise variance.

Each candidate returns the log evidence. dynamax is a peer only where it is installed.
"""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

import conjax as cx

from .data import PRIOR_PRECISION, generate_regressions
from .harness import Candidate, Workload, jit_candidate

NOISE_VARIANCE = 1e-4
MAX_PEER_MODELS = 50


def filter_with_conjax(X, y, drift):
    def step(state, row):
        return cx.apply_transition(cx.update(state, *row), drift), None

    prior = cx.NormalGamma.from_known_variance(0 * drift, PRIOR_PRECISION, NOISE_VARIANCE)
    return jax.lax.scan(step, prior, (X[:, None], y[:, None]))[0].log_evidence


def filter_with_dynamax(X, y, drift):
    from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params

    identity = jnp.eye(len(drift), dtype=X.dtype)
    params = make_lgssm_params(
        initial_mean=0 * drift,
        initial_cov=NOISE_VARIANCE / PRIOR_PRECISION * identity,
        dynamics_weights=identity,
        dynamics_cov=NOISE_VARIANCE * jnp.diag(drift),
        emissions_weights=X[:, None],
        emissions_cov=jnp.full((1, 1), NOISE_VARIANCE, X.dtype),
    )
    return lgssm_filter(params, y[:, None]).marginal_loglik


def build_statsmodels_filter(X, y, drift) -> KalmanFilter:
    p = len(drift)
    model = KalmanFilter(1, p, nobs=len(y))
    model.bind(y.astype(float))
    model["design"] = X.T[None].astype(float)
    model["obs_cov"] = [[NOISE_VARIANCE]]
    model["transition"] = model["selection"] = np.eye(p)
    model["state_cov"] = NOISE_VARIANCE * np.diag(drift.astype(float))
    model.initialize_known(np.zeros(p), NOISE_VARIANCE / PRIOR_PRECISION * np.eye(p))
    return model


def build_dynamic_regression(model_count: int, n: int, kind: str, dtype: str) -> Workload:
    X, Y = generate_regressions(kind, dtype, model_count, n, 8)
    y = Y[..., 0].copy()
    drift = (1e-3 / np.mean(X**2, axis=(0, 1))).astype(dtype)

    def map_models(run_filter) -> Candidate:
        if model_count == 1:
            return jit_candidate(lambda *data: (run_filter(*data)[None],), X[0], y[0], drift)
        return jit_candidate(
            lambda *data: (jax.vmap(run_filter, (0, 0, None))(*data),), X, y, drift
        )

    models = [
        build_statsmodels_filter(*data, drift) for data in zip(X[:MAX_PEER_MODELS], y, strict=False)
    ]
    peers = {"statsmodels": Candidate(lambda: (np.array([each.loglike() for each in models]),))}
    if importlib.util.find_spec("dynamax"):
        peers["dynamax"] = map_models(filter_with_dynamax)
    return Workload(
        map_models(filter_with_conjax),
        peers,
        peers["statsmodels"].run(),
        timed_fractions={"statsmodels": len(models) / model_count},
    )


WORKLOADS = {
    "dynamic": functools.partial(build_dynamic_regression, 1, 100_000),
    "dynamic-batch": functools.partial(build_dynamic_regression, 1000, 200),
}
