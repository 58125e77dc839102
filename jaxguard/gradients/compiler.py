"""Identities that keep XLA from rewriting a computation."""

import jax
import jax.numpy as jnp
from jax import lax


def computed_once(x: jax.Array) -> jax.Array:
    """`x`, stored. Otherwise XLA repeats all that led to it inside the kernel of every leaf.

    It never repeats a division. A plain barrier would be gone before fusion on JAX 0.10's CPU.
    """
    if x.dtype == bool:
        return computed_once(x.astype(jnp.float32)) != 0
    quotient: jax.Array = x / lax.optimization_barrier(jnp.ones((), x.dtype))
    return quotient


def unmerged(product: jax.Array) -> jax.Array:
    """`product`, whose factor XLA cannot merge with the next one: 1e-20 * 1e-20 would be 0."""
    return jnp.where(lax.optimization_barrier(jnp.array(True)), product, 0)


def after(scalar: jax.Array, earlier: list[jax.Array]) -> jax.Array:
    """`scalar`, not known to XLA until the vectors in `earlier` are."""
    total = lax.stop_gradient(jnp.concatenate(earlier).sum())
    return computed_once(jnp.where(lax.optimization_barrier(jnp.array(False)), total, scalar))
