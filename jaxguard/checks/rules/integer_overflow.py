"""Integer arithmetic wraps.

The rule looks at arithmetic on 8-bit and 16-bit data, at positions and sums that pass 2^31, at
shifts by the dtype's width or more, at histograms whose average bin overflows, and at counters in
the state, and what is computed from them, over a run of a million steps.

Left alone: hashes, whose result is mixed with `^` or reduced with `%` or `&`; counters that are
reset or reduced; a 32-bit counter that adds one; a difference that a comparison guards; and shifts
that pack, rotate or reach the sign bit.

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

import jax

from jaxguard.checks.analyses import intervals, ops
from jaxguard.checks.analyses.graph import Value, reach
from jaxguard.checks.analyses.intervals import Origin, Range
from jaxguard.checks.analyses.ranges import Ranges, turns
from jaxguard.checks.analyses.state import Lineage
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, Suspicion, rule

_PLAUSIBLE_STEPS = 1_000_000
_ARITHMETIC = ("add", "sub", "mul", "integer_pow", "square", "reduce_sum", "cumsum", "dot_general")
_OTHER_CAUSES = ("iota", "argmax", "argmin", "carry", "shift_left", "scatter-add", ops.CAST)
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
    for value in program.graph.values(*_ARITHMETIC, *_OTHER_CAUSES):
        if not ops.is_integer(value.dtype) or not _wraps(value, ranges) or _is_meant(value, ranges):
            continue
        operation = ops.original(value.inputs[1]) if value.op == "carry" else value
        bounds = _bounds(value, ranges)
        counter = _counter(bounds)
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
        self._growth = {x: 1.0 for x in integers if not x.shape and _STEP_NAME.search(paths[x])}
        fed_back = (subtree for subtree in program.subtrees if subtree.is_fed_back)
        one_step = Ranges(self._masks)
        for slot in (slot for subtree in fed_back for slot in subtree.slots.values()):
            if ops.is_integer(slot.old.dtype) and ops.is_integer(slot.new.dtype):
                self._growth[slot.old] = _growth(slot.lineage, one_step) if slot.lineage else 0

    def until(self, steps: int) -> Ranges:
        assumed = dict(self._masks)
        for counter, growth in self._growth.items():
            highest = min(int(steps * growth), intervals.of_dtype(counter.dtype).high)
            if growth:
                assumed[counter] = Range(0, highest, frozenset([Origin(counter, "steps")]))
        return Ranges(assumed)

    def first_wrap(self, value: Value) -> int:
        steps = range(_PLAUSIBLE_STEPS)
        return bisect.bisect(steps, False, key=lambda step: _wraps(value, self.until(step)))


def _growth(lineage: Lineage, ranges: Ranges) -> float:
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
        growth += ranges[term].high * math.prod(repeats) * _hits(total)
    return growth


def _hits(total: Value) -> float:
    """How often a sum adds to an entry: for a scatter, to the average one."""
    if total.op != "scatter-add":
        return 1
    axes = total.params["dimension_numbers"].scatter_dims_to_operand_dims
    is_move = ops.writes(total) == 1 and total.dtype.itemsize == 1 and not total.scope.is_loop
    # One move on a game's board is no tally: the game ends long before.
    return 0 if is_move else ops.writes(total) / max(ops.size([total.shape[i] for i in axes]), 1)


def _bounds(value: Value, ranges: Ranges) -> Range:
    """Its range if nothing wrapped. Some bin of a histogram gets at least the average."""
    if value.op != "scatter-add":
        return ranges.unwrapped(value)
    start, added = value.inputs[0], _hits(value) * ranges[value.inputs[2]].low
    while start.op == "carry" and ops.original(start.inputs[1]) is value:
        start, added = start.inputs[0], added * (turns(start.scope) or 1)
    if added > 0 and (ranges[start].is_proven or _counter(ranges[start])):
        return intervals.add(ranges[start], intervals.point(math.ceil(added)))
    return ranges[value]


def _wraps(value: Value, ranges: Ranges) -> bool:
    bounds = _bounds(value, ranges)
    if intervals.of_dtype(value.dtype).holds(bounds):
        return False
    if value.op == "shift_left" and not _counter(bounds):  # Data may have high bits to spare.
        bits, width = ranges[value.inputs[1]], jax.dtypes.itemsize_bits(value.dtype)
        loses_all = bits.is_proven and bits.high >= width and bounds.magnitude < math.inf
        return loses_all or (bounds.is_proven and bounds.magnitude >= 2**width)
    return bounds.sources is not None or (value.op == "dot_general" and value.dtype.itemsize == 1)


def _counter(bounds: Range) -> Value | None:
    """The counter that a range grows with."""
    counters = (source.value for source in bounds.sources or () if source.kind == "steps")
    return next((counter for counter in counters if isinstance(counter, Value)), None)


def _is_meant(value: Value, ranges: Ranges) -> bool:
    library = value.scope.library
    if value.is_backward or (library and library.name not in _PLAIN_FUNCTIONS):
        return True
    bounds = _bounds(value, ranges)
    is_data = not bounds.is_proven and not _counter(bounds)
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
