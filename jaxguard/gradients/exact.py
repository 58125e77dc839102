"""Totals held as two floats, high and low: a float32 alone stops counting ones at 2^24."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxguard.gradients.leaves import is_traced


def split(value: Any, dtype: Any) -> Any:
    """`value` as the nearest float of `dtype`, and the remainder."""
    if not is_traced(value):
        high = np.dtype(dtype).type(float(value))
        return np.array([high, float(value) - float(high)], dtype)
    value = jnp.asarray(value)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        return jnp.stack([value.astype(dtype), jnp.zeros((), dtype)])
    # The low 24 bits and the rest are each exact in float32.
    value = value.astype(
        np.promote_types(value.dtype, np.int32) if value.itemsize < 4 else value.dtype
    )
    low = value & 0xFFFFFF
    return jnp.stack(_two_sum((value - low).astype(dtype), low.astype(dtype)))


def add(total: jax.Array, term: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sum, and whether it has grown too large to be counted or divided by."""
    high, error = _two_sum(total[0], term[0])
    high, low = _two_sum(high, error + (total[1] + term[1]))
    return jnp.stack([high, low]), ~(high <= 1 / jnp.finfo(high.dtype).tiny)


def _two_sum(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rounded sum and its exact error (Knuth). The barriers keep XLA from cancelling terms."""
    a, b = lax.optimization_barrier((a, b))
    total = lax.optimization_barrier(a + b)
    b_taken = lax.optimization_barrier(total - a)
    return total, (a - (total - b_taken)) + (b - b_taken)
