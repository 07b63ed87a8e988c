"""Meta-learns features and a prior on sine waves, then adapts to a new wave from five points."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import conjax as cx


def sample_task(key):
    """Returns 20 noisy points (x, y) of a sine wave with a random amplitude and phase."""
    wave_key, input_key, noise_key = jax.random.split(key, 3)
    amplitude, phase = jax.random.uniform(wave_key, (2,), minval=0.5, maxval=3)
    x = jax.random.uniform(input_key, (20,), minval=-4, maxval=4)
    return x, amplitude * jnp.sin(x + phase) + 0.1 * jax.random.normal(noise_key, (20,))


def compute_loss(model, key):
    """Returns the negative log evidence, averaged over 16 tasks."""
    network, last_layer = model
    xs, ys = jax.vmap(sample_task)(jax.random.split(key, 16))
    posteriors = jax.vmap(lambda x, y: last_layer(jax.vmap(network)(x), y))(xs, ys)
    return -posteriors.log_evidence.mean()


network = eqx.nn.MLP("scalar", 6, 32, 2, jnp.tanh, key=jax.random.key(0))
model = network, cx.BayesianLinear(6)
optimizer = optax.adam(5e-3)


@eqx.filter_jit
def train_step(model, optimizer_state, key):
    gradients = eqx.filter_grad(compute_loss)(model, key)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state)
    return eqx.apply_updates(model, updates), optimizer_state


optimizer_state = optimizer.init(eqx.filter(model, eqx.is_array))
for key in jax.random.split(jax.random.key(1), 1500):
    model, optimizer_state = train_step(model, optimizer_state, key)

network, last_layer = model
x, y = sample_task(jax.random.key(2))
features = jax.vmap(network)(x)
posterior = last_layer(features[:5], y[:5])
lower, upper = cx.predict(posterior, features[5:]).interval(0.9)
print(f"{'x':>6}{'y':>8}   90% interval")
for row in sorted(zip(x[5:], y[5:], lower, upper, strict=True)):
    print("{:6.2f}{:8.2f}   {:5.2f} to {:5.2f}".format(*row))
