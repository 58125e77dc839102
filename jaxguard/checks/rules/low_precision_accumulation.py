"""A long sum is kept in half precision.

A bfloat16 total stops growing at 256 times one term, and a float16 one at 2048 times. The rule
looks at loop carries, running totals in the state, Python loops, scatter-adds such as an
embedding's gradient, `cumsum`, `lax.reduce`, pooling, and float16 sums of squares, which overflow
once the norm passes 256.

Left alone: maxima, short sums, compensated sums, and `jnp.sum` and `jnp.mean`, which JAX widens.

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
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxguard._ir.control import walk
from jaxguard.checks.analyses import ops
from jaxguard.checks.analyses.graph import Value, reach
from jaxguard.checks.analyses.ranges import turns
from jaxguard.checks.analyses.state import Lineage
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, Suspicion, rule

_MANY_SQUARES = 64
_FEW_USES = 24


@dataclasses.dataclass(frozen=True, kw_only=True)
class LowPrecisionAccumulation(Suspicion):
    """`terms` is `None` where their number has no known limit."""

    terms: int | None


@rule(RuleKind.LOW_PRECISION_ACCUMULATION)
def find(program: Program) -> Iterator[Suspicion]:
    for search in (_running_totals, _unrolled_sums, _scatters, _reductions):
        for total, terms, what, path in search(program):
            count = "an unlimited number of" if terms == math.inf else f"up to {terms:,}"
            yield LowPrecisionAccumulation(
                kind=RuleKind.LOW_PRECISION_ACCUMULATION,
                message=f"{what} adds {count} terms in {total.dtype}",
                source=total.source,
                path=path,
                notes=(f"the total stops growing at about {_stall(total.dtype)} times one term",),
                help="keep the total in float32, and cast it once at the end",
                terms=None if terms == math.inf else int(terms),
            )
    for total, terms in _sums_of_squares(program):
        yield LowPrecisionAccumulation(
            kind=RuleKind.LOW_PRECISION_ACCUMULATION,
            message=f"a sum of {terms:,} squares is kept in float16",
            source=total.source,
            notes=("it is infinite once the norm passes 256, so clipping by it gives zeros",),
            help="cast to float32 before squaring, or use jg.clip_by_global_norm",
            terms=terms,
        )


_Sums = Iterator[tuple[Value, float, str, str | None]]


def _stall(dtype: Any) -> int:
    return round(2 / ops.epsilon(dtype))


def _is_long(terms: float, dtype: Any) -> bool:
    """A total drifts long before it stalls."""
    return terms > _stall(dtype) / 4


def _running_totals(program: Program) -> _Sums:
    for slot in [*program.carries, *program.state]:
        if (lineage := slot.lineage) is None or lineage.weight != 1:
            continue
        if any(step.op == "mul" for step in lineage.steps):
            continue  # A decay that became 1, which other rules report.
        additions = dict(lineage.additions())
        half = next((v for v in [*additions, *lineage.steps] if ops.is_half(v.dtype)), None)
        if not (half and additions and _only_accumulates(slot.old, lineage)):
            continue
        loops = [step.scope for step in lineage.steps if step.op == "carry"]
        terms = math.prod(turns(loop) or math.inf for loop in loops)
        if slot.old.op == "input" and _grows_for_good(lineage, program):
            terms = math.inf
        # An iteration that runs until it converges corrects its own errors.
        is_solver = any(slot.old in ops.ancestry(term) for term in additions.values())
        if _is_long(terms, half.dtype) and not (terms == math.inf and is_solver):
            what = "a loop" if slot.old.op == "carry" else "the state's running total"
            yield half, terms, what, program.path(slot.old)


def _grows_for_good(lineage: Lineage, program: Program) -> bool:
    """Whether it is a metric or a sum of squares, and no parameter or window of gradients."""
    new, *_, old = lineage.steps
    is_reset = any(step.op in ops.CHOICES or step.op in ("min", "max") for step in lineage.steps)
    if is_reset or ops.is_read(old):
        return False
    terms = (program.ranges[term] for _, term in lineage.additions())
    return not new.shape or all(0 <= term.low < term.high for term in terms)


def _only_accumulates(old: Value, lineage: Lineage) -> bool:
    """Whether it is no weight or residual stream, which make their own terms, nor compensated."""
    own = set(lineage.steps)

    def onward(value: Value) -> Iterator[Value]:
        return (user for user in value.users if user in own or user.op not in ("exit", "scan_out"))

    used = list(reach([old], onward, _FEW_USES))
    others = {value.op for value in used if value not in own}
    is_model = not others.isdisjoint(ops.PRODUCTS) and any(
        x in used for _, x in lineage.additions()
    )
    return len(used) < _FEW_USES and not is_model and "carry" not in others


def _unrolled_sums(program: Program) -> _Sums:
    terms: dict[Value, int] = {}
    for total in program.graph.values("add"):
        if ops.is_half(total.dtype):
            partial = [terms[x] for x in total.inputs if x in terms and len(x.users) == 1]
            terms[total] = max(partial, default=1) + 1
    for total, count in terms.items():
        if _is_long(count, total.dtype) and all(terms.get(u, 0) <= count for u in total.users):
            yield total, count, "a Python loop", None


def _scatters(program: Program) -> _Sums:
    for total in program.graph.values("scatter-add", "scatter-sub"):
        if not ops.is_half(total.dtype) or total.params["unique_indices"]:
            continue
        indices, terms = total.inputs[1], ops.writes(total)
        bounds = program.ranges[indices]
        if bounds.is_proven:  # Known positions spread evenly; data can pile up on one row.
            terms //= int(bounds.high - bounds.low) + 1
        elif any(part.op == "iota" for part in ops.ancestry(indices, 16)):
            continue
        if terms >= _stall(total.dtype):
            what = "the gradient of a lookup" if total.is_backward else "a scatter"
            yield total, terms, what, None


def _reductions(program: Program) -> _Sums:
    for total in program.graph.values("cumsum", "reduce_sum", "reduce", "reduce_window_sum"):
        if ops.is_half(total.dtype) and not total.is_backward:
            is_written = total.op == "cumsum" or not total.scope.library
            if is_written and (terms := _terms(total)) > _stall(total.dtype):
                yield total, terms, "a cumulative sum" if total.op == "cumsum" else "a sum", None


def _terms(total: Value) -> int:
    """How many entries a reduction adds up for each of its results."""
    params, shape = total.params, total.inputs[0].shape
    if total.op == "reduce_window_sum":
        return ops.size(params["window_dimensions"])
    if total.op == "cumsum":
        return ops.size([shape[params["axis"]]])
    if total.op == "reduce":
        combiner = [eqn.primitive.name for eqn, _ in walk(params["jaxpr"])]
        if set(combiner) != {"add"} or len(combiner) != len(total.inputs) // 2:
            return 0
    return ops.size(shape) // max(ops.size(total.shape), 1)


def _sums_of_squares(program: Program) -> Iterator[tuple[Value, int]]:
    for total in program.graph.values("reduce_sum", "dot_general"):
        square = total if total.op == "dot_general" else ops.original(total.inputs[0])
        parts = square.inputs if square.op == "add" else [square]  # Real and imaginary.
        if square.dtype != np.float16 or not all(map(ops.squared, parts)) or total.is_backward:
            continue
        terms = ops.size(total.inputs[0].shape) // ops.size(total.shape)
        is_half = np.float16 in [total.dtype, *(u.dtype for u in total.users if u.op == ops.CAST)]
        if is_half and terms >= _MANY_SQUARES and program.ranges[total].high > 65504:
            yield total, terms
