"""Moderated t tests for 10,000 simulated genes on six arrays, and their volcano plot.

`python examples/moderated_variances.py volcano.png` also saves the plot.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import false_discovery_control

import conjax as cx

gene_count = 10_000
changed_count = 500
rng = np.random.default_rng(0)

# Three control arrays and three treated ones. Each gene has its own noise variance.
X = np.column_stack([np.ones(6), np.arange(6) >= 3])
noise_std = rng.gamma(2, 1 / 0.125, gene_count) ** -0.5
is_changed = np.arange(gene_count) < changed_count
log_fold_change = np.where(is_changed, rng.normal(0, 1.5, gene_count), 0)
Y = 8 + np.outer(X[:, 1], log_fold_change) + noise_std * rng.normal(size=(6, gene_count))

statistics = cx.compress(X, Y)
prior, moderated, converged = cx.moderate_variances(statistics)
assert converged
print(f"The prior has {2 * prior.a + 2:.1f} degrees of freedom. The true number is 4.")

figure = Figure((8, 4), layout="constrained")
panels = figure.subplots(1, 2, sharex=True, sharey=True)
posteriors = {"Ordinary t": cx.condition(cx.flat_prior(2), statistics), "Moderated t": moderated}
for axes, (name, posterior) in zip(panels, posteriors.items(), strict=True):
    effect = cx.contrast(posterior, [0, 1])
    p_values = 2 * np.minimum(effect.cdf(0), effect.sf(0))
    is_discovery = false_discovery_control(p_values) <= 0.05
    summary = f"{is_discovery.sum()} discoveries, {np.sum(is_discovery & ~is_changed)} false"
    print(f"{name}, at a false discovery rate of 5%: {summary}")

    points = np.column_stack([effect.loc, -np.log10(p_values)])
    axes.scatter(*points[~is_changed].T, s=5, color="0.6", label="Unchanged", rasterized=True)
    axes.scatter(*points[is_changed].T, s=5, color="#d55e00", label="Changed", rasterized=True)
    threshold = points[is_discovery, 1].min()
    axes.axhline(threshold, color="black", linestyle="--", linewidth=1, label="5% FDR")
    axes.set(title=f"{name}: {summary}", xlabel="Estimated log₂ fold change")
panels[0].set_ylabel("−log₁₀ p")
panels[0].legend(loc="upper left", frameon=False, markerscale=2)

if __name__ == "__main__" and len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=110)
