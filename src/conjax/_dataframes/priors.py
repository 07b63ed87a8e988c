"""Checks the `prior` of `fit`, and reads one that is given by term name."""

import math
import numbers
import reprlib
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from .._core.normal_gamma import NormalGamma
from .._padding import copy_to_host
from .terms import find_term

NamedPrior = dict[str, tuple[float, float]]
Prior = NormalGamma | Literal["flat", "pooled"] | NamedPrior


def check_prior_form(prior: Any) -> Prior:
    """A copy of `prior` on the host. This needs no terms, so it can precede reading the data."""
    if isinstance(prior, NormalGamma):
        return copy_to_host(prior)
    if isinstance(prior, Mapping):
        return {name: _check_moments(name, value) for name, value in prior.items()} or "flat"
    if prior is None or (isinstance(prior, str) and prior in ("flat", "pooled")):
        return "pooled" if prior == "pooled" else "flat"
    raise ValueError(
        "prior must be 'flat', 'pooled', a dictionary {term: (mean, std)} or a NormalGamma, but "
        f"got {reprlib.repr(prior)}."
    )


def _check_moments(name: Any, moments: Any) -> tuple[float, float]:
    match moments.tolist() if hasattr(moments, "tolist") else moments:
        case [numbers.Real() as mean, numbers.Real() as std]:
            if math.isfinite(mean) and float(std) > 0:
                return float(mean), float(std)
    raise ValueError(
        f"The prior of {name!r} must be (mean, std), with a finite mean and a std above 0, but "
        f"got {reprlib.repr(moments)}."
    )


def check_prior_terms(prior: Prior, terms: tuple[str, ...]) -> None:
    if isinstance(prior, dict):
        align_named_prior(prior, terms)
    elif isinstance(prior, NormalGamma) and (
        prior.batch_shape + prior.response_shape or prior.num_coefficients != len(terms)
    ):
        raise ValueError(
            f"prior must be one model with a coefficient for each of {terms}, but got "
            f"{prior.num_coefficients} coefficients, batch shape {prior.batch_shape} and "
            f"response shape {prior.response_shape}."
        )


def align_named_prior(
    prior: NamedPrior, terms: tuple[str, ...]
) -> tuple[Float[np.ndarray, " p"], Float[np.ndarray, " p"]]:
    """The mean and the standard deviation of each term. A flat one has 0 and inf."""
    indices = [find_term(name, terms, "prior") for name in prior]
    if len(set(indices)) < len(indices):
        raise ValueError(f"prior must name each term once, but got {list(prior)}.")
    means = np.zeros(len(terms))
    stds = np.full(len(terms), np.inf)
    means[indices], stds[indices] = zip(*prior.values(), strict=True)
    return means, stds


def describe_prior(prior: Prior) -> str:
    if isinstance(prior, dict):
        moments = (f"{name} {mean:g} ± {std:g}" for name, (mean, std) in prior.items())
        return f"Prior ({', '.join(moments)})"
    return "Given prior" if isinstance(prior, NormalGamma) else f"{prior.capitalize()} prior"
