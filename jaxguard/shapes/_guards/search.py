"""Finding the guards: trace, assume what the failure needs, and trace again.

One round goes through these modules:

1. `attempts` traces with symbolic sizes, while `questions` records the comparisons of sizes that
   JAX could not prove.
2. If the trace fails, `diagnosis` gives the `Need`s that may get it past that line.
3. `remedies` turns a need into plain conditions. They are assumed, and the next round starts.

A symbolic trace is no proof by itself, since JAX denies any equality that it cannot show. Each such
answer that the user's code acted on becomes a guard too, and concrete traces audit the rest. At the
end `listing` merges the conditions, and drops those that follow from others.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxguard._core.errors import GuardError, ShapeGuardError
from jaxguard._core.findings import Source
from jaxguard._core.kinds import ShapeGuardKind
from jaxguard._core.tracing import Trace
from jaxguard._core.versions.sizes import needs_a_number
from jaxguard.shapes._domain import Guard
from jaxguard.shapes._findings import ShapeFinding
from jaxguard.shapes._guards.attempts import (
    Attempt,
    SymbolicCall,
    attempt,
    disagreement,
    unchecked_reshapes,
)
from jaxguard.shapes._guards.diagnosis import needs
from jaxguard.shapes._guards.host_arrays import may_come_from_numpy, refuses_an_index
from jaxguard.shapes._guards.listing import Found, listed_guards
from jaxguard.shapes._guards.questions import Need, Question
from jaxguard.shapes._guards.remedies import Remedy, plainest, remedy, remedy_by_axis
from jaxguard.shapes._sizes.assumptions import Assumptions, Contradiction
from jaxguard.shapes._sizes.conditions import Condition
from jaxguard.shapes._sizes.periods import is_remainder, period_of_rest
from jaxguard.shapes._sizes.witnesses import witness

_MOST_GUARDS = 200
_MOST_DEAD_ENDS = 8
_MOST_LIMITS_A_LINE = 12
_NO_NUMBER_ADVICE = (
    "a named size is no Python number: use `x.shape[0]` for `len(x)` and `jnp.sqrt(n)` for "
    "`n**0.5`, or write that axis as a number in the spec"
)
_NO_INDEX_ADVICE = (
    "a list, or a NumPy array that the function itself makes, cannot be indexed by a named size: "
    "write `jnp.asarray(table)[:n]`, or write that axis as a number in the spec"
)


class Inferred(NamedTuple):
    """A trace, what its sizes stand for, its guards, and all that is known where those hold."""

    call: SymbolicCall
    trace: Trace
    traced_with: Assumptions
    guards: Sequence[Guard]
    assumed: Assumptions


class GuardSearch:
    """The guards of one call, beyond the `declared` ranges of its names."""

    def __init__(
        self, call: SymbolicCall, names: Sequence[str], declared: Sequence[Condition]
    ) -> None:
        self._call, self._names, self._declared = call, names, declared
        self._found: list[Found] = []
        self._dead_ends: list[GuardError] = []

    def run(self) -> Inferred:
        if witness(self._names, self._declared) is None:
            raise ValueError(f"the ranges leave no size: {', '.join(map(str, self._declared))}")
        passed = self._search()
        if passed is None or passed.trace is None:
            raise self._dead_ends[0]
        for question in reversed(passed.questions.open("branch", "divisor")):
            self._rule_out(question, is_required=question.asker == "divisor")
        self._audit_edges(passed)
        guards = listed_guards(self._call, self._names, self._declared, self._found)
        return Inferred(self._call, passed.trace, passed.assumed, guards, self._assumptions())

    @property
    def _conditions(self) -> list[Condition]:
        return [*self._declared, *(found.condition for found in self._found)]

    def _assumptions(self) -> Assumptions:
        return Assumptions(self._names, self._conditions)

    def _search(self) -> Attempt | None:
        """Add conditions until a trace gets through, taking back those that lead nowhere."""
        start, tried = len(self._found), self._attempt()
        for granted in tried.questions.granted:
            self._add(*granted)
        if tried.error:
            passed = self._mend(tried, tried.error)
        elif not tried.trace or not self._check_reshapes(tried.trace, tried.assumed):
            passed = None
        elif len(self._found) > start:
            # Only a trace that needed no further condition shows that those found suffice.
            passed = self._search()
        else:
            passed = self._prefer_round_sizes(tried) or tried
        if passed is None:
            del self._found[start:]
        return passed

    def _prefer_round_sizes(self, passed: Attempt) -> Attempt | None:
        """Take the other side of a branch that asks whether two forms of one size agree.

        A U-Net may resize where its shapes differ. One trace has one path, and the path for "no"
        would serve only the sizes that are odd at every level.
        """
        for question in reversed(passed.questions.open("branch")):
            equality = question.equality
            has_two_forms = equality.left.names and equality.right.names
            if not has_two_forms or not period_of_rest(equality.difference):
                continue
            need = Need(equality, is_branch=True, check=(question.site, True))
            if found := remedy(equality, self._assumptions()):
                start = len(self._found)
                self._add(need, found, question.source)
                with contextlib.suppress(GuardError):
                    if other := self._search():
                        return other
                del self._found[start:]
                return None
        return None

    def _attempt(self) -> Attempt:
        """Trace under what is assumed. If NumPy refuses a size, try again with sliceable arrays."""
        known_checks = {}
        if len(self._found) < _MOST_GUARDS:
            known_checks = dict(found.need.check for found in self._found if found.need.check)
        tried = attempt(self._call, self._assumptions(), known_checks)
        if self._call.slices_numpy or not tried.error or not may_come_from_numpy(tried.error):
            return tried
        self._call = dataclasses.replace(self._call, slices_numpy=True)
        with self._call.running() as swapped_arrays:
            if not swapped_arrays:
                return tried
        return self._attempt()

    def _mend(self, failed: Attempt, error: Exception) -> Attempt | None:
        """Search on from each remedy for the error in turn, until one leads to a whole trace."""
        start, source = len(self._found), self._call.blame(error)
        for need, found in self._remedies(failed, error, source):
            self._add(need, found, source)
            if passed := self._search():
                return passed
            del self._found[start:]
        # The trace's sizes were made before its grants. One that starts from them may get further.
        if failed.questions.granted and start < _MOST_GUARDS:
            return self._search()
        self._give_up(error, source)
        return None

    def _remedies(
        self, failed: Attempt, error: Exception, source: Source | None
    ) -> Iterator[tuple[Need, Remedy]]:
        if len(self._found) >= _MOST_GUARDS:
            return
        assumed, seen = failed.questions.assumed, set()
        for need in needs(self._call, failed, error, source):
            condition = need.condition
            # A loop such as `while n > 1` would ask for ever larger sizes.
            if condition.relation != "==" and self._limits_at(source) >= _MOST_LIMITS_A_LINE:
                raise self._failure(error, source)
            if condition.tidied() in seen or assumed.proves(condition.negated()):
                continue
            seen.add(condition.tidied())
            if assumed.proves(condition):
                continue
            if found := remedy(condition, assumed):
                yield need, found

    def _limits_at(self, source: Source | None) -> int:
        """How many inequalities that line has needed so far."""
        needed = {found.need.condition for found in self._found if found.source == source}
        return sum(condition.relation != "==" for condition in needed)

    def _check_reshapes(self, traced: Trace, traced_with: Assumptions) -> bool:
        """Add what the reshapes need. The result is whether they can all have it."""
        for old, new, made_at in unchecked_reshapes(traced, traced_with):
            condition = Condition.of(math.prod(old), "==", math.prod(new))
            assumed, source = self._assumptions(), made_at or self._call.source
            if assumed.proves(condition):
                continue
            found = remedy_by_axis(old, new, assumed) or remedy(condition, assumed)
            if found is None or len(self._found) >= _MOST_GUARDS:
                before, after = ", ".join(map(str, old)), ", ".join(map(str, new))
                message = f"cannot reshape an array of shape ({before}) into ({after})"
                self._give_up(TypeError(message), source)
                return False
            self._add(Need(condition, is_required=True), found, source)
        return True

    def _add(self, need: Need, found: Remedy, source: Source | None) -> None:
        self._found += (Found(c, source, need, found.is_exact) for c in found.conditions)

    def _give_up(self, error: Exception, source: Source | None) -> None:
        """Note a dead end. If the whole search ends, the user is shown the first one."""
        self._dead_ends.append(self._failure(error, source))
        if needs_a_number(error) or len(self._dead_ends) >= _MOST_DEAD_ENDS:
            raise self._dead_ends[0]

    def _rule_out(self, question: Question, *, is_required: bool) -> None:
        """Add the guard that the question's two sizes differ, as the trace took them to."""
        assumed, unequal = self._assumptions(), question.equality.negated()
        if assumed.proves(unequal) or unequal.tidied() in self._conditions:
            return
        need = Need(unequal, is_required, is_branch=not is_required)
        self._add(need, Remedy(plainest(unequal, assumed)), question.source)
        try:
            self._assumptions()
        except Contradiction as error:
            raise self._failure(error, question.source) from None

    def _audit_edges(self, passed: Attempt) -> None:
        """Trace at the smallest admitted sizes, and at those that leave an array empty."""
        asked = passed.questions.open("jax", "set")
        empty_sizes = dict.fromkeys(
            question.equality
            for question in asked
            if question.asker == "jax" and not is_remainder(question.equality)
        )
        edges = [[], *([equality] for equality in empty_sizes)]
        agreeing: list[dict[str, int]] = []
        for edge in edges:
            # Go on until sizes at this edge agree with the symbolic trace, or none are admitted.
            while not any(_meets_all(sizes, edge) for sizes in agreeing):
                sizes = witness(self._names, [*self._conditions, *edge])
                if sizes is None:
                    break
                if error := disagreement(self._call, passed, sizes):
                    self._exclude(passed, sizes, error, asked)
                else:
                    agreeing.append(sizes)

    def _exclude(
        self, passed: Attempt, sizes: dict[str, int], error: Exception, asked: Sequence[Question]
    ) -> None:
        """Add a guard against `sizes`, at which a trace does not agree with the symbolic one.

        The suspects are the equalities that the failing line asked about and that hold there, JAX's
        own first, and then the sizes of 1.
        """
        source = self._call.blame(error)
        at_line = [q for q in asked if q.source == source and q.equality.holds(sizes)]
        at_line.sort(key=lambda question: question.asker != "jax")
        ones = (Question(one, source, "jax") for one in self._troubling_ones(passed, sizes))
        suspect = next(itertools.chain(at_line, ones), None)
        if suspect is None or len(self._found) >= _MOST_GUARDS:
            note = f"it traces with symbolic sizes, but not with {sizes}"
            raise self._failure(error, source, note)
        self._rule_out(suspect, is_required=False)

    def _troubling_ones(self, passed: Attempt, sizes: dict[str, int]) -> Iterator[Condition]:
        """Each `name == 1` that alone makes a trace disagree, if one at larger sizes agrees."""
        larger = witness(self._names, self._conditions, lowest=2)
        if larger is None or disagreement(self._call, passed, larger):
            return
        for name in (name for name in self._names if sizes[name] == 1):
            one = Condition.of(name, "==", 1)
            alone = witness(self._names, [*self._conditions, one], near=larger)
            if alone and disagreement(self._call, passed, alone):
                yield one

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
            help=_advice(error),
        )
        failure = ShapeGuardError(finding)
        failure.__cause__ = error
        return failure


def _meets_all(sizes: dict[str, int], conditions: Sequence[Condition]) -> bool:
    return all(condition.holds(sizes) for condition in conditions)


def _advice(error: Exception) -> str | None:
    if refuses_an_index(error):
        return _NO_INDEX_ADVICE
    return _NO_NUMBER_ADVICE if needs_a_number(error) else None
