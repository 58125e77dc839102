"""Rewriting a program so that the statistics of its marked values become one more result."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import Sharding

from jaxguard._core import versions
from jaxguard._core.body import Body
from jaxguard._ir.control import Call, Scan, ShardMap, While, control_of, inner_jaxprs, walk
from jaxguard._ir.evaluator import Evaluator, as_written, where_leading
from jaxguard.recording._capture.columns import is_probe
from jaxguard.recording._capture.flow import Fact
from jaxguard.recording._capture.layout import Layout
from jaxguard.recording._capture.statistics import measure, merge
from jaxguard.recording._store.records import EMPTY_ROWS, Column, Makeup

# Below this size, starting a kernel costs more than copying the tensor next to its peers.
_LARGEST_STACKED = 2**12
# On a CPU, XLA fuses what makes the operands into a concatenation of at most this many.
_MOST_FUSED = 8


Table: TypeAlias = tuple[Sequence[Column], jax.Array]
"""Columns, and their rows along the last axis but one."""


class Legend(NamedTuple):
    """What the rows of a compiled step stand for, and the inputs that its gradients depend on."""

    columns: tuple[Column, ...] = ()
    lineages: tuple[tuple[str, Makeup], ...] = ()
    differentiated: tuple[int, ...] = ()


def harvest(body: Body, inputs: Sequence[Any]) -> tuple[list[Any], Legend, jax.Array]:
    """Run `body` without its probes: its results, and rows by step and column, with their legend.

    There is one step, unless `body` holds a training loop.
    """
    layout = Layout(body.jaxpr)
    columns = layout.within(body.jaxpr) + layout.missing
    by_step: list[Table] = []
    *results, rows = _Harvester(layout, columns, by_step).run(body, inputs)
    if by_step:
        columns, rows = _with_the_loop(by_step, columns, rows)
    return results, Legend(tuple(columns), layout.lineages, tuple(layout.differentiated)), rows


def _with_the_loop(
    by_step: Sequence[Table], columns: Sequence[Column], rows: jax.Array
) -> tuple[list[Column], jax.Array]:
    """What is measured outside the loop goes with its last turn."""
    looped = [column for names, _ in by_step for column in names]
    inside = set(looped)
    outside = np.array([i for i, column in enumerate(columns) if column not in inside], np.int32)
    turns = len(by_step[0][1])
    before = jnp.broadcast_to(EMPTY_ROWS, (turns - 1, len(outside), EMPTY_ROWS.size))
    tables = [*(_here(table) for _, table in by_step), jnp.concatenate([before, rows[:, outside]])]
    return looped + [columns[i] for i in outside.tolist()], jnp.concatenate(tables, axis=1)


def specified(shardings: Iterable[Any]) -> list[Sharding | None]:
    """The shardings of a jit's equation, as `jax.jit` takes them."""
    return [sharding if isinstance(sharding, Sharding) else None for sharding in shardings]


@dataclasses.dataclass
class _Harvester(Evaluator[Any]):
    """Runs the jaxprs of one equation. Each gives one more result: a row for each of `columns`.

    The rows have a first axis of size 1, along which a scan or a `shard_map` puts them together.

    Attributes:
        layout: What to measure in the whole step.
        columns: Those that are measured within.
        by_step: Gets the tables that have a row for each turn of the training loop.
        recomputing: Inside a backward pass that repeats values which were measured before.
        manual_axes: The axes of the enclosing `shard_map`s that track what varies along them.
    """

    layout: Layout
    columns: Sequence[Column]
    by_step: list[Table]
    recomputing: bool = False
    manual_axes: tuple[Any, ...] = ()

    def run(self, body: Body, inputs: Sequence[Any]) -> list[Any]:
        self._tensors: list[tuple[Column, Any]] = []
        self._tables: list[Table] = []
        self._jaxpr = body.jaxpr
        results = super().run(body, inputs)
        tensors, tables = self._tensors, self._tables
        del self._tensors, self._tables  # Their tracers must not outlive this trace.
        with jax.named_scope("jaxguard.statistics"):
            return [*results, self._gather([*self._measure(tensors), *tables])]

    def equation(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if is_probe(eqn):
            if id(eqn) in self.layout.assigned and not (self.recomputing and _is_forward(eqn)):
                self._take(eqn, operands[0])
            return operands[:1]
        is_around_the_loop = any(eqn is each for each in self.layout.loop)
        if control_of(eqn) is None or not (is_around_the_loop or _has_probes(eqn)):
            return self.primitive(eqn, operands)
        inner = dataclasses.replace(self, columns=self.layout.inside(eqn))
        with as_written(eqn), eqn.ctx.manager:
            *results, rows = Evaluator.equation(inner, eqn, operands)
        self._tables.append((self.layout.of(eqn), _here(rows)[0]))
        return results

    def _take(self, probe: JaxprEqn, x: Any) -> None:
        column, axis = self.layout.assigned[id(probe)], self.layout.split_axis(probe)
        with jax.named_scope("jaxguard.statistics"), _on_its_mesh(x):
            if not self.layout.facts(probe) & Fact.VARIES:
                x = lax.optimization_barrier(x)  # XLA would reduce a constant as it compiles.
            if self.layout.is_by_step(probe):
                self.by_step.append(([column], _whole_on_each_device(measure(x))[:, None]))
            elif axis is None:
                # A CPU reads a transposed tensor entry by entry. Turned back, it is read as stored.
                order = None if _can_stack(x) else self.layout.stored_order(probe, self._jaxpr)
                self._tensors.append((column, x if order is None else lax.transpose(x, order)))
            else:
                parts = self._once(_whole_on_each_device(measure(jnp.moveaxis(x, axis, 0))))
                rows = jnp.concatenate([merge(parts)[None], parts])
                self._tables.append((self.layout.of(probe), rows))

    def call(self, call: Call, operands: list[Any]) -> Sequence[Any]:
        eqn = self.enclosing[-1]
        name = versions.primitive_name(eqn)
        # The rows of the loop leave by `by_step`, which they could not do from another trace.
        if name == "jit" and not any(eqn is each for each in self.layout.loop):
            return _jit(functools.partial(self.run, call.body), eqn, operands)
        if name == "remat2" and eqn.params.get("differentiated"):
            self.recomputing = True
            return self.run(call.body, _behind_barrier(eqn, operands))
        # Differentiation is over, so a custom derivative rule has no more to say.
        return self.run(call.body, operands)

    def scan(self, scan: Scan, operands: list[Any]) -> Sequence[Any]:
        *results, rows = super().scan(scan, operands)
        rows = rows[:, 0]
        if self.layout.loop and self.enclosing[-1] is self.layout.loop[-1]:
            self.by_step.append((self.columns, rows))
            return [*results, rows[:1, :0]]
        split = np.array(self.layout.by_layer(scan, list(self.columns)), np.int32)
        layers = rows[:, split].reshape(-1, EMPTY_ROWS.size)
        return [*results, jnp.concatenate([merge(rows), layers])[None]]

    def while_loop(self, loop: While, operands: list[Any]) -> Sequence[Any]:
        cond_consts, body_consts, initial = loop.split(operands)

        # The test's answer is carried, so that it runs once a turn, and its callbacks too.
        def turn(state: list[Any]) -> list[Any]:
            *before, active, earlier_rows = state
            *carry, rows = self.run(loop.body, [*body_consts, *before])
            if jnp.ndim(active):
                carry = list(map(functools.partial(where_leading, active), carry, before))
            active, test_rows = self.run(loop.cond, [*cond_consts, *carry])
            return [*carry, active, merge(jnp.concatenate([earlier_rows, rows, test_rows]))[None]]

        start = [*initial, *self.run(loop.cond, [*cond_consts, *initial])]
        *final, _, rows = lax.while_loop(lambda state: jnp.any(state[-2]), turn, start)
        return [*final, rows]

    def shard_map(self, call: ShardMap, operands: list[Any]) -> Sequence[Any]:
        self.manual_axes = self.manual_axes + call.axes if call.is_checked else ()
        with_rows = dataclasses.replace(call, out_specs=(*call.out_specs, jax.P(call.axes)))
        *results, rows = super().shard_map(with_rows, operands)
        return [*results, merge(rows)[None]]

    def _measure(self, tensors: Sequence[tuple[Column, Any]]) -> list[Table]:
        groups = collections.defaultdict(list)
        for index, (column, x) in enumerate(tensors):
            groups[jax.typeof(x) if _can_stack(x) else index].append((column, x))
        tables: list[Table] = []
        for group in groups.values():
            columns, alike = zip(*group, strict=True)
            with _on_its_mesh(alike[0]):
                tables.append((columns, self._once(measure(_stacked(alike)))))
        return tables

    def _once(self, rows: Any) -> jax.Array:
        """Inside `shard_map`, keep only the first device's copy of what several devices hold."""
        for axis in self.manual_axes:
            if axis not in jax.typeof(rows).manual_axis_type.varying:
                rows = jnp.where(lax.axis_index(axis) == 0, rows, EMPTY_ROWS)
        return jnp.asarray(rows)

    def _gather(self, tables: Sequence[Table]) -> jax.Array:
        """One row for each column, of everything that was measured under its name."""
        rows = jnp.concatenate([self._once(EMPTY_ROWS), *(_here(rows) for _, rows in tables)])
        positions = collections.defaultdict(list)
        for position, column in enumerate((c for names, _ in tables for c in names), start=1):
            positions[column].append(position)
        repeated = [column for column, found in positions.items() if len(found) > 1]
        merged = [merge(rows[np.array(positions[column])])[None] for column in repeated]
        positions.update({column: [len(rows) + i] for i, column in enumerate(repeated)})
        order = np.array([positions.get(column, [0])[0] for column in self.columns], np.int32)
        return jnp.concatenate([rows, *merged])[order][None]


def _stacked(tensors: Sequence[Any]) -> jax.Array:
    """A few at a time, so that a tensor which exists only inside other kernels gets none itself."""
    if len(tensors) <= _MOST_FUSED**2:
        return jnp.stack(tensors)
    starts = range(0, len(tensors), _MOST_FUSED)
    stacks = [jnp.stack(tensors[start : start + _MOST_FUSED]) for start in starts]
    return jnp.concatenate(lax.optimization_barrier(stacks))  # Or XLA makes them one again.


def _can_stack(x: Any) -> bool:
    """On an Auto axis, stacking would tie the tensors' shardings together, and so change them."""
    return jnp.size(x) <= _LARGEST_STACKED and not jax.typeof(x).sharding.mesh.auto_axes


def _whole_on_each_device(rows: jax.Array) -> jax.Array:
    """Rows of members that lie along an Explicit axis of the mesh are split along it too."""
    sharding = jax.typeof(rows).sharding
    if not any(sharding.spec):
        return rows
    whole: jax.Array = jax.reshard(rows, sharding.update(spec=jax.P()))
    return whole


def _is_of_a_region(x: Any) -> bool:
    """Whether it was made under `auto_axes` or `explicit_axes`, and this code runs outside that."""
    own, current = jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh()
    return not (own.empty or current.empty or own == current)


def _on_its_mesh(x: Any) -> AbstractContextManager[Any]:
    if not _is_of_a_region(x):
        return nullcontext()
    return jax.sharding.use_abstract_mesh(jax.typeof(x).sharding.mesh)


def _here(rows: jax.Array) -> jax.Array:
    """The rows, on the mesh that is current."""
    if not _is_of_a_region(rows):
        return rows
    moved: jax.Array = jax.reshard(rows, jax.P())
    return moved


def _has_probes(eqn: JaxprEqn) -> bool:
    return any(is_probe(inner) for jaxpr in inner_jaxprs(eqn) for inner, _ in walk(jaxpr))


def _is_forward(probe: JaxprEqn) -> bool:
    return bool(probe.params["phase"] == "value")


def _jit(run: Callable[..., list[Any]], eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    def named(*inputs: Any) -> list[Any]:
        return run(inputs)

    named.__name__ = eqn.params["name"]
    jitted = jax.jit(
        named,
        in_shardings=specified(eqn.params["in_shardings"]),
        out_shardings=[*specified(eqn.params["out_shardings"]), None],
    )
    return list(jitted(*operands))


def _behind_barrier(remat: JaxprEqn, operands: list[Any]) -> list[Any]:
    """Keep XLA from reusing the forward pass's values, which would undo the saving of memory."""
    hidden = np.broadcast_to(remat.params["prevent_cse"], len(operands))
    behind = iter(lax.optimization_barrier([x for x, h in zip(operands, hidden, strict=True) if h]))
    return [next(behind) if h else x for x, h in zip(operands, hidden, strict=True)]
