"""Derivatives against finite differences."""

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from tests.compilations import jit_unoptimized


def _compute_central_differences(function, point, direction, step=1e-4):
    """Fourth-order central differences of the first two results of `function`."""
    values = [
        function(point + offset * step * direction, direction)[:2] for offset in (-2, -1, 1, 2)
    ]
    return jax.tree.map(
        lambda a, b, c, d: (a - 8 * b + 8 * c - d) / (12 * step), *jax.device_get(values)
    )


def assert_derivatives_match_differences(function, *points, second_order=True):
    """For a scalar function, in forward and reverse mode, at each tuple of arguments."""
    unravel = ravel_pytree(points[0])[1]

    def evaluate_raveled(vector):
        return function(*unravel(vector))

    def compute_derivatives(vector, direction):
        def compute_gradient(point):
            value, gradient = jax.value_and_grad(evaluate_raveled)(point)
            return gradient, value

        forward = jax.jvp(evaluate_raveled, (vector,), (direction,))[1]
        if not second_order:
            return *compute_gradient(vector), forward, []
        gradient, backward, value = jax.vjp(compute_gradient, vector, has_aux=True)
        over_reverse = jax.jvp(compute_gradient, (vector,), (direction,), has_aux=True)[1]
        return gradient, value, forward, [over_reverse, *backward(direction)]

    # In one program, the derivatives share their kernels.
    compiled = jit_unoptimized(compute_derivatives)
    rng = np.random.default_rng(0)
    for point in points:
        vector = np.asarray(ravel_pytree(point)[0])
        direction = rng.normal(size=len(vector)) / len(vector) ** 0.5
        gradient, _, forward, hessian_products = compiled(vector, direction)
        expected_hessian_product, expected_slope = _compute_central_differences(
            compiled, vector, direction
        )
        assert np.isfinite(expected_slope)
        np.testing.assert_allclose([gradient @ direction, forward], expected_slope, rtol=1e-7)
        for actual in hessian_products:
            np.testing.assert_allclose(
                actual, expected_hessian_product, atol=1e-7 * np.abs(expected_hessian_product).max()
            )
