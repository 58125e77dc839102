"""The peak, by leaf and by line."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from jaxguard._core.findings import Source
from jaxguard._ir.nodes import Phase
from jaxguard.costs._buffers import Holds, PeakBuffer
from jaxguard.costs._hlo import arrays_in
from jaxguard.costs._origins import Maker, Origins
from jaxguard.costs._roles import Group, InputRoles
from jaxguard.costs._steps import TracedStep

_GROUPS = {
    Holds.CONSTANT: Group.CONSTANTS,
    Holds.RESULT: Group.RESULTS,
    Holds.TEMPORARY: Group.TEMPORARIES,
    Holds.RESERVED: Group.RESERVED,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryUse:
    """A part of one device's peak: a leaf, or all that one line holds.

    What a scan stacks, or the backward pass keeps, is charged to the line that computed it. A
    gradient is charged to the line that it is the derivative of, a fused kernel's result to its
    last operation, and an array that the compiler adds to the nearest line. A step that has no line
    of the user's shows the library's lines.

    Attributes:
        bytes: Its size.
        group: What it holds, such as `"parameters"` or `"temporaries"`.
        path: The leaf of the arguments or of the results.
        source: The line that computed it.
        phase: `"forward"`, `"backward"` or `"recomputed"`, for most of what a derivative holds.
        arrays: The type of each of its arrays on one device, largest first.
    """

    bytes: int
    group: Group
    path: str | None = None
    source: Source | None = None
    phase: str | None = None
    arrays: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Held:
    """A buffer, and what it is to the user. `input` is the place of an argument."""

    buffer: PeakBuffer
    group: Group
    origin: Maker = dataclasses.field(default_factory=Maker)
    path: str | None = None
    input: int | None = None


def explain(
    buffers: Iterable[PeakBuffer], step: TracedStep, roles: InputRoles, origins: Origins
) -> list[Held]:
    result_paths = [leaf.path for leaf in step.results]

    def explained(buffer: PeakBuffer) -> Held:
        instruction = buffer.instruction
        if buffer.holds is Holds.ARGUMENT:
            place = origins.input_behind(instruction) if instruction else None
            if place is None:  # JAX may pass a captured array as an argument.
                return Held(
                    buffer,
                    Group.CONSTANTS,
                    origins.reader(instruction) if instruction else Maker(),
                )
            return Held(buffer, roles.groups[place], path=step.inputs[place].path, input=place)
        group = _GROUPS[buffer.holds]
        if instruction is None:
            return Held(buffer, group)
        origin = origins.maker(instruction, buffer.index)
        if buffer.holds is Holds.RESULT:
            place = origins.result_at(instruction, buffer.index)
            if place is not None and place < len(result_paths):
                return Held(buffer, group, origin, result_paths[place])
        behind = None if origin.source else origins.input_behind(instruction)
        return Held(buffer, group, origin, None if behind is None else step.inputs[behind].path)

    return list(map(explained, buffers))


def by_leaf_and_line(held: Iterable[Held]) -> tuple[MemoryUse, ...]:
    parts = collections.defaultdict(list)
    for each in held:
        parts[each.group, each.path, each.origin.source].append(each)
    uses = map(_merged, parts.values())
    return tuple(sorted(uses, key=lambda use: -use.bytes))


def _merged(held: Sequence[Held]) -> MemoryUse:
    held = sorted(held, key=lambda each: -each.buffer.bytes)
    by_phase: collections.Counter[Phase] = collections.Counter()
    for each in held:
        by_phase[each.origin.phase] += each.buffer.bytes
    phase = by_phase.most_common(1)[0][0]
    types = (each.buffer.type for each in held if not each.buffer.type.startswith("("))
    return MemoryUse(
        bytes=by_phase.total(),
        group=held[0].group,
        path=held[0].path,
        source=held[0].origin.source,
        phase=None if phase is Phase.PLAIN else phase.name.lower(),
        arrays=tuple(str(array) for text in types for array in arrays_in(text)),
    )
