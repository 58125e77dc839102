"""One pass over a step that tells what each marked value is made of.

It runs at every compilation of a step that is recorded, so it reads the jaxpr as it is and goes
through a loop's body once.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Sequence
from enum import IntFlag, auto
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from jaxguard._core import markers, versions
from jaxguard._ir import primitives
from jaxguard._ir.control import Call, Cond, Scan, While, control_of
from jaxguard._ir.nodes import Phase, phase_within


class Fact(IntFlag):
    NOTHING = 0
    VARIES = auto()  # It is no constant.
    FORWARD = auto()  # A differentiated function made it.
    BACKWARD = auto()  # It depends on a gradient, and no forward pass lies between.
    MEMBERS = auto()  # A vmap made it that no derivative encloses, as one over seeds.
    SOURCE = auto()  # It depends on an input that the caller gave this fact.
    LAYERS = auto()  # Its first axis is that of a scan in the backward pass.
    STEPS = auto()  # Its first axis is that of the training loop.


def input_fact(position: int) -> int:
    """A fact of one input's own, which shows what depends on it."""
    return 1 << (len(Fact) + position)


_AXIS_FACTS = int(Fact.LAYERS | Fact.STEPS)
KEEP_AXES = primitives.ELEMENTWISE | primitives.IDENTITIES | {markers.marker_p.name}


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where a jaxpr runs."""

    holder: JaxprEqn | None = None
    phase: Phase = Phase.PLAIN
    has_members: bool = False

    def of(self, eqn: JaxprEqn) -> "_Place":
        outermost = versions.transformations(eqn, self.holder)[:1]
        is_mapped = self.phase is Phase.PLAIN and outermost == [versions.MAPPED]
        phase = phase_within(self.phase, eqn, self.holder)
        return _Place(eqn, phase, self.has_members or is_mapped)


class Flow:
    """The facts about a jaxpr's markers. Facts are plain integers here, which is much faster.

    Attributes:
        marked: For the `id` of each marker's equation, the facts of its operand.
        in_members: The `id` of each marker that stands inside a vmap over members.
        differentiated: All facts of what a backward pass reads. It is 0 if there is none.
    """

    def __init__(self, jaxpr: Any, inputs: Sequence[int], loop: JaxprEqn | None = None) -> None:
        self.marked: dict[int, int] = {}
        self.in_members: set[int] = set()
        self.differentiated = 0
        self._loop = loop
        self._known: dict[tuple[Any, ...], list[int]] = {}
        self._run(jaxpr, [int(fact) for fact in inputs], _Place())

    def _run(self, jaxpr: Any, inputs: Sequence[int], place: _Place) -> list[int]:
        key = jaxpr, place.phase, place.has_members, *inputs
        if key in self._known:
            return self._known[key]
        facts = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Iterable[Any]) -> list[int]:
            return [0 if isinstance(atom, Literal) else facts.get(atom, 0) for atom in atoms]

        for eqn in jaxpr.eqns:
            results = self._equation(eqn, read(eqn.invars), place.of(eqn))
            facts.update(zip(eqn.outvars, results, strict=True))
        self._known[key] = read(jaxpr.outvars)
        return self._known[key]

    def _equation(self, eqn: JaxprEqn, operands: list[int], place: _Place) -> Sequence[int]:
        match control := control_of(eqn):
            case Call():
                return self._run(control.body.jaxpr, operands, place)
            case Cond():
                branches = [self._run(b.jaxpr, operands[1:], place) for b in control.branches]
                return [_union(each) | operands[0] for each in zip(*branches, strict=True)]
            case Scan():
                consts, carry, slices = control.split(operands)
                turning = [_in_a_turn(fact) for fact in (*carry, *slices)]
                results = self._run(control.body.jaxpr, [*consts, *turning], place)
                axis = Fact.LAYERS if place.phase is Phase.BACKWARD else Fact.NOTHING
                axis = Fact.STEPS if eqn is self._loop else axis
                stacked = [fact & ~_AXIS_FACTS | int(axis) for fact in results[len(carry) :]]
                return [*results[: len(carry)], *stacked]
            case While():
                cond_consts, consts, carry = control.split(operands)
                carry = [_in_a_turn(fact) for fact in carry]
                self._run(control.cond.jaxpr, [*cond_consts, *carry], place)
                return self._run(control.body.jaxpr, [*consts, *carry], place)
        return [self._primitive(eqn, operands, place)] * len(eqn.outvars)

    def _primitive(self, eqn: JaxprEqn, operands: list[int], place: _Place) -> int:
        facts = _union(operands)
        if eqn.primitive is markers.marker_p:
            self.marked[id(eqn)] = self.marked.get(id(eqn), 0) | operands[0]
            if place.has_members:
                self.in_members.add(id(eqn))
        if eqn.primitive.name not in KEEP_AXES:
            facts &= ~_AXIS_FACTS
        if place.has_members:
            facts |= Fact.MEMBERS.value
        if place.phase is Phase.FORWARD:
            return facts & ~Fact.BACKWARD.value | Fact.FORWARD.value
        if place.phase is not Phase.PLAIN:
            facts |= Fact.BACKWARD.value
            self.differentiated |= facts
        return facts


def _in_a_turn(facts: int) -> int:
    return facts & ~_AXIS_FACTS | Fact.VARIES.value


def _union(facts: Iterable[int]) -> int:
    return functools.reduce(operator.or_, facts, 0)
