"""One frame for the tests of fits. With its three terms and four groups, they share programs."""

import numpy as np
import pandas as pd
import polars as pl

FORMULA = "y ~ x + kind"


def generate_shops() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    n = 200
    frame = pd.DataFrame(
        {
            "shop": rng.choice(["c", "a", "d", "b"], n),
            "x": rng.integers(-100, 100, n).astype(float),
            "kind": rng.choice(["old", "new"], n),
            "w": rng.uniform(0.5, 2, n),
        }
    )
    slope = frame.shop.map({"a": 1.0, "b": 1.2, "c": 0.7, "d": 1.1})
    return frame.assign(y=slope * frame.x + 9 * (frame.kind == "old") + 10 * rng.normal(size=n))


def build_design(rows: pd.DataFrame) -> np.ndarray:
    """The columns of `FORMULA`."""
    return np.column_stack([np.ones(len(rows)), rows.x, rows.kind == "old"])


def to_polars(frame: pd.DataFrame) -> pl.DataFrame:
    return pl.DataFrame({name: frame[name].tolist() for name in frame}, nan_to_null=True)
