"""What the experiments give: findings with a measured size, and a report of what was tried."""

import dataclasses
from collections.abc import Iterable, Iterator
from enum import StrEnum, auto
from typing import TYPE_CHECKING

from jaxguard._core.findings import Finding, Severity
from jaxguard._core.kinds import ProbeKind
from jaxguard._core.report import Report

if TYPE_CHECKING:
    from rich.console import RenderableType


class NotApplicableError(Exception):
    """The step lacks what an experiment needs. The message says what."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measured(Finding):
    """What an experiment showed.

    Attributes:
        size: The effect that the message quotes, as a fraction.
        operation: The primitive at which the fault begins, if that is known.
    """

    severity: Severity = Severity.WARNING
    size: float
    operation: str | None = None


class ExperimentOutcome(StrEnum):
    PASSED = auto()
    FOUND = auto()
    NOT_APPLICABLE = auto()
    FAILED = auto()
    """It could not be carried out."""


@dataclasses.dataclass(frozen=True)
class Experiment:
    """How one experiment ended. `detail` says what it tried, or why it did not run."""

    kind: ProbeKind
    outcome: ExperimentOutcome
    detail: str

    @property
    def ran(self) -> bool:
        return self.outcome in (ExperimentOutcome.PASSED, ExperimentOutcome.FOUND)

    def __str__(self) -> str:
        return f"{self.kind}: {_WORDS[self.outcome]} ({self.detail})"


_WORDS = {
    ExperimentOutcome.PASSED: "ran and passed",
    ExperimentOutcome.FOUND: "ran and found a fault",
    ExperimentOutcome.NOT_APPLICABLE: "did not apply",
    ExperimentOutcome.FAILED: "could not run",
}


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class ProbeReport(Report):
    """A report that also says how each experiment ended."""

    experiments: tuple[Experiment, ...]

    def __init__(self, findings: Iterable[Finding], experiments: Iterable[Experiment]) -> None:
        super().__init__(findings)
        object.__setattr__(self, "experiments", tuple(experiments))

    def __repr__(self) -> str:
        return "\n  ".join([super().__repr__(), *map(str, self.experiments)])

    def __rich_console__(self, *_: object) -> Iterator["RenderableType"]:
        from rich.text import Text  # A detail may quote a path, which must not be read as markup.

        yield from super().__rich_console__()
        for experiment in self.experiments:
            yield Text(f"  {experiment}", style="dim")


def percent(fraction: float) -> str:
    """A fraction with two digits that count, as `43%` or `0.021%`."""
    if fraction >= 10:
        return f"{fraction:.3g} times its size"
    return f"{fraction:.0%}" if fraction >= 0.1 else f"{100 * fraction:.2g}%"
