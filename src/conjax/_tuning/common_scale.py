"""The best common scale λ of a prior's precision.

In the coordinates where the prior is white and the design is orthogonal, with singular values σ
and projections c, the evidence is −½Σ log(1 + σ²/λ) − a log(b₁ + ½Σ c²λ/(λ + σ²)). That costs
O(p), so a grid can find the highest of several maxima. Arrays have models on their last axis.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from .. import _linalg as la
from .._core import statistics as stats
from .._core.normal_gamma import NormalGamma
from .._core.state import get_initial_prior, get_statistics
from .._core.statistics import Statistics

_GRID_SIZE = 64
_MAX_UNROLLED_COLUMNS = 16


class Problem(NamedTuple):
    squares: Float[Array, "p *models"]
    """σ², with σ in multiples of `unit`."""
    explained: Float[Array, "p k *models"]
    """c²/2."""
    is_orthogonal: Bool[Array, " *models"]
    """Whether the decomposition converged."""
    unit: Float[Array, " *models"]
    """The length of the longest column that is not flat."""
    a: Float[Array, " *models"]
    b: Float[Array, "k *models"]
    """b₁ = b₀ + s/2, the posterior's rate as λ tends to 0."""


def build_problem(prior: NormalGamma, data: Statistics) -> Problem:
    root, projection, residual = stats.read_qr_factor(data)
    prior_root, prior_projection, _ = stats.read_qr_factor(get_statistics(prior))
    inverse = la.invert(la.replace_zero_pivots(prior_root))
    columns = la.matmul(root, inverse)
    centered_projection = projection - la.matmul(columns, prior_projection)
    # A flat direction is the limit of a long column, which then gives the largest σ.
    lengths = la.norm(columns, axis=0)
    is_flat = la.find_dependent_columns(prior_root, 0 * root[0])
    is_flat &= get_initial_prior(prior).is_flat
    unit = la.replace_zeros(jnp.max(jnp.where(is_flat, 0, lengths)))
    is_zero = la.get_diagonal(prior_root) == 0
    columns = (
        columns
        / jnp.where(is_zero, la.replace_zeros(lengths) * jnp.finfo(root.dtype).eps, unit)[None]
    )
    a = prior.a + data.count / 2
    b = get_initial_prior(prior).b.reshape(-1) + residual / 2
    rows, is_orthogonal = la.orthogonalize_rows(jnp.hstack([columns, centered_projection]))
    squares = la.sum_along(rows[:, : len(root)] ** 2, axis=1)
    return Problem(squares, rows[:, len(root) :] ** 2 / 2, is_orthogonal, unit, a, b)


def find_optimum(
    problem: Problem, rank: Float[Array, " models"]
) -> tuple[Float[Array, "1 models"], Bool[Array, "1 models"], Bool[Array, " models"]]:
    """log λ, whether it is an interior optimum, and whether the search converged."""
    squares, explained, is_orthogonal, unit, a, b = problem
    p = len(squares)
    eps = float(jnp.finfo(a.dtype).eps)
    # The flat directions have the p − rank largest σ, and do not depend on λ.
    is_flat = jnp.sum(squares[None] > squares[:, None], axis=1, dtype=a.dtype) < (p - rank)[None]
    squares = jnp.where(is_flat, 0, squares)
    explained = jnp.where(is_flat[:, None], 0, explained)
    # Logarithms are slow, so terms are multiplied first. None is under ε⁴.
    k = len(b)
    factors_per_log = int(math.log(jnp.finfo(a.dtype).tiny, eps**4))

    sum_directions = functools.partial(la.sum_along, axis=0, max_unrolled=_MAX_UNROLLED_COLUMNS)

    def compute_evidence(log_scale: Array) -> Array:
        shrinkage = 1 / (1 + squares * jnp.exp(-log_scale)[None])
        if p > _MAX_UNROLLED_COLUMNS:
            log_volume = jnp.sum(jnp.log(shrinkage), axis=0)
        else:
            volumes = (
                math.prod(shrinkage[i : i + factors_per_log]) for i in range(0, p, factors_per_log)
            )
            log_volume = sum(map(jnp.log, volumes))
        rates = b + sum_directions(explained * shrinkage[:, None])
        return k / 2 * log_volume - a * jnp.sum(jnp.log(rates), axis=0)

    def compute_slope(log_scale: Array) -> Array:
        ratios = squares * jnp.exp(-log_scale)[None]
        shrinkage = 1 / (1 + ratios)
        signal = ratios * shrinkage
        terms = explained * shrinkage[:, None]
        rates = b + sum_directions(terms)
        growth = jnp.sum(sum_directions(terms * signal[:, None]) / rates, axis=0)
        return k / 2 * sum_directions(signal) - a * growth

    # A direction's term rises with λ while λ < σ²/(1 + ac²/b₁), so the grid starts below the least
    # of these. Above its end every σ²/λ is small, and bisection alone covers that range.
    log_max_square = jnp.log(la.replace_zeros(jnp.max(squares, axis=0)))
    signal = (
        jnp.max(2 * a[None, None] * explained / la.replace_zeros(b)[None], axis=1)
        + jnp.where(jnp.all(b > 0, 0), 1, jnp.inf)[None]
    )
    bounds = jnp.where(squares > 0, jnp.log(squares / signal), jnp.inf)
    lower_bound = jnp.clip(
        jnp.min(bounds, axis=0) - 2, log_max_square + 4 * jnp.log(eps), log_max_square
    )
    spacing = (log_max_square + 6 - lower_bound) / (_GRID_SIZE - 1)
    upper_bound = log_max_square - jnp.log(eps)
    steps = jnp.arange(_GRID_SIZE, dtype=a.dtype)
    best = jnp.argmax(
        lax.map(lambda step: compute_evidence(lower_bound + step * spacing), steps), axis=0
    )

    def bisect(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        is_increasing = compute_slope(middle) >= 0
        lower = jnp.where(is_increasing, middle, bracket[0])
        return lower, jnp.where(is_increasing, bracket[1], middle)

    center = lower_bound + best.astype(a.dtype) * spacing
    bracket = center - spacing, jnp.where(best == _GRID_SIZE - 1, upper_bound, center + spacing)
    optimum, _ = lax.fori_loop(0, jnp.finfo(a.dtype).nmant * 2 // 3 + 2, bisect, bracket)
    has_data = jnp.any(squares > 0, axis=0)
    log_scale = jnp.where(has_data, optimum + 2 * jnp.log(unit), 0)
    is_interior = has_data & (optimum < upper_bound - 1)
    return log_scale[None], is_interior[None], is_orthogonal & ((best > 0) | ~has_data)
