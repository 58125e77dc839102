"""Masked means are averaged with equal weight, over devices or over microbatches.

Each part of the batch divides by its own count of real tokens, so a token among much padding weighs
more than one in a full part. The update then depends on how the batch was cut, and differs from
that of the whole batch.

The parts may be devices, the iterations of a scan or of a Python loop, a `vmap` over microbatches,
or the calls that `optax.MultiSteps`, `jg.guard` or an accumulator of your own adds up. If a
training step only reports the mean of means, and does not train on it, the finding is a note.

Left alone:

- Sums that are divided by the global count, and means that are weighed by their counts.
- A mean for each sequence or image.
- Masks that are constant or only random.
- One optimizer step for each part.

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
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxguard._core import versions
from jaxguard._core.files import is_plumbing_file
from jaxguard._core.findings import Severity
from jaxguard._ir import means
from jaxguard._ir.means import MaskedMean
from jaxguard._ir.nodes import Phase, Scope, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.data.devices import DeviceMap, device_maps
from jaxguard.checks._analyses.data.extents import Extent
from jaxguard.checks._analyses.data.terms import ADDING, EqualTerms
from jaxguard.checks._analyses.source.expressions import Span, span_of
from jaxguard.checks._analyses.source.places import place
from jaxguard.checks._analyses.steps import accumulators, parameters
from jaxguard.checks._analyses.steps.lineage import Slot
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule


class _Parts(NamedTuple):
    """What the parts are called, the sum in which their means meet, and how to mend that."""

    name: str
    meeting: Value
    remedy: str


_OVER_MICROBATCHES = "divide each sum by the whole batch's count, or use `jg.microbatched`"
_OVER_CALLS = "weigh each by its count, as `jg.guard(..., every=k).step(loss_fn, ...)` does"


@rule(RuleKind.MEAN_OF_MEANS)
def find(program: Program) -> Iterator[Suspicion]:
    divisions = list(filter(_divides_by_a_count, program.graph.values("div")))
    if not divisions:
        return
    by_call = collections.defaultdict(list)
    for division in divisions:
        if division.is_backward:
            continue
        if found := _mean_gradient(division) or means.masked_mean(division):
            by_call[_calls(division)].append(found)
    shared = _SharedFacts(program, divisions)
    for first, *repeats in by_call.values():
        yield from _Averaging(shared, first, repeats).findings()


def _divides_by_a_count(division: Value) -> bool:
    divisor = division.inputs[1]
    if divisor.op == "constant":
        return False
    return means.count_of(divisor) is not None


def _mean_gradient(division: Value) -> MaskedMean | None:
    """The mean that `division` takes of a gradient, as in `grad(masked_sum)(w) / mask.sum()`."""
    if division.phase is not Phase.PLAIN or not division.shape:
        return None
    sources = search.upstream(division.inputs[0], ops.COPIES | ops.SHARD_SUMS)
    count = means.count_of(division.inputs[1])
    if count and any(value.is_backward for value in sources):
        return MaskedMean(division, division, count)
    return None


def _calls(value: Value) -> tuple[Span, ...]:
    """The expressions that led to `value`. They are the same in each turn of a Python loop."""
    spans = []
    for eqn in filter(None, (*value.scope.enclosing, value.eqn)):
        for code, offset in versions.equation_frames(eqn):
            if not is_plumbing_file(code.co_filename):
                spans.append(span_of((code, offset)))
    return tuple(spans)


class _SharedFacts:
    """What all masked means of a program have in common."""

    def __init__(self, program: Program, divisions: list[Value]) -> None:
        self.program = program
        self.devices = device_maps(program)
        self.terms = EqualTerms(program, divisions)

    @functools.cached_property
    def windows(self) -> list[Slot]:
        return accumulators.over_calls(self.program)


class _Averaging:
    """Follows one masked mean, and its gradient, to where they meet those of other parts.

    Args:
        repeats: The other means that the same calls made, in a Python loop.
    """

    def __init__(
        self, shared: _SharedFacts, found: MaskedMean, repeats: Sequence[MaskedMean]
    ) -> None:
        self._shared, self._program, self._terms = shared, shared.program, shared.terms
        self._found, self._extent = found, Extent(found)
        # The mask can change in a Python loop, along axes of devices, and in traced loops.
        self._repeat = next((x for x in repeats if x.count.mask is not found.count.mask), None)
        self._mesh = list(filter(self._extent.differs_along, shared.devices))
        self._loops = list(filter(self._extent.differs_in, found.division.scope.loops))

    def findings(self) -> Iterator[Suspicion]:
        if self._is_of_one_example():
            return
        loss = self._terms.of_loss(self._found)
        parts = self._parts(loss, self._terms.of_loss)
        if parts and self._is_differentiated(parts):
            is_trained_on = True
        elif gradient_parts := self._gradient_parts(loss):
            parts, is_trained_on = gradient_parts, True
        elif parts and parts.meeting.is_live:
            is_trained_on = False
        else:
            return
        if not self._averages_sequences_first(parts):
            yield self._finding(parts, is_trained_on)

    def _finding(self, parts: _Parts, is_trained_on: bool) -> Suspicion:
        is_only_reported = not is_trained_on and self._program.differentiates
        notes = ["where the counts differ, the entries of a sparse part weigh more"]
        meeting = parts.meeting.source
        if meeting and meeting != self._found.division.source:
            notes.append(f"they are averaged at {meeting}")
        mask = min(self._found.count.data, key=lambda value: value.order)
        return Suspicion(
            kind=RuleKind.MEAN_OF_MEANS,
            severity=Severity.NOTE if is_only_reported else Severity.WARNING,
            message=f"this divides by each part's own count, and the {parts.name} weigh the same",
            path=self._program.path(mask),
            notes=tuple(notes),
            help=parts.remedy,
            **place(self._found.division),
        )

    def _is_of_one_example(self) -> bool:
        """Whether each sequence or image has its own mean, and so weighs the same by design."""
        extent = self._extent
        if extent.is_stacked and not extent.is_mapped_microbatch:
            return True  # As in `(errors * mask).sum(1) / mask.sum(1)`.
        if self._repeat is None:
            return False
        # As in `sum(mean(x[i], mask[i]) for i in range(rows))`.
        return not extent.is_microbatch and not extent.is_sliced

    def _averages_sequences_first(self, parts: _Parts) -> bool:
        """Whether a loop over single sequences has ended before the parts meet."""
        has_left_a_loop = not set(self._loops).issubset(parts.meeting.scope.loops)
        return has_left_a_loop and not self._extent.is_microbatch

    def _is_differentiated(self, parts: _Parts) -> bool:
        # A metric may be averaged inside the loss function too, but it gets no cotangent.
        return parts.meeting.is_forward and bool(self._terms.cotangents(self._found))

    def _gradient_parts(self, loss: list[Value]) -> _Parts | None:
        """Where the mean's gradient is added to those of other parts."""
        # Most steps have no parts, and following a gradient takes the whole backward pass.
        if not self._may_have_parts():
            return None
        if not any(map(_ends_the_loss, loss)) and not _mean_gradient(self._found.division):
            return None  # The mean has no gradient of its own.
        gradient = self._terms.of_gradient(self._found)
        if parts := self._parts(gradient, self._terms.of_gradient):
            return parts if parts.meeting.is_live else None
        reached = set(gradient)
        for window in self._shared.windows:
            if meeting := accumulators.addition_of(window, reached):
                return _Parts("microbatches of a window", meeting, _OVER_CALLS)
        return None

    def _may_have_parts(self) -> bool:
        if self._mesh or self._loops or self._repeat:
            return True
        return self._extent.is_stacked or bool(self._shared.windows)

    def _parts(
        self, terms: list[Value], terms_of: Callable[[MaskedMean], list[Value]]
    ) -> _Parts | None:
        """Where `terms`, which `terms_of` gave, are added to those of other parts."""
        for total in terms:
            if total.op not in ADDING:
                continue
            if devices := self._devices_summed_by(total):
                remedy = f"divide by `jax.lax.pmean(count, {devices.axis!r})` instead"
                return _Parts("devices", total, remedy)
            if self._sums_microbatches(total):
                return _Parts("microbatches", total, _OVER_MICROBATCHES)
        reached = set(terms)
        if meeting := self._sum_in_a_carry(reached) or self._sum_in_python(reached, terms_of):
            return _Parts("microbatches", meeting, _OVER_MICROBATCHES)
        return None

    def _devices_summed_by(self, total: Value) -> DeviceMap | None:
        """The devices that `total` sums over, as a collective or as a sum of their results."""
        summed: list[Value] = []
        if total.op == "reduce_sum" and not total.is_backward:
            summed += search.upstream(total.inputs[0], ops.COPIES)
        for devices in self._mesh:
            if devices.communicates(total):
                return devices
            if any(devices.exits.get(value) is not None for value in summed):
                return devices
        return None

    def _sums_microbatches(self, total: Value) -> bool:
        """Whether `total` sums over the axis along which a scan or a `vmap` has stacked them."""
        if total.op != "reduce_sum" or total.is_backward or 0 not in total.params["axes"]:
            return False
        (stack,) = total.inputs
        extent = self._extent
        for value in search.upstream(stack, ops.ENTRYWISE):
            if value.op != "scan_out":
                continue
            loop = value.params["loop"]
            if extent.differs_in(loop) and extent.is_microbatch:
                return not _trains(self._program, loop)

        count = self._found.count.value
        if not extent.is_stacked or count.shape[0] != stack.shape[0]:
            return False
        # A `vmap` over images looks the same, but nobody averages their gradients one by one.
        if count.is_forward and not total.is_forward and total.shape:
            return True  # As in `vmap(grad(loss))(microbatches).mean(0)`.
        return extent.is_cut_from_rows or extent.holds_sequences

    def _sum_in_a_carry(self, terms: set[Value]) -> Value | None:
        """The addition by which a traced loop over microbatches sums up one of `terms`."""
        if not self._loops:
            return None
        for slot in self._program.carries:
            if slot.old.scope not in self._loops or not accumulators.is_accumulator(slot):
                continue
            meeting = accumulators.addition_of(slot, terms)
            if meeting and self._extent.is_microbatch:
                return meeting
        return None

    def _sum_in_python(
        self, terms: set[Value], terms_of: Callable[[MaskedMean], list[Value]]
    ) -> Value | None:
        """The addition by which a Python loop over microbatches sums up one of `terms`."""
        if self._repeat is None:
            return None
        meeting = next((value for value in terms_of(self._repeat) if value in terms), None)
        if meeting is None or meeting.op not in ADDING:
            return None
        first, second = self._found.count, self._repeat.count
        if first.mask.shape != second.mask.shape:
            return None
        if first.data == second.data:
            # `mask[:4]` and `mask[4:]` are microbatches. `mask[:, k : k + 3]` are horizons.
            are_microbatches = self._extent.is_sliced
        else:
            # A loop over tasks adds up their losses. One over batches adds up their gradients.
            are_microbatches = meeting.phase is Phase.PLAIN and bool(meeting.shape)
        return meeting if are_microbatches else None


def _ends_the_loss(value: Value) -> bool:
    """Whether `value` is the scalar that is differentiated, or one for each row of a `vmap`."""
    if not value.is_forward:
        return False
    if value.shape and not value.is_mapped:
        return False
    return not any(user.is_forward for user in value.users)


def _trains(program: Program, loop: Scope) -> bool:
    """Whether each turn is an optimizer step, so that its losses are those of different models."""
    return any(slot.old.scope is loop and parameters.is_parameter(slot) for slot in program.carries)
