"""Rules for quantized models: RESCALE, and TOSA's operators that take `int8` and a zero point."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxguard._ir.evaluator import bind
from jaxguard.tosa._lowering import linear
from jaxguard.tosa._lowering.builder import Builder, Tensor
from jaxguard.tosa._lowering.constants import compact, eagerly, stand_in
from jaxguard.tosa._lowering.layout import expand, reshape, transpose
from jaxguard.tosa._lowering.lookups import CODES, looked_up, narrowed
from jaxguard.tosa._lowering.natives import NotLowerableError, Rewrite

_LARGEST_WINDOW = 1024
"""A sum by convolution stores a weight for each entry, so a longer one is left to REDUCE_SUM."""
_INT32 = np.iinfo(np.int32)
_FLIPPED = CODES ^ np.int8(-128)


def in_8_bits(
    builder: Builder, eqn: JaxprEqn, operands: Sequence[Tensor]
) -> tuple[Rewrite, list[Tensor], dict[str, Any]] | None:
    """A rule for `eqn`, its `int8` operands and its parameters, if it sums products of 8 bits."""
    rule, result = _RULES.get(eqn.primitive.name), stand_in(eqn.outvars[0].aval)
    if rule is None or any(x.dtype.kind not in "iu" for x in (*operands, result)):
        return None
    narrow, zero_points = [], []
    for x, atom in zip(operands, eqn.invars, strict=True):
        if x.is_constant:  # A compiler takes only a whole constant for weights.
            x = _whole(x, stand_in(atom.aval).shape)
        if (pair := narrowed(builder, x)) is None:
            return None
        narrow.append(pair[0])
        zero_points.append(pair[1])
    known = {
        "zero_points": tuple(zero_points),
        "are_constant": tuple(x.is_constant for x in operands),
        "preferred_element_type": result.dtype,
    }
    return rule, narrow, eqn.params | known


def _whole(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.shape == shape else Tensor.constant(np.broadcast_to(x.value, shape))


def _sum(x: Array, *, axes: Sequence[int], **params: Any) -> Array:
    """An NPU sums over the height and width of an image fastest as a convolution with ones."""
    first, last = min(axes, default=0), max(axes, default=0)
    window = x.shape[first : last + 1]
    are_adjacent = last - first + 1 == len(axes)
    has_channels = last < x.ndim - 1
    is_image = are_adjacent and has_channels and len(axes) <= 2
    if not is_image or math.prod(window) > _LARGEST_WINDOW:
        centered = x.astype(np.int32) - params["zero_points"][0]
        return lax.reduce_sum(centered, axes).astype(params["preferred_element_type"])
    before, after = x.shape[:first], x.shape[last + 1 :]
    height, width = window if len(window) == 2 else (1, *window)
    image = x.reshape(math.prod(before), height, width, math.prod(after))
    total = linear.sum_of_image(image, params["zero_points"][0])
    return total.reshape(*before, *after).astype(params["preferred_element_type"])


_RULES: dict[str, Rewrite] = {
    "conv_general_dilated": linear.REWRITES["conv_general_dilated"],
    "dot_general": linear.REWRITES["dot_general"],
    "reduce_sum": _sum,
    "reduce_window_sum": linear.sum_pool_of_int8,
}


@functools.cache
def widened(rule: Rewrite, dtypes: tuple[Any, ...]) -> Rewrite:
    """`rule` on `uint8`, which TOSA would read as signed, in `int32`. It gives `dtypes`."""

    def in_int32(*operands: Array, **params: Any) -> list[Array]:
        wide = [x.astype(np.int32) if x.dtype == np.uint8 else x for x in operands]
        results = jax.tree.leaves(rule(*wide, **params))
        return [x.astype(dtype) for x, dtype in zip(results, dtypes, strict=True)]

    return in_int32


def with_bounds(eqn: JaxprEqn, operands: Sequence[Tensor], result: Tensor) -> Tensor:
    """`result`, marked if it is an `int32` that is clipped at numbers, as by a ReLU."""
    name, variables = eqn.primitive.name, [x for x in operands if not x.is_constant]
    if name not in ("max", "min") or result.dtype != np.int32 or len(variables) != 1:
        return result
    [x] = variables
    [bound] = [compact(each.value) for each in operands if each.is_constant]
    if bound.size > 1 or x.shape != result.shape:
        return result
    inner, low, high = x.clipped or (x, _INT32.min, _INT32.max)
    choose = max if name == "max" else min
    bounds = choose(low, bound.item()), choose(high, bound.item())
    return dataclasses.replace(result, clipped=(inner, *bounds))


def rescale(builder: Builder, eqn: JaxprEqn, x: Tensor, *settings: Tensor) -> Tensor:
    if not all(each.is_constant for each in settings):
        raise NotLowerableError("RESCALE whose scale or zero point depends on the inputs")
    # Rescaling keeps order, so clipping can wait for 8 bits, where an NPU does it for nothing.
    # RESCALE then sees the unclipped values, for which it is defined only from a shift of 32 on.
    shift = settings[1].value
    if x.clipped and eqn.params["dtype"] == np.int8 and np.all(shift >= 32):
        inner, low, high = x.clipped
        lows = CODES[0] if low == _INT32.min else _rescaled_number(eqn, low, settings)
        highs = CODES[-1] if high == _INT32.max else _rescaled_number(eqn, high, settings)
        if lows.size == highs.size == 1:  # CLAMP has the same bounds for all channels.
            table = CODES.clip(lows.item(), highs.item())
            return looked_up(builder, _rescale(builder, eqn, inner, settings), table)
    return _rescale(builder, eqn, x, settings)


def _rescaled_number(eqn: JaxprEqn, number: int, settings: Sequence[Tensor]) -> Any:
    values = [each.value for each in settings]
    shape = np.broadcast_shapes(*(each.shape for each in values))
    with eagerly():
        return compact(bind(eqn, [np.full(shape, number, np.int32), *values])[0])


def _rescale(builder: Builder, eqn: JaxprEqn, x: Tensor, settings: Sequence[Tensor]) -> Tensor:
    multiplier, shift, *zero_points = (compact(each.value) for each in settings)
    if any(each.size > 1 for each in zero_points):
        raise NotLowerableError("RESCALE with more than one zero point")
    input_zero_point, zero_point = (each.item() for each in zero_points)
    dtype = eqn.params["dtype"]
    if x.lookup and x.dtype.itemsize > 1:
        x, input_zero_point = narrowed(builder, x) or (x, 0)
    x = expand(builder, x, stand_in(eqn.invars[0].aval).shape)

    # RESCALE has uint8 only opposite int8 or int16. Otherwise it goes by way of int8.
    if x.dtype == np.uint8 and dtype in (np.uint8, np.int32):
        x, input_zero_point = looked_up(builder, x, _FLIPPED), input_zero_point - 128
    is_indirect = dtype == np.uint8 and x.dtype == np.int32
    if is_indirect:
        dtype, zero_point = np.dtype(np.int8), zero_point - 128

    multiplier, shift = np.broadcast_arrays(multiplier, shift)
    constants = [
        multiplier.ravel(),
        shift.ravel().astype(np.int8),
        np.array([input_zero_point]).astype(x.dtype),
        np.array([zero_point]).astype(dtype),
    ]
    # Channels come last. Several axes along which the scale varies become one.
    channels = [axis for axis, size in enumerate(multiplier.shape) if size > 1]
    order = [axis for axis in range(len(x.shape)) if axis not in channels] + channels
    moved = flat = transpose(builder, x, permutation=order)
    if channels:
        flat = reshape(builder, moved, [*moved.shape[: -len(channels)], multiplier.size])
    y = builder.emit(
        "RESCALE",
        [flat, *map(Tensor.constant, constants)],
        flat.shape,
        dtype,
        scale32=True,
        rounding_mode="DOUBLE_ROUND" if eqn.params["double_round"] else "SINGLE_ROUND",
        per_channel=bool(channels),
        input_unsigned=x.dtype == np.uint8,
        output_unsigned=dtype == np.uint8,
    )
    y = transpose(builder, reshape(builder, y, moved.shape), permutation=np.argsort(order).tolist())
    return looked_up(builder, y, _FLIPPED.view(np.uint8)) if is_indirect else y
