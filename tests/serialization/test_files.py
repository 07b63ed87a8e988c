import os
import pickle
import stat
from pathlib import Path

import chex
import jax
import joblib
import numpy as np
import pytest

import conjax as cx
from conjax.migrations import load_pickle
from tests import problems
from tests.oracle import assert_close

X, y = problems.X_SMALL, problems.Y_SMALL
RELEASED_DIRECTORY = Path(__file__).with_name("released")


@pytest.fixture
def saved_path(tmp_path):
    cx.save(tmp_path / "state", cx.update(cx.NormalGamma(*problems.UNIT_PRIOR), X, y))
    return tmp_path / "state"


def test_round_trips_are_exact(dtype, tmp_path):
    rng = np.random.default_rng(0)
    statistics = jax.vmap(cx.compress)(rng.normal(size=(4, 3, 2)), rng.normal(size=(4, 3, 5)))
    for value in (
        statistics,
        cx.condition(cx.flat_prior(2), statistics),
        cx.update(cx.flat_prior(2), X, y),
    ):
        cx.save(tmp_path / "value.npz", value)
        chex.assert_trees_all_equal(cx.load(tmp_path / "value.npz"), value, strict=True)
    assert os.listdir(tmp_path) == ["value.npz"]


def test_version_1_loads():
    state = cx.load(Path(__file__).with_name("version_1.npz"))
    assert_close(state.mean, [[[4 / 5, 19 / 15], [-4 / 5, -19 / 15]]])
    assert_close(state.log_evidence, [[-5.979864068140] * 2])
    assert_close(cx.update(state, X, np.c_[y, -y]).precision, [[[7, 6], [6, 11]]])


def test_a_failed_save_leaves_the_old_file(saved_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("disk is full")

    before = saved_path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="disk is full"):
        cx.save(saved_path, cx.flat_prior(5))
    assert saved_path.read_bytes() == before and os.listdir(saved_path.parent) == ["state"]


def test_a_missing_directory_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no directory .*absent"):
        cx.save(tmp_path / "absent" / "state.npz", cx.flat_prior(2))


def test_overwriting_keeps_symlinks_and_permissions(saved_path):
    saved_path.chmod(0o600)
    saved_path.with_name("link").symlink_to(saved_path)
    cx.save(saved_path.with_name("link"), cx.flat_prior(5))
    assert cx.load(saved_path).num_coefficients == 5 and saved_path.stat().st_mode & 0o777 == 0o600


def test_truncated_or_corrupted_files_raise(saved_path):
    contents = saved_path.read_bytes()
    altered = contents.replace(np.float64(3).tobytes(), np.float64(4).tobytes())
    for damaged in (b"", b"a,b\n1,2\n", contents[: len(contents) // 2], contents[:-1], altered):
        saved_path.write_bytes(damaged)
        with pytest.raises(ValueError, match="truncated, damaged or not an .npz"):
            cx.load(saved_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": None}, "not a conjax file"),
        ({"version": 3}, "version 3, which needs a newer conjax"),
        ({"root": None}, "lacks root"),
        ({"root": np.eye(3)}, r"root has shape \(3, 3\)"),
        ({"root": np.array([{}])}, "plain arrays"),
    ],
)
def test_other_formats_and_newer_versions_raise(saved_path, change, cause):
    with np.load(saved_path) as stored:
        arrays = {
            name: array for name, array in (dict(stored) | change).items() if array is not None
        }
    np.savez(saved_path.with_name("changed.npz"), **arrays)
    with pytest.raises(ValueError, match=cause):
        cx.load(saved_path.with_name("changed.npz"))


def test_float64_is_not_silently_rounded(saved_path):
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        cx.load(saved_path)
    state = cx.load(saved_path)
    with jax.enable_x64(False):
        unpickled = pickle.loads(pickle.dumps(state))
    chex.assert_trees_all_equal(unpickled, state, strict=True)


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_a_save_keeps_permissions_and_is_durable(saved_path, monkeypatch, mode):
    saved_path.chmod(mode)
    state = cx.load(saved_path)
    synced = []
    fsync = os.fsync

    def record_sync(descriptor):
        synced.append(os.fstat(descriptor))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_sync)
    cx.save(saved_path, state)
    temporary, directory = synced
    assert stat.S_IMODE(temporary.st_mode) == stat.S_IMODE(saved_path.stat().st_mode) == mode
    assert os.path.samestat(directory, saved_path.parent.stat())


@pytest.mark.parametrize(
    "path", sorted(RELEASED_DIRECTORY.glob("stat*")), ids=lambda path: path.name
)
def test_files_of_the_first_release_load(path):
    dtype = path.stem.split("_")[1]
    with (
        jax.enable_x64(dtype == "float64"),
        np.load(RELEASED_DIRECTORY / "expected.npz") as expected,
    ):
        value = cx.load(path) if path.suffix == ".npz" else load_pickle(path)
        fields = ["mean", "precision", "a", "b"]
        if isinstance(value, cx.Statistics):
            value = cx.condition(cx.flat_prior(3), value)
        else:
            fields.append("log_evidence")
        for field in fields:
            assert_close(getattr(value, field), expected[f"{path.stem}_{field}"], dtype)


@pytest.mark.parametrize("load", [pickle.load, joblib.load])
def test_an_estimator_of_the_first_release_loads(float32, load):
    model = load_pickle(RELEASED_DIRECTORY / "estimator.pickle", load)
    with np.load(RELEASED_DIRECTORY / "expected.npz") as expected:
        mean = np.r_[expected["estimator_intercept"], expected["estimator_coef"]]
    assert_close(model.posterior_.mean, mean, "float32")
    predicted, std = model.predict(np.eye(3), return_std=True)
    assert_close(predicted, mean[0] + mean[1:])
    assert np.all(model.partial_fit(np.eye(3), predicted).predict(np.eye(3), True)[1] < std)


def test_flat_directions_of_the_first_release_keep_their_evidence(float32):
    """A batch of a diagonal and a difference prior, each with b₀ = 0 and b₀ = 2."""
    result, layer, expected = load_pickle(RELEASED_DIRECTORY / "flat_directions.pickle")
    for state in (result.posterior, cx.load(RELEASED_DIRECTORY / "flat_directions.npz")):
        assert_close(state.restricted_log_evidence, expected, "float32")
    assert isinstance(result, cx.TunedPrior)
    assert_close(layer.prior().precision, np.eye(2), "float32")
