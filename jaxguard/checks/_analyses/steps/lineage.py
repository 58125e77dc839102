"""How a value descends from an older one, as in `old + step` or `0.9 * old + 0.1 * new`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.numerics.ranges import Ranges

_WRITES = ops.SCATTERS | {"dynamic_update_slice", "sub", "swap", "addupdate"}
_FROM_EITHER = frozenset({"add", "max", "min", "concatenate", "clamp"})
_FROM_THE_FIRST = ops.COPIES | _WRITES | {"carry", "complex", "real"}
_HAVING_PARENTS = _FROM_EITHER | _FROM_THE_FIRST | ops.CHOICES | {"mul", "div", "add_any"}


class Lineage(NamedTuple):
    """How a value descends from an older one.

    Attributes:
        steps: The values from the new one back to the old one, both included.
        weight: How much of the old value is left in the new one.
    """

    steps: tuple[Value, ...]
    weight: float

    def additions(self) -> Iterator[tuple[Value, Value]]:
        """Each sum on the way, with what it adds or subtracts."""
        for step, earlier in itertools.pairwise(self.steps):
            if step.op in ops.SUMS:
                yield step, ops.other_operand(step, earlier)
            elif step.op == "scatter-add":
                yield step, step.inputs[2]

    def has(self, *names: str) -> bool:
        """Whether one of these operations lies on the way."""
        return any(step.op in names for step in self.steps)

    @property
    def is_update(self) -> bool:
        """Whether something was combined with the old value, and much of it is left."""
        return self.weight >= 0.5 and any(map(_combines, self.steps))


class Slot(NamedTuple):
    """A leaf of the state, or the carry of a loop."""

    old: Value
    new: Value
    lineage: Lineage | None

    @property
    def is_update(self) -> bool:
        return self.lineage is not None and self.lineage.is_update

    @property
    def is_lasting(self) -> bool:
        """Whether it is a float that forgets no faster than its dtype can tell."""
        if not (self.lineage and ops.is_float(self.new.dtype) and ops.is_float(self.old.dtype)):
            return False
        return self.lineage.weight >= 1 - 2 * ops.epsilon(self.new.dtype)


def lineages(new: Value, ranges: Ranges, carry: Value | None = None) -> dict[Value, Lineage]:
    """The shortest lineage from each input that `new` descends from, or else from one `carry`.

    Of `where(ok, old + step, old)` it is the one through the sum.
    """
    # Each entry is a value, its weight, whether arithmetic lies on the way, and the entry before.
    # These are plain tuples, because every result of the program is searched.
    queue: list[tuple[Value, float, bool, Any]] = [(new, 1.0, False, None)]
    seen, found = {(new, False)}, {}
    for entry in queue:
        value, weight, is_changed, _ = entry
        op = value.op
        is_sought = op == "input" if carry is None else value is carry
        # A way through arithmetic replaces a shorter one that only hands the value on.
        if is_sought and (is_changed or value not in found):
            found[value] = entry
        if op not in _HAVING_PARENTS:
            continue
        if carry and value.order <= carry.order:
            continue  # What was computed before the carry cannot descend from it.
        is_changed = is_changed or op in ops.BINARY
        parents, share = _parents(value, ranges)
        for parent in parents:
            if parent.op != "constant" and (parent, is_changed) not in seen:
                seen.add((parent, is_changed))
                queue.append((parent, weight * share, is_changed, entry))
    search.spend(len(queue))
    return {old: _retraced(entry) for old, entry in found.items()}


def _retraced(entry: Any) -> Lineage:
    steps, weight = [], entry[1]
    while entry:
        steps.append(entry[0])
        entry = entry[3]
    search.spend(len(steps))
    return Lineage(tuple(reversed(steps)), weight)


def carry_slot(carry: Value, ranges: Ranges) -> Slot:
    following = carry.inputs[1]
    return Slot(carry, following, lineages(following, ranges, carry).get(carry))


def _combines(step: Value) -> bool:
    if step.op == "add" or step.op in _WRITES:
        return True
    if step.op not in _FROM_EITHER and step.op not in ops.CHOICES:
        return False
    # Clipping, masking and padding bring in nothing new.
    operands = step.inputs[1:] if step.op in ops.CHOICES else step.inputs
    wholes = {_whole(operand) for operand in operands}
    return len([whole for whole in wholes if whole.op != "constant"]) > 1


def _whole(part: Value) -> Value:
    while part.op in ops.COPIES or part.op in ops.PICKS:
        part = part.inputs[0]
    return part


def _parents(value: Value, ranges: Ranges) -> tuple[Sequence[Value], float]:
    """The operands that `value` may be a new version of, and the share of them that it keeps."""
    op, inputs = value.op, value.inputs
    if op in _FROM_EITHER:
        return inputs, 1
    if op in _FROM_THE_FIRST:
        return inputs[:1], 1
    if op in ops.CHOICES:
        return inputs[1:], 1
    if op in ("mul", "div"):
        return _scaled(value, ranges)
    if op == "add_any" and value.scope.loops:  # Only a loop sums cotangents up.
        return inputs, 1
    return (), 0


def _scaled(product: Value, ranges: Ranges) -> tuple[Sequence[Value], float]:
    operand, factor = product.inputs
    # A product may be written either way round.
    if product.op == "mul" and (operand.op == "constant" or not ops.is_scalar(factor)):
        operand, factor = factor, operand
    if not ops.is_scalar(factor):
        return (), 0
    share = _share(product, operand, factor, ranges)
    # The backward pass scales by weights and activations, which updates none of them.
    if share > 0 and not product.is_backward:
        return (operand,), share
    return (), 0


def _share(product: Value, operand: Value, factor: Value, ranges: Ranges) -> float:
    """How much of `operand` is left after a product with a scalar, or a division by one."""
    if factor.op == "constant" and not factor.shape and ops.is_float(factor.dtype):
        low = high = float(factor.data)  # The common case needs no solver.
    else:
        low, high, _ = ranges[factor]
    if low != high:
        # A rate that is not known may keep much or little. Of two scalars, either may be the rate.
        return min(high, 0.5) if operand.shape else 0
    if low <= 0:
        return 0
    if product.op == "mul":
        return min(low, 1 / low)  # Ten times a value is as unlike it as a tenth.
    return min(1 / low, 1)
