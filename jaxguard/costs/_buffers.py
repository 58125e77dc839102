"""Which buffers a compiled program holds when it holds the most.

A call allocates its results and one block for all temporaries, and keeps them until it returns. So
the peak is the sum of the allocations. What fills the block follows from each buffer's offset and
live range. XLA prints a list of its own, but that counts a buffer that is updated in place twice.
"""

import bisect
import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import TypeAlias

from jaxguard.costs._compiling import Compilation
from jaxguard.costs._hlo import CompilerTextError, Instruction, occurrences

Index: TypeAlias = tuple[int, ...]
"""The place of an array in an instruction's result, which may be nested tuples."""

_ALLOCATION = re.compile(r"allocation \d+: (?:0x\w+, )?size (\d+)(.*):")
_VALUE = re.compile(
    r" value: <\d+ ([\w.-]+)(?:\{([\d,]*)\})?(?: \(phi\))? ?(?:@\d+)?> "
    r"\(size=(\d+),offset=(\d+)\): (.*)"
)
_LIVE_RANGE = re.compile(r"^ +([\w.-]+)\{([\d,]*)\}:(\d+)-(\d+)$", re.M)
_SCHEDULED = re.compile(r"^ +\d+:([\w.-]+)$", re.M)
_HOST_MEMORY = ", color 5,"
# XLA's totals leave constants out. Small ones are part of any program, but a captured array counts.
_LEAST_CONSTANT = 2**20


class Holds(Enum):
    ARGUMENT = auto()
    RESULT = auto()
    CONSTANT = auto()
    TEMPORARY = auto()
    RESERVED = auto()
    """A gap between the temporaries, which a buffer fills at some other time."""


@dataclasses.dataclass(frozen=True)
class PeakBuffer:
    """Some bytes of the peak, and the array that they are for. Padding has no `instruction`."""

    holds: Holds
    bytes: int
    instruction: Instruction | None
    index: Index = ()
    type: str = ""
    is_reused: bool = False
    """Whether a result takes the place of this argument."""


@dataclasses.dataclass(frozen=True)
class _HloValue:
    name: str
    index: Index
    size: int
    offset: int
    type: str


@dataclasses.dataclass
class _Allocation:
    size: int
    traits: str
    values: list[_HloValue]

    @property
    def holds(self) -> Holds | None:
        if ", thread-local" in self.traits or _HOST_MEMORY in f"{self.traits},":
            return None
        if ", parameter " in self.traits:
            return Holds.ARGUMENT
        if ", constant" in self.traits:
            return Holds.CONSTANT
        return Holds.RESULT if ", maybe-live-out" in self.traits else Holds.TEMPORARY


def buffers_at_peak(compilation: Compilation) -> list[PeakBuffer]:
    """Their bytes add up to the compiler's own figure, and the large constants."""
    allocations = _read_allocations(compilation.assignment)
    _hold_against_totals(allocations, compilation)
    schedule = _Schedule(compilation)
    blocks = [each for each in allocations if each.holds is Holds.TEMPORARY and each.size]
    moment = _fullest_moment(blocks, schedule)
    buffers = [buffer for block in blocks for buffer in _contents(block, moment, schedule)]
    for allocation in allocations:
        holds = allocation.holds
        if holds in (None, Holds.TEMPORARY) or not allocation.size:
            continue
        if holds is Holds.CONSTANT and allocation.size < _LEAST_CONSTANT:
            continue
        buffers.append(_whole(allocation, schedule))
    return buffers


def _read_allocations(text: str) -> list[_Allocation]:
    allocations: list[_Allocation] = []
    for line in text.partition("\n\n")[0].splitlines()[1:]:
        if found := _ALLOCATION.fullmatch(line):
            allocations.append(_Allocation(int(found[1]), found[2], []))
        elif allocations and (found := _VALUE.fullmatch(line)):
            name, index, size, offset, type_text = found.groups()
            value = _HloValue(name, _index(index), int(size), int(offset), type_text)
            allocations[-1].values.append(value)
        else:
            raise CompilerTextError("This line of the buffer assignment is unknown", line)
    return allocations


def _index(text: str | None) -> Index:
    return tuple(map(int, text.split(","))) if text else ()


def _hold_against_totals(allocations: Sequence[_Allocation], compilation: Compilation) -> None:
    stats = compilation.stats
    reported = stats.argument_size_in_bytes + stats.temp_size_in_bytes
    reported += stats.output_size_in_bytes - stats.alias_size_in_bytes
    listed = sum(each.size for each in allocations if each.holds not in (None, Holds.CONSTANT))
    if listed != reported:
        raise CompilerTextError(
            f"Its buffers add up to {listed:,} bytes, but it reports {reported:,}"
        )


class _Schedule:
    """When each buffer is alive, and which instruction makes it."""

    def __init__(self, compilation: Compilation) -> None:
        text = compilation.live_ranges
        self._ranges = {
            (name, _index(index)): (int(start), int(end))
            for name, index, start, end in _LIVE_RANGE.findall(text)
        }
        found = occurrences(compilation.hlo.entry)
        self.instructions = {at.instruction.name: at.instruction for at in found}
        # The text shows only the start of an asynchronous operation, which is scheduled right
        # after the instructions that it wraps.
        following = None
        for name in reversed(_SCHEDULED.findall(text)):
            following = self.instructions.get(name, following)
            if following:
                self.instructions[name] = following

    def live_range(self, value: _HloValue) -> tuple[int, int]:
        """The first and the last moment, both included."""
        if (value.name, value.index) not in self._ranges:
            raise CompilerTextError("This buffer has no live range", value.name)
        return self._ranges[value.name, value.index]

    def buffer(self, holds: Holds, size: int, value: _HloValue) -> PeakBuffer:
        instruction = self.instructions.get(value.name)
        is_wrapped = instruction and instruction.wraps_result and instruction.name == value.name
        index = value.index[1:] if is_wrapped else value.index
        return PeakBuffer(holds, size, instruction, index, value.type)


def _whole(allocation: _Allocation, schedule: _Schedule) -> PeakBuffer:
    """An allocation that is there for one array, though temporaries may borrow it meanwhile."""
    holds = allocation.holds or Holds.TEMPORARY
    if holds is Holds.CONSTANT:
        value = allocation.values[0]
    elif holds is Holds.ARGUMENT:
        value = min(allocation.values, key=schedule.live_range)
    else:  # A result is the value that lives to the end.
        value = max(allocation.values, key=lambda each: schedule.live_range(each)[::-1])
    buffer = schedule.buffer(holds, allocation.size, value)
    return dataclasses.replace(buffer, is_reused=", maybe-live-out" in allocation.traits)


def _fullest_moment(blocks: Sequence[_Allocation], schedule: _Schedule) -> int:
    """The place in the schedule at which the most bytes of temporaries are alive."""
    changes: Mapping[int, list[tuple[tuple[int, int, int], int]]] = collections.defaultdict(list)
    for number, block in enumerate(blocks):
        for value in block.values:
            start, end = schedule.live_range(value)
            slot = number, value.offset, value.size
            changes[start].append((slot, 1))
            changes[end + 1].append((slot, -1))
    # A value and its update in place share a slot, which is filled while either is alive.
    occupants: collections.Counter[tuple[int, int, int]] = collections.Counter()
    filled, most, fullest = 0, 0, 0
    for moment in sorted(changes):
        for slot, change in changes[moment]:
            was_filled = occupants[slot] > 0
            occupants[slot] += change
            filled += slot[2] * ((occupants[slot] > 0) - was_filled)
        if filled > most:
            most, fullest = filled, moment
    return fullest


def _contents(block: _Allocation, moment: int, schedule: _Schedule) -> Iterator[PeakBuffer]:
    """Give each byte to the value that has it at `moment`, or else nearest to that moment."""

    def distance(value: _HloValue) -> tuple[int, int]:
        start, end = schedule.live_range(value)
        return max(start - moment, moment - end, 0), -start

    free = _FreeBytes(block.size)
    for value in sorted(block.values, key=distance):
        if taken := free.take(value.offset, value.offset + value.size):
            holds = Holds.RESERVED if distance(value)[0] else Holds.TEMPORARY
            yield schedule.buffer(holds, taken, value)
    if padding := free.take(0, block.size):
        yield PeakBuffer(Holds.RESERVED, padding, None)


class _FreeBytes:
    """The parts of a block that nobody has claimed, as a sorted list of their starts and ends."""

    def __init__(self, size: int) -> None:
        self._edges = [0, size]

    def take(self, start: int, end: int) -> int:
        """Claim a range, and give how much of it was free."""
        edges = self._edges
        first, last = bisect.bisect_left(edges, start), bisect.bisect_right(edges, end)
        # An odd place in the list lies inside a free part, which is cut there.
        before, after = [start] * (first % 2), [end] * (last % 2)
        inside = [*before, *edges[first:last], *after]
        edges[first:last] = [*before, *after]
        return sum(inside[1::2]) - sum(inside[::2])
