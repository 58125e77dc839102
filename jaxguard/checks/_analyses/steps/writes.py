"""Writes, such as `x.at[i].set(y)`, whose results their author meant to keep."""

from jaxguard._core import versions
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.source import intent
from jaxguard.checks._analyses.steps.training import leaf_of
from jaxguard.checks._program import Program


def written_values(write: Value) -> Value:
    return write.inputs[1 if write.op == "dynamic_update_slice" else 2]


def indices(write: Value) -> list[Value]:
    return list(write.inputs[2:] if write.op == "dynamic_update_slice" else write.inputs[1:2])


def is_written_by_hand(write: Value) -> bool:
    """Whether the user wrote it. JAX's own functions leave dead writes that nobody wants kept."""
    if write.is_backward:
        return False
    if versions.WRITING_FRAMES & intent.jax_functions(write):
        return True
    return not write.scope.library and intent.is_plain_indexing(write)


def is_lost(write: Value, program: Program) -> bool:
    """Whether the author of a write that nothing reads goes on with the array as it was."""
    if not is_written_by_hand(write):
        return False
    if intent.is_dropped_by_python(write) or _stays_in_its_loop(write):
        return True
    return _is_read_afterwards(write) and not _may_be_returned(write, program)


def is_left_over(write: Value, program: Program) -> bool:
    """Whether the array is the function's own, and is not needed afterwards, old or new."""
    array = write.inputs[0]
    while array.op in ops.WRITES and not array.is_live:
        array = array.inputs[0]
    if leaf_of(array) is not None or array in program.graph.outputs:
        return False
    if write.is_forward or array.scope.loops != write.scope.loops:
        return False  # The loss is dead under `grad`, and a later turn may read the array.
    return not any(user.order > write.order and user.is_live for user in array.users)


def _may_be_returned(write: Value, program: Program) -> bool:
    """Whether a helper may return `write` as its new state, which this caller does not need."""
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
        if user.order <= write.order or not user.is_live:
            continue
        if user.op in ops.WRITES or user.is_backward:
            continue
        # The read must be made under the same callers.
        theirs = intent.call_stack(user)[: len(ours)]
        if len(theirs) < len(ours) or theirs[:-1] != callers:
            continue
        # A second call from the same line would come to an earlier place in the function.
        their_function, their_offset = theirs[-1]
        if their_function == function and their_offset > offset:
            return True
    return False
