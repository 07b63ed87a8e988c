"""The best precision αⱼ for each coefficient: automatic relevance determination.

With the others fixed, the best αⱼ has a closed form, infinity included. Each step moves all of
them there at once. If that loses evidence, it is undone, and the next moves only the αⱼ with the
largest gain. Arrays have models on their last axis.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from .. import _linalg as la
from .._core import statistics as stats
from .._core.normal_gamma import NormalGamma
from .._core.state import get_initial_prior, get_statistics
from .._core.statistics import Statistics
from .._transforms.control_flow import create_counter, loop_while
from .newton import get_gain_tolerance

_NEWTON_STEPS = 4
"""For the optimum of one αⱼ over several responses, which has no closed form."""

_LARGE_PRECISION = 1e3
"""The initial αⱼ of the search that starts with every coefficient near its prior mean."""


class Problem(NamedTuple):
    """In units where the design's columns have length 1, with y centred on the prior's mean."""

    rows: Float[Array, "p columns models"]
    prior_root: Float[Array, "p models"]
    """√αⱼ in the prior."""
    is_tuned: Bool[Array, "p models"]
    a: Float[Array, " models"]
    b: Float[Array, "k models"]
    """b₀ + s/2, the posterior's rate as every αⱼ tends to 0."""


class _Point(NamedTuple):
    precision: Float[Array, "p models"]
    evidence: Float[Array, " models"]
    proposal: Float[Array, "p models"]
    """Each αⱼ's optimum with the others fixed."""
    gains: Float[Array, "p models"]
    is_interior: Bool[Array, "p models"]


def read_diagonal_prior(prior: NormalGamma) -> tuple[Float[Array, "*k p"], Float[Array, " p"]]:
    """μ₀, with zeros where the prior is flat, and the diagonal of Λ₀."""
    root, projection, _ = stats.read_qr_factor(get_statistics(prior))
    mean = projection.T / la.replace_zeros(la.get_diagonal(root))[None]
    return mean.reshape(*prior.response_shape, -1), la.get_diagonal(root) ** 2


def build_problem(prior: NormalGamma, data: Statistics) -> Problem:
    mean, precision = read_diagonal_prior(prior)
    root, projection, residual = stats.read_qr_factor(data)
    lengths = la.norm(root, axis=0)
    centered_projection = projection - la.matmul(root, mean.reshape(-1, len(root)).T)
    return Problem(
        jnp.hstack([root / la.replace_zeros(lengths)[None], centered_projection]),
        jnp.sqrt(precision) / la.replace_zeros(lengths),
        (precision > 0) & (lengths > 0),
        prior.a + data.count / 2,
        get_initial_prior(prior).b.reshape(-1) + residual / 2,
    )


def _evaluate_point(problem: Problem, precision: Float[Array, "p models"]) -> _Point:
    """The evidence at `precision`, and the optimum of each αⱼ with the others fixed.

    Let the data and the other penalties estimate βⱼ as m, with the precision s. The prior's share
    of the posterior precision is then v = αⱼ/(αⱼ + s), which is the leverage of penalty row j. That
    row's residual e has e² = αⱼm²(1 − v)², so it adds sm²v/2 = e²/(2(1 − v)) to the rate b° that
    αⱼ = 0 gives. With b = b°(1 + ρv) for each response, the evidence is a constant plus

        ½k log v − a Σ log(1 + ρv).

    For one response, its maximum is at v = min(1/(ρ(2a − 1)), 1), and v = 1 is αⱼ = ∞.
    """
    eps = float(jnp.finfo(precision.dtype).eps)
    k = len(problem.b)
    a = problem.a[None]
    fit = la.solve_ridge(problem.rows, jnp.sqrt(precision))
    is_tuned = problem.is_tuned & (fit.complement > 0)
    prior_share = fit.leverage
    data_share = jnp.where(is_tuned, fit.complement, 1)
    b = (problem.b + fit.residual / 2)[None]

    def average(by_response: Array) -> Array:
        return la.sum_along(by_response, axis=1) / k

    penalty = fit.penalty_residual**2 / (2 * data_share)[:, None]
    rho = penalty / la.replace_zeros(prior_share)[:, None] / jnp.maximum(b - penalty, eps * b)
    best_share = jnp.minimum(1 / (average(rho) * jnp.maximum(2 * a - 1, 0)), 1)
    for _ in range(_NEWTON_STEPS if k > 1 else 0):
        damping = 1 / (1 + rho * best_share[:, None])
        excess = best_share * average(rho * damping) - 1 / (2 * a)
        best_share = jnp.minimum(
            best_share - excess / la.replace_zeros(average(rho * damping**2)), 1
        )
    change = rho * (best_share - prior_share)[:, None] / (1 + rho * prior_share[:, None])
    gains = k * (jnp.log(best_share / prior_share) / 2 - a * average(jnp.log1p(change)))
    proposal = precision * data_share / prior_share * best_share / jnp.maximum(1 - best_share, eps)
    # Only the terms that α changes, which keeps more of their digits.
    shrinkage = jnp.log(la.replace_zeros(jnp.sqrt(precision)) / la.replace_zeros(fit.pivots))
    return _Point(
        precision,
        k * (la.sum_along(shrinkage, axis=0) - (a * average(jnp.log(b)))[0]),
        jnp.where(is_tuned, proposal, precision),
        jnp.where(is_tuned, gains, 0),
        is_tuned & (best_share < 1),
    )


def _select[Tree](condition: Bool[Array, " models"], if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(
        lambda x, y: jnp.where(jnp.broadcast_to(condition, x.shape), x, y), if_true, if_false
    )


def _maximize_evidence(problem: Problem, start: Float[Array, "p models"]) -> tuple[_Point, Array]:
    p = len(start)
    dtype = start.dtype
    tolerance = 10 * get_gain_tolerance(dtype) ** 2
    eps = float(jnp.finfo(dtype).eps)

    max_steps = 200 + 40 * p

    def should_continue(point: _Point) -> Array:
        return jnp.max(point.gains, axis=0) >= tolerance

    def step(carry: tuple[_Point, Array, Array]) -> tuple[_Point, Array, Array]:
        old, was_rejected, count = carry
        is_moved = ~was_rejected[None] | (
            jnp.arange(p)[:, None] == jnp.argmax(old.gains, axis=0)[None]
        )
        new = _evaluate_point(problem, jnp.where(is_moved, old.proposal, old.precision))
        # Near the maximum, evidences differ by rounding, but the gains that are left still compare.
        increase = new.evidence - old.evidence
        noise = 4 * eps * (abs(new.evidence) + problem.a)
        is_improved = jnp.where(
            abs(increase) > noise,
            increase > jnp.max(old.gains, axis=0) / 2,
            la.sum_along(new.gains, axis=0) < la.sum_along(old.gains, axis=0),
        )
        is_accepted = (was_rejected | is_improved | (count == 0)) & should_continue(old)
        return _select(is_accepted, new, old), ~is_accepted, count + 1

    unevaluated = _Point(
        start, jnp.zeros_like(start[0]), start, jnp.ones_like(start), problem.is_tuned
    )
    first = unevaluated, jnp.zeros_like(start[0], bool), create_counter(start)
    point, _, _ = loop_while(
        lambda carry: jnp.any(should_continue(carry[0])) & (carry[2] < max_steps),
        step,
        first,
        closure=problem,
    )
    return point, jnp.max(point.gains, axis=0) < tolerance


def find_optimum(
    problem: Problem,
) -> tuple[Float[Array, "p models"], Bool[Array, "p models"], Bool[Array, " models"]]:
    """The log of each αⱼ over the prior's, whether it is an interior optimum, and convergence."""
    dtype = problem.a.dtype
    # Correlated columns give several local maxima, so search from small and from large αⱼ.
    levels = jnp.array([float(jnp.finfo(dtype).eps) ** 0.5, _LARGE_PRECISION], dtype)
    points, converged = lax.map(
        lambda level: _maximize_evidence(
            problem, jnp.where(problem.is_tuned, level, problem.prior_root**2)
        ),
        levels,
    )
    first, second = jnp.nan_to_num(points.evidence, nan=-jnp.inf)
    precision, is_interior, converged = _select(
        first >= second, *zip(points.precision, points.is_interior, converged, strict=True)
    )
    log_scales = jnp.log(precision) - 2 * jnp.log(problem.prior_root)
    return jnp.where(problem.is_tuned, log_scales, 0), is_interior, converged
