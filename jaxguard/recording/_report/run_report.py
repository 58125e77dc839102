"""The report of a run."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from jaxguard._core.findings import Finding
from jaxguard._core.rendering import plain_text, printable, styled_text
from jaxguard._core.report import Report
from jaxguard.recording._report.audit import Audit
from jaxguard.recording._report.wording import abridged

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclasses.dataclass(frozen=True)
class Totals:
    """The size of a run. With several processes, each count is that of the busiest.

    `steps` are those of the training step, and `other_steps` those of each other function.
    """

    processes: int
    steps: int
    tensors: int
    recompiles: int
    recompile_seconds: float
    other_steps: tuple[tuple[str, int], ...] = ()


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class RunReport(Report):
    """The findings of a run, its totals, and its audit if it recorded values."""

    totals: Totals
    audit: Audit | None

    def __init__(self, findings: Iterable[Finding], totals: Totals, audit: Audit | None) -> None:
        super().__init__(findings)
        object.__setattr__(self, "totals", totals)
        object.__setattr__(self, "audit", audit)

    @property
    def ok(self) -> bool:
        """Whether there is no error: `jaxguard report` would exit with 0.

        Healthy runs have warnings too, such as an overflow while the loss scale settles.
        """
        return not self.errors

    def overview(self) -> dict[str, str]:
        """The run in a few labelled lines."""
        totals = self.totals
        cost = f" ({totals.recompile_seconds:.2f} s)" if totals.recompiles else ""
        lines = {"processes": str(totals.processes)} if totals.processes > 1 else {}
        lines["steps"] = f"{totals.steps:,}"
        for name, count in totals.other_steps:
            lines[f"steps of {printable(name)}"] = f"{count:,}"
        lines["tensors"] = f"{totals.tensors:,}"
        lines["recompiles"] = f"{totals.recompiles:,}{cost}"
        if self.audit is None:
            return lines | {"values and gradients": "not recorded"}
        states = self.audit.gradient_states
        first = self.audit.first_nonfinite_step
        return lines | {
            "gradients": ", ".join(f"{len(ids):,} {state}" for state, ids in states.items()),
            "first non-finite step": "none" if first is None else str(first),
        }

    def __repr__(self) -> str:
        shown, footer = self._printed()
        return f"{plain_text(shown)}\n\n{footer}".lstrip()

    def __rich_console__(self, *_: object) -> Iterator["RenderableType"]:
        shown, footer = self._printed()
        for finding in shown:
            yield from (styled_text(finding), "")
        yield footer

    def _printed(self) -> tuple[list[Finding], str]:
        """One cause can touch a thousand tensors, and the overview should stay in sight."""
        shown, hidden = abridged(self.findings)
        lines = [f"... and {hidden}, which the JSON lists\n"] if hidden else []
        lines += [f"{label}: {text}" for label, text in self.overview().items()]
        return shown, "\n".join([*lines, self.summary()])
