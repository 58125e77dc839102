"""The statistics by step, in memory that does not grow with the steps."""

import dataclasses
from typing import Any

import numpy as np

from jaxguard.recording._store.records import EMPTY_ROWS, Statistic

MOST_BUCKETS = 256
EXACT_BYTES = 2**23
"""Until its statistics take more than this, each step of a run is kept as it is too."""

# A least value is kept as the greatest of its negation, so that one operation merges a row.
_SIGNS = np.array([-1 if each is Statistic.MIN else 1 for each in Statistic], np.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    """One tensor by step. Each array has an entry for each of `steps`.

    Attributes:
        steps: Those at which it was measured, in order.
        min: Its least finite entry, or NaN if it had none.
        max: The greatest.
        norm: The norm of its finite entries.
        nonfinite: How many entries were NaN or infinite. The next three are counts too.
        size: How many entries it had.
        width: How many steps an entry stands for. It holds the extremes among them.
    """

    steps: Any
    min: Any
    max: Any
    norm: Any
    nonfinite: Any
    nan: Any
    zero: Any
    saturated: Any
    size: Any
    width: int = 1

    @classmethod
    def of(cls, steps: Any, rows: Any, width: int = 1) -> "Series":
        """From a row of `Statistic` for each step."""
        ran = rows[:, Statistic.SIZE] > 0
        low, high, norm, nonfinite, nan, zero, saturated, size = rows[ran].T
        low, high = np.where(low <= high, [low, high], np.nan)
        return cls(steps[ran], low, high, norm, nonfinite, nan, zero, saturated, size, width)

    @property
    def value(self) -> Any:
        """What to plot: a scalar itself, and the largest magnitude in any other tensor."""
        return np.where(self.size == 1, self.max, np.maximum(-self.min, self.max))


def widened(table: Any, columns: int) -> Any:
    """A table of statistics by column, with empty ones added to make that many."""
    *leading, known, statistics = table.shape
    if known == columns:
        return table
    empty = np.broadcast_to(EMPTY_ROWS, (*leading, columns - known, statistics))
    return np.concatenate([table, empty], axis=-2)


class History:
    """The extremes of each column in buckets of `width` steps, and a short run's every step."""

    def __init__(self) -> None:
        self.width = 1
        self._buckets: dict[int, Any] = {}
        self._columns = 0
        self._count = 0
        self._exact: tuple[Any, Any] | None = None

    def add(self, steps: Any, table: Any) -> None:
        """Enter a table of steps, columns and statistics. It may bring new columns at its end."""
        if table.shape[1] > self._columns:
            self._widen(table.shape[1])
        self._add_exactly(steps, table)
        keys = steps // self.width
        starts = np.flatnonzero(np.diff(keys, prepend=-1)).tolist()
        signed = table * _SIGNS
        for start, end in zip(starts, [*starts[1:], len(keys)], strict=True):
            self._merge(int(keys[start]), signed[start:end].max(axis=0))
        while len(self._buckets) > MOST_BUCKETS:
            finer, self._buckets, self.width = self._buckets, {}, 2 * self.width
            for key, cells in finer.items():
                self._merge(key // 2, cells)

    def coarse(self) -> tuple[Any, Any]:
        """The first step of each bucket, and the table of the buckets."""
        keys = sorted(self._buckets)
        table = np.array([self._buckets[key] for key in keys], np.float32)
        table = table.reshape(len(keys), self._columns, len(Statistic))
        return np.array(keys, np.int64) * self.width, table * _SIGNS

    def series(self, position: int) -> Series:
        """One column, as finely as it is still known."""
        if self._exact is None:
            starts, table = self.coarse()
            if position >= self._columns:
                table = widened(table, position + 1)
            return Series.of(starts, table[:, position], self.width)
        steps, table = (kept[: self._count] for kept in self._exact)
        order = np.argsort(steps, kind="stable")
        return Series.of(
            steps[order], widened(table, max(position + 1, self._columns))[order, position]
        )

    def _merge(self, key: int, cells: Any) -> None:
        self._buckets[key] = np.maximum(self._buckets.get(key, cells), cells)

    def _widen(self, columns: int) -> None:
        self._columns = columns
        for key, cells in self._buckets.items():
            self._buckets[key] = widened(cells * _SIGNS, columns) * _SIGNS
        earlier, count = self._exact, self._count
        if earlier is None and count:
            return
        capacity = EXACT_BYTES // (EMPTY_ROWS.nbytes * columns)
        shape = capacity, columns, len(Statistic)
        self._exact = np.empty(capacity, np.int64), np.empty(shape, np.float32)
        if earlier:
            self._count = 0
            self._add_exactly(earlier[0][:count], widened(earlier[1][:count], columns))

    def _add_exactly(self, steps: Any, table: Any) -> None:
        start, self._count = self._count, self._count + len(steps)
        if self._exact is None or self._count > len(self._exact[0]):
            self._exact = None
            return
        self._exact[0][start : self._count] = steps
        self._exact[1][start : self._count] = table
