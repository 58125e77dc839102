"""What a compiled program sends between devices."""

import dataclasses
from typing import Any

from jaxguard.costs._hlo import HloModule, Occurrence, occurrences


@dataclasses.dataclass(frozen=True, kw_only=True)
class Collective:
    """An exchange between devices.

    Attributes:
        kind: XLA's name, such as `all-reduce`, `all-gather` or `reduce-scatter`.
        bytes: The size on one device of what goes in or of what comes out, whichever is larger.
        count: How often one call runs it. Loops multiply.
        in_loop: Whether it lies inside a loop.
        in_conditional: Whether it lies inside a conditional, and so may not run.
    """

    kind: str
    bytes: int
    count: int
    in_loop: bool
    in_conditional: bool


def list_collectives(compiled: Any) -> list[Collective]:
    """The collectives of `jit(fn).lower(...).compile()`, those that the compiler inserted too."""
    return [_collective(at) for at in occurrences(HloModule.of(compiled).entry) if _exchanges(at)]


def _exchanges(at: Occurrence) -> bool:
    attributes = at.instruction.attributes
    return ", replica_groups=" in attributes or ", source_target_pairs=" in attributes


def _collective(at: Occurrence) -> Collective:
    instruction = at.instruction
    return Collective(
        kind=instruction.opcode,
        bytes=max(instruction.bytes, sum(operand.bytes for operand in instruction.operands)),
        count=at.count,
        in_loop=bool(at.loops),
        in_conditional=any(outer.opcode == "conditional" for outer in at.enclosing),
    )
