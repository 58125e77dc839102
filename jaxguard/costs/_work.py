"""How many kernels a compiled program launches, and how many bytes they move."""

import dataclasses
from typing import Any, Literal, TypeAlias

from jaxguard.costs._hlo import Computation, HloModule, Instruction

Branch: TypeAlias = Literal["dearest", "cheapest"]

# These give another name to memory that is already there.
_NO_KERNEL = frozenset(
    {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "done"}
)


@dataclasses.dataclass(frozen=True)
class Work:
    """What one call does on each device. These are the compiler's counts, not times.

    Attributes:
        kernels: The operations that are launched.
        bytes: What they move, if each reads its operands and writes its results once.
        conditionals: The conditionals that are decided.
    """

    kernels: int = 0
    bytes: int = 0
    conditionals: int = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.kernels + other.kernels,
            self.bytes + other.bytes,
            self.conditionals + other.conditionals,
        )

    def __mul__(self, times: int) -> "Work":
        return Work(self.kernels * times, self.bytes * times, self.conditionals * times)


def count_work(compiled: Any, branch: Branch = "dearest") -> Work:
    """Count the kernels, bytes moved and conditionals of `jit(fn).lower(...).compile()`.

    Of a conditional's branches, `branch` takes the one that moves the most bytes or the fewest.
    Loops multiply, and one of unknown length counts as one trip.
    """
    if branch not in ("dearest", "cheapest"):
        raise ValueError(f"branch is 'dearest' or 'cheapest', not {branch!r}")
    return work_of(HloModule.of(compiled).entry, branch)


def work_of(computation: Computation, branch: Branch) -> Work:
    steps = (_instruction_work(each, branch) for each in computation.instructions.values())
    return sum(steps, Work())


def _instruction_work(instruction: Instruction, branch: Branch) -> Work:
    if instruction.opcode in _NO_KERNEL:
        return Work()
    if instruction.opcode not in ("conditional", "while", "call", "async"):
        read = sum(operand.bytes for operand in set(instruction.operands))
        return Work(kernels=1, bytes=read + instruction.bytes)
    bodies = [work_of(body, branch) for body in instruction.bodies]
    if instruction.opcode == "conditional":
        pick = max if branch == "dearest" else min
        return pick(bodies, key=lambda work: work.bytes) + Work(conditionals=1)
    trips = instruction.trip_count
    return sum(bodies, Work()) * (1 if trips is None else trips)
