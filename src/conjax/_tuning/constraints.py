"""Wrappers for parameters that `tune` must keep valid."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logit
from jaxtyping import Int

from .._noise import AR, from_partial_autocorrelations, to_partial_autocorrelations
from .._validation import Data, as_real, check_concrete_values


class AbstractConstrained(eqx.Module):
    """A value held as unconstrained numbers, so that any step leaves it valid."""

    free: eqx.AbstractVar[Array]

    @property
    @abc.abstractmethod
    def value(self) -> Array: ...


class Positive(AbstractConstrained):
    """Numbers above 0, such as scales and weights. Held as logarithms.

    Args:
        value: The initial values.

    Raises:
        ValueError: If a concrete value is not finite and above 0.
    """

    free: Array

    def __init__(self, value: Data):
        array = as_real("value", value)
        check_concrete_values(
            lambda x: (x > 0) & (x < np.inf), "Positive needs finite values above 0", array
        )
        self.free = jnp.log(array)

    @property
    def value(self) -> Array:
        return jnp.exp(self.free)


class UnitInterval(AbstractConstrained):
    """Numbers between 0 and 1, such as a forgetting factor. Held as log odds.

    Args:
        value: The initial values.

    Raises:
        ValueError: If a concrete value is not strictly between 0 and 1.
    """

    free: Array

    def __init__(self, value: Data):
        array = as_real("value", value)
        check_concrete_values(
            lambda x: (x > 0) & (x < 1), "UnitInterval needs values inside (0, 1)", array
        )
        self.free = logit(array)

    @property
    def value(self) -> Array:
        return jax.nn.sigmoid(self.free)


class Stationary(AbstractConstrained):
    """Coefficients for `AR`. Held as the inverse tanh of the partial autocorrelations.

    Args:
        coefficients: The initial values, as for `AR`.

    Raises:
        ValueError: If concrete coefficients are not stationary.
    """

    free: Array

    def __init__(self, coefficients: Data):
        phi = AR(coefficients).coefficients
        self.free = jnp.arctanh(to_partial_autocorrelations(phi)).reshape(
            jnp.shape(as_real("coefficients", coefficients))
        )

    @property
    def value(self) -> Array:
        return from_partial_autocorrelations(jnp.tanh(jnp.atleast_1d(self.free))).reshape(
            self.free.shape
        )


def _is_constrained(node: object) -> bool:
    return isinstance(node, AbstractConstrained)


def label_entries(params: Any, wrapper: type[AbstractConstrained]) -> Int[np.ndarray, " d"]:
    """For each entry of the ravelled pytree, the number of its `wrapper` from 1 up, or else 0."""
    parts = jax.tree.leaves(params, is_leaf=_is_constrained)
    is_wrapped = np.array([isinstance(part, wrapper) for part in parts])
    sizes = [sum(leaf.size for leaf in jax.tree.leaves(part)) for part in parts]
    return np.repeat(np.cumsum(is_wrapped) * is_wrapped, sizes)


def constrained(params: Any) -> Any:
    """Unwraps constrained parameters, for use with an optimiser other than `tune`.

    Args:
        params: Any pytree.

    Returns:
        The pytree with each `Positive`, `UnitInterval` and `Stationary` replaced by its value.
    """
    return jax.tree.map(
        lambda node: node.value if _is_constrained(node) else node, params, is_leaf=_is_constrained
    )
