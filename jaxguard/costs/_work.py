"""How many kernels a compiled program launches, and how many bytes they move."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from jaxguard.costs._hlo import Computation, HloModule, Instruction

Branch: TypeAlias = Literal["dearest", "cheapest"]
Measure: TypeAlias = Callable[[Instruction], int]

# These give another name to memory that is already there.
_NO_KERNEL = frozenset(
    {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "done"}
)
# These touch only a part of their first operand. The second kind changes it in place.
_READS_A_PART = ("slice", "dynamic-slice", "gather")
_WRITES_A_PART = {"dynamic-update-slice": 1, "scatter": -1}  # Which operand is that part.
_TOUCHES_A_PART = re.compile(r"(?:slice|gather|scatter)\(")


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
    return _work(HloModule.of(compiled).entry, branch, _whole_arrays)


def memory_traffic(hlo: HloModule) -> int:
    """The bytes that the kernels touch. A scan's kernel touches one slice of what is stacked."""
    return _work(hlo.entry, "cheapest", _touched_parts).bytes


def _work(computation: Computation, branch: Branch, moved: Measure) -> Work:
    instructions = computation.instructions.values()
    return sum((_instruction_work(each, branch, moved) for each in instructions), Work())


def _instruction_work(instruction: Instruction, branch: Branch, moved: Measure) -> Work:
    if instruction.opcode in _NO_KERNEL:
        return Work()
    if instruction.opcode not in ("conditional", "while", "call", "async"):
        return Work(kernels=1, bytes=moved(instruction))
    bodies = [_work(body, branch, moved) for body in instruction.bodies]
    if instruction.opcode == "conditional":
        pick = max if branch == "dearest" else min
        return pick(bodies, key=lambda work: work.bytes) + Work(conditionals=1)
    trips = instruction.trip_count
    return sum(bodies, Work()) * (1 if trips is None else trips)


def _whole_arrays(kernel: Instruction) -> int:
    return kernel.bytes + sum(operand.bytes for operand in set(kernel.operands))


def _touched_parts(kernel: Instruction) -> int:
    if kernel.opcode != "fusion":
        read = sum(_read_by(kernel, operand) for operand in set(kernel.operands))
        return read + _written(kernel)
    body = kernel.bodies[0]
    if not _TOUCHES_A_PART.search(body.text):
        return _whole_arrays(kernel)
    return sum(map(_read, body.parameters.values())) + _written(body.root)


def _read(array: Instruction) -> int:
    return min(array.bytes, sum(_read_by(user, array) for user in array.users))


def _read_by(user: Instruction, array: Instruction) -> int:
    if user.opcode == "bitcast" and user.users:
        return _read(user)
    if user.operands[0] is array and user.opcode in _READS_A_PART:
        return user.bytes
    is_changed_in_place = user.operands[0] is array and user.opcode in _WRITES_A_PART
    return 0 if is_changed_in_place else array.bytes


def _written(result: Instruction) -> int:
    if result.opcode in ("tuple", "bitcast"):
        return sum(map(_written, result.operands))
    if result.opcode in _WRITES_A_PART:
        return result.operands[_WRITES_A_PART[result.opcode]].bytes
    return result.bytes
