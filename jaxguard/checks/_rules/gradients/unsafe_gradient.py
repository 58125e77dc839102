"""The value is finite, but the gradient can be NaN.

`where` hides a bad value, but the backward pass still multiplies a zero by the infinite derivative
of a log, a root, a division or an `exp`. A norm is finite at zero and its derivative is not, so an
epsilon that is added after the root comes too late.

Left alone:

- Inputs that were made safe first, by an inner `where`, a clip or an epsilon.
- Operations that no cotangent passes through.
- A `where` that gives an infinity or NaN instead, as a density does outside its support.
- A norm that is a divisor, or whose power is one.
- The root of a whole batch's mean, the norm of a prediction's error, and the standard deviation of
  a layer's weights.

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
from collections.abc import Iterator
from typing import NamedTuple

from jaxguard._core import versions
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.numerics import hiding, singularities
from jaxguard.checks._analyses.numerics.overflows import overflows
from jaxguard.checks._analyses.numerics.ranges import Ranges
from jaxguard.checks._analyses.numerics.singularities import BOUNDED, GROWING
from jaxguard.checks._analyses.source import intent
from jaxguard.checks._analyses.source.places import place
from jaxguard.checks._analyses.steps.influence import has_derivative
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_LARGEST_EPSILON = 1e-2
_SAFE_FIRST = "make the input safe first, as in `jnp.where(ok, f(jnp.where(ok, x, 1)), 0)`"


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnsafeGradient(Suspicion):
    operation: str


class _Hazard(NamedTuple):
    """An operation whose derivative can be NaN, whether or not that derivative is ever taken."""

    value: Value
    message: str
    remedy: str


@rule(RuleKind.UNSAFE_GRADIENT)
def find(program: Program) -> Iterator[Suspicion]:
    hazards = [*_singularities(program), *_masked_nans(program)]
    if not hazards:
        return
    # Where the value itself is unsafe, its stable form mends the derivative too.
    unsafe = {intent.call_site(overflow.value) for overflow in overflows(program)}
    differentiated = program.differentiated_sites - unsafe
    for value, message, remedy in hazards:
        if intent.call_site(value) in differentiated and _is_on_a_smooth_path(value):
            yield UnsafeGradient(
                kind=RuleKind.UNSAFE_GRADIENT,
                message=message,
                notes=("the value stays finite, and one NaN in the gradient spreads to all of it",),
                help=remedy,
                operation=value.op,
                **place(value),
            )


def _is_on_a_smooth_path(value: Value) -> bool:
    """Whether a cotangent can reach `value`, and go on to an argument."""
    users = [user for user in value.users if user.is_forward]
    if users and not any(map(has_derivative, users)):
        return False  # As in `stop_gradient(1 / y)`.
    earlier = search.reach([value], lambda each: filter(has_derivative, each.inputs))
    # What is differentiated may also have been computed before the forward pass began.
    return any(each.op != "constant" and not each.is_forward for each in earlier)


def _singularities(program: Program) -> Iterator[_Hazard]:
    ranges = program.ranges

    @functools.cache
    def before_a_where() -> set[Value]:
        # One search back from every `where` spares each operation a search of its own.
        selects = [select for select in program.graph.values("select_n") if select.is_forward]
        return set(search.reach(selects, lambda v: v.inputs if v.op in hiding.PASSING_ON else ()))

    for value in program.graph.values(*singularities.SINGULAR):
        operand = singularities.critical_operand(value)
        if not _may_be_singular(value, operand, ranges):
            continue
        later = hiding.later_values(value) if value in before_a_where() else {}
        hazard = _hazard(value, operand, later, ranges)
        if hazard and not _has_its_own_derivative(value):
            yield hazard


def _may_be_singular(value: Value, operand: Value, ranges: Ranges) -> bool:
    """Whether autodiff may take the derivative of `value` at a point where there is none."""
    if ops.is_literal(operand):  # Most divisions are by a number, so this test comes first.
        return False
    if not value.is_forward or not ops.is_float(value.dtype):
        return False
    function = intent.jax_function(value)
    if function and function not in versions.SINGULAR_FUNCTIONS:
        return False  # JAX's other functions guard their own derivatives.
    if _is_made_safe(value, operand, ranges) or not singularities.can_fail(value, ranges):
        return False
    if value.op.startswith("atan2"):
        # It fails only where both operands are zero, so either may be the safe one.
        return not _is_made_safe(value, value.inputs[0], ranges)
    return True


def _has_its_own_derivative(value: Value) -> bool:
    return intent.is_in_custom_rule(value) or "softmax" in intent.jax_functions(value)


def _hazard(
    value: Value, operand: Value, later: dict[Value, None], ranges: Ranges
) -> _Hazard | None:
    """The hazard, if something keeps `value` finite where its derivative is not."""
    name = "a division" if value.op in ("div", "integer_pow") else f"`{value.op}`"
    if _is_hidden_by_a_where(value, later, ranges):
        message = f"`where` hides the value of {name}, but not its derivative"
        return _Hazard(value, message, _SAFE_FIRST)
    if value.op in ("log", "log2") and _is_floored(value, ranges) and ranges[operand].low <= 0:
        message = f"{name} is limited afterwards, but its derivative is not"
        return _Hazard(value, message, _SAFE_FIRST)
    if value.op in ("sqrt", "pow") and _can_be_root_of_zero(value, operand, ranges):
        message = "a root or a norm has no derivative at zero, which it can reach"
        remedy = "add an epsilon under the root, as in `jnp.sqrt(jnp.sum(x * x) + 1e-12)`"
        return _Hazard(value, message, remedy)
    if value.op in BOUNDED and ops.original(operand).op in ("min", "max", "clamp"):
        message = f"{name} has no derivative at ±1, to which its input is clipped"
        remedy = "clip a little inside, as in `jnp.clip(x, -1 + 1e-6, 1 - 1e-6)`"
        return _Hazard(value, message, remedy)
    return None


def _is_hidden_by_a_where(value: Value, later: dict[Value, None], ranges: Ranges) -> bool:
    """Whether a `where` among the `later` values drops `value` where that is not finite."""
    for selection in hiding.selections(value, later, ranges):
        if not hiding.hides(selection, value, later, ranges):
            continue
        # One call made both if they lie inside a function of JAX's, which answers for itself.
        if intent.call_site(selection.select) != intent.call_site(value):
            return True
    return False


def _is_made_safe(value: Value, operand: Value, ranges: Ranges) -> bool:
    """Whether `operand` comes from an inner `where`, or had an epsilon or a mask added."""

    def inner(each: Value) -> list[Value]:
        if each.op not in hiding.PASSING_ON:
            return []
        # Where two variables meet, a guard on one of them says nothing of the result.
        variables = singularities.variables(each, ranges)
        return variables if len(variables) == 1 else []

    for each in search.reach([operand], inner):
        # A `where` with a fixed condition guards nothing.
        if each.op == "select_n" and ranges.constant(each.inputs[0]) is None:
            return True  # As in `log(where(p > 0, p, 1))`.
        if each.op == "max" and intent.jax_function(each) == "relu":
            return True  # Its derivative is a `where`.
        if value.op in GROWING:
            continue  # An offset keeps an operand from zero, but not from overflowing.
        if each.op == "add" and any(_is_offset(term, ranges) for term in each.inputs):
            return True  # As in `log(p + 1e-8)`.
    return False


def _is_offset(term: Value, ranges: Ranges) -> bool:
    """Whether `term` is an epsilon, or a mask such as `eye(n)` or `count == 0`."""
    number = ranges.constant(term)
    if number is not None and 0 < number <= _LARGEST_EPSILON:
        return True
    # A mask may be scaled or inverted, as in `1e-6 * eye(n)` and `1 - mask`.
    scaled = ops.original(term)
    parts = scaled.inputs if scaled.op in ("mul", "sub") else [term]
    has_mask = False
    for part in parts:
        if ops.original(part).dtype == bool:
            has_mask = True
        elif part.op != "constant":
            return False
    # A constant array may be a mask that NumPy made. A single number is none.
    return has_mask or bool(term.shape)


def _is_floored(value: Value, ranges: Ranges) -> bool:
    """Whether `value` meets a constant limit, as in `clip(log(p), -100)`."""
    for user in search.uses(value):
        if user.op not in ("max", "clamp"):
            continue
        if any(ranges.constant(operand) is not None for operand in user.inputs):
            return True
    return False


def _can_be_root_of_zero(root: Value, operand: Value, ranges: Ranges) -> bool:
    """Whether the operand of a root can be zero in practice, with the value staying finite."""
    # A sum of squares starts at exactly zero. What may be negative is merely not known.
    if ranges[operand].low != 0:
        return False
    if root.op == "pow" and not 0 < ranges[root.inputs[1]].high < 1:
        return False  # This power is no root.
    users = [user for user in search.uses(root) if user.is_forward]
    floors = [ranges[user].low for user in users if user.op in ("add", "max")]
    if any(0 < floor <= _LARGEST_EPSILON for floor in floors):
        # Whoever writes `norm(x) + 1e-6` expects a zero.
        return not _is_spread_of_weights(root, operand)
    if _is_a_divisor(root):
        return False  # At zero the value is not finite either, which nobody overlooks.
    if any(map(_is_prediction_error, singularities.factors(operand, ranges))):
        return False  # As in `norm(x @ w - y)`. No fit is exact.
    # A whole batch's mean error, or a whole model's norm, is never exactly zero.
    return not _is_overall_figure(root, operand)


def _is_a_divisor(root: Value) -> bool:
    """Whether something is divided by it or by a power of it, as in the potential `1 / r**6`."""
    for power in search.downstream(root, ops.COPIES | {"integer_pow", "square"}):
        for user in power.users:
            divides = user.op == "div" and user.inputs[1] is power
            inverts = user.op == "integer_pow" and user.params["y"] < 0
            # The derivative of the root divides by it too, in the same expression.
            is_written = user.is_forward and intent.call_site(user) != intent.call_site(root)
            if (divides or inverts) and is_written:
                return True
    return False


def _is_overall_figure(root: Value, operand: Value) -> bool:
    """Whether `root` is that of one mean, or of one total of several sums."""
    made_by = ops.original(operand).op
    if made_by == "div" and root.is_mapped and len(root.shape) == 1:
        return True  # Under `vmap` each model of an ensemble has its own.
    return made_by in ("div", "add") and ops.size(root.shape) <= 1


def _is_prediction_error(value: Value) -> bool:
    """Whether `value` is the difference between what a model predicts and a given target."""
    if value.op != "sub" or any(map(ops.is_scalar, value.inputs)):
        return False
    first, second = map(ops.original, value.inputs)
    for prediction, target in ((first, second), (second, first)):
        if target.is_forward and target.op != "input":
            continue  # It is computed too, and two embeddings can coincide.
        if any(part.op in ops.MATMULS for part in search.expression(prediction)):
            return prediction.is_forward
    return False


def _is_spread_of_weights(root: Value, operand: Value) -> bool:
    """Whether `root` is the `w.std()` of weight standardisation. Weights start out random."""
    if not any(map(_centres_an_argument, search.expression(operand))):
        return False
    standardised = search.downstream(root, ops.ENTRYWISE)
    return any(user.op in ops.MATMULS for each in standardised for user in each.users)


def _centres_an_argument(value: Value) -> bool:
    """Whether `value` is `w - w.mean()`, for an argument `w`."""
    if value.op != "sub":
        return False
    argument = ops.original(value.inputs[0])
    if argument.op != "input":
        return False
    mean = list(search.chain(value.inputs[1]))
    return argument in mean and any(step.op == "reduce_sum" for step in mean)


def _masked_nans(program: Program) -> Iterator[_Hazard]:
    """Arithmetic on data that may be NaN, which a `where` drops only afterwards."""

    def arithmetic(each: Value) -> Iterator[Value]:
        for user in each.users:
            # A `where` may have replaced the NaNs.
            if user.op == "select_n" or user.op not in hiding.PASSING_ON:
                continue
            if ops.is_float(user.dtype) and user.is_forward:
                yield user

    for test in program.values("is_finite", "eq", "ne"):
        data = singularities.nan_tested(test)
        if data is None:
            continue
        path = program.path(data)
        if not path:
            continue  # Only an argument is taken to arrive with NaNs in it.
        for value in search.reach([data], arithmetic):
            # A sum passes the cotangent on as it is. A product multiplies it by the NaN.
            if value.op not in ("mul", "integer_pow", "square"):
                continue
            selections = hiding.selections(value, hiding.later_values(value), program.ranges)
            if any(test in singularities.tests(each.condition) for each in selections):
                message = f"`where` hides the NaNs of {path}, but not from the gradient"
                remedy = "replace the NaNs before any arithmetic, and mask afterwards"
                yield _Hazard(value, message, remedy)
