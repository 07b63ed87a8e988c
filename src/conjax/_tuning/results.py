"""The result types of the tuning functions, and the reasons why a search did not converge."""

import enum
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from .._core.normal_gamma import NormalGamma


class TuningStatus(enum.IntEnum):
    """The values in a result's `status`.

    Attributes:
        CONVERGED: The result can be relied on.
        MAX_STEPS: The search reached its limit on steps.
        INVALID: The objective is not finite, or a posterior is not `ok`.
        DIVERGED: The objective still rises where the model becomes invalid.
        NOT_MAXIMUM: The search ended at a saddle point or a minimum.
        STALLED: The objective is too noisy, or not smooth enough, to locate a maximum.
        IMPROPER_PRIOR: The prior has no evidence, and `restricted` is False.
        TOO_FEW_MODELS: Too few models have a noise estimate to learn a prior from.
    """

    __module__ = "conjax"

    CONVERGED = 0
    MAX_STEPS = 1
    INVALID = 2
    DIVERGED = 3
    NOT_MAXIMUM = 4
    STALLED = 5
    IMPROPER_PRIOR = 6
    TOO_FEW_MODELS = 7


_MESSAGES = {
    TuningStatus.MAX_STEPS: (
        "The search reached its limit on steps. Raise `max_steps` if the function has it."
    ),
    TuningStatus.INVALID: (
        "The objective is not finite, or a posterior is not `ok`. Look for NaN, collinear columns "
        "or a perfect fit in the data, and for invalid initial values."
    ),
    TuningStatus.DIVERGED: (
        "The objective still rises where the model becomes invalid, as it does for a response "
        "without noise. Constrain the parameters, or pass `log_prior`."
    ),
    TuningStatus.NOT_MAXIMUM: (
        "The search ended at a saddle point or a minimum. Start from other values."
    ),
    TuningStatus.STALLED: (
        "The objective is too noisy, or not smooth enough, to locate a maximum. Use float64, or "
        "build a penalty with `NormalGamma.from_root`."
    ),
    TuningStatus.IMPROPER_PRIOR: (
        "The model's prior is improper, so it has no evidence. Pass `restricted=True`."
    ),
    TuningStatus.TOO_FEW_MODELS: (
        "Too few models have a noise estimate. The others fit perfectly, or lack valid rows."
    ),
}


def select_status(
    *cases: tuple[Array, TuningStatus], default: TuningStatus | Array = TuningStatus.CONVERGED
) -> Int[Array, "..."]:
    """The status of the first case whose flag is set."""
    selected = jnp.int32(default)
    for flag, status in reversed(cases):
        selected = jnp.where(flag, jnp.int32(status), selected)
    return selected


class _StatusMixin:
    """Adds `status` to a named tuple that ends with `converged`, without adding an entry."""

    _fields: ClassVar[tuple[str, ...]]
    status: Int[Array, "*batch"] = None  # pyright: ignore[reportAssignmentType]
    """It stays None in a result that was built from three values, as by an earlier pickle."""

    def __init_subclass__(cls) -> None:
        names = *cls._fields, "status"
        keys = [jax.tree_util.GetAttrKey(name) for name in names]
        jax.tree_util.register_pytree_with_keys(
            cls,
            lambda result: ([(key, getattr(result, key.name)) for key in keys], None),
            lambda _, children: cls.from_children(*children),
        )

    @classmethod
    def from_children(cls, *children: Any) -> Self:
        """From the three entries and the status, which are its children as a pytree."""
        result = cls(*children[:-1])
        result.status = children[-1]
        return result

    @classmethod
    def from_status(cls, tuned: Any, posterior: Any, status: Int[Array, "*batch"]) -> Self:
        return cls.from_children(tuned, posterior, status == TuningStatus.CONVERGED, status)

    def _replace(self: Any, /, **changes: Any) -> Any:
        return self.from_children(*type(self)(**self._asdict() | changes), self.status)

    __replace__ = _replace

    @property
    def message(self) -> str:
        """`status` in words, with the indices of the models that failed. Read it outside `jit`."""
        if self.status is None:
            return "This result has no status."
        statuses = np.asarray(self.status)
        lines = []
        for status, text in _MESSAGES.items():
            indices = np.argwhere(statuses == status)
            if len(indices) and statuses.ndim:
                first = ", ".join(str(index.tolist()) for index in indices[:3])
                text = f"{len(indices)} of {statuses.size} models, first at {first}: {text}"
            lines += [text] * min(len(indices), 1)
        return "\n".join(lines) or "Converged."


class _TunedParamsFields(NamedTuple):
    params: Any
    posterior: Any
    converged: Bool[Array, "*batch"]


class TunedParams(_StatusMixin, _TunedParamsFields):
    """The result of `tune`. It unpacks into its first three attributes.

    Attributes:
        params: The tuned pytree, with plain values in place of `Positive` and the like. If
            `converged` is False, it is the last iterate and not a maximum.
        posterior: `model(params)`: a state, or the scalar that was maximised.
        converged: Whether this is a maximum.
        status: A `TuningStatus`, as an integer array.
        message: The status in words.
    """

    __module__ = "conjax"


class _TunedPriorFields(NamedTuple):
    prior: NormalGamma
    posterior: NormalGamma
    converged: Bool[Array, "*batch"]


class TunedPrior(_StatusMixin, _TunedPriorFields):
    """The result of `empirical_bayes`, `pool` or `moderate_variances`.

    It unpacks into its first three attributes.

    Attributes:
        prior: The tuned prior. From `pool`, the distribution of a new model.
        posterior: That prior, conditioned on the statistics. From `pool`, the posteriors with the
            population integrated out.
        converged: For each model, whether this is a maximum. From `pool`, one flag for whether the
            Monte Carlo error is small. From `moderate_variances`, one flag for whether a prior
            could be estimated. Where it is False, the other two are not to be relied on.
        status: A `TuningStatus` for each flag, as an integer array.
        message: The status in words.
    """

    __module__ = "conjax"
