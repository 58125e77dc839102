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
    factors_of,
    has_copies,
    merged,
    origins,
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


def unrelated(value: Value, size: int, origin: Origin) -> Order:
    """The order of a new dimension that `value` makes, and that is not one of its own axes."""
    return Order((whole(Dimension(size, origin, value, 0)),))


def copies(value: Value, axis: int) -> Order:
    """The order of an axis along which nothing varies."""
    size = value.shape[axis]
    return Order((Factor(None, size),) if isinstance(size, int) and size > 1 else ())


def is_blank(order: Order) -> bool:
    """Whether the axis was only broadcast, so that nothing varies along it."""
    if order.is_pieced_together:
        return False
    return all(factor.dimension is None for factor in order.factors)


def regrouped(
    value: Value, orders: Sequence[Order], sizes: Sequence[int], around: Sequence[Order]
) -> list[Order]:
    """The orders of new axes with `sizes`, which `value` makes of the axes with `orders`.

    `around` has the orders of all axes of the operand, `orders` among them.
    """
    factors, context = merged(factors_of(orders)), factors_of(around)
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
    # What is skewed on purpose may be reshaped further without blame.
    if made_by.moves_a_border and Origin.SKEWED in origins(factors):
        return [unrelated(value, size, Origin.SKEWED) for size in sizes]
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
    # A channel shuffle is meant, and so are sums of Kronecker products in different orders.
    is_shuffle = len(changed) == 1 and _is_shuffle(value)
    if is_shuffle or intent.jax_function(value) == "kron":
        for axis, order in enumerate(after):
            if order.made_by in changed:
                after[axis] = fresh(value, axis)
        return tuple(after)

    # With as many heads as tokens, the heads stay whole and can pass for the tokens.
    row_counts = _merged_row_counts(changed)
    for axis, order in enumerate(after):
        is_heads = origins(order.factors) == [Origin.LEARNED]
        if is_heads and value.shape[axis] in row_counts and order in before:
            after[axis] = _marked(value, axis, order)
    return tuple(after)


def _merged_row_counts(regroupings: Sequence[Regrouping]) -> set[int]:
    """The sizes of the dimensions of examples or tokens that these merged with something else."""
    counts: set[int] = set()
    for regrouping in regroupings:
        if len(regrouping.factors) > 1:
            counts.update(each.size for each in dimensions(regrouping.factors) if each.is_rows)
    return counts


def after_scan(value: Value, layout: list[Order]) -> tuple[Order, ...]:
    """The layout of what a scan stacks."""
    # With as many steps as examples, a reshape in place of a transpose leaves no operation.
    if len(layout) > 1 and value.shape[0] == value.shape[1]:
        for axis in (0, 1):
            layout[axis] = _marked(value, axis, layout[axis])
    return tuple(layout)


def _marked(value: Value, axis: int, order: Order) -> Order:
    """`order`, as if `value` had regrouped it, so that its later meetings are examined."""
    if len(order.factors) != 1 or order.is_pieced_together:
        return order
    sizes = (value.shape[axis],)
    made_by = Regrouping(value, order.factors, sizes, around=(), earlier=(), axes=[order.factors])
    return Order(order.factors, made_by)


def _is_shuffle(merge: Value) -> bool:
    """Whether it ends a split, a transpose and a merge that do nothing but permute an axis."""
    swap = merge.inputs[0]
    if swap.op != "transpose" or swap.inputs[0].op != "reshape":
        return False
    return len(swap.shape) > len(merge.shape) and swap.inputs[0].inputs[0].shape == merge.shape


def after_slice(value: Value, before: Sequence[Order], after: list[Order]) -> tuple[Order, ...]:
    """The layout of a slice.

    Relative attention reshapes a matrix to other sizes and then trims it, to skew it on purpose.
    """
    operand, skews = value.inputs[0], []
    for order, old, new in zip(before, operand.shape, value.shape, strict=True):
        made_by = order.made_by
        if made_by is None or made_by.value is not operand:
            continue
        is_trimmed = 1 < new < old
        if is_trimmed and made_by.moves_a_border and len(made_by.factors) == 2:
            skews.append(made_by)
    for axis, order in enumerate(before):
        if order.made_by in skews:
            after[axis] = fresh(value, axis, Origin.SKEWED)
    return tuple(after)


class Slices:
    """The orders of slices. `x[:-1]` and `x[1:]` get one dimension, since they go in step."""

    def __init__(self) -> None:
        self._dimensions: dict[tuple[Factor, int, int], Dimension] = {}

    def of(self, value: Value, axis: int, order: Order, link: Shifted) -> Order:
        """The order of `axis` in the slice `value`, given its `order` in the whole array."""
        size, length = value.shape[axis], value.inputs[0].shape[axis]
        if size == 1 or not dimensions(order.factors):
            return copies(value, axis)
        if len(order.factors) == 1:
            return self._part(value, axis, order.factors[0], link.step)

        # One of several blocks, or of several interleaved strands, is a split and then a pick.
        count, rest = divmod(length, size)
        if rest:
            return fresh(value, axis)
        if link.step == 1 and link.start % size == 0:  # As in `x[size : 2 * size]`.
            return regrouped(value, [order], [count, size], [order])[1]
        if link.step == count:  # As in `x[1::count]`.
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
    """The order of an axis that `tile` has filled with copies of one in this `order`."""
    count = Order((Factor(None, value.shape[axis] // value.inputs[0].shape[axis]),))
    return regrouped(value, [count, order], [value.shape[axis]], [order])[0]


def joined(value: Value, axis: int, pieces: Sequence[Order]) -> Order:
    """The axis along which arrays were stacked or concatenated."""
    if not all(ops.is_static(piece.shape) for piece in value.inputs):
        return fresh(value, axis)
    if len({piece.shape for piece in value.inputs}) > 1 or len(pieces) == 1:
        return fresh(value, axis)
    count = Factor(None, len(pieces))
    # `concatenate([x, x])` makes copies, as `tile` does. Different arrays make a new dimension.
    if len(set(map(_unexpanded, value.inputs))) > 1:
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
    """What holds for an axis that may have any one of these orders, as after a `cond`."""
    varied = [order for order in orders if not is_blank(order)]
    if not varied:
        return orders[0]
    first = varied[0]
    if all(_are_same(first.factors, order.factors) for order in varied):
        return first
    if any(_outline(order.factors) != _outline(first.factors) for order in varied):
        return fresh(value, axis)
    if Origin.TORN in origins(first.factors):
        return fresh(value, axis)
    # They are grouped alike, but are rows of different arrays.
    factors = tuple(map(_renamed, first.factors))
    if first.made_by is None:
        return Order(factors)
    made_by = dataclasses.replace(
        first.made_by, factors=factors, around=factors, axes=[factors], sizes=(value.shape[axis],)
    )
    return Order(factors, made_by)


def _outline(factors: Factors) -> list[tuple[int, bool]]:
    """The size of each factor, and whether it counts copies."""
    return [(factor.size, factor.dimension is None) for factor in factors]


def _renamed(factor: Factor) -> Factor:
    """A factor like this one, of a new dimension that has met no other."""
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
    """Whether every turn of a loop leaves a carried axis in the order that the first turn does."""
    if is_blank(before):  # A carry that starts as zeros gets its order from the body.
        return not is_blank(after)
    is_made_anew = all(factor.origin is Origin.LEARNED for factor in after.factors)
    return is_made_anew or _are_same(before.factors, after.factors)


def are_regrouped_apart(first: Order, second: Order) -> bool:
    """Whether different operations regrouped them. `h + h.T` is no fault of what made `h`."""
    if first.made_by is None or second.made_by is None:
        return first.made_by is not second.made_by
    return first.made_by.value is not second.made_by.value


def is_unmistakable(order: Order, shape: Sequence[int]) -> bool:
    """Whether the axis can be no other: it was never regrouped, or a split has restored it.

    A restored axis counts only if no other axis in `shape` has its size.
    """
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
    pairs = side_by_side(first.factors, second.factors)
    if pairs is not None:
        # Where one has copies, the result varies as the other does.
        factors = merged([one if one.dimension else other for one, other in pairs])
        return Order(factors, first.made_by)
    if all(factor.origin in _WEAK for factor in second.factors):
        # Noise or a table makes the copies differ, and leaves the rows where they are.
        factors = tuple(_with_noise(factor, at) for factor in first.factors)
        return Order(factors, first.made_by)
    return unrelated(at, math.prod(sizes_of(first.factors)), Origin.DERIVED)


def _with_noise(factor: Factor, at: Value) -> Factor:
    if factor.dimension:
        return factor
    return whole(Dimension(factor.size, Origin.RANDOM, at, 0))


def _strength(order: Order) -> tuple[bool, ...]:
    """How much an order tells of the rows, for choosing between two."""
    is_known = any(factor.origin not in (*_WEAK, Origin.JOINED) for factor in order.factors)
    is_merged_data = len(order.factors) > 1 and Origin.DATA in origins(order.factors)
    # Of two merges, that which went through the model says more than that of the labels.
    is_predicted = is_merged_data and any(each.is_rows for each in dimensions(order.factors))
    return is_known, is_merged_data, not has_copies(order.factors), is_predicted
