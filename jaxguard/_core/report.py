"""All the findings of one check."""

import collections
import dataclasses
import html
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jaxguard._core.errors import raise_findings
from jaxguard._core.findings import Finding, Severity
from jaxguard._core.rendering import plain_text, styled_text

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Report:
    """Findings in order. Prints in a terminal (in colour through rich), a log and a notebook.

    Control characters in names are spelt out, so a name cannot garble a terminal.
    """

    findings: tuple[Finding, ...]

    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        object.__setattr__(self, "findings", tuple(findings))

    @staticmethod
    def gravest_first(findings: Iterable[Finding]) -> "Report":
        """Errors, then warnings, then notes, each in the order given."""
        return Report(sorted(findings, key=lambda finding: list(Severity).index(finding.severity)))

    @property
    def errors(self) -> tuple[Finding, ...]:
        """The findings that are certainly wrong."""
        return tuple(f for f in self.findings if f.severity == Severity.ERROR)

    @property
    def warnings(self) -> tuple[Finding, ...]:
        """The findings that are inferred, and probably wrong."""
        return tuple(f for f in self.findings if f.severity == Severity.WARNING)

    @property
    def ok(self) -> bool:
        """Whether there is neither an error nor a warning: the command would exit with 0."""
        return not self.errors and not self.warnings

    def raise_errors(self) -> None:
        """Raise one `GuardError` with all the errors, if there are any."""
        raise_findings(self.errors)

    def to_dict(self) -> dict[str, Any]:
        """Plain data: `ok`, and `findings` with each one's fields and typed details."""
        return {"ok": self.ok, **jsonable(self)}

    def to_json(self) -> str:
        """The same as strict JSON."""
        return json.dumps(self.to_dict(), indent=2)

    def summary(self) -> str:
        counts = collections.Counter(finding.severity for finding in self.findings)
        parts = [f"{counts[s]} {s}{'s' * (counts[s] != 1)}" for s in Severity if counts[s]]
        return ", ".join(parts) or "no findings"

    def __repr__(self) -> str:
        return f"{plain_text(self.findings)}\n\n{self.summary()}".lstrip()

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"

    def __rich_console__(self, *_: object) -> Iterator["RenderableType"]:
        for finding in self.findings:
            yield from (styled_text(finding), "")
        yield self.summary()


def jsonable(value: Any) -> Any:
    """Plain data for `json`. What JSON has no form for, NaN included, becomes its text."""
    if dataclasses.is_dataclass(value):
        return {f.name: jsonable(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [jsonable(item) for item in value]
    if value is None or isinstance(value, int | str):
        return value
    return value if isinstance(value, float) and math.isfinite(value) else str(value)
