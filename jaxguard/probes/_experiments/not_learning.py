"""Repeat a step on its own batch, and see whether its loss falls.

A step passes as soon as its loss is lower than at first. One that does not is blamed only if plain
descent can lower that loss, and nothing in the step says that it is meant to stay or to rise.
"""

from typing import Any

import jax
import numpy as np

from jaxguard._core.kinds import ProbeKind
from jaxguard._ir.graph import reach
from jaxguard._ir.nodes import Phase, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source.places import place
from jaxguard.probes._findings import Measured, NotApplicableError, percent
from jaxguard.probes._subject import Subject, ancestors, descendants
from jaxguard.probes._training import Training

_ROUNDING = 2e-6  # Of a loss in float32, as a fraction.
_CLEAR_RISE = _CLEAR_FALL = 0.01
_CLEAR_SLOPE = 0.2
_SWITCHED_OFF = 1e-4


def run(subject: Subject) -> tuple[str, list[Measured]]:
    training = Training(subject)
    start = training.losses[0]
    if not np.isfinite(start).all():
        raise NotApplicableError("the loss is not finite at the start; see jg.find_nonfinite")
    for _ in training.repeat():
        if (training.losses[-1] < start - _ROUNDING * abs(start)).any():
            return f"the loss fell within {training.steps} step{'s' * (training.steps > 1)}", []

    end = training.losses[-1]
    is_flat = (abs(end - start) <= _CLEAR_RISE * abs(start)).all()
    if reason := _may_rightly_stay(training) if is_flat else _may_rightly_rise(training):
        raise NotApplicableError(f"the loss did not fall, but {reason}")
    moved = training.movement()
    reached = training.lowest_by_descent()
    if not reached < start[-1] - _CLEAR_FALL * abs(start[-1]):
        raise NotApplicableError("the loss did not fall, but plain descent cannot lower it either")
    control = f"plain steps of Adam on the same loss reach {reached:.4g}"
    finding = _stuck(training, moved, control) if is_flat else _rising(training, control)
    return f"{training.steps} steps", [finding]


def _stuck(training: Training, moved: float, control: str) -> Measured:
    subject, start = training.subject, training.losses[0][-1]
    notes = [
        f"the parameters moved by {percent(moved)}" if moved else "no parameter changed",
        control,
    ]
    blamed, path = _update(training), None
    if idle := _idle_count(training):
        blamed, path = idle[1], subject.path(idle[0])
        notes.append(f"the update reads {path}, which comes back unchanged")
    return _finding(
        f"{training.steps} steps on this batch leave the loss at {start:.4g}",
        float(abs(training.losses[-1][-1] / start - 1)),
        blamed,
        path=path,
        notes=tuple(notes),
        help="check that the rate is above 0, and that the step returns its new parameters, "
        "optimizer state and counts",
    )


def _may_rightly_stay(training: Training) -> str | None:
    subject = training.subject
    scopes = (scope for loss in subject.objectives for scope in loss.scope.chain)
    if any(scope.condition is not None for scope in scopes):
        return "it lies in a branch, which may wait for a buffer to fill"
    steering = ancestors(training.updated)
    for value, i in subject.places.items():
        is_scalar = ops.size(value.shape) == 1 and i not in training.trained
        if value in steering and is_scalar and _may_hold_it_back(training, value):
            return f"the caller sets {subject.path(i)}"
    return None


def _may_hold_it_back(training: Training, setting: Value) -> bool:
    """Whether a number is the caller's to change, as a step's number or a rate that warms up."""
    slot = next((slot for slot in training.slots.values() if slot.old is setting), None)
    if not ops.is_float(setting.dtype):
        return slot is None and not jax.dtypes.issubdtype(setting.dtype, jax.dtypes.prng_key)
    if slot and ops.original(slot.new) is not setting:
        return False
    factors = search.downstream(setting, ops.COPIES | {"neg"})
    is_a_rate = any(user.op == "mul" for factor in factors for user in factor.users)
    number = training.subject.inputs[training.subject.places[setting]].item()
    return is_a_rate and abs(number) < _SWITCHED_OFF


def _idle_count(training: Training) -> tuple[int, Value] | None:
    """A count that the update reads and the step hands back as it was, and its first use."""
    steering = ancestors(training.updated)
    for (i, _), slot in training.slots.items():
        if slot.new is slot.old and ops.is_integer(slot.old.dtype) and not slot.old.shape:
            for user in slot.old.users:
                if user in steering and user not in training.before_loss:
                    return i, user
    return None


def _rising(training: Training, control: str) -> Measured:
    slopes = training.first_slopes()
    climbs, descends = max(slopes) > _CLEAR_SLOPE, min(slopes) < -_CLEAR_SLOPE
    if climbs and descends:
        raise NotApplicableError("the loss did not fall, but some parameters oppose the others")
    cause, remedy = "the first update does not follow the gradient", "check what is applied"
    if climbs:
        cause = "the first update points uphill"
        remedy = "check the sign: a gradient is subtracted, but Optax's updates are added"
    elif descends:
        cause = "the first update points downhill, but goes too far"
        remedy = "lower the rate, or take a mean where the loss takes a sum"
    start, end = training.losses[0][0], training.losses[-1][0]
    reached = f"{end:.4g}" if np.isfinite(end) else "infinity or NaN"
    return _finding(
        f"{training.steps} steps on this batch raise the loss from {start:.4g} to {reached}",
        float(end / start - 1) if np.isfinite(end) else np.inf,
        _update(training),
        notes=(cause, control),
        help=remedy,
    )


def _may_rightly_rise(training: Training) -> str | None:
    subject = training.subject
    if len(subject.objectives) > 1:
        return "it has several losses, which may work against each other"
    losses = np.nan_to_num(np.array(training.losses)[:, 0], nan=np.inf, posinf=np.inf)
    # Adam's first steps may overshoot.
    if losses[-1] < min(0.9 * losses.max(), 2 * losses[0]):
        return "it was on its way back at the end"
    # A likelihood or a reward is raised on purpose. An error is positive, and is built as one.
    (objective,) = subject.objectives
    if training.losses[0][0] <= 0 or not _measures_an_error(objective):
        return "it may be a score that is meant to rise"
    parameters = descendants(subject.graph.inputs[i] for i in training.trained)
    for value in training.before_loss & parameters:
        is_target = value.op in ops.MATMULS and value.phase is Phase.PLAIN
        if is_target or (value.op == "stop_gradient" and not search.is_maximum(value.inputs[0])):
            return "its targets move with the parameters"
    steps = ancestors(training.updated) - training.before_loss
    if any(value.op == "random_bits" and value.phase is Phase.PLAIN for value in steps):
        return "its update adds noise"
    if _is_an_attack(training, steps):
        return "it moves one array by signs or within bounds, as an adversarial attack does"
    return None


def _is_an_attack(training: Training, steps: set[Value]) -> bool:
    slots = [slot for (i, _), slot in training.slots.items() if i in training.trained]
    if len(slots) > 1:
        return False
    is_bounded = slots[0].lineage is not None and slots[0].lineage.has("clamp", "max", "min")
    return is_bounded or any(value.op == "sign" and not value.is_backward for value in steps)


def _measures_an_error(objective: Value) -> bool:
    """Whether a logarithm, a square or a distance comes after the last layer."""
    last = reach([objective], lambda value: () if _is_layer(value) else value.inputs)
    return any(value.op in ("log", "log1p", "abs") or ops.squared(value) for value in last)


def _is_layer(value: Value) -> bool:
    return value.op in ops.MATMULS and not ops.is_row_product(value)


def _update(training: Training) -> Value | None:
    """The operation that applies the update, or else the last one whose update is dropped."""
    for (i, _), slot in training.slots.items():
        if i in training.trained and slot.new is not slot.old:
            sums = slot.lineage.additions() if slot.lineage else ()
            return next((total for total, _ in sums), slot.new)
    dropped = [value for value in training.subject.after_backward if not value.is_live]
    return max(dropped, key=lambda value: value.order, default=None)


def _finding(message: str, size: float, blamed: Value | None, **fields: Any) -> Measured:
    return Measured(
        kind=ProbeKind.NOT_LEARNING,
        message=message,
        size=size,
        source=place(blamed)["source"],
        operation=blamed.op if blamed else None,
        **fields,
    )
