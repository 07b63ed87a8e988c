"""One sweep of a Gibbs sampler for the hierarchical model that `pool` fits.

For models g = 1..G, with the noise precision τ_g:

    β_g ~ N(μ, Σ)                          μ is flat
    Σ ~ inverse Wishart(p + 1, diag ξ²)    ξ_j ~ N(0, 5²)
    τ_g ~ Gamma(a, rate a·v)               √v is flat, and 1/√a is standard half-normal

Σ's prior is that of Huang and Wand (2013): each standard deviation is half-t, and each correlation
is uniform. The caller standardizes the data, so that 1 is their whole variation.

A sampler that draws Σ given β is slow where the spread is small beside each model's standard error.
One that holds (β − μ)/ξ fixed and draws ξ is slow in the opposite case. So a sweep makes both
moves, for μ and for v too, which is the interweaving of Yu and Meng (2011).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jaxtyping import Bool, Float, Int

from .. import _linalg as la
from .._special import compute_stirling_remainder
from .._transforms.derivatives import define_jvp
from .variates import Variates, compute_histogram_quantile, draw_variates

_SPREAD_PRIOR_SCALE = 5.0
"""The prior scale of ξ. With 1 and five groups, a new group's coverage falls as low as 85%."""
_SHAPE_BIN_COUNT = 64
_SHAPE_PRIOR_RATE = 1e-4
"""The prior of a also has the factor exp(−rate·a), so that the τ_g differ by more than rounding."""


class Models(NamedTuple):
    """The data. A model whose row count is 0 has rows of zeros, and no effect on the others."""

    rows: Float[Array, "models m m"]
    """Rows with the same Gram matrix as the model's [X | y], so m is p + 1."""
    row_counts: Float[Array, " models"]

    @property
    def has_data(self) -> Bool[Array, " models"]:
        return self.row_counts > 0

    @property
    def observed_count(self) -> Float[Array, ""]:
        """G, the number of models that have data."""
        return jnp.sum(self.has_data, dtype=self.row_counts.dtype)


class Population(NamedTuple):
    """One draw of the distribution of the coefficients."""

    mean: Float[Array, " p"]
    """μ."""
    root: Float[Array, "p p"]
    """Upper triangular R with RᵀR = Σ⁻¹."""
    scales: Float[Array, " p"]
    """ξ."""


class Noise(NamedTuple):
    """One draw of each model's noise, and of its distribution."""

    precisions: Float[Array, " models"]
    """τ."""
    shape: Float[Array, ""]
    """a."""
    variance: Float[Array, ""]
    """v."""


class Chain(NamedTuple):
    """The state between sweeps. Each sweep draws β anew."""

    population: Population
    noise: Noise


class Conditionals(NamedTuple):
    """Each model's normal β and gamma τ, given the rest of one sweep."""

    mean: Float[Array, "models p"]
    covariance_root: Float[Array, "models p p"]
    """C with CCᵀ as the covariance of β."""
    shape: Float[Array, " models"]
    rate: Float[Array, " models"]


class _SweepVariates(NamedTuple):
    models: Variates
    wishart: Variates
    scales: Variates
    shared: Variates
    """Three rows: normal vectors for μ and ξ, two gamma variates for v, and a uniform one for a."""


def initialize_chain(models: Models, noise_variance: Float[Array, ""]) -> Chain:
    """A start with a spread as large as the whole variation of the standardized data."""
    p = models.rows.shape[-1] - 1
    ones = jnp.ones(p, noise_variance.dtype)
    precisions = jnp.ones_like(models.row_counts) / noise_variance
    return Chain(
        Population(jnp.zeros_like(ones), jnp.diag(ones), ones),
        Noise(precisions, jnp.ones_like(noise_variance), noise_variance),
    )


def run_sweep(models: Models, chain: Chain, step: Int[Array, ""]) -> tuple[Chain, Conditionals]:
    """Draws every unknown once, with the variates of sweep number `step`."""
    population, noise = chain
    shape = noise.shape + models.row_counts / 2
    variates = _draw_sweep_variates(models, noise.shape, step)
    design = models.rows[..., :-1]
    misfit = models.rows[..., -1] - la.sum_along(design * population.mean[None, None], -1)
    means, offsets, covariance_roots = jax.vmap(_draw_offset, (None, 0, 0, 0, 0))(
        population.root, design, misfit, noise.precisions, variates.models.normal
    )
    offsets = jnp.where(models.has_data[:, None], offsets, 0)
    squares = la.sum_along((misfit - la.sum_along(design * offsets[:, None], -1)) ** 2, -1)
    rate = noise.shape * noise.variance + squares / 2
    conditionals = Conditionals(population.mean[None] + means, covariance_roots, shape, rate)

    noise = _draw_noise(models, noise, variates.models.gamma / rate, squares, variates.shared)
    shift, ratios = _draw_shift_and_ratios(
        design, misfit, offsets, noise.precisions, population.scales, variates.shared
    )
    population = _draw_population(
        models,
        population.mean + shift,
        ratios[None] * offsets,
        ratios * population.scales,
        variates,
    )
    return Chain(population, noise), conditionals


def _draw_sweep_variates(
    models: Models, noise_shape: Float[Array, ""], step: Int[Array, ""]
) -> _SweepVariates:
    """All in one call, which keeps the compiled program small."""
    p = models.rows.shape[-1] - 1
    dtype = noise_shape.dtype
    model_count = models.observed_count
    row_count = jnp.sum(models.row_counts)
    shapes = [
        (p + model_count - jnp.arange(p, dtype=dtype)) / 2,
        jnp.full(p, p / 2 + 1, dtype),
        jnp.stack([model_count * noise_shape + 0.5, (row_count - 1) / 2, model_count]),
        noise_shape + models.row_counts / 2,
    ]
    first_model = 2 * p + 3
    # Only models with data take a stream, so that padding changes no variate of another model.
    model_streams = first_model - 1 + jnp.cumsum(models.has_data)
    streams = jnp.concatenate([jnp.arange(first_model), model_streams])
    variates = draw_variates(step, streams, jnp.concatenate(shapes), p)

    def take_rows(start: int, stop: int | None) -> Variates:
        return Variates(*(leaf[start:stop] for leaf in variates))

    return _SweepVariates(
        models=take_rows(first_model, None),
        wishart=take_rows(0, p),
        scales=take_rows(p, 2 * p),
        shared=take_rows(2 * p, first_model),
    )


def _draw_offset(
    prior_root: Float[Array, "p p"],
    design: Float[Array, "n p"],
    misfit: Float[Array, " n"],
    precision: Float[Array, ""],
    normal: Float[Array, " p"],
) -> tuple[Float[Array, " p"], Float[Array, " p"], Float[Array, "p p"]]:
    """The mean of one model's β − μ, a draw of it, and a root of its covariance."""
    p = len(prior_root)
    scale = jnp.sqrt(precision)
    rows = jnp.vstack([prior_root, scale * design])
    response = jnp.pad(scale * misfit, (p, 0))[:, None]
    factor = la.add_rows(la.create_empty_factor(p, 1, rows.dtype), la.Rows(rows, response))
    root, projection, _ = la.read_factor(factor)
    right = jnp.hstack([projection, projection + normal[:, None], jnp.eye(p, dtype=rows.dtype)])
    solution = la.solve(root, right)
    return solution[:, 0], solution[:, 1], solution[:, 2:]


def _draw_noise(
    models: Models,
    noise: Noise,
    precisions: Float[Array, " models"],
    squares: Float[Array, " models"],
    variates: Variates,
) -> Noise:
    """Draws v given τ, then v given the products τ·v, and then a given those products.

    `precisions` is the new draw of τ, and `squares` holds each model's residual sum of squares.
    """
    total_precision = jnp.sum(jnp.where(models.has_data, precisions, 0))
    variance = variates.gamma[0] / (noise.shape * total_precision)
    relative = jnp.where(models.has_data, precisions * variance, 1)
    variance = jnp.sum(relative * squares) / (2 * variates.gamma[1])
    deviance = jnp.sum(relative - 1 - jnp.log(relative))
    shape = _draw_shape(models.observed_count, deviance, variates.uniform[0])
    return Noise(relative / variance, shape, variance)


def _draw_shape(
    count: Float[Array, ""], deviance: Float[Array, ""], uniform: Float[Array, ""]
) -> Float[Array, ""]:
    """Draws a, given `count` variates t ~ Gamma(a, rate a) with `deviance` = Σ(t − 1 − log t).

    With Stirling's remainder r, the log likelihood is count·(½log a − r(a)) − a·deviance. The
    histogram of log a is centered on Minka's approximation to its maximum, and spans six standard
    deviations and that approximation's error on either side.
    """
    deviance = deviance + _SHAPE_PRIOR_RATE
    mean = deviance / count
    center = (3 - mean + jnp.sqrt((mean - 3) ** 2 + 24 * mean)) / (12 * mean)
    width = 18 / jnp.sqrt(count) + 0.04
    positions = (jnp.arange(_SHAPE_BIN_COUNT, dtype=count.dtype) + 0.5) / _SHAPE_BIN_COUNT
    log_ratios = width * (positions - 0.5)
    shapes = center * jnp.exp(log_ratios)
    log_likelihood = (
        count * (log_ratios / 2 - compute_stirling_remainder(shapes)) - shapes * deviance
    )
    log_prior = -(log_ratios + 1 / shapes) / 2
    position = compute_histogram_quantile(log_likelihood + log_prior, uniform)
    return center * jnp.exp(width * (position - 0.5))


def _draw_shift_and_ratios(
    design: Float[Array, "models n p"],
    misfit: Float[Array, "models n"],
    offsets: Float[Array, "models p"],
    precisions: Float[Array, " models"],
    scales: Float[Array, " p"],
    variates: Variates,
) -> tuple[Float[Array, " p"], Float[Array, " p"]]:
    """Draws μ + shift and ξ·ratios, with `offsets`/ξ fixed, where `offsets` is β − μ.

    Then β becomes μ + shift + ratios·offsets, so this is a regression with 2p coefficients.
    """
    p = len(scales)
    rows = jnp.concatenate([design, design * offsets[:, None], misfit[..., None]], axis=-1)
    rows = (jnp.sqrt(precisions)[:, None, None] * rows).reshape(-1, 2 * p + 1)
    prior_rows = jnp.pad(jnp.diag(scales / _SPREAD_PRIOR_SCALE), ((0, 0), (p, 1)))
    upper = _compute_upper_root(jnp.vstack([rows, prior_rows]))[:-1]
    solution = solve_triangular(upper[:, :-1], upper[:, -1] + variates.normal[:2].ravel())
    return solution[:p], solution[p:]


def _draw_population(
    models: Models,
    mean: Float[Array, " p"],
    offsets: Float[Array, "models p"],
    scales: Float[Array, " p"],
    variates: _SweepVariates,
) -> Population:
    """Draws Σ and μ given β = `mean` + `offsets`, and then ξ given Σ.

    Σ⁻¹ is Wishart with p + G degrees of freedom and the scale (LᵀL)⁻¹, where LᵀL is diag ξ² plus
    the scatter matrix of β. For a lower triangular L and Bartlett's factor B, its root is BL⁻ᵀ.
    """
    count = models.observed_count
    average = jnp.sum(offsets, axis=0) / count
    centered = jnp.where(models.has_data[:, None], offsets - average[None], 0)
    # Reversing rows and columns turns an upper triangular matrix into a lower one.
    lower = _compute_upper_root(jnp.vstack([centered, jnp.diag(scales)])[:, ::-1])[::-1, ::-1]
    bartlett = jnp.triu(variates.wishart.normal, 1) + jnp.diag(jnp.sqrt(2 * variates.wishart.gamma))
    root = solve_triangular(lower, bartlett.T, lower=True).T
    error = solve_triangular(root, variates.shared.normal[2]) / jnp.sqrt(count)
    scales = jnp.sqrt(
        2 * variates.scales.gamma / (_SPREAD_PRIOR_SCALE**-2 + jnp.sum(root**2, axis=0))
    )
    return Population(mean + average + error, root, scales)


def _differentiate_upper_root(root: Array, arguments: tuple, tangents: tuple) -> Array:
    """dR = ΦR for the upper triangular Φ with Φ + Φᵀ = R⁻ᵀ·d(RᵀR)·R⁻¹.

    JAX's own rule has products that a GPU would round to TF32.
    """
    inverse = la.invert(root)
    product = la.inner(la.matmul(arguments[0], inverse), la.matmul(tangents[0], inverse))
    return la.matmul(jnp.triu(product) + jnp.triu(product.T, 1), root)


@define_jvp(_differentiate_upper_root)
def _compute_upper_root(rows: Float[Array, "n m"]) -> Float[Array, "m m"]:
    """R of a QR decomposition, with a positive diagonal. LAPACK saves compiling a kernel."""
    root = jnp.linalg.qr(rows, mode="r")
    return jnp.where(la.get_diagonal(root)[:, None] < 0, -root, root)
