"""Full-precision copies of half-precision parameters, in which small updates add up."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# One below the largest, since the rounding of an update may overshoot by half of that spacing.
_LARGEST_SAFE_FLOAT16 = 65472.0


def precise_value(parameter: jax.Array, master: jax.Array) -> jax.Array:
    """The master where it still rounds to the parameter. Elsewhere the user has changed that."""
    stored = parameter.astype(master.dtype)
    return jnp.where(_rounded(master, parameter.dtype) == stored, master, stored)


def moved(master: jax.Array, update: jax.Array, dtype: Any) -> jax.Array:
    """`master + update`, stopping short of where a parameter of `dtype` would be infinite.

    An update that is not finite still shows in the result.
    """
    if dtype != jnp.float16:
        return master + update
    limit = jnp.maximum(jnp.abs(master), _LARGEST_SAFE_FLOAT16)
    return jnp.where(jnp.isfinite(update), jnp.clip(master + update, -limit, limit), jnp.nan)


def step_towards(parameter: jax.Array, master: jax.Array) -> jax.Array:
    """The update that takes the parameter to the value nearest to its master."""
    step = _rounded(master, parameter.dtype) - parameter.astype(master.dtype)
    if parameter.dtype != jnp.float16:
        return step
    return jnp.clip(step, -_LARGEST_SAFE_FLOAT16, _LARGEST_SAFE_FLOAT16)


def _rounded(x: jax.Array, dtype: Any) -> jax.Array:
    """`x.astype(dtype).astype(x.dtype)`, which XLA is free to leave out."""
    if jnp.iscomplexobj(x):
        return lax.complex(_rounded(x.real, dtype), _rounded(x.imag, dtype))
    narrow, wide = jnp.finfo(dtype), jnp.finfo(x.dtype)
    normal = lax.reduce_precision(x, int(wide.nexp), int(narrow.nmant))
    if narrow.nexp == wide.nexp:
        return normal
    # float16's subnormals, below 6e-5, are evenly spaced, and real weights lie among them.
    spacing = float(narrow.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(narrow.tiny), jnp.round(x / spacing) * spacing, normal)
