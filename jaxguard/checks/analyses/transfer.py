"""The range of one operation's result, from the ranges of its operands."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxguard._core import versions
from jaxguard._ir.links import Kept, New
from jaxguard._ir.nodes import Value
from jaxguard.checks.analyses import intervals, ops, search
from jaxguard.checks.analyses.intervals import Range, data, positions

_JOINS = ops.CHOICES | ops.JOINS | {"pad", "dynamic_update_slice", "exit"}
_TOTALS = ops.SHARD_SUMS | {"reduce_sum", "cumsum", "dot_general"}
_UNDERSTOOD = frozenset(intervals.RULES) | ops.COPIES | _JOINS | _TOTALS


def operands(value: Value) -> Sequence[Value]:
    """Those that matter to the range."""
    if value.op in ops.PICKS:
        return value.inputs[:1]
    if value.op == "dot_general" and ops.is_float(value.dtype) and not ops.squared(value):
        return ()  # A layer's output may be anything, and this keeps each search within a layer.
    return value.inputs if value.op in _UNDERSTOOD else ()


def result(value: Value, given: Sequence[Range]) -> Range:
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
    if value.op == "input" and ops.is_integer(value.dtype) and value.dtype.itemsize <= 2:
        return data(limits, value)
    return limits


def _below(length: object, origin: Value | str) -> Range:
    return positions(0, length - 1, origin) if isinstance(length, int) else Range(0, math.inf)


def contents(constant: Value) -> Range:
    array, dtype = constant.data, constant.dtype
    number = float if ops.is_float(dtype) else int
    if number is int and not (ops.is_integer(dtype) or dtype == np.bool_):
        return intervals.ANYTHING
    if not constant.shape:
        low = high = number(array)
    elif array.size and getattr(array, "is_fully_addressable", True):
        array = np.asarray(array)
        low, high = number(array.min()), number(array.max())
    else:
        return intervals.of_dtype(dtype)
    return intervals.ANYTHING if math.isnan(low) else positions(low, high, constant)


def _arithmetic(value: Value, given: Sequence[Range]) -> Range:
    if ops.squared(value):
        return intervals.power(given[0], 2)
    bounds = intervals.RULES[value.op](value.params, *given)
    varying = [operand for operand in given if operand.low != operand.high]
    if len(given) == len(varying) == 2 and all(operand.is_proven for operand in given):
        return _of_two_positions(value, bounds, *given)
    if len(varying) == 1 and bounds.sources is None and _is_clip(value):
        return data(bounds, value)  # Whoever clips expects both limits to be reached.
    return bounds


def _is_clip(value: Value) -> bool:
    opposite = {"min": "max", "max": "min"}.get(value.op)
    if opposite is None:
        return value.op == "clamp"
    return any(ops.original(operand).op == opposite for operand in value.inputs)


def _of_two_positions(value: Value, bounds: Range, first: Range, second: Range) -> Range:
    """Positions along one axis move together. Along two they do not, as in `i[:, None] - i`."""
    if not ops.is_integer(value.dtype) or _varying_axes(value.inputs[0]) & _varying_axes(
        value.inputs[1]
    ):
        return bounds._replace(sources=None)
    ours, theirs = first.sources or frozenset(), second.sources or frozenset()
    share_only_iotas = all(intervals.is_iota(shared.value) for shared in ours & theirs)
    if value.op in ("add", "sub", "mul") and share_only_iotas:
        return bounds._replace(sources=ours | theirs)
    return bounds


def _varying_axes(value: Value) -> set[int]:
    """The axes along which its entries may differ."""
    varying: set[int] = set()
    # Each value on the way back, with the axis of `value` that each of its own axes is.
    queue: list[tuple[Value, Any]] = [(value, tuple(enumerate(range(len(value.shape)))))]
    seen = set(queue)
    for part, axes in queue:
        search.spend(1)
        if part.op not in ops.ELEMENTWISE and part.op not in ("broadcast_in_dim", "iota"):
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
        return data(operand, cast)
    if not (ops.is_integer(after) and ops.is_float(before)):
        return operand

    limits = intervals.of_dtype(after)

    def saturated(end: float) -> int:
        end = min(max(end, limits.low), limits.high)
        return int(np.float32(end) if abs(end) < 2**24 else end)  # The program rounds, too.

    bounds = Range(saturated(operand.low), saturated(operand.high), operand.sources)
    is_quantised = operand.sources is None and after.itemsize <= 2
    return data(bounds, cast) if is_quantised else bounds


def _picked(value: Value, given: Sequence[Range]) -> Range:
    """Some of the operands' values. Any part of data is data again."""
    whole = value.inputs[0]
    if value.op == "slice" and whole.op == "iota" and len(value.shape) == 1:
        (start,), (stride,) = value.params["start_indices"], value.params["strides"] or (1,)
        if isinstance(start, int):
            return positions(start, start + stride * (ops.size(value.shape) - 1), value)
    call = ops.original(whole).returned_by
    if value.op in ops.PICKS and call and call.name == versions.RANDINT:
        return given[0]  # Each entry can be any.
    if value.op == "exit" and value.params["loop"].trips == 1:
        return given[0]

    parts = {"merge": given[1:], "dynamic_update_slice": given[:2]}.get(value.op, given)
    joined = intervals.join(parts)
    keeps_all = value.op == "rev" or value.op in ops.JOINS
    if keeps_all and all(part.is_proven for part in parts):
        sources = frozenset().union(*(part.sources or () for part in parts))
        if not sources:
            return positions(joined.low, joined.high, value)
        return joined._replace(sources=sources)
    if all(part.sources and not part.is_proven for part in parts):
        return data(joined, value)
    return joined


def _total(value: Value, given: Sequence[Range]) -> Range:
    if value.op == "dot_general":
        (axes, _), _ = value.params["dimension_numbers"]
        term = intervals.power(given[0], 2) if ops.squared(value) else intervals.multiply(*given)
    else:
        axes = [value.params["axis"]] if value.op == "cumsum" else value.params["axes"]
        term = given[0]
    sizes = {**dict(enumerate(value.inputs[0].shape)), **value.scope.mesh_axes}
    lengths = [sizes.get(axis) for axis in axes]
    is_known = all(isinstance(length, int) for length in lengths)
    most = ops.size(lengths) if is_known else math.inf
    least = 1 if value.op == "cumsum" else ops.size(lengths)
    # Terms that vary with their position are not all at their largest.
    is_reached = is_known and all(source.kind != "positions" for source in term.sources or ())
    return intervals.multiply(term, Range(least, most, frozenset() if is_reached else None))
