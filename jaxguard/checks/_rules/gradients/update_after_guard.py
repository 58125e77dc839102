"""Something is added to the updates that `jg.guard` returned.

The guard returns zeros while it accumulates and when it skips a step. A later link of the chain,
such as a weight decay or a momentum, moves the parameters on those steps all the same.

Left alone:

- Scaling the updates, since zeros stay zero.
- Statistics of the updates.

Bad:

```python
tx = optax.chain(jg.guard(optax.sgd(0.1), every=4), optax.add_decayed_weights(-1e-3))

def step(params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state

report = jg.check(step, jnp.ones(4), tx.init(jnp.ones(4)), jnp.ones(4))
```

Good:

```python
tx = jg.guard(optax.chain(optax.add_decayed_weights(1e-2), optax.sgd(0.1)), every=4)

def step(params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state

report = jg.check(step, jnp.ones(4), tx.init(jnp.ones(4)), jnp.ones(4))
```
"""

from collections.abc import Iterator

from jaxguard._core.markers import GUARD_SCOPE
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source.places import place
from jaxguard.checks._analyses.steps import guards
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule


@rule(RuleKind.UPDATE_AFTER_GUARD)
def find(program: Program) -> Iterator[Suspicion]:
    updates = guards.updates(program)
    if not updates:
        return
    slots = [*program.carries, *program.state]
    # A step keeps all of a parameter's old value, but only a share of a moment's.
    parameters = {slot.new: slot for slot in slots if slot.lineage and slot.lineage.weight == 1}
    for update in updates:
        for total in update.users:
            if total.op not in ops.SUMS or total.is_under(GUARD_SCOPE):
                continue  # Only a sum outside the guard can turn its zeros into a change.
            other = ops.other_operand(total, update)
            if other in updates or not _is_extra_term(other, program):
                continue
            later = search.downstream(total, guards.KEEPING_ZEROS | ops.SUMS)
            if moved := [parameters[value] for value in later if value in parameters]:
                yield Suspicion(
                    kind=RuleKind.UPDATE_AFTER_GUARD,
                    message="this adds to the updates that `guard` returned",
                    path=program.path(moved[-1].old),
                    notes=("parameters now move on skipped steps, and between those of a window",),
                    help="put the link inside: `jg.guard(optax.chain(...))`",
                    **place(total),
                )


def _is_extra_term(value: Value, program: Program) -> bool:
    """Whether `value` is a decay, a momentum or noise, and not the parameter that is updated."""
    value = ops.original(value)
    if value.op not in ("mul", "div", "neg"):
        return False
    # A factor of 0 switches the term off, and a factor of 1 leaves the parameter as it is.
    return not any(program.ranges.constant(factor) in (0, 1) for factor in value.inputs)
