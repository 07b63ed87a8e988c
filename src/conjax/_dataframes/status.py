"""The status codes of coefficients and predictions."""

import enum
from typing import NamedTuple

import pandas as pd


class Status(enum.IntEnum):
    OK = 0
    NOT_ESTIMABLE = enum.auto()
    TOO_FEW_ROWS = enum.auto()
    PERFECT_FIT = enum.auto()
    OVERFLOW = enum.auto()
    UNDERFLOW = enum.auto()
    POOLING_DID_NOT_CONVERGE = enum.auto()
    MISSING_VALUE = enum.auto()
    INVALID_VALUE = enum.auto()
    UNKNOWN_LEVEL = enum.auto()
    UNKNOWN_GROUP = enum.auto()
    INCOMPLETE_WINDOW = enum.auto()


STATUS_LABELS = tuple(status.name.lower().replace("_", " ") for status in Status)


class InvalidRows(NamedTuple):
    """Rows that `fit` and `update` raise for, and that `predict` gives NaN for."""

    rows: pd.Index
    """Their positions in the frame."""
    status: Status
    message: str
    """The error for the first of them."""
