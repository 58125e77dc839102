"""What the user says of the arguments, where structure cannot tell state from data."""

import dataclasses
import difflib
from collections.abc import Iterable
from typing import Self

from jaxguard._core.tracing import Keys, Leaves


@dataclasses.dataclass(frozen=True)
class Roles:
    """Each entry is an argument's name, or the path of a part of one, as findings print it.

    Attributes:
        state: What is fed back to the next call, or counts the calls.
        data: What is not, however much a result looks like a new version of it.
    """

    state: tuple[str, ...] = ()
    data: tuple[str, ...] = ()

    @classmethod
    def of(cls, state: str | Iterable[str], data: str | Iterable[str]) -> Self:
        roles = cls(_paths(state, "state"), _paths(data, "data"))
        if both := set(roles.state) & set(roles.data):
            raise ValueError(f"{min(both)} is declared both as state and as data")
        return roles

    def locate(self, arguments: Leaves) -> dict[Keys, bool]:
        """The keys of each declared part, and whether it is state."""
        if not self.state and not self.data:
            return {}
        parts = {keys[:end] for keys in arguments.keys for end in range(1, len(keys) + 1)}
        by_path = {arguments.path(keys): keys for keys in parts}
        located = {}
        for role, paths in (("state", self.state), ("data", self.data)):
            for path in paths:
                if path in by_path:
                    located[by_path[path]] = role == "state"
                elif path not in arguments.names:  # An argument may have no leaves in this call.
                    hint = _hint(path, by_path, arguments)
                    raise ValueError(f"{role}={path!r} is no traced argument of the call; {hint}")
        return located


def _hint(misspelt: str, paths: Iterable[str], arguments: Leaves) -> str:
    if close := difflib.get_close_matches(misspelt, paths, n=1):
        return f"did you mean {close[0]}?"
    return f"it has {list(arguments.names)}"


def is_declared_state(declared: dict[Keys, bool], keys: Keys) -> bool | None:
    """What the innermost declaration around `keys` says, or `None` if there is none."""
    if not declared:
        return None
    for end in range(len(keys), 0, -1):
        if keys[:end] in declared:
            return declared[keys[:end]]
    return None


def _paths(given: str | Iterable[str], role: str) -> tuple[str, ...]:
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    paths = tuple(given) if is_many else (given,)
    if not all(isinstance(path, str) for path in paths):
        raise TypeError(f"{role} takes the names of arguments, not {given!r}")
    return paths  # type: ignore[return-value]
