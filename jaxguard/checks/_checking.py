"""`check`: trace a function once, and gather what every rule, contract and target finds."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self, TypeVar

from jaxguard import shapes
from jaxguard._core.errors import ADRuleError, ShapeGuardError
from jaxguard._core.findings import Finding
from jaxguard._core.report import Report
from jaxguard._core.source import caller_source, function_source
from jaxguard._core.tracing import trace
from jaxguard._core.versions import assuming_gpu_libraries, is_filter_jit
from jaxguard.checks import _rules, _silencing  # noqa: F401 - Importing registers the rules.
from jaxguard.checks._analyses.source import rounding
from jaxguard.checks._analyses.steps.roles import Roles
from jaxguard.checks._program import Program
from jaxguard.checks._registry import run_rules
from jaxguard.checks.targets import Target, resolve_target, target_findings

Listener = TypeVar("Listener")

_observed = ContextVar("observed", default=False)


def is_observed() -> bool:
    """Whether the function being traced is a part of one that will be checked."""
    return _observed.get()


@contextlib.contextmanager
def observing(
    shape_listener: contextlib.AbstractContextManager[Listener], *, is_drop_in: bool = False
) -> Iterator[tuple[Listener, rounding.Signals]]:
    """Hear what only the trace itself tells: of shapes, and of numbers that are rounded away."""
    token = _observed.set(True)
    try:
        with shape_listener as heard, rounding.listening(warns_of_casts=is_drop_in) as signals:
            yield heard, signals
    finally:
        _observed.reset(token)


@dataclasses.dataclass(frozen=True)
class CheckSettings:
    """What to check for, beyond the rules, and what to leave out.

    Attributes:
        roles: The arguments that are declared as state or as data.
        faults: What could not be used of the settings as they were written.
    """

    target: Target | None = None
    ignored: frozenset[str] = frozenset()
    faults: tuple[Finding, ...] = ()
    roles: Roles = dataclasses.field(default_factory=Roles)

    @classmethod
    def of(
        cls,
        target: str | Target | None,
        ignore: str | Iterable[str],
        state: str | Iterable[str] = (),
        data: str | Iterable[str] = (),
    ) -> Self:
        """From a function's arguments. It raises if they cannot be used."""
        ignored = _silencing.named_kinds(ignore, "ignore")
        _silencing.raise_invalid_setting(ignored.faults)
        resolved = None if target is None else resolve_target(target)
        return cls(resolved, ignored.kinds, roles=Roles.of(state, data))

    def ignoring(self, more: _silencing.Ignored) -> Self:
        faults = (*self.faults, *more.faults)
        return dataclasses.replace(self, ignored=self.ignored | more.kinds, faults=faults)

    def with_project(self) -> Self:
        """With what the `pyproject.toml` above the working directory says."""
        try:
            folder = Path.cwd()
        except FileNotFoundError:  # It has been removed.
            return self
        return self.ignoring(_silencing.configured_kinds(folder))

    def report(self, program: Program, shape_findings: Iterable[Finding]) -> Report:
        """Everything that is wrong with `program`, the gravest first."""
        faults = []
        try:
            program.declared = self.roles.locate(program.trace.arguments)
        except ValueError as error:
            faults.append(_silencing.invalid_setting(str(error), program.source))
        findings = [*shape_findings, *run_rules(program, self.ignored)]
        if self.target:
            findings += target_findings(program.trace.body, self.target, program.trace)
        return self.unsilenced(findings, *faults)

    def unsilenced(self, findings: Iterable[Finding], *more_faults: Finding) -> Report:
        """The findings that no setting or comment leaves out, and the faults of the settings."""
        kept, faults = [], [*self.faults, *more_faults]
        for finding in findings:
            if finding.kind in self.ignored:
                continue
            comment = _silencing.commented_kinds(finding)
            faults += comment.faults
            if finding.kind not in comment.kinds:
                kept.append(finding)
        return Report.gravest_first([*kept, *dict.fromkeys(faults)])


def check(
    fn: Callable[..., Any],
    *args: Any,
    target: str | Target | None = None,
    ignore: str | Iterable[str] = (),
    state: str | Iterable[str] = (),
    data: str | Iterable[str] = (),
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Sequence[int] = (),
) -> Report:
    """Report the mistakes of `fn(*args, **kwargs)`. It is traced once, and nothing runs.

    Check the whole training step where you can: the rules on gradients need its backward pass, and
    the rules on state need to see the state go in and come out. `fn` may also come from `nnx.jit`.

    A rule's finding is a warning or a note. Errors come from broken `expect` contracts and from the
    obstacles of a `target`. In a test, assert `report.ok`, which is false for a warning too.

    Args:
        fn: A plain, jitted or `eqx.filter_jit` function.
        args: Arrays, `ShapeDtypeStruct`s or specs, in any pytrees.
        target: Where the function has to run. Each obstacle there is an error.
        ignore: Kinds to leave out.
        state: The arguments that each call gets from the one before, by name or by path. Needed
            only where the structure does not tell, as for an RNN's carry.
        data: The arguments that it does not, however much a result looks like their update.
        kwargs: Keyword arguments for `fn`.
        static_argnums: Arguments that are not traced, besides those that a jitted `fn` names.

    >>> import jax.numpy as jnp
    >>> report = check(lambda pred, y: jnp.mean(pred - y), jnp.ones((8, 1)), jnp.ones(8))
    >>> print(report.findings[0].message)
    subtracting f32[8] from f32[8,1] gives f32[8,8]
    """
    settings = CheckSettings.of(target, ignore, state, data)
    elsewhere = assuming_gpu_libraries() if settings.target else contextlib.nullcontext()
    try:
        with observing(shapes.checking()) as (contracts, signals), elsewhere:
            traced = trace(fn, args, kwargs, static_argnums, with_mutations=True)
    except (ShapeGuardError, ADRuleError) as error:  # A broken contract that stopped the trace.
        return Report(error.findings)
    source = function_source(fn) or caller_source()
    program = Program(
        traced, source, signals, donates_all=is_filter_jit(fn), examples=traced.inputs
    )
    report = settings.with_project().report(program, contracts.findings(traced))
    _silencing.raise_invalid_setting(report.findings)
    return report
