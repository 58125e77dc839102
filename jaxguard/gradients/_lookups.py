"""The gradient of a lookup, kept as the rows that it touches.

A half-precision table's gradient is rounded before it joins its float32 sum, so the lookup cannot
scatter into that sum. Rounding changes no zero, though: it is enough to round the touched rows.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxguard.gradients._devices import device_count, known_size

# The rows are copied a few times, which only pays if they are this small a share of the table.
_LARGEST_SHARE = 1 / 4


@dataclasses.dataclass(frozen=True)
class Patched:
    """An array that equals `rest`, but for `rows` at `indices`.

    Attributes:
        rest: `None` stands for zeros.
        indices: None occurs twice. Those past the end are unused.
    """

    shape: tuple[int, ...]
    rest: jax.Array | None
    indices: jax.Array
    rows: jax.Array

    def astype(self, dtype: Any) -> "Patched":
        rest = None if self.rest is None else self.rest.astype(dtype)
        return dataclasses.replace(self, rest=rest, rows=self.rows.astype(dtype))

    def plus(self, other: "Patched | jax.Array") -> "Patched":
        dense = whole(other)
        rest = dense if self.rest is None else self.rest + dense
        return dataclasses.replace(self, rest=rest, rows=self.rows + self._rows_of(dense))

    def added_to(self, total: jax.Array, add: Callable[[jax.Array, Any], jax.Array]) -> jax.Array:
        """`add(total, whole(self))`, for an `add` that works entry by entry."""
        table = total.reshape(self.shape)  # Under shard_map a sum has an axis for the devices.
        rows = add(self._rows_of(table), self.rows)
        # Were the rows read inside the scatter's kernel, XLA could not update the sum in place.
        table, rows = lax.optimization_barrier((table, rows))
        return add(table, self.rest).at[self.indices].set(rows, mode="drop").reshape(total.shape)

    def _rows_of(self, table: jax.Array) -> jax.Array:
        return table.at[self.indices].get(mode="clip")


def whole(x: "Patched | jax.Array") -> jax.Array:
    if not isinstance(x, Patched):
        return x
    rest = jnp.zeros(x.shape, x.rows.dtype) if x.rest is None else x.rest
    return rest.at[x.indices].set(x.rows, mode="drop")


def touched_rows(scatter: JaxprEqn, operands: Sequence[Any]) -> Patched | None:
    """What this `scatter-add` into zeros gives, if it adds a few whole rows."""
    zeros, indices, updates = operands
    if not _adds_few_rows(scatter, zeros, indices, updates):
        return None
    length, indices = len(zeros), indices.ravel()
    if scatter.params["mode"] == lax.GatherScatterMode.CLIP:
        indices = jnp.clip(indices, 0, length - 1)
    indices = jnp.where((indices >= 0) & (indices < length), indices, length)

    # A row that is looked up several times is summed at the place of the first.
    places = jnp.arange(len(indices), dtype=jnp.int32)
    firsts = jnp.full(length, len(indices), jnp.int32).at[indices].min(places, mode="drop")
    first_places = firsts.at[indices].get(mode="fill", fill_value=len(indices))
    updates = updates.reshape(len(indices), *zeros.shape[1:])
    rows = jnp.zeros_like(updates).at[first_places].add(updates, mode="drop")
    return Patched(zeros.shape, None, jnp.where(first_places == places, indices, length), rows)


def _adds_few_rows(scatter: JaxprEqn, zeros: Any, indices: Any, updates: Any) -> bool:
    numbers, leading = scatter.params["dimension_numbers"], indices.shape[:-1]
    row_axes = tuple(range(len(leading), updates.ndim))
    if numbers != lax.ScatterDimensionNumbers(row_axes, (0,), (0,)):
        return False
    if updates.shape != (*leading, *zeros.shape[1:]) or indices.dtype.itemsize < 4:
        return False
    if device_count(indices) > 1 or device_count(updates) > 1:
        return False
    has_sizes = known_size(zeros) and known_size(indices)
    return bool(has_sizes and math.prod(leading) <= _LARGEST_SHARE * len(zeros))
