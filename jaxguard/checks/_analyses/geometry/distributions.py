"""What becomes of a softmax: along which of its axes labels pick from it, or it weighs a sum."""

from collections.abc import Collection, Iterator
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from jaxguard._ir.counters import literal
from jaxguard._ir.links import Axis, Indexed, Kept, Reduced, Regrouped, Shifted, is_array_axis
from jaxguard._ir.nodes import Value
from jaxguard._ir.primitives import ELEMENTWISE
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.data import losses
from jaxguard.checks._analyses.data.losses import Softmax
from jaxguard.checks._analyses.geometry import indices

Axes: TypeAlias = frozenset[tuple[int, int]]
"""Pairs of an axis of the logits and an axis of a later value that it has become."""

_MOVES = ops.COPIES | {"slice", "split", "rev", "pad"}
_RESCALINGS = frozenset({"neg", "log", "exp", "max", "min", "clamp", "add", "sub", "div"})
_SUMS = frozenset({"reduce_sum", "dot_general"})
_RANKINGS = frozenset({"top_k", "approx_top_k", "sort"})


class SoftmaxUse(Enum):
    PROPER = auto()
    """It is summed or picked from along its own axis, or normalised again along another."""
    LABELS = auto()
    """Integer labels, or their one-hot encoding, choose along `axes`. They are `other`."""
    TARGETS = auto()
    """Its logarithm is multiplied by given targets, and summed along `axes`."""
    WEIGHTS = auto()
    """It multiplies the array `other`, and the product is summed along `axes`."""
    RESULT = auto()
    """It is returned, or meets labels entry by entry."""


class Reading(NamedTuple):
    """One thing that is done with a softmax. `axes` are axes of its logits.

    Attributes:
        along_own: Whether `other` varies along the softmax's own axis.
    """

    role: SoftmaxUse
    at: Value
    axes: frozenset[int] = frozenset()
    other: Value | None = None
    along_own: bool = False


class _Descendant(NamedTuple):
    """A value on the way from a softmax, which may by now have multiplied `other`."""

    value: Value
    axes: Axes
    is_log: bool
    other: Value | None = None
    along_own: bool = False
    is_summed: bool = False


def moved(axes: Axes, operand: Value, user: Value) -> Axes:
    """Where the axes of `operand` are in `user`."""
    if user.op in ELEMENTWISE:
        return frozenset(pair for pair in axes if operand.shape[pair[1]] == user.shape[pair[1]])
    targets = []
    for link in user.links():
        if isinstance(link, Regrouped) and user.inputs[link.operand] is operand:
            targets += [(source, target) for source in link.sources for target in link.targets]
        elif isinstance(link, Kept | Shifted) and user.inputs[link.operand] is operand:
            targets.append((link.source, link.target))
    return frozenset(
        (origin, int(target))
        for origin, axis in axes
        for source, target in targets
        if source == axis and is_array_axis(target)
    )


class Readings:
    """The readings of one softmax, nearest first."""

    def __init__(self, softmax: Softmax, outputs: Collection[Value]) -> None:
        self._softmax, self._outputs = softmax, outputs
        self._own = frozenset(softmax.axes)
        self._shape = softmax.total.inputs[0].shape
        self.is_single = all(self._shape[axis] == 1 for axis in self._own)

    def __iter__(self) -> Iterator[Reading]:
        result = self._softmax.result
        if result.shape != self._shape or result.op == "log":
            yield from self._of_normaliser()
            return
        axes = frozenset((axis, axis) for axis in range(len(self._shape)))
        queue, seen = [_Descendant(result, axes, self._softmax.is_log)], {result}
        for step in queue:
            search.spend(1)
            if step.value in self._outputs and step.other is None:
                yield Reading(SoftmaxUse.RESULT, step.value)
            for user in step.value.users:
                if user in seen or user.is_backward:
                    continue
                seen.add(user)
                for outcome in self._follow(step, user):
                    if isinstance(outcome, Reading):
                        yield outcome
                    else:
                        queue.append(outcome)

    def _of_normaliser(self) -> Iterator[Reading]:
        """A cross-entropy that is spelt `logsumexp(logits) - logits[label]`."""
        if not self.is_single:
            return
        for pick in search.uses(self._softmax.logits):
            if pick.op == "gather" and losses.label_origin(pick.inputs[1]):
                yield Reading(SoftmaxUse.LABELS, pick, self._own)

    def _follow(self, step: _Descendant, user: Value) -> Iterator[Reading | _Descendant]:
        value = step.value
        if user.op in _SUMS:
            yield from self._summed(step, user)
        elif user.op in ("gather", "dynamic_slice") and user.inputs[0] is value:
            yield from self._picked(step, user)
        elif user.op in ("mul", "select_n"):
            yield from self._multiplied(step, user)
        elif user.op == "reshape" and step.is_summed:
            return  # Heads are merged for the next layer, which is no sum of the weights.
        elif user.op in _MOVES or user.op == "unstack":
            later = step._replace(value=user, axes=moved(step.axes, value, user))
            # Entries that are taken one by one are summed by a Python loop or by a scan.
            is_taken_apart = all(user.shape[axis] == 1 for axis in self._own_axes(later))
            yield (
                Reading(SoftmaxUse.PROPER, user) if is_taken_apart and not self.is_single else later
            )
        elif user.op in _RESCALINGS:
            yield from self._rescaled(step, user)

    def _rescaled(self, step: _Descendant, user: Value) -> Iterator[Reading | _Descendant]:
        arrays = [each for each in user.inputs if each is not step.value]
        arrays = [each for each in arrays if not ops.is_scalar(each)]
        if not arrays:
            is_log = {"log": True, "exp": False}.get(user.op, step.is_log)
            yield step._replace(value=user, is_log=is_log)
        elif user.op == "sub" and step.other is None and arrays[0].shape == step.value.shape:
            if step.is_log:  # A divergence takes the difference of two logarithms.
                yield step._replace(value=user)
            elif losses.label_origin(arrays[0]):
                yield Reading(SoftmaxUse.RESULT, user)

    def _own_axes(self, step: _Descendant) -> list[int]:
        return [axis for origin, axis in step.axes if origin in self._own]

    def _origins(self, step: _Descendant, axes: Collection[object]) -> frozenset[int]:
        return frozenset(origin for origin, axis in step.axes if axis in axes)

    def _multiplied(self, step: _Descendant, product: Value) -> Iterator[Reading | _Descendant]:
        value = step.value
        later = step._replace(value=product, axes=moved(step.axes, value, product))
        other = product.inputs[0]
        if product.op == "mul":
            other = ops.other_operand(product, value)
        if ops.is_scalar(other) or step.is_summed:
            yield later
            return
        same_axes = frozenset((axis, axis) for axis in range(len(other.shape)))
        if chosen := self._one_hot(step, product, other, same_axes):
            yield chosen
        elif self.is_single and step.is_log and losses.label_origin(other):
            yield Reading(SoftmaxUse.TARGETS, product, self._own, other)
        elif product.op == "select_n" or ops.original(other).dtype == bool:  # A mask, or dropout.
            yield later
        else:
            along_own = any(other.shape[axis] != 1 for axis in self._own_axes(step))
            yield later._replace(other=other, along_own=along_own)

    def _one_hot(
        self, step: _Descendant, at: Value, labels: Value, partners: Axes
    ) -> Reading | None:
        """`partners` pair each axis of `labels` with the one of the softmax that it goes with."""
        if not (step.is_log or _is_logged(at)):
            return None
        classes, rows = _one_hot_axes(labels)
        along = self._origins(step, [ours for theirs, ours in partners if theirs in classes])
        across = self._origins(step, [ours for theirs, ours in partners if theirs in rows])
        return self._choice(at, labels, along, across)

    def _choice(
        self, at: Value, labels: Value, along: frozenset[int], across: frozenset[int]
    ) -> Reading | None:
        """Labels choose `along` some axes, and there is one for each position `across` others."""
        # With `axis=None` it runs along the classes, and along the examples as well.
        spans_examples = bool((across - along) & self._own)
        if along & self._own and not spans_examples:
            return Reading(SoftmaxUse.LABELS if self.is_single else SoftmaxUse.PROPER, at, along)
        # One choice for the whole distribution takes a position of a sequence, and is no label.
        return Reading(SoftmaxUse.LABELS, at, along, labels) if along and spans_examples else None

    def _picked(self, step: _Descendant, pick: Value) -> Iterator[Reading | _Descendant]:
        chosen: list[tuple[Axis, Value]] = []
        counted: list[tuple[Axis, Value]] = []
        labels = pick.inputs[-1]
        for link in pick.links():
            if isinstance(link, Indexed):
                column = indices.column(pick.inputs[link.by], link.column)
                index = indices.written(column)
                is_count = index.op in ("iota", "constant")
                (counted if is_count else chosen).append((link.source, index))
                labels = labels if is_count else column
            elif isinstance(link, Kept) and link.operand == 0 and _varies(pick, link):
                counted.append((link.source, pick))
        along = self._origins(step, [axis for axis, _ in chosen])
        across = self._origins(step, [axis for axis, _ in counted])
        later = step._replace(value=pick, axes=moved(step.axes, step.value, pick))
        is_scored = step.is_log or _is_logged(pick)
        if self.is_single and not chosen and losses.label_origin(labels):
            along = self._own  # The only class is taken whole, whatever the label.
        is_ranked = any(index.op in _RANKINGS for _, index in chosen)
        if is_scored and not is_ranked and (choice := self._choice(pick, labels, along, across)):
            yield choice
        elif self._own_axes(later):
            yield later
        else:
            yield Reading(SoftmaxUse.PROPER, pick)

    def _summed(self, step: _Descendant, total: Value) -> Iterator[Reading | _Descendant]:
        value, links = step.value, total.links()
        side = total.inputs.index(value)
        summed = [
            each.source for each in links if isinstance(each, Reduced) and each.operand == side
        ]
        along = self._origins(step, summed)
        is_own = bool(along & self._own)
        if total.op == "dot_general" and not step.is_summed:
            other = total.inputs[1 - side]
            partners = _partners(total, side)
            if chosen := self._one_hot(step, total, other, partners):
                yield chosen
                return
            along_own = any(ours in self._own_axes(step) for _, ours in partners)
            step = step._replace(other=other, along_own=along_own)

        if is_own or (along and _is_divisor(total) and not step.is_summed):
            yield Reading(SoftmaxUse.PROPER, total)
        elif not along or step.other is not None:
            along = frozenset(axis for axis in along if self._shape[axis] != 1)
            is_first = bool(along) and not step.is_summed and not _is_mean(total)
            if is_first and step.is_log:
                yield Reading(SoftmaxUse.TARGETS, total, along, step.other)
                return
            if is_first:
                yield Reading(SoftmaxUse.WEIGHTS, total, along, step.other, step.along_own)
            axes = moved(step.axes, value, total)
            yield step._replace(value=total, axes=axes, is_summed=step.is_summed or bool(along))


def _partners(product: Value, side: int) -> Axes:
    """Each axis of a matmul's other operand that goes in step with one of this `side`."""
    contracted, batched = product.params["dimension_numbers"]
    theirs, ours = ([*contracted[each], *batched[each]] for each in (1 - side, side))
    return frozenset(zip(map(int, theirs), map(int, ours), strict=True))


def _varies(pick: Value, link: Kept) -> bool:
    """Whether a gather has an index for each position along an axis that it keeps."""
    return pick.op == "gather" and link.target not in pick.params["dimension_numbers"].offset_dims


def _one_hot_axes(labels: Value) -> tuple[set[int], set[int]]:
    """The axis of the classes and those of the examples, if `labels` are one-hot."""
    chain = []
    for value in losses.label_chain(labels):
        chain.append(value)
        if losses.is_one_hot(value):
            break
    else:
        return set(), set()
    hot = chain[-1]
    counter, given = sorted(hot.inputs, key=lambda each: ops.original(each).op != "iota")
    # Two ranges make a diagonal, and a ranking makes a routing table.
    if ops.original(given).op in _RANKINGS | {"iota", "constant"} or not given.shape:
        return set(), set()
    rows = {axis for axis, size in enumerate(given.shape) if size != 1}
    classes = {axis for axis, size in enumerate(counter.shape) if size != 1} - rows
    if counter.op == "iota":
        classes = {counter.params["dimension"]}
    axes = frozenset((axis, axis) for axis in classes | rows)
    for operand, user in zip(chain[::-1], chain[-2::-1], strict=False):
        axes = moved(axes, operand, user)
    return {new for old, new in axes if old in classes}, {new for old, new in axes if old in rows}


def _is_logged(value: Value) -> bool:
    through = ops.COPIES | {"reduce_sum", "select_n", "add", "max", "min", "clamp"}

    def later(earlier: Value) -> list[Value]:
        # Only a guard such as `+ 1e-8` may come between, and no residual stream.
        users = [user for user in earlier.users if user.op in through]
        return [u for u in users if u.op != "add" or any(map(ops.is_scalar, u.inputs))]

    return any(user.op == "log" for each in search.reach([value], later) for user in each.users)


def _is_mean(total: Value) -> bool:
    count = ops.size(total.inputs[0].shape) // max(ops.size(total.shape), 1)
    divisors = (user.inputs[1] for user in search.uses(total) if user.op == "div")
    return total.op == "reduce_sum" and count in map(literal, divisors)


def _is_divisor(total: Value) -> bool:
    for value in search.downstream(total, ops.COPIES | {"max", "clamp", "select_n"}):
        guarded = [value, *(user for user in value.users if user.op == "add")]
        for each in guarded:
            for copy in search.downstream(each, ops.COPIES):
                if any(user.op == "div" and user.inputs[1] is copy for user in copy.users):
                    return True
    return False
