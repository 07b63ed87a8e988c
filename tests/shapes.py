"""Checks the jaxtyping annotations of conjax's functions whenever the tests call them.

A general type checker would reject what JAX passes on purpose: NumPy arrays for `Array`, and None
for the tangent of a constant. This one checks the shape and dtype of anything that has them.
"""

import functools
import inspect
import typing

from jaxtyping import AbstractArray

CHECKED_MODULES = [
    f"conjax.{name}"
    for name in [
        "_core",
        "_dataframes",
        "_groups",
        "_inference",
        "_layers",
        "_linalg",
        "_noise",
        "_online",
        "_padding",
        "_transforms",
        "_tuning",
        "_kernels.basis",
        "_kernels.filtered",
        "_kernels.portable",
        "_kernels.triangular",
        "sklearn",
    ]
]


@functools.cache
def _build_checker(annotation):
    """A predicate for the arrays that `annotation` describes, or None if it describes none."""
    if inspect.isclass(annotation) and issubclass(annotation, AbstractArray):
        duck_type = annotation.dtype[typing.Any, annotation.dim_str]
        return lambda value: not hasattr(value, "shape") or isinstance(value, duck_type)
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Union and arguments[1:] == (type(None),):
        return _build_checker(arguments[0])
    if typing.get_origin(annotation) is tuple and ... not in arguments:
        checkers = [_build_checker(argument) for argument in arguments]
        if any(checkers):
            return lambda values: all(
                checker(value) for checker, value in zip(checkers, values, strict=True) if checker
            )
    return None


def check_shapes(function):
    """The type checker for jaxtyping's import hook, which binds the names of axes for each call."""
    signature = inspect.signature(function)
    checkers = {name: _build_checker(x.annotation) for name, x in signature.parameters.items()}
    check_result = _build_checker(signature.return_annotation)
    if not check_result and not any(checkers.values()):
        return function

    @functools.wraps(function)
    def call(*arguments, **keywords):
        for name, value in signature.bind(*arguments, **keywords).arguments.items():
            if checkers[name] and not checkers[name](value):
                raise TypeError(f"{name} does not match {signature.parameters[name].annotation}")
        result = function(*arguments, **keywords)
        if check_result and not check_result(result):
            raise TypeError(f"The result does not match {signature.return_annotation}")
        return result

    return call
