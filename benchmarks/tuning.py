"""Workloads for learned noise and priors. scikit-learn is timed on the first 200 models."""

import functools

import jax
import numpy as np
from sklearn.linear_model import ARDRegression, BayesianRidge

import conjax as cx

from .core import build_prior, vmap_fit
from .data import generate_regressions
from .harness import Candidate, Workload, jit_candidate


def build_empirical_bayes(peer: type, kind: str, dtype: str) -> Workload:
    X, Y = generate_regressions(kind, dtype, 10_000, 100, 8)
    y = Y[..., 0].copy()
    prior = cx.NormalGamma(np.zeros(8, dtype), 1, 1e-6, 1e-6)

    def fit(prior, X, y):
        result = cx.empirical_bayes(prior, jax.vmap(cx.compress)(X, y), ard=peer is ARDRegression)
        return result.posterior.mean, result.converged

    def fit_with_sklearn():
        return [
            peer(fit_intercept=False).fit(*data).coef_ for data in zip(X[:200], y, strict=False)
        ]

    name = peer.__name__
    return Workload(
        jit_candidate(fit, prior, X, y),
        {name: Candidate(fit_with_sklearn)},
        (),
        timed_fractions={name: 0.02},
    )


def build_estimated_ar(kind: str, dtype: str) -> Workload:
    """Both estimate an AR(1) coefficient for each response, and then fit with it."""
    from nilearn.glm.first_level import run_glm

    (X,), (Y,) = generate_regressions(kind, dtype, 1, 300, 12, 100_000)
    phi = np.random.default_rng(1).uniform(-0.2, 0.6, Y.shape[1]).astype(dtype)
    noise = Y - X @ np.linalg.lstsq(X, Y)[0]
    Y = Y - noise
    for index in range(1, len(noise)):
        noise[index] += phi * noise[index - 1]
    Y += noise

    def fit(prior, X, Y):
        fit_each = vmap_fit(lambda y, phi: cx.update(prior, X, y, cx.AR(phi)), (1, 0))
        return fit_each(Y, cx.estimate_ar(X, Y))

    nilearn = Candidate(lambda: run_glm(Y, X, noise_model="ar1") and ())
    return Workload(jit_candidate(fit, build_prior(X), X, Y), {"nilearn": nilearn}, (), (Y,))


def build_tune_batch(kind: str, dtype: str) -> Workload:
    """200 responses, of which two are constant and have no optimum. The peer has none of those."""
    (X,), (Y,) = generate_regressions(kind, dtype, 1, 200, 8, 200)
    with_constants = Y.copy()
    with_constants[:, :2] = 5

    def tune_response(X, y):
        def fit(params):
            return cx.update(cx.NormalGamma(np.zeros(8, dtype), params[0], 1, params[1]), X, y)

        return cx.tune(fit, (cx.Positive(1.0), cx.Positive(1.0))).converged

    tune_each = jax.vmap(tune_response, (None, 1))
    peers = {"all converge": jit_candidate(tune_each, X, Y)}
    return Workload(jit_candidate(tune_each, X, with_constants), peers, ())


WORKLOADS = {
    "tune-batch": build_tune_batch,
    "estimate-ar": build_estimated_ar,
    "empirical-bayes": functools.partial(build_empirical_bayes, BayesianRidge),
    "ard": functools.partial(build_empirical_bayes, ARDRegression),
}
