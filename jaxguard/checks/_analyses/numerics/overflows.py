"""Logarithms and exponentials that leave their dtype's range for logits of an ordinary size."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxguard._ir.counters import literal
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.numerics import logits
from jaxguard.checks._analyses.source import intent
from jaxguard.checks._program import Program

_LOGS = ("log", "log2", "log1p")
_MOVES = ops.COPIES | ops.PICKS
_TOTALS = ops.SHARD_SUMS | {"reduce_sum", "cumsum", "scatter-add"}
_KEEPING_INFINITY = _MOVES | _TOTALS | ops.JOINS | {"add", "sub", "mul", "dot_general", "select_n"}
_LIMITS = frozenset({"max", "min", "clamp", "reduce_max", "exp"})
"""They make a finite number of minus infinity."""


class Overflow(NamedTuple):
    """An operation that fails.

    Attributes:
        value: The logarithm or the exponential.
        form: What it is a part of, as a key of the rule's remedies.
        limit: The size of logit at which it fails.
    """

    value: Value
    form: str
    limit: float


class _Probability(NamedTuple):
    """The result of a function that saturates at 0 or 1.

    Attributes:
        function: `"sigmoid"`, `"softmax"` or `"tanh"`.
        limit: The `logit` at which it saturates, with its sign.
    """

    value: Value
    function: str
    logit: Value
    limit: float


def overflows(program: Program) -> Iterator[Overflow]:
    """The exponentials that overflow and the logarithms of zero, each cause once."""
    exponentials = list(_unshifted_exponentials(program))
    yield from exponentials
    unshifted = {overflow.value for overflow in exponentials}
    # `log(p)` and `log(1 - p)` are one mistake, and the second fails far sooner.
    soonest: dict[Value, Overflow] = {}
    for log in program.values(*_LOGS):
        probability = _saturating(log)
        if probability is None or not _is_written(log):
            continue
        if ops.original(probability.value.inputs[0]) in unshifted:
            continue  # A stable form of the whole mends both.
        if _can_saturate(probability, program) and does_harm(log, program, _LIMITS):
            first = Overflow(log, probability.function, math.inf)
            first = soonest.get(probability.value, first)
            limit = min(first.limit, abs(probability.limit))
            soonest[probability.value] = first._replace(limit=limit)
    yield from soonest.values()
    yield from _log_coshes(program)


def _log_coshes(program: Program) -> Iterator[Overflow]:
    """`log(cosh(x))` is about `abs(x)`, but `cosh` grows as `exp` does."""
    for log in program.values("log"):
        cosh = ops.original(log.inputs[0])
        if cosh.op != "cosh" or not _is_written(log):
            continue
        (error,), limit = cosh.inputs, math.log(jnp.finfo(cosh.dtype).max)
        can_grow = program.ranges[error].magnitude > limit and logits.is_free(error, program)
        if can_grow and does_harm(log, program):
            yield Overflow(cosh, "log_cosh", limit)


def does_harm(value: Value, program: Program, limits: frozenset[str] = frozenset()) -> bool:
    """Whether an infinity or a NaN in `value` reaches a result, a layer or the loss.

    It does not if a `cond` or a `where` tests for it. For a value that fails as minus infinity,
    `limits` are the operations that make that finite again.
    """
    if not value.is_live and intent.call_site(value) not in program.differentiated_sites:
        return False
    # A mask of integers or flags may decide where the value counts, but not whether it is finite.
    related = {part for part in search.expression(value) if ops.is_float(part.dtype)}

    def is_test(condition: Value | None) -> bool:
        return condition is not None and not related.isdisjoint(search.expression(condition))

    if any(is_test(scope.condition) for scope in value.scope.chain if not scope.is_loop):
        return False

    def spreads_to(user: Value) -> bool:
        if user.is_backward or not ops.is_float(user.dtype) or user.op in limits:
            return False
        if user.op == "select_n":
            return not is_test(user.inputs[0])
        # As a logit, minus infinity is only a class that is ruled out.
        return not (limits and search.is_shifted_by_maximum(user))

    outputs = set(program.graph.outputs)
    for later in search.reach([value], lambda each: filter(spreads_to, each.users)):
        if later in outputs or later.op in ops.MATMULS:
            return True
        if later.is_forward and not later.users:
            return True  # It is the loss, which `jax.grad` drops.
    return False


def _is_written(value: Value) -> bool:
    """Whether the user wrote it. JAX answers for its own functions, and for derivatives."""
    return value.scope.library is None and not value.is_backward


def _saturating(log: Value) -> _Probability | None:
    """The probability that `log` takes, or takes the complement of, with no floor between."""
    if log.op == "log1p":  # As in `log1p(-p)`.
        operand = _picked(log.inputs[0])
        return _complement(operand.inputs[0]) if operand.op == "neg" else None
    operand = _unclipped(log.inputs[0], end=0)
    parts = [operand]
    if operand.op == "div":  # A ratio of probabilities.
        parts += map(_picked, operand.inputs)
    elif operand.op == "select_n" and _is_chosen_by_labels(operand):
        parts += map(_picked, operand.inputs[1:])
    return next(filter(None, (_vanishing(part, log) for part in parts)), None)


def _is_chosen_by_labels(select: Value) -> bool:
    """As in `where(labels, p, 1 - p)`. A choice that looks at the probability may be a floor."""
    tested = set(search.expression(select.inputs[0]))
    return not any(part.op in ("logistic", "exp") or part.op in ops.MATMULS for part in tested)


def _vanishing(operand: Value, log: Value) -> _Probability | None:
    """The probability whose saturation makes `operand` zero."""
    if operand.op == "sub" and literal(operand.inputs[0]) == 1:
        return _complement(operand.inputs[1])
    if operand.op == "one_minus_square":
        return _tanh(_picked(operand.inputs[0]), operand)
    return _probability(operand, math.log(_finfo(operand, log).tiny))


def _complement(value: Value) -> _Probability | None:
    """The probability that makes `1 - value` zero. It rounds to 1 far sooner than to 0."""
    inner = _unclipped(value, end=1)
    if root := ops.squared(inner):
        return _tanh(_picked(root), value)
    return _probability(inner, -math.log(_finfo(inner, value).eps / 2))


def _tanh(value: Value, user: Value) -> _Probability | None:
    if value.op != "tanh":
        return None
    # For a large `x`, `1 - tanh(x)` is about `2 * exp(-2 * x)`, and is lost below `eps / 2`.
    limit = -math.log(_finfo(value, user).eps / 4) / 2
    return _Probability(value, "tanh", value.inputs[0], limit)


def _probability(value: Value, limit: float) -> _Probability | None:
    """`value` as a sigmoid or a softmax that saturates at `limit`, however it is spelt."""
    if value.op == "logistic":
        return _Probability(value, "sigmoid", value.inputs[0], limit)
    if value.op != "div":
        return None
    numerator, total = map(ops.original, value.inputs)
    if literal(numerator) == 1 and total.op == "add":  # As in `1 / (1 + exp(-x))`.
        for one, power in (total.inputs, total.inputs[::-1]):
            if literal(one) == 1 and power.op == "exp":
                return _Probability(value, "sigmoid", power.inputs[0], -limit)
    if numerator.op != "exp" or total.op != "reduce_sum":
        return None
    if _picked(total.inputs[0]) is not numerator:
        return None
    logit = numerator.inputs[0]
    if search.is_shifted_by_maximum(logit):
        logit = logit.inputs[0]
    return _Probability(value, "softmax", logit, limit)


def _picked(value: Value) -> Value:
    """The array of which `value` holds some entries, also by a one-hot sum or a `where`."""
    while True:
        if value.op in _MOVES:
            value = value.inputs[0]
        elif value.op == "select_n" and (case := _unmasked(value)):
            value = case
        elif factor := _one_hot_factor(value):
            value = factor
        elif value.op == "add" and literal(value.inputs[1]) == 0:  # An epsilon that is set to 0.
            value = value.inputs[0]
        else:
            return value


def _unclipped(value: Value, end: float) -> Value:
    """What `value` is picked from, through limits that let it reach `end`, as `clip(p, 0, 1)`."""
    while True:
        value = _picked(value)
        if value.op not in ("min", "max"):
            return value
        inner, limit = sorted(value.inputs, key=ops.is_literal)
        bound = literal(limit)
        if bound is None:
            return value
        # `1 - 1e-12` is 1 in float32.
        rounded = float(np.asarray(bound).astype(value.dtype))
        keeps_away = rounded > end if value.op == "max" else rounded < end
        if keeps_away:
            return value
        value = inner


def _unmasked(select: Value) -> Value | None:
    """The one case that is no literal, unless the condition looks at it and so makes it safe."""
    cases = ops.variable_cases(select)
    if len(cases) != 1 or ops.original(cases[0]) in set(search.expression(select.inputs[0])):
        return None
    return cases[0]


def _one_hot_factor(total: Value) -> Value | None:
    """The `p` of `sum(p * one_hot(labels))`."""
    if total.op != "reduce_sum" or total.inputs[0].op != "mul":
        return None
    product = total.inputs[0]
    for factor in product.inputs:
        if ops.original(factor).op == "eq":
            return ops.other_operand(product, factor)
    return None


def _finfo(*values: Value) -> jnp.finfo:
    """The limits of the coarsest of their dtypes: a cast cannot bring back what was rounded."""
    floats = [value.dtype for value in values if ops.is_float(value.dtype)]
    return jnp.finfo(max(floats, key=ops.epsilon, default=jnp.float32))


def _can_saturate(probability: _Probability, program: Program) -> bool:
    _, function, logit, limit = probability
    low, high, _ = bounds = program.ranges[logit]
    if function == "softmax":  # It sees only how far its logits lie apart.
        reach = high - low
    elif function == "tanh":
        reach = bounds.magnitude
    else:
        reach = high if limit > 0 else -low
    if reach <= abs(limit):
        return False
    return logits.is_free(logit, program) or logits.is_log_density(logit, program)


def _unshifted_exponentials(program: Program) -> Iterator[Overflow]:
    ends = set()
    for power in program.values("exp"):
        if search.is_shifted_by_maximum(power.inputs[0]):
            continue  # Nearly all are a softmax's, so this test comes first.
        if not ops.is_float(power.dtype) or not _is_written(power):
            continue
        for end, form in _cancellations(power):
            limit = _limit_passed(power, end, form, program)
            if limit and end not in ends and does_harm(end, program):
                ends.add(end)
                yield Overflow(power, form, limit)
                break


def _limit_passed(power: Value, end: Value, form: str, program: Program) -> float | None:
    """The exponent at which `power` overflows, or its whole sum underflows, if it gets there.

    `end` is the logarithm of that sum, or the quotient by it.
    """
    exponent, limits = power.inputs[0], jnp.finfo(power.dtype)
    overflow, underflow = math.log(limits.max), math.log(limits.tiny)
    low, high, _ = program.ranges[exponent]
    can_grow = high > overflow and not logits.may_be_shifted(exponent)
    if can_grow and logits.is_free(exponent, program):
        return overflow
    if logits.largest_cosine(exponent) > overflow:  # Training takes the cosine of a pair to 1.
        return overflow
    # An underflow does no harm if a 1 or an epsilon keeps the sum from zero.
    has_floor = program.ranges[end.inputs[-1]].low >= limits.tiny
    if form == "softplus" or has_floor or low > underflow:
        return None
    return underflow if logits.is_log_density(exponent, program) else None


def _cancellations(power: Value) -> Iterator[tuple[Value, str]]:
    """Each logarithm or quotient that brings a sum with `power` in it back to a moderate size.

    A lone exponential, as of a scale or a rate, is infinite only where its true value is huge.
    """
    later = dict.fromkeys(search.reach([power], _growing_users))
    for value in later:
        for user in value.users:
            is_log_or_divisor = user.op in (*_LOGS, "div") and user.inputs[-1] is value
            if not is_log_or_divisor or not _is_written(user):
                continue
            if form := _form(user, later):
                yield user, form


def _form(end: Value, later: dict[Value, None]) -> str | None:
    """Which function a logarithm of exponentials, or a quotient by them, spells out."""
    is_total, has_one = _sums(end.inputs[-1], later)
    if end.op == "div":  # As in `exp(x) / exp(x).sum()` and `exp(x) / (1 + exp(x))`.
        is_ratio = (is_total or has_one) and _has_exponential(end.inputs[0])
        return "ratio" if is_ratio else None
    if has_one or end.op == "log1p":
        return "softplus"
    return "logsumexp" if is_total else None


def _growing_users(value: Value) -> Iterator[Value]:
    for user in value.users:
        if not user.is_backward and ops.is_float(user.dtype) and _keeps_infinity(user):
            yield user


def _keeps_infinity(user: Value) -> bool:
    if user.op == "div":
        return ops.is_literal(user.inputs[1])  # A mean.
    if user.op == "dot_general":
        return _sums_weights(user)
    if user.op == "select_n":
        return _unmasked(user) is not None
    return user.op in _KEEPING_INFINITY


def _sums_weights(product: Value) -> bool:
    """Whether a matmul takes the exponential itself, and is not some later layer."""
    return any(_picked(operand).op == "exp" for operand in product.inputs)


def _sums(value: Value, later: dict[Value, None]) -> tuple[bool, bool]:
    """Whether exponentials are added up on the way to `value`, and whether a 1 is added to them."""
    is_total = has_one = False
    for step in search.reach([value], lambda each: [x for x in each.inputs if x in later]):
        if step.op in _TOTALS or step.op == "dot_general":
            is_total = True
        elif step.op == "add":
            if not is_total:  # As in `exp(a) + exp(b)`.
                is_total = all(_picked(term).op == "exp" for term in step.inputs)
            has_one |= 1 in map(literal, step.inputs)
    return is_total, has_one


def _has_exponential(numerator: Value) -> bool:
    through = _KEEPING_INFINITY - {"dot_general"} | {"merge"}  # `jnp.diag` branches by platform.
    for part in search.upstream(numerator, through):
        if part.op == "exp" or (part.op == "dot_general" and _sums_weights(part)):
            return True
    return False
