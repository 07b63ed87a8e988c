"""Updates from an iterable of batches."""

import pickle

import numpy as np
import pytest

import conjax as cx
from tests import oracle, problems
from tests.compilations import count_compilations
from tests.oracle import assert_close, assert_posterior_close
from tests.precisions import build_precision


@pytest.mark.slow_cases("float32")
def test_stream_accepts_every_form_of_precision(dtype, capsys):
    rng = np.random.default_rng(0)
    hyperparameters = problems.draw_prior(rng, 2)
    forms = [(5, "none"), (7, "AR3"), (1, "scalar"), (6, "user"), (9, "weights")]
    parts = [
        (problems.draw_gaussian_data(rng, n, 2), build_precision(name, n)) for n, name in forms
    ]
    batches = [
        (np.zeros((0, 2)), []),
        *((*data, P) for data, (P, _) in parts),
        ([[1, np.nan]], [1], 0),
    ]
    state = cx.stream(cx.NormalGamma(*hyperparameters), iter(batches), progress=True)
    assert_posterior_close(
        state,
        oracle.compute_posterior(hyperparameters, *((*data, V) for data, (_, V) in parts)),
        dtype,
    )
    assert "7batch" in capsys.readouterr().err


def test_uneven_batches_from_a_reused_array_compile_once():
    X, y = problems.draw_gaussian_data(np.random.default_rng(1), 1_500_000, 2)
    boundaries = np.r_[0, np.cumsum(np.arange(300)), len(y)]

    def generate_batches():
        buffer = np.empty_like(X)
        for start, stop in zip(boundaries, boundaries[1:], strict=False):
            buffer[: stop - start] = X[start:stop]
            yield buffer[: stop - start], y[start:stop]

    prior = cx.flat_prior(2)
    with count_compilations() as compilations:
        state = cx.stream(prior, generate_batches())
    assert len(compilations) <= 1
    assert_close(state.mean, np.linalg.lstsq(X, y)[0])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (([[1, 2], [3, np.inf]], [1, 2]), "row 1 of X is NaN or inf"),
        (([[1, 2, 3]], [1]), "3 columns"),
        (([[1, 2]], [[1, 2]]), "2 responses"),
        (([[1, 2]], [1], -1), "weights"),
        (np.ones((2, 2)), "must be a tuple"),
        (OSError("disk is gone"), "OSError: disk is gone"),
    ],
)
def test_stream_error_holds_the_state_before_the_invalid_batch(bad, cause):
    prior = cx.NormalGamma(*problems.UNIT_PRIOR)
    valid_batch = (problems.X_SMALL, problems.Y_SMALL)

    def generate_batches():
        yield from (valid_batch, valid_batch)
        if isinstance(bad, OSError):
            raise bad
        yield bad

    with pytest.raises(cx.StreamError, match=f"Batch 2 .*{cause}") as caught:
        cx.stream(prior, generate_batches())
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.position == 2
    assert_posterior_close(error.state, cx.update(cx.update(prior, *valid_batch), *valid_batch))


@pytest.mark.slow
def test_a_stream_keeps_the_products_between_correlated_responses():
    X, Y = np.random.default_rng(0).normal(size=(2, 9, 2))
    prior = cx.NormalWishart(np.zeros((2, 2)), 0.0, -2, 0.0)
    state = cx.stream(prior, [(X[:4], Y[:4]), (X[4:], Y[4:])])
    errors = Y - X @ np.linalg.lstsq(X, Y)[0]
    np.testing.assert_allclose(state.scale, errors.T @ errors, rtol=1e-11)
