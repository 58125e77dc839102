"""Where a recorder's records go: into its run, and into its file."""

import collections
import dataclasses
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from jaxguard._core.errors import GuardWarning, raise_findings
from jaxguard._core.meta import TensorMeta
from jaxguard.recording._capture.harvest import Legend
from jaxguard.recording._capture.measured_step import Measurements
from jaxguard.recording._capture.observing import Site
from jaxguard.recording._capture.placements import placement_of
from jaxguard.recording._capture.replaying import Explainer
from jaxguard.recording._capture.scalars import Scalars
from jaxguard.recording._capture.updates import Sample
from jaxguard.recording._report.run import Run
from jaxguard.recording._store.records import (
    Columns,
    Header,
    Observation,
    Record,
    Statistic,
    Step,
    Values,
)
from jaxguard.recording._store.trace_files import TraceWriter

_MOST_IN_FLIGHT = 64


Callback: TypeAlias = Callable[[int, dict[str, float]], object]


class Journal:
    """Turns what watchers see into records. `metas` has all that is known of each id."""

    def __init__(
        self,
        header: Header,
        writer: TraceWriter | None,
        *,
        raise_conflicts: bool,
        first_step: int,
        callback: Callback | None,
        explainer: Explainer | None,
    ) -> None:
        self.header, self._writer, self._raise_conflicts = header, writer, raise_conflicts
        self.run = Run()
        self.metas: dict[str, TensorMeta] = {}
        self.lock = threading.RLock()
        self._callback, self.explainer = callback, explainer
        self._failures: list[str] = []
        self._next_steps: dict[str, int] = collections.defaultdict(lambda: first_step)
        self._in_flight: collections.deque[tuple[str, int, Measurements]] = collections.deque()
        self._numbers: dict[tuple[str, Legend], tuple[int, Scalars]] = {}
        self._latest: dict[str, tuple[Legend, int, Scalars]] = {}
        self._unwritten: list[Record] = []
        self.add(header)

    def next_step(self, track: str) -> int:
        with self.lock:
            self._next_steps[track] += 1
            return self._next_steps[track] - 1

    def warn_of_failures(self) -> None:
        """Tell, once, that the file or the callback has been given up."""
        if self._writer and self._writer.failure:
            self._failures.append(self._writer.failure)
            self._writer = None
        while self._failures:
            warnings.warn(self._failures.pop(), GuardWarning, stacklevel=4)

    def add(self, record: Record) -> None:
        with self.lock:
            self._enter(record)
            self._write()

    def add_tensors(self, track: str, step: int, sites: Iterable[Site]) -> None:
        """Record those that tell something new. If asked to, raise their new conflicts."""
        news = set()
        with self.lock:
            for site in sites:
                observation = _observation(track, step, site)
                if kinds := self.run.observe(observation):
                    self._unwritten.append(observation)
                    self.metas[site.name] = _completed(self.metas.get(site.name), site.meta)
                    news |= {(site.name, kind) for kind in kinds}
            self._write()
            if self._raise_conflicts and news:
                conflicts = self.run.conflicts(sorted({id_ for id_, _ in news}))
                raise_findings([c for c in conflicts if (c.path, c.kind) in news])

    def add_step(self, track: str, step: int, measurements: Measurements | None) -> None:
        """Record a call, and the values of all calls that the device has finished."""
        with self.lock:
            turns = measurements.rows.shape[0] if measurements else 1
            self._next_steps[track] += turns - 1
            for turn in range(turns):
                self._enter(Step(step + turn, track))
            if measurements:
                measurements.rows.copy_to_host_async()
                self._in_flight.append((track, step, measurements))
            waiting: Any = self._in_flight
            while waiting and (len(waiting) > _MOST_IN_FLIGHT or _is_ready(waiting[0][2])):
                self._enter_oldest_values()
            self._write()

    def wait(self) -> None:
        """Record the values of every step so far."""
        with self.lock:
            try:
                while self._in_flight:
                    self._enter_oldest_values()
            finally:
                self._write()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            if self._writer:
                self._writer.close()
        self.warn_of_failures()

    def _enter_oldest_values(self) -> None:
        """In an order in which Ctrl-C neither loses the step nor spoils the file."""
        track, first, (rows, legend, kept, sample) = self._in_flight[0]
        number, scalars = self._described(track, legend)
        try:
            table = np.asarray(rows, "<f4")
        except RuntimeError:  # The step failed on the device, which its own results will say.
            table = np.empty((0, 0, len(Statistic)))
        self._in_flight.popleft()
        records = [Values(step, number, each.tobytes()) for step, each in enumerate(table, first)]
        if sample and records:
            records[-1] = self._with_updates(track, legend, records[-1], sample)
        for record in records:
            self._enter(record)
        if self.explainer and kept:
            self._write()  # A replay takes a while, and the run may be killed meanwhile.
            if explanation := self.explainer.explain(track, first, table, legend, kept):
                self._enter(explanation)
        for step, step_rows in enumerate(table, first):
            if self._callback:
                self._call_back(self._callback, step, scalars.of(step_rows))

    def _with_updates(self, track: str, legend: Legend, values: Values, sample: Sample) -> Values:
        rows = sample.meter.rows(values.step, sample)
        if rows is None:
            return values
        longer = legend._replace(columns=legend.columns + sample.meter.columns)
        return Values(values.step, self._described(track, longer)[0], values.data + rows.tobytes())

    def _described(self, track: str, legend: Legend) -> tuple[int, Scalars]:
        """The number of a legend's record, which is entered if it is new, and its scalars."""
        latest = self._latest.get(track)
        if latest and latest[0] is legend:  # Hashing it takes long beside a short step.
            return latest[1:]
        if (track, legend) not in self._numbers:
            number = len(self._numbers)
            self._enter(Columns(number, legend.columns, track, legend.lineages))
            self._numbers[track, legend] = number, Scalars(legend.columns, track and f"{track}.")
        self._latest[track] = legend, *self._numbers[track, legend]
        return self._numbers[track, legend]

    def _call_back(self, callback: Callback, step: int, scalars: dict[str, float]) -> None:
        try:
            callback(step, scalars)
        except Exception as error:
            self._callback = None
            self._failures.append(
                f"the recorder's callback raised {error!r} at step {step}: "
                "the run goes on without it"
            )

    def _enter(self, record: Record) -> None:
        self._unwritten.append(record)
        self.run.add(record)

    def _write(self) -> None:
        if self._writer:
            self._writer.write(self._unwritten)
        self._unwritten.clear()


def _is_ready(measurements: Any) -> bool:
    rows, sample = measurements.rows, measurements.sample
    return bool(rows.is_ready() and (sample is None or sample.entries.is_ready()))


def _observation(track: str, step: int, site: Site) -> Observation:
    meta = site.meta
    shape = tuple(size if isinstance(size, int) else None for size in meta.shape)
    return Observation(
        step,
        site.name,
        str(meta.dtype),
        placement_of(meta),
        shape,
        meta.layout,
        meta.requires_grad,
        site.source,
        track,
    )


def _completed(known: TensorMeta | None, new: TensorMeta) -> TensorMeta:
    """`known`, with what only `new` knows."""
    if known is None:
        return new
    learned = {name: value for name, value in vars(new).items() if getattr(known, name) is None}
    if (placement := placement_of(new)) and placement.devices:  # A tracer's sharding has none.
        learned["sharding"] = new.sharding
    return dataclasses.replace(known, **learned)
