"""A donation saves no memory.

No result can take the donated buffer; or the batch is donated and the state is not; or the jit that
donates is called inside another, where only the outermost donation counts. The state is then held
twice, and a donated argument may be deleted for nothing.

Left alone: a batch or gradients that are donated along with state that is reused.

Bad:

```python
def step(params, batch):
    return params - 0.1 * batch.mean(0)

report = jg.check(jax.jit(step, donate_argnums=1), jnp.ones(64), jnp.ones((8, 64)))
```

Good:

```python
def step(params, batch):
    return params - 0.1 * batch.mean(0)

report = jg.check(jax.jit(step, donate_argnums=0), jnp.ones(64), jnp.ones((8, 64)))
```
"""

import collections
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxguard._core.findings import Source
from jaxguard.checks.analyses import ops
from jaxguard.checks.analyses.graph import Scope, Value
from jaxguard.checks.analyses.state import is_batch
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, Suspicion, rule

_SPENT_NAME = re.compile(r"grad|update|^g\b")


@dataclasses.dataclass(frozen=True, kw_only=True)
class WastedDonation(Suspicion):
    nbytes: int


@rule(RuleKind.WASTED_DONATION)
def find(program: Program) -> Iterator[Suspicion]:
    graph = program.graph
    donors = {scope: donated for scope in graph.scopes if (donated := _donated(scope))}
    if program.donated is not None:
        outermost = [
            value for value, gives in zip(graph.inputs, program.donated, strict=True) if gives
        ]
        yield from _unused(outermost, graph.outputs, program.source, program)
    for scope, donated in donors.items():
        if program.donated is None:
            if len(scope.chain) == 1:  # Python calls it, so its donation counts.
                yield from _unused(donated, scope.results, scope.source or program.source, program)
                continue
            outermost = donors.get(scope.chain[0], [])
        if lost := [x for x in map(_argument, donated) if x and x not in outermost]:
            remedy = "donate these arguments in the outermost jit"
            yield _wasted("is donated only by a nested jit", lost, remedy, scope.source, program)


def _donated(scope: Scope) -> list[Value]:
    flags = scope.eqn.params.get("donated_invars", ()) if scope.eqn else ()
    return [operand for operand, gives in zip(scope.operands, flags, strict=False) if gives]


def _argument(value: Value) -> Value | None:
    """The argument of the whole function that `value` starts as."""
    while value.op in ("carry", "shard"):
        value = value.inputs[0]
    return value if value.op == "input" else None


def _unused(
    donated: Sequence[Value], results: Sequence[Value], source: Source | None, program: Program
) -> Iterator[Suspicion]:
    state = {slot.old: slot for slot in program.state}
    free = collections.Counter(map(_buffer, results))
    unused = []
    for value in sorted(donated, key=lambda value: value not in state):
        free[_buffer(value)] -= 1
        unused += [value] * (free[_buffer(value)] < 0)
    reused = _total(donated) - _total(unused)
    kept = [old for old, slot in state.items() if slot.lineage and slot.lineage.is_update]
    if donated and state.keys().isdisjoint(donated) and _total(kept) > reused:
        remedy = f"donate the state, such as {program.path(kept[0])}, which is now held twice"
        yield _wasted("is donated in place of the state", donated, remedy, source, program)
        return
    # Equinox donates the batch whenever it donates at all, with the model or without.
    is_unavoidable = program.donates_all and (reused or len(donated) < len(program.graph.inputs))
    is_minor, weights = reused >= _total(unused), {old.aval for old in kept if len(old.shape) > 1}

    def is_excused(value: Value) -> bool:
        path = program.path(value) or ""
        is_other_model = value.aval in weights and not _SPENT_NAME.search(path)
        comes_along = reused and (is_batch(path) or (is_minor and not is_other_model))
        return value not in state and bool(is_unavoidable or comes_along)

    if wasted := [value for value in unused if not is_excused(value)]:
        remedy = "donate only what the function returns anew, in the same shape and dtype"
        yield _wasted("is donated, but no result can take it", wasted, remedy, source, program)


def _buffer(value: Value) -> Any:
    return ops.size(value.shape), value.dtype


def _total(values: Sequence[Value]) -> int:
    return sum(map(ops.nbytes, values))


def _wasted(
    fault: str, values: Sequence[Value], remedy: str, source: Source | None, program: Program
) -> WastedDonation:
    largest = max(values, key=ops.nbytes)
    return WastedDonation(
        kind=RuleKind.WASTED_DONATION,
        message=f"{program.path(largest) or largest} {fault}",
        source=source or program.source,
        path=program.path(largest),
        notes=(f"the donation of {_total(values):,} bytes in {len(values)} arrays saves nothing",),
        help=remedy,
        nbytes=_total(values),
    )
