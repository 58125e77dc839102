"""State comes back with another dtype, shape, structure or sharding.

Feeding it to the next call traces and compiles the step again, for good if it keeps changing. A new
dtype also changes the numerics, and a donated buffer cannot be reused. A Python number that comes
back as an array costs one more compile and nothing else, so that is a note. So is a `None` that is
filled in, unless the state is being trained.

Left alone: results that are no updates of an argument, such as a loss to which a setting is added,
and a batch that comes back prepared. See [state and data](checks.md#state-and-data). Shardings are
compared where the trace shows them: on Explicit mesh axes, and for a result that is constrained or
has `out_shardings`.

Merging a float32 adapter into bfloat16 weights, as in `w + a @ b`, traces like a step that widens
them, and is reported. Cast the result back, or declare the weights as `data`.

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
        for (i, j), slot in subtree.slots.items():
            if not _is_state(slot, subtree):
                continue
            change = _change(i, j, program, asked_for)
            if change is None:
                continue
            if _settles(slot, change):
                settling.append(_drift(program.path(slot.old), change, severity=Severity.NOTE))
            else:
                yield _drift(program.path(slot.old), change, _cause(slot, change.attribute))
        # A library repacks what it passes through a jit.
        if subtree.fed_back is Feedback.SURELY and not program.is_library_wrapper:
            yield from _restructured(subtree, program)
    # Their one cause is how the state was first made.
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


def _change(i: int, j: int, program: Program, asked_for: Mapping[Value, Any]) -> _LeafChange | None:
    """The gravest difference between an input and an output."""
    jaxpr = program.trace.body.jaxpr
    old, new = jaxpr.invars[i].aval, jaxpr.outvars[j].aval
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
        before = _sharding_of(program.trace.inputs[i])
        after = asked_for.get(program.graph.outputs[j])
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
    """The step from which on the value has differed from the old one."""

    def trait(value: Value) -> Any:
        if attribute == "sharding":
            return _partitions(value.aval.sharding)
        return getattr(value, attribute)

    culprit = slot.new
    for step in slot.lineage.steps if slot.lineage else ():
        if trait(step) == trait(slot.old):
            break
        culprit = step
    return culprit


def _restructured(subtree: Subtree, program: Program) -> Iterator[Suspicion]:
    arguments, results = program.trace.arguments, program.trace.results
    old, old_places = _structure(arguments, subtree.argument)
    new, new_places = _structure(results, subtree.result)
    if old == new:
        for i, j in zip(old_places, new_places, strict=True):
            before, after = arguments.static.get(i), results.static.get(j)
            # Comparing other objects would run the user's `__eq__`.
            are_plain = all(isinstance(value, int | float | str) for value in (before, after))
            if are_plain and before != after:
                yield _drift(
                    arguments.path(arguments.keys[i]), _LeafChange("static value", before, after)
                )
        return

    had = {arguments.keys[i][len(subtree.argument) :] for i in old_places}
    has = {results.keys[j][len(subtree.result) :] for j in new_places}
    if had == has:
        change = _LeafChange("structure", *_first_difference(old, new))
        yield _drift(arguments.path(subtree.argument), change)
    elif lost := had - has:
        path = arguments.path(subtree.argument + min(lost, key=str))
        yield _drift(path, _LeafChange("structure", "a leaf", "absent"))
    elif gained := [keys for keys in has - had if not _is_rejoined(subtree.result + keys, program)]:
        path = arguments.path(subtree.argument + min(gained, key=str))
        # A sampler's empty field is filled once. An optimizer's first step also computes otherwise.
        is_harmless = old.num_nodes >= new.num_nodes and not _is_trained(subtree, program)
        severity = Severity.NOTE if is_harmless else Severity.WARNING
        yield _drift(path, _LeafChange("structure", "absent", "a leaf"), severity=severity)


def _is_trained(subtree: Subtree, program: Program) -> bool:
    """Whether a step that differentiates updates some of it whatever happens."""
    updates = [slot.lineage for slot in subtree.slots.values() if slot.lineage and slot.is_update]
    return program.differentiates and any(not each.has(*ops.CHOICES, "carry") for each in updates)


def _is_rejoined(result: Keys, program: Program) -> bool:
    """Whether it is a leaf of another argument, which the caller split off and will again."""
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
    if old.node_data() == new.node_data():
        for old_child, new_child in zip(old.children(), new.children(), strict=False):
            if old_child != new_child:
                return _first_difference(old_child, new_child)
    old_type, old_data = old.node_data() or (object, None)
    new_type, new_data = new.node_data() or (object, None)
    if old_type is not new_type:
        return old_type.__name__, new_type.__name__
    return f"{old_type.__name__} with {old_data!r:.80}", f"one with {new_data!r:.80}"
