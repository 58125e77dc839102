"""The statistics of every step, folded into memory that does not grow with the steps."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxguard.recording.records import Column, Statistic

MOST_BUCKETS = 256
_ROW_BYTES = 4 * len(Statistic)
_MOST_WAITING_STEPS, _MOST_WAITING_BYTES = 128, 2**18

_COUNTS = ("nonfinite", "nan", "zero", "saturated", "size")
_FIRSTS = ("first_step", "first_nonfinite_step", "first_nan_step", "first_saturated_step")
_LASTS = ("last_step", "last_nonzero_step")
_GREATEST = ("min", "max", "norm", *_COUNTS, *_FIRSTS, *_LASTS)
# A least value is kept as the greatest of its negation, so that one operation merges them all.
_NEGATED = ("min", *_FIRSTS)


@dataclasses.dataclass(frozen=True)
class ValueSummary:
    """One tensor over the whole run. `None` stands for never.

    Attributes:
        min: The least finite entry at any step.
        max: The greatest.
        typical_norm: The geometric mean of the norms above zero.
        peak_norm: The greatest norm of the finite entries.
        size: The most entries at one step, counting each turn of a loop.
        nonfinite: The most NaNs and infinities at one step.
        nan: The most NaNs at one step.
        zero: The most zeros at one step.
        saturated: The most entries at the limit of their dtype at one step.
    """

    min: float | None
    max: float | None
    typical_norm: float | None
    peak_norm: float
    size: int
    nonfinite: int
    nan: int
    zero: int
    saturated: int
    first_step: int | None
    last_step: int | None
    last_nonzero_step: int | None
    first_nonfinite_step: int | None
    first_nan_step: int | None
    first_saturated_step: int | None


@dataclasses.dataclass(frozen=True)
class History:
    """The run in buckets of `width` steps. Each array has a row for each, NaN where none ran."""

    starts: Any
    width: int
    columns: Sequence[Column]
    norm: Any
    nonfinite: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    """Where the columns of one compiled step are among all columns."""

    positions: Any


class ValueLog:
    """Summaries and a coarse history. Steps wait, and are folded in many at a time."""

    def __init__(self) -> None:
        self._positions: dict[Column, int] = {}
        self._series: dict[tuple[Column, ...], Series] = {}
        self._waiting: dict[Series, list[tuple[int, bytes]]] = {}
        self._waiting_bytes = 0
        # For each column: quantities whose greatest is kept, those that add up, and the history.
        self._greatest = np.empty((0, len(_GREATEST)))
        self._sums = np.empty((0, 2))
        self._buckets: dict[int, Any] = {}
        self._width = 1

    def series(self, columns: tuple[Column, ...]) -> Series:
        if columns not in self._series:
            positions = [self._positions.setdefault(c, len(self._positions)) for c in columns]
            self._series[columns] = Series(np.array(positions, np.intp))
        return self._series[columns]

    def add(self, series: Series, step: int, data: bytes) -> None:
        if len(data) != _ROW_BYTES * len(series.positions):
            raise ValueError(f"its data do not fit {len(series.positions)} columns")
        waiting = self._waiting.setdefault(series, [])
        waiting.append((step, data))
        self._waiting_bytes += len(data)
        if len(waiting) >= _MOST_WAITING_STEPS or self._waiting_bytes > _MOST_WAITING_BYTES:
            self._fold()

    def summaries(self) -> dict[Column, ValueSummary]:
        self._fold()
        return {
            column: _summary(dict(zip(_GREATEST, greatest, strict=True)), *sums)
            for column, greatest, sums in zip(
                self._positions, self._greatest.tolist(), self._sums.tolist(), strict=True
            )
        }

    def history(self) -> History:
        self._fold()
        keys = sorted(self._buckets)
        cells = np.array([self._buckets[key] for key in keys]).reshape(
            len(keys), len(self._positions), 2
        )
        starts = np.array(keys, np.int64) * self._width
        return History(starts, self._width, list(self._positions), cells[..., 0], cells[..., 1] > 0)

    def _fold(self) -> None:
        self._make_room()
        for series, waiting in self._waiting.items():
            steps, rows = zip(*waiting, strict=True)
            shape = len(steps), len(series.positions), len(Statistic)
            table = np.frombuffer(b"".join(rows), "<f4").reshape(shape)
            self._fold_series(series.positions, np.array(steps), table)
        self._waiting.clear()
        self._waiting_bytes = 0

    def _make_room(self) -> None:
        if new := len(self._positions) - len(self._sums):
            rows = ((0, new), (0, 0))
            self._greatest = np.pad(self._greatest, rows, constant_values=-np.inf)
            self._sums = np.pad(self._sums, rows)
            for key, cells in self._buckets.items():
                self._buckets[key] = np.pad(cells, rows, constant_values=np.nan)

    def _fold_series(self, positions: Any, steps: Any, table: Any) -> None:
        self._greatest[positions] = np.fmax(self._greatest[positions], _greatest(steps, table))
        norms = table[..., Statistic.NORM]
        counted = (norms > 0) & (norms < np.inf)
        logs = np.log(np.where(counted, norms, 1))
        self._sums[positions] += np.stack([logs.sum(0), counted.sum(0)], axis=-1)
        ran = table[..., Statistic.SIZE, None] > 0
        cells = np.where(ran, table[..., Statistic.NORM : Statistic.NONFINITE + 1], np.nan)
        keys = steps // self._width
        for key in np.unique(keys).tolist():
            bucket = self._buckets.setdefault(
                key, np.full((len(self._sums), 2), np.nan, np.float32)
            )
            bucket[positions] = np.fmax(bucket[positions], np.fmax.reduce(cells[keys == key]))
        while len(self._buckets) > MOST_BUCKETS:
            self._coarsen()

    def _coarsen(self) -> None:
        fine, self._buckets, self._width = self._buckets, {}, 2 * self._width
        for key, cells in fine.items():
            self._buckets[key // 2] = np.fmax(self._buckets.get(key // 2, cells), cells)


def _greatest(steps: Any, table: Any) -> Any:
    """For each column, the quantities in `_GREATEST`."""
    low, high, _, nonfinite, nan, _, saturated, size = np.moveaxis(table, -1, 0)
    nonzero = (low < 0) | (high > 0) | (nonfinite > 0)
    firsts = [
        np.where(count > 0, -steps[:, None], -np.inf) for count in (size, nonfinite, nan, saturated)
    ]
    lasts = [np.where(holds, steps[:, None], -np.inf) for holds in (size > 0, nonzero)]
    statistics = table.max(0)
    statistics[:, Statistic.MIN] = -low.min(0)
    return np.column_stack([statistics, *(at.max(0) for at in (*firsts, *lasts))])


def _summary(greatest: dict[str, float], log_sum: float, log_count: float) -> ValueSummary:
    known = {k: -v if k in _NEGATED else v for k, v in greatest.items() if math.isfinite(v)}
    low, high = known.get("min", math.inf), known.get("max", -math.inf)
    lowest, highest = (low, high) if low <= high else (None, None)
    whole: dict[str, Any] = {name: int(known.get(name, 0)) for name in _COUNTS}
    whole |= {name: int(known[name]) if name in known else None for name in _FIRSTS + _LASTS}
    typical = math.exp(log_sum / log_count) if log_count else None
    return ValueSummary(lowest, highest, typical, known.get("norm", 0), **whole)
