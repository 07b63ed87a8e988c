"""The coverage of the estimator's 95% intervals: `python -m benchmarks.estimator_coverage`."""

from typing import NamedTuple

import numpy as np

import conjax as cx
from conjax.sklearn import BayesianLinearRegressor

TEST_ROW_COUNT = 200


class Scenario(NamedTuple):
    """Standard normal features with coefficients of `signal_std`/√p, and normal noise."""

    row_count: int
    feature_count: int
    noise_std: float
    signal_std: float = 1.0
    is_bootstrapped: bool = False
    """Whether the rows have the weights of a bootstrap sample."""


class Coverage(NamedTuple):
    coefficients: float
    predictions: float
    error: float
    """The root mean square error of predictions."""


SCENARIOS = {
    "No signal": Scenario(30, 10, 1.0, signal_std=0.0),
    "Weak signal": Scenario(30, 10, 3.0),
    "Strong signal": Scenario(30, 10, 0.1),
    "Weak signal, n < p": Scenario(30, 60, 3.0),
    "Strong signal, n < p": Scenario(30, 60, 0.1),
    "Bootstrap, tall": Scenario(40, 10, 1.0, is_bootstrapped=True),
    "Bootstrap, square": Scenario(40, 25, 1.0, is_bootstrapped=True),
    "Bootstrap, n < p": Scenario(40, 60, 1.0, is_bootstrapped=True),
}


def simulate_coverage(scenario: Scenario, seed_count: int) -> Coverage:
    """Fits one data set for each seed, and averages over them."""
    n, p, noise_std, signal_std, is_bootstrapped = scenario
    coefficients = np.full(p, signal_std / np.sqrt(p))
    results = []
    for seed in range(seed_count):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(n + TEST_ROW_COUNT, p))
        y = X @ coefficients + noise_std * rng.normal(size=len(X))
        weights = rng.multinomial(n, np.full(n, 1 / n)) if is_bootstrapped else None
        model = BayesianLinearRegressor().fit(X[:n], y[:n], weights)
        lower, upper = np.asarray(cx.coefficients(model.posterior_).interval(0.95))[:, 1:]
        mean, std = model.predict(X[n:], return_std=True)
        errors = y[n:] - mean
        is_covered = (lower <= coefficients) & (coefficients <= upper)
        results.append([is_covered.mean(), np.mean(abs(errors) <= 1.96 * std), np.mean(errors**2)])
    means = np.mean(results, axis=0)
    return Coverage(means[0], means[1], np.sqrt(means[2]))


def main() -> None:
    print("| Case | n | p | Noise std | Coefficients | New responses | RMS error |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, scenario in SCENARIOS.items():
        coverage = simulate_coverage(scenario, seed_count=400)
        print(
            f"| {name} | {scenario.row_count} | {scenario.feature_count} | {scenario.noise_std:g} "
            f"| {coverage.coefficients:.1%} | {coverage.predictions:.1%} | {coverage.error:.2f} |"
        )


if __name__ == "__main__":
    main()
