"""Which results are new versions of which arguments.

A result that is computed as `old + ...` or `0.9 * old + ...` is evidence for the pair of subtrees
that give both the same path. The pairs with the most evidence are the state, wherever in the
arguments and results they stand.
"""

import bisect
import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jax.tree_util import SequenceKey

from jaxguard._core.tracing import Keys, Leaves, Trace
from jaxguard.checks.analyses import ops
from jaxguard.checks.analyses.graph import Graph, Value
from jaxguard.checks.analyses.ranges import Ranges

_WRITES = ops.SCATTERS | {"dynamic_update_slice", "sub"}
_EITHER = frozenset({"add", "max", "min", "concatenate", "clamp"})
_FIRST = ops.COPIES | _WRITES | {"carry"}
_MOST_SEARCHED = 64
_STATE_NAME = re.compile(r"state|carry|cache|stats|^h$|^hidden$", re.IGNORECASE)
_MODEL_NAME = re.compile(r"param|weight|model|ema", re.IGNORECASE)
_TOTAL_NAME = re.compile(
    r"(^|_)(total|sum|count|counter|seen|best|running|acc|accum|num|n)(_|$)|(step|token)s?$|^t$"
)
_BATCH_NAME = re.compile(r"(\w*batch\w*|xs?|ys?|data|inputs?|images?|labels?)\b", re.IGNORECASE)


class Lineage(NamedTuple):
    """How a value descends from an older one.

    Attributes:
        steps: The values from the new one back to the old one, both included.
        weight: How much of the old value is left in the new one.
    """

    steps: tuple[Value, ...]
    weight: float

    def additions(self) -> Iterator[tuple[Value, Value]]:
        """Each sum on the way, with what it adds or subtracts."""
        for step, earlier in itertools.pairwise(self.steps):
            if step.op in ops.SUMS:
                yield step, step.inputs[step.inputs[0] is earlier]
            elif step.op == "scatter-add":
                yield step, step.inputs[2]

    @property
    def is_update(self) -> bool:
        """Whether something was combined with the old value, and much of it is left."""
        return self.weight >= 0.5 and any(map(_combines, self.steps))


class Slot(NamedTuple):
    """A leaf of the state, or the carry of a loop."""

    old: Value
    new: Value
    lineage: Lineage | None

    @property
    def is_lasting(self) -> bool:
        """Whether it is a float that forgets no faster than its dtype can tell."""
        if not (self.lineage and ops.is_float(self.new.dtype) and ops.is_float(self.old.dtype)):
            return False
        return self.lineage.weight >= 1 - 2 * ops.epsilon(self.new.dtype)


@dataclasses.dataclass(frozen=True)
class Subtree:
    """A part of the arguments that comes back as a part of the results.

    Attributes:
        argument: Its keys among the arguments.
        result: Its keys among the results.
        slots: The leaves that both have, by their places among the inputs and the outputs.
        is_fed_back: Whether it is a step's state, and not a layer's input or a prepared batch.
    """

    argument: Keys
    result: Keys
    slots: dict[tuple[int, int], Slot]
    is_fed_back: bool


def lineages(new: Value, ranges: Ranges) -> dict[Value, Lineage]:
    """The shortest lineage from each input and each carry that `new` descends from.

    Of `where(ok, old + step, old)` it is the one through the sum.
    """
    queue: list[tuple[tuple[Value, ...], float, bool]] = [((new,), 1.0, False)]
    seen, found = {(new, False)}, dict[Value, Lineage]()
    for steps, weight, changed in queue:
        value = steps[-1]
        if value.op in ("input", "carry") and (changed or value not in found):
            found[value] = Lineage(steps, weight)
        changes = changed or value.op in ops.BINARY
        parents, factor = _parents(value, ranges)
        for parent in parents:
            if parent.op != "constant" and (parent, changes) not in seen:
                seen.add((parent, changes))
                queue.append(((*steps, parent), weight * factor, changes))
        if len(seen) > _MOST_SEARCHED:
            break
    return found


def carry_slots(graph: Graph, ranges: Ranges) -> Iterator[Slot]:
    for carry in graph.values("carry"):
        yield Slot(carry, carry.inputs[1], lineages(carry.inputs[1], ranges).get(carry))


def find_state(trace: Trace, graph: Graph, ranges: Ranges, differentiates: bool) -> list[Subtree]:
    old_keys, new_keys = _traced_keys(trace.arguments), _traced_keys(trace.results)
    places = {value: i for i, value in enumerate(graph.inputs)}
    found = {
        (places[old], j): lineage
        for j, new in enumerate(graph.outputs)
        for old, lineage in lineages(new, ranges).items()
        if old in places
        and (_share_a_key(old_keys[places[old]], new_keys[j]) or not _is_bias(lineage))
    }
    subtrees, taken_inputs, taken_outputs = [], set[int](), set[int]()
    candidates = _by_evidence(found, old_keys, new_keys), _by_name(trace, graph, old_keys, new_keys)
    for i, j, argument, result in itertools.chain(*candidates):
        if i in taken_inputs or j in taken_outputs:
            continue
        old, new = _leaves_under(argument, old_keys, i), _leaves_under(result, new_keys, j)
        pairs = [(place, new[keys]) for keys, place in old.items() if keys in new]
        is_free = taken_inputs.isdisjoint(old.values()) and taken_outputs.isdisjoint(new.values())
        if not is_free or not _are_alike(len(pairs), len(old), len(new)):
            continue
        taken_inputs.update(old.values())
        taken_outputs.update(new.values())
        slots = {
            (i, j): Slot(graph.inputs[i], graph.outputs[j], found.get((i, j))) for i, j in pairs
        }
        # Nobody feeds one leaf back into a dict or a module whose other leaves stay behind.
        is_tree = () not in old
        is_whole = is_tree or all(isinstance(key, SequenceKey) for key in argument)
        name = trace.arguments.path(argument)
        is_fed_back = is_whole and _is_fed_back([*slots.values()], name, is_tree or differentiates)
        subtrees.append(Subtree(argument, result, slots, is_fed_back))
    return list(_by_company(sorted(subtrees, key=lambda each: min(each.slots)), trace))


def _by_company(subtrees: Sequence[Subtree], trace: Trace) -> Iterator[Subtree]:
    """Settle by its neighbours what a subtree alone leaves open."""
    states = {subtree.argument[0] for subtree in subtrees if subtree.is_fed_back}
    next_places = None
    for subtree in subtrees:
        (places, slot), is_fed_back = min(subtree.slots.items()), subtree.is_fed_back
        keys = trace.arguments.keys[trace.arguments.traced[places[0]]]
        if len(keys) == 1 and not slot.old.shape and slot.lineage:
            # `loss + offset` looks like `total + loss`, but a total follows the other state.
            is_next = places == next_places and isinstance(subtree.result[-1], SequenceKey)
            is_fed_back &= is_next or not _is_offset(slot.lineage, trace.arguments.path(keys))
        elif keys[0] in states and len(subtree.argument) == len(subtree.result) == 2:
            is_fed_back |= subtree.argument[1] == subtree.result[1]  # An item of one tuple.
        if is_fed_back:
            next_places = tuple(place + 1 for place in max(subtree.slots))
        yield dataclasses.replace(subtree, is_fed_back=is_fed_back)


def _is_offset(lineage: Lineage, name: str) -> bool:
    """Whether a scalar only meets data, and is no total, counter, decay or parameter."""
    steps, old = lineage.steps, lineage.steps[-1]
    if _TOTAL_NAME.search(name) or _STATE_NAME.search(name):
        return False
    is_trained = any(user.is_forward and user not in steps for user, _ in ops.uses(old))
    operands = (x for step in steps for x in step.inputs if x not in steps)
    meets_data = any(ops.original(x).op != "constant" for x in operands)
    return meets_data and not is_trained and not 0.5 < lineage.weight < 1


def is_batch(path: str) -> bool:
    """Whether an argument is named as data is."""
    return bool(_BATCH_NAME.match(path))


def _are_alike(shared: int, old: int, new: int) -> bool:
    """Whether trees with these numbers of leaves are one, which may have gained or lost some."""
    return 2 * shared + (shared == min(old, new)) > max(old, new)


def _share_a_key(old: Keys, new: Keys) -> bool:
    return len(old) > 1 and len(new) > 1 and bool(old[-1] == new[-1])


def _is_bias(lineage: Lineage) -> bool:
    """Whether an input is only added to a layer's output, or spread over a batch."""
    new, old = lineage.steps[0], lineage.steps[-1]
    terms = [term for total, term in lineage.additions() if total.op == "add"]
    is_spread = len(new.shape) > len(old.shape)
    if not is_spread and not any(ops.original(term).op in ops.PRODUCTS for term in terms):
        return False
    return bool(terms) and not any(x.is_backward for term in terms for x in ops.ancestry(term))


def _is_fed_back(slots: Sequence[Slot], name: str, looks_like_a_step: bool) -> bool:
    """The jaxpr of `x + f(x)` does not tell a layer from a step, so names count as evidence."""
    lineages = [slot.lineage for slot in slots if slot.lineage]
    if _STATE_NAME.search(name) and len(lineages) < len(slots):
        return True
    if is_batch(name):
        return False
    scalars = [lineage for lineage in lineages if not lineage.steps[0].shape]
    if looks_like_a_step and any(0.5 <= lineage.weight < 1 for lineage in scalars):
        return True  # A rate that decays.
    is_likely = looks_like_a_step or _STATE_NAME.search(name) or _MODEL_NAME.search(name)
    return any(lineage.is_update for lineage in (lineages if is_likely else scalars))


def _combines(step: Value) -> bool:
    if step.op in ops.CHOICES:
        return sum(ops.original(case).op != "constant" for case in step.inputs[1:]) > 1
    return step.op in _WRITES or step.op in _EITHER


_Candidates = Iterator[tuple[int, int, Keys, Keys]]
"""The places of an input and an output, and the keys of two subtrees around them."""


def _by_evidence(
    found: Mapping[tuple[int, int], Lineage], old_keys: list[Keys], new_keys: list[Keys]
) -> _Candidates:
    """The subtrees with the most evidence first, and then single leaves."""
    voters, evidence = collections.defaultdict(list), {}
    for (i, j), (steps, weight) in found.items():
        roots = _roots(old_keys[i], new_keys[j])
        voters[roots].append((i, j))
        # Ties go to the same keys, then to the same type, and then to the nearer one.
        has_keys, has_type = roots[0] != old_keys[i], steps[0].aval == steps[-1].aval
        evidence[i, j] = weight * (1 + 2e-4 * has_keys + 1e-4 * has_type - 1e-6 * len(steps))
    for roots, pairs in sorted(voters.items(), key=lambda v: -sum(map(evidence.__getitem__, v[1]))):
        yield *pairs[0], *roots
    for i, j in sorted(evidence, key=evidence.__getitem__, reverse=True):
        yield i, j, old_keys[i], new_keys[j]


def _by_name(trace: Trace, graph: Graph, old_keys: list[Keys], new_keys: list[Keys]) -> _Candidates:
    """State that is replaced whole, as an RNN's is: a result of its form, beside other results."""
    firsts = {keys[0]: i for i, keys in reversed(list(enumerate(old_keys)))}
    for argument, i in firsts.items():
        if not _STATE_NAME.search(trace.arguments.path((argument,))):
            continue
        for j, keys in enumerate(new_keys):
            is_item = len(keys) > 1 and isinstance(keys[1], SequenceKey)
            old, new = graph.inputs[i], graph.outputs[j]
            is_alike = is_item and keys[2:] == old_keys[i][1:] and old.shape == new.shape
            is_placed = len(keys) > 2 or keys[-1] == argument
            if is_alike and is_placed and not new.is_backward:
                yield i, j, (argument,), keys[:2]


def _parents(value: Value, ranges: Ranges) -> tuple[Sequence[Value], float]:
    """The operands that `value` may be a new version of, and the share of them that it keeps."""
    op, inputs = value.op, value.inputs
    if op in _EITHER or (op == "add_any" and value.scope.chain):  # Only a loop sums cotangents up.
        return inputs, 1
    if op in ops.CHOICES:
        return inputs[1:], 1
    if op in ("mul", "div"):
        return _scaled(value, ranges)
    return (inputs[:1], 1) if op in _FIRST else ((), 0)


def _scaled(product: Value, ranges: Ranges) -> tuple[Sequence[Value], float]:
    operand, factor = product.inputs
    if product.op == "mul" and (operand.op == "constant" or _entries(factor) > _entries(operand)):
        operand, factor = factor, operand
    if _entries(factor) > 1:
        return (), 0
    low, high, _ = ranges[factor]
    if low == high > 0:
        share = min(low, 1 / low) if product.op == "mul" else min(1 / low, 1)
    else:
        share = min(high, 0.5) if low != high and operand.shape else 0
    return ((operand,), share) if share > 0 and not product.is_backward else ((), 0)


def _entries(value: Value) -> int:
    return ops.size(ops.original(value).shape) if value.shape else 1


def _traced_keys(leaves: Leaves) -> list[Keys]:
    return [leaves.keys[place] for place in leaves.traced]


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

    start = bisect.bisect_left(range(one), True, key=inside)
    end = one + bisect.bisect_left(range(one, len(paths)), True, key=lambda i: not inside(i))
    return {paths[place][len(prefix) :]: place for place in range(start, end)}
