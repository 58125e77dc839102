"""Which numbers a value can hold, through loops and branches."""

import math
from collections.abc import Mapping, Sequence

from jaxguard._ir.counters import increment, literal
from jaxguard._ir.nodes import Operation, Value
from jaxguard._ir.solver import Forward
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.numerics import contracts, intervals, transfer
from jaxguard.checks._analyses.numerics.intervals import Range


class Ranges(Forward[Range]):
    """`ranges[value]` is the `Range` of `value`, given the ranges that are `assumed` of some."""

    def __init__(self, assumed: Mapping[Value, Range] | None = None) -> None:
        super().__init__(assumed)
        self._unwrapped: dict[Value, Range] = {}

    def __getitem__(self, value: Value) -> Range:
        # Most questions are about a constant, or about a rate that is cast anew for each leaf.
        while value.op == ops.CAST and value.dtype == value.inputs[0].dtype:
            value = value.inputs[0]
        if value in self._facts:
            return self._facts[value]
        if value.op == "constant":
            self._facts[value] = transfer.contents(value)
        return super().__getitem__(value)

    def unwrapped(self, value: Value) -> Range:
        """What the range would be if the dtype had no limits."""
        stored = self[value]
        return self._unwrapped.get(value, stored)

    def constant(self, value: Value) -> float | None:
        """The number that `value` is, or was filled with, if that is known."""
        origin = ops.original(value)
        if origin.op != "constant" and ops.size(origin.shape) > 1:
            return None
        low, high, _ = self[value]
        return low if low == high else None

    def needs(self, operation: Operation) -> Sequence[Value]:
        for value in operation.results:
            if call := contracts.call_of(value):
                return call.operands
        if value.op == "carry":
            # A counter has a closed form. Iterating to a fixed point would widen it to infinity.
            if step := increment(value):
                return [value.inputs[0], step.term]
            return value.inputs
        if value.op == "exit" and not value.params["loop"].trips:
            # A loop of unknown length may not run at all, and then gives its initial value.
            return [value.inputs[0], operation.implicit[0]]
        if value.op == "select_n" and (test := _threshold(value)):
            # The range of what is tested narrows those of the cases: see `_select`.
            return [*value.inputs, test.inputs[0]]
        return transfer.operands(value)

    def transfer(self, operation: Operation, operands: Sequence[Range]) -> list[Range]:
        # Control flow has rules of its own here, and a shared body is not entered: a counter that
        # passes through nested calls would need a summary for each of its values.
        return self.primitive(operation, operands)

    def primitive(self, operation: Operation, operands: Sequence[Range]) -> list[Range]:
        results = []
        for value in operation.results:
            self._unwrapped[value] = bounds = _result(value, operands)
            results.append(intervals.stored(bounds, value.dtype))
        return results

    def join(self, first: Range, second: Range) -> Range:
        return intervals.join([first, second])

    def widen(self, earlier: Range, later: Range) -> Range:
        # An end that still moves is given up, so that solving a loop comes to an end.
        low = earlier.low if earlier.low <= later.low else -math.inf
        high = earlier.high if earlier.high >= later.high else math.inf
        return Range(low, high)


def _result(value: Value, operands: Sequence[Range]) -> Range:
    if value.returned_by and (call := contracts.call_of(value)):
        return contracts.result(call, value, operands)
    if len(value.operation.results) > 1 and value.op not in ops.PICKS:
        return intervals.of_dtype(value.dtype)
    if value.op == "carry":
        return _carry(value, *operands)
    if value.op == "select_n":
        return _select(value, operands)
    return transfer.result(value, operands)


def _carry(carry: Value, initial: Range, later: Range) -> Range:
    """The range of a loop's carry over all turns.

    `later` is the range of a counter's step, or else that of the carry's next value.
    """
    step = increment(carry)
    if step is None:
        return intervals.join([initial, later])
    if later.is_proven and later.sources:  # A step that changes is not at its largest every time.
        later = later._replace(sources=None)
    trips = carry.scope.trips
    turns = intervals.positions(0, trips - 1, carry.scope) if trips else Range(0, math.inf)
    combine = intervals.add if step.sign > 0 else intervals.subtract
    return combine(initial, intervals.multiply(turns, later))


def _threshold(select: Value) -> Value | None:
    """The condition of a `where`, if it compares something with a literal."""
    test = ops.original(select.inputs[0])
    if len(select.inputs) != 3 or test.op not in ops.COMPARISONS:
        return None
    if literal(test.inputs[1]) is None:
        return None
    return test


def _select(select: Value, operands: Sequence[Range]) -> Range:
    """The range of a `where`. In `where(i < 0, i + n, i)`, each case has only a part of `i`'s."""
    which, *cases = operands[: len(select.inputs)]
    if which.low == which.high and 0 <= which.low < len(cases):  # It always takes one case.
        return cases[int(which.low)]
    test = _threshold(select)
    if test is None:
        return intervals.join(cases)

    tested, limit, whole = test.inputs[0], literal(test.inputs[1]) or 0, operands[-1]
    # `x > 0` starts at 1 for integers, and just above zero for floats.
    gap = 1 if ops.is_integer(tested.dtype) else intervals.TINY
    narrowed, sources = [], whole.sources
    for holds, branch, case in zip((False, True), select.inputs[1:], cases, strict=True):
        offset = _offset(branch, tested)
        if offset is not None:
            part = intervals.where(whole, test.op, limit, holds, gap)
            case = intervals.add(part, intervals.point(offset))
        elif case.low != case.high:
            sources = None  # An unrelated case need not be selected where it has its ends.
        narrowed.append(case)
    return intervals.join(narrowed)._replace(sources=sources)


def _offset(value: Value, base: Value) -> float | None:
    """The `c` for which `value` is `base + c`."""
    value, base = ops.original(value), ops.original(base)
    if value is base:
        return 0
    if value.op not in ("add", "sub") or ops.original(value.inputs[0]) is not base:
        return None
    amount = literal(value.inputs[1])
    return -amount if amount and value.op == "sub" else amount
