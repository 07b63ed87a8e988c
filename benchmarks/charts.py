"""Draws the manual's two charts into docs/. Run `python -m benchmarks.charts`."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
from matplotlib.figure import Figure

import conjax as cx

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
BLUE = "#0072b2"
ORANGE = "#d55e00"


def read_fitting_ratios() -> dict[tuple[str, str], float]:
    """Returns the speed ratio in docs/benchmarks.md for each named workload and dtype."""
    section = (DOCS_DIRECTORY / "benchmarks.md").read_text("utf-8").split("\n## Fitting\n")[1]
    for table in re.findall(r"(?:^\|.*\n)+", section.split("\n## ")[0], re.MULTILINE):
        header, _, *rows = (
            [cell.strip(" *") for cell in line.split("|")] for line in table.splitlines()
        )
        if "Ratio" in header:
            return {
                (row["Workload"], row["dtype"]): float(row["Ratio"])
                for row in (dict(zip(header, cells, strict=True)) for cells in rows)
                if row["Workload"][0].isalpha()
            }
    raise ValueError("docs/benchmarks.md has no table with a Ratio column under '## Fitting'.")


def draw_speed_chart() -> Figure:
    ratios = read_fitting_ratios()
    workloads = list(dict.fromkeys(workload for workload, _ in ratios))
    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    for dtype, colour, offset in [("float32", BLUE, -0.17), ("float64", ORANGE, 0.17)]:
        x = [ratios[workload, dtype] for workload in workloads]
        axes.plot(x, np.arange(len(workloads)) + offset, "o", color=colour, label=dtype)
    for row in range(0, len(workloads), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    axes.axvline(1, color="black", linewidth=1, zorder=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_xlabel("The fastest peer's time over conjax's: right of the line, conjax is faster")
    axes.set_yticks(range(len(workloads)), workloads)
    axes.set_ylim(len(workloads) - 0.5, -0.5)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, handletextpad=0)
    return figure


def generate_regressions(condition: float, dtype: str, model_count=200, n=100, p=8):
    """Returns X with singular values from 1 to 1/condition, and y with noise 0.01/condition."""
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(model_count, rows, p))).Q for rows in (n, p))
    X = left * np.geomspace(1, 1 / condition, p) @ right
    beta = rng.normal(size=(model_count, p))
    y = np.matvec(X, beta) + rng.normal(0, 0.01 / condition, (model_count, n))
    return X.astype(dtype), y.astype(dtype)


def solve_in_extended_precision(X, y):
    """Least squares by modified Gram-Schmidt on [X | y], which is as stable as Householder QR."""
    assert np.finfo(np.longdouble).eps < 1e-18, "np.longdouble must be wider than float64."
    p = X.shape[-1]
    columns = np.dstack([X, y]).astype(np.longdouble).mT
    unit_root = np.zeros_like(columns[:, :p, : p + 1])
    mean = np.zeros_like(columns[:, :p, 0])
    for j in range(p):
        products = np.matvec(columns, columns[:, j])
        unit_root[:, j] = products / products[:, j, None]
        columns[:, j + 1 :] -= unit_root[:, j, j + 1 :, None] * columns[:, j, None]
    for j in reversed(range(p)):
        mean[:, j] = unit_root[:, j, p] - np.vecdot(unit_root[:, j, :p], mean)
    return mean


def solve_normal_equations(X, y):
    return jnp.linalg.solve(X.T @ X, X.T @ y)


def solve_with_qr(X, y):
    root = jnp.linalg.qr(jnp.column_stack([X, y]), mode="r")
    return jax.scipy.linalg.solve_triangular(root[:-1, :-1], root[:-1, -1])


def solve_with_conjax(X, y):
    return cx.update(cx.flat_prior(X.shape[1], X.dtype), X, y).mean


def compute_median_error(fit, X, y) -> float:
    """Returns the median relative error of `fit`, with the columns of X scaled to norm 1."""
    expected = solve_in_extended_precision(X, y)
    column_norms = np.linalg.norm(X, axis=1)
    error_norm = np.linalg.norm((expected - np.array(fit(X, y))) * column_norms, axis=1)
    expected_norm = np.linalg.norm(expected * column_norms, axis=1)
    return float(np.median(np.nan_to_num(error_norm / expected_norm, nan=np.inf)))


def draw_conditioning_chart() -> Figure:
    figure = Figure((7, 3.4), layout="constrained")
    panels = figure.subplots(1, 2)
    for axes, dtype, digits in zip(panels, ["float32", "float64"], [5, 12], strict=True):
        conditions = np.logspace(0, digits, 13)
        for label, method, colour, style in [
            ("Normal equations", solve_normal_equations, ORANGE, "s-"),
            ("Householder QR", solve_with_qr, "0.45", "^--"),
            ("conjax", solve_with_conjax, BLUE, "o-"),
        ]:
            fit = jax.jit(jax.vmap(method))
            errors = [
                compute_median_error(fit, *generate_regressions(condition, dtype))
                for condition in conditions
            ]
            axes.loglog(conditions, errors, style, color=colour, markersize=3.5, label=label)
        axes.set(title=dtype, xlabel="Condition number of X")
        axes.minorticks_off()
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(lambda value, _: f"1e{np.log10(value):.0f}")
    panels[0].set_ylabel("Relative error of the mean")
    figure.legend(handles=panels[0].lines, loc="outside upper center", ncols=3, frameon=False)
    return figure


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")
    # Keeps text as SVG text elements. A fixed salt and no date make the files reproducible.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "conjax"})
    for name, draw in [("speed", draw_speed_chart), ("conditioning", draw_conditioning_chart)]:
        draw().savefig(DOCS_DIRECTORY / f"{name}.svg", metadata={"Date": None, "Creator": None})
