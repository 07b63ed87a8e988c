"""Times first calls, each in a fresh process with no compilation cache, imports aside."""

import contextlib
import functools
import io
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import conjax as cx

from . import handwritten

PROCESS_COUNT = 3

type Call = Callable[[], object]


def draw_regression(*shape):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape)
    return X, X @ rng.normal(size=shape[-1]) + rng.normal(size=shape[:-1])


def build_prior(p, precision=1.0):
    return cx.NormalGamma(np.zeros(p), precision, 1.0, 1.0)


def prepare_handwritten() -> Call:
    fit = jax.jit(jax.vmap(handwritten.fit_with_jax))
    return functools.partial(fit, *draw_regression(1000, 100, 8))


def prepare_batch(model_count, n, p) -> Call:
    def fit(X, y):
        posterior = cx.update(build_prior(p), X, y)
        return posterior.mean, posterior.b

    return functools.partial(jax.jit(jax.vmap(fit)), *draw_regression(model_count, n, p))


def prepare_gradient() -> Call:
    def compute_evidence(X, y):
        return cx.update(build_prior(8), X, y).log_evidence

    gradient = jax.jit(jax.vmap(jax.grad(compute_evidence)))
    return functools.partial(gradient, *draw_regression(1000, 100, 8))


def run_notebook(X, y):
    posterior = cx.update(build_prior(X.shape[1]), X, y)
    with contextlib.redirect_stdout(io.StringIO()):
        print(posterior)
    intervals = cx.coefficients(posterior).interval()
    predictions = cx.predict(posterior, X)
    return posterior.std, posterior.log_evidence, intervals, predictions.mean, predictions.std


def prepare_notebook(earlier_shape=None) -> Call:
    if earlier_shape:
        run_notebook(*draw_regression(*earlier_shape))
    return functools.partial(run_notebook, *draw_regression(173, 5))


def prepare_frame(prior) -> Call:
    import pandas as pd

    X, y = draw_regression(2000, 3)
    frame = pd.DataFrame(X, columns=list("abc")).assign(y=y, group=np.arange(len(y)) % 50)
    _ = cx.Fit
    return lambda: cx.fit("y ~ a + b + c", frame, by="group", prior=prior).summary()


def prepare_estimator() -> Call:
    from conjax.sklearn import BayesianLinearRegressor

    return functools.partial(BayesianLinearRegressor().fit, *draw_regression(400, 10))


def prepare_empirical_bayes() -> Call:
    X, y = draw_regression(200, 8)
    return lambda: cx.empirical_bayes(build_prior(8), cx.compress(X, y))


def prepare_groups() -> Call:
    X, y = draw_regression(10_000, 4)
    return lambda: cx.compress_groups(X, y, np.arange(len(y)) % 100, 100)


def prepare_loo() -> Call:
    X, y = draw_regression(200, 8)
    return lambda: cx.loo(build_prior(8), X, y)


def prepare_tune() -> Call:
    X, y = draw_regression(200, 8)

    def fit(params):
        prior = cx.NormalGamma(jnp.zeros(8), params["precision"], 1.0, params["b"])
        return cx.update(prior, X, y)

    return lambda: cx.tune(fit, {"precision": cx.Positive(1.0), "b": cx.Positive(1.0)})


CALLS: dict[str, Callable[[], Call]] = {
    "hand-written": prepare_handwritten,
    "batch-p8": functools.partial(prepare_batch, 1000, 100, 8),
    "batch-p32": functools.partial(prepare_batch, 200, 200, 32),
    "batch-p128": functools.partial(prepare_batch, 10, 500, 128),
    "gradient": prepare_gradient,
    "notebook": prepare_notebook,
    "notebook-new-model": functools.partial(prepare_notebook, (200, 4)),
    "notebook-new-rows": functools.partial(prepare_notebook, (200, 5)),
    "frame": functools.partial(prepare_frame, None),
    "frame-pooled": functools.partial(prepare_frame, "pooled"),
    "estimator": prepare_estimator,
    "empirical-bayes": prepare_empirical_bayes,
    "compress-groups": prepare_groups,
    "loo": prepare_loo,
    "tune": prepare_tune,
}


def measure_first_call(name: str, dtype: str) -> float:
    jax.config.update("jax_enable_x64", dtype == "float64")
    jax.config.update("jax_enable_compilation_cache", False)
    # Starting JAX's backend belongs to its import.
    jax.devices()
    call = CALLS[name]()
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def print_first_calls(names: list[str], dtypes: list[str]) -> None:
    print("| First call, s | " + " | ".join(dtypes) + " |\n" + "|---" * (len(dtypes) + 1) + "|")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name in names:
            medians = [
                statistics.median(
                    pool.submit(measure_first_call, name, dtype).result()
                    for _ in range(PROCESS_COUNT)
                )
                for dtype in dtypes
            ]
            print(f"| {name} | " + " | ".join(f"{x:.2f}" for x in medians) + " |", flush=True)
