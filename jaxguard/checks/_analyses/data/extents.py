"""How much of a batch one masked mean covers: a device's part, a microbatch, or one sequence."""

import functools
import itertools
from collections.abc import Iterator

from jaxguard._ir.links import Kept, Move, Reduced, Regrouped, is_array_axis
from jaxguard._ir.means import MaskedMean
from jaxguard._ir.nodes import Scope, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.data.devices import DeviceMap

_OF_A_MASK = ops.ENTRYWISE | ops.PICKS | ops.JOINS | {"reduce_or", "reduce_and", "cumsum"}
_OF_A_MEAN = ops.ENTRYWISE | {"reduce_sum", "dot_general"}
_ENTRANCES = frozenset({"input", "constant", "shard", "scan_in"})


class Extent:
    """Which part of the batch one masked mean covers, as far as its mask tells."""

    def __init__(self, found: MaskedMean) -> None:
        self._found, self._count = found, found.count

    def differs_along(self, devices: DeviceMap) -> bool:
        """Whether each device counts a mask of its own."""
        return any(map(devices.is_split, search.reach([self._count.value], devices.sources)))

    def differs_in(self, loop: Scope) -> bool:
        """Whether each turn of the loop counts a mask of its own."""
        if loop.trips == 1:
            return False
        steps = self._mask_steps
        if loop not in self._count.mask.scope.loops:  # The counts may be taken beforehand.
            steps = list(search.upstream(self._found.division.inputs[1], ops.ENTRYWISE))
        return any(step.op in ("scan_in", "carry") and step.scope is loop for step in steps)

    @property
    def is_stacked(self) -> bool:
        """Whether one operation takes several counts, along an axis or under a `vmap`."""
        return ops.size(self._count.value.shape) > 1

    @functools.cached_property
    def is_microbatch(self) -> bool:
        """Whether the mean covers several examples, and so no single sequence, image or step."""
        if self.is_cut_from_rows:
            return True
        # An image has two axes too, but a model reads along both, and never along examples.
        axes = self._summed_axes
        return len(axes) > 1 and not self._is_mixed(axes[0])

    @property
    def is_mapped_microbatch(self) -> bool:
        """Whether one `vmap` takes the mean of each of several microbatches."""
        count = self._count.value
        return count.is_mapped and len(count.shape) == 1 and self.is_microbatch

    @functools.cached_property
    def is_cut_from_rows(self) -> bool:
        """Whether the program itself has split the mask's first axis with a reshape."""
        for step in self._mask_steps:
            if step.op != "reshape":
                continue
            if any(isinstance(link, Regrouped) and link.sources == (0,) for link in step.links()):
                return True
        return False

    @functools.cached_property
    def is_sliced(self) -> bool:
        """Whether the mask is some rows of a larger one."""
        for part in self._mask_steps:
            if part.op not in ops.PICKS:
                continue
            whole = part.inputs[0].shape
            if part.op == "unstack" and part.params["axis"] == 0:
                return self.is_microbatch
            if part.shape != whole and part.shape[1:] == whole[1:]:
                # A single row, as `mask[i]`, may be one sequence or a whole microbatch.
                return part.shape[0] != 1 or self.is_microbatch
        return False

    @property
    def holds_sequences(self) -> bool:
        """Whether the model reads along one of the counted axes, and not along the first."""
        return self.is_microbatch and any(map(self._is_mixed, self._summed_axes[1:]))

    @functools.cached_property
    def _mask_steps(self) -> list[Value]:
        """The mask, and the values that it is cut, compared or combined from."""
        return list(search.upstream(self._count.mask, _OF_A_MASK))

    @functools.cached_property
    def _summed_axes(self) -> list[int]:
        """The axes of the mask that are counted along."""
        axes = kept = list(range(len(self._count.mask.shape)))
        for total in reversed(self._count.sums):
            if total.op == "reduce_sum" and len(total.inputs[0].shape) == len(kept):
                kept = [axis for i, axis in enumerate(kept) if i not in total.params["axes"]]
        return [axis for axis in axes if axis not in kept]

    def _is_mixed(self, axis: int) -> bool:
        """Whether the summed terms read across this axis of the mask, as they do along time."""
        shape = self._count.mask.shape
        for value in search.upstream(self._found.mean, _OF_A_MEAN):
            if value.shape[: len(shape)] == shape:  # These are the terms: one for each flag.
                return any(itertools.starmap(_mixes, _axis_history(value, axis)))
        return False


def _axis_history(last: Value, axis: int) -> Iterator[tuple[Value, int]]:
    """`last` and each earlier value from which it keeps `axis`, with the axis's place in each."""
    places = {last: axis}

    def earlier(value: Value) -> Iterator[Value]:
        if value.op in _ENTRANCES:
            return
        for link in value.links():
            if not isinstance(link, Kept) or link.target != places[value]:
                continue
            if is_array_axis(link.source):
                operand = value.inputs[link.operand]
                places.setdefault(operand, link.source)
                yield operand

    for value in search.reach([last], earlier):
        yield value, places[value]


def _mixes(value: Value, axis: int) -> bool:
    return _reads_across(value, axis) or _is_contracted(value, axis)


def _reads_across(value: Value, axis: int) -> bool:
    """Whether a position along the axis is computed from other positions. Picking rows is not."""
    if value.op in _ENTRANCES or value.op == "reshape":
        return False
    if value.op in ops.PICKS and axis == 0:
        return False
    if value.op == "scan_out":
        return axis == 0
    moves = (link for link in value.links() if isinstance(link, Move) and link.target == axis)
    return not all(isinstance(link, Kept) for link in moves)


def _is_contracted(value: Value, axis: int) -> bool:
    """Whether a layer sums over the axis, as attention does over its keys."""
    for user in value.users:
        if user.op != "dot_general" or user.is_backward or ops.is_row_product(user):
            continue
        sums = (link for link in user.links() if isinstance(link, Reduced))
        if any(user.inputs[link.operand] is value and link.source == axis for link in sums):
            return True
    return False
