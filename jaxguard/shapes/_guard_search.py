"""Finding the guards: trace, assume what the failure needs, and trace again.

A symbolic trace is no proof by itself, since JAX denies any equality that it cannot show. Each such
answer that the user's code acted on becomes a guard too, and concrete traces audit the rest.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from jaxguard._core.errors import GuardError, ShapeGuardError
from jaxguard._core.findings import Source
from jaxguard._core.kinds import ShapeGuardKind
from jaxguard._core.sizes import expression
from jaxguard._core.tracing import Trace
from jaxguard._core.versions import needs_a_number
from jaxguard.shapes._assumptions import Assumptions
from jaxguard.shapes._attempts import Call, Stuck, Traced, attempt, is_own_check
from jaxguard.shapes._conditions import Condition, witness
from jaxguard.shapes._domain import Guard
from jaxguard.shapes._findings import ShapeFinding
from jaxguard.shapes._questions import Question
from jaxguard.shapes._remedies import plainest, proves, remedy

_MOST_GUARDS = 200
_MOST_DEAD_ENDS = 8
_MOST_LIMITS_A_LINE = 12
_LARGE = 10**6
_NO_NUMBER_ADVICE = (
    "a named size is no Python number: use `x.shape[0]` for `len(x)` and `jnp.sqrt(n)` for "
    "`n**0.5`, or write that axis as a number in the spec"
)


@dataclasses.dataclass(frozen=True)
class _Found:
    """A condition. If it mended a failure, `rivals` are all the needs that might have done so."""

    condition: Condition
    source: Source | None
    rivals: Sequence[Condition] = ()


class GuardSearch:
    """The guards of one call, beyond the `declared` ranges of its names."""

    def __init__(self, call: Call, names: Sequence[str], declared: Sequence[Condition]) -> None:
        self._call, self._names, self._declared = call, names, declared
        self._found: list[_Found] = []
        self._dead_ends: list[GuardError] = []

    def run(self) -> tuple[Trace, Assumptions, tuple[Guard, ...]]:
        """A trace, the assumptions that its sizes stand for, and the guards."""
        if witness(self._declared, self._names) is None:
            raise ValueError(f"the ranges leave no size: {', '.join(map(str, self._declared))}")
        outcome = self._search()
        if outcome is None:
            raise self._dead_ends[0]
        assumed = self._assumptions()
        for question in reversed(outcome.questions):
            if question.asker == "branch":
                self._rule_out(question.equality, question.source)
        self._audit_edges(outcome.questions)
        needed = [found for found in self._found if not self._always_holds(found.condition)]
        guards = (Guard(str(f.condition), f.source, self._is_stricter(f)) for f in needed)
        return outcome.trace, assumed, tuple(guards)

    @property
    def _conditions(self) -> list[Condition]:
        return [*self._declared, *(found.condition for found in self._found)]

    def _assumptions(self) -> Assumptions:
        return Assumptions(self._names, self._conditions)

    def _search(self) -> Traced | None:
        """Add conditions until a trace gets through, taking back those that lead nowhere."""
        outcome = attempt(self._call, self._assumptions())
        if isinstance(outcome, Traced):
            return outcome
        for condition in self._remedies(outcome):
            self._found.append(_Found(condition, outcome.source, outcome.needs))
            if traced := self._search():
                return traced
            self._found.pop()
        self._dead_ends.append(self._failure(outcome.error, outcome.source))
        if needs_a_number(outcome.error) or len(self._dead_ends) == _MOST_DEAD_ENDS:
            raise self._dead_ends[0]
        return None

    def _remedies(self, stuck: Stuck) -> Iterator[Condition]:
        assumed, needs = self._assumptions(), stuck.needs
        if len(self._found) >= _MOST_GUARDS:
            return
        if needs and needs[0].relation != "==":
            # A loop such as `while n > 1` would ask for ever larger sizes.
            earlier = [f for f in self._found if f.source == stuck.source]
            if sum(f.condition.relation != "==" for f in earlier) >= _MOST_LIMITS_A_LINE:
                raise self._failure(stuck.error, stuck.source)
            needs = self._better_side_first(stuck)
        needs = [need for need in needs if not assumed.proves(need.negated())]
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
            return 0 if error is None else 1 + self._is_raised_at(error, stuck.source)

        large = dict.fromkeys(self._names, _LARGE)
        likely, other = stuck.needs
        if not expression(likely.right).names and other.holds(large):
            likely, other = other, likely
        others_trouble = trouble(other)
        if others_trouble < 2 and trouble(likely) > others_trouble:
            return [other, likely]
        return [likely, other]

    def _is_raised_at(self, error: Exception, source: Source | None) -> bool:
        """Whether `error` comes from that line, or from a `raise` in the same function."""
        blamed = self._call.blame(error)
        if blamed and source and is_own_check(error):
            return (blamed.file, blamed.function) == (source.file, source.function)
        return blamed == source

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
        if not suspects or len(self._found) >= _MOST_GUARDS:
            raise self._failure(
                error, source, f"it traces with symbolic sizes, but not with {sizes}"
            )
        self._rule_out(min(suspects, key=lambda equality: equality.right != "0"), source)

    def _always_holds(self, condition: Condition) -> bool:
        """An identity that JAX had to be told, and that the other guards now prove."""
        if witness([condition.negated()], self._names) is not None:
            return False
        others = [other for other in self._conditions if other != condition]
        return proves(self._names, others, condition)

    def _is_stricter(self, found: _Found) -> bool:
        """Whether some sizes of 2 or more that break this guard get past its line."""
        conditions = self._conditions
        place = conditions.index(found.condition)
        broken = [*conditions[:place], found.condition.negated(), *conditions[place + 1 :]]
        if witness(broken, self._names, 2) is None:  # Later guards imply it, and may be stricter.
            broken = broken[: place + 1]
        samples = [witness(broken, self._names, 2, seed) for seed in (None, 1)]
        samples += [witness([*broken, rival], self._names, 2) for rival in found.rivals]
        distinct = {tuple(sizes.values()): sizes for sizes in samples if sizes}
        return not all(self._is_refused(sizes, found) for sizes in distinct.values())

    def _is_refused(self, sizes: dict[str, int], found: _Found) -> bool:
        """A failure further down another branch does not show that this one is needed."""
        error = self._call.refusal(sizes)
        if error is None:
            return False
        is_at_line = bool(found.rivals) and self._call.blame(error) == found.source
        return is_at_line or is_own_check(error)

    def _failure(self, error: Exception, source: Source | None, *notes: str) -> GuardError:
        if isinstance(error, GuardError):
            return error
        headline = str(error).partition("\n")[0]
        assumed = (f"assuming {found.condition}, for {found.source}" for found in self._found)
        finding = ShapeFinding(
            kind=ShapeGuardKind.CONSTRAINT_VIOLATION,
            message="no condition on the sizes could be inferred under which this line holds",
            source=source,
            notes=(*notes, f"{type(error).__name__}: {headline}", *assumed),
            help=_NO_NUMBER_ADVICE if needs_a_number(error) else None,
        )
        failure = ShapeGuardError(finding)
        failure.__cause__ = error
        return failure
