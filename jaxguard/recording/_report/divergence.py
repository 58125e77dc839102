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
from jaxguard.recording._store.records import Column, Makeup, Role, Statistic

_GROWTH = np.log(30)
_GROWTH_THAT_SETTLES = np.log(100)
# Healthy networks grow from tiny initial values to ordinary ones, by any factor.
_ORDINARY = np.log(3)
_SHORTEST_RISE = 4
_SMOOTHING = 5
# Growth that is too small to speak for itself has to be steady, and to do the loss no good.
_STEADY_GROWTH = np.log(10)
_SHORTEST_STEADY_RISE = 24
_GROWTH_OF_A_THIRD = np.log(1.35)  # A straight line that grows tenfold gains 1.43 in its last.
_IMPROVEMENT = 0.1


@dataclasses.dataclass(frozen=True)
class _Rise:
    """A column that grew from `before` at the step `start` to `after` at `end`.

    With `may_be_learning`, a healthy network could grow so, and the loss has to decide.
    """

    column: Column
    start: int
    end: int
    before: float
    after: float
    may_be_learning: bool


def divergence(
    starts: Any, table: Any, columns: Sequence[Column], lineages: Mapping[str, Makeup]
) -> tuple[Onset, int] | None:
    """The one finding for all tensors that diverge, and the step up to which they do."""
    magnitudes = np.maximum(-table[..., Statistic.MIN], table[..., Statistic.MAX])
    losses = _losses(table, columns, lineages)
    rises = []
    for position in np.flatnonzero(magnitudes.max(0, initial=0) > np.exp(_ORDINARY)).tolist():
        column = columns[position]
        is_bystander = lineages.get(column.id) == Makeup.NEITHER and column.role == Role.VALUE
        is_scalar = table[:, position, Statistic.SIZE].max() == 1
        if is_bystander and is_scalar:
            continue  # A count of tokens grows for ever, and a return should.
        # The gradients of observed values grow with the loss scale.
        is_scaled = column.role == Role.GRADIENT and column._replace(role=Role.VALUE) in columns
        if column.role not in (Role.VALUE, Role.GRADIENT) or is_scaled:
            continue
        known = magnitudes[:, position] > 0
        if np.count_nonzero(known) <= _SHORTEST_RISE:
            continue
        logs = _smoothed(np.log(magnitudes[known, position], dtype=float))
        rise = _rise(column, starts[known], logs, is_scalar=is_scalar)
        if rise is None and not is_bystander:
            rise = _steady_rise(column, starts[known], logs)
        if rise and not (rise.may_be_learning and _loss_falls(losses[starts >= rise.start])):
            rises.append(rise)
    return (_finding(rises), max(rise.end for rise in rises)) if rises else None


def _smoothed(logs: Any) -> Any:
    """A running median takes spikes out, and leaves a steady rise as it is."""
    padded = np.pad(logs, _SMOOTHING // 2, "edge")
    return np.median(sliding_window_view(padded, _SMOOTHING), axis=-1)


def _rise(column: Column, steps: Any, logs: Any, *, is_scalar: bool) -> _Rise | None:
    """The growth of a column, if it is large and gradual, and is no part of settling in."""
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
    is_huge = logs[peak] - base >= _GROWTH_THAT_SETTLES
    if not goes_on and not (was_steady and is_huge):
        return None
    before, after = np.exp(logs[[start, peak]]).tolist()
    may_be_learning = not (was_steady or is_huge)
    return _Rise(column, int(steps[start]), int(steps[peak]), before, after, may_be_learning)


def _steady_rise(column: Column, steps: Any, logs: Any) -> _Rise | None:
    """Tenfold growth to a new height, if it has not slowed down by the end of the run."""
    start = _knee(logs)
    if logs[start] - logs[: start + 1].min() > _STEADY_GROWTH / 4:
        start = int(np.argmin(logs[: start + 1]))  # What grows at one rate has no knee.
    rising = logs[start:]
    if len(rising) < _SHORTEST_STEADY_RISE:
        return None
    # Medians around the four ends of the rise's thirds, so that no single step decides.
    reach = max(2, len(rising) // 50)
    ends = np.linspace(0, len(rising) - 1, 4).round().astype(int)
    levels = np.array([np.median(rising[max(0, end - reach) : end + reach + 1]) for end in ends])
    gains, growth = np.diff(levels), levels[-1] - max(levels[0], 0)  # It counts from 1 up.
    if growth < _STEADY_GROWTH or gains.min() < _GROWTH_OF_A_THIRD:
        return None
    # A converged run may swing back up, harmlessly, as far as it came down.
    if levels[-1] < logs[: start + 1].max() + np.log(2):
        return None
    if np.diff(rising).std() > growth / 8:  # So much noise can draw any line.
        return None
    # From the first step on, a healthy network grows as some power of time, ever more slowly.
    was_steady = start >= max(_SHORTEST_STEADY_RISE, len(logs) // 10)
    if not was_steady and gains[-1] < 0.75 * gains.mean():
        return None
    before, after = np.exp(levels[[0, -1]]).tolist()
    return _Rise(column, int(steps[start]), int(steps[-1]), before, after, may_be_learning=True)


def _losses(table: Any, columns: Sequence[Column], lineages: Mapping[str, Makeup]) -> Any:
    """By bucket, each scalar that a differentiated function made. NaN where it has no value."""
    positions = [
        position
        for position, column in enumerate(columns)
        if column.role == Role.VALUE and lineages.get(column.id) == Makeup.FORWARD
    ]
    rows = table[:, positions]
    is_number = (rows[..., Statistic.SIZE] == 1) & (rows[..., Statistic.NONFINITE] == 0)
    return np.where(is_number, rows[..., Statistic.MAX], np.nan)


def _loss_falls(losses: Any) -> bool:
    """Whether a loss is clearly lower in the last third of these buckets than in the first."""
    for loss in losses.T:
        known = loss[~np.isnan(loss)]
        if len(known) < 3:
            continue
        first, _, last = map(np.median, np.array_split(known, 3))
        if last < first - _IMPROVEMENT * abs(first):
            return True
    return False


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
