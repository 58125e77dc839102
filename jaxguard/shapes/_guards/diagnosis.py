"""What may mend a trace that failed, the likeliest first."""

import contextlib
import enum
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

from jaxguard._core.findings import Source
from jaxguard._core.versions import failure_frames
from jaxguard._core.versions.sizes import is_inconclusive, may_divide_by_zero, needs_a_number
from jaxguard.shapes._guards.attempts import Attempt, SymbolicCall, is_from_a_library, is_own_check
from jaxguard.shapes._guards.frames import user_line
from jaxguard.shapes._guards.host_arrays import refuses_an_index
from jaxguard.shapes._guards.messages import differing_sizes, shown_shapes
from jaxguard.shapes._guards.questions import Need, Undecided
from jaxguard.shapes._sizes.assumptions import Assumptions
from jaxguard.shapes._sizes.conditions import Condition
from jaxguard.shapes._sizes.periods import period_of_rest
from jaxguard.shapes._sizes.polynomials import Polynomial
from jaxguard.shapes._sizes.witnesses import witness

_MOST_GUESSES = 6
_LARGE = 10**6
# Sizes that few models have for a width, so that a message tells which one it is about. If the
# primes fail too early, the others can be cut into the usual patches.
_TELLING_SIZES = (
    (137, 211, 307, 419, 523, 631, 739, 853),
    tuple(672 * prime for prime in (11, 13, 17, 19, 23, 29, 31, 37)),
)

_Pair: TypeAlias = tuple[Polynomial, Polynomial]


class _Outcome(enum.IntEnum):
    """How a trace fares on one side of an inequality, the best first."""

    PASSES = enum.auto()
    FAILS_ELSEWHERE = enum.auto()
    FAILS_HERE = enum.auto()


def needs(
    call: SymbolicCall, failed: Attempt, error: Exception, source: Source | None
) -> Iterator[Need]:
    """The needs that may mend `error`. Some cost a trace to find, so they come one at a time."""
    questions = failed.questions
    if is_inconclusive(error) and questions.undecided:
        yield from _sides(call, questions.undecided, questions.assumed, error, source)
        return
    if may_divide_by_zero(error):
        if divisors := questions.open("divisor"):
            yield Need(divisors[0].equality.negated(), is_required=True)
        return
    if demand := questions.failed_check():
        yield demand
    if questions.granted:  # The arrays' sizes predate the grants, which may be the whole error.
        return
    if refuses_an_index(error) or needs_a_number(error):
        # A layer that computes with a size's value holds weights that fix it.
        if is_from_a_library(error):
            yield from _mismatches(call, failed, source) or ()
        return
    if any(map(needs_a_number, _causes(error))):
        yield from _round_sizes(failed, error)
        return
    mismatches = None
    if not demand:
        yield from _shown_mismatches(failed, error)
        mismatches = _mismatches(call, failed, source)
        yield from mismatches or ()
    yield from _guesses(call, failed, error, is_about_sizes=mismatches is not None)


def _mismatches(call: SymbolicCall, failed: Attempt, source: Source | None) -> list[Need] | None:
    """What the failing line asks for when the sizes are numbers. `None` if it takes those.

    Some checks are never reached with symbols: Linen first runs a layer's initializer, and `einsum`
    plans with 8 for any symbol.
    """
    assumed, pairs = failed.assumed, None
    for telling in _TELLING_SIZES:
        near = dict(zip(assumed.names, itertools.cycle(telling)))
        sizes = witness(assumed.names, assumed.conditions, near=near)
        error = call.refusal(sizes) if sizes else None
        if sizes is None or error is None:
            break
        if call.blame(error) != source:
            continue
        pairs = _as_sizes(differing_sizes(str(error)), sizes, failed)
        # Where both are named, one may be a fixed size that has such a value by chance.
        if not any(left.names and right.names for left, right in pairs):
            break
    return None if pairs is None else [_matching(*pair) for pair in pairs]


def _as_sizes(pairs: Iterable[_Pair], values: Mapping[str, int], failed: Attempt) -> list[_Pair]:
    """Numbers from a message, as the sizes that had those values."""
    by_number: dict[Polynomial, Polynomial] = {}
    for size in (*map(Polynomial.of, values), *failed.questions.sizes()):
        with contextlib.suppress(ZeroDivisionError):
            by_number.setdefault(Polynomial.of(size.evaluate(values)), size)
    known = (pair for pair in pairs if not by_number.keys().isdisjoint(pair))
    return [(by_number.get(left, left), by_number.get(right, right)) for left, right in known]


def _shown_mismatches(failed: Attempt, error: Exception) -> Iterator[Need]:
    """Sizes that differ in the message. `stack` and `scan` compare in sets, which asks nothing."""
    for pair in differing_sizes(str(error), failed.assumed.admitted):
        left, right = map(failed.assumed.in_user_names, pair)
        if left.names or right.names:
            yield _matching(left, right)


def _matching(left: Polynomial, right: Polynomial) -> Need:
    """The need that two sizes are equal. A size of 1 may escape it, by broadcasting."""
    ones = [Condition.of(side, "==", 1) for side in (left, right)]
    return Need(Condition(left, "==", right), is_required=True, escapes=ones)


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The chain of exceptions that were being handled when `error` was raised."""
    seen = {error}
    while (cause := error.__context__ or error.__cause__) and cause not in seen:
        seen.add(error := cause)
        yield cause


def _round_sizes(failed: Attempt, error: Exception) -> Iterator[Need]:
    """Ask for a multiple of the stride, where the message shows a size that is like a remainder.

    A convolution's padding must be a number. That of a strided convolution's derivative is a
    remainder, which is one number only on such multiples.
    """
    shapes = shown_shapes(str(error), failed.assumed.admitted)
    for size in filter(None, itertools.chain(*shapes)):
        size = failed.assumed.in_user_names(size)
        if period := period_of_rest(size):
            yield Need(Condition.of(Polynomial.of(size.names[0]) % period, "==", 0))
            return


def _guesses(
    call: SymbolicCall, failed: Attempt, error: Exception, *, is_about_sizes: bool
) -> Iterator[Need]:
    """The equalities whose denial may have led to the error.

    Those that JAX asked count only if the line fails with numbers too. Otherwise they would get
    past it by leaving no symbols, as `t == 1` does, which says nothing about the function.
    """
    # A branch on the way to the error is likelier to matter than one that has returned.
    lines = {user_line(iter([frame])) for frame in failure_frames(error)} | {call.source}
    asked = failed.questions.open("branch", "set")[:_MOST_GUESSES]
    rivals = [question.equality for question in asked]
    near = [q for q in asked if q.source in lines and q.asker == "branch"]
    for question in dict.fromkeys([*near, *asked]):
        yield Need(question.equality, escapes=rivals, is_branch=True)
    latest = failed.questions.latest(str(error))[:_MOST_GUESSES] if is_about_sizes else []
    yield from (Need(equality, escapes=latest) for equality in latest)


def _sides(
    call: SymbolicCall,
    undecided: Undecided,
    assumed: Assumptions,
    error: Exception,
    source: Source | None,
) -> Iterator[Need]:
    """Both answers to an undecided inequality, the likelier first. JAX does not say which fails."""
    asked, site = undecided
    large = dict.fromkeys(assumed.names, _LARGE)

    def need(side: Condition, *, is_required: bool = False) -> Need:
        check = (site, side == asked) if site else None
        is_branch = not site and not is_required
        return Need(side, is_required, is_branch=is_branch, check=check)

    # Checks are written `if not a >= b: raise` or `if a < b: raise`.
    likely = asked if "=" in asked.relation else asked.negated()
    if site and likely.holds(large):  # JAX wants an array that is not too small.
        yield from (need(likely), need(likely.negated()))
        return
    if asked.right.is_number and not likely.holds(large):
        likely = likely.negated()

    def outcome(side: Condition) -> _Outcome:
        """Trace with numbers that meet this side."""
        sizes = witness(assumed.names, [*assumed.conditions, side], seed=1)
        refusal = call.refusal(sizes) if sizes else error
        if refusal is None:
            return _Outcome.PASSES
        if _is_raised_at(call, refusal, source):
            return _Outcome.FAILS_HERE
        return _Outcome.FAILS_ELSEWHERE

    other = likely.negated()
    if_other = outcome(other)
    if if_other is _Outcome.FAILS_HERE:  # So this line is a check and not a branch.
        yield from (need(likely, is_required=True), need(other))
        return
    if_likely = outcome(likely)
    if if_likely > if_other:
        yield from (need(other, is_required=if_likely is _Outcome.FAILS_HERE), need(likely))
    else:
        yield from (need(likely), need(other))


def _is_raised_at(call: SymbolicCall, error: Exception, source: Source | None) -> bool:
    """Whether `error` comes from that line, or from a `raise` in the same function."""
    blamed = call.blame(error)
    if blamed and source and is_own_check(error):
        return (blamed.file, blamed.function) == (source.file, source.function)
    return blamed == source
