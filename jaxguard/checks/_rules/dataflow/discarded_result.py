"""An update is computed and then dropped.

JAX changes nothing in place, so a result that is not returned or used is silently lost. The rule
finds these results:

- The array that `.at[].set` gives, while the old one is used or returned. If the function made
  the array and has no more use for either, that is a note.
- New optimizer state, a moving average of the weights, or one network's new parameters. If no
  parameter at all is updated, the finding is `lost_update`.
- The new running statistics of a network that the step trains.
- Clipped gradients or weights, while the step goes on with the unclipped ones, even if the norm of
  the clipped ones is reported.
- One of two gradients, or all but the last of a loop's.

JAX removes dead code inside a differentiated `jax.checkpoint`, so a write that is dropped there is
not seen.

Left alone:

- A loss value or a metric that nobody needs.
- The statistics and the gradients of frozen layers.
- State of which another new version is kept, as after a second pass or a trial step.
- An inner step that is differentiated.
- `value_and_grad` that is reused for its value: in an evaluation, on a validation batch or after
  the update.

Bad:

```python
tx = optax.adam(1e-3)

def step(w, state):
    updates, _ = tx.update(jax.grad(jnp.vdot)(w, w), state)
    return w + updates, state

report = jg.check(step, jnp.ones(4), tx.init(jnp.ones(4)))
```

Good:

```python
tx = optax.adam(1e-3)

def step(w, state):
    updates, state = tx.update(jax.grad(jnp.vdot)(w, w), state)
    return w + updates, state

report = jg.check(step, jnp.ones(4), tx.init(jnp.ones(4)))
```
"""

import dataclasses
from collections.abc import Iterator

from jaxguard._core.findings import Severity, Source
from jaxguard.checks._analyses.source import intent
from jaxguard.checks._analyses.source.places import Place, place_in, stack
from jaxguard.checks._analyses.steps import writes
from jaxguard.checks._analyses.steps.dropped import dropped_results
from jaxguard.checks._analyses.steps.successors import Dropped, LostResult
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule

# For each kind of result: what it is called, what losing it does, and the remedy.
_WORDS = {
    LostResult.WRITE: (
        "the array with this write is",
        "a write gives a new array, and leaves the old one as it was",
        "keep the result, as in `x = x.at[i].set(v)`, and return it if it is state",
    ),
    LostResult.PARAMETERS: (
        "the new parameters are",
        "the step returns the old ones, so they never train",
        "return the updated parameters",
    ),
    LostResult.OPTIMIZER_STATE: (
        "the new optimizer state is",
        "every step starts from the same moments and the same count",
        "return the new state, and pass it to the next step",
    ),
    LostResult.STATISTICS: (
        "the new running statistics are",
        "the network trains, and an evaluation will normalise with its initial statistics",
        "return them with the loss, and store them in the state",
    ),
    LostResult.AVERAGE: (
        "the new average of the weights is",
        "the step returns the old one, which never follows them",
        "return the new average",
    ),
    LostResult.GRADIENT: (
        "this gradient is",
        "the step applies another one, and this one moves nothing",
        "apply it, or call the loss without `grad` if only its value is wanted",
    ),
    LostResult.OVERWRITTEN: (
        "the gradient of each turn but the last is",
        "the loop overwrites it, so only the last microbatch trains the model",
        "add it to the carry",
    ),
    LostResult.CLIPPING: (
        "the clipped values are",
        "the step goes on with the ones that were not clipped",
        "use the result of the clipping",
    ),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DiscardedResult(Suspicion):
    """`result` says what is lost, such as `"write"`, `"optimizer_state"` or `"gradient"`."""

    result: str


@rule(RuleKind.DISCARDED_RESULT)
def find(program: Program) -> Iterator[Suspicion]:
    first_places: dict[object, Place] = {}
    for dropped in dropped_results(program):
        subject, note, remedy = _WORDS[dropped.what]
        at = place_in(_lines(dropped))
        if dropped.what in (LostResult.OPTIMIZER_STATE, LostResult.STATISTICS):
            # An optimizer that is written out has a line for each moment, and loses them together.
            line = at["source"] or at["library"]
            at = first_places.setdefault((dropped.what, line and (line.file, line.function)), at)
        is_write = dropped.what is LostResult.WRITE
        is_dead_code = is_write and writes.is_left_over(dropped.value, program)
        yield DiscardedResult(
            severity=Severity.NOTE if is_dead_code else Severity.WARNING,
            kind=RuleKind.DISCARDED_RESULT,
            message=f"{subject} computed and then dropped",
            path=program.path(dropped.leaf) if dropped.leaf else None,
            notes=(note,),
            help=remedy,
            result=str(dropped.what),
            **at,
        )


def _lines(dropped: Dropped) -> list[Source]:
    """The stack of the line that gets the result, which may be far outside the one that made it."""
    lines = stack(dropped.value)
    depth = len(intent.gradient_call(dropped.value))
    if not depth:
        return lines
    if dropped.what in (LostResult.GRADIENT, LostResult.OVERWRITTEN):
        return lines[-depth:]  # The line that takes the gradient.
    if dropped.what is LostResult.STATISTICS:
        return lines[-depth - 1 :]  # The loss's call of the model, and not each of its layers.
    return lines
