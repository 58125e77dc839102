"""Checking a `lax.scan` that Python calls directly. It is compiled, though nobody jits it."""

import weakref
from collections.abc import Callable
from typing import Any

import jax

from jaxguard import shapes
from jaxguard._core import versions
from jaxguard._core.commands import commands
from jaxguard._core.source import caller_source
from jaxguard.checks._analyses.source import rounding
from jaxguard.checks._calls import JittedCall, is_cacheable
from jaxguard.checks._checking import CheckSettings
from jaxguard.checks._jitting import Checker
from jaxguard.checks._registry import RuleKind
from jaxguard.checks._silencing import Ignored

# These are about a jit's arguments. A bare scan is given what its body closes over, and is
# compiled for one carry.
_OF_A_JIT = Ignored(
    frozenset({RuleKind.CAPTURED_CONSTANT, RuleKind.STATE_DRIFT, RuleKind.WASTED_DONATION})
)


class _ScanChecker(Checker):
    """Checks the scans over one body. The jit around them is only ever traced."""

    def __init__(self, real: Callable[..., Any], body: Any) -> None:
        super().__init__()
        weak_body = weakref.ref(body)

        def scan(init: Any, xs: Any, args: tuple[Any, ...], kwargs: tuple[Any, ...]) -> Any:
            return real(weak_body(), init, xs, *args, **dict(kwargs))

        self.jitted = jax.jit(scan, static_argnums=(2, 3))

    def settings(self) -> CheckSettings:
        return commands[-1].settings().ignoring(_OF_A_JIT)

    def __call__(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_cacheable(jitted, args, kwargs):
            return
        # Not under `observing`: a jitted step in the body is still checked as a step.
        with shapes.noting_bounds() as bounds, rounding.listening(warns_of_casts=True) as signals:
            traced = jitted.trace(*args)
        if traced.jaxpr not in self._checked:
            call = JittedCall(jitted, args, kwargs, traced, caller_source())
            self._checked[traced.jaxpr] = report = self._report(call, bounds, signals)
            commands[-1].add_at_new_lines(report.findings)


_checkers: weakref.WeakKeyDictionary[Any, _ScanChecker] = weakref.WeakKeyDictionary()


def check_scan(
    real: Callable[..., Any], /, f: Any, init: Any, xs: Any = None, *args: Any, **kwargs: Any
) -> None:
    """JAX keeps the trace of the body, so the real call that follows does not run it again."""
    if not commands or not versions.is_eager() or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return
    if f not in _checkers:
        _checkers[f] = _ScanChecker(real, f)
    checker = _checkers[f]
    checker(checker.jitted, (init, xs, args, tuple(kwargs.items())), {})
