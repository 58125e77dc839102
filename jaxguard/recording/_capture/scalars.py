"""A step's statistics as the few named numbers that a dashboard shows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxguard.recording._report.spikes import parameter_gradients
from jaxguard.recording._store.records import Column, Role, Statistic

_OF_A_GUARD = (Role.LOSS_SCALE, Role.SKIPPED)


class Scalars:
    """Names the numbers of one compiled step. `prefix` tells its function from the first."""

    def __init__(self, columns: Sequence[Column], prefix: str) -> None:
        self._prefix = prefix
        self._gradients = np.array(parameter_gradients(columns), np.intp)
        self._names: dict[int, str] = {}
        for position, column in enumerate(columns):
            if column.role == Role.VALUE:
                self._names[position] = prefix + column.name.removeprefix(prefix)
            elif column.role in _OF_A_GUARD:
                name = prefix + column.role
                is_taken = name in self._names.values()
                self._names[position] = f"{column.id}.{column.role}" if is_taken else name

    def of(self, rows: Any) -> dict[str, float]:
        scalars = {}
        for name, row in zip(self._names.values(), rows[list(self._names)].tolist(), strict=True):
            if row[Statistic.SIZE] == 1:
                scalars[name] = _unless_spoiled(row[Statistic.MAX], row)
        gradients = rows[self._gradients].astype(np.float64)
        totals = gradients[:, Statistic.NONFINITE :].sum(0)
        if totals[-1]:
            norm = float(np.linalg.norm(gradients[:, Statistic.NORM]))
            counts = [0] * Statistic.NONFINITE + totals.tolist()
            scalars[f"{self._prefix}gradient_norm"] = _unless_spoiled(norm, counts)
        return scalars


def _unless_spoiled(number: float, row: Sequence[float]) -> float:
    if row[Statistic.NAN]:
        return math.nan
    return math.inf if row[Statistic.NONFINITE] else number
