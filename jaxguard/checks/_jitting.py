"""`jit`: a real `jax.jit` whose traces are checked.

Before JAX handles a call that it has no program for, we ask it for the call's trace and check that.
JAX then finds the trace in its cache. So the function is traced once, by JAX and for JAX, and the
fast path of a call holds nothing of jaxguard's.
"""

import abc
import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, overload

import jax
import numpy as np
from jax.stages import Traced

from jaxguard import shapes
from jaxguard._core import versions
from jaxguard._core.commands import commands
from jaxguard._core.errors import GuardWarning
from jaxguard._core.findings import Finding, Severity, Source
from jaxguard._core.report import Report
from jaxguard._core.source import caller_source
from jaxguard.checks._analyses.source import rounding
from jaxguard.checks._calls import JittedCall, is_cacheable
from jaxguard.checks._checking import CheckSettings, is_observed, observing
from jaxguard.checks._hooking import Callee, hooked, relayed
from jaxguard.checks._registry import RULES, RuleKind, line_at_fault
from jaxguard.checks.targets import Target

Function: TypeAlias = Callable[..., Any]

# The reports on each jaxpr that JAX still has, by all else that a report depends on.
_reports: weakref.WeakKeyDictionary[Any, dict[Any, Report]] = weakref.WeakKeyDictionary()


@overload
def jit(fn: Function, /, **options: Any) -> Any: ...
@overload
def jit(**options: Any) -> Callable[[Function], Any]: ...
def jit(
    fn: Function | None = None,
    /,
    *,
    target: str | Target | None = None,
    ignore: str | Iterable[str] = (),
    state: str | Iterable[str] = (),
    data: str | Iterable[str] = (),
    **options: Any,
) -> Any:
    """`jax.jit`, with all of its `options`, and the checks of `check` once for each trace.

    Errors raise, and each warning goes through `warnings` once, as a `GuardWarning`. The result's
    `report()` gives all findings so far, notes included.

    To make warnings raise, call `warnings.simplefilter("error", GuardWarning)`. `target`, `ignore`,
    `state` and `data` are those of `check`.

    The result is a real jitted function, and a trace is checked whether a call, `.trace`, `.lower`
    or `.eval_shape` asks for it. Inside another checked function it is checked as a part of that
    one, with the outer `target` and `ignore`.

    >>> @jit(donate_argnums=0)
    ... def step(total, x):
    ...     return total + x.sum()
    >>> float(step(jax.numpy.float32(1), jax.numpy.ones(3))), step.report()
    (4.0, no findings)
    """
    settings = CheckSettings.of(target, ignore, state, data)
    if fn is None:
        roles = dataclasses.asdict(settings.roles)
        return functools.partial(jit, target=target, ignore=settings.ignored, **roles, **options)
    checker = _Enforcer(settings)
    plain = jax.jit(fn, **options)
    jitted = hooked(plain, options, checker, own_dispatch=True, report=checker.report)
    return relayed(jitted, through_command) if commands else jitted


def through_command(callee: Callee, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The function may outlive the command."""
    __tracebackhide__ = True
    if commands:
        return commands[-1].run(callee, args, kwargs)
    return callee.call(*args, **kwargs)


def cause(finding: Finding) -> tuple[Any, ...]:
    """What stays the same when one fault is met in another trace, with other shapes."""
    return finding.kind, line_at_fault(finding) or finding.message, finding.path


class Checker(abc.ABC):
    """The hook of one jitted function. It checks each trace once, and tells the commands."""

    def __init__(self) -> None:
        self.jitted_at = caller_source()
        self._checked: weakref.WeakKeyDictionary[Any, Report] = weakref.WeakKeyDictionary()

    @abc.abstractmethod
    def settings(self) -> CheckSettings: ...

    @abc.abstractmethod
    def __call__(
        self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Traced | None: ...

    def check(
        self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Report, Traced | None]:
        """Only what the user's function raises gets out of here."""
        __tracebackhide__ = True
        if is_observed():  # The outer function's check covers this one.
            return Report(), None
        if not is_cacheable(jitted, args, kwargs):  # Our trace would be one more run of the body.
            reason = "the static part of an argument differs each time that it is flattened"
            report = self._unchecked(jitted, f"{reason}, so JAX compiles at every call")
            for command in commands:
                command.add(report.findings)
            return report, None
        with observing(shapes.noting_bounds(), is_drop_in=True) as (bounds, signals):
            traced = jitted.trace(*args, **kwargs)
        call = JittedCall(jitted, args, kwargs, traced, self.jitted_at or caller_source())
        if traced.jaxpr not in self._checked:
            self._checked[traced.jaxpr] = report = self._report(call, bounds, signals)
            for command in commands:
                command.hear(call, report)
        for command in commands:
            command.meet(call)
        return self._checked[traced.jaxpr], traced

    def _report(
        self, call: JittedCall, bounds: shapes.NotedBounds, signals: rounding.Signals
    ) -> Report:
        try:
            settings = self.settings().with_project()
            key = settings, tuple(RULES.values()), versions.donated_inputs(call.traced)
            known = _reports.setdefault(call.traced.jaxpr, {})
            if key not in known:
                known[key] = _fresh_report(call, settings, bounds, signals)
            return known[key]
        except Exception as error:  # No fault of ours may end a training run.
            return self._unchecked(call.jitted, f"{error!r:.300}")

    def _unchecked(self, jitted: Any, reason: str) -> Report:
        note = Finding(
            kind=RuleKind.UNCHECKED,
            severity=Severity.NOTE,
            message=f"{versions.jit_name(jitted.__wrapped__)} was not checked: {reason}",
            source=self.jitted_at,
            help="its faults have gone unreported",
        )
        return Report([note])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checked": None}  # Another process has other jaxprs.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _checked=weakref.WeakKeyDictionary())


def _fresh_report(
    call: JittedCall, settings: CheckSettings, bounds: shapes.NotedBounds, signals: rounding.Signals
) -> Report:
    program = dataclasses.replace(call.program(), signals=signals)
    padding = bounds.findings(program.trace, lambda: call.jitted.trace(*call.args, **call.kwargs))
    # The rules compute with constants. That is no part of an outer trace, and is not what the user
    # meant by forbidding transfers or overflows.
    with jax.core.eval_context(), jax.transfer_guard("allow"), np.errstate(all="ignore"):
        return settings.report(program, padding)


class CommandChecker(Checker):
    """The hook of a `jax.jit` that a command has intercepted. It may outlive the command."""

    def settings(self) -> CheckSettings:
        return commands[-1].settings()

    def __call__(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced | None:
        __tracebackhide__ = True
        return self.check(jitted, args, kwargs)[1] if commands else None


class _Enforcer(Checker):
    """The hook of `jit`, which also warns and raises."""

    def __init__(self, settings: CheckSettings) -> None:
        super().__init__()
        self._settings = settings
        self._found: dict[tuple[Any, ...], Finding] = {}

    def settings(self) -> CheckSettings:
        return self._settings

    def report(self) -> Report:
        return Report(self._found.values())

    def __call__(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced | None:
        __tracebackhide__ = True
        report, traced = self.check(jitted, args, kwargs)
        new = [finding for finding in report.findings if cause(finding) not in self._found]
        # A warning that the user's filter makes an error is not stored, so it raises at every call.
        for finding in Report(new).warnings:
            place = finding.source or self.jitted_at or Source("<unknown>", 0, "")
            warnings.warn_explicit(f"\n{finding}", GuardWarning, place.file, place.line)
        self._found.update((cause(finding), finding) for finding in new)
        report.raise_errors()
        return traced
