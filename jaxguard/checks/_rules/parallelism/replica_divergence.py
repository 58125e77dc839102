"""Replicas go into a `pmap` or an unchecked `shard_map` equal, and come out different.

The gradients miss their `pmean`, or one leaf or one mesh axis does. Or the update is clipped,
scaled or skipped by what one device alone has seen. A `psum` of the loss inside `grad` does not
help: there JAX gives each device its own gradient. Each device then trains a model of its own.

Under `shard_map`, the specs say what is a replica. A result that is declared so and differs is a
warning if it is state or a gradient, and else a note. Under `pmap` the parameters are taken for
replicas if the devices communicate. No type tells them from an ensemble's, so before it warns, the
rule compares the devices' copies in the call that it checks, if it was given arrays.

Left alone: environments, keys, batch statistics and sharded state; parameters that go in different,
or that are themselves averaged, as in local SGD; a learned code for each example; chains that each
draw their own noise; and what passes through `ppermute`, `all_to_all` or groups of devices.

Bad:

```python
def step(w, x):
    loss, grad = jax.value_and_grad(lambda w: jnp.mean((x @ w) ** 2))(w)
    return w - 0.1 * grad, jax.lax.pmean(loss, "data")

report = jg.check(jax.pmap(step, "data"), jnp.ones((2, 4)), jnp.ones((2, 8, 4)))
```

Good:

```python
def step(w, x):
    loss, grad = jax.value_and_grad(lambda w: jnp.mean((x @ w) ** 2))(w)
    return w - 0.1 * jax.lax.pmean(grad, "data"), jax.lax.pmean(loss, "data")

report = jg.check(jax.pmap(step, "data"), jnp.ones((2, 4)), jnp.ones((2, 8, 4)))
```
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxguard._core import versions
from jaxguard._core.findings import Severity
from jaxguard._ir.nodes import Phase, Value
from jaxguard._ir.primitives import Kind
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.data.devices import (
    COLLECTIVES,
    Copies,
    DeviceMap,
    Examples,
    axes_of,
    device_maps,
    is_key,
)
from jaxguard.checks._analyses.source.places import place
from jaxguard.checks._analyses.steps import parameters
from jaxguard.checks._analyses.steps.lineage import Slot
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_SCATTERING = frozenset({"reduce_scatter", "pmax_scatter", "pmin_scatter"})
_SCALED_COPIES = ops.COPIES | ops.JOINS | {"mul", "div", "sub"}


class _Replica(NamedTuple):
    """A value that should leave equal on all devices, and if it is state, how it came in."""

    exit: Value
    entry: Value | None = None
    slot: Slot | None = None


@rule(RuleKind.REPLICA_DIVERGENCE)
def find(program: Program) -> Iterator[Suspicion]:
    for devices in device_maps(program):
        if not devices.is_checked:  # There JAX itself sums the gradients, or refuses.
            yield from _Divergence(program, devices).findings()


class _DifferenceSpread:
    """How differences between the devices can reach some results."""

    def __init__(self, devices: DeviceMap, results: Iterable[Value]) -> None:
        self._devices = devices
        self.values = list(search.reach(results, devices.sources))

    @functools.cached_property
    def _readers(self) -> dict[Value, list[Value]]:
        readers = collections.defaultdict(list)
        for value in self.values:
            for operand in self._devices.sources(value):
                readers[operand].append(value)
        return readers

    def following(
        self, starts: Iterable[Value], passes: Callable[[Value], bool] | None = None
    ) -> set[Value]:
        """`starts`, and all that is computed from them with no reduction over the devices."""
        return set(search.reach(starts, lambda value: filter(passes, self._readers[value])))


class _Divergence:
    def __init__(self, program: Program, devices: DeviceMap) -> None:
        self._program, self._devices = program, devices
        self._copies = Examples(program, devices)
        self._state = list(self._state_replicas())
        self._trained = [x for x in self._state if x.slot and parameters.is_parameter(x.slot)]
        collectives = program.graph.values(*COLLECTIVES)
        self._collectives = list(filter(devices.communicates, collectives))

    def findings(self) -> Iterator[Suspicion]:
        declared, inferred = self._declared(), self._inferred()
        spread = _DifferenceSpread(self._devices, [x.exit for x in (*declared, *inferred)])
        different = spread.following(self._sources(spread))
        if not different:
            return
        different -= spread.following(filter(self._may_equalize, spread.values))

        faults = [x for x in declared if x.exit in different]
        inferred = [x for x in inferred if x.exit in different]
        faults += self._meant_as_replicas(inferred, spread) if inferred else []
        # The parameters come first, since the optimizer's state only follows their gradients.
        faults.sort(key=lambda replica: replica not in self._trained)
        explained: set[Value] = set()
        first = None
        for replica in faults:
            way = self._way(replica.exit, different)
            if not self._matters(replica, way):
                yield self._note(replica)
                continue
            # Leaves with the same cause get the same finding, and those are merged.
            if first is None or explained.isdisjoint(way):
                finding = self._warning(way)
                first = first if first and first.message == finding.message else finding
            explained.update(way)
            path = self._program.path(replica.slot.old) if replica.slot else None
            yield dataclasses.replace(first, path=path)

    def _state_replicas(self) -> Iterator[_Replica]:
        """The leaves of the state that go in and come out in the same layout."""
        entries, exits = self._devices.entries, self._devices.exits
        for slot in self._program.state:
            if slot.lineage:
                steps = slot.lineage.steps
            else:
                steps = (*search.upstream(slot.new, ops.COPIES), slot.old, *slot.old.users)
            leaving = next((step for step in steps if step in exits), None)
            entry = next((step for step in steps if step in entries), None)
            if leaving and entry and entries[entry] == exits[leaving] and not is_key(entry):
                yield _Replica(leaving, entry, slot)

    def _declared(self) -> list[_Replica]:
        """The results that the specs call replicated."""
        state = {replica.exit: replica for replica in self._state}
        whole = [x for x, dimension in self._devices.exits.items() if dimension is None]
        return [state.get(x, _Replica(x)) for x in whole if x.is_live and not is_key(x)]

    def _inferred(self) -> list[_Replica]:
        """The parameters of a `pmap`, which has no other way to hold replicas than stacked."""
        if not self._devices.is_pmap:
            return []
        return [x for x in self._trained if self._devices.exits[x.exit] is not None]

    def _sources(self, spread: _DifferenceSpread) -> list[Value]:
        """The values that surely differ from device to device."""
        devices = self._devices
        own = [x for x in spread.values if self._is_own_part(x)]
        split = [x for x in spread.values if devices.is_split(x)]
        if not devices.is_pmap:
            return own + split

        # Under `pmap` every argument looks split, the optimizer's state and the settings too.
        # What a loss is computed from is the batch, unless the example shows otherwise.
        trained = {replica.entry for replica in self._trained}
        others = [x for x in split if x not in trained]
        if not any(_is_differentiated(value) for value in spread.values):
            state = {replica.entry for replica in self._state}
            return own + [x for x in others if x not in state and self._differs(x)]
        shown = [x for x in others if self._differs(x)]
        if any(map(self._has_rows, shown)):
            unknown = [x for x in others if self._copies[x] is Copies.UNKNOWN]
        else:
            unknown = others
        batch = spread.following(x for x in unknown if is_key(x) or self._has_rows(x))
        return own + shown + [x for x in spread.values if x in batch and _is_differentiated(x)]

    def _differs(self, entry: Value) -> bool:
        return self._copies[entry] is Copies.DIFFERENT

    def _has_rows(self, entry: Value) -> bool:
        return ops.size(entry.shape) > 1 and not is_key(entry)

    def _is_own_part(self, value: Value) -> bool:
        if value.op != "axis_index" and value.op not in _SCATTERING:
            return False
        return self._devices.axis in axes_of(value)

    def _may_equalize(self, value: Value) -> bool:
        """Whether it may cancel differences in a way that is not followed, as a ring's sum does."""
        devices = self._devices
        if devices.communicates(value):
            return not devices.equalizes(value) and value.op not in _SCATTERING
        if value.op == "sub":  # `pmean(x) - x` takes a device to the mean.
            mean, own = sorted(value.inputs, key=lambda operand: -operand.order)
            total = mean.inputs[0] if mean.op == "div" else mean
            return devices.equalizes(total) and total.inputs[0] is own
        if value.kind in (Kind.FOREIGN, Kind.UNKNOWN) or value.op == "call":
            return value.phase is Phase.PLAIN or bool(value.eqn and value.eqn.effects)
        return False

    def _meant_as_replicas(
        self, suspects: list[_Replica], spread: _DifferenceSpread
    ) -> list[_Replica]:
        """Those of a `pmap`'s parameters that are no device's own by design."""
        others_are_reduced = len(suspects) < len(self._trained) or any(
            self._devices.equalizes(x) and x.phase is not Phase.FORWARD for x in spread.values
        )
        suspects = [x for x in suspects if not self._is_averaged(x) and not _is_per_example(x)]
        if others_are_reduced:
            suspects = [x for x in suspects if not self._holds_codes(x)]
        copies = [self._copies[x.entry] for x in suspects if x.entry]
        if Copies.DIFFERENT in copies:  # An ensemble, or shards. Their biases may still be equal.
            pairs = zip(suspects, copies, strict=True)
            return [x for x, each in pairs if each is Copies.EQUAL and others_are_reduced]
        if Copies.EQUAL not in copies and any(map(_exchanges_activations, self._collectives)):
            return []
        if others_are_reduced:
            return suspects
        if self._are_separate_runs(spread, suspects):
            return []
        # Without any collective, only an axis that was named for one shows what was meant.
        is_named = self._devices.axis != versions.UNNAMED_PMAP_AXIS
        is_shown = Copies.UNKNOWN not in copies
        return suspects if self._collectives or (is_named and is_shown) else []

    def _holds_codes(self, replica: _Replica) -> bool:
        """Whether it has a row for each example, which a layer decodes. Such codes start at 0."""
        assert replica.slot is not None
        assert replica.entry is not None
        if self._copies[replica.entry] is Copies.EQUAL:
            return False
        state = {each.entry for each in self._state}
        batch = [x for x in self._devices.entries if self._devices.is_split(x) and x not in state]
        weights = {each.slot.old for each in self._trained if each.slot}
        for layer in parameters.readers(replica.slot.old):
            if layer.op not in ops.MATMULS:
                continue
            codes, decoder = layer.inputs
            if ops.original(codes) is replica.slot.old and ops.original(decoder) in weights:
                return any(_rows(x) == _rows(codes) for x in batch)
        return False

    def _is_averaged(self, replica: _Replica) -> bool:
        """Whether the parameter itself is sent, so that its copies are known to differ."""
        assert replica.slot is not None
        lineage = replica.slot.lineage
        steps = set(lineage.steps) if lineage else {replica.slot.old}
        return not steps.isdisjoint(self._sent)

    @functools.cached_property
    def _sent(self) -> set[Value]:
        def operands(value: Value) -> Sequence[Value]:
            is_copy = value.op in _SCALED_COPIES and not value.is_backward
            return value.inputs if is_copy else ()

        return set(search.reach([x.inputs[0] for x in self._collectives], operands))

    def _are_separate_runs(self, spread: _DifferenceSpread, suspects: list[_Replica]) -> bool:
        """Whether each device has a setting of its own, or draws noise for its parameters."""
        split = [x for x in spread.values if self._devices.is_split(x)]
        settings = [x for x in split if ops.size(x.shape) == 1 and ops.is_float(x.dtype)]
        if any(map(self._differs, settings)):
            return True
        seeds = [x for x in split if is_key(x)] + list(filter(self._is_own_part, spread.values))
        noisy = spread.following(seeds, lambda value: not _is_differentiated(value))
        return any(replica.exit in noisy for replica in suspects)

    def _way(self, result: Value, different: set[Value]) -> list[Value]:
        """From a result back to where its difference leaves a gradient or a loss, or begins."""
        # A gradient that is itself applied is the cause, and not its norm or its test for NaN.
        direct = self._way_through(result, lambda x: x in different and not _is_total(x))
        return (
            direct if direct[0].is_backward else self._way_through(result, different.__contains__)
        )

    def _way_through(self, result: Value, passes: Callable[[Value], bool]) -> list[Value]:
        later: dict[Value, Value] = {}

        def earlier(value: Value) -> Iterator[Value]:
            for operand in self._devices.sources(value):
                if operand is not result and passes(operand):
                    later.setdefault(operand, value)
                    yield operand

        for value in search.reach([result], earlier):
            if value is not result and _is_differentiated(value):
                break
        way = [value]
        while way[-1] is not result:
            way.append(later[way[-1]])
        return way

    def _matters(self, replica: _Replica, way: list[Value]) -> bool:
        """Whether training goes on with it. If not, one device's value is merely reported."""
        if replica.slot or (way[0].is_backward and replica.exit.shape):
            return True
        new = {slot.new for slot in self._program.state}
        return not new.isdisjoint(search.reach([replica.exit], lambda value: value.users))

    def _warning(self, way: list[Value]) -> Suspicion:
        axis = self._devices.axis
        steps = [x for x in way if x.phase is Phase.PLAIN and x.op not in ops.PASSAGES]
        steps = [x for x in steps if x.op != "input"]
        culprit = next((x for x in steps if x.source), way[0])
        mend = f"`jax.lax.pmean(..., {axis!r})`"

        if partial := next((x for x in steps if x.op in ops.SHARD_SUMS), None):
            culprit, cause = partial, f"this reduces over other axes, but not over {axis!r}"
        elif not way[0].is_backward:
            cause = "this uses a value that each device has computed from its own data"
        elif total := next(filter(_is_total, steps), None):
            culprit, cause = total, "this measures one device's own gradient"
        elif inside := self._sum_inside_grad():
            culprit, cause = inside, "a sum inside `grad` leaves each device its own gradient"
            mend += " after `grad`"
        else:
            cause = "this uses each device's own gradient"
        name = "the devices" if axis == versions.UNNAMED_PMAP_AXIS else repr(axis)
        return Suspicion(
            kind=RuleKind.REPLICA_DIVERGENCE,
            message=f"replicas come out different along {name}: {cause}",
            notes=(f"the {self._devices.size} devices drift apart, and a checkpoint holds one",),
            help=f"reduce it first, as with {mend}",
            **place(culprit),
        )

    def _sum_inside_grad(self) -> Value | None:
        """A sum of the loss. JAX sums the cotangent as well, which it does for no metric."""
        scalars = [x for x in self._collectives if not x.shape]
        if not any(x.is_backward for x in scalars):
            return None
        return next((x for x in reversed(scalars) if x.is_forward), None)

    def _note(self, replica: _Replica) -> Suspicion:
        axis = self._devices.axis
        return Suspicion(
            kind=RuleKind.REPLICA_DIVERGENCE,
            severity=Severity.NOTE,
            message=f"a result is declared the same along {axis!r}, but is each device's own",
            notes=("what is read from it is the first device's",),
            help=f"reduce it, as with `jax.lax.pmean(..., {axis!r})`, or declare it as split",
            **place(ops.original(replica.exit)),
        )


def _is_differentiated(value: Value) -> bool:
    return value.phase is not Phase.PLAIN


def _rows(value: Value) -> object:
    """The length of its first axis, after the one that a `pmap` has cut down to 1."""
    return next((length for length in value.shape if length != 1), None)


def _is_total(value: Value) -> bool:
    """Whether it sums up an array in one number, as a norm or a test for NaN does."""
    is_reduction = value.kind in (Kind.REDUCTION, Kind.CONTRACTION)
    return is_reduction and not value.shape and not value.is_backward


def _exchanges_activations(collective: Value) -> bool:
    """That is how the shards of one layer work together."""
    return collective.is_forward and len(collective.inputs[0].shape) > 1


def _is_per_example(replica: _Replica) -> bool:
    """Whether it is added to the batch entry by entry, as an adversarial perturbation is."""
    assert replica.slot is not None
    for reader in parameters.readers(replica.slot.old):
        wholes = {ops.original(operand) for operand in reader.inputs}
        sizes = {ops.size(whole.shape) for whole in wholes}
        are_arguments = len(wholes) == 2 and all(whole.op == "input" for whole in wholes)
        if reader.op == "add" and are_arguments and len(sizes) == 1:
            return True
    return False
