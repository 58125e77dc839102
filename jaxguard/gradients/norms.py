"""The global norm in one pass, free of overflow, underflow and control flow.

Squares are summed at two scales at once (after Blue, 1978): magnified, which is right until it
overflows, and shrunk, which is right from there on and finite exactly when the entries are.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxguard.gradients.compiler import computed_once
from jaxguard.gradients.leaves import times
from jaxguard.gradients.squares import leaf_squares, scales_of


class Rescaling(NamedTuple):
    """A multiplication in two stages, because the whole factor may be too small for its dtype."""

    first: jax.Array
    second: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        return times(times(x, self.first), self.second)


class Norm(NamedTuple):
    """`root` is the norm at the shrunk scale where `shrunk`, and the norm itself elsewhere."""

    root: jax.Array
    shrunk: jax.Array
    shrunk_leaf_squares: jax.Array

    @property
    def finite_leaves(self) -> jax.Array:
        return jnp.isfinite(self.shrunk_leaf_squares)

    def over(self, divisor: Any) -> jax.Array:
        """The norm of the tree divided by `divisor`."""
        quotient = self.root / divisor
        return jnp.where(self.shrunk, quotient / scales_of(self.root.dtype)[1], quotient)

    def leaves_over(self, divisor: jax.Array) -> jax.Array:
        """Likewise for each leaf. Only large norms come out accurate."""
        return jnp.sqrt(self.shrunk_leaf_squares) / divisor / scales_of(self.root.dtype)[1]

    def clipping(self, limit: jax.Array, divisor: Any = 1.0) -> Rescaling:
        """What divides the tree by `divisor` and then cuts its norm to `limit`."""
        clips = ~(self.over(divisor) <= limit)  # True for NaN, which then spreads.
        root = jnp.where(clips, jnp.where(jnp.isfinite(self.root), self.root, jnp.nan), 1)
        factor = jnp.where(clips, limit / root, 1 / divisor)
        shrink = jnp.where(clips & self.shrunk, scales_of(root.dtype)[1], jnp.ones_like(root))
        return Rescaling(computed_once(shrink), computed_once(factor))


def real_dtype(leaves: Sequence[Any]) -> np.dtype[Any]:
    """The widest real type among `leaves`, and at least float32."""
    return np.dtype(f"f{max([32, *(jnp.finfo(x.dtype).bits for x in leaves)]) // 8}")


def global_norm(
    leaves: Sequence[jax.Array], local_axes: frozenset[Any] | None = None, *, stored: bool = False
) -> Norm:
    """The norm of all `leaves` together.

    Args:
        leaves: In their work dtypes.
        local_axes: Under `shard_map`, sums also run over the leaves' axes that are not among these.
        stored: Whether the leaves are known to lie in memory already. Plain sums, which compile
            faster, then need no copy of them.
    """
    dtype = real_dtype(leaves)
    magnified, shrunk = leaf_squares(leaves, dtype, local_axes, stored)
    overflowed = ~jnp.isfinite(magnified.sum())
    total = jnp.where(overflowed, shrunk.sum(), magnified.sum())
    root = jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total)))
    root = jnp.where(overflowed, root, root / scales_of(dtype)[0])
    return Norm(root, overflowed, lax.stop_gradient(shrunk))
