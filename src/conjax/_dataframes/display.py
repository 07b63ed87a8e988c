"""A fit as text and as HTML."""

import html
import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from .frames import Frame
from .marginals import Summary
from .names import decode_aliases
from .priors import describe_prior
from .state import FitState
from .status import STATUS_LABELS, Status
from .tables import Table, measure_groups, tabulate_coefficients
from .timeline import Timeline
from .times import TIME_UNITS

_MAX_PREVIEW_ROWS = 24
_GROUP_HEADINGS = {"sigma": "σ", "r_squared": "R²", "phi": "φ"}
_FIGURE_SPACE = "\u2007"
"""It is as wide as a digit, and HTML does not collapse it."""


class _Column(NamedTuple):
    heading: str
    cells: list[str]
    is_numeric: bool


class Preview(NamedTuple):
    """The coefficients of a few groups, between a header and a footer."""

    header: list[str]
    columns: list[_Column]
    footer: str

    def to_text(self) -> str:
        padded = []
        for heading, cells, is_numeric in self.columns:
            width = max(map(len, [heading, *cells]))
            justify = str.rjust if is_numeric else str.ljust
            padded.append([justify(cell, width) for cell in (heading, *cells)])
        rows = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
        return "\n".join([*self.header, "", *rows, self.footer]).rstrip()

    def to_html(self) -> str:
        def format_cell(tag: str, text: str, is_numeric: bool) -> str:
            text = text.replace(" ", _FIGURE_SPACE) if is_numeric else text
            style = "right; font-family: monospace" if is_numeric else "left"
            return f'<{tag} style="text-align: {style}">{html.escape(text)}</{tag}>'

        columns = [
            [format_cell("th", heading, is_numeric)]
            + [format_cell("td", cell, is_numeric) for cell in cells]
            for heading, cells, is_numeric in self.columns
        ]
        head, *body = (f"<tr>{''.join(cells)}</tr>" for cells in zip(*columns, strict=True))
        # The classes keep notebooks from reading dollar signs as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p>{'<br>'.join(map(html.escape, self.header))}</p>"
            f"<table><thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"
            f"<p>{self.footer}</p></div>"
        )


def build_preview(state: FitState) -> Preview:
    table = tabulate_coefficients(state, 0.95)
    measures, status = measure_groups(state)
    noun = "groups" if state.options.window is None else "windows"
    groups = np.arange(len(status))
    if state.options.window is not None and table.keys is not None:
        # The latest window of each group comes first.
        series = Timeline.from_keys(table.keys).series
        groups = np.argsort(np.cumsum(np.bincount(series))[series] - groups, kind="stable")
    groups = groups[np.argsort(status[groups] != Status.OK, kind="stable")]
    shown = groups[: max(_MAX_PREVIEW_ROWS // len(table.terms), 1)]
    hidden_count = len(groups) - len(shown)
    header = [*_describe_model(state), _describe_size(state, measures, noun)]
    if table.keys is not None and status.any():
        counts = np.bincount(status)
        codes = [code for code in np.argsort(-counts, kind="stable") if code and counts[code]]
        causes = ", ".join(f"{counts[code]:,} {STATUS_LABELS[code]}" for code in codes)
        header.append(f"Problems in {counts[1:].sum():,} of the {noun}: {causes}")
    return Preview(
        [escape_unprintable(line) for line in header],
        _format_columns(table, measures, shown),
        f"{hidden_count:,} more {noun} are in .summary()" if hidden_count else "",
    )


def _describe_model(state: FitState) -> list[str]:
    options = state.options
    parts = [describe_prior(options.prior)]
    if options.weights is not None:
        parts.append(f"weighted by {options.weights}")
    if isinstance(options.window, np.timedelta64):
        duration = str(pd.Timedelta(options.window)).removesuffix(" 00:00:00")
        parts.append(f"windows of {duration.removeprefix('0 days ')} by {options.order_by}")
    elif options.window is not None:
        parts.append(f"windows of {options.window:,} rows by {options.order_by}")
    elif options.order_by is not None:
        parts.append(f"AR(1) noise by {options.order_by}")
    units = [
        f"{decode_aliases(source)} is in {TIME_UNITS[kind]}"
        for source, kind in state.model.design.kinds.items()
        if kind in TIME_UNITS
    ]
    return [state.model.formula, ", ".join([*parts, "95% intervals"]), *units]


def _describe_size(state: FitState, measures: Summary, noun: str) -> str:
    estimate = state.estimate
    row_count = estimate.row_counts.sum()
    if noun == "windows":
        row_count = sum(len(block.y) for block in state.sample.blocks or ())
    if estimate.keys is None:
        values = (
            f"{_GROUP_HEADINGS[name]} = {_format_measure(name, value)}"
            for name, (value,) in measures.items()
        )
        line = ", ".join([f"n = {row_count:,}", *values])
    else:
        line = f"{row_count:,} rows in {estimate.group_count:,} {noun}"
    dropped = state.sample.dropped_count
    return line + (f"; {dropped:,} dropped for missing values" if dropped else "")


def _format_columns(
    table: Table, measures: Summary, groups: Int[np.ndarray, " m"]
) -> list[_Column]:
    p = len(table.terms)

    def put_in_first_rows(cells: list[str]) -> list[str]:
        return [text for cell in cells for text in (cell, *[""] * (p - 1))]

    columns = [
        _Column(name, put_in_first_rows(keys), False)
        for name, keys in format_keys(table.keys, groups).items()
    ]
    if table.keys is not None:
        counts = [f"{count:,}" for count in table.row_counts[groups]]
        columns.append(_Column("n", put_in_first_rows(counts), True))
        for name, values in measures.items():
            cells = _align_decimals([_format_measure(name, value) for value in values[groups]])
            columns.append(_Column(_GROUP_HEADINGS[name], put_in_first_rows(cells), True))
    columns.append(_Column("term", [*map(escape_unprintable, table.terms)] * len(groups), False))

    values = {name: column[groups].ravel() for name, column in table.columns.items()}
    status = table.status[groups].ravel()
    # Each row has three digits of its own uncertainty.
    with np.errstate(invalid="ignore"):
        scales = np.where(status == Status.OK, (values["upper"] - values["lower"]) / 4, np.nan)
    for name, column in values.items():
        if name == "prob_positive":
            cells = [f"{value:.3f}" for value in column]
        else:
            cells = list(map(_format_number, column, scales))
        columns.append(_Column(name, _align_decimals(cells), True))
    return [*columns, _Column("status", [STATUS_LABELS[code] for code in status], False)]


def _format_measure(name: str, value: float) -> str:
    return _format_number(value, value) if name == "sigma" else f"{value:.3f}"


def _format_number(value: float, scale: float) -> str:
    """`value`, down to the third digit of `scale`. Without a scale it gets five digits."""
    if not (math.isfinite(value) and 0 < scale < math.inf):
        return f"{value:.5g}"
    last_digit = math.floor(math.log10(scale)) - 2
    first_digit = math.floor(math.log10(max(abs(value), scale)))
    if last_digit >= -8 and first_digit < 10:
        return f"{value:.{max(-last_digit, 0)}f}"
    return f"{value:.{min(first_digit - last_digit, 8)}e}"


def _align_decimals(cells: list[str]) -> list[str]:
    """Pads numbers on the right, so that their decimal points line up when they are flush right."""
    lengths = [len(cell.lstrip("-0123456789naif")) for cell in cells]
    return [cell + " " * (max(lengths) - n) for cell, n in zip(cells, lengths, strict=True)]


def format_keys(keys: Frame | None, groups: Int[np.ndarray, " m"]) -> dict[str, list[str]]:
    """The key columns of these groups, as printable text."""
    columns = [] if keys is None else keys[groups].iter_columns()
    return {
        escape_unprintable(column.name): [
            escape_unprintable(key) for key in pd.Index(column.to_list()).astype(str)
        ]
        for column in columns
    }


def escape_unprintable(text: str) -> str:
    """Escapes control characters, so that a label cannot send commands to a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
