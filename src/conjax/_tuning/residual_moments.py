"""The autocorrelations of least-squares residuals, as observed and as expected under AR noise.

Over the pairs of observed rows at lag l, the autocorrelation of the residuals r is the ratio

    Σ 2rₜrₜ₊ₗ / Σ (rₜ² + rₜ₊ₗ²)

of two quadratic forms rᵀAr. Let Q be an orthonormal basis of the design, so that r = (I − QQᵀ)ε.
If the noise has the autocorrelations ρ, then

    E[rᵀAr] ∝ Σₛₜ ρ(|s − t|)·(A − QUᵀ)ₛₜ,   U = 2AQ − Q(QᵀAQ).

So the weight of each ρ(j) is a cross-correlation of Q and U, which does not depend on the response.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from .. import _linalg as la
from .._noise import from_partial_autocorrelations
from .._transforms.chunks import divide_up
from .._transforms.control_flow import scan_steps
from .._transforms.isolation import replace_nonfinite


class ResidualDesign(NamedTuple):
    """The terms that responses with the same design and mask share."""

    mask: Bool[Array, " n"]
    basis: Float[Array, "n p"]
    """Q, with zeros in masked rows and for dependent columns."""
    neighbor_counts: Float[Array, "order n"]
    """The number of pairs at each lag that a row belongs to."""
    lag_weights: Float[Array, "2 order n"]
    """The weight of each ρ(j) in the expected numerators and denominators."""
    residual_df: Float[Array, ""]
    is_finite: Bool[Array, ""]

    @property
    def pair_counts(self) -> Float[Array, " order"]:
        return jnp.sum(self.neighbor_counts, axis=1) / 2


def _shift_rows(rows: Array, lag: int) -> Array:
    """`rows[t − lag]` at index t, and zeros beyond the ends."""
    padding = [(lag, -lag, 0)] + [(0, 0, 0)] * (rows.ndim - 1)
    return lax.pad(rows, jnp.zeros((), rows.dtype), padding)


def _sum_neighbors(rows: Array, order: int) -> Array:
    """`rows[t − lag] + rows[t + lag]`, on a new first axis over the lags 1 to `order`."""
    lags = range(1, order + 1)
    return jnp.stack([_shift_rows(rows, lag) + _shift_rows(rows, -lag) for lag in lags])


def _sum_diagonals(left: Float[Array, "n p"], right: Float[Array, "2 order n p"]) -> Array:
    """For each j, the sum of the entries of `left @ right.mT` with |s − t| = j."""
    n = len(left)
    # This length has only small prime factors.
    unit = 2 ** max(n.bit_length() - 2, 0)
    length = divide_up(2 * n, unit) * unit
    spectra = jnp.fft.rfft(left.T, length).conj()[None, None] * jnp.fft.rfft(right.mT, length)
    symmetric = jnp.fft.irfft(jnp.sum(spectra.real, axis=2), length)[..., :n]
    return symmetric.at[..., 1:].multiply(2)


def analyze_design(X: Float[Array, "n p"], mask: Bool[Array, " n"], order: int) -> ResidualDesign:
    X = jnp.where(mask[:, None], X, 0)
    finite = replace_nonfinite(X)
    span = la.orthonormalize_columns(finite, la.estimate_noise_levels(finite, 0 * finite[0]))
    basis = span.vectors
    observed = mask.astype(X.dtype)
    neighbor_counts = observed[None] * _sum_neighbors(observed, order)
    products = jnp.stack(
        [
            observed[None, :, None] * _sum_neighbors(basis, order),
            neighbor_counts[..., None] * basis[None],
        ]
    )
    projected = la.matmul(basis[None, None], la.inner(basis[None, None], products))
    # A has entries at lag l in a numerator, and at lag 0 in a denominator.
    lags = jnp.outer(jnp.array([1, 0]), jnp.arange(1, order + 1))
    is_form_lag = lags[..., None] == jnp.arange(len(X))[None, None]
    unprojected = jnp.where(is_form_lag, jnp.sum(neighbor_counts, axis=1)[None, :, None], 0)
    return ResidualDesign(
        mask,
        basis,
        neighbor_counts,
        lag_weights=unprojected - _sum_diagonals(basis, 2 * products - projected),
        residual_df=jnp.sum(observed) - span.rank,
        is_finite=jnp.all(jnp.isfinite(X)),
    )


def measure_autocorrelations(
    design: ResidualDesign, y: Float[Array, " n"]
) -> tuple[Float[Array, " order"], Bool[Array, " order"]]:
    """The autocorrelations of the residuals, and whether each says anything about the noise.

    `y` must be finite, and 0 in masked rows.
    """
    order = len(design.neighbor_counts)
    y = y / la.replace_zeros(lax.stop_gradient(jnp.max(jnp.abs(y))))
    residuals = la.project_out(design.basis, y[:, None])[:, 0]
    lags = range(1, order + 1)
    numerators = jnp.stack([2 * jnp.sum(residuals[lag:] * residuals[:-lag]) for lag in lags])
    denominators = la.matmul(design.neighbor_counts, residuals**2)
    rounding = la.get_rank_tolerance(y.dtype) ** 2 * 2 * design.pair_counts
    is_informative = (denominators > rounding) & (design.residual_df > order)
    ratios = numerators / jnp.where(is_informative, denominators, 1)
    return jnp.where(is_informative, ratios, 0), is_informative


def _compute_powers(matrix: Float[Array, "q q"], count: int) -> tuple[Array, Array]:
    """`matrix` to the power `count`, and to each power from 0 to `count` − 1."""

    def multiply(power: Array, _: None) -> tuple[Array, Array]:
        return la.sum_along(power[:, :, None] * matrix[None], axis=1), power

    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return scan_steps(multiply, identity, closure=matrix, length=count)


def predict_autocorrelations(
    design: ResidualDesign, partials: Float[Array, " order"]
) -> Float[Array, " order"]:
    """The ratios of the expected forms, for AR noise with these partial autocorrelations.

    With the companion matrix C, ρ(j) is the first entry of Cʲ(ρ(0), …, ρ(order − 1)). Splitting j
    into a block and an offset leaves about 2√n sequential steps and one matrix product.
    """
    _, order, n = design.lag_weights.shape
    initial = jnp.ones(1, partials.dtype)
    for lag in range(1, order):
        predictor = from_partial_autocorrelations(partials[:lag])
        initial = jnp.append(initial, jnp.sum(predictor * initial[::-1]))
    coefficients = from_partial_autocorrelations(partials)
    companion = jnp.vstack([coefficients, jnp.eye(order - 1, order, dtype=partials.dtype)])
    size = math.isqrt(n) + 1
    block_power, offset_powers = _compute_powers(companion, size)
    block_starts = la.sum_along(_compute_powers(block_power, size)[1] * initial[None, None], 2)
    weights = jnp.pad(design.lag_weights, ((0, 0), (0, 0), (0, size**2 - n)))
    block_sums = la.matmul(weights.reshape(2, order, size, size), offset_powers[:, 0])
    numerators, denominators = jnp.sum(block_sums * block_starts[None, None], axis=(2, 3))
    return numerators / la.replace_zeros(denominators)
