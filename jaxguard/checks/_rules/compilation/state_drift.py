"""State comes back with another dtype, shape, structure or sharding.

Feeding that state to the next call traces and compiles the step again, and does so in every call if
the state keeps changing. A new dtype also changes the numerics, and a donated buffer cannot be
reused.

Two changes cost one more compile and nothing else, and get a note: a Python number that comes back
as an array, and a `None` that is filled in, unless the state is being trained.

Shardings are compared where the trace shows them: on Explicit mesh axes, and for a result that is
constrained or has `out_shardings`.

Merging a float32 adapter into bfloat16 weights, as in `w + a @ b`, traces like a step that widens
them, and is reported. Cast the result back, or declare the weights as `data`.

Left alone (see [state and data](checks.md#state-and-data)):

- Results that are no updates of an argument, such as a loss to which a setting is added.
- A batch that comes back prepared.
- Operands that come back within a larger tree of their kind, as the blocks of a matrix do.

Bad:

```python
def step(state, x):
    return {"mean": 0.9 * state["mean"] + 0.1 * x.mean(0, keepdims=True)}

report = jg.check(step, {"mean": jnp.zeros(4)}, jnp.ones((8, 4)))
```

Good:

```python
def step(state, x):
    return {"mean": 0.9 * state["mean"] + 0.1 * x.mean(0)}

report = jg.check(step, {"mean": jnp.zeros(4)}, jnp.ones((8, 4)))
```
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.tree_util import PyTreeDef

from jaxguard._core.findings import Severity
from jaxguard._core.tracing import Keys, Leaves
from jaxguard._ir.axes import mesh_axes
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.source.places import place
from jaxguard.checks._analyses.steps.lineage import Slot, lineages
from jaxguard.checks._analyses.steps.state import Feedback, Subtree
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_STRENGTHS = {True: "weak", False: "strong"}
_REMEDIES = {
    "dtype": "cast the result back, or start the state in the dtype that it ends in",
    "weak type": "start it as an array with a dtype, such as `jnp.float32(x)`, not a Python number",
    "shape": "start the state in its final shape, and write into it",
    "sharding": "reshard the result like the argument, or start the state sharded as it ends",
    "structure": "start the state with every leaf that it will have, in the same containers",
    "static value": "keep it in an array, so that it is traced",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class StateDrift(Suspicion):
    attribute: str
    before: str
    after: str


class _LeafChange(NamedTuple):
    attribute: str
    before: Any
    after: Any


@rule(RuleKind.STATE_DRIFT)
def find(program: Program) -> Iterator[Suspicion]:
    settling, asked_for = [], _constraints(program)
    for subtree in program.subtrees:
        if _is_a_construction(subtree):
            continue
        for (argument, result), slot in subtree.slots.items():
            if not _is_state(slot, subtree):
                continue
            change = _change(argument, result, program, asked_for)
            if change is None:
                continue
            if _settles(slot, change):
                settling.append(_drift(program.path(slot.old), change, severity=Severity.NOTE))
            else:
                yield _drift(program.path(slot.old), change, _cause(slot, change.attribute))
        # A library repacks what it passes through a jit.
        if subtree.fed_back is Feedback.SURELY and not program.is_library_wrapper:
            yield from _restructured(subtree, program)
    # These all come from how the state was first made. With one message they merge into one note.
    for note in settling:
        yield dataclasses.replace(settling[0], path=note.path)


def _drift(
    path: str | None,
    change: _LeafChange,
    cause: Value | None = None,
    severity: Severity = Severity.WARNING,
) -> StateDrift:
    attribute, before, after = change
    return StateDrift(
        kind=RuleKind.STATE_DRIFT,
        severity=severity,
        message=f"{path} comes back with another {attribute}: {before} becomes {after}",
        path=path,
        notes=("the next call traces and compiles the step again",),
        help=_REMEDIES[attribute],
        attribute=attribute,
        before=str(before),
        after=str(after),
        **place(cause),
    )


def _is_a_construction(subtree: Subtree) -> bool:
    """Whether a tree that only looks like state is a part of a larger one, as in a block matrix.

    State that grows, as a cache or a history does, is appended to along one axis.
    """
    if subtree.fed_back is not Feedback.LIKELY:
        return False
    for old, new, _ in subtree.slots.values():
        changed = sum(before != after for before, after in zip(old.shape, new.shape, strict=False))
        if len(old.shape) == len(new.shape) and changed > 1:
            return True
    return False


def _is_state(slot: Slot, subtree: Subtree) -> bool:
    if subtree.fed_back is Feedback.LIKELY:
        # It may be a batch, whose pixels become floats and whose labels are replaced.
        return slot.is_update and ops.is_float(slot.old.dtype)
    # An attack or a saliency map differentiates too, with respect to an image.
    converts_pixels = slot.old.dtype == np.uint8 and ops.is_float(slot.new.dtype)
    if converts_pixels and len(subtree.slots) == 1:
        return False
    return subtree.is_fed_back


def _settles(slot: Slot, change: _LeafChange) -> bool:
    """Whether only the first call differs, and gives the same numbers as if it did not."""
    if change.attribute == "dtype":
        # A Python number that ends in half precision loses digits, which changes the results.
        return bool(slot.old.aval.weak_type) and not ops.is_half(slot.new.dtype)
    return change.attribute == "weak type"


def _change(
    argument: int, result: int, program: Program, asked_for: Mapping[Value, Any]
) -> _LeafChange | None:
    """The gravest difference between the input and the output at these places."""
    jaxpr = program.trace.body.jaxpr
    old, new = jaxpr.invars[argument].aval, jaxpr.outvars[result].aval
    if old is new and not asked_for:  # JAX keeps one object for equal types.
        return None
    if not isinstance(old, jax.core.ShapedArray) or not isinstance(new, jax.core.ShapedArray):
        return None
    if old.shape != new.shape:
        return _LeafChange("shape", old.shape, new.shape)
    if old.dtype != new.dtype:
        return _LeafChange("dtype", old.dtype, new.dtype)

    before, after = old.sharding, new.sharding
    if not after.mesh.explicit_axes:  # On Auto axes only the array and a constraint tell.
        before = _sharding_of(program.trace.inputs[argument])
        after = asked_for.get(program.graph.outputs[result])
    are_known = isinstance(before, NamedSharding) and isinstance(after, NamedSharding)
    if are_known and _partitions(before) != _partitions(after):
        return _LeafChange("sharding", before.spec, after.spec)
    if old.weak_type != new.weak_type:
        return _LeafChange("weak type", _STRENGTHS[old.weak_type], _STRENGTHS[new.weak_type])
    return None


def _sharding_of(given: Any) -> Any:
    if isinstance(given, jax.core.Tracer):
        return None  # It lies on no device yet.
    return getattr(given, "sharding", None)


def _constraints(program: Program) -> dict[Value, Any]:
    """The shardings that the program asks for."""
    asked_for = {v: v.params["sharding"] for v in program.graph.values("sharding_constraint")}
    for jit in program.outermost_jits:
        eqn: Any = jit.eqn
        for value, sharding in zip(jit.results, eqn.params["out_shardings"], strict=True):
            if isinstance(sharding, NamedSharding):
                asked_for[value] = sharding
    return asked_for


def _partitions(sharding: NamedSharding) -> dict[int, tuple[Any, ...]]:
    return {axis: mesh_axes(names) for axis, names in enumerate(sharding.spec) if names}


def _cause(slot: Slot, attribute: str) -> Value:
    """The earliest step after which the value keeps differing from the old one in `attribute`."""

    def trait(value: Value) -> Any:
        if attribute == "sharding":
            return _partitions(value.aval.sharding)
        return getattr(value, attribute)

    if slot.lineage is None:
        return slot.new
    culprit = slot.new
    for step in slot.lineage.steps:  # These lead from the new value back to the old one.
        if trait(step) == trait(slot.old):
            break
        culprit = step
    return culprit


def _restructured(subtree: Subtree, program: Program) -> Iterator[Suspicion]:
    """The changes to a subtree's structure, or else to its static leaves."""
    arguments, results = program.trace.arguments, program.trace.results
    old, old_places = _structure(arguments, subtree.argument)
    new, new_places = _structure(results, subtree.result)
    if old == new:
        yield from _static_changes(old_places, new_places, program)
        return

    old_keys = {arguments.keys[i][len(subtree.argument) :] for i in old_places}
    new_keys = {results.keys[j][len(subtree.result) :] for j in new_places}
    if old_keys == new_keys:  # The same leaves lie in other containers.
        change = _LeafChange("structure", *_first_difference(old, new))
        yield _drift(arguments.path(subtree.argument), change)
        return
    if lost := old_keys - new_keys:
        path = arguments.path(subtree.argument + min(lost, key=str))
        yield _drift(path, _LeafChange("structure", "a leaf", "absent"))
        return
    added = new_keys - old_keys
    if gained := [keys for keys in added if not _is_rejoined(subtree.result + keys, program)]:
        path = arguments.path(subtree.argument + min(gained, key=str))
        # A sampler's empty field is filled once. An optimizer's first step also computes otherwise.
        only_fills_none = old.num_nodes >= new.num_nodes
        is_harmless = only_fills_none and not _is_trained(subtree, program)
        severity = Severity.NOTE if is_harmless else Severity.WARNING
        yield _drift(path, _LeafChange("structure", "absent", "a leaf"), severity=severity)


def _static_changes(old_places: range, new_places: range, program: Program) -> Iterator[Suspicion]:
    arguments, results = program.trace.arguments, program.trace.results
    for old_place, new_place in zip(old_places, new_places, strict=True):
        before, after = arguments.static.get(old_place), results.static.get(new_place)
        # Comparing other objects would run the user's `__eq__`.
        are_plain = all(isinstance(value, int | float | str) for value in (before, after))
        if are_plain and before != after:
            path = arguments.path(arguments.keys[old_place])
            yield _drift(path, _LeafChange("static value", before, after))


def _is_trained(subtree: Subtree, program: Program) -> bool:
    """Whether the step differentiates, and updates a leaf of `subtree` unconditionally."""
    if not program.differentiates:
        return False
    updates = [slot.lineage for slot in subtree.slots.values() if slot.lineage and slot.is_update]
    return any(not update.has(*ops.CHOICES, "carry") for update in updates)


def _is_rejoined(result: Keys, program: Program) -> bool:
    """Whether `result` comes from another argument, which the caller split off and will again."""
    if result not in program.output_keys:
        return False
    j = program.output_keys.index(result)
    ancestors = lineages(program.graph.outputs[j], program.ranges)
    return any(namesake in ancestors for namesake in program.namesakes(j))


def _structure(leaves: Leaves, prefix: Keys) -> tuple[PyTreeDef, range]:
    """The structure of the subtree at `prefix`, and the places of its leaves."""
    start = next(i for i, keys in enumerate(leaves.keys) if keys[: len(prefix)] == prefix)
    # A treedef cannot be indexed by keys, so each step takes the child that holds the first leaf.
    structure, offset = leaves.structure, start
    for _ in prefix:
        for child in structure.children():
            if offset < child.num_leaves:
                structure = child
                break
            offset -= child.num_leaves
    return structure, range(start, start + structure.num_leaves)


def _first_difference(old: PyTreeDef, new: PyTreeDef) -> tuple[str, str]:
    """Words for the first node at which two structures differ, as it was and as it is."""
    if old.node_data() == new.node_data():
        for old_child, new_child in zip(old.children(), new.children(), strict=False):
            if old_child != new_child:
                return _first_difference(old_child, new_child)
    old_type, old_data = old.node_data() or (object, None)
    new_type, new_data = new.node_data() or (object, None)
    if old_type is not new_type:
        return old_type.__name__, new_type.__name__
    return f"{old_type.__name__} with {old_data!r:.80}", f"one with {new_data!r:.80}"
