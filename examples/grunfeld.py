"""Investment by 11 US firms, 1935–1954 (Grunfeld's data), then 10,000 regressions against NumPy."""

import time

import jax
import numpy as np
import statsmodels.api as sm

import conjax as cx

jax.config.update("jax_enable_x64", True)

table = sm.datasets.grunfeld.load_pandas().data.sort_values(["firm", "year"])
firms = table["firm"].unique()

# For each firm, four periods of five years: independent data sets with AR(1) noise inside each.
Xs = sm.add_constant(table[["value", "capital"]]).to_numpy().reshape(len(firms), 4, 5, 3)
ys = table["invest"].to_numpy().reshape(len(firms), 4, 5)
prior = cx.NormalGamma(mean=np.zeros(3), precision=[1e-3, 1, 1], a=1, b=1)
posterior = jax.vmap(lambda Xs, ys: cx.scan(prior, Xs, ys, cx.AR(0.3)))(Xs, ys)
cx.check(posterior)

beta, tau = cx.map_estimate(posterior)
print(f"{'firm':18}{'intercept':>18}{'value':>18}{'capital':>18}{'MAP σ':>8}{'log evidence':>14}")
rows = zip(firms, beta, posterior.std, tau**-0.5, posterior.log_evidence, strict=True)
for firm, means, stds, sigma, log_evidence in rows:
    cells = [f"{mean:.3f} ± {std:.3f}".rjust(18) for mean, std in zip(means, stds, strict=True)]
    print(f"{firm:18}{''.join(cells)}{sigma:8.1f}{log_evidence:14.1f}")

rng = np.random.default_rng(0)
X = rng.normal(size=(10_000, 100, 8))
y = (X @ rng.normal(size=(10_000, 8, 1)))[..., 0] + rng.normal(size=(10_000, 100))
ridge_prior = cx.NormalGamma(np.zeros(8), 1, 1, 1)
fit_with_conjax = jax.jit(jax.vmap(lambda X, y: cx.update(ridge_prior, X, y).mean))


def fit_with_numpy(X, y):
    return np.linalg.solve(X.mT @ X + np.eye(8), (y[:, None] @ X).mT)[..., 0]


def measure_milliseconds(function, *arguments):
    """Returns the median run time of 15 calls."""
    durations = []
    for _ in range(15):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        durations.append(time.perf_counter() - start)
    return 1e3 * np.median(durations)


device_arrays = jax.device_put((X, y))
print("\n10,000 regressions of 100 rows and 8 columns")
print(f"conjax {measure_milliseconds(fit_with_conjax, *device_arrays):6.1f} ms")
print(f"NumPy  {measure_milliseconds(fit_with_numpy, X, y):6.1f} ms")
max_difference = abs(fit_with_conjax(*device_arrays) - fit_with_numpy(X, y)).max()
print(f"The means differ by at most {max_difference:.0e}.")
