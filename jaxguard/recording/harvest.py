"""Rewriting a program so that the statistics of its marked values become one more result."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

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
from jaxguard.recording.columns import assign_columns, is_probe
from jaxguard.recording.records import Column
from jaxguard.recording.statistics import EMPTY_ROWS, measure, merge

# Below this size, starting a kernel costs more than copying the tensor next to its peers.
_LARGEST_STACKED = 2**12


def harvest(body: Body, inputs: Sequence[Any]) -> tuple[list[Any], list[Column], jax.Array]:
    """Run `body` without its probes: its results, the columns that it measures, and their rows."""
    assigned, missing = assign_columns(body.jaxpr)
    columns = _columns_in([body.jaxpr], assigned) + missing
    *results, rows = _Harvester(assigned, columns).run(body, inputs)
    return results, columns, rows[0]


def specified(shardings: Iterable[Any]) -> list[Sharding | None]:
    """The shardings of a jit's equation, as `jax.jit` takes them."""
    return [sharding if isinstance(sharding, Sharding) else None for sharding in shardings]


@dataclasses.dataclass
class _Harvester(Evaluator[Any]):
    """Runs the jaxprs of one equation. Each gives one more result: a row for each of `columns`.

    The rows have a first axis of size 1, along which a scan or a `shard_map` puts them together.

    Attributes:
        assigned: The column of each probe, by the `id` of its equation.
        columns: Those that are measured within.
        recomputing: Inside a backward pass that repeats values which were measured before.
        manual_axes: The axes of the enclosing `shard_map`s that track what varies along them.
    """

    assigned: Mapping[int, Column]
    columns: Sequence[Column]
    recomputing: bool = False
    manual_axes: tuple[Any, ...] = ()

    def run(self, body: Body, inputs: Sequence[Any]) -> list[Any]:
        self._tensors: list[tuple[Column, Any]] = []
        self._tables: list[tuple[Sequence[Column], jax.Array]] = []
        results = super().run(body, inputs)
        with jax.named_scope("jaxguard.statistics"):
            return [*results, self._gather([*self._measure(self._tensors), *self._tables])]

    def equation(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if is_probe(eqn):
            if id(eqn) in self.assigned and not (self.recomputing and _is_forward(eqn)):
                self._tensors.append((self.assigned[id(eqn)], operands[0]))
            return operands[:1]
        if control_of(eqn) is None or not _has_probes(eqn):
            return self.primitive(eqn, operands)
        inner = dataclasses.replace(self, columns=_columns_in(inner_jaxprs(eqn), self.assigned))
        with as_written(eqn):
            *results, rows = Evaluator.equation(inner, eqn, operands)
        self._tables.append((inner.columns, rows[0]))
        return results

    def call(self, call: Call, operands: list[Any]) -> Sequence[Any]:
        eqn = self.enclosing[-1]
        name = versions.primitive_name(eqn)
        if name == "jit":
            return _jit(functools.partial(self.run, call.body), eqn, operands)
        if name == "remat2" and eqn.params.get("differentiated"):
            self.recomputing = True
            return self.run(call.body, _behind_barrier(eqn, operands))
        # Differentiation is over, so a custom derivative rule has no more to say.
        return self.run(call.body, operands)

    def scan(self, scan: Scan, operands: list[Any]) -> Sequence[Any]:
        *results, rows = super().scan(scan, operands)
        return [*results, merge(rows[:, 0])[None]]

    def while_loop(self, loop: While, operands: list[Any]) -> Sequence[Any]:
        cond_consts, body_consts, initial = loop.split(operands)

        def goes_on(state: list[Any]) -> Any:
            return self.run(loop.cond, [*cond_consts, *state[:-1]])[0]

        def turn(state: list[Any]) -> list[Any]:
            *before, earlier_rows = state
            *carry, rows = self.run(loop.body, [*body_consts, *before])
            active = goes_on(state)
            if jnp.ndim(active):
                carry = list(map(functools.partial(where_leading, active), carry, before))
            return [*carry, merge(jnp.concatenate([earlier_rows, rows]))[None]]

        start = [*initial, self._gather([])]
        return list(lax.while_loop(lambda state: jnp.any(goes_on(state)), turn, start))

    def shard_map(self, call: ShardMap, operands: list[Any]) -> Sequence[Any]:
        self.manual_axes = self.manual_axes + call.axes if call.is_checked else ()
        with_rows = dataclasses.replace(call, out_specs=(*call.out_specs, jax.P(call.axes)))
        *results, rows = super().shard_map(with_rows, operands)
        return [*results, merge(rows)[None]]

    def _measure(
        self, tensors: Sequence[tuple[Column, Any]]
    ) -> list[tuple[Sequence[Column], jax.Array]]:
        groups = collections.defaultdict(list)
        for index, (column, x) in enumerate(tensors):
            groups[jax.typeof(x) if _can_stack(x) else index].append((column, x))
        return [
            ([column for column, _ in group], self._once(measure(jnp.stack([x for _, x in group]))))
            for group in groups.values()
        ]

    def _once(self, rows: Any) -> jax.Array:
        """Inside `shard_map`, keep only the first device's copy of what several devices hold."""
        for axis in self.manual_axes:
            if axis not in jax.typeof(rows).manual_axis_type.varying:
                rows = jnp.where(lax.axis_index(axis) == 0, rows, EMPTY_ROWS)
        return jnp.asarray(rows)

    def _gather(self, tables: Sequence[tuple[Sequence[Column], jax.Array]]) -> jax.Array:
        """One row for each column, of everything that was measured under its name."""
        rows = jnp.concatenate([self._once(EMPTY_ROWS), *(rows for _, rows in tables)])
        positions = collections.defaultdict(list)
        for position, column in enumerate((c for names, _ in tables for c in names), start=1):
            positions[column].append(position)
        repeated = [column for column, found in positions.items() if len(found) > 1]
        merged = [merge(rows[np.array(positions[column])])[None] for column in repeated]
        positions.update({column: [len(rows) + i] for i, column in enumerate(repeated)})
        order = np.array([positions.get(column, [0])[0] for column in self.columns], np.int32)
        return jnp.concatenate([rows, *merged])[order][None]


def _can_stack(x: Any) -> bool:
    """On an Auto axis, stacking would tie the tensors' shardings together, and so change them."""
    return jnp.size(x) <= _LARGEST_STACKED and not jax.typeof(x).sharding.mesh.auto_axes


def _columns_in(jaxprs: Iterable[Any], assigned: Mapping[int, Column]) -> list[Column]:
    ids = (id(eqn) for jaxpr in jaxprs for eqn, _ in walk(jaxpr))
    return list(dict.fromkeys(assigned[i] for i in ids if i in assigned))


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
