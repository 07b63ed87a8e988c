"""Regressions on data frames. Importing this loads none of their dependencies."""

import datetime
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from .._core.normal_gamma import NormalGamma
from .._extras import import_extra

if TYPE_CHECKING:
    from .fitted import Fit


def _import_dependencies() -> None:
    for dependency in ("formulaic", "narwhals"):
        import_extra(dependency, "tables")


def load_fit() -> "type[Fit]":
    """Imports the class `Fit`, or raises with the command that installs its dependencies."""
    _import_dependencies()
    from .fitted import Fit

    return Fit


def fit(
    formula: str,
    data: Any,
    *,
    by: str | list[str] | None = None,
    weights: str | None = None,
    prior: Literal["flat", "pooled"]
    | Mapping[str, tuple[float, float]]
    | NormalGamma
    | None = "flat",
    window: int | str | datetime.timedelta | None = None,
    noise: Literal["independent", "ar1"] = "independent",
    order_by: str | None = None,
) -> "Fit":
    """Fits one regression, or one per group, to a pandas, polars or PyArrow table, in float64.

    Args:
        formula: Such as `"score ~ age + gender"`. Put backticks around a name with spaces.
        data: The frame. Rows that lack a value which the fit needs are dropped.
        by: The column or columns whose values name the groups.
        weights: The column of noise precisions. A weight of 0 leaves its row out.
        prior: `"flat"` or None, whose means and intervals are those of OLS; `"pooled"` to learn
            one prior from all groups; `{term: (mean, std)}` in the coefficients' own units, with
            the other terms flat; or a `NormalGamma` over the formula's terms.
        window: For a fit at each time of each group, the number of rows that end there, or a
            duration such as `"90d"`.
        noise: `"ar1"` for autoregressive noise, with a coefficient estimated for each group.
        order_by: The column of dates, durations or numbers that `window` and `"ar1"` need.

    Returns:
        The fit. A group that cannot be estimated does not raise: `Fit.summary` gives its `status`.

    Raises:
        ModuleNotFoundError: If the `tables` extra is not installed.
        TypeError: If `data` is not an eager frame, `by`, `weights` or `order_by` is not a column
            name, or a column has an unusable type, such as numbers stored as text.
        ValueError: If the formula is invalid or names an absent column, a value is infinite, a
            weight is negative, no row is complete, `prior` does not suit the terms or groups, the
            options conflict, or rows that must be in order have the same time.
    """
    _import_dependencies()
    from .fitted import fit_formula
    from .options import parse_options

    return fit_formula(formula, data, parse_options(by, weights, prior, window, order_by, noise))


def compare_fits(fits: "Mapping[str, Fit]", data: Any) -> Any:
    """Ranks fits of one response by how well each predicts a row from all the other rows.

    The leave-one-out densities are exact for each fit's prior and AR coefficient. Those of a pooled
    fit are approximate. A row whose density is undefined under one fit is left out for all.

    Args:
        fits: The fits, by name. They may differ in their terms, groups, weights, prior and noise.
        data: The frame that they were all fitted to, with its rows in any order.

    Returns:
        A frame of the data's library, with the best fit first: `name`; `loo`, the sum of the log
        densities; its `difference` from the best; the `standard_error` of that difference; `n`,
        the number of rows that were compared; and `exact`, which is False for a pooled fit.

    Raises:
        ModuleNotFoundError: If the `tables` extra is not installed.
        TypeError: If `fits` is not a dictionary of fits, or `data` is not an eager frame.
        ValueError: If the fits have different responses or rows, one was not fitted to `data`, or
            one has a window or did not converge.
    """
    _import_dependencies()
    from .comparison import rank_fits

    return rank_fits(fits, data)
