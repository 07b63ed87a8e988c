"""Tunes a basis lengthscale, a prior scale and AR(2) noise on the Mauna Loa CO₂ series."""

import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm

import conjax as cx

y = sm.datasets.co2.load_pandas().data["co2"].resample("MS").mean().to_numpy()
years = np.arange(len(y)) / 12
is_observed = ~np.isnan(y)

# A line and two harmonics have a flat prior. 20 radial basis functions (RBFs) model the remaining
# trend under a proper one.
angles = 2 * np.pi * np.outer(years, [1, 2])
fixed_columns = np.column_stack([np.ones_like(years), years, np.sin(angles), np.cos(angles)])
distances = np.subtract.outer(years, np.linspace(0, years[-1], 20))
is_rbf = np.arange(26) >= 6


def fit_model(params):
    rbf_columns = jnp.exp(-((distances / params["lengthscale"]) ** 2) / 2)
    X = jnp.hstack([fixed_columns, rbf_columns])
    # As in `flat_prior`, a is −1/2 for each flat coefficient.
    prior = cx.NormalGamma(np.zeros(26), params["precision"] * is_rbf, a=-3, b=0)
    return cx.update(prior, X, y, cx.AR(params["phi"]), mask=is_observed)


initial_params = {
    "lengthscale": cx.Positive(3.0),
    "precision": cx.Positive(0.001),
    "phi": cx.Stationary([0.5, 0.0]),
}
result = cx.tune(fit_model, initial_params, restricted=True)

print(f"converged: {result.converged}")
print(f"{'':8}{'lengthscale':>12}{'precision':>11}{'φ₁':>7}{'φ₂':>7}{'log evidence':>14}")
log_evidences = {}
for name, params in [("initial", cx.constrained(initial_params)), ("tuned", result.params)]:
    log_evidences[name] = fit_model(params).restricted_log_evidence
    values = params["lengthscale"], params["precision"], *params["phi"], log_evidences[name]
    print("{:8}{:12.2f}{:11.4f}{:7.2f}{:7.2f}{:14.1f}".format(name, *values))
