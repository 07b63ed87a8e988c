"""The normal-gamma distribution."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from .. import _linalg as la
from .._transforms.caching import jit
from .._transforms.tracing import create_module
from .._validation import Data, as_count, as_dtype
from . import statistics as stats
from .batching import check_x64_mode, map_batch
from .metadata import PriorMetadata
from .noise_priors import GammaPrior, KnownVariance
from .parameters import Parameters
from .priors import (
    PriorArguments,
    build_prior,
    build_prior_from_root,
    check_gamma_arguments,
    check_known_variance_arguments,
)
from .state import AbstractState, map_models
from .statistics import Statistics


class _ArgumentsSlot:
    """Holds an attribute that is not part of the pytree, so that no transformation keeps it."""

    __slots__ = ("_diagonal_arguments",)


class NormalGamma(AbstractState, _ArgumentsSlot):
    """β | τ ~ N(mean, (τ·precision)⁻¹) and τ ~ Gamma(a, rate b): a prior or a posterior.

    This builds one model; `jax.vmap` it for more. The leaves are private, so differentiate with
    respect to these arguments and not with respect to the state.

    Args:
        mean: μ, of shape `(p,)`, or `(k, p)` for k responses.
        precision: Λ, as a scalar, a diagonal `(p,)` or a matrix `(p, p)`. It may be
            semidefinite, which leaves the prior flat in some directions.
        a: The shape: any finite number.
        b: The rate: at least 0. It is a scalar, or has one entry for each response.

    Raises:
        TypeError: If an argument does not hold real numbers.
        ValueError: If a shape or a concrete value is invalid. An invalid traced value gives NaN.
    """

    __module__ = "conjax"

    def __init__(self, mean: Data, precision: Data, a: Data, b: Data):
        _initialize_prior(self, check_gamma_arguments(mean, precision, a, b))

    @staticmethod
    def from_root(mean: Data, root: Data, a: Data, b: Data) -> "NormalGamma":
        """Builds the prior with the precision Λ = rootᵀroot, which is never formed.

        Args:
            mean: μ, of shape `(p,)`, or `(k, p)` for k responses.
            root: A matrix `(m, p)` of any rank, such as a difference matrix. The prior is flat
                along its null space.
            a: The shape: any finite number.
            b: The rate: at least 0.

        Returns:
            One model, differentiable in all four arguments while the rank of `root` is constant.

        Raises:
            TypeError: If an argument does not hold real numbers.
            ValueError: If a shape or a concrete value is invalid.
        """
        return assemble_state(*build_prior_from_root(mean, root, a, b))

    @staticmethod
    def from_known_variance(mean: Data, precision: Data, variance: Data) -> "NormalGamma":
        """Builds the prior β ~ N(mean, variance·precision⁻¹), with τ fixed at 1/variance.

        Its marginals and those of its posteriors are normal, and `a` and `b` are infinite.

        Args:
            mean: μ, of shape `(p,)`, or `(k, p)` for k responses.
            precision: Λ, as in the constructor. It is relative to τ.
            variance: The noise variance: above 0. It is a scalar, or has one entry for each
                response.

        Returns:
            One model, differentiable in all three arguments.

        Raises:
            TypeError: If an argument does not hold real numbers.
            ValueError: If a shape or a concrete value is invalid.
        """
        arguments = check_known_variance_arguments(mean, precision, variance)
        return _initialize_prior(create_module(NormalGamma), arguments)

    @property
    def a(self) -> Float[Array, "*batch"]:
        """The shape of τ's gamma distribution, which responses share."""
        check_x64_mode("state", self)
        return _compute_shape(self)

    @property
    def b(self) -> Float[Array, "*models"]:
        """The rate of τ's gamma distribution."""
        return map_models(self, Parameters.get_rate)

    def broadcast(self, k: int) -> "NormalGamma":
        """Repeats a single response, as the carry of a `lax.scan` over many responses needs.

        Args:
            k: The number of responses.

        Returns:
            The same distribution for each of `k` responses.

        Raises:
            ValueError: If `k` is less than 1, or the state has another number of responses.
        """
        if self.response_shape == (k,):
            return self
        if self.response_shape or k < 1:
            raise ValueError(
                f"Cannot broadcast a state with responses of shape {self.response_shape} to {k}."
            )
        check_x64_mode("state", self)
        return _repeat_response(self, k)

    def _summarize(self) -> dict[str, Array]:
        if isinstance(noise := self._metadata.noise, KnownVariance):
            return {"mean": self.mean, "variance": noise.variance.value}
        return {"mean": self.mean, "a": self.a, "b": self.b}


def _initialize_prior(prior: NormalGamma, arguments: PriorArguments) -> NormalGamma:
    statistics, metadata = build_prior(arguments)
    vars(prior).update(_statistics=statistics, _metadata=metadata)
    if arguments.is_diagonal:
        object.__setattr__(prior, "_diagonal_arguments", arguments)
    return prior


def get_diagonal_arguments(prior: NormalGamma) -> PriorArguments | None:
    """The arguments of a constructor that built this very object from a diagonal precision.

    The fields hold a dense root, so that a prior and its posteriors have one structure.
    """
    return getattr(prior, "_diagonal_arguments", None)


def flat_prior(p: int, dtype: DTypeLike | None = None) -> NormalGamma:
    """Builds the reference prior, under which results equal OLS and GLS.

    Args:
        p: The number of coefficients.
        dtype: float32 or float64. By default, JAX's default float.

    Returns:
        The improper prior with Λ = 0, a = −p/2 and b = 0.

    Raises:
        TypeError: If `dtype` is any other type.
        ValueError: If `p` is not a positive integer, or `dtype` is float64 while x64 is off.
    """
    p = as_count("p", p)
    return NormalGamma(np.zeros(p, as_dtype(dtype)), 0.0, -p / 2, 0.0)


def assemble_state(statistics: Statistics, metadata: PriorMetadata) -> NormalGamma:
    """A state with exactly these fields, without the constructor's checks."""
    return create_module(NormalGamma, _statistics=statistics, _metadata=metadata)


def build_state(
    factor: la.Factor, a: Array, b: Array, log_root_determinant: Array, is_flat: Array
) -> NormalGamma:
    """One prior from the `factor` of its rows, without checks. `b` has the response shape."""
    noise = GammaPrior.from_values(a, b)
    metadata = PriorMetadata.from_factor(factor, noise, log_root_determinant, is_flat)
    return assemble_state(stats.from_factor(factor, b.shape), metadata)


def build_proper_state(
    root: Float[Array, "p p"], mean: Float[Array, "*k p"], a: Array, b: Float[Array, "*k"]
) -> NormalGamma:
    """`NormalGamma.from_root` for a nonsingular `root`, without its checks and its SVD."""
    p = len(root)
    factor = la.shift_mean(la.factor_columns(root), mean.reshape(-1, p).T)
    log_determinant = la.compute_log_determinant(la.read_factor(factor).root)
    return build_state(factor, a, b, log_determinant, jnp.zeros(p, bool))


@jit
def _compute_shape(state: NormalGamma) -> Float[Array, "*batch"]:
    noise, count = state._metadata.noise, state._statistics.count
    if not isinstance(noise, GammaPrior):
        return jnp.full_like(count, jnp.inf)
    return noise.a.value + count / 2


@functools.partial(jit, static_argnames="k")
def _repeat_response(state: NormalGamma, k: int) -> NormalGamma:
    def repeat(model: NormalGamma) -> NormalGamma:
        statistics = stats.repeat_response(model._statistics, (k,))
        return assemble_state(statistics, model._metadata.repeat_response(k))

    return map_batch(repeat, state)
