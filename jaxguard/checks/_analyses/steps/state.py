"""Which results are new versions of which arguments, and which of those are a step's state.

A result that is computed as `old + ...` or `0.9 * old + ...` is evidence for the pair of subtrees
that give both the same path. The pairs with the most evidence are matched first, wherever in the
arguments and results they stand. Keys are only ever compared with each other, so what they are
called makes no difference.
"""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from jax.tree_util import SequenceKey

from jaxguard._core.tracing import Keys
from jaxguard._ir.graph import Graph
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.numerics.ranges import Ranges
from jaxguard.checks._analyses.steps.lineage import Lineage, Slot, lineages
from jaxguard.checks._analyses.steps.roles import is_declared_state

_TIE_BREAK = 1e-4


class Feedback(IntEnum):
    """How well it is known that the next call gets a result as its argument."""

    UNKNOWN = auto()
    """`x + f(x)` may as well be a layer."""
    LIKELY = auto()
    """A tree or an average is updated. So is a batch, by an augmentation."""
    SURELY = auto()
    """It is declared, donated or trained, or it counts."""


@dataclasses.dataclass(frozen=True)
class Subtree:
    """A part of the arguments that comes back as a part of the results.

    Attributes:
        argument: Its keys among the arguments.
        result: Its keys among the results.
        slots: The leaves that both have, by their places among the inputs and the outputs.
    """

    argument: Keys
    result: Keys
    slots: dict[tuple[int, int], Slot]
    fed_back: Feedback = Feedback.UNKNOWN

    @property
    def is_fed_back(self) -> bool:
        return self.fed_back is not Feedback.UNKNOWN


class _Candidate(NamedTuple):
    """The places of an input and an output, and the keys of two subtrees around them."""

    old: int
    new: int
    argument: Keys
    result: Keys


class _Pairing(NamedTuple):
    """A candidate, with the places of the leaves on both sides by the rest of their paths."""

    candidate: _Candidate
    old: dict[Keys, int]
    new: dict[Keys, int]


@dataclasses.dataclass
class StateFinder:
    """Matches results with arguments.

    Attributes:
        old_keys, new_keys: The key path of each input and of each output.
        donated: The inputs that are donated.
        declared: The parts of the arguments that the user called state (true) or data (false).
    """

    graph: Graph
    ranges: Ranges
    old_keys: Sequence[Keys]
    new_keys: Sequence[Keys]
    donated: Container[Value]
    declared: dict[Keys, bool]
    differentiates: bool

    def subtrees(self) -> list[Subtree]:
        matched = sorted(self._match(), key=lambda subtree: min(subtree.slots))
        judged = [dataclasses.replace(each, fed_back=self._judge(each)) for each in matched]
        return list(self._by_company(judged))

    def _match(self) -> Iterator[Subtree]:
        found = dict(self._lineages())
        taken_inputs, taken_outputs = set[int](), set[int]()
        trees = list(self._trees_by_evidence(found))
        # A tree with the same leaves wins over a likeness, such as a sampler's proposal.
        trees.sort(key=lambda tree: len(tree.old) == 1 or tree.old.keys() != tree.new.keys())
        others = itertools.chain(
            self._leaves_by_evidence(found, taken_outputs), self._by_declaration()
        )
        free = (c for c in others if c.old not in taken_inputs and c.new not in taken_outputs)
        for candidate, old, new in itertools.chain(trees, map(self._with_leaves, free)):
            # The best evidence comes first, and a leaf belongs to one subtree at most.
            if taken_inputs.intersection(old.values()) or taken_outputs.intersection(new.values()):
                continue
            pairs = [(place, new[keys]) for keys, place in old.items() if keys in new]
            if not _are_alike(len(pairs), len(old), len(new)):
                continue
            is_declared = is_declared_state(self.declared, self.old_keys[candidate.old])
            if not is_declared and self._mostly_misfit(pairs, found):
                continue
            taken_inputs.update(old.values())
            taken_outputs.update(new.values())
            slots = {
                (i, j): Slot(self.graph.inputs[i], self.graph.outputs[j], found.get((i, j)))
                for i, j in pairs
                if is_declared_state(self.declared, self.old_keys[i]) is not False
            }
            if slots:
                yield Subtree(candidate.argument, candidate.result, slots)

    def _mostly_misfit(
        self, pairs: Sequence[tuple[int, int]], found: Container[tuple[int, int]]
    ) -> bool:
        """Whether two lists share only their numbering: most leaves are unrelated and unlike."""
        inputs, outputs = self.graph.inputs, self.graph.outputs
        unrelated = [(i, j) for i, j in pairs if (i, j) not in found]
        if not all(isinstance(self.old_keys[i][-1], SequenceKey) for i, _ in unrelated):
            return False
        return 2 * sum(inputs[i].shape != outputs[j].shape for i, j in unrelated) > len(pairs)

    def _with_leaves(self, candidate: _Candidate) -> _Pairing:
        old = _leaves_under(candidate.argument, self.old_keys, candidate.old)
        new = _leaves_under(candidate.result, self.new_keys, candidate.new)
        return _Pairing(candidate, old, new)

    def _lineages(self) -> Iterator[tuple[tuple[int, int], Lineage]]:
        places = {value: i for i, value in enumerate(self.graph.inputs)}
        for j, new in enumerate(self.graph.outputs):
            for old, lineage in lineages(new, self.ranges).items():
                # The function may also close over a tracer.
                if old not in places or _is_summed_up(lineage) or _is_stacked(lineage):
                    continue
                i = places[old]
                if _is_count(old) and not lineage.is_update and len(self.old_keys[i]) == 1:
                    continue  # It is only scaled, as by a schedule.
                # `x @ w + b` is no new version of `b`, unless it comes back under the same key.
                if _share_a_key(self.old_keys[i], self.new_keys[j]) or not _is_bias(lineage):
                    yield (i, j), lineage

    def _trees_by_evidence(self, found: Mapping[tuple[int, int], Lineage]) -> Iterator[_Pairing]:
        """The pairs of subtrees in which lineages connect equal paths, the best supported first."""
        totals: dict[tuple[Keys, Keys], float] = collections.defaultdict(float)
        first: dict[tuple[Keys, Keys], tuple[int, int]] = {}
        for (i, j), lineage in found.items():
            roots = _roots(self.old_keys[i], self.new_keys[j])
            # Shared keys count double, so that they outweigh the tie-breaks of `_evidence`.
            has_keys = len(roots[0]) < len(self.old_keys[i])
            # `w + delta` descends from both alike, and the user's word settles that first.
            is_declared = bool(is_declared_state(self.declared, self.old_keys[i]))
            bonus = _TIE_BREAK * (2 * has_keys + 4 * is_declared)
            totals[roots] += _evidence(lineage) * (1 + bonus)
            first.setdefault(roots, (i, j))
        for roots in sorted(totals, key=totals.__getitem__, reverse=True):
            yield self._with_leaves(_Candidate(*first[roots], *roots))

    def _leaves_by_evidence(
        self, found: Mapping[tuple[int, int], Lineage], taken_outputs: Container[int]
    ) -> Iterator[_Candidate]:
        left = [(i, j) for i, j in found if j not in taken_outputs]
        for i, j in sorted(left, key=lambda pair: _evidence(found[pair]), reverse=True):
            yield _Candidate(i, j, self.old_keys[i], self.new_keys[j])

    def _by_declaration(self) -> Iterator[_Candidate]:
        """State that is replaced whole, as an RNN's is, comes back as a result of its form."""
        for argument, is_state in self.declared.items():
            if not is_state:
                continue
            for i, keys in enumerate(self.old_keys):
                if keys[: len(argument)] == argument:
                    # Its first leaf is enough: `_match` compares the others.
                    yield from self._results_like(argument, i)
                    break

    def _results_like(self, argument: Keys, i: int) -> list[_Candidate]:
        """The parts of the results that have a leaf like input `i`, the most alike first."""
        rest, old = self.old_keys[i][len(argument) :], self.graph.inputs[i]
        misfits = {}
        for j, keys in enumerate(self.new_keys):
            result = keys[: len(keys) - len(rest)]
            if not result or keys[len(result) :] != rest:
                continue
            has_shape = self.graph.outputs[j].shape == old.shape
            # One array has no keys to know it by, and a count has the shape of any loss.
            if rest or (has_shape and not _is_count(old)):
                candidate = _Candidate(i, j, argument, result)
                misfits[candidate] = not has_shape, result[-1] != argument[-1]
        return sorted(misfits, key=misfits.__getitem__)

    def _judge(self, subtree: Subtree) -> Feedback:
        """What the subtree tells by itself."""
        first, _ = min(subtree.slots)
        if is_declared_state(self.declared, self.old_keys[first]):
            return Feedback.SURELY
        is_tree = self.old_keys[first] != subtree.argument
        if not is_tree and not all(isinstance(key, SequenceKey) for key in subtree.argument):
            return Feedback.UNKNOWN  # Nobody feeds one leaf back into a dict or a module.

        slots = subtree.slots.values()
        # A rate that decays is only scaled, so it is not among the updates below.
        scalars = [slot.lineage for slot in slots if slot.lineage and not slot.new.shape]
        has_decaying_rate = any(0.5 <= lineage.weight < 1 for lineage in scalars)
        if has_decaying_rate and (is_tree or self.differentiates):
            return Feedback.SURELY
        updated = [slot for slot in slots if slot.is_update]
        if not updated:
            return Feedback.UNKNOWN
        has_counter = any(not slot.new.shape for slot in updated)
        is_donated = any(slot.old in self.donated for slot in updated)
        if self.differentiates or has_counter or is_donated:
            return Feedback.SURELY
        if is_tree or any(map(_is_average, updated)):
            return Feedback.LIKELY
        return Feedback.UNKNOWN

    def _by_company(self, subtrees: Sequence[Subtree]) -> Iterator[Subtree]:
        """Settle by its neighbours what a subtree alone leaves open."""
        by_argument: dict[object, Feedback] = {}
        for subtree in subtrees:
            known = by_argument.get(subtree.argument[0], Feedback.UNKNOWN)
            by_argument[subtree.argument[0]] = max(known, subtree.fed_back)

        next_places = None
        for subtree in subtrees:
            places, fed_back = min(subtree.slots), subtree.fed_back
            slot, keys = subtree.slots[places], self.old_keys[places[0]]
            if self._is_undeclared_scalar(slot, keys):
                # `loss + offset` looks like `total + loss`, but a total follows the other state.
                is_next = places == next_places and isinstance(subtree.result[-1], SequenceKey)
                if not is_next and _may_be_a_setting(slot):
                    fed_back = Feedback.UNKNOWN
            elif len(subtree.argument) == 2 and subtree.argument[1:] == subtree.result[1:]:
                fed_back = by_argument[keys[0]]  # The items of one tuple are fed back together.
            if fed_back is not Feedback.UNKNOWN:
                last_input, last_output = max(subtree.slots)
                next_places = last_input + 1, last_output + 1
            yield dataclasses.replace(subtree, fed_back=fed_back)

    def _is_undeclared_scalar(self, slot: Slot, keys: Keys) -> bool:
        """Whether a whole argument is one number, which was matched by its arithmetic alone."""
        if slot.lineage is None or keys in self.declared:
            return False
        return len(keys) == 1 and not slot.old.shape


def _may_be_a_setting(slot: Slot) -> bool:
    if _is_count(slot.old) and not _is_count(slot.new):
        return True  # `count + 0.5` computes something from a count, and is no new count.
    return slot.lineage is not None and _is_offset(slot.lineage)


def _evidence(lineage: Lineage) -> float:
    """Ties go to the same keys, then to the same type, and then to the nearer one."""
    new, old = lineage.steps[0], lineage.steps[-1]
    has_type = new.shape == old.shape and new.dtype == old.dtype
    return lineage.weight * (1 + _TIE_BREAK * (has_type - len(lineage.steps) / 100))


def _is_average(slot: Slot) -> bool:
    """A mean of two keeps exactly a half. A moving average keeps more of its past."""
    return slot.lineage is not None and 0.5 < slot.lineage.weight < 1


def _is_count(value: Value) -> bool:
    return not value.shape and ops.is_integer(value.dtype)


def _is_offset(lineage: Lineage) -> bool:
    """Whether a scalar only meets data, and is no counter, decay or parameter."""
    steps = set(lineage.steps)
    if 0.5 < lineage.weight < 1:
        return False
    if any(user.is_forward and user not in steps for user in search.uses(lineage.steps[-1])):
        return False
    operands = {operand for step in steps for operand in step.inputs} - steps
    return any(ops.original(operand).op != "constant" for operand in operands)


def _is_summed_up(lineage: Lineage) -> bool:
    """Whether a loop takes the input apart, and does not put it together again."""
    opened = {step.params["loop"] for step in lineage.steps if step.op == "scan_in"}
    closed = {step.params["loop"] for step in lineage.steps if step.op == "scan_out"}
    return bool(opened - closed)


def _is_stacked(lineage: Lineage) -> bool:
    """Whether the input is among the rows of a new axis, as a trajectory's first point is."""
    new, old = lineage.steps[0], lineage.steps[-1]
    return len(new.shape) > len(old.shape) and lineage.has("concatenate", "scan_out")


def _is_bias(lineage: Lineage) -> bool:
    """Whether an input is only added to a layer's output, or spread over a batch."""
    new, old = lineage.steps[0], lineage.steps[-1]
    terms = [term for total, term in lineage.additions() if total.op == "add"]
    is_spread = len(new.shape) > len(old.shape)
    follows_a_layer = any(ops.original(term).op in ops.MATMULS for term in terms)
    if not terms or not (is_spread or follows_a_layer):
        return False
    # A weight's gradient is a matmul too, and adding that is an update.
    return not any(part.is_backward for term in terms for part in search.expression(term))


def _are_alike(shared: int, old: int, new: int) -> bool:
    """Whether trees with these numbers of leaves are one, which may have gained or lost some."""
    if shared == min(old, new):
        return 2 * shared >= max(old, new)
    return 2 * shared > max(old, new)


def _share_a_key(old: Keys, new: Keys) -> bool:
    return len(old) > 1 and len(new) > 1 and bool(old[-1] == new[-1])


def _roots(old: Keys, new: Keys) -> tuple[Keys, Keys]:
    """Both paths without their common end."""
    # The caller unpacks a tuple of results, so its items are no parts of one state.
    shortest = 2 if len(new) > 1 and isinstance(new[1], SequenceKey) else 1
    while len(old) > 1 and len(new) > shortest and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
    return old, new


def _leaves_under(prefix: Keys, paths: Sequence[Keys], one: int) -> dict[Keys, int]:
    """The places of a subtree's leaves, which lie around `one`, by the rest of their paths."""

    def inside(place: int) -> bool:
        return paths[place][: len(prefix)] == prefix

    # A subtree's leaves are neighbours. Scanning all paths for each subtree would be quadratic.
    start = bisect.bisect_left(range(one), True, key=inside)
    end = one + bisect.bisect_left(range(one, len(paths)), True, key=lambda i: not inside(i))
    return {paths[place][len(prefix) :]: place for place in range(start, end)}
