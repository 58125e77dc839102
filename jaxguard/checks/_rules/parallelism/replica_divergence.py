"""Replicas go into a `pmap` or an unchecked `shard_map` equal, and come out different.

Each device then trains a model of its own. Usually the gradients miss their `pmean`, or one leaf or
one mesh axis does. The update may also be clipped, scaled or skipped by a value that one device
alone has seen. A `psum` of the loss inside `grad` does not help, because JAX still gives each
device its own gradient.

Under `shard_map`, the specs say which results are replicas. One that differs gets a warning if it
is state or a gradient, and otherwise a note. Under `pmap`, the parameters count as replicas if the
devices communicate. An ensemble's parameters have the same types, so if the checked call has real
arrays, the rule compares the devices' copies before it warns.

Left alone:

- Environments, keys, batch statistics and sharded state.
- Parameters that go in different, or that are themselves averaged, as in local SGD.
- A learned code for each example, and chains that each draw their own noise.
- Values that pass through `ppermute`, `all_to_all` or a collective over groups of devices.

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

import dataclasses
from collections.abc import Callable, Iterator

from jaxguard._core import versions
from jaxguard._core.findings import Severity
from jaxguard._ir.nodes import Phase, Value
from jaxguard._ir.primitives import Kind
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.data.devices import (
    DeviceMap,
    device_maps,
)
from jaxguard.checks._analyses.data.replicas import Replica, Replicas, is_differentiated
from jaxguard.checks._analyses.source.places import place
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule


@rule(RuleKind.REPLICA_DIVERGENCE)
def find(program: Program) -> Iterator[Suspicion]:
    for devices in device_maps(program):
        if not devices.is_checked:  # There JAX itself sums the gradients, or refuses.
            yield from _Divergence(program, devices).findings()


class _Divergence:
    """Finds why the replicas along one axis of devices differ, and words the findings."""

    def __init__(self, program: Program, devices: DeviceMap) -> None:
        self._program, self._devices = program, devices
        self._replicas = Replicas(program, devices)

    def findings(self) -> Iterator[Suspicion]:
        explained: set[Value] = set()
        warning = None
        for replica in self._replicas.diverging():
            way = self._way_to(replica.exit)
            if not self._affects_training(replica, way):
                yield self._note(replica)
                continue
            # Leaves with the same cause get the same finding, and those are merged.
            if warning is None:
                warning = self._warning(way)
            elif explained.isdisjoint(way):
                own = self._warning(way)
                if own.message != warning.message:
                    warning = own
            explained.update(way)
            path = self._program.path(replica.slot.old) if replica.slot else None
            yield dataclasses.replace(warning, path=path)

    def _way_to(self, result: Value) -> list[Value]:
        """The steps to `result` from the gradient, loss or argument that makes it differ."""
        different = self._replicas.different
        # A gradient that is itself applied is the cause, and not its norm or its test for NaN.
        direct = self._way_through(result, lambda x: x in different and not _is_total(x))
        if direct[0].is_backward:
            return direct
        return self._way_through(result, different.__contains__)

    def _way_through(self, result: Value, passes: Callable[[Value], bool]) -> list[Value]:
        """The shortest such way on which every step `passes`."""
        next_step: dict[Value, Value] = {}

        def earlier(value: Value) -> Iterator[Value]:
            for operand in self._devices.sources(value):
                if operand is not result and passes(operand):
                    next_step.setdefault(operand, value)
                    yield operand

        # If the search meets no loss and no gradient, the way starts at the farthest value.
        for start in search.reach([result], earlier):
            if start is not result and is_differentiated(start):
                break
        way = [start]
        while way[-1] is not result:
            way.append(next_step[way[-1]])
        return way

    def _affects_training(self, replica: Replica, way: list[Value]) -> bool:
        """Whether training goes on with the replica. If not, it is merely reported."""
        if replica.slot:
            return True
        if way[0].is_backward and replica.exit.shape:
            return True  # It is a gradient, which the caller will apply.
        new_state = {slot.new for slot in self._program.state}
        return not new_state.isdisjoint(search.reach([replica.exit], lambda value: value.users))

    def _warning(self, way: list[Value]) -> Suspicion:
        axis = self._devices.axis
        steps = list(filter(_is_step_of_the_update, way))
        culprit = next((step for step in steps if step.source), way[0])
        mend = f"`jax.lax.pmean(..., {axis!r})`"

        if partial := next((step for step in steps if step.op in ops.SHARD_SUMS), None):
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
        """The collective that sums the loss inside the differentiated function, if there is one."""
        scalars = [each for each in self._replicas.collectives if not each.shape]
        # JAX sums the cotangent of a summed loss too. A summed metric has no cotangent.
        if not any(each.is_backward for each in scalars):
            return None
        return next((each for each in reversed(scalars) if each.is_forward), None)

    def _note(self, replica: Replica) -> Suspicion:
        axis = self._devices.axis
        return Suspicion(
            kind=RuleKind.REPLICA_DIVERGENCE,
            severity=Severity.NOTE,
            message=f"a result is declared the same along {axis!r}, but is each device's own",
            notes=("what is read from it is the first device's",),
            help=f"reduce it, as with `jax.lax.pmean(..., {axis!r})`, or declare it as split",
            **place(ops.original(replica.exit)),
        )


def _is_step_of_the_update(value: Value) -> bool:
    """Whether `value` is computed outside `grad`, and not merely handed on."""
    if value.op == "input" or value.op in ops.PASSAGES:
        return False
    return value.phase is Phase.PLAIN


def _is_total(value: Value) -> bool:
    """Whether `value` sums up an array in one number, as a norm or a test for NaN does."""
    if value.shape or value.is_backward:
        return False
    return value.kind in (Kind.REDUCTION, Kind.CONTRACTION)
