"""A jaxpr and all that it holds, as one graph of values.

Calls and markers leave no value of their own: what a jit, remat or custom rule returns is the
value that was computed inside it. Control flow adds these operations to JAX's primitives:

| `op` | `inputs` |
| --- | --- |
| `input`, `constant` | none |
| `carry` | a loop's initial value, and the next one (so loops are cycles) |
| `exit` | the carry's next value, as the loop leaves it |
| `scan_in`, `scan_out` | what a scan takes one slice of, or one slice of what it returns |
| `merge` | the index of a cond, and what each branch returns |
| `shard` | what enters or leaves a shard_map |
"""

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxguard._core import versions
from jaxguard._core.body import Body
from jaxguard._core.findings import Source
from jaxguard._core.markers import marker_p
from jaxguard._core.meta import TensorMeta
from jaxguard._core.source import equation_source, is_jax_function
from jaxguard._ir.control import (
    CONTROL_PRIMITIVES,
    Call,
    Cond,
    Control,
    Enclosing,
    Scan,
    While,
    control_of,
)

_IDENTITIES = frozenset({marker_p.name, "copy", "name", "optimization_barrier", "pvary"})
# What `jnp.where` means depends on its caller, so each call of a shared jaxpr is followed. Shared
# jaxprs can nest to an exponential size, so past this many equations only the first call is.
_MOST_REPEATED = 20_000
_ALWAYS_FOLLOWED = 40
_order = itertools.count()


@dataclasses.dataclass(eq=False)
class Scope:
    """One entry into a jaxpr: a call, a branch or a loop. The outermost has no `eqn`."""

    parent: "Scope | None" = None
    eqn: JaxprEqn | None = None
    control: Control | None = None
    operands: Sequence["Value"] = ()
    results: Sequence["Value"] = ()
    condition: "Value | None" = None

    @functools.cached_property
    def chain(self) -> tuple["Scope", ...]:
        """The scopes down to this one, without the outermost."""
        return (*self.parent.chain, self) if self.parent else ()

    @functools.cached_property
    def enclosing(self) -> Enclosing:
        return tuple(scope.eqn for scope in self.chain if scope.eqn)

    @functools.cached_property
    def library(self) -> "Scope | None":
        """The outermost call of one of JAX's own functions that this scope lies in."""
        if self.parent is None or self.eqn is None:
            return None
        return self.parent.library or (self if is_jax_function(self.eqn) else None)

    @functools.cached_property
    def labels(self) -> frozenset[str]:
        if self.parent is None or self.eqn is None:
            return frozenset()
        return self.parent.labels.union(versions.stack_names(self.eqn))

    @property
    def name(self) -> str:
        """The name of a jitted function, or else that of the primitive."""
        return str(self.eqn.params.get("name", self.eqn.primitive.name)) if self.eqn else ""

    @property
    def is_loop(self) -> bool:
        return isinstance(self.control, Scan | While)

    @property
    def source(self) -> Source | None:
        return equation_source(self.enclosing[-1], *self.enclosing[:-1]) if self.eqn else None


class Value:
    """One array, and the operation that gave it.

    Attributes:
        op: The name of the primitive, or one of the operations in this module's table.
        inputs: Its operands.
        users: The values that have it as an operand.
        aval: Its abstract value, with its `shape` and `dtype`.
        eqn: The equation, if one gave it.
        scope: The call, branch or loop that it lies in.
        order: Its place in the program.
        data: A constant's contents, or the `PartitionSpec` of what enters a shard_map.
        returned_by: The call of one of JAX's own functions whose result it is.
    """

    __slots__ = [
        "aval",
        "data",
        "dtype",
        "eqn",
        "inputs",
        "op",
        "order",
        "returned_by",
        "scope",
        "shape",
        "users",
    ]

    def __init__(
        self, op: str, inputs: Sequence["Value"], aval: Any, eqn: JaxprEqn | None, scope: Scope
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.users: list[Value] = []
        self.aval = aval
        try:
            self.shape: tuple[Any, ...] = aval.shape
            self.dtype: Any = aval.dtype
        except AttributeError:  # A token.
            self.shape, self.dtype = (), None
        self.eqn = eqn
        self.scope = scope
        self.data: Any = None
        self.returned_by: Scope | None = None
        self.order = next(_order)
        for operand in inputs:
            operand.users.append(self)

    @property
    def params(self) -> Mapping[str, Any]:
        return self.eqn.params if self.eqn else {}

    @property
    def source(self) -> Source | None:
        """The user's line."""
        return equation_source(self.eqn, *self.scope.enclosing) if self.eqn else self.scope.source

    def is_under(self, label: str) -> bool:
        """Whether a named scope or a transformation of this name lies around it."""
        if label in self.scope.labels:
            return True
        return self.eqn is not None and label in versions.stack_names(self.eqn)

    @property
    def is_backward(self) -> bool:
        """Whether it belongs to a backward pass, what remat computes again included."""
        return self.is_under(versions.BACKWARD_PASS)

    @property
    def is_forward(self) -> bool:
        """Whether it belongs to the forward pass of a function that is differentiated."""
        return self.is_under(versions.FORWARD_PASS) and not self.is_backward

    def __repr__(self) -> str:
        return str(TensorMeta(self.dtype, self.shape))


class Graph:
    """Every value of `body`, in program order.

    Attributes:
        scopes: Every call, branch and loop.
        skipped: The repeated calls that were not followed.
    """

    def __init__(self, body: Body) -> None:
        self._by_op: dict[str, list[Value]] = collections.defaultdict(list)
        self._selections: dict[tuple[str, ...], list[Value]] = {}
        self._sizes: dict[Jaxpr, int] = {}
        self._count = self._repeated = 0
        self.scopes: list[Scope] = []
        self.skipped: list[Value] = []
        root = Scope()
        self.inputs = [self._add("input", [], var.aval, None, root) for var in body.jaxpr.invars]
        self.outputs = self._enter(body, self.inputs, root)

    @property
    def ops(self) -> list[str]:
        return list(self._by_op)

    def first(self, op: str) -> Value:
        return self._by_op[op][0]

    def values(self, *ops: str) -> list[Value]:
        """The values that these operations gave, in program order."""
        if ops not in self._selections:  # Many rules ask the same.
            found = itertools.chain.from_iterable(self._by_op.get(op, ()) for op in ops)
            self._selections[ops] = sorted(found, key=operator.attrgetter("order"))
        return self._selections[ops].copy()

    def dissolve(self) -> None:
        """Break all cycles, so that the values are freed at once and need no collector."""
        for value in itertools.chain.from_iterable(self._by_op.values()):
            value.users.clear()
            value.inputs = ()
        for scope in self.scopes:
            vars(scope).clear()

    def _add(
        self, op: str, inputs: list[Value], aval: Any, eqn: JaxprEqn | None, scope: Scope
    ) -> Value:
        value = Value(op, inputs, aval, eqn, scope)
        self._by_op[op].append(value)
        return value

    def _constant(self, data: Any, aval: Any, scope: Scope) -> Value:
        value = Value("constant", (), aval, None, scope)
        value.data = data
        self._by_op["constant"].append(value)
        return value

    def _enter(self, body: Body, operands: Sequence[Value], scope: Scope) -> list[Value]:
        jaxpr, before, by_op, constant = body.jaxpr, self._count, self._by_op, self._constant
        known = dict(zip(jaxpr.invars, operands, strict=True))
        for var, data in zip(jaxpr.constvars, body.consts, strict=True):
            if isinstance(data, jax.core.Tracer):  # Of a transformation around the whole function.
                known[var] = self._add("input", [], var.aval, None, scope)
            else:
                known[var] = constant(data, var.aval, scope)
        for eqn in jaxpr.eqns:  # The one loop that meets every equation, so it calls little.
            op, inputs = eqn.primitive.name, []
            atoms: Sequence[Any] = eqn.invars
            for atom in atoms:
                is_literal = type(atom) is Literal
                inputs.append(constant(atom.val, atom.aval, scope) if is_literal else known[atom])
            if op in _IDENTITIES:
                known.update(zip(eqn.outvars, inputs, strict=False))
            elif op in CONTROL_PRIMITIVES and (control := control_of(eqn)):
                results = self._follow(eqn, control, inputs, scope)
                known.update(zip(eqn.outvars, results, strict=True))
            else:
                for var in eqn.outvars:
                    known[var] = value = Value(op, inputs, var.aval, eqn, scope)
                    by_op[op].append(value)
        self._count += len(jaxpr.eqns)
        self._sizes.setdefault(jaxpr, self._count - before)
        return [
            constant(atom.val, atom.aval, scope) if isinstance(atom, Literal) else known[atom]
            for atom in jaxpr.outvars
        ]

    def _follow(
        self, eqn: JaxprEqn, control: Control, operands: list[Value], outer: Scope
    ) -> Sequence[Value]:
        bodies = control.branches if isinstance(control, Cond) else (control.body,)
        repeated = sum(self._sizes.get(body.jaxpr, 0) for body in bodies)
        if repeated > _ALWAYS_FOLLOWED and self._repeated + repeated > _MOST_REPEATED:
            results = [self._add("call", operands, var.aval, eqn, outer) for var in eqn.outvars]
            self.skipped += results[:1]
            self._count += repeated
            return results
        spent = self._repeated
        scopes = [Scope(outer, eqn, control, operands) for _ in bodies]
        self.scopes += scopes
        match control:
            case Call():
                results = self._call(eqn, control, scopes[0], outer)
            case Cond():
                results = self._cond(eqn, control, scopes, outer)
            case Scan():
                results = self._scan(eqn, control, scopes[0], outer)
            case While():
                results = self._while(eqn, control, scopes[0], outer)
        if repeated > _ALWAYS_FOLLOWED:
            self._repeated = spent + repeated
        return results

    def _each(
        self, op: str, values: Sequence[Value], like: Sequence[Any], eqn: JaxprEqn, scope: Scope
    ) -> list[Value]:
        pairs = zip(values, like, strict=True)
        return [self._add(op, [value], var.aval, eqn, scope) for value, var in pairs]

    def _call(self, eqn: JaxprEqn, call: Call, scope: Scope, outer: Scope) -> list[Value]:
        if eqn.primitive.name == "shard_map":
            shards = self._each("shard", scope.operands, call.body.jaxpr.invars, eqn, scope)
            for shard, spec in zip(shards, eqn.params["in_specs"], strict=True):
                shard.data = spec
            results = self._enter(call.body, shards, scope)
            return self._each("shard", results, eqn.outvars, eqn, outer)
        scope.results = results = self._enter(call.body, scope.operands, scope)
        if scope.library is scope:
            for result in results:
                if result.scope.library is scope:
                    result.returned_by = scope
        return results

    def _cond(self, eqn: JaxprEqn, cond: Cond, scopes: list[Scope], outer: Scope) -> list[Value]:
        index, *operands = scopes[0].operands
        for scope, branch in zip(scopes, cond.branches, strict=True):
            scope.condition, scope.results = index, self._enter(branch, operands, scope)
        returned = zip(eqn.outvars, *(scope.results for scope in scopes), strict=True)
        return [self._add("merge", [index, *each], var.aval, eqn, outer) for var, *each in returned]

    def _scan(self, eqn: JaxprEqn, scan: Scan, scope: Scope, outer: Scope) -> list[Value]:
        start, count = scan.num_consts, scan.num_carry
        operands, invars, end = scope.operands, scan.body.jaxpr.invars, start + count
        carry = self._each("carry", operands[start:end], invars[start:end], eqn, scope)
        slices = self._each("scan_in", operands[end:], invars[end:], eqn, scope)
        results = self._enter(scan.body, [*operands[:start], *carry, *slices], scope)
        _close_loop(carry, results)
        final = self._each("exit", results[:count], eqn.outvars[:count], eqn, outer)
        return final + self._each("scan_out", results[count:], eqn.outvars[count:], eqn, outer)

    def _while(self, eqn: JaxprEqn, loop: While, scope: Scope, outer: Scope) -> list[Value]:
        start, end = loop.num_cond_consts, loop.num_cond_consts + loop.num_body_consts
        carry = self._each("carry", scope.operands[end:], eqn.outvars, eqn, scope)
        (scope.condition,) = self._enter(loop.cond, [*scope.operands[:start], *carry], scope)
        results = self._enter(loop.body, [*scope.operands[start:end], *carry], scope)
        _close_loop(carry, results)
        return self._each("exit", results, eqn.outvars, eqn, outer)


def _close_loop(carry: Sequence[Value], results: Sequence[Value]) -> None:
    for value, following in zip(carry, results, strict=False):
        value.inputs = [*value.inputs, following]
        following.users.append(value)


def reach(
    starts: Iterable[Value], step: Callable[[Value], Iterable[Value]], limit: int | None = None
) -> Iterator[Value]:
    """`starts`, and what repeated `step`s lead to: nearest first, and at most `limit` values.

    Loops are cycles, so a search that ends without a limit has found their fixed point.
    """
    queue = list(dict.fromkeys(starts))
    seen = set(queue)
    for count, value in enumerate(queue):
        if count == limit:
            return
        yield value
        for other in step(value):
            if other not in seen:
                seen.add(other)
                queue.append(other)
