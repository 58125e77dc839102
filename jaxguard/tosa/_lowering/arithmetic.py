"""Elementwise primitives that TOSA lacks, or defines otherwise, in terms of those that it has.

Each agrees with JAX to within rounding, also at zeros, infinities and NaN.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxguard.tosa._lowering.natives import (
    NotLowerableError,
    Rewrite,
    elementwise,
    in_float32,
    is_float,
)

# 1 - erf(x) cancels from here on, and erfc(x) underflows float32 before the end.
_ERFC_TAIL = (1.0, 11.0)


def _convert(x: Array, *, new_dtype: Any, **_: Any) -> Array:
    to_float = jnp.issubdtype(new_dtype, jnp.floating)
    if x.dtype == new_dtype:
        return x
    if x.dtype == bool and to_float:
        return jnp.where(x, np.ones((), new_dtype), np.zeros((), new_dtype))
    if is_float(x) and new_dtype.kind == "b":
        return x != 0
    if x.dtype == np.uint8 and to_float:  # CAST reads the bits as signed.
        signed = x.astype(np.int8).astype(new_dtype)
        return jnp.where(signed < 0, signed + 256, signed)
    if is_float(x) and new_dtype == np.uint8:  # Both saturate, but CAST does so at 127.
        return jnp.clip(x, 0, 255).astype(np.int16).astype(new_dtype)
    if is_float(x) and not to_float:  # CAST rounds to nearest, where JAX truncates.
        x = jnp.where(jnp.isnan(x), 0, _truncate(x))
    elif is_float(x) and np.float32 not in (x.dtype, new_dtype):
        x = x.astype(np.float32)
    return elementwise("CAST", x, dtype=new_dtype)


def _bitcast(x: Array, *, new_dtype: Any) -> Array:
    if not {x.dtype.name, new_dtype.name} <= {"int8", "uint8"}:
        raise NotLowerableError("operator for bitcast_convert_type")
    return x.astype(new_dtype)


def _truncate(x: Array) -> Array:
    return jnp.where(x < 0, lax.ceil(x), lax.floor(x))


def _select(which: Array, *cases: Array) -> Array:
    result = cases[0]
    for index, case in enumerate(cases[1:], start=1):
        result = elementwise(
            "SELECT", which if which.dtype == bool else which >= index, case, result
        )
    return result


def _reciprocal(x: Array) -> Array:
    return elementwise("RECIPROCAL", x)


@in_float32
def _divide(x: Array, y: Array) -> Array:
    if is_float(x):
        # XLA itself multiplies by the reciprocal of a divisor that is broadcast.
        is_broadcast = y.shape != np.broadcast_shapes(x.shape, y.shape)
        return x * _reciprocal(y) if is_broadcast else _rounded_quotient(x, y)
    # TOSA leaves both a zero divisor and the overflow of dividing by -1 undefined.
    quotient = elementwise("INTDIV", x, jnp.where((y == 0) | (y == -1), 1, y))
    return jnp.where(y == 0, -1, jnp.where(y == -1, -x, quotient))


def _rounded_quotient(x: Array, y: Array) -> Array:
    scale = jnp.where(abs(y) > 2.0**64, 2.0**-64, 1.0)  # Or the reciprocal could be subnormal.
    x, y = x * scale, y * scale
    inverse = _reciprocal(y)
    estimate = x * inverse
    return _corrected(estimate, _residual(x, estimate, y) * inverse, x)


@in_float32
def _square_root(x: Array, **_: Any) -> Array:
    inverse = lax.rsqrt(x)
    estimate = _reciprocal(inverse)
    return _corrected(estimate, _residual(x, estimate, estimate) * inverse * 0.5, x)


def _corrected(estimate: Array, correction: Array, x: Array) -> Array:
    """One step of Newton's method gets the last bit right, on which a `floor` can depend."""
    # For a tiny `x`, the residual's terms underflow.
    is_usable = (abs(x) > 2.0**-80) & (correction != 0) & jnp.isfinite(correction)
    return jnp.where(is_usable, estimate + correction, estimate)


def _residual(x: Array, a: Array, b: Array) -> Array:
    """x - a * b, where that is small, without the rounding of the product (Dekker, 1971)."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return x - a_high * b_high - a_high * b_low - a_low * b_high - a_low * b_low


def _halves(x: Array) -> tuple[Array, Array]:
    """Two terms of 12 bits each, whose products float32 holds exactly."""
    spread = x * (2.0**12 + 1)
    high = spread - (spread - x)
    return high, x - high


def _remainder(x: Array, y: Array) -> Array:
    if is_float(x):
        raise NotLowerableError("exact remainder of floats")
    return x - lax.div(x, y) * y


@in_float32
def _integer_power(x: Array, *, y: int) -> Array:
    if y < 0:
        return _reciprocal(lax.integer_pow(x, -y))
    if y < 2:
        return x if y else jnp.ones_like(x)
    root = lax.integer_pow(x, y // 2)
    return root * root * x if y % 2 else root * root


@in_float32
def _power(x: Array, y: Array) -> Array:
    # POW is defined only for a positive base and finite operands. At the other magnitudes, the
    # result is 0, 1, infinity or NaN, which the logarithm gives exactly.
    base = abs(x)
    regular = (base > 0) & jnp.isfinite(base) & jnp.isfinite(y)
    power = elementwise("POW", jnp.where(regular, base, 1), jnp.where(regular, y, 1))
    limit = jnp.where((y == 0) | (base == 1), 1, lax.exp(y * lax.log(base)))
    magnitude = jnp.where(regular, power, limit)
    is_whole = lax.floor(y) == y
    is_odd = is_whole & (lax.floor(y * 0.5) != y * 0.5)
    signed = jnp.where(is_odd & ((x < 0) | (_reciprocal(x) < 0)), -magnitude, magnitude)
    return jnp.where((x < 0) & jnp.isfinite(x) & ~is_whole, np.nan, signed)


@in_float32
def _log1p(x: Array, **_: Any) -> Array:
    # The quotient undoes the rounding of the sum.
    total = 1 + x
    corrected = jnp.where(total == 1, x, lax.log(total) * (x / (total - 1)))
    return jnp.where(abs(x) < 0.5, corrected, lax.log(total))


@in_float32
def _expm1(x: Array, **_: Any) -> Array:
    series = _polynomial([1 / math.factorial(n) for n in range(1, 9)], x)
    return jnp.where(abs(x) < 0.5, x * series, lax.exp(x) - 1)


@in_float32
def _erfc(x: Array, **_: Any) -> Array:
    inverse, series = _reciprocal(x), _erfc_series()
    offset, scale = map(float, series.mapparms())
    scaled = _polynomial(series.coef.tolist(), offset + scale * inverse)
    return jnp.where(x < _ERFC_TAIL[0], 1 - lax.erf(x), scaled * inverse * lax.exp(-(x * x)))


@functools.cache
def _erfc_series() -> Any:
    """x exp(x²) erfc(x) as a polynomial in 1/x, whose error is below float32's rounding."""
    scaled = np.vectorize(lambda t: math.exp(t**-2) * math.erfc(1 / t) / t)
    domain = [1 / end for end in reversed(_ERFC_TAIL)]
    series = np.polynomial.Chebyshev.interpolate(scaled, 10, domain)
    return series.convert(domain, np.polynomial.Polynomial)


def _polynomial(coefficients: list[float], x: Array) -> Any:
    """The lowest power comes first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _sign(x: Array) -> Array:
    return jnp.where(x > 0, 1, jnp.where(x < 0, -1, x))


def _round(x: Array, *, rounding_method: lax.RoundingMethod) -> Array:
    magnitude = abs(x)
    whole = lax.floor(magnitude)
    rest = magnitude - whole
    tie_goes_up: Any = True
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        tie_goes_up = lax.floor(whole * 0.5) != whole * 0.5
    return jnp.where((rest > 0.5) | ((rest == 0.5) & tie_goes_up), whole + 1, whole) * lax.sign(x)


def _shift(name: str) -> Rewrite:
    def shift(x: Array, amount: Array) -> Array:
        # TOSA leaves a shift by the type's width or more undefined.
        most = 8 * x.dtype.itemsize - 1
        in_range = (amount >= 0) & (amount <= most)
        shifted = elementwise(name, x, jnp.where(in_range, amount, most))
        return shifted if name.startswith("ARITHMETIC") else jnp.where(in_range, shifted, 0)

    return shift


SIGNLESS = frozenset(
    (
        "bitcast_convert_type",
        "convert_element_type",
        "shift_left",
        "shift_right_arithmetic",
        "shift_right_logical",
    )
)
"""The primitives whose rules take `uint8` as it is."""
REWRITES: dict[str, Rewrite] = {
    "bitcast_convert_type": _bitcast,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "convert_element_type": _convert,
    "div": _divide,
    "erfc": _erfc,
    "exp2": in_float32(lambda x, **_: lax.pow(np.float32(2), x)),
    "expm1": _expm1,
    "integer_pow": _integer_power,
    "is_finite": lambda x: abs(x) < np.inf,
    "le": lambda x, y: lax.ge(y, x),
    "log1p": _log1p,
    "log2": in_float32(lambda x, **_: lax.log(x) * (1 / math.log(2))),
    "lt": lambda x, y: lax.gt(y, x),
    "ne": lambda x, y: ~lax.eq(x, y),
    "neg": lambda x: x * -1,  # NEGATE saturates integers, and need not give -0.0.
    "one_minus_square": in_float32(lambda x, **_: (1 + x) * (1 - x)),
    "pow": _power,
    "rem": _remainder,
    "round": _round,
    "select_n": _select,
    "shift_left": _shift("LOGICAL_LEFT_SHIFT"),
    "shift_right_arithmetic": _shift("ARITHMETIC_RIGHT_SHIFT"),
    "shift_right_logical": _shift("LOGICAL_RIGHT_SHIFT"),
    "sign": _sign,
    "sqrt": _square_root,
    "square": lambda x: x * x,
    "tan": in_float32(lambda x, **_: lax.sin(x) / lax.cos(x)),
}
