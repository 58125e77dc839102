"""A jaxpr and all that it holds, as one graph of operations and values.

Calls and markers leave no value of their own: what a jit, remat or custom rule returns is the value
that was computed inside it. Nor do references: reading one gives what was last written to it.
Control flow adds these operations to JAX's primitives:

| `name` | `inputs` |
| --- | --- |
| `input`, `constant` | none |
| `carry` | a loop's initial value, and the next one (so loops are cycles) |
| `exit` | the carry's next value, as the loop leaves it |
| `scan_in`, `scan_out` | what a scan takes one slice of, or one slice of what it returns |
| `merge` | the index of a cond, and what each branch returns |
| `shard`, `unshard` | what enters a shard_map, or one shard of what leaves it |
| `overwritten` | what a reference held, and the operands of a kernel that may write to it |
| `call` | the operands of a `Subgraph`: a jaxpr that the graph does not go into here |
"""

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxguard._core import versions
from jaxguard._core.body import Body
from jaxguard._core.markers import is_aside, marker_p
from jaxguard._ir import primitives
from jaxguard._ir.control import Call, Cond, Control, Scan, ShardMap, While, control_of
from jaxguard._ir.nodes import Bundle, Constant, Operation, Scope, Subgraph, Value, Wire, next_order
from jaxguard._ir.primitives import Kind

# What `jnp.where` means depends on its caller, so each call of a shared jaxpr is followed. Shared
# jaxprs can nest to an exponential size, so past this many equations only the first call is.
_MOST_REPEATED = 20_000
_ALWAYS_FOLLOWED = 40
_REFERENCES = primitives.of_kind(Kind.REFERENCE)
_SPECIAL = primitives.ALIASES | primitives.of_kind(Kind.CONTROL) | _REFERENCES
_SPECIAL |= versions.WRAPPING_PRIMITIVES
_COLLECTIVES = primitives.of_kind(Kind.COLLECTIVE)
_ORDER = operator.attrgetter("order")


class Graph:
    """Every operation of `body`, in program order.

    Args:
        body: The jaxpr.
        verbatim: Whether calls, markers and other aliases stay as operations. Loops, branches and
            shard_maps are entered either way.

    Attributes:
        inputs: A value for each of the jaxpr's `invars`. A reference's is what it holds at first.
        outputs: A value for each of its `outvars`.
        written: What each input that is a reference holds at the end.
        scopes: Every call, branch and loop that was entered.
        variables: In a verbatim graph, each variable of the jaxprs that it enters, with its value.
        marks: The equation of each marker, with the value that it marks.
    """

    def __init__(
        self, body: Body, *, verbatim: bool = False, _shared: dict[Any, "Graph"] | None = None
    ) -> None:
        self.body = body
        self.operations: list[Operation] = []
        self.scopes: list[Scope] = []
        self.marks: list[tuple[JaxprEqn, Value]] = []
        self.variables: list[tuple[Any, Value]] = []
        self._verbatim = verbatim
        self._subgraphs = {} if _shared is None else _shared
        self._selections: dict[tuple[str, ...], list[Value]] = {}
        self._sizes: dict[Jaxpr, int] = {}
        self._repeated = 0 if _shared is None else _MOST_REPEATED  # One budget serves them all.
        self._unfollowed = 0
        self._bundles: list[Bundle] = []
        self._bundled: set[str] = set()
        # A reference goes by the value that it was made as. This is what each holds by now.
        self._contents: dict[Value, Value] = {}

        root = Scope()
        self.inputs = [self._input(var.aval, root) for var in body.jaxpr.invars]
        self.outputs = self._enter(body, self.inputs, root)
        self.written = {x: self._contents[x] for x in self.inputs if x in self._contents}
        self._mark_live()

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Operation]]:
        by_name = collections.defaultdict(list)
        for operation in self.operations:
            by_name[operation.name].append(operation)
        return dict(by_name)

    @property
    def ops(self) -> list[str]:
        """The names of the operations that it has."""
        return list(self._by_name)

    def named(self, *names: str) -> list[Operation]:
        """The operations with these names, in program order."""
        runs = [self._by_name[name] for name in names if name in self._by_name]
        if len(runs) == 1:
            return runs[0].copy()
        return sorted(itertools.chain(*runs), key=_ORDER)

    def values(self, *ops: str) -> list[Value]:
        """The values that these operations gave, in program order."""
        if ops not in self._selections:  # Many rules ask the same.
            found: list[Any] = self.named(*ops)
            if not self._bundled.isdisjoint(ops):
                found = [value for operation in found for value in operation.results]
            self._selections[ops] = found
        return self._selections[ops].copy()

    def values_where(self, test: Callable[[Value], bool], *ops: str) -> list[Value]:
        """Those of `values(*ops)` that pass a test. If few do, that spares sorting them all."""
        return sorted((x for op in ops for x in self.values(op) if test(x)), key=_ORDER)

    def dissolve(self) -> None:
        """Break all cycles, so that the graph is freed at once and needs no collector."""
        for operation in self.operations:
            operation.inputs = ()
        for bundle in self._bundles:
            for result in bundle.results:
                result.inputs = ()
            bundle.results.clear()
        for scope in self.scopes:
            vars(scope).clear()
        while self._subgraphs:
            self._subgraphs.popitem()[1].dissolve()

    def _mark_live(self) -> None:
        needed = [*self.outputs, *self.written.values()]
        for effect in (bundle for bundle in self._bundles if bundle.has_effect):
            # Whether an effect happens is decided by the branches and loops around it.
            needed += [scope.condition for scope in effect.scope.chain if scope.condition]
            needed += effect.results
        for value in needed:
            value.is_live = True

        # One pass in reverse order is quicker than a search, and misses only what loops lead to.
        for operation in reversed(self.operations):
            if operation.is_live:
                for operand in operation.inputs:
                    operand.is_live = True
        wires = [wire for wire in self.values("carry", "exit") if wire.is_live]
        pending = [*wires, *(wire.inputs[-1] for wire in wires)]
        for value in pending:
            for operand in (*value.inputs, *value.implicit):
                if not operand.is_live:
                    operand.is_live = True
                    pending.append(operand)

    def _add(self, value: Value) -> Value:
        self.operations.append(value)
        return value

    def _bundle(self, bundle: Bundle) -> list[Value]:
        self.operations.append(bundle)
        self._bundles.append(bundle)
        self._bundled.add(bundle.name)
        return list(bundle.results)

    def _wire(
        self, name: str, inputs: list[Value], aval: Any, scope: Scope, eqn: Any, **params: Any
    ) -> Value:
        return self._add(Wire(name, inputs, eqn, scope, aval, **params))

    def _input(self, aval: Any, scope: Scope) -> Value:
        value = self._add(Value("input", (), None, scope, versions.held_aval(aval)))
        if value.aval is not aval:
            self._contents[value] = value
        return value

    def _constant(self, data: Any, aval: Any, scope: Scope) -> Value:
        value = Constant("constant", (), None, scope, aval)
        value.data = data
        self.operations.append(value)
        return value

    def _enter(self, body: Body, operands: Sequence[Value], scope: Scope) -> list[Value]:
        jaxpr, operations, constant = body.jaxpr, self.operations, self._constant
        before = len(operations) + self._unfollowed
        known = dict(zip(jaxpr.invars, operands, strict=True))
        for var, data in zip(jaxpr.constvars, body.consts, strict=True):
            # A tracer belongs to a transformation around the whole function, and may be anything.
            if isinstance(data, jax.core.Tracer | jax.Ref):
                known[var] = self._input(var.aval, scope)
            else:
                known[var] = constant(data, var.aval, scope)

        for eqn in jaxpr.eqns:  # The one loop that meets every equation, so it calls little.
            name, inputs = eqn.primitive.name, []
            atoms: Sequence[Any] = eqn.invars
            for atom in atoms:
                is_literal = type(atom) is Literal
                inputs.append(constant(atom.val, atom.aval, scope) if is_literal else known[atom])
            if name in _SPECIAL or eqn.effects:
                known.update(zip(eqn.outvars, self._special(eqn, inputs, scope), strict=False))
                if is_aside(eqn) and type(atoms[0]) is not Literal:
                    known[atoms[0]] = known[eqn.outvars[0]]  # Later uses go through the marker.
            elif len(eqn.outvars) == 1:
                (var,) = eqn.outvars
                known[var] = value = Value(name, inputs, eqn, scope, var.aval)
                operations.append(value)
            else:
                results = self._bundle(Bundle(name, inputs, eqn, scope))
                known.update(zip(eqn.outvars, results, strict=True))

        if self._verbatim:
            self.variables += known.items()
        self._sizes.setdefault(jaxpr, len(operations) + self._unfollowed - before)
        return [
            constant(atom.val, atom.aval, scope) if isinstance(atom, Literal) else known[atom]
            for atom in jaxpr.outvars
        ]

    def _special(self, eqn: JaxprEqn, inputs: list[Value], scope: Scope) -> Sequence[Value]:
        name = versions.primitive_name(eqn)
        if control := control_of(eqn):
            return self._control(eqn, control, inputs, scope)
        if name in _REFERENCES:
            return self._reference(name, eqn, inputs, scope)
        if eqn.primitive is marker_p:
            self.marks.append((eqn, inputs[0]))
        if name in primitives.ALIASES and not self._verbatim:
            return inputs
        return self._opaque(Bundle(name, self._read(inputs), eqn, scope), inputs)

    def _opaque(self, bundle: Bundle, operands: Sequence[Value]) -> list[Value]:
        """Add an operation that may have effects, and may write to any reference that it gets."""
        eqn: Any = bundle.eqn
        results = self._bundle(bundle)
        if eqn.effects and bundle.name not in _COLLECTIVES:
            bundle.has_effect = True
        for reference in self._references(operands):
            old, scope = self._contents[reference], bundle.scope
            written = Value("overwritten", [old, *bundle.inputs], eqn, scope, reference.aval)
            self._contents[reference] = self._add(written)
        return results

    def _references(self, values: Iterable[Value]) -> list[Value]:
        return [value for value in dict.fromkeys(values) if value in self._contents]

    def _read(self, values: Iterable[Value]) -> list[Value]:
        return [self._contents.get(value, value) for value in values]

    def _reference(
        self, name: str, eqn: JaxprEqn, inputs: list[Value], scope: Scope
    ) -> list[Value]:
        def add(name: str, operands: Sequence[Value], aval: Any) -> Value:
            return self._add(Value(name, operands, eqn, scope, aval))

        if name in ("new_ref", "empty_ref"):
            reference = add(name, (), versions.held_aval(eqn.outvars[0].aval))
            self._contents[reference] = inputs[0] if inputs else reference
            return [reference]
        reference, *rest = inputs
        old = self._contents.get(reference, reference)
        if name in ("get", "freeze", "free_ref", "accum_grad_in_ref"):
            avals: list[Any] = [var.aval for var in eqn.outvars]
            is_whole = not rest and all(aval.shape == old.shape for aval in avals)
            return [old] if is_whole else [add("get", [old, *rest], avals[0])]
        written, *indices = rest
        if indices or written.shape != old.shape:
            self._contents[reference] = add(name, [old, *rest], old.aval)
            return [add("get", [old, *indices], written.aval)]
        self._contents[reference] = (
            written if name == "swap" else add("add", [old, written], old.aval)
        )
        return [old]

    def _control(
        self, eqn: JaxprEqn, control: Control, operands: list[Value], outer: Scope
    ) -> Sequence[Value]:
        repeated = sum(self._sizes.get(body.jaxpr, 0) for body in control.bodies)
        is_large = repeated > _ALWAYS_FOLLOWED
        is_plain_call = type(control) is Call
        stays_whole = self._verbatim and is_plain_call
        if is_large and self._repeated + repeated > _MOST_REPEATED:
            stays_whole = True
        if stays_whole and not self._references(operands):
            self._unfollowed += repeated
            return self._subgraph(eqn, control, operands, outer)

        spent = self._repeated
        scope = Scope(outer, eqn, control, operands)
        self.scopes.append(scope)
        match control:
            case ShardMap():
                results = self._shard_map(control, scope, outer)
            case Call():
                results = self._call(control, scope)
            case Cond():
                results = self._cond(control, scope, outer)
            case Scan():
                results = self._scan(control, scope, outer)
            case While():
                results = self._while(control, scope, outer)
        if is_large:
            self._repeated = spent + repeated
        return results

    def _subgraph(
        self, eqn: JaxprEqn, control: Control, operands: list[Value], outer: Scope
    ) -> list[Value]:
        is_plain_call = type(control) is Call
        key = control.bodies[0].jaxpr if is_plain_call else id(eqn)
        if key not in self._subgraphs:
            body = control.bodies[0] if is_plain_call else Body(versions.jaxpr_of(eqn), ())
            self._subgraphs[key] = Graph(body, verbatim=self._verbatim, _shared=self._subgraphs)
        call = Subgraph("call", operands, eqn, outer)
        call.graph = self._subgraphs[key]
        return self._opaque(call, operands)

    def _call(self, call: Call, scope: Scope) -> list[Value]:
        scope.results = results = self._enter(call.body, scope.operands, scope)
        if scope.library is scope:
            for result in results:
                if result.scope.library is scope:
                    result.returned_by = scope
        return results

    def _shard_map(self, call: ShardMap, scope: Scope, outer: Scope) -> list[Value]:
        eqn: Any = scope.eqn
        shards, references = [], []
        for operand, var, spec in zip(
            scope.operands, call.body.jaxpr.invars, call.in_specs, strict=True
        ):
            aval, whole = versions.held_aval(var.aval), self._read([operand])
            shards.append(
                shard := self._wire("shard", whole, aval, scope, eqn, spec=spec, enters=True)
            )
            if operand in self._contents:
                self._contents[shard] = shard
                references.append((operand, shard, spec))
        scope.results = self._enter(call.body, shards, scope)

        def leave(shard: Value, aval: Any, spec: Any) -> Value:
            return self._wire("unshard", [shard], aval, outer, eqn, spec=spec, enters=False)

        for operand, shard, spec in references:
            self._contents[operand] = leave(self._contents[shard], operand.aval, spec)
        return list(map(leave, scope.results, [var.aval for var in eqn.outvars], call.out_specs))

    def _cond(self, cond: Cond, first: Scope, outer: Scope) -> list[Value]:
        eqn: Any = first.eqn
        index, *operands = first.operands
        others = [Scope(outer, eqn, cond, first.operands) for _ in cond.branches[1:]]
        self.scopes += others
        references = self._references(operands)
        before, returned = self._read(references), []
        for scope, branch in zip([first, *others], cond.branches, strict=True):
            self._contents.update(zip(references, before, strict=True))
            scope.condition = index
            scope.results = self._enter(branch, operands, scope)
            returned.append([*scope.results, *self._read(references)])
        avals = [each.aval for each in (*eqn.outvars, *references)]
        merges = [
            self._wire("merge", [index, *cases], aval, outer, eqn)
            for aval, *cases in zip(avals, *returned, strict=True)
        ]
        return self._store(references, merges)

    def _scan(self, scan: Scan, scope: Scope, outer: Scope) -> list[Value]:
        eqn: Any = scope.eqn
        consts, initial, stacked = scan.split(scope.operands)
        _, carried, sliced = scan.split(scan.body.jaxpr.invars)
        references = self._references(consts)
        carry = self._open_loop(initial, carried, references, scope)
        slices, in_place = [], []
        for whole, var in zip(stacked, sliced, strict=True):
            aval = versions.held_aval(var.aval)
            slices.append(self._wire("scan_in", self._read([whole]), aval, scope, eqn, loop=scope))
            if whole in self._contents:
                self._contents[slices[-1]] = slices[-1]
                in_place.append((whole, slices[-1]))

        results = self._enter(scan.body, [*consts, *carry[: len(initial)], *slices], scope)
        final = self._close_loop(carry, results[: len(initial)], references, scope, outer)

        def stack(part: Value, aval: Any) -> Value:
            return self._wire("scan_out", [part], aval, outer, eqn, loop=scope)

        for whole, part in in_place:
            self._contents[whole] = stack(self._contents[part], whole.aval)
        avals = [var.aval for var in eqn.outvars[len(initial) :]]
        return final + list(map(stack, results[len(initial) :], avals))

    def _while(self, loop: While, scope: Scope, outer: Scope) -> list[Value]:
        cond_consts, body_consts, initial = loop.split(scope.operands)
        references = self._references([*cond_consts, *body_consts])
        carried = loop.body.jaxpr.invars[loop.num_body_consts :]
        carry = self._open_loop(initial, carried, references, scope)
        (scope.condition,) = self._enter(loop.cond, [*cond_consts, *carry[: len(initial)]], scope)
        results = self._enter(loop.body, [*body_consts, *carry[: len(initial)]], scope)
        return self._close_loop(carry, results, references, scope, outer)

    def _open_loop(
        self, initial: list[Value], carried: Sequence[Any], references: list[Value], loop: Scope
    ) -> list[Value]:
        """The carries: those of the jaxpr, and then one for what each reference holds."""
        starts = zip([*initial, *self._read(references)], [*carried, *references], strict=True)
        carry = [self._wire("carry", [start], like.aval, loop, loop.eqn) for start, like in starts]
        self._store(references, carry)
        return carry

    def _close_loop(
        self,
        carry: list[Value],
        results: list[Value],
        references: list[Value],
        loop: Scope,
        outer: Scope,
    ) -> list[Value]:
        loop.end = next_order()
        results = [*results, *self._read(references)]
        for value, following in zip(carry, results, strict=True):
            value.inputs = [*value.inputs, following]
            following.users.append(value)
        exits = []
        for value, following in zip(carry, results, strict=True):
            leaving = Wire("exit", [following], loop.eqn, outer, value.aval, loop=loop)
            if loop.condition:
                leaving.implicit = [value.inputs[0], loop.condition]
            elif not loop.trips:
                leaving.implicit = [value.inputs[0]]
            exits.append(self._add(leaving))
        return self._store(references, exits)

    def _store(self, references: list[Value], values: list[Value]) -> list[Value]:
        """Make the last of `values` the contents of `references`, and return the others."""
        count = len(values) - len(references)
        self._contents.update(zip(references, values[count:], strict=True))
        return values[:count]


def reach(starts: Iterable[Value], step: Callable[[Value], Iterable[Value]]) -> Iterator[Value]:
    """`starts`, and all that repeated `step`s lead to, nearest first.

    Loops are cycles, so a search that ends has found their fixed point.
    """
    queue = list(dict.fromkeys(starts))
    seen = set(queue)
    for value in queue:
        yield value
        for other in step(value):
            if other not in seen:
                seen.add(other)
                queue.append(other)
