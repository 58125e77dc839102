"""A TOSA graph as plain values: what the reader gives, and the validator and the writer take."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxguard._core.findings import Source


class TosaValue(NamedTuple):
    """A tensor, or a shape: a list of sizes, whose `dtype` is `"shape"` and `shape` its length.

    `variable` is the name of the persistent variable that a tensor stands for.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: bytes | memoryview = b""
    variable: str | None = None
    unranked: bool = False


class Attributes(NamedTuple):
    """An attribute table. `kind` is the operator that this type of table was defined for."""

    kind: str
    fields: tuple[tuple[str, Any], ...] = ()


class Operator(NamedTuple):
    name: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Attributes | None = None
    location: str = ""


class Block(NamedTuple):
    name: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    values: Sequence[TosaValue]
    operators: Sequence[Operator]


class Region(NamedTuple):
    """A graph that control flow can name. It is entered at its first block."""

    name: str
    blocks: Sequence[Block]


class Version(NamedTuple):
    major: int = 1
    minor: int = 0
    patch: int = 0
    draft: bool = False

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}{' draft' * self.draft}"


class TosaGraph(NamedTuple):
    regions: Sequence[Region]
    version: Version = Version()


# Locations are in MLIR's syntax, which Arm's tools read and write.
_LONGEST_LOCATION = 2**13
_ESCAPED = re.compile(r"\\([0-9A-F]{2})")
_LOCATION = re.compile(r'loc\((?:"([^"]*)"\()?"([^"]*)":(\d{1,9}):')


def location_text(source: Source | None) -> str:
    """
    >>> location_text(Source("net.py", 7, "apply"))
    'loc("apply"("net.py":7:0))'
    """
    if source is None:
        return ""
    return f'loc("{_escape(source.function)}"("{_escape(source.file)}":{source.line}:0))'


def location_source(text: str) -> Source | None:
    """The line of Python that a location names, if it names one."""
    match = _LOCATION.match(text, endpos=_LONGEST_LOCATION)
    if not match:
        return None
    function, file = (_unescape(part or "?") for part in match.group(1, 2))
    # A report quotes the line, so a graph must not make it open any other kind of file.
    is_python = file.endswith(".py") or (file.startswith("<") and file.endswith(">"))
    return Source(file, int(match[3]), function) if is_python and file.isprintable() else None


def _escape(text: str) -> str:
    return re.sub(r'["\\\n]', lambda match: f"\\{ord(match[0]):02X}", text)


def _unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), text)
