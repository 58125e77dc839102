"""The range of one operation's result, from the ranges of its operands."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxguard._core import versions
from jaxguard._ir.links import Kept, New
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.numerics import intervals
from jaxguard.checks._analyses.numerics.intervals import Range, data, positions

_JOINS = ops.CHOICES | ops.JOINS | {"pad", "dynamic_update_slice", "exit"}
_TOTALS = ops.SHARD_SUMS | {"reduce_sum", "cumsum", "dot_general"}
_UNDERSTOOD = frozenset(intervals.RULES) | ops.COPIES | _JOINS | _TOTALS


def operands(value: Value) -> Sequence[Value]:
    """The operands whose ranges `result` needs."""
    if value.op in ops.PICKS:
        return value.inputs[:1]
    if value.op == "dot_general" and ops.is_float(value.dtype) and not ops.squared(value):
        return ()  # A layer's output may be anything, and this keeps each search within a layer.
    return value.inputs if value.op in _UNDERSTOOD else ()


def result(value: Value, given: Sequence[Range]) -> Range:
    """The range of `value`, `given` those of its `operands`."""
    op = value.op
    if op == "constant":
        return contents(value)
    if not given:
        return _without_operands(value)
    if op in intervals.RULES:
        return _arithmetic(value, given)
    if op == ops.CAST:
        return _cast(value, given[0])
    if op in ops.PICKS or op in _JOINS:
        return _picked(value, given)
    if op in _TOTALS:
        return _total(value, given)
    (whole,) = given
    if op == "scan_in" and whole.is_proven and whole.sources:
        # All that a loop steps through moves together.
        return positions(whole.low, whole.high, value.scope)
    return whole


def _without_operands(value: Value) -> Range:
    if value.op == "iota":
        return _below(value.shape[value.params["dimension"]], value)
    if value.op in ("argmax", "argmin"):
        return _below(value.inputs[0].shape[value.params["axes"][0]], value)
    if value.op == "axis_index":
        axis = value.params["axis_name"]
        return _below(value.scope.mesh_axes.get(axis), axis)
    limits = intervals.of_dtype(value.dtype)
    # Pixels and samples fill their dtype. Wider integers seldom do.
    is_narrow = ops.is_integer(value.dtype) and value.dtype.itemsize <= 2
    if value.op == "input" and is_narrow:
        return data(limits, value)
    return limits


def _below(length: object, origin: Value | str) -> Range:
    """The range of the indices along an axis. Its length may be symbolic or unknown."""
    return positions(0, length - 1, origin) if isinstance(length, int) else Range(0, math.inf)


def contents(constant: Value) -> Range:
    array, dtype = constant.data, constant.dtype
    number: type[float]
    if ops.is_float(dtype):
        number = float
    elif ops.is_integer(dtype) or dtype == np.bool_:
        number = int  # A float would round integers of 64 bits.
    else:
        return intervals.ANYTHING  # Keys and complex numbers have no order.

    if not constant.shape:
        low = high = number(array)
    elif array.size and getattr(array, "is_fully_addressable", True):
        array = np.asarray(array)
        low, high = number(array.min()), number(array.max())
    else:  # It is empty, or parts of it lie on other hosts.
        return intervals.of_dtype(dtype)
    if math.isnan(low):
        return intervals.ANYTHING
    return positions(low, high, constant)


def _arithmetic(value: Value, given: Sequence[Range]) -> Range:
    if ops.squared(value):
        # As a product of two independent ranges, `x * x` could be negative.
        return intervals.power(given[0], 2)
    bounds = intervals.RULES[value.op](value.params, *given)
    varying = [operand for operand in given if operand.low != operand.high]
    if len(given) == len(varying) == 2 and all(operand.is_proven for operand in given):
        return _of_two_positions(value, bounds, *given)
    if len(varying) == 1 and bounds.sources is None and _is_clip(value):
        return data(bounds, value)  # Whoever clips expects both limits to be reached.
    return bounds


def _is_clip(value: Value) -> bool:
    """Whether `value` is a `clamp`, or the outer half of `minimum(maximum(x, low), high)`."""
    opposite = {"min": "max", "max": "min"}.get(value.op)
    if opposite is None:
        return value.op == "clamp"
    return any(ops.original(operand).op == opposite for operand in value.inputs)


def _of_two_positions(value: Value, bounds: Range, first: Range, second: Range) -> Range:
    """`bounds`, with whether their ends are reached, when both operands vary with positions.

    Positions along one axis move together. Along two they do not, as in `i[:, None] - i`.
    """
    left, right = value.inputs
    if not ops.is_integer(value.dtype) or _varying_axes(left) & _varying_axes(right):
        return bounds._replace(sources=None)
    # On different axes every pair of positions occurs, even if both come from one `arange`.
    ours, theirs = first.sources or frozenset(), second.sources or frozenset()
    share_only_iotas = all(intervals.is_iota(shared.value) for shared in ours & theirs)
    if value.op in ("add", "sub", "mul") and share_only_iotas:
        return bounds._replace(sources=ours | theirs)
    return bounds


def _varying_axes(value: Value) -> set[int]:
    """The axes along which its entries may differ."""
    varying: set[int] = set()
    # Each value on the way back, with the axis of `value` that each of its own axes is.
    queue: list[tuple[Value, Any]] = [(value, tuple((i, i) for i in range(len(value.shape))))]
    seen = set(queue)
    for part, axes in queue:
        search.spend(1)
        if part.op not in ops.ELEMENTWISE and part.op not in ("broadcast_in_dim", "iota"):
            # Nothing is known of it, so it may differ wherever it has several entries.
            varying.update(axis for own, axis in axes if part.shape[own] != 1)
            continue
        places, links = dict(axes), part.links()
        for link in links:
            if isinstance(link, New) and link.varies and link.target in places:
                varying.add(places[link.target])
        for index, operand in enumerate(part.inputs):
            kept = [link for link in links if isinstance(link, Kept) and link.operand == index]
            step = operand, tuple((k.source, places[k.target]) for k in kept if k.target in places)
            if step not in seen:
                seen.add(step)
                queue.append(step)
    return varying


def _cast(cast: Value, operand: Range) -> Range:
    before, after = cast.inputs[0].dtype, cast.dtype
    is_fixed = operand.low == operand.high
    if after == np.bool_:
        return intervals.point(bool(operand.low)) if is_fixed else Range(0, 1)
    if before == np.bool_ and not is_fixed:
        return data(operand, cast)  # A mask is expected to hold both values.
    if ops.is_float(before) and ops.is_integer(after):
        return _truncated(cast, operand)
    return operand


def _truncated(cast: Value, operand: Range) -> Range:
    """Floats that an integer dtype cannot hold stop at its limits, and do not wrap."""
    limits = intervals.of_dtype(cast.dtype)

    def saturated(end: float) -> int:
        end = min(max(end, limits.low), limits.high)
        if abs(end) < 2**24:
            return int(np.float32(end))  # The program rounds, too.
        return int(end)

    bounds = Range(saturated(operand.low), saturated(operand.high), operand.sources)
    if operand.sources is None and cast.dtype.itemsize <= 2:
        return data(bounds, cast)  # Whoever quantises scales the data to fill the dtype.
    return bounds


def _picked(value: Value, given: Sequence[Range]) -> Range:
    """The range of a value whose entries are some of its operands' entries."""
    if exact := _slice_of_arange(value):
        return exact
    if value.op in ops.PICKS and _is_from_randint(value.inputs[0]):
        return given[0]  # Each entry can be any.
    if value.op == "exit" and value.params["loop"].trips == 1:
        return given[0]  # The last turn is the only one, so nothing is left out.

    parts = given
    if value.op == "merge":
        parts = given[1:]  # The first operand only chooses.
    elif value.op == "dynamic_update_slice":
        parts = given[:2]  # The others are indices.
    joined = intervals.join(parts)
    # Known ends stay known only if no entry is dropped.
    keeps_all = value.op == "rev" or value.op in ops.JOINS
    if keeps_all and all(part.is_proven for part in parts):
        sources = frozenset().union(*(part.sources or () for part in parts))
        if not sources:  # Single numbers, side by side, vary with their new positions.
            return positions(joined.low, joined.high, value)
        return joined._replace(sources=sources)
    if all(part.sources and not part.is_proven for part in parts):
        return data(joined, value)  # Any part of data is data again.
    return joined


def _slice_of_arange(value: Value) -> Range | None:
    is_sliced_iota = value.op == "slice" and value.inputs[0].op == "iota"
    if not is_sliced_iota or len(value.shape) != 1:
        return None
    (start,) = value.params["start_indices"]
    if not isinstance(start, int):  # It is symbolic.
        return None
    (stride,) = value.params["strides"] or (1,)
    return positions(start, start + stride * (ops.size(value.shape) - 1), value)


def _is_from_randint(value: Value) -> bool:
    call = ops.original(value).returned_by
    return call is not None and call.name == versions.RANDINT


def _total(value: Value, given: Sequence[Range]) -> Range:
    """The range of one term, times that of the number of terms."""
    term = _term(value, given)
    lengths = _summed_lengths(value)
    # The first entry of a cumulative sum has one term.
    fewest = 1 if value.op == "cumsum" else ops.size(lengths)
    if not all(isinstance(length, int) for length in lengths):
        return intervals.multiply(term, Range(fewest, math.inf))
    count = Range(fewest, ops.size(lengths), frozenset())
    if any(source.kind == "positions" for source in term.sources or ()):
        # Terms that vary with their position are not all at their largest.
        count = count._replace(sources=None)
    return intervals.multiply(term, count)


def _term(total: Value, given: Sequence[Range]) -> Range:
    if total.op != "dot_general":
        return given[0]
    if ops.squared(total):
        return intervals.power(given[0], 2)
    return intervals.multiply(*given)


def _summed_lengths(total: Value) -> list[Any]:
    if total.op == "dot_general":
        (axes, _), _ = total.params["dimension_numbers"]
    elif total.op == "cumsum":
        axes = [total.params["axis"]]
    else:
        axes = total.params["axes"]
    # A `psum` may name mesh axes beside the array's own.
    sizes = {**dict(enumerate(total.inputs[0].shape)), **total.scope.mesh_axes}
    return [sizes.get(axis) for axis in axes]
