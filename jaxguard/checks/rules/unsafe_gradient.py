"""The value is finite, but the gradient can be NaN.

`where` hides a bad value, but the backward pass still multiplies its zero by the infinite
derivative of a log, a root, a division or an `exp`. A norm is finite at zero and its derivative is
not, so an epsilon after the root comes too late.

Left alone: inputs that were made safe first, by an inner `where`, a clip or an epsilon; operations
that are not differentiated; a norm that is only a divisor; and the root of a whole batch's mean.

Bad:

```python
def entropy(p):
    return -jnp.sum(jnp.where(p > 0, p * jnp.log(p), 0))

report = jg.check(jax.grad(entropy), jnp.ones(4))
```

Good:

```python
def entropy(p):
    return -jnp.sum(jnp.where(p > 0, p * jnp.log(jnp.where(p > 0, p, 1)), 0))

report = jg.check(jax.grad(entropy), jnp.ones(4))
```
"""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax.numpy as jnp

from jaxguard._core import versions
from jaxguard._core.source import Frame, is_user_file
from jaxguard.checks.analyses import intent, ops
from jaxguard.checks.analyses.graph import Value, reach
from jaxguard.checks.analyses.ranges import Ranges
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, Suspicion, rule

_GROWING = frozenset({"exp", "exp2", "expm1", "sinh", "cosh"})
_BOUNDED = frozenset({"asin", "acos", "atanh"})
_POLES = {"log": 0, "sqrt": 0, "rsqrt": 0, "pow": 0, "log1p": -1, "acosh": 1}
_DIVISIONS = frozenset({"div", "integer_pow", "atan2"})
# JAX's other functions guard their own derivatives.
_UNGUARDED = frozenset({"norm", "vector_norm", "_std", "log2", "log10", "_power", "true_divide"})
_BETWEEN = ops.ELEMENTWISE | ops.COPIES | {"reduce_sum"}
_LOGIC = (
    ops.COPIES | ops.PICKS | ops.JOINS | {"and", "or", "not", "reduce_or", "reduce_and", "argmax"}
)
_LARGEST_EPSILON = 1e-2
_SAFE_FIRST = "make the input safe first, as in `jnp.where(ok, f(jnp.where(ok, x, 1)), 0)`"

_Hazards = Iterator[tuple[Value, str, str]]
"""Each operation, what is wrong with it, and the remedy."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnsafeGradient(Suspicion):
    operation: str


@rule(RuleKind.UNSAFE_GRADIENT)
def find(program: Program) -> Iterator[Suspicion]:
    @functools.cache
    def differentiated() -> set[tuple[Frame, ...]]:
        """A derivative has the traceback of the expression that it belongs to."""
        products = (v for v in program.graph.values("mul", "div") if v.is_backward)
        return {intent.callers(v) for v in products if not v.is_under(versions.RECOMPUTED)}

    for value, message, remedy in (*_singularities(program), *_masked_nans(program)):
        if intent.callers(value) in differentiated():
            yield UnsafeGradient(
                kind=RuleKind.UNSAFE_GRADIENT,
                message=message,
                source=value.source,
                notes=("the value stays finite, and one NaN in the gradient spreads to all of it",),
                help=remedy,
                operation=value.op,
            )


def _singularities(program: Program) -> _Hazards:
    ranges = program.ranges
    for value in program.graph.values(*_GROWING, *_BOUNDED, *_POLES, *_DIVISIONS):
        operand = value.inputs[value.op in ("div", "atan2")]
        is_polynomial = value.op == "integer_pow" and value.params["y"] >= 0
        if is_polynomial or (operand.op == "constant" and not operand.shape):
            continue
        if not ops.is_float(value.dtype) or not value.is_forward:
            continue
        is_safe = _is_made_safe(value, operand, ranges) or not _can_fail(value, operand, ranges)
        if not is_safe and _is_written_out(value) and (fault := _fault(value, operand, program)):
            yield value, *fault


def _fault(value: Value, operand: Value, program: Program) -> tuple[str, str] | None:
    """What keeps the value finite where the derivative is not, and the remedy."""
    ranges = program.ranges
    name = "a division" if value.op in ("div", "integer_pow") else f"`{value.op}`"
    if any(_hides(select, value, operand, ranges) for select in _selections(value)):
        return f"`where` hides the value of {name}, but not its derivative", _SAFE_FIRST
    if value.op == "log" and _is_floored(value, ranges) and ranges[operand].low <= 0:
        return "`log` is limited afterwards, but its derivative is not", _SAFE_FIRST
    if value.op in ("sqrt", "pow") and _is_root_of_zero(value, operand, ranges):
        remedy = "add an epsilon under the root, as in `jnp.sqrt(jnp.sum(x * x) + 1e-12)`"
        return "a root or a norm has no derivative at zero, which it can reach", remedy
    if value.op in _BOUNDED and ops.original(operand).op in ("min", "max", "clamp"):
        remedy = "clip a little inside, as in `jnp.clip(x, -1 + 1e-6, 1 - 1e-6)`"
        return f"{name} has no derivative at ±1, to which its input is clipped", remedy
    return None


def _can_fail(value: Value, operand: Value, ranges: Ranges, margin: float = 1e-38) -> bool:
    """Whether the operand comes within `margin` of where the derivative is not finite."""
    if value.op == "pow" and (power := ranges.constant(value.inputs[1])) and power >= 1:
        return power % 1 != 0 and ranges[operand].low < 0
    if value.op in _GROWING:
        limit = math.log(jnp.finfo(value.dtype).max)
        return not _is_shifted(operand) and ranges[operand].high > limit
    low, high, _ = ranges[operand]
    if value.op in _BOUNDED:
        return max(-low, high) >= 1
    if value.op in _DIVISIONS:
        return low <= margin and high >= -margin
    return low <= _POLES[value.op] + margin


def _is_shifted(exponent: Value) -> bool:
    """Whether it is `x - max(x)`, as in a softmax."""
    return exponent.op == "sub" and any(
        each.op == "reduce_max" for each in ops.ancestry(exponent.inputs[1], 12)
    )


def _is_written_out(value: Value) -> bool:
    library = value.scope.library
    if library and library.name not in _UNGUARDED:
        return False
    return not intent.is_in_custom_rule(value) and "softmax" not in intent.jax_functions(value)


def _is_made_safe(value: Value, operand: Value, ranges: Ranges) -> bool:
    """Whether an inner `where` stands just before it, or the addition of an epsilon or a mask."""

    def inner(each: Value) -> list[Value]:
        varying = list({x for x in each.inputs if ranges.constant(x) is None})
        return varying if each.op in _BETWEEN and len(varying) == 1 else []

    def is_offset(term: Value) -> bool:
        factors = term.inputs if term.op in ("mul", "sub") else [term]
        is_mask = all(x.op == "constant" or ops.original(x).dtype == bool for x in factors)
        return 0 < (ranges.constant(term) or 0) <= _LARGEST_EPSILON or (
            is_mask and bool(term.shape)
        )

    for each in reach([operand], inner, 12):
        if each.op == "select_n" and ranges.constant(each.inputs[0]) is None:
            return True
        if each.op == "max" and any(scope.name == "relu" for scope in each.scope.chain):
            return True  # Its derivative is a `where`.
        if each.op == "add" and value.op not in _GROWING and any(map(is_offset, each.inputs)):
            return True
    return False


def _selections(value: Value) -> Iterator[Value]:
    """Each `where` soon after `value` that can discard it."""

    def later(each: Value) -> Iterator[Value]:
        return (user for user in each.users if user.op in _BETWEEN and ops.is_float(user.dtype))

    for each in reach([value], lambda each: (u for u in later(each) if u.is_forward), 24):
        library = each.scope.library
        if each.op == "select_n" and (not library or library is not value.scope.library):
            yield each


def _hides(select: Value, value: Value, operand: Value, ranges: Ranges) -> bool:
    """Whether the condition of `select` is there because `value` can fail."""
    condition, related = select.inputs[0], ops.ancestry(operand, 24)
    tests = list(_tests(condition))
    if value in ops.ancestry(condition):  # A leaky ReLU, unless it mends NaNs.
        return any(_nan_tested(test) for test in tests)
    inner = (each for each in related if each.op == "select_n")
    screened = {
        x for each in inner for test in _tests(each.inputs[0]) for x in _sides(test, ranges)
    }
    if any(screened.issuperset(_sides(test, ranges)) for test in tests):
        return False  # A `where` on the same thing stands before it.
    for test in tests:
        if all(not related.isdisjoint(ops.ancestry(side, 8)) for side in _sides(test, ranges)):
            return value.op not in _GROWING or _drops_large(select, test, value, operand)
    if not _can_fail(value, operand, ranges, margin=0):
        return False
    if any(_is_self_difference(each) for each in related):  # Its diagonal, or one side of it.
        return any(each.op == "iota" for test in tests for each in ops.ancestry(test, 8))
    # A mask from the batch is padding. One from chance or position hides nothing.
    sides = (ops.original(side) for test in tests for side in _sides(test, ranges))
    if not any(side.op in ("input", "slice") for side in sides):
        return False
    if value.op in _GROWING:
        is_ratio = operand.op == "sub" and any(each.op == "log" for each in related)
        return not is_ratio and any(ops.original(case) is value for case in select.inputs[1:])
    return ops.size(ops.original(operand).shape) > 1 and value in ops.ancestry(select, 16)


def _tests(condition: Value) -> Iterator[Value]:
    """The comparisons and masks that a condition is made of."""
    parts = reach([condition], lambda each: each.inputs if each.op in _LOGIC else (), 16)
    return (part for part in parts if part.op not in _LOGIC and part.op != "constant")


def _sides(test: Value, ranges: Ranges) -> list[Value]:
    """What a comparison looks at, or else the mask itself."""
    sides = test.inputs if test.op in ops.COMPARISONS else []
    return [side for side in sides if ranges.constant(side) is None] or [test]


def _is_self_difference(value: Value) -> bool:
    return value.op == "sub" and len(set(map(ops.original, value.inputs))) == 1


def _drops_large(select: Value, test: Value, value: Value, operand: Value) -> bool:
    """Whether the branch with the `exp` is the one that is not taken when it overflows."""
    if test is not ops.original(select.inputs[0]) or test.op not in ("gt", "ge", "lt", "le"):
        return True
    tested, is_negated = ops.original(test.inputs[0]), operand.op == "neg"
    if ops.original(operand.inputs[0] if is_negated else operand) is not tested:
        return True
    taken = select.inputs[1 + ((test.op in ("gt", "ge")) != is_negated)]
    return value not in ops.ancestry(taken)


def _is_floored(value: Value, ranges: Ranges) -> bool:
    limits = (user for user, _ in ops.uses(value) if user.op in ("max", "clamp"))
    return any(ranges.constant(x) is not None for limit in limits for x in limit.inputs)


def _is_root_of_zero(root: Value, operand: Value, ranges: Ranges) -> bool:
    if ranges[operand].low != 0 or (root.op == "pow" and not 0 < ranges[root.inputs[1]].high < 1):
        return False
    users = [user for user, _ in ops.uses(root) if user.is_forward]
    floors = (ranges[user].low for user in users if user.op in ("add", "max"))
    if any(0 < floor <= _LARGEST_EPSILON for floor in floors):
        return True  # Its author expects a zero.
    frame = intent.caller(root)
    if frame is None or not is_user_file(frame[0].co_filename):
        return False
    divisions = (
        user for user in users if user.op == "div" and ops.original(user.inputs[1]) is root
    )
    if any(intent.caller(division) != frame for division in divisions):
        return False  # At zero the value is NaN too, which nobody overlooks.
    # A whole batch's mean error, or a whole model's norm, is never exactly zero.
    made_by = ops.original(operand).op
    is_mean_of_each_model = (
        made_by == "div" and len(root.shape) == 1 and root.is_under(versions.MAPPED)
    )
    return made_by not in ("div", "add") or (ops.size(root.shape) > 1 and not is_mean_of_each_model)


def _nan_tested(test: Value) -> Value | None:
    is_test = test.op == "is_finite" or (test.op in ("eq", "ne") and len(set(test.inputs)) == 1)
    return ops.original(test.inputs[0]) if is_test else None


def _masked_nans(program: Program) -> _Hazards:
    """Arithmetic on data that may be NaN, which a `where` drops only afterwards."""

    def arithmetic(each: Value) -> Iterator[Value]:
        users = (u for u in each.users if u.op in _BETWEEN and u.op != "select_n")
        return (user for user in users if ops.is_float(user.dtype) and user.is_forward)

    for test in program.graph.values("is_finite", "eq", "ne"):
        data = _nan_tested(test)
        if data is None or not program.path(data):
            continue
        for value in reach([data], arithmetic, 32):
            if value.op in ("mul", "integer_pow", "square") and any(
                test in _tests(select.inputs[0]) for select in _selections(value)
            ):
                message = (
                    f"`where` hides the NaNs of {program.path(data)}, but not from the gradient"
                )
                yield value, message, "replace the NaNs before any arithmetic, and mask afterwards"
