"""Workloads for `update` and `scan`. Each builder takes the kind of data and the dtype."""

import functools
import importlib.util

import jax
import numpy as np
import scipy.linalg

import conjax as cx

from . import handwritten
from .data import CHECKED_MODEL_COUNT, PRIOR_PRECISION, compute_reference, generate_regressions
from .harness import Candidate, Workload, jit_candidate


def build_prior(X) -> cx.NormalGamma:
    return cx.NormalGamma(np.zeros(X.shape[-1], X.dtype), PRIOR_PRECISION, 1, 1)


def vmap_fit(fit, in_axes=(None, 0, 0)):
    """Returns a function that maps `fit` over models, and returns the posterior mean and b."""

    def run(*arguments):
        states = jax.vmap(fit, in_axes)(*arguments)
        return states.mean, states.b

    return run


def count_gram_flops(X) -> float:
    return X.size / X.shape[-1] * (X.shape[-1] + 1) * (X.shape[-1] + 2)


def get_torch_peer(function, *arrays) -> dict[str, Candidate]:
    """Returns `function` as the PyTorch peer, or an empty dictionary if PyTorch is absent."""
    if not importlib.util.find_spec("torch"):
        return {}
    import torch

    def run(*tensors):
        results = function(*tensors)
        if device == "cuda":
            torch.cuda.synchronize()
        return results

    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    return {"PyTorch": Candidate(run, tuple(torch.tensor(x, device=device) for x in arrays))}


def build_batch(model_count: int, n: int, p: int, kind: str, dtype: str) -> Workload:
    X, Y = generate_regressions(kind, dtype, model_count, n, p)
    y = Y[..., 0].copy()
    peers = {
        "NumPy": Candidate(handwritten.fit_with_numpy, (X, y)),
        "JAX": jit_candidate(jax.vmap(handwritten.fit_with_jax), X, y),
    }
    peers |= get_torch_peer(handwritten.fit_with_torch, X, y)
    subject = jit_candidate(vmap_fit(cx.update), build_prior(X), X, y)
    return Workload(subject, peers, compute_reference(X, y), (X, y), count_gram_flops(X))


def build_multi_response_batch(
    model_count: int, n: int, p: int, k: int, kind: str, dtype: str
) -> Workload:
    X, Y = generate_regressions(kind, dtype, model_count, n, p, k)
    peers = {
        "NumPy": Candidate(handwritten.fit_with_numpy_shared, (X, Y)),
        "JAX": jit_candidate(jax.vmap(handwritten.fit_with_jax), X, Y),
    }
    by_response = [compute_reference(X[:1], Y[:1, :, j]) for j in range(k)]
    expected = tuple(np.stack(parts, axis=1) for parts in zip(*by_response, strict=True))
    subject = jit_candidate(vmap_fit(cx.update), build_prior(X), X, Y)
    return Workload(subject, peers, expected, (X, Y), count_gram_flops(X) + 2 * p * Y.size)


def build_weighted_batch(kind: str, dtype: str) -> Workload:
    X, Y = generate_regressions(kind, dtype, 10_000, 100, 8)
    y = Y[..., 0].copy()
    P = np.random.default_rng(1).lognormal(size=Y.shape[:2]).astype(dtype)

    def whiten(X, y, P):
        return X * P[..., None] ** 0.5, y * P**0.5

    peers = {
        "NumPy": Candidate(lambda: handwritten.fit_with_numpy(*whiten(X, y, P))),
        "JAX": jit_candidate(
            jax.vmap(lambda *data: handwritten.fit_with_jax(*whiten(*data))), X, y, P
        ),
    }
    subject = jit_candidate(vmap_fit(cx.update, (None, 0, 0, 0)), build_prior(X), X, y, P)
    return Workload(
        subject,
        peers,
        compute_reference(*whiten(X, y, P.astype(float))),
        (X, y, P),
        count_gram_flops(X),
    )


def build_shared_covariance(kind: str, dtype: str) -> Workload:
    X, Y = generate_regressions(kind, dtype, 10_000, 100, 8)
    y = Y[..., 0].copy()
    V = scipy.linalg.toeplitz(0.6 ** np.arange(100)).astype(dtype)

    def whiten(V, X, y, xp=np):
        W = xp.linalg.inv(xp.linalg.cholesky(V))
        return W @ X, y @ W.T

    def fit_with_jax(V, X, y):
        with jax.default_matmul_precision("highest"):
            return jax.vmap(handwritten.fit_with_jax)(*whiten(V, X, y, jax.numpy))

    peers = {
        "NumPy": Candidate(lambda: handwritten.fit_with_numpy(*whiten(V, X, y))),
        "JAX": jit_candidate(fit_with_jax, V, X, y),
    }
    subject = jit_candidate(
        vmap_fit(cx.update, (None, 0, 0, None)), build_prior(X), X, y, cx.Covariance(V)
    )
    expected = compute_reference(*whiten(V.astype(float), X, y))
    return Workload(subject, peers, expected, (X, y), count_gram_flops(X) + 100 * (X.size + y.size))


def build_shared_design(kind: str, dtype: str) -> Workload:
    (X,), (Y,) = generate_regressions(kind, dtype, 1, 300, 12, 100_000)

    def fit(prior, X, Y):
        state = cx.update(prior, X, Y)
        return state.mean, state.b

    peers = {
        "NumPy": Candidate(handwritten.fit_with_numpy_shared, (X, Y)),
        "JAX": jit_candidate(handwritten.fit_with_jax, X, Y),
    }
    peers |= get_torch_peer(handwritten.fit_with_torch_shared, X, Y)
    expected = compute_reference(np.broadcast_to(X, (CHECKED_MODEL_COUNT, *X.shape)), Y.T)
    return Workload(
        jit_candidate(fit, build_prior(X), X, Y), peers, expected, (Y,), 2 * 13 * Y.size
    )


def build_ar_per_response(kind: str, dtype: str) -> Workload:
    """nilearn estimates the AR coefficients and bins them to 100 values. conjax is given them."""
    from nilearn.glm.first_level import run_glm

    (X,), (Y,) = generate_regressions(kind, dtype, 1, 300, 12, 100_000)
    phi = np.random.default_rng(1).uniform(-0.2, 0.6, Y.shape[1]).astype(dtype)

    def fit(prior, X, y, phi):
        return cx.update(prior, X, y, cx.AR(phi))

    rows = np.dstack(
        [np.broadcast_to(X, (CHECKED_MODEL_COUNT, *X.shape)), Y.T[:CHECKED_MODEL_COUNT]]
    )
    rows = rows.astype(float)
    checked_phi = phi[:CHECKED_MODEL_COUNT, None, None].astype(float)
    rows[:, 1:] = (rows[:, 1:] - checked_phi * rows[:, :-1]) / np.sqrt(1 - checked_phi**2)
    nilearn = Candidate(lambda: run_glm(Y, X, noise_model="ar1") and ())
    subject = jit_candidate(vmap_fit(fit, (None, None, 1, 0)), build_prior(X), X, Y, phi)
    expected = compute_reference(rows[..., :-1], rows[..., -1])
    return Workload(subject, {"nilearn": nilearn}, expected, (Y,), 2 * 26 * Y.size)


def build_single_call(kind: str, dtype: str) -> Workload:
    """Updates with one row, from Python and without `jit`."""
    from bayesianbandits import NormalInverseGammaRegressor

    (X,), (Y,) = generate_regressions(kind, dtype, 1, 101, 8)
    row = X[100:], Y[100:, 0]
    state = cx.update(build_prior(X), X[:100], Y[:100, 0])
    bandit = NormalInverseGammaRegressor().fit(X[:100].astype(float), Y[:100, 0].astype(float))
    peer = Candidate(bandit.partial_fit, tuple(part.astype(float) for part in row))
    return Workload(Candidate(cx.update, (state, *row)), {"bayesianbandits": peer}, ())


def _split_data_sets(X, Y, row_count: int):
    return X.reshape(len(X), -1, row_count, X.shape[-1]), Y.reshape(len(X), -1, row_count)


def build_scan(kind: str, dtype: str) -> Workload:
    X, Y = generate_regressions(kind, dtype, 1000, 50 * 20, 8)
    Xs, ys = _split_data_sets(X, Y, 20)
    peers = {
        "NumPy": Candidate(handwritten.fit_with_numpy, (X, Y[..., 0])),
        "JAX": jit_candidate(jax.vmap(handwritten.fit_with_jax), X, Y[..., 0]),
        "JAX scan": jit_candidate(jax.vmap(handwritten.fit_with_jax_scan), Xs, ys),
    }
    peers |= get_torch_peer(handwritten.fit_with_torch, X, Y[..., 0])
    subject = jit_candidate(vmap_fit(cx.scan), build_prior(X), Xs, ys)
    return Workload(subject, peers, compute_reference(X, Y), (X, Y), count_gram_flops(X))


def build_stream(kind: str, dtype: str) -> Workload:
    X, Y = generate_regressions(kind, dtype, 1, 100_000, 8)
    Xs, ys = _split_data_sets(X, Y, 1)

    def fit(prior, Xs, ys):
        return jax.lax.scan(lambda state, row: (cx.update(state, *row), None), prior, (Xs, ys))[0]

    peers = {"JAX QR": jit_candidate(jax.vmap(handwritten.fit_with_jax_qr_scan), Xs, ys)}
    subject = jit_candidate(vmap_fit(fit), build_prior(X), Xs, ys)
    return Workload(subject, peers, compute_reference(X, Y), (X, Y), 2 * count_gram_flops(X))


def build_minibatches(kind: str, dtype: str) -> Workload:
    """A wide model whose mean is read after every step, as in a last layer."""
    X, Y = generate_regressions(kind, dtype, 1, 100 * 32, 512)
    Xs, ys = _split_data_sets(X, Y, 32)

    def step(state, data):
        state = cx.update(state, *data)
        return state, (state.mean, state.b)

    def fit(prior, Xs, ys):
        # With `reverse=True`, index 0 holds the final posterior, which is the one that is checked.
        return jax.lax.scan(step, prior, (Xs, ys), reverse=True)[1]

    peers = {"JAX": jit_candidate(handwritten.fit_with_jax_history, Xs[0], ys[0])}
    subject = jit_candidate(fit, build_prior(X), Xs[0], ys[0])
    return Workload(subject, peers, compute_reference(X, Y), (X, Y), count_gram_flops(X))


def build_gradient(kind: str, dtype: str) -> Workload:
    X, Y = generate_regressions(kind, dtype, 10_000, 100, 8)
    y = Y[..., 0].copy()

    def compute_evidence(X, y, prior):
        return cx.update(prior, X, y).log_evidence

    # The closed form: −XΛ⁻¹ + (a/b)·eμᵀ.
    mean, b = compute_reference(X, y)
    a = 1 + 100 / 2
    checked_X = X[:CHECKED_MODEL_COUNT].astype(float)
    prior_rows = PRIOR_PRECISION**0.5 * np.eye(108, 8, -100)
    Q, R = np.linalg.qr(np.pad(checked_X, ((0, 0), (0, 8), (0, 0))) + prior_rows)
    residual = y[:CHECKED_MODEL_COUNT, :, None] - checked_X @ mean[..., None]
    determinant_term = (Q @ np.linalg.inv(R).mT)[:, :100]
    expected = (a / b)[:, None, None] * residual * mean[:, None] - determinant_term
    peers = {
        "JAX": jit_candidate(jax.vmap(jax.grad(handwritten.compute_evidence_with_jax, (0,))), X, y)
    }
    peers |= get_torch_peer(handwritten.compute_gradient_with_torch, X, y)
    subject = jit_candidate(
        jax.vmap(jax.grad(compute_evidence, (0,)), (0, 0, None)), X, y, build_prior(X)
    )
    return Workload(subject, peers, (expected,), (X, y), 3 * count_gram_flops(X))


WORKLOADS = {
    "tiny": functools.partial(build_batch, 100_000, 32, 4),
    "small": functools.partial(build_batch, 10_000, 100, 8),
    "medium": functools.partial(build_batch, 2000, 500, 32),
    "large": functools.partial(build_batch, 200, 2000, 128),
    "tall": functools.partial(build_batch, 1, 2_000_000, 32),
    "weights": build_weighted_batch,
    "covariance": build_shared_covariance,
    "shared": build_shared_design,
    "ar": build_ar_per_response,
    "scan": build_scan,
    "stream": build_stream,
    "minibatch": build_minibatches,
    "one-call": build_single_call,
    "gradient": build_gradient,
}
if jax.default_backend() != "cpu":
    WORKLOADS["full-card"] = functools.partial(build_batch, 1_000_000, 100, 8)
