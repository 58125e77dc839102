"""Values that are a function of one 8-bit tensor, entry by entry.

Such a function has only 256 results, which JAX computes at export. Whatever steps lead from one
8-bit tensor to another, floats included, they are then one TABLE, and an `int32` that is only an
`int8` less its zero point can be told from any other. The steps are lowered as well, and are
dropped later if nothing reads them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxguard._ir.primitives import CAST, ELEMENTWISE
from jaxguard.tosa._lowering.builder import Builder, Lookup, Tensor
from jaxguard.tosa._lowering.constants import compact, eagerly, on_samples, stand_in
from jaxguard.tosa._lowering.layout import reshape

CODES = np.arange(-128, 128, dtype=np.int8)
"""The bits of an 8-bit tensor's entries, in the order of a TABLE."""

_MOVES = ("broadcast_in_dim", "pad", "reshape", "rev", "slice", "squeeze", "transpose")


def follow(
    builder: Builder,
    eqn: JaxprEqn,
    operands: Sequence[Tensor],
    result: Tensor,
    lower: Callable[[list[Tensor]], list[Tensor]],
) -> Tensor:
    """`result` with its lookup, if it has one. `lower` lowers `eqn` on other operands."""
    name = eqn.primitive.name
    if name in ELEMENTWISE:
        lookup = _through_elementwise(eqn, operands)
    elif name == "gather":
        lookup = _through_gather(builder, eqn, *operands)
    elif name in _MOVES:
        lookup = _through_move(operands, lower)
    else:
        return result
    if lookup is None or lookup.source.shape != result.shape:
        return result
    if _is_8_bit(result):
        result = looked_up(builder, lookup.source, lookup.values)
    zero_point = _zero_point(lookup.values) if result.dtype == np.int32 else None
    if zero_point and np.array_equal(lookup.values + zero_point, CODES):
        # One operator, where a cast and a subtraction would each store 32 bits.
        result = _less_zero_point(builder, lookup.source, zero_point, result.dtype)
    return dataclasses.replace(result, lookup=lookup)


def narrowed(builder: Builder, x: Tensor) -> tuple[Tensor, int] | None:
    """An `int8` tensor and a zero point whose difference is the integer tensor `x`."""
    if x.dtype == np.int8:
        return x, 0
    if x.is_constant:
        zero_point = _zero_point(x.value)
        if zero_point is None:
            return None
        return Tensor.constant(x.value.astype(np.int32) + zero_point, np.int8), zero_point
    lookup = _lookup(x)
    if lookup is None or (zero_point := _zero_point(lookup.values)) is None:
        return None
    codes = (lookup.values.astype(np.int32) + zero_point).astype(np.int8)
    return looked_up(builder, lookup.source, codes), zero_point


def looked_up(builder: Builder, source: Tensor, values: Any) -> Tensor:
    """The cheapest operator that maps each of the `CODES` in `source` to its 8-bit value."""
    bits, shape, dtype = values.view(np.int8), source.shape, values.dtype
    if np.array_equal(bits, CODES):
        return Tensor(dtype, shape, source.name)
    if np.array_equal(bits, CODES ^ np.int8(-128)):
        # From uint8 to int8, or back. A compiler can fold a RESCALE into its neighbour.
        return _less_zero_point(builder, source, -128, dtype, is_unsigned=True)
    low, high = bits.min(), bits.max()
    if np.array_equal(bits, CODES.clip(low, high)):
        bounds = {"min_val": low.tobytes(), "max_val": high.tobytes()}
        return builder.emit("CLAMP", [source], shape, dtype, **bounds)
    return builder.emit("TABLE", [source, Tensor.constant(bits)], shape, dtype)


def _less_zero_point(
    builder: Builder, source: Tensor, zero_point: int, dtype: Any, is_unsigned: bool = False
) -> Tensor:
    # The multiplier and the shift of a scale of 1.
    by_one = np.array([2**30], np.int32), np.array([30], np.int8)
    zero_points = np.array([zero_point], np.int8), np.zeros(1, dtype)
    return builder.emit(
        "RESCALE",
        [source, *map(Tensor.constant, (*by_one, *zero_points))],
        source.shape,
        dtype,
        scale32=True,
        rounding_mode="SINGLE_ROUND",
        per_channel=False,
        input_unsigned=is_unsigned,
        output_unsigned=False,
    )


def _zero_point(values: Any) -> int | None:
    """The zero point nearest to 0 that brings all `values` into `int8` when it is added."""
    if values.dtype.kind not in "iu":
        return None
    least = max(-128 - int(values.min()), -128)
    most = min(127 - int(values.max()), 127)
    if least > most:
        return None
    return min(max(0, least), most)


def _is_8_bit(x: Tensor) -> bool:
    return x.dtype in (np.int8, np.uint8)


def _own_lookup(x: Tensor) -> Lookup | None:
    """An 8-bit tensor as the identity function of itself."""
    if not _is_8_bit(x) or x.name is None:
        return None
    return Lookup(Tensor(np.dtype(np.int8), x.shape, x.name), CODES.view(x.dtype))


def _lookup(x: Tensor) -> Lookup | None:
    return x.lookup or _own_lookup(x)


def _through_elementwise(eqn: JaxprEqn, operands: Sequence[Tensor]) -> Lookup | None:
    variables = [x for x in operands if not x.is_constant]
    lookups = list(filter(None, map(_lookup, variables)))
    sources = {lookup.source.name for lookup in lookups}
    if len(lookups) < len(variables) or len(sources) != 1:
        return None
    # An 8-bit tensor that is widened starts anew, so that its zero point can be read off.
    if eqn.primitive.name == CAST:
        lookups = [_own_lookup(variables[0]) or lookups[0]]
    remaining = iter(lookups)
    samples = [compact(x.value) if x.is_constant else next(remaining).values for x in operands]
    if any(x.is_constant and each.size > 1 for x, each in zip(operands, samples, strict=True)):
        return None
    return Lookup(lookups[0].source, on_samples(eqn, samples))


def _through_gather(
    builder: Builder, eqn: JaxprEqn, table: Tensor, indices: Tensor
) -> Lookup | None:
    """`table[indices]`, where the table is a constant vector."""
    numbers, lookup = eqn.params["dimension_numbers"], _lookup(indices)
    is_vector = table.is_constant and len(table.shape) == 1
    if lookup is None or not is_vector or numbers.collapsed_slice_dims != (0,):
        return None
    entries = np.broadcast_to(table.value, stand_in(eqn.invars[0].aval).shape)
    options = {name: eqn.params[name] for name in ("mode", "fill_value")}
    with eagerly():
        values = lax.gather(entries, lookup.values[:, None], numbers, (1,), **options)
    return Lookup(reshape(builder, lookup.source, indices.shape[:-1]), np.asarray(values))


def _through_move(
    operands: Sequence[Tensor], lower: Callable[[list[Tensor]], list[Tensor]]
) -> Lookup | None:
    """Moving the entries of the source moves those of the value."""
    x, *fills = operands
    if x.lookup is None or _is_8_bit(x):
        return None
    moved = [x.lookup.source]
    for fill in fills:  # The source is padded with a code that gives the fill.
        if not fill.is_constant or x.dtype.kind not in "iu":
            return None
        codes = CODES[x.lookup.values == fill.value]
        if not codes.size:
            return None
        moved.append(Tensor.constant(codes[0]))
    return Lookup(lower(moved)[0], x.lookup.values)
