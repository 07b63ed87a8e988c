"""One GLM for each of 5,000 voxels, over four runs that each have AR(1) noise and a drift."""

import jax
import numpy as np
from scipy.signal import lfilter

import conjax as cx

run_count = 4
scan_count = 120
voxel_count = 5000
active_count = 500
phi = 0.4
rng = np.random.default_rng(0)

# The columns of X indicate conditions A and B, whose effects differ only in the active voxels.
Xs = (rng.integers(3, size=(run_count, scan_count, 1)) == [1, 2]).astype(float)
beta = np.ones((2, voxel_count))
beta[0, :active_count] += 0.6

drift = np.broadcast_to(np.vander(np.linspace(-1, 1, scan_count), 3), (run_count, scan_count, 3))
# The first 50 values of the filter are burn-in, after which the noise is stationary.
innovations = rng.normal(size=(run_count, 50 + scan_count, voxel_count))
noise = lfilter([(1 - phi**2) ** 0.5], [1, -phi], innovations, axis=1)[:, 50:]
Ys = 100 + Xs @ beta + drift @ rng.normal(size=(run_count, 3, voxel_count)) + noise


def compress_runs(Xs):
    """Returns the statistics of each run, with its drift integrated out."""
    return jax.vmap(lambda X, Y, Z: cx.compress(X, Y, cx.AR(phi), nuisance=Z))(Xs, Ys, drift)


full_statistics = compress_runs(Xs)
posterior = cx.condition(cx.flat_prior(2), cx.merge(full_statistics, axis=0))
cx.check(posterior)
is_detected = cx.contrast(posterior, [1, -1]).sf(0) > 0.999

# The null model has one effect for both conditions. Each run is one fold of the cross-validation.
null_statistics = compress_runs(Xs.sum(-1, keepdims=True))
full_evidence = cx.cv_log_evidence(cx.flat_prior(2), full_statistics)
null_evidence = cx.cv_log_evidence(cx.flat_prior(1), null_statistics)
prefers_full_model = full_evidence > null_evidence

print(f"{'voxels':10}{'P(A > B) > 0.999':>18}{'cross-validation prefers A ≠ B':>33}")
for name, voxels in [("active", np.s_[:active_count]), ("inactive", np.s_[active_count:])]:
    print(f"{name:10}{is_detected[voxels].mean():18.1%}{prefers_full_model[voxels].mean():33.1%}")
