"""Work that a step does in vain, as opposed to the dead code that every program has.

A loss value, a metric and half of what a library computes are dead too. So only a few kinds of
result count, each of which has no use but to be kept.
"""

from collections.abc import Iterable, Iterator, Sequence

from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source import intent
from jaxguard.checks._analyses.steps import clips, passes, writes
from jaxguard.checks._analyses.steps.successors import (
    Dropped,
    LostResult,
    Successors,
    are_namesakes,
)
from jaxguard.checks._analyses.steps.training import (
    Training,
    fits,
    leaf_of,
    unreturned_parameters,
)
from jaxguard.checks._program import Program

_FINISHING = ops.COPIES | ops.SHARD_SUMS
_FOR_EACH_LEAF = frozenset(
    {LostResult.PARAMETERS, LostResult.OPTIMIZER_STATE, LostResult.CLIPPING, LostResult.AVERAGE}
)


def dropped_results(program: Program) -> list[Dropped]:
    """The results that the step loses, less those that are lost only because a later one is."""
    training = Training(program)
    found = list(Successors(program, training).dropped())
    ends = _dead_ends(program)
    found += _dead_writes(ends, {each.value for each in found}, program)
    found += _dead_clips(ends, program, training)
    found = _without_partial(found, program)
    found += passes.dead_gradients(ends, program, training)
    found += _overwritten_gradients(program, training)
    if not found:
        return []

    # Where no parameter at all is updated, `lost_update` says so.
    reported = list(unreturned_parameters(program))
    earlier = [operand for each in found for operand in each.value.inputs]
    explained = feeding([*reported, *earlier])
    return [each for each in found if each.value.is_live or each.value not in explained]


def feeding(values: Iterable[Value]) -> set[Value]:
    """`values`, and the dead code that they are computed from."""
    return set(search.reach(values, lambda value: () if value.is_live else value.inputs))


def _dead_ends(program: Program) -> list[Value]:
    """The floats and integers that nothing reads, each before the copies that were made of it."""
    ends: dict[Value, None] = {}
    for operation in program.graph.operations:
        if operation.is_live:
            continue
        for value in operation.results:
            if not value.users and value.inputs:
                ends[_before_copies(value)] = None
    return [end for end in ends if not end.is_live]


def _before_copies(value: Value) -> Value:
    """The value of which `value` is the only copy, cast or sum over devices."""
    while value.op in _FINISHING and not value.is_backward:
        if len(value.inputs[0].users) > 1:
            break
        value = value.inputs[0]
    return value


def _without_partial(found: list[Dropped], program: Program) -> list[Dropped]:
    """`found`, less the results of a line that has live results too.

    One line updates all leaves, and keeping only some of its results is how one freezes a layer.
    """
    suspects = [each for each in found if each.what in _FOR_EACH_LEAF and not each.value.is_live]
    if not suspects:
        return found
    alike = program.graph.values(*sorted({each.value.op for each in suspects}))
    used = {intent.call_site(value) for value in alike if value.is_live}
    partial = {each for each in suspects if intent.call_site(each.value) in used}
    return [each for each in found if each not in partial]


def _dead_writes(ends: Sequence[Value], known: set[Value], program: Program) -> Iterator[Dropped]:
    for write in ends:
        if write.op in ops.WRITES and write not in known and writes.is_lost(write, program):
            yield Dropped(LostResult.WRITE, write, leaf_of(write.inputs[0]))


def _dead_clips(ends: Sequence[Value], program: Program, training: Training) -> Iterator[Dropped]:
    """A gradient or a new weight is limited, and the step goes on with the one that was not."""
    for clipped, whole in clips.unused(ends, program):
        if leaf := _parameter_moved_by(whole, program, training):
            yield Dropped(LostResult.CLIPPING, clipped, leaf)


def _parameter_moved_by(value: Value, program: Program, training: Training) -> Value | None:
    """The parameter whose update is made from `value`, if that is a gradient or comes from one."""
    if value.op == "input":  # A gradient that is an argument has the path of its parameter.
        moved = [old for old in training.moved_by(value) if old is not value]
        return next((old for old in moved if are_namesakes(value, old, program)), None)
    if not program.differentiates or not training.gradients(value):
        return None
    moved = [old for old in training.moved_by(value) if fits(value, old)]
    return next(filter(search.is_read, moved), None)


def _overwritten_gradients(program: Program, training: Training) -> Iterator[Dropped]:
    """A loop over microbatches that carries each gradient on, and never adds to it."""
    for leaving in program.values("exit"):
        gradient, loop = leaving.inputs[0], leaving.params["loop"]
        if leaving.is_backward or loop.trips == 1:
            continue
        carries = [user for user in gradient.users if user.op == "carry" and user.scope is loop]
        # In `total + grads`, the next turn would read the carry.
        if not carries or any(carry.is_live for carry in carries):
            continue
        # A loop that uses each gradient itself may hand the last one out as well.
        if any(user.is_live and user is not leaving for user in gradient.users):
            continue
        made_from = training.gradients(gradient)
        if made_from and (leaf := _parameter_moved_by(leaving, program, training)):
            first = min(made_from, key=lambda value: value.order)
            yield Dropped(LostResult.OVERWRITTEN, first, leaf)
