"""Where an operation has no finite derivative, and what decides whether it gets there."""

import math
from collections.abc import Hashable, Iterator

import jax.numpy as jnp

from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.numerics.ranges import Ranges

GROWING = {"exp": math.e, "expm1": math.e, "sinh": math.e, "cosh": math.e, "exp2": 2, "exp2m1": 2}
"""They overflow, each as a power of this base."""
BOUNDED = frozenset({"asin", "acos", "atanh", "asinpi", "acospi"})
"""They fail at 1 and -1, and beyond."""
POLES = {
    "log": 0,
    "log2": 0,
    "sqrt": 0,
    "rsqrt": 0,
    "pow": 0,
    "log1p": -1,
    "log2p1": -1,
    "acosh": 1,
}
"""They fail at this number, and below."""
DIVISIONS = frozenset({"div", "integer_pow", "atan2", "atan2pi", "cbrt"})
"""They fail at zero."""
SINGULAR = (*GROWING, *BOUNDED, *POLES, *DIVISIONS)

_LOGIC = frozenset({"and", "or", "not", "reduce_or", "reduce_and", "argmax"})
_LOGIC |= ops.COPIES | ops.PICKS | ops.JOINS
_SMALLEST_NORMAL = 1e-38


def critical_operand(value: Value) -> Value:
    """The operand that decides whether one of the `SINGULAR` operations fails."""
    return value.inputs[1] if value.op in ("div", "atan2", "atan2pi") else value.inputs[0]


def can_fail(value: Value, ranges: Ranges, margin: float = _SMALLEST_NORMAL) -> bool:
    """Whether its operand comes within `margin` of where the derivative is not finite."""
    operand = critical_operand(value)
    if value.op == "integer_pow" and value.params["y"] >= 0:
        return False  # Only a negative power divides.
    # Ranges cannot tell that `x - max(x)` is at most zero, and zero somewhere.
    if _is_shifted_exp(value) or _is_softmax_total(operand):
        return False
    low, high, _ = ranges[operand]
    if value.op in GROWING:
        return high > math.log(jnp.finfo(value.dtype).max, GROWING[value.op])
    if value.op in BOUNDED:
        return max(-low, high) >= 1
    if value.op in DIVISIONS:
        return low <= margin and high >= -margin
    # A power with an exponent below 1 is a root or a division, and has a pole like theirs.
    if value.op == "pow" and (exponent := ranges[value.inputs[1]]).high >= 1:
        if exponent.low != exponent.high:
            return False  # An exponent that varies is no evidence either way.
        # `x ** 1.5` has a derivative at zero, but no value below it.
        return exponent.low % 1 != 0 and low < 0
    return low <= POLES[value.op] + margin


def _is_softmax_total(value: Value) -> bool:
    """Whether it is `sum(exp(x - max(x)))`, of whose terms one is 1."""
    total = ops.original(value)
    return total.op == "reduce_sum" and _is_shifted_exp(total.inputs[0])


def _is_shifted_exp(value: Value) -> bool:
    """Whether it is `exp(x - max(x))`, as in a softmax."""
    value = ops.original(value)
    return value.op in GROWING and search.is_shifted_by_maximum(value.inputs[0])


def variables(value: Value, ranges: Ranges) -> list[Value]:
    """The operands of `value` that are no constants, each once."""
    return [operand for operand in dict.fromkeys(value.inputs) if ranges.constant(operand) is None]


def factors(operand: Value, ranges: Ranges) -> list[Value]:
    """`operand`, and each earlier value whose being zero, negative or huge can make it so too."""

    def parts(whole: Value) -> list[Value]:
        is_followed = whole.op in ops.ENTRYWISE or whole.op == "reduce_sum"
        if not is_followed and not ops.squared(whole):
            return []
        inner = variables(whole, ranges)
        if len(inner) == 1 or whole.op in ("mul", "div", "min", "max"):
            return inner
        # Terms of either sign can cancel. A sum of squares is zero only if its terms are.
        if whole.op == "add" and all(ranges[term].low >= 0 for term in inner):
            return inner
        return []

    return list(search.reach([operand], parts))


def subject(value: Value) -> Hashable:
    """A key for what `value` is a function of: `x > 0` and `abs(x) * 2` have the same.

    The keys are equal too where a slice or a binary operation, such as `a - b`, is written twice.
    """
    *_, root = search.chain(value)
    if root.op == "slice":
        return root.op, subject(root.inputs[0]), tuple(root.params["start_indices"])
    if root.op in ops.BINARY or root.op in ops.MATMULS:
        return combination(root.op, *root.inputs)
    return root


def combination(op: str, *operands: Value) -> Hashable:
    """The `subject` that this operation on these operands would have."""
    return op, frozenset(list(search.chain(operand))[-1] for operand in operands)


def tests(condition: Value) -> Iterator[Value]:
    """The comparisons and masks that a condition is made of."""
    for part in search.upstream(condition, _LOGIC):
        if part.op not in _LOGIC and part.op != "constant":
            yield part


def sides(test: Value, ranges: Ranges) -> list[Value]:
    """What a comparison looks at, or else the mask itself."""
    looked_at = variables(test, ranges) if test.op in ops.COMPARISONS else []
    return looked_at or [test]


def nan_tested(test: Value) -> Value | None:
    """The `x` of `isfinite(x)` or `isnan(x)`."""
    # `isnan` has no primitive, and is traced as `x != x`.
    is_with_itself = test.op in ("eq", "ne") and test.inputs[0] is test.inputs[1]
    if is_with_itself or test.op == "is_finite":
        return ops.original(test.inputs[0])
    return None
