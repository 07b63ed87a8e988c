"""Compiles an emitted kernel for a CPU, and calls it through XLA's FFI.

Machine code is specialised on a kernel's options, the dtypes, and which axes have length 1. It
reads the other lengths at run time, so a new batch size reuses it.
"""

import ctypes
import hashlib
import math
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import llvmlite.binding as llvm
import numpy as np
from jax import Array

from ..._transforms.chunks import divide_up
from ..emitter import (
    ELEMENT_TYPES,
    FLOAT64,
    INDEX,
    POINTER,
    Emitter,
    Tensor,
    Value,
    get_vector_type,
    optimize_module,
)
from .handler import Job, Schedule, emit_handler, emit_worker, get_pointers
from .target import Target

CACHE_LINE_BYTES = 64
_JOB_SIZE = divide_up(ctypes.sizeof(Job), CACHE_LINE_BYTES) * CACHE_LINE_BYTES

_CYCLES_PER_CLAIM = 2**16
_MIN_CYCLES_PER_WORKER = 2**18
"""Waking a thread for less work takes longer than doing it."""


class CpuEmitter(Emitter):
    """An emitter for one task. `scratch` is its worker's memory, since XLA's stacks are small."""

    def __init__(self, target: Target):
        super().__init__()
        self.target = target
        self.scratch = Tensor(Value(self, POINTER, "%scratch"), "i8", (), (1,))
        self.scratch_size = 0

    def prefetch(self, tensor: Tensor) -> None:
        """Starts to read the cache line of `tensor`'s first element, which may be out of bounds."""
        is_write, locality, is_data = (self.as_value(option, "i32") for option in (0, 3, 1))
        self.call("llvm.prefetch.p0", "void", tensor.pointer, is_write, locality, is_data)

    def allocate_scratch(self, lane_count: int, *shape: int) -> Tensor:
        """Uninitialised float64 memory, aligned to a cache line."""
        pointer = self.scratch.shift(self.scratch_size).pointer
        self.scratch_size += (
            divide_up(8 * lane_count * math.prod(shape), CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        )
        return Tensor.from_pointer(pointer, get_vector_type(FLOAT64, lane_count), shape)


class Kernel(NamedTuple):
    """`emit(emitter, options, task_index, operands, results)` writes one task.

    Each array is a `Tensor` there. `options` must hold all else that the code depends on.
    """

    emit: Callable[[CpuEmitter, Any, Value, Any, Any], None]
    options: Hashable
    target: Target


class Module(NamedTuple):
    name: str
    engine: llvm.ExecutionEngine
    scratch_size: int


_modules: dict[Hashable, Module] = {}
_lock = threading.Lock()


def emit_module(kernel: Kernel, operand_types: Any, result_types: Any) -> tuple[str, int]:
    """The kernel's LLVM module, and the bytes of scratch memory that a worker needs."""
    cpu = CpuEmitter(kernel.target)
    types, structure = jax.tree.flatten((operand_types, result_types))
    buffers = get_pointers(Value(cpu, POINTER, "%buffers"))
    sizes = Tensor(buffers[0], INDEX, (), (1,)).shift(len(Schedule._fields_))
    tensors = []
    for index, like in enumerate(types, start=1):
        shape = [sizes[axis] if length > 1 else 1 for axis, length in enumerate(like.shape)]
        tensors.append(Tensor.from_pointer(buffers[index], ELEMENT_TYPES[like.dtype], shape))
        sizes = sizes.shift(like.ndim)
    scratch_stride = sizes[0]
    scratch = Tensor(buffers[len(types) + 1], "i8", (), (1,))
    scratch = scratch.shift(_JOB_SIZE + Value(cpu, INDEX, "%worker") * scratch_stride)
    cpu.append(f"%scratch = bitcast {scratch.pointer} to ptr")
    for task in cpu.loop(Value(cpu, INDEX, "%start"), Value(cpu, INDEX, "%stop")):
        kernel.emit(cpu, kernel.options, task, *structure.unflatten(tensors))
    cpu.append("ret void")

    signature = "void @run_tasks(ptr %buffers, i64 %worker, i64 %start, i64 %stop)"
    # Windows would otherwise need its run-time library for a large stack frame.
    attributes = 'noinline nounwind "no-builtins" "probe-stack"="inline-asm"'
    operand_count = len(jax.tree.leaves(operand_types))
    functions = [
        cpu.get_definition(f"{signature} {attributes}"),
        emit_worker(),
        emit_handler(1 + operand_count, len(types) - operand_count + 1),
    ]
    return "\n".join([*cpu.declarations.values(), *functions]), cpu.scratch_size


def _get_module(kernel: Kernel, operand_types: Any, result_types: Any) -> Module:
    """Compiles and registers a kernel on first use. XLA never releases a handler."""
    types, structure = jax.tree.flatten((operand_types, result_types))
    key = kernel, structure, *((t.dtype, tuple(length > 1 for length in t.shape)) for t in types)
    with _lock:
        if key not in _modules:
            source, scratch_size = emit_module(kernel, operand_types, result_types)
            machine = kernel.target.create_machine()
            engine = llvm.create_mcjit_compiler(optimize_module(source, machine), machine)
            engine.finalize_object()
            # A program in the persistent cache must find exactly the code that it was compiled for.
            digest = hashlib.sha256(f"{key[0][1:]}{key[2:]}{source}".encode()).hexdigest()[:16]
            name = f"conjax_{kernel.emit.__name__.removeprefix('_emit_')}_{digest}"
            handler = ctypes.CFUNCTYPE(None)(engine.get_function_address("handler"))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
            _modules[key] = Module(name, engine, scratch_size)
        return _modules[key]


def launch_kernel(
    kernel: Kernel, operands: Any, result_types: Any, task_count: int, task_cycles: int
) -> Any:
    """Runs `kernel` on a pytree of arrays, and returns one in the form of `result_types`.

    `task_cycles` estimates the time of one task, from its arithmetic and a fixed cost for each
    column. It affects only the use of threads.
    """
    operand_types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
    module = _get_module(kernel, operand_types, result_types)
    useful_workers = task_count * task_cycles // _MIN_CYCLES_PER_WORKER
    max_workers = max(1, min(useful_workers, task_count, os.cpu_count() or 1))
    schedule = task_count, divide_up(_CYCLES_PER_CLAIM, task_cycles), max_workers
    lengths = [n for like in jax.tree.leaves((operand_types, result_types)) for n in like.shape]
    sizes = np.array([*schedule, *lengths, module.scratch_size], np.int64)
    scratch = jax.ShapeDtypeStruct((_JOB_SIZE + max_workers * module.scratch_size,), np.uint8)
    types, structure = jax.tree.flatten(result_types)
    *results, _ = run_module(module, [sizes, *jax.tree.leaves(operands)], [*types, scratch])
    return structure.unflatten(results)


def run_module(module: Module, operands: list, result_types: list) -> list[Array]:
    return list(jax.ffi.ffi_call(module.name, result_types)(*operands))
