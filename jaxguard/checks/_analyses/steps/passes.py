"""Gradients that a backward pass computes, and that the step then does not use."""

import bisect
import collections
from collections.abc import Iterator, Sequence

from jaxguard._ir.nodes import Operation, Phase, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source import intent
from jaxguard.checks._analyses.steps import parameters
from jaxguard.checks._analyses.steps.successors import Dropped, LostResult
from jaxguard.checks._analyses.steps.training import Training, fits, is_gradient
from jaxguard.checks._program import Program

_COMBINING = ops.COPIES | ops.SHARD_SUMS | {"add", "sub", "mul", "div", "neg"}


def dead_gradients(
    ends: Sequence[Value], program: Program, training: Training
) -> Iterator[Dropped]:
    """A whole backward pass in a step that trains, or a gradient in whose place another is used.

    `ends` are the values that nothing reads.
    """
    if not program.differentiates:
        return
    unread = search.reach(ends, _dead_terms)
    gradients = [end for end in unread if is_gradient(end) and ops.is_float(end.dtype)]
    operations = program.graph.operations
    for span, dead in _by_pass(gradients, operations).items():
        backward = (x for x in operations[span.start : span.stop] if x.phase is Phase.BACKWARD)
        if any(operation.is_live for operation in backward):
            yield from _replaced_gradients(dead, training)
            continue
        forward = _forward_pass(operations, span)
        leaf = _differentiated_state(forward, dead, program, training)
        if not leaf or _is_validation(forward, leaf, program):
            continue
        if not _trains_in_another_branch(dead[-1], program):
            yield Dropped(LostResult.GRADIENT, dead[-1], leaf)


def _dead_terms(value: Value) -> list[Value]:
    """A gradient may be scaled or added to another first. A norm of it is only a metric."""
    if value.phase is not Phase.PLAIN or value.op not in _COMBINING:
        return []
    return [term for term in value.inputs if not term.is_live and term.shape == value.shape]


def _by_pass(
    gradients: Sequence[Value], operations: Sequence[Operation]
) -> dict[range, list[Value]]:
    """The gradients of each backward pass, by its places among the operations."""
    passes: dict[range, list[Value]] = {}
    for gradient in gradients:
        place = bisect.bisect_left(operations, gradient.operation.order, key=lambda x: x.order)
        known = next((span for span in passes if place in span), None)
        passes.setdefault(known or _backward_pass(operations, place), []).append(gradient)
    return passes


def _is_validation(forward: Sequence[Value], leaf: Value, program: Program) -> bool:
    """Whether the loss that trains `leaf` is taken once more, and is a result of its own."""
    own = set(forward)
    if own.isdisjoint(map(ops.original, program.graph.outputs)):
        return False
    # It is the same loss if the same calls read `leaf` in this pass and in the others.
    readers = list(parameters.readers(leaf))
    ours = {_calls_inside_grad(reader) for reader in readers if reader in own}
    theirs = {_calls_inside_grad(reader) for reader in readers if reader not in own}
    return bool(ours) and ours == theirs


def _trains_in_another_branch(dead: Value, program: Program) -> bool:
    """Whether one function serves two branches of a `cond`, and is told to train in only one."""
    call = intent.gradient_call(dead)[-1:]
    elsewhere = (other for other in program.values(dead.op) if dead.scope.excludes(other.scope))
    return any(
        other.is_backward and intent.gradient_call(other)[-1:] == call for other in elsewhere
    )


def _calls_inside_grad(value: Value) -> tuple[tuple[int, int], ...]:
    return tuple(intent.call_stack(value)[len(intent.gradient_call(value)) :])


def _backward_pass(operations: Sequence[Operation], place: int) -> range:
    """The places around `place`, from the end of one forward pass to the start of the next."""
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
    # The points are what the pass may have been differentiated with respect to.
    shapes = {gradient.shape for gradient in gradients}
    read = (operand for value in forward for operand in value.inputs if not operand.is_forward)
    points = [x for x in dict.fromkeys(read) if x.shape in shapes and ops.is_float(x.dtype)]
    state = {slot.old for slot in (*program.state, *program.carries)}
    for point in map(ops.original, points):
        if point in state:
            return point

    # The new parameters lead into the new state, and so does the loss of a line search.
    new_state = {slot.new for slot in training.updated.values()}
    if not new_state.isdisjoint(search.reach([*points, *forward], lambda value: value.users)):
        return None
    # A point near the state, as in `grad(loss)(params + step)`.
    parts = (part for point in points for part in search.upstream(point, ops.ENTRYWISE))
    return next(filter(training.is_trained, parts), None)


def _replaced_gradients(dead: Sequence[Value], training: Training) -> Iterator[Dropped]:
    """Each of the `dead` gradients whose parameter is moved by another parameter's gradient.

    A frozen layer's gradient is dead too, but then no two parameters share one.
    """
    moved = collections.defaultdict(list)
    for old, slot in training.updated.items():
        own = next((each for each in dead if fits(each, old)), None)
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
