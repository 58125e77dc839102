"""What the statistics of a run say about its gradients and its numbers."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum, auto
from typing import Any

from jaxguard._core.findings import Finding, Severity
from jaxguard._core.rendering import listed
from jaxguard.recording._kinds import RunKind
from jaxguard.recording._report.onsets import Onset, explained, finest, names
from jaxguard.recording._report.timeline import Timeline
from jaxguard.recording._store.records import Column, Makeup, Role
from jaxguard.recording._store.summaries import ValueSummary

_STEPS_TO_DIE = 10
_FIND_IT = "Recorder(replay=True) or jg.find_nonfinite names the operation that made them"


class GradientState(StrEnum):
    MISSING = auto()
    ZERO = auto()
    PRESENT = auto()
    NONFINITE = auto()


@dataclasses.dataclass(frozen=True)
class Audit:
    """The statistics of a run, sorted.

    Attributes:
        values: The summary of each measured value.
        gradients: The summary of each measured gradient.
        gradient_states: The ids of the gradients in each state.
        first_nonfinite_step: The first step at which anything measured was not finite.
        skipped_updates: How many updates `guard` skipped.
    """

    values: Mapping[str, ValueSummary]
    gradients: Mapping[str, ValueSummary]
    gradient_states: Mapping[GradientState, tuple[str, ...]]
    first_nonfinite_step: int | None
    skipped_updates: int


def audit(
    named: Mapping[Column, tuple[str, Column]],
    timelines: Mapping[str, Timeline],
    events: Sequence[Onset],
) -> tuple[Audit, list[Finding]]:
    """The audit of the columns in `named`, and all findings about values, `events` among them."""
    by_track = {track: timeline.summaries() for track, timeline in timelines.items()}
    summaries = {name: by_track[track][column] for name, (track, column) in named.items()}
    skipped = sum(timeline.stalls.skipped for timeline in timelines.values())

    def of(role: Role) -> dict[str, ValueSummary]:
        return {c.id: s for c, s in summaries.items() if c.role == role and not c.part}

    values, gradients = of(Role.VALUE), of(Role.GRADIENT)
    states = dict.fromkeys(of(Role.MISSING_GRADIENT), GradientState.MISSING)
    states |= {id_: _state(summary) for id_, summary in gradients.items() if summary.size}
    by_state = {
        state: tuple(id_ for id_ in sorted(states) if states[id_] == state)
        for state in GradientState
    }
    tensors = {c: s for c, s in summaries.items() if c.role in (Role.VALUE, Role.GRADIENT)}

    # Each function counts its own steps, so the training step's come first and are not mixed.
    nonfinite: list[Onset] = []
    onsets: list[int] = []
    for track in dict.fromkeys(track for track, _ in named.values()):
        own = {c: summary for c, summary in tensors.items() if named[c][0] == track}
        steps = [s.first_nonfinite_step for s in own.values() if s.first_nonfinite_step is not None]
        onsets = onsets or steps
        if not any(finding.severity == Severity.ERROR for finding in nonfinite):
            found = _nonfinite(own, timelines[track], by_track[track], track)
            nonfinite += [explained(finding, timelines[track].explanations) for finding in found]

    result = Audit(values, gradients, by_state, min(onsets, default=None), skipped)
    stalls = [event for event in events if event.kind == RunKind.STALLED]
    pending = max((timeline.stalls.pending for timeline in timelines.values()), default=0)
    return result, [
        *(finding for finding in nonfinite if not _is_part_of(finding, stalls)),
        *events,
        *(finding for finding in _dead(result) if not _is_part_of(finding, stalls)),
        *_saturated(tensors),
        *_notes(result, pending),
    ]


def _is_part_of(finding: Finding, stalls: Sequence[Onset]) -> bool:
    """Whether a warning says only what a stall says too."""
    if not isinstance(finding, Onset) or finding.severity == Severity.ERROR:
        return False
    return any(finding.step == stall.step for stall in stalls)


def has_died(summary: ValueSummary) -> bool:
    """Whether a tensor was always zero, or has stayed zero. One batch of padding is not enough."""
    if summary.last_nonzero_step is None:
        return True
    first, last = summary.first_step or 0, summary.last_step or 0
    enough = min(_STEPS_TO_DIE, max(2, (last - first + 1) // 2))
    return last - summary.last_nonzero_step >= enough


def _state(summary: ValueSummary) -> GradientState:
    if summary.nonfinite:
        return GradientState.NONFINITE
    return GradientState.ZERO if has_died(summary) else GradientState.PRESENT


def _onset(
    steps: Mapping[Column, int | None], event: str, track: str = "", **details: Any
) -> Onset | None:
    """The earliest of the steps, and the tensors to which `event` happened at it."""
    step = min((step for step in steps.values() if step is not None), default=None)
    if step is None:
        return None
    first = [column for column in steps if steps[column] == step]
    shown = finest(first)
    where = f"step {step} of {track}" if track else f"step {step}"
    message = f"{event} at {where}, in {listed([str(column) for column in shown])}"
    paths = names(column._replace(part=()) for column in first)
    return Onset(message=message, path=paths[0], step=step, paths=paths, **details)


def _nonfinite(
    tensors: Mapping[Column, ValueSummary],
    timeline: Timeline,
    summaries: Mapping[Column, ValueSummary],
    track: str,
) -> Iterator[Onset]:
    """A NaN, or a gradient that is not finite, is wrong. An infinite value may be a mask.

    Under a loss scale gradients overflow as a matter of course, and with them their norm.
    """
    scales = (summary.max for c, summary in summaries.items() if c.role == Role.LOSS_SCALE)
    is_scaled = any(scale not in (None, 1) for scale in scales)
    values: dict[Column, ValueSummary] = {}
    gradients: dict[Column, int | None] = {}
    for column, summary in tensors.items():
        is_derived = is_scaled and timeline.lineages.get(column.id) == Makeup.BACKWARD
        if column.role == Role.GRADIENT or is_derived:
            gradients[column] = summary.first_nonfinite_step
        else:
            values[column] = summary

    nans = {column: summary.first_nan_step for column, summary in values.items()}
    event, kind = "non-finite values first appear", RunKind.NONFINITE
    wrong = _onset(nans if is_scaled else nans | gradients, event, track, kind=kind, help=_FIND_IT)
    warning: dict[str, Any] = {"kind": kind, "severity": Severity.WARNING}
    infinite = _onset(
        {column: summary.first_nonfinite_step for column, summary in values.items()},
        "infinite values first appear",
        track,
        help="unless they are a mask, replay that step with jg.find_nonfinite",
        **warning,
    )
    routine = ("a scaled loss overflows now and then, and guard skips those updates",)
    overflow = _onset(gradients, event, track, notes=routine, help=_FIND_IT, **warning)
    if infinite and (wrong is None or infinite.step < wrong.step):
        yield infinite
    if wrong:
        yield wrong
    elif overflow:
        yield overflow


def _dead(result: Audit) -> Iterator[Finding]:
    for path in result.gradient_states[GradientState.MISSING]:
        yield Finding(
            kind=RunKind.MISSING_GRADIENT,
            severity=Severity.WARNING,
            message=f"{path} gets no gradient",
            path=path,
            help="use it in the loss, or take it out of the parameters",
        )
    for path in result.gradient_states[GradientState.ZERO]:
        summary = result.gradients[path]
        last = summary.last_nonzero_step
        since = "at every step" if last is None else f"after step {last}"
        yield Onset(
            kind=RunKind.ZERO_GRADIENT,
            severity=Severity.WARNING,
            message=f"the gradient of {path} is zero {since}",
            path=path,
            help="look for an unused parameter, a stop_gradient, a dead activation or an underflow",
            step=(summary.first_step or 0) if last is None else last + 1,
            paths=(path,),
        )


def _saturated(tensors: Mapping[Column, ValueSummary]) -> Iterator[Finding]:
    steps = {column: summary.first_saturated_step for column, summary in tensors.items()}
    event = "values reach the limit of their dtype"
    if onset := _onset(steps, event, kind=RunKind.SATURATED, severity=Severity.NOTE):
        yield onset


def _notes(result: Audit, pending: int) -> Iterator[Finding]:
    if count := result.skipped_updates:
        message = f"guard skipped {count} update{'s' * (count != 1)}"
        yield Finding(kind=RunKind.SKIPPED_UPDATES, severity=Severity.NOTE, message=message)
    if pending:
        yield Finding(
            kind=RunKind.OPEN_WINDOW,
            severity=Severity.NOTE,
            message=f"the last {pending} microbatch{'es' * (pending != 1)} reached no update",
            help="if the run is over, close the window with tx.flush",
        )
    if not any(result.gradient_states.values()):
        yield Finding(
            kind=RunKind.NO_GRADIENTS,
            severity=Severity.NOTE,
            message="the audit saw no gradients",
            help="use jg.guard or jg.check_gradients, or jg.observe(grads, 'grads', gradient=True)",
        )
