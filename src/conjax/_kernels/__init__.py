"""JAX primitives on triangular factors, and their kernels for each platform.

The primitives compute in float64 whatever the dtype. `_linalg` attaches the derivatives of factors.
"""

from .arithmetic import FINAL_OVERLAP
from .basis import MAX_BASIS_COLUMNS, project_on_basis
from .compensated import Compensated
from .filtered import Filter, Source, update_qr_filtered
from .jacobi import rotate_until_orthogonal
from .operands import CompensatedFactor, Rows
from .qr import reduce_rows, update_qr
from .triangular import find_dependent_columns, solve_triangular

__all__ = [
    "FINAL_OVERLAP",
    "MAX_BASIS_COLUMNS",
    "Compensated",
    "CompensatedFactor",
    "Filter",
    "Rows",
    "Source",
    "find_dependent_columns",
    "project_on_basis",
    "reduce_rows",
    "rotate_until_orthogonal",
    "solve_triangular",
    "update_qr",
    "update_qr_filtered",
]
