"""Optional dependencies, loaded on first use."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra of jaxguard installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        remedies = [*_direct_install(extra), f'`pip install ".[{extra}]"` in a clone of jaxguard']
        raise ModuleNotFoundError(
            f"this needs {module}, from jaxguard's '{extra}' extra: run {', or '.join(remedies)}",
            name=module,
        ) from error


def _direct_install(extra: str) -> list[str]:
    """The command for the extra's own packages: whoever installed a wheel has no clone."""
    from importlib import metadata  # Slow to import, and needed only for this message.

    try:
        requirements = [line.partition(";") for line in metadata.requires("jaxguard") or ()]
    except metadata.PackageNotFoundError:
        return []
    packages = [f'"{name}"' for name, _, marker in requirements if f"'{extra}'" in marker]
    return [f"`pip install {' '.join(packages)}`"] if packages else []
