"""Bayes factors."""

from jax import Array
from jaxtyping import Float

from .._core.batching import cast_floats, map_batch
from .._core.bayes_factor import compute_log_bayes_factor
from .._core.state import AbstractState, check_state, get_parameters
from .._host import get_float_dtype
from .._transforms.caching import jit


def compare_evidence(first: AbstractState, second: AbstractState) -> Float[Array, "*models"]:
    """Computes the log Bayes factor of two models of the same responses.

    It subtracts the states' sums before it multiplies them by the number of rows, so it keeps
    digits that a difference of two `log_evidence` values loses.

    Args:
        first: A posterior.
        second: A posterior with any number of coefficients. Batch axes broadcast.

    Returns:
        log p(y | first) − log p(y | second). Improper priors are compared by their
        `restricted_log_evidence`, if both have the same number of flat directions and the same
        improper a and b, as two from `g_prior` do. Otherwise the result is NaN, as it is if
        either state is not `ok` or their numbers of rows differ. If either is a `NormalWishart`,
        the result is for all responses together.

    Raises:
        TypeError: If an argument is not a state.
        ValueError: If the responses or the batch axes do not agree.
    """
    check_state("first", first)
    check_state("second", second)
    if first.response_shape != second.response_shape:
        raise ValueError(
            f"first has responses of shape {first.response_shape}, but second has "
            f"{second.response_shape}. Both must be fitted to the same y."
        )
    return _compare_evidence(first, second)


@jit
def _compare_evidence(first: AbstractState, second: AbstractState) -> Array:
    def compare_models(*models: AbstractState) -> Array:
        return compute_log_bayes_factor(*map(get_parameters, models))

    dtype = get_float_dtype(first.dtype, second.dtype)
    return map_batch(compare_models, cast_floats(first, dtype), cast_floats(second, dtype))
