"""Real numbers held as integers, with a bound on how far off they are.

Ranges are those of the worst input, so nothing overflows and the bounds always hold.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxguard.tosa._requantizing.nodes import settled
from jaxguard.tosa._requantizing.refusals import NoIntegerFormError
from jaxguard.tosa._rescaling import rescale

FULL_RANGE = 2.0**28
"""What the largest value becomes in `int32`. RESCALE is undefined for results past 2**29."""
_SUM_OF_INT8 = 2.0**19
"""An Ethos-U55 adds two `int8` tensors in one pass if the coarser one is scaled by just this."""


class Fixed(NamedTuple):
    """`codes * scale + offset`, to within `error`. The codes lie from `least` to `most`.

    All but the codes are constants, which are broadcast against them.
    """

    codes: Array
    least: Any
    most: Any
    scale: Any = 1.0
    offset: Any = 0.0
    error: Any = 0.0

    @classmethod
    def of(cls, integers: Array) -> "Fixed":
        if integers.dtype == np.uint8:
            return cls.of((integers.astype(np.int32) - 128).astype(np.int8)).plus(128.0)
        if integers.dtype == bool:
            return cls(integers.astype(np.int8), 0.0, 1.0)
        limits = jnp.iinfo(integers.dtype)
        return cls(integers, float(limits.min), float(limits.max))

    def times(self, factor: Any) -> "Fixed":
        scale, offset = settled(self.scale * factor), settled(self.offset * factor)
        return self._replace(scale=scale, offset=offset, error=self.error * np.abs(factor))

    def plus(self, term: Any) -> "Fixed":
        return self._replace(offset=settled(self.offset + term))

    @property
    def largest_code(self) -> Any:
        return np.maximum(np.maximum(np.abs(self.least), np.abs(self.most)), 1.0)

    @property
    def spread(self) -> Any:
        """How far a value can lie from the offset."""
        return self.largest_code * np.abs(self.scale)

    @property
    def extent(self) -> tuple[float, float]:
        """The least and the greatest value."""
        ends = [code * self.scale + self.offset for code in (self.least, self.most)]
        return float(np.min(np.minimum(*ends))), float(np.max(np.maximum(*ends)))

    @property
    def zero_point(self) -> int | None:
        """The code for 0, if this is exactly a tensor of `int8` with one scale."""
        if self.codes.dtype != np.int8 or np.any(self.error):
            return None
        if np.size(self.scale) > 1 or np.size(self.offset) > 1 or self.scale <= 0:
            return None
        code = self.code_for(0.0)
        return int(code) if code is not None and -128 <= code <= 127 else None

    @property
    def is_exact_multiple(self) -> bool:
        """Whether the values are exactly the codes times one positive scale."""
        has_one_scale = np.size(self.scale) == 1 and bool(self.scale > 0)
        return has_one_scale and not np.any(self.offset) and not np.any(self.error)

    def code_for(self, value: Any) -> Any:
        """The codes that stand for these values, or `None` if one lies between two."""
        exact = (value - self.offset) / self.scale
        return np.round(exact) if np.allclose(exact, np.round(exact), 0, 1e-5) else None

    def centered(self) -> "Fixed":
        """In `int32`, and less the zero point if there is one."""
        wide, zero_point = self.codes.astype(np.int32), self.zero_point
        if not zero_point:
            return self._replace(codes=wide)
        return Fixed(wide - zero_point, self.least - zero_point, self.most - zero_point, self.scale)

    def in_units_of(self, unit: float) -> "Fixed":
        """In `int32` with that scale. The offset stays aside."""
        x = self.centered()
        ratio = x.scale / unit
        if np.all(ratio == 1):
            return x
        codes = rescale(signed(x.codes, ratio), np.abs(ratio), dtype="int32")
        reach = np.max(x.largest_code * np.abs(ratio))
        # Beside the result's rounding there is the multiplier's.
        error = x.error + unit * (0.5 + reach / 2**31)
        return Fixed(codes, -reach - 1, reach + 1, unit, x.offset, error)

    def without_offset(self) -> "Fixed":
        """With the offset added to the codes, which are `int32`."""
        bias = np.round(self.offset / self.scale)
        codes = self.codes + bias.astype(np.int32) if np.any(bias) else self.codes
        error = self.error + np.abs(self.offset - bias * self.scale)
        return Fixed(codes, self.least + bias, self.most + bias, self.scale, 0.0, error)

    def unit_for(self, largest_code: float = FULL_RANGE) -> float:
        """The finest scale at which the codes, the offset included, stay that small."""
        largest = np.max(self.spread + np.abs(self.offset))
        return float(largest or 1.0) / min(largest_code, FULL_RANGE)

    def plain(self, largest_code: float = FULL_RANGE) -> "Fixed":
        """In `int32`, with one scale, no offset, and no code past `largest_code`."""
        x = self.centered()
        is_plain = np.size(x.scale) == 1 and x.scale > 0 and not np.any(x.offset)
        if is_plain and np.max(x.largest_code) <= largest_code:
            return x
        return x.in_units_of(x.unit_for(largest_code)).without_offset()


def signed(codes: Array, scale: Any) -> Array:
    """RESCALE has no negative multiplier, so the codes take the scale's sign."""
    return codes * np.sign(scale).astype(np.int32) if np.any(scale < 0) else codes


def add(x: Fixed, y: Fixed) -> Fixed:
    if x.zero_point is None or y.zero_point is None:
        unit = x.unit_for() + y.unit_for()
    elif x.scale == y.scale:
        unit = x.scale
    else:
        unit = max(x.scale, y.scale) / _SUM_OF_INT8
    x, y = x.in_units_of(unit), y.in_units_of(unit)
    total = Fixed(x.codes + y.codes, x.least + y.least, x.most + y.most, unit, x.offset)
    return total.plus(y.offset)._replace(error=x.error + y.error)


def multiply(x: Fixed, y: Fixed) -> Fixed:
    # A factor of 8 bits leaves the rest of the 30 to the other.
    x = x.plain(2.0**15 if y.zero_point is None else 2.0**21)
    y = y.plain(2.0**30 / np.max(x.largest_code))
    reach = x.largest_code * y.largest_code
    error = x.error * y.largest_code * y.scale + y.error * (x.largest_code * x.scale + x.error)
    return Fixed(x.codes * y.codes, -reach, reach, x.scale * y.scale, 0.0, error)


def clip(x: Fixed, low: Any, high: Any) -> Fixed:
    least, most = x.extent
    has_low, has_high = np.any(low > least), np.any(high < most)
    if not has_low and not has_high:
        return x
    bounds = np.broadcast_arrays(np.maximum(low, least), np.minimum(high, most))
    if _share_8_bits([x], bounds):
        ends = x.code_for(np.array(bounds))
        codes = jnp.clip(x.codes, *ends.astype(np.int8))
        return x._replace(codes=codes, least=np.min(ends), most=np.max(ends))

    unit = max(x.unit_for(), np.max(np.abs(bounds)) / FULL_RANGE)
    x = x.in_units_of(unit).without_offset()
    low, high = (np.round(each / unit).astype(np.int32) for each in bounds)
    codes = x.codes
    if has_low:
        codes = codes - _negative_part(codes - low if np.any(low) else codes)
    if has_high:
        codes = codes + _negative_part(high - codes)
    return Fixed(codes, low - 1.0, high + 1.0, unit, 0.0, x.error + unit / 2)


def _negative_part(x: Array) -> Array:
    """`minimum(x, 0)`, which an Ethos-U55 does not have for `int32`."""
    return x * (0 - (x >> 31))


def on_one_grid(parts: Sequence[Any]) -> tuple[list[Any], Fixed]:
    """Codes for all `parts`, which are `Fixed` or constants, and what those codes stand for."""
    variables = [part for part in parts if isinstance(part, Fixed)]
    constants = [part for part in parts if not isinstance(part, Fixed)]
    if not all(np.isfinite(each).all() for each in constants):
        raise NoIntegerFormError("no integer stands for an infinity or a NaN")
    if variables and _share_8_bits(variables, constants):
        grid = variables[0]._replace(least=-128.0, most=127.0)
    elif exact_grid := _exact_grid(variables, constants):
        grid = exact_grid
    else:
        largest = max((float(np.abs(each).max()) for each in constants), default=0.0)
        unit = max([largest / FULL_RANGE, *(x.unit_for() for x in variables)]) or 1.0
        variables = [x.in_units_of(unit).without_offset() for x in variables]
        error = max([unit / 2, *(np.max(x.error) for x in variables)])
        grid = Fixed(jnp.int32(0), -FULL_RANGE - 2, FULL_RANGE + 2, unit, 0.0, error)

    codes: list[Any] = []
    remaining = iter(variables)
    for part in parts:
        if isinstance(part, Fixed):
            codes.append(next(remaining).codes)
        else:
            exact = (np.asarray(part, np.float64) - grid.offset) / grid.scale
            codes.append(np.asarray(np.round(exact), grid.codes.dtype))
    return codes, grid


def _exact_grid(variables: Sequence[Fixed], constants: Sequence[Any]) -> Fixed | None:
    """The `int32` grid on which all the parts already lie exactly, if there is one.

    An average of `int8` values has few bits. If it keeps them through a reshape or a concatenation,
    a product can still take it apart into 8-bit digits.
    """
    if not variables or not all(x.is_exact_multiple for x in variables):
        return None
    first = variables[0]
    if any(x.codes.dtype != np.int32 or x.scale != first.scale for x in variables):
        return None
    codes = [first.code_for(np.asarray(each, np.float64)) for each in constants]
    if any(each is None for each in codes):
        return None
    ends = [*codes, *(x.least for x in variables), *(x.most for x in variables)]
    least = min(float(np.min(end)) for end in ends)
    most = max(float(np.max(end)) for end in ends)
    if max(-least, most) > FULL_RANGE:
        return None
    return first._replace(least=least, most=most)


def _share_8_bits(variables: Sequence[Fixed], constants: Sequence[Any]) -> bool:
    """Whether the variables are `int8` with one scale and zero point, which fit the constants."""
    first = variables[0]
    if any(x.zero_point is None for x in variables):
        return False
    if any((x.scale, x.zero_point) != (first.scale, first.zero_point) for x in variables):
        return False
    codes = [first.code_for(each) for each in constants]
    return all(each is not None and np.all((each >= -128) & (each <= 127)) for each in codes)
