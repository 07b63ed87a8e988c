"""Times `examples/bandit.py` against bayesianbandits: `python -m benchmarks.bandit`."""

from bayesianbandits import Arm, ContextualAgent, NormalInverseGammaRegressor, ThompsonSampling

from examples.bandit import arm_count, choose_arms, contexts, evaluate_policy, rewards

FORGETTING_FACTOR = 0.99


def choose_arms_with_bayesianbandits(forgetting_factor: float) -> list[int]:
    arms = [Arm(index, learner=NormalInverseGammaRegressor(a=2, b=1)) for index in range(arm_count)]
    agent = ContextualAgent(arms, ThompsonSampling(), random_seed=0)
    chosen_arms = []
    for context, reward in zip(contexts[:, None], rewards, strict=True):
        chosen_arms += agent.pull(context)
        agent.decay(decay_rate=forgetting_factor)
        agent.update(context, reward[chosen_arms[-1], None])
    return chosen_arms


def main() -> None:
    choose_arms(FORGETTING_FACTOR).block_until_ready()  # Compiles outside the timed call.
    print(f"{'':16}{'regret':>7}{'µs per step':>13}")
    policies = {"conjax": choose_arms, "bayesianbandits": choose_arms_with_bayesianbandits}
    for name, policy in policies.items():
        regret, microseconds = evaluate_policy(policy, FORGETTING_FACTOR)
        print(f"{name:16}{regret:7.0f}{microseconds:13.1f}")


if __name__ == "__main__":
    main()
