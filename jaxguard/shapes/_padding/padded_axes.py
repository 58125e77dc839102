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
            is_single_entry = value.shape[index] == 1 and axis == "varying"
            axes[index] = "uniform" if is_single_entry else axis
    return tuple(axes)


def multiplied(axes: Sequence[AxisFact]) -> AxisFact:
    """A batch or contracted axis of a matmul, along which its operands are multiplied in pairs."""
    factors = [PaddedOperand(_weighted(axis)) for axis in axes]
    pad = _leading_pad(factors)
    if pad is None:
        return _unpadded(factors)
    worst = max(factor.fill for factor in factors if factor.fill)
    return pad.holding(product(factors) if worst.is_judged else worst)


def _elementwise(operation: Operation, operands: Sequence[PaddingFact], index: int) -> AxisFact:
    # A scalar is broadcast, so it is the same all along any axis.
    along = [PaddedOperand(x.axes[index] if x.axes else "uniform", x.constant) for x in operands]
    pad = _leading_pad(along)
    if pad is None:
        return _unpadded(along)
    pad = pad.holding(fill_after(operation, along))
    if gives_mask(operation, along):
        return dataclasses.replace(pad, is_mask=True)
    return pad


def _leading_pad(operands: Sequence[PaddedOperand]) -> Pad | None:
    """The pad whose history the result inherits: one that a softmax took in, or else the first."""
    pads = [operand.axis for operand in operands if isinstance(operand.axis, Pad)]
    return max(pads, key=lambda pad: bool(pad.normalised_at), default=None)


def _unpadded(operands: Sequence[PaddedOperand]) -> AxisFact:
    return "varying" if any(operand.axis == "varying" for operand in operands) else "uniform"


def _regroup(
    link: links.Regrouped, operand: PaddingFact, shape: Sequence[Size], axes: list[AxisFact]
) -> None:
    """Fill in the `axes` that a reshape merges or splits.

    A merged axis keeps the bound. A later split gives it back to the part that has the bounded
    axis's old size. If no single part has, the padding is lost.
    """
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
        # Where several axes mix, a padded one can only have become an axis of its own size.
        mixes_several = isinstance(move, links.Mixed) and not is_one_axis
        if mixes_several and old_size != size:
            parts.append("varying")
        else:
            parts.append(_moved(move, axis, old_size, size))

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
    if pad.length is None or pad.size != old_size:  # The length is unknown, or was merged away.
        return False
    is_forward_slice = move.step > 0 and move.dilation == 1 and not move.wraps
    if not is_forward_slice:
        return False
    last = move.start + (size - 1) * move.step
    if not isinstance(last, int):
        return False
    return bool(move.start >= 0 and last < pad.length)


def _fetched(gather: Operation, indices: AxisFact) -> AxisFact:
    """An index into the padding fetches an ordinary row, unless it was sent out of bounds."""
    if not isinstance(indices, Pad):
        return "varying"
    if gather.params["fill_value"] == 0 or gather.results[0].dtype == bool:
        changes = {Fill.RAW: Fill.CHOSEN}
    else:
        changes = {Fill.ZERO: Fill.RAW, Fill.LOW: Fill.RAW}
    return indices.holding(changes.get(indices.fill, indices.fill))


def _after_write(operation: Operation, operands: Sequence[PaddingFact], index: int) -> Pad | None:
    """A padded axis into which some real entries are written, as keys are into a cache.

    The rest of its padding stays as it was. `None` if the write may be what masks the padding.
    """
    if operation.name not in _UPDATE_OPERAND:
        return None
    pad, place = operands[0].axes[index], _UPDATE_OPERAND[operation.name]
    if not isinstance(pad, Pad) or _may_be_filler(operands[place], operation.inputs[place].shape):
        return None
    size, written = operation.inputs[0].shape[index], _entries_written(operation, index)
    if written == size:
        return None
    untouched = size - written
    if pad.length is not None and isinstance(untouched, int) and untouched <= pad.length:
        return pad.holding(Fill.OVERWRITTEN)  # The write is long enough to cover all the padding.
    return dataclasses.replace(pad, length=None, is_growing=True)


def _may_be_filler(update: PaddingFact, shape: Sequence[Size]) -> bool:
    """Whether an update is a constant, is broadcast, or has padding of its own."""
    if update.constant is not None or update.pads:
        return True
    sized_axes = zip(update.axes, shape, strict=True)
    return any(axis == "uniform" and size != 1 for axis, size in sized_axes)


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
    if operation.name in _OVERWRITES:  # What is written may be the mask.
        return _maybe_masked
    if operation.name == "pad":
        return _computed
    if operation.kind in (Kind.LAYOUT, Kind.INDEXING, Kind.CONTROL):
        return _unchanged
    if operation.kind is Kind.REDUCTION or operation.name in primitives.MATMULS:
        combining = links.Windowed | links.Prefixed | links.Mixed
        combines_entries = any(isinstance(link, combining) for link in all_links)
        return _computed if combines_entries else _unchanged
    if operation.name in primitives.SHARD_SUMS:
        return _unchanged
    if len(operation.inputs) == 1:
        return _computed
    return _maybe_masked  # Another operand may be the mask.


def _unchanged(axis: AxisFact) -> AxisFact:
    return axis


def _computed(axis: AxisFact) -> AxisFact:
    """An axis whose entries were combined with others."""
    return axis.holding(max(axis.fill, Fill.CHOSEN)) if isinstance(axis, Pad) else "varying"


def _maybe_masked(axis: AxisFact) -> AxisFact:
    return excused(_computed(axis))


def _weighted(axis: AxisFact) -> AxisFact:
    """An axis whose entries were multiplied by weights of either sign."""
    if isinstance(axis, Pad) and axis.fill is Fill.LOW:
        return axis.holding(Fill.RAW)
    return axis
