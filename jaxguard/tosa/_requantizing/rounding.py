"""From fixed point to the integers that the model rounds to, in as few operators as will do."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxguard.tosa._lowering.lookups import CODES
from jaxguard.tosa._requantizing.fixed_point import FULL_RANGE, Fixed, signed
from jaxguard.tosa._requantizing.nodes import settled
from jaxguard.tosa._requantizing.refusals import NoIntegerFormError
from jaxguard.tosa._rescaling import rescale

TOLERANCE = 0.75
"""The error, in steps, that a value may have before it is rounded.

Numbers that are less than 1 apart round to integers that are at most 1 apart. The rest is left for
the float model's own rounding.
"""
_NEGLIGIBLE = 2.0**-10
_LARGEST_BIAS_ERROR = 2.0**-4
_GAIN = 127


def rounded(x: Fixed, low: Any, high: Any, dtype: Any, tolerance: float = TOLERANCE) -> Array:
    """The nearest integers from `low` to `high`, in `int8` or `int32`."""
    is_narrow = x.codes.dtype == np.int8
    is_uniform = all(np.size(each) == 1 for each in (x.scale, x.offset, low, high))
    if is_narrow and dtype == np.int8 and is_uniform:
        _check_error(x.error, tolerance)
        return look_up(np.round(np.clip(CODES * x.scale + x.offset, low, high)), x.codes)

    # RESCALE has only one zero point, so an offset for each channel has to be a bias.
    needs_bias = is_narrow and np.size(x.offset) > 1 and _is_by_channel(x.scale)
    x = _amplified(x) if needs_bias else x.centered()
    # An offset past the point where every result is clipped makes no difference.
    x = x._replace(offset=settled(np.clip(x.offset, low - x.spread, high + x.spread)))
    if dtype == np.int8 and _needs_second_pass(x):
        x = _amplified(_first_pass(x, tolerance))
    codes = _rescaled(x, dtype, tolerance)

    limits = np.iinfo(dtype)
    if np.any(low > limits.min):
        codes = jnp.maximum(codes, np.round(low).astype(dtype))
    if np.any(high < limits.max):
        codes = jnp.minimum(codes, np.round(high).astype(dtype))
    return codes


def look_up(table: Any, codes: Array) -> Array:
    """`table` has an entry for each of the 256 `codes`. The lowering finds the best operator."""
    if np.array_equal(table, CODES):
        return codes
    return jnp.asarray(table.astype(np.int8)).at[codes.astype(np.int32) + 128].get(mode="clip")


def _rescaled(x: Fixed, dtype: Any, tolerance: float) -> Array:
    """One RESCALE. The offset becomes its zero point and a bias, which a convolution adds free."""
    zero_point = _zero_point(x) if dtype == np.int8 else 0
    x = x.plus(-zero_point)
    if np.max(np.abs(x.offset)) < _NEGLIGIBLE:
        x = x._replace(offset=0.0, error=x.error + np.abs(x.offset))
    else:
        revived = _with_room_for_bias(x)
        missed = np.abs(x.offset - np.round(x.offset / revived.scale) * revived.scale)
        # The bound must hold in every channel, and most should be far closer than it.
        is_within_bound = np.max(missed + revived.error) <= tolerance * 0.9
        is_precise = is_within_bound and np.mean(missed) <= _LARGEST_BIAS_ERROR
        has_room = np.max(x.largest_code) < 2**30
        x = revived.without_offset() if is_precise and has_room else x.plain()
    reach = np.max(x.spread)
    # The multiplier is rounded to 31 bits, and past the full range RESCALE may be undefined.
    error = x.error + reach / 2**31 if reach <= FULL_RANGE else math.inf
    _check_error(error, tolerance)
    return rescale(signed(x.codes, x.scale), np.abs(x.scale), zero_point=zero_point, dtype=dtype)


def _zero_point(x: Fixed) -> int:
    """The offset of the channel that would need the largest bias."""
    scales, offsets = np.broadcast_arrays(np.abs(x.scale), x.offset)
    return int(np.clip(np.round(offsets.flat[scales.argmin()]), -128, 127))


def _with_room_for_bias(x: Fixed) -> Fixed:
    """A dead channel's scale is so small that its bias would overflow. A larger one will do."""
    least = np.maximum(np.abs(x.offset) / 2.0**30, 2.0**-60)
    is_dead = (np.abs(x.scale) < least) | (x.spread < _NEGLIGIBLE)
    scale = np.where(is_dead, np.maximum(least, np.abs(x.scale)), x.scale)
    error = x.error + x.largest_code * np.abs(scale - x.scale)
    return x._replace(scale=settled(scale), error=error)


def _needs_second_pass(x: Fixed) -> bool:
    """Whether a batch norm has left channels that one RESCALE cannot serve.

    RESCALE has no negative multiplier, and only one zero point for all dead channels. A second pass
    over 8 bits costs an NPU far less than arithmetic in 32.
    """
    if not all(map(_is_by_channel, (x.scale, x.offset, x.spread))) or not x.codes.ndim:
        return False
    revived = _with_room_for_bias(x.plus(-_zero_point(x)))
    return bool(np.any(revived.scale < 0) or np.any(revived.error - x.error > _LARGEST_BIAS_ERROR))


def _first_pass(x: Fixed, tolerance: float) -> Fixed:
    """`x` rounded, but for a sign and a whole offset in each channel."""
    signs = np.where(x.scale < 0, -1.0, 1.0)
    # `-1 - x` turns the range of int8 round. A channel that cannot fill it may lie anywhere.
    offsets = np.where(x.spread < 100, np.round(x.offset), np.minimum(signs, 0))
    codes = _rescaled(x.plus(-offsets).times(signs), np.int8, tolerance)
    return Fixed.of(codes).times(signs).plus(offsets)


def _is_by_channel(numbers: Any) -> bool:
    """Whether they vary along the last axis at most."""
    return math.prod(np.shape(numbers)[:-1]) == 1


def _amplified(x: Fixed) -> Fixed:
    """`int8` codes with a positive scale and room for a finer bias, by way of a convolution."""
    shape, gains = x.codes.shape, np.where(x.scale < 0, -_GAIN, _GAIN)
    codes = lax.conv_general_dilated(
        x.codes.reshape(shape if len(shape) == 4 else (-1, 1, 1, shape[-1])),
        jnp.asarray(np.broadcast_to(gains.ravel(), (1, 1, 1, shape[-1])), np.int8),
        window_strides=(1, 1),
        padding="VALID",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=shape[-1],
        preferred_element_type=np.int32,
    )
    reach = x.largest_code * _GAIN
    return Fixed(codes.reshape(shape), -reach, reach, x.scale / gains, x.offset, x.error)


def _check_error(error: Any, tolerance: float) -> None:
    if not np.max(error) <= tolerance:
        raise NoIntegerFormError(
            "32 bits cannot hold the range of this value and still give its rounding to one step",
            "quantize a value that leads to it, or round it more coarsely",
        )
