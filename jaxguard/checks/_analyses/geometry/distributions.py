"""What becomes of a softmax: along which of its axes labels pick from it, or it weighs a sum."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from jaxguard._core import versions
from jaxguard._ir.counters import literal
from jaxguard._ir.links import Axis, Indexed, Kept, Reduced, Regrouped, Shifted, is_array_axis
from jaxguard._ir.nodes import Value
from jaxguard._ir.primitives import ELEMENTWISE
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.data import losses
from jaxguard.checks._analyses.data.losses import Softmax
from jaxguard.checks._analyses.geometry import indices
from jaxguard.checks._analyses.source import intent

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
    CLASSES = auto()
    """`axes` are taken for its classes: the best is chosen, or targets score the whole array."""
    RESULT = auto()
    """It is returned, or meets labels entry by entry."""


class Reading(NamedTuple):
    """One thing that is done with a softmax, by the operation `at`.

    Attributes:
        axes: The axes of the logits along which it is done.
        other: The labels, the targets or the values that the softmax meets.
        along_own: Whether `other` varies along the softmax's own axis.
    """

    role: SoftmaxUse
    at: Value
    axes: frozenset[int] = frozenset()
    other: Value | None = None
    along_own: bool = False


class _Descendant(NamedTuple):
    """A value that is computed from a softmax, and what has happened to it on the way.

    Attributes:
        axes: Where the axes of the logits are in `value`.
        is_log: Whether it holds logarithms of probabilities.
        other: The array that it has been multiplied by, if any.
        along_own: Whether `other` varies along the softmax's own axis.
        is_summed: Whether it has been summed along another axis than its own.
    """

    value: Value
    axes: Axes
    is_log: bool
    other: Value | None = None
    along_own: bool = False
    is_summed: bool = False


def moved(axes: Axes, operand: Value, user: Value) -> Axes:
    """Where the axes of `operand` are in `user`."""
    if user.op in ELEMENTWISE:  # An axis that is broadcast is no longer the same.
        return frozenset((old, new) for old, new in axes if operand.shape[new] == user.shape[new])
    moves: list[tuple[Axis, Axis]] = []
    for link in user.links():
        if isinstance(link, Regrouped) and user.inputs[link.operand] is operand:
            moves += itertools.product(link.sources, link.targets)
        elif isinstance(link, Kept | Shifted) and user.inputs[link.operand] is operand:
            moves.append((link.source, link.target))
    later = set()
    for (origin, axis), (source, target) in itertools.product(axes, moves):
        if source == axis and is_array_axis(target):
            later.add((origin, int(target)))
    return frozenset(later)


def _moved_along(axes: Axes, way_back: Sequence[Value]) -> Axes:
    """Where the axes of the last of these values are in the first, which is computed from it."""
    for operand, user in itertools.pairwise(reversed(way_back)):
        axes = moved(axes, operand, user)
    return axes


def _unmoved(axes: Iterable[int]) -> Axes:
    return frozenset((axis, axis) for axis in axes)


class Surroundings:
    """What the readings of one softmax need to know of the rest of the program.

    Attributes:
        log_probabilities: The result of each log-softmax.
        mixtures: Each log-sum-exp of a sum of two terms, by that sum.
    """

    def __init__(self, softmaxes: Collection[Softmax], outputs: Iterable[Value]) -> None:
        self.outputs = set(outputs)
        self.log_probabilities = {each.result for each in softmaxes if each.is_log}
        totals = [each for each in softmaxes if each.result.op == "log"]
        self.mixtures = {each.logits: each for each in totals if each.logits.op in ops.SUMS}


def is_misaligned(softmax: Softmax) -> bool:
    """Whether its sums come back along another axis, as in a square `e / e.sum(-1)`."""
    if softmax.result.op not in ("div", "sub"):
        return False
    if softmax.result.op == "div" and softmax.result.inputs[0].op != "exp":
        return False  # `(e.T / e.sum(1)).T` is right.
    kept = [axis for axis in range(len(softmax.result.shape)) if axis not in softmax.axes]
    axes = frozenset((axis, place) for place, axis in enumerate(kept))
    # The way from the sum to the quotient, through its logarithm and the maximum that is put back.
    way = [softmax.result.inputs[1]]
    while way[-1] is not softmax.total:
        if way[-1].op not in ops.COPIES | _RESCALINGS | {"abs"}:
            return False
        way.append(way[-1].inputs[0])
    places = _moved_along(axes, way)
    return any(axis != place and way[0].shape[place] != 1 for axis, place in places)


class Readings:
    """The readings of one softmax, nearest first.

    Attributes:
        is_single: Whether the softmax runs over a single entry.
    """

    def __init__(self, softmax: Softmax, surroundings: Surroundings) -> None:
        self._softmax, self._surroundings = softmax, surroundings
        self._own = frozenset(softmax.axes)
        self._shape = softmax.total.inputs[0].shape
        self.is_single = all(self._shape[axis] == 1 for axis in self._own)

    def __iter__(self) -> Iterator[Reading]:
        result = self._softmax.result
        if result.shape != self._shape or result.op == "log":  # It is a log-sum-exp by itself.
            yield from self._of_normaliser()
            return
        axes = _unmoved(range(len(self._shape)))
        if result.op == "div":  # The numerator may be transposed, as in `(e.T / e.sum(1)).T`.
            axes = _moved_along(axes, list(search.upstream(result.inputs[0], ops.COPIES)))
        queue, seen = [_Descendant(result, axes, self._softmax.is_log)], {result}
        for step in queue:
            search.spend(1)
            if step.value in self._surroundings.outputs and step.other is None:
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
        """The readings of a cross-entropy that is spelt `logsumexp(logits) - logits[label]`."""
        if not self.is_single:
            return
        for pick in search.uses(self._softmax.logits):
            if pick.op == "gather" and losses.label_origin(pick.inputs[1]):
                yield Reading(SoftmaxUse.LABELS, pick, self._own)

    def _follow(self, step: _Descendant, user: Value) -> Iterator[Reading | _Descendant]:
        """What `user` does with `step`: it reads it, passes it on, or both. Else the way ends."""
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
            yield self._rearranged(step, user)
        elif user.op in _RESCALINGS:
            yield from self._rescaled(step, user)
        elif user.op in ("argmax", "top_k") and step.other is None:
            yield from self._ranked(step, user)

    def _ranked(self, step: _Descendant, best: Value) -> Iterator[Reading]:
        last = len(step.value.shape) - 1
        axes = best.params["axes"] if best.op == "argmax" else [best.params.get("axis", last)]
        along = self._origins(step, axes)
        # After a softmax over tokens, the best along another axis may be a token's slot or head.
        if 0 in self._own and along and along.isdisjoint(self._own) and not self.is_single:
            yield Reading(SoftmaxUse.CLASSES, best, along)

    def _rearranged(self, step: _Descendant, user: Value) -> Reading | _Descendant:
        later = step._replace(value=user, axes=moved(step.axes, step.value, user))
        # Entries that are taken one by one are summed by a Python loop or by a scan.
        is_taken_apart = all(user.shape[axis] == 1 for axis in self._own_axes(later))
        if is_taken_apart and not self.is_single:
            return Reading(SoftmaxUse.PROPER, user)
        return later

    def _rescaled(self, step: _Descendant, user: Value) -> Iterator[Reading | _Descendant]:
        arrays = [x for x in user.inputs if x is not step.value and not ops.is_scalar(x)]
        if not arrays:  # As in `log(p + 1e-8)`.
            is_log = {"log": True, "exp": False}.get(user.op, step.is_log)
            yield step._replace(value=user, is_log=is_log)
            return
        if user.op == "add" and intent.jax_function(arrays[0]) == versions.GUMBEL:
            yield step._replace(value=user)  # It is sampled from, as the best after noise.
            return
        if step.is_log and (mixture := self._surroundings.mixtures.get(user)):
            yield self._mixed(step, mixture)
            return
        if user.op != "sub" or step.other is not None or arrays[0].shape != step.value.shape:
            return
        if step.is_log:  # A divergence takes the difference of two logarithms.
            yield step._replace(value=user)
        elif losses.label_origin(arrays[0]):  # As in `(p - targets) ** 2`.
            yield Reading(SoftmaxUse.RESULT, user)

    def _mixed(self, step: _Descendant, mixture: Softmax) -> Reading:
        """The reading of `logsumexp(log_weights + log_densities)`, which is a weighted sum."""
        terms = step._replace(axes=moved(step.axes, step.value, mixture.logits))
        along = self._origins(terms, mixture.axes)
        if not along or along & self._own:
            return Reading(SoftmaxUse.PROPER, mixture.total)
        densities = ops.other_operand(mixture.logits, step.value)
        along_own = any(densities.shape[axis] != 1 for axis in self._own_axes(step))
        return Reading(SoftmaxUse.WEIGHTS, mixture.total, along, densities, along_own)

    def _own_axes(self, step: _Descendant) -> list[int]:
        """Where the axes that the softmax runs along are in `step`."""
        return [axis for origin, axis in step.axes if origin in self._own]

    def _origins(self, step: _Descendant, axes: Collection[object]) -> frozenset[int]:
        """The axes of the logits that have become these `axes` of `step`."""
        return frozenset(origin for origin, axis in step.axes if axis in axes)

    def _multiplied(self, step: _Descendant, product: Value) -> Iterator[Reading | _Descendant]:
        value = step.value
        later = step._replace(value=product, axes=moved(step.axes, value, product))
        other = product.inputs[0]  # The condition of a `where` acts as a factor.
        if product.op == "mul":
            other = ops.other_operand(product, value)
        if ops.is_scalar(other) or step.is_summed:
            yield later
            return
        if chosen := self._one_hot(step, product, other, _unmoved(range(len(other.shape)))):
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
        """The reading at `at`, if `labels` are one-hot and choose among log-probabilities.

        `partners` pair each axis of `labels` with the axis of `step` that it goes with.
        """
        if not (step.is_log or _is_logged(at) or _is_overlap(at, labels)):
            return None
        classes, rows = _one_hot_axes(labels)
        along = self._origins(step, [ours for theirs, ours in partners if theirs in classes])
        across = self._origins(step, [ours for theirs, ours in partners if theirs in rows])
        return self._choice(at, labels, along, across)

    def _choice(
        self, at: Value, labels: Value, along: frozenset[int], across: frozenset[int]
    ) -> Reading | None:
        """The reading of labels that choose `along` some axes, once for each position `across`."""
        # If the labels differ along the softmax's own axis, that axis lists examples. A softmax
        # with `axis=None` runs along those and along the classes as well.
        spans_examples = bool((across - along) & self._own)
        if spans_examples:
            return Reading(SoftmaxUse.LABELS, at, along, labels) if along else None
        if along & self._own:
            return Reading(SoftmaxUse.LABELS if self.is_single else SoftmaxUse.PROPER, at, along)
        # One choice for the whole distribution takes a position of a sequence, and is no label.
        return None

    def _picked(self, step: _Descendant, pick: Value) -> Iterator[Reading | _Descendant]:
        labels, chosen, counted, is_ranked = _lookup(pick)
        along, across = self._origins(step, chosen), self._origins(step, counted)
        if self.is_single and not chosen and losses.label_origin(labels):
            along = self._own  # The only class is taken whole, whatever the label.
        # Labels pick a logarithm, or a probability whose logarithm is taken. A router does not.
        is_scored = (step.is_log or _is_logged(pick)) and not is_ranked
        if is_scored and (choice := self._choice(pick, labels, along, across)):
            yield choice
            return
        later = step._replace(value=pick, axes=moved(step.axes, step.value, pick))
        if self._own_axes(later):
            yield later
        elif self._own_axes(step):  # An axis of one entry may have been broadcast away before.
            yield Reading(SoftmaxUse.PROPER, pick)

    def _summed(self, step: _Descendant, total: Value) -> Iterator[Reading | _Descendant]:
        side = total.inputs.index(step.value)
        if total.op == "dot_general" and not step.is_summed:  # It multiplies before it sums.
            other, partners = total.inputs[1 - side], _partners(total, side)
            if chosen := self._one_hot(step, total, other, partners):
                yield chosen
                return
            along_own = any(ours in self._own_axes(step) for _, ours in partners)
            step = step._replace(other=other, along_own=along_own)

        along = self._origins(step, _summed_axes(total, side))
        if self._scores_a_whole_batch(step, along):
            yield Reading(SoftmaxUse.CLASSES, total, frozenset({len(self._shape) - 1}))
        elif along & self._own:
            # A cross-entropy is complete once it is summed. What follows is the mean of a batch.
            is_batch_mean = step.is_summed and step.other in self._surroundings.log_probabilities
            # Their plain sum is a constant, which nobody who meant this axis would compute.
            is_constant = step.value is self._softmax.result and total.op == "reduce_sum"
            if not is_batch_mean and not is_constant:
                yield Reading(SoftmaxUse.PROPER, total)
        elif along and not step.is_summed and _is_divisor(total):
            yield Reading(SoftmaxUse.PROPER, total)  # Slot attention normalises again.
        # A plain sum along another axis, such as the load of each expert, weighs nothing.
        elif not along or step.other is not None:
            yield from self._summed_across(step, total, along)

    def _scores_a_whole_batch(self, step: _Descendant, along: frozenset[int]) -> bool:
        """Whether targets score a softmax that spans the leading axis, in one sum with the last.

        So they do in `mean(targets * (logits - logsumexp(logits)))`, which names no axis.
        """
        last = len(self._shape) - 1
        if not step.is_log or step.other is None or not losses.label_origin(step.other):
            return False
        # Of three axes, a softmax along the first alone may run over time.
        spans_batch = 0 in self._own and (last == 1 or last in self._own)
        if not spans_batch or last == 0 or 1 in (self._shape[0], self._shape[last]):
            return False
        return last in along and not along.isdisjoint(self._own)

    def _summed_across(
        self, step: _Descendant, total: Value, along: frozenset[int]
    ) -> Iterator[Reading | _Descendant]:
        """The readings of a sum `along` axes of the logits that the softmax does not run along."""
        along = frozenset(axis for axis in along if self._shape[axis] != 1)
        # Only the first sum tells which axis was meant. A mean runs over the batch.
        if along and not step.is_summed and not _is_mean(total):
            if step.is_log:
                yield Reading(SoftmaxUse.TARGETS, total, along, step.other)
                return
            yield Reading(SoftmaxUse.WEIGHTS, total, along, step.other, step.along_own)
        axes = moved(step.axes, step.value, total)
        yield step._replace(value=total, axes=axes, is_summed=step.is_summed or bool(along))


class _Lookup(NamedTuple):
    """What the indices of a gather do. In `p[arange(n), labels]`, axis 1 is chosen and 0 counted.

    Attributes:
        is_ranked: Whether a sort or a top-k gave the indices that choose.
    """

    labels: Value
    chosen: list[Axis]
    counted: list[Axis]
    is_ranked: bool


def _lookup(pick: Value) -> _Lookup:
    labels, is_ranked = pick.inputs[-1], False
    chosen: list[Axis] = []
    counted: list[Axis] = []
    for link in pick.links():
        if isinstance(link, Indexed):
            column = indices.column(pick.inputs[link.by], link.column)
            index = indices.written(column)
            if index.op in ("iota", "constant"):
                counted.append(link.source)
            else:
                chosen.append(link.source)
                labels = column
                is_ranked |= index.op in _RANKINGS
        elif isinstance(link, Kept) and link.operand == 0 and _varies(pick, link):
            counted.append(link.source)
    return _Lookup(labels, chosen, counted, is_ranked)


def _summed_axes(total: Value, side: int) -> list[Axis]:
    sums = [link for link in total.links() if isinstance(link, Reduced)]
    return [link.source for link in sums if link.operand == side]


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
    axes = _moved_along(_unmoved(classes | rows), chain)
    return {new for old, new in axes if old in classes}, {new for old, new in axes if old in rows}


def _is_overlap(product: Value, labels: Value) -> bool:
    """Whether given labels score plain probabilities, as in a Dice loss's `sum(p * one_hot(y))`."""
    users = [user for user in product.users if not user.is_backward]
    is_only_summed = product.op == "mul" and all(user.op == "reduce_sum" for user in users)
    return is_only_summed and losses.label_origin(labels) is not None


def _is_logged(value: Value) -> bool:
    """Whether the logarithm of `value` is taken later on."""
    through = ops.COPIES | {"reduce_sum", "select_n", "add", "max", "min", "clamp"}

    def later(earlier: Value) -> list[Value]:
        # Only a guard such as `+ 1e-8` may come between, and no residual stream.
        users = [user for user in earlier.users if user.op in through]
        return [u for u in users if u.op != "add" or any(map(ops.is_scalar, u.inputs))]

    return any(user.op == "log" for each in search.reach([value], later) for user in each.users)


def _is_mean(total: Value) -> bool:
    """Whether the sum is divided by the number of its terms."""
    if total.op != "reduce_sum":
        return False
    count = ops.size(total.inputs[0].shape) // max(ops.size(total.shape), 1)
    divisors = (user.inputs[1] for user in search.uses(total) if user.op == "div")
    return count in map(literal, divisors)


def _is_divisor(total: Value) -> bool:
    """Whether something is divided by `total`, or by `maximum(total, eps)` or `total + eps`."""
    for floored in search.downstream(total, ops.COPIES | {"max", "clamp", "select_n"}):
        sums = [user for user in floored.users if user.op == "add"]
        for guarded in (floored, *sums):
            if any(map(ops.is_divisor, search.downstream(guarded, ops.COPIES))):
                return True
    return False
