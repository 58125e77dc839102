"""A value becomes infinite or NaN on ordinary inputs.

- The log of a softmax or a sigmoid, of one minus it, or of `1 - tanh(x) ** 2` is infinite once the
  model is confident. In float32 a sigmoid is 1 for a logit of 17. A clip to 0 or to 1 does not
  help, and `1 - 1e-12` is 1.
- A softmax, a log-sum-exp or a softplus that is written with an unshifted `exp` overflows for a
  logit of 89, or of 11 in float16. A mixture's sum of densities underflows.
- A division is by a constant 0, as in a warm-up of no steps, or by positions that start at 0.
- A variance as `mean(x * x) - mean(x) ** 2` in half precision is rounded to a negative number.

Left alone: logits that are bounded, as by a clip, a `tanh` or a cosine; a floor or an epsilon; any
shift that may be the maximum; a lone `exp`, as of a scale; a result that a `where` or a limit takes
out, or that is only used as logits; and a parameter that no layer has multiplied. Where a `where`
hides the value and not its derivative, the finding is `unsafe_gradient`. A variance with a floor
stays finite, and is a note.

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
}
_LIMITS = frozenset({"min", "max", "clamp", "exp", "tanh", "atan", "logistic", "erf"})
_AVERAGING = ops.COPIES | ops.PICKS | ops.SHARD_SUMS | {"div", "mul", "reduce_sum"}
_SQUARING = ops.COPIES | {"square", "integer_pow", "pow", "mul", "div"}
_FROM_POSITIONS = (ops.ENTRYWISE | {"slice"}) - {"select_n"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnsafeValue(Suspicion):
    """`operation` is the primitive that fails: a logarithm, `"exp"`, `"div"` or `"sub"`."""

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
    if value.op != "exp":
        message = f"the log of a {form} is infinite once that saturates"
        note = f"logits of about {limit:.0f} are enough, and nothing keeps these smaller"
    elif limit > 0:
        message = f"`exp` is not shifted, and overflows {value.dtype} above {limit:.0f}"
        note = "the true result is moderate, but this one is then infinite or NaN"
        if form != "softplus":
            note += ", as it is when all the terms underflow"
    else:
        message = f"`exp` is not shifted, and its whole sum is 0 in {value.dtype} below {limit:.0f}"
        note = "the true result is moderate, but this one is then infinite or NaN"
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
    """Whether it is zero, or has a zero at one position, whatever the data."""
    if divisor.op == "constant" and not divisor.shape:  # Nearly all are, and need no solver.
        return not divisor.data
    # Asking for the range of each divisor would be slow, and nearly all lead back to data at once.
    origin = divisor
    while origin.op in _FROM_POSITIONS:
        first, last = origin.inputs[0], origin.inputs[-1]
        origin = last if first.op == "constant" else first
    if origin.op not in ("constant", "iota") and not (origin.op == "carry" and increment(origin)):
        return False
    bounds = program.ranges[divisor]
    return bounds.is_proven and bounds.low == 0


def _is_provided_for(quotient: Value, program: Program) -> bool:
    """Whether its author has thought of the zero, or wants the infinity."""
    if any(not scope.is_loop and scope.condition for scope in quotient.scope.chain):
        return True
    if literal(quotient.inputs[0]) and ops.is_literal(quotient.inputs[1]):
        return True  # It spells infinity.

    def same_entries(value: Value) -> Iterator[Value]:
        # A rate that is spread over the parameters has left the formula that it belongs to.
        for user in value.users:
            if user.op == "sub" and search.is_maximum(user.inputs[1]):
                continue  # A softmax makes NaN of it.
            if user.op in ops.ENTRYWISE and (value.shape or ops.is_scalar(user)):
                yield user

    for later in search.reach([quotient], same_entries):
        if later.op == "select_n" or any(map(_replaces_entries, later.users)):
            return True
        # A limit makes a number of infinity. It passes a NaN on.
        is_reciprocal = any(x.op == "div" and x.inputs[1] is later for x in later.users)
        if (later.op in _LIMITS or is_reciprocal) and not _starts_at_zero(
            quotient.inputs[0], program
        ):
            return True
    return False


def _replaces_entries(user: Value) -> bool:
    return user.op in ops.PICKS or user.op in ("scatter", "dynamic_update_slice", "select_n")


def _starts_at_zero(numerator: Value, program: Program) -> bool:
    """Whether it is a count of steps, or a multiple of one, with nothing added."""
    if program.ranges[numerator].low > 0:
        return False
    steps = list(search.chain(numerator))
    for step in steps:
        if step.op in ("add", "sub") and any(map(literal, step.inputs)):
            return False
    origin = steps[-1]
    if origin.op in ("input", "carry"):
        return ops.is_integer(origin.dtype) or not origin.shape
    return origin.op in ("iota", "constant")


def _cancelling_variances(program: Program) -> Iterator[UnsafeValue]:
    for difference in program.graph.values("sub"):
        of_squares, of_mean = difference.inputs
        if of_squares.op not in _AVERAGING or of_mean.op not in _SQUARING:
            continue
        dtype = _cancels_in(difference)
        if dtype is None or difference.is_backward or not does_harm(difference, program):
            continue
        message = f"a variance is the difference of two large means in {dtype}"
        remedy = "subtract the mean before squaring, or compute this in float32"
        users = list(search.uses(difference))
        if all(user.op in ("max", "clamp", "abs") or _is_test(user) for user in users) and users:
            note = "its floor keeps it finite, but few digits are left where the mean is large"
            yield _finding(difference, message, note, remedy, Severity.NOTE)
            continue
        roots = search.downstream(difference, ops.ENTRYWISE)
        root = next((each for each in roots if each.op in ("sqrt", "rsqrt", "log", "pow")), None)
        note = "rounding makes it negative where the mean is large beside the spread"
        if root:
            note += f", and then `{root.op}` at {root.source or written_at(root)} gives NaN"
        yield _finding(difference, message, note, remedy)


def _is_test(user: Value) -> bool:
    return user.op in ops.COMPARISONS or user.op == "select_n" or user.is_backward


def _cancels_in(difference: Value) -> object | None:
    """The half dtype in which `mean(x * x) - mean(x) ** 2` is rounded, if it is that."""
    of_squares, of_mean = map(_averaged, difference.inputs)
    entries, mean = ops.squared(of_squares[-1]), ops.squared(of_mean[-1])
    if entries is None or mean is None:
        return None
    of_entries = _averaged(mean)
    is_mean = any(step.op == "reduce_sum" for step in of_entries)
    if not is_mean or ops.original(entries) not in of_entries:
        return None
    # Data that is stored in half precision and widened first loses nothing here.
    rounded = [difference, *of_squares, *of_mean]
    return next((step.dtype for step in rounded if ops.is_half(step.dtype)), None)


def _averaged(value: Value) -> list[Value]:
    """`value`, and back from it through sums, casts and factors, as far as a square."""
    steps = [value]
    while value.op in _AVERAGING and not ops.squared(value):
        is_second = value.op == "mul" and ops.is_scalar(value.inputs[0])
        value = value.inputs[1] if is_second else value.inputs[0]
        steps.append(value)
    return steps
