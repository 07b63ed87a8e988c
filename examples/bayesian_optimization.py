"""Maximises a noisy function by Thompson sampling. Writes `bayesian_optimization.svg`."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import conjax as cx

step_count = 40
frequency_count = 100
lengthscale = 0.06
noise_std = 0.1

grid = np.linspace(0, 1, 500)
objective = np.sin(22 * grid) * np.sin(np.pi * grid) + 0.5 * grid

# Random Fourier features approximate a Gaussian process with an RBF kernel of variance 1.
rng = np.random.default_rng(0)
angles = np.outer(grid, rng.normal(size=frequency_count) / lengthscale)
features = jnp.hstack([np.cos(angles), np.sin(angles)]) / frequency_count**0.5
# The precision is relative to the noise, so this gives each weight the variance 1.
prior = cx.NormalGamma.from_known_variance(
    np.zeros(2 * frequency_count), precision=noise_std**2, variance=noise_std**2
)


def run_step(state, key):
    draw_key, noise_key = jax.random.split(key)
    index = cx.predict_joint(state, features, noise=False).sample(draw_key).argmax()
    value = jnp.asarray(objective)[index] + noise_std * jax.random.normal(noise_key)
    state = cx.update(state, features[index, None], value[None])
    return state, (state, index, value)


keys = jax.random.split(jax.random.key(0), step_count)
posterior, (history, indices, values) = jax.lax.scan(run_step, prior, keys)
indices, values = jax.device_get((indices, values))
best = np.argmax(np.asarray(features) @ np.asarray(posterior.mean))
print(f"The best x is {grid[best]:.3f}, and the true maximum is at {grid[objective.argmax()]:.3f}")

figure, axes = plt.subplots(1, 2, figsize=(8, 3.4), sharey=True, layout="constrained")
for axis, count in zip(axes, (6, step_count), strict=True):
    prediction = cx.predict_joint(history[count - 1], features, noise=False)
    axis.fill_between(grid, *prediction.marginals.interval(), color="#c6dbef", label="95% interval")
    lines = axis.plot(
        grid, np.transpose(prediction.sample(keys[0], (3,))), "#3182bd", linewidth=0.8
    )
    lines[0].set_label("Joint draws")
    axis.plot(grid, objective, "k--", label="Objective")
    axis.plot(grid[indices[:count]], values[:count], ".", color="#d94801", label="Evaluations")
    axis.set(title=f"After {count} evaluations", xlabel="x")
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
figure.savefig("bayesian_optimization.svg")
