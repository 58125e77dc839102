"""Rules for the primitives that combine the elements along an axis."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxguard.tosa._lowering.natives import (
    NotLowerableError,
    Rewrite,
    elementwise,
    in_float32,
    is_float,
    operator,
)


def _reduce(name: str, x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    for axis in axes:
        shape = [*x.shape[:axis], 1, *x.shape[axis + 1 :]]
        x = operator(name, x, shape=shape, axis=int(axis)) if x.shape[axis] > 1 else x
    return x.reshape(kept)


@in_float32
def _sum(x: Array, **params: Any) -> Array:
    return _reduce("REDUCE_SUM", x if is_float(x) else x.astype(np.int32), **params).astype(x.dtype)


@in_float32
def _product(x: Array, **params: Any) -> Array:
    if not is_float(x):
        raise NotLowerableError("product of integers")
    return _reduce("REDUCE_PRODUCT", x, **params)


def _reduction(of_booleans: str, of_numbers: str | None = None) -> Rewrite:
    def reduce(x: Array, **params: Any) -> Array:
        name = of_booleans if x.dtype == bool else of_numbers
        if name is None:
            raise NotLowerableError("bitwise reduction of integers")
        return _reduce(name, x, **params)

    return reduce


def _argmax(x: Array, *, axes: Sequence[int], index_dtype: Any) -> Array:
    axis = int(axes[0])
    if is_float(x):
        shape = x.shape[:axis] + x.shape[axis + 1 :]
        return operator("ARGMAX", x, shape=shape, dtype=np.int32, axis=axis).astype(index_dtype)
    positions = lax.broadcasted_iota(np.int32, x.shape, axis)
    is_largest = x == x.max(axis, keepdims=True)
    return jnp.where(is_largest, positions, x.shape[axis]).min(axis).astype(index_dtype)


def _argmin(x: Array, **params: Any) -> Array:
    return _argmax(-x if is_float(x) else ~x, **params)


def _top_k(x: Array, *, k: int, axis: int = -1, **_: Any) -> tuple[Array, Array]:
    """Takes the largest that is left, `k` times. Of equals the first wins, but 0 beats -0."""
    axis %= x.ndim
    size, values = x.shape[axis], x.astype(np.float32 if is_float(x) else np.int32)
    positions = lax.broadcasted_iota(np.int32, x.shape, axis)
    order, lowest = positions, -np.inf if is_float(x) else np.iinfo(np.int32).min
    if is_float(x):
        order += size * ((values == 0) & (elementwise("RECIPROCAL", values) < 0))
    is_left, chosen = jnp.ones(x.shape, bool), []
    for _round in range(k):
        largest = jnp.where(is_left, values, lowest).max(axis, keepdims=True)
        is_largest = is_left & ((values == largest) | jnp.isnan(values))
        first = jnp.where(is_largest, order, 2 * size).min(axis, keepdims=True)
        chosen.append(jnp.where(first < size, first, first - size))
        is_left &= positions != chosen[-1]
    indices = jnp.concatenate(chosen, axis)
    return jnp.take_along_axis(x, indices, axis, mode="clip"), indices


@in_float32
def _cumulative(
    x: Array, *, combine: Callable[[Array, Array], Array], axis: int, reverse: bool
) -> Array:
    """After each step, an element covers twice as many of those before it."""
    x = jnp.flip(x, axis) if reverse else x
    part = functools.partial(lax.slice_in_dim, axis=axis)
    for step in range(math.ceil(math.log2(x.shape[axis]))):
        reach = 2**step
        later = combine(part(x, reach, None), part(x, 0, -reach))
        x = lax.concatenate([part(x, 0, reach), later], axis)
    return jnp.flip(x, axis) if reverse else x


REWRITES: dict[str, Rewrite] = {
    "argmax": _argmax,
    "argmin": _argmin,
    "cummax": functools.partial(_cumulative, combine=lax.max),
    "cummin": functools.partial(_cumulative, combine=lax.min),
    "cumprod": functools.partial(_cumulative, combine=lax.mul),
    "cumsum": functools.partial(_cumulative, combine=lax.add),
    "reduce_and": _reduction("REDUCE_ALL"),
    "reduce_max": _reduction("REDUCE_ANY", "REDUCE_MAX"),
    "reduce_min": _reduction("REDUCE_ALL", "REDUCE_MIN"),
    "reduce_or": _reduction("REDUCE_ANY"),
    "reduce_prod": _product,
    "reduce_sum": _sum,
    "top_k": _top_k,
}
