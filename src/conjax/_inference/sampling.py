"""Draws from a state."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray

from .. import _linalg as la
from .._core.normal_gamma import NormalGamma
from .._core.parameters import KnownVarianceParameters, Parameters, WishartParameters
from .._core.state import AbstractState, check_state, get_parameters, map_models
from .._core.wishart import NormalWishart
from .._transforms.caching import jit
from .._transforms.isolation import set_nan_unless
from .._transforms.sharding import unify_sharding
from .._validation import as_shape


def sample_standard_gamma(key: PRNGKeyArray, a: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jax.random.gamma(key, a, dtype=a.dtype)


def sample(
    state: AbstractState, key: PRNGKeyArray, shape: tuple[int, ...] = ()
) -> tuple[Float[Array, "... p"], Float[Array, "..."]]:
    """Draws (β, τ), independently for each model and response. The draws are differentiable.

    Args:
        state: The distribution.
        key: A JAX random key.
        shape: The leading axes of the draws.

    Returns:
        β, of shape `shape + state.mean.shape`, and τ, of shape `shape + state.b.shape`. Both are
        NaN for a model that is not `ok`. For a `NormalWishart`, τ is the matrix Σ⁻¹, of shape
        `shape + state.scale.shape`.

    Raises:
        TypeError: If `state` is not a state.
    """
    check_state("state", state)
    if isinstance(state, NormalWishart):
        return _sample_wishart(state, key, as_shape(shape))
    return _sample(state, key, as_shape(shape))


def _get_sampling_parameters(model: Parameters) -> tuple[Array, Array, Array, Array]:
    """μ, R, a and b. For a known variance, that takes the place of b."""
    is_known = isinstance(model, KnownVarianceParameters)
    b = set_nan_unless(model.is_proper, model.typical_variance if is_known else model.b)
    return model.means, model.root, jnp.broadcast_to(model.a, b.shape), b


@functools.partial(jit, static_argnames="shape")
def _sample(state: NormalGamma, key: PRNGKeyArray, shape: tuple[int, ...]) -> tuple[Array, Array]:
    means, root, a, b = map_models(state, _get_sampling_parameters)
    normal_key, gamma_key = jax.random.split(key)
    a, b = (jnp.broadcast_to(leaf, shape + leaf.shape) for leaf in (a, b))
    tau = (1 if state.has_known_variance else sample_standard_gamma(gamma_key, a)) / b
    normal = jax.random.normal(normal_key, shape + means.shape, means.dtype)
    # This places the draws on the devices of their models.
    normal += jnp.zeros_like(b)[..., None]
    correlate = functools.partial(la.solve_right, transpose=True)
    with jax.numpy_rank_promotion("allow"):
        deviations = jnp.vectorize(correlate, signature="(k,p),(p,p)->(k,p)")(normal, root)
        beta = means + deviations * lax.rsqrt(tau)[..., None]
    result_shape = shape + state.batch_shape + state.response_shape
    return beta.reshape(*result_shape, means.shape[-1]), tau.reshape(result_shape)


class Variates(NamedTuple):
    """The standard variates of one draw from one model."""

    white: Float[Array, "m k"]
    gamma: Float[Array, " k"] | None
    """None if the variance is known."""
    couplings: Float[Array, "c k"]
    """Standard normal. It has k rows for correlated responses, and otherwise none."""


def map_draws[Result](
    draw: Callable[..., Result],
    state: AbstractState,
    key: PRNGKeyArray,
    shape: tuple[int, ...],
    row_count: int,
    context: Any = None,
    context_rank: int = 0,
) -> Result:
    """`draw(parameters, context, variates)` for each model, with `shape` on the first axes.

    `context` is as in `map_with_context`, and `white` has `row_count` rows.
    """
    batch_rank = len(state.batch_shape)
    k = math.prod(state.response_shape)
    leading_shape = state.batch_shape + shape
    coupling_count = k if isinstance(state, NormalWishart) else 0
    # Each call of a generator compiles a loop, so all variates of one kind are drawn together.
    normal_key, gamma_key = jax.random.split(key)
    normal = jax.random.normal(
        normal_key, (*leading_shape, row_count + coupling_count, k), state.dtype
    )
    gamma = None
    if not state.has_known_variance:
        shapes = map_models(state, _compute_gamma_shapes)
        shapes = jnp.expand_dims(shapes, range(batch_rank, len(leading_shape)))
        gamma = sample_standard_gamma(gamma_key, jnp.broadcast_to(shapes, (*leading_shape, k)))

    def draw_from_model(model: AbstractState, context: Any, variates: Variates) -> Result:
        draw_many = functools.partial(draw, get_parameters(model), context)
        for _ in shape:
            draw_many = jax.vmap(draw_many)
        return draw_many(variates)

    variates = Variates(normal[..., :row_count, :], gamma, normal[..., row_count:, :])
    draws = map_with_context(draw_from_model, state, context, context_rank, variates)
    sample_axes = range(batch_rank, len(leading_shape))
    return jax.tree.map(lambda x: jnp.moveaxis(x, sample_axes, range(len(shape))), draws)


def map_with_context[Result](
    function: Callable[..., Result], state: AbstractState, context: Any, rank: int, *values: Any
) -> Result:
    """`function(model, context, *values)` for each model of `state`.

    `values` have all the batch axes, and `context` has the first `rank` of them.
    """
    if not state.batch_shape:
        return function(state, context, *values)

    def map_rest(batched: tuple) -> Result:
        models, own_context, values = batched
        inner_context = own_context if rank else context
        return map_with_context(function, models, inner_context, max(rank - 1, 0), *values)

    return jax.vmap(map_rest)(unify_sharding((state, context if rank else None, values)))


def _compute_gamma_shapes(model: Parameters) -> Float[Array, " k"]:
    """a, or for correlated responses (ν − j)/2. It is positive even for an improper model."""
    shapes = jnp.broadcast_to(jnp.where(model.a > 0, model.a, 1), model.b.shape)
    if isinstance(model, WishartParameters):
        return shapes + jnp.arange(len(shapes), dtype=shapes.dtype)[::-1] / 2
    return shapes


def scale_by_sampled_noise(model: Parameters, variates: Variates) -> Float[Array, "m k"]:
    """Gives the `white` rows one draw of the noise's covariance, or a finite substitute."""
    if isinstance(model, WishartParameters):
        noise_root = la.solve(_build_bartlett_root(variates), model.scale_root, transpose=True)
        return la.matmul(variates.white, noise_root)
    variances = model.typical_variance
    if variates.gamma is not None:
        variances = model.finite_b / variates.gamma
    return variates.white * la.safe_sqrt(variances)[None]


def _build_bartlett_root(variates: Variates) -> Float[Array, "k k"]:
    """An upper triangular U with UᵀU ~ Wishart(ν, I). Then U⁻ᵀT is a root of Σ."""
    assert variates.gamma is not None
    return jnp.triu(variates.couplings, 1) + jnp.diag(jnp.sqrt(2 * variates.gamma))


def _draw_wishart(model: WishartParameters, _: None, variates: Variates) -> tuple[Array, Array]:
    beta = la.solve(model.root, model.projection + scale_by_sampled_noise(model, variates))
    precision_root = la.solve_right(
        _build_bartlett_root(variates), model.invertible_scale_root, transpose=True
    )
    return (
        set_nan_unless(model.is_ok(), beta.T),
        set_nan_unless(model.is_ok(), la.inner(precision_root, precision_root)),
    )


@functools.partial(jit, static_argnames="shape")
def _sample_wishart(
    state: NormalWishart, key: PRNGKeyArray, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    return map_draws(_draw_wishart, state, key, shape, state.num_coefficients)
