"""Measures the two approximations of `fit`: an estimated AR coefficient, and a pooled `loo`."""

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import signal, stats

import conjax as cx

FORMULA = "invest ~ value + capital"
GROUP_COUNT = 2000
BURN_IN = 100


def print_ar_coverage() -> None:
    """The noise and the predictor are independent AR(1) series, so both coefficients are 0."""
    rng = np.random.default_rng(0)
    for n in (20, 100):
        innovations = rng.normal(size=(2, GROUP_COUNT, BURN_IN + n))
        x, y = signal.lfilter([1], [1, -0.7], innovations)[..., BURN_IN:].reshape(2, -1)
        group, time = np.divmod(np.arange(GROUP_COUNT * n), n)
        data = pd.DataFrame({"group": group, "time": time, "x": x, "y": y})
        for options in ({"noise": "independent"}, {"noise": "ar1", "order_by": "time"}):
            summary = cx.fit("y ~ x", data, by="group", **options).summary()
            coverage = ((summary.lower < 0) & (summary.upper > 0)).groupby(summary.term).mean()
            print(f"{n} rows, {options['noise']}: coverage {coverage.round(3).to_dict()}")


def refit_without_row(data: pd.DataFrame, index: int) -> float:
    fit = cx.fit(FORMULA, data.drop(index=index), by="firm", prior="pooled")
    row = data.loc[[index]]
    df = 2 * float(np.asarray(fit.posterior.a)[list(fit.groups.firm).index(row.firm[index])])
    mean, std = fit.predict(row)[["mean", "std"]].iloc[0]
    return stats.t.logpdf(row.invest[index], df, mean, std * np.sqrt(1 - 2 / df))


def print_pooled_loo_error(name: str, data: pd.DataFrame) -> None:
    actual = cx.fit(FORMULA, data, by="firm", prior="pooled").summarize_groups().set_index("firm")
    densities = pd.Series([refit_without_row(data, index) for index in data.index])
    errors = (actual.loo - densities.groupby(data.firm).sum()).dropna()
    print(
        f"{name}: mean error of a row {errors.sum() / actual.n[errors.index].sum():+.3f}; "
        f"loo is NaN in {len(actual) - len(errors)} of {len(actual)} groups"
    )


def generate_small_groups() -> pd.DataFrame:
    """15 groups of 3 rows, whose coefficients differ by 5 times the noise."""
    rng = np.random.default_rng(0)
    firm = np.arange(45) // 3
    X = np.c_[np.ones(45), rng.normal(size=(45, 2))]
    invest = np.vecdot(X, rng.normal(0, 5, (15, 3))[firm]) + rng.normal(size=45)
    return pd.DataFrame({"firm": firm, "value": X[:, 1], "capital": X[:, 2], "invest": invest})


if __name__ == "__main__":
    print_ar_coverage()
    print_pooled_loo_error("Grunfeld", sm.datasets.grunfeld.load_pandas().data)
    print_pooled_loo_error("Small groups", generate_small_groups())
