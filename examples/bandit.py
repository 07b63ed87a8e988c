"""Thompson sampling with forgetting, inside one `lax.scan`. The arms' rewards change halfway."""

import time

import jax
import numpy as np

import conjax as cx

step_count = 4000
arm_count = 3
feature_count = 4

rng = np.random.default_rng(0)
contexts = rng.normal(size=(step_count, feature_count))
expected_rewards = contexts @ rng.normal(size=(feature_count, arm_count))
expected_rewards[step_count // 2 :] *= -1
rewards = expected_rewards + 0.5 * rng.normal(size=(step_count, arm_count))
prior = cx.NormalGamma(mean=np.zeros(feature_count), precision=1, a=2, b=1)


@jax.jit
def choose_arms(forgetting_factor):
    """Returns the index of the arm that is chosen at each step."""

    def run_step(states, inputs):
        key, context, reward = inputs
        beta, _ = cx.sample(states, key)
        arm = (beta @ context).argmax()
        states = cx.forget(states, forgetting_factor, prior)
        updated = cx.update(states[arm], context[None], reward[arm, None])
        return states.at[arm].set(updated), arm

    initial_states = prior.repeat_models(arm_count)
    keys = jax.random.split(jax.random.key(0), step_count)
    _, arms = jax.lax.scan(run_step, initial_states, (keys, contexts, rewards))
    return arms


def evaluate_policy(policy, forgetting_factor):
    """Returns the cumulative regret of `policy`, and its microseconds per step."""
    start = time.perf_counter()
    arms = np.asarray(policy(forgetting_factor))
    microseconds = (time.perf_counter() - start) / step_count * 1e6
    regret = np.sum(expected_rewards.max(axis=1) - expected_rewards[np.arange(step_count), arms])
    return regret, microseconds


if __name__ == "__main__":
    choose_arms(1.0).block_until_ready()  # Compiles outside the timed calls.
    print(f"{'forgetting factor':18}{'regret':>7}{'µs per step':>13}")
    regrets = {}
    for factor in (1.0, 0.99):
        regrets[factor], microseconds = evaluate_policy(choose_arms, factor)
        print(f"{factor:<18}{regrets[factor]:7.0f}{microseconds:13.1f}")
