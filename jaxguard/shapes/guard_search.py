"""Finding the guards: trace, assume what the failure needs, and trace again.

A symbolic trace is no proof by itself, since JAX denies any equality that it cannot show. Each such
answer that the user's code acted on becomes a guard too, and traces at concrete sizes audit the rest.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NoReturn

from jaxguard._core.errors import GuardError
from jaxguard._core.findings import Source
from jaxguard._core.kinds import ShapeGuardKind
from jaxguard._core.tracing import Trace
from jaxguard._core.versions_shapes import needs_a_number
from jaxguard.shapes.assumptions import Assumptions
from jaxguard.shapes.attempts import Call, Stuck, Traced, attempt
from jaxguard.shapes.conditions import Condition, witness
from jaxguard.shapes.domain import Guard
from jaxguard.shapes.findings import ShapeFinding, error_of
from jaxguard.shapes.questions import Question
from jaxguard.shapes.remedies import plainest, remedy

MOST_GUARDS = 200
_MOST_TRIES = 3
_LARGE = 10**6


@dataclasses.dataclass(frozen=True)
class _Found:
    """A condition, and the others that might have served in its place."""

    condition: Condition
    source: Source | None
    rivals: Sequence[Condition] = ()


class GuardSearch:
    """The guards of one call, beyond the `declared` ranges of its names."""

    def __init__(self, call: Call, names: Sequence[str], declared: Sequence[Condition]) -> None:
        self._call, self._names, self._declared = call, names, declared
        self._found: list[_Found] = []

    def run(self) -> tuple[Trace, Assumptions, tuple[Guard, ...]]:
        """A trace, the assumptions that its sizes stand for, and the guards."""
        if witness(self._declared, self._names) is None:
            raise ValueError(f"the ranges leave no size: {', '.join(map(str, self._declared))}")
        outcome = attempt(self._call, self._assumptions())
        while isinstance(outcome, Stuck):
            outcome = self._mend(outcome)
        assumed = self._assumptions()
        for question in reversed(outcome.questions):
            if question.is_branch:
                self._rule_out(question.equality, question.source)
        self._audit_edges(outcome.questions)
        guards = (Guard(str(f.condition), f.source, self._is_stricter(f)) for f in self._found)
        return outcome.trace, assumed, tuple(guards)

    @property
    def _conditions(self) -> list[Condition]:
        return [*self._declared, *(found.condition for found in self._found)]

    def _assumptions(self) -> Assumptions:
        return Assumptions(self._names, self._conditions)

    def _mend(self, stuck: Stuck) -> Traced | Stuck:
        """Add a condition that gets past `stuck`. One that leads to a dead end is taken back."""
        dead_end = stuck
        for tries, condition in enumerate(self._remedies(stuck), 1):
            self._found.append(_Found(condition, stuck.source, stuck.needs))
            outcome = attempt(self._call, self._assumptions())
            if isinstance(outcome, Traced) or next(self._remedies(outcome, probe=False), None):
                return outcome
            self._found.pop()
            dead_end = outcome if tries == 1 else dead_end
            if tries == _MOST_TRIES or needs_a_number(outcome.error):
                break
        self._give_up(dead_end.error, dead_end.source)

    def _remedies(self, stuck: Stuck, probe: bool = True) -> Iterator[Condition]:
        assumed, needs = self._assumptions(), stuck.needs
        if len(self._found) >= MOST_GUARDS:
            return
        if probe and needs and needs[0].relation != "==":
            needs = self._better_side_first(stuck)
        for need in needs:
            # A size of 1 gets past any broadcast, which says nothing about the function.
            is_escape = need.relation == "==" and need.right == "1" and needs[0].right != "1"
            if not is_escape and not assumed.proves(need) and (found := remedy(need, assumed)):
                yield found

    def _better_side_first(self, stuck: Stuck) -> list[Condition]:
        """JAX does not say which side of an inequality fails, so try both at concrete sizes."""

        def trouble(side: Condition) -> int:
            sizes = witness([*self._conditions, side], self._names, seed=1)
            error = self._call.refusal(sizes) if sizes else stuck.error
            return 0 if error is None else 2 if self._call.blame(error) == stuck.source else 1

        large = dict.fromkeys(self._names, _LARGE)
        likely, other = sorted(stuck.needs, key=lambda side: not side.holds(large))
        others_trouble = trouble(other)
        if others_trouble < 2 and trouble(likely) > others_trouble:
            return [other, likely]
        return [likely, other]

    def _rule_out(self, equality: Condition, source: Source | None) -> None:
        assumed = self._assumptions()
        condition = plainest(equality.negated(), assumed)
        mirrored = Condition(condition.right, "!=", condition.left)
        if not assumed.proves(condition) and {condition, mirrored}.isdisjoint(self._conditions):
            self._found.append(_Found(condition, source))

    def _audit_edges(self, questions: Sequence[Question]) -> None:
        """Trace at the smallest admitted sizes, and at those that leave an array empty."""
        empties = dict.fromkeys(q.equality for q in questions if q.equality.right == "0")
        tried: list[dict[str, int]] = []
        for edge in ([], *([equality] for equality in empties if "mod(" not in equality.left)):
            while (
                sizes := witness([*self._conditions, *edge], self._names)
            ) and sizes not in tried:
                tried.append(sizes)
                if error := self._call.refusal(sizes):
                    self._exclude(sizes, error, questions)

    def _exclude(self, sizes: dict[str, int], error: Exception, asked: Sequence[Question]) -> None:
        source = self._call.blame(error)
        suspects = [q.equality for q in asked if q.source == source and q.equality.holds(sizes)]
        if not suspects or len(self._found) >= MOST_GUARDS:
            self._give_up(error, source, f"it traces with symbolic sizes, but not with {sizes}")
        self._rule_out(min(suspects, key=lambda equality: equality.right != "0"), source)

    def _is_stricter(self, found: _Found) -> bool:
        """Whether the function takes some sizes of 2 or more that break only this guard."""
        others = [condition for condition in self._conditions if condition != found.condition]
        broken = [*others, found.condition.negated()]
        samples = [witness(broken, self._names, 2, seed) for seed in (None, 1)]
        samples += [witness([*broken, rival], self._names, 2) for rival in found.rivals]
        distinct = {tuple(sizes.values()): sizes for sizes in samples if sizes}
        return any(self._call.refusal(sizes) is None for sizes in distinct.values())

    def _give_up(self, error: Exception, source: Source | None, *notes: str) -> NoReturn:
        if isinstance(error, GuardError):
            raise error
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        assumed = (f"assuming {found.condition}, for {found.source}" for found in self._found)
        remedy = "if it needs a size as a Python integer, write that axis as a number in the spec"
        finding = ShapeFinding(
            kind=ShapeGuardKind.CONSTRAINT_VIOLATION,
            message="no condition on the sizes could be inferred under which this line holds",
            source=source,
            notes=(*notes, cause, *assumed),
            help=remedy if needs_a_number(error) else None,
        )
        raise error_of(finding) from error
