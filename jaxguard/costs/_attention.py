"""Attention scores that the forward pass keeps for the backward pass."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from jaxguard._core.findings import Source
from jaxguard._ir.graph import Graph, reach
from jaxguard._ir.nodes import Phase, Value
from jaxguard._ir.primitives import Kind
from jaxguard.costs._arithmetic import line_of

_PASSING = (Kind.IDENTITY, Kind.ELEMENTWISE, Kind.LAYOUT)


@dataclasses.dataclass(frozen=True)
class KeptScores:
    """A softmax between two matrix products, of which the backward pass reads some stage.

    A stage is any array of the scores' size between the two products, such as the masked logits.

    Attributes:
        source: The line of the softmax.
        lines: Those of all stages.
        entries: The size of one layer's scores.
        layers: How many the loops around it stack.
    """

    source: Source | None
    lines: frozenset[Source | None]
    entries: int
    layers: int


def find_kept_scores(graph: Graph) -> Iterator[KeptScores]:
    for exponential in graph.values("exp"):
        if not exponential.is_forward or not exponential.is_live:
            continue
        before = list(reach([exponential], _earlier_stages))
        after = list(reach([exponential], _later_stages))
        follows_product = any(stage.op == "dot_general" for stage in before)
        if not follows_product or not any(map(_feeds_product, after)):
            continue
        stages = [*before, *after]
        if any(map(_is_kept, stages)):
            loops = (loop for loop in exponential.scope.loops if loop.phase is Phase.FORWARD)
            yield KeptScores(
                source=line_of(exponential.operation),
                lines=frozenset(line_of(stage.operation) for stage in stages),
                entries=math.prod(exponential.shape),
                layers=math.prod(loop.trips or 1 for loop in loops),
            )


def _feeds_product(stage: Value) -> bool:
    return any(user.op == "dot_general" and user.is_forward for user in stage.users)


def _earlier_stages(stage: Value) -> Sequence[Value]:
    if stage.operation.kind not in _PASSING:
        return ()
    return [operand for operand in stage.inputs if _is_as_large(operand, stage)]


def _later_stages(stage: Value) -> Sequence[Value]:
    passing = (user for user in stage.users if user.operation.kind in _PASSING)
    return [user for user in passing if user.is_forward and _is_as_large(user, stage)]


def _is_as_large(value: Value, other: Value) -> bool:
    return math.prod(value.shape) == math.prod(other.shape)


def _is_kept(stage: Value) -> bool:
    """Whether the backward pass reads it, or a scan stacks it."""
    if not stage.is_forward:
        return False
    return any(user.is_live and (user.is_backward or user.op == "scan_out") for user in stage.users)
