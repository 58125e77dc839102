"""The global norm in one pass, free of overflow, underflow and control flow.

Squares are summed at two scales at once (after Blue, 1978): magnified, which is right until it
overflows, and shrunk, which is right from there on and finite exactly when the entries are.
"""

import collections
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxguard.gradients._devices import (
    LONGEST_ROW,
    Axes,
    after,
    by_platform,
    computed_once,
    device_count,
    disguised,
    in_shard_rows,
    known_size,
    reduced_together,
    row_axes,
)
from jaxguard.gradients._leaves import real_dtype, times

# The lengths of the runs that a CPU sums in a loop of our own.
_VECTORIZED_RUN, _FRUGAL_RUN, _RARE_RUN, _LONGEST_RUN = 16, 32, 64, 4096
_LARGEST_STACKED_LEAF, _LARGEST_STACKED_TREE = 2**13, 2**21


class Rescaling(NamedTuple):
    """A multiplication in two stages, because the whole factor may be too small for its dtype."""

    first: jax.Array
    second: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        return times(times(x, self.first), self.second)


class Squares(NamedTuple):
    """Each leaf's sum of squares at the two scales."""

    magnified: jax.Array
    shrunk: jax.Array

    @property
    def finite_leaves(self) -> jax.Array:
        return jnp.isfinite(self.shrunk)

    def norm(self, divisor: Any) -> jax.Array:
        """The norm of the tree divided by `divisor`."""
        root, is_shrunk = self._root()
        return self._unshrunk(root / divisor, is_shrunk)

    def leaf_norms(self, divisor: jax.Array) -> jax.Array:
        """Likewise for each leaf. Only large norms come out accurate."""
        return self._unshrunk(jnp.sqrt(lax.stop_gradient(self.shrunk)) / divisor, True)

    def clipping(self, limit: jax.Array, divisor: Any = 1.0) -> Rescaling:
        """What divides the tree by `divisor` and then cuts its norm to `limit`."""
        root, is_shrunk = self._root()
        clips = ~(self._unshrunk(root / divisor, is_shrunk) <= limit)  # True for NaN, to spread it.
        root = jnp.where(clips, jnp.where(jnp.isfinite(root), root, jnp.nan), 1)
        factor = jnp.where(clips, limit / root, 1 / divisor)
        shrink = jnp.where(clips & is_shrunk, _scales_of(root.dtype)[1], jnp.ones_like(root))
        return Rescaling(computed_once(shrink), computed_once(factor))

    def _root(self) -> tuple[jax.Array, jax.Array]:
        """The norm, and whether it is left at the shrunk scale because it is too large."""
        overflowed = ~jnp.isfinite(self.magnified.sum())
        total = jnp.where(overflowed, self.shrunk.sum(), self.magnified.sum())
        root = jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total)))
        return jnp.where(overflowed, root, root / _scales_of(root.dtype)[0]), overflowed

    def _unshrunk(self, x: jax.Array, is_shrunk: Any) -> jax.Array:
        return jnp.where(is_shrunk, x / _scales_of(x.dtype)[1], x)


def leaf_squares(leaves: Sequence[jax.Array], shard_axes: Sequence[Axes]) -> Squares:
    """The squares of `leaves`, of which there is at least one.

    Args:
        leaves: In their work dtypes.
        shard_axes: For each leaf, the axes of a `shard_map` over which it is split.
    """
    return by_platform(
        cpu=lambda: _cpu_squares(leaves, shard_axes),
        accelerator=lambda: accelerator_squares(leaves, shard_axes),
    )


def stored_cpu_squares(leaves: Sequence[jax.Array]) -> Squares:
    """For whole leaves that lie in a CPU's memory already.

    A plain sum of squares is a library call at the speed of the memory, and nearly always enough.
    """
    dtype = real_dtype(leaves)
    first, second = zip(*map(_plain_squares, leaves), strict=True)
    plain = jnp.stack([x.astype(dtype) for x in first]) + jnp.stack(
        [x.astype(dtype) for x in second]
    )
    # Below the lower bound, the squares that were flushed to zero could matter.
    is_enough = jnp.isfinite(plain.sum()) & (plain.sum() > float(jnp.finfo(dtype).tiny) ** 0.6)

    def rescaled() -> Squares:
        return Squares(*(disguised(plain * scale) * scale for scale in _hidden_scales(dtype)))

    def measured_again() -> Squares:
        return _cpu_squares(leaves, [()] * len(leaves), is_rare=True)

    squares: Squares = lax.cond(is_enough, rescaled, measured_again)
    return squares


@jax.jit(inline=True)  # Traced once for each shape.
def _plain_squares(x: jax.Array) -> list[jax.Array]:
    """Two terms that add up to the sum of squares."""
    squares = (x * x.conj()).real
    if known_size(x) > _LONGEST_RUN:
        return [squares.sum(), jnp.zeros((), squares.dtype)]
    # The library takes no short sums, and XLA's own stores its operand unless it is one of pairs.
    # JAX cannot differentiate a sum of pairs in which one member is a constant.
    return _pair_sums([squares, squares * 0], tuple(range(x.ndim)))


def accelerator_squares(leaves: Sequence[jax.Array], shard_axes: Sequence[Axes]) -> Squares:
    """In two stages. XLA fuses the first, along rows, with whatever gives the leaf."""
    scales = _hidden_scales(real_dtype(leaves))
    if any(device_count(x) > 1 for x in leaves):
        # Rows of several leaves are not joined, since that would tie their shardings together.
        totals = [_sharded_sums(x, scales) for x in leaves]
        totals = [lax.psum(each, axes) for each, axes in zip(totals, shard_axes, strict=True)]
        return Squares(*jnp.stack(totals, axis=1))
    rows = [_squared_rows(x, scales) for x in leaves]
    rows = [lax.psum(pair, axes) for pair, axes in zip(rows, shard_axes, strict=True)]
    return Squares(*(reduced_together(each, jnp.sum) for each in zip(*rows, strict=True)))


def _cpu_squares(
    leaves: Sequence[jax.Array], shard_axes: Sequence[Axes], *, is_rare: bool = False
) -> Squares:
    """In few kernels and with little scratch space.

    A cast is vectorized only in short runs, whose partial sums take an eighth of a leaf's size. So
    the leaves take turns with that space, and a leaf that fills a turn gets longer runs.
    What `is_rare` may be slow, and takes still less space.
    """
    entries = sum(known_size(x) for x in leaves)
    groups = _stacks(leaves, entries if entries <= _LARGEST_STACKED_TREE else entries / 128)
    scales = _hidden_scales(real_dtype(leaves))
    is_local = all(_is_local(x) for x in leaves)
    turn = entries / 2 if is_local and not is_rare else 0
    sums: list[Any] = []
    taken = start = 0
    for group in groups:
        size = known_size(leaves[group[0]])
        if turn and taken and taken + size > turn:
            scales = [after(x, [s for pair in sums[start:] for s in pair]) for x in scales]
            taken, start = 0, len(sums)
        taken += size
        run = _VECTORIZED_RUN if size <= turn else _FRUGAL_RUN
        sums.append(_group_sums([leaves[i] for i in group], scales, _RARE_RUN if is_rare else run))
    return Squares(*map(computed_once, _in_order(sums, groups, shard_axes)))


def _scales_of(dtype: Any) -> tuple[float, float]:
    """For float32, 2^40 and 2^-66: together they cover entries from 1e-31 to the largest."""
    largest = int(jnp.finfo(dtype).maxexp)
    return 2.0 ** (largest * 5 // 16), 2.0 ** -(largest // 2 + 2)


def _hidden_scales(dtype: Any) -> list[jax.Array]:
    """Hidden from XLA, which would turn (x * c)^2 into x^2 * c^2."""
    return list(lax.optimization_barrier([jnp.asarray(x, dtype) for x in _scales_of(dtype)]))


def _is_local(x: jax.Array) -> bool:
    return bool(jax.typeof(x).sharding.mesh.empty)


def _in_order(
    sums: Sequence[Any], groups: list[list[int]], shard_axes: Sequence[Axes]
) -> list[jax.Array]:
    """The groups' sums over all shards, put back in the order of the leaves."""
    sums = [lax.psum(each, shard_axes[group[0]]) for each, group in zip(sums, groups, strict=True)]
    order = np.argsort([index for group in groups for index in group])
    return [jnp.concatenate(parts)[order] for parts in zip(*sums, strict=True)]


def _squared(x: jax.Array, scales: list[jax.Array]) -> list[jax.Array]:
    parts = [x.real, x.imag] if jnp.iscomplexobj(x) else [x]
    squares = []
    for scale in scales:
        first, *rest = (jnp.square(part.astype(scale.dtype) * scale) for part in parts)
        squares.append(sum(rest, first))
    return squares


@jax.jit(inline=True)  # Traced once for each shape.
def _squared_rows(x: jax.Array, scales: list[jax.Array]) -> list[jax.Array]:
    # A kernel with one reduction, even of pairs, can write the leaf in place. With two it cannot.
    return _pair_sums(_squared(x, scales), row_axes(x))


@jax.jit(inline=True)  # Traced once for each shape.
def _sharded_sums(x: jax.Array, scales: list[jax.Array]) -> jax.Array:
    """Both sums as one vector, since XLA would gather a leaf to reduce pairs across its shards."""
    squares = _squared(x, scales)
    if known_size(x) > LONGEST_ROW:  # A short leaf is read twice, which saves it a kernel.
        squares = _pair_sums(list(map(in_shard_rows, squares)), (x.ndim,))
    magnified, shrunk = (each[None] for each in squares)
    # Unlike a stack, a select is fused into the sum.
    is_first = np.array([True, False]).reshape(2, *[1] * x.ndim)
    return jnp.where(is_first, magnified, shrunk).sum(tuple(range(1, x.ndim + 1)))


def _pair_sums(pair: list[jax.Array], axes: tuple[int, ...]) -> list[jax.Array]:
    if not axes:
        return pair
    zero = pair[0].dtype.type(0)
    return list(lax.reduce(pair, [zero, zero], lambda a, b: [a[0] + b[0], a[1] + b[1]], axes))


def _stacks(leaves: Sequence[jax.Array], room: float) -> list[list[int]]:
    """The leaves' positions in groups, each of which shares its kernels at the cost of a copy.

    The smallest leaves are grouped by type, until `room` entries are taken.
    """
    groups: dict[Hashable, list[int]] = collections.defaultdict(list)
    sizes = [x.size if isinstance(x.size, int) else math.inf for x in leaves]
    for index in sorted(range(len(leaves)), key=sizes.__getitem__):
        room -= sizes[index]
        fits = room >= 0 and sizes[index] <= _LARGEST_STACKED_LEAF
        # A stack would tie its leaves' shardings together.
        is_stacked = fits and _is_local(leaves[index])
        groups[jax.typeof(leaves[index]) if is_stacked else index].append(index)
    return list(groups.values())


@jax.jit(static_argnums=2, inline=True)  # Traced once for each shape.
def _group_sums(group: list[jax.Array], scales: list[jax.Array], run: int | None) -> Any:
    if len(group) == 1:
        return tuple(x[None] for x in _square_sums(group[0], scales, run))
    return jax.vmap(lambda x: _square_sums(x, scales, None))(jnp.stack(group))


def _square_sums(x: jax.Array, scales: list[jax.Array], run: int | None) -> tuple[jax.Array, ...]:
    x, axes = _in_short_runs(x, run) if run and known_size(x) else (x, ())
    squares = _squared(x, scales)
    return tuple(jnp.sum(each) if each.ndim else each for each in _pair_sums(squares, axes))


def _in_short_runs(x: jax.Array, shortest: int) -> tuple[jax.Array, tuple[int, ...]]:
    """`x` reshaped, and the axes to sum in a loop of our own before the rest.

    On a CPU, `jnp.sum` is a library call whose operand has to be stored first. A reduction of
    pairs is fused with its operand instead, but adds in sequence, so it must stay short.
    """
    if x.size <= _LONGEST_RUN and _is_local(x):
        return x, tuple(range(x.ndim))
    for axis in range(x.ndim):  # Along any axis but the last, neighbouring runs are vectorized.
        # A run that divides every possible shard never crosses devices.
        shard, uneven = divmod(x.shape[axis], device_count(x))
        runs = (n for n in range(shortest, min(shard, _LONGEST_RUN) + 1) if shard % n == 0)
        if not uneven and (run := next(runs, None)):
            split = (*x.shape[:axis], x.shape[axis] // run, run, *x.shape[axis + 1 :])
            return x.reshape(split), (axis + 1,)
    return x, ()
