"""Minimises a loss with a program that holds only one evaluation of it and its gradient.

Compiling that evaluation takes longer than most searches, so one loop serves every purpose. Each
round is a run of BFGS, and then a survey around its end. The survey measures the curvature
(`newton.py`) and looks for a lower point (`plateaus.py`). The next run continues from there.
The search has converged when a survey shows a minimum, and the run after it gains nothing more.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from .._transforms.control_flow import create_counter, loop_while
from . import bfgs, newton, plateaus
from .bfgs import Evaluation, Run, Space, Vector
from .results import TuningStatus, select_status

_MAX_ROUNDS = 8

_MAX_FAILED_RUNS = 2
"""In a row. This bounds what a model without a minimum costs the other models of a `vmap`."""

_OFFSET_SHRINKAGE = 0.03
"""Applied to the offsets after a survey that reached an invalid point."""


class Problem(NamedTuple):
    evaluate: Callable[[Vector], tuple[Array, Vector]]
    """The loss and its gradient."""
    start: Vector
    space: Space
    labels: Int[np.ndarray, " d"]
    """For each parameter, the number of its scale from 1 up, or 0 if it is not one."""
    dtype: DTypeLike
    """The narrowest in the parameters and the model."""
    is_log_density: bool
    """If not, the loss has unknown units, and a small one gets a tolerance relative to itself."""
    max_steps: int


class _Round(NamedTuple):
    """The state between rounds."""

    run: Run
    max_magnitude: Float[Array, ""]
    """The largest magnitude of the loss so far."""
    loss_noise: Float[Array, ""]
    offset_size: Float[Array, ""]
    is_noisy: Bool[Array, " d"]
    """As in `newton.Curvature`."""
    tries_scales: Bool[Array, ""]
    """Whether the next survey looks for a plateau, as it does at first and after a restart."""
    status: Int[Array, ""]
    """The verdict of the last survey, and finally the result."""
    failure_count: Int[Array, ""]
    round_count: Int[Array, ""]
    is_finished: Bool[Array, ""]


class _Progress(NamedTuple):
    """The state within a round."""

    run: Run
    max_magnitude: Float[Array, ""]
    survey_count: Int[Array, ""]
    """The number of points that the survey has evaluated."""
    losses: Float[Array, " points"]
    gradients: Float[Array, "points d"]
    lowest: Evaluation
    """The lowest point of the survey."""


def find_minimum(problem: Problem) -> tuple[Vector, Int[Array, ""]]:
    """The last iterate and its `TuningStatus`."""
    start = problem.start
    count = create_counter(start)
    zero = count.astype(start.dtype)
    unevaluated = Evaluation(start, zero + jnp.inf, jnp.zeros_like(start))
    root = jnp.diag(problem.space.get_scales(start))
    first = _Round(
        bfgs.start_run(unevaluated, root, is_scaled=count > 0),
        max_magnitude=zero,
        loss_noise=zero,
        offset_size=zero + newton.get_offset_size(problem.space),
        is_noisy=jnp.zeros_like(start, bool),
        tries_scales=count == 0,
        status=count + int(TuningStatus.STALLED),
        failure_count=count,
        round_count=count,
        is_finished=count > 0,
    )
    run_round = functools.partial(_run_round, problem)
    last = loop_while(lambda state: ~state.is_finished, run_round, first, closure=start)
    return last.run.current.point, last.status


def _get_tolerances(problem: Problem, state: _Round, progress: _Progress) -> tuple[Array, Array]:
    """The decrease in the loss that is negligible, and the one that may be rounding error."""
    magnitude = _get_magnitude(progress.run)
    tolerance = jnp.full_like(magnitude, newton.get_gain_tolerance(problem.dtype))
    if not problem.is_log_density:
        tolerance *= jnp.minimum(magnitude + tolerance * progress.max_magnitude, 1)
    return tolerance, state.loss_noise + 10 * problem.space.eps * magnitude


def _get_magnitude(run: Run) -> Float[Array, ""]:
    return jnp.where(run.current.loss < jnp.inf, jnp.abs(run.current.loss), 0)


def _has_run_ended(problem: Problem, run: Run) -> Bool[Array, ""]:
    return run.is_at_rest | run.is_blocked | (run.step_count >= problem.max_steps)


def _judge_run(problem: Problem, state: _Round, progress: _Progress) -> _Round:
    """The state after the run of this round, which may end the search before its survey."""
    run = progress.run
    decrease = state.run.current.loss - run.current.loss
    has_gained = decrease > sum(_get_tolerances(problem, state, progress))
    is_confirmed = (state.status == TuningStatus.CONVERGED) & ~has_gained
    has_failed = run.is_blocked | ~run.is_at_rest | ~(has_gained | state.tries_scales)
    failure_count = jnp.where(has_failed, state.failure_count + 1, 0)
    is_overflowing = run.current.loss < -(float(jnp.finfo(problem.dtype).max) ** 0.5)
    status = select_status(
        (is_confirmed, TuningStatus.CONVERGED),
        (run.current.loss == jnp.inf, TuningStatus.INVALID),
        (run.is_blocked | is_overflowing, TuningStatus.DIVERGED),
        (~run.is_at_rest, TuningStatus.MAX_STEPS),
        (state.status == TuningStatus.CONVERGED, TuningStatus.STALLED),
        default=state.status,
    )
    is_exhausted = (failure_count >= _MAX_FAILED_RUNS) | (state.round_count + 1 >= _MAX_ROUNDS)
    return state._replace(
        run=run,
        max_magnitude=progress.max_magnitude,
        status=status,
        failure_count=failure_count,
        round_count=state.round_count + 1,
        is_finished=is_confirmed | is_exhausted,
    )


def _run_round(problem: Problem, state: _Round) -> _Round:
    start = problem.start
    offset_count = newton.count_offsets(len(start))
    nearby_count = 2 * offset_count
    point_count = nearby_count + state.tries_scales * plateaus.count_trials(problem.labels)

    def choose_lengths(run: Run) -> Array:
        point = run.current.point
        lengths = newton.choose_lengths(point, run.root, state.offset_size, problem.space)
        return jnp.where(state.is_noisy, problem.space.get_scales(point), lengths)

    def should_continue(progress: _Progress) -> Array:
        needs_survey = ~_judge_run(problem, state, progress).is_finished
        is_running = ~_has_run_ended(problem, progress.run)
        return is_running | (needs_survey & (progress.survey_count < point_count))

    def take_step(progress: _Progress) -> _Progress:
        run, max_magnitude, index, losses, gradients, lowest = progress
        is_surveying = _has_run_ended(problem, run)
        step = bfgs.propose_step(run, problem.space)
        offset = newton.get_offset(
            index % offset_count, run.current.point, choose_lengths(run), problem.space
        )
        offset = jnp.where(index < offset_count, offset, -offset)
        point = run.current.point + jnp.where(is_surveying, offset, step.change)
        distant = plateaus.get_trial_point(
            index - nearby_count, run.current.point, start, problem.labels
        )
        trial = _evaluate_point(problem, jnp.where(index < nearby_count, point, distant))

        tolerances = _get_tolerances(problem, state, progress)
        run = _select(
            is_surveying, run, bfgs.advance_run(run, step, trial, *tolerances, problem.space)
        )
        # The last row receives the distant points, of which only the lowest is kept.
        row = jnp.minimum(index, nearby_count)
        return _Progress(
            run,
            jnp.maximum(max_magnitude, _get_magnitude(run)),
            index + is_surveying,
            lax.dynamic_update_index_in_dim(losses, trial.loss, row, 0),
            lax.dynamic_update_index_in_dim(gradients, trial.gradient, row, 0),
            _select(is_surveying & (trial.loss < lowest.loss), trial, lowest),
        )

    progress = _Progress(
        state.run,
        state.max_magnitude,
        0 * state.round_count,
        jnp.zeros(nearby_count + 1, start.dtype),
        jnp.zeros((nearby_count + 1, len(start)), start.dtype),
        state.run.current,
    )
    progress = loop_while(should_continue, take_step, progress, closure=state)
    judged = _judge_run(problem, state, progress)
    surveyed = _judge_survey(problem, judged, progress, choose_lengths(progress.run))
    return _select(judged.is_finished, judged, surveyed)


def _evaluate_point(problem: Problem, point: Vector) -> Evaluation:
    loss, gradient = problem.evaluate(point)
    is_finite = jnp.isfinite(loss) & jnp.all(jnp.isfinite(gradient))
    return Evaluation(point, jnp.where(is_finite, loss, jnp.inf), jnp.where(is_finite, gradient, 0))


def _judge_survey(problem: Problem, state: _Round, progress: _Progress, lengths: Vector) -> _Round:
    """The state from which the next round starts."""
    center = progress.run.current
    losses = progress.losses[:-1].reshape(2, -1)
    gradients = progress.gradients[:-1].reshape(2, -1, len(lengths))
    tolerance, _ = _get_tolerances(problem, state, progress)
    curvature = newton.measure_curvature(
        center, lengths, losses, gradients, tolerance, problem.space
    )
    is_measured = jnp.all(losses < jnp.inf) & jnp.all(jnp.isfinite(curvature.root))
    state = state._replace(loss_noise=jnp.where(is_measured, curvature.loss_noise, 0))

    lowest = progress.lowest
    is_lower = lowest.loss < center.loss - sum(_get_tolerances(problem, state, progress))
    scales = problem.space.get_scales(center.point)
    is_restart = is_lower & jnp.any(jnp.abs(lowest.point - center.point) > scales)
    root = jnp.where(is_measured, curvature.root, progress.run.root)
    return state._replace(
        run=bfgs.start_run(
            _select(is_lower, lowest, center),
            jnp.where(is_restart, jnp.diag(scales), root),
            ~is_restart,
        ),
        offset_size=state.offset_size * jnp.where(is_measured | is_restart, 1, _OFFSET_SHRINKAGE),
        is_noisy=curvature.is_noisy & is_measured,
        tries_scales=is_restart,
        status=select_status(
            (~is_measured, TuningStatus.DIVERGED),
            (is_lower | ~curvature.is_stationary, TuningStatus.STALLED),
            (~curvature.is_convex, TuningStatus.NOT_MAXIMUM),
        ),
    )


def _select[Tree](condition: Bool[Array, ""], if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(functools.partial(lax.select, condition), if_true, if_false)
