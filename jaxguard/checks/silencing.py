"""Leaving findings out: by kind, by a comment, and in `pyproject.toml`."""

import difflib
import functools
import linecache
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxguard._core.findings import Finding
from jaxguard._core.kinds import ShapeGuardKind
from jaxguard.checks import targets
from jaxguard.checks.registry import RULES

_COMMENT = re.compile(r"#\s*jaxguard:\s*ignore\b(?:\[([^\]]*)\])?")


class SettingsError(ValueError):
    """A kind that does not exist, or a `[tool.jaxguard]` table that cannot be used."""


def known_kinds(kinds: str | Iterable[str], place: str = "ignore") -> frozenset[str]:
    """The given kinds, of which each must exist."""
    known = [*RULES, *ShapeGuardKind, *targets.KINDS]
    given = frozenset(
        kinds if isinstance(kinds, Iterable) and not isinstance(kinds, str) else [kinds]
    )
    for kind in sorted(given.difference(known), key=str):
        close = difflib.get_close_matches(str(kind), known, n=1)
        hint = f"did you mean '{close[0]}'?" if close else f"the kinds are {', '.join(known)}"
        raise SettingsError(f"{place}: no finding has the kind {kind!r}; {hint}")
    return given


def configured_kinds(folder: Path) -> frozenset[str]:
    """What the nearest `pyproject.toml` with a `[tool.jaxguard]` table ignores."""
    for file in (each / "pyproject.toml" for each in (folder, *folder.parents)):
        if not file.is_file():
            continue
        try:
            table = _table(file.read_bytes())
        except ValueError as error:
            raise SettingsError(f"{file} is not TOML in UTF-8: {error}") from None
        if table is None:
            continue
        kinds = table.get("ignore", []) if isinstance(table, dict) else None
        is_list = isinstance(kinds, list) and all(isinstance(kind, str) for kind in kinds)
        if not is_list or table.keys() - {"ignore"}:
            raise SettingsError(f'{file}: [tool.jaxguard] takes only `ignore = ["kind", ...]`')
        return known_kinds(table.get("ignore", []), str(file))
    return frozenset()


@functools.lru_cache(maxsize=8)
def _table(data: bytes) -> Any:
    if b"jaxguard" not in data.replace(b"\0", b""):  # Another project's file is not ours to judge.
        return None
    return tomllib.loads(data.decode("utf-8-sig")).get("tool", {}).get("jaxguard")


def is_silenced(finding: Finding) -> bool:
    """Whether a comment on its line, or alone on the line above, names its kind."""
    if (source := finding.source) is None:
        return False
    own, above = (linecache.getline(source.file, source.line - up) for up in (0, 1))
    comment = _COMMENT.search(own) or _COMMENT.match(above.lstrip())
    if comment is None:
        return False
    place = f"{source.file}:{source.line}"
    if not (comment[1] or "").strip():
        raise SettingsError(f"{place}: name the kind, as in `# jaxguard: ignore[{finding.kind}]`")
    return finding.kind in known_kinds(comment[1].replace(",", " ").split(), place)
