"""A guard holds a loss scale, but the gradients that it gets were not made at that scale.

`guard` only keeps the scale and adapts it. With plain `jax.grad`, or with a scale that was closed
over, small float16 gradients still become zero while `jg.status` shows a healthy scale. If the
backward pass has no float16 or float8 in it, nothing underflows, and the finding is a note.

Left alone: a step that only applies gradients, which another step may have scaled.

Bad:

```python
tx = jg.guard(optax.sgd(0.1), loss_scale="dynamic")
loss = lambda w: jnp.tanh(w.astype(jnp.float16)).astype(jnp.float32).sum()

def step(params, state):
    return tx.apply(jax.grad(loss)(params), state, params)

report = jg.check(step, jnp.ones(4), tx.init(jnp.ones(4)))
```

Good:

```python
tx = jg.guard(optax.sgd(0.1), loss_scale="dynamic")
loss = lambda w: jnp.tanh(w.astype(jnp.float16)).astype(jnp.float32).sum()

def step(params, state):
    return tx.step(loss, params, state)

report = jg.check(step, jnp.ones(4), tx.init(jnp.ones(4)))
```
"""

from collections.abc import Iterator

import jax.numpy as jnp

from jaxguard._core.findings import Severity
from jaxguard._core.markers import GUARD_SCALE_SCOPE
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source.places import place
from jaxguard.checks._analyses.steps import guards
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule


@rule(RuleKind.UNUSED_LOSS_SCALE)
def find(program: Program) -> Iterator[Suspicion]:
    unused = list(_unused_scales(program))
    if not unused:
        return
    results = (value for operation in program.graph.operations for value in operation.results)
    backward = [value for value in results if value.is_backward]
    if not any(map(guards.is_guards, search.reach(backward, _outside_guards))):
        return  # The guard's gradients come from another step, which may have scaled them.
    if any(map(_has_narrow_range, backward)):
        severity, notes = Severity.WARNING, ["small gradients underflow as they would without one"]
    else:
        severity, notes = Severity.NOTE, []
    for tag in unused:
        yield Suspicion(
            kind=RuleKind.UNUSED_LOSS_SCALE,
            message="the loss is not differentiated at this guard's loss scale",
            severity=severity,
            path=program.path(tag.inputs[0]),
            notes=tuple(notes),
            help="use `tx.step`, or `jg.value_and_grad` with the state that this step takes",
            **place(tag),
        )


def _unused_scales(program: Program) -> Iterator[Value]:
    """The first tag that a guard has put on each loss scale that no derivative depends on."""
    tags = guards.tagged(program, GUARD_SCALE_SCOPE)
    first_tags = {ops.original(tag.inputs[0]): tag for tag in reversed(tags)}
    for scale, tag in first_tags.items():
        # A scale that an earlier call of the guard gave is judged where it entered the program.
        if not guards.is_guards(scale) and not _is_used(scale):
            yield tag


def _is_used(scale: Value) -> bool:
    """Whether a derivative depends on `scale` by a way that does not lead through a guard."""
    reached = search.reach([scale], _outside_guards)
    return any(value.is_backward and not guards.is_guards(value) for value in reached)


def _outside_guards(value: Value) -> list[Value]:
    return [] if guards.is_guards(value) else value.users


def _has_narrow_range(value: Value) -> bool:
    """Whether `value` has fewer bits of exponent than float32, as float16 has and bfloat16 not."""
    return ops.is_float(value.dtype) and jnp.finfo(value.dtype).nexp < jnp.finfo(jnp.float32).nexp
