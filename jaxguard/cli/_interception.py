"""Checking every `jax.jit`, `jax.pmap` and bare `lax.scan` of code that knows nothing of jaxguard.

That code may set JAX's environment variables before it imports JAX. So nothing here imports JAX:
the functions are replaced at the moment that the code does.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from jaxguard._core.commands import commands
from jaxguard._core.findings import Finding, Severity
from jaxguard._core.report import Report
from jaxguard.cli._imports import after_import

if TYPE_CHECKING:
    from jaxguard.checks._calls import JittedCall
    from jaxguard.checks._checking import CheckSettings
    from jaxguard.checks._hooking import Callee
    from jaxguard.cli._loops.watching import LoopWatcher
    from jaxguard.cli._probes import Prober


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
        on_trace: Each is called with every new trace, before its call runs. None may raise.
        on_finding: Each is called with the first finding of every cause.
        prober: What probes each training step, if anything does.
        traces: How many were checked.
    """

    folder: Path
    target: str | None = None
    ignore: Iterable[str] = ()
    on_trace: list[Callable[["JittedCall"], None]] = dataclasses.field(default_factory=list)
    on_finding: list[Callable[[Finding], None]] = dataclasses.field(default_factory=list)
    prober: "Prober | None" = None
    traces: int = 0
    _found: dict[tuple[Any, ...], Finding] = dataclasses.field(default_factory=dict)
    _loops: "LoopWatcher | None" = None

    def settings(self) -> "CheckSettings":
        """They are read anew each time, since the code may register rules as it goes."""
        from jaxguard.checks import _checking, _silencing, targets

        try:
            target = None if self.target is None else targets.resolve_target(self.target)
            settings = _checking.CheckSettings(target)
        except ValueError as error:
            settings = _checking.CheckSettings(faults=(_silencing.invalid_setting(str(error)),))
        settings = settings.ignoring(_silencing.named_kinds(self.ignore, "ignore"))
        return settings.ignoring(_silencing.configured_kinds(self.folder))

    def hear(self, call: "JittedCall", report: Report) -> None:
        self._add_trace(report.findings)
        for listener in self.on_trace:
            listener(call)

    def meet(self, call: "JittedCall") -> None:
        if self.prober:
            self.prober.meet(call)
        if self._loops:
            self._loops.meet(call)

    def run(self, callee: "Callee", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        if self._loops is None:
            from jaxguard.cli._loops.watching import LoopWatcher

            self._loops = LoopWatcher()
        if self.prober and callee.is_pmap:
            self.prober.before_pmap(callee, args, kwargs)
        return self._loops.run(callee, args, kwargs)

    def end_loops(self, is_reported: Callable[[Finding], bool] = lambda _: True) -> None:
        """Judge the calls so far, and take later ones for new loops."""
        from jaxguard.checks._silencing import commented_kinds

        if self._loops is None:
            return
        for finding in filter(is_reported, self._loops.take_findings()):
            comment = commented_kinds(finding)
            self.add(comment.faults, traces=0)
            if finding.kind not in comment.kinds:
                self.add([finding], traces=0)

    def _stop_watching(self) -> None:
        if self._loops:
            self._loops.close()

    def add(self, findings: Iterable[Finding], traces: int = 1) -> None:
        from jaxguard.checks._jitting import cause

        self.traces += traces
        for finding in findings:
            if cause(finding) not in self._found:
                self._found[cause(finding)] = finding
                for listener in self.on_finding:
                    listener(finding)

    def add_at_new_lines(self, findings: Iterable[Finding]) -> None:
        from jaxguard.checks._registry import line_at_fault

        known = {(each.kind, line_at_fault(each)) for each in self._found.values()}
        self._add_trace(
            [each for each in findings if (each.kind, line_at_fault(each)) not in known]
        )

    def _add_trace(self, findings: Sequence[Finding]) -> None:
        # What is wrong with the command's settings is judged at the end, when all rules are known.
        faults = self.settings().faults if findings else ()
        self.add(finding for finding in findings if finding not in faults)

    def report(self) -> Report:
        from jaxguard.checks import RuleKind

        self.end_loops()
        findings = list(self._found.values())
        if not self.traces:
            message = "no jitted function was called, so nothing was checked"
            findings.append(
                Finding(kind=RuleKind.UNCHECKED, severity=Severity.NOTE, message=message)
            )
        ignored = self.settings().ignored
        return Report.gravest_first(each for each in findings if each.kind not in ignored)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:

            def replace_transforms(jax: ModuleType) -> None:
                # Loading this can change JAX's cache key, so it must precede the first trace.
                importlib.import_module("jax.extend")
                if self.prober:
                    importlib.import_module("jaxguard._core.markers").expect_listeners()
                for module, name in ((jax, "jit"), (jax, "pmap"), (jax.lax, "scan")):
                    real = getattr(module, name)
                    setattr(module, name, _replacement(module, name, real))
                    undo.callback(setattr, module, name, real)

            commands.append(self)
            undo.callback(commands.pop)
            undo.callback(self._stop_watching)
            undo.enter_context(after_import("jax", replace_transforms))
            yield


def _replacement(module: ModuleType, name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def replacement(*args: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        if caller.partition(".")[0] in ("jax", "jaxguard"):  # Their own jits, and `jg.jit`'s.
            return real(*args, **options)
        transforms = importlib.import_module("jaxguard.cli._transforms")
        return getattr(transforms, name)(real, *args, **options)

    replacement.__module__ = module.__name__  # Where pickle looks it up.
    return replacement
