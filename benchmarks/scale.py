"""Workloads for groups, windows, forgetting and files, each at two sizes a factor of 10 apart."""

import functools
import tempfile
from pathlib import Path

import jax
import numpy as np
import polars as pl
import polars_ds as pds
from statsmodels.regression.rolling import RollingOLS

import conjax as cx

from .core import build_prior
from .data import PRIOR_PRECISION, compute_reference, generate_regressions
from .harness import Candidate, Workload, jit_candidate


def generate_groups(row_count: int, kind: str, dtype: str):
    """Returns X, y and unsorted group ids. Group sizes are log-normal, with a mean of 100."""
    (X,), (Y,) = generate_regressions(kind, dtype, 1, row_count, 8)
    rng = np.random.default_rng(1)
    group_weights = rng.lognormal(sigma=1, size=row_count // 100)
    ids = rng.choice(len(group_weights), row_count, p=group_weights / group_weights.sum())
    # polars-ds raises for a group that has fewer rows than columns.
    ids[::10] = rng.permutation(row_count // 10) % len(group_weights)
    return X, Y[:, 0].copy(), ids


def fit_groups_with_polars(frame: pl.DataFrame, **options) -> pl.DataFrame:
    columns = [name for name in frame.columns if name not in ("y", "group")]
    return frame.group_by("group").agg(
        pds.lin_reg(*columns, target="y", singular_x_tol=0, **options)
    )


def build_groups(row_count: int, kind: str, dtype: str) -> Workload:
    X, y, ids = generate_groups(row_count, kind, dtype)
    frame = pl.DataFrame(X).with_columns(y=y, group=ids)

    def fit(prior, X, y, ids):
        states = cx.condition(prior, cx.compress_groups(X, y, ids, row_count // 100))
        return states.mean, states.b

    def fit_with_polars():
        return (
            fit_groups_with_polars(frame, l2_reg=PRIOR_PRECISION).sort("group")[:1, 1].to_list(),
        )

    expected = compute_reference(X[None, ids == 0], y[None, ids == 0])
    return Workload(
        jit_candidate(fit, build_prior(X), X, y, ids),
        {"polars-ds": Candidate(fit_with_polars)},
        expected,
        (X, y),
    )


def build_rolling(row_count: int, window: int, kind: str, dtype: str) -> Workload:
    (X,), (Y,) = generate_regressions(kind, dtype, 1, row_count, 8)
    y = Y[:, 0].copy()
    timed_row_count = 20_000
    fraction = timed_row_count / row_count
    timed_X = X[:timed_row_count].astype(float)
    timed_y = y[:timed_row_count].astype(float)
    peer = Candidate(lambda: (RollingOLS(timed_y, timed_X, window).fit().params[window:],))
    subject = jit_candidate(
        lambda *data: (cx.rolling(*data, window).mean[window:],), cx.flat_prior(8), X, y
    )
    expected = np.linalg.lstsq(timed_X[1 : window + 1], timed_y[1 : window + 1])[0][None]
    return Workload(
        subject, {"RollingOLS": peer}, (expected,), timed_fractions={"RollingOLS": fraction}
    )


def build_forgetting(row_count: int, kind: str, dtype: str) -> Workload:
    (X,), (Y,) = generate_regressions(kind, dtype, 1, row_count, 8)

    def run(before_update, prior, X, Y):
        def step(state, row):
            return cx.update(before_update(state, prior), *row), None

        return jax.lax.scan(step, prior, (X[:, None], Y))[0]

    subject = jit_candidate(
        functools.partial(run, lambda state, prior: cx.forget(state, 0.99, prior)),
        build_prior(X),
        X,
        Y,
    )
    baseline = jit_candidate(functools.partial(run, lambda state, _: state), build_prior(X), X, Y)
    return Workload(subject, {"no forgetting": baseline}, ())


def build_files(model_count: int, kind: str, dtype: str) -> Workload:
    X, Y = generate_regressions(kind, dtype, model_count, 10, 8)
    states = jax.vmap(cx.update, (None, 0, 0))(build_prior(X), X, Y[..., 0])
    directory = tempfile.TemporaryDirectory()
    leaves = jax.tree.leaves(states)

    def save_and_load():
        cx.save(Path(directory.name, "conjax.npz"), states)
        return cx.load(Path(directory.name, "conjax.npz"))

    def save_and_load_with_numpy():
        np.savez(Path(directory.name, "numpy.npz"), *leaves)
        with np.load(Path(directory.name, "numpy.npz")) as stored:
            return dict(stored)

    return Workload(Candidate(save_and_load), {"np.savez": Candidate(save_and_load_with_numpy)}, ())


WORKLOADS = {
    "groups-1M": functools.partial(build_groups, 10**6),
    "groups-10M": functools.partial(build_groups, 10**7),
    "rolling-100k-w50": functools.partial(build_rolling, 10**5, 50),
    "rolling-100k-w5000": functools.partial(build_rolling, 10**5, 5000),
    "rolling-1M-w50": functools.partial(build_rolling, 10**6, 50),
    "forget-10k": functools.partial(build_forgetting, 10**4),
    "forget-100k": functools.partial(build_forgetting, 10**5),
    "files-10k": functools.partial(build_files, 10**4),
    "files-100k": functools.partial(build_files, 10**5),
}
