"""Which numbers a value can hold, through loops and branches."""

import math
from collections.abc import Mapping, Sequence

from jaxguard._ir.control import Scan
from jaxguard.checks.analyses import intervals, ops, transfer
from jaxguard.checks.analyses.graph import Scope, Value
from jaxguard.checks.analyses.intervals import Range


class Ranges:
    """`ranges[value]` is the `Range` of `value`, given the ranges that are `assumed` of some."""

    def __init__(self, assumed: Mapping[Value, Range] | None = None) -> None:
        self._known = dict(assumed or {})
        self._unwrapped: dict[Value, Range] = {}

    def __getitem__(self, value: Value) -> Range:
        known = self._known
        if value.op == "constant" and value not in known:
            known[value] = transfer.contents(value)
        # A chain of operations can be far longer than Python's stack.
        pending = [] if value in known else [(value, False)]
        while pending:
            top, is_ready = pending.pop()
            if is_ready:
                self._unwrapped[top] = result = self._compute(top)
                known[top] = intervals.stored(result, top.dtype)
            elif top not in known:
                if top.op == "carry":  # On the way round its loop, it may be anything.
                    known[top] = intervals.of_dtype(top.dtype)
                pending.append((top, True))
                pending += [(operand, False) for operand in _operands(top) if operand not in known]
        return known[value]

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

    def _compute(self, value: Value) -> Range:
        operands = [self._known[operand] for operand in _operands(value)]
        if value.op == "carry":
            return _carry(value, *operands)
        if value.op == "select_n" and not transfer.summarised(value):
            return self._select(value, *operands)
        return transfer.result(value, operands)

    def _select(self, value: Value, test: Range, *cases: Range) -> Range:
        """A case that is the tested value plus a constant holds only a part of its range."""
        if test.low == test.high:
            return cases[int(test.low)]
        comparison = ops.original(value.inputs[0])
        if comparison.op not in ops.COMPARISONS or _literal(comparison.inputs[1]) is None:
            return intervals.join(cases)
        tested, limit = comparison.inputs
        whole, gap = self._known[tested], 1 if ops.is_integer(tested.dtype) else intervals.TINY
        narrowed, sources = [], whole.sources
        for holds, (branch, case) in enumerate(zip(value.inputs[1:], cases, strict=True)):
            if (offset := _offset(branch, tested)) is not None:
                part = intervals.where(
                    whole, comparison.op, self._known[limit].low, bool(holds), gap
                )
                case = intervals.add(part, intervals.point(offset))
            elif case.low != case.high:
                sources = None
            narrowed.append(case)
        return intervals.join(narrowed)._replace(sources=sources)


def turns(loop: Scope) -> int | None:
    """How often a loop runs, if that is known."""
    if isinstance(loop.control, Scan):
        return loop.control.length if isinstance(loop.control.length, int) else None
    test = loop.condition
    if test is None or test.op not in ("lt", "le", "gt", "ge"):
        return None
    counter, limit = map(ops.original, test.inputs)
    if counter.op != "carry" or counter.scope is not loop or not (step := _increment(counter)):
        return None
    start, stride, end = (_literal(each) for each in (counter.inputs[0], step, limit))
    if start is None or end is None or not stride:
        return None
    stride *= -1 if _counts_down(counter) else 1
    if (stride > 0) != (test.op in ("lt", "le")):
        return None
    steps = (end - start) / stride
    return max(math.ceil(steps) if test.op in ("lt", "gt") else math.floor(steps) + 1, 0)


def _operands(value: Value) -> Sequence[Value]:
    if value.op == "carry":
        return [value.inputs[0], _increment(value) or value.inputs[1]]
    return transfer.operands(value)


def _carry(carry: Value, initial: Range, later: Range) -> Range:
    """`later` is the range of a counter's step, or else that of the next value from any carry."""
    if _increment(carry) is None:
        return intervals.join([initial, later])
    if later.is_proven and later.sources:  # A step that changes is not at its largest every time.
        later = later._replace(sources=None)
    count = turns(carry.scope)
    steps = intervals.positions(0, count - 1, carry.scope) if count else Range(0, math.inf)
    combine = intervals.subtract if _counts_down(carry) else intervals.add
    return combine(initial, intervals.multiply(steps, later))


def _increment(carry: Value) -> Value | None:
    """What each turn of a loop adds to `carry`, or subtracts from it."""
    following = ops.original(carry.inputs[1])
    if following.op not in ops.SUMS:
        return None
    first, second = following.inputs
    if ops.original(first) is carry:
        return second
    return first if following.op != "sub" and ops.original(second) is carry else None


def _counts_down(counter: Value) -> bool:
    return ops.original(counter.inputs[1]).op == "sub"


def _literal(value: Value) -> float | None:
    value = ops.original(value)
    if value.op != "constant" or value.shape:
        return None
    low, high, _ = transfer.contents(value)
    return low if low == high else None


def _offset(value: Value, base: Value) -> float | None:
    """The `c` for which `value` is `base + c`."""
    value, base = ops.original(value), ops.original(base)
    if value is base:
        return 0
    if value.op in ("add", "sub") and ops.original(value.inputs[0]) is base:
        amount = _literal(value.inputs[1])
        return -amount if amount and value.op == "sub" else amount
    return None
