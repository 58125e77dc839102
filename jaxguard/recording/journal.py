"""Where a recorder's records go: into its run, and into its file."""

import collections
import dataclasses
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxguard._core.errors import raise_findings
from jaxguard._core.meta import TensorMeta
from jaxguard.recording.measured_step import Measurements
from jaxguard.recording.observing import Site
from jaxguard.recording.placements import placement_of
from jaxguard.recording.records import Column, Columns, Header, Observation, Record, Step, Values
from jaxguard.recording.run import Run
from jaxguard.recording.trace_files import TraceWriter

_MOST_IN_FLIGHT = 64


class Journal:
    """Turns what watchers see into records. `metas` has all that is known of each id."""

    def __init__(self, header: Header, writer: TraceWriter | None, raise_conflicts: bool) -> None:
        self.header, self._writer, self._raise_conflicts = header, writer, raise_conflicts
        self.run = Run()
        self.metas: dict[str, TensorMeta] = {}
        self.lock = threading.RLock()
        self._in_flight: collections.deque[tuple[int, Measurements]] = collections.deque()
        self._numbers: dict[tuple[Column, ...], int] = {}
        self._latest: tuple[tuple[Column, ...] | None, int] = None, 0
        self._unwritten: list[Record] = []
        self.add(header)

    def add(self, record: Record) -> None:
        with self.lock:
            self._enter(record)
            self._write()

    def add_tensors(self, step: int, sites: Iterable[Site]) -> None:
        """Record those that tell something new. If asked to, raise their new conflicts."""
        news = set()
        with self.lock:
            for site in sites:
                observation = _observation(step, site)
                if kinds := self.run.observe(observation):
                    self._unwritten.append(observation)
                    self.metas[site.name] = _completed(self.metas.get(site.name), site.meta)
                    news |= {(site.name, kind) for kind in kinds}
            self._write()
            if self._raise_conflicts and news:
                conflicts = self.run.conflicts(sorted({id_ for id_, _ in news}))
                raise_findings([c for c in conflicts if (c.path, c.kind) in news])

    def add_step(self, step: int, measurements: Measurements | None) -> None:
        """Record a call, and the values of all calls that the device has finished."""
        with self.lock:
            self._enter(Step(step))
            if measurements:
                measurements.rows.copy_to_host_async()
                self._in_flight.append((step, measurements))
            waiting: Any = self._in_flight
            while waiting and (len(waiting) > _MOST_IN_FLIGHT or waiting[0][1].rows.is_ready()):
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

    def _enter_oldest_values(self) -> None:
        """In an order in which Ctrl-C neither loses the step nor spoils the file."""
        step, (rows, columns) = self._in_flight[0]
        data = np.asarray(rows, "<f4").tobytes()
        if columns is not self._latest[0]:  # Hashing them takes long beside a short step.
            if columns not in self._numbers:
                self._enter(Columns(len(self._numbers), columns))
            self._latest = columns, self._numbers.setdefault(columns, len(self._numbers))
        self._in_flight.popleft()
        self._enter(Values(step, self._latest[1], data))

    def _enter(self, record: Record) -> None:
        self._unwritten.append(record)
        self.run.add(record)

    def _write(self) -> None:
        if self._writer:
            self._writer.write(self._unwritten)
        self._unwritten.clear()


def _observation(step: int, site: Site) -> Observation:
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
    )


def _completed(known: TensorMeta | None, new: TensorMeta) -> TensorMeta:
    """`known`, with what only `new` knows."""
    if known is None:
        return new
    learned = {name: value for name, value in vars(new).items() if getattr(known, name) is None}
    if (placement := placement_of(new)) and placement.devices:  # A tracer's sharding has none.
        learned["sharding"] = new.sharding
    return dataclasses.replace(known, **learned)
