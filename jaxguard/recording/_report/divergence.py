"""Tensors that keep growing, read from the coarse history of a run."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxguard._core.findings import Severity
from jaxguard._core.rendering import listed
from jaxguard.recording._kinds import RunKind
from jaxguard.recording._report.onsets import Onset, finest, names
from jaxguard.recording._store.records import Column, Lineage, Role, Statistic

_GROWTH = np.log(30)
_GROWTH_THAT_SETTLES = np.log(100)
# Healthy networks grow from tiny initial values to ordinary ones, by any factor.
_ORDINARY = np.log(3)
_SHORTEST_RISE = 4
_SMOOTHING = 5


@dataclasses.dataclass(frozen=True)
class _Rise:
    """A column that grew from `before` at the step `start` to `after` at `end`."""

    column: Column
    start: int
    end: int
    before: float
    after: float


def divergence(
    starts: Any, table: Any, columns: Sequence[Column], lineages: Mapping[str, Lineage]
) -> tuple[Onset, int] | None:
    """The one finding for all tensors that diverge, and the step up to which they do."""
    magnitudes = np.maximum(-table[..., Statistic.MIN], table[..., Statistic.MAX])
    rises = []
    for position in np.flatnonzero(
        magnitudes.max(0, initial=0) > np.exp(_ORDINARY + _GROWTH)
    ).tolist():
        column = columns[position]
        is_bystander = lineages.get(column.id) == Lineage.NEITHER and column.role == Role.VALUE
        is_scalar = table[:, position, Statistic.SIZE].max() == 1
        if is_bystander and is_scalar:
            continue  # A count of tokens grows for ever, and a return should.
        # The gradients of observed values grow with the loss scale.
        is_scaled = column.role == Role.GRADIENT and column._replace(role=Role.VALUE) in columns
        if column.role not in (Role.VALUE, Role.GRADIENT) or is_scaled:
            continue
        known = magnitudes[:, position] > 0
        logs = np.log(magnitudes[known, position], dtype=float)
        if rise := _rise(column, starts[known], logs, is_scalar=is_scalar):
            rises.append(rise)
    return (_finding(rises), max(rise.end for rise in rises)) if rises else None


def _rise(column: Column, steps: Any, logs: Any, *, is_scalar: bool) -> _Rise | None:
    """The growth of a column, if it is large and gradual, and is no part of settling in."""
    if len(logs) <= _SHORTEST_RISE:
        return None
    # A running median takes spikes out, and leaves a steady rise as it is.
    padded = np.pad(logs, _SMOOTHING // 2, "edge")
    logs = np.median(sliding_window_view(padded, _SMOOTHING), axis=-1)
    peak = int(np.argmax(logs))
    growth = logs - np.maximum(np.minimum.accumulate(logs), _ORDINARY)
    if growth[peak] < _GROWTH or logs[-1] < logs[peak] - _GROWTH / 2:
        return None
    start = _knee(logs[: int(np.argmax(growth >= _GROWTH)) + 1])
    base = max(logs[start], _ORDINARY)
    end = start + int(np.argmax(logs[start:] >= logs[peak] - 0.1))
    if logs[peak] - base < _GROWTH * 0.8 or not _is_gradual(logs[start : end + 1]):
        return None
    # What rises from the first step and then levels off has found the scale of its data. A scalar
    # that rises from the first step and only doubles in the second half is a running total.
    was_steady = start >= max(_SHORTEST_RISE, len(logs) // 20)
    factor = 2.5 if is_scalar and not was_steady else 1.5
    goes_on = logs[-1] - logs[(start + len(logs)) // 2] > np.log(factor)
    if not goes_on and not (was_steady and logs[peak] - base >= _GROWTH_THAT_SETTLES):
        return None
    before, after = np.exp(logs[[start, peak]]).tolist()
    return _Rise(column, int(steps[start]), int(steps[peak]), before, after)


def _knee(logs: Any) -> int:
    """Where a curve that ends high takes off: its point farthest below its chord."""
    return int(np.argmax(np.linspace(logs[0], logs[-1], len(logs)) - logs))


def _is_gradual(logs: Any) -> bool:
    """Whether the rise is spread over time. One jump to a new level is a spike at most."""
    if len(logs) <= _SHORTEST_RISE:
        return False
    return bool(np.diff(logs).max() < 0.75 * (logs[-1] - logs[0]))


def _finding(rises: Sequence[_Rise]) -> Onset:
    earliest = min(rises, key=lambda rise: rise.start)
    # Noise blurs a start. Among those that start together, the first in the step is the cause.
    together = earliest.start + (earliest.end - earliest.start) // 10

    def order(rise: _Rise) -> tuple[int, bool]:
        return max(rise.start, together), rise.column.role != Role.VALUE

    by_column = {rise.column: rise for rise in sorted(rises, key=order)}
    movers = finest(by_column)
    first, others = by_column[movers[0]], [str(column) for column in movers[1:]]
    return Onset(
        kind=RunKind.DIVERGENCE,
        severity=Severity.WARNING,
        message=f"{first.column} keeps growing from step {first.start}: its largest magnitude "
        f"goes from {first.before:.3g} to {first.after:.3g} by step {first.end}",
        path=first.column.name,
        notes=(f"with it or after it: {listed(others)}",) if others else (),
        help="lower the learning rate, add weight decay, or normalize what feeds that tensor",
        step=first.start,
        paths=names(movers),
    )
