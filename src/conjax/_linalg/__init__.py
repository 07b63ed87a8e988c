"""Triangular factors of least-squares problems, and their derivatives. Knows no statistics."""

from .._kernels import Compensated, Filter, Rows, Source
from .arithmetic import get_diagonal, inner, matmul, norm, replace_zeros, safe_sqrt, sum_along
from .factor import Factor, QRFactor, create_empty_factor
from .jacobi import orthogonalize_rows
from .joint import extract_regression, extract_residuals, join_columns, join_factors, join_rows
from .operations import (
    add_factors,
    add_rows,
    clear_residual,
    compute_design_gram,
    deflate_dependent_columns,
    factor_columns,
    factor_matrix,
    interpolate_factors,
    scale_factor,
    separate_mean_tangent,
    subtract_factor,
    sum_factors,
)
from .outer import whiten_by_outer_product
from .projection import estimate_noise_levels, orthonormalize_columns, project_out
from .ridge import solve_ridge
from .rows import convert_to_rows
from .symmetric import factor_semidefinite, find_null_space, is_symmetric
from .tangents import read_factor, shift_mean
from .transition import Transition, propagate_factor
from .triangular import (
    cholesky,
    compute_log_determinant,
    compute_rank,
    find_dependent_columns,
    find_unidentified,
    get_rank_tolerance,
    get_residual_tolerance,
    invert,
    is_rounding_noise,
    replace_zero_pivots,
    solve,
    solve_right,
)

__all__ = [
    "Compensated",
    "Factor",
    "Filter",
    "QRFactor",
    "Rows",
    "Source",
    "Transition",
    "add_factors",
    "add_rows",
    "cholesky",
    "clear_residual",
    "compute_design_gram",
    "compute_log_determinant",
    "compute_rank",
    "convert_to_rows",
    "create_empty_factor",
    "deflate_dependent_columns",
    "estimate_noise_levels",
    "extract_regression",
    "extract_residuals",
    "factor_columns",
    "factor_matrix",
    "factor_semidefinite",
    "find_dependent_columns",
    "find_null_space",
    "find_unidentified",
    "get_diagonal",
    "get_rank_tolerance",
    "get_residual_tolerance",
    "inner",
    "interpolate_factors",
    "invert",
    "is_rounding_noise",
    "is_symmetric",
    "join_columns",
    "join_factors",
    "join_rows",
    "matmul",
    "norm",
    "orthogonalize_rows",
    "orthonormalize_columns",
    "project_out",
    "propagate_factor",
    "read_factor",
    "replace_zero_pivots",
    "replace_zeros",
    "safe_sqrt",
    "scale_factor",
    "separate_mean_tangent",
    "shift_mean",
    "solve",
    "solve_ridge",
    "solve_right",
    "subtract_factor",
    "sum_along",
    "sum_factors",
    "whiten_by_outer_product",
]
