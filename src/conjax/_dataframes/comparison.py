"""Ranks fits by their leave-one-out densities."""

from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
from jaxtyping import Float

from . import frames
from .diagnostics import compute_loo
from .fitted import Fit, get_state
from .matching import read_fitted_rows
from .model import Rows


def rank_fits(fits: Any, data: Any) -> Any:
    """`conjax.compare_fits`, once its dependencies are known to be installed."""
    _check_fits(fits)
    frame = frames.as_frame(data)
    states = {name: get_state(fit) for name, fit in fits.items()}
    readings = {
        name: read_fitted_rows(state, frame, f"The fit {name!r}") for name, state in states.items()
    }
    (first_name, (first_rows, _)), *others = readings.items()
    for name, (rows, _) in others:
        _check_same_observations((first_name, name), first_rows, rows)

    densities = np.empty((len(fits), len(first_rows.positions)))
    for index, (name, (_, arranged)) in enumerate(readings.items()):
        densities[index, arranged.order] = compute_loo(states[name].estimate, arranged)
    is_defined = ~np.isnan(densities).any(axis=0)
    if np.count_nonzero(is_defined) < 2:
        name = list(fits)[np.isnan(densities).sum(axis=1).argmax()]
        raise ValueError(
            "Fewer than 2 rows have a leave-one-out density under every fit. The fit "
            f"{name!r} has too few rows in each group, or fits perfectly."
        )
    order, columns = _compare_densities(densities[:, is_defined])
    is_exact = np.array([state.estimate.population is None for state in states.values()])
    names = frames.build_label_column(frame, "name", fits, order).to_frame()
    numbers = nw.from_dict(columns | {"exact": is_exact[order]}, backend=frame.implementation)
    return nw.concat([nw.maybe_reset_index(names), numbers], how="horizontal").to_native()


def _check_fits(fits: Any) -> None:
    if not isinstance(fits, Mapping):
        raise TypeError(f"fits must be a dictionary {{name: Fit}}, but got {type(fits).__name__}.")
    if not fits:
        raise ValueError("fits must hold at least one Fit, but is empty.")
    for name, fit in fits.items():
        if not isinstance(name, str) or not isinstance(fit, Fit):
            raise TypeError(
                f"fits must map strings to fits, but maps {name!r} to a {type(fit).__name__}."
            )
        state = get_state(fit)
        if state.options.window is not None:
            raise ValueError(
                f"The fit {name!r} has a window, so a row belongs to many models and has no one "
                "leave-one-out density. Compare its predictions for later rows instead."
            )
        if not state.estimate.converged:
            raise ValueError(f"Pooling did not converge in the fit {name!r}. Leave it out.")


def _check_same_observations(names: tuple[str, str], first: Rows, second: Rows) -> None:
    subject = f"The fits {names[0]!r} and {names[1]!r}"
    if not np.array_equal(first.positions, second.positions):
        raise ValueError(
            f"{subject} use different rows: only one has row "
            f"{np.setxor1d(first.positions, second.positions)[0]}, counting from 0. Remove the "
            "rows with a missing value or a weight of 0 from the data, and fit again."
        )
    assert first.y is not None and second.y is not None
    if not np.array_equal(first.y, second.y):
        raise ValueError(f"{subject} have different responses, whose densities do not compare.")


def _compare_densities(
    densities: Float[np.ndarray, "fits n"],
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The fits from the best down, and their columns in that order."""
    fit_count, n = densities.shape
    totals = densities.sum(axis=1)
    order = np.argsort(-totals, kind="stable")
    differences = densities[order] - densities[order[0]]
    return order, {
        "loo": totals[order],
        "difference": differences.sum(axis=1),
        "standard_error": np.sqrt(n) * differences.std(axis=1, ddof=1),
        "n": np.full(fit_count, n),
    }
