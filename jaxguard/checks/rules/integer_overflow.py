"""Integer arithmetic wraps.

The rule looks at arithmetic on 8-bit and 16-bit data, at positions and sums that pass 2^31, and at
counters in the state, and what is computed from them, over a run of a million steps.

Left alone: hashes, whose result is mixed with `^` or reduced with `%` or `&`; counters that are
reset or reduced; a 32-bit counter that adds one; and a difference that a comparison guards.

Bad:

```python
def step(state):
    return {"tokens": state["tokens"] + 2**20}

report = jg.check(step, {"tokens": jnp.int32(0)})
```

Good:

```python
def step(state):
    return {"steps": state["steps"] + 1}

report = jg.check(step, {"steps": jnp.int32(0)})
```
"""

import bisect
import dataclasses
import math
import re
from collections.abc import Iterator

from jaxguard.checks.analyses import intervals, ops
from jaxguard.checks.analyses.graph import Value, reach
from jaxguard.checks.analyses.intervals import Origin, Range
from jaxguard.checks.analyses.ranges import Ranges, turns
from jaxguard.checks.analyses.state import Lineage
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, Suspicion, rule

_PLAUSIBLE_STEPS = 1_000_000
_ARITHMETIC = ("add", "sub", "mul", "integer_pow", "square", "reduce_sum", "cumsum", "dot_general")
# JAX's other functions wrap on purpose, as its samplers do.
_PLAIN_FUNCTIONS = ("cumsum", "diff", "_einsum", "_power")
_MIXING = frozenset({"xor", "and", "random_seed", "random_fold_in"})
_SHIFTS = frozenset({"shift_right_logical", "shift_right_arithmetic"})
_STEP_NAME = re.compile(r"(step|iteration|count)s?\W*$")


@dataclasses.dataclass(frozen=True, kw_only=True)
class IntegerOverflow(Suspicion):
    """`step` is the first at which it wraps, counting from zero, if it grows with the run."""

    step: int | None = None


@rule(RuleKind.INTEGER_OVERFLOW)
def find(program: Program) -> Iterator[Suspicion]:
    run = _Run(program)
    ranges = run.until(_PLAUSIBLE_STEPS)
    for value in program.graph.values(*_ARITHMETIC, "iota", "argmax", "argmin", "carry", ops.CAST):
        if not ops.is_integer(value.dtype) or not _wraps(value, ranges) or _is_meant(value, ranges):
            continue
        operation = ops.original(value.inputs[1]) if value.op == "carry" else value
        counter, bounds = _counter(value, ranges), ranges.unwrapped(value)
        step = run.first_wrap(value) if counter else None
        worst = bounds.high if bounds.high > intervals.of_dtype(value.dtype).high else bounds.low
        when = f"at step {step:,}" if counter else f"on its way to {worst:,.0f}"
        yield IntegerOverflow(
            kind=RuleKind.INTEGER_OVERFLOW,
            message=f"`{operation.op}` wraps in {value.dtype} {when}",
            source=operation.source,
            path=program.path(counter) if counter else None,
            notes=("a large number comes out small or negative, with no error",),
            help="count steps in int32, and multiply in float32 or on the host"
            if counter
            else "cast to a wider dtype first; 64 bits need `jax_enable_x64`",
            step=step,
        )


class _Run:
    """The ranges over many steps, in which the state's counters start at zero."""

    def __init__(self, program: Program) -> None:
        integers = [value for value in program.graph.inputs if ops.is_integer(value.dtype)]
        paths = {value: program.path(value) or "" for value in integers}
        self._masks = {x: intervals.data(Range(0, 1), x) for x in integers if "mask" in paths[x]}
        self._growth = {x: 1 for x in integers if not x.shape and _STEP_NAME.search(paths[x])}
        fed_back = (subtree for subtree in program.subtrees if subtree.is_fed_back)
        one_step = Ranges(self._masks)
        for slot in (slot for subtree in fed_back for slot in subtree.slots.values()):
            if ops.is_integer(slot.old.dtype) and ops.is_integer(slot.new.dtype):
                self._growth[slot.old] = _growth(slot.lineage, one_step) if slot.lineage else 0

    def until(self, steps: int) -> Ranges:
        assumed = dict(self._masks)
        for counter, growth in self._growth.items():
            highest = min(steps * growth, intervals.of_dtype(counter.dtype).high)
            if growth:
                assumed[counter] = Range(0, highest, frozenset([Origin(counter, "steps")]))
        return Ranges(assumed)

    def first_wrap(self, value: Value) -> int:
        steps = range(_PLAUSIBLE_STEPS)
        return bisect.bisect(steps, False, key=lambda step: _wraps(value, self.until(step)))


def _growth(lineage: Lineage, ranges: Ranges) -> int:
    """What a step adds to a counter at most. Zero if it is reset or limited, or no counter."""
    limit = intervals.of_dtype(lineage.steps[0].dtype).high
    for step in lineage.steps:
        others = [ranges.constant(x) for x in step.inputs[1:]] if step.op in ops.CHOICES else []
        if step.op in ("min", "mul", "div", "sub") or any(x not in (None, limit) for x in others):
            return 0
    growth = 0.0
    for total, term in lineage.additions():
        if ranges[term].low < 0 or ranges[term].high >= limit:
            return 0
        repeats = (turns(scope) or 1 for scope in total.scope.chain if scope.is_loop)
        growth += ranges[term].high * math.prod(repeats)
    return int(growth)


def _wraps(value: Value, ranges: Ranges) -> bool:
    bounds = ranges.unwrapped(value)
    is_reached = bounds.sources is not None or (
        value.op == "dot_general" and value.dtype.itemsize == 1
    )
    return is_reached and not intervals.of_dtype(value.dtype).holds(bounds)


def _counter(value: Value, ranges: Ranges) -> Value | None:
    """The counter that `value` grows with."""
    sources = ranges.unwrapped(value).sources or ()
    counters = (source.value for source in sources if source.kind == "steps")
    return next((counter for counter in counters if isinstance(counter, Value)), None)


def _is_meant(value: Value, ranges: Ranges) -> bool:
    library = value.scope.library
    if value.is_backward or (library and library.name not in _PLAIN_FUNCTIONS):
        return True
    is_data = not ranges.unwrapped(value).is_proven and not _counter(value, ranges)
    if value.op == ops.CAST:  # Labels are smaller than their dtype allows, and signs are traded.
        is_plain_data = is_data and ops.original(value).op not in _ARITHMETIC
        if is_plain_data or value.dtype.itemsize >= value.inputs[0].dtype.itemsize:
            return True
    if (
        is_data
        and value.op in ("add", "sub")
        and any(ranges[x].magnitude <= 1 for x in value.inputs)
    ):
        return True
    return _is_hash(value, ranges) or any(ops.is_guarded(value, x) for x in value.inputs)


def _is_hash(value: Value, ranges: Ranges) -> bool:
    """Whether only the low bits matter, or only that the bits are scrambled."""
    factors = [int(c) for c in map(ranges.constant, value.inputs) if c] if value.op == "mul" else []
    if any(abs(factor) > 2**24 and factor % 2 for factor in factors):
        return True
    is_stride = any(factor % 2 == 0 for factor in factors)  # A hash's multiplier is odd.

    def mixes(each: Value) -> bool:
        call = each.scope.library
        if each.op != "rem":
            return each.op in _MIXING or (each.op in _SHIFTS and value.dtype.itemsize >= 4)
        modulus = int(ranges.constant((call.operands if call else each.inputs)[-1]) or 0)
        return not (call and call.name == "floor_divide") and (
            not is_stride or modulus.bit_count() == 1
        )

    through = ops.COPIES | ops.SUMS | {"mul", value.op}
    return any(map(mixes, reach([value], lambda v: v.users if v.op in through else (), 16)))
