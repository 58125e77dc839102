"""A value becomes infinite or NaN on ordinary inputs.

- The log of a softmax or a sigmoid `p`, of `1 - p`, or of `1 - tanh(x) ** 2` is infinite once the
  model is confident. In float32 a sigmoid is 1 for a logit of 17. Clipping to 0 or to 1 does not
  help, and `1 - 1e-12` rounds to 1.
- A softmax, a log-sum-exp or a softplus that is written with an unshifted `exp` overflows for a
  logit of 89, or of 11 in float16. A mixture's sum of densities underflows.
- The divisor is a constant 0, as in a warm-up of no steps, or positions that start at 0.
- In half precision, a variance that is computed as `mean(x * x) - mean(x) ** 2` can round to a
  negative number. With a floor it stays finite, and the finding is a note.

Where a `where` hides the value but not its derivative, the finding is `unsafe_gradient`.

Left alone:

- Logits that are bounded, as by a clip, a `tanh` or a cosine.
- A floor, an epsilon, or any shift that may be the maximum.
- An `exp` that stands alone, as that of a log-scale does.
- A result that a `where` or a limit removes, or that is only used as logits.
- A parameter that no layer has multiplied.

Bad:

```python
def loss(logits, labels):
    return -jnp.sum(labels * jnp.log(jax.nn.softmax(logits)))

report = jg.check(loss, jnp.ones((8, 10)), jnp.ones((8, 10)))
```

Good:

```python
def loss(logits, labels):
    return -jnp.sum(labels * jax.nn.log_softmax(logits))

report = jg.check(loss, jnp.ones((8, 10)), jnp.ones((8, 10)))
```
"""

import dataclasses
from collections.abc import Iterator

from jaxguard._core.findings import Severity
from jaxguard._ir.counters import increment, literal
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.numerics.overflows import Overflow, does_harm, overflows
from jaxguard.checks._analyses.source.places import place, written_at
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_STABLE_FORMS = {
    "softmax": "use `jax.nn.log_softmax` on the logits",
    "sigmoid": "use `jax.nn.log_sigmoid(x)`, and `jax.nn.log_sigmoid(-x)` for `1 - p`",
    "tanh": "use `2 * (jnp.log(2) - x - jax.nn.softplus(-2 * x))`",
    "ratio": "subtract the maximum first, or use `jax.nn.softmax` or `jax.nn.sigmoid`",
    "logsumexp": "use `jax.nn.logsumexp` or `jnp.logaddexp`",
    "softplus": "use `jax.nn.softplus`",
    "log_cosh": "use `optax.log_cosh`",
}
_LIMITS = frozenset({"min", "max", "clamp", "exp", "tanh", "atan", "logistic", "erf"})
_AVERAGING = ops.COPIES | ops.PICKS | ops.SHARD_SUMS | {"div", "mul", "reduce_sum"}
_SQUARING = ops.COPIES | {"square", "integer_pow", "pow", "mul", "div"}
_FLOORING = ops.COMPARISONS | {"max", "clamp", "abs", "select_n"}
_FROM_POSITIONS = (ops.ENTRYWISE | {"slice"}) - {"select_n"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnsafeValue(Suspicion):
    """`operation` is the primitive that fails: a logarithm, `exp`, `cosh`, `div` or `sub`."""

    operation: str


@rule(RuleKind.UNSAFE_VALUE)
def find(program: Program) -> Iterator[Suspicion]:
    yield from map(_overflow_finding, overflows(program))
    yield from _divisions_by_zero(program)
    yield from _cancelling_variances(program)


def _finding(
    value: Value, message: str, note: str, remedy: str, severity: Severity = Severity.WARNING
) -> UnsafeValue:
    return UnsafeValue(
        kind=RuleKind.UNSAFE_VALUE,
        severity=severity,
        message=message,
        notes=(note,),
        help=remedy,
        operation=value.op,
        **place(value),
    )


def _overflow_finding(overflow: Overflow) -> UnsafeValue:
    value, form, limit = overflow
    if value.op not in ("exp", "cosh"):
        message = f"the log of a {form} is infinite once that saturates"
        note = f"logits of about {limit:.0f} are enough, and nothing keeps these smaller"
        return _finding(value, message, note, _STABLE_FORMS[form])
    note = "the true result is moderate, but this one is then infinite or NaN"
    if limit > 0:
        message = f"`{value.op}` is not shifted, and overflows {value.dtype} above {limit:.0f}"
        if form in ("ratio", "logsumexp"):
            note += ", as it is when all the terms underflow"
    else:
        message = f"`exp` is not shifted, and its whole sum is 0 in {value.dtype} below {limit:.0f}"
    return _finding(value, message, note, _STABLE_FORMS[form])


def _divisions_by_zero(program: Program) -> Iterator[UnsafeValue]:
    for quotient in program.graph.values("div"):
        divisor = quotient.inputs[1]
        if not _is_surely_zero(divisor, program) or quotient.is_backward:
            continue
        if not ops.is_float(quotient.dtype) or _is_provided_for(quotient, program):
            continue
        if does_harm(quotient, program):
            is_constant = program.ranges[divisor].high == 0
            what = "a constant 0" if is_constant else "positions that start at 0"
            note = "that gives NaN for 0 / 0, and infinity otherwise"
            remedy = "keep the divisor from 0, as in `max(n, 1)`, or treat that case apart"
            yield _finding(quotient, f"this divides by {what}", note, remedy)


def _is_surely_zero(divisor: Value, program: Program) -> bool:
    """Whether `divisor` is zero, or has a zero at one position, whatever the data."""
    if divisor.op == "constant" and not divisor.shape:  # Nearly all are, and need no solver.
        return not divisor.data
    # Asking for the range of each divisor would be slow, and nearly all lead back to data at once.
    if not _may_be_positions(divisor):
        return False
    bounds = program.ranges[divisor]
    return bounds.is_proven and bounds.low == 0


def _may_be_positions(value: Value) -> bool:
    """Whether `value` leads back to a constant, an `arange` or the counter of a loop."""
    while value.op in _FROM_POSITIONS:
        first, last = value.inputs[0], value.inputs[-1]
        value = last if first.op == "constant" else first
    if value.op == "carry":
        return bool(increment(value))
    return value.op in ("constant", "iota")


def _is_provided_for(quotient: Value, program: Program) -> bool:
    """Whether the author of a division by zero has thought of the zero, or wants the infinity."""
    numerator, divisor = quotient.inputs
    if any(not scope.is_loop and scope.condition for scope in quotient.scope.chain):
        return True  # It lies in a branch of a `cond`, which may be skipped.
    if literal(numerator) and ops.is_literal(divisor):
        return True  # `1 / 0` spells infinity.

    for later in search.reach([quotient], _entrywise_users):
        if later.op == "select_n" or any(map(_replaces_entries, later.users)):
            return True  # As in `(x / arange(n)).at[0].set(0)`.
        # A limit makes a number of infinity, but passes on the NaN of 0 / 0.
        if _limits_infinity(later) and not _starts_at_zero(numerator, program):
            return True
    return False


def _entrywise_users(value: Value) -> Iterator[Value]:
    """The next steps of the formula that `value` is a part of."""
    for user in value.users:
        if user.op not in ops.ENTRYWISE:
            continue
        if user.op == "sub" and search.is_maximum(user.inputs[1]):
            continue  # A softmax makes NaN of an infinity.
        # A rate that is spread over the parameters has left the formula that it belongs to.
        if value.shape or ops.is_scalar(user):
            yield user


def _limits_infinity(value: Value) -> bool:
    """Whether `value` is a limit, as `minimum(x, 1)` is, or something is divided by it."""
    if value.op in _LIMITS:
        return True
    return any(user.op == "div" and user.inputs[1] is value for user in value.users)


def _replaces_entries(user: Value) -> bool:
    return user.op in ops.PICKS or user.op in ("scatter", "dynamic_update_slice", "select_n")


def _starts_at_zero(numerator: Value, program: Program) -> bool:
    """Whether `numerator` is a count of steps, or a multiple of one, with nothing added."""
    if program.ranges[numerator].low > 0:
        return False
    steps = list(search.chain(numerator))
    for step in steps:
        if step.op in ("add", "sub") and any(map(literal, step.inputs)):
            return False  # As in `(count + 1) / warm_up`.
    origin = steps[-1]
    if origin.op in ("input", "carry"):
        return ops.is_integer(origin.dtype) or not origin.shape
    return origin.op in ("iota", "constant")


def _cancelling_variances(program: Program) -> Iterator[UnsafeValue]:
    for difference in program.graph.values("sub"):
        mean_of_squares, square_of_mean = difference.inputs
        if mean_of_squares.op not in _AVERAGING or square_of_mean.op not in _SQUARING:
            continue  # A quick test, which most differences fail.
        dtype = _cancels_in(difference)
        if dtype is None or difference.is_backward:
            continue
        if does_harm(difference, program):
            yield _variance_finding(difference, dtype)


def _variance_finding(variance: Value, dtype: object) -> UnsafeValue:
    message = f"a variance is the difference of two large means in {dtype}"
    remedy = "subtract the mean before squaring, or compute this in float32"
    users = list(search.uses(variance))
    if users and all(map(_is_part_of_a_floor, users)):
        note = "its floor keeps it finite, but few digits are left where the mean is large"
        return _finding(variance, message, note, remedy, Severity.NOTE)

    note = "rounding makes it negative where the mean is large beside the spread"
    for later in search.downstream(variance, ops.ENTRYWISE):
        if later.op in ("sqrt", "rsqrt", "log", "pow"):
            note += f", and then `{later.op}` at {later.source or written_at(later)} gives NaN"
            break
    return _finding(variance, message, note, remedy)


def _is_part_of_a_floor(user: Value) -> bool:
    """Whether `user` is a step of `maximum(x, 0)`, `where(x > 0, x, 0)` or their derivatives."""
    return user.op in _FLOORING or user.is_backward


def _cancels_in(difference: Value) -> object | None:
    """If `difference` is `mean(x * x) - mean(x) ** 2`, the half dtype in which it is rounded."""
    of_squares, of_mean = map(_averaged, difference.inputs)
    entries, mean = ops.squared(of_squares[-1]), ops.squared(of_mean[-1])
    if entries is None or mean is None:
        return None
    of_entries = _averaged(mean)
    is_mean = any(step.op == "reduce_sum" for step in of_entries)
    if not is_mean or ops.original(entries) not in of_entries:
        return None  # The two means are not of the same `x`.
    # Data that is stored in half precision and widened first loses nothing here.
    rounded = [difference, *of_squares, *of_mean]
    return next((step.dtype for step in rounded if ops.is_half(step.dtype)), None)


def _averaged(value: Value) -> list[Value]:
    """`value`, and back from it through sums, casts and factors, as far as a square."""
    steps = [value]
    while value.op in _AVERAGING and not ops.squared(value):
        if value.op == "mul" and ops.is_scalar(value.inputs[0]):
            value = value.inputs[1]  # As in `(1 / n) * total`.
        else:
            value = value.inputs[0]
        steps.append(value)
    return steps
