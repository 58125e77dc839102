"""Result shapes of the operators that map, reduce or move elements."""

import math
from collections.abc import Sequence

from jaxguard.tosa._findings import GraphFinding
from jaxguard.tosa._validator.calls import Faults, OperatorCall
from jaxguard.tosa._validator.values import dims


def same_shape(call: OperatorCall) -> Faults:
    return call.expect_result(call.inputs[0].shape)


def broadcast(call: OperatorCall, count: int | None = None) -> Faults:
    """The first `count` inputs have one rank, and stretch each other's axes of size 1."""
    shape = call.inputs[0].shape
    for index, operand in enumerate(call.inputs[1:count], start=1):
        if len(operand.shape) != len(shape):
            yield call.rank_fault("input", index, len(shape), len(shape))
            return
        if any(a != b and 1 not in (a, b) for a, b in zip(shape, operand.shape, strict=True)):
            problem = (
                f"has shape {dims(operand.shape)}, which does not broadcast with {dims(shape)}"
            )
            yield call.input_fault(index, problem, operand.shape)
            return
        shape = tuple(map(max, shape, operand.shape))
    yield from call.expect_result(shape)


def argmax(call: OperatorCall) -> Faults:
    yield from _axis_faults(call) or call.expect_result(_along_axis(call, ()))


def reduction(call: OperatorCall) -> Faults:
    yield from _axis_faults(call) or call.expect_result(_along_axis(call, (1,)))


def reverse(call: OperatorCall) -> Faults:
    yield from _axis_faults(call)
    yield from same_shape(call)


def concat(call: OperatorCall) -> Faults:
    axis, rank = call.attributes["axis"], len(call.inputs[0].shape)
    misfits = [i for i, operand in enumerate(call.inputs) if len(operand.shape) != rank]
    if faults := [call.rank_fault("input", i, rank, rank) for i in misfits] or _axis_faults(call):
        yield from faults
        return
    sizes = [operand.shape[axis] for operand in call.inputs]
    yield from [
        fault
        for index, size in enumerate(sizes)
        for fault in call.expect("input", index, _along_axis(call, (size,)))
    ] or call.expect_result(_along_axis(call, (sum(sizes),)))


def matmul(call: OperatorCall) -> Faults:
    (batch, rows, inner), columns = call.inputs[0].shape, call.inputs[1].shape[2]
    faults = list(call.expect("input", 1, (batch, inner, columns)))
    yield from faults or call.expect_result((batch, rows, columns))


def pad(call: OperatorCall) -> Faults:
    shape, padding = call.inputs[0].shape, call.entries(1)
    yield from call.expect("input", 2, (1,))
    if faults := list(call.expect("input", 1, (2 * len(shape),))):
        yield from faults
    elif padding is None:
        yield from _same_rank(call)
    elif min(padding) < 0:
        yield call.input_fault(1, f"is {dims(padding)}, but cannot be negative", tuple(padding))
    else:
        yield from call.expect_result(
            list(map(sum, zip(shape, padding[::2], padding[1::2], strict=True)))
        )


def reshape(call: OperatorCall) -> Faults:
    source, result, entries = call.inputs[0].shape, call.outputs[0].shape, call.entries(1)
    wanted = result if entries is None else tuple(entries)
    if math.prod(wanted) != math.prod(source) or min(wanted, default=1) < 1:
        problem = f"is {dims(wanted)}, which does not hold the elements of {dims(source)}"
        yield call.input_fault(1, problem, wanted)
    else:
        yield from list(call.expect_result(wanted)) or call.expect("input", 1, (len(result),))


def slice_(call: OperatorCall) -> Faults:
    shape, start, size = call.inputs[0].shape, call.entries(1), call.entries(2)
    if faults := [fault for i in (1, 2) for fault in call.expect("input", i, (len(shape),))]:
        yield from faults
        return
    if start is not None and min(start) < 0:
        yield call.input_fault(1, f"is {dims(start)}, but cannot be negative", tuple(start))
    if size is None:
        yield from _same_rank(call)
    elif min(size) < 1:
        yield call.input_fault(2, f"is {dims(size)}, but must be at least 1", tuple(size))
    elif any(a + n > end for a, n, end in zip(start or [0] * len(shape), size, shape, strict=True)):
        problem = f"is {dims(size)}, so the slice reaches past the end of {dims(shape)}"
        yield call.input_fault(2, problem, tuple(size))
    else:
        yield from call.expect_result(size)


def tile(call: OperatorCall) -> Faults:
    shape, multiples = call.inputs[0].shape, call.entries(1)
    if faults := list(call.expect("input", 1, (len(shape),))):
        yield from faults
    elif multiples is None:
        yield from _same_rank(call)
    elif min(multiples) < 1:
        yield call.input_fault(1, f"is {dims(multiples)}, but must be at least 1", tuple(multiples))
    else:
        yield from call.expect_result([a * b for a, b in zip(shape, multiples, strict=True)])


def transpose(call: OperatorCall) -> Faults:
    shape, order = call.inputs[0].shape, call.attributes["perms"]
    if sorted(order) != list(range(len(shape))):
        yield call.attribute_fault("perms", f"must list each of the {len(shape)} axes once")
    else:
        yield from call.expect_result([shape[axis] for axis in order])


def gather(call: OperatorCall) -> Faults:
    (batch, _, channels), count = call.inputs[0].shape, call.inputs[1].shape[1]
    yield from call.expect("input", 1, (batch, count))
    yield from call.expect_result((batch, count, channels))


def scatter(call: OperatorCall) -> Faults:
    (batch, rows, channels), count = call.inputs[0].shape, call.inputs[1].shape[1]
    yield from call.expect("input", 1, (batch, count))
    yield from call.expect("input", 2, (batch, count, channels))
    if count > rows:
        problem = f"has {count} entries for {rows} rows, but no row may be written twice"
        yield call.input_fault(1, problem, call.inputs[1].shape)
    yield from same_shape(call)


def condition(call: OperatorCall) -> Faults:
    shape = call.inputs[0].shape
    if math.prod(shape) != 1:
        yield call.input_fault(0, f"has shape {dims(shape)}, but must have one element", shape)


def _axis_faults(call: OperatorCall) -> list[GraphFinding]:
    rank = len(call.inputs[0].shape)
    if 0 <= call.attributes["axis"] < rank:
        return []
    return [call.attribute_fault("axis", f"the input has the axes 0 to {rank - 1}")]


def _along_axis(call: OperatorCall, sizes: Sequence[int]) -> tuple[int, ...]:
    """The first input's shape, with `sizes` in place of the axis."""
    shape, axis = call.inputs[0].shape, call.attributes["axis"]
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _same_rank(call: OperatorCall) -> Faults:
    """All that can be said of a result whose shape is settled at run time."""
    rank = len(call.inputs[0].shape)
    if len(call.outputs[0].shape) != rank:
        yield call.rank_fault("output", 0, rank, rank)
