"""The normal-Wishart model in covariance form, from SciPy. It shares no code with conjax."""

from types import SimpleNamespace

import numpy as np
from scipy import stats


def compute_posterior(prior, X, Y, V=None):
    """From (mean, precision, df, scale), with V the covariance of the noise between rows."""
    mean, precision, df, scale = prior
    V = np.eye(len(X)) if V is None else V
    covariance = np.linalg.inv(precision)
    total = V + X @ covariance @ X.T
    errors = Y - X @ mean.T
    gain = np.linalg.solve(total, X @ covariance).T
    posterior = SimpleNamespace(
        mean=mean + (gain @ errors).T,
        precision=precision + X.T @ np.linalg.solve(V, X),
        df=df + len(X),
        scale=scale + errors.T @ np.linalg.solve(total, errors),
    )
    posterior.parameters = posterior.mean, posterior.precision, posterior.df, posterior.scale
    # Bayes' rule gives the evidence from densities at any one point.
    point = posterior.mean, np.linalg.inv(posterior.scale / posterior.df)
    likelihood = stats.matrix_normal(X @ posterior.mean.T, V, posterior.scale / posterior.df)
    posterior.log_evidence = (
        likelihood.logpdf(Y)
        + compute_log_density(prior, *point)
        - compute_log_density(posterior.parameters, *point)
    )
    return posterior


def compute_log_density(parameters, beta, tau):
    mean, precision, df, scale = parameters
    coefficients = stats.matrix_normal(mean, np.linalg.inv(tau), np.linalg.inv(precision))
    return coefficients.logpdf(beta) + stats.wishart(df, np.linalg.inv(scale)).logpdf(tau)
