"""A step, a decay or a moving average is too small for the stored dtype to register.

Adding less than half a unit in the last place changes nothing. That is a rate below 0.0039 in
bfloat16, 0.00049 in float16 and 6e-8 in float32, for values of about 1. The rule also finds
new parameters that are never returned, as when an NNX model is updated in place under a plain jit.

Left alone: rates that the dtype can follow, float32 master weights, a decay that is part of a
larger step, and updates that carry their rounding error forward, as those of `jg.guard` do.

Bad:

```python
def average(ema, params):
    return ema + 1e-3 * (params.astype(ema.dtype) - ema)

report = jg.check(average, jnp.ones(4, jnp.bfloat16), jnp.ones(4))
```

Good:

```python
def average(ema, params):
    return ema + 1e-3 * (params - ema)

report = jg.check(average, jnp.ones(4), jnp.ones(4))
```
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxguard._core.meta import is_concrete_array
from jaxguard.checks.analyses import intervals, ops, rounding
from jaxguard.checks.analyses.graph import Value
from jaxguard.checks.analyses.intervals import Range
from jaxguard.checks.analyses.ranges import Ranges
from jaxguard.checks.analyses.state import Lineage, Slot
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, Suspicion, rule

_DEEPEST = 6


@dataclasses.dataclass(frozen=True, kw_only=True)
class LostUpdate(Suspicion):
    rate: float
    smallest_rate: float


@rule(RuleKind.LOST_UPDATE)
def find(program: Program) -> Iterator[Suspicion]:
    yield from _dropped(program)
    ranges = Ranges(_given_rates(program) | _counts(program))
    for slot in [*program.state, *program.carries]:
        if not (slot.lineage and slot.is_lasting):
            continue  # What forgets quickly stays about as small as its terms.
        for change, rate, stored in _changes(slot.lineage, program, ranges):
            smallest = ops.epsilon(stored.dtype) / 2
            if 0 < rate < smallest and not _is_exempt(slot, slot.lineage, program):
                path = program.path(slot.old)
                yield LostUpdate(
                    kind=RuleKind.LOST_UPDATE,
                    message=f"{path or slot.old} changes at a rate of {rate:.3g},"
                    f" which {stored.dtype} cannot register",
                    source=change.source,
                    path=path,
                    notes=(f"a change of less than {smallest:.2g} of a value is rounded away",),
                    help="store it in float32, or let jg.guard carry the rounding error forward"
                    if ops.is_half(stored.dtype)
                    else "apply it together with the step, or less often at a larger rate",
                    rate=rate,
                    smallest_rate=smallest,
                )


def _dropped(program: Program) -> Iterator[Suspicion]:
    """New parameters that go nowhere, in a step that returns no other new ones."""
    updated = (slot.old for slot in program.state if slot.lineage and slot.lineage.is_update)
    if not program.differentiates or any(old.shape and ops.is_read(old) for old in updated):
        return
    outputs = {ops.original(output) for output in program.graph.outputs}
    for total in program.graph.values("add", "sub"):
        old, change = ops.original(total.inputs[0]), total.inputs[1]
        if old.op != "input" or total in outputs or any(ops.uses(total)) or total.is_forward:
            continue
        if ops.is_read(old) and any(each.is_backward for each in ops.ancestry(change, 128)):
            yield Suspicion(
                kind=RuleKind.LOST_UPDATE,
                message=f"the new value of {program.path(old)} is computed, but never returned",
                source=total.source,
                path=program.path(old),
                notes=("a change in place does not leave a plain jit",),
                help="return the new parameters, or use `nnx.jit` for a model changed in place",
            )


def _given_rates(program: Program) -> dict[Value, Range]:
    """The scalar arguments whose values are at hand, and that the step does not change."""
    changing = {slot.old for slot in program.state if ops.original(slot.new) is not slot.old}
    return {
        value: intervals.point(float(given))
        for value, given in zip(program.graph.inputs, program.trace.inputs, strict=True)
        if not value.shape and ops.is_float(value.dtype) and value not in changing
        if isinstance(given, float | np.floating)
        or (is_concrete_array(given) and not given.is_deleted())
    }


def _counts(program: Program) -> dict[Value, Range]:
    """A warm-up, `rate * minimum(step / 100, 1)`, is small only as no step is negative."""
    scalars = (x for x in program.graph.inputs if not x.shape and ops.is_integer(x.dtype))
    return {x: Range(0, intervals.of_dtype(x.dtype).high // 2) for x in scalars}


def _is_exempt(slot: Slot, lineage: Lineage, program: Program) -> bool:
    """Whether the value is about as small as its terms, and so registers them."""
    terms = [term for _, term in lineage.additions()]
    if any(step.op == "mul" for step in lineage.steps):
        # Where nothing is stored, a decay that became 1 is `constant_out_of_range`.
        return lineage.weight == 1 and program.path(slot.old) is None
    if own := [term for term in terms if not ops.ancestry(term, 8).isdisjoint(lineage.steps)]:
        # Taking away all that was applied leaves the rounding error: a compensation.
        return any(ops.original(term).op == "sub" for term in own)
    if slot.old.shape and all(program.ranges.constant(term) is not None for term in terms):
        return True  # An epsilon, not an update.
    if slot.old.op == "carry" and program.ranges.constant(slot.old.inputs[0]) == 0:
        return True
    return not (slot.old.shape or ops.is_half(slot.new.dtype))  # A float32 statistic.


def _changes(
    lineage: Lineage, program: Program, ranges: Ranges
) -> Iterator[tuple[Value, float, Value]]:
    """The largest change between one rounding and the next: its sum, its rate, and the result."""
    coarsest, terms = ops.epsilon(lineage.steps[0].dtype), dict(lineage.additions())
    pending: list[tuple[float, Value]] = []
    for earlier, step in itertools.pairwise(reversed(lineage.steps)):
        if step.op == "mul":
            pending.append((_decay(step, step.inputs[step.inputs[0] is earlier], program), step))
        elif term := terms.get(step):
            pending.append((_multiple(term, earlier, ranges) or _rate(term, ranges), step))
        if pending and ops.is_float(step.dtype) and ops.epsilon(step.dtype) >= coarsest:
            rate, change = max(pending, key=lambda each: each[0])
            pending.clear()
            # A factor that the dtype can hold does register, even if it is the last below 1.
            if change.op != "mul" or rounding.collapses(1 - rate, step.dtype):
                yield change, rate, step


def _decay(product: Value, factor: Value, program: Program) -> float:
    number = program.ranges.constant(factor)
    if number == 1 and factor.op == "constant":
        number = rounding.original_number(factor, product, program.signals) or 1
    return 1 if number is None else abs(1 - number)


def _multiple(term: Value, base: Value, ranges: Ranges) -> float | None:
    """The `c` for which `term` is `c * base`, without its sign."""
    factor, base = 1.0, ops.original(base)
    while (term := ops.original(term)) is not base:
        scalars = _scalars(term) if term.op == "mul" else []
        if term.op == "neg":
            term = term.inputs[0]
        elif scalars:
            factor *= ranges[scalars[0]].magnitude
            term = term.inputs[term.inputs[0] is scalars[0]]
        else:
            return None
    return factor if factor <= 1 else None


def _scalars(product: Value) -> list[Value]:
    """Its scalar factors, constants first."""
    scalars = [x for x in product.inputs if ops.size(ops.original(x).shape) == 1]
    return sorted(scalars, key=lambda scalar: scalar.op != "constant")


def _rate(term: Value, ranges: Ranges, depth: int = _DEEPEST) -> float:
    """The outermost small factor of `term`. Those further in may only undo a loss scale."""
    term = ops.original(term)
    if term.op == "constant":
        return min(ranges[term].magnitude, 1)
    if not depth or term.is_backward:
        return 1

    def of(operands: Sequence[Value]) -> Iterator[float]:
        return (_rate(operand, ranges, depth - 1) for operand in operands)

    if term.op == "mul":
        factor = min((ranges[scalar].magnitude for scalar in _scalars(term)), default=1)
        if factor in (1, float("inf")):  # A sign, a clip or an unknown factor.
            return min(of(term.inputs))
        return min(factor, 1)
    if term.op == "div":
        rate, divisor = next(of(term.inputs[:1])), ranges.constant(term.inputs[1])
        return 1 / divisor if rate == 1 and divisor and divisor > 1 else rate
    if term.op in ops.SUMS or term.op in ops.CHOICES or term.op in ("neg", *ops.SHARD_SUMS):
        return max(of(term.inputs[term.op in ops.CHOICES :]))
    return 1
