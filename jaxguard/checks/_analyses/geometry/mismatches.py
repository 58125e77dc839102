"""Decides whether two axes that meet, or one that a layer sums over, list their rows wrongly.

Sizes never decide alone. One of three things has to be seen: the same dimension lies in different
places on the two sides, two merges of the same sizes disagree, or an axis that a reshape pieced
together stands in for a real one. Axes that are learned or random are right in any order.

`factors` explains the terms. In the examples, `x` has the shape `(batch, time, features)`.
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
    whole,
)
from jaxguard.checks._analyses.geometry.orders import Meeting, Orders, Side, SummedAxis

_ARBITRARY = (None, Origin.LEARNED, Origin.RANDOM)
"""The origins of factors that are right in any order. `None` stands for copies."""
_LISTS = (Origin.DATA, Origin.TABLE, Origin.JOINED)
"""The origins of factors whose positions each stand for something."""


class OrderMismatch(NamedTuple):
    """An axis whose rows are in the wrong order.

    Attributes:
        wrong: The order that is to blame.
        at: The operation at which that shows.
        expected: The order that it meets there, or `None` if a layer or a reduction sums over it.
        is_sure: False if the sizes are equal, and only the arguments' own layouts disagree.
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
        for meeting in self._orders.meetings:
            if mismatch := self._mismatch(*meeting):
                yield mismatch
        for use in self._orders.uses:
            if self._takes_rows_for_features(use):
                yield OrderMismatch(use.order, use.at, None)
        for use in self._orders.pooled:
            if self._pools_the_wrong_rows(use):
                yield OrderMismatch(use.order, use.at, None)

    def _mismatch(self, at: Value, first: Side, second: Side) -> OrderMismatch | None:
        if first.order.factors == second.order.factors:
            return None
        suspect, other = sorted((first, second), key=_suspiciousness, reverse=True)
        if self._is_wrong(Meeting(at, suspect, other)):
            return OrderMismatch(suspect.order, at, other.order)
        if self._is_wrong(Meeting(at, other, suspect)):
            # If the suspect is a merge, either side can be mended to fit the other.
            if len(suspect.order.factors) > 1:
                return OrderMismatch(suspect.order, at, other.order)
            return OrderMismatch(other.order, at, suspect.order)
        if self._are_flattened_crosswise(suspect.order.factors, other.order.factors):
            return OrderMismatch(suspect.order, at, other.order, is_sure=False)
        return None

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
            if self._are_cut_differently(ours.factors[0], theirs.factors[0]):
                return True
            return self._are_heads_for_rows(ours, theirs) or self._is_swapped_back(meeting)
        return self._displaces(meeting)

    def _are_cut_differently(self, ours: Factor, theirs: Factor) -> bool:
        """Whether two arguments of one length meet, one in blocks and the other in strides.

        So they do as `x.reshape(4, 3, features)` and `labels.reshape(3, 4).T`.
        """
        first, second = ours.dimension, theirs.dimension
        if first is None or second is None or first.source is second.source:
            return False
        if first.size != second.size or ours.size != theirs.size or ours.stride == theirs.stride:
            return False
        return all(each.axis == 0 and self._is_data(whole(each)) for each in (first, second))

    def _are_flattened_crosswise(self, ours: Factors, theirs: Factors) -> bool:
        """Whether two square arguments were flattened, as `a.reshape(-1)` and `b.T.reshape(-1)`."""
        both = ours + theirs
        if len(ours) != 2 or len(set(sizes_of(both))) > 1:
            return False
        if not all(map(self._is_data, both)) or not any(map(_is_rows, both)):
            return False
        # With a dimension in common, the other tests know the answer for sure.
        if any(one.is_akin(other) for one, other in itertools.product(ours, theirs)):
            return False
        slow, fast, *their_axes = (dimension.axis for dimension in dimensions(both))
        return slow != fast and their_axes == [fast, slow]

    def _is_taken_for_data(self, meeting: Meeting) -> bool:
        """Whether an axis that was pieced together meets whole axes of an argument.

        So it does when states of `(time, batch)` are reshaped to meet labels of `(batch, time)`.
        """
        made_by, given = meeting.first.order.made_by, meeting.second.order.factors
        if made_by is None or not made_by.moves_a_border or meeting.at.op == "scan_in":
            return False
        if not all(map(self._is_data, given)) or not self._holds_rows(made_by):
            return False
        if _shuffles_pixels_in_place(made_by):  # It is wrong if it meets an image of the new size.
            height, width, *_ = made_by.sizes
            return (height, width) in itertools.pairwise(meeting.second.value.shape)
        # A reshape stands in for a transpose only if that would have given the argument's axes.
        if not Counter(sizes_of(given)) <= Counter(sizes_of(made_by.factors)):
            return False
        is_grouped_alike = sizes_of(given) == sizes_of(meeting.first.order.factors)
        if is_grouped_alike and len(given) > 1:
            return False
        if made_by.axes is None or _has_rows_between_features(made_by):
            return True
        if all(map(_is_features, meeting.first.order.factors)):  # Groups meet their own scales.
            return False
        if _is_features(made_by.factors[-1]):  # Frames are stacked onto features on purpose.
            return False
        return not _feeds_a_layer(meeting.at)  # Inside a network, windows meet their own tables.

    def _is_data(self, factor: Factor) -> bool:
        """Whether `factor` is a whole axis of an argument that is no parameter or state."""
        if factor.dimension is None or not factor.is_whole:
            return False
        source = factor.dimension.source
        return factor.origin is Origin.DATA and source.op == "input" and source not in self._stored

    def _holds_rows(self, made_by: Regrouping) -> bool:
        """Whether the regrouping took more than weights, noise or tables."""
        for dimension in dimensions(made_by.factors):
            if dimension.origin not in (Origin.DATA, Origin.DERIVED):
                continue
            if dimension.is_rows or dimension.source not in self._stored:
                return True
        return False

    def _takes_rows_for_features(self, use: SummedAxis) -> bool:
        """Whether a layer's features are pieces of rows, as when NCHW is reshaped to NHWC."""
        made_by = use.order.made_by
        if made_by is None or made_by.value.op != "reshape":
            return False
        if not self._holds_rows(made_by):
            return False
        if use.at.op == "conv_general_dilated" and _shuffles_pixels_in_place(made_by):
            return len(use.at.shape) > 3  # Only a convolution of images reads two spatial axes.
        if not made_by.imitates_a_transpose:
            return False
        if use.with_weights:
            return _has_rows_between_features(made_by) or _tears(made_by)
        # Sums over rows in any order are fine, as when tokens are sent to experts.
        return _tears(made_by) and any(map(_is_features, made_by.factors))

    def _pools_the_wrong_rows(self, use: SummedAxis) -> bool:
        """Whether `(examples, samples)` are merged, split the other way round, and pooled.

        So they are in `model(repeat(x, samples, 0)).reshape(samples, examples).mean(0)`.
        """
        split = use.order.made_by
        if split is None or not self._holds_rows(split) or any(map(_is_features, split.factors)):
            return False
        # Examples lead. A later axis is one of an image, whose windows may have any size.
        if not split.value.shape[:2] == split.sizes == sizes_of(split.factors)[::-1]:
            return False
        if any(factor.origin is Origin.JOINED for factor in split.factors):
            return False  # Two batches that were concatenated are one longer batch.
        # Minibatches are cut in any order, and a loop or a `vmap` then pools each by itself.
        if use.at.scope.loops != split.value.scope.loops:
            return False
        if use.at.is_mapped != split.value.is_mapped:
            return False
        if has_copies(split.factors):
            return True
        if _is_broadcast_back(use.at):
            return False  # Any group of rows will do for normalising, as in a ghost batch norm.
        # Rows that were merged only to be cut again may be dealt out to groups on purpose.
        merges = [earlier.value for earlier in split.earlier]
        return bool(merges) and ops.original(split.value) not in map(ops.original, merges)

    def _are_heads_for_rows(self, ours: Order, theirs: Order) -> bool:
        """Whether heads meet tokens, since a reshape merged the tokens into the features instead.

        That is a merge of heads without its transpose, when there are as many heads as tokens.
        """
        (heads,), (tokens,) = ours.factors, theirs.factors
        if ours.made_by is None or heads.origin is not Origin.LEARNED:
            return False
        if heads.is_akin(tokens) or not _is_whole_rows(tokens):
            return False
        for order in self._orders[ours.made_by.value]:
            if any(map(tokens.is_akin, order.factors)) and _is_features(order.factors[-1]):
                return True
        return False

    def _is_swapped_back(self, meeting: Meeting) -> bool:
        """Whether rows of equal sizes that a reshape or a scan laid out meet their transpose."""
        (ours,), (theirs,) = meeting.first.order.factors, meeting.second.order.factors
        if meeting.second.order.made_by or ours.is_akin(theirs):
            return False
        if not _is_whole_rows(ours) or not _is_whole_rows(theirs):
            return False
        # Along another axis of the same operation, the two must meet the other way round.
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
        """Whether both sides have the same rows, and the first has them in another place."""
        ours, theirs = meeting.first.order, meeting.second.order
        around = ours.made_by.around if ours.made_by else ()
        for (expected, step), own in itertools.product(placed(theirs.factors), around):
            shared = expected.shared(own)
            if shared is None or _is_features(shared):
                continue
            # On the second side, successive positions of `shared` lie this far apart.
            place = step * shared.stride // expected.stride
            if _is_in_place(shared, place, ours.factors):
                continue
            if has_copies(ours.factors) and _is_spread_across_groups(shared, expected, ours):
                return True
            found = _at(ours.factors, place, shared.size)
            if found and self._is_wrong_in_place_of(meeting, shared, found[0]):
                return True
        return False

    def _is_wrong_in_place_of(self, meeting: Meeting, own: Factor, found: Factor) -> bool:
        """Whether the first side is wrong to have `found` where the second has `own`."""
        if found.is_whole and own.is_whole and found.size == own.size:
            return self._is_misplaced_among_equals(meeting, own, found)
        # A permutation of one axis, as in a butterfly, is suspect only for examples or tokens.
        return _is_rows(own) or not found.is_akin(own)

    def _is_misplaced_among_equals(self, meeting: Meeting, own: Factor, found: Factor) -> bool:
        """The same for two axes of one size, which may list the same things, as pairs do."""
        ours, theirs = meeting.first.order.factors, meeting.second.order.factors
        if not _is_rows(own) or not any(map(own.is_akin, ours)):
            return False
        if any(map(found.is_akin, theirs)):
            # The two have changed places. An array may meet its own transpose, as in `h + h.T`.
            return ops.original(meeting.first.value) is not ops.original(meeting.second.value)
        if not has_copies(theirs) or _has_sibling(found, ours):
            return False
        # Whoever uses both a `repeat` and a `tile` of an array wants all pairs.
        return not any(_are_mirrored(theirs, side.order.factors) for side in self._sides())

    def _sides(self) -> Iterator[Side]:
        for meeting in self._orders.meetings:
            search.spend(1)
            yield from (meeting.first, meeting.second)


def _suspiciousness(side: Side) -> tuple[int, ...]:
    """Ranks two merges for blame: a `repeat` or a `tile`, then the fewer axes, then the later.

    The side with fewer axes is the labels.
    """
    if side.order.made_by is None:
        return ()
    value = side.order.made_by.value
    return has_copies(side.order.factors), -len(value.shape), value.order


def _is_rows(factor: Factor) -> bool:
    return factor.dimension is not None and factor.dimension.is_rows


def _is_whole_rows(factor: Factor) -> bool:
    return factor.is_whole and _is_rows(factor)


def _is_features(factor: Factor) -> bool:
    return factor.dimension is not None and factor.dimension.is_features


def _at(factors: Factors, place: int, size: int) -> list[Factor]:
    """The factors that vary among `size` positions which lie `place` apart."""
    varying = []
    for factor, step in placed(factors):
        overlaps = step < place * size and place < step * factor.size
        if factor.dimension and overlaps:
            varying.append(factor)
    return varying


def _is_in_place(digit: Factor, place: int, factors: Factors) -> bool:
    """Whether `factors` have `digit` too, with its successive positions `place` apart."""
    return any(
        factor.shared(digit) and step * digit.stride == place * factor.stride
        for factor, step in placed(factors)
    )


def _is_spread_across_groups(groups: Factor, rows: Factor, copied: Order) -> bool:
    """Whether a figure for each group of `rows` is copied to the rows of other groups.

    So it is in `rewards - tile(rewards.reshape(3, 4).mean(1), 4)`.
    """
    if groups.is_whole or not rows.is_whole:
        return False
    if groups.size**2 == rows.size:  # The rows may be a matrix, with a figure for each column.
        return False
    return groups in copied.factors


def _has_sibling(factor: Factor, factors: Factors) -> bool:
    """Whether another of `factors` has the size of `factor`, and comes from the same argument."""
    ours = factor.dimension
    if ours is None:
        return False
    kind = (ours.source, ours.size, ours.is_slice)
    others = (other for other in dimensions(factors) if other is not ours)
    return any((other.source, other.size, other.is_slice) == kind for other in others)


def _are_mirrored(first: Factors, second: Factors) -> bool:
    """Whether they have the same factors in reverse order, as a `repeat` and a `tile` do."""
    if len(first) != len(second):
        return False
    pairs = zip(first, reversed(second), strict=True)
    return all(one.is_akin(other) or one.dimension is other.dimension for one, other in pairs)


def _is_taken_for_a_lost_factor(ours: Order, theirs: Order) -> bool:
    """Whether an axis that was pieced together meets one of the factors that went into it.

    So it does in `x + x.swapaxes(0, 1).reshape(x.shape)`.
    """
    made_by = ours.made_by
    if made_by is None or not made_by.moves_a_border or len(theirs.factors) != 1:
        return False
    (expected,) = theirs.factors
    lost = [factor for factor in made_by.factors if expected.shared(factor)]
    if made_by.axes is None:  # No factor came through the reshape whole.
        return bool(lost)
    return expected.is_whole and any(factor.is_whole for factor in lost)


def _are_merged_differently(first: Order, second: Order) -> bool:
    """Whether both were merged from axes of the same sizes, in different orders.

    So are `x.reshape(-1, features)` and `labels.T.reshape(-1)`.
    """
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
        if (one.size, step) in their_slots or (other.size, other_step) in our_slots:
            continue  # An axis of that size is in the same place on the other side.
        if _at(theirs, step, one.size):  # Copies in its place would fit any order.
            return True
    return False


def _can_be_the_same(one: Factor, other: Factor, ours: Factors) -> bool:
    """Whether `one`, a whole axis of data or of a table, has its counterpart in `other`."""
    if not one.is_whole or _is_features(one):
        return False
    if other.dimension is None:  # Labels are copied once for each view of an example.
        return one.origin is Origin.DATA
    if one.origin is Origin.DATA:
        return other.is_whole and other.origin in _LISTS
    # Rotary angles are copied to fit the halves, or the pairs, that are cut from the features.
    if one.origin is not Origin.TABLE or not has_copies(ours):
        return False
    is_part = other.dimension.is_slice or not other.is_whole
    return is_part and other.origin in (Origin.DATA, Origin.LEARNED)


def _tears(made_by: Regrouping) -> bool:
    """Whether a new axis starts within one factor and ends within another."""
    if not made_by.moves_a_border:
        return False
    if made_by.axes is None:  # It cut where no factor can be divided.
        return True
    for axis in made_by.axes:
        if len(axis) > 1 and axis[0] not in made_by.factors and axis[-1] not in made_by.factors:
            return True
    return False


def _has_rows_between_features(made_by: Regrouping) -> bool:
    """Whether the regrouping merged across tokens, as in axes of `(heads, time, width)`."""
    factors = made_by.factors
    is_enclosed = factors[0].origin is factors[-1].origin is Origin.LEARNED
    return is_enclosed and any(map(_is_rows, factors[1:-1]))


def _shuffles_pixels_in_place(made_by: Regrouping) -> bool:
    """Whether a reshape spread channels over both axes of an image, with no transpose."""
    if not made_by.moves_a_border or len(made_by.factors) != 3:
        return False
    height, width, channels = made_by.factors
    if not (_is_rows(height) and _is_rows(width) and channels.origin is Origin.LEARNED):
        return False
    scale = made_by.sizes[0] // height.size
    if scale < 2 or made_by.sizes[:2] != (scale * height.size, scale * width.size):
        return False
    # With the whole width in the first axis, it only flattens the image and splits the channels.
    return scale % width.size != 0


def _is_broadcast_back(statistic: Value) -> bool:
    """Whether a reduction's result meets an array of the shape that it was taken over."""
    later = search.downstream(statistic, ops.ENTRYWISE)
    return any(x.shape == statistic.inputs[0].shape and not x.is_backward for x in later)


def _feeds_a_layer(value: Value) -> bool:
    def later(earlier: Value) -> list[Value]:
        return [user for user in earlier.users if not user.is_backward]

    return any(map(ops.is_layer, search.reach(later(value), later)))
