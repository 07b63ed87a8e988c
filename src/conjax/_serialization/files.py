"""States and statistics as `.npz` files. docs/files.md defines the format."""

import os
import stat
import uuid
from pathlib import Path

import numpy as np

from .._core.batching import convert_from_arrays, convert_to_arrays
from .._core.normal_gamma import NormalGamma
from .._core.state import AbstractState
from .._core.statistics import Statistics
from .._core.storage import check_arrays
from .._core.wishart import NormalWishart
from .._host import get_float_dtype

_DEFAULT_FILE_MODE = 0o666
_CLASSES_BY_FORMAT = {
    f"conjax.{cls.__name__}": cls for cls in (NormalGamma, NormalWishart, Statistics)
}


def save(path: str | os.PathLike, value: AbstractState | Statistics) -> None:
    """Writes a state or statistics to a file.

    The write is atomic and durable. If it fails or is killed, an earlier file is left whole.

    Args:
        path: The file. No suffix is added.
        value: A state or statistics, batched or not.

    Raises:
        TypeError: If `value` has another type, or is traced.
        OSError: If the file cannot be written.
    """
    if not isinstance(value, AbstractState | Statistics):
        raise TypeError(
            "value must be a NormalGamma, NormalWishart or Statistics, but got "
            f"{type(value).__name__}."
        )
    arrays = convert_to_arrays(value)
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: there is no directory {target.parent}.")
    temporary = target.with_name(f".conjax-{uuid.uuid4().hex}.tmp")
    is_replacement = target.exists()
    mode = stat.S_IMODE(target.stat().st_mode) if is_replacement else _DEFAULT_FILE_MODE
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if is_replacement:
                # The umask may have removed permissions that the target has.
                temporary.chmod(mode)
            np.savez(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_directory(target.parent)


def _sync_directory(directory: Path) -> None:
    """Makes a rename durable. Windows cannot open a directory, so there this does nothing."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def load(path: str | os.PathLike) -> NormalGamma | NormalWishart | Statistics:
    """Reads a file that `save` wrote, in this release or an earlier one.

    Args:
        path: The file.

    Returns:
        The state or statistics, bit for bit.

    Raises:
        OSError: If the file cannot be opened.
        ValueError: If it is damaged, has another format or a newer version, or holds float64
            while x64 is off.
    """
    with open(path, "rb") as file:
        try:
            stored = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        except Exception as error:
            message = f"{path} is truncated, damaged or not an .npz file of plain arrays: {error}"
            raise ValueError(message) from error
    arrays = check_arrays(stored, str(path))
    check_stored_dtype(str(path), arrays["count"].dtype, get_float_dtype(arrays["count"].dtype))
    return convert_from_arrays(_CLASSES_BY_FORMAT[str(stored["format"])], arrays)


def check_stored_dtype(source: str, stored: np.dtype, loaded: np.dtype) -> None:
    if stored != loaded:
        raise ValueError(
            f"{source} holds {stored}, which would be rounded. "
            "Run `jax.config.update('jax_enable_x64', True)` before loading it."
        )
