"""The noise precision P: its protocol and its forms."""

from .autoregressive import AR, from_partial_autocorrelations, to_partial_autocorrelations
from .conditioning import PrecisionRoot, condition_on_past
from .dense import Covariance, DensePrecision
from .forms import Precision, as_precision, as_weights, is_built_in, stack_precisions
from .protocol import AbstractPrecision
from .weights import Weights
from .whitening import WhitenedRows, condition_on_other_rows, find_observed_rows, whiten_rows

__all__ = [
    "AR",
    "AbstractPrecision",
    "Covariance",
    "DensePrecision",
    "Precision",
    "PrecisionRoot",
    "Weights",
    "WhitenedRows",
    "as_precision",
    "as_weights",
    "condition_on_other_rows",
    "condition_on_past",
    "find_observed_rows",
    "from_partial_autocorrelations",
    "is_built_in",
    "stack_precisions",
    "to_partial_autocorrelations",
    "whiten_rows",
]
