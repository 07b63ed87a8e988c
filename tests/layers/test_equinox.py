"""The Equinox layer."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import conjax as cx
from tests import oracle, problems
from tests.oracle import assert_close


def test_the_layer_trains_features_and_prior(float32):
    x = jax.random.normal(jax.random.key(0), (8, 20, 1))
    y = jnp.sin(2 * x[..., 0]) * jnp.arange(1.0, 9)[:, None]
    model = start = eqx.nn.MLP(1, 4, 16, 1, jnp.tanh, key=jax.random.key(1)), cx.BayesianLinear(4)
    optimiser = optax.adam(0.02)

    @eqx.filter_jit
    def step(model, state):
        def compute_loss(model):
            network, layer = model
            return -jax.vmap(lambda x, y: layer(jax.vmap(network)(x), y).log_evidence)(x, y).mean()

        value, gradient = eqx.filter_value_and_grad(compute_loss)(model)
        updates, state = optimiser.update(gradient, state)
        return eqx.apply_updates(model, updates), state, value

    state = optimiser.init(eqx.filter(model, eqx.is_array))
    losses = []
    for _ in range(200):
        model, state, value = step(model, state)
        losses.append(value)
    assert losses[-1] < losses[0] - 30
    leaves = (jax.tree.leaves(eqx.filter(tree, eqx.is_array)) for tree in (start, model))
    assert all(np.any(before != after) for before, after in zip(*leaves, strict=True))


def test_a_layer_in_half_precision_computes_in_float32(float32):
    layer = jax.tree.map(lambda leaf: leaf + 0.5, cx.BayesianLinear(3, 2))
    half = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), layer)
    assert_close(half.prior().precision, layer.prior().precision, "float32")
    with pytest.raises(TypeError, match="float32 or float64"):
        cx.BayesianLinear(3, dtype=jnp.bfloat16)


def test_the_layer_is_valid_at_any_parameters(float32):
    layer = cx.BayesianLinear(3, 2)
    rng = np.random.default_rng(5)
    assert_close(layer.prior().precision, np.eye(3), "float32")
    for size in (1.0, 30.0, 1e4):
        perturbed = jax.tree.map(
            lambda leaf, size=size: leaf + size * rng.normal(size=leaf.shape), layer
        )
        assert perturbed.prior().ok.all()
        assert np.isfinite(
            perturbed(rng.normal(size=(9, 3)), rng.normal(size=(9, 2))).log_evidence
        ).all()


def test_a_stored_posterior_is_apart_from_the_layer_and_survives_a_checkpoint(float32, tmp_path):
    X, y = problems.draw_gaussian_data(np.random.default_rng(0), 20, 3)
    create_layer = eqx.nn.make_with_state(cx.BayesianLinear)
    layer, state = create_layer(3, stateful=True)
    assert len(jax.tree.leaves(eqx.filter(layer, eqx.is_array))) == 4
    state = layer.set_posterior(layer(X, y), state)
    stepped = jax.tree.map(lambda leaf: leaf + 1 if eqx.is_array(leaf) else leaf, layer)
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", (stepped, state))
    layer, state = eqx.tree_deserialise_leaves(
        tmp_path / "model.eqx", create_layer(3, stateful=True)
    )
    expected = oracle.compute_posterior((np.zeros(3), 1, 1, 1), (X, y))
    oracle.assert_posterior_close(layer.get_posterior(state), expected, "float32")
    with pytest.raises(ValueError, match="stateful=True"):
        cx.BayesianLinear(3).get_posterior(state)


def test_a_pickle_with_only_the_trainable_arrays_loads(float32):
    layer = cx.BayesianLinear(3)
    del vars(layer)["_index"]
    restored = pickle.loads(pickle.dumps(layer))
    assert jax.tree.structure(restored) == jax.tree.structure(cx.BayesianLinear(3))
