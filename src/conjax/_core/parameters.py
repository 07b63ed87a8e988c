"""One model's parameters in square-root form, from which every read-out is computed."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from .. import _linalg as la
from .._transforms.derivatives import attach_jvp, compute_sparse_jvp
from .._transforms.isolation import replace_invalid, replace_nonfinite, set_nan_unless
from . import statistics as stats
from .metadata import PriorMetadata
from .noise_priors import KnownVariance, WishartPrior
from .statistics import Statistics


@dataclasses.dataclass(frozen=True)
class Parameters:
    """The parameters of one model, as `map_models` passes them to a read-out.

    Fields have an axis over the k responses even if k is 1. `reshape_responses` then drops it.

    `root`, `projection` and `residual` hold finite substitutes for invalid values. A read-out
    computes with those and applies `set_nan_unless` last, which keeps NaN out of shared gradients.
    """

    _statistics: Statistics
    _metadata: PriorMetadata
    _factor: la.Factor
    """The factor of the regression of each response."""
    root: Float[Array, "p p"]
    """Upper triangular R with RᵀR = Λ."""
    projection: Float[Array, "p k"]
    """Rμ."""
    residual: Float[Array, " k"]
    """2(b − b₀)."""
    a: Float[Array, ""]
    b: Float[Array, " k"]
    finite_b: Float[Array, " k"]
    """`b`, with a substitute where that is NaN."""
    is_finite: Bool[Array, " k"]
    """Whether the stored R, z and s of each response are free of invalid values."""
    is_unidentified: Bool[Array, " p"]
    """The flat coefficients that the data do not determine, by the rank rule."""

    @property
    def response_shape(self) -> tuple[int, ...]:
        return self._statistics.response_shape

    def reshape_responses(self, values: Array) -> Array:
        """Gives the leading axis of `values` the response shape: none for one response."""
        return values.reshape(self.response_shape + values.shape[1:])

    def reduce_responses(self, values: Array) -> Array:
        """One flag or code for each model: the least one, where responses form one model."""
        return self.reshape_responses(values)

    def sum_responses(self, log_densities: Float[Array, "*k"]) -> Array:
        """The log density of each model, from a term for each response."""
        return log_densities

    @property
    def is_identified(self) -> Bool[Array, " k"]:
        return self.is_finite & ~jnp.any(self.is_unidentified)

    @property
    def is_proper(self) -> Bool[Array, " k"]:
        """`ok` for each response. `PriorMetadata.is_proper` is about the prior instead."""
        is_in_range = (self.b >= self.min_b) & (self.b < jnp.inf)
        return self.is_identified & (self.a > 0) & is_in_range & ~self.is_perfect_fit

    @property
    def min_b(self) -> Float[Array, ""]:
        return compute_min_b(self.a)

    @property
    def is_perfect_fit(self) -> Bool[Array, " k"]:
        """Whether b is no more than the rounding error of the fitted values."""
        length, data_length = self._compute_fitted_lengths()
        is_noise = la.is_rounding_noise(2 * jnp.maximum(self.b, self.min_b), data_length[None])
        return is_noise | ((self.b == 0) & (length == 0))

    def _compute_fitted_lengths(self) -> tuple[Float[Array, " k"], Float[Array, " k"]]:
        """‖Rμ‖, and the part of it that the data gave."""
        prior = self._metadata
        length = la.norm(lax.stop_gradient(self.projection), axis=0)
        # The rows of a narrow prior are large, but rounding them only moves its mean.
        prior_length = jnp.where(prior.is_proper, prior.projection_bound, 0).reshape(-1)
        return length, jnp.maximum(length - prior_length, 0)

    @property
    def typical_variance(self) -> Float[Array, " k"]:
        """1/E[τ] = b/a, with a substitute where that is not defined."""
        return self.finite_b / jnp.where(self.a > 0, self.a, 1)

    @property
    def finite_means(self) -> Float[Array, "k p"]:
        """`means`, with a substitute where that is NaN."""
        return la.solve(self.root, self.projection).T

    @property
    def means(self) -> Float[Array, "k p"]:
        # Only derivatives need the substitutes, so the value takes no copy of R.
        root, projection, _ = lax.stop_gradient(self._factor.values)
        solution = attach_jvp(
            lambda _, *point: compute_sparse_jvp(la.solve, *point)[1],
            la.solve(root, projection),
            (self.root, self.projection),
        )
        return set_nan_unless(self.is_identified, solution.T)

    @property
    def log_root_determinant(self) -> Float[Array, ""]:
        """½log|Λ|, over the coefficients that are identified."""
        return jnp.sum(jnp.log(jnp.where(self.is_unidentified, 1, la.get_diagonal(self.root))))

    def scale_by_noise(self, lengths: Float[Array, " m"]) -> Float[Array, "k m"]:
        """`lengths` times √(b/a), which is the scale of a t distribution."""
        scales = la.safe_sqrt(self.typical_variance)[:, None] * lengths[None]
        return set_nan_unless(self.is_identified & (self.a > 0), scales)

    def get_mean(self) -> Float[Array, "*k p"]:
        return self.reshape_responses(self.means)

    def get_rate(self) -> Float[Array, "*k"]:
        return self.reshape_responses(self.b)

    def is_ok(self) -> Bool[Array, "*k"]:
        return self.reduce_responses(self.is_proper)

    def compute_precision(self) -> Float[Array, "p p"]:
        return la.compute_design_gram(self._factor)

    def compute_covariance(self) -> Float[Array, "*k p p"]:
        inverse = la.invert(self.root)
        return self._scale_covariance(la.matmul(inverse, inverse.T))

    def compute_joint_covariance(self, unscaled: Float[Array, "m m"]) -> Array:
        """The covariance of m values of each response, whose covariance given τ is `unscaled`/τ."""
        return self._scale_covariance(unscaled)

    def _scale_covariance(self, unscaled: Float[Array, "m m"]) -> Float[Array, "*k m m"]:
        return self._compute_moment(
            lambda std: std[:, None, None] * unscaled[None] * std[:, None, None]
        )

    def compute_std(self) -> Float[Array, "*k p"]:
        lengths = la.norm(la.invert(self.root), axis=1)
        return self._compute_moment(lambda std: std[:, None] * lengths[None])

    def _compute_moment(self, function: Callable[[Float[Array, " k"]], Array]) -> Array:
        """`function` of √E[σ²] = √(b/(a − 1)). For a ≤ 1 it is inf or NaN, with a gradient of 0."""
        exists = self.a > 1
        variance = jnp.where(exists, self.finite_b / jnp.where(exists, self.a - 1, 1), 1)
        moment = set_nan_unless(self.is_identified, function(la.safe_sqrt(variance)))
        return self.reshape_responses(self._replace_undefined_moment(moment))

    def _replace_undefined_moment(self, moment: Array) -> Array:
        limit = jnp.where(self.a > 0.5, jnp.inf, jnp.nan) * lax.stop_gradient(moment)
        return jnp.where(self.a > 1, moment, limit)


@dataclasses.dataclass(frozen=True)
class KnownVarianceParameters(Parameters):
    """The limit in which `a` and `b` are infinite, and their ratio is `variance`."""

    variance: Float[Array, " k"]

    @property
    def is_proper(self) -> Bool[Array, " k"]:
        return self.is_identified

    @property
    def is_perfect_fit(self) -> Bool[Array, " k"]:
        """Never, since no variance is estimated from the residuals."""
        return jnp.zeros_like(self.is_finite)

    @property
    def typical_variance(self) -> Float[Array, " k"]:
        return self.variance

    def _compute_moment(self, function: Callable[[Float[Array, " k"]], Array]) -> Array:
        moment = function(jnp.sqrt(self.variance))
        return self.reshape_responses(set_nan_unless(self.is_identified, moment))


@dataclasses.dataclass(frozen=True)
class WishartParameters(Parameters):
    """Correlated responses. The inherited fields describe the marginal of each response.

    That is normal-gamma, with a = (ν − k + 1)/2 and b = Sⱼⱼ/2. `residual` is Sⱼⱼ.
    """

    _scale_factor: la.Factor
    df: Float[Array, ""]
    """ν."""
    scale_root: Float[Array, "k k"]
    """Upper triangular T with TᵀT = S, or a finite substitute."""

    def reduce_responses(self, values: Array) -> Array:
        return jnp.min(values, axis=0)

    def sum_responses(self, log_densities: Float[Array, "*k"]) -> Array:
        return jnp.sum(log_densities)

    @property
    def is_proper(self) -> Bool[Array, " k"]:
        return jnp.broadcast_to(jnp.all(super().is_proper), self.response_shape)

    @property
    def is_perfect_fit(self) -> Bool[Array, " k"]:
        """Whether the residuals of some combination of responses are only its rounding error."""
        root, residual = lax.stop_gradient((self.scale_root, self.residual))
        lengths = jnp.hypot(self._compute_fitted_lengths()[1], jnp.sqrt(residual))
        # Each column of T⁻¹ combines the responses into one whose residuals have length 1.
        weights = la.invert(la.replace_zero_pivots(root))
        errors = la.get_residual_tolerance(root.dtype) * jnp.sum(abs(lengths[:, None] * weights), 0)
        is_dependent = ~(errors < 1) | (la.get_diagonal(root) == 0)
        is_perfect = jnp.any(super().is_perfect_fit | (is_dependent & jnp.all(residual < jnp.inf)))
        return jnp.broadcast_to(is_perfect, self.response_shape)

    @property
    def invertible_scale_root(self) -> Float[Array, "k k"]:
        """`scale_root`, or the identity for a model that is not `ok`."""
        identity = jnp.eye(len(self.scale_root), dtype=self.scale_root.dtype)
        return replace_invalid(self.is_ok(), self.scale_root, identity)

    @property
    def finite_scale(self) -> Float[Array, "k k"]:
        return la.compute_design_gram(replace_nonfinite(self._scale_factor))

    def compute_scale(self) -> Float[Array, "k k"]:
        return set_nan_unless(~jnp.any(jnp.isnan(self.b)), self.finite_scale)

    def compute_noise_covariance(self) -> Float[Array, "k k"]:
        return self.compute_joint_covariance(jnp.ones((1, 1), self.df.dtype))[0, :, 0]

    def compute_joint_covariance(self, unscaled: Float[Array, "m m"]) -> Float[Array, "m k m k"]:
        """`unscaled` ⊗ E[Σ]."""
        mean = self.finite_scale / jnp.where(self.a > 1, 2 * (self.a - 1), 1)
        moment = unscaled[:, None, :, None] * mean[None, :, None, :]
        return self._replace_undefined_moment(set_nan_unless(jnp.all(self.is_identified), moment))


def compute_min_b[Values: (Array, np.ndarray)](a: Values) -> Values:
    """The b below which the squares of single residuals may have underflowed."""
    limits = jnp.finfo(a.dtype)
    return a.clip(min=1) * float(limits.tiny / limits.eps)


def compute_parameters(
    statistics: Statistics, metadata: PriorMetadata, *, deflate: bool = False
) -> Parameters:
    """One model's parameters. With `deflate`, b is known even if coefficients are unidentified."""
    if deflate:
        statistics = stats.deflate(statistics, metadata.is_flat)
    noise = metadata.noise
    p = statistics.num_coefficients
    factor = statistics._factor
    if isinstance(noise, WishartPrior):
        factor = la.extract_regression(factor, p)
    root, projection, residual = la.read_factor(factor)
    is_root_finite = jnp.all(jnp.isfinite(la.get_diagonal(root)))
    is_finite = is_root_finite & jnp.all(jnp.isfinite(projection), axis=0) & ~jnp.isnan(residual)
    if isinstance(noise, WishartPrior):
        is_finite = jnp.broadcast_to(jnp.all(is_finite), is_finite.shape)
    is_unidentified, has_entries = la.find_unidentified(root, statistics._removed, metadata.is_flat)
    # A row whose pivot is rounding noise holds an unknown part of the residual.
    has_projection = jnp.any(is_unidentified[:, None] & (projection != 0), axis=0)
    has_residual = is_finite & ~(jnp.any(has_entries) | has_projection)

    identity = jnp.eye(len(root), dtype=root.dtype)
    is_empty_pivot = (identity == 1) & metadata.is_flat[None] & (root == 0)
    fields: dict[str, Any] = {
        "_statistics": statistics,
        "_metadata": metadata,
        "_factor": factor,
        "root": replace_invalid(is_root_finite & ~is_empty_pivot, root, identity),
        "projection": replace_nonfinite(projection),
        "residual": replace_invalid(~jnp.isnan(residual), residual, jnp.zeros_like(residual)),
        "is_finite": is_finite,
        "is_unidentified": is_unidentified,
    }
    if isinstance(noise, WishartPrior):
        scale_factor = la.extract_residuals(statistics._factor, p)
        df = noise.df.value + statistics.count
        return WishartParameters(
            **fields,
            a=(df - (len(residual) - 1)) / 2,
            b=set_nan_unless(has_residual, residual / 2),
            finite_b=fields["residual"] / 2,
            _scale_factor=scale_factor,
            df=df,
            scale_root=replace_nonfinite(la.read_factor(scale_factor).root),
        )
    if isinstance(noise, KnownVariance):
        infinite = jnp.full_like(residual, jnp.inf)
        return KnownVarianceParameters(
            **fields,
            a=jnp.full_like(statistics.count, jnp.inf),
            b=set_nan_unless(is_finite, infinite),
            finite_b=infinite,
            variance=noise.variance.value.reshape(-1),
        )
    prior_b = noise.b.value.reshape(-1)
    return Parameters(
        **fields,
        a=noise.a.value + statistics.count / 2,
        b=set_nan_unless(has_residual, prior_b + residual / 2),
        finite_b=prior_b + fields["residual"] / 2,
    )
