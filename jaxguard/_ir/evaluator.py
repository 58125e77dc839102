"""Running a jaxpr with hooks."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxguard._core import versions
from jaxguard._core.body import Body
from jaxguard._ir.control import Call, Cond, Enclosing, Scan, ShardMap, While, control_of

V = TypeVar("V")


class Evaluator(Generic[V]):
    """Runs a jaxpr one equation at a time. Each method below `run` is a hook.

    As it stands it computes on arrays, and builds control flow anew with `lax`, so an evaluator
    with hooks can be jitted. One that computes on values of its own overrides every hook but
    `equation` and `call`. Calls are inlined, so what it gives has lost its custom derivative rules.

    Attributes:
        enclosing: The equations around the one that is running. During a hook for control flow,
            the last is the equation of that control flow.
    """

    enclosing: Enclosing = ()

    def run(self, body: Body, inputs: Sequence[V]) -> list[V]:
        """The results of `body`. Each value is dropped after its last use."""
        jaxpr = body.jaxpr
        constants = dict(zip(jaxpr.constvars, body.consts, strict=True))
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        last_reader: dict[int, JaxprEqn | None] = {}
        for eqn in jaxpr.eqns:
            last_reader.update(dict.fromkeys(map(id, eqn.invars), eqn))
        last_reader.update(dict.fromkeys(map(id, jaxpr.outvars)))

        def read(atom: Any, reader: JaxprEqn | None) -> V:
            if isinstance(atom, Literal):
                return self.constant(atom.val, atom.aval, reader)
            if atom in constants:
                return self.constant(constants[atom], atom.aval, reader)
            return values[atom]

        for eqn in jaxpr.eqns:
            results = self.equation(eqn, [read(atom, eqn) for atom in eqn.invars])
            for var, result in zip(eqn.outvars, results, strict=True):
                if id(var) in last_reader:
                    values[var] = result
                else:
                    self.unused(result)
            for atom in eqn.invars:
                if last_reader[id(atom)] is eqn and not isinstance(atom, Literal):
                    values.pop(atom, None)
        return [read(atom, None) for atom in jaxpr.outvars]

    def constant(self, data: Any, aval: Any, reader: JaxprEqn | None) -> V:
        """The value of a literal or a closed-over array, each time that an equation reads it."""
        value: V = data
        return value

    def unused(self, value: V) -> None:
        """Is told of each result of an equation that nothing reads."""

    def equation(self, eqn: JaxprEqn, operands: list[V]) -> Sequence[V]:
        """The results of any equation. Override this to see them all, or a call as a whole."""
        control = control_of(eqn)
        if control is None:
            return self.primitive(eqn, operands)
        outer, self.enclosing = self.enclosing, (*self.enclosing, eqn)
        try:
            match control:
                case ShardMap():
                    return self.shard_map(control, operands)
                case Call():
                    return self.call(control, operands)
                case Cond():
                    return self.cond(control, operands)
                case Scan():
                    with versions.scans_with_carries():
                        return self.scan(control, operands)
                case While():
                    return self.while_loop(control, operands)
        finally:
            self.enclosing = outer

    def primitive(self, eqn: JaxprEqn, operands: list[V]) -> Sequence[V]:
        with as_written(eqn):
            return bind(eqn, operands)

    def call(self, call: Call, operands: list[V]) -> Sequence[V]:
        return self.run(call.body, operands)

    def cond(self, cond: Cond, operands: list[V]) -> Sequence[V]:
        branches = [functools.partial(self.run, branch) for branch in cond.branches]
        # The others may not lower here, and only JAX's own equation says so.
        if platforms := self.enclosing[-1].params.get("branches_platforms"):
            named = {
                name: branch
                for names, branch in zip(platforms, branches, strict=True)
                for name in names or ["default"]
            }
            return list(lax.platform_dependent(operands[1:], **named))
        return list(lax.switch(operands[0], branches, operands[1:]))

    def scan(self, scan: Scan, operands: list[V]) -> Sequence[V]:
        consts, initial, stacked = scan.split(operands)

        def turn(carry: list[V], slices: list[V]) -> tuple[list[V], list[V]]:
            results = self.run(scan.body, [*consts, *carry, *slices])
            return results[: scan.num_carry], results[scan.num_carry :]

        final, outputs = lax.scan(turn, initial, stacked, scan.length, scan.reverse, scan.unroll)
        return [*final, *outputs]

    def while_loop(self, loop: While, operands: list[V]) -> Sequence[V]:
        cond_consts, body_consts, initial = loop.split(operands)

        def goes_on(carry: list[Any]) -> Any:
            return self.run(loop.cond, [*cond_consts, *carry])[0]

        def turn(carry: list[Any]) -> list[Any]:
            results = self.run(loop.body, [*body_consts, *carry])
            if not loop.cond.jaxpr.outvars[0].aval.shape:  # type: ignore[attr-defined]
                return results
            return list(map(functools.partial(where_leading, goes_on(carry)), results, carry))

        return list(lax.while_loop(lambda carry: jnp.any(goes_on(carry)), turn, initial))

    def shard_map(self, call: ShardMap, operands: list[V]) -> Sequence[V]:
        mapped: Any = jax.shard_map(
            lambda *shards: tuple(self.run(call.body, shards)),
            mesh=call.mesh,
            in_specs=call.in_specs,
            out_specs=call.out_specs,
            axis_names=frozenset(call.axes),
            check_vma=call.is_checked,
        )
        return list(mapped(*operands))


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Apply an equation's primitive to other operands."""
    results = versions.bind_again(eqn, operands)
    return list(results) if eqn.primitive.multiple_results else [results]


def as_written(eqn: JaxprEqn) -> AbstractContextManager[Any]:
    """Equations made in this context keep the line and scope of `eqn`, for profiles and errors."""
    return versions.source_context(eqn)


def where_leading(active: jax.Array, new: Any, old: Any, trailing: int = 0) -> jax.Array:
    """The next carry of a `while` under `vmap`: examples that are done keep the old one.

    The last `trailing` axes of `active` go with those of the carry.
    """
    added = range(active.ndim - trailing, jnp.ndim(new) - trailing)
    return jnp.where(jnp.expand_dims(active, added), new, old)
