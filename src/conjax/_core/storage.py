"""The versioned arrays in which files and pickles hold states and statistics.

docs/files.md defines the format.
"""

from typing import Any

import numpy as np

from .._linalg import Compensated

FORMAT_VERSION = 2
"""The newest version. Arrays are written as the oldest version that can hold them."""

Arrays = dict[str, np.ndarray]

# The axes of each array after the batch axes: p for coefficients, and k for responses if many.
# q is p + k.
_SUM_AXES = {
    "count": "",
    "count_error": "",
    "log_scale": "k",
    "log_scale_error": "k",
    "removed": "p",
}
_STATISTICS_AXES = _SUM_AXES | {
    "root": "pp",
    "root_error": "pp",
    "projection": "kp",
    "projection_error": "kp",
    "residual": "k",
    "residual_error": "k",
}
_GAMMA_AXES = {"prior_a": "", "prior_a_error": "", "prior_b": "k", "prior_b_error": "k"}
_KNOWN_VARIANCE_AXES = {"variance": "k", "variance_error": "k"}
_PRIOR_AXES = {
    "prior_log_root": "",
    "flat": "p",
    "flat_count": "",
    "proper": "k",
    "signature": "k2",
}
_WISHART_AXES = {
    "root": "qq",
    "root_error": "qq",
    "prior_df": "",
    "prior_df_error": "",
    "prior_scale_root": "kk",
    "prior_scale_root_error": "kk",
    "proper": "",
}
_BOOLEAN_NAMES = ("flat", "proper")


def _get_layout(format_name: str, arrays: Arrays) -> tuple[dict[str, str], int] | None:
    """The axes of each array that a format has, and the version that introduced them."""
    match format_name:
        case "conjax.Statistics":
            return _STATISTICS_AXES, 1
        case "conjax.NormalGamma" if "variance" in arrays:
            return _STATISTICS_AXES | _KNOWN_VARIANCE_AXES | _PRIOR_AXES, 2
        case "conjax.NormalGamma":
            return _STATISTICS_AXES | _GAMMA_AXES | _PRIOR_AXES, 1
        case "conjax.NormalWishart":
            return _SUM_AXES | _PRIOR_AXES | _WISHART_AXES, 2
    return None


def add_header(class_name: str, arrays: Arrays) -> Arrays:
    format_name = f"conjax.{class_name}"
    layout = _get_layout(format_name, arrays)
    assert layout is not None
    return {"format": np.array(format_name), "version": np.array(layout[1])} | arrays


def write_compensated(name: str, number: Compensated) -> Arrays:
    return {name: np.asarray(number.value), f"{name}_error": np.asarray(number.error)}


def read_compensated(name: str, arrays: dict[str, Any]) -> Compensated:
    return Compensated(arrays[name], arrays[f"{name}_error"])


def infer_flat_count(is_flat: Any, b: Any) -> Any:
    """The `flat_count` of a state from the first release, from its NumPy or JAX arrays.

    That release normalised τ's prior as if no direction were flat, which matters only if b₀ > 0.
    There the result is 0, so the state keeps its evidence.
    """
    is_unnormalized = (b == 0).all(axis=tuple(range(is_flat.ndim - 1, b.ndim)))
    # Without `keepdims`, NumPy would return a scalar and not an array.
    return (is_flat & is_unnormalized[..., None]).sum(-1, b.dtype, keepdims=True)[..., 0]


def check_arrays(arrays: Arrays, source: str = "The pickle") -> Arrays:
    """The arrays of a valid `source`, without the header and in native byte order."""
    layout = _get_layout(str(arrays.get("format")), arrays)
    version = np.asarray(arrays.get("version"))
    if layout is None or version.shape or version.dtype.kind != "i" or version < 1:
        raise ValueError(
            f"{source} is not a conjax file: its format is {arrays.get('format')} and its version "
            f"is {version}."
        )
    if version > FORMAT_VERSION:
        raise ValueError(f"{source} has format version {version}, which needs a newer conjax.")
    axes_by_name, first_version = layout
    optional = {"flat_count"} - set(arrays) if first_version == 1 else set()
    required = [name for name in axes_by_name if name not in optional]
    if missing := [name for name in required if not isinstance(arrays.get(name), np.ndarray)]:
        raise ValueError(f"{source} is damaged: it lacks {', '.join(missing)}.")

    batch_shape = arrays["count"].shape
    float_dtypes = {arrays["count"].dtype.name} & {"float32", "float64"}
    sizes = {
        "p": arrays["removed"].shape[-1:],
        "k": arrays["log_scale"].shape[len(batch_shape) :][:1],
        "2": (2,),
    }
    sizes["q"] = (sum(sizes["p"] + sizes["k"]),)
    for name in required:
        array = arrays[name]
        shape = sum((sizes[axis] for axis in axes_by_name[name]), batch_shape)
        dtypes = {"bool"} if name in _BOOLEAN_NAMES else float_dtypes
        if array.shape != shape or array.dtype.name not in dtypes or not sizes["p"]:
            raise ValueError(
                f"{source} is damaged: {name} has shape {array.shape} and dtype {array.dtype}."
            )
    checked = {name: arrays[name].astype(arrays[name].dtype.name, copy=False) for name in required}
    if "flat" in checked and "flat_count" not in checked:
        checked["flat_count"] = infer_flat_count(checked["flat"], checked["prior_b"])
    return checked
