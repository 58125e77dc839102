"""Which results of a `pmap` or a `shard_map` are meant to be equal on all devices, and are not."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxguard._core import versions
from jaxguard._ir.nodes import Phase, Value
from jaxguard._ir.primitives import Kind
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.data.devices import (
    COLLECTIVES,
    Copies,
    DeviceMap,
    Examples,
    axes_of,
    is_key,
)
from jaxguard.checks._analyses.steps import parameters
from jaxguard.checks._analyses.steps.lineage import Slot
from jaxguard.checks._program import Program

_SCATTERING = frozenset({"reduce_scatter", "pmax_scatter", "pmin_scatter"})
_SCALED_COPIES = ops.COPIES | ops.JOINS | {"mul", "div", "sub"}


class Replica(NamedTuple):
    """A result that should be equal on all devices, and its slot if it is a leaf of the state."""

    exit: Value
    slot: Slot | None = None


class _MappedLeaf(NamedTuple):
    """A leaf of the state, with the values by which it enters and leaves the devices."""

    entry: Value
    exit: Value
    slot: Slot


class _DifferenceSpread:
    """How differences between the devices can reach some results.

    Attributes:
        values: All that the results are computed from, back to any reduction over the devices.
    """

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


class Replicas:
    """The replicas along one axis of devices.

    Attributes:
        collectives: The operations that communicate along the axis.
    """

    def __init__(self, program: Program, devices: DeviceMap) -> None:
        self._devices = devices
        self._copies = Examples(program, devices)
        self._state = list(_mapped_leaves(program, devices))
        self._parameters = [leaf for leaf in self._state if parameters.is_parameter(leaf.slot)]
        self.collectives = list(filter(devices.communicates, program.graph.values(*COLLECTIVES)))

        self._declared, self._stacked = self._declared_replicas(), self._stacked_parameters()
        results = [each.exit for each in self._declared] + [each.exit for each in self._stacked]
        self._spread = _DifferenceSpread(devices, results)

    @functools.cached_property
    def different(self) -> set[Value]:
        """The values on the way to a replica that surely differ from device to device."""
        spread = self._spread
        different = spread.following(self._first_differences())
        if different:
            different -= spread.following(filter(self._may_equalize, spread.values))
        return different

    def diverging(self) -> list[Replica]:
        """The replicas that come out different."""
        if not self.different:
            return []
        found = [replica for replica in self._declared if replica.exit in self.different]
        if suspects := [leaf for leaf in self._stacked if leaf.exit in self.different]:
            found += [Replica(leaf.exit, leaf.slot) for leaf in self._meant_as_replicas(suspects)]
        # The parameters come first, since the optimizer's state only follows their gradients.
        trained = [leaf.slot for leaf in self._parameters]
        return sorted(found, key=lambda replica: replica.slot not in trained)

    def _declared_replicas(self) -> list[Replica]:
        """The results that the specs call replicated."""
        slots = {leaf.exit: leaf.slot for leaf in self._state}
        declared = []
        for result, split_dimension in self._devices.exits.items():
            if split_dimension is None and result.is_live and not is_key(result):
                declared.append(Replica(result, slots.get(result)))
        return declared

    def _stacked_parameters(self) -> list[_MappedLeaf]:
        """The parameters that a `pmap` returns stacked, which may be replicas or an ensemble."""
        if not self._devices.is_pmap:
            return []
        return [leaf for leaf in self._parameters if self._devices.exits[leaf.exit] is not None]

    def _first_differences(self) -> list[Value]:
        """The values at which the devices surely begin to differ."""
        values = self._spread.values
        own_parts = list(filter(self._is_own_part, values))
        split = list(filter(self._devices.is_split, values))
        if not self._devices.is_pmap:
            return own_parts + split

        # Under `pmap` every argument looks split, the optimizer's state and the settings too.
        if any(map(is_differentiated, values)):
            trained = {leaf.entry for leaf in self._parameters}
            return own_parts + self._data_differences([x for x in split if x not in trained])
        # With no loss to show which argument is the batch, only the given arrays can tell.
        state = {leaf.entry for leaf in self._state}
        return own_parts + [x for x in split if x not in state and self._differs(x)]

    def _data_differences(self, arguments: list[Value]) -> list[Value]:
        """The arguments that are seen to differ, and what a loss computes from the batch."""
        seen_to_differ = list(filter(self._differs, arguments))
        if any(map(_has_rows, seen_to_differ)):
            # The call has a real batch, so arguments that are equal in it are meant to be.
            arguments = [x for x in arguments if self._copies[x] is Copies.UNKNOWN]
        from_batch = self._spread.following(x for x in arguments if is_key(x) or _has_rows(x))
        in_loss = [x for x in self._spread.values if x in from_batch and is_differentiated(x)]
        return seen_to_differ + in_loss

    def _differs(self, entry: Value) -> bool:
        return self._copies[entry] is Copies.DIFFERENT

    def _is_own_part(self, value: Value) -> bool:
        """Whether `value` is the device's index, or its share of a scattered sum."""
        if value.op != "axis_index" and value.op not in _SCATTERING:
            return False
        return self._devices.axis in axes_of(value)

    def _may_equalize(self, value: Value) -> bool:
        """Whether `value` may cancel differences in a way that is not followed here."""
        devices = self._devices
        if devices.communicates(value):
            # As in `g + ppermute(g)`, which sums round a ring.
            return not devices.equalizes(value) and value.op not in _SCATTERING
        if value.op == "sub":
            # Adding `pmean(x) - x` takes a device to the mean. The mean is the later operand.
            mean, own = sorted(value.inputs, key=lambda operand: -operand.order)
            total = mean.inputs[0] if mean.op == "div" else mean
            return devices.equalizes(total) and total.inputs[0] is own
        if value.kind in (Kind.FOREIGN, Kind.UNKNOWN) or value.op == "call":
            # What cannot be looked into may communicate. A pure part of the model is taken not to.
            has_effects = bool(value.eqn and value.eqn.effects)
            return value.phase is Phase.PLAIN or has_effects
        return False

    def _meant_as_replicas(self, suspects: list[_MappedLeaf]) -> list[_MappedLeaf]:
        """Of a `pmap`'s parameters that come out different, those that were not designed to."""
        others_agree = len(suspects) < len(self._parameters)
        is_data_parallel = others_agree or self._reduces_after_the_loss()
        suspects = [x for x in suspects if not self._is_own_by_design(x.slot)]
        if is_data_parallel:
            suspects = [leaf for leaf in suspects if not self._holds_codes(leaf)]

        copies = {self._copies[leaf.entry] for leaf in suspects}
        if Copies.DIFFERENT in copies:
            # This is an ensemble, or a sharded model. A leaf that goes in equal is a replica only
            # if other leaves are kept in step.
            if not is_data_parallel:
                return []
            return [leaf for leaf in suspects if self._copies[leaf.entry] is Copies.EQUAL]
        if Copies.EQUAL not in copies and any(map(_exchanges_activations, self.collectives)):
            return []  # The devices may hold the shards of one layer.
        if is_data_parallel:
            return suspects
        if self._are_separate_runs(suspects):
            return []
        if self.collectives:
            return suspects  # As where only the loss is averaged.
        # Without any collective, only an axis that was named for one shows what was meant.
        if self._devices.axis == versions.UNNAMED_PMAP_AXIS or Copies.UNKNOWN in copies:
            return []
        return suspects

    def _reduces_after_the_loss(self) -> bool:
        """Whether a gradient, or something else outside the forward pass, is reduced."""
        reductions = filter(self._devices.equalizes, self._spread.values)
        return any(reduction.phase is not Phase.FORWARD for reduction in reductions)

    def _is_own_by_design(self, parameter: Slot) -> bool:
        steps = parameter.lineage.steps if parameter.lineage else [parameter.old]
        if not self._sent.isdisjoint(steps):
            return True  # Whoever averages a parameter, as in local SGD, knows that it differs.
        return _is_added_to_the_batch(parameter)

    @functools.cached_property
    def _sent(self) -> set[Value]:
        """The values that a collective sends, perhaps scaled or joined with others."""

        def operands(value: Value) -> Sequence[Value]:
            if value.op in _SCALED_COPIES and not value.is_backward:
                return value.inputs
            return ()

        return set(search.reach([each.inputs[0] for each in self.collectives], operands))

    def _holds_codes(self, leaf: _MappedLeaf) -> bool:
        """Whether the leaf has a learned code for each example, as in `codes @ decoder`."""
        if self._copies[leaf.entry] is Copies.EQUAL:
            return False  # Codes start at 0, which counts as `FILLED`.
        state = {each.entry for each in self._state}
        batch = set(filter(self._devices.is_split, self._devices.entries)) - state
        weights = {each.slot.old for each in self._parameters}
        for layer in parameters.readers(leaf.slot.old):
            if layer.op not in ops.MATMULS:
                continue
            codes, decoder = layer.inputs
            if ops.original(codes) is leaf.slot.old and ops.original(decoder) in weights:
                return _rows(codes) in map(_rows, batch)
        return False

    def _are_separate_runs(self, suspects: list[_MappedLeaf]) -> bool:
        """Whether the devices run a sweep over a setting, or each a chain with its own noise."""
        spread = self._spread
        split = list(filter(self._devices.is_split, spread.values))
        for argument in split:
            is_setting = ops.size(argument.shape) == 1 and ops.is_float(argument.dtype)
            if is_setting and self._differs(argument):
                return True
        seeds = [*filter(is_key, split), *filter(self._is_own_part, spread.values)]
        # Noise that passes through the loss, as dropout does, makes no separate run.
        noisy = spread.following(seeds, lambda value: not is_differentiated(value))
        return any(leaf.exit in noisy for leaf in suspects)


def is_differentiated(value: Value) -> bool:
    """Whether `value` belongs to a forward or a backward pass."""
    return value.phase is not Phase.PLAIN


def _mapped_leaves(program: Program, devices: DeviceMap) -> Iterator[_MappedLeaf]:
    """The leaves of the state that go in and come out in the same layout, keys aside."""
    for slot in program.state:
        if slot.lineage:
            steps = slot.lineage.steps
        else:
            steps = (*search.upstream(slot.new, ops.COPIES), slot.old, *slot.old.users)
        entry = next((step for step in steps if step in devices.entries), None)
        leaving = next((step for step in steps if step in devices.exits), None)
        if entry is None or leaving is None:
            continue
        if devices.entries[entry] == devices.exits[leaving] and not is_key(entry):
            yield _MappedLeaf(entry, leaving, slot)


def _has_rows(entry: Value) -> bool:
    """Whether an argument can be a batch, which a setting or a key cannot."""
    return ops.size(entry.shape) > 1 and not is_key(entry)


def _rows(value: Value) -> object:
    """The length of the first axis, after the one that a `pmap` has cut down to 1."""
    return next((length for length in value.shape if length != 1), None)


def _exchanges_activations(collective: Value) -> bool:
    return collective.is_forward and len(collective.inputs[0].shape) > 1


def _is_added_to_the_batch(parameter: Slot) -> bool:
    """Whether the loss adds it to an argument of its own size, as an adversarial perturbation."""
    for reader in parameters.readers(parameter.old):
        if reader.op != "add":
            continue
        first, second = map(ops.original, reader.inputs)
        are_two_arguments = first is not second and first.op == second.op == "input"
        if are_two_arguments and ops.size(first.shape) == ops.size(second.shape):
            return True
    return False
