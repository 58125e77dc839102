"""The typed details of a fault in a TOSA graph."""

import dataclasses
from enum import StrEnum, auto
from typing import Any, Literal, TypeAlias

from jaxguard._core.findings import Finding
from jaxguard._core.kinds import SemanticKind
from jaxguard.tosa._format.graph import Block, location_source

Role: TypeAlias = Literal["input", "output"]


class NoteKind(StrEnum):
    DRAFT_VERSION = auto()
    REQUANTIZED = auto()


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraphFinding(Finding):
    """A fault and its place. `path` is the name of the tensor or shape concerned.

    Attributes:
        region: The name of the region.
        operator: The operator, as in `"CONV2D"`.
        operator_index: Its position in its block.
        role: Whether the operand is an input or an output, of the operator or else of the graph.
        index: The operand's position among those.
        attribute: The name of the attribute.
    """

    region: str | None = None
    operator: str | None = None
    operator_index: int | None = None
    role: Role | None = None
    index: int | None = None
    attribute: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RankFinding(GraphFinding):
    """`rank` is `None` for an unranked tensor."""

    rank: int | None
    minimum: int
    maximum: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArityFinding(GraphFinding):
    """`maximum` is `None` for a list."""

    actual: int
    minimum: int
    maximum: int | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LimitFinding(GraphFinding):
    actual: int | float
    limit: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class MismatchFinding(GraphFinding):
    """`expected` is `None` where several answers would do."""

    actual: Any
    expected: Any = None


class EnvelopeError(Exception):
    """Ends the reading of a file that is no well-formed graph."""

    def __init__(self, message: str, **limit: Any) -> None:
        details = LimitFinding if limit else GraphFinding
        self.finding = details(kind=SemanticKind.INVALID_ENVELOPE, message=message, **limit)


def quoted(name: str) -> str:
    return repr(name if len(name) <= 80 else f"{name[:77]}...")


def place(
    finding: GraphFinding, region: str, block: Block, position: int | None = None
) -> GraphFinding:
    """Put a finding in its region, and at the operator in `position` if there is one."""
    if position is None:
        notes = (*finding.notes, f"in region {quoted(region)}")
        return dataclasses.replace(finding, region=region, notes=notes)
    operator, path = block.operators[position], finding.path
    if finding.index is not None:
        path = (operator.inputs if finding.role == "input" else operator.outputs)[finding.index]
    source = location_source(operator.location)
    note = f"operator {position} of region {quoted(region)}"
    if operator.location and not source:
        note += f", from {quoted(operator.location)}"
    return dataclasses.replace(
        finding,
        message=f"{operator.name}: {finding.message}",
        path=path,
        source=source,
        notes=(*finding.notes, note),
        region=region,
        operator=operator.name,
        operator_index=position,
    )
