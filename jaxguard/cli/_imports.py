"""Acting on a module at the moment that someone else imports it."""

import contextlib
import copy
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def after_import(name: str, then: Callable[[ModuleType], None]) -> Iterator[None]:
    """Call `then` with the module now if it is loaded, or else when it is imported within."""
    if name in sys.modules:
        then(sys.modules[name])
        yield
        return
    finder = _AfterImport(name, then)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        if finder in sys.meta_path:  # The code within may have put another list in its place.
            sys.meta_path.remove(finder)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls `then` with a module as soon as it has been imported."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then, self._is_searching = name, then, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module
            spec.loader = copy.copy(spec.loader)  # pytest has one loader for many modules.

            def execute_and_notify(module: ModuleType) -> None:
                execute(module)
                self._then(module)

            spec.loader.exec_module = execute_and_notify  # type: ignore[method-assign]
        return spec
