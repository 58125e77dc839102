"""Finding the guards: trace, assume what the failure needs, and trace again.

A symbolic trace is no proof by itself, since JAX denies any equality that it cannot show. Each such
answer that the user's code acted on becomes a guard too, and concrete traces audit the rest.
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
        elif tried.trace and self._check_reshapes(tried.trace, tried.assumed):
            # Only a trace to which nothing was granted shows that the conditions suffice.
            is_proof = len(self._found) == start
            passed = (self._prefer_round_sizes(tried) or tried) if is_proof else self._search()
        else:
            passed = None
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
        checks = dict(found.need.check for found in self._found if found.need.check)
        tried = attempt(
            self._call, self._assumptions(), checks if len(self._found) < _MOST_GUARDS else {}
        )
        if tried.error and may_come_from_numpy(tried.error) and not self._call.slices_numpy:
            self._call = dataclasses.replace(self._call, slices_numpy=True)
            with self._call.running() as arrays:
                if not arrays:
                    return tried
            return self._attempt()
        return tried

    def _mend(self, failed: Attempt, error: Exception) -> Attempt | None:
        start, source = len(self._found), self._call.blame(error)
        for need, found in self._remedies(failed, error, source):
            self._add(need, found, source)
            if passed := self._search():
                return passed
            del self._found[start:]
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
            if condition.relation != "==":
                # A loop such as `while n > 1` would ask for ever larger sizes.
                earlier = {f.need.condition for f in self._found if f.source == source}
                if sum(other.relation != "==" for other in earlier) >= _MOST_LIMITS_A_LINE:
                    raise self._failure(error, source)
            if condition.tidied() in seen or assumed.proves(condition.negated()):
                continue
            seen.add(condition.tidied())
            if assumed.proves(condition):
                continue
            if found := remedy(condition, assumed):
                yield need, found

    def _check_reshapes(self, traced: Trace, traced_with: Assumptions) -> bool:
        """Add what the reshapes need. The result is whether they can all have it."""
        for old, new, made_at in unchecked_reshapes(traced, traced_with):
            condition = Condition.of(math.prod(old), "==", math.prod(new))
            assumed, source = self._assumptions(), made_at or self._call.source
            if assumed.proves(condition):
                continue
            found = remedy_by_axis(old, new, assumed) or remedy(condition, assumed)
            if found is None or len(self._found) >= _MOST_GUARDS:
                message = "cannot reshape an array of shape ({}) into ({})".format(
                    *(", ".join(map(str, shape)) for shape in (old, new))
                )
                self._give_up(TypeError(message), source)
                return False
            self._add(Need(condition, is_required=True), found, source)
        return True

    def _add(self, need: Need, found: Remedy, source: Source | None) -> None:
        self._found += (Found(c, source, need, found.is_exact) for c in found.conditions)

    def _give_up(self, error: Exception, source: Source | None) -> None:
        self._dead_ends.append(self._failure(error, source))
        if needs_a_number(error) or len(self._dead_ends) >= _MOST_DEAD_ENDS:
            raise self._dead_ends[0]

    def _rule_out(self, question: Question, *, is_required: bool) -> None:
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
        empties = [q.equality for q in asked if q.asker == "jax" and not is_remainder(q.equality)]
        sound: list[dict[str, int]] = []
        for edge in ([], *([equality] for equality in dict.fromkeys(empties))):
            while not any(all(condition.holds(sizes) for condition in edge) for sizes in sound):
                sizes = witness(self._names, [*self._conditions, *edge])
                if sizes is None:
                    break
                if error := disagreement(self._call, passed, sizes):
                    self._exclude(passed, sizes, error, asked)
                else:
                    sound.append(sizes)

    def _exclude(
        self, passed: Attempt, sizes: dict[str, int], error: Exception, asked: Sequence[Question]
    ) -> None:
        """Rule out what is special about sizes that do not behave as the symbols did."""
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
        """The sizes of 1 that are to blame, if larger ones all do as the symbols did."""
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


def _advice(error: Exception) -> str | None:
    if refuses_an_index(error):
        return _NO_INDEX_ADVICE
    return _NO_NUMBER_ADVICE if needs_a_number(error) else None
