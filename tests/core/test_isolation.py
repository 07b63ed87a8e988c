"""A NaN stays out of the gradient of anything that does not read its model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import conjax as cx
from tests.oracle import assert_close

pytestmark = pytest.mark.optimised

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(8, 2)), RNG.normal(size=(3, 8))
PARAMETERS = {
    "mean": np.array([0.3, -0.2]),
    "precision": 2.0,
    "a": 1.5,
    "b": 0.7,
    "X": X,
    "ar": 0.4,
}


def fit_models(parameters, Y, layout):
    """A model for each row of Y. They share all `parameters`."""
    prior = cx.NormalGamma(*(parameters[name] for name in ("mean", "precision", "a", "b")))
    design = parameters["X"]
    if layout == "responses":
        return cx.update(prior, design, Y.T)
    updates = {
        "shared design": lambda y: cx.update(prior, design, y),
        "NaN in the design": lambda y: cx.update(prior, design + y[:, None], jnp.ones(8)),
        "AR noise": lambda y: cx.update(prior, design, y, cx.AR(parameters["ar"])),
        "nuisance": lambda y: cx.update(prior, design, y, nuisance=design[:, :1] ** 2),
        "compressed": lambda y: cx.condition(prior, cx.compress(design, y)),
    }
    return jax.vmap(updates[layout])(Y)


def reduce_each_model(states):
    scales = cx.coefficients(states).scale
    return states.log_evidence + states.b + jnp.sum(states.mean + states.std + scales, axis=-1)


@pytest.mark.slow_cases("nuisance", "compressed")
@pytest.mark.parametrize(
    "layout",
    ["shared design", "NaN in the design", "responses", "AR noise", "nuisance", "compressed"],
)
def test_an_unread_nan_is_not_in_the_gradient(layout):
    @jax.jit
    @jax.grad
    def compute_gradient(parameters, Y, is_read):
        return jnp.sum(reduce_each_model(fit_models(parameters, Y, layout)), where=is_read)

    is_read = np.array([False, True, True])
    corrupted = Y.copy()
    expected, _ = ravel_pytree(compute_gradient(PARAMETERS, Y, is_read))
    for corrupted[0, 3] in (np.nan, np.inf):
        assert_close(ravel_pytree(compute_gradient(PARAMETERS, corrupted, is_read))[0], expected)
        gradient = compute_gradient(PARAMETERS, corrupted, ~is_read)
        assert np.isnan(gradient["precision"])


def test_indexing_excludes_a_nan_model_from_the_gradient(dtype, second_order):
    def compute_evidence(precision, Y, first):
        parameters = PARAMETERS | {"precision": precision}
        return fit_models(parameters, Y, "NaN in the design")[first:].log_evidence.sum()

    corrupted = Y.copy()
    corrupted[0, 3] = np.nan
    derivative = jax.grad(jax.grad(compute_evidence) if second_order else compute_evidence)
    derivative = jax.jit(derivative, static_argnums=2)
    assert_close(derivative(2.0, corrupted, 1), derivative(2.0, Y[1:], 0), dtype)


def test_an_unread_unidentified_model_is_not_in_the_gradient():
    @jax.jit
    @jax.grad
    def compute_gradient(scale, mask):
        update = jax.vmap(lambda y, mask: cx.update(cx.flat_prior(2), scale * X, y, mask=mask))
        return update(Y, mask).mean[1:].sum()

    mask = np.ones((3, 8), bool)
    expected = compute_gradient(2.0, mask)
    mask[0, 1:] = False
    assert_close(compute_gradient(2.0, mask), expected)
