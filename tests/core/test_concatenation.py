import jax
import numpy as np
import pytest

import conjax as cx
from tests.oracle import assert_close


def build_prior(value, dtype="float64"):
    return cx.NormalGamma(np.full(2, value, dtype), 1.0, value, 1.0)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_batches_keep_their_models_in_order(transform):
    @transform
    def build_batches(first, second):
        row = cx.concatenate_states([first.repeat_models(2), second])
        return row, cx.concatenate_states([row.repeat_models(2), row[::-1].repeat_models(2)], -1)

    row, table = build_batches(build_prior(1.0, "float32"), build_prior(2.0))
    assert row.dtype == np.float64
    assert_close(row.mean, [[1, 1], [1, 1], [2, 2]])
    assert_close(table.a, [[1, 1, 2, 2, 1, 1]] * 2)


def test_states_that_do_not_agree_raise():
    prior = build_prior(1.0)
    pair = prior.repeat_models(2)
    cases = [
        ([], 0, "at least one state"),
        ([prior, 1.0], 0, r"states\[1\] must be a NormalGamma"),
        ([prior, cx.flat_prior(3)], 0, "as many coefficients"),
        ([prior, cx.NormalGamma.from_known_variance(np.zeros(2), 1.0, 1.0)], 0, "known variance"),
        ([pair, pair], 1, "axis is 1"),
        ([pair.repeat_models(2), pair], 0, r"batch shape \(2,\)"),
    ]
    for states, axis, message in cases:
        with pytest.raises((TypeError, ValueError), match=message):
            cx.concatenate_states(states, axis)
    with pytest.raises(ValueError, match="count must be an integer of at least 1"):
        prior.repeat_models(0)
