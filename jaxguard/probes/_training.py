"""A step that is fed its own results, on one batch.

Its loss is read in float32 with only the parameters replaced, so dropout, a moving target network
and a loss scale cannot move it. After the first steps its counters are put forward, past any
warm-up or window of accumulation.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from jaxguard._ir import primitives
from jaxguard._ir.counters import literal
from jaxguard._ir.graph import reach
from jaxguard._ir.nodes import Phase, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.steps.lineage import Slot
from jaxguard.probes._findings import NotApplicableError
from jaxguard.probes._lockstep import Lockstep, Runs, pruned
from jaxguard.probes._subject import Inputs, Subject, ancestors, descendants, like

_LATER_COUNTS = (100, 1000, 10_000)
_MOST_JUMPS, _STEPS_AFTER_A_JUMP = 8, 3
_CONTROL_RATES = (1e-3, 3e-2)
_DRAWS = primitives.of_kind(primitives.Kind.RANDOM)


class Overfitting:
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
        self._compiled = jax.jit(self._step, donate_argnums=0)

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

    def _loss(self) -> NDArray[Any]:
        inputs = list(self.subject.inputs)
        for i in self.trained:
            inputs[i] = self.inputs[i]
        return np.array([np.mean(each, dtype=float) for each in jax.device_get(self._read(inputs))])

    def repeat(self) -> Iterator[None]:
        """Take steps, and pause whenever there is a new loss."""
        fed = [i for i, _ in self.slots]
        for i in fed:  # The copies are donated from here on, so one state is all that this adds.
            self.inputs[i] = jnp.copy(self.subject.inputs[i])

        def advance(count: int) -> None:
            for _ in range(count):
                rest = [None if i in fed else array for i, array in enumerate(self.inputs)]
                state = self._compiled({i: self.inputs[i] for i in fed}, rest)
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

    def movement(self) -> float:
        """How far the parameters have come, as a fraction of their norm."""
        old, new = self._parameters_of(self.subject.inputs), self._parameters_of(self.inputs)
        gap = float(optax.tree.norm(optax.tree.sub(new, old)))
        return gap / (float(optax.tree.norm(old)) or 1)

    def _parameters_of(self, inputs: Inputs) -> dict[int, Any]:
        return {i: inputs[i].astype(jnp.float32) for i in self.trained}

    @functools.cached_property
    def _value_and_grad(self) -> Callable[[dict[int, Any], Inputs], Any]:
        read = pruned(self.subject.reader(self.subject.objectives[-1:]), self.subject.inputs)

        def loss(params: dict[int, Any], inputs: Inputs) -> Any:
            given = [params[i].astype(x.dtype) if i in params else x for i, x in enumerate(inputs)]
            return read(given)[0].mean()

        return jax.jit(jax.value_and_grad(loss))

    def lowest_by_descent(self) -> float:
        """The control: what an optimizer of our own makes of the same loss."""
        self.inputs = list(self.subject.inputs)  # Frees the copy of the state.
        # Weights that are all zero may have no gradient, so it starts beside them.
        inputs, lowest = self.subject.inputs, np.inf
        for rate in _CONTROL_RATES:
            params = self._parameters_of(self.subject.awake)
            state = optax.scale_by_adam().init(params)
            for _ in range(self.subject.runs(6, 30)):
                value, gradient = self._value_and_grad(params, inputs)
                params, state = _descend(params, state, gradient, rate)
                lowest = np.fmin(lowest, float(value))
        return float(lowest)

    def first_slopes(self) -> list[float]:
        """For each parameter, the cosine between its gradient and its first update."""
        again = copy.copy(self)
        again.inputs, again.steps, again.losses = list(self.subject.inputs), 0, []
        for _ in again.repeat():
            if again.movement():
                break
        old = self._parameters_of(self.subject.inputs)
        steps = optax.tree.sub(self._parameters_of(again.inputs), old)
        _, gradient = self._value_and_grad(old, self.subject.inputs)
        pairs = ((steps[i].ravel(), gradient[i].ravel()) for i in self.trained)
        return [float(optax.cosine_similarity(*pair, epsilon=1e-30)) for pair in pairs]


@functools.partial(jax.jit, donate_argnums=1)
def _descend(params: Any, state: Any, gradient: Any, rate: float) -> tuple[Any, Any]:
    directions, state = optax.scale_by_adam().update(gradient, state)
    return optax.tree.add_scale(params, -rate, directions), state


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
