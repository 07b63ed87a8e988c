"""Seeded operands for the kernels, and their results by NumPy's float64 routines."""

import numpy as np

from conjax._kernels import Compensated, CompensatedFactor, Rows
from tests.oracle import assert_close


def draw_root(rng, model_count, p):
    return np.triu(rng.normal(size=(model_count, p, p)), 1) / p + 2 * np.eye(p)


def draw_update(rng, dtype, model_count, n, p, k, has_scale, has_shared_prior):
    """Rows of scale 0 hold NaN. A shared prior has one projection for all responses."""
    prior_count, width = (1, 1) if has_shared_prior else (model_count, k)
    root, projection = draw_root(rng, prior_count, p), rng.normal(size=(prior_count, p, width))
    X, Y = (rng.normal(size=(model_count, n, width)) for width in (p, k))
    scale = rng.integers(3, size=(model_count, n)).astype(dtype) if has_scale else None
    if has_scale:
        X[scale == 0], Y[scale == 0] = np.nan, np.nan
    values = root, projection, rng.uniform(size=(prior_count, 1, width))
    factor = CompensatedFactor(
        *(Compensated(x.astype(dtype), np.zeros(x.shape, dtype)) for x in values)
    )
    return factor, Rows(X.astype(dtype), Y.astype(dtype), scale)


def assert_is_qr(actual, factor, rows):
    """Checks every model and response."""
    dtype = rows.X.dtype.name
    model_count, _, k = rows.Y.shape
    scale = 1 if rows.scale is None else rows.scale[..., None]

    def stack(top, bottom):
        top = np.broadcast_to(top, (model_count, top.shape[1], bottom.shape[2]))
        return np.concatenate([top, np.nan_to_num(bottom) * scale], axis=1, dtype=float)

    responses = stack(factor.projection.value, rows.Y)
    q, root = np.linalg.qr(stack(factor.root.value, rows.X))
    signs = np.sign(np.diagonal(root, 0, 1, 2))[..., None]
    assert_close(actual.root.value, signs * root, dtype)
    assert not np.tril(actual.root.value, -1).any()
    assert_close(actual.projection.value, signs * (q.mT @ responses), dtype)
    squares = np.sum((responses - q @ (q.mT @ responses)) ** 2, axis=1, keepdims=True)
    assert_close(actual.residual.value, factor.residual.value + squares, dtype)
    for value, error in actual:
        assert np.abs(error).max() <= np.finfo(dtype).eps * np.abs(value).max()


def draw_basis_operands(rng, dtype, model_count, n, p, width):
    shapes = [(n, p), (n, 1), (p, 1), (p, width), (1, width)]
    X, y, *rest = (rng.normal(size=(model_count, *shape)) for shape in shapes)
    return [part.astype(dtype) for part in (X, y, draw_root(rng, 1, p), *rest)]


def combine_basis_columns(*operands):
    X, y, inverse, offset, V_weights, r_weights = (part.astype(float) for part in operands)
    return X @ inverse @ V_weights + (y - X @ inverse @ offset) @ r_weights
