"""Exact Bayesian linear regression in JAX."""

from typing import TYPE_CHECKING

from ._core.concatenation import concatenate_states
from ._core.diagnosis import check
from ._core.normal_gamma import NormalGamma, flat_prior
from ._core.posterior import combine, compress, condition, scan, update
from ._core.stacking import stack
from ._core.statistics import Statistics, merge
from ._core.wide import compute_log_evidence
from ._core.wishart import NormalWishart
from ._dataframes import compare_fits, fit
from ._dataframes import load_fit as _load_fit
from ._distributed import merge_across
from ._groups.compression import compress_groups
from ._inference.comparison import compare_evidence
from ._inference.cross_validation import cv_log_evidence, log_predictive, loo
from ._inference.densities import kl_divergence, log_prob
from ._inference.distributions import InverseGamma, PointMass, StudentT
from ._inference.joint import JointPrediction, predict_joint
from ._inference.marginals import coefficients, contrast, credibility, noise_variance, predict
from ._inference.modes import map_estimate
from ._inference.sampling import sample
from ._inference.zellner import g_prior
from ._layers.equinox import BayesianLinear
from ._noise import AR, AbstractPrecision, Covariance
from ._online.forgetting import forget
from ._online.streams import StreamError, stream
from ._online.transitions import apply_transition
from ._online.windows import rolling
from ._serialization.exports import register_serializations as _register_serializations
from ._serialization.files import load, save
from ._tuning.autoregression import estimate_ar
from ._tuning.constraints import Positive, Stationary, UnitInterval, constrained
from ._tuning.empirical import empirical_bayes
from ._tuning.moderation import moderate_variances
from ._tuning.optimizer import tune
from ._tuning.pooling import pool
from ._tuning.results import TunedParams, TunedPrior, TuningStatus

if TYPE_CHECKING:
    from ._dataframes.fitted import Fit as Fit

__version__ = "0.1.0"

__all__ = [
    "AR",
    "AbstractPrecision",
    "BayesianLinear",
    "Covariance",
    "InverseGamma",
    "JointPrediction",
    "NormalGamma",
    "NormalWishart",
    "PointMass",
    "Positive",
    "Stationary",
    "Statistics",
    "StreamError",
    "StudentT",
    "TunedParams",
    "TunedPrior",
    "TuningStatus",
    "UnitInterval",
    "apply_transition",
    "check",
    "coefficients",
    "combine",
    "compare_evidence",
    "compare_fits",
    "compress",
    "compress_groups",
    "compute_log_evidence",
    "concatenate_states",
    "condition",
    "constrained",
    "contrast",
    "credibility",
    "cv_log_evidence",
    "empirical_bayes",
    "estimate_ar",
    "fit",
    "flat_prior",
    "forget",
    "g_prior",
    "kl_divergence",
    "load",
    "log_predictive",
    "log_prob",
    "loo",
    "map_estimate",
    "merge",
    "merge_across",
    "moderate_variances",
    "noise_variance",
    "pool",
    "predict",
    "predict_joint",
    "rolling",
    "sample",
    "save",
    "scan",
    "stack",
    "stream",
    "tune",
    "update",
]

_register_serializations()


def __getattr__(name: str) -> type:
    """`Fit` needs an extra, so it is loaded on first use."""
    if name == "Fit":
        return _load_fit()
    raise AttributeError(f"module 'conjax' has no attribute {name!r}")
