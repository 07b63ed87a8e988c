import contextlib

import jax


@contextlib.contextmanager
def count_compilations():
    """A list that gains an entry for each program that XLA compiles."""
    compilations = []

    def record_compilation(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            compilations.append(duration)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        yield compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)


def jit_unoptimized(function):
    """`jax.jit`, for a test whose time is all compilation, and which no optimisation affects."""
    options = {
        "xla_backend_optimization_level": 0,
        "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",
    }
    return jax.jit(function, compiler_options=options)
