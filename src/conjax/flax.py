"""conjax as a Flax NNX layer."""

from ._extras import import_extra

import_extra("flax", "flax")

from ._layers.flax import BayesianLinear, Posterior  # noqa: E402

__all__ = ["BayesianLinear", "Posterior"]
