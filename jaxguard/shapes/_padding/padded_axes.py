"""What becomes of padding along the links that the table of primitives gives for an operation."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from jaxguard._core.meta import Size
from jaxguard._ir import links, primitives
from jaxguard._ir.links import Move, is_array_axis
from jaxguard._ir.nodes import Operation
from jaxguard._ir.primitives import Kind
from jaxguard.shapes._padding.facts import (
    AxisFact,
    Fill,
    Pad,
    PaddingFact,
    excused,
    merged,
    plain_axes,
)
from jaxguard.shapes._padding.fills import PaddedOperand, fill_after, gives_mask, product

_OVERWRITES = primitives.SCATTERS | {"dynamic_update_slice"}
_UPDATE_OPERAND = {"dynamic_update_slice": 1, "scatter": 2, "scatter-add": 2}


def result_axes(
    operation: Operation, operands: Sequence[PaddingFact], result: int = 0
) -> tuple[AxisFact, ...]:
    """What is known of each axis of one result."""
    value = operation.results[result]
    if operation.name in primitives.ELEMENTWISE:
        return tuple(_elementwise(operation, operands, axis) for axis in range(len(value.shape)))

    axes = list(plain_axes(value.aval))
    all_links = operation.links(result)
    arriving: list[list[Move]] = [[] for _ in axes]
    for link in all_links:
        if isinstance(link, links.Regrouped):
            _regroup(link, operands[link.operand], value.shape, axes)
        elif not is_array_axis(link.target) or link.target >= len(axes):
            continue  # It is reduced, or belongs to a mesh, a loop or another result.
        elif isinstance(link, Move):
            arriving[link.target].append(link)
        elif not link.varies:
            axes[link.target] = "uniform"

    refill = _refill(operation, all_links)
    for index, moves in enumerate(arriving):
        if moves:
            axis = _arrival(operation, operands, moves, value.shape[index])
            axis = _after_write(operation, operands, index) or refill(axis)
            axes[index] = "uniform" if value.shape[index] == 1 and axis == "varying" else axis
    return tuple(axes)


def multiplied(axes: Sequence[AxisFact]) -> AxisFact:
    """An axis of the products that a matmul forms, along which its operands go in step."""
    seen = [PaddedOperand(_weighted(axis)) for axis in axes]
    unjudged = [operand.fill for operand in seen if operand.fill and operand.fill > Fill.RAW]
    return _combined(seen, lambda: max(unjudged, default=None) or product(seen))


def _elementwise(operation: Operation, operands: Sequence[PaddingFact], index: int) -> AxisFact:
    seen = [PaddedOperand(x.axes[index] if x.axes else "uniform", x.constant) for x in operands]
    result = _combined(seen, lambda: fill_after(operation, seen))
    if isinstance(result, Pad) and gives_mask(operation, seen):
        return dataclasses.replace(result, is_mask=True)
    return result


def _combined(operands: Sequence[PaddedOperand], fill: Callable[[], Fill]) -> AxisFact:
    axes = [operand.axis for operand in operands]
    if pads := [axis for axis in axes if isinstance(axis, Pad)]:
        return max(pads, key=lambda pad: bool(pad.normalised_at)).holding(fill())
    return "varying" if "varying" in axes else "uniform"


def _regroup(
    link: links.Regrouped, operand: PaddingFact, shape: Sequence[Size], axes: list[AxisFact]
) -> None:
    """A merged axis keeps its bound, and hands it back to the part of its old size."""
    parts = [_source_axis(operand, source) for source in link.sources]
    targets = [target for target in link.targets if is_array_axis(target)]
    pad = merged(parts)
    if not isinstance(pad, Pad):
        if "varying" not in parts:
            for target in targets:
                axes[target] = "uniform"
        return
    homes = targets if len(targets) == 1 else [i for i in targets if shape[i] == pad.size]
    for target in homes or targets:
        axes[target] = pad if len(homes) == 1 else pad.holding(Fill.LOST)


def _source_axis(operand: PaddingFact, source: links.Axis) -> AxisFact:
    return operand.axes[source] if is_array_axis(source) else "varying"


def _arrival(
    operation: Operation, operands: Sequence[PaddingFact], moves: Sequence[Move], size: Size
) -> AxisFact:
    """An axis of the result, which has `size`, from all the links that end in it."""
    if operation.name in _OVERWRITES:  # Entries are written into the first operand's axes.
        moves = [move for move in moves if move.operand == 0]
    is_one_axis = len({move.source for move in moves}) == 1
    parts = []
    for move in moves:
        axis = _source_axis(operands[move.operand], move.source)
        if isinstance(move, links.Kept) or not is_array_axis(move.source):
            is_index = operation.name == "gather" and move.operand == 1
            parts.append(_fetched(operation, axis) if is_index else axis)
            continue
        old_size = operation.inputs[move.operand].shape[move.source]
        # Where several axes mix, any that has the size of a padded one may be that one.
        is_unrelated = isinstance(move, links.Mixed) and not is_one_axis and old_size != size
        parts.append("varying" if is_unrelated else _moved(move, axis, old_size, size))

    if operation.name == "dot_general":
        return multiplied(parts) if len(parts) > 1 else _weighted(parts[0])
    if operation.name == "gather" and isinstance(parts[-1], Pad):
        return parts[-1]  # The table's padding counts before that of the indices.
    return parts[0] if len(parts) == 1 else merged(parts)


def _moved(move: Move, axis: AxisFact, old_size: Size, size: Size) -> AxisFact:
    """An axis whose entries change places."""
    if not isinstance(axis, Pad):
        return "varying" if isinstance(move, links.Mixed) else axis
    if isinstance(move, links.Mixed):
        return dataclasses.replace(axis, fill=Fill.LOST, size=size)
    if isinstance(move, links.Shifted) and _reads_real_entries(move, axis, old_size, size):
        return "varying"
    if isinstance(move, links.Prefixed):
        return axis
    if size == old_size:  # The real entries may no longer come first.
        return dataclasses.replace(axis, length=None)
    return "uniform" if size == 1 else dataclasses.replace(axis, size=size, length=None)


def _reads_real_entries(move: links.Shifted, pad: Pad, old_size: Size, size: Size) -> bool:
    """Whether it is a slice that ends before the padding starts."""
    is_plain = move.step > 0 and move.dilation == 1 and not move.wraps
    if pad.length is None or pad.size != old_size or not is_plain:
        return False
    last = move.start + (size - 1) * move.step
    return isinstance(last, int) and move.start >= 0 and last < pad.length


def _fetched(gather: Operation, indices: AxisFact) -> AxisFact:
    """An index into the padding fetches an ordinary row, unless it was sent out of bounds."""
    if not isinstance(indices, Pad):
        return "varying"
    if gather.params["fill_value"] == 0 or gather.results[0].dtype == bool:
        return indices.holding(Fill.CHOSEN if indices.fill is Fill.RAW else indices.fill)
    return indices.holding(Fill.RAW if indices.fill in (Fill.ZERO, Fill.LOW) else indices.fill)


def _after_write(operation: Operation, operands: Sequence[PaddingFact], index: int) -> Pad | None:
    """A padded axis into which some real entries are written, as keys are into a cache.

    The rest of its padding stays as it was. `None` if the write may be what masks the padding.
    """
    if operation.name not in _UPDATE_OPERAND:
        return None
    pad, place = operands[0].axes[index], _UPDATE_OPERAND[operation.name]
    update, shape = operands[place], operation.inputs[place].shape
    is_repeated = any(a == "uniform" and n != 1 for a, n in zip(update.axes, shape, strict=True))
    if not isinstance(pad, Pad) or update.constant is not None or is_repeated or update.pads:
        return None
    size, written = operation.inputs[0].shape[index], _entries_written(operation, index)
    if written == size:
        return None
    if pad.length is not None and isinstance(size - written, int) and size - written <= pad.length:
        return pad.holding(Fill.OVERWRITTEN)
    return dataclasses.replace(pad, length=None, is_growing=True)


def _entries_written(operation: Operation, index: int) -> Size:
    """At most how many places along an axis one example's write reaches."""
    if operation.name == "dynamic_update_slice":
        return operation.inputs[1].shape[index]
    numbers, update = operation.params["dimension_numbers"], operation.inputs[2].shape
    size = operation.inputs[0].shape
    windowless = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    windowed = [axis for axis in range(len(size)) if axis not in windowless]
    if index in windowed:
        return update[numbers.update_window_dims[windowed.index(index)]]
    if index in numbers.operand_batching_dims:
        return size[index]
    # Indices for several axes at once, as in `.at[rows, positions]`, give each row its own place.
    if len(numbers.inserted_window_dims) > 1:
        return 1
    places = operation.inputs[1].shape[:-1]
    own = (n for axis, n in enumerate(places) if axis not in numbers.scatter_indices_batching_dims)
    return math.prod(own)


def _refill(operation: Operation, all_links: Sequence[links.Link]) -> Callable[..., AxisFact]:
    """What the operation does to the contents of padding that it leaves in place."""
    combines = (links.Windowed, links.Prefixed, links.Mixed)
    if operation.name in _OVERWRITES:  # What is written may be the mask.
        return _maybe_masked
    if operation.kind in (Kind.LAYOUT, Kind.INDEXING, Kind.CONTROL) and operation.name != "pad":
        return _unchanged
    if operation.kind is Kind.REDUCTION or operation.name in primitives.MATMULS:
        return _computed if any(isinstance(link, combines) for link in all_links) else _unchanged
    if operation.name in primitives.SHARD_SUMS:
        return _unchanged
    return _computed if operation.name == "pad" or len(operation.inputs) == 1 else _maybe_masked


def _unchanged(axis: AxisFact) -> AxisFact:
    return axis


def _computed(axis: AxisFact) -> AxisFact:
    """An axis whose entries were combined with others."""
    return axis.holding(max(axis.fill, Fill.CHOSEN)) if isinstance(axis, Pad) else "varying"


def _maybe_masked(axis: AxisFact) -> AxisFact:
    return excused(_computed(axis))


def _weighted(axis: AxisFact) -> AxisFact:
    """An axis whose entries were multiplied by weights of either sign."""
    return axis.holding(Fill.RAW) if isinstance(axis, Pad) and axis.fill is Fill.LOW else axis
