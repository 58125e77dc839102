"""What the statistics of a run say about its gradients and its numbers."""

import dataclasses
from collections.abc import Iterator, Mapping
from enum import StrEnum, auto
from typing import Any

from jaxguard._core.findings import Finding, Severity
from jaxguard.recording.kinds import RunKind
from jaxguard.recording.records import Column, Role
from jaxguard.recording.value_log import ValueSummary
from jaxguard.recording.wording import listed

_STEPS_TO_DIE = 10


class GradientState(StrEnum):
    MISSING = auto()
    ZERO = auto()
    PRESENT = auto()
    NONFINITE = auto()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Onset(Finding):
    """Something that began at `step`, in the tensors of `paths`."""

    step: int
    paths: tuple[str, ...]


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


def audit(summaries: Mapping[Column, ValueSummary], skipped: int) -> tuple[Audit, list[Finding]]:
    def of(role: Role) -> dict[str, ValueSummary]:
        return {column.id: summary for column, summary in summaries.items() if column.role == role}

    values, gradients = of(Role.VALUE), of(Role.GRADIENT)
    states = dict.fromkeys(of(Role.MISSING_GRADIENT), GradientState.MISSING)
    states |= {id_: _state(summary) for id_, summary in gradients.items() if summary.size}
    by_state = {
        state: tuple(id_ for id_ in sorted(states) if states[id_] == state)
        for state in GradientState
    }
    tensors = {c: s for c, s in summaries.items() if c.role in (Role.VALUE, Role.GRADIENT)}
    onsets = [
        s.first_nonfinite_step for s in tensors.values() if s.first_nonfinite_step is not None
    ]
    result = Audit(values, gradients, by_state, min(onsets, default=None), skipped)
    scaled = any(summary.max not in (None, 1) for summary in of(Role.LOSS_SCALE).values())
    return result, [
        *_nonfinite(tensors, scaled),
        *_dead(result),
        *_saturated(tensors),
        *_notes(result),
    ]


def _state(summary: ValueSummary) -> GradientState:
    if summary.nonfinite:
        return GradientState.NONFINITE
    if summary.last_nonzero_step is None:
        return GradientState.ZERO
    # One batch of padding gives a zero too. A gradient has died if it stays there for a while.
    first, last = summary.first_step or 0, summary.last_step or 0
    enough = min(_STEPS_TO_DIE, max(2, (last - first + 1) // 2))
    return (
        GradientState.ZERO if last - summary.last_nonzero_step >= enough else GradientState.PRESENT
    )


def _onset(steps: Mapping[Column, int | None], event: str, **details: Any) -> Onset | None:
    """The earliest of the steps, and the tensors to which `event` happened at it."""
    step = min((step for step in steps.values() if step is not None), default=None)
    if step is None:
        return None
    first = [column for column in steps if steps[column] == step]
    names = [f"the gradient of {c.id}" if c.role == Role.GRADIENT else c.id for c in first]
    message, paths = f"{event} at step {step}, in {listed(names)}", tuple(c.id for c in first)
    return Onset(message=message, path=paths[0], step=step, paths=paths, **details)


def _nonfinite(tensors: Mapping[Column, ValueSummary], scaled: bool) -> Iterator[Finding]:
    """A NaN, or a gradient that is not finite, is wrong. An infinite value may be a mask."""
    gradients = {c: s.first_nonfinite_step for c, s in tensors.items() if c.role == Role.GRADIENT}
    nans = {c: s.first_nan_step for c, s in tensors.items() if c.role == Role.VALUE}
    overflow = scaled and all(step is None for step in nans.values())
    wrong = _onset(
        nans | gradients,
        "non-finite values first appear",
        kind=RunKind.NONFINITE,
        severity=Severity.WARNING if overflow else Severity.ERROR,
        notes=("a scaled loss overflows now and then, and guard skips those updates",) * overflow,
        help="replay that step with jg.find_nonfinite to see the operation that made them",
    )
    infinite = _onset(
        {column: tensors[column].first_nonfinite_step for column in nans},
        "infinite values first appear",
        kind=RunKind.NONFINITE,
        severity=Severity.WARNING,
        help="unless they are a mask, replay that step with jg.find_nonfinite",
    )
    if infinite and (wrong is None or infinite.step < wrong.step):
        yield infinite
    if wrong:
        yield wrong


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


def _notes(result: Audit) -> Iterator[Finding]:
    if count := result.skipped_updates:
        message = f"guard skipped {count} update{'s' * (count != 1)}"
        yield Finding(kind=RunKind.SKIPPED_UPDATES, severity=Severity.NOTE, message=message)
    if not any(result.gradient_states.values()):
        yield Finding(
            kind=RunKind.NO_GRADIENTS,
            severity=Severity.NOTE,
            message="the audit saw no gradients",
            help="use jg.guard or jg.check_gradients, or jg.observe(grads, 'grads', gradient=True)",
        )
