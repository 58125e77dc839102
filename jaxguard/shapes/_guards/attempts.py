"""One trace of the user's function, with symbolic sizes or with numbers."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxguard._core import markers
from jaxguard._core.files import is_jax_file, is_user_file
from jaxguard._core.findings import Source
from jaxguard._core.meta import Size
from jaxguard._core.source import equation_source
from jaxguard._core.spec import with_sizes
from jaxguard._core.tracing import Trace, trace
from jaxguard._core.versions import failure_frames, transformed_equations
from jaxguard._ir.control import walk
from jaxguard._ir.primitives import shape_of
from jaxguard.shapes._guards.frames import Site, has_raised, user_line
from jaxguard.shapes._guards.host_arrays import sliceable_arrays
from jaxguard.shapes._guards.questions import Questions
from jaxguard.shapes._session import Session
from jaxguard.shapes._sizes.assumptions import Assumptions
from jaxguard.shapes._sizes.conditions import Condition
from jaxguard.shapes._sizes.polynomials import Polynomial


@dataclasses.dataclass(frozen=True)
class SymbolicCall:
    """A function with its example arguments, whose specs have no unknown axes.

    Attributes:
        slices_numpy: Whether it slices NumPy arrays that it holds by named sizes.
    """

    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    static_argnums: int | Sequence[int]
    source: Source | None
    slices_numpy: bool = False

    def running(self) -> contextlib.AbstractContextManager[int]:
        """The context in which to trace it. That gives the number of NumPy arrays it swapped."""
        return sliceable_arrays([self.fn, self.args, self.kwargs] if self.slices_numpy else [])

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
        if error.__traceback__ is None:
            return self.source
        equations = transformed_equations(error)
        made_at = equation_source(equations[-1], *equations[:-1]) if equations else None
        return made_at or user_line(reversed(failure_frames(error))) or self.source


@dataclasses.dataclass(frozen=True)
class Attempt:
    """A trace with symbolic sizes, which gave either a `trace` or an `error`."""

    assumed: Assumptions
    questions: Questions
    trace: Trace | None = None
    error: Exception | None = None


def attempt(call: SymbolicCall, assumed: Assumptions, checks: Mapping[Site, bool]) -> Attempt:
    """Trace with symbolic sizes that meet `assumed`.

    `assumed` must not have been traced with before. JAX would reuse what it has cached for those
    sizes, and the comparisons in that code would not be seen.
    """
    questions, sizes = Questions(assumed, checks), assumed.sizes
    try:
        with questions.overhearing(), call.running():
            return Attempt(assumed, questions, trace=call.trace(sizes))
    except Exception as error:
        return Attempt(assumed, questions, error=error)


def disagreement(call: SymbolicCall, passed: Attempt, sizes: Mapping[str, int]) -> Exception | None:
    """What tracing at these sizes raises, or an error if its results are not the symbolic ones."""
    assert passed.trace is not None
    try:
        concrete = call.trace(sizes)
    except Exception as error:
        return error
    found = [shape_of(result) for result in concrete.body.jaxpr.outvars]
    expected = [
        tuple(passed.assumed.in_user_names(size).evaluate(sizes) for size in shape_of(result))
        for result in passed.trace.body.jaxpr.outvars
    ]
    if found == expected:
        return None
    return ValueError(f"the results have the shapes {found}, not {expected}")


def is_own_check(error: Exception) -> bool:
    """Whether a `raise`, an `assert` or a contract outside JAX refused the sizes."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or is_jax_file((code := last.tb_frame.f_code).co_filename):
        return False
    return has_raised(code, last.tb_lasti)


def is_from_a_library(error: Exception) -> bool:
    """Whether the code that was running, JAX apart, is a library's, such as a layer."""
    files = (frame.f_code.co_filename for frame, _ in reversed(failure_frames(error)))
    return not is_user_file(next(file for file in files if not is_jax_file(file)))


def unchecked_reshapes(
    traced: Trace, assumed: Assumptions
) -> Iterator[tuple[list[Polynomial], list[Polynomial], Source | None]]:
    """JAX takes it on trust that a reshape of symbolic sizes keeps the number of entries.

    This gives the old and the new shape, in the user's names, and the line of each that may not.
    """
    seen = set()
    for eqn, enclosing in walk(traced.body.jaxpr):
        if eqn.primitive.name != "reshape":
            continue
        shapes = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
        if shapes in seen:
            continue
        seen.add(shapes)
        old, new = (list(map(Polynomial.of, shape)) for shape in shapes)
        if not assumed.proves_of_symbols(Condition.of(math.prod(old), "==", math.prod(new))):
            old, new = (list(map(assumed.in_user_names, shape)) for shape in (old, new))
            yield old, new, equation_source(eqn, *enclosing)
