"""An epsilon, a mask fill, a scale or a decay became 0, infinity or 1 in its dtype.

A Python number takes the dtype of the array that it meets. In float16 `1e-8` is 0 and `-1e9` is
`-inf`; in bfloat16 `0.999` is 1. Rounding to 1 leaves no trace in the program, so such a number is
found only if it is a literal in the expression, or the decay of a moving average.

A stored average can get `lost_update` as well. Computing the average in a wider dtype mends the
constant, but the average moves only if it is also stored in that dtype.

Left alone:

- Zeros, ones and infinities that were written as such.
- A limit in a comparison, and a limit of `minimum` or `maximum` that becomes infinite. There the
  rounded number does the same job.

Bad:

```python
def normalise(x):
    return x / (jnp.abs(x).max() + 1e-8)

report = jg.check(normalise, jnp.ones(4, jnp.float16))
```

Good:

```python
def normalise(x):
    return x / (jnp.abs(x).max() + 1e-4)

report = jg.check(normalise, jnp.ones(4, jnp.float16))
```
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxguard._ir.counters import literal
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source import intent, rounding
from jaxguard.checks._analyses.source.places import place
from jaxguard.checks._program import Program, is_judged
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_MOVING_FILLS = ops.RESHAPES | {ops.CAST, "pad"}
_HOLDERS = _MOVING_FILLS | ops.CHOICES | {"mul", "constant"}
_SPECIAL = frozenset({0, 1, math.inf, -math.inf})
_LEAST_MASK_FILL = 1e4
_EFFECTS = {
    0: "it guards nothing as an epsilon, and wipes out what it multiplies",
    1: "it decays nothing as a factor, and keeps nothing away from 1 as a limit",
    math.inf: "a fully masked row, or a product with zero, is NaN",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConstantOutOfRange(Suspicion):
    written: float
    stored: float


class _Collapse(NamedTuple):
    """The number that was meant, the value that holds it rounded, and the operation to blame."""

    number: float
    holder: Value
    operation: Value


@rule(RuleKind.CONSTANT_OUT_OF_RANGE)
def find(program: Program) -> Iterator[Suspicion]:
    for number, holder, operation in (*_literals(program), *_casts(program), *_decays(program)):
        stored = rounding.rounded(number, holder.dtype)
        users = list(search.uses(holder))
        if users and not any(_matters(user, stored) for user in users):
            continue
        yield ConstantOutOfRange(
            kind=RuleKind.CONSTANT_OUT_OF_RANGE,
            message=f"{number:.10g} becomes {stored:g} in {holder.dtype}",
            notes=(_EFFECTS.get(stored, _EFFECTS[math.inf]),),
            help="compute this in a wider dtype, or use a limit from `jnp.finfo(dtype)`",
            written=number,
            stored=stored,
            **place(operation),
        )


def _matters(user: Value, stored: float) -> bool:
    """Whether `user` works differently with the number that is stored."""
    if user.op in ("min", "max", "clamp"):
        # A limit beyond the dtype's range had nothing to cut off anyway.
        return not math.isinf(stored)
    return user.op not in ops.COMPARISONS


def _literals(program: Program) -> Iterator[_Collapse]:
    """Numbers that JAX rounded while it traced."""
    for constant in program.graph.values("constant"):
        if constant.shape or not constant.users or not ops.is_float(constant.dtype):
            continue
        value, user = float(constant.data), constant.users[0]
        if value not in _SPECIAL and not math.isnan(value):
            continue
        # Nearly every 0 and 1 was written as such. The quick test spares reading its traceback.
        if not rounding.may_be_rounded(constant, user, program.signals):
            continue
        if not is_judged(user):
            continue
        number = rounding.original_number(constant, user, program.signals)
        if number is None:
            continue
        # A derivative repeats the constants of its function, unless someone wrote its rule.
        if not user.is_backward or intent.is_in_backward_rule(user):
            yield _Collapse(number, constant, user)


def _casts(program: Program) -> Iterator[_Collapse]:
    """Numbers that the program itself rounds, as it does the fill of a `where`."""
    for cast in program.values(ops.CAST):
        if not _may_round_a_constant(cast) or cast.is_backward:
            continue
        for number in _fills(cast.inputs[0], program):
            if rounding.collapses(number, cast.dtype):
                yield _Collapse(number, cast, cast)


def _may_round_a_constant(cast: Value) -> bool:
    (operand,) = cast.inputs
    if operand.shape:
        # As in `where(keep, 0, -1e9).astype(float16)`.
        return operand.op in _HOLDERS and ops.is_half(cast.dtype)
    return ops.is_float(cast.dtype) and cast.dtype != operand.dtype


def _fills(value: Value, program: Program) -> Iterator[float]:
    """The constants that stand among the entries of `value`."""

    def parts(whole: Value) -> Sequence[Value]:
        if whole.op in ops.CHOICES:
            return whole.inputs[1:]
        return whole.inputs if whole.op in _MOVING_FILLS else ()

    for part in search.reach([value], parts):
        if part.op == "constant" or not part.shape:
            low, high, _ = program.ranges[part]
            if low == high:
                yield low
            elif part.op == "constant":  # A table's small entries may vanish; its fill may not.
                yield from (end for end in (low, high) if abs(end) > 2)
        elif part.op == "mul":  # As in `(1 - mask) * -1e9`.
            for factor in filter(ops.is_scalar, part.inputs):
                number = program.ranges.constant(factor)
                if number is not None and number <= -_LEAST_MASK_FILL:
                    yield number


def _decays(program: Program) -> Iterator[_Collapse]:
    """The decays of half-precision moving averages that were rounded to 1."""
    for slot in [*program.state, *program.carries]:
        if not slot.lineage or not ops.is_half(slot.new.dtype):
            continue
        for total, term in slot.lineage.additions():
            if collapse := _collapsed_decay(total, term):
                yield collapse


def _collapsed_decay(total: Value, term: Value) -> _Collapse | None:
    """The `decay` of `decay * old + (1 - decay) * new`, if that was traced as `1 * old + ...`."""
    if total.op != "add":
        return None
    kept, added = ops.other_operand(total, term), ops.original(term)
    if kept.op != "mul" or added.op != "mul":
        return None
    one = next((factor for factor in kept.inputs if literal(factor) == 1), None)
    # The decay may be a variable, which the source does not show. Its complement survives.
    rate = next(filter(None, map(literal, added.inputs)), None)
    if one is None or rate is None:
        return None
    if not rounding.collapses(1 - rate, kept.dtype):
        return None
    # The rate was rounded too, and has about two digits left.
    decay = round(1 - float(f"{rate:.2g}"), 10)
    return _Collapse(decay, one, kept)
