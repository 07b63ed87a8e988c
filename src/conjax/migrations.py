"""Reads pickles that earlier releases wrote."""

import os
import pickle
import sys
from collections.abc import Callable
from types import ModuleType
from typing import IO, Any, Self

import numpy as np

from ._core.metadata import PriorMetadata
from ._core.noise_priors import GammaPrior
from ._core.normal_gamma import NormalGamma, assemble_state
from ._core.statistics import Statistics
from ._core.storage import infer_flat_count
from ._layers.equinox import BayesianLinear
from ._linalg import Compensated, Factor
from ._online.streams import StreamError
from ._serialization.files import check_stored_dtype
from ._tuning.results import TunedParams, TunedPrior

__all__ = ["load_pickle"]


class _Tuple(tuple):
    """Stands in for a named tuple that no longer exists."""

    def __new__(cls, *fields: Any) -> Self:
        return super().__new__(cls, fields)


def _convert_batch(cls: type, fields: dict[str, Any], dtypes: list[np.dtype]) -> Any:
    """A state or statistics from its old `fields`. `dtypes` are those of its JAX arrays."""
    if cls is NormalGamma:
        a, b, log_determinant, is_flat, is_proper, a_error, b_error, checksums = fields["_origin"]
        flat_count = infer_flat_count(is_flat, b)
        noise = GammaPrior(Compensated(a, a_error), Compensated(b, b_error))
        metadata = PriorMetadata(noise, log_determinant, is_flat, flat_count, is_proper, checksums)
        return assemble_state(fields["_statistics"], metadata)
    if dtypes:
        # JAX has already rounded its own arrays if x64 is off.
        check_stored_dtype("The pickle", dtypes[0], fields["_count"].dtype)
    root, projection, residual = map(Compensated, *fields["_factor"])
    count, log_scale = (
        Compensated(fields[name][..., 0], fields[name][..., 1]) for name in ("_count", "_log_scale")
    )
    zeros = projection.value.__array_namespace__().zeros_like(projection.value)
    return Statistics(
        Factor(root, projection, residual, zeros), count, log_scale, fields["_removed"]
    )


_OLD_PATHS = {
    "conjax._core.batches": {"_unpickle": _convert_batch},
    "conjax._core.prior": {"Origin": _Tuple},
    "conjax._core.state": {"NormalGamma": NormalGamma},
    "conjax._linalg.bases": {"Factor": _Tuple},
    "conjax._linalg.kernels.operands": {"Triangle": _Tuple},
    "conjax._scale.streams": {"StreamError": StreamError},
    "conjax._tuning.layer": {"BayesianLinear": BayesianLinear},
    "conjax._tuning.optimum": {"TunedParams": TunedParams, "TunedPrior": TunedPrior},
}
"""The current object for each name that earlier pickles import from where it no longer is."""


def load_pickle(path: str | os.PathLike, load: Callable[[IO[bytes]], Any] = pickle.load) -> Any:
    """Loads a pickle of states, statistics, tuning results, layers or estimators from any release.

    As with any pickle, loading can run arbitrary code, so the file must be one that you trust.

    Args:
        path: The file.
        load: The function that reads it, such as `joblib.load` for a file from `joblib.dump`.

    Returns:
        The pickled object. Once it is pickled again, `pickle.load` reads it.

    Raises:
        OSError: If the file cannot be opened.
        ValueError: If an earlier release's pickle holds JAX arrays in float64 while x64 is off.
    """
    for name, members in _OLD_PATHS.items():
        vars(sys.modules.setdefault(name, ModuleType(name))).update(members)
    with open(path, "rb") as file:
        return load(file)
