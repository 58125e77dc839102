"""Findings as text, in the style of a compiler's diagnostics."""

from __future__ import annotations

import contextlib
import linecache
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.text import Text

    from jaxguard._core.findings import Finding, Source

_COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "bold blue"}


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or fake a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def plain_text(findings: Iterable[Finding]) -> str:
    return "\n\n".join(
        "\n".join(label + printable(text) for label, _, text in _lines(finding))
        for finding in findings
    )


def styled_text(finding: Finding) -> Text:
    from rich.text import Text

    lines = _lines(finding)
    return Text("\n").join(Text.assemble((a, style), printable(b)) for a, style, b in lines)


def _lines(finding: Finding) -> Iterator[tuple[str, str, str]]:
    """Each line's label, the label's style, and its text."""
    yield f"{finding.severity}[{finding.kind}]: ", _COLOURS[finding.severity], finding.message
    if source := finding.source:
        yield "  --> ", "blue", _short_location(source)
        if code := code_at(source):
            yield f"{source.line:5} | ", "blue", code.expandtabs(4)
    if finding.path and finding.path not in finding.message:
        yield "  leaf: ", "bold", finding.path
    for note in finding.notes:
        yield "  note: ", "bold", note
    if finding.help:
        yield "  help: ", "bold green", finding.help


def code_at(source: Source) -> str:
    # A trace file from elsewhere can name any file. Notebook cells are in the cache already.
    is_python = source.file.endswith(".py") or source.file in linecache.cache
    return linecache.getline(source.file, source.line).rstrip() if is_python else ""


def _short_location(source: Source) -> str:
    file = Path(source.file)
    # The file may lie elsewhere, and the working directory may have been removed.
    with contextlib.suppress(ValueError, FileNotFoundError):
        file = file.relative_to(Path.cwd())
    return f"{file}:{source.line} in {source.function}"


def listed(names: Sequence[str], most: int = 3) -> str:
    """
    >>> listed("abcde")
    'a, b, c and 2 more'
    """
    more = f" and {len(names) - most} more" if names[most:] else ""
    return ", ".join(names[:most]) + more
