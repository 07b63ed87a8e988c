"""`tune`: turns a model into a loss for `search.py`, and its minimum into a result."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from .._core.state import AbstractState, get_initial_prior
from .._transforms.sharding import unify_varying_axes
from .._transforms.tracing import is_concrete
from .._validation import as_count
from .bfgs import Space, Vector
from .constraints import AbstractConstrained, Positive, constrained, label_entries
from .implicit import differentiate_minimum
from .results import TunedParams, TuningStatus, select_status
from .search import Problem, find_minimum

_MAX_PARAMETERS = 2000


def tune(
    model: Callable[[Any], Any],
    params: Any,
    *,
    restricted: bool = False,
    max_steps: int = 500,
    log_prior: Callable[[Any], ArrayLike] | None = None,
) -> TunedParams:
    """Maximises the summed log evidence of `model(params)`, by BFGS from `params`.

    Args:
        model: From parameters to a posterior, batched or not; or to any scalar to maximise.
        params: Any pytree. Its floats are tuned; other leaves stay. Wrap a value in `Positive`,
            `UnitInterval` or `Stationary` to keep it valid: `model` and the result get it plain.
        restricted: Use `restricted_log_evidence`, as an improper prior needs. That is REML.
        max_steps: The most evaluations that a run of BFGS may take.
        log_prior: From the plain parameters to a log density, whose sum is added to the objective.
            No Jacobian is added for a constraint.

    Returns:
        The tuned parameters, `model` of them, and `converged`: whether the curvature shows a
        maximum, with a negligible gain left to reach it. If not, the result's `status` and
        `message` say why. It is differentiated implicitly, with respect to whatever `model` and
        `log_prior` close over.

    Raises:
        TypeError: If `model` returns neither a state nor a scalar, or `log_prior` is not callable.
        ValueError: If `params` holds no float or more than 2,000, `max_steps` is not a positive
            integer, or the prior is improper and `restricted` is False.
    """
    params = jax.tree.map(
        lambda leaf: jnp.asarray(leaf) if isinstance(leaf, float) else leaf, params
    )
    size = sum(leaf.size for leaf in jax.tree.leaves(params) if eqx.is_inexact_array(leaf))
    if not 0 < size <= _MAX_PARAMETERS:
        raise ValueError(
            f"params must hold between 1 and {_MAX_PARAMETERS} floats, but has {size}. Write 1.0 "
            "for a value to tune, not 1. For a larger model, give `log_evidence` to optax."
        )
    if log_prior is not None and not callable(log_prior):
        raise TypeError(
            f"log_prior must be a function of the parameters, but got {type(log_prior).__name__}."
        )
    result = _maximize(model, log_prior, params, restricted, as_count("max_steps", max_steps))
    if is_concrete(result.status) and int(result.status) == TuningStatus.IMPROPER_PRIOR:
        raise ValueError(result.message)
    return result


def _compute_objective(output: Any, restricted: bool) -> Array:
    """The number to maximise, from a result of `model`."""
    if isinstance(output, AbstractState):
        return jnp.sum(output.restricted_log_evidence if restricted else output.log_evidence)
    if not eqx.is_inexact_array(output) or output.shape:
        actual = jax.typeof(output) if eqx.is_array(output) else type(output).__name__
        raise TypeError(
            f"model(params) must return a posterior or a floating-point scalar, but got {actual}."
        )
    return jnp.asarray(output)


@eqx.filter_jit
def _maximize(
    model: Callable[[Any], Any],
    log_prior: Callable[[Any], ArrayLike] | None,
    params: Any,
    restricted: bool,
    max_steps: int,
) -> TunedParams:
    free, fixed = eqx.partition(params, eqx.is_inexact_array)
    start, unravel = ravel_pytree(lax.stop_gradient(free))
    # This puts it on the current mesh, which `vmap` requires of a loop's carry.
    start += jnp.zeros(start.shape, start.dtype)

    def get_params(point: Vector) -> Any:
        return constrained(eqx.combine(unravel(point), fixed))

    def run_model(point: Vector) -> tuple[Array, Any]:
        params = get_params(point)
        output = model(params)
        objective = _compute_objective(output, restricted)
        if log_prior is not None:
            objective += jnp.sum(log_prior(params))
        return -objective.astype(point.dtype), output

    # Every later use reads this trace. The arrays that `model` closes over become arguments.
    trace_model = jax.make_jaxpr(run_model, return_shape=True)
    traced, (abstract_loss, abstract_output) = trace_model(start)
    # Inside `shard_map`, a loss that varies over devices has a minimum on each.
    varying_start, _ = unify_varying_axes(start, abstract_loss)
    if varying_start is not start:
        start = varying_start
        traced, _ = trace_model(start)
    arrays = list(traced.consts)

    def run_traced(point: Vector, arrays: list) -> list[Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, arrays, point)

    def compute_loss(point: Vector, arrays: list) -> Array:
        return run_traced(point, arrays)[0]

    is_state = isinstance(abstract_output, AbstractState)
    dtype = min(abstract_output.dtype, start.dtype)
    constants = lax.stop_gradient(arrays)
    problem = Problem(
        lambda point: jax.value_and_grad(compute_loss)(point, constants),
        start,
        Space(label_entries(free, AbstractConstrained) > 0, float(np.finfo(dtype).eps)),
        label_entries(free, Positive),
        dtype,
        is_state,
        max_steps,
    )
    point, status = find_minimum(problem)
    point = differentiate_minimum(compute_loss, point, arrays)
    output = jax.tree.structure(abstract_output).unflatten(run_traced(point, arrays)[1:])
    if is_state and not restricted:
        is_improper = jnp.any(~get_initial_prior(output).is_proper & output.ok)
        status = select_status((is_improper, TuningStatus.IMPROPER_PRIOR), default=status)
    return TunedParams.from_status(get_params(point), output, status)
