"""The largest batch that fits."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from jaxguard._core.meta import TensorMeta
from jaxguard._core.paths import argument_names, named_leaves
from jaxguard.costs._cards import Card
from jaxguard.costs._cost import Cost
from jaxguard.costs._costing import cost

# XLA's kernels and JAX's indices count an axis in 32 bits.
_LONGEST_AXIS = 2**31 - 1


def largest_batch(
    fn: Callable[..., Any],
    *args: Any,
    on: str | Card | None = None,
    batch_argnums: int | Sequence[int] = -1,
    axis: int = 0,
    multiple_of: int = 1,
    memory: float | None = None,
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Sequence[int] = (),
) -> int:
    """A size of the batch at which `fn` fits, and at the next of which it does not. 0 if none fits.

    Args:
        fn: As for `cost`, like `on`, `memory`, `kwargs` and `static_argnums`.
        args: With a batch of any size.
        batch_argnums: The arguments that are the batch. By default, the last.
        axis: The axis of their arrays to vary.
        multiple_of: What the size must be a multiple of, besides the devices along that axis.

    >>> x = jax.ShapeDtypeStruct((1, 256), "float32")
    >>> largest_batch(lambda x: x + 1, x, memory=2**20)
    512
    """
    if not isinstance(multiple_of, int) or multiple_of < 1:
        raise ValueError(f"multiple_of is a positive integer, not {multiple_of!r}")
    places = _places(batch_argnums, len(args))
    names = argument_names(fn, len(args))
    leaves = [named for place in places for named in named_leaves(args[place], names[place])]
    arrays = {path: TensorMeta.of(leaf) for path, leaf in leaves if getattr(leaf, "shape", ())}
    given = _batch_size(arrays, axis)
    unit = math.lcm(multiple_of, *(_shards(array, axis) for array in arrays.values()))

    def cost_at(units: int) -> Cost:
        resized = list(args)
        for place in places:
            resized[place] = jax.tree.map(lambda x: _resize(x, axis, units * unit), args[place])
        return cost(
            fn, *resized, on=on, memory=memory, kwargs=kwargs, static_argnums=static_argnums
        )

    return unit * _last_that_fits(cost_at, max(given // unit, 1), _LONGEST_AXIS // unit)


def _last_that_fits(cost_at: Callable[[int], Cost], first: int, most: int) -> int:
    """The peak is nearly linear in the batch, so a line through two compiles lands close."""
    fitting, failing, guess = 0, most + 1, first
    tried: list[tuple[int, int]] = []
    while failing - fitting > 1:
        guess = min(max(guess, fitting + 1), failing - 1)
        result = cost_at(guess)
        if result.fits:
            fitting = guess
        else:
            failing = guess
        tried.append((guess, result.peak_bytes))
        # Where the peak is far from linear, every other try halves what is left.
        should_halve = len(tried) > 4 and len(tried) % 2 == 1 and failing <= most
        guess = (fitting + failing) // 2 if should_halve else _on_line(tried, result.device_bytes)
    return fitting


def _on_line(tried: Sequence[tuple[int, int]], limit: int) -> int:
    """Where the line through the last two tries reaches `limit`."""
    (size, peak), (last_size, last_peak) = [(0, 0), *tried][-2:]
    slope = (last_peak - peak) / (last_size - size)
    if slope <= 0:
        return last_size * 8 if last_peak <= limit else last_size // 2
    return math.floor(last_size + (limit - last_peak) / slope)


def _places(batch_argnums: int | Sequence[int], count: int) -> list[int]:
    numbers = [batch_argnums] if isinstance(batch_argnums, int) else list(batch_argnums)
    if any(number not in range(-count, count) for number in numbers):
        raise ValueError(
            f"batch_argnums is {batch_argnums!r}, but takes positions among the {count} "
            "positional argument(s)"
        )
    return [number % count for number in numbers]


def _batch_size(arrays: Mapping[str, TensorMeta], axis: int) -> int:
    sizes = {}
    for path, array in arrays.items():
        if axis not in range(-array.ndim, array.ndim):
            raise ValueError(f"{path} is {array}, which has no axis {axis}")
        sizes[array.shape[axis]] = path
    if len(sizes) != 1:
        found = ", ".join(f"{path} has {size}" for size, path in sizes.items()) or "it has no array"
        raise ValueError(
            f"the batch needs one size along axis {axis}, but {found}: "
            "say with batch_argnums which arguments are the batch"
        )
    (size,) = sizes
    return size if isinstance(size, int) else 1


def _shards(array: TensorMeta, axis: int) -> int:
    """Into how many parts its sharding cuts that axis."""
    if not isinstance(array.sharding, NamedSharding):
        return 1
    entry = [*array.sharding.spec, *[None] * array.ndim][axis % array.ndim]
    if not entry:
        return 1
    names = entry if isinstance(entry, tuple) else [entry]
    return math.prod(array.sharding.mesh.shape[name] for name in names)


def _resize(leaf: Any, axis: int, size: int) -> Any:
    if not getattr(leaf, "shape", ()):
        return leaf
    array = TensorMeta.of(leaf)
    shape = list(array.shape)
    shape[axis] = size
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=array.sharding if array.committed else None)
