"""What a fit reads from a frame: its formula, groups and weights."""

import copy
import dataclasses
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd
from formulaic import ModelSpec
from formulaic.materializers import NAAction
from jaxtyping import Float, Int

from .._groups.rows import GroupedRows
from . import frames
from .columns import check_numeric_text, convert_column, is_plain_text, read_column
from .design import Design, infer_kind
from .expressions import Columns, Evaluation, find_incomplete_rows, select_rows
from .factors import CheckedFactor, check_levels, evaluate_factor
from .formulas import Expression, parse_formula, preserve_integer_text
from .frames import Frame
from .keys import factorize_keys
from .status import InvalidRows, Status
from .times import convert_to_days


class Rows(NamedTuple):
    """The usable rows of a frame, as numbers."""

    positions: Int[np.ndarray, " n"]
    """Their positions in the frame."""
    X: list[Float[np.ndarray, " n"]]
    y: Float[np.ndarray, " n"] | None
    weights: Float[np.ndarray, " n"] | None
    groups: Int[np.ndarray, " n"]
    keys: Frame | None
    status: Int[np.ndarray, " frame_rows"]
    """A `Status` for each row of the frame."""

    @property
    def missing_count(self) -> int:
        return int(np.count_nonzero(self.status == Status.MISSING_VALUE))

    def assign_groups(self, groups: Int[np.ndarray, " n"]) -> GroupedRows:
        assert self.y is not None
        return GroupedRows(self.X, self.y, self.weights, groups)


@dataclasses.dataclass(frozen=True)
class Model:
    """A parsed formula. Its first data train it, and it then encodes all later data alike."""

    formula: str
    response: Expression | None
    """None for predictions."""
    factors: list[Expression]
    design: Design
    key_columns: list[str]
    weights: str | None
    dtypes: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The dtype of each column in the first data."""
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The whole-column values that code has computed from the first data."""
    non_elementwise_label: str | None = None
    """An expression whose value in a row may depend on other rows, such as `x.rank()`."""
    is_lenient: bool = False
    """Whether an invalid row gets a status instead of raising, and a row of weight 0 is read."""

    @staticmethod
    def parse(formula: str, frame: Frame, key_columns: list[str], weights: str | None) -> "Model":
        option_columns = key_columns if weights is None else [*key_columns, weights]
        response, factors, terms = parse_formula(formula, frame.columns, option_columns)
        names = [name for expression in (*factors, response) for name in expression.column_names]
        sources = frames.select_columns(frame, names)
        integer_columns = [name for name, source in sources.items() if source.dtype.is_integer()]
        response, *factors = (
            preserve_integer_text(expression, integer_columns)
            for expression in (response, *factors)
        )
        design = Design(ModelSpec(terms, na_action=NAAction.IGNORE), {})
        return Model(formula, response, factors, design, key_columns, weights)

    @property
    def _expressions(self) -> list[Expression]:
        return self.factors if self.response is None else [*self.factors, self.response]

    @property
    def _is_trained(self) -> bool:
        return self.design.spec.structure is not None

    def read(self, frame: Frame) -> tuple["Model", Rows]:
        """The model, trained on `frame` if that is its first data; and the rows of `frame`."""
        self._check_reusable()
        names = [name for expression in self._expressions for name in expression.column_names]
        names += [] if self.weights is None else [self.weights]
        sources = frames.select_columns(frame, names + self.key_columns)
        columns, invalid_rows = self._read_columns({name: sources[name] for name in names})
        groups = np.zeros(len(frame), int)
        keys = None
        if self.key_columns:
            key_values = nw.from_dict({name: sources[name] for name in self.key_columns})
            groups, keys = factorize_keys(key_values)
        status = np.where(groups < 0, Status.MISSING_VALUE, Status.OK).astype(np.int8)
        rows, factors, state = self._evaluate_complete_rows(columns, status)

        if not self._is_trained:
            self._check_first_data(sources, columns, factors)
        invalid_rows += _check_weights(self.weights, columns, rows)
        invalid_rows += [invalid for factor in factors for invalid in factor.invalid_rows]
        evaluations = [factor.evaluation for factor in factors]
        invalid_rows += self._check_levels(evaluations, self.design)
        rows = self._remove_invalid_rows(rows, invalid_rows, status)
        evaluations = [
            evaluation._replace(values=select_rows(evaluation.values, rows))
            for evaluation in evaluations
        ]

        model = self
        X = [np.zeros(0)] * len(self.design.terms if self._is_trained else ())
        if len(rows):
            pairs = zip(self.factors, evaluations, strict=False)
            by_source = {factor.source: evaluation for factor, evaluation in pairs}
            design, X = self.design.encode(by_source, len(rows))
            if not self._is_trained:
                # Only now are the levels of `C(x, levels=[...])` known.
                self._remove_invalid_rows(rows, self._check_levels(evaluations, design), status)
                model = self._train(design, columns, state, evaluations)
        y = None if self.response is None else _read_response(self.response, evaluations[-1])
        weights = None
        if self.weights is not None:
            weights = select_rows(columns[self.weights], rows).to_numpy(float)
        positions = rows.to_numpy()
        return model, Rows(positions, X, y, weights, groups[positions], keys, status)

    def _check_reusable(self) -> None:
        label = self.non_elementwise_label
        is_response = all(label != factor.label for factor in self.factors)
        if label is not None and not (is_response and self.response is None):
            raise ValueError(
                f"{label!r} is not known to be elementwise. If it depends on other rows than its "
                "own, it would mean something else on new data. Add it to the data as a column."
            )

    def _read_columns(self, sources: dict[str, nw.Series]) -> tuple[Columns, list[InvalidRows]]:
        code = [expression for expression in self._expressions if not expression.is_column]
        columns_in_code = {name for expression in code for name in expression.column_names}
        columns = {}
        invalid_rows = []
        for name, source in sources.items():
            columns[name] = read_column(source, name in columns_in_code)
            if name in self.dtypes and self.dtypes[name].kind == "f":
                check_numeric_text(name, columns[name], "Convert it to numbers, as in the fit.")
            if name in self.dtypes and name in columns_in_code:
                columns[name], invalid = convert_column(name, columns[name], self.dtypes[name])
                invalid_rows += invalid
        return columns, invalid_rows

    def _evaluate_complete_rows(
        self, columns: Columns, status: Int[np.ndarray, " frame_rows"]
    ) -> tuple[pd.Index, list[CheckedFactor], dict[str, Any]]:
        """Marks rows that lack a value in `status`, and evaluates each expression on the others.

        Rows that are dropped or have weight 0 must not add a level or move a centre. So the
        evaluation repeats until it finds no more of them.
        """
        rows = pd.RangeIndex(len(status))
        required = [
            expression.column_names[0] for expression in self._expressions if expression.is_column
        ]
        required += [] if self.weights is None else [self.weights]
        missing = [find_incomplete_rows(columns, required, rows)]
        has_weight = True
        if self.weights is not None and not self.is_lenient:
            has_weight = (columns[self.weights] != 0).to_numpy(bool, na_value=True)
        while True:
            for missing_rows in missing:
                status[missing_rows] = Status.MISSING_VALUE
            is_used = (status == Status.OK) & has_weight
            rows = rows if is_used.all() else pd.Index(np.flatnonzero(is_used))
            if rows.empty and not self._is_trained:
                empty = [name for name, values in columns.items() if values.isna().all()]
                cause = f": column {empty[0]!r} has no values" if empty and len(status) else ""
                condition = "" if self.weights is None else " with a nonzero weight"
                raise ValueError(
                    f"The data have {len(status):,} rows, but no complete one{condition}{cause}."
                )
            state = copy.deepcopy(self.state)
            factors = [
                evaluate_factor(expression, columns, rows, state)
                for expression in self._expressions
            ]
            missing = [factor.missing_rows for factor in factors if len(factor.missing_rows)]
            if not missing:
                return rows, factors, state

    def _check_first_data(
        self, sources: dict[str, nw.Series], columns: Columns, factors: list[CheckedFactor]
    ) -> None:
        """Raises if text that holds numbers would be taken as categories without `C`."""
        for expression, factor in zip(self._expressions, factors, strict=True):
            evaluation = factor.evaluation
            if evaluation.metadata or infer_kind(expression.label, evaluation) != "categorical":
                continue
            advice = "Convert it to numbers"
            if expression is not self.response:
                advice += f", or ask for categories with C({expression.label})"
            for name in expression.column_names:
                if is_plain_text(sources[name]):
                    check_numeric_text(name, columns[name], f"{advice}.")

    def _check_levels(self, evaluations: list[Evaluation], design: Design) -> list[InvalidRows]:
        pairs = zip(self.factors, evaluations, strict=False)
        return [invalid for pair in pairs for invalid in check_levels(*pair, design)]

    def _remove_invalid_rows(
        self,
        rows: pd.Index,
        invalid_rows: list[InvalidRows],
        status: Int[np.ndarray, " frame_rows"],
    ) -> pd.Index:
        if not invalid_rows:
            return rows
        if not self.is_lenient:
            raise ValueError(invalid_rows[0].message)
        for invalid in reversed(invalid_rows):
            status[invalid.rows] = invalid.status
        return rows[status[rows] == Status.OK]

    def _train(
        self, design: Design, columns: Columns, state: dict[str, Any], evaluations: list[Evaluation]
    ) -> "Model":
        pairs = zip(self._expressions, evaluations, strict=True)
        labels = (
            expression.label for expression, evaluation in pairs if evaluation.reads_other_rows
        )
        return dataclasses.replace(
            self,
            design=design,
            dtypes={name: values.dtype for name, values in columns.items()},
            state=state,
            non_elementwise_label=next(labels, None),
        )


def _check_weights(name: str | None, columns: Columns, rows: pd.Index) -> list[InvalidRows]:
    if name is None or rows.empty:
        return []
    if columns[name].dtype.kind not in "bf":
        raise TypeError(
            f"The weights in column {name!r} must be numbers, but got {columns[name].dtype}."
        )
    weights = select_rows(columns[name], rows).to_numpy(float)
    invalid = rows[(weights < 0) | (weights == np.inf)]
    if invalid.empty:
        return []
    message = (
        f"The weights in column {name!r} must be at least 0 and finite, but row {invalid[0]}, "
        f"counting from 0, has {columns[name].iloc[invalid[0]]}."
    )
    return [InvalidRows(invalid, Status.INVALID_VALUE, message)]


def _read_response(response: Expression, evaluation: Evaluation) -> Float[np.ndarray, " n"]:
    values = evaluation.values
    if len(values) and infer_kind(response.label, evaluation) == "categorical":
        raise TypeError(
            f"The response {response.label!r} holds text or categories, such as "
            f"{values.iloc[0]!r}. Convert it to numbers."
        )
    if values.size != len(values):
        raise ValueError(
            f"The formula must have one response, but {response.label!r} has "
            f"{values.shape[-1]} columns."
        )
    return convert_to_days(values).to_numpy(float).reshape(-1)
