"""Rewriting a program so that the statistics of its marked values become one more result."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jax.sharding import Sharding

from jaxguard._core.walker import Body, Call, Cond, Scan, While, control_of, walk
from jaxguard.recording.columns import assign_columns, is_probe
from jaxguard.recording.interpreter import as_written, bind, evaluate, manual_axes, where_leading
from jaxguard.recording.records import Column
from jaxguard.recording.statistics import EMPTY_ROWS, measure, merge

Harvested: TypeAlias = tuple[list[Any], jax.Array]
"""The results of a jaxpr, and a row of statistics for each of its columns."""

# Below this size, starting a kernel costs more than copying the tensor next to its peers.
_LARGEST_STACKED = 2**12


def harvest(body: Body, inputs: Sequence[Any]) -> tuple[list[Any], list[Column], jax.Array]:
    """Run `body` without its probes: its results, the columns that it measures, and their rows."""
    assigned, missing = assign_columns(body.jaxpr)
    scope = _Scope(assigned)
    columns = scope.columns_in([body.jaxpr]) + missing
    results, rows = scope.run(body, columns, *inputs)
    return results, columns, rows


def specified(shardings: Iterable[Any]) -> list[Sharding | None]:
    """The shardings of a jit's equation, as `jax.jit` takes them."""
    return [sharding if isinstance(sharding, Sharding) else None for sharding in shardings]


@dataclasses.dataclass(frozen=True)
class _Scope:
    """Where in the program a jaxpr is.

    Attributes:
        assigned: The column of each probe, by the `id` of its equation.
        recomputing: Inside a backward pass that repeats values which were measured before.
        manual_axes: The axes of the enclosing `shard_map`s that track what varies along them.
    """

    assigned: Mapping[int, Column]
    recomputing: bool = False
    manual_axes: tuple[Any, ...] = ()

    def columns_in(self, jaxprs: Iterable[Any]) -> list[Column]:
        ids = (id(eqn) for jaxpr in jaxprs for eqn, _ in walk(jaxpr))
        return list(dict.fromkeys(self.assigned[i] for i in ids if i in self.assigned))

    def run(self, body: Body, columns: Sequence[Column], *inputs: Any) -> Harvested:
        tensors: list[tuple[Column, Any]] = []
        tables: list[tuple[Sequence[Column], jax.Array]] = []

        def equation(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            if is_probe(eqn):
                if id(eqn) in self.assigned and not (self.recomputing and _is_forward(eqn)):
                    tensors.append((self.assigned[id(eqn)], operands[0]))
                return operands[:1]
            with as_written(eqn):
                if control_of(eqn) is None or not _has_probes(eqn):
                    return bind(eqn, operands)
                inner = self.columns_in(jaxprs_in_params(eqn.params))
                with eqn.ctx.manager:
                    results, rows = self._enter(eqn, inner, operands)
            tables.append((inner, rows))
            return results

        results = evaluate(body, inputs, equation)
        with jax.named_scope("jaxguard.statistics"):
            return results, self._gather([*self._measure(tensors), *tables], columns)

    def _enter(self, eqn: JaxprEqn, columns: Sequence[Column], operands: list[Any]) -> Harvested:
        match control := control_of(eqn):
            case Cond():
                branches = [functools.partial(self.run, b, columns) for b in control.branches]
                return lax.switch(operands[0], branches, *operands[1:])  # type: ignore[no-any-return]
            case Scan():
                return self._scan(control, eqn.params["unroll"], columns, operands)
            case While():
                return self._while(control, columns, operands)
        assert isinstance(control, Call)
        match eqn.primitive.name:
            case "jit":
                return _jit(functools.partial(self.run, control.body, columns), eqn, operands)
            case "shard_map":
                return self._shard_map(control.body, eqn, columns, operands)
            case "remat2" if eqn.params["differentiated"]:
                scope = dataclasses.replace(self, recomputing=True)
                return scope.run(control.body, columns, *_behind_barrier(eqn, operands))
        # Differentiation is over, so a custom derivative rule has no more to say.
        return self.run(control.body, columns, *operands)

    def _scan(
        self, scan: Scan, unroll: int, columns: Sequence[Column], operands: list[Any]
    ) -> Harvested:
        start, end = scan.num_consts, scan.num_consts + scan.num_carry

        def turn(carry: list[Any], slices: list[Any]) -> Any:
            results, rows = self.run(scan.body, columns, *operands[:start], *carry, *slices)
            return results[: scan.num_carry], (results[scan.num_carry :], rows)

        carry, (stacked, rows) = lax.scan(
            turn, operands[start:end], operands[end:], scan.length, scan.reverse, unroll
        )
        return [*carry, *stacked], merge(rows)

    def _while(self, loop: While, columns: Sequence[Column], operands: list[Any]) -> Harvested:
        start, end = loop.num_cond_consts, loop.num_cond_consts + loop.num_body_consts

        def goes_on(state: Harvested) -> Any:
            return self.run(loop.cond, columns, *operands[:start], *state[0])[0][0]

        def turn(state: Harvested) -> Harvested:
            carry, rows = self.run(loop.body, columns, *operands[start:end], *state[0])
            active = goes_on(state)
            if jnp.ndim(active):
                carry = jax.tree.map(functools.partial(where_leading, active), carry, state[0])
            return carry, merge(jnp.stack([state[1], rows]))

        initial = (operands[end:], self._gather([], columns))
        return lax.while_loop(lambda state: jnp.any(goes_on(state)), turn, initial)

    def _shard_map(
        self, body: Body, eqn: JaxprEqn, columns: Sequence[Column], operands: list[Any]
    ) -> Harvested:
        params, axes = eqn.params, manual_axes(eqn)
        tracked = self.manual_axes + axes if params["check_vma"] else ()

        def on_device(*inputs: Any) -> Harvested:
            scope = dataclasses.replace(self, manual_axes=tracked)
            results, rows = scope.run(body, columns, *inputs)
            return results, rows[None]

        results, rows = jax.shard_map(
            on_device,
            mesh=params["mesh"],
            in_specs=params["in_specs"],
            out_specs=(list(params["out_specs"]), jax.P(axes)),
            axis_names=frozenset(axes),
            check_vma=params["check_vma"],
        )(*operands)
        return results, merge(rows)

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

    def _gather(
        self, tables: Sequence[tuple[Sequence[Column], jax.Array]], columns: Sequence[Column]
    ) -> jax.Array:
        """One row for each column, of everything that was measured under its name."""
        rows = jnp.concatenate([self._once(EMPTY_ROWS), *(rows for _, rows in tables)])
        positions = collections.defaultdict(list)
        for position, column in enumerate((c for names, _ in tables for c in names), start=1):
            positions[column].append(position)
        repeated = [column for column, found in positions.items() if len(found) > 1]
        merged = [merge(rows[np.array(positions[column])])[None] for column in repeated]
        positions.update({column: [len(rows) + i] for i, column in enumerate(repeated)})
        order = np.array([positions.get(column, [0])[0] for column in columns], np.int32)
        return jnp.concatenate([rows, *merged])[order]


def _can_stack(x: Any) -> bool:
    """On an Auto axis, stacking would tie the tensors' shardings together, and so change them."""
    return jnp.size(x) <= _LARGEST_STACKED and not jax.typeof(x).sharding.mesh.auto_axes


def _has_probes(eqn: JaxprEqn) -> bool:
    return any(
        is_probe(inner) for jaxpr in jaxprs_in_params(eqn.params) for inner, _ in walk(jaxpr)
    )


def _is_forward(probe: JaxprEqn) -> bool:
    return bool(probe.params["phase"] == "value")


def _jit(run: Callable[..., Harvested], eqn: JaxprEqn, operands: list[Any]) -> Harvested:
    def named(*inputs: Any) -> Harvested:
        return run(*inputs)

    named.__name__ = eqn.params["name"]
    results, rows = jax.jit(
        named,
        in_shardings=specified(eqn.params["in_shardings"]),
        out_shardings=(specified(eqn.params["out_shardings"]), None),
    )(*operands)
    return results, rows


def _behind_barrier(remat: JaxprEqn, operands: list[Any]) -> list[Any]:
    """Keep XLA from reusing the forward pass's values, which would undo the saving of memory."""
    hidden = np.broadcast_to(remat.params["prevent_cse"], len(operands))
    behind = iter(lax.optimization_barrier([x for x, h in zip(operands, hidden, strict=True) if h]))
    return [next(behind) if h else x for x, h in zip(operands, hidden, strict=True)]
