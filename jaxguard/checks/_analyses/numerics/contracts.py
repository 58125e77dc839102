"""The ranges of the results of some of JAX's own functions, taken from what they promise.

Interval arithmetic on the equations of `randint` or `%` would give far wider ranges.
"""

import math
from collections.abc import Callable, Sequence

from jaxguard._core import versions
from jaxguard._ir.nodes import Scope, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.numerics import intervals
from jaxguard.checks._analyses.numerics.intervals import Range, data, positions


def call_of(value: Value) -> Scope | None:
    """The call that returned `value`, if its function has a contract."""
    call = value.returned_by
    if call is None or call.results[0] is not value:
        return None
    return call if call.name in _CONTRACTS else None


def result(call: Scope, value: Value, operands: Sequence[Range]) -> Range:
    return _CONTRACTS[call.name](value, *operands)


def _randint(value: Value, _key: Range, low: Range, high: Range, *_: Range) -> Range:
    if low.low == low.high and high.low == high.high:
        return positions(low.low, high.high - 1, value)
    # Limits that vary need not be at their widest together, so no end is sure to be reached.
    return Range(low.low, high.high)


def _linspace(value: Value, *given: Range) -> Range:
    ends = intervals.join(given)
    if ops.is_integer(value.dtype):
        ends = intervals.floor(ends)
    # With `endpoint=True`, the end is joined on to the other points.
    has_end = any(step.op in ops.JOINS for step in search.chain(value))
    is_fixed = all(end.low == end.high for end in given)
    if has_end and is_fixed:
        return positions(ends.low, ends.high, value)
    return ends


def _logaddexp(_value: Value, *given: Range) -> Range:
    return Range(max(operand.low for operand in given) + intervals.TINY, math.inf)


def _floor_divide(value: Value, dividend: Range, divisor: Range) -> Range:
    if divisor.low <= 0:
        return intervals.of_dtype(value.dtype)
    return intervals.floor(intervals.divide(dividend, divisor))


def _remainder(value: Value, dividend: Range, divisor: Range) -> Range:
    if divisor.low <= 0:
        return intervals.of_dtype(value.dtype)
    if dividend.low >= 0 and dividend.high < divisor.low:
        return dividend  # It never wraps round.
    if not ops.is_integer(value.dtype):
        return Range(0, divisor.high)

    bounds, count = Range(0, divisor.high - 1), dividend.high - dividend.low + 1
    if divisor.low != divisor.high or count < divisor.low:
        return bounds  # Some remainders may never occur.
    if not dividend.is_proven:
        return data(bounds, value)  # Data may leave any remainder, but is not sure to.
    # Only positions without gaps are sure to leave every remainder.
    origins = [source.value for source in dividend.sources or ()]
    if len(origins) != 1:
        return bounds
    (origin,) = origins
    if intervals.is_iota(origin) and origin.shape == (count,):
        return bounds._replace(sources=dividend.sources)
    return bounds


_CONTRACTS: dict[str, Callable[..., Range]] = {
    versions.RANDINT: _randint,
    versions.SHUFFLE: lambda _value, _key, shuffled, *_: shuffled,
    versions.LINSPACE: _linspace,
    "floor_divide": _floor_divide,
    "logaddexp": _logaddexp,
    "remainder": _remainder,
    "softplus": lambda *_: Range(intervals.TINY, math.inf),
}
