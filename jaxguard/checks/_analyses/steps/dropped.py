"""Work that a step does in vain, as opposed to the dead code that every program has.

A loss value, a metric and half of what a library computes are dead too. So only a few kinds of
result count, each of which has no use but to be kept.
"""

import bisect
import collections
from collections.abc import Iterable, Iterator, Sequence

from jaxguard._ir.nodes import Operation, Phase, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source import intent
from jaxguard.checks._analyses.steps import clips, parameters
from jaxguard.checks._analyses.steps.successors import (
    WRITES,
    Dropped,
    LostResult,
    Successors,
    are_namesakes,
    is_written_by_hand,
    written_values,
)
from jaxguard.checks._analyses.steps.training import (
    Training,
    is_gradient,
    leaf_of,
    unreturned_parameters,
)
from jaxguard.checks._program import Program

_FINISHING = ops.COPIES | ops.SHARD_SUMS
_COMBINING = _FINISHING | {"add", "sub", "mul", "div", "neg"}


def dropped_results(program: Program) -> list[Dropped]:
    """Each cause once: what is lost only because a later result is lost is left out."""
    training = Training(program)
    found = list(Successors(program, training).dropped())
    ends = _dead_ends(program)
    found += _dead_writes(ends, {each.value for each in found}, program)
    found += _dead_clips(ends, program, training)
    found = _without_partial(found, program)
    found += _dead_gradients(ends, program, training)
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
    while value.op in _FINISHING and value.inputs and not value.is_backward:
        if len(value.inputs[0].users) > 1:
            break
        value = value.inputs[0]
    return value


def _without_partial(found: list[Dropped], program: Program) -> list[Dropped]:
    """One line updates all leaves, and keeping only some of its results is how one freezes."""
    per_leaf = (
        LostResult.PARAMETERS,
        LostResult.OPTIMIZER_STATE,
        LostResult.CLIPPING,
        LostResult.AVERAGE,
    )
    suspects = [each for each in found if each.what in per_leaf and not each.value.is_live]
    if not suspects:
        return found
    alike = program.graph.values(*sorted({each.value.op for each in suspects}))
    used = {intent.call_site(value) for value in alike if value.is_live}
    partial = {each for each in suspects if intent.call_site(each.value) in used}
    return [each for each in found if each not in partial]


def _dead_writes(ends: Sequence[Value], known: set[Value], program: Program) -> Iterator[Dropped]:
    """A write whose author goes on with the array as it was."""
    for write in ends:
        if write.op not in WRITES or write in known or not is_written_by_hand(write):
            continue
        is_lost = intent.is_dropped_by_python(write) or _stays_in_its_loop(write)
        if is_lost or (_is_read_afterwards(write) and not _may_be_returned(write, program)):
            yield Dropped(LostResult.WRITE, write, leaf_of(write.inputs[0]))


def _may_be_returned(write: Value, program: Program) -> bool:
    """Whether a helper may give it as its new state, which this caller does not need."""
    if leaf_of(write.inputs[0]) is not None and not ops.is_scalar(written_values(write)):
        return True  # A queue or a buffer gets data.
    # Only the last turn of a loop in Python leaves its state unused.
    used = (other for other in program.graph.values(write.op) if other.users)
    return intent.caller(write) in map(intent.caller, used)


def _stays_in_its_loop(write: Value) -> bool:
    """Whether the body of a loop makes it, so that there is no caller who could have wanted it."""
    frame = intent.caller(write)
    if frame is None or not write.scope.is_loop:
        return False
    return id(frame[0]) == intent.traced_function(write.eqn)


def _is_read_afterwards(write: Value) -> bool:
    """Whether the call that made it goes on to use the old array."""
    ours = intent.call_stack(write)
    if not ours:
        return False
    *callers, (function, offset) = ours
    for user in write.inputs[0].users:
        is_later_read = user.order > write.order and user.is_live and user.op not in WRITES
        if not is_later_read or user.is_backward:
            continue
        theirs = intent.call_stack(user)[: len(ours)]
        if len(theirs) < len(ours) or theirs[:-1] != callers:
            continue
        # A second call from the same line would come to an earlier place in the function.
        if theirs[-1][0] == function and theirs[-1][1] > offset:
            return True
    return False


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
    moved = [old for old in training.moved_by(value) if _fits(value, old)]
    return next(filter(search.is_read, moved), None)


def _fits(gradient: Value, parameter: Value) -> bool:
    """An argument of `pmap` has one more axis, and so have the gradients of single examples."""
    ours, theirs = gradient.shape, parameter.shape
    return bool(ours in (theirs, theirs[1:]) or ours[1:] == theirs)


def _overwritten_gradients(program: Program, training: Training) -> Iterator[Dropped]:
    """A loop over microbatches that carries each gradient on, and never adds to it."""
    for leaving in program.values("exit"):
        gradient, loop = leaving.inputs[0], leaving.params["loop"]
        if leaving.is_backward or loop.trips == 1:
            continue
        carries = [user for user in gradient.users if user.op == "carry" and user.scope is loop]
        if not carries or any(carry.is_live for carry in carries):
            continue
        # A loop that uses each gradient itself may hand the last one out as well.
        if any(user.is_live and user is not leaving for user in gradient.users):
            continue
        made_from = training.gradients(gradient)
        if made_from and (leaf := _parameter_moved_by(leaving, program, training)):
            yield Dropped(
                LostResult.OVERWRITTEN, min(made_from, key=lambda value: value.order), leaf
            )


def _dead_gradients(
    ends: Sequence[Value], program: Program, training: Training
) -> Iterator[Dropped]:
    """A whole backward pass in a step that trains, or a gradient in whose place another is used."""
    if not program.differentiates:
        return

    def terms(value: Value) -> list[Value]:
        """A gradient may be scaled or added to another first. A norm of it is only a metric."""
        if value.phase is not Phase.PLAIN or value.op not in _COMBINING:
            return []
        return [x for x in value.inputs if not x.is_live and x.shape == value.shape]

    unread = search.reach(ends, terms)
    gradients = [end for end in unread if is_gradient(end) and ops.is_float(end.dtype)]
    if not gradients:
        return
    operations = program.graph.operations
    passes: dict[range, list[Value]] = {}
    for gradient in gradients:
        place = bisect.bisect_left(operations, gradient.operation.order, key=lambda x: x.order)
        span = next((span for span in passes if place in span), None)
        passes.setdefault(span or _backward_pass(operations, place), []).append(gradient)

    for span, dead in passes.items():
        backward = (x for x in operations[span.start : span.stop] if x.phase is Phase.BACKWARD)
        if any(operation.is_live for operation in backward):
            yield from _replaced_gradients(dead, training)
            continue
        forward = _forward_pass(operations, span)
        leaf = _differentiated_state(forward, dead, program, training)
        if leaf and not _is_validation(forward, leaf, program):
            yield Dropped(LostResult.GRADIENT, dead[-1], leaf)


def _is_validation(forward: Sequence[Value], leaf: Value, program: Program) -> bool:
    """Whether the loss that trains `leaf` is taken once more, and is a result of its own."""
    own = set(forward)
    if own.isdisjoint(map(ops.original, program.graph.outputs)):
        return False
    readers = list(parameters.readers(leaf))
    ours = {_calls_inside_grad(reader) for reader in readers if reader in own}
    theirs = {_calls_inside_grad(reader) for reader in readers if reader not in own}
    return bool(ours) and ours == theirs


def _calls_inside_grad(value: Value) -> tuple[tuple[int, int], ...]:
    return tuple(intent.call_stack(value)[len(intent.gradient_call(value)) :])


def _backward_pass(operations: Sequence[Operation], place: int) -> range:
    """The places between the forward pass before this one and the next."""
    start = stop = place
    while start > 0 and operations[start - 1].phase is not Phase.FORWARD:
        start -= 1
    while stop < len(operations) and operations[stop].phase is not Phase.FORWARD:
        stop += 1
    search.spend(stop - start)
    return range(start, stop)


def _forward_pass(operations: Sequence[Operation], backward: range) -> list[Value]:
    """The values of the forward pass that comes before these places."""
    values: list[Value] = []
    for place in reversed(range(backward.start)):
        operation = operations[place]
        if operation.phase is Phase.BACKWARD:
            break
        if operation.phase is Phase.FORWARD:
            values += operation.results
    search.spend(len(values))
    return values


def _differentiated_state(
    forward: Sequence[Value], gradients: Sequence[Value], program: Program, training: Training
) -> Value | None:
    """The leaf of the state at or near which a dead pass was taken, in a step that trains.

    Whoever wants only a loss may reuse `value_and_grad`: in an evaluation, after the update, or in
    a line search.
    """
    if not training.is_training:
        return None
    shapes = {gradient.shape for gradient in gradients}
    read = (operand for value in forward for operand in value.inputs if not operand.is_forward)
    points = [x for x in dict.fromkeys(read) if x.shape in shapes and ops.is_float(x.dtype)]
    state = {slot.old for slot in (*program.state, *program.carries)}
    if leaf := next((point for point in map(ops.original, points) if point in state), None):
        return leaf

    later = search.reach([*points, *forward], lambda value: value.users)
    if not {slot.new for slot in training.updated.values()}.isdisjoint(later):
        return None
    parts = (part for point in points for part in search.upstream(point, ops.ENTRYWISE))
    return next(filter(training.is_trained, parts), None)


def _replaced_gradients(dead: Sequence[Value], training: Training) -> Iterator[Dropped]:
    """A frozen layer's gradient is dead too. But then no two parameters share another one."""
    moved = collections.defaultdict(list)
    for old, slot in training.updated.items():
        own = next((each for each in dead if _fits(each, old)), None)
        if own is None or ops.is_scalar(old) or not search.is_read(old):
            continue
        # An optimizer that flattens the tree makes each update from all gradients.
        gradients = training.gradients(slot.new)
        if [gradient.shape for gradient in gradients] == [own.shape]:
            # A loop's carry and the argument that it starts from are one parameter.
            moved[gradients, old.scope].append(own)
    for first, *others in moved.values():
        if others:
            yield Dropped(LostResult.GRADIENT, first, None)
