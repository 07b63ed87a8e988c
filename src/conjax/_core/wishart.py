"""The normal-Wishart distribution, for responses with correlated noise."""

from jax import Array
from jaxtyping import Float

from .._transforms.caching import jit
from .._validation import Data
from .batching import check_type, check_x64_mode
from .noise_priors import WishartPrior
from .normal_gamma import NormalGamma
from .parameters import WishartParameters
from .priors import build_wishart_prior
from .state import AbstractState, map_models


class NormalWishart(AbstractState):
    """A prior or posterior for k responses, where each row of the noise is N(0, Σ).

    Σ is inverse Wishart(df, scale). Given Σ, the `(k, p)` coefficients are matrix normal, with
    the covariance Σ between responses and precision⁻¹ between columns. The noise precision τ of
    `sample`, `log_prob` and `map_estimate` is the matrix Σ⁻¹.

    The responses form one model, so `ok` and `log_evidence` have no axis for them. This builds one
    model; `jax.vmap` it for more.

    Args:
        mean: The mean of the coefficients, `(k, p)`.
        precision: Λ, as a scalar, a diagonal `(p,)` or a matrix `(p, p)`. It may be
            semidefinite, which leaves the prior flat in some directions.
        df: The degrees of freedom: any finite number. A proper prior needs more than k − 1.
        scale: A scalar, a diagonal `(k,)` or a matrix `(k, k)`. It may be semidefinite, but a
            proper prior needs it to be definite.

    Raises:
        TypeError: If an argument does not hold real numbers.
        ValueError: If a shape or a concrete value is invalid. An invalid traced value gives NaN.
    """

    __module__ = "conjax"

    def __init__(self, mean: Data, precision: Data, df: Data, scale: Data):
        self._statistics, self._metadata = build_wishart_prior(mean, precision, df, scale)

    @property
    def df(self) -> Float[Array, "*batch"]:
        """The degrees of freedom of Σ's inverse Wishart distribution."""
        check_x64_mode("state", self)
        return _compute_df(self)

    @property
    def scale(self) -> Float[Array, "*batch k k"]:
        """The scale matrix of Σ's inverse Wishart distribution."""
        return map_models(self, WishartParameters.compute_scale)

    @property
    def noise_covariance(self) -> Float[Array, "*batch k k"]:
        """The mean of Σ, scale/(df − k − 1). It is inf for df ≤ k + 1, and NaN for df ≤ k."""
        return map_models(self, WishartParameters.compute_noise_covariance)

    def _summarize(self) -> dict[str, Array]:
        return {"mean": self.mean, "df": self.df, "scale": self.scale}


@jit
def _compute_df(state: NormalWishart) -> Float[Array, "*batch"]:
    noise = state._metadata.noise
    assert isinstance(noise, WishartPrior)
    return noise.df.value + state._statistics.count


def check_independent_responses(name: str, state: object) -> None:
    """Raises unless `state` is a `NormalGamma`, for a function that takes `Statistics`."""
    if isinstance(state, NormalWishart):
        raise TypeError(
            f"{name} must be a NormalGamma, since Statistics do not keep the products between "
            "responses. Give a NormalWishart its rows with `update`, `scan` or `stream`."
        )
    check_type(name, state, NormalGamma)
