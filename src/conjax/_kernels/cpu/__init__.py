"""The kernels for CPUs, generated as SIMD machine code."""

from .basis import combine_basis_columns
from .jacobi import rotate_until_orthogonal
from .qr import update_qr
from .triangular import find_dependent_columns, solve_triangular

__all__ = [
    "find_dependent_columns",
    "combine_basis_columns",
    "rotate_until_orthogonal",
    "solve_triangular",
    "update_qr",
]
