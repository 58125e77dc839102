"""The global norm in one pass, free of overflow, underflow and control flow.

Squares are summed at two scales at once (after Blue, 1978): magnified, which is right until it
overflows, and shrunk, which is right from there on and finite exactly when the entries are.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxguard.gradients.compiler import computed_once
from jaxguard.gradients.leaves import times, varying_axes

_SHORTEST_RUN, _LONGEST_RUN = 32, 4096
_NEGLIGIBLE_SHARE = 1 / 32
_LARGEST_STACKED_LEAF, _LARGEST_STACKED_TREE = 2**13, 2**21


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
        return jnp.where(self.shrunk, quotient / _scales(self.root.dtype)[1], quotient)

    def leaves_over(self, divisor: jax.Array) -> jax.Array:
        """Likewise for each leaf. Only large norms come out accurate."""
        return jnp.sqrt(self.shrunk_leaf_squares) / divisor / _scales(self.root.dtype)[1]

    def clipping(self, limit: jax.Array, divisor: Any = 1.0) -> Rescaling:
        """What divides the tree by `divisor` and then cuts its norm to `limit`."""
        clips = ~(self.over(divisor) <= limit)  # True for NaN, which then spreads.
        root = jnp.where(clips, jnp.where(jnp.isfinite(self.root), self.root, jnp.nan), 1)
        factor = jnp.where(clips, limit / root, 1 / divisor)
        shrink = jnp.where(clips & self.shrunk, _scales(root.dtype)[1], jnp.ones_like(root))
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
        stored: Whether the leaves are known to lie in memory already. Small ones then get plain
            sums, which take a scratch copy but compile faster.
    """
    dtype = real_dtype(leaves)
    entries = sum(x.size for x in leaves if isinstance(x.size, int))
    small = stored * _NEGLIGIBLE_SHARE * entries
    groups = _stacks(leaves, entries if entries <= _LARGEST_STACKED_TREE else entries / 128)
    # Hidden from XLA, which would turn (x * c)^2 into x^2 * c^2.
    scales = lax.optimization_barrier([jnp.asarray(scale, dtype) for scale in _scales(dtype)])
    sums = [_group_sums([leaves[i] for i in group], scales, small) for group in groups]
    sums = sums or [(jnp.zeros(1, dtype),) * 2]
    if local_axes is not None:
        sums = [lax.psum(pair, tuple(varying_axes(pair[0]) - local_axes)) for pair in sums]
    magnified, shrunk = (computed_once(jnp.concatenate(x)) for x in zip(*sums, strict=True))
    overflowed = ~jnp.isfinite(magnified.sum())
    total = jnp.where(overflowed, shrunk.sum(), magnified.sum())
    root = jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total)))
    root = jnp.where(overflowed, root, root / _scales(dtype)[0])
    order = np.argsort([index for group in groups for index in group] or [0])
    return Norm(root, overflowed, lax.stop_gradient(shrunk)[order])


def _stacks(leaves: Sequence[jax.Array], room: float) -> list[list[int]]:
    """The leaves' positions in groups, each of which shares its kernels at the cost of a copy.

    The smallest leaves are grouped by type, until `room` entries are taken.
    """
    groups = collections.defaultdict(list)
    sizes = [x.size if isinstance(x.size, int) else math.inf for x in leaves]
    for index in sorted(range(len(leaves)), key=sizes.__getitem__):
        room -= sizes[index]
        aval = jax.typeof(leaves[index])
        fits = room >= 0 and sizes[index] <= _LARGEST_STACKED_LEAF
        # A stack would tie its leaves' shardings together.
        groups[aval if fits and aval.sharding.mesh.empty else index].append(index)
    return list(groups.values())


def _scales(dtype: Any) -> tuple[float, float]:
    """For float32, 2^40 and 2^-66: together they cover entries from 1e-31 to the largest."""
    largest = int(jnp.finfo(dtype).maxexp)
    return 2.0 ** (largest * 5 // 16), 2.0 ** -(largest // 2 + 2)


@jax.jit(static_argnums=2, inline=True)  # Traced once for each shape.
def _group_sums(group: list[jax.Array], scales: list[jax.Array], small: float) -> Any:
    if len(group) == 1:
        return tuple(x[None] for x in _square_sums(group[0], scales, small))
    return jax.vmap(lambda x: _square_sums(x, scales, math.inf))(jnp.stack(group))


def _square_sums(x: jax.Array, scales: list[jax.Array], small: float) -> tuple[jax.Array, ...]:
    x, axes = _in_short_runs(x) if isinstance(x.size, int) and x.size > small else (x, ())
    parts = [x.real, x.imag] if jnp.iscomplexobj(x) else [x]
    squares = []
    dtype = scales[0].dtype
    for scale in scales:
        first, *rest = (jnp.square(part.astype(dtype) * scale) for part in parts)
        squares.append(sum(rest, first))
    if axes:
        zero = dtype.type(0)
        squares = lax.reduce(squares, [zero, zero], lambda a, b: [*map(lax.add, a, b)], axes)
    return tuple(jnp.sum(partial) if partial.ndim else partial for partial in squares)


def _in_short_runs(x: jax.Array) -> tuple[jax.Array, tuple[int, ...]]:
    """`x` reshaped, and the axes to sum in a loop of our own before the rest.

    On a CPU, `jnp.sum` is a library call whose operand has to be stored first. A reduction of
    pairs is fused with its operand instead, but adds in sequence, so it must stay short.
    """
    if jax.default_backend() != "cpu":
        return x, ()
    if x.size <= _LONGEST_RUN and jax.typeof(x).sharding.mesh.empty:
        return x, tuple(range(x.ndim))
    for axis in range(x.ndim):  # Along any axis but the last, neighbouring runs are vectorized.
        # A run that divides every possible shard never crosses devices.
        shard, uneven = divmod(x.shape[axis], jax.device_count())
        runs = (n for n in range(_SHORTEST_RUN, min(shard, _LONGEST_RUN) + 1) if shard % n == 0)
        if not uneven and (run := next(runs, None)):
            split = (*x.shape[:axis], x.shape[axis] // run, run, *x.shape[axis + 1 :])
            return x.reshape(split), (axis + 1,)
    return x, ()
