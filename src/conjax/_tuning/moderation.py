"""One gamma prior for the noise precisions of many regressions, by Smyth's (2004) moment estimates.

Under the flat prior, let model g have the shape a_g and the rate b_g: half of its residual degrees
of freedom and of its residual sum of squares. Then τ_g·b_g ~ Gamma(a_g, 1). If τ_g ~ Gamma(α, β),
the values e_g = log b_g − ψ(a_g) have the mean log β − ψ(α) and the variances ψ′(α) + ψ′(a_g).
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._core.batching import check_type
from .._core.normal_gamma import NormalGamma
from .._core.posterior import condition, condition_flat
from .._core.statistics import Statistics
from .._special import compute_trigamma, invert_trigamma
from .._transforms.caching import jit
from .results import TunedPrior, TuningStatus, select_status


def moderate_variances(statistics: Statistics) -> TunedPrior:
    """Shrinks the noise variances of many regressions toward a prior that is learned from all.

    The coefficients keep a flat prior, so their means stay those of least squares, and their
    marginals are limma's moderated t distributions (Smyth 2004). The prior is learned from the
    models and responses that are `ok` under `flat_prior`.

    Args:
        statistics: Many responses, a batch of models with any numbers of rows, or both.

    Returns:
        One `prior`, the `posterior` of each model, and one `converged` flag. The prior has
            2·`prior.a` + p degrees of freedom. If the variances differ no more than sampling
            explains, that number is 2/ε for the dtype's ε, which stands for infinity. With fewer
            than two models or responses to learn from, the prior is flat and `converged` is False.

    Raises:
        TypeError: If `statistics` is not a `Statistics`.
    """
    check_type("statistics", statistics, Statistics)
    return _moderate_variances(statistics)


@jit
def _moderate_variances(statistics: Statistics) -> TunedPrior:
    flat = condition_flat(statistics)
    is_usable = flat.ok
    shapes = flat.a.reshape(statistics.batch_shape + (1,) * len(statistics.response_shape))
    shapes = jnp.where(shapes > 0, shapes, 1)
    rates = jnp.where(is_usable, flat.b, 1)
    usable_count = jnp.sum(is_usable, dtype=statistics.dtype)
    has_enough_models = usable_count >= 2
    divisor = jnp.where(has_enough_models, usable_count, 2)

    def compute_mean(values: Array) -> Float[Array, ""]:
        return jnp.sum(jnp.where(is_usable, values, 0)) / divisor

    log_variances = jnp.log(rates) - lax.digamma(shapes)
    mean = compute_mean(log_variances)
    variance = compute_mean((log_variances - mean) ** 2) * divisor / (divisor - 1)
    shape = _solve_for_shape(variance - compute_mean(compute_trigamma(shapes)))
    # β = exp(mean + ψ(α)), arranged so that a large ψ(α) does not round the mean.
    rate = shape * jnp.exp(mean + (lax.digamma(shape) - jnp.log(shape)))

    p = statistics.num_coefficients
    converged = has_enough_models & jnp.isfinite(rate)
    # In a state, each flat coefficient adds ½ to the shape of τ's prior.
    a = jnp.where(converged, shape, 0) - p / 2
    prior = NormalGamma(jnp.zeros(p, statistics.dtype), 0.0, a, jnp.where(converged, rate, 0))
    status = select_status(
        (~has_enough_models, TuningStatus.TOO_FEW_MODELS), (~converged, TuningStatus.INVALID)
    )
    return TunedPrior.from_status(prior, condition(prior, statistics), status)


def _solve_for_shape(excess_variance: Float[Array, ""]) -> Float[Array, ""]:
    """The α with ψ′(α) = `excess_variance`. Beyond 1/ε, no data change a posterior's b/a."""
    eps = float(jnp.finfo(excess_variance.dtype).eps)
    is_finite = excess_variance > eps
    return jnp.where(is_finite, invert_trigamma(jnp.where(is_finite, excess_variance, 1)), 1 / eps)
