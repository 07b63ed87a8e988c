import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import conjax as cx
from tests import oracle, problems
from tests.derivatives import assert_derivatives_match_differences


def reduce_to_scalar(state):
    fields = state.mean, state.b, state.std, state.precision, state.restricted_log_evidence
    return sum(jnp.sum(jnp.sin(field)) for field in fields)


def fit_by_update(prior, X, y):
    return cx.update(prior, X, y)


def fit_by_merge(prior, X, y):
    return cx.condition(prior, cx.merge(cx.compress(X[:1], y[:1]), cx.compress(X[1:], y[1:])))


def fit_by_rows(prior, X, y):
    return cx.scan(prior, X[:, None], y[:, None], history=True)[-1]


def fit_by_axis(prior, X, y):
    return cx.condition(prior, cx.merge(jax.vmap(cx.compress)(X[:, None], y[:, None]), axis=0))


def fit_by_combine(prior, X, y):
    return cx.combine(prior, cx.update(prior, X[:1], y[:1]), cx.update(prior, X[1:], y[1:]))


def fit_by_restart(prior, X, y):
    return cx.update(cx.update(prior, X[:1], y[:1]).as_prior(), X[1:], y[1:])


def get_fit_id(fit):
    return fit.__name__.removeprefix("fit_")


def generate_degenerate_data(rng):
    X, y = problems.draw_gaussian_data(rng, 6, 3)
    yield X, y
    yield X, X @ [1, 2, 3.0]
    yield np.c_[X[:, :2], X[:, 0] - X[:, 1]], y
    yield X * [1, 0, 1], 0 * y
    yield X * (np.arange(6) < 2)[:, None], y * (np.arange(6) < 2)


@pytest.mark.slow_cases("*by_update", "*by_axis", "*by_rows")
@pytest.mark.parametrize(
    "fit",
    [fit_by_update, fit_by_merge, fit_by_rows, fit_by_axis, fit_by_combine, fit_by_restart],
    ids=get_fit_id,
)
def test_derivatives_of_every_entry_point_at_any_rank(second_order, fit):
    rng = np.random.default_rng(0)

    def compute_loss(X, y, mean, precision, a, b):
        return reduce_to_scalar(fit(cx.NormalGamma(mean, precision, a, b), X, y))

    points = [
        (*data, rng.normal(size=3), np.array([1, 2, 0.5]), 2.0, 1.0)
        for data in generate_degenerate_data(rng)
    ]
    assert_derivatives_match_differences(compute_loss, *points, second_order=second_order)


@pytest.mark.slow_cases("*-5-14-*")
@pytest.mark.parametrize(("n", "p", "responses"), [(2, 3, (2,)), (5, 14, ()), (20, 14, (3,))])
def test_derivatives_for_wide_designs_and_many_responses(second_order, n, p, responses):
    rng = np.random.default_rng(1)

    def compute_loss(X, y, root):
        return reduce_to_scalar(cx.update(cx.NormalGamma(jnp.ones(p), root @ root.T, 2, 1), X, y))

    point = (
        rng.normal(size=(n, p)),
        rng.normal(size=(n, *responses)),
        problems.draw_positive_definite(rng, p),
    )
    assert_derivatives_match_differences(compute_loss, point, second_order=second_order)


@pytest.mark.slow
@pytest.mark.parametrize("argument_index", [0, 1])
def test_derivatives_in_only_the_design_or_the_response(argument_index):
    data = problems.draw_gaussian_data(np.random.default_rng(7), 20, 3)

    def compute_loss(part):
        X, y = (part if index == argument_index else fixed for index, fixed in enumerate(data))
        return reduce_to_scalar(cx.update(cx.flat_prior(3), X, y))

    assert_derivatives_match_differences(compute_loss, (data[argument_index],))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build_precision", "masked"),
    [
        (lambda v: v[0], False),
        (lambda v: v, True),
        (lambda v: jnp.diag(v) + 0.3 * jnp.outer(v, v), True),
        (lambda v: cx.Covariance(jnp.diag(v) + 0.3 * jnp.outer(v, v)), True),
        (lambda v: cx.AR(v[:2] / 4), False),
        (lambda v: cx.AR(v[:2] / 4), True),
    ],
    ids=["scalar", "weights", "precision", "covariance", "AR", "masked AR"],
)
def test_derivatives_in_noise_and_nuisance_under_a_flat_prior(
    second_order, build_precision, masked
):
    rng = np.random.default_rng(2)
    mask = np.arange(9) % 4 != 1 if masked else None
    holes = np.where(mask, 0, np.nan) if masked else np.zeros(9)

    def compute_loss(X, y, v, Z):
        X, y, Z = X + holes[:, None], y + holes, Z + holes[:, None]
        return reduce_to_scalar(
            cx.update(cx.flat_prior(2), X, y, build_precision(v), mask, nuisance=Z)
        )

    point = (
        *problems.draw_gaussian_data(rng, 9, 2),
        rng.uniform(0.5, 1.5, 9),
        rng.normal(size=(9, 1)),
    )
    assert_derivatives_match_differences(compute_loss, point, second_order=second_order)


def test_derivatives_of_a_semidefinite_prior_whose_null_space_rotates(second_order):
    rng = np.random.default_rng(3)
    X, y = problems.draw_gaussian_data(rng, 8, 3)

    def compute_loss(root, mean):
        return reduce_to_scalar(cx.update(cx.NormalGamma(mean, root @ root.T, 2, 1), X, y))

    assert_derivatives_match_differences(
        compute_loss, (rng.normal(size=(3, 2)), rng.normal(size=3)), second_order=second_order
    )


@pytest.mark.slow
@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, None), (None, None, 0), (0, None, 0)])
def test_derivatives_through_vmap(axes):
    rng = np.random.default_rng(4)
    point = rng.uniform(1, 2, 3), *problems.draw_gaussian_data(rng, 7, 2, (3,))
    point = tuple(leaf if axis == 0 else leaf[0] for leaf, axis in zip(point, axes, strict=True))
    fit = jax.vmap(
        lambda scale, X, y: cx.update(cx.NormalGamma(jnp.ones(2), scale, 2, 1), X, y), axes
    )
    assert_derivatives_match_differences(lambda *point: reduce_to_scalar(fit(*point)), point)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fit", [cx.update, lambda prior, *data: cx.condition(prior, cx.compress(*data))]
)
def test_float32_gradients_on_uncentred_data_match_float64(fit):
    rng = np.random.default_rng(5)
    X = np.c_[np.ones(60), 2000 + rng.integers(0, 30, 60), rng.normal(size=60)].astype("float32")
    y = (X @ [5000, 2, 1] + rng.normal(size=60)).astype("float32")

    def compute_loss(weights, phi, design):
        prior = cx.flat_prior(3)
        cases = (X, weights), (X, cx.AR(phi)), (design, None)
        return sum(
            fit(prior, X.astype(prior.dtype), y, P).restricted_log_evidence for X, P in cases
        )

    expected = jax.jit(jax.grad(compute_loss, (0, 1, 2)))(np.ones(60), 0.5, X.astype(float))
    with jax.enable_x64(False):
        actual = jax.jit(jax.grad(compute_loss, (0, 1, 2)))(np.ones(60), 0.5, X)
    # Rounding y to float32 alone moves a residual by a thousandth of the noise.
    for single, double in zip(actual, expected, strict=True):
        np.testing.assert_allclose(single, double, atol=1e-2 * np.abs(double).max())


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("p", [3, 14])
def test_every_product_has_full_precision_and_nothing_calls_the_host(float32, platform, p):
    rng = np.random.default_rng(6)

    def compute_loss(X, y, V, phi, precision):
        prior = cx.NormalGamma(jnp.zeros(p), precision, 2, 1)
        state = cx.update(prior, X, y, cx.Covariance(V), nuisance=X[:, :1] ** 2)
        state = cx.update(state, X, y, cx.AR(phi), y > 0)
        state = cx.combine(prior, state, cx.condition(prior, cx.compress(X, y, V)))
        return reduce_to_scalar(state) + state.covariance.sum()

    shared = problems.draw_positive_definite(rng, 40), np.array([0.3, 0.2]), np.eye(p)
    point, unravel = ravel_pytree((*problems.draw_gaussian_data(rng, 40, p, (1000,)), *shared))
    batched = jax.jit(lambda v: jax.vmap(compute_loss, (0, 0, None, None, None))(*unravel(v)).sum())
    second_order = jax.jit(lambda v: jax.jvp(jax.value_and_grad(batched), (v,), (v,)))
    program = jax.export.export(second_order, platforms=[platform])(point).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", program)
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert not re.search(r"custom_call @\w*callback", program)


def fit_by_window(prior, X, y):
    return cx.rolling(prior, X, y, len(y))[-1]


@pytest.mark.slow_cases("*-by_merge", "*-by_rows", "*-by_combine", "*-by_window", "*float64*")
@pytest.mark.parametrize(
    "fit", [fit_by_update, fit_by_merge, fit_by_rows, fit_by_combine, fit_by_window], ids=get_fit_id
)
@pytest.mark.parametrize("dtype", ["float32", "float64"], indirect=True)
def test_derivatives_in_the_mean_of_a_narrow_prior(second_order, dtype, fit):
    rng = np.random.default_rng(8)
    X, y = (part.astype("float32") for part in problems.draw_gaussian_data(rng, 40, 3))
    centre = np.array([1.25, -3, 2])
    large_precision = 10 / np.finfo(dtype).eps

    def compute_evidence(step, precision):
        return fit(cx.NormalGamma(centre + step, precision, 2, 1), X, y).log_evidence

    derivative = jax.jit(jax.grad(jax.grad(compute_evidence) if second_order else compute_evidence))
    for precision in (
        np.diag([large_precision, 1, 0.1]),
        large_precision * problems.draw_positive_definite(rng, 3),
        np.eye(3),
    ):
        low, middle, high = (
            oracle.compute_posterior((centre + step, precision, 2, 1), (X, y)).log_evidence
            for step in (-1e-3, 0, 1e-3)
        )
        expected = (low - 2 * middle + high) / 1e-6 if second_order else (high - low) / 2e-3
        np.testing.assert_allclose(derivative(0.0, precision), expected, rtol=1e-4)


def test_an_undefined_std_does_not_affect_the_gradients_of_other_models():
    def compute_stds(precision):
        states = jax.vmap(lambda a: cx.NormalGamma(jnp.zeros(2), precision, a, 1))
        return states(jnp.array([2, 1, 0.5])).std[:, 0]

    actual, gradient = jax.jit(
        lambda precision: (
            compute_stds(precision),
            jax.grad(lambda precision: compute_stds(precision)[0])(precision),
        )
    )(4.0)
    np.testing.assert_allclose([*actual, gradient], [0.5, np.inf, np.nan, -1 / 16])
