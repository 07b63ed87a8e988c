"""The Flax NNX layer."""

import jax
import numpy as np
import optax
import pytest

import conjax as cx
from tests import oracle, problems

flax = pytest.importorskip("flax")

from flax import nnx  # noqa: E402

from conjax.flax import BayesianLinear  # noqa: E402

X, Y = problems.draw_gaussian_data(np.random.default_rng(0), 20, 3)


@pytest.mark.slow
def test_training_moves_the_prior_but_not_a_stored_posterior(float32):
    layer = BayesianLinear(3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(layer, optax.adamw(0.1, weight_decay=0.1), wrt=nnx.Param)
    layer.set_posterior(layer(X, Y))

    @nnx.jit
    def train(layer, optimizer):
        loss, gradients = nnx.value_and_grad(lambda layer: -layer(X, Y).log_evidence)(layer)
        optimizer.update(layer, gradients)
        return loss

    losses = [train(layer, optimizer) for _ in range(30)]
    assert losses[-1] < losses[0] - 1
    assert all(np.any(leaf != 0) for leaf in jax.tree.leaves(nnx.state(layer, nnx.Param)))
    expected = oracle.compute_posterior((np.zeros(3), 1, 1, 1), (X, Y))
    oracle.assert_posterior_close(layer.get_posterior(), expected, "float32")


def test_a_stored_posterior_survives_a_checkpoint(float32):
    layer = BayesianLinear(3)
    layer.mean[...] = np.ones(3, np.float32)

    @nnx.jit
    def add_rows(layer, X, y):
        layer.set_posterior(cx.update(layer.get_posterior(), X, y))

    add_rows(layer, X[:10], Y[:10])
    checkpoint = flax.serialization.msgpack_serialize(nnx.to_pure_dict(nnx.state(layer)))
    graph, state = nnx.split(nnx.eval_shape(lambda: BayesianLinear(3)))
    nnx.replace_by_pure_dict(state, flax.serialization.msgpack_restore(checkpoint))
    restored = nnx.merge(graph, state)
    add_rows(restored, X[10:], Y[10:])
    expected = oracle.compute_posterior((np.ones(3), 1, 1, 1), (X, Y))
    oracle.assert_posterior_close(restored.get_posterior(), expected, "float32")
    with pytest.raises(ValueError, match="must have 3 coefficients.* but has 2"):
        layer.set_posterior(cx.flat_prior(2))
