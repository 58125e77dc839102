"""Where each primitive takes the axes of its operands, and their padding with them."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax.extend.core import JaxprEqn

from jaxguard._core.meta import Size
from jaxguard.shapes.fills import ELEMENTWISE, Operand, fill_after, gives_mask, product
from jaxguard.shapes.padding import AxisFact, Fact, Fill, Pad, excused, merged, plain_axes

_Rule: TypeAlias = Callable[[JaxprEqn, Sequence[Fact], Any], Sequence[AxisFact]]


def result_axes(eqn: JaxprEqn, operands: Sequence[Fact], aval: Any) -> tuple[AxisFact, ...]:
    """The axes of the result of `eqn` that has the type `aval`."""
    rule = _RULES.get(eqn.primitive.name, _unknown)
    return tuple(rule(eqn, operands, aval))


def shape_of(atom: Any) -> tuple[Size, ...]:
    return tuple(getattr(atom.aval, "shape", ()))


def _elementwise(eqn: JaxprEqn, operands: Sequence[Fact], aval: Any) -> list[AxisFact]:
    def axis(index: int) -> AxisFact:
        seen = [Operand(o.axes[index] if o.axes else "uniform", o.constant) for o in operands]
        result = _combined(seen, lambda: fill_after(eqn, seen))
        if isinstance(result, Pad) and gives_mask(eqn, seen):
            return dataclasses.replace(result, is_mask=True)
        return result

    return [axis(index) for index in range(aval.ndim)]


def _combined(operands: Sequence[Operand], fill: Callable[[], Fill]) -> AxisFact:
    axes = [operand.axis for operand in operands]
    if pads := [axis for axis in axes if isinstance(axis, Pad)]:
        return max(pads, key=lambda pad: bool(pad.normalised_at)).holding(fill())
    return "varying" if "varying" in axes else "uniform"


def _broadcast(eqn: JaxprEqn, operands: Sequence[Fact], aval: Any) -> list[AxisFact]:
    placed = dict(zip(eqn.params["broadcast_dimensions"], operands[0].axes, strict=True))
    return [placed.get(index, "uniform") for index in range(aval.ndim)]


def _iota(eqn: JaxprEqn, operands: Sequence[Fact], aval: Any) -> list[AxisFact]:
    return ["varying" if i == eqn.params["dimension"] else "uniform" for i in range(aval.ndim)]


def _transpose(eqn: JaxprEqn, operands: Sequence[Fact], aval: Any) -> list[AxisFact]:
    return [operands[0].axes[index] for index in eqn.params["permutation"]]


def _dropping(parameter: str) -> _Rule:
    def rule(eqn: JaxprEqn, operands: Sequence[Fact], aval: Any) -> list[AxisFact]:
        return _without(operands[0].axes, np.atleast_1d(eqn.params[parameter]).tolist())

    return rule


def _without(axes: Sequence[AxisFact], dropped: Sequence[int]) -> list[AxisFact]:
    return [axis for index, axis in enumerate(axes) if index not in dropped]


def _reshape(eqn: JaxprEqn, operands: Sequence[Fact], aval: Any) -> list[AxisFact]:
    """A merged axis keeps its bound, and hands it back to the part of its old size."""
    old_shape, result = shape_of(eqn.invars[0]), list(plain_axes(aval))
    order = eqn.params["dimensions"] or range(len(old_shape))
    old_axes = [operands[0].axes[index] for index in order]
    for old, new in _regrouped([old_shape[index] for index in order], aval.shape):
        parts = [old_axes[index] for index in old]
        if not isinstance(pad := merged(parts), Pad):
            if "varying" not in parts:
                result[new[0] : new[-1] + 1] = ["uniform"] * (new[-1] + 1 - new[0])
            continue
        homes = new if len(new) == 1 else [i for i in new if aval.shape[i] == pad.size]
        for index in homes or new:
            result[index] = pad if len(homes) == 1 else pad.holding(Fill.LOST)
    return result


def _regrouped(old: Sequence[Size], new: Sequence[Size]) -> Iterator[tuple[list[int], list[int]]]:
    """The runs of axes that hold the same entries before and after a reshape, less those of 1."""

    def ends(shape: Sequence[Size]) -> list[tuple[int, Size]]:
        products = itertools.accumulate(shape, operator.mul)
        return [(index, end) for index, end in enumerate(products) if shape[index] != 1]

    olds: list[int] = []
    news = ends(new)
    for index, end in ends(old):
        olds.append(index)
        if count := next((i + 1 for i, (_, other) in enumerate(news) if other == end), 0):
            yield olds, [index for index, _ in news[:count]]
            olds, news = [], news[count:]
    if olds and news:
        yield olds, [index for index, _ in news]


def _dot(eqn: JaxprEqn, operands: Sequence[Fact], aval: Any) -> list[AxisFact]:
    contracted, batched = eqn.params["dimension_numbers"]
    free = [
        _weighted(axis)
        for operand, gone, shared in zip(operands, contracted, batched, strict=True)
        for axis in _without(operand.axes, [*gone, *shared])
    ]
    return [*paired_axes(operands, batched), *free]


def paired_axes(operands: Sequence[Fact], indices: Sequence[Sequence[int]]) -> list[AxisFact]:
    """The axes of the products that a matmul forms, along which its operands go in step."""

    def multiplied(*pair: int) -> AxisFact:
        seen = [Operand(_weighted(o.axes[i])) for o, i in zip(operands, pair, strict=True)]
        quiet = [operand.fill for operand in seen if operand.fill and operand.fill > Fill.RAW]
        return _combined(seen, lambda: max(quiet, default=None) or product(seen))

    return list(map(multiplied, *indices))


def _weighted(axis: AxisFact) -> AxisFact:
    """An axis whose entries were multiplied by weights of either sign."""
    return axis.holding(Fill.RAW) if isinstance(axis, Pad) and axis.fill is Fill.LOW else axis


def _mixed(axis: AxisFact) -> AxisFact:
    """An axis whose entries were combined with their neighbours."""
    return axis.holding(max(axis.fill, Fill.CHOSEN)) if isinstance(axis, Pad) else "varying"


def _convolution(eqn: JaxprEqn, operands: Sequence[Fact], aval: Any) -> list[AxisFact]:
    image, _, output = eqn.params["dimension_numbers"]
    moved = {new: _mixed(operands[0].axes[old]) for old, new in zip(image, output, strict=True)}
    moved[output[1]] = "varying"
    return [_resized(moved[index], size) for index, size in enumerate(aval.shape)]


def _resized(axis: AxisFact, size: Size) -> AxisFact:
    if not isinstance(axis, Pad):
        return "uniform" if size == 1 else axis
    if size == axis.size:
        return axis
    resized = dataclasses.replace(axis, size=size, length=None)
    return "uniform" if size == 1 else resized


def _slice(eqn: JaxprEqn, operands: Sequence[Fact], aval: Any) -> list[AxisFact]:
    old_shape = shape_of(eqn.invars[0])
    ends = eqn.params.get("limit_indices", old_shape)

    def sliced(axis: AxisFact, old: Size, new: Size, end: Size) -> AxisFact:
        length = axis.length if isinstance(axis, Pad) and axis.size == old else None
        if length is not None and isinstance(end, int) and end <= length:
            return "varying"
        return axis if old == new else _resized(axis, new)

    return list(map(sliced, operands[0].axes, old_shape, aval.shape, ends))


def _gather(eqn: JaxprEqn, operands: Sequence[Fact], aval: Any) -> list[AxisFact]:
    (table, indices), numbers = operands, eqn.params["dimension_numbers"]
    # An index into the padding fetches an ordinary row, unless it was sent out of bounds.
    is_chosen = eqn.params["fill_value"] == 0 or aval.dtype == bool
    fetched = {Fill.RAW: Fill.CHOSEN} if is_chosen else {Fill.ZERO: Fill.RAW, Fill.LOW: Fill.RAW}
    batch: list[AxisFact] = [
        axis.holding(fetched.get(axis.fill, axis.fill)) if isinstance(axis, Pad) else "varying"
        for axis in indices.axes[:-1]
    ]
    shared = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    for old, new in shared:
        if old in table.pads:
            batch[new] = table.axes[old]
    gone = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
    kept, batches = iter(_without(table.axes, gone)), iter(batch)
    return [
        _resized(next(kept), size) if index in numbers.offset_dims else next(batches)
        for index, size in enumerate(aval.shape)
    ]


def _side_by_side(operands: Sequence[Fact]) -> list[AxisFact]:
    return [merged(axes) for axes in zip(*(operand.axes for operand in operands), strict=True)]


def _concatenate(eqn: JaxprEqn, operands: Sequence[Fact], aval: Any) -> list[AxisFact]:
    axes, index = _side_by_side(operands), eqn.params["dimension"]
    axes[index] = _resized(axes[index], aval.shape[index])
    return axes


def _stack(eqn: JaxprEqn, operands: Sequence[Fact], aval: Any) -> list[AxisFact]:
    axes = _side_by_side(operands)
    axes.insert(eqn.params["axis"], "varying")
    return axes


def _in_place(eqn: JaxprEqn, operands: Sequence[Fact], aval: Any) -> list[AxisFact]:
    """Each axis of the first operand stays where it is, but entries mix."""
    old_shape = shape_of(eqn.invars[0])
    return [
        _mixed(axis) if old == new else _resized(_mixed(axis), new)
        for axis, old, new in zip(operands[0].axes, old_shape, aval.shape, strict=True)
    ]


def _overwrite(eqn: JaxprEqn, operands: Sequence[Fact], aval: Any) -> list[AxisFact]:
    """What is written may be the mask."""
    return [excused(_mixed(axis)) for axis in operands[0].axes]


def _sort(eqn: JaxprEqn, operands: Sequence[Fact], aval: Any) -> list[AxisFact]:
    axes = list(map(_mixed, _side_by_side(operands)))
    index = eqn.params.get("dimension", eqn.params.get("axis", -1))
    if isinstance(pad := axes[index], Pad):
        axes[index] = dataclasses.replace(pad, fill=Fill.LOST, size=aval.shape[index])
    return axes


def _unknown(eqn: JaxprEqn, operands: Sequence[Fact], aval: Any) -> list[AxisFact]:
    """Any axis that has the size of a padded one may be that one."""
    lost = {
        shape_of(atom)[index]: pad.holding(Fill.LOST)
        for atom, operand in zip(eqn.invars, operands, strict=True)
        for index, pad in operand.pads.items()
    }
    shape = getattr(aval, "shape", ())
    return [lost.get(size, axis) for size, axis in zip(shape, plain_axes(aval), strict=True)]


_RULES: dict[str, _Rule] = dict.fromkeys(ELEMENTWISE, _elementwise) | {
    name: rule
    for rule, names in {
        _broadcast: "broadcast_in_dim",
        _iota: "iota",
        _transpose: "transpose",
        _reshape: "reshape",
        _dropping("dimensions"): "squeeze",
        _dropping("axis"): "unstack",
        _dropping("axes"): "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or"
        " argmax argmin",
        _dot: "dot_general",
        _convolution: "conv_general_dilated",
        _slice: "slice dynamic_slice split",
        _gather: "gather",
        _concatenate: "concatenate",
        _stack: "stack",
        _in_place: "pad rev tile cumsum cumprod cummax cummin cumlogsumexp reduce_window_sum"
        " reduce_window_max reduce_window_min",
        _overwrite: "dynamic_update_slice scatter scatter-add scatter-mul scatter-min scatter-max",
        _sort: "sort top_k",
    }.items()
    for name in names.split()
}
