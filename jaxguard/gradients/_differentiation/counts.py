"""Computing the count that a masked mean divides by, from a microbatch's rows alone."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxguard._ir.evaluator import bind
from jaxguard._ir.graph import reach
from jaxguard._ir.nodes import Value
from jaxguard._ir.primitives import Kind
from jaxguard.gradients._devices import made_varying, varying_axes

Counter = Callable[[Sequence[jax.Array]], jax.Array]

_PLAIN_KINDS = frozenset(Kind) - {Kind.CONTROL, Kind.COLLECTIVE, Kind.REFERENCE, Kind.FOREIGN}


def counter(count: Value, degree: int, inputs: Sequence[Value]) -> Counter | None:
    """A function from the rows of a microbatch of any size to what its loss is a mean over.

    It is `None` unless the count is one number that follows plainly from the rows. One that the
    parameters move has a gradient of its own, which no weighting of microbatches would give.

    Args:
        count: A sum over the rows, or with a `degree` of -1 their mean.
        inputs: The rows, in the graph of `count`.
    """
    sources = list(reach([count], lambda value: value.inputs))
    if count.shape or degree not in (0, -1):
        return None
    if any(x.op == "input" and x not in inputs for x in sources):
        return None
    if any(x.operation.kind not in _PLAIN_KINDS for x in sources):
        return None
    operations = sorted({x.operation for x in sources}, key=lambda operation: operation.order)
    size: int = inputs[0].shape[0]

    def of_that_size(rows: Sequence[jax.Array]) -> jax.Array:
        known: dict[Value, Any] = dict(zip(inputs, rows, strict=True))
        for operation in operations:
            if operation.name == "constant":
                known[operation.results[0]] = operation.results[0].data
            elif operation.eqn is not None:
                # The graph leaves out the casts that make operands vary alike under shard_map.
                operands = [known[x] for x in operation.inputs]
                operands = made_varying(operands, set().union(*map(varying_axes, operands)))
                known.update(zip(operation.results, bind(operation.eqn, operands), strict=True))
        return jnp.asarray(known[count], float) * (size if degree == -1 else 1)

    def of_one_row(row: Sequence[jax.Array]) -> jax.Array:
        return of_that_size([jnp.broadcast_to(x, (size, *x.shape)) for x in row]) / size

    def counted(rows: Sequence[jax.Array]) -> jax.Array:
        if len(rows[0]) == size:
            return of_that_size(rows)
        return jax.vmap(of_one_row)(rows).sum()

    return counted
