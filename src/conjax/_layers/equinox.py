"""A Bayesian last layer for Equinox models."""

import equinox as eqx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from .._core.normal_gamma import NormalGamma
from .._core.posterior import update
from .._noise import Precision
from .._validation import Data
from . import shared


class BayesianLinear(eqx.Module):
    """A linear layer whose weights are integrated out, under a prior that is learned.

    Every value of its arrays is a proper prior, so any optimiser may step them. It starts at
    μ = 0, Λ = I, a = b = 1. It has no bias: give the features a constant column for one.

    Args:
        in_features: p, the number of features.
        out_features: k for many responses, or None for one.
        dtype: float32 or float64. By default, JAX's default float.
        stateful: Whether to keep a posterior in an `eqx.nn.State`, apart from the trainable arrays.
            Build the model with `eqx.nn.make_with_state` then.

    Raises:
        TypeError: If `dtype` is any other type.
        ValueError: If a size is not a positive integer, or `dtype` is float64 while x64 is off.
    """

    __module__ = "conjax"

    mean: Float[Array, "*k p"]
    free_root: Float[Array, "p p"]
    free_a: Float[Array, ""]
    free_b: Float[Array, "*k"]
    _index: eqx.nn.StateIndex | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int | None = None,
        *,
        dtype: DTypeLike | None = None,
        stateful: bool = False,
    ):
        arrays = shared.create_arrays(in_features, out_features, dtype)
        self.mean, self.free_root, self.free_a, self.free_b = arrays
        self._index = eqx.nn.StateIndex(shared.create_storage(arrays)) if stateful else None

    def __setstate__(self, fields: dict[str, object]) -> None:
        """A pickle from an earlier release has no `_index`."""
        vars(self).update({"_index": None} | fields)

    def _get_arrays(self) -> shared.PriorArrays:
        return shared.PriorArrays(self.mean, self.free_root, self.free_a, self.free_b)

    def _get_index(self) -> eqx.nn.StateIndex:
        if self._index is None:
            raise ValueError(
                "This layer stores no posterior. Pass `stateful=True`, and build the model with "
                "`eqx.nn.make_with_state`."
            )
        return self._index

    def prior(self) -> NormalGamma:
        """Builds the prior from the layer's arrays.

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

    def set_posterior(self, posterior: NormalGamma, state: eqx.nn.State) -> eqx.nn.State:
        """Stores a posterior, as a constant that no gradient reaches.

        Args:
            posterior: One model with the layer's coefficients and responses.
            state: The model's `eqx.nn.State`, which this uses up.

        Returns:
            The new `eqx.nn.State`.

        Raises:
            TypeError: If `posterior` is not a `NormalGamma`.
            ValueError: If it does not match the layer, or the layer is not `stateful`.
        """
        index = self._get_index()
        return state.set(index, shared.write_storage(self._get_arrays(), posterior))

    def get_posterior(self, state: eqx.nn.State) -> NormalGamma:
        """Reads the stored posterior.

        Args:
            state: The model's `eqx.nn.State`.

        Returns:
            The argument of the last `set_posterior`, or before that the current prior.

        Raises:
            ValueError: If the layer is not `stateful`.
        """
        index = self._get_index()
        return shared.read_storage(self._get_arrays(), state.get(index))
