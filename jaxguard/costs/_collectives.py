"""What a compiled program sends between devices."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxguard._core.findings import Source
from jaxguard.costs._groups import device_groups, mesh_axes
from jaxguard.costs._hlo import HloModule, Instruction, Occurrence, occurrences
from jaxguard.costs._origins import Origins

_KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Collective:
    """An exchange between devices.

    It may be written in the step or inserted by the compiler. XLA combines collectives to launch
    fewer, and `cost` lists them apart again, each at its own line.

    Attributes:
        kind: XLA's name, such as `all-reduce`, `all-gather` or `reduce-scatter`.
        bytes: The size on one device of what goes in or of what comes out, whichever is larger.
        count: How often one call runs it. Loops multiply.
        axes: The axes of the mesh along which it sends.
        source: The line that asks for it, or that makes or needs what it sends.
        path: The leaf of the arguments, if what it sends is one or a part of one.
        in_loop: Whether it lies inside a loop.
        in_conditional: Whether it lies inside a conditional, and so may not run.
        is_count_exact: False inside a loop of unknown length, which counts as one trip.
    """

    kind: str
    bytes: int
    count: int
    axes: tuple[str, ...] = ()
    source: Source | None = None
    path: str | None = None
    in_loop: bool
    in_conditional: bool
    is_count_exact: bool = True


@dataclasses.dataclass(frozen=True)
class Exchange:
    """A collective with its place in the program. `input` is the argument that it sends."""

    collective: Collective
    at: Occurrence
    group_size: int
    input: int | None


def list_collectives(compiled: Any) -> list[Collective]:
    """The collectives of `jit(fn).lower(...).compile()`, each as the compiler launches it.

    They have no axes and no line: `cost` adds those.
    """
    found = filter(_is_collective, occurrences(HloModule.of(compiled).entry))
    return [_collective(at, sum(size for _, size in _parts(at.instruction))) for at in found]


def find_exchanges(
    hlo: HloModule, origins: Origins, meshes: Sequence[Mapping[str, int]], paths: Sequence[str]
) -> Iterator[Exchange]:
    """XLA combines collectives to launch fewer. They are listed apart again, each at its line."""
    for at in filter(_is_collective, occurrences(hlo.entry)):
        instruction = at.instruction
        groups = device_groups(instruction, hlo.device_count)
        sizes: collections.Counter[tuple[Source | None, int | None]] = collections.Counter()
        for place, (operand, size) in enumerate(_parts(instruction)):
            pieces = origins.pieces(operand)
            if len(pieces) == 1:
                sent = origins.input_behind(operand)
                sizes[_line(instruction, place, sent, origins), sent] += size
                continue
            for piece in pieces:
                share = size * piece.bytes // operand.bytes
                sizes[origins.maker(piece).source, origins.input_behind(piece)] += share
        for (source, sent), size in sizes.items():
            collective = dataclasses.replace(
                _collective(at, size),
                axes=mesh_axes(groups, meshes),
                source=source,
                path=None if sent is None else paths[sent],
            )
            yield Exchange(collective, at, groups.shape[1], sent)


def merged(exchanges: Iterable[Exchange]) -> tuple[Collective, ...]:
    """Equal collectives as one with their total count, those that send the most first."""
    counts: collections.Counter[Collective] = collections.Counter()
    for exchange in exchanges:
        counts[dataclasses.replace(exchange.collective, count=0)] += exchange.collective.count
    totals = (dataclasses.replace(each, count=count) for each, count in counts.items())
    return tuple(sorted(totals, key=lambda each: -each.bytes * each.count))


def _is_collective(at: Occurrence) -> bool:
    """By either sign, so that neither a new kind nor a new spelling of groups goes unseen."""
    instruction = at.instruction
    return ", replica_groups=" in instruction.attributes or instruction.opcode in _KINDS


def _collective(at: Occurrence, size: int) -> Collective:
    return Collective(
        kind=at.instruction.opcode,
        bytes=size,
        count=at.count,
        in_loop=bool(at.loops),
        in_conditional=any(outer.opcode == "conditional" for outer in at.enclosing),
        is_count_exact=all(loop.trip_count is not None for loop in at.loops),
    )


def _parts(collective: Instruction) -> list[tuple[Instruction, int]]:
    """Each array that it sends, with its size before or after, whichever is larger."""
    operands, results = collective.operands, collective.arrays
    if len(operands) != len(results):  # The other operands say where to send.
        return [(operands[0], max(operands[0].bytes, collective.bytes))]
    return [(x, max(x.bytes, result.bytes)) for x, result in zip(operands, results, strict=True)]


def _line(collective: Instruction, place: int, sent: int | None, origins: Origins) -> Source | None:
    # An all-to-all may have an operand for each peer, but all are parts of one array.
    is_combined = len(_parts(collective)) > 1 and collective.opcode != "all-to-all"
    index = (place,) if is_combined else ()
    # A combined collective carries the line of just one of its parts.
    if not is_combined and (own := origins.own_line(collective)):
        return own
    if sent is not None:  # No line made an argument.
        return origins.reader(collective, index).source
    operand = collective.operands[place if is_combined else 0]
    return origins.maker(operand).source or origins.reader(collective, index).source
