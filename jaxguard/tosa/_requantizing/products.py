"""Convolutions, matrix products and sums of quantized values."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from jaxguard.tosa._requantizing.fixed_point import Fixed
from jaxguard.tosa._requantizing.nodes import Node, settled
from jaxguard.tosa._requantizing.refusals import QUANTIZE_STATICALLY, NoIntegerFormError
from jaxguard.tosa._rescaling import rescale

_LARGEST_SUM = 2.0**30
_LARGEST_OF_TWO_DIGITS = 127 * 256 + 127
_ON_THE_GRID = 2.0**-13
"""How many steps a dequantized weight may lie from its integer: some roundings of `float32`."""


def product(node: Node, factors: Sequence[Fixed | None]) -> Fixed:
    """A convolution or a `dot_general`. A factor is `None` where the operand is a constant."""
    # `reach` bounds the sum: the weights' absolute sum, or with no weights the number of terms,
    # times the largest code of each other operand.
    terms = math.prod(node.operands[1].shape[axis] for axis in _summed_axes(node, 1))
    digits = []
    scale, reach, peak = 1.0, float(terms), 1.0
    for side, (operand, factor) in enumerate(zip(node.operands, factors, strict=True)):
        summed = _summed_axes(node, side)
        if factor is None:
            weights, steps = _integer_weights(operand, summed)
            scale = scale * _by_channel(node, side, steps)
            reach = _by_channel(node, side, np.abs(weights).sum(summed, keepdims=True))
            digits.append([weights])
        else:
            factor = factor.plus(-node.zero_point) if side == 0 else factor
            own, largest = _digits(node, factor)
            digits.append(own)
            scale, peak = scale * factor.scale, peak * largest
    reach = reach * peak
    if np.max(reach) >= 2**31:
        raise NoIntegerFormError(f"the sum of {terms:,} products could overflow int32", "split it")

    params = node.eqn.params | {"preferred_element_type": np.dtype(np.int32), "precision": None}
    left_digits, right_digits = digits
    parts = []
    for (i, x), (j, y) in itertools.product(enumerate(left_digits), enumerate(right_digits)):
        part = node.eqn.primitive.bind(x, y, **params)
        parts.append(part * 256 ** (i + j) if i + j else part)
    return Fixed(functools.reduce(lax.add, parts), -reach, reach, settled(scale))


def _digits(node: Node, x: Fixed) -> tuple[list[Array], float]:
    """`x` as digits in base 256, the lowest first, and a bound on what they add up to.

    TOSA multiplies only 8 bits. An average of `int8` values that the model does not round again
    has two digits.
    """
    is_narrow, x = x.zero_point is not None, x.centered()
    largest = float(np.max(x.largest_code))
    if is_narrow:
        return [x.codes], largest
    is_exact = np.size(x.scale) == 1 and not np.any(x.offset) and not np.any(x.error)
    if not is_exact or not node.is_float or largest > _LARGEST_OF_TWO_DIGITS:
        message = f"an operand of {node.name} is not int8 with one constant scale"
        raise NoIntegerFormError(message, QUANTIZE_STATICALLY)
    high = rescale(x.codes, 1 / 256).astype(np.int32)
    low = rescale(x.codes - high * 256, 1).astype(np.int32)
    return [low, high], largest + 256


def _summed_axes(node: Node, side: int) -> tuple[int, ...]:
    numbers = node.eqn.params["dimension_numbers"]
    return tuple(numbers[0][side] if node.name == "dot_general" else numbers[side][1:])


def _by_channel(node: Node, side: int, numbers: Any) -> Any:
    """Numbers with the axes of an operand, of size 1 where it is summed, on those of the result."""
    dimensions, shape = node.eqn.params["dimension_numbers"], [1] * len(node.shape)
    if node.name != "dot_general":
        shape[dimensions.out_spec[side]] = numbers.size
        return numbers.astype(np.float64).reshape(shape)
    summed, batch = dimensions[0][side], dimensions[1][side]
    free = [axis for axis in range(numbers.ndim) if axis not in (*summed, *batch)]
    start = len(batch) if side == 0 else len(shape) - len(free)
    shape[: len(batch)] = [numbers.shape[axis] for axis in batch]
    shape[start : start + len(free)] = [numbers.shape[axis] for axis in free]
    return numbers.astype(np.float64).transpose([*batch, *free, *summed]).reshape(shape)


def _integer_weights(constant: Node, summed: tuple[int, ...]) -> tuple[Any, Any]:
    """Integers, and for each channel the step that makes them the constant.

    Dequantized weights are floats again. The largest of a channel is a whole number of steps, and
    the number that puts all others on a step as well gives the integers back.
    """
    weights = np.asarray(constant.value, np.float64)
    largest = np.abs(weights).max(summed, keepdims=True)
    if not constant.is_float:
        return weights.astype(np.int32), np.ones_like(largest)
    kept = [axis for axis in range(weights.ndim) if axis not in summed]
    rows = weights.transpose([*kept, *summed]).reshape(largest.size, -1)
    steps, left = np.zeros(len(rows)), np.flatnonzero(largest)
    for count in range(128, 0, -1):
        step = largest.ravel()[left] / count
        codes = rows[left] / step[:, None]
        fits = ((np.abs(codes - np.round(codes)) <= _ON_THE_GRID) & (codes < 127.5)).all(1)
        steps[left[fits]], left = step[fits], left[~fits]
        if not left.size:
            # Any step does for a channel of zeros, and a usual one suits its bias.
            steps = np.where(steps > 0, steps, steps.max() or 1.0).reshape(largest.shape)
            return np.round(weights / steps).astype(np.int32), steps
    raise NoIntegerFormError(
        "the weights are not int8 times a scale for each channel",
        "quantize them symmetrically to int8, by channel or as a whole",
    )


def total(node: Node, x: Fixed) -> Fixed:
    """A `reduce_sum` or a `reduce_window_sum`."""
    params = node.eqn.params
    if node.name == "reduce_window_sum":
        count = math.prod(params["window_dimensions"])
        x = x.plain(_LARGEST_SUM / count)
        return _sum_of(node.eqn.primitive.bind(x.codes, **params), x, count)
    # A wide value is summed an axis at a time, which costs it fewer of its bits.
    axes = sorted(params["axes"], reverse=True)
    is_narrow = x.zero_point is not None
    groups = [axes[::-1]] if is_narrow else [[axis] for axis in axes]
    for group in groups:
        count = math.prod(x.codes.shape[axis] for axis in group)
        x = x.plain(_LARGEST_SUM / count)
        x = _sum_of(lax.reduce_sum(x.codes, group), x, count)
    return x


def _sum_of(codes: Array, x: Fixed, count: int) -> Fixed:
    reach = np.max(x.largest_code) * count
    return Fixed(codes, -reach, reach, x.scale, 0.0, np.max(x.error) * count)
