"""Leaving findings out: by kind, by a comment, and in `pyproject.toml`.

A setting that cannot be used is a finding, not an exception, since comments and files are read in
the middle of the user's run.
"""

import dataclasses
import difflib
import functools
import linecache
import re
import tomllib
from collections.abc import Iterable
from enum import StrEnum, auto
from pathlib import Path
from typing import Any

from jaxguard._core.findings import Finding, Severity, Source
from jaxguard._core.kinds import CostKind, LoopKind, ProbeKind, ShapeGuardKind
from jaxguard.checks import targets
from jaxguard.checks._registry import RULES

_COMMENT = re.compile(r"#\s*jaxguard:\s*ignore\b(?:\[([^\]]*)\])?")


class SettingsError(ValueError):
    """A kind that does not exist, or a `[tool.jaxguard]` table that cannot be used."""


class SettingKind(StrEnum):
    INVALID_SETTING = auto()


@dataclasses.dataclass(frozen=True)
class Ignored:
    """The kinds that a setting names, and what is wrong with it."""

    kinds: frozenset[str] = frozenset()
    faults: tuple[Finding, ...] = ()


def invalid_setting(message: str, source: Source | None = None) -> Finding:
    return Finding(
        kind=SettingKind.INVALID_SETTING, severity=Severity.WARNING, message=message, source=source
    )


def raise_invalid_setting(findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.kind is SettingKind.INVALID_SETTING:
            raise SettingsError(finding.message)


def named_kinds(kinds: str | Iterable[str], place: str, source: Source | None = None) -> Ignored:
    """Those of `kinds` that exist, and a fault for each that does not."""
    others = [*ShapeGuardKind, *targets.KINDS, *CostKind, *LoopKind, *ProbeKind]
    known = dict.fromkeys([*RULES, *others])
    is_one = isinstance(kinds, str) or not isinstance(kinds, Iterable)
    given: frozenset[Any] = frozenset([kinds] if is_one else kinds)
    faults = []
    for kind in sorted(given.difference(known), key=str):
        close = difflib.get_close_matches(str(kind), known, n=1)
        hint = f"did you mean '{close[0]}'?" if close else f"the kinds are {', '.join(known)}"
        faults.append(invalid_setting(f"{place}: no finding has the kind {kind!r}; {hint}", source))
    return Ignored(given.intersection(known), tuple(faults))


def configured_kinds(folder: Path) -> Ignored:
    """What the nearest `pyproject.toml` with a `[tool.jaxguard]` table ignores."""
    for parent in (folder, *folder.parents):
        file = parent / "pyproject.toml"
        try:
            table = _table(file.read_bytes())
        except OSError:  # There is none, or it is not this user's to read.
            continue
        except ValueError as error:
            return _unusable(f"{file} is not TOML in UTF-8: {error}")
        if table is None:
            continue
        if not _is_valid(table):
            return _unusable(f'{file}: [tool.jaxguard] takes only `ignore = ["kind", ...]`')
        return named_kinds(table.get("ignore", []), str(file))
    return Ignored()


def commented_kinds(finding: Finding) -> Ignored:
    """What a comment on the finding's line, or alone on the line above, ignores."""
    source = finding.source
    if source is None:
        return Ignored()
    own = linecache.getline(source.file, source.line)
    above = linecache.getline(source.file, source.line - 1)
    comment = _COMMENT.search(own) or _COMMENT.match(above.lstrip())
    if comment is None:
        return Ignored()
    place = f"{source.file}:{source.line}"
    kinds = (comment[1] or "").replace(",", " ").split()
    if not kinds:
        example = f"# jaxguard: ignore[{finding.kind}]"
        return _unusable(f"{place}: name the kind, as in `{example}`", source)
    return named_kinds(kinds, place, source)


def _unusable(message: str, source: Source | None = None) -> Ignored:
    return Ignored(faults=(invalid_setting(message, source),))


@functools.lru_cache(maxsize=8)
def _table(data: bytes) -> Any:
    if b"jaxguard" not in data.replace(b"\0", b""):  # Another project's file is not ours to judge.
        return None
    tools = tomllib.loads(data.decode("utf-8-sig")).get("tool")
    return tools.get("jaxguard") if isinstance(tools, dict) else None


def _is_valid(table: Any) -> bool:
    if not isinstance(table, dict) or table.keys() - {"ignore"}:
        return False
    kinds = table.get("ignore", [])
    return isinstance(kinds, list) and all(isinstance(kind, str) for kind in kinds)
