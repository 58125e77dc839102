"""Findings that begin at a step."""

import dataclasses
from collections.abc import Iterable, Sequence

from jaxguard._core.findings import Finding
from jaxguard.recording._kinds import RunKind
from jaxguard.recording._store.records import Column, Explanation


@dataclasses.dataclass(frozen=True, kw_only=True)
class Onset(Finding):
    """Something that began at `step`, in the tensors of `paths`. `path` moved first.

    If the recorder replayed that step, `operation` and `source` say what was first not finite.
    """

    step: int
    paths: tuple[str, ...]
    operation: str | None = None


def explained(finding: Onset, explanations: Sequence[Explanation]) -> Onset:
    """The finding with what a replay of its step showed. For a stall, a later step will do."""
    fitting = [each for each in explanations if each.step == finding.step]
    if finding.kind == RunKind.STALLED:
        fitting += [each for each in explanations if each.step > finding.step]
    if not fitting:
        return finding
    replay = fitting[0]
    return dataclasses.replace(
        finding,
        notes=finding.notes + replay.notes,
        operation=replay.operation,
        source=replay.source,
        help=replay.help or finding.help,
    )


def finest(columns: Iterable[Column]) -> list[Column]:
    """The columns in their order, with the parts of a tensor, if any are there, in its place."""
    parts: dict[Column, list[Column]] = {}
    for column in columns:
        parts.setdefault(column._replace(part=()), []).append(column)
    found = []
    for members in parts.values():
        depth = max(len(member.part) for member in members)
        found += [member for member in members if len(member.part) == depth]
    return found


def names(columns: Iterable[Column]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(column.name for column in columns))
