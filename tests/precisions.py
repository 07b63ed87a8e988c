"""Each form of the noise precision, with its dense covariance for the oracle."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import conjax as cx
from tests import oracle, problems

ROW_COUNT = 9


class KernelPrecision(cx.AbstractPrecision):
    """A user's class, with a field that is not an array."""

    length: jax.Array
    profile: Callable

    def whiten(self, rows, mask):
        times = jnp.arange(len(rows))
        V = self.profile(-jnp.abs(times[:, None] - times[None]) / self.length)
        lower = jnp.linalg.cholesky(jnp.where(jnp.outer(mask, mask), V, jnp.eye(len(rows))))
        return jnp.linalg.solve(lower, rows), -2 * jnp.log(jnp.diag(lower)).sum()


def build_precision(name, n=ROW_COUNT, seed=0):
    """The precision of the form `name` for `n` rows, and its dense covariance."""
    rng = np.random.default_rng(seed)
    V = problems.draw_positive_definite(rng, n)
    weights = rng.uniform(0.5, 2, n)
    phi = {"AR1": [0.9], "AR3": [0.5, -0.4, 0.3], "long AR": [0.05] * 12}.get(name, [0.0])
    return {
        "none": (None, np.eye(n)),
        "scalar": (weights[0], np.eye(n) / weights[0]),
        "weights": (weights, np.diag(1 / weights)),
        "precision": (np.linalg.inv(V), V),
        "covariance": (cx.Covariance(V), V),
        "user": (
            KernelPrecision(jnp.array(2.0), jnp.exp),
            oracle.compute_ar_correlation([np.exp(-1 / 2)], n),
        ),
    }.get(name, (cx.AR(phi), oracle.compute_ar_correlation(phi, n)))


PRECISION_FORMS = [
    "none",
    "scalar",
    "weights",
    "precision",
    "covariance",
    "user",
    "AR1",
    "AR3",
    "long AR",
]
