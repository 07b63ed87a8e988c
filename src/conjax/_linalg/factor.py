"""The triangular factor of a least-squares problem, as it is read and as it is stored."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from .._kernels import Compensated
from .._transforms.derivatives import create_batched_zeros


class QRFactor(NamedTuple):
    """R, Z and s such that ‖Xβ − Yⱼ‖² = ‖Rβ − Zⱼ‖² + sⱼ for every β, with R upper triangular."""

    root: Float[Array, "*batch p p"]
    projection: Float[Array, "*batch p k"]
    residual: Float[Array, "*batch k"]


class Factor(NamedTuple):
    """A `QRFactor` with its rounding errors. `tangents.py` defines the tangents of its fields."""

    root: Compensated
    projection: Compensated
    residual: Compensated
    mean_tangent: Float[Array, "*batch p k"]
    """Always 0. Its tangent t stands for the tangent X t of Y."""

    @staticmethod
    def from_values(root: Array, projection: Array, residual: Array) -> "Factor":
        return Factor.from_sums(*map(Compensated.from_value, (root, projection, residual)))

    @staticmethod
    def from_sums(root: Compensated, projection: Compensated, residual: Compensated) -> "Factor":
        return Factor(root, projection, residual, create_batched_zeros(projection.value))

    @property
    def values(self) -> QRFactor:
        """R, Z and s, which must not be differentiated. `read_factor` gives ones that can be."""
        return QRFactor(self.root.value, self.projection.value, self.residual.value)

    def replace_errors(self, errors: Sequence[Any]) -> "Factor":
        root, projection, residual = map(Compensated, self.values, errors)
        return Factor(root, projection, residual, self.mean_tangent)

    def drop_errors(self) -> "Factor":
        """With None for the rounding errors, which halves the memory."""
        return self.replace_errors([None] * len(QRFactor._fields))

    def restore_errors(self) -> "Factor":
        """With zeros for the rounding errors."""
        return self.replace_errors([jnp.zeros_like(value) for value in self.values])

    def map_responses(self, function: Callable[[Array], Array]) -> "Factor":
        """Applies a function that selects or repeats along the last axis, over responses."""
        return Factor(self.root, *jax.tree.map(function, tuple(self[1:])))


def create_empty_factor(p: int, k: int, dtype: DTypeLike) -> Factor:
    """The factor of no rows."""
    return Factor.from_values(*(jnp.zeros(shape, dtype) for shape in [(p, p), (p, k), (k,)]))
