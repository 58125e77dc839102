"""How a region goes round a loop, whose turns are one more axis.

A box has a bit for each turn in which it holds. Where the turns cannot be told apart, as in a loop
of unknown length, nothing stays sure.
"""

from collections.abc import Iterable

from jaxguard._ir.nodes import Scope
from jaxguard.checks._analyses.dependence import gates, regions
from jaxguard.checks._analyses.dependence.regions import Box, Reach, Region


def in_first(reach: Reach, loop: Scope) -> Reach:
    """What a carry holds from its initial value."""
    if not (count := _count(loop)):
        return reach.doubted
    return _during(reach, loop, count - 1 if _is_reversed(loop) else 0)


def in_next(reach: Reach, loop: Scope) -> Reach:
    """What a carry holds from the turn before."""
    if not (count := _count(loop)):
        return reach.doubted
    every_turn = (1 << count) - 1

    def delayed(region: Region) -> Iterable[Box]:
        for box in region:
            turns = dict(box).get(loop, every_turn)
            following = turns >> 1 if _is_reversed(loop) else (turns << 1) & every_turn
            if following:
                yield _outside(box, loop) | {(loop, following)}

    return regions.bounded(delayed(reach.may), delayed(reach.sure))


def to_the_end(earlier: Reach, later: Reach, loop: Scope) -> Reach:
    """`later`, with each box that has grown since `earlier` lasting for all the turns after it."""
    if not (count := _count(loop)):
        return later
    every_turn = (1 << count) - 1

    def extended(box: Box) -> Box:
        turns = dict(box).get(loop, every_turn)
        if _is_reversed(loop):
            lasting = regions.up_to_last(turns)
        else:
            lasting = regions.from_first(turns, count)
        if lasting == every_turn:  # A box does not list an axis that it spans.
            return _outside(box, loop)
        return _outside(box, loop) | {(loop, lasting)}

    def has_lasted(box: Box) -> bool:
        # What was there for one turn only is passing through, as along a delay line.
        turns = dict(box).get(loop, every_turn)
        return bool(turns & (turns >> 1))

    may = map(extended, later.may - earlier.may)
    sure = map(extended, filter(has_lasted, later.sure - earlier.sure))
    return regions.bounded([*later.may, *may], [*later.sure, *sure])


def after_last(reach: Reach, loop: Scope) -> Reach:
    """What leaves the loop, given what each turn hands on."""
    if not (count := _count(loop)):
        return reach.doubted
    may, sure = _during(reach, loop, 0 if _is_reversed(loop) else count - 1)
    return regions.bounded(
        [_outside(box, loop) for box in may], [_outside(box, loop) for box in sure]
    )


def _count(loop: Scope) -> int:
    """The number of turns, or 0 if they cannot be told apart."""
    trips = loop.trips or 0
    return trips if trips <= gates.LONGEST_AXIS else 0


def _is_reversed(loop: Scope) -> bool:
    return loop.eqn is not None and bool(loop.eqn.params.get("reverse"))


def _during(reach: Reach, loop: Scope, turn: int) -> Reach:
    when = regions.normalised(regions.entry({loop: turn}), {loop: _count(loop)})
    return Reach(regions.meet(reach.may, when), regions.meet(reach.sure, when))


def _outside(box: Box, loop: Scope) -> Box:
    """`box`, with nothing said of the turns of `loop`."""
    return frozenset(side for side in box if side[0] is not loop)
