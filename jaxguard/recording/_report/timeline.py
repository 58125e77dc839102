"""The statistics of one watched function, step by step."""

from typing import Any

import numpy as np

from jaxguard.recording._report.divergence import divergence
from jaxguard.recording._report.onsets import Onset, explained
from jaxguard.recording._report.spikes import SpikeWatch, parameter_gradients
from jaxguard.recording._report.stalls import StallWatch, frozen, stopped
from jaxguard.recording._store.history import History
from jaxguard.recording._store.records import (
    EMPTY_ROWS,
    Column,
    Columns,
    Explanation,
    Makeup,
    Role,
    Statistic,
)
from jaxguard.recording._store.summaries import Summaries, ValueSummary

_MOST_WAITING_STEPS, _MOST_WAITING_BYTES = 512, 2**20


class Timeline:
    """Steps wait, and are read many at a time, which is far cheaper than one by one."""

    def __init__(self) -> None:
        self.positions: dict[Column, int] = {}
        self.lineages: dict[str, Makeup] = {}
        self.explanations: list[Explanation] = []
        self.history = History()
        self.stalls = StallWatch()
        self._spikes = SpikeWatch()
        self._summaries = Summaries()
        self._waiting: list[tuple[int, Any, bytes, bool]] = []
        self._waiting_bytes = 0

    @property
    def columns(self) -> list[Column]:
        return list(self.positions)

    @property
    def trains(self) -> bool:
        """Whether the function is known to take gradients."""
        return bool(self.lineages) or any(c.role == Role.GRADIENT for c in self.positions)

    def register(self, record: Columns) -> Any:
        """Learn the columns of one compiled step, and return where they are among all."""
        self.settle()
        found = [self.positions.setdefault(c, len(self.positions)) for c in record.columns]
        self.lineages.update(record.lineages)
        self._spikes.describe(self.columns, self.lineages)
        self.stalls.describe(self.columns)
        return np.array(found, np.intp)

    def add(self, positions: Any, step: int, data: bytes, *, counts: bool) -> None:
        """Enter a step. One that does not count, such as a repeat, shows only in the summaries."""
        if len(data) != EMPTY_ROWS.nbytes * len(positions):
            raise ValueError(f"its data do not fit {len(positions)} columns")
        self._waiting.append((step, positions, data, counts))
        self._waiting_bytes += EMPTY_ROWS.nbytes * len(self.positions)
        if len(self._waiting) >= _MOST_WAITING_STEPS or self._waiting_bytes > _MOST_WAITING_BYTES:
            self.settle()

    def settle(self) -> None:
        """Read the steps that wait."""
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if not waiting or not self.positions:
            return
        numbers, positions, data, counts = zip(*waiting, strict=True)
        steps, table = np.array(numbers, np.int64), self._table(positions, data)
        with np.errstate(all="ignore"):  # The user may have told NumPy to raise.
            self._summaries.add(steps, table)
            if not all(counts):
                steps, table = steps[list(counts)], table[list(counts)]
            if len(steps):
                for reader in (self.history, self._spikes, self.stalls):
                    reader.add(steps, table)

    def _table(self, positions: tuple[Any, ...], data: tuple[bytes, ...]) -> Any:
        """By step, a row for every column. Those that a step did not measure are empty."""
        shape = len(data), len(self.positions), len(Statistic)
        first = positions[0]
        if all(each is first for each in positions) and np.array_equal(first, np.arange(shape[1])):
            return np.frombuffer(b"".join(data), "<f4").reshape(shape)
        table = np.broadcast_to(EMPTY_ROWS, shape).copy()
        for rows, where, numbers in zip(table, positions, data, strict=True):
            rows[where] = np.frombuffer(numbers, "<f4").reshape(-1, len(Statistic))
        return table

    def summaries(self) -> dict[Column, ValueSummary]:
        self.settle()
        summaries = self._summaries.of_columns(len(self.positions))
        return dict(zip(self.positions, summaries, strict=True))

    def events(self) -> list[Onset]:
        """The spikes, the divergence and the stalls, each event once."""
        summaries, columns = self.summaries(), self.columns
        with np.errstate(all="ignore"):
            diverging = divergence(*self.history.coarse(), columns, self.lineages)
        events = list(self._spikes.findings())
        if diverging:
            finding, end = diverging
            slack = 4 * self.history.width  # Its steps are only known by the bucket.
            events = [e for e in events if not finding.step - slack <= e.step <= end + slack]
            events.append(finding)
        stalls = list(self.stalls.findings()) or self._stop(summaries)
        stalls = [explained(stall, self.explanations) for stall in stalls]
        return sorted([*events, *stalls], key=lambda event: event.step)

    def _stop(self, summaries: dict[Column, ValueSummary]) -> list[Onset]:
        """The finding if all gradients or updates have become zero, and the loss has not."""
        columns = self.columns
        gradients = [columns[position] for position in parameter_gradients(columns)]
        stop = stopped({column: summaries[column] for column in gradients}, "gradient")
        if stop is None:
            stop = frozen(*self.history.coarse(), columns, summaries)
        if stop is None:
            return []
        for column, summary in summaries.items():
            is_loss = summary.size == 1 and self.lineages.get(column.id) == Makeup.FORWARD
            last = summary.last_nonzero_step
            if is_loss and column.role == Role.VALUE and last is not None and last <= stop.step:
                return []
        return [stop]
