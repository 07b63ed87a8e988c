"""Bounds the number of compiled programs that conjax keeps alive.

A program holds up to 150 memory maps, and Linux allows a process 65,530. JAX keeps thousands of
programs, so calls outside `jit` with ever new shapes would end the process.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import jax

MAX_TRACES = 256
"""After this many traces of its functions, conjax drops their programs. Each has at most one."""

_functions: weakref.WeakSet = weakref.WeakSet()
_trace_numbers = itertools.count(1)


def jit(function: Callable, **options: Any) -> Callable[..., Any]:
    """`jax.jit`, for a function that users reach outside of their own `jit`."""

    @functools.wraps(function)
    def count_and_call(*arguments: Any, **keywords: Any) -> Any:
        if next(_trace_numbers) % MAX_TRACES == 0:
            for each in list(_functions):
                each.clear_cache()
        return function(*arguments, **keywords)

    compiled = jax.jit(count_and_call, **options)
    _functions.add(compiled)
    return compiled
