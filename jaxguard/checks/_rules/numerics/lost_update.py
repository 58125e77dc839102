"""A step, a decay or a moving average is too small for the stored dtype to register.

Adding less than half a unit in the last place changes nothing. For values of about 1, that is a
rate below 0.0039 in bfloat16, 0.00049 in float16 and 6e-8 in float32.

The rule also finds new parameters that are never returned, as when an NNX model is updated in place
under a plain jit.

Left alone:

- Rates that the dtype can follow, and float32 master weights.
- A decay that is part of a larger step.
- Updates that carry their rounding error forward, as those of `jg.guard` do.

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
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxguard._core.meta import is_concrete_array
from jaxguard._ir.nodes import Operation, Value
from jaxguard._ir.solver import Forward
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.numerics import intervals
from jaxguard.checks._analyses.numerics.intervals import Range
from jaxguard.checks._analyses.numerics.ranges import Ranges
from jaxguard.checks._analyses.source import rounding
from jaxguard.checks._analyses.source.places import place
from jaxguard.checks._analyses.steps.lineage import Lineage, Slot
from jaxguard.checks._analyses.steps.training import unreturned_parameters
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_SUMS_AND_COPIES = ops.SUMS | ops.SHARD_SUMS | ops.COPIES | {"neg"}
_LINEAR = _SUMS_AND_COPIES | {"mul"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LostUpdate(Suspicion):
    rate: float
    smallest_rate: float


class _LargestChange(NamedTuple):
    """The largest change between one rounding and the next, and the value that is rounded."""

    step: Value
    rate: float
    stored: Value


@rule(RuleKind.LOST_UPDATE)
def find(program: Program) -> Iterator[Suspicion]:
    yield from _unreturned(program)
    rates = _Rates(Ranges(_given_rates(program) | _step_counts(program)))
    for slot in [*program.state, *program.carries]:
        if slot.lineage is None or not slot.is_lasting:
            continue  # A value that forgets quickly stays about as small as its terms.
        for change in _changes(slot.lineage, program, rates):
            # Rounding to the nearest float drops less than half of the gap to the next one.
            smallest = ops.epsilon(change.stored.dtype) / 2
            if not 0 < change.rate < smallest:
                continue
            if _is_harmless(slot, slot.lineage, program) or _has_master(change, program):
                continue
            yield _finding(slot, change, smallest, program)


def _finding(slot: Slot, change: _LargestChange, smallest: float, program: Program) -> LostUpdate:
    path, dtype = program.path(slot.old), change.stored.dtype
    if ops.is_half(dtype):
        remedy = "store it in float32, or let jg.guard carry the rounding error forward"
    else:
        remedy = "apply it together with the step, or less often at a larger rate"
    return LostUpdate(
        kind=RuleKind.LOST_UPDATE,
        message=f"{path or slot.old} changes at a rate of {change.rate:.3g},"
        f" which {dtype} cannot register",
        path=path,
        notes=(f"a change of less than {smallest:.2g} of a value is rounded away",),
        help=remedy,
        rate=change.rate,
        smallest_rate=smallest,
        **place(change.step),
    )


def _unreturned(program: Program) -> Iterator[Suspicion]:
    for total in unreturned_parameters(program):
        path = program.path(total.inputs[0])
        yield Suspicion(
            kind=RuleKind.LOST_UPDATE,
            message=f"the new value of {path} is computed, but never returned",
            path=path,
            notes=("a change in place does not leave a plain jit",),
            help="return the new parameters, or use `nnx.jit` for a model changed in place",
            **place(total),
        )


def _given_rates(program: Program) -> dict[Value, Range]:
    """The values of the float scalars that the call is given, and that the step does not change."""
    changing = {slot.old for slot in program.state if ops.original(slot.new) is not slot.old}
    rates = {}
    for value, given in zip(program.graph.inputs, program.trace.inputs, strict=True):
        if value.shape or not ops.is_float(value.dtype) or value in changing:
            continue
        if _is_readable(given) and not math.isnan(given):
            rates[value] = intervals.point(float(given))
    return rates


def _is_readable(given: Any) -> bool:
    if is_concrete_array(given):
        return not given.is_deleted()  # An earlier call may have donated it.
    return isinstance(given, float | np.floating)


def _step_counts(program: Program) -> dict[Value, Range]:
    """A range from zero up for each integer scalar that the call is given.

    The warm-up `rate * minimum(step / 100, 1)` is small only because no step is negative.
    """
    scalars = [x for x in program.graph.inputs if not x.shape and ops.is_integer(x.dtype)]
    # Half of the dtype leaves room for `step + 1`, which would otherwise seem to wrap.
    return {x: Range(0, intervals.of_dtype(x.dtype).high // 2) for x in scalars}


def _is_harmless(slot: Slot, lineage: Lineage, program: Program) -> bool:
    """Whether the small change to `slot` is no lost update, or is left to another rule."""
    if lineage.has("mul"):
        # Where nothing is stored, a decay that became 1 is `constant_out_of_range`.
        return lineage.weight == 1 and program.path(slot.old) is None
    terms = [term for _, term in lineage.additions()]
    if own_terms := [term for term in terms if _is_linear_in(term, lineage)]:
        # A compensation, `change - (new - old)`, is only the rounding error, and so is small.
        return any(ops.original(term).op == "sub" for term in own_terms)
    if slot.old.shape and all(program.ranges.constant(term) is not None for term in terms):
        return True  # A constant that is added to an array is an epsilon, and no update.
    if slot.old.op == "carry" and program.ranges.constant(slot.old.inputs[0]) == 0:
        return True  # `low_precision_accumulation` judges a total that starts at zero.
    # A float32 scalar is a statistic, which is about as small as its terms.
    return not slot.old.shape and not ops.is_half(slot.new.dtype)


def _has_master(change: _LargestChange, program: Program) -> bool:
    """Whether a wider leaf of the state takes the same change, and so keeps it."""
    for slot in [*program.state, *program.carries]:
        if not slot.lineage or not ops.is_float(slot.new.dtype):
            continue
        is_wider = ops.epsilon(slot.new.dtype) < ops.epsilon(change.stored.dtype)
        if is_wider and change.step in slot.lineage.steps:
            return True
    return False


def _is_linear_in(term: Value, lineage: Lineage) -> bool:
    """Whether `term` is linear in the value that it is added to, as a decay is."""

    def parts(whole: Value) -> Sequence[Value]:
        if whole.op in _LINEAR and not whole.is_backward:
            return whole.inputs
        return ()

    return not set(lineage.steps).isdisjoint(search.reach([term], parts))


def _changes(lineage: Lineage, program: Program, rates: "_Rates") -> Iterator[_LargestChange]:
    """One change for each time that the value is rounded on its way from old to new."""
    stored_epsilon = ops.epsilon(lineage.steps[0].dtype)
    terms = dict(lineage.additions())
    pending: dict[Value, float] = {}  # The rate of each step since the last rounding.
    for earlier, step in itertools.pairwise(reversed(lineage.steps)):
        if step.op == "mul":
            pending[step] = _decay(step, ops.other_operand(step, earlier), program)
        elif term := terms.get(step):
            pending[step] = _multiple(term, earlier, rates.ranges) or rates[term]
        # Changes made in a wider dtype add up, and are rounded together when they are stored.
        is_rounded = ops.is_float(step.dtype) and ops.epsilon(step.dtype) >= stored_epsilon
        if not pending or not is_rounded:
            continue
        largest = max(pending, key=pending.__getitem__)
        # A factor that the dtype can hold does register, even if it is the last below 1.
        if largest.op != "mul" or rounding.collapses(1 - pending[largest], step.dtype):
            yield _LargestChange(largest, pending[largest], step)
        pending = {}


def _decay(product: Value, factor: Value, program: Program) -> float:
    """The share of a value that multiplying by `factor` takes away or adds."""
    number = program.ranges.constant(factor)
    if number is None:
        return 1  # What is not known is taken to be large enough.
    if number == 1 and factor.op == "constant":
        # The user may have written 0.999, which tracing has already rounded to 1.
        number = rounding.original_number(factor, product, program.signals) or 1
    return abs(1 - number)


def _multiple(term: Value, base: Value, ranges: Ranges) -> float | None:
    """The size of the `c` for which `term` is `c * base`, if there is one and it is at most 1."""
    factor, base = 1.0, ops.original(base)
    while (term := ops.original(term)) is not base:
        if term.op == "neg":
            term = term.inputs[0]
        elif term.op == "mul" and (scalars := _scalar_factors(term)):
            factor *= ranges[scalars[0]].magnitude
            term = ops.other_operand(term, scalars[0])
        else:
            return None
    return factor if factor <= 1 else None


def _scalar_factors(product: Value) -> list[Value]:
    """The operands of `product` that are scalars, constants first."""
    return sorted(filter(ops.is_scalar, product.inputs), key=lambda x: x.op != "constant")


class _Rates(Forward[float]):
    """The rate of each value: the outermost small factor in it, or 1 if there is none.

    A factor further in is ignored, since it may only undo a loss scale.
    """

    def __init__(self, ranges: Ranges) -> None:
        super().__init__()
        self.ranges = ranges

    def needs(self, operation: Operation) -> Sequence[Value]:
        value = operation.results[0]
        if value.op in ops.COPIES:
            return value.inputs
        if value.is_backward or value.is_forward:  # A gradient is taken to be about 1.
            return ()
        if value.op == "mul":
            # A known factor is the rate, whatever it multiplies.
            return value.inputs if self._factor(value) is None else ()
        if value.op == "div":
            return value.inputs[:1]
        if value.op in ops.CHOICES:
            return value.inputs[1:]
        return value.inputs if value.op in _SUMS_AND_COPIES else ()

    def transfer(self, operation: Operation, operands: Sequence[float]) -> list[float]:
        return self.primitive(operation, operands)

    def primitive(self, operation: Operation, operands: Sequence[float]) -> list[float]:
        return [self._rate(value, operands) for value in operation.results]

    def join(self, first: float, second: float) -> float:
        return max(first, second)

    def _rate(self, value: Value, operands: Sequence[float]) -> float:
        if value.op == "constant":
            return min(self.ranges[value].magnitude, 1)
        if value.op == "mul" and not value.is_backward:
            factor = self._factor(value)
            if factor is None:
                return min(operands, default=1)
            return min(factor, 1)
        if value.op == "div" and list(operands) == [1]:
            # `g / 1000` is a rate written another way.
            divisor = self.ranges.constant(value.inputs[1])
            if divisor is not None and divisor > 1:
                return 1 / divisor
        # A sum registers if its largest term does.
        return max(operands, default=1)

    def _factor(self, product: Value) -> float | None:
        """A bound on the size of the product's smallest scalar factor, if that is a rate."""
        sizes = [self.ranges[scalar].magnitude for scalar in _scalar_factors(product)]
        factor = min(sizes, default=1)
        if factor in (1, math.inf):
            return None  # It is a sign or a clipping factor, or it is not known.
        return factor
