"""The marginal distributions of a normal-gamma state."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray

from .._host import get_float_dtype
from .._special import (
    compute_gamma_quantile,
    compute_student_log_density,
    compute_student_tail,
    invert_student_tail,
)
from .._transforms.caching import jit
from .._transforms.control_flow import reduce_any_over_batch
from .._transforms.tracing import is_eager
from .._validation import as_real, as_shape, check_concrete_values
from .sampling import sample_standard_gamma

Interval = tuple[Float[Array, "..."], Float[Array, "..."]]

_MAX_SAMPLED_DF = 1e30
"""Replaces an infinite df in `sample`, whose gamma variate would otherwise be NaN."""


def _align_ranks(*arrays: ArrayLike) -> list[Array]:
    """The arrays with one rank and dtype. They are not expanded, so shared work stays small."""
    rank = len(jnp.broadcast_shapes(*map(jnp.shape, arrays)))
    return [jnp.array(array, jnp.result_type(*arrays), copy=False, ndmin=rank) for array in arrays]


def _convert_level_to_tail(level: ArrayLike) -> ArrayLike:
    """The probability on each side. It is taken before float32 can round a level near 1."""
    level = as_real("level", level)
    requirement = "level must lie strictly between 0 and 1, as in `interval(0.95)`"
    check_concrete_values(lambda level: (level > 0) & (level < 1), requirement, level)
    return (1 - level) / 2


def _solve_distinct_quantiles(
    quantile: Callable[[Array, Array], Array], tail: Array, shape: Array
) -> Array:
    """`quantile(tail, shape)`. Models of one size have one shape parameter, and need one solve."""
    tail, shape = _align_ranks(tail, shape)
    if shape.size <= 1:
        return quantile(tail, shape)
    first = shape[(slice(1),) * shape.ndim]

    @jax.custom_jvp
    def solve(tail: Array, shape: Array, first: Array) -> Array:
        def solve_once() -> Array:
            # This also places the result on the devices of `shape`.
            return quantile(tail, first) + jnp.zeros_like(shape)

        return lax.cond(
            reduce_any_over_batch(shape != first), lambda: quantile(tail, shape), solve_once
        )

    # Equal values may still have different tangents.
    solve.defjvp(lambda primals, tangents: jax.jvp(quantile, primals[:2], tangents[:2]))
    return solve(tail, shape, first)


class StudentT(eqx.Module):
    """Student's t distributions of `loc + scale·T`, with T on `df` degrees of freedom.

    The three arguments broadcast. A moment that does not exist is inf or NaN, as in SciPy.

    Args:
        df: The degrees of freedom, above 0.
        loc: The median.
        scale: The scale, at least 0.

    Raises:
        ValueError: If a concrete `df` or `scale` is out of range.
    """

    _df: Float[Array, "..."]
    loc: Float[Array, "..."]
    scale: Float[Array, "..."]

    def __init__(self, df: ArrayLike, loc: ArrayLike, scale: ArrayLike):
        arguments = {"df": df, "loc": loc, "scale": scale}
        arrays = {name: as_real(name, value) for name, value in arguments.items()}
        check_concrete_values(lambda df: ~(df <= 0), "df must be positive", arrays["df"])
        check_concrete_values(
            lambda scale: ~(scale < 0), "scale must be at least 0", arrays["scale"]
        )
        dtypes = [
            arrays[name].dtype for name in arguments if not isinstance(arguments[name], int | float)
        ]
        dtype = get_float_dtype(*dtypes or [float])
        self._df, loc, scale = _align_ranks(
            *(jnp.asarray(array, dtype) for array in arrays.values())
        )
        self.loc, self.scale, _ = jnp.broadcast_arrays(loc, scale, self._df)

    @property
    def df(self) -> Float[Array, "..."]:
        """A scalar, or an array that broadcasts against `loc`."""
        return self._df.reshape(()) if self._df.size == 1 else self._df

    @property
    @jit
    def mean(self) -> Float[Array, "..."]:
        """`loc`, or inf for df ≤ 1."""
        df, scale = self._get_valid_parameters()
        return jnp.where(jnp.isnan(df + scale), jnp.nan, jnp.where(df > 1, self.loc, jnp.inf))

    @property
    @jit
    def std(self) -> Float[Array, "..."]:
        """scale·√(df/(df − 2)). It is inf for df ≤ 2, and NaN for df ≤ 1."""
        df, scale = self._get_valid_parameters()
        is_infinite = jnp.isinf(scale)
        finite = jnp.where(is_infinite, 1, scale) / jnp.sqrt(1 - 2 / jnp.where(df > 2, df, 3))
        return jnp.where(
            (df > 2) & ~is_infinite, finite, jnp.where((df > 1) & (scale >= 0), jnp.inf, jnp.nan)
        )

    def _get_valid_parameters(self) -> tuple[Array, Array]:
        df, scale = self._df, self.scale
        return jnp.where(df > 0, df, jnp.nan), jnp.where(scale >= 0, scale, jnp.nan)

    def _align_with(self, value: ArrayLike) -> list[Array]:
        return _align_ranks(
            jnp.asarray(value, self.loc.dtype), self.loc, *self._get_valid_parameters()
        )

    def log_prob(self, x: ArrayLike) -> Float[Array, "..."]:
        """Computes the log density.

        Args:
            x: Values that broadcast against `loc`.

        Returns:
            log p(x).
        """
        return _compute_log_prob(self, as_real("x", x))

    def cdf(self, x: ArrayLike) -> Float[Array, "..."]:
        """Computes the cumulative distribution function.

        Args:
            x: Values that broadcast against `loc`.

        Returns:
            P(X ≤ x).
        """
        return _compute_tail_probability(self, as_real("x", x), -1)

    def sf(self, x: ArrayLike) -> Float[Array, "..."]:
        """Computes the survival function.

        Args:
            x: Values that broadcast against `loc`.

        Returns:
            P(X > x), which is accurate where `1 - cdf(x)` is not.
        """
        return _compute_tail_probability(self, as_real("x", x), 1)

    def quantile(self, q: ArrayLike) -> Float[Array, "..."]:
        """Computes the inverse of `cdf`.

        Args:
            q: Probabilities that broadcast against `loc`.

        Returns:
            The x with P(X ≤ x) = q.

        Raises:
            ValueError: If a concrete `q` is not between 0 and 1.
        """
        q = as_real("q", q)
        check_concrete_values(lambda q: (q >= 0) & (q <= 1), "q must lie between 0 and 1", q)
        return _compute_quantile(self, q, 1 - q)

    def interval(self, level: ArrayLike = 0.95) -> Interval:
        """Computes the central credible interval.

        Args:
            level: The probability within the interval.

        Returns:
            `(lower, upper)`.

        Raises:
            ValueError: If a concrete `level` is not strictly between 0 and 1.
        """
        tail = _convert_level_to_tail(level)
        if not is_eager() or getattr(self._df, "committed", False):
            return _compute_interval(self, tail)
        # Solved apart, the quantile compiles once for all shapes of `loc`, and without a branch.
        df = np.asarray(self._df)
        first = df[(slice(1),) * df.ndim]
        return _apply_quantile(self, _solve_quantile(tail, first if np.all(df == first) else df))

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...] = ()) -> Float[Array, "..."]:
        """Draws independently from each distribution. The draws are differentiable.

        Args:
            key: A JAX random key.
            shape: The leading axes of the draws.

        Returns:
            An array of shape `shape + loc.shape`.
        """
        return _sample(self, key, as_shape(shape))


@jit
def _compute_log_prob(distribution: StudentT, x: Array) -> Array:
    x, loc, df, scale = distribution._align_with(x)
    return compute_student_log_density((x - loc) / scale, df) - jnp.log(scale)


@jit
def _compute_tail_probability(distribution: StudentT, x: Array, side: Array) -> Array:
    x, loc, df, scale = distribution._align_with(x)
    t = side * (x - loc) / scale
    tail = compute_student_tail(jnp.where(t < 0, -t, t), df)
    return jnp.where(t < 0, 1 - tail, tail)


def _compute_half_width(distribution: StudentT, tail: Array) -> list[Array]:
    """`loc`, and the distance from it to the quantile with the tail probability `tail`."""
    tail, loc, df, scale = distribution._align_with(jnp.where(tail <= 0.5, tail, jnp.nan))
    return [loc, scale * _solve_distinct_quantiles(invert_student_tail, tail, df)]


@jit
def _compute_quantile(distribution: StudentT, below: Array, above: Array) -> Array:
    is_lower = below < above
    loc, half_width = _compute_half_width(distribution, jnp.where(is_lower, below, above))
    return loc + jnp.where(
        is_lower.reshape((1,) * (loc.ndim - below.ndim) + below.shape), -half_width, half_width
    )


@jit
def _compute_interval(distribution: StudentT, tail: Array) -> Interval:
    loc, half_width = _compute_half_width(
        distribution, jnp.where((tail > 0) & (tail < 0.5), tail, jnp.nan)
    )
    return loc - half_width, loc + half_width


@jit
def _solve_quantile(tail: Array, df: Array) -> Array:
    return invert_student_tail(*_align_ranks(tail.astype(df.dtype), jnp.where(df > 0, df, jnp.nan)))


@jit
def _apply_quantile(distribution: StudentT, quantile: Array) -> Interval:
    quantile, loc, _, scale = distribution._align_with(quantile)
    return loc - scale * quantile, loc + scale * quantile


@functools.partial(jit, static_argnames="shape")
def _sample(distribution: StudentT, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    shape += distribution.loc.shape
    normal_key, gamma_key = jax.random.split(key)
    normal, loc, df, scale = distribution._align_with(
        jax.random.normal(normal_key, shape, distribution.loc.dtype)
    )
    a = jnp.minimum(df, _MAX_SAMPLED_DF) / 2
    return loc + scale * normal / jnp.sqrt(
        sample_standard_gamma(gamma_key, jnp.broadcast_to(a, shape)) / a
    )


class InverseGamma(eqx.Module):
    """The distribution of σ² = 1/τ, for τ ~ Gamma(a, rate b). `noise_variance` returns these.

    Attributes:
        a: The shape.
        b: The rate of τ, which broadcasts against `a`.
    """

    a: Float[Array, "..."] = eqx.field(converter=jnp.array)
    b: Float[Array, "..."] = eqx.field(converter=jnp.array)

    def _compute_moment(self, order: int, value: Callable[[Array], Array]) -> Array:
        exists = self.a > order
        moment = jnp.where(exists, value(jnp.where(exists, self.a, order + 1)), jnp.inf)
        return jnp.where((self.a > 0) & (self.b >= 0), moment, jnp.nan)

    @property
    @jit
    def mean(self) -> Float[Array, "..."]:
        """b/(a − 1), or inf for a ≤ 1."""
        return self._compute_moment(1, lambda a: self.b / (a - 1))

    @property
    @jit
    def std(self) -> Float[Array, "..."]:
        """mean/√(a − 2), or inf for a ≤ 2."""
        return self._compute_moment(2, lambda a: self.b / (a - 1) / jnp.sqrt(a - 2))

    def interval(self, level: ArrayLike = 0.95) -> Interval:
        """Computes the credible interval with equal tails.

        Args:
            level: The probability within the interval.

        Returns:
            `(lower, upper)`.

        Raises:
            ValueError: If a concrete `level` is not strictly between 0 and 1.
        """
        return _compute_variance_interval(self, _convert_level_to_tail(level))


class PointMass(eqx.Module):
    """The distribution of a known σ², with the read-outs of `InverseGamma`.

    Attributes:
        mean: The variance.
    """

    mean: Float[Array, "..."]

    @property
    def std(self) -> Float[Array, "..."]:
        """0."""
        return 0 * self.mean

    def interval(self, level: ArrayLike = 0.95) -> Interval:
        """Computes the credible interval, which has no width.

        Args:
            level: The probability within the interval.

        Returns:
            `(mean, mean)`.

        Raises:
            ValueError: If a concrete `level` is not strictly between 0 and 1.
        """
        bound, _ = jnp.broadcast_arrays(self.mean, _convert_level_to_tail(level))
        return bound, bound


@jit
def _compute_variance_interval(distribution: InverseGamma, tail: Array) -> Interval:
    tail = jnp.where((tail > 0) & (tail < 0.5), tail, jnp.nan).astype(distribution.b.dtype)
    tail, a, b = _align_ranks(
        tail, jnp.where(distribution.a > 0, distribution.a, jnp.nan), distribution.b
    )

    def compute_bound(upper: bool) -> Array:
        return b / _solve_distinct_quantiles(
            lambda tail, a: compute_gamma_quantile(a, tail, upper=upper), tail, a
        )

    return compute_bound(upper=True), compute_bound(upper=False)
