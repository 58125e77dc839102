"""A run, built from its records one at a time, whether they are live or from files."""

import collections
import dataclasses
import difflib
from collections.abc import Callable, Iterable
from typing import Any

from jaxguard._core.findings import Finding, Severity
from jaxguard._core.kinds import TensorConflictKind
from jaxguard.recording._report.audit import Audit, audit
from jaxguard.recording._report.conflicts import Conflict, Ledger
from jaxguard.recording._report.onsets import Onset
from jaxguard.recording._report.recompiles import changes
from jaxguard.recording._report.run_report import RunReport, Totals
from jaxguard.recording._report.timeline import Timeline
from jaxguard.recording._store.history import Series
from jaxguard.recording._store.records import (
    LARGEST_STEP,
    Column,
    Columns,
    Explanation,
    Header,
    Observation,
    Recompile,
    Record,
    Role,
    Step,
    Values,
)

MOST_RECOMPILES = 100
"""How many are kept with their causes. Later ones are counted."""


@dataclasses.dataclass
class _Span:
    """The steps of one function in one stream."""

    first: int
    last: int
    count: int = 0


@dataclasses.dataclass
class _Stream:
    """The records that follow one header.

    Attributes:
        after: By track, the last step whose values an earlier stream has given.
        until: The step at which a later stream resumes the run, and so replaces this one.
        series: The track and the positions of each record of columns, by its number.
    """

    process: int
    after: dict[str, int]
    until: float
    spans: dict[str, _Span] = dataclasses.field(default_factory=dict)
    recompiles: int = 0
    recompile_seconds: float = 0.0
    series: dict[int, tuple[str, Any]] = dataclasses.field(default_factory=dict)

    @property
    def first_step(self) -> int:
        return min((span.first for span in self.spans.values()), default=LARGEST_STEP)


class Run:
    """All that is kept of a run. Its size depends on the tensors, and not on the steps.

    Attributes:
        reread: For a run from files, reads every step of a track's column from them again.
    """

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.timelines: dict[str, Timeline] = collections.defaultdict(Timeline)
        self.recompiles: list[Recompile] = []
        self.notes: list[Finding] = []
        self.headers: list[Header] = []
        self.reread: Callable[[str, Column], Series] | None = None
        self._streams: list[_Stream] = []
        self._last_values: dict[str, int] = {}
        self._differentiating: set[str] = set()

    def begin(self, header: Header, number: int, until: float = float("inf")) -> None:
        """Start the records of one recorder, the `number`th of those that the user gave."""
        # Recorders that did not know of each other are all process 0.
        process = header.process if header.processes > 1 else number
        self.headers.append(header)
        self._streams.append(_Stream(process, dict(self._last_values), until))
        self.ledger.may_vary |= header.may_vary
        self.ledger.ignore |= set(header.ignore)

    def add(self, record: Record) -> None:
        if isinstance(record, Header):
            return self.begin(record, len(self.headers))
        stream = self._streams[-1]
        match record:
            case Step(step=step, track=track):
                if track not in stream.spans:
                    stream.spans[track] = _Span(step, step)
                span = stream.spans[track]
                span.first, span.last = min(span.first, step), max(span.last, step)
                span.count += 1
            case Values():
                self._add_values(record, stream)
            case Observation():
                self.observe(record)
            case Recompile():
                stream.recompiles += 1
                stream.recompile_seconds += record.seconds
                if len(self.recompiles) < MOST_RECOMPILES:
                    self.recompiles.append(record)
            case Explanation(track=track):
                self.timelines[track].explanations.append(record)
            case Columns(track=track):
                stream.series[record.number] = track, self.timelines[track].register(record)

    def _add_values(self, values: Values, stream: _Stream) -> None:
        if values.columns not in stream.series:
            raise ValueError(
                f"no record of columns with the number {values.columns} comes before it"
            )
        track, positions = stream.series[values.columns]
        counts = stream.after.get(track, -1) < values.step < stream.until
        if counts:
            self._last_values[track] = values.step
        self.timelines[track].add(positions, values.step, values.data, counts=counts)

    def observe(self, observation: Observation) -> list[TensorConflictKind]:
        """Add an observation, and return the attributes of which it told something new."""
        if observation.requires_grad:
            self._differentiating.add(observation.track)
        return self.ledger.add(observation, self._streams[-1].process)

    def conflicts(self, ids: Iterable[str] | None = None) -> list[Conflict]:
        return self.ledger.conflicts(ids, processes=len(self._processes()) > 1)

    def tracks(self) -> list[str]:
        """Those of the watched functions: first any that takes gradients, and else as watched."""
        tracks = dict.fromkeys(track for stream in self._streams for track in stream.spans)
        tracks |= {track: None for track, timeline in self.timelines.items() if timeline.positions}
        return sorted(tracks, key=lambda track: (not self._trains(track), bool(track))) or [""]

    def _trains(self, track: str) -> bool:
        measured = track in self.timelines and self.timelines[track].trains
        return measured or track in self._differentiating

    def step_range(self, track: str) -> tuple[int, int]:
        """The first step of a function and its last."""
        spans = [stream.spans[track] for stream in self._streams if track in stream.spans]
        return min((s.first for s in spans), default=0), max((s.last for s in spans), default=0)

    def named_columns(self) -> dict[Column, tuple[str, Column]]:
        """Each column's track and itself, by its name in the run.

        Where several functions measure one id, all but the training step's get a prefix.
        """
        named: dict[Column, tuple[str, Column]] = {}
        for track in self.tracks():
            taken = {column.id for column in named}
            for column in self.timelines[track].positions:
                prefix = f"{track or 'first'}." if column.id in taken else ""
                named[column._replace(id=prefix + column.id)] = track, column
        return named

    def series(self, name: str, role: str | None = None) -> Series:
        """The steps at which a tensor was measured, and its statistics at each, as arrays.

        Args:
            name: An id, as in `result[2]` or `params['w']`. `hidden[3]` is one layer or member.
            role: `"value"`, `"gradient"`, `"update"`, `"loss_scale"` or `"skipped"`. By default,
                the first of these that the id has.

        Raises:
            KeyError: If there is no such tensor.
        """
        named = self.named_columns()
        by_name = {(column.name, column.role): column for column in named}
        roles = list(Role) if role is None else [Role(role)]
        found = [by_name[name, each] for each in roles if (name, each) in by_name]
        if not found:
            known = [column.name for column in named if column.role in roles]
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"; {near[0]} was" if near else "" if named else "; pass values=True"
            raise KeyError(f"no {role or 'value'} of {name} was measured{hint}")
        track, column = named[found[0]]
        timeline = self.timelines[track]
        timeline.settle()
        series = timeline.history.series(timeline.positions[column])
        return self.reread(track, column) if self.reread and series.width > 1 else series

    def events(self) -> list[Onset]:
        """Those of the functions that train. If none is known to, those of them all."""
        tracks = self.tracks()
        training = list(filter(self._trains, tracks)) or tracks
        found = []
        for track in training:
            note = (f"these are steps of {track}",) if track else ()
            for event in self.timelines[track].events():
                found.append(dataclasses.replace(event, notes=event.notes + note))
        return found

    def report(self) -> RunReport:
        result: Audit | None = None
        found: list[Finding] = []
        if any(header.values for header in self.headers):
            result, found = audit(self.named_columns(), self.timelines, self.events())
        has_tracks = any(header.version > 1 for header in self.headers)
        found += changes(self.conflicts(), self.recompiles, has_tracks=has_tracks)
        findings = [*found, *self.notes]
        findings.sort(key=lambda finding: list(Severity).index(finding.severity))
        return RunReport(findings, self._totals(), result)

    def _totals(self) -> Totals:
        processes = self._processes()

        def steps(track: str) -> int:
            return max(_distinct_steps(streams, track) for streams in processes)

        main, *others = self.tracks()
        return Totals(
            len(processes),
            steps(main),
            len(self.ledger.sightings),
            max(sum(stream.recompiles for stream in each) for each in processes),
            max(sum(stream.recompile_seconds for stream in each) for each in processes),
            tuple((track or "the first function", steps(track)) for track in others),
        )

    def _processes(self) -> list[list[_Stream]]:
        """The streams of each process. One that starts at another step resumes the same run."""
        starts: collections.Counter[tuple[int, int]] = collections.Counter()
        found = collections.defaultdict(list)
        for header, stream in zip(self.headers, self._streams, strict=True):
            starts[header.process, stream.first_step] += 1
            found[header.process, starts[header.process, stream.first_step]].append(stream)
        return list(found.values())


def _distinct_steps(streams: Iterable[_Stream], track: str) -> int:
    """How many steps a function made. Those that a resumed run repeated count once."""
    spans = [stream.spans[track] for stream in streams if track in stream.spans]
    total, reached = 0, -1
    for span in sorted(spans, key=lambda span: span.first):
        total += (
            span.count if span.first > reached else min(span.count, max(0, span.last - reached))
        )
        reached = max(reached, span.last)
    return total
