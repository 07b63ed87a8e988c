"""Bayesian model averaging over all 1,024 subsets of the diabetes predictors, in one `vmap`."""

import itertools

import jax
import numpy as np
from sklearn.datasets import load_diabetes

import conjax as cx

diabetes = load_diabetes(scaled=False)
y = diabetes.target
X = np.column_stack([np.ones(len(y)), diabetes.data])
subsets = np.array([(1.0, *bits) for bits in itertools.product([0, 1], repeat=10)])


@jax.jit
@jax.vmap
def fit_subsets(subset):
    # `g_prior` leaves a column of zeros out of the model, so all subsets have one shape.
    design = X * subset[None]
    return cx.update(cx.g_prior(design, g=len(y), intercept=True), design, y)


posteriors = fit_subsets(subsets)
weights = jax.nn.softmax(posteriors.restricted_log_evidence)
inclusion_probability = weights @ subsets
mean = weights @ posteriors.mean
std = (weights @ (posteriors.std**2 + (posteriors.mean - mean[None]) ** 2)) ** 0.5

print(f"{'term':10}{'P(included)':>12}{'mean':>10}{'std':>10}")
terms = ["intercept", *diabetes.feature_names]
for row in zip(terms, inclusion_probability, mean, std, strict=True):
    print("{:10}{:12.3f}{:10.2f}{:10.2f}".format(*row))
