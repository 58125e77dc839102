"""A tensor's statistics, computed on its devices in one pass. A row holds each `Statistic`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxguard.recording.records import Statistic

EMPTY_ROW = np.array([np.inf, -np.inf] + [0] * (len(Statistic) - 2), np.float32)
"""The row of no entries, which changes nothing in `merge`."""

_LARGEST = np.finfo(np.float32).max
_INFINITE_KEY = np.float32(np.inf).view(np.int32)
# Squares leave float32's range, so they are also summed scaled up and scaled down.
_SCALE, _SAFE = 2.0**80, 2.0**40
_LONGEST_SUM = 2**16


def is_measurable(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.number) or dtype == jnp.bool_)


@jax.jit
def measure(stacked: jax.Array) -> jax.Array:
    """A row for each index of the first axis."""
    size = float(np.prod(stacked.shape[1:]))
    terms = _terms(stacked)
    if size > _LONGEST_SUM and stacked.ndim > 2:  # A long float32 sum loses its small terms.
        terms = _reduce(terms, range(2, stacked.ndim))
    low, high, plain, up, down, *counts = _reduce(terms, range(1, terms[0].ndim))
    low, high = _from_key(low), _from_key(high)
    peak = jnp.maximum(-low, high)
    norm = jnp.where(peak > _SAFE, jnp.sqrt(down) * _SCALE, jnp.sqrt(plain))
    norm = jnp.where(peak < 1 / _SAFE, jnp.sqrt(up) / _SCALE, jnp.minimum(norm, _LARGEST))
    counts = [count.astype(jnp.float32) for count in counts]
    return jnp.stack([low, high, norm, *counts, jnp.full_like(norm, size)], axis=-1)


@jax.jit
def merge(rows: jax.Array) -> jax.Array:
    """The statistics of all the tensors along the first axis together."""
    low, high, norms, counts = jnp.split(rows, [1, 2, 3], axis=-1)
    # Dividing by the largest floats multiplies by a subnormal, which a CPU takes for zero.
    unit = jnp.clip(norms.max(0, initial=0), 2.0**-100, 2.0**100)
    norm = jnp.minimum(jnp.sqrt(jnp.sum((norms / unit) ** 2, 0)) * unit, _LARGEST)
    parts = [low.min(0, initial=np.inf), high.max(0, initial=-np.inf), norm, counts.sum(0)]
    return jnp.concatenate(parts, axis=-1)


def _terms(x: jax.Array) -> Sequence[jax.Array]:
    """Each entry's share of the range, of the three sums of squares and of the counts."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        x = jnp.abs(x)
    wide = x if x.dtype == jnp.float64 else x.astype(jnp.float32)
    finite = jnp.isfinite(wide)
    value = jnp.where(finite, wide, 0)
    if x.dtype == jnp.float64:
        value = jnp.clip(value, -_LARGEST, _LARGEST).astype(jnp.float32)
    key = _to_key(value)
    flags = (~finite, jnp.isnan(wide), wide == 0, _is_saturated(x, wide))
    return (
        jnp.where(finite, key, _INFINITE_KEY),
        jnp.where(finite, key, -_INFINITE_KEY),
        *(jnp.square(scaled) for scaled in (value, value * _SCALE, value / _SCALE)),
        *(flag.astype(jnp.uint32) for flag in flags),
    )


def _is_saturated(x: Any, wide: Any) -> Any:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.abs(wide) == float(jnp.finfo(x.dtype).max)  # type: ignore[no-untyped-call]
    if x.dtype == jnp.bool_:
        return jnp.zeros_like(x)
    limits = jnp.iinfo(x.dtype)  # type: ignore[no-untyped-call]
    return (x == np.array(limits.max, x.dtype)) | (x == np.array(limits.min or limits.max, x.dtype))


def _reduce(terms: Sequence[jax.Array], axes: range) -> Sequence[jax.Array]:
    def combine(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        return lax.min(a[0], b[0]), lax.max(a[1], b[1]), *map(lax.add, a[2:], b[2:])

    initial = (_INFINITE_KEY, -_INFINITE_KEY, *(np.zeros((), term.dtype) for term in terms[2:]))
    return tuple(lax.reduce(tuple(terms), initial, combine, tuple(axes)))


def _to_key(x: jax.Array) -> jax.Array:
    """Integers in the order of the floats. A CPU vectorises their minimum, but not a float's."""
    magnitude = lax.bitcast_convert_type(jnp.abs(x), jnp.int32)
    return jnp.where(x < 0, -magnitude, magnitude)


def _from_key(key: jax.Array) -> jax.Array:
    magnitude = lax.bitcast_convert_type(jnp.abs(key), jnp.float32)
    return jnp.where(key < 0, -magnitude, magnitude)
