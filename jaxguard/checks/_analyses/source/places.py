"""Where a finding is: the user's line, and the line inside the library that it called.

Whether code is installed decides which of the two a line is, and never what is found.
"""

from collections.abc import Sequence
from typing import TypedDict

from jax.extend.core import JaxprEqn

from jaxguard._core.files import framework_of, is_user_file
from jaxguard._core.findings import Source
from jaxguard._core.source import equation_stack
from jaxguard._ir.nodes import Scope, Value


class Place(TypedDict):
    """The fields of a `Suspicion` that say where it is."""

    source: Source | None
    library: Source | None


def equations_to(at: Value | Scope) -> list[JaxprEqn]:
    """The equations of the scopes around `at`, outermost first, and then its own."""
    if isinstance(at, Scope):
        return list(at.enclosing)
    chain = list(at.scope.enclosing)
    # A carry or a shard has the equation of its scope, which is in the chain already.
    if at.eqn is not None and at.eqn is not at.scope.eqn:
        chain.append(at.eqn)
    return chain


def stack(at: Value | Scope) -> list[Source]:
    """The lines outside JAX that made a value or entered a scope, innermost first."""
    return list(equation_stack(*equations_to(at)))


def place(at: Value | Scope | None) -> Place:
    return place_in(stack(at) if at else [])


def place_in(lines: Sequence[Source]) -> Place:
    """The user's innermost line in a stack, and the line at fault in what that line calls."""
    source = next((line for line in lines if is_user_file(line.file)), None)
    inside = lines[: lines.index(source)] if source else lines
    return {"source": source, "library": authors_line(inside)}


def parting(first: list[Source], second: list[Source]) -> tuple[list[Source], list[Source]]:
    """Both stacks, cut at the function in which they part ways by two different lines.

    If they part inside a framework, or by calling different functions, they are left whole.
    """
    for depth in range(1, min(len(first), len(second)) + 1):
        ours, theirs = first[-depth], second[-depth]
        if (ours.file, ours.function) != (theirs.file, theirs.function):
            break
        if ours != theirs and not framework_of(ours.file):
            return first[-depth:], second[-depth:]
    return first, second


def written_at(at: Value | Scope) -> Source | None:
    """The one line to name for `at`, which is the same whether that code is installed or not."""
    return authors_line(stack(at))


def authors_line(lines: Sequence[Source]) -> Source | None:
    """The innermost line outside a framework, or else the innermost of all.

    A mistake is more likely in what calls a layer or an optimizer than inside it.
    """
    for line in lines:
        if not framework_of(line.file):
            return line
    return lines[0] if lines else None
