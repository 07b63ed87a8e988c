"""The CPU kernels within XLA's runtime, and on other hosts."""

import ctypes
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import llvmlite.binding as llvm
import numpy as np
import pytest

import conjax as cx
from conjax._kernels import cpu
from conjax._kernels.cpu import ffi, launch, target
from conjax._kernels.emitter import optimize_module
from tests import problems
from tests.kernels import problems as operands
from tests.oracle import assert_close

pytestmark = pytest.mark.usefixtures("on_cpu")

HEADER = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
STRUCTS = [
    *(each for each in vars(ffi).values() if isinstance(each, type(ctypes.Structure))),
    *ffi.ARGUMENTS.values(),
]


def read_fields(name):
    """The names and C types of a struct's fields in XLA's header."""
    text = re.sub(r"//.*", "", HEADER.read_text())
    body = re.search(rf"struct {name} \{{(.*?)\}}", text, re.DOTALL)[1]
    body = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"\1* \1", body)
    return [tuple(field.rsplit(maxsplit=1)[::-1]) for field in body.split(";")[:-1]]


@pytest.mark.parametrize("struct", STRUCTS, ids=lambda struct: struct.__name__)
def test_structs_start_as_in_the_header(struct):
    declared = read_fields(struct.__name__)[: len(struct._fields_)]
    for (name, type_), (c_name, c_type) in zip(struct._fields_, declared, strict=True):
        assert name == c_name
        if issubclass(type_, ctypes.Structure):
            assert type_.__name__ == c_type.strip()
            assert len(type_._fields_) == len(read_fields(type_.__name__))
        else:
            # The other types are `int`, `uint32_t` and enumerations.
            is_wide = c_type.strip().endswith(("*", "size_t", "int64_t"))
            assert ctypes.sizeof(type_) == (8 if is_wide else 4)


def test_constants_are_those_of_the_header():
    text = HEADER.read_text()
    assert re.search(rf"Extension_Metadata = {ffi.METADATA_EXTENSION}\b", text)
    major, minor = (
        int(re.search(rf"define XLA_FFI_API_{x} (\d+)", text)[1]) for x in ("MAJOR", "MINOR")
    )
    assert ffi.API_VERSION[0] == major and ffi.API_VERSION[1] <= minor


@pytest.mark.parametrize(
    "host",
    [
        target.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", 2),
        target.Target("arm64-apple-darwin", "apple-m1", "", 2),
        target.Target("x86_64-pc-windows-msvc", "haswell", "", 4),
        target.Target("x86_64-unknown-linux-gnu", "icelake-server", "", 8),
    ],
    ids=lambda host: host.name,
)
def test_kernels_compile_for_other_hosts_without_a_library(host, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    listings = []

    def compile_module(kernel, operand_types, result_types):
        source, scratch_size = launch.emit_module(kernel, operand_types, result_types)
        machine = host.create_machine()
        listings.append(machine.emit_assembly(optimize_module(source, machine)))
        return launch.Module("unregistered", None, scratch_size)

    monkeypatch.setattr(target, "get_host_target", lambda: host)
    monkeypatch.setattr(launch, "_get_module", compile_module)

    def run_all(factor, rows, arrays):
        (root, _), (projection, _), _ = cpu.update_qr(factor, rows)
        cpu.solve_triangular(root, projection, transpose=False)
        cpu.find_dependent_columns(root, root[:, 0], root[:, 0] > 0, tolerance=1e-6)
        cpu.combine_basis_columns(*arrays)
        cpu.rotate_until_orthogonal(root, root[:, :1, :1])

    rng = np.random.default_rng(0)
    update = operands.draw_update(rng, "float32", 1, 5000, 9, 1, True, False)
    jax.eval_shape(run_all, *update, operands.draw_basis_operands(rng, "float32", 1, 9, 9, 9))
    assert len(listings) == 6
    for listing in listings:
        assert not re.search(r"mem(set|cpy|move)|bzero|chkstk|\s_?(sqrt|fma)\b", listing)


def test_a_new_batch_size_reuses_the_machine_code():
    def get_targets(model_count, n):
        X, y = problems.draw_gaussian_data(np.random.default_rng(0), n, 3, (model_count,))
        fit = jax.jit(jax.vmap(lambda X, y: cx.update(cx.flat_prior(3), X, y).mean))
        return set(re.findall(r"@(conjax_\w+)", fit.lower(X, y).as_text()))

    assert len(get_targets(20, 48)) == 3
    assert get_targets(20, 48) == get_targets(301, 96)


def test_threads_compile_and_run_kernels_at_once():
    def fit(seed):
        p = 5 + seed % 3
        X, y = problems.draw_gaussian_data(np.random.default_rng(seed), 61, p, (1500,))
        with jax.default_device("cpu"):
            run = jax.jit(jax.vmap(lambda X, y: cx.update(cx.flat_prior(p), X, y).mean))
            means = [run(X, y) for _ in range(5)]
        for mean in means:
            assert_close(mean, np.linalg.solve(X.mT @ X, X.mT @ y[..., None])[..., 0])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(fit, range(6), timeout=300))


FIT_WITH_CACHE = """
import sys, jax, numpy as np, conjax as cx

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
state = cx.update(cx.NormalGamma(np.zeros(2), 1, 1, 1), [[1, 0], [1, 1], [1, 2]], [1, 2, 4])
print(*np.asarray(state.mean), sum(event.endswith("cache_misses") for event in events))
"""


def test_the_persistent_cache_serves_a_new_process(tmp_path):
    command = [sys.executable, "-c", FIT_WITH_CACHE, tmp_path]
    for has_misses in (True, False):
        *mean, miss_count = map(float, subprocess.check_output(command, timeout=300).split())
        assert_close(mean, [4 / 5, 19 / 15], "float32")
        assert bool(miss_count) == has_misses
