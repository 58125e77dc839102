"""Which meetings and uses of regrouped axes show that rows are in the wrong order.

Sizes never decide alone. Either one dimension is seen in two places, or two merges disagree, or an
axis that a reshape pieced together is taken for one that exists. Whatever could be learned in any
order, or is random, shows nothing.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.geometry.factors import (
    Factor,
    Factors,
    Order,
    Origin,
    Regrouping,
    dimensions,
    has_copies,
    placed,
    sizes_of,
)
from jaxguard.checks._analyses.geometry.orders import Meeting, Orders, Side, SummedAxis

_ARBITRARY = (None, Origin.LEARNED, Origin.RANDOM)
_LISTS = (Origin.DATA, Origin.TABLE, Origin.JOINED)


class OrderMismatch(NamedTuple):
    """The order that is to blame, where that shows, and the order which it meets there, if any.

    Attributes:
        is_sure: If not, the sizes are equal, and only the arguments' own layouts disagree.
    """

    wrong: Order
    at: Value
    expected: Order | None
    is_sure: bool = True


class Mismatches:
    def __init__(self, orders: Orders, stored: Collection[Value]) -> None:
        """`stored` are the inputs that are parameters or state, and so no data."""
        self._orders, self._stored = orders, stored

    def __iter__(self) -> Iterator[OrderMismatch]:
        for at, first, second in self._orders.meetings:
            if first.order.factors == second.order.factors:
                continue
            first, second = sorted((first, second), key=_suspiciousness, reverse=True)
            is_first_wrong = self._is_wrong(Meeting(at, first, second))
            if not is_first_wrong and not self._is_wrong(Meeting(at, second, first)):
                if self._are_flattened_crosswise(first.order.factors, second.order.factors):
                    yield OrderMismatch(first.order, at, second.order, is_sure=False)
                continue
            if not is_first_wrong and len(first.order.factors) < 2:
                first, second = second, first
            yield OrderMismatch(first.order, at, second.order)
        for use in self._orders.uses:
            if self._takes_rows_for_features(use):
                yield OrderMismatch(use.order, use.at, None)

    def _is_wrong(self, meeting: Meeting) -> bool:
        """Whether the first side is in the wrong order for the second."""
        ours, theirs = meeting.first.order, meeting.second.order
        if ours.made_by is None:
            return False
        if _is_taken_for_a_lost_factor(ours, theirs) or self._is_taken_for_data(meeting):
            return True
        if _are_merged_differently(ours, theirs):
            return True
        if len(ours.factors) == len(theirs.factors) == 1:
            return self._are_heads_for_rows(ours, theirs) or self._is_swapped_back(meeting)
        return self._displaces(meeting)

    def _are_flattened_crosswise(self, ours: Factors, theirs: Factors) -> bool:
        """Whether two arguments' square rows were merged, one of them transposed."""
        if len(ours) != 2 or len(set(sizes_of(ours + theirs))) > 1:
            return False
        if not all(map(self._is_data, ours + theirs)) or not any(map(_is_rows, ours + theirs)):
            return False
        if any(one.is_akin(other) for one in ours for other in theirs):
            return False
        axes = [dimension.axis for dimension in dimensions(ours + theirs)]
        return axes[:2] == axes[:1:-1] and axes[0] != axes[1]

    def _is_taken_for_data(self, meeting: Meeting) -> bool:
        """Whether an axis that was pieced together meets whole axes of an argument."""
        made_by, given = meeting.first.order.made_by, meeting.second.order.factors
        if made_by is None or not made_by.moves_a_border or meeting.at.op == "scan_in":
            return False
        if not all(map(self._is_data, given)) or not self._holds_rows(made_by):
            return False
        if _shuffles_pixels_in_place(made_by):
            height, width, *_ = made_by.sizes
            return (height, width) in itertools.pairwise(meeting.second.value.shape)
        # A transpose would have given it those very axes.
        if not Counter(sizes_of(given)) <= Counter(sizes_of(made_by.factors)):
            return False
        if sizes_of(given) == sizes_of(meeting.first.order.factors) and len(given) > 1:
            return False
        if made_by.axes is None or _has_rows_between_features(made_by):
            return True
        if all(map(_is_features, meeting.first.order.factors)):  # Groups meet their own scales.
            return False
        # Frames are stacked onto features, and windows meet their own tables inside a network.
        return not _is_features(made_by.factors[-1]) and not _feeds_a_layer(meeting.at)

    def _is_data(self, factor: Factor) -> bool:
        if factor.dimension is None or factor.origin is not Origin.DATA or not factor.is_whole:
            return False
        source = factor.dimension.source
        return source.op == "input" and source not in self._stored

    def _holds_rows(self, made_by: Regrouping) -> bool:
        """Whether it regrouped more than weights, noise or tables."""
        return any(
            each.is_rows or each.source not in self._stored
            for each in dimensions(made_by.factors)
            if each.origin in (Origin.DATA, Origin.DERIVED)
        )

    def _takes_rows_for_features(self, use: SummedAxis) -> bool:
        made_by = use.order.made_by
        if made_by is None or made_by.value.op != "reshape" or not self._holds_rows(made_by):
            return False
        if use.at.op == "conv_general_dilated" and _shuffles_pixels_in_place(made_by):
            return len(use.at.shape) > 3
        if not made_by.imitates_a_transpose:
            return False
        if use.with_weights and _has_rows_between_features(made_by):
            return True
        # Sums over rows in any order are fine, as when tokens are sent to experts.
        has_features = any(map(_is_features, made_by.factors))
        return _tears(made_by) and (use.with_weights or has_features)

    def _are_heads_for_rows(self, ours: Order, theirs: Order) -> bool:
        """Whether a learned axis meets rows that the same reshape merged into the features."""
        (found,), (expected,) = ours.factors, theirs.factors
        if ours.made_by is None or found.origin is not Origin.LEARNED or found.is_akin(expected):
            return False
        if not (expected.is_whole and _is_rows(expected)):
            return False
        return any(
            any(map(expected.is_akin, order.factors)) and _is_features(order.factors[-1])
            for order in self._orders[ours.made_by.value]
        )

    def _is_swapped_back(self, meeting: Meeting) -> bool:
        """Whether rows of equal sizes that a reshape or a scan laid out meet their transpose."""
        (ours,), (theirs,) = meeting.first.order.factors, meeting.second.order.factors
        if meeting.second.order.made_by or ours.is_akin(theirs):
            return False
        if not all(factor.is_whole and _is_rows(factor) for factor in (ours, theirs)):
            return False
        for other in self._by_place[meeting.at]:
            one, two = other.first.order.factors, other.second.order.factors
            if other.first.value is not meeting.first.value:
                one, two = two, one
            if len(one) == len(two) == 1 and one[0].is_akin(theirs) and two[0].is_akin(ours):
                return True
        return False

    @functools.cached_property
    def _by_place(self) -> dict[Value, list[Meeting]]:
        groups = itertools.groupby(self._orders.meetings, key=lambda meeting: meeting.at)
        return {at: list(meetings) for at, meetings in groups}

    def _displaces(self, meeting: Meeting) -> bool:
        """Whether the first side has other rows where the second has some of the first's own."""
        ours, theirs = meeting.first.order, meeting.second.order
        around = ours.made_by.around if ours.made_by else ()
        for (expected, step), own in itertools.product(placed(theirs.factors), around):
            shared = expected.shared(own)
            if shared is None or _is_features(shared):
                continue
            place = step * shared.stride // expected.stride
            if _is_in_place(shared, place, ours.factors):
                continue
            found = _at(ours.factors, place, shared.size)
            if has_copies(ours.factors) and _is_spread_across_groups(shared, expected, ours):
                return True
            if not found:
                continue
            if found[0].is_whole and shared.is_whole and found[0].size == shared.size:
                if self._is_misplaced_among_equals(meeting, shared, found[0]):
                    return True
            # A permutation of one axis, as in a butterfly, is suspect only for examples or tokens.
            elif _is_rows(shared) or not found[0].is_akin(shared):
                return True
        return False

    def _is_misplaced_among_equals(self, meeting: Meeting, own: Factor, found: Factor) -> bool:
        """Two axes of one size may list the same things, as those of a matrix of pairs do."""
        ours, theirs = meeting.first.order.factors, meeting.second.order.factors
        if not _is_rows(own) or not any(own.is_akin(factor) for factor in ours):
            return False
        if any(found.is_akin(factor) for factor in theirs):
            return ops.original(meeting.first.value) is not ops.original(meeting.second.value)
        if not has_copies(theirs) or _has_sibling(found, ours):
            return False
        # Whoever uses both a `repeat` and a `tile` of it wants all pairs.
        return not any(_are_mirrored(theirs, side.order.factors) for side in self._sides())

    def _sides(self) -> Iterator[Side]:
        for meeting in self._orders.meetings:
            search.spend(1)
            yield from (meeting.first, meeting.second)


def _suspiciousness(side: Side) -> tuple[int, ...]:
    """Of two merges, blame a `repeat` or a `tile`, else that of the labels, else the later."""
    if side.order.made_by is None:
        return ()
    value = side.order.made_by.value
    return has_copies(side.order.factors), -len(value.shape), value.order


def _is_rows(factor: Factor) -> bool:
    return factor.dimension is not None and factor.dimension.is_rows


def _is_features(factor: Factor) -> bool:
    return factor.dimension is not None and factor.dimension.is_features


def _at(factors: Factors, place: int, size: int) -> list[Factor]:
    """Those that vary among `size` positions which lie `place` apart."""
    return [
        factor
        for factor, step in placed(factors)
        if factor.dimension and step < place * size and place < step * factor.size
    ]


def _is_in_place(digit: Factor, place: int, factors: Factors) -> bool:
    return any(
        factor.shared(digit) and step * digit.stride == place * factor.stride
        for factor, step in placed(factors)
    )


def _is_spread_across_groups(groups: Factor, rows: Factor, copied: Order) -> bool:
    """Whether a figure for each group of `rows` is copied to the rows of other groups."""
    is_square = groups.size**2 == rows.size  # It may be a matrix, and the figure one for a column.
    return not groups.is_whole and rows.is_whole and groups in copied.factors and not is_square


def _has_sibling(factor: Factor, factors: Factors) -> bool:
    """Whether another of `factors` has its size, and is an axis of the same argument."""
    ours = factor.dimension
    return ours is not None and any(
        (other.source, other.size, other.is_slice) == (ours.source, ours.size, ours.is_slice)
        for other in dimensions(factors)
        if other is not ours
    )


def _are_mirrored(first: Factors, second: Factors) -> bool:
    if len(first) != len(second):
        return False
    pairs = zip(first, reversed(second), strict=True)
    return all(one.is_akin(other) or one.dimension is other.dimension for one, other in pairs)


def _is_taken_for_a_lost_factor(ours: Order, theirs: Order) -> bool:
    """Whether an axis that was pieced together meets one of the factors that went into it."""
    made_by = ours.made_by
    if made_by is None or not made_by.moves_a_border or len(theirs.factors) != 1:
        return False
    (expected,) = theirs.factors
    lost = [factor for factor in made_by.factors if expected.shared(factor)]
    if made_by.axes is None:
        return bool(lost)
    return expected.is_whole and any(factor.is_whole for factor in lost)


def _are_merged_differently(first: Order, second: Order) -> bool:
    """Whether both were merged from axes of the same sizes, in another order."""
    if first.made_by is None or second.made_by is None:
        return False
    if first.made_by.moves_a_border and first.made_by.sizes == second.made_by.sizes:
        ours, theirs = first.made_by.factors, second.made_by.factors  # Both were split alike.
    else:
        ours, theirs = first.factors, second.factors
    for side in (ours, theirs):
        if len(side) < 2 or all(factor.origin in _ARBITRARY for factor in side):
            return False
    return _has_moved(ours, theirs) or _has_moved(theirs, ours)


def _has_moved(ours: Factors, theirs: Factors) -> bool:
    """Whether one of our axes is not in place among theirs, but one of its size is elsewhere."""
    our_slots = {(factor.size, step) for factor, step in placed(ours)}
    their_slots = {(factor.size, step) for factor, step in placed(theirs)}
    for (one, step), (other, other_step) in itertools.product(placed(ours), placed(theirs)):
        if one.size != other.size or not _can_be_the_same(one, other, ours):
            continue
        is_unmatched = (one.size, step) not in their_slots
        is_unmatched &= (other.size, other_step) not in our_slots
        if is_unmatched and _at(theirs, step, one.size):
            return True
    return False


def _can_be_the_same(one: Factor, other: Factor, ours: Factors) -> bool:
    """Whether a whole axis of data or of a table has its counterpart in `other`."""
    if not one.is_whole or _is_features(one):
        return False
    if one.origin is Origin.DATA:
        return other.dimension is None or (other.is_whole and other.origin in _LISTS)
    if one.origin is not Origin.TABLE or other.dimension is None:
        return False
    # Rotary angles are copied to fit the halves, or the pairs, that are cut from the features.
    is_part = other.dimension.is_slice or not other.is_whole
    return is_part and has_copies(ours) and other.origin in (Origin.DATA, Origin.LEARNED)


def _tears(made_by: Regrouping) -> bool:
    """Whether a new axis is the end of one factor and the start of the next, or worse."""
    if not made_by.moves_a_border:
        return False
    if made_by.axes is None:
        return True
    return any(
        len(axis) > 1 and axis[0] not in made_by.factors and axis[-1] not in made_by.factors
        for axis in made_by.axes
    )


def _has_rows_between_features(made_by: Regrouping) -> bool:
    """Whether it merged across the tokens that lie between heads and their widths."""
    factors = made_by.factors
    is_enclosed = factors[0].origin is factors[-1].origin is Origin.LEARNED
    return is_enclosed and any(map(_is_rows, factors[1:-1]))


def _shuffles_pixels_in_place(made_by: Regrouping) -> bool:
    """Whether it spread channels over two axes of an image, with no transpose."""
    if not made_by.moves_a_border or len(made_by.factors) != 3:
        return False
    height, width, channels = made_by.factors
    is_image = _is_rows(height) and _is_rows(width) and channels.origin is Origin.LEARNED
    scale = made_by.sizes[0] // height.size
    is_enlarged = made_by.sizes[:2] == (scale * height.size, scale * width.size)
    # With the whole width in the first axis, it only flattens the image and splits the channels.
    return is_image and is_enlarged and scale > 1 and scale % width.size != 0


def _feeds_a_layer(value: Value) -> bool:
    def later(earlier: Value) -> list[Value]:
        return [user for user in earlier.users if not user.is_backward]

    reached = search.reach(later(value), later)
    return any(each.op in ops.MATMULS and not ops.is_row_product(each) for each in reached)
