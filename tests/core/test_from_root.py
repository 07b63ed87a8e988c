import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import conjax as cx
from tests import oracle, problems
from tests.oracle import assert_close

MEAN = np.array([1.0, -2.0, 0.5])
ROOTS = {
    "tall": np.random.default_rng(0).normal(size=(5, 3)),
    "differences": np.diff(np.eye(3), axis=0),
    "repeated rows and a zero column": np.array([[1.0, 2, 0], [2, 4, 0], [3, 6, 0], [1, 2, 0]]),
    "no rows": np.zeros((0, 3)),
}
X, y = problems.draw_gaussian_data(np.random.default_rng(0), 9, 3)


@pytest.mark.parametrize("name", ROOTS)
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_root_of_any_rank_matches_the_oracle(name, dtype, is_traced):
    root = ROOTS[name]
    build = jax.jit(cx.NormalGamma.from_root) if is_traced else cx.NormalGamma.from_root
    state = cx.update(build(MEAN, root, 1.0, 1.0), X, y)
    expected = oracle.compute_posterior((MEAN, root.T @ root, 1, 1), (X, y))
    oracle.assert_posterior_close(state, expected, dtype, evidence=None)
    values = np.linalg.svdvals(root)
    flat_count = 3 - np.sum(values > 1e-10)
    evidence = expected.unnormalised_log_evidence + np.sum(np.log(values[values > 1e-10]))
    evidence -= math.lgamma(1 + flat_count / 2)
    assert_close(state.restricted_log_evidence, evidence, dtype)
    assert np.isfinite(state.log_evidence) == (name == "tall")


def test_evidence_is_accurate_when_the_precision_is_singular_in_float32(float32):
    root = np.array([[1, 1], [0, 2**-14]], np.float32)
    prior = cx.NormalGamma.from_root(jnp.zeros(2), jnp.asarray(root), 1, 1)
    data = problems.X_SMALL, problems.Y_SMALL
    expected = oracle.compute_posterior((np.zeros(2), root.T.astype(float) @ root, 1, 1), data)
    assert_close(cx.update(prior, *data).log_evidence, expected.log_evidence, "float32")


def test_derivatives_follow_a_moving_null_space(second_order):
    def compute_evidence(root):
        return cx.update(
            cx.NormalGamma.from_root(MEAN, root, 1.0, 1.0), X, y
        ).restricted_log_evidence

    def compute_expected(root):
        precision, shift = X.T @ X + root.T @ root, X.T @ y + root.T @ root @ MEAN
        squares = y @ y + jnp.sum((root @ MEAN) ** 2) - shift @ jnp.linalg.solve(precision, shift)
        log_ratio = jnp.linalg.slogdet(root @ root.T)[1] - jnp.linalg.slogdet(precision)[1]
        return log_ratio / 2 - 5.5 * jnp.log(1 + squares / 2)

    differentiate, root = jax.hessian if second_order else jax.grad, ROOTS["differences"]
    actual = jax.jit(differentiate(compute_evidence))(root)
    assert_close(actual, jax.jit(differentiate(compute_expected))(root))


def test_an_invalid_root_raises_or_gives_nan():
    with pytest.raises(ValueError, match=r"root must have shape \(m, 3\).*\(3, 2\)"):
        cx.NormalGamma.from_root(MEAN, np.ones((3, 2)), 1, 1)
    root = ROOTS["tall"] * np.nan
    with pytest.raises(ValueError, match="root must be finite"):
        cx.NormalGamma.from_root(MEAN, root, 1, 1)
    assert np.isnan(jax.jit(cx.NormalGamma.from_root)(MEAN, root, 1.0, 1.0).mean).all()
