"""A run, built from its records one at a time, whether they are live or from files."""

import collections
import dataclasses
import struct
from collections.abc import Iterable
from typing import Any

from jaxguard._core.findings import Finding, Severity
from jaxguard._core.kinds import TensorConflictKind
from jaxguard.recording.audit import Audit, audit
from jaxguard.recording.conflicts import Conflict, Ledger
from jaxguard.recording.recompiles import recompiled
from jaxguard.recording.records import (
    LARGEST_STEP,
    Columns,
    Header,
    Observation,
    Recompile,
    Record,
    Role,
    Statistic,
    Step,
    Values,
)
from jaxguard.recording.run_report import RunReport, Totals
from jaxguard.recording.value_log import Series, ValueLog

MOST_RECOMPILES = 100
"""How many are kept with their causes. Later ones are counted."""


@dataclasses.dataclass
class _Stream:
    """The records that follow one header. `series` also has the places of their skips."""

    process: int = 0
    first_step: int = LARGEST_STEP
    steps: int = 0
    recompiles: int = 0
    recompile_seconds: float = 0.0
    skipped: int = 0
    series: dict[int, tuple[Series, list[int]]] = dataclasses.field(default_factory=dict)


class Run:
    """All that is kept of a run. Its size depends on the tensors, and not on the steps."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.values = ValueLog()
        self.recompiles: list[Recompile] = []
        self.notes: list[Finding] = []
        self._last_step = 0
        self.headers: list[Header] = []
        self._streams: list[_Stream] = []

    @property
    def step_range(self) -> tuple[int, int]:
        """The first step and the last."""
        return min(self._last_step, *(s.first_step for s in self._streams)), self._last_step

    def add(self, record: Record) -> None:
        if isinstance(record, Header):
            self._begin(record)
        stream = self._streams[-1]
        match record:
            case Step():
                stream.steps += 1
                stream.first_step = min(stream.first_step, record.step)
                self._last_step = max(self._last_step, record.step)
            case Values():
                self._add_values(record, stream)
            case Observation():
                self.observe(record)
            case Recompile():
                stream.recompiles += 1
                stream.recompile_seconds += record.seconds
                if len(self.recompiles) < MOST_RECOMPILES:
                    self.recompiles.append(record)
            case Columns():
                places = [
                    i for i, column in enumerate(record.columns) if column.role == Role.SKIPPED
                ]
                stream.series[record.number] = self.values.series(record.columns), places

    def observe(self, observation: Observation) -> list[TensorConflictKind]:
        """Add an observation, and return the attributes of which it told something new."""
        return self.ledger.add(observation, self._streams[-1].process)

    def conflicts(self, ids: Iterable[str] | None = None) -> list[Conflict]:
        return self.ledger.conflicts(ids, processes=len(self._processes()) > 1)

    def report(self) -> RunReport:
        def busiest(count: str) -> Any:
            return max(sum(getattr(stream, count) for stream in each) for each in processes)

        processes = self._processes()
        totals = Totals(
            len(processes),
            busiest("steps"),
            len(self.ledger.sightings),
            busiest("recompiles"),
            busiest("recompile_seconds"),
        )
        result: Audit | None = None
        found: list[Finding] = []
        if any(header.values for header in self.headers):
            result, found = audit(self.values.summaries(), busiest("skipped"))
        # Processes run one program, and so recompile together.
        recompiles = {(r.step, r.function, r.causes): r for r in self.recompiles}.values()
        findings = [*found, *self.conflicts(), *map(recompiled, recompiles), *self.notes]
        findings.sort(key=lambda finding: list(Severity).index(finding.severity))
        return RunReport(findings, totals, result)

    def _processes(self) -> list[list[_Stream]]:
        """The streams of each process. One that starts at another step resumes the same run."""
        starts: collections.Counter[tuple[int, int]] = collections.Counter()
        found = collections.defaultdict(list)
        for header, stream in zip(self.headers, self._streams, strict=True):
            starts[header.process, stream.first_step] += 1
            found[header.process, starts[header.process, stream.first_step]].append(stream)
        return list(found.values())

    def _begin(self, header: Header) -> None:
        # Recorders that did not know of each other are all process 0: number them as they come.
        process = header.process if header.processes > 1 else len(self.headers)
        self.headers.append(header)
        self._streams.append(_Stream(process))
        self.ledger.may_vary |= header.may_vary
        self.ledger.ignore |= set(header.ignore)

    def _add_values(self, values: Values, stream: _Stream) -> None:
        if values.columns not in stream.series:
            raise ValueError(
                f"no record of columns with the number {values.columns} comes before it"
            )
        series, places = stream.series[values.columns]
        self.values.add(series, values.step, values.data)
        for place in places:
            offset = 4 * (place * len(Statistic) + Statistic.MAX)
            (count,) = struct.unpack_from("<f", values.data, offset)
            stream.skipped += int(count) if 0 < count < LARGEST_STEP else 0
