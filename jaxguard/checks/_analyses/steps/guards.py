"""What `jg.guard` does in a program, as its name scopes tell."""

from collections.abc import Iterator

from jaxguard._core.markers import GUARD_SCOPE, GUARD_UPDATES_SCOPE
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._program import Program

KEEPING_ZEROS = (
    ops.COPIES | ops.CHOICES | {"mul", "div", "neg", "min", "max", "clamp", "integer_pow"}
)


def is_guards(value: Value) -> bool:
    """Whether `value` is computed by a guard."""
    return value.is_under(GUARD_SCOPE)


def tagged(program: Program, scope: str) -> list[Value]:
    """The additions that a guard has put under this scope, so that the checker can find them."""
    return [value for value in program.labelled_sums if value.is_under(scope)]


def updates(program: Program) -> dict[Value, None]:
    """The updates that guards return, and what is only scaled from them, in program order."""

    def scaled(value: Value) -> Iterator[Value]:
        return (user for user in value.users if user.op in KEEPING_ZEROS and not ops.squared(user))

    return dict.fromkeys(search.reach(tagged(program, GUARD_UPDATES_SCOPE), scaled))
