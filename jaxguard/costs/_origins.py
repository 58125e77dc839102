"""The user's line behind an array of the compiled program.

Much of the program is plumbing, with no line or with only that of a loop: tuples, copies, and the
slices by which a scan reads and stacks. The array is followed through it to what computed it.
"""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

from jaxguard._core import versions
from jaxguard._core.files import is_user_file
from jaxguard._core.findings import Source
from jaxguard._ir.nodes import Phase
from jaxguard.costs._buffers import Index
from jaxguard.costs._hlo import Computation, HloModule, Instruction, occurrences

Array: TypeAlias = tuple[Instruction, Index]
"""An instruction's result, and where the array lies in it if that is a tuple."""

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_TRACING_FILES = (f"{_PACKAGE}costs{os.sep}", f"{_PACKAGE}_core{os.sep}tracing.py")
# These pass on what others computed, whatever line they carry.
_WIRING = frozenset(
    {"parameter", "tuple", "get-tuple-element", "opt-barrier", "done", "bitcast", "copy"}
    | {"while", "conditional", "call", "async", "fusion"}
)
# These keep an array's entries, so that it is still the same leaf.
_MOVES = _WIRING | {
    *("convert", "transpose", "reshape", "slice", "dynamic-slice"),
    *("all-gather", "all-to-all", "collective-permute"),
}
# A scan reads, starts and fills its stacks with these, beside the scalars that count its trips.
_LOOP_PLUMBING = _MOVES | {"dynamic-update-slice", "broadcast", "constant"}
_LONGEST_SEARCH = 200


@dataclasses.dataclass(frozen=True)
class Maker:
    source: Source | None = None
    phase: Phase = Phase.PLAIN


def phase_of(instruction: Instruction) -> Phase:
    name = instruction.op_name
    if f"{versions.BACKWARD_PASS}(" in name:
        return Phase.RECOMPUTED if versions.RECOMPUTED in name else Phase.BACKWARD
    return Phase.FORWARD if f"{versions.FORWARD_PASS}(" in name else Phase.PLAIN


class Origins:
    """Follows the arrays of one program."""

    def __init__(self, hlo: HloModule, inputs: Mapping[Instruction, int]) -> None:
        self._hlo, self._inputs = hlo, inputs
        self._callers: dict[Computation, Instruction] = {}
        self._loop_lines: set[Source | None] = set()
        self._line_of_frame = functools.cache(self._read_frame)
        for at in occurrences(hlo.entry):
            self._callers.update(dict.fromkeys(at.instruction.bodies, at.instruction))
            if at.instruction.opcode == "while":
                self._loop_lines.add(self.line(at.instruction))

    def line(self, instruction: Instruction) -> Source | None:
        """The line that the instruction itself carries."""
        return self._line_of_frame(instruction.frame)

    def own_line(self, instruction: Instruction) -> Source | None:
        """The instruction's line, unless it is only that of the loop around it."""
        source = self.line(instruction)
        return None if source in self._loop_lines else source

    def maker(self, instruction: Instruction, index: Index = ()) -> Maker:
        """What computed this array. For zeros that a loop will fill, what the loop puts there."""
        return self._first_line((instruction, index), self._earlier, self._later)

    def reader(self, instruction: Instruction, index: Index = ()) -> Maker:
        """What first uses this array."""
        return self._first_line((instruction, index), self._later, self._earlier)

    def input_behind(self, instruction: Instruction) -> int | None:
        """The input that this array is, or is a slice, a cast or a copy of."""

        def is_move(each: Instruction) -> bool:
            is_stacking = each.opcode == "dynamic-update-slice" and not self.own_line(each)
            return each.opcode in _MOVES or is_stacking

        return self._inputs.get(self._back_through(is_move, instruction))

    def pieces(self, instruction: Instruction) -> list[Instruction]:
        """The arrays that the compiler has joined into this one, to send them at once."""
        last = self._back_through(lambda each: each.opcode in _WIRING, instruction)
        is_joined = last.opcode == "concatenate" and not self.line(last)
        return last.operands if is_joined else [instruction]

    def result_at(self, instruction: Instruction, index: Index) -> int | None:
        """Which of the program's results this array is."""

        def passed_on(array: Array) -> list[Array]:
            return [other for other in self._later(array) if other[0].opcode in _WIRING - {"copy"}]

        root = self._hlo.entry.root
        for reached, place in _search((instruction, index), passed_on):
            if reached is root and place:
                # The tokens of ordered effects come first.
                return place[0] - sum(array.dtype == "token" for array in root.arrays)
            if reached is root and not root.type.startswith("("):
                return 0
        return None

    def _back_through(
        self, passes: Callable[[Instruction], bool], start: Instruction
    ) -> Instruction:
        """Follow an array back to the first instruction that does not pass it on."""

        def likeliest_source(array: Array) -> list[Array]:
            return list(self._earlier(array))[:1] if passes(array[0]) else []

        *_, (last, _) = _search((start, ()), likeliest_source)
        return last

    def _first_line(self, start: Array, *ways: Callable[[Array], Iterator[Array]]) -> Maker:
        """The nearest line that computes, trying each way in turn, or else the nearest line."""
        fallback = None
        for way in ways:
            for instruction, index in _search(start, way):
                source = self.line(instruction)
                if source is None:
                    continue
                if self._computes((instruction, index), source):
                    return Maker(source, phase_of(instruction))
                fallback = fallback or Maker(source, phase_of(instruction))
        return fallback or Maker()

    def _computes(self, array: Array, source: Source) -> bool:
        """Whether `source` made this array, and did not only pass it on."""
        instruction = array[0]
        # One line stands for all the parts of a combined collective.
        if instruction.opcode in _WIRING or _has_a_result_for_each_operand(array):
            return False
        # A loop's line may also be the only one that the user has, as with a library's layer.
        is_plumbing = instruction.opcode in _LOOP_PLUMBING or instruction.bytes <= 8
        return not (is_plumbing and source in self._loop_lines)

    def _read_frame(self, frame: int) -> Source | None:
        """The innermost line of the user's, or else that of a library."""
        library = None
        for source in self._hlo.stack(frame):
            if source.file.startswith(_TRACING_FILES):  # The rest is what called `cost`.
                break
            if is_user_file(source.file):
                return source
            library = library or source
        return library

    def _earlier(self, array: Array) -> Iterator[Array]:
        """Where the entries of an array come from, the likeliest first."""
        instruction, index = array
        opcode, operands = instruction.opcode, instruction.operands
        if opcode == "get-tuple-element":
            yield operands[0], (int(instruction.attribute("index") or 0), *index)
        elif opcode == "parameter":
            yield from self._passed_to(instruction, index)
        elif opcode == "while":
            carried = instruction.bodies[0].root
            yield (operands[0] if _is_invariant(carried, index) else carried), index
        elif bodies := instruction.bodies:
            self._callers.update(dict.fromkeys(bodies, instruction))
            yield from ((body.root, index) for body in bodies)
        elif opcode == "dynamic-update-slice":
            yield operands[1], ()
        elif opcode in ("done", "opt-barrier"):
            yield operands[0], index
        elif _has_a_result_for_each_operand(array):
            yield operands[index[0]], index[1:]
        elif operands and opcode != "tuple":
            yield max(operands, key=lambda operand: operand.bytes), ()

    def _passed_to(self, parameter: Instruction, index: Index) -> Iterator[Array]:
        body = parameter.computation
        caller = self._callers.get(body)
        if caller is None:
            return
        if caller.opcode == "while":
            carried = caller.bodies[0].root
            if not _is_invariant(carried, index):
                yield carried, index
            yield caller.operands[0], index
        elif caller.opcode == "conditional":
            yield caller.operands[1 + caller.bodies.index(body)], index
        else:
            yield caller.operands[int(parameter.inside)], index

    def _later(self, array: Array) -> Iterator[Array]:
        """Where the entries of an array go."""
        instruction, index = array
        caller = self._callers.get(instruction.computation)
        if caller and instruction is instruction.computation.root:
            yield caller, index
        for user in instruction.users:
            place = user.operands.index(instruction)
            if user.opcode == "get-tuple-element":
                # No index stands for all parts of a tuple.
                if not index or str(index[0]) == user.attribute("index"):
                    yield user, index[1:]
            elif user.opcode == "tuple":
                yield user, (place, *index)
            elif user.opcode == "while":
                yield user.bodies[0].parameters[0], index
            elif user.opcode == "conditional":
                if place:  # The first operand only picks the branch.
                    yield user.bodies[place - 1].parameters[0], index
            elif bodies := user.bodies:
                self._callers[bodies[0]] = user
                yield bodies[0].parameters[place], index
            elif user.opcode == "dynamic-update-slice" and place == 0:
                yield from _search((user, ()), self._earlier)
            else:
                yield user, index


def _has_a_result_for_each_operand(array: Array) -> bool:
    """Whether the array is one part of a tuple, or of a collective that combines several."""
    instruction, index = array
    count = len(instruction.operands)
    is_paired = instruction.opcode == "tuple" or len(instruction.arrays) == count
    return is_paired and bool(index) and index[0] < count


def _is_invariant(root: Instruction, index: Index) -> bool:
    """Whether a loop's body hands this part of its carry on as it came."""
    if root.opcode != "tuple" or not index:
        return True
    part = root.operands[index[0]]
    is_read = part.opcode == "get-tuple-element" and part.operands[0].opcode == "parameter"
    return is_read and part.attribute("index") == str(index[0])


def _search(
    start: Array, step: Callable[[Array], Iterator[Array] | list[Array]]
) -> Iterator[Array]:
    """`start` and what steps lead to, nearest first."""
    queue, seen = collections.deque([start]), {start}
    for _ in range(_LONGEST_SEARCH):
        if not queue:
            return
        yield (array := queue.popleft())
        for other in step(array):
            if other not in seen:
                seen.add(other)
                queue.append(other)
