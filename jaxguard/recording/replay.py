"""Running a call again, operation by operation, to see which non-finite values reach a result.

Each operation that makes a NaN or an infinity out of finite inputs is an origin. A replay follows
the origins up to a chosen one: beside each array that is not finite it computes a shadow, in which
all later origins gave finite numbers. If a result's shadow is not finite, one of them reached it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxguard._core import versions
from jaxguard._core.findings import Source
from jaxguard._core.source import equation_source
from jaxguard._core.walker import Body, Call, Cond, Enclosing, Scan, While, control_of
from jaxguard.recording.interpreter import bind, evaluate, where_leading


@dataclasses.dataclass(frozen=True)
class Value:
    """An array in a replay.

    Attributes:
        real: What the call computes.
        shadow: On the host, the same without the later origins. `None` if `real` is finite.
        descends: Whether the forward pass made it from the chosen origin.
    """

    real: Any
    shadow: Any = None
    descends: bool = False

    @property
    def is_reached(self) -> bool:
        return self.shadow is not None and not np.isfinite(self.shadow).all()


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where non-finite values came in: by `eqn`, by a constant that it reads, or by an argument."""

    made: Any
    eqn: JaxprEqn | None = None
    enclosing: Enclosing = ()
    turns: tuple[int, ...] = ()
    operands: Sequence[Any] | None = None
    argument: str | None = None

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


def _is_backward(scopes: Sequence[str]) -> bool:
    passes = [n for n in scopes if n in (versions.BACKWARD_PASS, versions.RECOMPUTED)]
    return passes[-1:] == [versions.BACKWARD_PASS]


class Replay:
    """One run that follows the origins numbered up to `chosen`.

    Attributes:
        count: How many origins it met.
        origin: The chosen one.
        first_nan: The first operation that made NaN of the chosen one's infinity.
    """

    def __init__(self, chosen: int) -> None:
        self.chosen, self.count = chosen, 0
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
        # A reduction, such as softmax's, starts its maximum from minus infinity.
        if reader and reader.primitive.name in ("max", "min"):
            return Value(value)
        return self._admit(value, eqn=reader)

    def _unused(self, value: Value) -> None:
        self._feeds_forward |= value.descends

    def _admit(self, x: Any, **place: Any) -> Value:
        host = _nonfinite(x)
        return Value(x) if host is None else self._originate(x, host, ~np.isfinite(host), **place)

    def _originate(self, real: Any, shadow: Any, new: Any, **place: Any) -> Value:
        """Count an origin, which made the entries `new`."""
        number, self.count = self.count, self.count + 1
        origin = Origin(shadow, enclosing=self._enclosing, turns=self._turns, **place)
        if number > self.chosen:
            shadow = np.where(new, np.ones_like(shadow), shadow)
        elif number == self.chosen:
            self.origin = origin
        elif versions.RECOMPUTED not in origin.scopes:
            self._earlier.add((origin.operation, origin.source))
        return Value(real, shadow, descends=number == self.chosen)

    def _equation(self, eqn: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        control = control_of(eqn)
        # The body of a `shard_map` runs once on each device, and only as a whole.
        if control is None or eqn.primitive.name == "shard_map":
            return self._primitive(eqn, operands) if eqn.outvars else []
        outer, self._enclosing = self._enclosing, (*self._enclosing, eqn)
        match control:
            case Call():
                results = self._run(control.body, operands)
            case Cond():
                results = self._run(control.branches[int(operands[0].real)], operands[1:])
            case Scan():
                results = self._scan(eqn, control, operands)
            case While():
                results = self._while(control, operands)
        self._enclosing = outer
        return results

    def _primitive(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        reals = bind(eqn, [operand.real for operand in operands])
        results = [self._result(eqn, operands, index, real) for index, real in enumerate(reals)]
        descends = any(operand.descends for operand in operands)
        if not descends or _is_backward(_scopes(*self._enclosing, eqn)):
            return results
        return [dataclasses.replace(result, descends=True) for result in results]

    def _result(self, eqn: JaxprEqn, operands: list[Value], index: int, real: Any) -> Value:
        host = _nonfinite(real)
        if host is None:
            return Value(real)
        shadow, new = host, ~np.isfinite(host)
        if any(operand.shadow is not None for operand in operands):
            inherited = new & _spread(eqn, operands, index, lambda operand: operand.real)
            shadow = np.where(inherited, _followed(eqn, operands, index, host), host)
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
            slices = [_slice(x, turn) for x in operands[end:]]
            results = self._turn(turn, scan.body, [*operands[:start], *carry, *slices])
            carry, outputs[turn] = results[: scan.num_carry], results[scan.num_carry :]
        by_turn = [outputs[turn] for turn in range(scan.length)]
        return [*carry, *map(_stack, zip(*by_turn, strict=True))]

    def _while(self, loop: While, operands: list[Value]) -> list[Value]:
        start, end = loop.num_cond_consts, loop.num_cond_consts + loop.num_body_consts
        carry, turn = operands[end:], 0
        while np.any(active := self._run(loop.cond, [*operands[:start], *carry])[0].real):
            results = self._turn(turn, loop.body, [*operands[start:end], *carry])
            if not np.all(active):
                results = list(map(functools.partial(_select, active), results, carry))
            carry, turn = results, turn + 1
        return carry


def _nonfinite(x: Any) -> Any:
    """`x` on the host, if it has a NaN or an infinity."""
    dtype = getattr(jax.typeof(x), "dtype", None)  # A token has none.
    if dtype is None or not jnp.issubdtype(dtype, jnp.inexact):
        return None
    host = np.asarray(x, dtype)
    return None if np.isfinite(host).all() else host


def _like(host: Any, real: Any) -> Any:
    return jax.device_put(host, real.sharding if getattr(real, "committed", False) else None)


def _spread(
    eqn: JaxprEqn, operands: Sequence[Value], index: int, view: Callable[[Value], Any]
) -> Any:
    """The entries of a result that depend on an entry which is not finite in `view`."""

    def probe(value: Value) -> Any:
        dtype = jax.typeof(value.real).dtype
        if not jnp.issubdtype(dtype, jnp.inexact):
            return value.real
        harmless = np.isfinite(np.asarray(view(value))) | (value.shadow is None)
        return _like(np.where(harmless, 0.5, np.nan).astype(dtype), value.real)

    return ~np.isfinite(np.asarray(bind(eqn, list(map(probe, operands)))[index]))


def _followed(eqn: JaxprEqn, operands: Sequence[Value], index: int, like: Any) -> Any:
    """A result computed from the shadows. Their made-up numbers must not spoil it themselves."""
    finite = np.ones_like(like)
    if not any(operand.is_reached for operand in operands):
        return finite
    shadows = [x.real if x.shadow is None else _like(x.shadow, x.real) for x in operands]
    followed = np.asarray(bind(eqn, shadows)[index])
    return np.where(_spread(eqn, operands, index, _host), followed, finite)


def _host(value: Value) -> Any:
    return np.asarray(value.real) if value.shadow is None else value.shadow


def _slice(value: Value, index: int) -> Value:
    real = jax.lax.dynamic_index_in_dim(value.real, index, keepdims=False)
    finite = value.shadow is None or _nonfinite(real) is None
    return Value(real, None if finite else value.shadow[index], value.descends)


def _stack(values: Sequence[Value]) -> Value:
    finite = all(value.shadow is None for value in values)
    shadow = None if finite else np.stack(list(map(_host, values)))
    real = jnp.stack([value.real for value in values])
    return Value(real, shadow, any(value.descends for value in values))


def _select(active: Any, new: Value, old: Value) -> Value:
    real = where_leading(active, new.real, old.real)
    finite = _nonfinite(real) is None
    shadow = None if finite else np.asarray(where_leading(active, _host(new), _host(old)))
    return Value(real, shadow, new.descends or old.descends)
