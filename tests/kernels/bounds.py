"""Runs the kernels on drawn shapes, with every buffer against a guard page.

A kernel that leaves a buffer kills the process, so `test_bounds.py` runs this in one of its own:
`python -m tests.kernels.bounds BACKEND`.
"""

import ctypes
import functools
import sys

import jax
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from conjax._kernels import cpu, cuda
from conjax._kernels.cpu import ffi, target
from conjax._kernels.cpu import launch as cpu_launch
from conjax._kernels.cuda import launch as cuda_launch
from tests.kernels import cuda_emulator
from tests.kernels import problems as operands
from tests.kernels.guard_pages import allocate_guarded, copy_guarded
from tests.oracle import assert_close


def call_handler(side, module, arrays, result_types):
    """Replaces `cpu.launch.run_module`. It calls the handler as XLA does, for one worker."""
    arguments = [copy_guarded(np.asarray(array), side) for array in arrays]
    results = [allocate_guarded(like.shape, like.dtype, side) for like in result_types]
    schedule = cpu_launch.Schedule.from_buffer(arguments[0])
    if side == "end":
        # The scratch memory of the one worker must end at the guard page.
        size = len(results[-1]) - (schedule.max_workers - 1) * module.scratch_size
        results[-1] = results[-1][-size:]
    schedule.max_workers = 1
    buffers = [ffi.Buffer(data=array.ctypes.data) for array in arguments + results]
    addresses = np.array([ctypes.addressof(buffer) for buffer in buffers])
    frame = ffi.CallFrame(
        args=ffi.Args(args=addresses.ctypes.data),
        rets=ffi.Rets(rets=addresses[len(arguments) :].ctypes.data),
    )
    function_type = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    assert not function_type(module.engine.get_function_address("handler"))(ctypes.byref(frame))
    return [result.copy() for result in results]


@settings(derandomize=True, deadline=None, max_examples=14, database=None)
@given(
    model_count=st.sampled_from([1, 2, 3, 7, 9]),
    n=st.sampled_from([1, 2, 3, 5, 13, 17, 33]),
    p=st.sampled_from([1, 2, 3, 5, 7, 9, 17]),
    k=st.sampled_from([1, 2, 3, 9, 33, 131]),
    has_scale=st.booleans(),
    has_shared_prior=st.booleans(),
    dtype=st.sampled_from(["float32", "float64"]),
)
@example(model_count=1, n=1031, p=3, k=2, has_scale=True, has_shared_prior=True, dtype="float32")
@example(model_count=1, n=3, p=83, k=1, has_scale=True, has_shared_prior=False, dtype="float64")
@example(model_count=2, n=67, p=83, k=2, has_scale=True, has_shared_prior=True, dtype="float32")
def check_kernels(backend, model_count, n, p, k, has_scale, has_shared_prior, dtype):
    rng = np.random.default_rng(0)
    shape = model_count, n, p, k
    factor, rows = operands.draw_update(rng, dtype, *shape, has_scale, has_shared_prior)
    arrays = operands.draw_basis_operands(rng, dtype, model_count, n, min(p, 17), min(k, 9))
    for side in ("start", "end"):
        cpu_launch.run_module = functools.partial(call_handler, side)
        cuda_launch.run_module = functools.partial(cuda_emulator.run_module, side=side)
        result = backend.update_qr(factor, rows)
        operands.assert_is_qr(result, factor, rows)
        root, projection = result.root.value, result.projection.value
        assert_close(
            backend.combine_basis_columns(*arrays), operands.combine_basis_columns(*arrays), dtype
        )
        if p > 32:
            continue
        matrix = np.concatenate([root, projection], axis=2)
        rotated, _ = backend.rotate_until_orthogonal(matrix, np.ones((1, 1, 1), dtype))
        assert_close(np.sum(np.square(rotated), axis=1), np.sum(matrix**2, axis=1), dtype)
        solution = backend.solve_triangular(root, projection, transpose=False)
        assert_close(solution, np.linalg.solve(np.asarray(root, float), projection), dtype)
        flags = backend.find_dependent_columns(
            root, np.zeros((1, p), dtype), np.ones((1, p), bool), tolerance=1e-6
        )
        np.testing.assert_array_equal(flags, np.zeros((2, model_count, p), bool))


def main(name):
    jax.config.update("jax_enable_x64", True)
    if name != "cuda":
        host = target.get_host_target()._replace(lane_count=int(name.removeprefix("cpu")))
        target.get_host_target = lambda: host
    check_kernels(cuda if name == "cuda" else cpu)


if __name__ == "__main__":
    main(sys.argv[1])
