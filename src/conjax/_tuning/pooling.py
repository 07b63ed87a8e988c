"""Partial pooling: the posteriors of a batch of models that come from one population."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .. import _linalg as la
from .._core.batching import check_type
from .._core.normal_gamma import NormalGamma, build_proper_state
from .._core.statistics import Statistics, extract_rows
from .._transforms.caching import jit
from .._transforms.isolation import set_nan_unless
from .._transforms.sharding import unify_sharding, use_automatic_axes
from .._validation import as_count
from .convergence import estimate_moments
from .gibbs import Models, Population, initialize_chain
from .moments import Moments, match_gamma
from .results import TunedPrior, TuningStatus, select_status

_MAX_STEPS = 2000
_MAX_COEFFICIENTS = 61
_MAX_PERFECT_SHARE = 0.75
"""With a larger share of perfect fits, the population takes all the other models for noise."""


class _CommonFit(NamedTuple):
    """One least-squares fit to all N rows, which sets the units of the sampler.

    The sampler sees the design X·root⁻¹, whose columns are orthogonal with mean square 1, and the
    response (y − X·mean)/noise_std. Its coefficients are root·(β − mean)/noise_std.
    """

    root: Float[Array, "p p"]
    inverse: Float[Array, "p p"]
    mean: Float[Array, " p"]
    noise_std: Float[Array, ""]


class PopulationDraws(NamedTuple):
    """The sampler's draws of the population of coefficients, in the units of the data."""

    mean: Float[np.ndarray, "draws p"]
    """μ."""
    std: Float[np.ndarray, "draws p"]
    """The square roots of Σ's diagonal."""


def pool(statistics: Statistics, *, max_steps: int = _MAX_STEPS) -> TunedPrior:
    """Fits a batch of models whose coefficients come from one normal population.

    Small groups borrow strength from the rest, as in a mixed model with random slopes and a noise
    variance for each group. The population's mean, covariance and noise are integrated out by a
    Gibbs sampler with a fixed seed, so their uncertainty is part of every result.

    Args:
        statistics: A batch of any shape, such as `compress_groups` returns. Responses count as
            models too. A model that holds NaN or inf is left out.
        max_steps: The most sweeps of the sampler. It needs at least 500 to converge, and stops
            when its Monte Carlo error is small.

    Returns:
        `prior`, the distribution of a new model; `posterior`, a batch of the shape
        `batch_shape + response_shape`, which is NaN for a model that was left out; and
        `converged`, one flag for all. The states match the sampler's moments, and their
        `log_evidence` starts at 0. They are NaN if all models together are collinear or fit
        perfectly.

    Raises:
        TypeError: If `statistics` is not a `Statistics`.
        ValueError: If `statistics` is not a batch or has more than 61 coefficients, or
            `max_steps` is not a positive integer.
    """
    return _check_and_pool(statistics, max_steps)[0]


def pool_with_draws(statistics: Statistics) -> tuple[TunedPrior, PopulationDraws]:
    """`pool` for concrete statistics, with the draws of the population on the host."""
    result, draws, common = _check_and_pool(statistics, _MAX_STEPS)
    draws, common = jax.tree.map(np.asarray, (draws, common))
    is_used = np.isfinite(draws.root).all(axis=(1, 2))
    transform = common.noise_std * common.inverse
    return result, PopulationDraws(
        mean=common.mean + draws.mean[is_used] @ transform.T,
        std=np.hypot.reduce(transform @ np.linalg.inv(draws.root[is_used]), axis=-1),
    )


type _Pooled = tuple[TunedPrior, Population, _CommonFit]


def _check_and_pool(statistics: Statistics, max_steps: int) -> _Pooled:
    check_type("statistics", statistics, Statistics)
    shape = statistics.batch_shape + statistics.response_shape
    if not shape or 0 in shape:
        raise ValueError(
            "pool needs a batch of statistics, such as `compress_groups` returns, but got batch "
            f"shape {statistics.batch_shape} and response shape {statistics.response_shape}."
        )
    if statistics.num_coefficients > _MAX_COEFFICIENTS:
        raise ValueError(
            f"pool takes at most {_MAX_COEFFICIENTS} coefficients, but got "
            f"{statistics.num_coefficients}."
        )
    return _pool(statistics, as_count("max_steps", max_steps))


@functools.partial(jit, static_argnums=1)
def _pool(statistics: Statistics, max_steps: int) -> _Pooled:
    fit = functools.partial(_fit_population, max_steps=max_steps)
    result, draws, common = use_automatic_axes(fit)(statistics)
    if statistics.batch_shape:
        _, posterior = unify_sharding((statistics.count, result.posterior))
        result = result._replace(posterior=posterior)
    return result, draws, common


def _fit_population(statistics: Statistics, max_steps: int) -> _Pooled:
    models, removed, is_finite = _flatten_models(statistics)
    common = _fit_common_model(models, removed)
    models, noise_variance, perfect_share = _impute_noise(models, common)
    models = _standardize_models(models, common)
    start = initialize_chain(models, noise_variance / common.noise_std**2)
    moments, draws, converged = estimate_moments(models, start, max_steps)
    states = _build_states(moments, common, is_finite)

    shape = statistics.batch_shape + statistics.response_shape
    prior = jax.tree.map(lambda leaf: leaf[-1], states)
    posterior = jax.tree.map(lambda leaf: leaf[:-1].reshape(shape + leaf.shape[1:]), states)
    status = select_status(
        (~jnp.all(jnp.isfinite(common.root)), TuningStatus.INVALID),
        (perfect_share > _MAX_PERFECT_SHARE, TuningStatus.TOO_FEW_MODELS),
        (~converged, TuningStatus.MAX_STEPS),
    )
    return TunedPrior.from_status(prior, posterior, status), draws, common


def _flatten_models(
    statistics: Statistics,
) -> tuple[Models, Float[Array, "models p"], Bool[Array, " models"]]:
    """The models on one axis, their lengths for the rank rule, and which of them are finite.

    A model that is not finite has no data here. Nor has the appended last one, which stands for a
    new group.
    """
    rank = len(statistics.batch_shape + statistics.response_shape)

    def flatten(array: Array) -> Array:
        array = array.reshape(-1, *array.shape[rank:])
        return jnp.concatenate([array, jnp.zeros_like(array[:1])])

    rows, count, removed = map(flatten, extract_rows(statistics))
    is_finite = jnp.all(jnp.isfinite(rows), axis=(1, 2))
    models = Models(jnp.where(is_finite[:, None, None], rows, 0), jnp.where(is_finite, count, 0))
    return models, jnp.where(is_finite[:, None], removed, 0), is_finite


def _fit_common_model(models: Models, removed: Float[Array, "models p"]) -> _CommonFit:
    """Fits all rows at once. A collinear or perfect fit gives NaN: the posterior is improper."""
    p = removed.shape[-1]
    rows = models.rows.reshape(-1, p + 1)
    empty = la.create_empty_factor(p, 1, rows.dtype)
    root, projection, residual = la.read_factor(
        la.add_rows(empty, la.Rows(rows[:, :p], rows[:, p:]))
    )
    is_collinear = jnp.any(la.find_dependent_columns(root, la.norm(removed, axis=0)))
    is_perfect = la.is_rounding_noise(residual, projection)[0]
    root = set_nan_unless(~is_collinear & ~is_perfect, root)
    inverse = la.invert(root)
    scale = jnp.sqrt(jnp.sum(models.row_counts))
    mean = la.matmul(inverse, projection)[:, 0]
    return _CommonFit(root / scale, inverse * scale, mean, jnp.sqrt(residual[0]) / scale)


def _impute_noise(
    models: Models, common: _CommonFit
) -> tuple[Models, Float[Array, ""], Float[Array, ""]]:
    """Gives perfect fits the typical variance of the others. Their τ would be infinite.

    It also returns that variance, and the share of perfect fits among the models that have more
    rows than coefficients.
    """
    p = len(common.mean)
    residual = models.rows[:, p, p] ** 2
    df = jnp.where(models.row_counts > p, models.row_counts - p, 0)
    is_perfect = la.is_rounding_noise(residual, models.rows[:, :p, p].T) & (df > 0)
    weights = jnp.where(is_perfect, 0, df)
    # A geometric mean, so that one noisy model does not set it.
    ratios = jnp.where(weights > 0, residual / la.replace_zeros(df) / common.noise_std**2, 1)
    log_ratio = jnp.sum(weights * jnp.log(ratios)) / la.replace_zeros(jnp.sum(weights))
    variance = common.noise_std**2 * jnp.exp(log_ratio)
    imputed = jnp.where(is_perfect, jnp.sqrt(df) * jnp.sqrt(variance), models.rows[:, p, p])
    share = jnp.sum(is_perfect) / la.replace_zeros(jnp.sum(df > 0))
    return models._replace(rows=models.rows.at[:, p, p].set(imputed)), variance, share


def _standardize_models(models: Models, common: _CommonFit) -> Models:
    design = models.rows[..., :-1]
    misfit = models.rows[..., -1:] - la.matmul(design, common.mean[:, None])
    rows = jnp.concatenate([la.matmul(design, common.inverse), misfit / common.noise_std], axis=-1)
    return models._replace(rows=rows)


def _build_states(
    moments: Moments, common: _CommonFit, is_finite: Bool[Array, " models"]
) -> NormalGamma:
    """The normal-gamma states with these moments, in the units of the data."""

    def match_state(
        mean: Array, scatter_root: Array, shape: Array, rate: Array, is_finite: Array
    ) -> NormalGamma:
        # The covariance of β is b·Λ⁻¹/(a − 1).
        scale = jnp.sqrt(moments.sweep_count * rate / (shape - 1))
        root = scale * la.solve(scatter_root, common.root, transpose=True)
        mean = common.mean + common.noise_std * la.matmul(common.inverse, mean)
        parameters = root, mean, shape, rate * common.noise_std**2
        return build_proper_state(*(set_nan_unless(is_finite, each) for each in parameters))

    shape, rate = match_gamma(moments)
    return jax.vmap(match_state)(moments.mean, moments.scatter_root, shape, rate, is_finite)
