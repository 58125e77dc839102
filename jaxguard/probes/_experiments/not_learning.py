"""Repeat a step on its own batch, and see whether its loss falls.

The loss is read in float32 with only the parameters replaced, so dropout, a moving target network
and a loss scale cannot move it. A step passes as soon as that loss is lower than at first. One
that stays flat has its counters put forward, past any warm-up or window of accumulation.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxguard._core.kinds import ProbeKind
from jaxguard._ir import primitives
from jaxguard._ir.counters import literal
from jaxguard._ir.graph import reach
from jaxguard._ir.nodes import Phase, Value
from jaxguard.checks.analyses import ops, search
from jaxguard.checks.analyses.lineage import Slot
from jaxguard.checks.analyses.places import place
from jaxguard.probes._findings import Measured, NotApplicableError, percent
from jaxguard.probes._lockstep import Lockstep, Runs, pruned
from jaxguard.probes._subject import Inputs, Subject, ancestors, descendants, like

_ROUNDING = 2e-6  # Of a loss in float32, as a fraction.
_CLEAR_RISE = 0.01
_CLEAR_FALL = 0.05
_LATER_COUNTS = (100, 1000, 10_000)
_MOST_JUMPS, _STEPS_AFTER_A_JUMP = 8, 3
_CONTROL_STEPS, _CONTROL_RATES = 8, (1e-3, 3e-2)
_DRAWS = primitives.of_kind(primitives.Kind.RANDOM)


def run(subject: Subject) -> tuple[str, list[Measured]]:
    training = _Training(subject)
    start = training.losses[0]
    if not np.isfinite(start).all():
        raise NotApplicableError("the loss is not finite at the start; see jg.find_nonfinite")
    for _ in training.repeat():
        if (training.losses[-1] < start - _ROUNDING * abs(start)).any():
            return f"the loss fell within {training.steps} step{'s' * (training.steps > 1)}", []

    end = training.losses[-1]
    is_flat = (abs(end - start) < _CLEAR_RISE * abs(start)).all() or (end == start).all()
    finding = _stuck(training) if is_flat else _rising(training)
    return f"{training.steps} steps", [finding]


class _Training:
    """The step, fed its own results.

    Attributes:
        slots: Each leaf of the state, by its places among the inputs and the outputs.
        trained: The places of the parameters among the inputs.
        losses: Those of each objective: at the start, and after each step that was looked at.
    """

    def __init__(self, subject: Subject) -> None:
        if not subject.objectives:
            raise NotApplicableError("it takes no gradient of a loss")
        self.subject, self.before_loss = subject, ancestors(subject.objectives)
        self.slots = {
            places: slot
            for subtree in subject.program.subtrees
            for places, slot in subtree.slots.items()
            if _is_fed_back(slot)
        }
        self.trained = self._parameters()
        subject.require_no_callback([*subject.objectives, *self.updated])
        self.inputs, self.steps = list(subject.inputs), 0
        self._read = subject.reader(subject.objectives)
        self.losses = [self._loss()]

    def _parameters(self) -> list[int]:
        read = {i: slot for (i, _), slot in self.slots.items() if self._is_weight(slot.old)}
        moved = [i for i, slot in read.items() if slot.new in self.subject.after_backward]
        # A target network follows the parameters as an average, and is no parameter itself.
        stepped = [i for i in moved if not _is_average(read[i])]
        if moved:
            return stepped or moved
        # A step that only adds up gradients also hands its parameters on, but computes no update.
        if read and any(map(_is_dropped_update, self.subject.after_backward)):
            return [i for i, slot in read.items() if slot.new is slot.old] or list(read)
        raise NotApplicableError("it returns no new parameters")

    def _is_weight(self, value: Value) -> bool:
        return ops.is_float(value.dtype) and value in self.before_loss and value in self._learned

    @functools.cached_property
    def _learned(self) -> set[Value]:
        """What reaches a loss other than as a factor of the whole, as a loss scale does."""
        ends = reach(self.subject.objectives, _scalar_operands)
        return ancestors(x for end in ends for x in end.inputs if x.shape) or self.before_loss

    @property
    def updated(self) -> list[Value]:
        return [slot.new for (i, _), slot in self.slots.items() if i in self.trained]

    def _loss(self) -> np.ndarray:
        inputs = list(self.subject.inputs)
        for i in self.trained:
            inputs[i] = self.inputs[i]
        return np.array([np.mean(each, dtype=float) for each in jax.device_get(self._read(inputs))])

    def repeat(self) -> Iterator[None]:
        """Take steps, and pause whenever there is a new loss."""
        fed = [i for i, _ in self.slots]
        for i in fed:  # The copies are donated from here on, so one state is all that this adds.
            self.inputs[i] = jnp.copy(self.inputs[i])
        compiled = jax.jit(self._step, donate_argnums=0)

        def advance(count: int) -> None:
            for _ in range(count):
                rest = [None if i in fed else array for i, array in enumerate(self.inputs)]
                state = compiled({i: self.inputs[i] for i in fed}, rest)
                self.inputs = [state.get(i, array) for i, array in enumerate(self.inputs)]
            self.steps += count
            self.losses.append(self._loss())

        most = self.subject.runs(16, 128)
        while self.steps < most:
            advance(max(1, self.steps // 3))
            yield
        for turn in range(_MOST_JUMPS):
            if not self._jump(turn):
                return
            advance(_STEPS_AFTER_A_JUMP)
            yield

    def _step(self, state: dict[int, Any], rest: Inputs) -> dict[int, Any]:
        lockstep = Lockstep(False)
        # The same dropout each time makes it one function that is lowered, however slowly.
        counted = descendants(slot.old for slot in self.slots.values())
        for draw in self.subject.graph.values("random_fold_in", "random_seed"):
            if draw.inputs[-1] in counted:
                lockstep.edit_operands(draw, _without_the_count)
        inputs = [state.get(i, array) for i, array in enumerate(rest)]
        results = lockstep.start(self.subject.body, inputs)
        return {i: results[j][0] for i, j in self.slots}

    def _jump(self, turn: int) -> bool:
        """Put each counter that has advanced just before its next milestone, if there is one."""
        has_jumped = False
        for (i, _), slot in self.slots.items():
            if not _is_counter(slot) or (self.inputs[i] == self.subject.inputs[i]).all():
                continue
            periods, milestones = _milestones(slot.old)
            if periods:
                count = max(periods) - 2
            else:
                count = milestones[min(turn, len(milestones) - 1)]
                count = max(count, int(self.inputs[i].max()))
            self.inputs[i] = like(self.inputs[i], np.full(slot.old.shape, count))
            has_jumped = True
        return has_jumped


def _is_fed_back(slot: Slot) -> bool:
    """Keys are not, so that each step draws what the first one drew."""
    old, new = slot.old, slot.new
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    return not any(value.op in _DRAWS for value in search.upstream(new, ops.COPIES | ops.PICKS))


def _is_average(slot: Slot) -> bool:
    if slot.lineage is None or slot.lineage.weight >= 1:
        return False
    # Weight decay also shrinks the old value, but what it adds descends from no other parameter.
    terms = [term for _, term in slot.lineage.additions()]
    sums = (value for term in terms for value in search.upstream(term, {"mul", "add", "sub"}))
    inputs = {value for value in sums if value.op == "input" and value.shape == slot.old.shape}
    return any(map(search.is_read, inputs - {slot.old}))


def _is_dropped_update(value: Value) -> bool:
    return not value.is_live and value.phase is Phase.PLAIN and value.op in ("mul", "div")


def _scalar_operands(value: Value) -> list[Value]:
    return [operand for operand in value.inputs if not operand.shape]


def _without_the_count(operands: list[Runs]) -> list[Runs]:
    *others, count = operands
    return [*others, tuple(map(jnp.zeros_like, count))]


def _is_counter(slot: Slot) -> bool:
    """Whether a literal 1 is added to it. Under `pmap` it has an entry for each device."""
    if len(slot.old.shape) > 1:
        return False
    sums = (user for copy in _counts(slot.old) for user in copy.users if user.op == "add")
    return any(literal(term) == 1 for total in sums for term in total.inputs)


def _counts(counter: Value) -> list[Value]:
    """A counter, and what differs from it by a literal or a choice."""

    def hands_on(user: Value, value: Value) -> bool:
        if user.op in ops.SUMS:
            return any(map(ops.is_literal, user.inputs))
        if user.op in ops.CHOICES:
            return value is not user.inputs[0]
        return user.op in ops.COPIES | {"carry", "max", "min"}

    def later(value: Value) -> list[Value]:
        return [user for user in value.users if hands_on(user, value)]

    return list(reach([counter], later))


def _milestones(counter: Value) -> tuple[list[int], list[int]]:
    """The lengths of the windows that a counter counts, and other counts worth a visit."""
    periods, others = set(), set(_LATER_COUNTS)
    for count in _counts(counter):
        for user in count.users:
            numbers = [literal(operand) for operand in user.inputs]
            for number in (int(n) for n in numbers if n is not None and 2 < n < 1e9):
                if user.op in ("rem", "eq", "ne"):
                    periods.add(number + (user.op != "rem"))
                elif user.op in ops.COMPARISONS | {"div", "min", "clamp"}:
                    others.add(number - 2)
    ordered = sorted(others)
    return sorted(periods), ordered[:_MOST_JUMPS]


def _stuck(training: _Training) -> Measured:
    subject, start = training.subject, training.losses[0][-1]
    if setting := _setting(training):
        raise NotApplicableError(
            f"the loss stays flat, but the caller sets {subject.path(setting[0])}"
        )
    if _is_conditional(training):
        raise NotApplicableError("the loss stays flat, but the step may be waiting to train")
    moved = _movement(training)
    training.inputs.clear()
    reached = _lowest_by_descent(training)
    if not reached < start - _CLEAR_FALL * abs(start):
        raise NotApplicableError("the loss stays flat, but plain descent cannot lower it either")

    notes = [
        f"the parameters moved by {percent(moved)}" if moved else "no parameter changed",
        f"{_CONTROL_STEPS} plain steps of Adam on the same loss reach {reached:.4g}",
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


def _setting(training: _Training) -> list[int]:
    """The numbers that steer the update and are the caller's to change, as a rate may be."""
    subject = training.subject
    slots = {slot.old: slot for slot in training.slots.values()}
    steering = ancestors(training.updated)
    found = []
    for value, i in subject.places.items():
        if value not in steering or ops.size(value.shape) > 1 or i in training.trained:
            continue
        if value not in slots:
            is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            found += [i] * (not is_key)
        elif slots[value].new is value and not ops.is_integer(value.dtype):
            # Of the hyperparameters in a state, only one that is switched off explains it.
            found += [i] * bool(abs(subject.inputs[i].astype(float)).max() < 1e-6)
    return found


def _is_conditional(training: _Training) -> bool:
    """Whether the loss lies in a branch, which may wait for a replay buffer to fill."""
    scopes = (scope for loss in training.subject.objectives for scope in loss.scope.chain)
    return any(scope.condition is not None for scope in scopes)


def _movement(training: _Training) -> float:
    old = [training.subject.inputs[i].astype(float) for i in training.trained]
    new = [training.inputs[i].astype(float) for i in training.trained]
    gap = float(optax.tree.norm(optax.tree.sub(new, old)))
    return gap / (float(optax.tree.norm(old)) or 1)


def _lowest_by_descent(training: _Training) -> float:
    """The control: what an optimizer of our own makes of the same loss."""
    subject = training.subject
    read: Callable[..., Any] = pruned(subject.reader(subject.objectives[-1:]), subject.inputs)

    def loss(params: dict[int, Any], inputs: Inputs) -> Any:
        given = [params[i].astype(x.dtype) if i in params else x for i, x in enumerate(inputs)]
        return read(given)[0].mean()

    @jax.jit
    def descend(inputs: Inputs, rate: float) -> Any:
        adam = optax.adam(rate)

        def step(carry: Any, _: None) -> Any:
            params, state = carry
            value, gradient = jax.value_and_grad(loss)(params, inputs)
            updates, state = adam.update(gradient, state)
            return (optax.apply_updates(params, updates), state), value

        params = {i: inputs[i].astype(jnp.float32) for i in training.trained}
        return jnp.nanmin(jax.lax.scan(step, (params, adam.init(params)), length=_CONTROL_STEPS)[1])

    # Weights that are all zero may have no gradient, so it starts beside them.
    return min(float(descend(subject.awake, rate)) for rate in _CONTROL_RATES)


def _idle_count(training: _Training) -> tuple[int, Value] | None:
    """A count that the update reads and the step hands back as it was, and its first use."""
    steering = ancestors(training.updated)
    for (i, _), slot in training.slots.items():
        if slot.new is slot.old and ops.is_integer(slot.old.dtype) and not slot.old.shape:
            for user in slot.old.users:
                if user in steering and user not in training.before_loss:
                    return i, user
    return None


def _rising(training: _Training) -> Measured:
    subject = training.subject
    if reason := _may_rightly_rise(training):
        raise NotApplicableError(f"the loss did not fall, but {reason}")
    losses = np.nan_to_num(np.array(training.losses)[:, 0], nan=np.inf, posinf=np.inf)
    start, end = losses[0], losses[-1]
    # Adam's first steps may overshoot, and a loss that is on its way back is given its time.
    if end < 0.9 * losses.max() and end < 2 * start:
        raise NotApplicableError("the loss rose at first, and was still falling at the end")
    reached = f"{end:.4g}" if np.isfinite(end) else "infinity or NaN"
    return _finding(
        f"{training.steps} steps on this batch raise the loss from {start:.4g} to {reached}",
        float(end / start - 1),
        _update(training),
        path=subject.path(training.trained[0]),
        notes=(f"it was never lower than at the start, and after one step it was {losses[1]:.4g}",),
        help="check the sign and the rate: a gradient is subtracted, but Optax's updates are added",
    )


def _may_rightly_rise(training: _Training) -> str | None:
    subject = training.subject
    if len(subject.objectives) > 1:
        return "it has several losses, which may work against each other"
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
    for (i, _), slot in training.slots.items():
        if i in training.trained and slot.lineage and slot.lineage.has("clamp", "max", "min"):
            return "its update is projected, as an adversarial attack's is"
    return None


def _measures_an_error(objective: Value) -> bool:
    """Whether a logarithm, a square or a distance comes after the last layer."""
    last = reach([objective], lambda value: () if _is_layer(value) else value.inputs)
    return any(value.op in ("log", "log1p", "abs") or ops.squared(value) for value in last)


def _is_layer(value: Value) -> bool:
    return value.op in ops.MATMULS and not ops.is_row_product(value)


def _update(training: _Training) -> Value | None:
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
