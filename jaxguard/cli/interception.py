"""Checking every `jax.jit` and `jax.pmap` of code that knows nothing of jaxguard.

That code may set JAX's environment variables before it imports JAX. So nothing here imports JAX:
the two functions are replaced at the moment that the code does.
"""

import argparse
import contextlib
import copy
import dataclasses
import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from jaxguard._core.findings import Finding, Severity
from jaxguard._core.report import Report

if TYPE_CHECKING:
    from jaxguard.checks.checking import Settings

_JITTING = "jaxguard.checks.jitting"


def kinds(text: str) -> list[str]:
    """The value of an option that names kinds."""
    if not (names := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError("name at least one kind")
    return names


@dataclasses.dataclass
class Interception:
    """The findings of every trace, each cause once.

    Attributes:
        folder: Where the search for `[tool.jaxguard]` starts.
        target: The name of a target to check for too.
        ignore: Kinds to leave out.
        traces: How many were checked.
    """

    folder: Path
    target: str | None = None
    ignore: Iterable[str] = ()
    traces: int = 0
    _found: dict[tuple[Any, ...], Finding] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def settings(self) -> "Settings":
        from jaxguard.checks import checking, silencing

        ignored = [*self.ignore, *silencing.configured_kinds(self.folder)]
        return checking.Settings.of(self.target, ignored)

    def add(self, findings: Iterable[Finding], traces: int = 1) -> None:
        from jaxguard.checks.jitting import cause

        self.traces += traces
        for finding in findings:
            if finding.kind not in self.settings.ignored:
                self._found.setdefault(cause(finding), finding)

    def report(self) -> Report:
        from jaxguard.checks import RuleKind

        findings = sorted(self._found.values(), key=lambda f: list(Severity).index(f.severity))
        if not self.traces and RuleKind.UNCHECKED not in self.settings.ignored:
            message = "no jitted function was called, so nothing was checked"
            findings.append(
                Finding(kind=RuleKind.UNCHECKED, severity=Severity.NOTE, message=message)
            )
        return Report(findings)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:

            def replace(jax: ModuleType) -> None:
                for name in ("jit", "pmap"):
                    undo.callback(setattr, jax, name, real := getattr(jax, name))
                    setattr(jax, name, self._checking(real))

            def listen(jitting: ModuleType) -> None:
                jitting.listeners.append(lambda report: self.add(report.findings))
                undo.callback(jitting.listeners.pop)

            for name, then in (("jax", replace), (_JITTING, listen)):
                if name in sys.modules:
                    then(sys.modules[name])
                else:
                    sys.meta_path.insert(0, hook := _AfterImport(name, then))
                    undo.callback(sys.meta_path.remove, hook)
            yield

    def _checking(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def transform(fn: Any, *args: Any, **options: Any) -> Any:
            shared = {name.replace("_broadcasted", ""): options[name] for name in options}
            # JAX caches by function, so `jit(fn)(x)` in a loop needs the same wrapper every time.
            store = vars(fn) if isinstance(fn, FunctionType) else {}
            wrappers, key = store.setdefault("_jaxguard", {}), (id(self), id(fn), repr(shared))
            if key not in wrappers:
                checked = importlib.import_module(_JITTING).checked
                wrappers[key] = checked(fn, shared, lambda: self.settings, enforce=False)
            return real(wrappers[key], *args, **options)

        @functools.wraps(real)
        def replacement(*args: Any, **options: Any) -> Any:
            package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
            if package in ("jax", "jaxguard"):  # Their own jits, `jg.jit`'s among them.
                return real(*args, **options)
            return transform(*args, **options) if args else functools.partial(transform, **options)

        return replacement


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
