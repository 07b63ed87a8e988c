"""Measures the Hessian and the rounding error at the end of a run of BFGS, from gradients nearby.

Differences of gradients need no second compiled program, as a Hessian-vector product would. They
are taken along each axis over a part of a standard error, so they do not depend on units.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from .. import _linalg as la
from .bfgs import Evaluation, Space, Vector

_NOISE_SAMPLE_COUNT = 3
_NOISE_SPACING = 23
"""A relative offset, in units of ε, that rounds a model differently but barely changes it."""

_MIN_OFFSET = 128
"""The shortest relative offset for a curvature, in units of ε."""

_NOISE_MARGIN = 4
"""The multiple of a measured rounding error that rounding may still explain."""

_MAX_NOISE_GAIN = 0.1
"""With more, rounding moves the optimum by about half a standard error."""

_MAX_LEVEL_CHANGE = 1
"""A larger change in a log density matters, however noisy that is."""

_MIN_NEGATIVE_EIGENVALUE = 0.05
"""At unit diagonal, the error of the differences explains an eigenvalue that is less negative."""


def get_gain_tolerance(dtype: DTypeLike) -> float:
    """The log evidence that may be left to gain at a point that counts as an optimum."""
    return 1e-6 if dtype == jnp.float64 else 1e-3


class Spectrum(NamedTuple):
    """The eigenvalues of a Hessian H at unit diagonal, and its eigenvectors in its own units."""

    values: Vector
    vectors: Float[Array, "d d"]
    inverse_root: Float[Array, "d d"]
    """S with SSᵀ = |H|⁻¹. Its columns stay near the axes, so they do not mix units."""


def decompose_hessian(hessian: Float[Array, "d d"], min_eigenvalue: float) -> Spectrum:
    units = jnp.sqrt(la.replace_zeros(jnp.abs(la.get_diagonal(hessian))))
    values, vectors = jnp.linalg.eigh(hessian / units[:, None] / units[None])
    scaled = vectors / units[:, None]
    lengths = jnp.maximum(jnp.abs(values), min_eigenvalue) ** -0.5
    return Spectrum(values, scaled, la.matmul(scaled * lengths[None], vectors.T))


def count_offsets(parameter_count: int) -> int:
    return parameter_count + _NOISE_SAMPLE_COUNT


def get_offset_size(space: Space) -> float:
    """In standard errors: about 0.1 in float32, and 0.006 in float64."""
    return space.eps ** (1 / 7)


def choose_lengths(point: Vector, root: Float[Array, "d d"], size: Array, space: Space) -> Vector:
    """The offset along each axis: `size` standard errors, but at most that part of a large step."""
    standard_errors = jnp.sqrt(jnp.sum(root**2, axis=1))
    lengths = size * jnp.fmin(standard_errors, space.get_scales(point))
    return jnp.maximum(lengths, _MIN_OFFSET * space.eps * jnp.abs(point))


def get_offset(index: Int[Array, ""], point: Vector, lengths: Vector, space: Space) -> Vector:
    """One of the offsets at which to evaluate the loss, on both sides of `point`."""
    d = len(point)
    noise = space.eps * (_NOISE_SPACING * (index - d + 1)).astype(point.dtype)
    along_axis = jnp.where(np.arange(d) == index, lengths, 0)
    return jnp.where(index < d, along_axis, noise * (jnp.abs(point) + space.is_constrained))


class Curvature(NamedTuple):
    root: Float[Array, "d d"]
    """A root of the inverse Hessian, from which BFGS takes Newton steps."""
    loss_noise: Float[Array, ""]
    """The largest difference of losses that rounding explains."""
    is_stationary: Bool[Array, ""]
    """Whether a Newton step would gain no more than the tolerance, or than rounding explains."""
    is_convex: Bool[Array, ""]
    is_noisy: Bool[Array, " d"]
    """The axes along which the gradient is too noisy to use. They need offsets of a large step."""


def measure_curvature(
    center: Evaluation,
    lengths: Vector,
    losses: Float[Array, "2 offsets"],
    gradients: Float[Array, "2 offsets d"],
    tolerance: Array,
    space: Space,
) -> Curvature:
    """Takes the evaluations at `center.point` ± each offset. It works in units of `lengths`."""
    d = len(lengths)
    # Second differences over the shortest offsets hold nothing but rounding error.
    loss_noise = jnp.max(jnp.abs((losses[0, d:] + losses[1, d:]) / 2 - center.loss))
    # An axis along which a large step changes only the rounding is left out, whatever its gradient.
    changes = jnp.max(jnp.abs(losses[:, :d] - center.loss), axis=0)
    is_level = changes <= jnp.minimum(tolerance + _NOISE_MARGIN * loss_noise, _MAX_LEVEL_CHANGE)
    is_level &= lengths >= space.get_scales(center.point)
    lengths = jnp.where(is_level, 0, lengths)
    gradient = center.gradient * lengths
    above, below = gradients * lengths[None, None]
    errors = (above[d:] + below[d:]) / 2 - gradient[None]
    resolution = jnp.max(jnp.abs(errors), axis=0) + space.eps * jnp.abs(gradient)
    hessian = jnp.where(is_level[:, None], 0, above[:d] - below[:d]) / 2 + jnp.diag(resolution)
    spectrum = decompose_hessian(hessian, _NOISE_MARGIN * space.eps)

    gains = jnp.sum(la.matmul(jnp.vstack([gradient, errors]), spectrum.inverse_root) ** 2, 1) / 2
    noise_gain = jnp.max(gains[1:])
    # This stands for the gain that the spacing of floats leaves.
    spacing_gain = loss_noise / _NOISE_SPACING
    is_resolved = noise_gain <= _MAX_NOISE_GAIN + spacing_gain
    allowance = jnp.minimum(_NOISE_MARGIN * noise_gain, _MAX_NOISE_GAIN) + spacing_gain
    # Negative curvature counts if a large step along it would gain more than the tolerance.
    negligible = _NOISE_MARGIN * resolution + 2 * tolerance * get_offset_size(space) ** 2
    negligible = jnp.sum(negligible[:, None] * spectrum.vectors**2, axis=0)
    error = _MIN_NEGATIVE_EIGENVALUE * jnp.minimum(jnp.abs(spectrum.values[-1]), 1)
    return Curvature(
        lengths[:, None] * spectrum.inverse_root,
        _NOISE_MARGIN * loss_noise,
        is_stationary=is_resolved & (gains[0] <= tolerance + allowance),
        is_convex=jnp.all(spectrum.values >= -jnp.maximum(negligible, error)),
        is_noisy=is_level | (resolution**2 > _MAX_NOISE_GAIN * jnp.abs(la.get_diagonal(hessian))),
    )
