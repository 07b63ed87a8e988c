"""Empirical Bayes: each model's prior precision, tuned on its own statistics."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from .. import _linalg as la
from .._core import statistics as stats
from .._core.batching import cast_floats, check_type, map_batch
from .._core.broadcasting import broadcast_responses
from .._core.normal_gamma import NormalGamma
from .._core.posterior import condition
from .._core.state import get_initial_prior, get_statistics, reset_evidence
from .._core.statistics import Statistics
from .._core.tempering import scale_precision
from .._core.wishart import check_independent_responses
from .._transforms.caching import jit
from .._transforms.chunks import CPU_CHUNK_MODELS, call_with_platform_scale, concatenate_chunks
from .._transforms.isolation import set_nan_unless
from .._transforms.sharding import map_shards
from .._transforms.tracing import is_concrete
from . import common_scale, relevance
from .implicit import differentiate_minimum
from .results import TunedPrior, TuningStatus, select_status

_MAX_VECTORIZED_COLUMNS = 32
"""On a CPU, wider models are searched one at a time."""

_ACCELERATOR_CHUNK_ENTRIES = 2**16
"""The entries of R in a chunk of models, for each unit of the platform's scale."""


def empirical_bayes(prior: NormalGamma, statistics: Statistics, *, ard: bool = False) -> TunedPrior:
    """Scales the prior's precision to maximise the evidence, for each model of a batch.

    The prior's mean, a, b and flat directions stay as they are, and responses share the scales.
    Where the optimum is at infinity, the scale is so large that the evidence no longer changes.

    The result is an optimum, and the posteriors treat it as known. So their intervals are too
    narrow if the data say little about the scales. For calibrated intervals, use
    `conjax.sklearn.BayesianLinearRegressor`, `pool` or `moderate_variances`.

    Args:
        prior: The prior to scale.
        statistics: The data of each model. Batch axes broadcast.
        ard: Whether each coefficient of a diagonal prior gets its own scale.

    Returns:
        The tuned priors, their posteriors, and whether each search converged. The result's
        `status` and `message` say why one did not.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the shapes do not agree, or `ard` is set for a prior that is not diagonal.
    """
    check_independent_responses("prior", prior)
    check_type("statistics", statistics, Statistics)
    p = statistics.num_coefficients
    prior = broadcast_responses(prior, p, statistics.response_shape, "the compressed X")
    root = stats.get_factor_values(get_statistics(prior)).root
    if ard and is_concrete(root) and (indices := np.argwhere(np.triu(root, 1))).size:
        raise ValueError(
            "ard=True needs a diagonal prior precision, but it couples the coefficients "
            f"{indices[0, -2:].tolist()}."
        )
    # The rank of a prior is plain to see if its flat coefficients have columns of zeros.
    is_flat = get_initial_prior(prior).is_flat
    has_evident_rank = is_concrete(root, is_flat) and not np.any(
        np.asarray(is_flat)[..., None, :] & (np.asarray(root) != 0)
    )
    return _tune_precisions(prior, statistics, ard, has_evident_rank)


class _Model(NamedTuple):
    prior: NormalGamma
    data: Statistics
    rank: Float[Array, "*models"]
    """The rank of the prior's precision."""


def _scale_prior(model: _Model, log_scales: Array, ard: bool) -> NormalGamma:
    if not ard:
        return scale_precision(model.prior, log_scales[0], model.rank)
    mean, precision = relevance.read_diagonal_prior(model.prior)
    is_diagonal = jnp.all(
        jnp.triu(stats.get_factor_values(get_statistics(model.prior)).root, 1) == 0
    )
    initial = get_initial_prior(model.prior)
    precision = set_nan_unless(is_diagonal, precision * jnp.exp(log_scales))
    return NormalGamma(mean, precision, initial.a, initial.b)


def _compute_loss(log_scales: Array, model: _Model, is_interior: Array, ard: bool) -> Array:
    # A scale at infinity has no derivative.
    log_scales = jnp.where(is_interior, log_scales, lax.stop_gradient(log_scales))
    posterior = condition(_scale_prior(model, log_scales, ard), model.data)
    return -jnp.sum(posterior.restricted_log_evidence)


@functools.partial(jit, static_argnames=("ard", "has_evident_rank"))
def _tune_precisions(
    prior: NormalGamma, statistics: Statistics, ard: bool, has_evident_rank: bool
) -> TunedPrior:
    method = relevance if ard else common_scale

    def prepare(prior: NormalGamma, data: Statistics) -> tuple[_Model, Any]:
        # Under `map_batch`, the work on a shared prior is done once.
        root = stats.read_qr_factor(get_statistics(prior)).root
        is_flat = get_initial_prior(prior).is_flat
        rank = (
            jnp.sum(~is_flat, dtype=root.dtype)
            if has_evident_rank
            else la.compute_rank(root, is_flat)
        )
        return _Model(prior, data, rank), method.build_problem(*lax.stop_gradient((prior, data)))

    prior = reset_evidence(prior, deflate=not has_evident_rank)
    prepared = map_batch(prepare, prior, cast_floats(statistics, prior.dtype))
    batch_shape = prepared[0].prior.batch_shape
    flat = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[len(batch_shape) :]), prepared)
    result = map_shards(lambda flat: _tune_models(flat[0], flat[1], ard), flat)
    return jax.tree.map(lambda leaf: leaf.reshape(batch_shape + leaf.shape[1:]), result)


def _tune_models(models: _Model, problems: Any, ard: bool) -> TunedPrior:
    (model_count,) = models.prior.batch_shape
    p = models.prior.num_coefficients

    @functools.partial(jax.jit, static_argnums=1)
    def search_chunk(start: Array | int, size: int) -> tuple[Array, Array, Array]:
        problem, rank = jax.tree.map(
            lambda leaf: jnp.moveaxis(lax.dynamic_slice_in_dim(leaf, start, size), 0, -1),
            (problems, lax.stop_gradient(models.rank)),
        )
        optimum = (
            relevance.find_optimum(problem) if ard else common_scale.find_optimum(problem, rank)
        )
        return jax.tree.map(jnp.transpose, optimum)

    def search_all(scale: int) -> tuple[Array, Array, Array]:
        # On a CPU, a chunk stays in cache, and a slow model delays only its own chunk.
        cpu_size = CPU_CHUNK_MODELS if p <= _MAX_VECTORIZED_COLUMNS else 1
        size = cpu_size if scale == 1 else scale * _ACCELERATOR_CHUNK_ENTRIES // p**2
        return concatenate_chunks(search_chunk, model_count, size)

    def build_result(
        model: _Model, log_scales: Array, is_interior: Array, converged: Array
    ) -> TunedPrior:
        loss = functools.partial(_compute_loss, ard=ard)
        prior = _scale_prior(
            model, differentiate_minimum(loss, log_scales, model, is_interior), ard
        )
        posterior = condition(prior, model.data)
        status = select_status(
            (~jnp.all(posterior.ok), TuningStatus.INVALID), (~converged, TuningStatus.MAX_STEPS)
        )
        return TunedPrior.from_status(prior, posterior, status)

    return jax.vmap(build_result)(models, *call_with_platform_scale(search_all))
