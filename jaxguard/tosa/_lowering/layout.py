"""Rules for the primitives that only move elements. On constants, NumPy does the moving."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxguard.tosa._lowering.builder import Builder, Tensor


def expand(builder: Builder, x: Tensor, shape: Sequence[int]) -> Tensor:
    """Carry out a broadcast that was put off."""
    if x.shape == tuple(shape):
        return x
    return builder.emit("TILE", [x, [a // b for a, b in zip(shape, x.shape, strict=True)]], shape)


def reshape(builder: Builder, x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.shape == tuple(shape):
        return x
    if x.is_constant:
        return Tensor.constant(x.value.reshape(shape))
    return builder.emit("RESHAPE", [x, shape], shape)


def transpose(builder: Builder, x: Tensor, *, permutation: Sequence[int]) -> Tensor:
    shape = [x.shape[axis] for axis in permutation]
    moved = [axis for axis in permutation if x.shape[axis] > 1]
    if moved == sorted(moved):
        return reshape(builder, x, shape)
    if x.is_constant:
        return Tensor.constant(x.value.transpose(permutation))
    return builder.emit("TRANSPOSE", [x], shape, perms=tuple(map(int, permutation)))


def broadcast(
    builder: Builder, x: Tensor, *, shape: Sequence[int], broadcast_dimensions: Any, **_: Any
) -> Tensor:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = transpose(builder, x, permutation=np.argsort(broadcast_dimensions).tolist())
    return reshape(builder, x, [sizes.get(axis, 1) for axis in range(len(shape))])


def iota(builder: Builder, *, dtype: Any, shape: Sequence[int], dimension: int, **_: Any) -> Tensor:
    counted = Tensor.constant(np.arange(shape[dimension]).astype(dtype))
    return broadcast(builder, counted, shape=shape, broadcast_dimensions=[dimension])


def _reshape(
    builder: Builder, x: Tensor, *, new_sizes: Sequence[int], dimensions: Any, **_: Any
) -> Tensor:
    if dimensions is not None:
        x = transpose(builder, x, permutation=dimensions)
    return reshape(builder, x, new_sizes)


def _squeeze(builder: Builder, x: Tensor, *, dimensions: Sequence[int]) -> Tensor:
    return reshape(builder, x, [n for axis, n in enumerate(x.shape) if axis not in dimensions])


def _reverse(builder: Builder, x: Tensor, *, dimensions: Sequence[int]) -> Tensor:
    if x.is_constant:
        return Tensor.constant(np.flip(x.value, tuple(dimensions)))
    for axis in dimensions:
        x = builder.emit("REVERSE", [x], x.shape, axis=int(axis))
    return x


def _tile(builder: Builder, x: Tensor, *, reps: Sequence[int]) -> Tensor:
    return expand(builder, x, [size * times for size, times in zip(x.shape, reps, strict=True)])


def _concatenate(builder: Builder, *parts: Tensor, dimension: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    most = max(builder.level.max_tensor_list, 2)
    if len(parts) > most:
        runs = (parts[start : start + most] for start in range(0, len(parts), most))
        joined = [_concatenate(builder, *run, dimension=dimension) for run in runs]
        return _concatenate(builder, *joined, dimension=dimension)
    shape = _with(parts[0].shape, dimension, sum(part.shape[dimension] for part in parts))
    return builder.emit("CONCAT", parts, shape, axis=int(dimension))


def _slice(
    builder: Builder, x: Tensor, *, start_indices: Any, limit_indices: Any, strides: Any
) -> Tensor:
    strides = strides or [1] * len(x.shape)
    if x.is_constant:
        return Tensor.constant(x.value[tuple(map(slice, start_indices, limit_indices, strides))])
    x = _crop(builder, x, start_indices, np.subtract(limit_indices, start_indices).tolist())
    for axis, stride in enumerate(strides):
        if stride > 1:  # Fold the axis into rows of one stride each, and keep the first column.
            before, size, after = _around(x, axis)
            count, shape = -(-size // stride), x.shape
            x = _pad_axis(builder, x, axis, count * stride - size, Tensor.constant(0, x.dtype))
            x = reshape(builder, x, [before, count, stride, after])
            x = _crop(builder, x, [0] * 4, [before, count, 1, after])
            x = reshape(builder, x, _with(shape, axis, count))
    return x


def _pad(builder: Builder, x: Tensor, fill: Tensor, *, padding_config: Any) -> Tensor:
    """`fill` is a constant. Negative amounts crop."""
    edges = []
    for axis, (low, high, gap) in enumerate(padding_config):
        if gap:  # The gap is also added after the last element, and comes off the high edge.
            (before, size, after), shape = _around(x, axis), x.shape
            x = _pad_axis(builder, reshape(builder, x, [before, size, 1, after]), 2, gap, fill)
            x = reshape(builder, x, _with(shape, axis, size * (gap + 1)))
        edges.append((low, high - gap))
    lows, highs = np.array(edges, int).reshape(-1, 2).T
    sizes = x.shape + lows + highs
    x = _pad_edges(builder, x, np.maximum(edges, 0).ravel().tolist(), fill)
    return _crop(builder, x, np.maximum(-lows, 0).tolist(), sizes.tolist())


def _pad_axis(builder: Builder, x: Tensor, axis: int, high: int, fill: Tensor) -> Tensor:
    return _pad_edges(builder, x, _with([0] * 2 * len(x.shape), 2 * axis + 1, high), fill)


def _pad_edges(builder: Builder, x: Tensor, amounts: Sequence[int], fill: Tensor) -> Tensor:
    if not any(amounts):
        return x
    shape = list(map(sum, zip(x.shape, amounts[::2], amounts[1::2], strict=True)))
    return builder.emit("PAD", [x, amounts, reshape(builder, fill, [1])], shape)


def _crop(builder: Builder, x: Tensor, start: Sequence[int], size: Sequence[int]) -> Tensor:
    return x if tuple(size) == x.shape else builder.emit("SLICE", [x, start, size], size)


def _around(x: Tensor, axis: int) -> tuple[int, int, int]:
    return math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])


def _with(entries: Sequence[int], axis: int, entry: int) -> list[int]:
    return [*entries[:axis], entry, *entries[axis + 1 :]]


BROADCASTING_RULES: dict[str, Callable[..., Tensor]] = {
    "broadcast_in_dim": broadcast,
    "iota": iota,
    "squeeze": _squeeze,
    "transpose": transpose,
    "rev": _reverse,
}
"""These take operands whose broadcast is put off, and the others take them in full."""
RULES: dict[str, Callable[..., Tensor]] = {
    "concatenate": _concatenate,
    "pad": _pad,
    "reshape": _reshape,
    "slice": _slice,
    "tile": _tile,
}
