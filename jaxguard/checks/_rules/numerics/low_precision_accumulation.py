"""A long sum is kept in half precision.

A bfloat16 total stops growing at 256 times one term, and a float16 total at 2048 times. The rule
looks at:

- Loop carries, running totals in the state, and sums in a Python loop.
- Scatter-adds, such as an embedding's gradient, and pooling.
- Sums of squares in float16, which overflow once the norm passes 256.

Left alone:

- Maxima, short sums and compensated sums.
- Reductions and `cumsum`, which JAX widens or XLA adds in a tree.

Bad:

```python
def total(xs):
    return jax.lax.scan(lambda sum, x: (sum + x, None), jnp.zeros(4, jnp.bfloat16), xs)[0]

report = jg.check(total, jnp.ones((1024, 4), jnp.bfloat16))
```

Good:

```python
def total(xs):
    return jax.lax.scan(lambda sum, x: (sum + x, None), jnp.zeros(4, jnp.float32), xs)[0]

report = jg.check(total, jnp.ones((1024, 4), jnp.bfloat16))
```
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source.places import place
from jaxguard.checks._analyses.steps.lineage import Lineage
from jaxguard.checks._program import Program, is_judged
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_BUILDING_INDICES = ops.ENTRYWISE | ops.JOINS | {"slice"}
_MANY_SQUARES = 64
_LARGEST_FLOAT16 = 65504


@dataclasses.dataclass(frozen=True, kw_only=True)
class LowPrecisionAccumulation(Suspicion):
    """`terms` is `None` where their number has no known limit."""

    terms: int | None


class _NarrowSum(NamedTuple):
    """A sum in half precision, its number of terms, and what the message calls it."""

    total: Value
    terms: float
    what: str
    path: str | None = None


@rule(RuleKind.LOW_PRECISION_ACCUMULATION)
def find(program: Program) -> Iterator[Suspicion]:
    sums = _running_totals(program), _python_sums(program), _scatters(program), _pools(program)
    for total, terms, what, path in itertools.chain(*sums):
        if terms == math.inf:
            limit, count = None, "an unlimited number of"
        else:
            limit, count = int(terms), f"up to {terms:,}"
        stall = _terms_until_stall(total.dtype)
        yield LowPrecisionAccumulation(
            kind=RuleKind.LOW_PRECISION_ACCUMULATION,
            message=f"{what} adds {count} terms in {total.dtype}",
            path=path,
            notes=(f"the total stops growing at about {stall} times one term",),
            help="keep the total in float32, and cast it once at the end",
            terms=limit,
            **place(total),
        )
    for total, squares in _sums_of_squares(program):
        yield LowPrecisionAccumulation(
            kind=RuleKind.LOW_PRECISION_ACCUMULATION,
            message=f"a sum of {squares:,} squares is kept in float16",
            notes=("it is infinite once the norm passes 256, so clipping by it gives zeros",),
            help="cast to float32 before squaring, or use jg.clip_by_global_norm",
            terms=squares,
            **place(total),
        )


def _terms_until_stall(dtype: Any) -> int:
    return round(2 / ops.epsilon(dtype))


def _is_long(terms: float, dtype: Any) -> bool:
    # A total drifts long before it stalls.
    return terms > _terms_until_stall(dtype) / 4


def _running_totals(program: Program) -> Iterator[_NarrowSum]:
    for old, _, lineage in [*program.carries, *program.state]:
        if lineage is None or not _is_plain_sum(lineage):
            continue
        # The sums come first, so that the finding points at one rather than at a cast.
        steps = [*dict(lineage.additions()), *lineage.steps]
        half = next((step for step in steps if ops.is_half(step.dtype)), None)
        if half is None:
            continue
        terms = _count_terms(old, lineage, program)
        if _is_long(terms, half.dtype) and _only_accumulates(old, lineage):
            what = "a loop" if old.op == "carry" else "the state's running total"
            yield _NarrowSum(half, terms, what, program.path(old))


def _is_plain_sum(lineage: Lineage) -> bool:
    # A product on the way is a decay that became 1, which other rules report.
    if lineage.weight != 1 or lineage.has("mul"):
        return False
    return any(lineage.additions())


def _count_terms(old: Value, lineage: Lineage, program: Program) -> float:
    if old.op == "input" and _grows_without_end(lineage, program):
        return math.inf  # It gains a term in every call.
    trips = [step.scope.trips for step in lineage.steps if step.op == "carry"]
    if 0 in trips:
        return 0
    return math.prod(count or math.inf for count in trips)  # A `while` may have no known end.


def _grows_without_end(lineage: Lineage, program: Program) -> bool:
    """Whether a total in the state gains in every call, as a metric or Adagrad's squares do."""
    new, *_, old = lineage.steps
    if lineage.has(*ops.CHOICES, "min", "max"):
        return False  # It may be reset or capped, as a window of gradients is.
    if search.is_read(old):
        return False  # It is a parameter.
    if not new.shape:
        return True  # It is a metric.
    bounds = [program.ranges[term] for _, term in lineage.additions()]
    return all(0 <= each.low < each.high for each in bounds)


def _only_accumulates(old: Value, lineage: Lineage) -> bool:
    """Whether nothing that is added depends on the total.

    A weight, a residual stream and a solver make their own terms, and a compensated sum carries
    its own error to the next turn.
    """
    own = set(lineage.steps)
    terms = {term for _, term in lineage.additions()}

    def onward(value: Value) -> list[Value]:
        # What leaves a loop is not followed, unless it is the total itself.
        return [user for user in value.users if user in own or user.op not in ("exit", "scan_out")]

    return terms.isdisjoint(search.reach([old], onward))


def _python_sums(program: Program) -> Iterator[_NarrowSum]:
    counts: dict[Value, int] = {}  # How many terms each partial total has.
    for total in program.graph.values("add"):
        if ops.is_half(total.dtype) and is_judged(total):
            # A sum that is also used elsewhere is a residual stream, and no partial total.
            partial = [counts.get(x, 1) for x in total.inputs if len(x.users) == 1]
            counts[total] = max(partial, default=1) + 1
    for total, count in counts.items():
        is_last = all(counts.get(user, 0) <= count for user in total.users)
        if is_last and _is_long(count, total.dtype):
            yield _NarrowSum(total, count, "a Python loop")


def _scatters(program: Program) -> Iterator[_NarrowSum]:
    for total in program.values("scatter-add", "scatter-sub"):
        if not ops.is_half(total.dtype) or total.params["unique_indices"]:
            continue
        indices, terms = total.inputs[1], ops.writes(total)
        bounds = program.ranges[indices]
        if bounds.is_proven:  # Known positions spread evenly; data can pile up on one row.
            terms //= int(bounds.high - bounds.low) + 1
        elif _are_distinct(indices, terms):
            continue
        if terms >= _terms_until_stall(total.dtype):
            # The user wrote `table[ids]`, and would look for a scatter in vain.
            what = "the gradient of a lookup" if total.is_backward else "a scatter"
            yield _NarrowSum(total, terms, what)


def _are_distinct(indices: Value, writes: int) -> bool:
    """Whether no two writes of a scatter can go to the same entry."""

    def parts(whole: Value) -> Sequence[Value]:
        if whole.op == "sort":  # Each result is its operand, in another order.
            return [whole.inputs[whole.operation.results.index(whole)]]
        return whole.inputs if whole.op in _BUILDING_INDICES else ()

    for part in search.reach([indices], parts):
        if part.op == "iota":
            return True  # As in `logits[arange(n), labels]` or `x[argsort(x)]`.
        # One `top_k` has no repeats. A router takes one for each token, and those collide.
        if part.op == "top_k" and part.shape[-1] == writes:
            return True
    return False


def _pools(program: Program) -> Iterator[_NarrowSum]:
    for total in program.values("reduce_window_sum"):
        if not ops.is_half(total.dtype) or total.is_backward or total.scope.library:
            continue
        terms = ops.size(total.params["window_dimensions"])
        if terms > _terms_until_stall(total.dtype):
            yield _NarrowSum(total, terms, "a pooling")


def _sums_of_squares(program: Program) -> Iterator[tuple[Value, int]]:
    for total in program.values("reduce_sum", "dot_general"):
        if not _adds_float16_squares(total) or total.is_backward:
            continue
        # `jnp.sum` adds in float32, and then casts back.
        dtypes = [total.dtype, *(user.dtype for user in total.users if user.op == ops.CAST)]
        if np.float16 not in dtypes:
            continue
        terms = ops.size(total.inputs[0].shape) // max(ops.size(total.shape), 1)
        if terms >= _MANY_SQUARES and program.ranges[total].high > _LARGEST_FLOAT16:
            yield total, terms


def _adds_float16_squares(total: Value) -> bool:
    square = total  # `vdot(x, x)` squares and adds in one operation.
    if total.op == "reduce_sum":
        square = ops.original(total.inputs[0])
    if square.dtype != np.float16:
        return False
    if square.op == "add":  # Optax adds the squares of the real and the imaginary part.
        return all(map(ops.squared, square.inputs))
    return ops.squared(square) is not None
