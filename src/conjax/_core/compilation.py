"""Compiles a function of a data set.

Concrete float64 input is factored in float64, and only the result is rounded to float32. Rounding
the input would lose whatever varies little beside its mean, such as the trend of a timestamp. The
factor keeps that in entries of its own, and its rounding errors hold the digits that float32 drops,
so a later float64 update continues from 48 bits.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._host import get_float_dtype
from .._linalg import Compensated
from .._noise import Weights, is_built_in
from .._transforms.caching import jit
from .._transforms.chunked_vmap import map_in_chunks
from .._transforms.tracing import is_concrete, make_eager
from .batching import AbstractBatched
from .datasets import DataSet


def jit_data_function[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Compiles a function whose first argument is a `DataSet`, with `factor_before_rounding`."""

    @functools.wraps(function)
    def call(data: DataSet, *arguments: object) -> Result:
        return function(data.replicate_rows(), *arguments)

    @functools.wraps(function)
    def call_in_chunks(data: DataSet, *arguments: object) -> Result:
        # The kernels apply weights themselves. Any other whitening copies the data.
        if data.nuisance is None and (data.P is None or isinstance(data.P, Weights)):
            return call(data, *arguments)
        return map_in_chunks(call, data, *arguments)

    for_built_in = factor_before_rounding(call_in_chunks, jit)
    # A user's precision may hold more than arrays, but `filter_jit` takes longer to dispatch.
    for_subclass = factor_before_rounding(call, eqx.filter_jit)

    def dispatch(data: DataSet, *arguments: object) -> Result:
        return (for_built_in if is_built_in(data.P) else for_subclass)(data, *arguments)

    return dispatch


def factor_before_rounding[Result](
    function: Callable[..., Result], jit: Callable[[Callable], Callable]
) -> Callable[..., Result]:
    """Runs `function` in float64 if its arguments are concrete and `would_round` is True.

    Its result must have the dtype of the state among its arguments, or without one, that of the
    `DataSet` in JAX's mode. `jit` compiles `function` together with the conversions.
    """
    unconverted = jit(function)
    converted = jit(functools.wraps(function)(functools.partial(_call_with_conversion, function)))

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Result:
        if would_round(*arguments) and is_concrete(arguments):
            return _run_with_x64(functools.partial(converted, **options), *arguments)
        return unconverted(*arguments, **options)

    return run


def would_round(*arguments: Any) -> bool:
    """Whether the `DataSet` among `arguments` holds float64, and the result would be float32."""
    data = next(argument for argument in arguments if isinstance(argument, DataSet))
    if not data.has_float64:
        return False
    dtypes = (argument.dtype for argument in arguments if isinstance(argument, AbstractBatched))
    return get_float_dtype(next(dtypes, np.float64)) == np.float32


def run_in_float64[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """`function` of concrete `arguments` with their states in float64; its result in float32."""
    return _run_with_x64(_call_with_conversion, function, *arguments)


@make_eager
def _run_with_x64[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    with jax.enable_x64():
        return function(*arguments)


def _call_with_conversion[Result](
    function: Callable[..., Result], *arguments: Any, **options: Any
) -> Result:
    widened = (_round_to(x, "float64") if isinstance(x, AbstractBatched) else x for x in arguments)
    return _round_to(function(*widened, **options), "float32")


@functools.partial(jit, static_argnames="dtype")
def _round_to[Tree](tree: Tree, dtype: str) -> Tree:
    def convert(node: Any) -> Any:
        if isinstance(node, Compensated):
            return node.round_to(dtype)
        return node if node.dtype == bool else node.astype(dtype)

    return jax.tree.map(convert, tree, is_leaf=lambda node: isinstance(node, Compensated))
