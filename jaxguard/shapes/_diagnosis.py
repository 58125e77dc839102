"""What may mend a trace that failed, the likeliest first."""

from collections.abc import Iterator

from jaxguard._core.findings import Source
from jaxguard._core.size_internals import (
    is_inconclusive,
    may_divide_by_zero,
    needs_a_number,
)
from jaxguard._core.versions import failure_frames
from jaxguard.shapes._assumptions import Assumptions
from jaxguard.shapes._attempts import Attempt, Call, is_from_a_library, is_own_check, mismatches
from jaxguard.shapes._conditions import Condition
from jaxguard.shapes._frames import user_line
from jaxguard.shapes._host_arrays import refuses_an_index
from jaxguard.shapes._questions import Need, Undecided
from jaxguard.shapes._witnesses import witness

_MOST_GUESSES = 6
_LARGE = 10**6


def needs(call: Call, failed: Attempt, error: Exception, source: Source | None) -> Iterator[Need]:
    questions = failed.questions
    if is_inconclusive(error) and questions.undecided:
        yield from _sides(call, questions.undecided, questions.assumed, error, source)
        return
    if may_divide_by_zero(error):
        yield from (
            Need(q.equality.negated(), is_required=True) for q in questions.open("divisor")[:1]
        )
        return
    if demand := questions.failed_check():
        yield demand
    if questions.granted:  # The error may only be that the arrays do not know of those yet.
        return
    if refuses_an_index(error) or needs_a_number(error):
        # A layer that computes with a size's value holds weights that fix it.
        if is_from_a_library(error):
            yield from _mismatches(call, failed, source)
        return
    # A branch on the way to the error is likelier to matter than one that has returned.
    lines = {user_line(iter([frame])) for frame in failure_frames(error)} | {call.source}
    guesses = questions.open("branch", "set")[:_MOST_GUESSES]
    rivals = [question.equality for question in guesses]
    near = [q for q in guesses if q.source in lines and q.asker == "branch"]
    if not demand:
        yield from _mismatches(call, failed, source)
    for question in dict.fromkeys([*near, *guesses]):
        yield Need(question.equality, escapes=rivals, is_branch=True)
    latest = [] if demand else questions.latest(str(error))[:_MOST_GUESSES]
    yield from (Need(equality, escapes=latest) for equality in latest)


def _mismatches(call: Call, failed: Attempt, source: Source | None) -> Iterator[Need]:
    for equality in mismatches(call, failed, source):
        ones = [Condition.of(side, "==", 1) for side in (equality.left, equality.right)]
        yield Need(equality, is_required=True, escapes=ones)


def _sides(
    call: Call, undecided: Undecided, assumed: Assumptions, error: Exception, source: Source | None
) -> Iterator[Need]:
    """Both answers to an inequality. JAX does not say which of them fails, if any."""
    asked, site = undecided
    large = dict.fromkeys(assumed.names, _LARGE)

    def need(side: Condition, *, is_required: bool = False) -> Need:
        check = (site, side == asked) if site else None
        return Need(side, is_required, is_branch=not (site or is_required), check=check)

    # Checks are written `if not a >= b: raise` or `if a < b: raise`.
    likely = asked if "=" in asked.relation else asked.negated()
    if site and likely.holds(large):  # JAX wants an array that is not too small.
        yield from (need(likely), need(likely.negated()))
        return
    if asked.right.is_number and not likely.holds(large):
        likely = likely.negated()

    def trouble(side: Condition) -> int:
        sizes = witness(assumed.names, [*assumed.conditions, side], seed=1)
        refusal = call.refusal(sizes) if sizes else error
        return 0 if refusal is None else 1 + _is_raised_at(call, refusal, source)

    other = likely.negated()
    others_trouble = trouble(other)
    if others_trouble == 2:  # It fails at this very line, so this is a check and not a branch.
        yield from (need(likely, is_required=True), need(other))
        return
    own_trouble = trouble(likely)
    if own_trouble > others_trouble:
        yield from (need(other, is_required=own_trouble == 2), need(likely))
    else:
        yield from (need(likely), need(other))


def _is_raised_at(call: Call, error: Exception, source: Source | None) -> bool:
    """Whether `error` comes from that line, or from a `raise` in the same function."""
    blamed = call.blame(error)
    if blamed and source and is_own_check(error):
        return (blamed.file, blamed.function) == (source.file, source.function)
    return blamed == source
