"""The rules: their kinds, how one is added, and how all are run."""

import collections
import dataclasses
import gc
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from enum import StrEnum, auto
from typing import TypeAlias

from jaxguard._core.files import framework_of
from jaxguard._core.findings import Finding, Severity, Source
from jaxguard.checks._analyses import search
from jaxguard.checks._program import Program

Finder: TypeAlias = Callable[[Program], Iterable[Finding]]

# How many steps the searches of one rule may take: some, and more for each operation.
_LEAST_STEPS, _STEPS_FOR_EACH = 1_000_000, 100
_PATHS_SHOWN = 3


class RuleKind(StrEnum):
    LABEL_LEAK = auto()
    OUTER_BROADCAST = auto()
    SCRAMBLED_AXES = auto()
    WRONG_AXIS = auto()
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
    UNROLLED_LOOP = auto()
    UPDATE_AFTER_GUARD = auto()
    MOVES_EACH_MICROBATCH = auto()
    UNUSED_LOSS_SCALE = auto()
    DOUBLE_SOFTMAX = auto()
    UNSAFE_VALUE = auto()
    UNUSED_INPUT = auto()
    DISCARDED_RESULT = auto()
    REPLICA_DIVERGENCE = auto()
    MEAN_OF_MEANS = auto()
    UNCHECKED = auto()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Suspicion(Finding):
    """What a rule infers: a warning, or a note if it is true but costs little.

    Attributes:
        paths: Every leaf that has this fault from this line. `path` is the first.
        library: If the user's line calls a library, the line at fault inside that.
    """

    severity: Severity = Severity.WARNING
    paths: tuple[str, ...] = ()
    library: Source | None = None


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
    built_in = [RULES[kind] for kind in sorted(RuleKind) if kind in RULES]
    added = [each for each in RULES.values() if each not in built_in]
    for each in [*built_in, *added]:
        if each.kind in ignored:
            continue
        found: list[Finding] = []
        try:
            with search.allowing(_LEAST_STEPS + _STEPS_FOR_EACH * len(program.graph.operations)):
                for finding in each.find(program):
                    found.append(finding)  # What it found before it failed still holds.
        except search.GaveUpError:
            yield _unfinished(each, "its searches grew too long", program)
        except Exception as error:  # A checker that cannot follow must not stop a training run.
            yield _unfinished(each, repr(error), program)
        for same in _by_cause(found, each.per_leaf):
            yield _merged(same, program)


def _unfinished(failed: Rule, reason: str, program: Program) -> Finding:
    return Finding(
        kind=RuleKind.UNCHECKED,
        severity=Severity.NOTE,
        message=f"the rule {failed.kind} could not finish: {reason}",
        source=program.source,
        help="faults of that kind may have gone unreported",
    )


def line_at_fault(finding: Finding) -> Source | None:
    """The line that must change, which may lie in a library."""
    library = finding.library if isinstance(finding, Suspicion) else None
    # What goes wrong inside a layer or an optimizer is mended where that is called.
    if library and (finding.source is None or not framework_of(library.file)):
        return library
    return finding.source


def _by_cause(findings: Iterable[Finding], per_leaf: bool) -> Iterable[list[Finding]]:
    """One line is one cause, however many layers or leaves repeat it."""
    causes: dict[Hashable, list[Finding]] = collections.defaultdict(list)
    for finding in findings:
        line, leaf = line_at_fault(finding), finding.path if per_leaf else None
        causes[finding.kind, finding.severity, line or finding.message, leaf].append(finding)
    return causes.values()


def _merged(findings: Sequence[Finding], program: Program) -> Finding:
    first = findings[0]
    if not isinstance(first, Suspicion):
        return first
    source, notes = first.source or program.source or first.library, list(first.notes)
    if first.library and first.library != source:
        notes.insert(0, f"that is inside the library, at {first.library}")
    paths = tuple(dict.fromkeys(finding.path for finding in findings if finding.path))
    if len(paths) > 1:
        shown, hidden = ", ".join(paths[1:_PATHS_SHOWN]), len(paths) - _PATHS_SHOWN
        notes.append(f"the same goes for {shown}" + (f" and {hidden} more" if hidden > 0 else ""))
    path = paths[0] if paths else None
    return dataclasses.replace(first, source=source, path=path, paths=paths, notes=tuple(notes))
