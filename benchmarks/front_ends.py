"""Workloads for `fit` and the scikit-learn estimator. Both compute in float64 at any dtype."""

import functools

import numpy as np
import pandas as pd
import polars as pl
import polars_ds as pds
import statsmodels.api as sm
from sklearn.linear_model import BayesianRidge, Ridge
from statsmodels.regression.rolling import RollingOLS

import conjax as cx
from conjax.sklearn import BayesianLinearRegressor

from .data import generate_regressions
from .harness import Candidate, Workload
from .scale import fit_groups_with_polars, generate_groups

TIMED_GROUP_COUNT = 200
TIMED_WINDOW_COUNT = 10_000
WINDOW = 60


class GroupedFrame:
    """The rows of `generate_groups` in polars, and the first groups in NumPy for statsmodels."""

    def __init__(self, row_count: int, kind: str, dtype: str):
        X, y, ids = generate_groups(row_count, kind, dtype)
        self.names = [f"x{j}" for j in range(X.shape[1])]
        self.formula = f"y ~ 0 + {' + '.join(self.names)}"
        self.frame = pl.DataFrame(X, self.names).with_columns(
            y=y, group=ids, time=np.arange(row_count)
        )
        timed = [ids == group for group in range(min(TIMED_GROUP_COUNT, ids.max() + 1))]
        self.timed_groups = [(y[rows].astype(float), X[rows].astype(float)) for rows in timed]
        self.timed_fraction = len(timed) / (ids.max() + 1)

    def fit(self, **options) -> cx.Fit:
        return cx.fit(self.formula, self.frame, by="group", **options)

    def build_workload(self, subject, fit_one_group, **peers) -> Workload:
        """`fit_one_group(y, X)` is the statsmodels peer, which is spared splitting the frame."""
        peers["statsmodels"] = lambda: [fit_one_group(*rows) for rows in self.timed_groups]
        candidates = {name.replace("_", "-"): Candidate(peer) for name, peer in peers.items()}
        fractions = {"statsmodels": self.timed_fraction}
        return Workload(Candidate(subject), candidates, (), timed_fractions=fractions)


def build_summary(frame_type, row_count: int, kind: str, dtype: str) -> Workload:
    """Times `fit` and `summary` on a frame. The peers compute only the coefficients."""
    X, y, ids = generate_groups(row_count, kind, dtype)
    columns = {f"x{j}": X[:, j].copy() for j in range(X.shape[1])}
    table = columns | {"y": y, "group": ids}
    frame = frame_type(table)
    polars_frame = pl.DataFrame(table)
    timed_subset = pd.DataFrame(table)[ids < TIMED_GROUP_COUNT]
    formula = f"y ~ 0 + {' + '.join(columns)}"

    def fit_with_statsmodels():
        return timed_subset.groupby("group").apply(
            lambda rows: sm.OLS(rows.y, rows[[*columns]]).fit().params
        )

    peers = {
        "polars-ds": Candidate(fit_groups_with_polars, (polars_frame,)),
        "statsmodels": Candidate(fit_with_statsmodels),
    }
    subject = Candidate(lambda: cx.fit(formula, frame, by="group").summary())
    return Workload(
        subject,
        peers,
        (),
        timed_fractions={"statsmodels": min(TIMED_GROUP_COUNT * 100 / row_count, 1)},
    )


def compute_press_residuals(y: np.ndarray, X: np.ndarray) -> np.ndarray:
    return sm.OLS(y, X).fit().get_influence().resid_press


def build_group_summary(*arguments) -> Workload:
    """σ, R² and the leave-one-out density of each group."""
    data = GroupedFrame(*arguments)

    def summarize(y, X):
        model = sm.OLS(y, X).fit()
        return model.scale, model.rsquared, model.get_influence().resid_press

    return data.build_workload(lambda: data.fit().summarize_groups(), summarize)


def build_residuals(*arguments) -> Workload:
    """polars-ds gives fitted values and residuals, but does not standardize them."""
    data = GroupedFrame(*arguments)
    regression = pds.lin_reg(*data.names, target="y", return_pred=True, singular_x_tol=0)
    return data.build_workload(
        lambda: data.fit().compute_residuals(data.frame),
        lambda y, X: sm.OLS(y, X).fit().get_influence().resid_studentized_internal,
        polars_ds=lambda: data.frame.select(regression.over("group")),
    )


def build_contrast(*arguments) -> Workload:
    data = GroupedFrame(*arguments)
    weights = np.pad([0, 2, -1], (0, len(data.names) - 3))
    return data.build_workload(
        lambda: data.fit().compute_contrast("2 * x1 - x2"),
        lambda y, X: sm.OLS(y, X).fit().t_test(weights).conf_int(),
    )


def build_comparison(*arguments) -> Workload:
    data = GroupedFrame(*arguments)
    smaller = data.formula.rsplit(" + ", 1)[0]

    def compare():
        fits = {"all": data.fit(), "smaller": cx.fit(smaller, data.frame, by="group")}
        return cx.compare_fits(fits, data.frame)

    return data.build_workload(
        compare, lambda y, X: [compute_press_residuals(y, columns) for columns in (X, X[:, :-1])]
    )


def build_named_prior(*arguments) -> Workload:
    """The peer also takes the noise from a first fit, and then adds the prior as a row."""
    data = GroupedFrame(*arguments)

    def fit_with_prior(y, X):
        root = sm.OLS(y, X).fit().scale ** 0.5 / 0.02
        rows = np.vstack([X, root * np.eye(1, X.shape[1], 1)])
        return sm.OLS(np.append(y, 0.1 * root), rows).fit().conf_int()

    return data.build_workload(
        lambda: data.fit(prior={"x1": (0.1, 0.02)}).summary(), fit_with_prior
    )


def build_ar(*arguments) -> Workload:
    data = GroupedFrame(*arguments)
    return data.build_workload(
        lambda: data.fit(noise="ar1", order_by="time").summary(),
        lambda y, X: sm.GLSAR(y, X, rho=1).iterative_fit(maxiter=2).conf_int(),
    )


def build_windows(*arguments) -> Workload:
    """One series. polars-ds gives the coefficients alone, and RollingOLS their intervals too."""
    data = GroupedFrame(*arguments)
    timed = data.frame[:TIMED_WINDOW_COUNT].cast(pl.Float64)
    y, X = timed["y"].to_numpy(), timed[data.names].to_numpy()
    regression = pds.rolling_lin_reg(*data.names, target="y", window_size=WINDOW)
    peers = {
        "polars-ds": Candidate(lambda: data.frame.sort("time").select(regression)),
        "RollingOLS": Candidate(lambda: RollingOLS(y, X, WINDOW).fit(use_t=True).conf_int()),
    }
    subject = Candidate(
        lambda: cx.fit(data.formula, data.frame, window=WINDOW, order_by="time").summary()
    )
    return Workload(subject, peers, (), timed_fractions={"RollingOLS": len(y) / len(data.frame)})


FRAME_BUILDERS = {
    "group-summary": build_group_summary,
    "residuals": build_residuals,
    "contrast": build_contrast,
    "compare-fits": build_comparison,
    "named-prior": build_named_prior,
    "frame-ar1": build_ar,
    "frame-windows": build_windows,
}


def build_estimator(n: int, p: int, kind: str, dtype: str) -> Workload:
    (X,), (Y,) = generate_regressions(kind, dtype, 1, n, p + 1)
    data = X[:, 1:].copy(), Y[:, 0].copy()
    peers = {peer.__name__: Candidate(peer().fit, data) for peer in (BayesianRidge, Ridge)}
    return Workload(Candidate(BayesianLinearRegressor().fit, data), peers, ())


WORKLOADS = {
    "pandas-10k": functools.partial(build_summary, pd.DataFrame, 10**4),
    "pandas-1M": functools.partial(build_summary, pd.DataFrame, 10**6),
    "polars-1M": functools.partial(build_summary, pl.DataFrame, 10**6),
    **{
        f"{name}-{size}": functools.partial(build, row_count)
        for name, build in FRAME_BUILDERS.items()
        for size, row_count in {"10k": 10**4, "1M": 10**6}.items()
    },
    "estimator-400x10": functools.partial(build_estimator, 400, 10),
    "estimator-1Mx10": functools.partial(build_estimator, 10**6, 10),
    "estimator-100kx100": functools.partial(build_estimator, 10**5, 100),
    "estimator-500x400": functools.partial(build_estimator, 500, 400),
    "estimator-24x3000": functools.partial(build_estimator, 24, 3000),
    "estimator-200x1000": functools.partial(build_estimator, 200, 1000),
}
