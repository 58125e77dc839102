"""What the arguments and results of a training step are, read from its jaxpr.

Inputs and outputs go by their places in the jaxpr.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import jax

from jaxguard._core.findings import Source
from jaxguard._ir.graph import reach
from jaxguard._ir.nodes import Operation, Value
from jaxguard._ir.solver import Forward
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.randomness import keys
from jaxguard.checks._analyses.steps.lineage import Slot
from jaxguard.checks._program import Program

_MOST_ROOTS = 4
_MOST_DRAWS = 3  # NNX gives each layer a stream of its own, and they all fare alike.


class LeafUse(StrEnum):
    PARAMETERS = "parameters"
    OPTIMIZER = "optimizer state"
    AVERAGES = "running averages"


@dataclasses.dataclass(frozen=True)
class Part:
    """The leaves of one argument that the step updates, and that have one role.

    Attributes:
        places: The input and the output of each leaf. The first stands for all at most calls. A
            function that returns gradients has those in place of new values.
        forgets: Whether some leaf decays. A plain sum may be emptied on purpose.
    """

    path: str
    role: LeafUse
    places: tuple[tuple[int, int], ...]
    forgets: bool = False


class Draw(NamedTuple):
    """Random numbers that training uses. They are the same whenever the inputs `roots` are."""

    path: str
    roots: tuple[int, ...]
    source: Source | None
    is_donated: bool


@dataclasses.dataclass(frozen=True)
class Anatomy:
    """A training step.

    Attributes:
        updates: Whether it returns new parameters, and not only their gradients.
        state: Every input that comes back, changed or not.
        batch: The other arrays, less the keys. Frozen weights are among them.
        settings: The other scalars, and the keys.
    """

    paths: Sequence[str]
    parts: Sequence[Part]
    draws: Sequence[Draw]
    updates: bool
    state: Sequence[int]
    batch: Sequence[int]
    settings: Sequence[int]


def anatomy_of(program: Program, gradients: Collection[int] = ()) -> Anatomy | None:
    """`None` if it is no training step. `gradients` are inputs that are known to be such."""
    graph = program.graph
    if program.differentiates:
        seeds = [result for each in graph.operations for result in _if_backward(each)]
    else:
        seeds = [graph.inputs[place] for place in gradients]
    if not seeds:
        return None
    learned = set(reach(seeds, lambda value: value.users))
    parts = _updated_parts(program, learned)
    updates = any(part.role is LeafUse.PARAMETERS for part in parts)
    if not updates:
        parts = _differentiated_parts(program, learned)
    if not parts:
        return None

    state = {old for part in parts for old, _ in part.places} | set(_returned_inputs(program))
    draws = _draws(program, _behind(program, parts))
    roots = {root for draw in draws for root in draw.roots}
    batch, settings = list[int](), list[int]()
    for place, value in enumerate(graph.inputs):
        if place in state:
            continue
        is_setting = place in roots or _is_key(value) or not value.shape
        (settings if is_setting else batch).append(place)
    return Anatomy(program.trace.input_paths, parts, draws, updates, sorted(state), batch, settings)


def _if_backward(operation: Operation) -> Sequence[Value]:
    results = operation.results
    return results if operation.eqn and results and results[0].is_backward else ()


def _is_key(value: Value) -> bool:
    return jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _operands(value: Value) -> Sequence[Value]:
    return [*value.inputs, *value.implicit]


def _behind(program: Program, parts: Sequence[Part]) -> set[Value]:
    """All that the new parameters, or the gradients, are computed from."""
    outputs = program.graph.outputs
    trained = [part for part in parts if part.role is LeafUse.PARAMETERS]
    return set(reach([outputs[new] for part in trained for _, new in part.places], _operands))


def _updated_parts(program: Program, learned: set[Value]) -> list[Part]:
    updated = {
        places: slot
        for subtree in program.subtrees
        for places, slot in subtree.slots.items()
        if slot.is_update
    }
    trained = _trained(program, [slot for slot in updated.values() if slot.new in learned])

    # A count that is only folded into a key belongs to the key.
    def operands(value: Value) -> Sequence[Value]:
        return () if _is_key(value) else _operands(value)

    steering = set(reach([slot.new for slot in trained.values()], operands))

    def role_of(slot: Slot) -> LeafUse | None:
        if slot.old in trained:
            return LeafUse.PARAMETERS
        if slot.old not in steering:
            return LeafUse.AVERAGES if _forgets(slot) else None
        # What else steers the update, such as a recurrent carry, is not the optimizer's.
        is_count = ops.is_integer(slot.old.dtype) and ops.size(slot.old.shape) == 1
        return LeafUse.OPTIMIZER if slot.new in learned or is_count else None

    groups: dict[tuple[int, LeafUse], list[tuple[int, int]]] = collections.defaultdict(list)
    for number, subtree in enumerate(program.subtrees):
        for places, slot in subtree.slots.items():
            if places in updated and (role := role_of(slot)):
                groups[number, role].append(places)

    def rank(places: tuple[int, int]) -> tuple[bool, int]:
        slot = updated[places]
        return slot.new not in learned, ops.size(slot.old.shape)

    parts = []
    for (_, role), members in groups.items():
        forgets = any(_forgets(updated[places]) for places in members)
        path = _common_path(program, [old for old, _ in members])
        parts.append(Part(path, role, tuple(sorted(members, key=rank)), forgets))
    return parts


def _trained(program: Program, slots: Sequence[Slot]) -> dict[Value, Slot]:
    """Which of these slots, that a gradient moves, are parameters."""
    if program.differentiates:
        return {slot.old: slot for slot in slots if _is_read(slot.old)}
    # Without a forward pass, they are where the optimizer's arithmetic ends.
    inner = set(reach([x for slot in slots for x in _ingredients(slot)], _operands))
    return {slot.old: slot for slot in slots if slot.old not in inner or not _forgets(slot)}


def _ingredients(slot: Slot) -> list[Value]:
    return [term for _, term in slot.lineage.additions()] if slot.lineage else []


def _is_read(parameter: Value) -> bool:
    """Whether a forward pass uses it, also as the carry of a loop over several steps."""
    copies = search.downstream(parameter, ops.COPIES | ops.PICKS | {"carry"})
    return any(user.is_forward for copy in copies for user in copy.users)


def _forgets(slot: Slot) -> bool:
    return slot.lineage is not None and slot.lineage.weight < 1


def _differentiated_parts(program: Program, learned: set[Value]) -> list[Part]:
    """The parameters of a function that returns their gradients."""
    inputs = {value: place for place, value in enumerate(program.graph.inputs)}
    found: dict[int, int] = {}
    for new, result in enumerate(program.graph.outputs):
        if result not in learned or not result.shape:
            continue
        # A bare array may have the shape of several arguments. JAX differentiates the first.
        candidates = [inputs[x] for x in program.namesakes(new, bare=True) if _is_read(x)]
        if free := [old for old in candidates if old not in found]:
            found[free[0]] = new
    if not found:
        return []
    return [Part(_common_path(program, list(found)), LeafUse.PARAMETERS, tuple(found.items()))]


def _common_path(program: Program, inputs: Sequence[int]) -> str:
    first, last = program.input_keys[min(inputs)], program.input_keys[max(inputs)]
    length = 1
    while length < len(first) and first[: length + 1] == last[: length + 1]:
        length += 1
    return program.trace.arguments.path(first[:length])


def _returned_inputs(program: Program) -> Iterator[int]:
    """The state, with its frozen leaves: a jit returns those as new arrays with the old values."""
    for subtree in program.subtrees:
        for (old, _), slot in subtree.slots.items():
            if subtree.is_fed_back or ops.original(slot.new) is slot.old:
                yield old


class _Roots(Forward[frozenset[int] | None]):
    """The few inputs that fix a value. `None` if they are many, or if the host has a say."""

    def primitive(
        self, operation: Operation, operands: Sequence[frozenset[int] | None]
    ) -> list[frozenset[int] | None]:
        is_outside = operation.name == "input" or "callback" in operation.name
        roots = None if is_outside else frozenset[int]()
        for operand in operands:
            roots = self.join(roots, operand)
        return [roots] * len(operation.results)

    def join(
        self, first: frozenset[int] | None, second: frozenset[int] | None
    ) -> frozenset[int] | None:
        if first is None or second is None or len(first | second) > _MOST_ROOTS:
            return None
        return first | second


def _draws(program: Program, behind: set[Value]) -> list[Draw]:
    inputs = program.graph.inputs
    analysis = _Roots({value: frozenset([place]) for place, value in enumerate(inputs)})
    unadvanced = {slot.old for slot in program.state if keys.earliest(slot.new) is slot.old}
    draws: dict[frozenset[int], Draw] = {}
    for use in keys.key_uses(program.values(*keys.USES)):
        if not use.is_draw or behind.isdisjoint(use.results):
            continue
        if any(scope.condition and not scope.is_loop for scope in use.scope.chain):
            continue  # The branch may never run.
        roots = analysis[use.key]
        # The checker has already reported a key that cannot change.
        if not roots or roots in draws or all(inputs[root] in unadvanced for root in roots):
            continue
        key = min(roots, key=lambda root: (not _is_key(inputs[root]), not inputs[root].shape))
        is_donated = any(inputs[root] in program.donated_inputs for root in roots)
        path = program.trace.input_paths[key]
        draws[roots] = Draw(path, tuple(roots), use.value.source, is_donated)
    return list(draws.values())[:_MOST_DRAWS]
