"""Interval arithmetic that also knows whether an interval's ends are really reached."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeGuard

import jax.numpy as jnp
import numpy as np

from jaxguard._ir.nodes import Scope, Value
from jaxguard.checks._analyses import ops

TINY = 1e-300
"""The low end of what is positive, however little: `exp(x)`."""
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne"}


class Varying(NamedTuple):
    """What a range's elements vary with.

    Attributes:
        value: An array, a loop, or the name of a mesh axis.
        kind: `"positions"` if the program fixes the elements, as `arange` does, `"data"` if an
            argument does, and `"steps"` if they change from one step of a run to the next.
    """

    value: Value | Scope | str
    kind: Literal["positions", "data", "steps"]


class Range(NamedTuple):
    """Every element lies from `low` to `high`.

    If both ends can be reached, `sources` says what the elements vary with. Two ranges that share
    a source, as in `i - i`, need not reach their ends together.
    """

    low: float
    high: float
    sources: frozenset[Varying] | None = None

    @property
    def is_proven(self) -> bool:
        """Whether both ends are reached whatever the data."""
        return self.sources is not None and all(s.kind == "positions" for s in self.sources)

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_bounded(self) -> bool:
        return self.magnitude < math.inf

    def holds(self, other: "Range") -> bool:
        return self.low <= other.low and other.high <= self.high


ANYTHING = Range(-math.inf, math.inf)


def is_iota(origin: Value | Scope | str) -> TypeGuard[Value]:
    return isinstance(origin, Value) and origin.op == "iota"


def point(number: float) -> Range:
    return Range(number, number, frozenset())


def positions(low: float, high: float, value: Value | Scope | str) -> Range:
    """The range of elements that are sure to reach both ends, as they vary with `value`."""
    return point(low) if low == high else Range(low, high, frozenset([Varying(value, "positions")]))


def data(bounds: Range, value: Value) -> Range:
    """`bounds`, as the range of data that may lie anywhere in them."""
    return bounds._replace(sources=frozenset([Varying(value, "data")]))


@functools.cache
def of_dtype(dtype: Hashable) -> Range:
    if ops.is_integer(dtype):
        limits = jnp.iinfo(dtype)
        return Range(int(limits.min), int(limits.max))
    return Range(0, 1) if dtype == np.bool_ else ANYTHING


def stored(bounds: Range, dtype: Any) -> Range:
    """The range once the result is stored in `dtype`. Integers that may wrap can be anything."""
    limits = of_dtype(dtype)
    if not limits.holds(bounds) or bounds.low > bounds.high:  # NaN fails the first test.
        return limits
    if limits == ANYTHING:  # A float's ends need no truncating.
        return bounds
    return Range(int(bounds.low), int(bounds.high), bounds.sources)


def join(ranges: Iterable[Range]) -> Range:
    lows, highs, _ = zip(*ranges, strict=True)
    return point(lows[0]) if min(lows) == max(highs) else Range(min(lows), max(highs))


def where(whole: Range, comparison: str, limit: float, holds: bool, gap: float) -> Range:
    """The part of `whole` on which a comparison with `limit` holds, or else fails.

    `gap` is the distance from `limit` to the next number, which a strict comparison starts at.
    """
    if not holds:
        comparison = _OPPOSITES.get(comparison, "")
    # A range cannot have a hole, so `!=` tells something only at its end.
    if comparison == "ne" and whole.low == limit:
        comparison = "gt"
    low = {"gt": limit + gap, "ge": limit}.get(comparison, whole.low)
    high = {"lt": limit - gap, "le": limit}.get(comparison, whole.high)
    return Range(max(low, whole.low), min(high, whole.high), whole.sources)


def _corners(combine: Callable[[float, float], float]) -> Callable[[Range, Range], Range]:
    """The rule of an operation that takes its extremes at the ends of its operands."""

    def apply(a: Range, b: Range) -> Range:
        corners = [combine(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
        # `inf - inf` bounds nothing, and a NaN would upset `min` and `max`.
        ends = [corner for corner in corners if not math.isnan(corner)]
        if not ends:
            ends = [-math.inf, math.inf]
        # Every corner is reached only if the operands reach their ends independently.
        if a.sources is None or b.sources is None or a.sources & b.sources:
            return Range(min(ends), max(ends))
        return Range(min(ends), max(ends), a.sources | b.sources)

    return apply


def _times(x: float, y: float) -> float:
    if x == 0 or y == 0:
        return 0  # Even times infinity, which here only stands for a number without a bound.
    product = x * y
    sign = 1 if (x < 0) == (y < 0) else -1
    if product == 0:  # It underflowed, but it is not zero.
        return sign * TINY
    if abs(product) < 1e300:
        return product
    # Python's integers grow without limit, and past this soon fail to convert to floats.
    return sign * math.inf


add = _corners(lambda x, y: x + y)
subtract = _corners(lambda x, y: x - y)
multiply = _corners(_times)
_maximum, _minimum = _corners(max), _corners(min)
whole_power = _corners(lambda x, y: x**y if y * math.log2(x) < 256 else math.inf)
"""Of a base of at least 1, and an exponent of at least 0."""
# A quotient that underflows keeps its sign, and is not taken for zero.
_quotient = _corners(lambda x, y: x / y or _times(x, math.copysign(TINY, y)))


def divide(a: Range, b: Range) -> Range:
    if b.low > 0 or b.high < 0:
        return _quotient(a, b)
    # The divisor may be zero, so at most the sign is known.
    if a.low >= 0 and b.low >= 0:
        return Range(0, math.inf)
    return ANYTHING


def _absolute(a: Range) -> Range:
    return Range(max(a.low, -a.high, 0), a.magnitude, a.sources)


def power(a: Range, exponent: int) -> Range:
    if exponent < 0:
        return divide(point(1), power(a, -exponent))
    if exponent == 0:
        return Range(1, 1, a.sources)
    if exponent % 2 == 0:
        a = _absolute(a)  # An even power rises with the distance from zero.
    # `**` would raise an error on overflow, and give zero on underflow.
    low = functools.reduce(_times, [a.low] * exponent)
    high = functools.reduce(_times, [a.high] * exponent)
    return Range(low, high, a.sources)


def _real_power(base: Range, exponent: Range) -> Range:
    is_whole = exponent.low == exponent.high and exponent.low % 1 == 0
    if is_whole and abs(exponent.low) < 64:  # `x ** 2.0` is defined for a negative `x` too.
        return power(base, int(exponent.low))
    if base.low < 0:
        return ANYTHING
    result = _exp(multiply(_log(base), exponent))
    if base.low > 0:
        return Range(result.low, result.high)
    return Range(0, result.high)  # `_exp` never gives zero, but a power of zero does.


def _rising(
    function: Callable[[float], Any], start: float = -math.inf, floor: float = -math.inf
) -> Callable[[Range], Range]:
    """A function that never falls, is defined from `start` on, and stays above `floor`."""

    def apply(a: Range) -> Range:
        with np.errstate(all="ignore"):
            low, high = (max(float(function(float(max(end, start)))), floor) for end in a[:2])
        return Range(low, high, a.sources)

    return apply


_exp = _rising(np.exp, floor=TINY)
_log = _rising(np.log, 0)
_sqrt = _rising(np.sqrt, 0)
floor = _rising(np.floor)


def _below(a: Range, b: Range, *, strictly: bool) -> Range:
    is_below = operator.lt if strictly else operator.le
    if is_below(a.high, b.low):
        return point(1)
    if not is_below(a.low, b.high):
        return point(0)
    return Range(0, 1)


def _masked(a: Range, b: Range) -> Range:
    # `&` only clears bits, so any operand without a sign bit is an upper limit.
    highs = [operand.high for operand in (a, b) if operand.low >= 0]
    return Range(0, min(highs)) if highs else ANYTHING


def _remainder(a: Range, b: Range) -> Range:
    # `lax.rem` takes the sign of the dividend, unlike Python's `%`.
    return Range(max(min(a.low, 0), -b.magnitude), min(max(a.high, 0), b.magnitude))


def _shifted(a: Range, bits: Range, sign: int) -> Range:
    if sign < 0 and a.low < 0:
        return ANYTHING  # A logical shift to the right makes a negative number large.
    if bits.low < 0 or bits.high > 256:
        return ANYTHING  # A count that is not known spans its dtype: too much for an exponent.
    low, high = sorted(2 ** (sign * end) for end in bits[:2])
    return multiply(a, Range(low, high, bits.sources))


_WITHOUT_PARAMETERS: Mapping[str, Callable[..., Range]] = {
    "add": add,
    "add_any": add,
    "sub": subtract,
    "mul": multiply,
    "div": divide,
    "rem": _remainder,
    "max": _maximum,
    "min": _minimum,
    "clamp": lambda low, a, high: _minimum(_maximum(a, low), high),
    "neg": lambda a: Range(-a.high, -a.low, a.sources),
    "abs": _absolute,
    "square": lambda a: power(a, 2),
    "pow": _real_power,
    "exp": _exp,
    "exp2": _rising(np.exp2, floor=TINY),
    "expm1": _rising(np.expm1),
    "log": _log,
    "log2": _rising(np.log2, 0),
    "log2p1": _rising(lambda x: np.log2(1 + x), -1),
    "exp2m1": _rising(lambda x: np.exp2(x) - 1),
    "one_minus_square": lambda a: subtract(point(1), power(a, 2)),
    "log1p": _rising(np.log1p, -1),
    "sqrt": _sqrt,
    "rsqrt": lambda a: divide(point(1), _sqrt(a)),
    "tanh": _rising(np.tanh),
    "logistic": _rising(lambda x: 1 / (1 + np.exp(-x)), floor=TINY),
    "floor": floor,
    "ceil": _rising(np.ceil),
    "round": _rising(np.round),
    "and": _masked,
    "shift_left": functools.partial(_shifted, sign=1),
    "shift_right_logical": functools.partial(_shifted, sign=-1),
    "shift_right_arithmetic": functools.partial(_shifted, sign=-1),
    "lt": functools.partial(_below, strictly=True),
    "le": functools.partial(_below, strictly=False),
    "gt": lambda a, b: _below(b, a, strictly=True),
    "ge": lambda a, b: _below(b, a, strictly=False),
    **dict.fromkeys(("sin", "cos", "sinpi", "cospi", "erf", "sign"), lambda a: Range(-1, 1)),
    **dict.fromkeys(("reduce_max", "reduce_min", "cummax", "cummin"), lambda a: join([a])),
}


def _ignoring_parameters(rule: Callable[..., Range]) -> Callable[..., Range]:
    return lambda _params, *operands: rule(*operands)


RULES: Mapping[str, Callable[..., Range]] = {
    **{op: _ignoring_parameters(rule) for op, rule in _WITHOUT_PARAMETERS.items()},
    "integer_pow": lambda params, a: power(a, params["y"]),
}
"""For each primitive, the range of its result from its parameters and its operands' ranges."""
