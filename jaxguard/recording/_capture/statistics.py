"""A tensor's statistics, computed on its devices. A row holds each `Statistic`.

The form of these reductions matters on a CPU. XLA vectorises one with several results only if its
minimum and maximum are of integers, and if at most one of its sums is of floats.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_LARGEST = np.finfo(np.float32).max
_LARGEST_KEY = _LARGEST.view(np.int32)
_LONGEST_SUM = 2**16


def is_measurable(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.number) or dtype == jnp.bool_)


@jax.jit
def measure(stacked: jax.Array) -> jax.Array:
    """A row for each index of the first axis."""
    x = jnp.abs(stacked) if jnp.iscomplexobj(stacked) else stacked
    wide = x if x.dtype == jnp.float64 else x.astype(jnp.float32)
    finite = jnp.isfinite(wide)
    value = jnp.clip(wide, -_LARGEST, _LARGEST).astype(jnp.float32) if x.itemsize > 4 else wide
    low, high, zero, saturated = _range(value, finite, wide == 0, _is_saturated(x, wide))
    unit = _unit(jnp.maximum(-low, high))
    scaled = jnp.where(finite, value, 0) * jnp.expand_dims(1 / unit, range(1, x.ndim))
    squares, nonfinite, nan = _sums(jnp.square(scaled), ~finite, jnp.isnan(wide))
    size = jnp.full_like(low, float(math.prod(x.shape[1:])))
    row = low, high, _norm(squares, unit), nonfinite, nan, zero, saturated, size
    return jnp.stack([number.astype(jnp.float32) for number in row], axis=-1)


@jax.jit
def merge(rows: jax.Array) -> jax.Array:
    """The statistics of all the tensors along the first axis together."""
    low, high, norms, counts = jnp.split(rows, [1, 2, 3], axis=-1)
    unit = _unit(norms.max(0, initial=0))
    norm = _norm(jnp.sum(jnp.square(norms / unit[None]), 0), unit)
    parts = [low.min(0, initial=_LARGEST), high.max(0, initial=-_LARGEST), norm, counts.sum(0)]
    return jnp.concatenate(parts, axis=-1)


def _unit(peak: jax.Array) -> jax.Array:
    """A divisor that keeps squares in float32's range, and whose reciprocal is no subnormal."""
    return jnp.clip(peak, 2.0**-100, 2.0**100)


def _norm(squares: jax.Array, unit: jax.Array) -> jax.Array:
    return jnp.minimum(jnp.sqrt(squares) * unit, _LARGEST)


def _is_saturated(x: Any, wide: Any) -> Any:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.abs(wide) == float(jnp.finfo(x.dtype).max)  # type: ignore[no-untyped-call]
    if x.dtype == jnp.bool_:
        return jnp.zeros_like(x)
    limits = jnp.iinfo(x.dtype)  # type: ignore[no-untyped-call]
    return (x == np.array(limits.max, x.dtype)) | (x == np.array(limits.min or limits.max, x.dtype))


def _range(value: jax.Array, finite: jax.Array, *flags: jax.Array) -> Sequence[jax.Array]:
    """The least and greatest finite entry, and the count of each flag."""

    def combine(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        return lax.min(a[0], b[0]), lax.max(a[1], b[1]), *map(lax.add, a[2:], b[2:])

    key = _reinterpret(value, jnp.int32)
    ends = (jnp.where(finite, key, _LARGEST_KEY), jnp.where(finite, key, -_LARGEST_KEY))
    initial = (_LARGEST_KEY, -_LARGEST_KEY, *(np.uint32(0) for _ in flags))
    terms = (*ends, *(flag.astype(jnp.uint32) for flag in flags))
    low, high, *counts = lax.reduce(terms, initial, combine, tuple(range(1, value.ndim)))
    return _reinterpret(low, jnp.float32), _reinterpret(high, jnp.float32), *counts


def _reinterpret(x: jax.Array, dtype: Any) -> jax.Array:
    """Floats as integers of the same order, or those integers as floats again."""
    magnitude = lax.bitcast_convert_type(jnp.abs(x), dtype)
    return jnp.where(x < 0, -magnitude, magnitude)


def _sums(squares: jax.Array, *flags: jax.Array) -> Sequence[jax.Array]:
    def add_up(terms: Sequence[jax.Array], first_axis: int) -> Sequence[jax.Array]:
        zeros, axes = [np.zeros((), term.dtype) for term in terms], range(first_axis, terms[0].ndim)
        return list(lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), tuple(axes)))

    terms = [squares, *(flag.astype(jnp.uint32) for flag in flags)]
    # A long float32 sum loses its small terms, so a large tensor is summed row by row first.
    is_long = squares.ndim > 2 and math.prod(squares.shape[1:]) > _LONGEST_SUM
    return add_up(add_up(terms, 2) if is_long else terms, 1)
