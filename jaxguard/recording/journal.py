"""Where a recorder's records go: into its run, and into its file."""

import collections
import dataclasses
import threading
from collections.abc import Iterable

import jax
import numpy as np

from jaxguard._core.errors import raise_findings
from jaxguard._core.meta import TensorMeta
from jaxguard.recording.measured_step import Measurements
from jaxguard.recording.observing import Site
from jaxguard.recording.placements import placement_of
from jaxguard.recording.records import Column, Columns, Header, Observation, Record, Values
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
        self.add(header)

    def add(self, record: Record) -> None:
        with self.lock:
            self.run.add(record)
            self._write(record)

    def add_tensors(self, step: int, sites: Iterable[Site]) -> None:
        """Record those that tell something new. If asked to, raise their new conflicts."""
        news = set()
        with self.lock:
            for site in sites:
                observation = _observation(step, site)
                if kinds := self.run.observe(observation):
                    self._write(observation)
                    self.metas[site.name] = _completed(self.metas.get(site.name), site.meta)
                    news |= {(site.name, kind) for kind in kinds}
            if self._raise_conflicts and news:
                conflicts = self.run.conflicts(sorted({id_ for id_, _ in news}))
                raise_findings([c for c in conflicts if (c.path, c.kind) in news])

    def add_measurements(self, step: int, measurements: Measurements) -> None:
        """Record those that the device has finished, and leave the others for a later call."""
        if isinstance(measurements.rows, jax.core.Tracer):
            raise TypeError(
                "a step that records values cannot be transformed: watch it after grad or vmap"
            )
        measurements.rows.copy_to_host_async()
        with self.lock:
            waiting = self._in_flight
            waiting.append((step, measurements))
            while waiting and (len(waiting) > _MOST_IN_FLIGHT or waiting[0][1].are_ready):
                self._add_oldest_values()

    def wait(self) -> None:
        """Record the values of every step so far."""
        with self.lock:
            while self._in_flight:
                self._add_oldest_values()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            if self._writer:
                self._writer.close()

    def _add_oldest_values(self) -> None:
        """In an order in which Ctrl-C neither loses the step nor spoils the file."""
        step, measurements = self._in_flight[0]
        data = np.asarray(measurements.rows, "<f4").tobytes()
        if (number := self._numbers.get(measurements.columns)) is None:
            number = len(self._numbers)
            self.add(Columns(number, measurements.columns))
            self._numbers[measurements.columns] = number
        self._in_flight.popleft()
        self.add(Values(step, number, data))

    def _write(self, record: Record) -> None:
        if self._writer:
            self._writer.write(record)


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
