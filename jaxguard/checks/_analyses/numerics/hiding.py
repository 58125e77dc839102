"""Whether a `where` is there to hide that an operation can fail.

In `where(x > 0, log(x), 0)` it hides the NaN of the value, but not that of the derivative. In
`where(x > edge, x / scale, x)` it only joins two pieces of a function.
"""

import math
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.numerics import singularities
from jaxguard.checks._analyses.numerics.ranges import Ranges
from jaxguard.checks._analyses.numerics.singularities import DIVISIONS, GROWING, POLES
from jaxguard.checks._analyses.steps.influence import has_derivative

PASSING_ON = ops.ENTRYWISE | {"reduce_sum"}
"""A NaN in an operand of theirs is a NaN in their result."""


class Selection(NamedTuple):
    """A `where` that can discard a value, and the case that holds that value."""

    select: Value
    case: int

    @property
    def condition(self) -> Value:
        return self.select.inputs[0]


def later_values(value: Value) -> dict[Value, None]:
    """All of the forward pass that a NaN in `value` would pass on to, entry by entry."""

    def users(each: Value) -> Iterator[Value]:
        for user in each.users:
            if user.op in PASSING_ON and has_derivative(user) and user.is_forward:
                yield user

    return dict.fromkeys(search.reach([value], users))


def selections(value: Value, later: dict[Value, None], ranges: Ranges) -> Iterator[Selection]:
    """Each `where` that can put a finite number in the place of `value`."""
    for select in later:
        if select.op != "select_n" or len(select.inputs) != 3:
            continue
        if select.scope.library and select.scope.library is value.scope.library:
            continue  # A function of JAX's answers for its own `where`.
        _, *cases = select.inputs
        # If the NaN reaches both cases, the `where` cannot hide it.
        reached = [case for case in (0, 1) if cases[case] in later]
        if len(reached) != 1:
            continue
        (case,) = reached
        if not _is_not_finite(cases[1 - case], ranges):
            yield Selection(select, case)


def hides(selection: Selection, value: Value, later: dict[Value, None], ranges: Ranges) -> bool:
    """Whether the condition is there because `value` can fail. `later` are its `later_values`."""
    operand = singularities.critical_operand(value)
    tests = list(singularities.tests(selection.condition))
    # A test of the result either mends it, as `nan_to_num` does, or is an activation's.
    if any(side in later for test in tests for side in test.inputs):
        return any(_mends_nans(test, value, ranges) for test in tests)
    if _is_screened(operand, tests, ranges):
        return False
    factors = singularities.factors(operand, ranges)
    for test in tests:
        if _looks_at(test, factors, ranges):  # As in `where(x > 0, log(x), 0)`.
            return _can_discard_failure(selection, test, value, ranges)
    # The condition looks at something else, so only an exact zero is evidence enough.
    if not singularities.can_fail(value, ranges, margin=0):
        return False
    if any(map(_is_self_difference, factors)):
        # A mask of positions takes out the diagonal of `x[:, None] - x`, or one side of that.
        return any(map(_looks_at_positions, tests))
    return _hides_padding(selection, tests, value, ranges)


def _looks_at_positions(test: Value) -> bool:
    return any(part.op == "iota" for part in search.expression(test))


def _is_not_finite(value: Value, ranges: Ranges) -> bool:
    if ops.is_literal(value):  # A range cannot say NaN.
        return not math.isfinite(ops.original(value).data)
    return ranges[value].low == math.inf or ranges[value].high == -math.inf


def _mends_nans(test: Value, value: Value, ranges: Ranges) -> bool:
    """Whether `test` looks for an infinity or a NaN that `value` can bring."""
    tested = singularities.nan_tested(test)
    if tested is None:
        return False
    if value.op == "sqrt" and ranges[value.inputs[0]].low >= 0:
        return False  # The root of zero is finite, so the test is there for something else.
    return value in singularities.factors(tested, ranges) or value in tested.inputs


def _is_screened(operand: Value, tests: Sequence[Value], ranges: Ranges) -> bool:
    """Whether an inner `where` tests the same thing, as in `log(where(x > 0, x, 1))`."""
    tested = set(_subjects(tests, ranges))
    for part in search.expression(operand):
        if part.op != "select_n":
            continue
        inner_tests = singularities.tests(part.inputs[0])
        if not tested.isdisjoint(_subjects(inner_tests, ranges)):
            return True
    return False


def _subjects(tests: Iterable[Value], ranges: Ranges) -> Iterator[Hashable]:
    for test in tests:
        yield from map(singularities.subject, singularities.sides(test, ranges))


def _looks_at(test: Value, factors: Sequence[Value], ranges: Ranges) -> bool:
    subjects, sides = set(map(singularities.subject, factors)), singularities.sides(test, ranges)
    if len(sides) == 2:  # `a > b` tests `a - b`.
        return singularities.combination("sub", *sides) in subjects
    return singularities.subject(sides[0]) in subjects


def _can_discard_failure(selection: Selection, test: Value, value: Value, ranges: Ranges) -> bool:
    """Whether the `where` may discard `value` where that fails. `where(r < 3, 1 / r, 0)` cannot."""
    # Only a plain `operand < number` can be worked out. Any other test is taken for a guard.
    if test.op not in ("lt", "le", "gt", "ge") or test is not ops.original(selection.condition):
        return True
    limit = ranges.constant(test.inputs[1])
    operand, sign = singularities.critical_operand(value), 1
    if operand.op == "neg":  # As in `where(x > 0, exp(-x), 1)`.
        operand, sign = operand.inputs[0], -1
    if limit is None or ops.original(operand) is not ops.original(test.inputs[0]):
        return True

    compare = getattr(operator, test.op)
    for failure in _failures(value.op):
        tested = sign * failure
        is_kept = compare(tested, limit) == bool(selection.case)
        if ranges[operand].low <= tested and not is_kept:
            return True
    return False


def _failures(op: str) -> list[float]:
    """The ends of the regions in which an operation has no finite derivative."""
    if op in ("sinh", "cosh"):
        return [math.inf, -math.inf]
    if op in GROWING:
        return [math.inf]
    if op in DIVISIONS:
        return [0]
    if op in POLES:
        return [POLES[op], -math.inf]
    return [1, -1]  # The inverse trigonometric functions.


def _hides_padding(
    selection: Selection, tests: Sequence[Value], value: Value, ranges: Ranges
) -> bool:
    """Whether the `where` puts a number in the place of padding, on which `value` may fail.

    A mask from the batch marks padding. One from chance or from positions does not.
    """
    _, *cases = selection.select.inputs
    kept, fill = cases[selection.case], cases[1 - selection.case]
    if not ops.is_literal(fill) or not any(_is_mask(test, ranges) for test in tests):
        return False
    operand = singularities.critical_operand(value)
    if value.op in GROWING:
        # A ratio of probabilities, `exp(logp - old)`, is about 1 in the padding too.
        parts = search.expression(operand)
        is_ratio = operand.op == "sub" and any(part.op == "log" for part in parts)
        return ops.original(kept) is value and not is_ratio
    # A scale that all rows share is the same in the padding as elsewhere.
    return ops.size(ops.original(operand).shape) == ops.size(value.shape) > 1


def _is_mask(test: Value, ranges: Ranges) -> bool:
    """Whether `test` is an argument, or compares one with a length or a constant."""
    sides = [ops.original(side) for side in singularities.sides(test, ranges)]
    if len(sides) == 2 and ops.is_float(sides[0].dtype):
        return False  # A length is an integer. Two floats are data, or a sample and its odds.
    return any(side.op in ("input", "slice") for side in sides)


def _is_self_difference(value: Value) -> bool:
    return value.op == "sub" and len(set(map(ops.original, value.inputs))) == 1
