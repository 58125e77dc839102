"""Stretches in which a guard skips most updates, and runs whose updates have stopped."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxguard._core.rendering import listed
from jaxguard.recording._kinds import RunKind
from jaxguard.recording._report.onsets import Onset, finest, names
from jaxguard.recording._report.spikes import parameter_gradients, total_norm
from jaxguard.recording._store.records import LARGEST_STEP, Column, Role, Statistic
from jaxguard.recording._store.summaries import ValueSummary

# A skip adds 1 to a debt, and an applied update takes a little less off it. So the debt builds up
# only while skips are about as common as updates, or more.
_STALLED, _REPAID = 10.0, 0.75
_BACK_OFF = 0.5  # The weight of a skip that a lower loss scale may yet cure.
_MOST_STALLS = 10
_STEPS_TO_STOP, _STEPS_TO_START = 20, 100
_VANISHED = 1e-2  # Of the greatest norm that the gradient had.


@dataclasses.dataclass
class _Stretch:
    """The steps from the first skip of a series to its last."""

    step: int
    spoiled: list[Column]
    last_step: int = 0
    skipped: int = 0
    applied: int = 0
    applied_since: int = 0
    debt: float = 0.0


class StallWatch:
    """Counts a guard's skips. `pending` is how many microbatches its open window holds."""

    def __init__(self) -> None:
        self.skipped = self.pending = 0
        self._stalls: list[_Stretch] = []
        self._open: _Stretch | None = None
        self._columns: list[Column] = []
        self._positions: dict[Role, list[int]] = {}

    def describe(self, columns: Sequence[Column]) -> None:
        self._columns = list(columns)
        self._positions = {role: [] for role in Role}
        for position, column in enumerate(columns):
            self._positions[column.role].append(position)

    def add(self, steps: Any, table: Any) -> None:
        def greatest(role: Role) -> Any:
            numbers = table[:, self._positions[role], Statistic.MAX].max(axis=1, initial=0)
            return np.nan_to_num(numbers).clip(0, LARGEST_STEP)

        if not self._positions[Role.SKIPPED]:
            return
        skipped = greatest(Role.SKIPPED).astype(np.int64)
        self.skipped += int(skipped.sum())
        self.pending = int(greatest(Role.PENDING)[-1])
        if not (self._open or skipped.any()):
            return
        # A trace of version 1 does not say which steps applied an update.
        applied = greatest(Role.APPLIED) if self._positions[Role.APPLIED] else skipped == 0
        weights = np.where(greatest(Role.LOSS_SCALE) > 1, _BACK_OFF, 1)
        for row in range(len(steps)):
            if skipped[row] and not self._open:
                self._open = _Stretch(int(steps[row]), self._spoiled(table[row]))
            if self._open:
                counts = int(skipped[row]), int(applied[row])
                self._advance(self._open, int(steps[row]), *counts, float(weights[row]))

    def _spoiled(self, rows: Any) -> list[Column]:
        """What to blame for a skip: values with a NaN, then gradients that are not finite."""
        values = (i for i in self._positions[Role.VALUE] if rows[i, Statistic.NAN])
        gradients = (i for i in self._positions[Role.GRADIENT] if rows[i, Statistic.NONFINITE])
        return finest(self._columns[i] for i in (*values, *gradients))

    def _advance(self, run: _Stretch, step: int, skipped: int, applied: int, weight: float) -> None:
        run.applied_since += applied
        if skipped:
            run.skipped, run.last_step = run.skipped + skipped, step
            run.applied, run.applied_since = run.applied + run.applied_since, 0
        run.debt = min(run.debt + weight * (skipped - _REPAID * applied), 2 * _STALLED)
        is_known = bool(self._stalls) and self._stalls[-1] is run
        if run.debt >= _STALLED and not is_known and len(self._stalls) < _MOST_STALLS:
            self._stalls.append(run)
        if run.debt <= 0:
            self._open = None

    def findings(self) -> Iterator[Onset]:
        for stall in self._stalls:
            spoiled = [str(column) for column in stall.spoiled]
            paths = names(stall.spoiled)
            yield Onset(
                kind=RunKind.STALLED,
                message=f"training stalls at step {stall.step}: guard skips {stall.skipped} of "
                f"{stall.skipped + stall.applied} updates, up to step {stall.last_step}",
                path=paths[0] if paths else None,
                notes=(f"not finite at that step: {listed(spoiled)}",) if spoiled else (),
                help="jg.status(state) tells why updates are skipped",
                step=stall.step,
                paths=paths,
            )


def frozen(
    starts: Any, table: Any, columns: Sequence[Column], summaries: Mapping[Column, ValueSummary]
) -> Onset | None:
    """The finding if no parameter moves any more, though that is no pause and no convergence."""
    updates = [i for i, c in enumerate(columns[: table.shape[1]]) if c.role == Role.UPDATE]
    stop = stopped({columns[i]: summaries[columns[i]] for i in updates}, "update")
    if stop is None or not len(starts):
        return None
    moved = starts[(table[:, updates, Statistic.NORM] > 0).any(axis=1)]
    # Accumulation pauses between updates, and a schedule may reach zero just before the end.
    pause = np.diff(moved, prepend=starts[0]).max() if len(moved) else _STEPS_TO_START / 3
    if starts[-1] - stop.step < max(3 * pause, (starts[-1] - starts[0]) / 5):
        return None
    if gradients := parameter_gradients(columns[: table.shape[1]]):
        norms = np.nan_to_num(total_norm(table, gradients))
        if norms[starts >= stop.step].max(initial=0) < _VANISHED * norms.max():
            return None
    return stop


def stopped(summaries: Mapping[Column, ValueSummary], what: str) -> Onset | None:
    """The finding if all these tensors, which are `what`, have long been zero at the run's end."""
    measured = {column: summary for column, summary in summaries.items() if summary.size}
    if not measured:
        return None

    def first_zero(column: Column) -> int:
        last = measured[column].last_nonzero_step
        return (measured[column].first_step or 0) if last is None else last + 1

    step = max(map(first_zero, measured))
    end = max(summary.last_step or 0 for summary in measured.values())
    if end + 1 - step < _STEPS_TO_STOP:
        return None
    # Those that were never alive did not move first.
    order = sorted(measured, key=lambda c: (measured[c].last_nonzero_step is None, first_zero(c)))
    return Onset(
        kind=RunKind.STALLED,
        message=f"training stalls at step {step}: every {what} is zero from there to step {end}",
        path=order[0].name,
        help="look for a learning rate that has reached zero, dead activations or an underflow",
        step=step,
        paths=names(order),
    )
