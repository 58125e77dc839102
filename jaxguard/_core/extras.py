"""Optional dependencies, loaded on first use."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra of jaxguard installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {module}, from jaxguard's '{extra}' extra: "
            f'run `pip install ".[{extra}]"` in a clone of jaxguard',
            name=module,
        ) from error
