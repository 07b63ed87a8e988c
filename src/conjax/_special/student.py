"""Student's t distribution, at any degrees of freedom ν and far into its tails.

With a = ν/2 and w² = log(1 + t²/ν), the two tails beyond ±t hold

    I = ∫ e^(−as) (1 − e^(−s))^(−½) ds / B(a, ½)   from s = w² upward.

A few terms of a recurrence raise a. For the rest, the integrand is e^(−Ts) s^(−½) times a series
in s², with T = a − ¼, which integrates to incomplete gamma functions. Every step is analytic in w
and ν and has a fixed length, so it vectorises and differentiates without a custom rule.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from .gamma import compute_log_gamma_ratio
from .numerics import evaluate_polynomial, find_root

_RECURRENCE_STEPS = 10
# (sinh(s/2) / (s/2))^(−½), in powers of s².
_SERIES = (1, -1 / 48, 1 / 2560, -61 / 7741440, 1261 / 7431782400, -79 / 20761804800)
_COMPLETE = [term * math.gamma(2 * n + 0.5) for n, term in enumerate(_SERIES)]
_MAX_DF = 1e18
"""Beyond this, the distribution is normal to within rounding."""
_MAX_SERIES_ARGUMENT = 1e-4
"""Below this, four terms of a Taylor series are exact in float64."""
_MIN_HUGE_RATIO = 1e9
"""Above this t/√ν, 1 + t²/ν rounds to t²/ν, and the square may overflow."""


def _divide_by_argument(
    function: Callable[[Array], Array], x: Array, series: tuple[float, ...]
) -> Array:
    """function(x)/x for x ≥ 0, by its series near 0."""
    is_small = x < _MAX_SERIES_ARGUMENT
    safe = jnp.where(is_small, 1, x)
    return jnp.where(is_small, evaluate_polynomial(x, series), function(safe) / safe)


def _compute_mean_decay(u: Array) -> Array:
    """(1 − e^(−u))/u."""
    return _divide_by_argument(lambda u: -jnp.expm1(-u), u, (1, -1 / 2, 1 / 6, -1 / 24))


def _compute_w(t: Array, df: Array) -> Array:
    """w, for t ≥ 0."""
    ratio = t / jnp.sqrt(df)
    is_huge = ratio > _MIN_HUGE_RATIO
    moderate_ratio = jnp.where(is_huge, 1, ratio)
    huge_ratio = jnp.where(is_huge, ratio, 2)
    quotient = _divide_by_argument(jnp.log1p, moderate_ratio**2, (1, -1 / 2, 1 / 3, -1 / 4))
    return jnp.where(
        is_huge, jnp.sqrt(2 * jnp.log(huge_ratio)), moderate_ratio * jnp.sqrt(quotient)
    )


def _compute_two_tails(w: Array, a: Array) -> tuple[Array, Array]:
    """I and −dI/dw."""
    u = w * w
    T = a + (_RECURRENCE_STEPS - 0.25)
    inverse_T = 1 / T
    root_T = jnp.sqrt(T)
    complete = evaluate_polynomial(inverse_T**2, _COMPLETE)
    # gamma is Γ(n + ½, Tu)/Tⁿ, by its upward recurrence.
    gamma = math.sqrt(math.pi) * lax.erfc(w * root_T)
    boundary_term = w * root_T * jnp.exp(-T * u)
    remainder = gamma
    for n in range(2 * len(_SERIES) - 2):
        gamma = ((n + 0.5) * gamma + boundary_term) * inverse_T
        boundary_term = boundary_term * u
        if n % 2:
            remainder += _SERIES[(n + 1) // 2] * gamma

    # numerator/denominator is B(a + _RECURRENCE_STEPS, ½)/B(a + n, ½), for n from there down to 0.
    # Each factor is in units of T, so that no product overflows. XLA would compile a kernel of its
    # own for a division in each step.
    x = jnp.exp(-u)
    numerator = 1
    denominator = 1
    first_terms = 0
    for n in reversed(range(_RECURRENCE_STEPS)):
        factor = (a + (n + 0.5)) * inverse_T
        first_terms = numerator * inverse_T + x * factor * first_terms
        numerator = numerator * ((a + n) * inverse_T)
        denominator = denominator * factor
    unit = root_T / (complete * denominator)
    power = jnp.exp(-a * u)
    decay_root = jnp.sqrt(_compute_mean_decay(u))
    return (
        power * w * decay_root * first_terms * unit + remainder / complete,
        2 * numerator * unit * power / decay_root,
    )


def compute_student_tail(t: Array, df: Array) -> Array:
    """P(T > t) for t ≥ 0."""
    df = jnp.minimum(df, _MAX_DF)
    is_infinite = jnp.isinf(t)
    tails, _ = _compute_two_tails(_compute_w(jnp.where(is_infinite, 1, t), df), df / 2)
    return jnp.where(is_infinite & (df > 0), 0, tails / 2)


def invert_student_tail(tail: Array, df: Array) -> Array:
    """The t ≥ 0 with P(T > t) = tail."""
    tail, df = jnp.broadcast_arrays(tail, jnp.minimum(df, _MAX_DF))
    is_zero = tail == 0
    tail = jnp.where(is_zero, 0.25, tail)

    def evaluate_equation(w: Array) -> tuple[Array, Array]:
        # XLA would move each term in `a` alone out of the loop, and compile a kernel for each.
        w, a = lax.optimization_barrier((w, df / 2))
        tails, density = _compute_two_tails(w, a)
        return jnp.log(tails / (2 * tail)), -density / tails

    w = find_root(evaluate_equation, lax.stop_gradient(-ndtri(tail) / jnp.sqrt(df)), steps=5)
    # √(ν(e^u − 1)), with a factor taken out so that it overflows only when t does.
    quotient = _compute_mean_decay(w * w)
    return jnp.where(is_zero & (df > 0), jnp.inf, w * jnp.sqrt(df * quotient) * jnp.exp(w * w / 2))


def compute_student_log_density(t: Array, df: Array) -> Array:
    df = jnp.minimum(df, _MAX_DF)
    normaliser = compute_log_gamma_ratio(df / 2, 0.5) - jnp.log(math.pi * df) / 2
    return normaliser - (df + 1) / 2 * _compute_w(jnp.where(t < 0, -t, t), df) ** 2


def compute_f_tail(ratio: Array, rank: int, a: Array) -> Array:
    """P(χ²(rank) / χ²(2a) > ratio), the tail of an F distribution, for scalars.

    It is a finite sum, since each two further degrees of freedom in the numerator add one term.
    """
    b = 0.5 if rank % 2 else 1.0
    log_x = -jnp.log1p(ratio)
    first = (
        compute_student_tail(jnp.sqrt(2 * a * ratio), 2 * a) * 2 if rank % 2 else jnp.exp(a * log_x)
    )
    # Going from b to b + 1 adds xᵃ(1 − x)ᵇ Γ(a + b) / (Γ(a) Γ(b + 1)).
    steps = b + jnp.arange((rank - 1) // 2, dtype=ratio.dtype)
    logs = a * log_x + steps * (jnp.log(ratio) + log_x) + compute_log_gamma_ratio(a, steps)
    return first + jnp.sum(jnp.exp(logs - lax.lgamma(steps + 1)))
