"""Whose file a frame is in: JAX's, a library's or the user's."""

import contextlib
import functools
import importlib.util
import os
import sysconfig
from pathlib import Path

_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})
_OWN_ROOT = f"{Path(__file__).parents[1]}{os.sep}"
_PYTHON_ROOTS = (f"{sysconfig.get_path('stdlib')}{os.sep}", "<frozen ")
# Packages of layers and optimizers, on which other packages are built.
_FRAMEWORKS = ("chex", "equinox", "flax", "haiku", "jaxtyping", "keras", "optax")


@functools.cache
def _roots(*packages: str) -> tuple[str, ...]:
    """Where these packages are. None of them is imported."""
    folders: list[str] = []
    for package in packages:
        with contextlib.suppress(ValueError):  # A mock stands in `sys.modules`.
            folders += (
                getattr(importlib.util.find_spec(package), "submodule_search_locations", None) or ()
            )
    return tuple(f"{folder}{os.sep}" for folder in folders)


@functools.cache
def is_user_file(file: str) -> bool:
    return not file.startswith((_OWN_ROOT, *_PYTHON_ROOTS)) and not _is_installed(file)


@functools.cache
def is_jax_file(file: str) -> bool:
    """Whether `file` is JAX's, or a part of Python that JAX's calls pass through."""
    return file.startswith(_roots("jax", "jaxlib")) or file == contextlib.__file__


@functools.cache
def is_plumbing_file(file: str) -> bool:
    """Whether it is JAX's, Python's or jaxguard's, so that no finding is about a line of it."""
    if is_jax_file(file) or file.startswith(_OWN_ROOT):
        return True
    return file.startswith(_PYTHON_ROOTS) and not _is_installed(file)


@functools.cache
def framework_of(file: str) -> str | None:
    """The package of layers or optimizers that `file` belongs to, installed or not."""
    return next((name for name in _FRAMEWORKS if file.startswith(_roots(name))), None)


def _is_installed(file: str) -> bool:
    return not _INSTALL_FOLDERS.isdisjoint(Path(file).parts)
