"""Converts the argument P to one of the precision classes."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from .._host import AnyArray, move_to_device
from .._linalg import inner
from .._transforms.tracing import create_module, make_eager
from .._validation import as_real, check_concrete_values, check_float32_range, is_nonnegative
from .autoregressive import AR
from .dense import Covariance, DensePrecision, is_precision
from .protocol import AbstractPrecision, Whitened
from .weights import Weights

Precision = AbstractPrecision | ArrayLike | Sequence | None


def as_precision(
    P: Precision, row_shape: tuple[int, ...], mask: AnyArray | None, name: str = "P"
) -> AbstractPrecision | None:
    """Checks P against `row_shape`, which is `(n,)`, or `(S, n)` for stacked data sets."""
    if P is None:
        return None
    set_shape = row_shape[:-1]
    n = row_shape[-1]
    if isinstance(P, AbstractPrecision):
        _check_object(P, set_shape, n, name)
        return P
    array = as_real(name, P)
    if array.shape == (*row_shape, n):
        check_concrete_values(
            make_eager(is_precision),
            f"{name} must be finite, symmetric and positive definite",
            array,
            hint="For a covariance matrix, pass `conjax.Covariance(V)`.",
        )
        return DensePrecision(move_to_device(array))
    if array.shape not in ((), set_shape, row_shape):
        per_set = f"one scalar for each data set {set_shape}, " if set_shape else ""
        raise ValueError(
            f"{name} must be a scalar, {per_set}weights {row_shape}, a matrix {(*row_shape, n)} "
            f"or an AbstractPrecision, but got shape {array.shape}."
        )

    def is_valid(weights: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        is_unobserved = mask is not None and weights.shape == row_shape and ~mask
        return is_nonnegative(weights) | is_unobserved

    check_concrete_values(
        is_valid, f"The weights in {name} must be finite and at least 0", array, mask
    )
    check_float32_range(f"A weight in {name}", array)
    return create_module(Weights, weights=array, per_data_set=bool(set_shape and array.ndim))


def _check_object(P: AbstractPrecision, set_shape: tuple[int, ...], n: int, name: str) -> None:
    if P.stacked:
        leading_shapes = {leaf.shape[:1] for leaf in jax.tree.leaves(P) if eqx.is_array(leaf)}
        if leading_shapes != {set_shape}:
            actual = set_shape[0] if set_shape else "one. Use `scan` or `jax.vmap`"
            raise ValueError(
                f"{name} holds a {type(P).__name__} for each of {max(leading_shapes)[0]} data "
                f"sets, but X has {actual}."
            )
    if isinstance(P, Covariance) and P.V.shape[-1] != n:
        raise ValueError(f"V in {name} must have shape {(n, n)}, but got {P.V.shape[-2:]}.")


def as_weights(P: Precision, n: int, mask: AnyArray | None, caller: str) -> Weights | None:
    """`as_precision`, for callers that treat each row on its own."""
    if isinstance(P, AbstractPrecision) or (P is not None and as_real("P", P, copy=False).ndim > 1):
        actual = type(P).__name__ if isinstance(P, AbstractPrecision) else f"shape {np.shape(P)}"
        raise ValueError(
            f"`{caller}` needs independent noise, so P must be a scalar or weights of shape "
            f"{(n,)}, but got {actual}."
        )
    weights = as_precision(P, (n,), mask)
    assert weights is None or isinstance(weights, Weights)
    return weights


class Mixed(AbstractPrecision):
    """One of several forms of precision, for a stack of data sets that differ in theirs."""

    forms: tuple[AbstractPrecision, ...]
    form_index: Int[Array, "*S"]

    def _get_form_masks(self, mask: Array | bool) -> list[Array]:
        return [mask & (self.form_index == index) for index in range(len(self.forms))]

    def whiten(self, rows: Float[Array, "n m"], mask: Bool[Array, " n"]) -> Whitened:
        # With every row masked, a form that is not chosen gives zeros.
        parts = [
            form.whiten(jnp.where(selected[:, None], rows, 0), selected)
            for form, selected in zip(self.forms, self._get_form_masks(mask), strict=True)
        ]
        return jax.tree.map(lambda *terms: sum(terms), *parts)

    def _compute_diagonal(
        self, like: Float[Array, "n m"], mask: Bool[Array, " n"] | None
    ) -> Float[Array, " n"]:
        masks = self._get_form_masks(jnp.ones(len(like), bool) if mask is None else mask)
        parts = [
            form._compute_diagonal(like, selected)
            for form, selected in zip(self.forms, masks, strict=True)
        ]
        return sum(parts[1:], parts[0])

    @property
    def stacked(self) -> bool:
        return self.form_index.ndim > 0

    def _mask_unweighted(self, mask: Bool[Array, " n"] | None) -> Bool[Array, " n"] | None:
        # `stack` gives weight 1 wherever a form is not chosen.
        for form in self.forms:
            mask = form._mask_unweighted(mask)
        return mask


def is_built_in(P: AbstractPrecision | None) -> bool:
    return P is None or type(P) in (Weights, AR, Covariance, DensePrecision, Mixed)


def stack_precisions(
    precisions: Sequence[AbstractPrecision | None], sizes: Sequence[int], n: int
) -> Any:
    """One precision for each data set, padded to n rows and stacked, as `scan` takes them."""
    if all(P is None for P in precisions):
        return None
    forms = [_as_built_in(P, size) for P, size in zip(precisions, sizes, strict=True)]
    classes = list(dict.fromkeys(type(form) for form in forms if form is not None))

    def stack_field(cls: type, field: str, neutral: np.ndarray) -> np.ndarray:
        """The field of each form of class `cls`, in the corner of a copy of `neutral`."""
        selected = {
            i: np.asarray(getattr(f, field)) for i, f in enumerate(forms) if isinstance(f, cls)
        }
        result = np.repeat(neutral[None], len(forms), axis=0).astype(
            np.result_type(*selected.values())
        )
        for index, array in selected.items():
            result[(index, *map(slice, array.shape))] = array
        return result

    def stack_form(cls: type) -> AbstractPrecision:
        if cls is Weights:
            return Weights(jnp.asarray(stack_field(cls, "weights", np.ones(n))), per_data_set=True)
        if cls is DensePrecision:
            return DensePrecision(move_to_device(stack_field(cls, "P", np.eye(n))))
        if cls is Covariance:
            return Covariance(stack_field(cls, "V", np.eye(n)))
        order = max(len(form.coefficients) for form in forms if isinstance(form, AR))
        return AR(stack_field(cls, "coefficients", np.zeros(order)))

    match [stack_form(cls) for cls in classes]:
        case [Weights(weights=array) | DensePrecision(P=array)]:
            return array
        case [only]:
            return only
        case several:
            form_index = [0 if form is None else classes.index(type(form)) for form in forms]
            return Mixed(tuple(several), jnp.array(form_index))


def _as_built_in(P: AbstractPrecision | None, n: int) -> AbstractPrecision | None:
    """A user's class may hold anything, so it cannot be padded. Its matrix can."""
    if P is None or isinstance(P, AR | Covariance | DensePrecision):
        return P
    if isinstance(P, Weights):
        return Weights(np.broadcast_to(P.weights, (n,)))
    root, _ = P._whiten_all(jnp.eye(n))
    return DensePrecision(inner(root, root))
