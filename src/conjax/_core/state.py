"""What every kind of state shares, and the access to its fields."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .._transforms.caching import jit
from .._transforms.tracing import create_module, is_concrete, make_eager
from .batching import AbstractBatched, check_x64_mode, map_batch
from .evidence import convert_to_prior, get_log_evidence, get_restricted_log_evidence
from .metadata import PriorMetadata
from .noise_priors import GammaPrior, KnownVariance, NoisePrior, WishartPrior
from .parameters import Parameters, compute_parameters
from .statistics import Statistics
from .storage import Arrays


class AbstractState(AbstractBatched):
    """What `NormalGamma` and `NormalWishart` share."""

    # The prior enters the factor as rows of its own, which add nothing to the count.
    _statistics: Statistics
    _metadata: PriorMetadata

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes that index models."""
        return self._statistics.batch_shape

    @property
    def response_shape(self) -> tuple[int, ...]:
        """`()` for one response, `(k,)` for many."""
        return self._statistics.response_shape

    @property
    def num_coefficients(self) -> int:
        """The number of columns, p."""
        return self._statistics.num_coefficients

    @property
    def dtype(self) -> np.dtype:
        """float32 or float64."""
        return self._statistics.dtype

    @property
    def mean(self) -> Float[Array, "*batch_and_responses p"]:
        """μ. It is NaN for a model with coefficients that are not identified."""
        return map_models(self, Parameters.get_mean)

    @property
    def precision(self) -> Float[Array, "*batch p p"]:
        """Λ, which responses share."""
        return map_models(self, Parameters.compute_precision)

    @property
    def has_known_variance(self) -> bool:
        """Whether the prior came from `from_known_variance`. It is never traced."""
        return isinstance(self._metadata.noise, KnownVariance)

    @property
    def ok(self) -> Bool[Array, "*models"]:
        """Whether each model is finite and proper, with b above rounding. `check` says why not."""
        return map_models(self, Parameters.is_ok)

    @property
    def covariance(self) -> Float[Array, "*batch_and_responses p p"]:
        """The covariance bΛ⁻¹/(a − 1) of β's marginal."""
        return map_models(self, Parameters.compute_covariance)

    @property
    def std(self) -> Float[Array, "*batch_and_responses p"]:
        """The standard deviations of β's marginal. As in SciPy, inf for a ≤ 1 and NaN for a ≤ ½."""
        return map_models(self, Parameters.compute_std)

    @property
    def log_evidence(self) -> Float[Array, "*models"]:
        """log p(all data since the prior was built). It is NaN if that prior was improper."""
        return map_models(self, get_log_evidence)

    @property
    def restricted_log_evidence(self) -> Float[Array, "*models"]:
        """The log evidence without the normalisers of the prior's improper parts.

        With f flat directions, τ's prior has the shape a + f/2. It is normalised if that and b are
        positive.
        """
        return map_models(self, get_restricted_log_evidence)

    def as_prior(self) -> Self:
        """Resets the evidence.

        Returns:
            The same distribution, whose `log_evidence` counts only later data.
        """
        check_x64_mode("state", self)
        return reset_evidence(self, deflate=True)

    def _get_arrays(self) -> Arrays:
        return self._statistics._get_arrays() | self._metadata.get_arrays()

    @staticmethod
    def _build_fields(arrays: Arrays) -> dict[str, Any]:
        return {
            "_statistics": create_module(Statistics, **Statistics._build_fields(arrays)),
            "_metadata": PriorMetadata.from_arrays(arrays),
        }

    @abc.abstractmethod
    def _summarize(self) -> dict[str, Array]:
        """The fields that `repr` shows."""

    def __repr__(self) -> str:
        name = type(self).__name__
        if not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(self)):
            return f"{name}(...)"
        if not is_concrete(self):
            return f"{name}(<traced>, batch_shape={self.batch_shape})"
        with jax.enable_x64(self.dtype == np.float64 or jax.enable_x64.value):
            fields = make_eager(self._summarize)()
        lines = [
            f"  {field}="
            + np.array2string(
                np.asarray(value), precision=5, threshold=40, edgeitems=2, prefix=f"  {field}="
            )
            for field, value in fields.items()
        ]
        lines += [f"  batch_shape={self.batch_shape}", f"  dtype={self.dtype}"]
        return f"{name}(\n" + ",\n".join(lines) + ",\n)"


def rebuild_state[State: AbstractState](
    like: State, statistics: Statistics, metadata: PriorMetadata
) -> State:
    """`assemble_state`, in the class of `like`."""
    return create_module(type(like), _statistics=statistics, _metadata=metadata)


def get_statistics(state: AbstractState) -> Statistics:
    """The statistics of the data together with the prior's rows."""
    return state._statistics


_NOISE_NAMES = {
    GammaPrior: "a NormalGamma with an unknown variance",
    KnownVariance: "a NormalGamma with a known variance (`from_known_variance`)",
    WishartPrior: "a NormalWishart",
}


class InitialPrior(NamedTuple):
    """The prior from which a state's evidence is counted, as in `PriorMetadata`."""

    noise: NoisePrior
    is_flat: Bool[Array, "*batch p"]
    is_proper: Bool[Array, "*models"]

    @property
    def a(self) -> Float[Array, "*batch"]:
        return self._get_gamma_prior().a.value

    @property
    def b(self) -> Float[Array, "*batch_and_responses"]:
        return self._get_gamma_prior().b.value

    def _get_gamma_prior(self) -> GammaPrior:
        if not isinstance(self.noise, GammaPrior):
            raise ValueError(
                "This function needs a prior with finite a and b, but got "
                f"{_NOISE_NAMES[type(self.noise)]}. Fit that with `update`, and learn its "
                "parameters with `tune`."
            )
        return self.noise


def get_initial_prior(state: AbstractState) -> InitialPrior:
    prior = state._metadata
    return InitialPrior(prior.noise, prior.is_flat, prior.is_proper)


def check_state(name: str, value: object) -> None:
    if not isinstance(value, AbstractState):
        raise TypeError(
            f"{name} must be a NormalGamma or NormalWishart, but got {type(value).__name__}."
        )
    check_x64_mode(name, value)


def check_same_noise(**states: AbstractState) -> None:
    """Raises unless the named `states` all have one kind of prior for the noise."""
    kinds = {name: _NOISE_NAMES[type(state._metadata.noise)] for name, state in states.items()}
    (first_name, first_kind), *others = kinds.items()
    for name, kind in others:
        if kind != first_kind:
            raise ValueError(
                f"The states must be of one kind, but {first_name} is {first_kind} and {name} is "
                f"{kind}."
            )


def get_parameters(model: AbstractState, *, deflate: bool = False) -> Parameters:
    """`compute_parameters`, for a state without batch axes."""
    return compute_parameters(model._statistics, model._metadata, deflate=deflate)


def map_models[Result](
    state: AbstractState, function: Callable[..., Result], *shared: Any
) -> Result:
    """`function(parameters, *shared)` for each model of `state`, under `jit`."""
    check_state("state", state)
    return _map_models(state, function, *shared)


@functools.partial(jit, static_argnums=1)
def _map_models[Result](
    state: AbstractState, function: Callable[..., Result], *shared: Any
) -> Result:
    return map_batch(lambda model: function(get_parameters(model), *shared), state)


@functools.partial(jit, static_argnames="deflate")
def reset_evidence[State: AbstractState](state: State, *, deflate: bool = False) -> State:
    """`as_prior`. Without `deflate` it compiles faster, but coefficients must be identified."""

    def reset_model(model: State) -> State:
        statistics, metadata = convert_to_prior(get_parameters(model, deflate=deflate))
        # The pivots of a singular R₀ do not give its pseudodeterminant, so a prior keeps its own.
        old = model._metadata
        is_kept = (model._statistics.count == 0) & (old.flat_count > 0)
        metadata = metadata._replace(
            log_root_determinant=jnp.where(
                is_kept, old.log_root_determinant, metadata.log_root_determinant
            ),
            flat_count=jnp.where(is_kept, old.flat_count, metadata.flat_count),
        )
        return rebuild_state(model, statistics, metadata)

    return map_batch(reset_model, state)
