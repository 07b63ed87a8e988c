"""NUTS over a basis lengthscale and a prior scale, with β and τ integrated out or sampled."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size

import conjax as cx

warmup_count = 500
draw_count = 2000

rng = np.random.default_rng(0)
x = rng.uniform(-3, 3, 100)
y = np.sin(2 * x) + 0.2 * rng.normal(size=100)
centres = np.linspace(-3, 3, 12)


def sample_design_and_scale():
    lengthscale = numpyro.sample("lengthscale", dist.LogNormal(0, 0.5))
    scale = numpyro.sample("scale", dist.LogNormal(0, 1))
    return jnp.exp(-((np.subtract.outer(x, centres) / lengthscale) ** 2) / 2), scale


def collapsed_model():
    X, scale = sample_design_and_scale()
    prior = cx.NormalGamma(np.zeros(12), scale**-2, a=2, b=0.1)
    numpyro.factor("y", cx.update(prior, X, y).log_evidence)


def uncollapsed_model():
    X, scale = sample_design_and_scale()
    sigma = numpyro.sample("tau", dist.Gamma(2, 0.1)) ** -0.5
    beta = numpyro.sample("beta", dist.Normal(0, scale * sigma).expand([12]))
    numpyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)


def sample_lengthscale(model):
    """Returns the draws after warm-up, and the sampler's run time without compilation."""
    kernel = numpyro.infer.NUTS(model)
    initial_state = kernel.init(jax.random.key(0), warmup_count, model_args=(), model_kwargs={})

    def run_step(state, _):
        return kernel.sample(state, (), {}), state.z["lengthscale"]

    def run_chain(state):
        return jax.lax.scan(run_step, state, length=warmup_count + draw_count)[1]

    compiled = jax.jit(run_chain).lower(initial_state).compile()
    start = time.perf_counter()
    draws = np.exp(compiled(initial_state))[warmup_count:]
    return draws, time.perf_counter() - start


print(f"{'':12}{'lengthscale':>12}{'effective samples':>19}{'per second':>12}")
draws = {}
for name, model in [("collapsed", collapsed_model), ("uncollapsed", uncollapsed_model)]:
    draws[name], seconds = sample_lengthscale(model)
    sample_size = effective_sample_size(draws[name][None])
    print(f"{name:12}{draws[name].mean():12.3f}{sample_size:19.0f}{sample_size / seconds:12.0f}")
