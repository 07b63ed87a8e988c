"""conjax as a scikit-learn estimator."""

from .._extras import import_extra

import_extra("sklearn", "sklearn")

from .estimator import BayesianLinearRegressor  # noqa: E402

__all__ = ["BayesianLinearRegressor"]
