"""Optional dependencies, which `import conjax` does not load."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This needs {error.name}. In a clone of conjax, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
