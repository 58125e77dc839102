"""Which entries of each value may read some chosen entries, and which surely do.

"Surely" means for ordinary numbers: there is a path that no constant mask closes, that no data can
close, and along which nothing is subtracted or normalised away again. Dropout leaves a path open.
Noise, a maximum, a comparison and an index that data decides make it doubtful.
One cancellation is not seen: the score of the only entry that a softmax leaves open has no effect.
"""

import collections
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

from jaxguard._ir import primitives
from jaxguard._ir.links import Axis
from jaxguard._ir.nodes import Operation, Subgraph, Value
from jaxguard._ir.primitives import Kind
from jaxguard._ir.solver import Forward
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.data import losses
from jaxguard.checks._analyses.dependence import cancelling, gates, moves, regions, turns
from jaxguard.checks._analyses.dependence.cancelling import Cancellation
from jaxguard.checks._analyses.dependence.folding import Patterns
from jaxguard.checks._analyses.dependence.moves import ENTRYWISE, MOVES, moved_operands, signature
from jaxguard.checks._analyses.dependence.patterns import IRREGULAR, Nature, Pattern
from jaxguard.checks._analyses.dependence.regions import EVERYWHERE, Reach, Region
from jaxguard.checks._analyses.dependence.spreading import Spreader

Readers: TypeAlias = tuple[Reach, ...]
"""A `Reach` for each of the chosen entries, or none at all if the value reads none of them."""

_UNDERFLOWING = frozenset({"exp", "exp2", "logistic"})
_GATED = ops.SUMS | ops.CHOICES | _UNDERFLOWING | {"mul", "div"}
"""A zero, a huge number or a mask can stop what an operand of theirs reads."""
_ARITHMETIC = ops.SUMS | {"mul", "div", "max", "min"}
_FLAGS = ops.COMPARISONS | {"is_finite", "and", "or", "xor", "not"}
_TRANSPARENT = ENTRYWISE - _GATED - _FLAGS
"""Their result reads just what their operands read."""
_SUMMING = ops.MATMULS | ops.SHARD_SUMS | {"reduce_sum", "reduce_window_sum", "reduce_prod"}
_SUMMING |= {"cumsum", "cumprod", "cumlogsumexp", "scatter-add"}
_SURE = _SUMMING | MOVES | primitives.of_kind(Kind.COLLECTIVE) - {"pmax", "pmin"}
"""Every entry that they take has an effect on their result, unlike those of a maximum."""
_RESULT = -1
"""The place of an operation's own pattern among those of its operands."""

# After this many turns of a loop, what has kept growing is taken to go on in the same way.
_TURNS_FOR_INDUCTION = 3
_MOST_TURNS = 40


class Dependence(Forward[Readers]):
    """`dependence[value]` says which entries of `value` read each of some chosen entries.

    Args:
        seeds: The chosen entries of one value, with `()` for any value that is to be cut off. If
            none is sure, only what may read them is found, which is several times quicker.
        last: The last value that will be asked about.
        patterns: What is known of the numbers.
    """

    def __init__(self, seeds: Mapping[Value, Readers], last: Value, patterns: Patterns) -> None:
        # Within a loop, what comes after `last` can still reach it in the next turn.
        ends = [loop.end for loop in last.scope.loops]
        self.reached = _reached(seeds, max([last.order, *ends]))
        # What reads none of the entries need not be visited.
        beside = {x: () for value in self.reached for x in value.inputs if x not in self.reached}
        super().__init__({**beside, **seeds})
        self.patterns = patterns
        self._proves = any(reach.sure for readers in seeds.values() for reach in readers)
        self._gates = gates.Gates()
        self._known: dict[Hashable, Readers] = {}
        self._turns: collections.Counter[Operation] = collections.Counter()

    def sure(self, value: Value, sample: int) -> Region:
        """The entries of `value` that surely read the chosen entry with the number `sample`."""
        return self.reach(value, sample).sure

    def reach(self, value: Value, sample: int) -> Reach:
        """The entries of `value` that may read it, and those that surely do."""
        if value not in self.reached:
            return Reach()
        return _of_sample(self[value], sample)

    def through(self, value: Value, operand: Value, sample: int) -> Reach:
        """The entries of `value` that read a chosen entry by way of one of its operands."""
        reach = self.reach(operand, sample)
        if value.op in ENTRYWISE or not reach.may:
            return reach
        indices = {place: self.patterns[each] for place, each in enumerate(value.inputs)}
        return Spreader(value, indices).spread(list(value.inputs).index(operand), reach)

    def join(self, first: Readers, second: Readers) -> Readers:
        if not first:
            return second
        if not second or first == second:
            return first
        return tuple(map(regions.union, zip(first, second, strict=True)))

    def widen(self, earlier: Readers, later: Readers) -> Readers:
        return later  # `_carried_on` counts the turns itself.

    def entered(self, carry: Operation, initial: Readers) -> Readers:
        self._turns[carry] = 0
        return tuple(turns.in_first(reach, carry.scope) for reach in initial)

    def transfer(self, operation: Operation, operands: Sequence[Readers]) -> Sequence[Readers]:
        name = operation.name
        if name in _TRANSPARENT and len(operands) == 1:
            return operands
        if not any(operands):
            return [()] * len(operation.results)
        if isinstance(operation, Subgraph):
            return super().transfer(operation, operands)
        if not self._proves and (readers := _passed_on(operation, operands)):
            return [readers]
        return self.primitive(operation, operands)

    def primitive(self, operation: Operation, operands: Sequence[Readers]) -> list[Readers]:
        return [self._result(value, operands) for value in operation.results]

    def _result(self, value: Value, operands: Sequence[Readers]) -> Readers:
        if value.op == "carry":
            return self._carried_on(value, *operands)
        if value.op == "exit":
            # A loop of unknown length may also give its initial value, or depend on its test.
            handed_on = functools.reduce(self.join, operands)
            return tuple(turns.after_last(reach, value.params["loop"]) for reach in handed_on)

        if value.op in ops.COMPARISONS and self.patterns[value].number is not None:
            return ()  # A test for padding gives the same for all ordinary tokens.

        # Layers repeat, so each distinct question is answered once.
        patterns = self._consulted(value, operands)
        cancelled = _cancellation(value, operands) if self._proves else cancelling.NONE
        shape = value.shape if value.op in ENTRYWISE else signature(value)
        op = value.op, value.op == "eq" and losses.is_one_hot(value)
        key = op, shape, value.dtype, cancelled, *patterns.items(), *operands
        if key not in self._known:
            self._known[key] = self._worked_out(value, operands, patterns, cancelled)
        return self._known[key]

    def _worked_out(
        self,
        value: Value,
        operands: Sequence[Readers],
        patterns: Mapping[int, Pattern],
        cancelled: Cancellation,
    ) -> Readers:
        spreader = None if value.op in ENTRYWISE else Spreader(value, patterns)
        found = []
        for sample in range(max(map(len, operands))):
            reaches = [_of_sample(readers, sample) for readers in operands]
            if spreader:
                found.append(regions.union(self._spread(spreader, reaches, patterns)))
            else:
                found.append(self._entrywise(value, reaches, patterns, cancelled))
        return tuple(found) if any(reach.may for reach in found) else ()

    def _consulted(self, value: Value, operands: Sequence[Readers]) -> dict[int, Pattern]:
        """The patterns that decide what passes, by the place of their operand, or `_RESULT`."""
        op, inputs, patterns = value.op, value.inputs, self.patterns
        if op in ops.CHOICES:
            return {0: patterns[inputs[0]]}
        if op in _UNDERFLOWING:  # Where `exp(scores + bias)` is zero, it reads nothing.
            is_open = not self._proves or patterns[value].is_plain
            return {} if is_open else {_RESULT: patterns[value]}
        if op in ("gather", "dynamic_slice") or op in ops.WRITES:  # The indices decide.
            held = moved_operands(value)
            return {i: patterns[x] for i, x in enumerate(inputs) if i not in held}
        if op not in ops.SUMS and op not in ops.MATMULS and op not in ("mul", "div"):
            return {}

        places = (0,) if op == "div" else (0, 1)  # A divisor closes nothing.
        return {i: patterns[inputs[i]] for i in places if self._can_close(value, i, operands)}

    def _can_close(self, value: Value, place: int, operands: Sequence[Readers]) -> bool:
        """Whether the numbers of the operand at `place` can stop what the other one reads."""
        partner = operands[1 - place]
        if not partner:
            return False
        if value.op == "mul" and ops.squared(value):
            return False
        # A pattern is dear to work out, so the quick pass asks only for those that may matter.
        if not self._proves and not _may_close(value, place, partner):
            return False

        pattern = self.patterns[value.inputs[place]]
        if pattern.nature is Nature.NOISE:  # Noise may drown an entry. Random weights do not.
            return value.op not in ops.MATMULS
        if value.op in ops.SUMS:  # A bias that reads the entries itself is no mask.
            return bool(pattern.mask_axes) and not operands[place]
        if value.op == "dot_general" and pattern.nature is Nature.FLOATS:
            # Frozen weights look like an adjacency matrix, but only that sums over positions.
            return not _agree_along(partner, _contracted_axes(value, 1 - place))
        return not pattern.is_plain

    def _entrywise(
        self,
        value: Value,
        reaches: Sequence[Reach],
        patterns: Mapping[int, Pattern],
        cancelled: Cancellation,
    ) -> Reach:
        op, sizes = value.op, moves.axis_sizes(value)
        if op in ops.CHOICES:
            return self._chosen(value, reaches, patterns[0])
        # A flag may stay the same when its operand changes. A one-hot encoding cannot.
        if op in _FLAGS and not losses.is_one_hot(value):
            return regions.union(reaches).doubted
        if cancelled.is_undone_later:
            reaches = [reaches[0], reaches[1].doubted]
        elif cancelled.summarised is not None:
            reaches = cancelling.apart(reaches, cancelled.summarised, sizes)

        passed = []
        for place, reach in enumerate(reaches):
            pattern = patterns.get(1 - place, patterns.get(_RESULT))
            if pattern is None or not reach.may:
                passed.append(reach)
            elif pattern.nature is Nature.NOISE:
                passed.append(reach.doubted)
            elif op not in ops.SUMS:
                passed.append(self._gates.apply(reach, pattern, gates.is_zero, sizes))
            else:
                closed = gates.lifts if (op, place) == ("sub", 0) else gates.sinks
                may, sure = self._gates.apply(reach, pattern, closed, sizes)
                # Whether a bias that data decides closes anything shows only at the softmax.
                passed.append(Reach(may, sure or regions.meet(may, reach.sure)))
        return regions.union(passed)

    def _chosen(self, value: Value, reaches: Sequence[Reach], which: Pattern) -> Reach:
        """The reach of a `where` or a `cond` whose predicate has the pattern `which`."""
        predicate, *cases = reaches
        if which.nature in IRREGULAR:
            # Dropout leaves a path open, but a token that is replaced is meant to be gone.
            joined = regions.union([predicate.doubted, *cases])
            return joined if ops.is_float(value.dtype) else joined.doubted
        sizes = moves.axis_sizes(value)
        passed = [
            self._gates.apply(reach, which, gates.is_not(case), sizes)
            for case, reach in enumerate(cases)
        ]
        if not any(reach.may for reach in cases) and ops.is_float(value.dtype):
            return predicate  # It is sure only if it is one-hot, and then this is too.
        # What every case reads is read whichever is taken.
        either_way = functools.reduce(regions.meet, [reach.sure for reach in cases])
        return regions.union([predicate.doubted, Reach.exactly(either_way), *passed])

    def _spread(
        self, spreader: Spreader, reaches: Sequence[Reach], patterns: Mapping[int, Pattern]
    ) -> Iterable[Reach]:
        """For each operand of an operation that is not elementwise, the reach by way of it."""
        value = spreader.moves.value
        for place, reach in enumerate(reaches):
            if not reach.may:
                continue
            other = patterns.get(1 - place) if value.op in ops.MATMULS else None
            if other and value.op == "dot_general":
                yield spreader.contract(place, reach, other, self._gates)
            elif other and value.op == "conv_general_dilated" and place == 0:
                yield spreader.convolve(reach, other)
            elif value.op in ops.WRITES and value.op != "scatter-add" and place == 0:
                for index in patterns.values():
                    self._gates.varying |= index.axes
                yield _not_overwritten(spreader, reach)
            elif value.op in _SURE and not _is_index(value, place):
                yield spreader.spread(place, reach)
            else:
                yield spreader.spread(place, reach).doubted

    def _carried_on(self, carry: Value, initial: Readers, following: Readers) -> Readers:
        """The readers of a carry, after one more round of the search for a fixed point."""
        loop, earlier = carry.scope, self._facts[carry]
        entering = tuple(turns.in_first(reach, loop) for reach in initial)
        later = self.join(entering, tuple(turns.in_next(reach, loop) for reach in following))
        later = self.join(earlier, later)
        if later == earlier or not earlier:
            return later

        self._turns[carry] += 1
        if self._turns[carry] > _MOST_TURNS:
            return tuple(Reach(EVERYWHERE, reach.sure) for reach in earlier)
        # A mask that changes from turn to turn may close what has been open so far.
        if self._turns[carry] < _TURNS_FOR_INDUCTION or loop in self._gates.varying:
            return later
        return tuple(turns.to_the_end(*pair, loop) for pair in zip(earlier, later, strict=True))


def _of_sample(readers: Readers, sample: int) -> Reach:
    return readers[sample] if readers else Reach()


def _reached(seeds: Mapping[Value, Readers], horizon: int) -> dict[Value, None]:
    """The values that are computed from the seeds, up to this place in the program."""
    pending = [value for value, readers in seeds.items() if readers]
    reached = dict.fromkeys(pending)
    for value in pending:
        for user in value.users:
            if user.order <= horizon and user not in reached and user not in seeds:
                reached[user] = None
                pending.append(user)
    return reached


def _passed_on(operation: Operation, operands: Sequence[Readers]) -> Readers | None:
    """What an elementwise operation may read, if that needs no look at any numbers."""
    if operation.name == "select_n" and ops.is_scalar(operation.inputs[0]):
        predicate, *operands = operands  # One flag for the whole array is no mask.
        if predicate:
            return None
    elif operation.name not in _ARITHMETIC:
        return None
    if len(operands) != 2:
        return None
    first, second = operands
    if first == second:
        return first
    if first and second:
        return None
    # Only one operand reads anything, and all of that passes unless the other is a mask.
    other = operation.inputs[-1] if first else operation.inputs[-2]
    return None if _may_be_mask(other) else first or second


def _may_close(value: Value, place: int, partner: Readers) -> bool:
    """Whether zeros in the operand at `place` can rule out anything that the other reads."""
    if not _may_be_mask(value.inputs[place]):
        return False
    if value.op != "dot_general":
        return True
    # If all the terms of a sum read an entry, some zeros among them change nothing.
    contracted = _contracted_axes(value, 1 - place)
    return any(_sides_along(reach.may, contracted) for reach in partner)


def _contracted_axes(product: Value, place: int) -> Sequence[Axis]:
    contracted, _ = product.params["dimension_numbers"]
    axes: Sequence[Axis] = contracted[place]
    return axes


def _sides_along(region: Region, axes: Sequence[Axis]) -> frozenset[tuple[Axis, int]]:
    """The positions that the boxes of `region` list along these axes."""
    return frozenset((axis, chosen) for box in region for axis, chosen in box if axis in axes)


def _may_be_mask(value: Value) -> bool:
    """Whether the program itself may put zeros or huge numbers at some of its entries."""
    value = ops.original(value)
    return bool(value.shape) and value.op != "input" and value.op not in ops.MATMULS


def _agree_along(readers: Readers, axes: Sequence[Axis]) -> bool:
    """Whether several chosen entries are all read at the same positions of these axes."""
    sides = [_sides_along(reach.may, axes) for reach in readers if reach.may]
    return len(sides) > 1 and len(set(sides)) == 1


def _is_index(value: Value, place: int) -> bool:
    """Whether an operand only says where to write. What is looked up depends on its index."""
    if value.op in ("gather", "dynamic_slice"):
        return False
    return value.op in ops.WRITES and place not in moved_operands(value)


def _not_overwritten(spreader: Spreader, reach: Reach) -> Reach:
    """What is left of the `reach` of an array once a part of it has been written to."""
    value = spreader.moves.value
    written = spreader.spread(moved_operands(value)[1], Reach.exactly(EVERYWHERE))
    sizes = spreader.moves.sizes
    gone = written.sure if value.op in MOVES else regions.NOWHERE
    return regions.bounded(
        regions.without(reach.may, gone, sizes), regions.without(reach.sure, written.may, sizes)
    )


def _cancellation(value: Value, operands: Sequence[Readers]) -> Cancellation:
    if value.op == "div" and operands[1]:
        return cancelling.of_quotient(value)
    if value.op in ops.SUMS and all(operands):
        return cancelling.of_sum(value)
    return cancelling.NONE
