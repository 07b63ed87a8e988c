import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import conjax as cx
from tests import oracle, problems
from tests.derivatives import assert_derivatives_match_differences
from tests.oracle import assert_close, assert_posterior_close


def test_unsorted_skewed_empty_and_one_row_groups_match_the_oracle(dtype):
    rng = np.random.default_rng(0)
    sizes = [0, 1, 700, 3, 0, 64, 65, 130, 2, 0]
    groups = rng.permutation(np.repeat(np.arange(10), sizes))
    hyperparameters = problems.draw_prior(rng, 3)
    X, y = problems.draw_gaussian_data(rng, len(groups), 3)
    weights = rng.uniform(0.5, 2, len(y))
    mask = rng.uniform(size=len(y)) < 0.9
    Y = np.where(mask[:, None], np.c_[-y, y], np.nan)
    statistics = cx.compress_groups(X, Y, np.where(mask, groups, -1), 10, weights, mask)
    states = cx.condition(cx.NormalGamma(*hyperparameters), statistics)
    np.testing.assert_array_equal(statistics.count, np.bincount(groups[mask], minlength=10))
    means, log_evidence = np.asarray(states.mean), np.asarray(states.log_evidence)
    for group, j in np.ndindex(10, 2):
        rows = mask & (groups == group)
        if not rows.any():
            assert_close(means[group, j], hyperparameters[0], dtype)
            assert log_evidence[group, j] == 0
            continue
        roots = np.sqrt(weights[rows])
        expected = oracle.compute_posterior(
            hyperparameters, (X[rows] * roots[:, None], Y[rows, j] * roots)
        )
        assert_close(means[group, j], expected.mean, dtype)
        assert_close(log_evidence[group, j], expected.log_evidence + np.log(roots).sum(), dtype)


def test_many_rows_are_compressed_in_bounded_memory(float32):
    rng = np.random.default_rng(1)
    n = 200_000
    num_groups = 3000
    groups = np.where(rng.uniform(size=n) < 0.5, 17, rng.integers(0, num_groups, n))
    X, y = problems.draw_gaussian_data(rng, n, 2)
    y[np.argmax(groups == 5)] = np.nan
    compiled = (
        jax.jit(lambda *data: cx.compress_groups(*data, num_groups)).lower(X, y, groups).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 20 * X.nbytes
    states = cx.condition(cx.flat_prior(2), compiled(X, y, groups))
    np.testing.assert_array_equal(np.flatnonzero(~states.ok), [5])
    valid = np.delete(np.arange(num_groups), 5)
    expected = [np.linalg.lstsq(X[rows], y[rows])[0] for rows in (groups == i for i in valid)]
    oracle.assert_each_close(np.asarray(states.mean)[valid], expected, "float32")


def test_chem97_equals_a_loop_over_schools(reference_data):
    table = pd.read_csv(reference_data / "chem97.csv")
    X = np.c_[np.ones(len(table)), table["gcsecnt"], table["gender"] == "F", table["age"]]
    y = table["score"].to_numpy(float)
    schools = table["school"].to_numpy() - 1
    statistics = cx.compress_groups(X, y, schools, 2410)
    flat, ridge = (
        cx.condition(prior, statistics)
        for prior in (cx.flat_prior(4), cx.NormalGamma(np.zeros(4), 1, 1, 1))
    )
    for school, (flat_mean, ridge_mean) in enumerate(
        zip(np.asarray(flat.mean), np.asarray(ridge.mean), strict=True)
    ):
        design, response = X[schools == school], y[schools == school]
        assert_close(
            ridge_mean, np.linalg.solve(design.T @ design + np.eye(4), design.T @ response)
        )
        solution, _, rank, _ = np.linalg.lstsq(design, response, rcond=1e-11)
        np.testing.assert_allclose(
            flat_mean, solution if rank == 4 else np.nan, rtol=1e-9, atol=1e-9
        )


@pytest.mark.parametrize("invalid_id", [-1, 2, 2**32])
def test_an_id_out_of_range_raises_or_gives_nan(invalid_id):
    X = problems.X_SMALL
    y = problems.Y_SMALL
    groups = np.array([0, invalid_id, 1])
    with pytest.raises(ValueError, match="between 0 and num_groups - 1 = 1"):
        cx.compress_groups(X, y, groups, 2)
    traced = jax.jit(lambda groups: cx.compress_groups(X, y, groups, 2))(groups)
    assert np.isnan(cx.condition(cx.NormalGamma(*problems.UNIT_PRIOR), traced).mean).all()


def test_text_ids_and_correlated_noise_raise_and_zero_rows_give_the_prior():
    X, y = problems.X_SMALL, problems.Y_SMALL
    with pytest.raises(TypeError, match="np.unique"):
        cx.compress_groups(X, y, ["a", "b", "a"], 2)
    with pytest.raises(ValueError, match="independent noise"):
        cx.compress_groups(X, y, [0, 0, 1], 2, cx.AR(0.5))
    prior = cx.NormalGamma(*problems.UNIT_PRIOR)
    assert_posterior_close(cx.condition(prior, cx.compress_groups(X[:0], y[:0], [], 2))[1], prior)


@pytest.mark.slow
def test_derivatives_match_finite_differences(second_order):
    rng = np.random.default_rng(2)
    groups = rng.permutation(np.repeat([0, 1, 3], [30, 1, 4]))

    def compute_evidence(X, y, weights):
        statistics = cx.compress_groups(X, y, groups, 4, weights)
        return jnp.sum(cx.condition(cx.NormalGamma(jnp.ones(2), 1, 1, 1), statistics).log_evidence)

    assert_derivatives_match_differences(
        compute_evidence,
        (*problems.draw_gaussian_data(rng, 35, 2), rng.uniform(1, 2, 35)),
        second_order=second_order,
    )


def test_a_gpu_sorts_in_parallel(float32):
    grouped = jax.jit(lambda X, y, ids: cx.compress_groups(X, y, ids, 5).count)
    data = np.ones((50, 2)), np.ones(50), np.zeros(50, int)
    for platform, sorts in [("cuda", True), ("cpu", False)]:
        program = jax.export.export(grouped, platforms=[platform])(*data).mlir_module()
        assert ("stablehlo.sort" in program) == sorts


def test_groups_are_processed_in_chunks_only_on_a_cpu(float32):
    @jax.jit
    def compute_tuned_means(X, y, ids):
        prior = cx.NormalGamma(np.zeros(3), 1, 1, 1)
        return cx.empirical_bayes(prior, cx.compress_groups(X, y, ids, 5000)).posterior.mean

    data = np.ones((300_000, 3)), np.ones(300_000), np.zeros(300_000, int)
    for platform in ("cuda", "cpu"):
        program = jax.export.export(compute_tuned_means, platforms=[platform])(*data).mlir_module()
        # The gathered rows of all chunks, and the search's singular values of all models.
        for full_tensor in ("tensor<12500x40x3xf32>", "tensor<3x5000xf32>"):
            assert (full_tensor in program) == (platform == "cuda")


def test_vmap_over_groupings_gives_the_means_of_each(float32):
    ids = np.random.default_rng(0).integers(3, size=(2, 30))
    y = np.arange(30.0)
    prior = cx.flat_prior(1)
    statistics = jax.vmap(lambda ids: cx.compress_groups(np.ones((30, 1)), y, ids, 3))(ids)
    means = [[y[grouping == group].mean() for group in range(3)] for grouping in ids]
    np.testing.assert_allclose(cx.condition(prior, statistics).mean[..., 0], means, rtol=2e-5)
