"""BFGS as a state machine that takes one evaluation of the loss at each step.

It stores a root S of the inverse Hessian, which therefore stays positive definite. In the
coordinates u = S⁻¹x that Hessian is I. After a step u that changes the gradient by v there,

    S′ = S − ρ(Su)vᵀ + (Su)uᵀ·√(ρ/uᵀu),   with ρ = 1/uᵀv.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from .. import _linalg as la
from .._transforms.control_flow import create_counter

Vector = Float[Array, " d"]
"""All tuned parameters, flattened."""

_MAX_IDLE_STEPS = 3
"""A run ends after this many steps in a row that could gain only a negligible amount."""

_MAX_STAGNANT_STEPS = 12
"""It also ends after this many in a row that did not gain, whatever their slopes predicted."""

_MAX_INVALID_STEPS = 10
_RADIUS_GROWTH = 3
_NONCONVEX_CURVATURE = 0.2
"""Replaces a curvature that is not positive, relative to the expected one."""


class Space(NamedTuple):
    """What is known about the parameters before any evaluation."""

    is_constrained: Bool[np.ndarray, " d"]
    """The logarithms and the like. They have no units, so 1 is a large step for each."""
    eps: float
    """That of the narrowest dtype in the parameters and the model."""

    def get_scales(self, point: Vector) -> Vector:
        """The size of a large step in each parameter."""
        return jnp.where(self.is_constrained, 1, jnp.maximum(jnp.abs(point), 1))


class Evaluation(NamedTuple):
    point: Vector
    loss: Float[Array, ""]
    """Infinite where the loss or its gradient is not finite."""
    gradient: Vector


class Run(NamedTuple):
    """The state of one run. It starts by evaluating `current.point` if that has no finite loss."""

    current: Evaluation
    root: Float[Array, "d d"]
    radius: Float[Array, ""]
    """The longest step, relative to `Space.get_scales`. Backtracking shrinks it."""
    is_scaled: Bool[Array, ""]
    """Whether the magnitude of `root` comes from a measured curvature."""
    step_count: Int[Array, ""]
    idle_count: Int[Array, ""]
    stagnant_count: Int[Array, ""]
    invalid_count: Int[Array, ""]

    @property
    def is_at_rest(self) -> Bool[Array, ""]:
        return (self.idle_count >= _MAX_IDLE_STEPS) | (self.stagnant_count >= _MAX_STAGNANT_STEPS)

    @property
    def is_blocked(self) -> Bool[Array, ""]:
        """Whether the loss keeps leading to points where it is not finite."""
        return self.invalid_count >= _MAX_INVALID_STEPS


def start_run(current: Evaluation, root: Float[Array, "d d"], is_scaled: Array) -> Run:
    zero = create_counter(current.point)
    return Run(current, root, (zero + 1).astype(root.dtype), is_scaled, zero, zero, zero, zero)


class Step(NamedTuple):
    change: Vector
    whitened: Vector
    """u."""
    length: Float[Array, ""]
    """In the units of `Run.radius`."""
    fraction: Float[Array, ""]
    """The part of the quasi-Newton step that the radius allows."""


def propose_step(run: Run, space: Space) -> Step:
    whitened = -la.matmul(run.current.gradient, run.root)
    change = la.matmul(run.root, whitened)
    length = jnp.max(jnp.abs(change) / space.get_scales(run.current.point))
    fraction = run.radius / jnp.maximum(length, run.radius)
    return Step(fraction * change, fraction * whitened, fraction * length, fraction)


def advance_run(
    run: Run, step: Step, trial: Evaluation, tolerance: Array, noise: Array, space: Space
) -> Run:
    """Takes the evaluation at the end of `step`.

    A decrease under `tolerance` is negligible. One under `noise` may be rounding error, so there
    the slopes decide: they keep their precision much closer to a minimum than the loss does.
    """
    current = run.current
    slope = jnp.sum(current.gradient * step.change)
    new_slope = jnp.sum(trial.gradient * step.change)
    decrease = current.loss - trial.loss
    is_accepted = (decrease > noise) | ((decrease >= -noise) & (new_slope <= -0.9 * slope))
    # The minimum of the parabola through both losses and the first slope.
    backtrack = jnp.fmin(jnp.fmax(slope / (2 * (slope + decrease)), 0.1), 0.5)

    u = step.whitened
    square = jnp.sum(u**2)
    is_convex = new_slope - slope > space.eps**0.5 * -slope
    v = la.matmul(trial.gradient - current.gradient, run.root)
    v = jnp.where(is_convex, v, _NONCONVEX_CURVATURE * u)
    curvature = jnp.where(is_convex, new_slope - slope, _NONCONVEX_CURVATURE * square)
    scale = jnp.where(run.is_scaled, 1, jnp.sqrt(curvature / jnp.sum(v**2)))
    row = u / (jnp.sqrt(square) * jnp.sqrt(curvature)) - scale * v / curvature
    is_updated = is_accepted & jnp.all(jnp.isfinite(row))
    root = jnp.where(is_updated, scale * run.root + step.change[:, None] * row[None], run.root)

    has_gained = decrease > tolerance + noise
    is_promising = -slope > tolerance * jnp.where(is_accepted, step.fraction, 1)
    # A slope that steepens marks the edge of a plateau, however small it still is.
    is_steepening = is_accepted & (new_slope < 1.5 * slope)
    grown = jnp.maximum(run.radius, _RADIUS_GROWTH * step.length)
    return Run(
        jax.tree.map(functools.partial(jnp.where, is_accepted), trial, current),
        root,
        jnp.where(is_accepted | (step.length == 0), grown, backtrack * step.length),
        run.is_scaled | is_updated,
        run.step_count + 1,
        jnp.where(has_gained | is_promising, 0, run.idle_count + ~is_steepening),
        jnp.where(has_gained, 0, run.stagnant_count + 1),
        run.invalid_count + (trial.loss == jnp.inf),
    )
