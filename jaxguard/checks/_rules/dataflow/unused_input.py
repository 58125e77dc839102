"""A mask, segment ids, weights or the parameters are passed in, and affect nothing.

Then padding trains the model, packed documents read each other, or an evaluation reports on the
weights that it closed over. The rule tells what an argument is for from shapes and the flow of
data. It reports:

- Booleans with the batch's leading axis, if the function takes a loss over the batch, or attends or
  pools along their last axis.
- An integer for each position, or a float for each example or position, if the loss already has its
  labels. If the batch has other floats for each example, only a separate argument is reported.
- Any array that is made into a mask, or weighs the loss, if that result is then dropped.
- Model weights, if the function computes with others of the same shapes, which it closes over or
  draws anew.

Left alone:

- Keys, scalars, one integer for each example, and fields that are returned or computed anew.
- Labels in a prediction, and optimizer state or other weights in an evaluation.
- Arguments that feed only a metric which nobody needs.
- A record of which several fields are unused, such as a transition.
- One of the masks that split a graph's nodes.

Bad:

```python
def loss(w, x, y, mask):
    return jnp.mean((x @ w - y) ** 2)

report = jg.check(loss, jnp.ones(3), jnp.ones((8, 3)), jnp.ones(8), jnp.ones(8, bool))
```

Good:

```python
def loss(w, x, y, mask):
    return jnp.mean((x @ w - y) ** 2, where=mask)

report = jg.check(loss, jnp.ones(3), jnp.ones((8, 3)), jnp.ones(8), jnp.ones(8, bool))
```
"""

import dataclasses
from collections.abc import Iterator, Sequence

from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.data.batches import is_key, is_unused
from jaxguard.checks._analyses.data.fields import FieldRole, forgotten_fields
from jaxguard.checks._analyses.data.stand_ins import ignored_weights
from jaxguard.checks._analyses.source.places import Place, place, place_in, stack
from jaxguard.checks._analyses.steps.dropped import dropped_results, feeding
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_HARMS = {
    FieldRole.MASK: "what it should mask out counts like all the rest",
    FieldRole.SEGMENTS: "if these are segment ids or a mask, they keep no position from another",
    FieldRole.WEIGHTS: "if these are weights or a mask, all examples count alike",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnusedInput(Suspicion):
    """`role` is `"mask"`, `"segments"`, `"weights"` or `"parameters"`."""

    role: str


@rule(RuleKind.UNUSED_INPUT)
def find(program: Program) -> Iterator[Suspicion]:
    arrays = [leaf for leaf in program.graph.inputs if leaf.shape]
    unused = [leaf for leaf in arrays if is_unused(leaf) and not is_key(leaf)]
    if not unused:
        return
    replaced = _replaced(program)
    unused = [leaf for leaf in unused if leaf not in replaced]
    found = dict([*_ignored_parameters(unused, program), *_ignored_fields(unused, program)])
    if not found:
        return
    # What feeds only a dropped result is unused for that reason, and `discarded_result` says so.
    explained = feeding(each.value for each in dropped_results(program))
    yield from (finding for leaf, finding in found.items() if leaf not in explained)


def _replaced(program: Program) -> set[Value]:
    """The fields that the step returns computed anew. They are stored for the caller's sake."""
    outputs = program.graph.outputs
    returned = {slot.old for slot in program.state}
    for index in range(len(outputs)):
        returned.update(program.namesakes(index))
    return returned - set(map(ops.original, outputs))


def _ignored_fields(
    unused: Sequence[Value], program: Program
) -> Iterator[tuple[Value, UnusedInput]]:
    dead = [leaf for leaf in unused if not leaf.is_live and not program.is_declared_state(leaf)]
    for leaf, role, at in forgotten_fields(dead, program):
        finding = UnusedInput(
            kind=RuleKind.UNUSED_INPUT,
            message=f"{program.path(leaf)} ({leaf}) affects nothing",
            path=program.path(leaf),
            notes=(_HARMS[role],),
            help="apply it, or leave it out of the arguments",
            role=str(role),
            **place(at),
        )
        yield leaf, finding


def _ignored_parameters(
    unused: Sequence[Value], program: Program
) -> Iterator[tuple[Value, UnusedInput]]:
    ignored = ignored_weights(unused, program)
    if ignored is None:
        return
    path = program.trace.arguments.path(ignored.tree)
    finding = UnusedInput(
        kind=RuleKind.UNUSED_INPUT,
        message=f"the weights in {path} affect nothing",
        path=path,
        notes=("others of the same shapes are closed over or drawn anew, and used instead",),
        help="compute with the weights that are passed in",
        role="parameters",
        **_call_of_model(ignored.layer, program),
    )
    yield ignored.leaf, finding


def _call_of_model(use: Value, program: Program) -> Place:
    """The line of the checked function itself, where the wrong weights are picked."""
    lines, source = stack(use), program.source
    for depth, line in enumerate(lines):
        if source and (line.file, line.function) == (source.file, source.function):
            return place_in(lines[depth:])
    return place_in(lines)
