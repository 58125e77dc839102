"""Rules for cond, while and scan.

A region sees nothing around it. Constants are written where they are used, and so do not count
against the level's limit on a list; all else is passed in.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array, lax

from jaxguard._core.body import Body
from jaxguard._ir.control import Cond, Scan, While
from jaxguard.tosa._lowering.builder import Tensor
from jaxguard.tosa._lowering.constants import stand_in
from jaxguard.tosa._lowering.indexing import put_rows, take_rows
from jaxguard.tosa._lowering.layout import expand
from jaxguard.tosa._lowering.natives import NotLowerableError

if TYPE_CHECKING:
    from jaxguard.tosa._lowering.interpreter import Lowering

_Step = Callable[[list[Tensor], list[Tensor]], list[Tensor]]
"""Takes a loop's unchanging operands and its carry."""


def lower_cond(lowering: "Lowering", cond: Cond, operands: Sequence[Tensor]) -> list[Tensor]:
    """Halving the branches nests no deeper than it must."""
    (index, *given), branches = operands, cond.branches
    if index.is_constant or len(branches) == 1:
        chosen = int(np.clip(index.value, 0, len(branches) - 1)) if index.is_constant else 0
        return lowering.run(branches[chosen], given)
    half = len(branches) // 2
    results = [stand_in(var.aval) for var in branches[0].jaxpr.outvars]
    shared = [index] * (len(branches) > 2) + given

    def region(kind: str, own: tuple[Body, ...], first: int) -> str:
        def body(passed: list[Tensor]) -> list[Tensor]:
            inner = _with_constants(shared, passed)
            if len(own) == 1:
                return _call_in_full(lowering, own[0], inner[len(shared) - len(given) :])
            shifted = lowering.apply(lambda i: i - first, inner[:1])
            return lower_cond(lowering, Cond(own), shifted + inner[1:])

        name = lowering.builder.fresh_name(kind)
        lowering.builder.region(name, _variables(shared), body)
        return name

    return lowering.builder.emit_many(
        "COND_IF",
        lowering.apply(lambda i: i >= half, [index]) + _variables(shared),
        results,
        then_graph=region("then", branches[half:], half),
        else_graph=region("else", branches[:half], 0),
    )


def lower_while(lowering: "Lowering", loop: While, operands: Sequence[Tensor]) -> list[Tensor]:
    """Under vmap there is a condition for each row, and a row that is done keeps its values."""
    split, fixed = loop.num_cond_consts, loop.num_cond_consts + loop.num_body_consts
    is_batched = bool(stand_in(loop.cond.jaxpr.outvars[0].aval).shape)

    def going(consts: list[Tensor], carry: list[Tensor]) -> list[Tensor]:
        return _call_in_full(lowering, loop.cond, consts[:split] + carry)

    def cond(consts: list[Tensor], carry: list[Tensor]) -> list[Tensor]:
        return lowering.apply(lambda rows: rows.any(), going(consts, carry))

    def body(consts: list[Tensor], carry: list[Tensor]) -> list[Tensor]:
        stepped = _call_in_full(lowering, loop.body, consts[split:] + carry)
        if not is_batched:
            return stepped
        rows, pairs = going(consts, carry), zip(stepped, carry, strict=True)
        kept = [lowering.apply(_where_rows, [*rows, *pair])[0] for pair in pairs]
        return lowering.in_full(kept, loop.body.jaxpr.outvars)

    start = lowering.in_full(operands[fixed:], loop.body.jaxpr.outvars)
    return _loop(lowering, operands[:fixed], start, cond, body)


def _where_rows(rows: Array, new: Array, old: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(rows, new.shape, range(rows.ndim)), new, old)


def lower_scan(lowering: "Lowering", scan: Scan, operands: Sequence[Tensor]) -> list[Tensor]:
    """A while loop that also carries a counter, and a table for each stacked output."""
    consts, carried, length = scan.num_consts, scan.num_carry, scan.length
    if not isinstance(length, int):
        raise NotLowerableError("scan of a symbolic length")
    if length == 0:
        return list(operands[consts : consts + carried])
    inputs, outputs = scan.body.jaxpr.invars, scan.body.jaxpr.outvars
    shapes = [(length, *stand_in(var.aval).shape) for var in inputs[consts + carried :]]

    def step(fixed: list[Tensor], state: list[Tensor]) -> list[Tensor]:
        counter, carry, tables = state[0], state[1 : 1 + carried], state[1 + carried :]
        [row] = lowering.apply(lambda i: length - 1 - i if scan.reverse else i, [counter])
        xs = [
            lowering.apply(_read, [table, row], [shape, ()])[0]
            for table, shape in zip(fixed[consts:], shapes, strict=True)
        ]
        results = _call_in_full(lowering, scan.body, fixed[:consts] + carry + xs)
        written = [
            lowering.apply(_write, [table, row, y])[0]
            for table, y in zip(tables, results[carried:], strict=True)
        ]
        return lowering.apply(lambda i: i + 1, [counter]) + results[:carried] + written

    start = [
        Tensor.constant(0, np.int32),
        *lowering.in_full(operands[consts : consts + carried], outputs[:carried]),
        *(_blank_table(lowering, length, stand_in(var.aval)) for var in outputs[carried:]),
    ]
    return _loop(
        lowering,
        [*operands[:consts], *operands[consts + carried :]],
        start,
        lambda _, state: lowering.apply(lambda i: i < length, state[:1]),
        step,
    )[1:]


def _blank_table(lowering: "Lowering", length: int, row: Tensor) -> Tensor:
    zero = Tensor.constant(np.zeros([1] * (1 + len(row.shape)), row.dtype))
    return expand(lowering.builder, zero, (length, *row.shape))


def _read(table: Array, row: Array) -> Array:
    return take_rows(table.reshape(1, len(table), -1), row.reshape(1, 1)).reshape(table.shape[1:])


def _write(table: Array, row: Array, y: Array) -> Array:
    rows = put_rows(table.reshape(1, len(table), -1), row.reshape(1, 1), y.reshape(1, 1, -1))
    return rows.reshape(table.shape)


def _loop(
    lowering: "Lowering", fixed: Sequence[Tensor], carry: list[Tensor], cond: _Step, body: _Step
) -> list[Tensor]:
    builder, state, count = lowering.builder, carry + _variables(fixed), len(carry)
    names: dict[str, Any] = {f"{kind}_graph": builder.fresh_name(kind) for kind in ("cond", "body")}

    def run(step: _Step, passed: list[Tensor]) -> list[Tensor]:
        return step(_with_constants(fixed, passed[count:]), passed[:count])

    builder.region(names["cond_graph"], state, lambda passed: run(cond, passed))
    builder.region(names["body_graph"], state, lambda passed: run(body, passed) + passed[count:])
    return builder.emit_many("WHILE_LOOP", state, state, **names)[:count]


def _call_in_full(lowering: "Lowering", body: Body, operands: Sequence[Tensor]) -> list[Tensor]:
    return lowering.in_full(lowering.run(body, operands), body.jaxpr.outvars)


def _variables(operands: Sequence[Tensor]) -> list[Tensor]:
    return [x for x in operands if not x.is_constant]


def _with_constants(operands: Sequence[Tensor], passed: Sequence[Tensor]) -> list[Tensor]:
    """`operands` as a region sees them."""
    remaining = iter(passed)
    return [x if x.is_constant else next(remaining) for x in operands]
