"""Running a call again, operation by operation, to see which non-finite values reach a result.

Each operation that makes a NaN or an infinity out of finite inputs is an origin. A replay follows
the origins up to a chosen one: beside each array that is not finite it computes a shadow, in which
all later origins gave finite numbers. If a result's shadow is not finite, one of them reached it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jaxguard._core import versions
from jaxguard._core.findings import Source
from jaxguard._core.source import equation_source
from jaxguard._core.walker import Body, Call, Cond, Enclosing, Scan, While, control_of
from jaxguard.recording.interpreter import bind, evaluate
from jaxguard.recording.shadows import (
    Value,
    followed,
    nonfinite_on_host,
    rearranged,
    selected,
    sliced,
    spread,
    stacked,
)
from jaxguard.recording.shards import Shards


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
            return self.eqn.primitive.name
        return "argument" if self.argument else "constant"

    @property
    def source(self) -> Source | None:
        return equation_source(self.eqn, *self.enclosing) if self.eqn else None

    @property
    def scopes(self) -> list[str]:
        return _scopes(*self.enclosing, self.eqn) if self.eqn else []


def _scopes(*eqns: JaxprEqn) -> list[str]:
    """The name stacks of nested equations: that of an inner one lacks the outer ones."""
    return [name for eqn in eqns for name in versions.stack_names(eqn)]


def _on_one_device(origin: Origin, shards: Shards, new: Any) -> Origin:
    place = shards.first_device(new)
    return dataclasses.replace(
        origin,
        made=shards.part(place, origin.made),
        operands=origin.operands and [shards.part(place, x) for x in origin.operands],
        device=tuple(zip(map(str, shards.axes), place, strict=True)),
    )


def _is_backward(scopes: Sequence[str]) -> bool:
    passes = [n for n in scopes if n in (versions.BACKWARD_PASS, versions.RECOMPUTED)]
    return passes[-1:] == [versions.BACKWARD_PASS]


class Replay:
    """One run that follows the origins numbered up to `chosen`. Replays share `compiled`.

    Attributes:
        count: How many origins it met.
        origin: The chosen one.
        first_nan: The first operation that made NaN of the chosen one's infinity.
    """

    def __init__(self, chosen: int, compiled: dict[Any, Any]) -> None:
        self.chosen, self.count, self._compiled = chosen, 0, compiled
        self._shards: Shards | None = None
        self.origin: Origin | None = None
        self.first_nan: Enclosing = ()
        self._feeds_forward = False  # Whether the forward pass ends in what the chosen one made.
        self._earlier: set[tuple[str, Source | None]] = set()  # Origins before it, not recomputed.
        self._enclosing: Enclosing = ()
        self._turns: tuple[int, ...] = ()

    def call(self, body: Body, paths: Sequence[str], inputs: Sequence[Any]) -> list[Value]:
        values = [self._admit(x, argument=path) for path, x in zip(paths, inputs, strict=True)]
        results = self._run(body, values)
        self._feeds_forward |= any(result.descends for result in results)
        return results

    def in_derivative(self, origin: Origin) -> bool:
        """Whether the chosen origin is part of a derivative, wherever JAX computes it.

        It computes some parts during the forward pass, such as the `0.5 / y` of a square root.
        """
        if _is_backward(origin.scopes):
            return True
        if versions.RECOMPUTED in origin.scopes:
            return (origin.operation, origin.source) not in self._earlier
        return versions.FORWARD_PASS in origin.scopes and not self._feeds_forward

    def _run(self, body: Body, inputs: Sequence[Value]) -> list[Value]:
        return evaluate(body, inputs, self._equation, self._constant, self._unused)

    def _constant(self, value: Any, reader: JaxprEqn | None) -> Value:
        value = self._shards.constant(value) if self._shards else value
        # A reduction, such as softmax's, starts its maximum from minus infinity.
        if reader and reader.primitive.name in ("max", "min"):
            return Value(value)
        return self._admit(value, eqn=reader)

    def _unused(self, value: Value) -> None:
        self._feeds_forward |= value.descends

    def _admit(self, x: Any, **place: Any) -> Value:
        host = nonfinite_on_host(x)
        return Value(x) if host is None else self._originate(x, host, ~np.isfinite(host), **place)

    def _originate(self, real: Any, shadow: Any, new: Any, **place: Any) -> Value:
        """Count an origin, which made the entries `new`."""
        number, self.count = self.count, self.count + 1
        origin = Origin(shadow, enclosing=self._enclosing, turns=self._turns, **place)
        if number > self.chosen:
            shadow = np.where(new, np.ones_like(shadow), shadow)
        elif number == self.chosen:
            self.origin = _on_one_device(origin, self._shards, new) if self._shards else origin
        elif versions.RECOMPUTED not in origin.scopes:
            self._earlier.add((origin.operation, origin.source))
        return Value(real, shadow, descends=number == self.chosen)

    def _equation(self, eqn: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        control = control_of(eqn)
        shards = self._shards_to_enter(eqn, operands)
        if control is None or (eqn.primitive.name == "shard_map" and not shards):
            return self._primitive(eqn, operands) if eqn.outvars else []
        outer, self._enclosing = self._enclosing, (*self._enclosing, eqn)
        match control:
            case Call() if shards:
                results = self._shard_map(eqn, control.body, shards, operands)
            case Call():
                results = self._run(control.body, operands)
            case Cond():
                results = self._cond(control, operands[0].real, operands[1:])
            case Scan():
                results = self._scan(eqn, control, operands)
            case While():
                results = self._while(control, operands)
        self._enclosing = outer
        return results

    def _bind(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        return (self._shards.bind if self._shards else bind)(eqn, operands)

    def _primitive(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        reals = self._bind(eqn, [operand.real for operand in operands])
        results = [self._result(eqn, operands, index, real) for index, real in enumerate(reals)]
        descends = any(operand.descends for operand in operands)
        if not descends or _is_backward(_scopes(*self._enclosing, eqn)):
            return results
        return [dataclasses.replace(result, descends=True) for result in results]

    def _result(self, eqn: JaxprEqn, operands: list[Value], index: int, real: Any) -> Value:
        def operation(inputs: list[Any]) -> Any:
            return self._bind(eqn, inputs)[index]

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
                self.first_nan = (*self._enclosing, eqn)

    def _shards_to_enter(self, eqn: JaxprEqn, operands: list[Value]) -> Shards | None:
        """Going inside compiles each operation, which is wasted if all results are finite."""
        if eqn.primitive.name != "shard_map" or self._shards:
            return None
        results = bind(eqn, [operand.real for operand in operands])
        spoiled = next((x for x in results if nonfinite_on_host(x) is not None), None)
        return None if spoiled is None else Shards.of(eqn, spoiled, self._compiled)

    def _shard_map(
        self, eqn: JaxprEqn, body: Body, shards: Shards, operands: list[Value]
    ) -> list[Value]:
        def across(move: Any, specs: Any, atoms: Any, values: list[Value]) -> list[Value]:
            return [
                rearranged(functools.partial(move, spec, atom.aval), value)
                for spec, atom, value in zip(specs, atoms, values, strict=True)
            ]

        inputs = across(shards.split, eqn.params["in_specs"], body.jaxpr.invars, operands)
        self._shards = shards
        results = self._run(body, inputs)
        self._shards = None
        return across(shards.joined, eqn.params["out_specs"], body.jaxpr.outvars, results)

    def _where(self, active: Any, new: list[Value], old: list[Value]) -> list[Value]:
        trailing = len(self._shards.axes) if self._shards else 0
        return list(map(functools.partial(selected, active, trailing), new, old))

    def _cond(self, cond: Cond, index: Any, operands: list[Value]) -> list[Value]:
        first, *others = np.unique(np.asarray(index)).tolist()  # Devices may choose differently.
        results = self._run(cond.branches[first], operands)
        for other in others:
            results = self._where(
                index == other, self._run(cond.branches[other], operands), results
            )
        return results

    def _turn(self, number: int, body: Body, inputs: Sequence[Value]) -> list[Value]:
        outer, self._turns = self._turns, (*self._turns, number)
        results = self._run(body, inputs)
        self._turns = outer
        return results

    def _scan(self, eqn: JaxprEqn, scan: Scan, operands: list[Value]) -> list[Value]:
        start, end = scan.num_consts, scan.num_consts + scan.num_carry
        if scan.length == 0:
            return self._primitive(eqn, operands)
        carry, outputs = operands[start:end], {}
        for turn in range(scan.length)[:: -1 if scan.reverse else 1]:
            slices = [sliced(x, turn) for x in operands[end:]]
            results = self._turn(turn, scan.body, [*operands[:start], *carry, *slices])
            carry, outputs[turn] = results[: scan.num_carry], results[scan.num_carry :]
        by_turn = [outputs[turn] for turn in range(scan.length)]
        return [*carry, *map(stacked, zip(*by_turn, strict=True))]

    def _while(self, loop: While, operands: list[Value]) -> list[Value]:
        start, end = loop.num_cond_consts, loop.num_cond_consts + loop.num_body_consts
        carry, turn = operands[end:], 0
        while np.any(active := self._run(loop.cond, [*operands[:start], *carry])[0].real):
            results = self._turn(turn, loop.body, [*operands[start:end], *carry])
            if not np.all(active):
                results = self._where(active, results, carry)
            carry, turn = results, turn + 1
        return carry
