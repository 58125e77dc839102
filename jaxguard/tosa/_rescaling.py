"""`rescale`: TOSA's integer requantization as a JAX function."""

import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import ArrayLike, DTypeLike

_DTYPES = ("int8", "uint8", "int16", "int32")
_LARGEST_SHIFT = 62
_SCALE_LIMIT = 2.0**28
"""A larger scale would need a shift that leaves TOSA's input no room."""

rescale_p = Primitive("tosa_rescale")
"""Takes `x`, the multiplier, the shift and the two zero points, all of one rank."""


def rescale(
    x: ArrayLike,
    scale: ArrayLike,
    *,
    zero_point: ArrayLike = 0,
    dtype: DTypeLike = "int8",
    input_zero_point: ArrayLike = 0,
    double_round: bool = False,
) -> Array:
    """`(x - input_zero_point) * scale`, rounded, plus `zero_point`, and clipped to `dtype`.

    It computes in integers, bit for bit as TOSA's RESCALE does: the scale becomes a multiplier of
    31 bits and a shift, and halves round up. `export` writes it as that operator.

    TOSA pairs `uint8` only with `int8` and `int16`, so with any other type a second RESCALE
    converts it. For export, the scale and the zero points must not depend on the inputs. TOSA may
    leave a product past 2^29 undefined, where this saturates.

    Args:
        x: An array of `int8`, `uint8`, `int16` or `int32`.
        scale: A number from 0 to 2**28, or one for each channel. It is broadcast against `x`, so a
            vector goes along the last axis.
        zero_point: The result that stands for 0. Only 8-bit types have one.
        dtype: The type of the result, from the same four.
        input_zero_point: The value of `x` that stands for 0.
        double_round: Whether to round twice, as TensorFlow Lite does. That needs EXT-DOUBLEROUND.

    >>> rescale(jnp.array([-1000, -3, 3, 10]), 0.5, zero_point=1).tolist()
    [-128, 0, 3, 6]
    """
    x, dtype = jnp.asarray(x), np.dtype(dtype)
    for name, each in (("x", x.dtype), ("dtype", dtype)):
        if each.name not in _DTYPES:
            raise TypeError(f"rescale: {name} is {each}, but must be one of {', '.join(_DTYPES)}")
    operands = [
        *_multiplier_and_shift(scale, x.shape),
        _checked_zero_point("input_zero_point", input_zero_point, x.dtype),
        _checked_zero_point("zero_point", zero_point, dtype),
    ]
    ranked = [each.reshape((1,) * (x.ndim - each.ndim) + each.shape) for each in operands]
    return cast(Array, rescale_p.bind(x, *ranked, dtype=dtype, double_round=bool(double_round)))


def _multiplier_and_shift(scale: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """Two `int32` arrays with `scale == multiplier / 2**shift`, to 31 bits."""
    is_traced = isinstance(scale, jax.core.Tracer)
    xp: Any = jnp if is_traced else np
    scale = xp.asarray(scale, np.float32 if is_traced else np.float64)
    aligned = zip(scale.shape[::-1], shape[::-1], strict=False)
    if scale.ndim > len(shape) or any(size not in (1, full) for size, full in aligned):
        raise ValueError(f"rescale: a scale of shape {scale.shape} does not fit x of shape {shape}")
    if not is_traced:
        for wrong in scale[~((scale >= 0) & (scale <= _SCALE_LIMIT))][:1]:
            raise ValueError(f"rescale: scale must be from 0 to 2**28, not {wrong}")

    fraction, exponent = xp.frexp(scale)
    # A fraction that rounds up to 1 would not fit in the multiplier.
    is_carried = xp.round(fraction * 2.0**31) == 2.0**31
    shift = xp.minimum(31 - exponent - is_carried.astype(np.int32), _LARGEST_SHIFT)
    shift = xp.where(scale == 0, _LARGEST_SHIFT, shift)
    # At the largest shift, a tiny scale has to give up the multiplier's leading bits.
    multiplier = xp.round(xp.ldexp(fraction, exponent + shift))
    return xp.asarray(multiplier, np.int32), xp.asarray(shift, np.int32)


def _checked_zero_point(name: str, given: Any, dtype: np.dtype[Any]) -> Any:
    is_traced = isinstance(given, jax.core.Tracer)
    value = given if is_traced else np.asarray(given)
    if value.size != 1 or not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"rescale: {name} must be one integer, not {given!r}")
    if not is_traced:
        if dtype.itemsize > 1 and value.item() != 0:
            raise ValueError(f"rescale: {name} must be 0 for {dtype}, not {value.item()}")
        if not np.iinfo(dtype).min <= value.item() <= np.iinfo(dtype).max:
            raise ValueError(f"rescale: {name} is {value.item()}, which {dtype} cannot hold")
    return value.reshape(()).astype(np.int32)


@functools.partial(jax.jit, static_argnames=("dtype", "double_round"))
def _compute(x: Array, *others: Array, dtype: Any, double_round: bool) -> Array:
    """The 64-bit arithmetic is done on pairs of words, since JAX has no `int64` by default."""
    multiplier, shift, input_zero_point, zero_point = (jnp.broadcast_to(a, x.shape) for a in others)
    value = x.astype(np.int32) - input_zero_point
    high, low = _multiply(value, multiplier)

    # XLA shifts by a negative amount, or by 32 and more, to 0. So each word gets its own part.
    one = jnp.ones_like(shift)
    high, low = _add(high, low, one << (shift - 33), one << (shift - 1))
    if double_round:
        nudge = jnp.where(value < 0, -one, one) * (shift > 31).astype(np.int32) << 30
        high, low = _add(high, low, nudge >> 31, nudge)

    joined = (high << (32 - shift)) | lax.shift_right_logical(low, shift)
    fits = high >> (shift - 1) == high >> 31
    saturated = (high >> 31) ^ np.int32(2**31 - 1)
    result = jnp.where(shift >= 32, high >> (shift - 32), jnp.where(fits, joined, saturated))
    # Clipping comes first, so that adding the zero point cannot wrap.
    limits = np.iinfo(dtype)
    result = jnp.clip(result, limits.min - zero_point, limits.max - zero_point)
    return (result + zero_point).astype(dtype)


def _multiply(a: Array, b: Array) -> tuple[Array, Array]:
    """The high and the low word of a product, from halves of 16 bits."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    first = a_high * b_low + lax.shift_right_logical(a_low * b_low, np.int32(16))
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16), a * b


def _add(high: Array, low: Array, other_high: Array, other_low: Array) -> tuple[Array, Array]:
    total = low + other_low
    carry = total.astype(np.uint32) < low.astype(np.uint32)
    return high + other_high + carry.astype(np.int32), total


def _batch(operands: Any, axes: Any, **params: Any) -> tuple[Array, int]:
    x, *others = (
        each[None] if axis is None else jnp.moveaxis(each, axis, 0)
        for each, axis in zip(operands, axes, strict=True)
    )
    x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, *(each.shape for each in others)))
    return rescale_p.bind(x, *others, **params), 0


rescale_p.def_impl(_compute)
rescale_p.def_abstract_eval(lambda x, *_, dtype, **__: x.update(dtype=dtype, weak_type=False))
mlir.register_lowering(rescale_p, mlir.lower_fun(_compute, multiple_results=False))
batching.primitive_batchers[rescale_p] = _batch
