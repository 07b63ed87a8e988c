"""Regressions fitted to a frame."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import narwhals as nw

from .. import _padding
from .._core.normal_gamma import NormalGamma
from .._extras import import_extra
from .._groups.rows import concatenate_rows
from . import frames, matching, tables
from .display import build_preview
from .estimation import select_models
from .fitting import estimate_models, update_models
from .model import Model
from .options import Options
from .priors import check_prior_terms
from .sample import Sample
from .state import FitState, deserialize_state, serialize_state
from .terms import parse_contrasts
from .timeline import check_order_column

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUMMARY_COLUMNS = ("term", "mean", "std", "lower", "upper", "prob_positive", "n", "status")

type _Contrast = str | Mapping[str, float]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """What `fit` returns. It is immutable, and pickles through a versioned state."""

    __module__ = "conjax"

    _state: FitState

    def __getstate__(self) -> dict[str, Any]:
        return serialize_state(self._state)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        object.__setattr__(self, "_state", deserialize_state(stored))

    def update(self, data: Any) -> "Fit":
        """Adds rows, which may belong to new groups.

        Levels and scalings such as `center(x)` stay those of the first fit. A fit with
        `order_by` is computed again from all its rows, so these may come from any time.

        Args:
            data: A frame with every column that the fit reads. With `by` or `order_by`, it must
                come from the same library as the first frame.

        Returns:
            A new fit to the earlier rows and these. This fit is unchanged.

        Raises:
            TypeError: If `data` is not such a frame, or a column's type conflicts with the fit.
            ValueError: If a column is absent, a row has an invalid value or an unknown level, or
                the formula is not elementwise.
        """
        model, options, _, sample, estimate = self._state
        _, rows = model.read(frames.as_frame(data))
        is_ordered = options.order_by is not None
        sample, added, old_indices = sample.add_rows(rows, keeps_all=is_ordered)
        if is_ordered and sample.blocks is not None:
            all_rows = concatenate_rows(sample.blocks)
            estimate = estimate_models(all_rows, sample.keys, options, self.terms)
        else:
            estimate = update_models(estimate, old_indices, added, sample.keys, options, self.terms)
        return Fit(self._state._replace(sample=sample, estimate=estimate))

    @property
    def dropped(self) -> int:
        """The number of rows that were dropped for a missing value."""
        return self._state.sample.dropped_count

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of the coefficients, in order."""
        return self._state.model.design.terms

    @property
    def groups(self) -> Any:
        """The `by` columns with a row for each group, in sorted order. None without `by`.

        With `window`, it has a row for each window, and the `order_by` column has its last time.
        """
        keys = self._state.estimate.keys
        return None if keys is None else keys.clone().to_native()

    @property
    def prior(self) -> NormalGamma:
        """The prior in JAX's default float dtype. If pooled, the distribution of a new group.

        A prior by name depends on each group's noise, so it is a batch like `posterior`.
        """
        return self._export_state(self._state.estimate.prior)

    @property
    def posterior(self) -> NormalGamma:
        """The posterior in JAX's default float dtype. With `groups`, a batch in their order."""
        return self._export_state(self._state.estimate.posterior)

    def _export_state(self, state: NormalGamma) -> NormalGamma:
        keys = self._state.estimate.keys
        if state.batch_shape:
            state = select_models(state, 0 if keys is None else slice(len(keys)))
        return _padding.move_to_current_mode(state)

    def summary(self, level: float = 0.95) -> Any:
        """Tabulates the marginal posterior of each coefficient.

        Args:
            level: The probability of each central interval, between 0 and 1.

        Returns:
            A frame of the data's library, with a row for each group and term. After the columns
            of `groups` come `term`; the posterior `mean` and `std`; the interval's `lower`
            and `upper`; `prob_positive`; the group's row count `n`; and the term's `status`.

        Raises:
            ValueError: If `level` is not one number between 0 and 1.
        """
        return tables.tabulate_coefficients(self._state, level).to_frame(self._state.template)

    def compute_contrast(
        self, contrast: _Contrast | Sequence[_Contrast], level: float = 0.95
    ) -> Any:
        """Tabulates the marginal posterior of a linear combination of the coefficients.

        Args:
            contrast: An expression in the names of `terms`, such as `"2 * a - b"` or `"a - 1"`; a
                dictionary of weights, such as `{"a": 2, "b": -1}`; or a list of those.
            level: The probability of each central interval, between 0 and 1.

        Returns:
            A frame like that of `summary`, with each contrast in place of a term. A contrast may
            be estimable in a group where its terms are not.

        Raises:
            TypeError: If `contrast` has any other type.
            ValueError: If it is not linear or names an unknown term, or `level` is invalid.
        """
        contrasts = parse_contrasts(contrast, self.terms)
        table = tables.tabulate_coefficients(self._state, level, contrasts)
        return table.to_frame(self._state.template)

    def summarize_groups(self) -> Any:
        """Tabulates how well each group is fitted.

        Returns:
            A frame of the data's library, with a row for each group. After the columns of `groups`
            come the row count `n`; the noise scale `sigma`; `r_squared`; the AR coefficient `phi`,
            if there is one; `loo`, the sum of the rows' leave-one-out log densities, unless the fit
            has a window; and `status`.

        Raises:
            ValueError: If a column of `groups` has one of those names.
        """
        return tables.tabulate_groups(self._state)

    def summarize_population(self, level: float = 0.95) -> Any:
        """Tabulates the population from which the groups of a pooled fit come.

        Args:
            level: The probability of each central interval, between 0 and 1.

        Returns:
            A frame with a row for each `term`: the posterior `mean`, `std`, `lower` and `upper` of
            the population's mean; `between_std`, the posterior median of the standard deviation
            between groups; and `status`.

        Raises:
            ValueError: If the fit is not pooled, or `level` is invalid.
        """
        return tables.tabulate_population(self._state, level)

    def predict(self, data: Any, level: float = 0.95, *, noise: bool = True) -> Any:
        """Predicts the response in each row of a frame.

        A new group is predicted from the prior, unless that is improper. With `window`, a row is
        predicted from the last window of its group that ends no later than the row's time.

        Args:
            data: A frame with the predictors and the columns of `groups`, and with the weights if
                `noise` is true.
            level: The probability of each central interval, between 0 and 1.
            noise: Whether to describe a new observation. If False, its expected value.

        Returns:
            A frame of `mean`, `std`, `lower`, `upper` and `status`, with the rows of `data`. A row
            that cannot be predicted gets NaN, and `status` names the cause.

        Raises:
            TypeError: If `data` is not an eager frame, or a column's type conflicts with the fit.
            ValueError: If a column is absent, `level` is invalid, a predictor is not elementwise,
                or pooling did not converge.
        """
        frame = frames.as_frame(data)
        weights = self._state.model.weights if noise else None
        if weights is not None and weights not in frame.columns + frames.get_index_names(frame):
            raise ValueError(
                f"The noise needs the weights {weights!r}. Add them, or pass noise=False."
            )
        return matching.predict_frame(self._state, frame, level, noise)

    def compute_residuals(self, data: Any) -> Any:
        """Computes the fitted value and the residual in each row of a frame.

        Args:
            data: A frame with every column that the fit reads.

        Returns:
            A frame of `fitted`, `residual`, `standardized`, `leverage` and `status`, with the rows
            of `data`. `standardized` is the residual over its own standard deviation, for a row
            that the fit has seen; with AR noise, that of the innovation. A row that cannot be
            evaluated gets NaN.

        Raises:
            TypeError: If `data` is not an eager frame, or a column's type conflicts with the fit.
            ValueError: If a column is absent, pooling did not converge, or the formula is not
                elementwise and `data` has other rows than the fit.
        """
        return matching.compute_frame_residuals(self._state, frames.as_frame(data))

    def plot(self, level: float = 0.95, *, terms: str | Sequence[str] | None = None) -> "Figure":
        """Plots the coefficients with their intervals, each term on its own axis.

        A pooled fit also shows the population's mean. A fit with `window` is drawn against time.

        Args:
            level: The probability of each central interval, between 0 and 1.
            terms: The term or terms to show. By default, all of them.

        Returns:
            A matplotlib figure.

        Raises:
            ModuleNotFoundError: If matplotlib is not installed.
            ValueError: If `level` is invalid, a name is not in `Fit.terms`, or there are more than
                24 terms with `groups`, or 240 without.
        """
        import_extra("matplotlib", "tables")
        from .plots import plot_coefficients

        return plot_coefficients(self._state, level, terms)

    def plot_residuals(self, data: Any) -> "Figure":
        """Plots the standardized residuals of all groups, to check the model's assumptions.

        Args:
            data: A frame as for `compute_residuals`.

        Returns:
            A matplotlib figure with the residuals against the fitted values, normal quantiles,
            the leverage, and the order of the rows or their `order_by`.

        Raises:
            ModuleNotFoundError: If matplotlib is not installed.
            TypeError: As for `compute_residuals`.
            ValueError: As for `compute_residuals`, or if no row has a standardized residual.
        """
        import_extra("matplotlib", "tables")
        from .residual_plots import plot_residuals

        return plot_residuals(self._state, frames.as_frame(data))

    def __repr__(self) -> str:
        return build_preview(self._state).to_text()

    def _repr_html_(self) -> str:
        return build_preview(self._state).to_html()


def get_state(fit: Fit) -> FitState:
    return fit._state  # noqa: SLF001


def fit_formula(formula: str, data: Any, options: Options) -> Fit:
    """`conjax.fit`, once its dependencies are known to be installed."""
    frame = frames.as_frame(data)
    model = Model.parse(formula, frame, options.key_columns, options.weights)
    names = options.by if options.window is None else options.key_columns
    if reserved := [name for name in names if name in _SUMMARY_COLUMNS]:
        raise ValueError(f"Rename the column {reserved[0]!r}: the summary has one of that name.")
    if options.order_by is not None:
        (times,) = frames.select_columns(frame, [options.order_by]).values()
        check_order_column(times, options.window)
    model, rows = model.read(frame)
    terms = model.design.terms
    check_prior_terms(options.prior, terms)
    estimate = estimate_models(rows.assign_groups(rows.groups), rows.keys, options, terms)
    template = nw.from_dict({}, backend=frame.implementation)
    return Fit(FitState(model, options, template, Sample.from_rows(rows, terms), estimate))
