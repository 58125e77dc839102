"""Repeat a step on its own batch, and see whether its loss falls.

A step passes as soon as its loss is lower than at first. One that does not is blamed only if plain
descent can lower that loss, and nothing in the step says that it is meant to stay or to rise.
"""

from typing import Any

import jax
import numpy as np

from jaxguard._core.kinds import ProbeKind
from jaxguard._ir.counters import literal
from jaxguard._ir.graph import reach
from jaxguard._ir.nodes import Phase, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source.places import place
from jaxguard.checks._analyses.steps.lineage import Slot
from jaxguard.probes._findings import Measured, NotApplicableError, percent
from jaxguard.probes._subject import Subject, ancestors, descendants
from jaxguard.probes._training import Overfitting

_ROUNDING = 2e-6  # Of a loss in float32, as a fraction.
_CLEAR_RISE = _CLEAR_FALL = 0.01
_CLEAR_SLOPE = 0.2
_SWITCHED_OFF = 1e-4
_CUTS = frozenset({"stop_gradient", "round", "floor", "ceil", "sign", "argmax", "argmin"})


def run(subject: Subject) -> tuple[str, list[Measured]]:
    if starved := _updated_without_a_gradient(subject):
        return f"the updates of {len(starved)} parameters traced back", [_starved(subject, starved)]
    training = Overfitting(subject)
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


def _updated_without_a_gradient(subject: Subject) -> list[Slot]:
    """The parameters of a step that takes a gradient, and then updates them with something else.

    Running it would not tell, since weight decay alone may lower a loss.
    """
    arrays = [result for result in subject.graph.outputs if result.shape]
    if subject.trained or not subject.after_backward.isdisjoint(arrays):
        return []
    # A norm's running averages forget, and are updated from the forward pass by right.
    slots = [slot for slot in subject.program.state if slot.is_update and slot.is_lasting]
    slots = [slot for slot in slots if search.is_read(slot.old)]
    steering = ancestors(slot.new for slot in slots)
    if any(value.is_forward or value.is_backward for value in steering):
        return []
    # JAX fills in zeros for a gradient that nothing reaches.
    zeros = {value.shape for value in steering if literal(value) == 0}
    is_zero = all(slot.old.shape in zeros for slot in slots)
    return slots if subject.program.differentiates and (is_zero or subject.objectives) else []


def _starved(subject: Subject, slots: list[Slot]) -> Measured:
    read = descendants(slot.old for slot in slots)
    forward = sorted((x for x in read if x.is_forward), key=lambda value: value.order)
    scored = ancestors(x for x in forward if not x.shape)
    cuts = [x for x in forward if x.op in _CUTS and x in scored]
    cuts = [x for x in cuts if not search.is_maximum(x.inputs[0])]  # That is a softmax's.
    blamed: Value | None
    if subject.objectives:
        blamed, cause = _application(slots[0]), "the gradient is computed, and then dropped"
        remedy = "check the optimizer's arguments, and which parameters it freezes"
    elif cuts:
        blamed, cause = cuts[0], f"this `{cuts[0].op}` passes no gradient on"
        remedy = "take it out of the loss, or give it a straight-through gradient"
    else:
        blamed, cause = forward[0] if forward else None, "the gradient is all zeros"
        remedy = "let the loss read the parameters that it is given, and not an outer variable"
    path = subject.path(subject.places[slots[0].old])
    message = f"no gradient reaches the update of {path}, or of any other parameter"
    return _finding(message, 0.0, blamed, path=path, notes=(cause,), help=remedy)


def _stuck(training: Overfitting, moved: float, control: str) -> Measured:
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


def _may_rightly_stay(training: Overfitting) -> str | None:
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


def _may_hold_it_back(training: Overfitting, setting: Value) -> bool:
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


def _idle_count(training: Overfitting) -> tuple[int, Value] | None:
    """A count that the update reads and the step hands back as it was, and its first use."""
    steering = ancestors(training.updated)
    for (i, _), slot in training.slots.items():
        if slot.new is slot.old and ops.is_integer(slot.old.dtype) and not slot.old.shape:
            for user in slot.old.users:
                if user in steering and user not in training.before_loss:
                    return i, user
    return None


def _rising(training: Overfitting, control: str) -> Measured:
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


def _may_rightly_rise(training: Overfitting) -> str | None:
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


def _is_an_attack(training: Overfitting, steps: set[Value]) -> bool:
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


def _update(training: Overfitting) -> Value | None:
    """The operation that applies the update, or else the last one whose update is dropped."""
    for (i, _), slot in training.slots.items():
        if i in training.trained and slot.new is not slot.old:
            return _application(slot)
    dropped = [value for value in training.subject.after_backward if not value.is_live]
    return max(dropped, key=lambda value: value.order, default=None)


def _application(slot: Slot) -> Value:
    sums = slot.lineage.additions() if slot.lineage else ()
    return next((total for total, _ in sums), slot.new)


def _finding(message: str, size: float, blamed: Value | None, **fields: Any) -> Measured:
    return Measured(
        kind=ProbeKind.NOT_LEARNING,
        message=message,
        size=size,
        source=place(blamed)["source"],
        operation=blamed.op if blamed else None,
        **fields,
    )
