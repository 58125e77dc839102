"""The statistics of each tensor over a whole run."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxguard.recording._store.records import Statistic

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


class Summaries:
    """By column, the greatest of each quantity in `_GREATEST`, and the sums of its norms."""

    def __init__(self) -> None:
        self._greatest = np.empty((0, len(_GREATEST)))
        self._sums = np.empty((0, 2))

    def add(self, steps: Any, table: Any) -> None:
        """Enter a table of steps, columns and statistics. It may bring new columns at its end."""
        self._widen(table.shape[1])
        self._greatest = np.fmax(self._greatest, _greatest(steps, table))
        norms = table[..., Statistic.NORM]
        counted = (norms > 0) & (norms < np.inf)
        logs = np.log(np.where(counted, norms, 1)).astype(np.float64)
        self._sums += np.stack([logs.sum(0), counted.sum(0)], axis=-1)

    def of_columns(self, count: int) -> list[ValueSummary]:
        self._widen(count)
        return [
            _summary(dict(zip(_GREATEST, greatest, strict=True)), *sums)
            for greatest, sums in zip(self._greatest.tolist(), self._sums.tolist(), strict=True)
        ]

    def _widen(self, columns: int) -> None:
        if new := columns - len(self._sums):
            rows = ((0, new), (0, 0))
            self._greatest = np.pad(self._greatest, rows, constant_values=-np.inf)
            self._sums = np.pad(self._sums, rows)


def _greatest(steps: Any, table: Any) -> Any:
    """For each column, the quantities in `_GREATEST`."""
    low, high, _, nonfinite, nan, zero, saturated, size = np.moveaxis(table, -1, 0)
    # A float64 entry can be too small for the range, and a count too large to be exact.
    nonzero = (low < 0) | (high > 0) | (nonfinite > 0) | (zero < size * (1 - 1e-6))

    def greatest_where(holds: Any, numbers: Any) -> Any:
        if not holds.any():
            return np.full(holds.shape[1], -np.inf)
        return np.where(holds, numbers[:, None], -np.inf).max(0)

    firsts = [greatest_where(count > 0, -steps) for count in (size, nonfinite, nan, saturated)]
    lasts = [greatest_where(holds, steps) for holds in (size > 0, nonzero)]
    statistics = table.max(0)
    statistics[:, Statistic.MIN] = -low.min(0)
    return np.column_stack([statistics, *firsts, *lasts])


def _summary(greatest: dict[str, float], log_sum: float, log_count: float) -> ValueSummary:
    known = {k: -v if k in _NEGATED else v for k, v in greatest.items() if math.isfinite(v)}
    low, high = known.get("min", math.inf), known.get("max", -math.inf)
    lowest, highest = (low, high) if low <= high else (None, None)
    whole: dict[str, Any] = {name: int(known.get(name, 0)) for name in _COUNTS}
    whole |= {name: int(known[name]) if name in known else None for name in _FIRSTS + _LASTS}
    typical = math.exp(log_sum / log_count) if log_count else None
    return ValueSummary(lowest, highest, typical, known.get("norm", 0), **whole)
