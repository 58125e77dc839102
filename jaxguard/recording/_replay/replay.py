"""Running a call again, operation by operation, to see which non-finite values reach a result.

Each operation that makes a NaN or an infinity out of finite inputs is an origin. A replay follows
the origins up to a chosen one: beside each array that is not finite it computes a shadow, in which
all later origins gave finite numbers. If a result's shadow is not finite, one of them reached it.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxguard._core import markers, versions
from jaxguard._core.body import Body
from jaxguard._core.findings import Source
from jaxguard._core.source import equation_source
from jaxguard._ir import primitives
from jaxguard._ir.control import Cond, Enclosing, Scan, ShardMap, While
from jaxguard._ir.evaluator import Evaluator, bind
from jaxguard._ir.nodes import Phase, phase_of
from jaxguard._ir.primitives import Kind
from jaxguard.recording._replay.shadows import (
    Cell,
    Value,
    followed,
    nonfinite_on_host,
    rearranged,
    selected,
    sliced,
    spread,
    stacked,
)
from jaxguard.recording._replay.shards import Shards

Compute: TypeAlias = Callable[[list[Any]], list[Any]]
"""All results of an equation, from its operands."""


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where non-finite values came in: by `eqn`, by a constant that it reads, or by an argument."""

    made: Any
    eqn: JaxprEqn | None = None
    enclosing: Enclosing = ()
    turns: tuple[int, ...] = ()
    operands: Sequence[Any] | None = None
    argument: str | None = None
    device: tuple[tuple[str, int], ...] = ()

    @property
    def operation(self) -> str:
        if self.eqn and self.operands is not None:
            return versions.primitive_name(self.eqn)
        return "argument" if self.argument else "constant"

    @property
    def source(self) -> Source | None:
        return equation_source(self.eqn, *self.enclosing) if self.eqn else None

    @property
    def phase(self) -> Phase:
        return phase_of(*self.enclosing, self.eqn) if self.eqn else Phase.PLAIN


def _on_one_device(origin: Origin, shards: Shards, new: Any) -> Origin:
    place = shards.first_device(new)
    return dataclasses.replace(
        origin,
        made=shards.part(place, origin.made),
        operands=origin.operands and [shards.part(place, x) for x in origin.operands],
        device=tuple(zip(map(str, shards.axes), place, strict=True)),
    )


class Replay(Evaluator[Any]):
    """One run that follows the origins numbered up to `chosen`. Replays share `compiled`.

    Attributes:
        count: How many origins it met.
        origin: The chosen one.
        first_nan: The first operation that made NaN of the chosen one's infinity.
        probed: The name and the value of each marker in `probes`, whenever that was not finite.
    """

    def __init__(self, chosen: int, compiled: dict[Any, Any], probes: Mapping[int, str]) -> None:
        self._probes = probes
        self.probed: list[tuple[str, Value]] = []
        self.chosen, self.count, self._compiled = chosen, 0, compiled
        self._shards: Shards | None = None
        self.origin: Origin | None = None
        self.first_nan: Enclosing = ()
        self._feeds_forward = False  # Whether the forward pass ends in what the chosen one made.
        self._earlier: set[tuple[str, Source | None]] = set()  # Origins before it, not recomputed.
        self._turns: tuple[int, ...] = ()

    def results(self, body: Body, paths: Sequence[str], inputs: Sequence[Any]) -> list[Value]:
        values = [self._admit(x, argument=path) for path, x in zip(paths, inputs, strict=True)]
        results = self.run(body, values)
        self._feeds_forward |= any(result.descends for result in results)
        return results

    def in_derivative(self, origin: Origin) -> bool:
        """Whether the chosen origin is part of a derivative, wherever JAX computes it.

        It computes some parts during the forward pass, such as the `0.5 / y` of a square root.
        """
        if origin.phase is Phase.RECOMPUTED:
            return (origin.operation, origin.source) not in self._earlier
        if origin.phase is Phase.FORWARD:
            return not self._feeds_forward
        return origin.phase is Phase.BACKWARD

    def constant(self, data: Any, aval: Any, reader: JaxprEqn | None) -> Value:
        data = self._shards.constant(data) if self._shards else data
        # A reduction, such as softmax's, starts its maximum from minus infinity.
        if reader and reader.primitive.name in ("max", "min"):
            return Value(data)
        return self._admit(data, eqn=reader)

    def unused(self, value: Value | Cell) -> None:
        self._feeds_forward |= isinstance(value, Value) and value.descends

    def _admit(self, x: Any, **place: Any) -> Value:
        host = nonfinite_on_host(x)
        return Value(x) if host is None else self._originate(x, host, ~np.isfinite(host), **place)

    def _originate(self, real: Any, shadow: Any, new: Any, **place: Any) -> Value:
        """Count an origin, which made the entries `new`."""
        number, self.count = self.count, self.count + 1
        origin = Origin(shadow, enclosing=self.enclosing, turns=self._turns, **place)
        if number > self.chosen:
            shadow = np.where(new, np.ones_like(shadow), shadow)
        elif number == self.chosen:
            self.origin = _on_one_device(origin, self._shards, new) if self._shards else origin
        elif origin.phase is not Phase.RECOMPUTED:
            self._earlier.add((origin.operation, origin.source))
        return Value(real, shadow, descends=number == self.chosen)

    def primitive(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if eqn.primitive is markers.marker_p:
            if id(eqn) in self._probes and operands[0].shadow is not None:
                self.probed.append((self._probes[id(eqn)], operands[0]))
            return operands[:1]
        if primitives.entry(eqn.primitive.name).kind is Kind.REFERENCE:
            return self._reference(eqn, operands)
        if not eqn.outvars:
            return []
        compute = self._shards.bind if self._shards else bind
        return self._apply(eqn, functools.partial(compute, eqn), operands)

    def _reference(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        """Reading and writing become functions of what a reference holds."""
        name = eqn.primitive.name
        if self._shards:
            raise TypeError("find_nonfinite cannot replay a jax.Ref inside a shard_map")
        if name == "new_ref":
            return [Cell(operands[0])]
        if name == "empty_ref":
            aval = versions.held_aval(eqn.outvars[0].aval)
            return [Cell(Value(jnp.zeros(aval.shape, aval.dtype)))]
        cell, *others = operands
        if name == "accum_grad_in_ref":
            return [cell]
        if name in ("freeze", "free_ref"):
            return [cell.held] * len(eqn.outvars)

        def on_a_copy(inputs: list[Any]) -> list[Any]:
            reference = jax.new_ref(inputs[0])
            results = bind(eqn, [reference, *inputs[1:]])
            return [*results, reference[...]]

        *results, cell.held = self._apply(eqn, on_a_copy, [cell.held, *others])
        return results

    def _apply(self, eqn: JaxprEqn, compute: Compute, operands: list[Value]) -> list[Value]:
        reals = compute([operand.real for operand in operands])
        results = [self._result(eqn, compute, operands, i, real) for i, real in enumerate(reals)]
        descends = any(operand.descends for operand in operands)
        if not descends or phase_of(*self.enclosing, eqn) is Phase.BACKWARD:
            return results
        return [dataclasses.replace(result, descends=True) for result in results]

    def _result(
        self, eqn: JaxprEqn, compute: Compute, operands: list[Value], index: int, real: Any
    ) -> Value:
        def operation(inputs: list[Any]) -> Any:
            return compute(inputs)[index]

        host = nonfinite_on_host(real)
        if host is None:
            return Value(real)
        shadow, new = host, ~np.isfinite(host)
        if any(operand.shadow is not None for operand in operands):
            inherited = new & spread(operation, operands, lambda operand: operand.real)
            shadow = np.where(inherited, followed(operation, operands, host), host)
            new &= ~inherited
            self._note_nan(eqn, operands, shadow)
        if not new.any():
            return Value(real, shadow)
        return self._originate(real, shadow, new, eqn=eqn, operands=[x.real for x in operands])

    def _note_nan(self, eqn: JaxprEqn, operands: list[Value], shadow: Any) -> None:
        if self.origin and not self.first_nan and np.isnan(shadow).any():
            shadows = [operand.shadow for operand in operands if operand.is_reached]
            if shadows and not any(np.isnan(x).any() for x in shadows):
                self.first_nan = (*self.enclosing, eqn)

    def _as_a_whole(self, operands: list[Value]) -> Sequence[Value]:
        """The results of the control flow that is running, as if it were a primitive."""
        chain = self.enclosing
        self.enclosing = chain[:-1]
        try:
            return self.primitive(chain[-1], operands)
        finally:
            self.enclosing = chain

    def shard_map(self, call: ShardMap, operands: list[Value]) -> Sequence[Value]:
        if any(isinstance(operand, Cell) for operand in operands):
            raise TypeError("find_nonfinite cannot replay a jax.Ref inside a shard_map")
        shards = self._shards_to_enter(call, operands)
        if shards is None:
            return self._as_a_whole(operands)

        def across(move: Any, specs: Any, atoms: Any, values: list[Value]) -> list[Value]:
            return [
                rearranged(functools.partial(move, spec, atom.aval), value)
                for spec, atom, value in zip(specs, atoms, values, strict=True)
            ]

        inputs = across(shards.split, call.in_specs, call.body.jaxpr.invars, operands)
        self._shards = shards
        results = self.run(call.body, inputs)
        self._shards = None
        return across(shards.joined, call.out_specs, call.body.jaxpr.outvars, results)

    def _shards_to_enter(self, call: ShardMap, operands: list[Value]) -> Shards | None:
        """Going inside compiles each operation, which is wasted if all results are finite."""
        if self._shards:
            return None
        results = bind(self.enclosing[-1], [operand.real for operand in operands])
        spoiled = next((x for x in results if nonfinite_on_host(x) is not None), None)
        return None if spoiled is None else Shards.of(call, spoiled, self._compiled)

    def _where(self, active: Any, new: list[Value], old: list[Value]) -> list[Value]:
        trailing = len(self._shards.axes) if self._shards else 0
        return list(map(functools.partial(selected, active, trailing), new, old))

    def cond(self, cond: Cond, operands: list[Value]) -> Sequence[Value]:
        index, operands = operands[0].real, operands[1:]
        first, *others = np.unique(np.asarray(index)).tolist()  # Devices may choose differently.
        results = self.run(cond.branches[first], operands)
        for other in others:
            results = self._where(index == other, self.run(cond.branches[other], operands), results)
        return results

    def _turn(self, number: int, body: Body, inputs: Sequence[Value]) -> list[Value]:
        outer, self._turns = self._turns, (*self._turns, number)
        results = self.run(body, inputs)
        self._turns = outer
        return results

    def scan(self, scan: Scan, operands: list[Any]) -> Sequence[Value]:
        consts, carry, tables = scan.split(operands)
        if scan.length == 0:
            return self._as_a_whole(operands)
        slices, outputs = {}, {}
        for turn in range(scan.length)[:: -1 if scan.reverse else 1]:
            slices[turn] = [_slice_of(table, turn) for table in tables]
            results = self._turn(turn, scan.body, [*consts, *carry, *slices[turn]])
            carry, outputs[turn] = results[: scan.num_carry], results[scan.num_carry :]
        for place, table in enumerate(tables):
            if isinstance(table, Cell):  # The turns may have written to their slices.
                table.held = stacked([slices[turn][place].held for turn in range(scan.length)])
        by_turn = [outputs[turn] for turn in range(scan.length)]
        return [*carry, *map(stacked, zip(*by_turn, strict=True))]

    def while_loop(self, loop: While, operands: list[Value]) -> Sequence[Value]:
        cond_consts, body_consts, carry = loop.split(operands)
        turn = 0
        while np.any(active := self.run(loop.cond, [*cond_consts, *carry])[0].real):
            results = self._turn(turn, loop.body, [*body_consts, *carry])
            if not np.all(active):
                results = self._where(active, results, carry)
            carry, turn = results, turn + 1
        return carry


def _slice_of(table: Any, index: int) -> Any:
    return Cell(sliced(table.held, index)) if isinstance(table, Cell) else sliced(table, index)
