"""Which arrays a step trains, and with which gradients."""

import functools
from collections.abc import Iterator

from jaxguard._ir.counters import literal
from jaxguard._ir.nodes import Phase, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.steps import parameters
from jaxguard.checks._analyses.steps.lineage import Slot
from jaxguard.checks._program import Program

_KEEPING_VALUES = ops.COPIES | ops.PICKS


class Training:
    """What a step trains. Each question costs a search of its own, so ask only about a suspect."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._gradients: dict[Value, frozenset[Value]] = {}

    @functools.cached_property
    def updated(self) -> dict[Value, Slot]:
        """The leaves of the state and the carries that get a new value, by their old one."""
        carries = [slot for slot in self._program.carries if not slot.old.is_backward]
        return {slot.old: slot for slot in (*self._program.state, *carries) if slot.is_update}

    @functools.cached_property
    def is_training(self) -> bool:
        """Whether a gradient moves anything that the step keeps."""
        return self._program.differentiates and any(map(self.is_trained, self.updated))

    def is_trained(self, leaf: Value) -> bool:
        """Whether a gradient moves an argument or a carry."""
        return leaf in self.updated and bool(self.gradients(self.updated[leaf].new))

    def is_parameter(self, leaf: Value) -> bool:
        """Whether it is trained and the loss reads it, unlike a moment."""
        return leaf in self.updated and parameters.is_parameter(self.updated[leaf])

    def gradients(self, result: Value) -> frozenset[Value]:
        """The results of backward passes that an optimizer has made `result` from."""
        if result in self._gradients:
            return self._gradients[result]
        own = set(search.upstream(result, ops.COPIES | ops.CHOICES | {"carry"}))

        def ingredients(value: Value) -> list[Value]:
            if value.is_backward or value.is_forward:
                return []
            # A target network follows another one's new weights, and is not trained by that.
            if value in self._new_parameters and value not in own:
                return []
            if value.op == "mul" and any(literal(factor) == 0 for factor in value.inputs):
                return []  # That is one way to freeze a layer.
            floats = [operand for operand in value.inputs if ops.is_float(operand.dtype)]
            if ops.is_scalar(result):
                return floats
            # A scalar that meets an array, such as a clipping factor, is no gradient of it.
            return [operand for operand in floats if not ops.is_scalar(operand)]

        found = frozenset(filter(is_gradient, search.reach([result], ingredients)))
        return self._gradients.setdefault(result, found)

    def moved_by(self, value: Value) -> list[Value]:
        """The leaves whose update is made from `value`, with no further pass of the model."""

        def users(each: Value) -> list[Value]:
            return [user for user in each.users if user.phase is Phase.PLAIN and user.op != "carry"]

        later = set(search.reach([value], users))
        return [old for old, slot in self.updated.items() if slot.new in later]

    @functools.cached_property
    def _new_parameters(self) -> set[Value]:
        return {ops.original(slot.new) for old, slot in self.updated.items() if search.is_read(old)}


def unreturned_parameters(program: Program) -> Iterator[Value]:
    """New parameters that go nowhere, in a step that returns no other new ones."""
    if not program.differentiates:
        return
    updated = {slot.old for slot in program.state if slot.is_update}
    # A scalar that the loss reads may be a step's number.
    if any(old.shape and search.is_read(old) for old in updated):
        return
    for total in program.graph.values("add", "sub"):
        if total.is_live:
            continue
        old, change = ops.original(total.inputs[0]), total.inputs[1]  # As in `w - 0.1 * grad`.
        if old.op != "input" or old in updated:
            continue
        # Autodiff leaves dead sums behind, and a look-ahead is used but not returned.
        if total.phase is not Phase.PLAIN or any(search.uses(total)):
            continue
        if search.is_read(old) and any(part.is_backward for part in search.expression(change)):
            yield total


def is_gradient(value: Value) -> bool:
    """Whether a backward pass computed `value`. The zeros that it fills in do not count."""
    return value.is_backward and ops.original(value).op != "constant"


def fits(gradient: Value, parameter: Value) -> bool:
    """Whether the shapes allow `gradient` to be that of `parameter`."""
    ours, theirs = gradient.shape, parameter.shape
    # An argument of `pmap` has one more axis, and so have the gradients of single examples.
    return bool(ours in (theirs, theirs[1:]) or ours[1:] == theirs)


def leaf_of(value: Value) -> Value | None:
    """The argument or the carry that `value` is a copy or a part of."""
    while value.op in _KEEPING_VALUES:
        value = value.inputs[0]
    return value if value.op in ("input", "carry") else None
