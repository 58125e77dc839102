"""One trace at given sizes, and what it would take for a failed one to go on."""

import dataclasses
import dis
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxguard._core import markers
from jaxguard._core.files import is_jax_file
from jaxguard._core.findings import Source
from jaxguard._core.meta import Size
from jaxguard._core.sizes import expression
from jaxguard._core.source import equation_source
from jaxguard._core.spec import size_names, with_sizes
from jaxguard._core.tracing import Trace, trace
from jaxguard._core.versions import (
    einsum_label_sizes,
    failure_frames,
    inconclusive_comparison,
    needs_a_number,
    transformed_equations,
)
from jaxguard._ir.control import walk
from jaxguard._ir.primitives import shape_of
from jaxguard.shapes._assumptions import Assumptions
from jaxguard.shapes._conditions import Condition
from jaxguard.shapes._questions import Question, Questions, user_line
from jaxguard.shapes._session import Session

_MOST_GUESSES = 6
_SHAPE = re.compile(r"[(\[]((?:[^()\[\]]|\([^()]*\))+)[)\]]")
_COMMA = re.compile(r",\s*(?![^()]*\))")


@dataclasses.dataclass(frozen=True)
class Call:
    """A function with its example arguments, whose specs have no unknown axes."""

    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    static_argnums: int | Sequence[int]
    source: Source | None

    def trace(self, sizes: Mapping[str, Size]) -> Trace:
        args, kwargs = with_sizes((self.args, self.kwargs), sizes)
        with Session(strict=True).listening(), markers.listening(markers.Named):
            return trace(self.fn, args, kwargs, self.static_argnums)

    def refusal(self, sizes: Mapping[str, int]) -> Exception | None:
        """What tracing raises at these sizes, if anything."""
        try:
            self.trace(sizes)
        except Exception as error:
            return error
        return None

    def blame(self, error: Exception) -> Source | None:
        """The user's line behind `error`. In a derivative, that is the differentiated one."""
        equations = transformed_equations(error)
        made_at = equation_source(equations[-1], *equations[:-1]) if equations else None
        return made_at or user_line(reversed(failure_frames(error))) or self.source


@dataclasses.dataclass(frozen=True)
class Traced:
    """A trace that holds for all assumed sizes that answer no to its `questions`."""

    trace: Trace
    questions: Sequence[Question]


@dataclasses.dataclass(frozen=True)
class Stuck:
    """A trace that failed at `source`. Any one of `needs` may mend it, the likeliest first."""

    needs: Sequence[Condition]
    source: Source | None
    error: Exception


def attempt(call: Call, assumed: Assumptions) -> Traced | Stuck:
    questions = Questions(assumed)
    try:
        with questions.overhearing():
            traced = call.trace(assumed.sizes)
    except Exception as error:
        needs = _needs(call, error, assumed, questions.open())
        return Stuck(needs, call.blame(error), error)
    return _unchecked_reshape(call, traced, assumed) or Traced(traced, questions.open())


def is_own_check(error: Exception) -> bool:
    """Whether a `raise`, an `assert` or a contract outside JAX refused the sizes."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or is_jax_file((code := last.tb_frame.f_code).co_filename):
        return False
    return dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _unchecked_reshape(call: Call, traced: Trace, assumed: Assumptions) -> Stuck | None:
    """JAX takes it on trust that a reshape of symbolic sizes keeps the number of entries."""
    for eqn, enclosing in walk(traced.body.jaxpr):
        if eqn.primitive.name == "reshape":
            shapes = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
            if math.prod(shapes[0]) != math.prod(shapes[1]):
                old, new = (tuple(map(assumed.in_user_names, shape)) for shape in shapes)
                need = Condition.of(math.prod(old), "==", math.prod(new))
                if not assumed.proves(need):
                    error = TypeError(f"cannot reshape an array of shape {old} into {new}")
                    return Stuck([need], equation_source(eqn, *enclosing) or call.source, error)
    return None


def _needs(
    call: Call, error: Exception, assumed: Assumptions, questions: Sequence[Question]
) -> list[Condition]:
    if comparison := inconclusive_comparison(error):
        left, relation, right = comparison
        asked = Condition.of(assumed.in_user_names(left), relation, assumed.in_user_names(right))
        return [asked, asked.negated()] if "=" in relation else [asked.negated(), asked]
    if needs_a_number(error):
        return []
    for sizes in einsum_label_sizes(error):
        first, *others = dict.fromkeys(assumed.in_user_names(n) for n in sizes if n != 1) or [1]
        if others:
            return [Condition.of(first, "==", others[0])]
    return list(dict.fromkeys(_guesses(call, error, assumed, questions)))


def _guesses(
    call: Call, error: Exception, assumed: Assumptions, questions: Sequence[Question]
) -> Iterator[Condition]:
    """The equalities whose denial may have led to `error`, the likeliest first."""
    lines = {user_line(iter([frame])) for frame in failure_frames(error)} | {call.source}
    nearby = [q for q in questions if q.asker != "jax" or q.source in lines][:_MOST_GUESSES]
    # JAX asks whether nearly every size is 1 or 0, so that is the last thing to suspect.
    routine = [q for q in nearby if q.asker == "jax" and _is_routine(q.equality)]
    telling = [q for q in nearby if q not in routine]
    for question in telling:
        is_likely = question.asker == "branch" or _is_named(question.equality, error, assumed)
        if is_likely and question.source in lines:
            yield question.equality
    yield from itertools.islice(_differences(str(error), assumed), 1)
    yield from (question.equality for question in (*telling, *routine))


def _is_routine(equality: Condition) -> bool:
    return equality.right == "1" or (equality.right == "0" and "mod(" not in equality.left)


def _is_named(equality: Condition, error: Exception, assumed: Assumptions) -> bool:
    """Whether the message could be about it."""
    return set(size_names(equality.sides(assumed.sizes))) <= set(re.findall(r"\w+", str(error)))


def _differences(message: str, assumed: Assumptions) -> Iterator[Condition]:
    """Where the shapes in a message differ. `stack` and `scan` compare theirs unheard, in sets."""
    line = message.partition("\n")[0].rstrip(".")
    shapes = [_COMMA.split(text.rstrip(",")) for text in _SHAPE.findall(line)]
    sizes = [[text] for text in _COMMA.split(line.rpartition(": ")[2])]
    for first, second in itertools.chain(itertools.pairwise(shapes), itertools.pairwise(sizes)):
        for left, right in zip(first, second, strict=False) if len(first) == len(second) else ():
            if left != right and _is_size(left, assumed) and _is_size(right, assumed):
                yield Condition.of(assumed.in_user_names(left), "==", assumed.in_user_names(right))


def _is_size(text: str, assumed: Assumptions) -> bool:
    try:
        names = expression(text).names
    except ValueError:
        return False
    return all(name in assumed.symbols for name in names)
