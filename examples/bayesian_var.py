"""A Bayesian VAR with a Minnesota prior, on US quarterly data. Writes `bayesian_var.svg`."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import statsmodels.api as sm

import conjax as cx

lag_count = 4
horizon = 12
draw_count = 4000
titles = ["Real GDP (100 × log)", "Unemployment (%)", "Inflation (%)", "Treasury bill rate (%)"]

data = sm.datasets.macrodata.load_pandas().data.query("year <= 2006")
years = (data.year + (data.quarter - 1) / 4).to_numpy()
series = np.column_stack([100 * np.log(data.realgdp), data.unemp, data.infl, data.tbilrate])
observed = series[:-horizon]
k = series.shape[1]


def build_row(history):
    """An intercept, and the last quarters of `history` with the newest first."""
    lags = history[..., : -lag_count - 1 : -1, :].reshape(*history.shape[:-2], -1)
    return np.insert(lags, 0, 1, axis=-1)


X = np.array([build_row(observed[:end]) for end in range(lag_count, len(observed))])
Y = observed[lag_count:]

# The Minnesota prior shrinks each series toward a random walk, and later lags more strongly.
variances = np.diff(observed, axis=0).var(axis=0)
lag_precision = np.outer(np.arange(1, lag_count + 1) ** 2, variances).ravel()


def fit_model(tightness):
    precision = jnp.insert(lag_precision / tightness**2, 0, 1e-6)
    prior = cx.NormalWishart(np.eye(k, X.shape[1], 1), precision, df=k + 2, scale=variances)
    return cx.update(prior, X, Y)


candidates = np.geomspace(0.02, 5, 50)
posteriors = jax.jit(jax.vmap(fit_model))(candidates)
log_evidences = np.asarray(posteriors.log_evidence)
best = log_evidences.argmax()
posterior = posteriors[best]
print(f"tightness {candidates[best]:.2f}, log evidence {log_evidences[best]:.1f}")

# Each path has its own draw of the coefficients and of the noise covariance.
beta, tau = jax.device_get(cx.sample(posterior, jax.random.key(0), (draw_count,)))
noise_roots = np.linalg.cholesky(np.linalg.inv(tau))
paths = np.tile(observed[-lag_count:], (draw_count, 1, 1))
for white in np.random.default_rng(0).normal(size=(horizon, draw_count, k)):
    values = np.matvec(beta, build_row(paths)) + np.matvec(noise_roots, white)
    paths = np.concatenate([paths, values[:, None]], axis=1)
forecasts = paths[:, lag_count:]

figure, axes = plt.subplots(2, 2, figsize=(8, 5), sharex=True, layout="constrained")
for index, axis in enumerate(axes.flat):
    quantiles = np.quantile(paths[:, lag_count - 1 :, index], [0.05, 0.25, 0.5, 0.75, 0.95], axis=0)
    future = years[-horizon - 1 :]
    axis.fill_between(future, *quantiles[[0, 4]], color="#c6dbef", label="90% interval")
    axis.fill_between(future, *quantiles[[1, 3]], color="#6baed6", label="50% interval")
    axis.plot(future, quantiles[2], color="#08519c", label="Median forecast")
    axis.plot(years[-44:], series[-44:, index], color="black", label="Observed")
    axis.set_title(titles[index])
figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
figure.savefig("bayesian_var.svg")
