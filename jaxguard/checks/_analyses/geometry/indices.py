"""The indices that someone wrote, behind what JAX wraps around them for a gather."""

from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops

_WRAPPERS = frozenset({ops.CAST, "broadcast_in_dim", "reshape", "squeeze", "stop_gradient"})


def column(indices: Value, place: int | None) -> Value:
    """The indices for one axis of the table, if those of several were put side by side."""
    while indices.op == ops.CAST:
        indices = indices.inputs[0]
    if place is None or indices.op != "concatenate":
        return indices
    is_columns = all(part.shape[-1] == 1 for part in indices.inputs)
    if is_columns and indices.params["dimension"] == len(indices.shape) - 1:
        return indices.inputs[place]
    return indices


def written(indices: Value) -> Value:
    """The indices before they were cast, given more axes, and wrapped round where negative."""
    while True:
        if indices.op in _WRAPPERS:
            indices = indices.inputs[0]
        elif _wraps_negatives(indices):
            indices = indices.inputs[1]
        else:
            return indices


def _wraps_negatives(choice: Value) -> bool:
    """Whether `choice` is the `where(i < 0, i + n, i)` that indexing adds."""
    if choice.op != "select_n" or len(choice.inputs) != 3:
        return False
    test, plain, wrapped = choice.inputs
    return (test.op, wrapped.op) == ("lt", "add") and test.inputs[0] is plain is wrapped.inputs[0]
