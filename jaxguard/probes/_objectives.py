"""Which values a step differentiates, whether it returns them or not.

A backward pass goes through the forward one in reverse, and each of its equations keeps the
traceback of the one that it transposes. So its first equation points at the end of the loss.
"""

from collections.abc import Hashable

from jaxguard._core import versions
from jaxguard._core.files import is_plumbing_file
from jaxguard._ir.graph import Graph, reach
from jaxguard._ir.nodes import Phase, Value
from jaxguard.checks.analyses import ops

# Transposing these may leave no equation, so the loss can lie beyond them.
_TRACELESS = ops.COPIES | ops.SUMS | ops.SHARD_SUMS | {"carry", "merge", "reduce_sum"}


def objectives(graph: Graph) -> list[Value]:
    """The loss of each backward pass, in program order."""
    found: list[Value] = []
    forward: list[Value] = []
    for operation in graph.operations:
        if operation.eqn is None:
            continue
        if operation.phase is Phase.FORWARD:
            forward += filter(_may_end_a_loss, operation.results)
        elif operation.phase is Phase.BACKWARD and forward and operation.results:
            origin = _origin(operation.results[0])
            if twins := [value for value in forward if _origin(value) == origin]:
                found.append(_completed(twins[-1]))
                forward = []
    return list(dict.fromkeys(found))


def _may_end_a_loss(value: Value) -> bool:
    if not ops.is_float(value.dtype):
        return False
    return ops.size(value.shape) == 1 or (len(value.shape) <= 2 and value.is_mapped)


def _origin(value: Value) -> Hashable:
    """The frames outside JAX that made it, which tell apart even the calls on one line."""
    library = value.scope.library
    eqn = library.eqn if library else value.eqn
    frames = versions.equation_frames(eqn) if eqn else ()
    return tuple(frame for frame in frames if not is_plumbing_file(frame[0].co_filename))


def _completed(term: Value) -> Value:
    """The sum that `term` ends in."""

    def later(value: Value) -> list[Value]:
        users = [user for user in value.users if user.op in _TRACELESS and user.is_forward]
        return list(filter(_may_end_a_loss, users))

    return max(reach([term], later), key=lambda value: value.order)
