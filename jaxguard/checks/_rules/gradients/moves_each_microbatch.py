"""A schedule or an average moves with each microbatch, while the guard updates once a window.

A schedule outside the guard counts the calls, and so runs `every` times too fast. That happens with
`inject_hyperparams` around the guard, and with a schedule in a later link of the chain. An average
of the weights forgets `every` times too fast.

Left alone:

- A count that is divided by the window's length.
- A count that only keys or the loss depend on.
- Whatever is gated by the guard's status, or by a remainder such as `step % every`.

Bad:

```python
schedule = optax.linear_schedule(0.1, 0.0, 1000)
tx = optax.inject_hyperparams(lambda rate: jg.guard(optax.sgd(rate), every=4))(rate=schedule)

def step(params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state

report = jg.check(step, jnp.ones(4), tx.init(jnp.ones(4)), jnp.ones(4))
```

Good:

```python
schedule = optax.linear_schedule(0.1, 0.0, 1000)
tx = jg.guard(optax.inject_hyperparams(optax.sgd)(schedule), every=4)

def step(params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state

report = jg.check(step, jnp.ones(4), tx.init(jnp.ones(4)), jnp.ones(4))
```
"""

from collections.abc import Container, Iterator, Sequence

from jaxguard._core.markers import GUARD_OPTIMIZER_SCOPE, GUARD_WINDOW_SCOPE
from jaxguard._ir.nodes import Phase, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source.places import place
from jaxguard.checks._analyses.steps import guards
from jaxguard.checks._analyses.steps.lineage import Slot
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_ARITHMETIC = ops.ENTRYWISE | ops.CHOICES
_OF_A_SCHEDULE = _ARITHMETIC | ops.PICKS


@rule(RuleKind.MOVES_EACH_MICROBATCH, per_leaf=True)
def find(program: Program) -> Iterator[Suspicion]:
    if not guards.tagged(program, GUARD_WINDOW_SCOPE):
        return
    updates = guards.updates(program)
    slots = [slot for slot in (*program.carries, *program.state) if slot.lineage]
    parameters = [slot for slot in slots if _is_parameter(slot, updates, program)]
    weights = set()
    for slot in parameters:
        weights.update([slot.old, slot.new, ops.original(slot.new)])
    for slot in slots:
        if slot in parameters or guards.is_guards(ops.original(slot.new)):
            continue
        if _counts_calls(slot) and (use := _scheduled_use(slot, updates)):
            yield Suspicion(
                kind=RuleKind.MOVES_EACH_MICROBATCH,
                message="a schedule counts microbatches, while the guard updates once a window",
                path=program.path(slot.old),
                notes=("it runs ahead by the length of the window",),
                help="put it inside the guard, as in `jg.guard(optax.adamw(schedule), ...)`",
                **place(use),
            )
        elif _averages_weights(slot, weights):
            yield Suspicion(
                kind=RuleKind.MOVES_EACH_MICROBATCH,
                message="an average of the parameters moves with each microbatch",
                path=program.path(slot.old),
                notes=("they change once a window, so it forgets sooner than its decay says",),
                help="let the guard keep it: `jg.guard(..., average=decay)`, then `tx.averaged`",
                **place(slot.new),
            )


def _is_parameter(slot: Slot, updates: Container[Value], program: Program) -> bool:
    if not ops.is_float(slot.old.dtype) or slot.lineage is None:
        return False
    if any(term in updates for _, term in slot.lineage.additions()):
        return slot.lineage.weight == 1  # What decays as it takes the updates is an average.
    # `tx.apply` gives the parameters themselves, among the guard's own state.
    # The loss reads them. In a step that only applies gradients, any array may be one.
    is_model = search.is_read(slot.old) if program.differentiates else bool(slot.old.shape)
    return is_model and guards.is_guards(ops.original(slot.new))


def _ingredients(slot: Slot, stops: Container[Value] = ()) -> list[Value]:
    """What the slot's new value is computed from, back to a guard or to one of `stops`."""

    def earlier(value: Value) -> Sequence[Value]:
        if value in stops or guards.is_guards(value):
            return ()
        return value.inputs if value.op in _ARITHMETIC else ()

    return list(search.reach([slot.new], earlier))


def _counts_calls(slot: Slot) -> bool:
    """Whether the slot goes up by a constant, whatever the guard does."""
    assert slot.lineage is not None
    terms = [term for _, term in slot.lineage.additions()]
    if not terms or not all(map(ops.is_literal, terms)):
        return False
    return not any(map(_marks_end_of_window, _ingredients(slot)))


def _marks_end_of_window(value: Value) -> bool:
    """Whether `value` can say when a window ends, as the guard's status and `step % every` can."""
    return guards.is_guards(value) or value.op == "rem"


def _scheduled_use(counter: Slot, updates: Container[Value]) -> Value | None:
    """Where a float that follows from the count reaches the optimizer, or scales its updates."""

    def later(value: Value) -> list[Value]:
        if guards.is_guards(value) or value in updates:
            return []
        # What the loss does with the count, such as annealing a term, is no schedule.
        return [x for x in value.users if x.op in _OF_A_SCHEDULE and x.phase is Phase.PLAIN]

    reached = list(search.reach([counter.old], later))
    if any(value.op == "div" and ops.is_integer(value.dtype) for value in reached):
        return None  # `step // every` already counts windows.
    for value in reached:
        is_use = value.is_under(GUARD_OPTIMIZER_SCOPE) or value in updates
        if is_use and value.is_live:
            return value
    return None


def _averages_weights(slot: Slot, weights: Container[Value]) -> bool:
    """Whether the slot blends its old value with the parameters, in every call."""
    assert slot.lineage is not None
    if not ops.is_float(slot.old.dtype) or not any(slot.lineage.additions()):
        return False
    ingredients = _ingredients(slot, weights)
    others = [value for value in ingredients if value not in weights]
    if len(others) == len(ingredients):
        return False  # It averages something else, such as the gradient's norm.
    if not any(value.op in ("mul", "div") for value in others):
        return False  # It has no decay.
    return not any(map(_marks_end_of_window, others))
