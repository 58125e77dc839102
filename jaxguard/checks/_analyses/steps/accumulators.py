"""Accumulators: leaves of the state, or carries of a loop, that add up terms such as gradients."""

import itertools
from collections.abc import Container

from jaxguard._ir.counters import literal
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.steps import parameters
from jaxguard.checks._analyses.steps.lineage import Slot
from jaxguard.checks._program import Program


def is_accumulator(slot: Slot) -> bool:
    """Whether the slot is a float that is added to, does not decay, and is read by no loss."""
    if slot.lineage is None or not ops.is_float(slot.old.dtype):
        return False
    for step, earlier in itertools.pairwise(slot.lineage.steps):
        if step.op == "mul" and literal(ops.other_operand(step, earlier)) not in (None, 1):
            return False  # As in `0.9 * momentum + grad`.
    if not any(slot.lineage.additions()):
        return False
    return not any(parameters.readers(slot.old))


def over_calls(program: Program) -> list[Slot]:
    """The accumulators in the state that add up a window of calls, as in `optax.MultiSteps`."""
    accumulators = list(filter(is_accumulator, program.state))
    if not accumulators or _has_window_of_one(program):
        return []
    if any(map(parameters.is_parameter, program.state)):
        # A step that applies the window also starts the next one.
        return list(filter(_is_cleared, accumulators))
    return accumulators


def addition_of(accumulator: Slot, terms: Container[Value]) -> Value | None:
    """The sum that adds one of `terms` to the accumulator, if there is one."""
    assert accumulator.lineage is not None
    for total, term in accumulator.lineage.additions():
        if term in terms:
            return total
    return None


def _has_window_of_one(program: Program) -> bool:
    """Whether the program takes a count modulo 1, as `optax.MultiSteps(tx, 1)` does."""
    for remainder in program.graph.values("rem"):
        low, high, _ = program.ranges[remainder.inputs[1]]
        if low == high == 1:
            return True
    return False


def _is_cleared(accumulator: Slot) -> bool:
    """Whether a condition sets the accumulator to zero."""
    assert accumulator.lineage is not None
    for step, earlier in itertools.pairwise(accumulator.lineage.steps):
        if step.op in ops.CHOICES and 0 in map(literal, step.inputs[1:]):
            return True  # As in `where(is_due, 0, total)`.
        if step.op == "mul":
            factor = search.chain(ops.other_operand(step, earlier))
            if any(each.dtype == bool for each in factor):
                return True  # As in `(1 - is_due) * total`.
    return False
