"""The FFI handler that runs a kernel's tasks on XLA's thread pool.

The handler schedules workers, works itself, and returns a future, so it never blocks a thread.
Workers claim tasks from an atomic counter, and the last to finish completes the future. All their
state is in the call's last result, a scratch buffer that starts with a `Job`.

The kernel is a function `@run_tasks(buffers, worker_index, start, stop)`.
"""

import contextlib
from collections.abc import Iterator
from ctypes import c_int64, c_void_p

from ..emitter import INDEX, POINTER, Emitter, Operand, Tensor, Value
from . import ffi
from .ffi import Record, call_api

_MAX_BUFFER_COUNT = 24

Job = ffi.define_struct(
    "Job",
    next_task=c_int64,
    next_worker=c_int64,
    unfinished_workers=c_int64,
    api=c_void_p,
    future=c_void_p,
    buffers=c_void_p * _MAX_BUFFER_COUNT,
)

Schedule = ffi.define_struct(
    "Schedule", task_count=c_int64, tasks_per_claim=c_int64, max_workers=c_int64
)
"""The start of the call's first operand, a vector of int64."""


def get_pointers(pointer: Value) -> Tensor:
    return Tensor.from_pointer(pointer, POINTER, (_MAX_BUFFER_COUNT,))


def _fetch_and_add(job: Record, name: str, amount: Operand) -> Value:
    emitter = job.pointer.emitter
    operands = f"{job.get_address(name)}, {emitter.as_value(amount, INDEX)}"
    return emitter.emit(INDEX, f"atomicrmw add {operands} acq_rel")


@contextlib.contextmanager
def _handle_error(api: Value, error: Value) -> Iterator[None]:
    """If `error` is not null, frees it and runs the `with` block."""
    with api.emitter.when(~error.equals(0)):
        call_api(api, "Error_Destroy", error=error)
        yield


def emit_worker() -> str:
    emitter = Emitter()
    job = Record(Job, Value(emitter, POINTER, "%job"))
    buffers = job.get_address("buffers")
    schedule = Record(Schedule, get_pointers(buffers)[0])
    task_count, claim_size = schedule["task_count"], schedule["tasks_per_claim"]
    worker_index = _fetch_and_add(job, "next_worker", 1)
    # The loop ends by the `ret` within it.
    for _ in emitter.loop(0, task_count + 1):
        start = _fetch_and_add(job, "next_task", claim_size)
        with emitter.when(~(start < task_count)):
            is_last = _fetch_and_add(job, "unfinished_workers", -1).equals(1)
            with emitter.when(is_last), emitter.when(~job["future"].equals(0)):
                # This fails only if the future was completed before.
                call_api(job["api"], "Future_SetAvailable", future=job["future"])
            emitter.append("ret void")
        stop = emitter.minimum(start + claim_size, task_count)
        emitter.append(f"call void @run_tasks({buffers}, {worker_index}, {start}, {stop})")
    emitter.append("unreachable")
    return emitter.get_definition("void @worker(ptr %job) noinline")


def emit_handler(operand_count: int, result_count: int) -> str:
    emitter = Emitter()
    frame = Record(ffi.CallFrame, Value(emitter, POINTER, "%frame"))
    _emit_metadata(frame)
    buffers = [
        Record(ffi.Buffer, get_pointers(frame.get_member(name)[name])[index])["data"]
        for name, count in [("args", operand_count), ("rets", result_count)]
        for index in range(count)
    ]
    job = Record(Job, buffers[-1])
    api = frame["api"]
    for index, buffer in enumerate(buffers):
        get_pointers(job.get_address("buffers"))[index] = buffer
    for name in ("next_task", "next_worker", "future"):
        job[name] = 0
    job["unfinished_workers"] = 1
    job["api"] = api

    max_workers = Record(Schedule, buffers[0])["max_workers"]
    with emitter.when(max_workers > 1):
        thread_count = emitter.allocate(INDEX, 1)
        context = frame["ctx"]
        error, _ = call_api(
            api, "ThreadPool_NumThreads", ctx=context, num_threads=thread_count.pointer
        )
        # XLA reports an error if it runs without a thread pool.
        with _handle_error(api, error):
            thread_count[0] = 1
        error, arguments = call_api(api, "Future_Create")
        with emitter.when(~error.equals(0)):
            emitter.append(f"ret {error}")
        job["future"] = frame["future"] = arguments["future"]
        for _ in emitter.loop(1, emitter.minimum(thread_count[0], max_workers)):
            _fetch_and_add(job, "unfinished_workers", 1)
            worker = Value(emitter, POINTER, "@worker")
            error, _ = call_api(
                api, "ThreadPool_Schedule", ctx=context, task=worker, data=job.pointer
            )
            with _handle_error(api, error):
                _fetch_and_add(job, "unfinished_workers", -1)
    emitter.append(f"call void @worker({job.pointer})\nret ptr null")
    return emitter.get_definition("ptr @handler(ptr %frame)")


def _emit_metadata(frame: Record) -> None:
    """Answers the call in which XLA asks a new handler for its version."""
    emitter = frame.pointer.emitter
    extension = Record(ffi.MetadataExtension, frame["extension_start"])
    with emitter.when(~extension.pointer.equals(0)):
        kind = extension.get_member("extension_base")["type"]
        with emitter.when(kind.equals(ffi.METADATA_EXTENSION)):
            metadata = Record(ffi.Metadata, extension["metadata"])
            version = metadata.get_member("api_version")
            version["major_version"], version["minor_version"] = ffi.API_VERSION
            metadata["traits"] = 0
            emitter.append("ret ptr null")
