"""A donation saves no memory.

The state is then held twice, and a donated argument may be deleted for nothing. The cause is one of
these:

- No result can take the donated buffer.
- The batch is donated, and the state is not.
- The jit that donates is called inside another. Only the outermost jit's donations count.

The finding is a note for less than 1 KiB, and for an argument that is larger than the state but may
be a batch.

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
from collections.abc import Hashable, Iterable, Iterator, Sequence

from jaxguard._core.findings import Severity
from jaxguard._ir.nodes import Scope, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source.places import place
from jaxguard.checks._program import Program, donations
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_WORTH_A_WARNING = 1024  # In bytes.


@dataclasses.dataclass(frozen=True, kw_only=True)
class WastedDonation(Suspicion):
    nbytes: int


@rule(RuleKind.WASTED_DONATION)
def find(program: Program) -> Iterator[Suspicion]:
    graph = program.graph
    if program.donated is not None:
        donated = [value for value in graph.inputs if value in program.donated_inputs]
        yield from _useless_donations(donated, graph.outputs, None, program)
    outermost = set(program.outermost_jits)
    for call in graph.scopes:
        if call in outermost:
            yield from _useless_donations(donations(call), call.results, call, program)
            continue
        # A nested jit is inlined, and what it donates is ignored.
        arguments = filter(None, map(_argument, donations(call)))
        if lost := [value for value in arguments if value not in program.donated_inputs]:
            remedy = "donate these arguments in the outermost jit"
            yield _wasted("is donated only by a nested jit", lost, remedy, call, program)


def _argument(value: Value) -> Value | None:
    """The argument of the whole function that `value` starts as."""
    while value.op in ("carry", "shard"):
        value = value.inputs[0]
    return value if value.op == "input" else None


def _useless_donations(
    donated: Sequence[Value], results: Sequence[Value], jit: Scope | None, program: Program
) -> Iterator[Suspicion]:
    """What is wrong with one jit's donations. `jit` is `None` for that of the whole function."""
    if not donated:
        return
    state = {slot.old for slot in program.state}
    # The state is served first, so that a batch of the same size does not take its results.
    unused = _left_over(sorted(donated, key=lambda value: value not in state), results)
    reused = _total_bytes(donated) - _total_bytes(unused)
    updated = [slot.old for slot in program.state if slot.is_update]
    if state.isdisjoint(donated) and _total_bytes(updated) > reused:
        remedy = f"donate the state, such as {program.path(updated[0])}, which is now held twice"
        yield _wasted("is donated in place of the state", donated, remedy, jit, program)
        return

    others = [value for value in unused if value not in state]
    wasted = [value for value in unused if value in state]
    doubtful = []  # These may be a batch, and get a note.
    if program.donates_all and (reused or len(donated) < len(program.graph.inputs)):
        pass  # Equinox donates the batch whenever it donates at all, with the model or without.
    elif not reused:  # No buffer at all is taken, as in an evaluation.
        wasted += others
    else:
        # Donating a batch beside the state is harmless, but a second model is lost to the caller.
        weights = {old.aval for old in updated if len(old.shape) > 1}
        wasted += [value for value in others if value.aval in weights and _enters_a_layer(value)]
        if _total_bytes(others) > reused:
            doubtful = [value for value in others if not _is_declared_data(value, program)]

    fault = "is donated, but no result can take it"
    remedy = "donate only what the function returns anew, in the same shape and dtype"
    if wasted:
        yield _wasted(fault, wasted, remedy, jit, program)
    elif doubtful:
        finding = _wasted(fault, doubtful, remedy, jit, program)
        yield dataclasses.replace(finding, severity=Severity.NOTE)


def _left_over(donated: Iterable[Value], results: Iterable[Value]) -> list[Value]:
    """The donated values for which no result is left, if the earlier ones are served first."""
    free, unused = collections.Counter(map(_buffer, results)), []
    for value in donated:
        if free[_buffer(value)]:
            free[_buffer(value)] -= 1
        else:
            unused.append(value)
    return unused


def _buffer(value: Value) -> Hashable:
    """What is equal for two values of which one can take the other's buffer."""
    # JAX offers a buffer to a result with as many entries, and XLA takes it if the bytes agree.
    return ops.size(value.shape), ops.nbytes(value)


def _enters_a_layer(value: Value) -> bool:
    """Whether `value` enters a matmul, as a second model's weights do and gradients do not."""
    return any(
        user.op in ops.MATMULS and not ops.is_row_product(user) for user in search.uses(value)
    )


def _is_declared_data(value: Value, program: Program) -> bool:
    return value.op == "input" and program.is_declared_state(value) is False


def _total_bytes(values: Iterable[Value]) -> int:
    return sum(map(ops.nbytes, values))


def _wasted(
    fault: str, values: Sequence[Value], remedy: str, jit: Scope | None, program: Program
) -> WastedDonation:
    largest, nbytes = max(values, key=ops.nbytes), _total_bytes(values)
    return WastedDonation(
        kind=RuleKind.WASTED_DONATION,
        severity=Severity.WARNING if nbytes >= _WORTH_A_WARNING else Severity.NOTE,
        message=f"{program.path(largest) or largest} {fault}",
        path=program.path(largest),
        notes=(f"the donation of {nbytes:,} bytes in {len(values)} arrays saves nothing",),
        help=remedy,
        nbytes=nbytes,
        **place(jit),
    )
