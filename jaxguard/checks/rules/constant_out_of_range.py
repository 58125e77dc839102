"""An epsilon, a mask fill, a scale or a decay became 0, infinity or 1 in its dtype.

A Python number takes the dtype of the array that it meets. In float16 `1e-8` is 0 and `-1e9` is
`-inf`; in bfloat16 `0.999` is 1.

Left alone: zeros, ones and infinities that were written as such, and limits in a comparison or an
infinite one in `minimum` and `maximum`, where the rounded number does the same job.

A stored average can also get `lost_update`: computing it in a wider dtype mends the constant, but
only storing it in one lets it move.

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

from jaxguard.checks.analyses import intent, ops, rounding
from jaxguard.checks.analyses.graph import Value, reach
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, Suspicion, rule

_HOLDERS = ops.CHOICES | ops.RESHAPES | {ops.CAST, "pad", "mul", "constant"}
_SPECIAL = frozenset({0, 1, math.inf, -math.inf})
_EFFECTS = {
    0: "it guards nothing as an epsilon, and wipes out what it multiplies",
    1: "it decays nothing as a factor, and keeps nothing away from 1 as a limit",
    math.inf: "a fully masked row, or a product with zero, is NaN",
}

_Collapses = Iterator[tuple[float, Value, Value]]
"""The number that was meant, the value that holds it rounded, and the operation to blame."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConstantOutOfRange(Suspicion):
    written: float
    stored: float


@rule(RuleKind.CONSTANT_OUT_OF_RANGE)
def find(program: Program) -> Iterator[Suspicion]:
    for search in (_literals, _casts, _decays):
        for number, holder, operation in search(program):
            stored = rounding.rounded(number, holder.dtype)
            if any(_matters(user, stored) for user, _ in ops.uses(holder)) or not holder.users:
                yield ConstantOutOfRange(
                    kind=RuleKind.CONSTANT_OUT_OF_RANGE,
                    message=f"{number:.10g} becomes {stored:g} in {holder.dtype}",
                    source=operation.source,
                    notes=(_EFFECTS.get(stored, _EFFECTS[math.inf]),),
                    help="compute this in a wider dtype, or use a limit from `jnp.finfo(dtype)`",
                    written=number,
                    stored=stored,
                )


def _matters(user: Value, stored: float) -> bool:
    is_idle_limit = user.op in ("min", "max", "clamp") and math.isinf(stored)
    return user.op not in ops.COMPARISONS and not is_idle_limit


def _literals(program: Program) -> _Collapses:
    """Numbers that JAX rounded while it traced."""
    for constant in program.graph.values("constant"):
        if constant.shape or not constant.users or not ops.is_float(constant.dtype):
            continue
        value, user = float(constant.data), constant.users[0]
        if value in _SPECIAL or value != value:
            number = rounding.original_number(constant, user, program.signals)
            if number is not None and (not user.is_backward or intent.is_in_backward_rule(user)):
                yield number, constant, user


def _casts(program: Program) -> _Collapses:
    """Numbers that the program itself rounds, as it does the fill of a `where`."""
    for cast in program.graph.values(ops.CAST):
        (operand,) = cast.inputs
        narrows = ops.is_half(cast.dtype) or (ops.is_float(cast.dtype) and not operand.shape)
        if narrows and (operand.op in _HOLDERS or not operand.shape) and not cast.is_backward:
            for number in _fills(operand, program):
                if rounding.collapses(number, cast.dtype):
                    yield number, cast, cast


def _fills(value: Value, program: Program) -> Iterator[float]:
    """The constants that stand among the entries of `value`."""

    def parts(whole: Value) -> Sequence[Value]:
        if whole.op in ops.CHOICES:
            return whole.inputs[1:]
        return whole.inputs if whole.op in ops.RESHAPES | {ops.CAST, "pad"} else []

    for part in reach([value], parts, 16):
        if part.op == "constant" or not part.shape:
            low, high, _ = program.ranges[part]
            if low == high:
                yield low
            elif part.op == "constant":  # A table's small entries may vanish; its fill may not.
                yield from (end for end in (low, high) if abs(end) > 2)
        elif part.op == "mul":  # As in `(1 - mask) * -1e9`.
            factors = (program.ranges.constant(x) for x in part.inputs if not ops.original(x).shape)
            yield from (factor for factor in factors if factor and factor <= -1e4)


def _decays(program: Program) -> _Collapses:
    """A library's `decay * old + (1 - decay) * new`, where only the second factor survived."""
    for slot in [*program.state, *program.carries]:
        if not (slot.lineage and ops.is_half(slot.new.dtype)):
            continue
        for total, term in slot.lineage.additions():
            kept, term = total.inputs[total.inputs[0] is term], ops.original(term)
            if total.op != "add" or kept.op != "mul" or term.op != "mul":
                continue
            ones = [
                x for x in kept.inputs if x.op == "constant" and program.ranges.constant(x) == 1
            ]
            rates = [program.ranges.constant(x) for x in term.inputs if x.op == "constant"]
            if ones and rates and rates[0] and rounding.collapses(1 - rates[0], kept.dtype):
                yield float(f"{1 - float(f'{rates[0]:.2g}'):.10g}"), ones[0], kept
