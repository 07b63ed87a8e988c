"""What every lowering of the primitives must do, for every model of a batch."""

from types import SimpleNamespace

import numpy as np
import pytest

from conjax._kernels import FINAL_OVERLAP, Compensated, CompensatedFactor, Rows
from tests import problems
from tests.accuracy import assert_as_accurate_as_qr
from tests.kernels import problems as operands
from tests.oracle import assert_close

pytestmark = pytest.mark.parametrize("float_type", ["float64", "float32"])

SHAPES = {
    "one number": (1, 1, 1, 1, False, False),
    "one row": (11, 1, 5, 1, True, False),
    "one row of one model": (1, 1, 5, 2, False, True),
    "narrow": (19, 37, 3, 1, False, True),
    "masked": (9, 45, 13, 2, True, False),
    "wide": (2, 41, 50, 1, False, True),
    "very wide": (1, 5, 131, 3, True, False),
    "very wide and tall": (1, 150, 85, 2, True, True),
    "tall": (1, 2111, 2, 1, True, True),
    "tall responses": (2, 1201, 2, 9, False, False),
    "responses": (1, 19, 5, 601, False, True),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_update_equals_qr_for_all_shapes(backend, float_type, shape):
    factor, rows = operands.draw_update(np.random.default_rng(0), float_type, *SHAPES[shape])
    operands.assert_is_qr(backend.update_qr(factor, rows), factor, rows)


@pytest.mark.parametrize("backend", ["portable", "cpu4"], indirect=True)
def test_update_takes_rows_in_several_blocks(backend, float_type):
    factor, rows = operands.draw_update(
        np.random.default_rng(0), float_type, 2, 140_001, 2, 2, 1, 1
    )
    operands.assert_is_qr(backend.update_qr(factor, rows), factor, rows)


@pytest.mark.parametrize("p", [4, 13])
def test_update_is_as_accurate_as_qr_on_hard_data(backend, float_type, p):
    rng, n = np.random.default_rng(p), 60
    X, y = problems.draw_correlated_data(rng, n, p, (9,))
    is_double = float_type == "float64"
    # Models 0 to 2 have one heavy row, 3 to 5 a shift of regime, and 6 to 8 a close fit.
    scale = np.ones((9, n), float_type)
    scale[[0, 1, 2], [0, n // 2, n - 1]] = 2.0 ** (24 if is_double else 10)
    X[3:6, n // 2 :, 1:] *= 1e6 if is_double else 1e2
    X[6:], y[6:] = problems.draw_correlated_data(rng, n, p, (3,), noise=1e-9 if is_double else 1e-4)
    X, y = X.astype(float_type), y.astype(float_type)

    factor = backend.update_qr(
        CompensatedFactor.create_empty(p, X.dtype), Rows(X, y[..., None], scale)
    )
    means = backend.solve_triangular(factor.root.value, factor.projection.value, transpose=False)[
        ..., 0
    ]
    for model, b in enumerate(factor.residual.value[:, 0, 0] / 2):
        lengths = np.linalg.norm(np.linalg.inv(factor.root.value[model].astype(float)), axis=1)
        std = lengths * np.sqrt(b / ((n - p) / 2 - 1))
        state = SimpleNamespace(mean=means[model], std=std, b=b)
        assert_as_accurate_as_qr(state, X[model] * scale[model, :, None], y[model] * scale[model])


def test_update_and_rank_rule_follow_a_change_of_units(backend, float_type):
    """The squares of the float64 columns lie on both sides of overflow and of underflow."""
    exponents = {"float64": [-800, -540, -516, -465, 465, 508, 800], "float32": [-90, -50, 50, 90]}
    units = np.ones((len(exponents[float_type]), 1, 4), float_type)
    units[..., 1:3] = 2.0 ** np.array(exponents[float_type])[:, None, None]
    X, y = problems.draw_gaussian_data(np.random.default_rng(1), 100, 4, (len(units),))
    X, Y, empty = (
        X.astype(float_type),
        y[..., None].astype(float_type),
        CompensatedFactor.create_empty(4, float_type),
    )
    expected = backend.update_qr(empty, Rows(X, Y))
    actual = backend.update_qr(empty, Rows(X * units, Y))
    assert_close(actual.root.value / units, expected.root.value, float_type)
    assert_close(actual.projection.value, expected.projection.value, float_type)
    assert_close(actual.residual.value, expected.residual.value, float_type)

    root = actual.root.value * np.where(np.arange(4) == 2, [[1], [1], [1e-7], [1]], 1).astype(
        float_type
    )
    is_dependent, _ = backend.find_dependent_columns(
        root, 0 * units[:, 0], np.arange(4)[None] < 3, tolerance=1e-5
    )
    np.testing.assert_array_equal(is_dependent, np.tile(np.arange(4) == 2, (len(units), 1)))


def test_update_keeps_the_gram_matrix_of_repeated_and_zero_columns(backend, float_type):
    """Each repeat shrinks the rounding noise of the next, down to underflow."""
    rng = np.random.default_rng(2)
    X = rng.normal(size=(5, 19, 26)).astype(float_type)
    X[..., 1:23], X[..., 23] = X[..., :1], 0
    X[..., :23] *= 2.0 ** -np.arange(0, 50, 10, dtype=float_type)[:, None, None]
    factor = backend.update_qr(CompensatedFactor.create_empty(26, X.dtype), Rows(X, X[..., -1:]))
    root, X = factor.root.value.astype(float), X.astype(float)
    assert_close(root.mT @ root, X.mT @ X, float_type)
    assert not root[:, 23].any() and not factor.projection.value[:, 23].any()


def test_update_keeps_nan_in_its_model_and_response(backend, float_type):
    factor, rows = operands.draw_update(np.random.default_rng(3), float_type, 9, 20, 3, 2, 0, 1)
    expected = backend.update_qr(factor, rows)
    rows.X[2, 7, 1], rows.Y[5, 19, 0], rows.Y[6, 0, 1] = np.nan, np.nan, np.inf
    actual = backend.update_qr(factor, rows)
    is_finite = np.isfinite(actual.projection.value).all(axis=1)
    np.testing.assert_array_equal(np.argwhere(~is_finite), [[2, 0], [2, 1], [5, 0], [6, 1]])
    np.testing.assert_array_equal(
        actual.residual.value[:, 0][is_finite], expected.residual.value[:, 0][is_finite]
    )
    np.testing.assert_array_equal(
        np.delete(actual.root.value, 2, 0), np.delete(expected.root.value, 2, 0)
    )


@pytest.mark.parametrize("n", [1, 20])
def test_update_keeps_increments_below_the_rounding_of_the_factor(backend, float_type, n):
    factor, rows = operands.draw_update(np.random.default_rng(4), float_type, 5, n, 3, 1, 0, 0)
    pivot = 2.0**40 if float_type == "float64" else 2.0**20
    root = np.broadcast_to(pivot * np.eye(3, dtype=float_type), (5, 3, 3))
    factor = factor._replace(root=Compensated(root, root / pivot**2))
    actual = backend.update_qr(factor, rows)
    np.testing.assert_array_equal(np.diagonal(actual.root.value, 0, 1, 2), pivot)
    # To first order, a pivot grows by half its column's squared length over the pivot.
    expected = 1 + np.sum(rows.X.astype(float) ** 2, axis=1) / 2
    assert_close(pivot * np.diagonal(actual.root.error, 0, 1, 2), expected, float_type)


def test_update_can_leave_out_the_error_of_the_root(backend, float_type):
    factor, rows = operands.draw_update(np.random.default_rng(9), float_type, 5, 20, 3, 1, 0, 0)
    expected = backend.update_qr(factor, rows)
    actual = backend.update_qr(factor, rows, needs_root_error=False)
    np.testing.assert_array_equal(actual.root.value, expected.root.value)
    np.testing.assert_array_equal(actual.projection, expected.projection)
    np.testing.assert_array_equal(actual.residual, expected.residual)


def test_update_leaves_the_factor_unchanged_if_all_rows_are_masked(backend, float_type):
    factor, rows = operands.draw_update(np.random.default_rng(5), float_type, 5, 20, 3, 1, 1, 0)
    actual = backend.update_qr(factor, rows._replace(scale=0 * rows.scale))
    for part, expected in zip(actual, factor, strict=True):
        np.testing.assert_array_equal(part, expected)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(("p", "k"), [(1, 1), (7, 1), (5, 37), (40, 2)])
def test_solve_broadcasts_for_all_shapes(backend, float_type, p, k, transpose):
    rng = np.random.default_rng(6)
    root = operands.draw_root(rng, 3, p)[:, None].astype(float_type)
    right = rng.normal(size=(1, 5, p, k)).astype(float_type)
    expected = np.linalg.solve((root.mT if transpose else root).astype(float), right)
    assert_close(backend.solve_triangular(root, right, transpose=transpose), expected, float_type)


@pytest.mark.parametrize("p", [4, 70])
def test_rank_rule_for_all_shapes(backend, float_type, p):
    root = operands.draw_root(np.random.default_rng(7), 9, p)
    removed, candidates = np.zeros((9, p), float_type), np.ones((9, p), bool)
    root[1, 2], root[1, :, 2] = 0, 0
    root[[2, 3], -1, -1], root[[2, 3], 0, -1], candidates[3] = 1e-7, 1, False
    removed[4, -1] = 1e7
    # A short column that is the difference of two long ones.
    root[5, :, :3] = np.pad([[1e4, 1e4, 0], [0, 1, 1], [0, 0, 1e-2]], ((0, p - 3), (0, 0)))
    candidates[5, 3:] = False
    root[6, 1, 1], root[6, 1, 2] = 0, 1
    is_dependent, has_entries = backend.find_dependent_columns(
        root.astype(float_type), removed, candidates, tolerance=1e-5
    )
    expected = [[1, 2], [2, p - 1], [4, p - 1], [5, 2], [6, 1]]
    np.testing.assert_array_equal(np.argwhere(is_dependent), expected)
    np.testing.assert_array_equal(np.argwhere(has_entries), expected[1:])


@pytest.mark.parametrize(("n", "p", "width"), [(1, 1, 1), (37, 3, 3), (150, 9, 1), (5, 17, 17)])
def test_basis_rows_for_all_shapes(backend, float_type, n, p, width):
    arrays = operands.draw_basis_operands(np.random.default_rng(8), float_type, 5, n, p, width)
    X, y, *_ = arrays
    X[1, 0, -1], y[2, -1] = 0, 0
    expected = operands.combine_basis_columns(*arrays)
    X[1, 0, -1], y[2, -1] = np.nan, np.inf
    assert_close(backend.combine_basis_columns(*arrays), expected, float_type)


@pytest.mark.parametrize(("model_count", "p"), [(1, 1), (1, 7), (5, 2), (9, 12)])
def test_rotations_give_the_singular_values_of_graded_columns(backend, float_type, model_count, p):
    rng = np.random.default_rng(10)
    rows = rng.normal(size=(model_count, p, p + 2))
    rows[..., :p] = operands.draw_root(rng, model_count, p) * np.geomspace(1, 1e-6, p)
    rows = rows.astype(float_type)
    rotated, overlap = backend.rotate_until_orthogonal(rows, np.ones((1, 1, 1), float_type))
    rows, rotated = rows.astype(float), rotated.astype(float)
    values = np.sort(np.linalg.norm(rotated[..., :p], axis=2))[:, ::-1]
    assert_close(values / np.linalg.svdvals(rows[..., :p]), np.ones(values.shape), float_type)
    assert_close(rotated.mT @ rotated, rows.mT @ rows, float_type)
    assert np.all(overlap <= FINAL_OVERLAP)
