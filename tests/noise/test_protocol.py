"""Every form of P, a user's subclass included, is compared with the same dense reference."""

import jax
import numpy as np
import pytest

import conjax as cx
from tests import oracle, problems
from tests.oracle import assert_posterior_close
from tests.precisions import PRECISION_FORMS, ROW_COUNT, build_precision


@pytest.mark.slow_cases(
    "float32-scalar", "float32-precision", "float32-user", "float32-*AR*", "float32-covariance"
)
@pytest.mark.parametrize("name", PRECISION_FORMS)
def test_every_form_satisfies_the_precision_contract(dtype, name):
    """The posterior is that of the observed rows under their dense covariance, for any mask."""
    rng = np.random.default_rng(1)
    hyperparameters = problems.draw_prior(rng, 2)
    X, y = problems.draw_gaussian_data(rng, ROW_COUNT, 2)
    P, V = build_precision(name)
    prior = cx.NormalGamma(*hyperparameters)
    assert_posterior_close(
        cx.update(prior, X, y, P), oracle.compute_posterior(hyperparameters, (X, y, V)), dtype
    )
    for pattern in ("111111111", "001111100", "101010101", "110001011", "000010000"):
        mask = np.array(list(pattern)) == "1"
        holes = np.where(mask, 0, np.nan)
        state = cx.update(prior, X + holes[:, None], y + holes, P, mask)
        expected = oracle.compute_posterior(hyperparameters, (X[mask], y[mask], V[mask][:, mask]))
        assert_posterior_close(state, expected, dtype)
    assert cx.update(prior, X, y, P, np.zeros(ROW_COUNT, bool)).log_evidence == 0


@pytest.mark.slow_cases("AR1", "precision")
@pytest.mark.parametrize("name", PRECISION_FORMS)
def test_stack_pads_every_form(name):
    rng = np.random.default_rng(2)
    hyperparameters = problems.draw_prior(rng, 2)
    parts = [
        (problems.draw_gaussian_data(rng, n, 2), build_precision(form, n, n))
        for n, form in [(3, name), (6, name), (4, "none")]
    ]
    stacked = cx.stack([(*data, P) for data, (P, _) in parts])
    prior = cx.NormalGamma(*hyperparameters)
    reference = [(*data, V) for data, (_, V) in parts]
    assert_posterior_close(
        cx.scan(prior, *stacked), oracle.compute_posterior(hyperparameters, *reference)
    )
    separate = jax.vmap(cx.update, (None, 0, 0, 0, 0))(prior, *stacked)
    for state, dataset in zip(separate, reference, strict=True):
        assert_posterior_close(state, oracle.compute_posterior(hyperparameters, dataset))


@pytest.mark.parametrize("history", [False, True])
def test_scan_shares_or_splits_the_precision(history):
    rng = np.random.default_rng(3)
    hyperparameters = problems.draw_prior(rng, 2)
    Xs, ys = problems.draw_gaussian_data(rng, 3, 2, (3,))
    cases = [
        (P, [V] * 3)
        for P, V in (build_precision(name, 3) for name in ("scalar", "covariance", "user", "AR3"))
    ]
    cases.append((np.array([1.0, 2, 4]), [np.eye(3) / scale for scale in (1, 2, 4)]))
    cases.append(
        (
            cx.AR([[0.1], [0.5], [-0.9]]),
            [oracle.compute_ar_correlation([phi], 3) for phi in (0.1, 0.5, -0.9)],
        )
    )
    for Ps, covariances in cases:
        state = cx.scan(cx.NormalGamma(*hyperparameters), Xs, ys, Ps, history=history)
        datasets = list(zip(Xs, ys, covariances, strict=True))
        for count in (1, 2, 3) if history else (3,):
            expected = oracle.compute_posterior(hyperparameters, *datasets[:count])
            assert_posterior_close(state[count - 1] if history else state, expected)


def test_a_subclass_that_changes_the_shape_raises():
    class RowDroppingPrecision(cx.AbstractPrecision):
        def whiten(self, rows, mask):
            return rows[1:], 0.0

    with pytest.raises(ValueError, match="RowDroppingPrecision.whiten must return"):
        cx.compress(problems.X_SMALL, problems.Y_SMALL, RowDroppingPrecision())
