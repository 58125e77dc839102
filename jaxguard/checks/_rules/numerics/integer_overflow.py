"""Integer arithmetic wraps around.

The rule looks at:

- Arithmetic on 8-bit and 16-bit data. A sum or product of `int8` arguments is a note, since they
  are often spins, boards or labels.
- Positions and sums that pass 2^31.
- Shifts by the dtype's width or more.
- Histograms whose average bin overflows.
- Counters in the state, and what is computed from them, over a run of a million steps. An integer
  scalar counts as the step's number if it is passed to a training step, or declared as `state`.

Left alone:

- Hashes, whose result is mixed with `^` or reduced with `%` or `&`.
- Counters that are reset or reduced, or that end an episode, and a 32-bit counter that adds one.
- A difference that a comparison guards, and an unsigned one that is only read as signed.
- Shifts that pack, rotate or reach the sign bit.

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
from collections.abc import Iterator

import jax
import numpy as np

from jaxguard._core import versions
from jaxguard._core.findings import Severity
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.numerics import intervals
from jaxguard.checks._analyses.numerics.intervals import Range, Varying
from jaxguard.checks._analyses.numerics.ranges import Ranges
from jaxguard.checks._analyses.source import intent
from jaxguard.checks._analyses.source.places import place
from jaxguard.checks._analyses.steps.lineage import Lineage, Slot
from jaxguard.checks._program import Program, is_judged
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_PLAUSIBLE_STEPS = 1_000_000
_ARITHMETIC = ("add", "sub", "mul", "integer_pow", "square", "reduce_sum", "cumsum", "dot_general")
_OTHER_CAUSES = ("iota", "argmax", "argmin", "carry", "shift_left", "scatter-add", ops.CAST)
_KEEPING_LOW_BITS = ops.COPIES | ops.SUMS | {"mul"}
_MIXING = frozenset({"xor", "and", "random_seed", "random_fold_in"})
_SHIFTS = frozenset({"shift_right_logical", "shift_right_arithmetic"})


@dataclasses.dataclass(frozen=True, kw_only=True)
class IntegerOverflow(Suspicion):
    """For a value that grows with the run, `step` is the first at which it wraps, from zero."""

    step: int | None = None


@rule(RuleKind.INTEGER_OVERFLOW)
def find(program: Program) -> Iterator[Suspicion]:
    run = _LongRun(program)
    ranges = run.until(_PLAUSIBLE_STEPS)
    for value in program.graph.values_where(_is_users_integer, *_ARITHMETIC, *_OTHER_CAUSES):
        if not _wraps(value, ranges) or _is_meant(value, ranges):
            continue
        name, bounds = _operation(value).op, _bounds(value, ranges)
        if value.op == "mul" and versions.POWER_FRAMES & intent.jax_functions(value):
            # A step of `jnp.power` may wrap harmlessly, so the whole power is judged instead.
            name, bounds = "power", _power(value, ranges, program)
            if bounds.sources is None or intervals.of_dtype(value.dtype).holds(bounds):
                continue
        yield _finding(value, name, bounds, run, program)


def _finding(
    value: Value, name: str, bounds: Range, run: "_LongRun", program: Program
) -> IntegerOverflow:
    if counter := _counter(bounds):
        step, path = run.first_wrap(value), program.path(counter)
        when = f"at step {step:,}"
        remedy = "count steps in int32, and multiply in float32 or on the host"
    else:
        step, path = None, None
        when = f"on its way to {_end_out_of_reach(bounds, value):,.0f}"
        remedy = "cast to a wider dtype first; 64 bits need `jax_enable_x64`"
    return IntegerOverflow(
        kind=RuleKind.INTEGER_OVERFLOW,
        message=f"`{name}` wraps in {value.dtype} {when}",
        path=path,
        notes=("a large number comes out small or negative, with no error",),
        help=remedy,
        severity=Severity.NOTE if _may_be_signs(value, bounds) else Severity.WARNING,
        step=step,
        **place(_operation(value)),
    )


def _may_be_signs(value: Value, bounds: Range) -> bool:
    """Whether it combines int8 arguments entry by entry, just as they came.

    Spins, boards and labels are kept in int8 because they are small, and only values would tell
    them from quantised numbers.
    """
    if value.dtype != np.int8 or value.op not in ("add", "sub", "mul") or _counter(bounds):
        return False
    origins = search.upstream(value, ops.COPIES | ops.PICKS | ops.JOINS | {value.op})
    scaled = value.op == "mul" and any(map(ops.is_scalar, value.inputs))
    is_quantised = any(
        each.op == ops.CAST and ops.is_float(each.inputs[0].dtype) for each in origins
    )
    return not (bounds.is_proven or scaled or is_quantised)


def _operation(value: Value) -> Value:
    """The operation that the user has to change."""
    if value.op == "carry":
        # A carry has no line of its own, but what computes the next one has.
        return ops.original(value.inputs[1])
    return value


def _end_out_of_reach(bounds: Range, value: Value) -> float:
    if bounds.high > intervals.of_dtype(value.dtype).high:
        return bounds.high
    return bounds.low


def _is_users_integer(value: Value) -> bool:
    if not ops.is_integer(value.dtype) or not is_judged(value):
        return False
    # What happens inside JAX's own functions is their affair: its samplers wrap on purpose.
    function = intent.jax_function(value)
    if function is not None and function not in versions.PLAIN_ARITHMETIC:
        return False
    return not value.is_backward


def _power(product: Value, ranges: Ranges, program: Program) -> Range:
    """The range of the `jnp.power` that `product` is a step of.

    JAX squares the base once for each bit that an exponent can have. The last squares wrap, but are
    selected only for an exponent that overflows anyway.
    """

    def first(name: str) -> Value:
        return next(v for v in program.graph.values(name) if intent.is_same_call(v, product))

    base = ranges[first("mul").inputs[1]]
    exponent = ranges[first("shift_right_logical").inputs[0]]
    if base.low < 1 or exponent.low < 0:
        return intervals.ANYTHING
    return intervals.whole_power(base, exponent)


class _LongRun:
    """The ranges over many steps, in which the counters start at zero."""

    def __init__(self, program: Program) -> None:
        self._growth = {x: 1.0 for x in program.graph.inputs if _is_step_number(x, program)}
        self._state: dict[Value, Range] = {}
        for subtree in program.subtrees:
            if not subtree.is_fed_back:
                continue
            for slot in subtree.slots.values():
                if ops.is_integer(slot.old.dtype):
                    # A board or a stock is kept in few bits because it is small, unlike pixels.
                    self._state[slot.old] = intervals.of_dtype(slot.old.dtype)
                    self._growth[slot.old] = _growth(slot, program)

    def until(self, steps: int) -> Ranges:
        """The ranges that hold for the first `steps` steps."""
        assumed = dict(self._state)
        for counter, growth in self._growth.items():
            highest = min(int(steps * growth), intervals.of_dtype(counter.dtype).high)
            if growth:
                assumed[counter] = Range(0, highest, frozenset([Varying(counter, "steps")]))
        return Ranges(assumed)

    def first_wrap(self, value: Value) -> int:
        steps = range(_PLAUSIBLE_STEPS)
        return bisect.bisect(steps, False, key=lambda step: _wraps(value, self.until(step)))


def _is_step_number(argument: Value, program: Program) -> bool:
    if argument.shape or not ops.is_integer(argument.dtype):
        return False
    declared = program.is_declared_state(argument)
    if declared is not None:
        return declared
    # A step that trains something gets an integer for its schedule, or for its key.
    return program.differentiates and any(subtree.is_fed_back for subtree in program.subtrees)


def _ends_an_episode(old: Value, new: Value, program: Program) -> bool:
    """Whether an environment compares the count with a limit, as in `done = time >= 100`."""
    if program.differentiates:  # A training step does that to end its warm-up.
        return False
    users = [*search.uses(old), *search.uses(ops.original(new))]
    return any(user.op in ("gt", "ge", "eq") and user.is_live for user in users)


def _growth(slot: Slot, program: Program) -> float:
    """The most that a step adds to a counter. Zero if the slot is reset, limited or no counter."""
    old, new, lineage = slot
    if lineage is None or not ops.is_integer(new.dtype):
        return 0
    limit, ranges = intervals.of_dtype(new.dtype).high, program.ranges
    if _ends_an_episode(old, new, program) or _is_held_down(lineage, limit, ranges):
        return 0
    growth = 0.0
    for total, term in lineage.additions():
        # A term that is not known has the range of its whole dtype, which proves nothing.
        if ranges[term].low < 0 or ranges[term].high >= limit:
            return 0
        growth += ranges[term].high * ops.repeats(total) * _additions_per_entry(total)
    return growth


def _is_held_down(lineage: Lineage, limit: float, ranges: Ranges) -> bool:
    """Whether a count is capped, scaled, reduced or reset on its way through the step."""
    if lineage.has("min", "mul", "div", "sub"):
        return True
    for step in lineage.steps:
        if step.op not in ops.CHOICES:
            continue
        # Optax's counters stop at the limit, which is no reset.
        if any(ranges.constant(case) not in (None, limit) for case in step.inputs[1:]):
            return True  # As in `where(is_full, 0, count + 1)`.
    return False


def _additions_per_entry(total: Value) -> float:
    """How often a sum adds to each entry. For a scatter that is the average over the entries."""
    if total.op != "scatter-add":
        return 1
    writes = ops.writes(total)
    if writes == 1 and total.dtype.itemsize == 1 and ops.repeats(total) == 1:
        return 0  # One move on a game's board is no tally: the game ends long before.
    axes = total.params["dimension_numbers"].scatter_dims_to_operand_dims
    return writes / max(ops.size([total.shape[axis] for axis in axes]), 1)


def _bounds(value: Value, ranges: Ranges) -> Range:
    """The range that `value` would have if nothing wrapped."""
    if value.op != "scatter-add":
        return ranges.unwrapped(value)
    # Some bin of a histogram gets at least the average.
    start, _, weights = value.inputs
    added = _additions_per_entry(value) * ranges[weights].low
    # A histogram that loops fill gets as much again in each turn.
    while start.op == "carry" and ops.original(start.inputs[1]) is value:
        added *= start.scope.trips or 1
        start = start.inputs[0]
    if added > 0 and _is_independent_of_data(ranges[start]):
        return intervals.add(ranges[start], intervals.point(math.ceil(added)))
    return ranges[value]


def _is_independent_of_data(bounds: Range) -> bool:
    """Whether the program itself, or a long enough run of it, reaches the ends of `bounds`."""
    return bounds.is_proven or _counter(bounds) is not None


def _wraps(value: Value, ranges: Ranges) -> bool:
    bounds = _bounds(value, ranges)
    if intervals.of_dtype(value.dtype).holds(bounds):
        return False
    if value.op == "shift_left" and not _counter(bounds):
        return _shifts_too_far(value, bounds, ranges)
    if value.op == "dot_general" and value.dtype.itemsize == 1:
        return True  # Hardly any sum of products fits in 8 bits.
    # Without sources the range is only an outer bound, whose ends may never be reached.
    return bounds.sources is not None


def _shifts_too_far(shift: Value, bounds: Range, ranges: Ranges) -> bool:
    """Whether a left shift surely loses bits. Data may have high bits to spare."""
    bits, width = ranges[shift.inputs[1]], jax.dtypes.itemsize_bits(shift.dtype)
    loses_every_bit = bits.is_proven and bits.high >= width
    if loses_every_bit and bounds.magnitude < math.inf:
        return True  # As in `high << 32 | low` in int32.
    # The limit is not the dtype's largest number, since a mask may use the sign bit.
    return bounds.is_proven and bounds.magnitude >= 2**width


def _counter(bounds: Range) -> Value | None:
    """The counter that a range grows with."""
    for source in bounds.sources or ():
        if source.kind == "steps" and isinstance(source.value, Value):
            return source.value
    return None


def _is_meant(value: Value, ranges: Ranges) -> bool:
    """Whether the wrapping of `value` is intended, guarded against, or unlikely on real data."""
    if value.op == ops.CAST and value.dtype.itemsize >= value.inputs[0].dtype.itemsize:
        return True  # A cast such as int32 to uint32 keeps every bit.
    is_data = not _is_independent_of_data(_bounds(value, ranges))
    if is_data and _has_small_data(value, ranges):
        return True
    if _is_hash(value, ranges) or _is_read_as_signed(value, ranges):
        return True
    # As in `where(a > b, a - b, b - a)`.
    return any(search.is_guarded(value, operand) for operand in value.inputs)


def _is_read_as_signed(value: Value, ranges: Ranges) -> bool:
    """Whether an unsigned number that falls below zero is cast at once, which gives it back."""
    signed = np.dtype(f"int{8 * value.dtype.itemsize}")
    if value.dtype == signed or not intervals.of_dtype(signed).holds(_bounds(value, ranges)):
        return False
    users = list(search.uses(value, through=ops.RESHAPES))
    return bool(users) and all(user.op == ops.CAST and user.dtype == signed for user in users)


def _has_small_data(value: Value, ranges: Ranges) -> bool:
    """Whether `value` is a usual operation on labels or masks, which do not fill their dtype."""
    if value.op == ops.CAST:
        # Labels are narrowed as they come, with no arithmetic before.
        return ops.original(value).op not in _ARITHMETIC
    if value.op in ops.SUMS:
        # Labels are shifted by one, to make room for a background or a padding class.
        return any(ranges[term].magnitude <= 1 for term in value.inputs)
    if value.op == "mul" and value.dtype == np.uint8:
        # Nobody multiplies two images, unless one is a mask.
        return not ops.squared(value) and not any(map(ops.is_scalar, value.inputs))
    return False


def _is_hash(value: Value, ranges: Ranges) -> bool:
    """Whether only the low bits of `value` matter, or only that its bits are scrambled."""
    factors = _constant_factors(value, ranges)
    # A hash multiplies by a large odd number: an even one would lose the low bits.
    odd_factors = [factor for factor in factors if factor % 2]
    if any(abs(factor) > 2**24 for factor in odd_factors):
        return True
    is_stride = len(odd_factors) < len(factors)  # As in `step * 4096 % size`.

    def mixes(user: Value) -> bool:
        if user.op in _SHIFTS:
            # On pixels and samples a shift is a cheap division, as in `(a + b) >> 1`.
            return bool(value.dtype.itemsize >= 4)
        # `//` takes a remainder too, but only to round its quotient.
        if user.op == "rem" and intent.jax_function(user) != "floor_divide":
            # Wrapping leaves the remainder by a power of two as it was.
            return not is_stride or _modulus(user, ranges).bit_count() == 1
        return user.op in _MIXING

    later = search.downstream(value, _KEEPING_LOW_BITS | {value.op})
    return any(mixes(user) for each in later for user in each.users)


def _constant_factors(value: Value, ranges: Ranges) -> list[int]:
    if value.op != "mul":
        return []
    return [int(constant) for constant in map(ranges.constant, value.inputs) if constant]


def _modulus(remainder: Value, ranges: Ranges) -> int:
    """The `n` of `x % n`, or zero if that is not known."""
    divisor = remainder.inputs[-1]
    if call := remainder.scope.library:
        # `jnp.remainder` guards against zero, so the user's number is the operand of the call.
        divisor = call.operands[-1]
    return int(ranges.constant(divisor) or 0)
