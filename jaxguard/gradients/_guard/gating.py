"""Running an optimizer whose step counts only if a condition holds, with no branch and no copy.

A GPU does that best with a select on each result: all of a leaf's work is then one kernel. A CPU
has a kernel for each result. There the update would read the old moments while the new ones are
written over them, and XLA would copy every moment first. So on a CPU each select comes right behind
the equation that gives the new moment, and the update, unused on a skip, reads the selected value.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxguard._core import versions
from jaxguard._core.body import Body
from jaxguard._ir import primitives
from jaxguard._ir.evaluator import Evaluator, as_written
from jaxguard._ir.graph import Graph, reach
from jaxguard._ir.nodes import Value
from jaxguard._ir.primitives import Kind
from jaxguard.gradients._leaves import PyTree
from jaxguard.gradients._xla import by_platform, disguised


class Gated(NamedTuple):
    """What the optimizer gave.

    Attributes:
        twins: The updates again, by elementwise operations that XLA does not share with the first.
            A CPU would store an update that two kernels read, and these it computes in passing.
    """

    updates: list[Any]
    twins: list[Any]
    state: PyTree


def gated(
    update: Callable[[], tuple[list[Any], PyTree]], state: PyTree, condition: jax.Array
) -> Gated:
    """`update()`'s updates, and its new state if `condition` holds or else `state`."""
    closed, (shapes, _) = jax.make_jaxpr(update, return_shape=True)()
    body, old_leaves = Body.of(closed), jax.tree.leaves(state)
    first = len(body.jaxpr.outvars) - len(old_leaves)
    state_vars = body.jaxpr.outvars[first:]

    # The select that a platform does not want has a constant condition, and XLA drops it.
    always = jnp.ones_like(condition)
    early, late = by_platform(
        cpu=lambda: (condition, always), accelerator=lambda: (always, condition)
    )
    computed = {var for eqn in body.jaxpr.eqns for var in eqn.outvars}
    selects: dict[Var, _Select] = {}
    new_values = Graph(body).outputs[first:]
    for var, value, old in zip(state_vars, new_values, old_leaves, strict=True):
        if isinstance(var, Var) and var in computed and var not in selects:
            if _is_stored_anyway(value):
                selects[var] = _Select(old, condition, always)
            else:
                selects[var] = _Select(old, early, late)

    gating = _Gating(selects)
    results = gating.run(body, [])
    updates = results[:first]
    twins = list(map(gating.twin, updates))
    new_leaves = []
    for var, new, old in zip(state_vars, results[first:], old_leaves, strict=True):
        select = selects.get(var) if isinstance(var, Var) else None
        pending = select.late if select and select.old is old else condition
        new_leaves.append(jnp.where(pending, new, old))

    treedef = jax.tree.structure(shapes)
    return Gated(
        jax.tree.unflatten(treedef, updates),
        jax.tree.unflatten(treedef, twins),
        jax.tree.unflatten(jax.tree.structure(state), new_leaves),
    )


class _Select(NamedTuple):
    """What a new leaf of the state falls back on, and its conditions before and after its use."""

    old: jax.Array
    early: jax.Array
    late: jax.Array


def _is_stored_anyway(moment: Value) -> bool:
    """Whether a reduction or a matmul reads it, as Muon's does. No one kernel does all that."""

    def later(value: Value) -> list[Value]:
        is_fused = value.operation.kind in (Kind.ELEMENTWISE, Kind.LAYOUT, Kind.IDENTITY)
        return value.users if is_fused or value is moment else []

    kinds = (value.operation.kind for value in reach([moment], later) if value is not moment)
    return bool(moment.shape) and not {Kind.REDUCTION, Kind.CONTRACTION}.isdisjoint(kinds)


class _Gating(Evaluator[Any]):
    """Selects each new leaf of the state as soon as it is computed."""

    def __init__(self, selects: dict[Var, _Select]) -> None:
        self._selects = selects
        # By the identity of an array that is computed entry by entry: it, and how.
        self._recipes: dict[int, tuple[Any, JaxprEqn, list[Any]]] = {}
        self._twins: dict[int, Any] = {}

    def equation(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name = versions.primitive_name(eqn)
        if name == "jit":
            with as_written(eqn):
                results = list(super().equation(eqn, operands))
        else:
            results = list(self.primitive(eqn, operands))
        if name in primitives.ELEMENTWISE and len(results) == 1:
            self._recipes[id(results[0])] = results[0], eqn, operands
        for index, var in enumerate(eqn.outvars):
            if select := self._selects.get(var):
                results[index] = jnp.where(select.early, results[index], select.old)
        return results

    def twin(self, x: Any) -> Any:
        """`x` again, computed anew from the nearest arrays that have to be stored anyway."""
        if not jnp.ndim(x):
            return x
        if id(x) not in self._recipes:
            return disguised(x)
        if id(x) not in self._twins:
            _, eqn, operands = self._recipes[id(x)]
            (self._twins[id(x)],) = self.primitive(eqn, list(map(self.twin, operands)))
        return self._twins[id(x)]
