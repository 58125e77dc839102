"""One fault, as a value."""

import dataclasses
from enum import StrEnum, auto
from typing import Any

from jaxguard._core.rendering import plain_text


class Severity(StrEnum):
    """`error` is certainly wrong, `warning` is inferred, and `note` is for information."""

    ERROR = auto()
    WARNING = auto()
    NOTE = auto()


@dataclasses.dataclass(frozen=True, order=True)
class Source:
    """A line of the user's code."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """What is wrong, where, and what to do about it.

    A kind with typed details is a subclass that adds them as fields.

    Attributes:
        kind: The stable code.
        message: The headline.
        severity: Whether it is certain, inferred or only informative.
        path: The leaf, as in `params['dense']['kernel']`.
        source: The user's line.
        notes: Why it matters, or what else is involved.
        help: The remedy.
    """

    kind: StrEnum
    message: str
    severity: Severity = Severity.ERROR
    path: str | None = None
    source: Source | None = None
    notes: tuple[str, ...] = ()
    help: str | None = None

    @property
    def details(self) -> dict[str, Any]:
        """The fields that this finding's class adds to those that all findings have."""
        names = (field.name for field in dataclasses.fields(self))
        return {n: getattr(self, n) for n in names if n not in Finding.__dataclass_fields__}

    def __str__(self) -> str:
        return plain_text([self])
