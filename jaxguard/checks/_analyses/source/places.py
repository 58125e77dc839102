"""Where a finding is: the user's line, and the line inside the library that it called.

Whether code is installed decides which of the two a line is, and never what is found.
"""

from collections.abc import Sequence
from typing import TypedDict

from jaxguard._core.files import framework_of, is_user_file
from jaxguard._core.findings import Source
from jaxguard._core.source import equation_stack
from jaxguard._ir.nodes import Scope, Value


class Place(TypedDict):
    """The fields of a `Suspicion` that say where it is."""

    source: Source | None
    library: Source | None


def stack(at: Value | Scope) -> list[Source]:
    """The lines outside JAX that made a value or entered a scope, innermost first."""
    chain = list(at.enclosing if isinstance(at, Scope) else at.scope.enclosing)
    if isinstance(at, Value) and at.eqn is not None and at.eqn is not at.scope.eqn:
        chain.append(at.eqn)
    return list(equation_stack(*chain))


def place(at: Value | Scope | None) -> Place:
    return place_in(stack(at) if at else [])


def place_in(lines: Sequence[Source]) -> Place:
    """The place of a stack of lines."""
    source = next((line for line in lines if is_user_file(line.file)), None)
    inside = lines[: lines.index(source)] if source else lines
    return {"source": source, "library": authors_line(inside)}


def parting(first: list[Source], second: list[Source]) -> tuple[list[Source], list[Source]]:
    """Both stacks without what lies inside the two lines at which one function calls each."""
    for depth in range(1, min(len(first), len(second)) + 1):
        ours, theirs = first[-depth], second[-depth]
        if (ours.file, ours.function) != (theirs.file, theirs.function):
            break
        if ours != theirs and not framework_of(ours.file):
            return first[-depth:], second[-depth:]
    return first, second


def written_at(at: Value | Scope) -> Source | None:
    """The one line to name for it, which is the same whether that code is installed or not."""
    return authors_line(stack(at))


def authors_line(lines: Sequence[Source]) -> Source | None:
    """A mistake is more likely in what calls a layer or an optimizer than inside it."""
    for line in lines:
        if not framework_of(line.file):
            return line
    return lines[0] if lines else None
