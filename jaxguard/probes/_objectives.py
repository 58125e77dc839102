"""Which values a step differentiates, whether it returns them or not.

Each equation of a backward pass keeps the traceback of the one that it transposes. So the last
number of the forward pass that has such a twin is the end of the loss, and a metric has none.
"""

import itertools
from collections.abc import Hashable

from jaxguard._core import versions
from jaxguard._core.files import is_plumbing_file
from jaxguard._ir.graph import Graph, reach
from jaxguard._ir.nodes import Phase, Value
from jaxguard.checks._analyses import ops

# Transposing these may leave no equation, so the loss can lie beyond them.
_TRACELESS = ops.COPIES | ops.SUMS | ops.SHARD_SUMS | {"carry", "merge", "reduce_sum"}


def objectives(graph: Graph) -> list[Value]:
    """The loss of each backward pass, in program order."""
    found: list[Value] = []
    forward: list[Value] = []
    passes = (x for x in graph.operations if x.eqn and x.phase in (Phase.FORWARD, Phase.BACKWARD))
    for phase, operations in itertools.groupby(passes, key=lambda operation: operation.phase):
        values = [value for operation in operations for value in operation.results]
        if phase is Phase.FORWARD:
            forward += filter(_may_end_a_loss, values)
            continue
        transposed = set(map(_origin, values)) - {()}
        last = next((value for value in reversed(forward) if _origin(value) in transposed), None)
        if last:
            found.append(_completed(last))
            forward = []
    return found


def _may_end_a_loss(value: Value) -> bool:
    # JAX makes zeros for a loop's cotangents after the loss, with the loop's traceback.
    if not ops.is_float(value.dtype) or ops.is_literal(value):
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
