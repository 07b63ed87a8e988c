"""How often `pool`'s 95% intervals hold the truth: `python -m benchmarks.pooling_coverage`.

It prints the table of docs/pooling.md. The tests run the same simulation with fewer replicates.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import conjax as cx

POPULATION_MEAN = np.array([1.0, -2.0, 0.5])
"""Of an intercept and two slopes."""
MAX_GROUP_SIZE = 20
SPREADS = {"0": (0, 0, 0), "0.3": (0.3, 0.3, 0.3), "10": (10, 10, 10), "0, 3, 0": (0, 3, 0)}
REPLICATE_COUNTS = {5: 400, 30: 100, 1000: 12}
"""By the number of groups."""


class Scenario(NamedTuple):
    """Group sizes are uniform from 1 to `MAX_GROUP_SIZE`."""

    group_count: int
    spread: tuple[float, float, float]
    """The standard deviation of each coefficient between groups."""
    scale_ratio: float
    """Each group's noise and predictor scales are independent, and log-uniform up to this."""


class Sample(NamedTuple):
    """Groups on the first axis, whose last row of X and y is held out."""

    X: np.ndarray
    y: np.ndarray
    sizes: np.ndarray
    coefficients: np.ndarray


class Coverage(NamedTuple):
    """Shares of 95% intervals that hold the truth. Those of coefficients are for the worst term."""

    coefficients: float
    predictions: float
    new_coefficients: float
    new_predictions: float
    error_ratio: float
    """The largest ratio, over terms, of the pooled RMS error to that of least squares."""
    converged: float


def simulate_groups(rng: np.random.Generator, scenario: Scenario, count: int) -> Sample:
    noise_std, predictor_scale = scenario.scale_ratio ** rng.uniform(size=(2, count, 1))
    X = predictor_scale[..., None] * rng.normal(1, 1, (count, MAX_GROUP_SIZE + 1, 3))
    X[..., 0] = 1
    coefficients = rng.normal(POPULATION_MEAN, scenario.spread, (count, 3))
    y = np.einsum("gnp,gp->gn", X, coefficients) + noise_std * rng.normal(size=X.shape[:2])
    return Sample(X, y, rng.integers(1, MAX_GROUP_SIZE + 1, count), coefficients)


@jax.jit
def pool_groups(X, y, sizes):
    """The mean, precision, a and b of each group and last of a new group; and `converged`."""
    mask = np.arange(X.shape[1])[None] < sizes[:, None]
    prior, posterior, converged = cx.pool(jax.vmap(cx.compress)(X, y, None, mask))
    states = jax.tree.map(lambda old, new: jnp.append(old, new[None], 0), posterior, prior)
    return (states.mean, states.precision, states.a, states.b), converged


def is_covered(parameters, X, y, *, noise: bool) -> np.ndarray:
    """Whether the 95% interval of each row of X holds y, for normal-gamma `parameters`."""
    mean, precision, a, b = parameters
    variance = np.einsum("gnp,gpq,gnq->gn", X, np.linalg.inv(precision), X) + noise
    half_width = (stats.t.ppf(0.975, 2 * a) * np.sqrt(b / a))[:, None] * np.sqrt(variance)
    return abs(np.einsum("gnp,gp->gn", X, mean) - y) <= half_width


def _check_intervals(parameters, sample: Sample) -> np.ndarray:
    """The covered share of each term, and last of the predictions."""
    terms = np.broadcast_to(np.eye(3), (len(sample.X), 3, 3))
    coefficients = is_covered(parameters, terms, sample.coefficients, noise=False)
    predictions = is_covered(parameters, sample.X[:, -1:], sample.y[:, -1:], noise=True)
    return np.hstack([coefficients, predictions]).mean(axis=0)


def _compute_squared_errors(means: np.ndarray, sample: Sample) -> np.ndarray:
    """Of `means` and of least squares, over the groups with more rows than coefficients."""
    mask = np.arange(MAX_GROUP_SIZE + 1)[None] < sample.sizes[:, None]
    flat = np.einsum("gpn,gn->gp", np.linalg.pinv(sample.X * mask[..., None]), sample.y)
    errors = np.stack([means, flat]) - sample.coefficients
    return np.sum(errors[:, sample.sizes > 3] ** 2, axis=1)


def measure_coverage(scenario: Scenario, replicate_count: int, seed: int = 0) -> Coverage:
    rng = np.random.default_rng(seed)
    results = []
    for _ in range(replicate_count):
        sample = simulate_groups(rng, scenario, scenario.group_count)
        new = simulate_groups(rng, scenario, max(scenario.group_count, 50))
        parameters, converged = jax.device_get(pool_groups(sample.X, sample.y, sample.sizes))
        fitted = [each[:-1] for each in parameters]
        prior = [np.repeat(each[-1:], len(new.X), axis=0) for each in parameters]
        errors = _compute_squared_errors(fitted[0], sample)
        results.append(
            (_check_intervals(fitted, sample), _check_intervals(prior, new), errors, converged)
        )
    fitted, new, errors, converged = (np.mean(each, axis=0) for each in zip(*results, strict=True))
    error_ratio = np.sqrt(np.max(errors[0] / errors[1]))
    return Coverage(min(fitted[:3]), fitted[3], min(new[:3]), new[3], error_ratio, converged)


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    print(
        "| Groups | Scales | Spread | Coefficients | Predictions | New group's coefficients "
        "| New group's predictions | Error | Converged |"
    )
    print("|---" * 9 + "|")
    for count, ratio, name in itertools.product(REPLICATE_COUNTS, (1, 100), SPREADS):
        result = measure_coverage(Scenario(count, SPREADS[name], ratio), REPLICATE_COUNTS[count])
        shares = " | ".join(f"{100 * share:.1f}" for share in result[:4])
        print(
            f"| {count:,} | {ratio} | {name} | {shares} | {result.error_ratio:.2f} "
            f"| {100 * result.converged:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
