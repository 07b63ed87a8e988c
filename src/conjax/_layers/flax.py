"""A Bayesian last layer for Flax NNX models."""

from flax import nnx
from jax.typing import DTypeLike

from .._core.normal_gamma import NormalGamma
from .._core.posterior import update
from .._noise import Precision
from .._validation import Data
from . import shared


class Posterior(nnx.Variable):
    """The type of the variables that hold a stored posterior. It is not an `nnx.Param`."""

    __module__ = "conjax.flax"


class BayesianLinear(nnx.Module):
    """A linear layer whose weights are integrated out, under a prior that is learned.

    Every value of its `nnx.Param` variables is a proper prior, so any optimiser may step them. It
    starts at μ = 0, Λ = I, a = b = 1. It has no bias: give the features a constant column for one.

    Args:
        in_features: p, the number of features.
        out_features: k for many responses, or None for one.
        dtype: float32 or float64. By default, JAX's default float.
        rngs: Accepted as by other layers. Nothing here is random.

    Raises:
        TypeError: If `dtype` is any other type.
        ValueError: If a size is not a positive integer, or `dtype` is float64 while x64 is off.
    """

    __module__ = "conjax.flax"

    def __init__(
        self,
        in_features: int,
        out_features: int | None = None,
        *,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs | None = None,
    ):
        arrays = shared.create_arrays(in_features, out_features, dtype)
        self.mean, self.free_root, self.free_a, self.free_b = map(nnx.Param, arrays)
        storage = shared.create_storage(arrays)
        self.storage = nnx.Dict({name: Posterior(array) for name, array in storage.items()})

    def _get_arrays(self) -> shared.PriorArrays:
        variables = self.mean, self.free_root, self.free_a, self.free_b
        return shared.PriorArrays(*(variable[...] for variable in variables))

    def prior(self) -> NormalGamma:
        """Builds the prior from the layer's parameters.

        Returns:
            A state, which is always proper.
        """
        return shared.build_prior(self._get_arrays())

    def __call__(
        self, features: Data, y: Data, P: Precision = None, mask: Data | None = None
    ) -> NormalGamma:
        """Applies `update` to the layer's prior.

        Args:
            features: The design, `(n, p)`.
            y: The response, `(n,)` or `(n, k)`.
            P: The noise precision, as in `update`.
            mask: `(n,)` booleans, False for unobserved rows.

        Returns:
            The posterior. Train on its `log_evidence`, and `predict` from it.

        Raises:
            TypeError: If an argument has the wrong type.
            ValueError: If the shapes do not agree, or a concrete P is invalid.
        """
        return update(self.prior(), features, y, P, mask)

    def set_posterior(self, posterior: NormalGamma) -> None:
        """Stores a posterior in place, as a constant that no gradient reaches.

        Args:
            posterior: One model with the layer's coefficients and responses.

        Raises:
            TypeError: If `posterior` is not a `NormalGamma`.
            ValueError: If it does not match the layer.
        """
        for name, array in shared.write_storage(self._get_arrays(), posterior).items():
            self.storage[name].set_value(array)

    def get_posterior(self) -> NormalGamma:
        """Reads the stored posterior.

        Returns:
            The argument of the last `set_posterior`, or before that the current prior.
        """
        storage = {name: variable.get_value() for name, variable in self.storage.items()}
        return shared.read_storage(self._get_arrays(), storage)
