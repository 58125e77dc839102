"""The rules: their kinds, how one is added, and how all are run."""

import collections
import dataclasses
import gc
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum, auto
from typing import TypeAlias

from jaxguard._core.findings import Finding, Severity
from jaxguard.checks.program import Program

Finder: TypeAlias = Callable[[Program], Iterable[Finding]]


class RuleKind(StrEnum):
    OUTER_BROADCAST = auto()
    SILENT_UPCAST = auto()
    LOW_PRECISION_ACCUMULATION = auto()
    LOST_UPDATE = auto()
    CONSTANT_OUT_OF_RANGE = auto()
    STATE_DRIFT = auto()
    CAPTURED_CONSTANT = auto()
    NO_GRADIENT = auto()
    UNSAFE_GRADIENT = auto()
    KEY_REUSE = auto()
    INDEX_OUT_OF_BOUNDS = auto()
    INTEGER_OVERFLOW = auto()
    WASTED_DONATION = auto()
    UPDATE_AFTER_GUARD = auto()
    DOUBLE_SOFTMAX = auto()
    UNCHECKED = auto()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Suspicion(Finding):
    """What a rule infers: a warning.

    Attributes:
        paths: Every leaf that has this fault from this line. `path` is the first.
    """

    severity: Severity = Severity.WARNING
    paths: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Rule:
    kind: StrEnum
    find: Finder
    per_leaf: bool


RULES: dict[str, Rule] = {}


def rule(kind: StrEnum, *, per_leaf: bool = False) -> Callable[[Finder], Finder]:
    """Register a function from a `Program` to findings, for every later check.

    Findings of one line are merged into one, unless `per_leaf` keeps those of each leaf apart.
    Registering a kind again replaces its rule.
    """
    if not isinstance(kind, StrEnum):
        raise TypeError(f"a rule's kind is a member of a StrEnum, as in @rule(Kind.NAME): {kind!r}")

    def register(find: Finder) -> Finder:
        RULES[kind] = Rule(kind, find, per_leaf)
        return find

    return register


def run_rules(program: Program, ignored: frozenset[str]) -> list[Finding]:
    # The graph is many small objects that live only this long. If the collector met them alive, it
    # would scan JAX's whole heap, which takes longer than all the rules.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return list(_findings(program, ignored))
    finally:
        program.forget()
        if was_collecting:
            gc.enable()


def _findings(program: Program, ignored: frozenset[str]) -> Iterator[Finding]:
    for each in RULES.values():
        if each.kind in ignored:
            continue
        found: list[Finding] = []
        try:
            found.extend(each.find(program))
        except Exception as error:  # A checker that cannot follow must not stop a training run.
            yield Finding(
                kind=RuleKind.UNCHECKED,
                severity=Severity.NOTE,
                message=f"the rule {each.kind} could not finish: {error!r}",
                source=program.source,
                help="faults of that kind may have gone unreported",
            )
        yield from _merged(found, each.per_leaf)


def _merged(findings: Iterable[Finding], per_leaf: bool) -> Iterator[Finding]:
    """One finding for each cause, however many layers or leaves repeat it."""
    causes = collections.defaultdict(list)
    for finding in findings:
        leaf = finding.path if per_leaf else None
        causes[finding.kind, finding.source or finding.message, leaf].append(finding)
    for first, *others in causes.values():
        paths = tuple(dict.fromkeys(each.path for each in (first, *others) if each.path))
        if not isinstance(first, Suspicion) or not paths:
            yield first
            continue
        rest = ", ".join(paths[1:3]) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")
        notes = (*first.notes, f"the same goes for {rest}") if rest else first.notes
        yield dataclasses.replace(first, path=paths[0], paths=paths, notes=notes)
