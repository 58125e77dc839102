"""What a reshape, a tile, a concatenation, a slice or a meeting makes of the order of an axis."""

import dataclasses
import math
from collections.abc import Sequence

from jaxguard._ir.axes import runs
from jaxguard._ir.links import Shifted
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.geometry.factors import (
    Dimension,
    Factor,
    Factors,
    Order,
    Origin,
    Regrouping,
    cut,
    dimensions,
    has_copies,
    merged,
    side_by_side,
    sizes_of,
    whole,
)
from jaxguard.checks._analyses.source import intent

# These fit any axis of their size, so meeting one says nothing of what an axis is.
_WEAK = (None, Origin.TABLE, Origin.RANDOM)


def fresh(value: Value, axis: int, origin: Origin = Origin.DERIVED) -> Order:
    """The order of an axis of which nothing is known."""
    size = value.shape[axis]
    if not isinstance(size, int) or size < 2:
        return Order(())
    return Order((whole(Dimension(size, origin, value, axis)),))


def copies(value: Value, axis: int) -> Order:
    """The order of an axis along which nothing varies."""
    size = value.shape[axis]
    return Order((Factor(None, size),) if isinstance(size, int) and size > 1 else ())


def is_blank(order: Order) -> bool:
    """Whether it was only broadcast."""
    if order.made_by and order.made_by.moves_a_border:
        return False
    return all(factor.dimension is None for factor in order.factors)


def regrouped(
    value: Value, orders: Sequence[Order], sizes: Sequence[int], around: Sequence[Order]
) -> list[Order]:
    """The axes with `sizes` that hold the entries of `orders`, which are some of those `around`."""
    factors = merged([factor for order in orders for factor in order.factors])
    context = tuple(factor for order in around for factor in order.factors)
    earlier = tuple(order.made_by for order in orders if order.made_by)
    result = [Order(())] * len(sizes)
    for places, targets in runs(sizes_of(factors), sizes):
        taken = tuple(factors[place] for place in places)
        new_sizes = tuple(sizes[target] for target in targets)
        made_by = Regrouping(value, taken, new_sizes, context, earlier, cut(taken, new_sizes))
        for target, order in zip(targets, _orders(made_by), strict=True):
            result[target] = order
    return result


def _orders(made_by: Regrouping) -> list[Order]:
    value, factors, sizes = made_by.value, made_by.factors, made_by.sizes
    if made_by.moves_a_border and any(factor.origin is Origin.SKEWED for factor in factors):
        return [Order((whole(Dimension(size, Origin.SKEWED, value, 0)),)) for size in sizes]
    axes = made_by.axes
    if axes is None:
        # Its digits come together again if a later reshape undoes this one.
        torn = Dimension(math.prod(sizes), Origin.TORN, value, 0, parts=factors)
        axes = cut((whole(torn),), sizes) or []
    return [Order(axis, made_by) for axis in axes]


def after_reshape(value: Value, before: Sequence[Order], after: list[Order]) -> tuple[Order, ...]:
    """The layout of a reshape, given what it does to each of its axes."""
    changed = [order.made_by for order in after if order.made_by and order.made_by.value is value]
    if not changed:
        return tuple(after)
    # A Kronecker product is an operator: sums of them in different orders are usual.
    is_shuffle = len(changed) == 1 and _is_shuffle(value)
    if is_shuffle or intent.jax_function(value) == "kron":
        return tuple(
            fresh(value, axis) if order.made_by in changed else order
            for axis, order in enumerate(after)
        )

    # With as many heads as tokens, the heads stay whole and can pass for the tokens.
    merges = [each for each in changed if len(each.factors) > 1]
    rows = {each.size for merge in merges for each in dimensions(merge.factors) if each.is_rows}
    for axis, order in enumerate(after):
        is_heads = [factor.origin for factor in order.factors] == [Origin.LEARNED]
        if is_heads and value.shape[axis] in rows and order in before:
            after[axis] = _marked(value, axis, order)
    return tuple(after)


def after_scan(value: Value, layout: list[Order]) -> tuple[Order, ...]:
    """With as many steps as examples, a reshape in place of a transpose leaves no operation."""
    if len(layout) > 1 and value.shape[0] == value.shape[1]:
        layout[:2] = (_marked(value, axis, layout[axis]) for axis in (0, 1))
    return tuple(layout)


def _marked(value: Value, axis: int, order: Order) -> Order:
    """The same order, of an axis that can be taken for another of its size from here on."""
    if len(order.factors) != 1 or (order.made_by and order.made_by.moves_a_border):
        return order
    made_by = Regrouping(value, order.factors, (value.shape[axis],), (), (), [order.factors])
    return Order(order.factors, made_by)


def _is_shuffle(merge: Value) -> bool:
    """Whether it ends a split, a transpose and a merge that do nothing but permute an axis."""
    swap = merge.inputs[0]
    if swap.op != "transpose" or swap.inputs[0].op != "reshape":
        return False
    return len(swap.shape) > len(merge.shape) and swap.inputs[0].inputs[0].shape == merge.shape


def after_slice(value: Value, before: Sequence[Order], after: list[Order]) -> tuple[Order, ...]:
    """The layout of a slice. Moving a border and then trimming it skews a matrix on purpose."""
    operand = value.inputs[0]
    trimmed = [
        order.made_by
        for order, old, new in zip(before, operand.shape, value.shape, strict=True)
        if order.made_by and order.made_by.value is operand and 1 < new < old
    ]
    skews = [each for each in trimmed if each.moves_a_border and len(each.factors) == 2]
    for axis, order in enumerate(before):
        if order.made_by in skews:
            after[axis] = fresh(value, axis, Origin.SKEWED)
    return tuple(after)


class Slices:
    """The orders of slices. `x[:-1]` and `x[1:]` get one dimension, since they go in step."""

    def __init__(self) -> None:
        self._dimensions: dict[tuple[Factor, int, int], Dimension] = {}

    def of(self, value: Value, axis: int, order: Order, link: Shifted) -> Order:
        size, length = value.shape[axis], value.inputs[0].shape[axis]
        if size == 1 or not dimensions(order.factors):
            return copies(value, axis)
        if len(order.factors) == 1:
            return self._part(value, axis, order.factors[0], link.step)

        # One of several blocks, or of several interleaved strands, is a split and then a pick.
        count = length // size
        if length % size == 0 and link.step == 1 and link.start % size == 0:
            return regrouped(value, [order], [count, size], [order])[1]
        if length % size == 0 and link.step == count:
            return regrouped(value, [order], [size, count], [order])[0]
        return fresh(value, axis)

    def _part(self, value: Value, axis: int, factor: Factor, step: int) -> Order:
        parent, size = factor.dimension, value.shape[axis]
        if parent is None or parent.origin is Origin.TORN:
            return fresh(value, axis)
        key = (factor, size, step)
        if key not in self._dimensions:
            part = Dimension(size, parent.origin, parent.source, parent.axis, is_slice=True)
            self._dimensions[key] = part
        return Order((whole(self._dimensions[key]),))


def tiled(value: Value, axis: int, order: Order) -> Order:
    count = Order((Factor(None, value.shape[axis] // value.inputs[0].shape[axis]),))
    return regrouped(value, [count, order], [value.shape[axis]], [order])[0]


def joined(value: Value, axis: int, pieces: Sequence[Order]) -> Order:
    """The axis along which arrays were stacked or concatenated."""
    if not all(ops.is_static(piece.shape) for piece in value.inputs):
        return fresh(value, axis)
    if len({piece.shape for piece in value.inputs}) > 1 or len(pieces) == 1:
        return fresh(value, axis)
    count = Factor(None, len(pieces))
    if len({_unexpanded(piece) for piece in value.inputs}) > 1:
        count = whole(Dimension(len(pieces), Origin.JOINED, value, axis))
    if not pieces[0].factors:
        return Order((count,))
    piece = common(value.inputs[0], axis, pieces)
    return regrouped(value, [Order((count,)), piece], [value.shape[axis]], [piece])[0]


def _unexpanded(piece: Value) -> Value:
    return piece.inputs[0] if piece.op == "broadcast_in_dim" else piece


def rolled(value: Value) -> Value | None:
    """The array whose own slices a concatenation puts back together, as `roll` does."""
    if any(piece.op not in ("slice", "split") for piece in value.inputs):
        return None
    array, *others = {piece.inputs[0] for piece in value.inputs}
    return array if not others and array.shape == value.shape else None


def common(value: Value, axis: int, orders: Sequence[Order]) -> Order:
    """What holds for an axis that has any one of these orders."""
    varied = [order for order in orders if not is_blank(order)] or [orders[0]]
    first = varied[0]
    if all(_are_same(first.factors, order.factors) for order in varied):
        return first
    if any(_outline(order.factors) != _outline(first.factors) for order in varied):
        return fresh(value, axis)
    if any(factor.origin is Origin.TORN for factor in first.factors):
        return fresh(value, axis)
    # They are grouped alike, but are rows of different arrays.
    factors = tuple(map(_renamed, first.factors))
    if first.made_by is None:
        return Order(factors)
    sizes = (value.shape[axis],)
    alike = {"factors": factors, "around": factors, "axes": [factors], "sizes": sizes}
    return Order(factors, dataclasses.replace(first.made_by, **alike))  # type: ignore[arg-type]


def _outline(factors: Factors) -> list[tuple[int, bool]]:
    return [(factor.size, factor.dimension is None) for factor in factors]


def _renamed(factor: Factor) -> Factor:
    if (old := factor.dimension) is None:
        return factor
    origin = old.origin if factor.is_whole or old.origin is Origin.LEARNED else Origin.DERIVED
    return whole(Dimension(factor.size, origin, old.source, old.axis))


def _are_same(first: Factors, second: Factors) -> bool:
    if _outline(first) != _outline(second):
        return False
    pairs = [(one, other) for one, other in zip(first, second, strict=True) if one.dimension]
    return all(one.is_akin(other) and one.stride == other.stride for one, other in pairs)


def stays(before: Order, after: Order) -> bool:
    """Whether a turn of a loop leaves an axis in the order in which the next would leave it."""
    if is_blank(before):
        return not is_blank(after)
    is_made_anew = all(factor.origin is Origin.LEARNED for factor in after.factors)
    return is_made_anew or _are_same(before.factors, after.factors)


def are_regrouped_apart(first: Order, second: Order) -> bool:
    """Whether a regrouping stands between them. `h + h.T` is no fault of what made `h`."""
    ours, theirs = (order.made_by and order.made_by.value for order in (first, second))
    return ours is not theirs


def is_unmistakable(order: Order, shape: Sequence[int]) -> bool:
    """Whether a regrouped axis is rows again as they were, with no other axis of their size."""
    if order.made_by is None:
        return True
    first = order.factors[0]
    is_restored = order.made_by.factors == (first,) and first.origin is not Origin.LEARNED
    return is_restored and shape.count(first.size) == 1


def identify(first: Order, second: Order) -> None:
    """Take two axes that meet as they are for the same dimension."""
    if len(first.factors) != 1 or len(second.factors) != 1:
        return
    (one,), (other,) = first.factors, second.factors
    # Environments that are reset and stepped with split keys have no other axis to go by.
    are_draws = one.origin is other.origin is Origin.RANDOM
    if not are_draws and (one.origin in _WEAK or other.origin in _WEAK):
        return
    if one.dimension and other.dimension and one.is_whole and other.is_whole:
        one.dimension.unite(other.dimension)


def blended(at: Value, first: Order, second: Order) -> Order:
    """The order of the result of a meeting: that which tells more, or else the first."""
    if _strength(second) > _strength(first):
        first, second = second, first
    if not has_copies(first.factors):
        return first
    # Where one has copies, the result varies as the other does.
    pairs = side_by_side(first.factors, second.factors)
    if pairs is None and all(factor.origin in _WEAK for factor in second.factors):
        # Noise or a table makes the copies differ, and leaves the rows where they are.
        factors = tuple(
            factor if factor.dimension else whole(Dimension(factor.size, Origin.RANDOM, at, 0))
            for factor in first.factors
        )
        return Order(factors, first.made_by)
    if pairs is None:
        size = math.prod(sizes_of(first.factors))
        return Order((whole(Dimension(size, Origin.DERIVED, at, 0)),))
    factors = merged([one if one.dimension else other for one, other in pairs])
    return Order(factors, first.made_by)


def _strength(order: Order) -> tuple[bool, ...]:
    is_known = any(factor.origin not in (*_WEAK, Origin.JOINED) for factor in order.factors)
    is_merged_data = len(order.factors) > 1 and Origin.DATA in [f.origin for f in order.factors]
    # Of two merges, that which went through the model says more than that of the labels.
    is_predicted = is_merged_data and any(each.is_rows for each in dimensions(order.factors))
    return is_known, is_merged_data, not has_copies(order.factors), is_predicted
