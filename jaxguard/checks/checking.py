"""`check`: trace a function once, and gather what every rule, contract and target finds."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax

from jaxguard import shapes
from jaxguard._core.errors import ADRuleError, ShapeGuardError
from jaxguard._core.findings import Severity
from jaxguard._core.report import Report
from jaxguard._core.source import function_source
from jaxguard._core.tracing import trace
from jaxguard._core.versions import is_filter_jit
from jaxguard.checks import rules as rules, silencing
from jaxguard.checks.analyses import rounding
from jaxguard.checks.program import Program
from jaxguard.checks.registry import run_rules
from jaxguard.checks.targets import Target, resolve_target, target_findings

# Part of JAX's cache key, so no trace that nobody observed is served to a check.
_observed = jax.make_user_context(False)


def is_observed() -> bool:
    """Whether the function being traced is a part of one that will be checked."""
    return bool(_observed.value)


@contextlib.contextmanager
def observing() -> Iterator[tuple[Any, rounding.Signals]]:
    """Hear what only the trace itself tells: contracts, and numbers that are rounded away."""
    with _observed(True), shapes.checking() as contracts, rounding.listening() as signals:
        yield contracts, signals


@dataclasses.dataclass(frozen=True)
class Settings:
    """What to check for, beyond the rules, and what to leave out."""

    target: Target | None = None
    ignored: frozenset[str] = frozenset()

    @classmethod
    def of(cls, target: str | Target | None, ignore: str | Iterable[str]) -> Self:
        return cls(
            None if target is None else resolve_target(target), silencing.known_kinds(ignore)
        )

    def report(self, program: Program, contracts: Any) -> Report:
        """Everything that is wrong with `program`, the gravest first."""
        traced, ignored = program.trace, self.ignored | silencing.configured_kinds(Path.cwd())
        findings = [*contracts.findings(traced), *run_rules(program, ignored)]
        findings += target_findings(traced.body, self.target, traced) if self.target else []
        kept = [f for f in findings if f.kind not in ignored and not silencing.is_silenced(f)]
        return Report(sorted(kept, key=lambda finding: list(Severity).index(finding.severity)))


def check(
    fn: Callable[..., Any],
    *args: Any,
    target: str | Target | None = None,
    ignore: str | Iterable[str] = (),
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Sequence[int] = (),
) -> Report:
    """Report the mistakes of `fn(*args, **kwargs)`. It is traced once, and nothing runs.

    Args:
        fn: A plain, jitted or `eqx.filter_jit` function.
        args: Arrays, `ShapeDtypeStruct`s or specs, in any pytrees.
        target: Where the function has to run. Each obstacle there is an error.
        ignore: Kinds to leave out.
        kwargs: Keyword arguments for `fn`.
        static_argnums: Arguments that are not traced, besides those that a jitted `fn` names.

    >>> import jax.numpy as jnp
    >>> report = check(lambda pred, y: jnp.mean(pred - y), jnp.ones((8, 1)), jnp.ones(8))
    >>> print(report.findings[0].message)
    subtracting f32[8] from f32[8,1] gives f32[8,8]
    """
    settings = Settings.of(target, ignore)
    try:
        with observing() as (contracts, signals):
            traced = trace(fn, args, kwargs, static_argnums, with_mutations=True)
    except (ShapeGuardError, ADRuleError) as error:  # A broken contract that stopped the trace.
        return Report(error.findings)
    program = Program(traced, function_source(fn), signals, donates_all=is_filter_jit(fn))
    return settings.report(program, contracts)
