"""Encodes the evaluated factors of a formula as the columns of a design matrix."""

import math
import warnings
from collections import Counter
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from formulaic.errors import FormulaicError
from formulaic.materializers import PandasMaterializer
from formulaic.materializers.types import EvaluatedFactor, FactorValues
from formulaic.parser.types import Factor

from .expressions import Evaluation, Values
from .names import decode_aliases
from .times import TimeKind, convert_to_days, get_time_kind

MAX_TERM_COLUMNS = 200
LEVELS_HINT = "To allow for other levels, list them all in the formula: C(column, levels=[...])."

Kind = Literal["numerical", "boolean", "categorical"] | TimeKind


def infer_kind(label: str, evaluation: Evaluation) -> Kind:
    values = evaluation.values
    metadata = evaluation.metadata
    if metadata is not None and metadata.kind is Factor.Kind.CATEGORICAL:
        return "categorical"
    if time_kind := get_time_kind(values):
        return time_kind
    dtypes = list(values.dtypes) if isinstance(values, pd.DataFrame) else [values.dtype]
    if isinstance(values, pd.Series):
        if values.dtype.kind == "b":
            return "boolean"
        if values.dtype in ("object", "str", "category"):
            return "categorical"
    if invalid := [dtype for dtype in dtypes if dtype.kind not in "biuf"]:
        raise TypeError(
            f"{label!r} holds {invalid[0]} values. Make them real numbers, or take them as "
            f"categories with C({label})."
        )
    return "numerical"


class Design(NamedTuple):
    """The right side of a formula, with the encoding that its first data gave it."""

    spec: ModelSpec
    kinds: dict[str, Kind]
    """The kind of each factor, by its source code. It is empty before the first data."""

    @property
    def terms(self) -> tuple[str, ...]:
        return tuple(map(decode_aliases, self.spec.column_names))

    def find_unknown_levels(self, source: str, values: Values) -> pd.Index:
        """The rows in which the factor `source` has a level that the encoding lacks."""
        _, state = self.spec.encoder_state.get(source, (None, {}))
        if "categories" not in state:
            return values.index[:0]
        return values.index[~values.isin(state["categories"]).to_numpy()]

    def encode(
        self, factors: dict[str, Evaluation], row_count: int
    ) -> tuple["Design", list[np.ndarray]]:
        """The design, trained on `factors` if they are its first data; and its columns."""
        kinds = self.kinds or {
            source: infer_kind(decode_aliases(source), factor) for source, factor in factors.items()
        }
        wrapped = {
            source: _wrap_factor(factor, kinds[source]) for source, factor in factors.items()
        }
        is_training = self.spec.structure is None
        if is_training:
            _check_term_sizes(self.spec, wrapped, kinds)
        materializer = _Materializer(pd.DataFrame(index=pd.RangeIndex(row_count)))
        for source, values in wrapped.items():
            materializer.factor_cache[source] = EvaluatedFactor(Factor(source), values, set())
        # formulaic warns of a level that `levels=` does not list. The caller raises for it.
        with warnings.catch_warnings(action="ignore"):
            try:
                matrix = materializer.get_model_matrix(self.spec)
            except (FormulaicError, ValueError) as error:
                raise ValueError(decode_aliases(str(error))) from error
        design = Design(cast(ModelSpec, matrix.model_spec), kinds)
        if is_training:
            _check_columns(design)
        return design, [values.to_numpy(float) for _, values in matrix.items()]


def _wrap_factor(factor: Evaluation, kind: Kind) -> FactorValues:
    values = factor.values.reset_index(drop=True)
    if kind == "boolean":
        return FactorValues(
            values.to_numpy(float),
            kind="categorical",
            spans_intercept=True,
            encoder=_encode_boolean,
        )
    if kind == "categorical":
        values = _normalize_levels(cast(pd.Series, values))
    else:
        values = convert_to_days(values).astype(float)
        kind = "numerical"
    if factor.metadata is None or factor.metadata.kind is Factor.Kind.UNKNOWN:
        return FactorValues(values, kind=kind, spans_intercept=kind == "categorical")
    return FactorValues(values, metadata=factor.metadata)


def _encode_boolean(values: Any, reduced_rank: bool, *_: Any, **__: Any) -> FactorValues:
    """Indicators of False and True. Where the other terms span one, only that of True is left."""
    indicator = np.asarray(values)
    if reduced_rank:
        return FactorValues({True: indicator}, format="{name}")
    return FactorValues({False: 1 - indicator, True: indicator})


def _normalize_levels(values: pd.Series) -> pd.Series:
    """Removes unused levels, and labels whole numbers as integers."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        is_used = np.bincount(values.cat.codes, minlength=len(values.cat.categories)) > 0
        return values if is_used.all() else values.cat.remove_unused_categories()
    if values.dtype == float and np.all(values % 1 == 0):
        return values.astype(int)
    return values


def _check_term_sizes(
    spec: ModelSpec, factors: dict[str, FactorValues], kinds: dict[str, Kind]
) -> None:
    level_counts = {
        source: cast(pd.Series, values.__wrapped__).nunique()
        for source, values in factors.items()
        if kinds[source] == "categorical"
    }
    for term in spec.formula:
        size = math.prod(level_counts.get(factor.expr, 1) for factor in term.factors)
        if size > MAX_TERM_COLUMNS:
            raise ValueError(
                f"{decode_aliases(str(term))!r} has {size:,} levels, and a term may take at most "
                f"{MAX_TERM_COLUMNS} columns. If they name groups, pass them as `by`."
            )


def _check_columns(design: Design) -> None:
    """Raises if a term has no column, or a column that another one would overwrite."""
    for term, _, columns in design.spec.structure or []:
        if not columns:
            raise ValueError(
                f"{decode_aliases(str(term))!r} has a factor with only one level in the data, so "
                f"it adds no column. Remove it. {LEVELS_HINT}"
            )
    if duplicates := [name for name, count in Counter(design.terms).items() if count > 1]:
        raise ValueError(f"Two terms are named {duplicates[0]!r}. Rename the column of one.")


class _Materializer(PandasMaterializer):
    INTERFACE_EXPLICIT_OVERRIDES = False

    def _get_columns_for_term(
        self, factors: list[dict[str, Any]], spec: ModelSpec, scale: float = 1
    ) -> dict[str, Any]:
        if len(factors) == 1 and scale == 1:
            # formulaic would copy each column twice.
            return {name: np.asarray(values) for name, values in factors[0].items()}
        return super()._get_columns_for_term(factors, spec, scale)
