"""What a step's jaxpr asks for: its floating-point operations and its host callbacks, by line."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxguard._core.findings import Source
from jaxguard._core.source import equation_stack
from jaxguard._core.versions import CUDNN_ATTENTION
from jaxguard._ir import primitives
from jaxguard._ir.control import Cond
from jaxguard._ir.graph import Graph
from jaxguard._ir.nodes import Operation, Scope, Subgraph, Value
from jaxguard._ir.primitives import Kind
from jaxguard.costs._cudnn import attention_flops

CALLBACKS = ("pure_callback", "io_callback", "buffer_callback", "debug_callback", "debug_print")

Tally: TypeAlias = collections.Counter[tuple[Source | None, int]]
"""Operations by line, and by the bits of a matrix product's operands. Other arithmetic has 0."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class LineFlops:
    """The floating-point operations of one line in one call, on all devices together.

    Attributes:
        source: The line. Its derivative and what remat repeats of it count too.
        flops: All of them, a multiply-add counting as two.
        matrix_flops: Those in matrix products and convolutions.
    """

    source: Source | None
    flops: int
    matrix_flops: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Callback:
    """A call from the program back into Python.

    Attributes:
        kind: JAX's primitive, such as `debug_print` or `pure_callback`.
        bytes: What goes to the host and comes back, each time.
        count: How often one call runs it. A loop of unknown length counts as one trip.
        source: Its line.
        in_conditional: Whether it lies inside a conditional, and so may not run.
    """

    kind: str
    bytes: int
    count: int
    source: Source | None
    in_conditional: bool


def tally_flops(graph: Graph) -> Tally:
    """Loops multiply, and so do the devices of a shard_map. A cond counts as its dearest branch."""
    # The outermost scope has the key `None`.
    tallies: dict[Scope | None, Tally] = collections.defaultdict(collections.Counter)
    for operation in graph.operations:
        if not operation.is_live:
            continue
        own = tallies[operation.scope if operation.scope.parent else None]
        if isinstance(operation, Subgraph):
            own.update(tally_flops(operation.graph))
        elif flops := _flops(operation):
            shards = math.prod(operation.scope.mesh_axes.values())
            own[line_of(operation), _matrix_bits(operation)] += (
                flops * shards * _repeats(operation.scope)
            )
    # Inner scopes come later, so each is complete when it is added to the one around it.
    branches: dict[int, list[Tally]] = collections.defaultdict(list)
    for scope in reversed(graph.scopes):
        siblings = branches[id(scope.operands)]
        siblings.append(tallies.pop(scope, collections.Counter()))
        if isinstance(scope.control, Cond) and len(siblings) < len(scope.control.branches):
            continue
        outer = scope.parent if scope.parent and scope.parent.parent else None
        tallies[outer].update(max(branches.pop(id(scope.operands)), key=lambda each: each.total()))
    return tallies[None]


def flops_by_line(tally: Tally) -> tuple[LineFlops, ...]:
    totals: collections.Counter[Source | None] = collections.Counter()
    in_matrices: collections.Counter[Source | None] = collections.Counter()
    for (source, bits), flops in tally.items():
        totals[source] += flops
        in_matrices[source] += flops if bits else 0
    return tuple(
        LineFlops(source=source, flops=flops, matrix_flops=in_matrices[source])
        for source, flops in totals.most_common()
        if flops
    )


def half_precision_flops(tally: Tally) -> float:
    """The 16-bit matrix operations that take as long: a card's rate halves as the bits double."""
    return sum(flops * bits / 16 for (_, bits), flops in tally.items())


def find_callbacks(graph: Graph) -> Iterator[Callback]:
    for operation in graph.named(*CALLBACKS, "call"):
        has_effects = operation.eqn is not None and operation.eqn.effects
        if not (operation.is_live or has_effects):
            continue
        count = _repeats(operation.scope)
        in_conditional = any(isinstance(scope.control, Cond) for scope in operation.scope.chain)
        if isinstance(operation, Subgraph):
            for inner in find_callbacks(operation.graph):
                may_not_run = in_conditional or inner.in_conditional
                yield dataclasses.replace(
                    inner, count=inner.count * count, in_conditional=may_not_run
                )
        else:
            yield Callback(
                kind=operation.name,
                bytes=sum(map(_bytes, (*operation.inputs, *operation.results))),
                count=count,
                source=line_of(operation),
                in_conditional=in_conditional,
            )


def line_of(operation: Operation) -> Source | None:
    """The user's line, or a library's where the whole step is a library's."""
    if operation.eqn is None:
        return operation.source
    return operation.source or next(equation_stack(*operation.scope.enclosing, operation.eqn), None)


def _repeats(scope: Scope) -> int:
    return math.prod(loop.trips for loop in scope.loops if loop.trips is not None)


def _bytes(value: Value) -> int:
    return math.prod(value.shape) * value.dtype.itemsize if value.dtype else 0


def _flops(operation: Operation) -> int:
    """Outside matrix products, one for each entry that is computed or reduced."""
    if not operation.inputs or not operation.results:
        return 0
    operand, result = operation.inputs[0], operation.results[0]
    if operation.name in CUDNN_ATTENTION:
        return attention_flops(operation)
    if operation.name in primitives.MATMULS:
        return 2 * _multiplications(operation)
    if operation.name in primitives.UNARY | primitives.BINARY or operation.kind is Kind.REDUCTION:
        is_float = jnp.issubdtype(operand.dtype, jnp.inexact)
        return max(math.prod(operand.shape), math.prod(result.shape)) if is_float else 0
    return 0


def _multiplications(product: Operation) -> int:
    left, right = product.inputs[0].shape, product.inputs[1].shape
    entries, params = math.prod(product.results[0].shape), product.params
    if product.name == "conv_general_dilated":
        features = right[params["dimension_numbers"].rhs_spec[0]]
        # The holes of a dilated input are zeros, by which nothing is multiplied.
        return entries * math.prod(right) // max(features * math.prod(params["lhs_dilation"]), 1)
    if product.name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        return entries * math.prod(left[axis] for axis in contracted)
    # In a ragged product each entry on the left meets just one group on the right.
    numbers = params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    taken = {*contracted, *batch, *numbers.rhs_group_dimensions}
    return math.prod(left) * math.prod(n for axis, n in enumerate(right) if axis not in taken)


def _matrix_bits(operation: Operation) -> int:
    if operation.name not in primitives.MATMULS and operation.name not in CUDNN_ATTENTION:
        return 0
    return max(8, min(jax.dtypes.itemsize_bits(x.dtype) for x in operation.inputs[:2]))
