"""The arrays of a replay, each with a shadow that shows which origins have reached it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxguard._ir.evaluator import where_leading

Operation: TypeAlias = Callable[[list[Any]], Any]
"""One result of an equation, from its operands."""


@dataclasses.dataclass(frozen=True)
class Value:
    """An array in a replay.

    Attributes:
        real: What the call computes.
        shadow: On the host, the same without the later origins. `None` if `real` is finite.
        descends: Whether the forward pass made it from the chosen origin.
    """

    real: Any
    shadow: Any = None
    descends: bool = False

    @property
    def is_reached(self) -> bool:
        return self.shadow is not None and not np.isfinite(self.shadow).all()


@dataclasses.dataclass
class Cell:
    """A reference in a replay, and what it holds by now."""

    held: Value


def nonfinite_on_host(x: Any) -> Any:
    """`x` on the host, if it has a NaN or an infinity."""
    if isinstance(x, jax.Ref):  # Each replay would write to it again.
        raise TypeError("find_nonfinite cannot replay a jax.Ref that the function did not make")
    dtype = getattr(jax.typeof(x), "dtype", None)  # A token has none.
    if dtype is None or not jnp.issubdtype(dtype, jnp.inexact):
        return None
    host = np.asarray(x, dtype)
    return None if np.isfinite(host).all() else host


def _like(host: Any, real: Any) -> Any:
    return jax.device_put(host, real.sharding if getattr(real, "committed", False) else None)


def spread(operation: Operation, operands: Sequence[Value], view: Callable[[Value], Any]) -> Any:
    """The entries of a result that depend on an entry which is not finite in `view`."""

    def probe(value: Value) -> Any:
        dtype = jax.typeof(value.real).dtype
        if not jnp.issubdtype(dtype, jnp.inexact):
            return value.real
        harmless = np.isfinite(np.asarray(view(value))) | (value.shadow is None)
        return _like(np.where(harmless, 0.5, np.nan).astype(dtype), value.real)

    return ~np.isfinite(np.asarray(operation(list(map(probe, operands)))))


def followed(operation: Operation, operands: Sequence[Value], like: Any) -> Any:
    """A result computed from the shadows. Their made-up numbers must not spoil it themselves."""
    finite = np.ones_like(like)
    if not any(operand.is_reached for operand in operands):
        return finite
    shadows = [x.real if x.shadow is None else _like(x.shadow, x.real) for x in operands]
    return np.where(spread(operation, operands, _host), np.asarray(operation(shadows)), finite)


def _host(value: Value) -> Any:
    return np.asarray(value.real) if value.shadow is None else value.shadow


def sliced(value: Value, index: int) -> Value:
    return rearranged(lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), value)


def stacked(values: Sequence[Value]) -> Value:
    finite = all(value.shadow is None for value in values)
    shadow = None if finite else np.stack(list(map(_host, values)))
    real = jnp.stack([value.real for value in values])
    return Value(real, shadow, any(value.descends for value in values))


def selected(active: Any, trailing: int, new: Value, old: Value) -> Value:
    real = where_leading(active, new.real, old.real, trailing)
    finite = nonfinite_on_host(real) is None
    shadow = None if finite else np.asarray(where_leading(active, _host(new), _host(old), trailing))
    return Value(real, shadow, new.descends or old.descends)


def rearranged(move: Callable[[Any], Any], value: Value) -> Value:
    """`value` after a function that only moves entries, or drops some."""
    real = move(value.real)
    finite = value.shadow is None or nonfinite_on_host(real) is None
    shadow = None if finite else np.asarray(move(_like(value.shadow, value.real)))
    return Value(real, shadow, value.descends)
