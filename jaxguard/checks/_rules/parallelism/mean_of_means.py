"""Masked means are averaged with equal weight, over devices or over microbatches.

Each part divides by its own count of real tokens, so a token among much padding weighs more than
one in a full part. The update then depends on how the batch was cut, and is not the batch's. The
parts may be devices, the turns of a scan or of a Python loop, a `vmap` over microbatches, or the
calls that `optax.MultiSteps`, `jg.guard` or an accumulator of your own add up. In a training step,
a mean of means that is only reported gets a note.

Left alone: sums over the global count; means that are weighed by their counts; a mean for each
sequence or image; masks that are constant or only random; and one optimizer step for each part.

Bad:

```python
def loss(w, x, mask):
    return jnp.sum((x @ w) ** 2 * mask) / mask.sum()

def step(w, x, mask):
    return w - 0.1 * jax.lax.pmean(jax.grad(loss)(w, x, mask), "data")

report = jg.check(jax.pmap(step, "data"), jnp.ones((2, 4)), jnp.ones((2, 8, 4)), jnp.ones((2, 8)))
```

Good:

```python
def loss(w, x, mask):
    return jnp.sum((x @ w) ** 2 * mask) / jax.lax.pmean(mask.sum(), "data")

def step(w, x, mask):
    return w - 0.1 * jax.lax.pmean(jax.grad(loss)(w, x, mask), "data")

report = jg.check(jax.pmap(step, "data"), jnp.ones((2, 4)), jnp.ones((2, 8, 4)), jnp.ones((2, 8)))
```
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxguard._core import versions
from jaxguard._core.files import is_plumbing_file
from jaxguard._core.findings import Severity
from jaxguard._ir import means
from jaxguard._ir.counters import literal
from jaxguard._ir.means import MaskedMean
from jaxguard._ir.nodes import Phase, Scope, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.data.devices import DeviceMap, device_maps
from jaxguard.checks._analyses.data.extents import Extent
from jaxguard.checks._analyses.source.expressions import Span, span_of
from jaxguard.checks._analyses.source.places import place
from jaxguard.checks._analyses.steps import parameters
from jaxguard.checks._analyses.steps.lineage import Slot
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_ADDING = ops.SUMS | ops.JOINS | ops.SHARD_SUMS | {"reduce_sum", "reduce_scatter"}
_LINEAR = _ADDING | ops.COPIES | ops.PICKS | {"neg", "scatter", "scatter-add"}
_LINEAR |= {"dynamic_update_slice"}


class _Parts(NamedTuple):
    """What is averaged, the value in which that happens, and how to mend it."""

    name: str
    meeting: Value
    remedy: str


_OVER_MICROBATCHES = "divide each sum by the whole batch's count, or use `jg.microbatched`"
_OVER_CALLS = "weigh each by its count, as `jg.guard(..., every=k).step(loss_fn, ...)` does"


@rule(RuleKind.MEAN_OF_MEANS)
def find(program: Program) -> Iterator[Suspicion]:
    divisions = [x for x in program.graph.values("div") if x.inputs[1].op != "constant"]
    divisions = [x for x in divisions if means.count_of(x.inputs[1])]
    if not divisions:
        return
    by_call = collections.defaultdict(list)
    for division in divisions:
        if division.is_backward:
            continue
        if found := _mean_gradient(division) or means.masked_mean(division):
            by_call[_calls(division)].append(found)
    step = _SharedFacts(program, divisions)
    for first, *others in by_call.values():
        yield from _Averaging(step, first, others).findings()


def _mean_gradient(division: Value) -> MaskedMean | None:
    """The gradient of a masked sum, which is divided by the count only afterwards."""
    if division.phase is not Phase.PLAIN or not division.shape:
        return None
    sources = search.upstream(division.inputs[0], ops.COPIES | ops.SHARD_SUMS)
    count = means.count_of(division.inputs[1])
    if count and any(value.is_backward for value in sources):
        return MaskedMean(division, division, count)
    return None


def _calls(value: Value) -> tuple[Span, ...]:
    """The expressions that led to `value`. They are the same in each turn of a Python loop."""
    equations = filter(None, (*value.scope.enclosing, value.eqn))
    frames = (frame for eqn in equations for frame in versions.equation_frames(eqn))
    return tuple(span_of(frame) for frame in frames if not is_plumbing_file(frame[0].co_filename))


class _SharedFacts:
    """What all masked means of a program have in common."""

    def __init__(self, program: Program, divisions: list[Value]) -> None:
        self.program, self.divisions = program, divisions
        self.devices = device_maps(program)
        self._state = {slot.old for slot in program.state}
        self._equal_weights: dict[Value, bool] = {}

    def is_equal_weight(self, factor: Value) -> bool:
        """Whether it follows from constants and state alone, and so from no part's count."""
        if factor not in self._equal_weights:
            sources = search.reach([factor], lambda value: value.inputs)
            self._equal_weights[factor] = not any(map(self._is_data, sources))
        return self._equal_weights[factor]

    def _is_data(self, value: Value) -> bool:
        return value.is_backward or (value.op == "input" and value not in self._state)

    def terms(self, value: Value) -> Iterator[Value]:
        """The users that are `value` times an equal weight, perhaps with something added."""
        for user in value.users:
            if user.is_backward and value.is_backward and user.op not in ("mul", "div"):
                yield user  # A backward pass is linear.
            elif user.op in ("mul", "div"):
                if self._scales(user, value):
                    yield user
            elif user.op in ops.CHOICES:
                if value is not user.inputs[0]:
                    yield user
            elif user.op in _LINEAR and ops.is_float(user.dtype) and not _is_step(user, value):
                yield user

    def _scales(self, product: Value, value: Value) -> bool:
        if product.op == "div" and value is product.inputs[1]:
            return False
        return product.is_backward or self.is_equal_weight(ops.other_operand(product, value))

    @functools.cached_property
    def windows(self) -> list[Slot]:
        """The leaves of the state that sum something up over calls, until it is applied."""
        sums = [slot for slot in self.program.state if _is_sum(slot)]
        if not sums or any(map(self._is_by_one, self.program.graph.values("rem"))):
            return []  # `MultiSteps` with a window of one.
        if any(map(parameters.is_parameter, self.program.state)):
            return list(filter(_is_cleared, sums))
        return sums

    def _is_by_one(self, remainder: Value) -> bool:
        low, high, _ = self.program.ranges[remainder.inputs[1]]
        return low == high == 1


def _is_step(total: Value, term: Value) -> bool:
    """Whether `term` moves a parameter. Averaging models, as local SGD does, is another matter."""
    if total.op not in ops.SUMS or not total.shape or total.phase is not Phase.PLAIN:
        return False
    return any(parameters.readers(ops.other_operand(total, term)))


def _is_sum(slot: Slot) -> bool:
    """Whether something is added to it, it does not decay, and no loss reads it."""
    if slot.lineage is None or not ops.is_float(slot.old.dtype):
        return False
    for step, earlier in itertools.pairwise(slot.lineage.steps):
        if step.op == "mul" and literal(ops.other_operand(step, earlier)) not in (None, 1):
            return False
    return any(slot.lineage.additions()) and not any(parameters.readers(slot.old))


def _is_cleared(slot: Slot) -> bool:
    """Whether a condition sets it to zero."""
    assert slot.lineage is not None
    for step, earlier in itertools.pairwise(slot.lineage.steps):
        if step.op in ops.CHOICES and any(literal(case) == 0 for case in step.inputs[1:]):
            return True
        if step.op == "mul":
            factor = search.chain(ops.other_operand(step, earlier))
            if any(each.dtype == bool for each in factor):
                return True
    return False


class _Averaging:
    """Follows one masked mean, and its gradient, to where they meet those of other parts.

    Args:
        repeats: The other means that the same calls made, in a Python loop.
    """

    def __init__(
        self, step: _SharedFacts, found: MaskedMean, repeats: Sequence[MaskedMean]
    ) -> None:
        self._step, self._found, self._extent = step, found, Extent(found)
        self._repeat = next((x for x in repeats if x.count.mask is not found.count.mask), None)
        self._mesh = list(filter(self._extent.differs_along, step.devices))
        self._loops = list(filter(self._extent.differs_in, found.division.scope.loops))

    def findings(self) -> Iterator[Suspicion]:
        if self._is_of_one_example():
            return
        loss = self._loss_terms(self._found)
        parts = self._parts(loss, self._loss_terms)
        # A metric may be averaged inside the loss function too.
        is_inside = parts is not None and parts.meeting.is_forward
        in_gradient = is_inside and bool(self._cotangents(self._found))
        if not in_gradient and (gradient := self._gradient_parts(loss)):
            parts, in_gradient = gradient, True
        if parts is None or not (in_gradient or parts.meeting.is_live):
            return
        # The means of single sequences have been averaged by then, with equal weight by design.
        left = [loop for loop in self._loops if loop not in parts.meeting.scope.loops]
        if left and not self._extent.is_microbatch:
            return
        is_only_reported = not in_gradient and self._step.program.differentiates
        notes = ["where the counts differ, the entries of a sparse part weigh more"]
        if (meeting := parts.meeting.source) and meeting != self._found.division.source:
            notes.append(f"they are averaged at {meeting}")
        yield Suspicion(
            kind=RuleKind.MEAN_OF_MEANS,
            severity=Severity.NOTE if is_only_reported else Severity.WARNING,
            message=f"this divides by each part's own count, and the {parts.name} weigh the same",
            path=self._step.program.path(min(self._found.count.data, key=_order)),
            notes=tuple(notes),
            help=parts.remedy,
            **place(self._found.division),
        )

    def _is_of_one_example(self) -> bool:
        """Whether a `vmap`, an axis or a Python loop gives each sequence a mean of its own."""
        extent = self._extent
        if extent.is_stacked and not extent.is_mapped_microbatch:
            return True
        return self._repeat is not None and not extent.is_microbatch and not extent.is_sliced

    def _loss_terms(self, found: MaskedMean) -> list[Value]:
        """The mean, and the sums of it. It is no loss once it is spread over entries again."""

        def later(value: Value) -> Iterator[Value]:
            for user in self._step.terms(value):
                grows = ops.size(user.shape) > ops.size(value.shape)
                is_stack = user.op in ops.JOINS or user.op in ("scan_out", "unshard")
                if not user.is_backward and (is_stack or not grows):
                    yield user

        return list(search.reach([found.mean], later))

    def _gradient_parts(self, loss: list[Value]) -> _Parts | None:
        found = self._found
        # Most steps have no parts, and following a gradient takes the whole backward pass.
        has_parts = self._mesh or self._loops or self._repeat or self._extent.is_stacked
        if not (has_parts or self._step.windows):
            return None
        if not any(map(_ends_the_loss, loss)) and not _mean_gradient(found.division):
            return None
        gradient = self._gradient_terms(found)
        parts = self._parts(gradient, self._gradient_terms)
        if parts is not None:
            return parts if parts.meeting.is_live else None
        reached = set(gradient)
        for slot in self._step.windows:
            if meeting := _addition_of(slot, reached):
                return _Parts("microbatches of a window", meeting, _OVER_CALLS)
        return None

    def _gradient_terms(self, found: MaskedMean) -> list[Value]:
        """The gradient of the mean, and the sums of it."""
        starts = self._cotangents(found) if found.mean.is_forward else [found.mean]
        return list(search.reach(starts, self._step.terms))

    def _cotangents(self, found: MaskedMean) -> list[Value]:
        """Where the backward pass divides by the count, unless the loss was weighed before."""
        # Where the weights are divided first, the cotangent is multiplied by them.
        weights = search.downstream(found.division, ops.COPIES)
        starts = [x for each in weights for x in each.users if x.op == "mul" and x.is_backward]
        divided = [x for x in self._step.divisions if x.is_backward]
        own = [x for x in divided if _count_behind(x) is found.count.value]
        # Remat counts again, and what it repeats has the same traceback.
        starts += own or [x for x in divided if _is_repeat(x, found.division)]
        return [x for x in starts if all(map(self._step.is_equal_weight, _seeds(x)))]

    def _parts(
        self, terms: list[Value], terms_of: Callable[[MaskedMean], list[Value]]
    ) -> _Parts | None:
        """Where `terms` are added to those of other devices or microbatches."""
        for total in (value for value in terms if value.op in _ADDING):
            if devices := self._devices_summed_by(total):
                remedy = f"divide by `jax.lax.pmean(count, {devices.axis!r})` instead"
                return _Parts("devices", total, remedy)
            if self._sums_microbatches(total):
                return _Parts("microbatches", total, _OVER_MICROBATCHES)
        reached = set(terms)
        meeting = self._accumulation(reached)
        if meeting is None and self._repeat:
            shared = next((value for value in terms_of(self._repeat) if value in reached), None)
            meeting = shared if shared and self._adds_microbatches(shared, self._repeat) else None
        return _Parts("microbatches", meeting, _OVER_MICROBATCHES) if meeting else None

    def _devices_summed_by(self, total: Value) -> DeviceMap | None:
        """That is by a collective, or by a sum over what the devices have returned."""
        is_sum = total.op == "reduce_sum" and not total.is_backward
        returned = list(search.upstream(total.inputs[0], ops.COPIES)) if is_sum else []
        for devices in self._mesh:
            if devices.communicates(total):
                return devices
            if any(devices.exits.get(value) is not None for value in returned):
                return devices
        return None

    def _sums_microbatches(self, total: Value) -> bool:
        """Whether it sums over the axis along which a scan or a `vmap` has stacked them."""
        if total.op != "reduce_sum" or total.is_backward or 0 not in total.params["axes"]:
            return False
        (stack,) = total.inputs
        for value in search.upstream(stack, ops.ENTRYWISE):
            loop = value.params["loop"] if value.op == "scan_out" else None
            if loop and self._extent.differs_in(loop) and self._extent.is_microbatch:
                return not _trains(self._step.program, loop)
        count = self._found.count.value
        if not self._extent.is_stacked or count.shape[0] != stack.shape[0]:
            return False
        # A `vmap` over images looks the same, but nobody averages their gradients one by one.
        of_gradients = count.is_forward and not total.is_forward and bool(total.shape)
        return of_gradients or self._extent.is_cut_from_rows or self._extent.holds_sequences

    def _accumulation(self, terms: set[Value]) -> Value | None:
        """The addition by which a loop over microbatches sums up one of `terms`."""
        for slot in self._step.program.carries if self._loops else ():
            if slot.old.scope in self._loops and _is_sum(slot):
                meeting = _addition_of(slot, terms)
                if meeting and self._extent.is_microbatch:
                    return meeting
        return None

    def _adds_microbatches(self, meeting: Value, repeat: MaskedMean) -> bool:
        first, second = self._found.count, repeat.count
        if first.mask.shape != second.mask.shape or meeting.op not in _ADDING:
            return False
        if first.data == second.data:
            return self._extent.is_sliced
        # A loop over tasks adds up their losses. One over a list of batches adds their gradients.
        return meeting.phase is Phase.PLAIN and bool(meeting.shape)


def _ends_the_loss(value: Value) -> bool:
    """Whether it is the scalar that is differentiated, or one for each member of a `vmap`."""
    if not value.is_forward or (value.shape and not value.is_mapped):
        return False
    return not any(user.is_forward for user in value.users)


def _seeds(product: Value) -> Iterable[Value]:
    """What the backward pass has made the cotangent of, which a count then divides."""
    cotangent = product.inputs[0] if product.op == "div" else max(product.inputs, key=_order)
    steps = search.reach([cotangent], lambda value: value.inputs if value.is_backward else ())
    return [value for value in steps if not value.is_backward]


def _order(value: Value) -> int:
    return value.order


def _count_behind(division: Value) -> Value | None:
    count = means.count_of(division.inputs[1])
    return count.value if count else None


def _is_repeat(backward: Value, forward: Value) -> bool:
    assert backward.eqn and forward.eqn
    return versions.share_a_traceback(backward.eqn, forward.eqn)


def _addition_of(slot: Slot, terms: set[Value]) -> Value | None:
    """The sum in which the slot takes in one of `terms`."""
    assert slot.lineage is not None
    return next((total for total, term in slot.lineage.additions() if term in terms), None)


def _trains(program: Program, loop: Scope) -> bool:
    """Whether each turn is an optimizer step, so that its losses are those of different models."""
    return any(slot.old.scope is loop and parameters.is_parameter(slot) for slot in program.carries)
