"""The evidence of fewer rows than coefficients, from an n × n factor.

With Λ₀ = R₀ᵀR₀, the coefficients R₀(β − μ₀) have the prior N(0, I/τ), and the design A = XR₀⁻¹.
Integrating them out moves them into the noise:

    y − Xμ₀ = Fφ + e,   e ~ N(0, K/τ),   K = I + AAᵀ,

where F holds the columns of the flat coefficients φ, and A the others. That is a regression with
few coefficients and correlated noise, which the root of K whitens.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .. import _linalg as la
from .._host import get_float_dtype
from .._noise import Precision, WhitenedRows
from .._transforms.isolation import replace_invalid, replace_nonfinite, set_nan_unless
from .._validation import Data, is_nonnegative
from . import statistics as stats
from .batching import map_batch
from .broadcasting import broadcast_responses, check_data_shape, replace_statistics
from .compilation import jit_data_function
from .datasets import DataSet, check_data, read_finite_rows, whiten
from .normal_gamma import NormalGamma, assemble_state, get_diagonal_arguments
from .padding import pad_rows
from .posterior import update_checked
from .priors import PriorArguments, build_prior
from .state import AbstractState, check_state, get_parameters


def compute_log_evidence(
    prior: AbstractState,
    X: Data,
    y: Data,
    P: Precision = None,
    mask: Data | None = None,
    *,
    restricted: bool = False,
) -> Float[Array, "*models"]:
    """Computes `update(prior, X, y, P, mask).log_evidence`, without the posterior if n < p.

    For a `NormalGamma` that was built from a scalar or diagonal precision, the value and its
    gradient then take O(n²p) time and form nothing p × p. That holds while the prior is the object
    that its constructor returned, so build it inside `jit` or `vmap`, or close over it. As their
    argument, it is a dense prior like any other, which takes O(np²) time.

    Args:
        prior: The prior, or an earlier posterior.
        X: The design, `(n, p)`.
        y: The response, `(n,)` or `(n, k)`.
        P: The noise precision, as in `update`.
        mask: `(n,)` booleans, False for unobserved rows.
        restricted: Whether to compute `restricted_log_evidence`, which exists for improper priors.

    Returns:
        The log evidence of each model and response, in the dtype of `prior`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the shapes do not agree, or a concrete P is invalid.
    """
    check_state("prior", prior)
    data = pad_rows(check_data(X, y, P, mask, copy=False))
    n, p = data.X.shape
    check_data_shape(prior, p, data.response_shape, "X")
    if 0 < n < p and isinstance(prior, NormalGamma):
        if (arguments := get_diagonal_arguments(prior)) is not None:
            return _from_diagonal[bool(restricted)](data, arguments).astype(prior.dtype)
        if not restricted:
            return _compute_from_dense_prior(data, prior)
    return _from_posterior[bool(restricted)](data, prior)


def _read_evidence(state: AbstractState, restricted: bool) -> Array:
    return state.restricted_log_evidence if restricted else state.log_evidence


def _compute_from_posterior(data: DataSet, prior: AbstractState, restricted: bool) -> Array:
    return _read_evidence(update_checked(data, prior), restricted)


def _compute_from_diagonal(data: DataSet, arguments: PriorArguments, restricted: bool) -> Array:
    n, p = data.X.shape
    mean = jnp.asarray(arguments.mean)
    dtype = get_float_dtype(data.dtype, arguments.dtype)
    precision = jnp.broadcast_to(jnp.asarray(arguments.precision, dtype), (p,))
    is_flat = precision == 0
    is_proper = is_nonnegative(precision) & ~is_flat
    units = jnp.where(
        is_flat, 0, replace_invalid(is_proper, precision, jnp.ones_like(precision)) ** -0.5
    )
    whitened = whiten(data, dtype)
    X, Y, is_finite = _read_rows(whitened)
    means = mean.astype(dtype).reshape(-1, p)
    is_finite &= jnp.all(is_proper | is_flat) & jnp.all(jnp.isfinite(means), axis=1)

    # The rows can identify at most n flat coefficients. Other columns of F are 0, and not flat.
    max_flat_count = n if restricted else 1
    flat_count = jnp.sum(is_flat)
    is_used = jnp.arange(max_flat_count) < flat_count
    F = jnp.zeros_like(X[:, :1])
    if restricted:
        F = jnp.where(is_used[None], X[:, jnp.nonzero(is_flat, size=n)[0]], 0)
    small_prior = arguments._replace(
        mean=jnp.zeros((*mean.shape[:-1], max_flat_count), dtype),
        precision=(~is_used).astype(dtype),
    )
    misfit = Y - la.matmul(X, replace_nonfinite(means).T)
    posterior = _update_flat_coefficients(
        assemble_state(*build_prior(small_prior)),
        whitened,
        (X, units),
        F,
        misfit.reshape(data.y.shape),
    )
    is_valid = is_finite.reshape(data.response_shape) & (flat_count <= max_flat_count)
    return set_nan_unless(is_valid, _read_evidence(posterior, restricted))


@jit_data_function
def _compute_from_dense_prior(data: DataSet, prior: NormalGamma) -> Array:
    """The evidence needs a proper prior, so there is no flat coefficient."""
    whitened = whiten(data, prior.dtype)
    X, Y, is_finite = _read_rows(whitened)

    def compute_for_model(prior: NormalGamma) -> Array:
        model = get_parameters(prior)
        A = la.solve_right(X, model.root)
        misfit = Y - la.matmul(A, model.projection)
        # This keeps the sums of the earlier data, with one coefficient that nothing reads.
        residual = model.residual
        factor = la.Factor.from_values(
            jnp.ones_like(A[:1, :1]), jnp.zeros_like(residual[None]), residual
        )
        small_prior = assemble_state(
            dataclasses.replace(prior._statistics, _factor=factor, _removed=jnp.zeros(1, A.dtype)),
            prior._metadata._replace(
                log_root_determinant=prior._metadata.log_root_determinant
                - model.log_root_determinant,
                is_flat=jnp.zeros(1, bool),
            ),
        )
        F = jnp.zeros_like(A[:, :1])
        posterior = _update_flat_coefficients(
            small_prior, whitened, (A, jnp.ones_like(A[0])), F, misfit.reshape(data.y.shape)
        )
        is_valid = (is_finite & model.is_identified).reshape(data.response_shape)
        return set_nan_unless(is_valid, posterior.log_evidence)

    return map_batch(compute_for_model, prior)


def _read_rows(whitened: WhitenedRows) -> tuple[Array, Array, Array]:
    """X and Y with 0 for each NaN and inf, and whether each response's data were finite."""
    X, Y, is_X_finite, is_Y_finite = read_finite_rows(whitened.rows)
    return X, Y, is_X_finite & jnp.all(is_Y_finite, axis=0)


def _update_flat_coefficients(
    prior: NormalGamma,
    data: WhitenedRows,
    A: tuple[Float[Array, "n p"], Float[Array, " p"]],
    F: Float[Array, "n f"],
    misfit: Float[Array, "n *k"],
) -> NormalGamma:
    """The posterior of φ and τ, with the evidence of `data`. A is a matrix and column scales."""
    n, f = F.shape
    response_shape = misfit.shape[1:]
    columns, log_determinant = la.whiten_by_outer_product(
        *A, jnp.hstack([F, misfit.reshape(n, -1)])
    )
    rows = la.Rows(columns[:, :f], columns[:, f:])
    reduced = WhitenedRows(rows, data.row_count, data.log_scale - log_determinant)
    prior = broadcast_responses(prior, f, response_shape, "X")
    return replace_statistics(prior, stats.add_rows(prior._statistics, reduced, response_shape))


_from_posterior, _from_diagonal = (
    {x: jit_data_function(functools.partial(function, restricted=x)) for x in (False, True)}
    for function in (_compute_from_posterior, _compute_from_diagonal)
)
