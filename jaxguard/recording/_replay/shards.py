"""Running the body of a `shard_map` one operation at a time, on all its devices.

Between operations, a value has one more axis at its end for each manual axis of the mesh. That
axis holds each device's part, or has size 1 if all hold the same.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxguard._ir.control import ShardMap, walk
from jaxguard._ir.evaluator import bind


@dataclasses.dataclass(frozen=True)
class Shards:
    """The devices of one `shard_map`. `compiled` keeps the operations for later replays."""

    mesh: Any
    axes: tuple[Any, ...]
    check_vma: bool
    compiled: dict[Any, Callable[..., Any]] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, call: ShardMap, result: jax.Array, compiled: dict[Any, Any]) -> Self | None:
        """`None` if the body has sums that are left unreduced, which no array here could hold."""
        avals: list[Any] = [v.aval for inner, _ in walk(call.body.jaxpr) for v in inner.outvars]
        types = (aval.manual_axis_type for aval in avals if hasattr(aval, "manual_axis_type"))
        if any(each.unreduced or each.reduced for each in types):
            return None
        placed = getattr(result.sharding, "mesh", None)
        mesh = call.mesh if isinstance(call.mesh, jax.sharding.Mesh) else placed
        return cls(mesh, call.axes, call.is_checked, compiled)

    def split(self, spec: Any, aval: Any, x: Any) -> Any:
        """An operand of the `shard_map`, as its body sees it."""
        return self._jit("split", self._outside, spec, self._spec(aval))(x)

    def constant(self, x: Any) -> Any:
        return self.split(jax.P(), jax.typeof(x), x)

    def joined(self, spec: Any, aval: Any, x: Any) -> Any:
        """A result of the body, as the `shard_map` gives it."""
        return self._jit("join", self._inside, self._spec(aval), spec)(x)

    def bind(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        def on_device(parts: list[Any]) -> list[Any]:
            return list(map(self._outside, bind(eqn, list(map(self._inside, parts)))))

        specs = ([self._spec(atom.aval) for atom in atoms] for atoms in (eqn.invars, eqn.outvars))
        return list(self._jit((eqn.primitive, *eqn.params.items()), on_device, *specs)([*operands]))

    def first_device(self, marked: Any) -> tuple[int, ...]:
        """The place in the mesh of the first device that holds a marked entry."""
        return tuple(
            np.argwhere(marked.any(tuple(range(marked.ndim - len(self.axes)))))[0].tolist()
        )

    def part(self, place: Sequence[int], x: Any) -> Any:
        """What the device at `place` holds of `x`."""
        if jnp.issubdtype(x.dtype, jax.dtypes.extended):
            return jax.ShapeDtypeStruct(x.shape[: -len(place)], x.dtype)
        return np.asarray(x)[..., *np.mod(place, x.shape[-len(place) :])]

    def _spec(self, aval: Any) -> Any:
        varying = aval.manual_axis_type.varying if self.check_vma else self.axes
        return jax.P(
            *[None] * aval.ndim, *(axis if axis in varying else None for axis in self.axes)
        )

    def _inside(self, x: jax.Array) -> jax.Array:
        return jax.lax.squeeze(x, range(-len(self.axes), 0))

    def _outside(self, x: jax.Array) -> jax.Array:
        return jax.lax.expand_dims(x, range(-len(self.axes), 0))

    def _jit(self, name: Any, fn: Callable[..., Any], takes: Any, gives: Any) -> Callable[..., Any]:
        key = (self, name, *jax.tree.leaves([takes, gives]))
        if key not in self.compiled:
            mapped = jax.shard_map(
                fn,
                mesh=self.mesh,
                in_specs=(takes,),
                out_specs=gives,
                axis_names=frozenset(self.axes),
                check_vma=self.check_vma,
            )
            self.compiled[key] = jax.jit(mapped)
        return self.compiled[key]
