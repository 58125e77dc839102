"""The range of one operation's result, from the ranges of its operands."""

import math
from collections.abc import Sequence

import numpy as np

from jaxguard.checks.analyses import intervals, ops
from jaxguard.checks.analyses.graph import Scope, Value
from jaxguard.checks.analyses.intervals import Origin, Range, data, positions

_JOINS = ops.CHOICES | ops.JOINS | {"pad", "dynamic_update_slice", "exit"}
_TOTALS = ops.SHARD_SUMS | {"reduce_sum", "cumsum", "dot_general"}
_UNDERSTOOD = frozenset(intervals.RULES) | ops.COPIES | _JOINS | _TOTALS
# JAX's own functions whose result is plainer than their equations.
_SUMMARISED = frozenset(
    {"remainder", "floor_divide", "_randint", "_shuffle", "_linspace", "softplus", "logaddexp"}
)
_LARGEST_READ = 2**20


def summarised(value: Value) -> Scope | None:
    call = value.returned_by
    return call if call and call.name in _SUMMARISED and call.results[0] is value else None


def operands(value: Value) -> Sequence[Value]:
    """Those that matter to the range."""
    if value.returned_by and (call := summarised(value)):
        return call.operands
    if value.op in ops.PICKS:
        return value.inputs[:1]
    if value.op == "dot_general" and ops.is_float(value.dtype) and not ops.squared(value):
        return ()
    if value.op in ops.SHARD_SUMS and len(value.inputs) > 1:
        return ()
    return value.inputs if value.op in _UNDERSTOOD else ()


def result(value: Value, given: Sequence[Range]) -> Range:
    op = value.op
    if value.returned_by and (call := summarised(value)):
        return _call(call.name, value, given)
    if op in intervals.RULES:
        return _arithmetic(value, given)
    if op == "constant":
        return contents(value)
    if op == ops.CAST:
        return _cast(value, given[0])
    if op in ops.PICKS or op in _JOINS:
        return _picked(value, given)
    if op == "scan_in" and given[0].is_proven and given[0].sources:
        return positions(
            *given[0][:2], value.scope
        )  # All that a loop steps through moves together.
    if op in ops.COPIES:
        return given[0]
    if op in _TOTALS and given:
        return _total(value, given)
    if op == "iota" and isinstance(length := value.shape[value.params["dimension"]], int):
        return positions(0, length - 1, value)
    if op == "axis_index":
        axis = value.params["axis_name"]
        return (
            positions(0, count - 1, axis) if (count := _shards(value, axis)) else Range(0, math.inf)
        )
    if op in ("argmax", "argmin"):
        length = value.inputs[0].shape[value.params["axes"][0]]
        return positions(0, length - 1, value) if isinstance(length, int) else Range(0, math.inf)
    limits = intervals.of_dtype(value.dtype)
    # Pixels and samples fill their dtype. Wider integers seldom do.
    is_narrow_data = op == "input" and ops.is_integer(value.dtype) and value.dtype.itemsize <= 2
    return data(limits, value) if is_narrow_data else limits


def contents(constant: Value) -> Range:
    array, dtype = constant.data, constant.dtype
    if not (ops.is_float(dtype) or ops.is_integer(dtype) or dtype == np.bool_):
        return intervals.ANYTHING
    number = float if ops.is_float(dtype) else int
    if not constant.shape:
        low = high = number(array)
    elif 0 < array.size <= _LARGEST_READ and getattr(array, "is_fully_addressable", True):
        low, high = number(np.asarray(array).min()), number(np.asarray(array).max())
    else:
        return intervals.of_dtype(dtype)
    return intervals.ANYTHING if math.isnan(low) else positions(low, high, constant)


def _shards(value: Value, axis: str) -> int | None:
    """The size of a mesh's axis, if a shard_map around `value` tells."""
    meshes = (eqn.params["mesh"] for eqn in value.scope.enclosing if "mesh" in eqn.params)
    return next((mesh.shape[axis] for mesh in meshes if axis in mesh.shape), None)


def _arithmetic(value: Value, given: Sequence[Range]) -> Range:
    if ops.squared(value):
        return intervals.power(given[0], 2)
    bounds = intervals.RULES[value.op](value.params, *given)
    if sum(operand.is_proven and operand.low != operand.high for operand in given) > 1:
        first, second = (_varying_axes(operand) for operand in value.inputs[:2])
        if first & second:  # Two ranges of positions along one axis move together.
            bounds = bounds._replace(sources=None)
        elif value.op in ("add", "sub", "mul"):  # Along two they do not, as in `i[:, None] - i`.
            ours, theirs = (operand.sources or frozenset() for operand in given)
            if all(_is_iota(shared) for shared in ours & theirs):
                return bounds._replace(sources=ours | theirs)
    inner = {ops.original(operand).op for operand in value.inputs}
    is_clip = value.op == "clamp" or {value.op, *inner} >= {"min", "max"}
    is_fixed = sum(operand.low != operand.high for operand in given) == 1
    return data(bounds, value) if is_clip and is_fixed and bounds.sources is None else bounds


def _is_iota(origin: Origin) -> bool:
    return isinstance(origin.value, Value) and origin.value.op == "iota"


def _varying_axes(value: Value, depth: int = 6) -> set[int]:
    if value.op == "iota":
        return {value.params["dimension"]}
    if value.op == "broadcast_in_dim":
        places = value.params["broadcast_dimensions"]
        return {places[axis] for axis in _varying_axes(value.inputs[0], depth)}
    if value.op in ops.ELEMENTWISE and depth:
        return set().union(*(_varying_axes(operand, depth - 1) for operand in value.inputs))
    return {axis for axis, length in enumerate(value.shape) if length != 1}


def _cast(cast: Value, operand: Range) -> Range:
    before, after = cast.inputs[0].dtype, cast.dtype
    if (before == np.bool_) != (after == np.bool_) and operand.low != operand.high:
        return Range(0, 1) if after == np.bool_ else data(operand, cast)
    if after == np.bool_:
        return intervals.point(bool(operand.low)) if operand.low == operand.high else Range(0, 1)
    if ops.is_integer(after) and ops.is_float(before):  # It saturates.
        limits = intervals.of_dtype(after)
        ends = (min(max(end, limits.low), limits.high) for end in operand[:2])
        low, high = (int(np.float32(end) if abs(end) < 2**24 else end) for end in ends)
        bounds = Range(low, high, operand.sources)
        return data(bounds, cast) if operand.sources is None and after.itemsize <= 2 else bounds
    return operand


def _picked(value: Value, given: Sequence[Range]) -> Range:
    """Some of the operands' values. Any part of data is data again."""
    if value.op == "slice" and value.inputs[0].op == "iota" and len(value.shape) == 1:
        (start,), (stride,) = value.params["start_indices"], value.params["strides"] or (1,)
        return positions(start, start + stride * (ops.size(value.shape) - 1), value)
    kept = {"merge": given[1:], "dynamic_update_slice": given[:2]}.get(value.op, given)
    joined = intervals.join(kept)
    call = ops.original(value.inputs[0]).returned_by
    if call and call.name == "_randint" and value.op in ops.PICKS:  # Each entry can be any.
        return given[0]
    if all(part.is_proven for part in kept) and (value.op == "rev" or value.op in ops.JOINS):
        sources = frozenset().union(*(part.sources or () for part in kept))
        return joined._replace(sources=sources) if sources else positions(*joined[:2], value)
    if all(part.sources and not part.is_proven for part in kept):
        return data(joined, value)
    return joined


def _total(value: Value, given: Sequence[Range]) -> Range:
    if value.op == "dot_general":
        axes = value.params["dimension_numbers"][0][0]
        term = intervals.power(given[0], 2) if ops.squared(value) else intervals.multiply(*given)
    else:
        axes, term = value.params.get("axes", [value.params.get("axis")]), given[0]
    shape = value.inputs[0].shape
    lengths = [shape[axis] if isinstance(axis, int) else _shards(value, axis) for axis in axes]
    most = ops.size(lengths) if all(isinstance(length, int) for length in lengths) else math.inf
    least = 1 if value.op == "cumsum" else ops.size(lengths)
    # Terms that vary with their position are not all at their largest.
    is_reached = most < math.inf and all(each.kind != "positions" for each in term.sources or ())
    return intervals.multiply(term, Range(least, most, frozenset() if is_reached else None))


def _call(name: str, value: Value, given: Sequence[Range]) -> Range:
    if name == "_randint":
        _, low, high = given[:3]
        is_fixed = low.low == low.high and high.low == high.high
        return positions(low.low, high.high - 1, value) if is_fixed else Range(low.low, high.high)
    if name == "_shuffle":
        return given[1]
    if name == "_linspace":
        ends = intervals.join(given)
        ends = intervals.RULES["floor"]({}, ends) if ops.is_integer(value.dtype) else ends
        has_end = any(each.op in ops.JOINS for each in ops.ancestry(value, 4))
        is_fixed = all(end.low == end.high for end in given)
        return positions(*ends[:2], value) if has_end and is_fixed else ends
    if name == "softplus":
        return Range(intervals.TINY, math.inf)
    if name == "logaddexp":
        return Range(max(operand.low for operand in given) + intervals.TINY, math.inf)
    dividend, divisor = given[:2]
    if divisor.low <= 0:
        return intervals.of_dtype(value.dtype)
    if name == "floor_divide":
        return intervals.RULES["floor"]({}, intervals.divide(dividend, divisor))
    return _remainder(value, dividend, divisor)


def _remainder(value: Value, dividend: Range, divisor: Range) -> Range:
    if dividend.low >= 0 and dividend.high < divisor.low:
        return dividend
    bounds = Range(0, divisor.high - ops.is_integer(value.dtype))
    count = dividend.high - dividend.low + 1
    if not ops.is_integer(value.dtype) or divisor.low != divisor.high or count < divisor.low:
        return bounds
    if not dividend.is_proven:
        return data(bounds, value)
    # Only positions without gaps are sure to leave every remainder.
    origins = [source.value for source in dividend.sources or ()]
    has_no_gaps = [isinstance(x, Value) and x.op == "iota" and x.shape for x in origins] == [
        (count,)
    ]
    return bounds._replace(sources=dividend.sources) if has_no_gaps else bounds
