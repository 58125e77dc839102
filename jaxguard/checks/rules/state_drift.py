"""State comes back with another dtype, weak type, shape, structure or sharding.

Feeding it to the next call traces and compiles the step again, for good if it keeps changing. A new
dtype also changes the numerics, and a donated buffer cannot be reused.

Left alone: results that are no updates of an argument, such as a loss to which a setting is added.
Shardings are compared where the trace shows them: on Explicit mesh axes, and for a result that is
constrained or has `out_shardings`.

Bad:

```python
def step(state, loss):
    return {"best": jnp.minimum(state["best"], loss)}

report = jg.check(step, {"best": float("inf")}, jnp.float32(1))
```

Good:

```python
def step(state, loss):
    return {"best": jnp.minimum(state["best"], loss)}

report = jg.check(step, {"best": jnp.float32("inf")}, jnp.float32(1))
```
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.tree_util import PyTreeDef

from jaxguard._core.findings import Source
from jaxguard._core.tracing import Keys, Leaves
from jaxguard.checks.analyses.graph import Value
from jaxguard.checks.analyses.state import Slot, Subtree
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, Suspicion, rule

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


@rule(RuleKind.STATE_DRIFT)
def find(program: Program) -> Iterator[Suspicion]:
    for subtree in program.subtrees:
        if not subtree.is_fed_back:
            continue
        for places, slot in subtree.slots.items():
            for attribute, before, after in _differences(*places, program)[:1]:
                yield _drift(
                    program.path(slot.old),
                    attribute,
                    before,
                    after,
                    _cause(slot, attribute, program),
                )
        if not program.is_library_wrapper:  # A library repacks what it passes through a jit.
            yield from _restructured(subtree, program)


def _drift(path: str | None, attribute: str, old: Any, new: Any, at: Source | None) -> StateDrift:
    return StateDrift(
        kind=RuleKind.STATE_DRIFT,
        message=f"{path} comes back with another {attribute}: {old} becomes {new}",
        source=at,
        path=path,
        notes=("the next call traces and compiles the step again",),
        help=_REMEDIES[attribute],
        attribute=attribute,
        before=str(old),
        after=str(new),
    )


def _differences(i: int, j: int, program: Program) -> list[tuple[str, Any, Any]]:
    jaxpr = program.trace.body.jaxpr
    old, new = jaxpr.invars[i].aval, jaxpr.outvars[j].aval
    if not isinstance(old, jax.core.ShapedArray) or not isinstance(new, jax.core.ShapedArray):
        return []
    was, now = ("weak" if aval.weak_type else "strong" for aval in (old, new))
    pairs = [
        ("dtype", old.dtype, new.dtype),
        ("shape", old.shape, new.shape),
        ("weak type", was, now),
    ]
    differences = [pair for pair in pairs if pair[1] != pair[2]]
    before, after = old.sharding, new.sharding
    if not after.mesh.explicit_axes:  # On Auto axes only the array and a constraint tell.
        given = program.trace.inputs[i]
        before = None if isinstance(given, jax.core.Tracer) else getattr(given, "sharding", None)
        after = _constraint(program.graph.outputs[j], program)
    known = isinstance(before, NamedSharding) and isinstance(after, NamedSharding)
    if known and _partitions(before) != _partitions(after):
        differences.append(("sharding", before.spec, after.spec))
    return differences


def _constraint(result: Value, program: Program) -> Any:
    outermost = result.scope.chain[0] if result.scope.chain and program.donated is None else None
    if outermost and outermost.eqn and "out_shardings" in outermost.eqn.params:
        declared = zip(outermost.results, outermost.eqn.params["out_shardings"], strict=True)
        sharding = next((sharding for value, sharding in declared if value is result), None)
        if isinstance(sharding, NamedSharding):
            return sharding
    return result.params["sharding"] if result.op == "sharding_constraint" else None


def _partitions(sharding: NamedSharding) -> dict[int, tuple[str, ...]]:
    entries = enumerate(sharding.spec)
    return {axis: (names,) if isinstance(names, str) else names for axis, names in entries if names}


def _cause(slot: Slot, attribute: str, program: Program) -> Source | None:
    """The line from which on the value has differed from the old one."""

    def trait(value: Value) -> Any:
        if attribute == "sharding":
            return _partitions(value.aval.sharding)
        return getattr(value.aval, attribute.replace(" ", "_"))

    culprit = slot.new
    for step in slot.lineage.steps if slot.lineage else ():
        if trait(step) == trait(slot.old):
            break
        culprit = step
    return culprit.source or program.source


def _restructured(subtree: Subtree, program: Program) -> Iterator[Suspicion]:
    arguments, results = program.trace.arguments, program.trace.results
    (old, old_start), (new, new_start) = (
        _structure(arguments, subtree.argument),
        _structure(results, subtree.result),
    )
    path = arguments.path(subtree.argument)
    if old != new:
        before = {keys[len(subtree.argument) :] for keys in _slice(arguments, old, old_start)}
        after = {keys[len(subtree.result) :] for keys in _slice(results, new, new_start)}
        if changed := sorted(before ^ after, key=str):
            states = ("a leaf", "absent") if changed[0] in before else ("absent", "a leaf")
            path = arguments.path(subtree.argument + changed[0])
            yield _drift(path, "structure", *states, program.source)
        else:
            yield _drift(path, "structure", *_first_difference(old, new), program.source)
        return
    for offset in range(old.num_leaves):
        values = arguments.static.get(old_start + offset), results.static.get(new_start + offset)
        if all(isinstance(value, int | float | str) for value in values) and values[0] != values[1]:
            path = arguments.path(arguments.keys[old_start + offset])
            yield _drift(path, "static value", *values, program.source)


def _structure(leaves: Leaves, prefix: Keys) -> tuple[PyTreeDef, int]:
    """The structure of the subtree at `prefix`, and the place of its first leaf."""
    start = next(i for i, keys in enumerate(leaves.keys) if keys[: len(prefix)] == prefix)
    structure, offset = leaves.structure, start
    for _ in prefix:
        for structure in structure.children():  # noqa: B020
            if offset < structure.num_leaves:
                break
            offset -= structure.num_leaves
    return structure, start


def _slice(leaves: Leaves, structure: PyTreeDef, start: int) -> list[Keys]:
    return list(leaves.keys[start : start + structure.num_leaves])


def _first_difference(old: PyTreeDef, new: PyTreeDef) -> tuple[str, str]:
    if old.node_data() == new.node_data():
        for pair in zip(old.children(), new.children(), strict=False):
            if pair[0] != pair[1]:
                return _first_difference(*pair)
    (a, a_data), (b, b_data) = (tree.node_data() or (object, None) for tree in (old, new))
    if a is not b:
        return a.__name__, b.__name__
    return f"{a.__name__} with {a_data!r:.80}", f"one with {b_data!r:.80}"
