"""The manual's code prints the output that it shows, and the examples give correct results."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from scipy import special, stats

import conjax as cx
from tests import wishart_oracle

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8")
]
CODE_AND_OUTPUT = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)

pytestmark = pytest.mark.docs


@pytest.fixture
def user_environment(tmp_path, monkeypatch):
    """Restores JAX's default rank promotion, and keeps written files out of the repository."""
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        yield
    plt.close("all")


@pytest.mark.slow_cases("time.md")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_print_the_output_shown(float32, user_environment, page, capsys):
    text = page.read_text("utf-8")
    namespace = {"__name__": "page"}
    for code, expected in CODE_AND_OUTPUT.findall(text):
        exec(code, namespace)
        actual = capsys.readouterr().out
        if expected:
            assert actual == expected
    for name in re.findall(r'savefig\("(.+?)"', text):
        assert Path(name).is_file() and (page.parent / name).is_file()


def check_bandit(example):
    expected_rewards = example.expected_rewards
    random_regret = np.sum(expected_rewards.max(axis=1) - expected_rewards.mean(axis=1))
    assert example.regrets[0.99] < 0.2 * random_regret
    assert example.regrets[0.99] < 0.2 * example.regrets[1.0]


def check_bayesian_optimization(example):
    """The search finds the highest of four maxima, and spends its last evaluations there."""
    optimum = example.grid[example.objective.argmax()]
    assert abs(example.grid[example.best] - optimum) < 0.02
    assert np.median(abs(example.grid[example.indices[-10:]] - optimum)) < 0.02
    assert Path("bayesian_optimization.svg").is_file()


def check_bayesian_var(example):
    """The evidence is that of the closed form, and the 90% intervals cover the held-out years."""
    tightness = example.candidates[example.best]
    precision = np.diag(np.r_[1e-6, example.lag_precision / tightness**2])
    prior = np.eye(4, 17, 1), precision, 6, np.diag(example.variances)
    expected = wishart_oracle.compute_posterior(prior, example.X, example.Y).log_evidence
    assert example.log_evidences[example.best] == pytest.approx(expected, rel=1e-4)
    assert 0 < example.best < len(example.candidates) - 1
    lower, upper = np.quantile(example.forecasts, [0.05, 0.95], axis=0)
    held_out = example.series[-example.horizon :]
    assert np.mean((lower < held_out) & (held_out < upper)) > 0.8
    assert Path("bayesian_var.svg").is_file()


def check_co2(example):
    assert example.result.converged
    assert example.log_evidences["tuned"] > example.log_evidences["initial"] + 1
    # The series rises by 55 ppm. The fit is within 1 ppm, and φ describes its residuals.
    params = jax.device_get(example.result.params)
    rbf_columns = np.exp(-((example.distances / params["lengthscale"]) ** 2) / 2)
    X = np.hstack([example.fixed_columns, rbf_columns])
    residuals = example.y - X @ np.asarray(example.result.posterior.mean)
    assert np.nanmean(residuals**2) < 1
    autocorrelation = np.nanmean(residuals[1:] * residuals[:-1]) / np.nanmean(residuals**2)
    assert params["phi"][0] / (1 - params["phi"][1]) == pytest.approx(autocorrelation, abs=0.05)


def check_collapsed_numpyro(example):
    """Both samplers have the same target, and the collapsed one mixes faster."""
    means = {}
    variances = {}
    sample_sizes = {}
    for name, draws in example.draws.items():
        sample_sizes[name] = example.effective_sample_size(draws[None])
        means[name] = draws.mean()
        variances[name] = draws.var() / sample_sizes[name]
    standard_error = sum(variances.values()) ** 0.5
    assert abs(means["collapsed"] - means["uncollapsed"]) < 4 * standard_error
    assert sample_sizes["collapsed"] > sample_sizes["uncollapsed"]


def check_firm_investment(example):
    """AR noise removes the autocorrelation, and the common fit's `loo` is that of OLS."""
    comparison = example.comparison.set_index("name")
    assert comparison.index[0] == "pooled, AR(1)"
    assert abs(example.autocorrelations["pooled, AR(1)"]) < 0.1 < example.autocorrelations["pooled"]
    model = example.sm.formula.ols(example.formula, example.data).fit()
    influence = model.get_influence()
    scale = np.sqrt(influence.sigma2_not_obsi / (1 - influence.hat_matrix_diag))
    expected = stats.t.logpdf(influence.resid_press, model.df_resid - 1, scale=scale).sum()
    assert comparison.loo["common"] == pytest.approx(expected, rel=1e-9)
    assert {path.name for path in Path().glob("*.png")} == {
        "investment_coefficients.png",
        "investment_residuals.png",
    }


def check_grunfeld(example):
    """Each firm's posterior equals the closed form, with one AR(1) block for each period."""
    correlation = scipy.linalg.block_diag(*[scipy.linalg.toeplitz(0.3 ** np.arange(5))] * 4)
    P = np.linalg.inv(correlation)
    prior_precision = np.diag([1e-3, 1, 1])
    X = example.Xs.reshape(11, 20, 3)
    y = example.ys.reshape(11, 20, 1)
    expected = np.linalg.solve(X.mT @ P @ X + prior_precision, X.mT @ P @ y)[..., 0]
    assert_allclose(example.beta, expected, rtol=1e-8)
    shapes = correlation + X @ np.linalg.inv(prior_precision) @ X.mT
    expected = [
        stats.multivariate_t.logpdf(response[:, 0], shape=shape, df=2)
        for response, shape in zip(y, shapes, strict=True)
    ]
    assert_allclose(example.posterior.log_evidence, expected, rtol=1e-6)
    assert example.max_difference < 1e-12


def check_last_layer(example):
    """From five points, the 90% intervals cover the other 15 and are near the noise's own width."""
    held_out = np.asarray(example.y)[5:]
    lower = np.asarray(example.lower)
    upper = np.asarray(example.upper)
    assert np.sum((lower < held_out) & (held_out < upper)) >= 11
    noise_width = 0.1 * np.ptp(stats.norm.interval(0.9))
    assert np.median(upper - lower) < 2 * noise_width


def check_mass_univariate(example):
    is_active = np.arange(example.voxel_count) < example.active_count
    mean = np.asarray(example.posterior.mean)
    assert_allclose(mean[is_active].mean(axis=0), [1.6, 1], atol=0.02)
    assert_allclose(mean[~is_active].mean(axis=0), [1, 1], atol=0.02)
    is_detected = np.asarray(example.is_detected)
    assert is_detected[is_active].mean() > 0.95
    assert is_detected[~is_active].mean() < 0.003
    prefers_full_model = np.asarray(example.prefers_full_model)
    assert prefers_full_model[is_active].mean() > 0.95
    assert prefers_full_model[~is_active].mean() < 0.25


def check_model_averaging(example):
    """The weights follow the g-prior's Bayes factor, which depends only on R² and the size."""
    n = g = len(example.y)
    log_bayes_factors = []
    for subset in example.subsets.astype(bool):
        residual_squares = np.linalg.lstsq(example.X[:, subset], example.y)[1][0]
        unexplained_fraction = residual_squares / (n * example.y.var())
        log_bayes_factors.append(
            (n - subset.sum()) / 2 * np.log1p(g) - (n - 1) / 2 * np.log1p(g * unexplained_fraction)
        )
    expected = special.softmax(log_bayes_factors) @ example.subsets
    assert_allclose(example.inclusion_probability, expected, atol=1e-3)


def check_moderated_variances(example):
    """The prior recovers 4 degrees of freedom, and the moderated test controls the FDR."""
    assert example.converged
    assert 2 * float(example.prior.a) + 2 == pytest.approx(4, abs=0.3)
    assert example.is_discovery.sum() > 100
    assert np.mean(~example.is_changed[example.is_discovery]) < 0.1


@pytest.mark.slow_cases("bayesian_*.py", "collapsed_numpyro.py", "firm_investment.py")
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example_gives_correct_results(user_environment, path, monkeypatch, capsys):
    """Each `examples/NAME.py` has a `check_NAME` above, which receives its global variables."""
    check_results = globals()[f"check_{path.stem}"]
    monkeypatch.setattr(sys, "argv", [str(path)])
    with jax.enable_x64(path.stem == "grunfeld"):
        check_results(SimpleNamespace(**runpy.run_path(str(path), run_name="__main__")))
    assert not re.search(r"\b(nan|inf)\b", capsys.readouterr().out)


def test_changelog_starts_with_the_current_version():
    changelog = (ROOT / "docs/changelog.md").read_text("utf-8")
    assert re.findall(r"^## (\d\S*)", changelog, re.MULTILINE)[0] == cx.__version__


def test_import_loads_no_extras_and_does_not_enable_x64():
    script = "import sys, jax, conjax; print(jax.config.jax_enable_x64, *sys.modules)"
    x64, *modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    extras = {"flax", "formulaic", "matplotlib", "narwhals", "pandas", "sklearn", "tqdm"}
    assert x64 == "False" and not extras & set(modules)
