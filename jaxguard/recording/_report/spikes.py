"""Outliers of a loss or of the gradient's norm, found step by step in bounded memory.

A step is held against the window of steps before it, so the rule needs no baseline and follows a
loss that falls, a rate that decays and noise of any size.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxguard._core.findings import Severity
from jaxguard._core.rendering import listed
from jaxguard.recording._kinds import RunKind
from jaxguard.recording._report.onsets import Onset, finest, names
from jaxguard.recording._store.history import widened
from jaxguard.recording._store.records import Column, Makeup, Role, Statistic

_WINDOW, _SHORTEST_WINDOW = 32, 8
_RISE = 4  # A spike may take this many steps to build up, so the window ends before them.
_PAST = _WINDOW + _RISE
_LOSS_FACTOR, _GRADIENT_FACTOR = 2.0, 6.0  # Times the greatest in the window.
_DEVIATIONS = 8.0
_NEGLIGIBLE = 0.25  # A converged run jumps about far below where it started, and harmlessly.
_SAME_EVENT = 16  # Steps.
_MOST_EVENTS = 20


@dataclasses.dataclass
class _Event:
    """`signal` went from `usual` to `peak`. `movers` are columns, the first to move first."""

    step: int
    last_step: int
    signal: Column | None  # `None` stands for the norm of all gradients.
    usual: float
    peak: float
    movers: list[Column]


def parameter_gradients(columns: Sequence[Column]) -> list[int]:
    """The positions of the parameters' gradients. Those of observed values carry the loss scale."""
    observed = {column.id for column in columns if column.role == Role.VALUE}
    every = [i for i, c in enumerate(columns) if c.role == Role.GRADIENT and not c.part]
    return [i for i in every if columns[i].id not in observed] or every


def total_norm(table: Any, positions: Sequence[int]) -> Any:
    """By step, the norm of these columns together. NaN if none ran, or one was not finite."""
    norm, nonfinite, size = (
        table[..., each][:, positions]
        for each in (Statistic.NORM, Statistic.NONFINITE, Statistic.SIZE)
    )
    total = np.sqrt(np.square(norm, dtype=np.float64).sum(1))
    return np.where(size.any(1) & ~nonfinite.any(1), total, np.nan)


class SpikeWatch:
    """Looks at each step once. What it finds does not depend on how the steps are batched."""

    def __init__(self) -> None:
        self._events: list[_Event] = []
        self._columns: list[Column] = []
        self._values: list[int] = []
        self._gradients: list[int] = []
        self._factors: Any = None
        # The first steps of the run, and the latest. Before the first there are empty ones.
        self._opening = np.empty((0, 0, len(Statistic)), np.float32)
        self._past = np.empty((_PAST, 0, len(Statistic)), np.float32)
        self._past_steps = np.zeros(_PAST, np.int64)

    def describe(self, columns: Sequence[Column], lineages: Mapping[str, Makeup]) -> None:
        """Learn the columns. Later calls only add to them."""
        self._columns = list(columns)
        self._gradients = parameter_gradients(columns)
        self._values = []
        factors = []
        for position, column in enumerate(columns):
            lineage = lineages.get(column.id, Makeup.FORWARD)
            if column.role == Role.VALUE and lineage != Makeup.NEITHER:
                self._values.append(position)
                factors.append(_LOSS_FACTOR if lineage == Makeup.FORWARD else _GRADIENT_FACTOR)
        self._factors = np.array([*factors, _GRADIENT_FACTOR])
        self._opening = widened(self._opening, len(columns))
        self._past = widened(self._past, len(columns))

    def add(self, steps: Any, table: Any) -> None:
        if missing := _SHORTEST_WINDOW - len(self._opening):
            self._opening = np.concatenate([self._opening, table[:missing]])
        steps = np.concatenate([self._past_steps, steps])
        table = np.concatenate([self._past, table])
        self._past_steps, self._past = steps[-_PAST:].copy(), table[-_PAST:].copy()

        signals = self._signals(table)
        windows = sliding_window_view(signals[: -_RISE - 1], _WINDOW, axis=0)
        highest = np.fmax.reduce(np.abs(windows), axis=-1)
        for row, signal in np.argwhere(signals[_PAST:] > self._factors * highest).tolist():
            recent = slice(row, row + _PAST + 1)
            if _is_outlier(signals[recent, signal], self._signals(self._opening)[:, signal]):
                self._enter(steps[recent], table[recent], signals[recent, signal], signal)

    def _signals(self, table: Any) -> Any:
        """By step, each scalar value and last the gradient's norm. NaN where there is none."""
        values = table[:, self._values].astype(np.float64)
        is_scalar = (values[..., Statistic.SIZE] == 1) & (values[..., Statistic.NONFINITE] == 0)
        scalars = np.where(is_scalar, values[..., Statistic.MAX], np.nan)
        return np.column_stack([scalars, total_norm(table, self._gradients)])

    def _enter(self, steps: Any, table: Any, signal: Any, number: int) -> None:
        """Count the last of these steps as a spike, or as more of the one before."""
        column = self._columns[self._values[number]] if number < len(self._values) else None
        usual, peak = float(np.nanmedian(signal[:_WINDOW])), float(signal[-1])
        if self._events and steps[-1] - self._events[-1].last_step <= _SAME_EVENT:
            event = self._events[-1]
            event.last_step = int(steps[-1])
            if event.signal == column:
                event.peak = max(event.peak, peak)
            elif event.signal is None:  # A loss says more to its reader.
                event.signal, event.usual, event.peak = column, usual, peak
            return
        if len(self._events) == _MOST_EVENTS:  # Keep the worst.
            self._events.remove(min(self._events, key=lambda e: e.peak / (abs(e.usual) or 1)))
        start = int(_departures(signal[:, None], 1.5)[0])
        moved, movers = self._movers(table)
        if column and column not in movers:
            movers.append(column)
        first = int(steps[min(start, moved, _PAST)])
        self._events.append(_Event(first, int(steps[-1]), column, usual, peak, movers))

    def _movers(self, table: Any) -> tuple[int, list[Column]]:
        """The row at which the first tensor left its usual size, and all that did, by that row."""
        norms, sizes = table[..., Statistic.NORM].astype(np.float64), table[..., Statistic.SIZE]
        levels = norms / np.sqrt(np.where(sizes > 0, sizes, np.nan))
        departures = _departures(levels, 2.0)
        signals = set(self._values)
        ranked = []
        for position in np.flatnonzero(departures <= _PAST).tolist():
            column = self._columns[position]
            if position in signals:
                # Within a step, the forward pass runs in the order of the columns. Of gradients,
                # which all move at once, the largest is the likeliest cause.
                is_scalar = sizes[-1, position] == 1
                ranked.append((departures[position], 2 if is_scalar else 0, position, column))
            elif column.role == Role.GRADIENT:
                ranked.append((departures[position], 1, -norms[-1, position], column))
        ranked.sort()
        return (ranked[0][0] if ranked else _PAST), finest(entry[-1] for entry in ranked)

    def findings(self) -> Iterator[Onset]:
        for event in self._events:
            subject = str(event.signal) if event.signal else "the gradient's norm"
            others = [str(column) for column in event.movers if column != event.signal]
            movers = names(event.movers)
            yield Onset(
                kind=RunKind.SPIKE,
                severity=Severity.WARNING,
                message=f"{subject} jumps from about {event.usual:.3g} to {event.peak:.3g} "
                f"at step {event.step}",
                path=movers[0] if movers else None,
                notes=(f"first to move: {listed(others)}",) if others else (),
                help="look at that step's batch; jg.guard(skip_spikes=True) leaves its update out",
                step=event.step,
                paths=movers,
            )


def _is_outlier(signal: Any, opening: Any) -> bool:
    """Whether the last entry lies far outside the noise of the window, and is large enough."""
    window, last = signal[:_WINDOW], signal[-1]
    window, opening = window[~np.isnan(window)], opening[~np.isnan(opening)]
    if len(window) < _SHORTEST_WINDOW:
        return False
    if len(opening) and last < _NEGLIGIBLE * np.median(np.abs(opening)):
        return False
    if 2 * np.count_nonzero(window) <= len(window):  # A sparse reward, or a count of rare events.
        return False
    deviations = _DEVIATIONS * (1 + 4 / len(window))  # A short window tells less of the noise.
    if window.min() >= 0:  # The noise of a loss or a norm is a factor.
        window, last = np.log(window[window > 0]), np.log(last)
    else:  # Tails that reach to both sides are not tamed by a logarithm.
        deviations *= 3
    noise = np.sqrt(np.mean(np.square(np.diff(window))) / 2)  # Differences leave a trend out.
    return bool(last - np.median(window) > deviations * noise)


def _departures(levels: Any, factor: float) -> Any:
    """For each column, the row since which it is above its window. Past the end if it is not."""
    highest = np.fmax.reduce(np.abs(levels[:_WINDOW]), axis=0)
    above = levels[_WINDOW:] > factor * highest
    return len(levels) - np.cumprod(above[::-1], axis=0).sum(axis=0)
