"""Lets `jax.export` serialise a function that takes or returns conjax's pytrees."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from .. import _linalg as la
from .._core.metadata import PriorMetadata
from .._core.noise_priors import GammaPrior, KnownVariance, WishartPrior
from .._core.normal_gamma import NormalGamma
from .._core.statistics import Statistics
from .._core.wishart import NormalWishart
from .._inference.distributions import InverseGamma, PointMass, StudentT
from .._inference.joint import JointPrediction, NewRows
from .._noise import AR, Covariance, PrecisionRoot
from .._transforms.tracing import create_module
from .._tuning.results import TunedParams, TunedPrior


def _register_node(cls: type, build: Callable[..., Any]) -> None:
    """For a pytree without static fields, whose children are all that there is to store."""
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"conjax.{cls.__name__}",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: None,
        from_children=lambda aux_data, children: build(*children),
    )


def _register_module(cls: type[eqx.Module]) -> None:
    names = [field.name for field in dataclasses.fields(cls)]
    _register_node(cls, lambda *values: create_module(cls, **dict(zip(names, values, strict=True))))


def register_serializations() -> None:
    states = NormalGamma, NormalWishart, Statistics
    for module in (*states, StudentT, InverseGamma, PointMass, JointPrediction, AR, Covariance):
        _register_module(module)
    noise_priors = GammaPrior, KnownVariance, WishartPrior
    state_fields = la.Factor, la.Compensated, PriorMetadata, *noise_priors
    for cls in (*state_fields, NewRows, PrecisionRoot):
        jax.export.register_namedtuple_serialization(cls, serialized_name=f"conjax.{cls.__name__}")
    for result in (TunedParams, TunedPrior):
        _register_node(result, result.from_children)
