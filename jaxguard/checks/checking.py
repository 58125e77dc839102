"""`check`: trace a function once, and gather what every rule, contract and target finds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxguard import shapes
from jaxguard._core.errors import ADRuleError, ShapeGuardError
from jaxguard._core.report import Report
from jaxguard._core.tracing import trace
from jaxguard.checks.targets import Target, resolve_target, target_findings


def check(
    fn: Callable[..., Any],
    *args: Any,
    target: str | Target | None = None,
    ignore: Iterable[str] = (),
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Sequence[int] = (),
) -> Report:
    """Report the mistakes of `fn(*args, **kwargs)`, and run nothing."""
    target = None if target is None else resolve_target(target)
    try:
        with shapes.checking() as contracts:
            traced = trace(fn, args, kwargs, static_argnums)
    except (ShapeGuardError, ADRuleError) as error:
        return Report(error.findings)
    findings = list(contracts.findings(traced.body, traced.declared))
    findings += target_findings(traced.body, target) if target else []
    return Report(finding for finding in findings if finding.kind not in ignore)
