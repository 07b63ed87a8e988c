"""Special functions, in forms that do not cancel. Knows nothing of regression."""

from .gamma import (
    compute_deviance,
    compute_gamma_log_density,
    compute_gamma_quantile,
    compute_log_gamma_ratio,
    compute_stirling_remainder,
    compute_trigamma,
    invert_trigamma,
)
from .student import (
    compute_f_tail,
    compute_student_log_density,
    compute_student_tail,
    invert_student_tail,
)

__all__ = [
    "compute_deviance",
    "compute_f_tail",
    "compute_gamma_log_density",
    "compute_gamma_quantile",
    "compute_log_gamma_ratio",
    "compute_stirling_remainder",
    "compute_student_log_density",
    "compute_student_tail",
    "compute_trigamma",
    "invert_student_tail",
    "invert_trigamma",
]
