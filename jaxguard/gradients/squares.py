"""Each leaf's sum of squares at two scales, in few kernels and with little scratch space."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxguard.gradients.compiler import after, computed_once
from jaxguard.gradients.leaves import varying_axes

_VECTORIZED_RUN, _FRUGAL_RUN, _LONGEST_RUN = 16, 32, 4096
_SMALLEST_LIBRARY_SUM = 4096  # Below it, a plain sum stores its squares first.
_LARGEST_STACKED_LEAF, _LARGEST_STACKED_TREE = 2**13, 2**21


def scales_of(dtype: Any) -> tuple[float, float]:
    """For float32, 2^40 and 2^-66: together they cover entries from 1e-31 to the largest."""
    largest = int(jnp.finfo(dtype).maxexp)
    return 2.0 ** (largest * 5 // 16), 2.0 ** -(largest // 2 + 2)


def leaf_squares(
    leaves: Sequence[jax.Array], dtype: Any, local_axes: frozenset[Any] | None, stored: bool
) -> tuple[jax.Array, jax.Array]:
    """The magnified and the shrunk sums, with an entry for each leaf and at least one."""
    entries = sum(x.size for x in leaves if isinstance(x.size, int))
    groups = _stacks(leaves, entries if entries <= _LARGEST_STACKED_TREE else entries / 128)
    sums = _in_turns([[leaves[i] for i in group] for group in groups], dtype, entries, stored)
    sums = sums or [(jnp.zeros(1, dtype),) * 2]
    if local_axes is not None:
        sums = [lax.psum(pair, tuple(varying_axes(pair[0]) - local_axes)) for pair in sums]
    order = np.argsort([index for group in groups for index in group] or [0])
    magnified, shrunk = (computed_once(jnp.concatenate(x))[order] for x in zip(*sums, strict=True))
    return magnified, shrunk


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


def _in_turns(groups: list[list[jax.Array]], dtype: Any, entries: int, stored: bool) -> list[Any]:
    """Each group's pair of sums.

    On a CPU, a cast is vectorized only in short runs, whose partial sums take an eighth of a leaf's
    size. So the groups take turns with that space, and a leaf that fills a turn gets longer runs.
    """
    # Hidden from XLA, which would turn (x * c)^2 into x^2 * c^2.
    scales = lax.optimization_barrier([jnp.asarray(scale, dtype) for scale in scales_of(dtype)])
    is_local = all(jax.typeof(x).sharding.mesh.empty for x, *_ in groups)
    turn = entries / 2 if is_local and not stored and jax.default_backend() == "cpu" else 0
    sums: list[Any] = []
    taken = start = 0
    for group in groups:
        size = group[0].size if isinstance(group[0].size, int) else 0
        if turn and taken and taken + size > turn:
            scales = [after(x, [s for pair in sums[start:] for s in pair]) for x in scales]
            taken, start = 0, len(sums)
        taken += size
        run = _VECTORIZED_RUN if size <= turn else _FRUGAL_RUN
        is_plain = stored and _SMALLEST_LIBRARY_SUM <= size <= entries / 32
        sums.append(_group_sums(group, scales, None if is_plain else run))
    return sums


@jax.jit(static_argnums=2, inline=True)  # Traced once for each shape.
def _group_sums(group: list[jax.Array], scales: list[jax.Array], run: int | None) -> Any:
    if len(group) == 1:
        return tuple(x[None] for x in _square_sums(group[0], scales, run))
    return jax.vmap(lambda x: _square_sums(x, scales, None))(jnp.stack(group))


def _square_sums(x: jax.Array, scales: list[jax.Array], run: int | None) -> tuple[jax.Array, ...]:
    x, axes = _in_short_runs(x, run) if run and isinstance(x.size, int) else (x, ())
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


def _in_short_runs(x: jax.Array, shortest: int) -> tuple[jax.Array, tuple[int, ...]]:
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
        runs = (n for n in range(shortest, min(shard, _LONGEST_RUN) + 1) if shard % n == 0)
        if not uneven and (run := next(runs, None)):
            split = (*x.shape[:axis], x.shape[axis] // run, run, *x.shape[axis + 1 :])
            return x.reshape(split), (axis + 1,)
    return x, ()
