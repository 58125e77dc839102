"""Skipping a window: judging it, keeping count, and holding the optimizer back with no branch.

A GPU skips best with a select on each result: all of a leaf's work is then one kernel. A CPU
has a kernel for each result. There the update would read the old moments while the new ones are
written over them, and XLA would copy every moment first. So on a CPU each select comes right behind
the equation that gives the new moment, and the update, unused on a skip, reads the selected value.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxguard._core import markers, versions
from jaxguard._core.body import Body
from jaxguard._ir import primitives
from jaxguard._ir.evaluator import Evaluator, as_written
from jaxguard._ir.graph import Graph, reach
from jaxguard._ir.nodes import Value
from jaxguard._ir.primitives import Kind
from jaxguard.gradients._devices import by_platform, computed_once, disguised
from jaxguard.gradients._guard.alarms import next_alarm
from jaxguard.gradients._guard.plan import Plan
from jaxguard.gradients._guard.settings import Evidence, Settings, is_far_below_trusted
from jaxguard.gradients._leaves import PyTree, checked_scalar
from jaxguard.gradients._norm import Rescaling, Squares
from jaxguard.gradients.state import HistoryState, LeafFault, LossScaleState, Outcome, SpikeState

# 16 times float16's smallest normal number, since the gradients of activations are smaller still.
_FAINT = 2.0**-10


class WindowLedger(NamedTuple):
    """The parts of the state that every closed window changes, applied or not."""

    history: HistoryState
    scaling: LossScaleState | None
    spikes: SpikeState | None


class WindowTotals(NamedTuple):
    """What is known of a window besides its sums, over all devices.

    Attributes:
        is_due: Whether the window closes with this call. If not, the verdict changes nothing.
        divisor: The mean gradient is the sums over this. It is 0 if the window has no weight.
        value: The mean loss, if the caller gave the loss.
        faults: For each leaf, a `LeafFault` that is known without looking at its sum.
    """

    is_due: Any
    divisor: jax.Array
    value: jax.Array | None
    faults: Any


class Verdict(NamedTuple):
    """Whether a window can be applied, and what turns its sums into the clipped mean.

    Attributes:
        is_faint: Whether it is finite, but was taken at a loss scale that is too low for it.
        restarts: Whether the optimizer's last update was not finite, so that its state may not be.
        spikes: The statistics with this window in them.
    """

    is_sound: jax.Array
    is_empty: jax.Array
    is_spike: jax.Array
    is_faint: jax.Array
    restarts: jax.Array
    norm: jax.Array
    leaf_faults: jax.Array
    to_mean: Rescaling
    spikes: SpikeState | None


def judged(
    settings: Settings,
    plan: Plan,
    ledger: WindowLedger,
    totals: WindowTotals,
    squares: Squares,
    entries: int,
) -> Verdict:
    """`squares` are those of the trained leaves' sums, which have this many `entries`."""
    dtype = squares.shrunk.dtype
    is_empty = totals.divisor == 0
    divisor = checked_scalar(jnp.where(is_empty, 1, totals.divisor), "weight", dtype, divisor=True)
    limit = jnp.asarray(jnp.inf, dtype)
    if settings.clip is not None:
        with jax.named_scope(markers.GUARD_OPTIMIZER_SCOPE):
            limit = checked_scalar(settings.clip, "clip", dtype, divisor=True)
    norm = lax.stop_gradient(jnp.where(is_empty, 0, squares.norm(divisor)))
    to_mean = squares.clipping(limit, divisor)

    # An optimizer squares what it is given, and an infinite moment never recovers.
    ranges = [float(jnp.finfo(plan.roles[index].dtype).max) for index in plan.trained]
    largest = min(ranges, default=1.0) ** 0.5
    is_too_large = jnp.minimum(norm, limit) > largest
    leaf_norms = squares.leaf_norms(divisor)
    culprits = is_too_large & (leaf_norms >= jnp.minimum(leaf_norms.max(), largest))
    faults = jnp.where(culprits, LeafFault.TOO_LARGE.value, LeafFault.NONE.value)
    faults = jnp.where(squares.finite_leaves, faults, LeafFault.NOT_FINITE.value)
    faults = _in_slots(faults.astype(jnp.int8), plan.trained, plan.slots)
    faults = jnp.where(faults == LeafFault.NONE.value, totals.faults, faults)
    faults = jnp.where(is_empty, LeafFault.NONE.value, faults).astype(jnp.int8)

    is_finite = ~is_empty & ~faults.any() & jnp.isfinite(to_mean.second) & jnp.isfinite(divisor)
    if totals.value is not None:
        is_finite &= jnp.isfinite(totals.value)
    is_faint = jnp.zeros_like(is_finite)
    if settings.dynamic_scale and ledger.scaling:
        is_faint = is_finite & _may_have_underflowed(ledger.scaling, norm, entries)
        is_finite &= ~is_faint
    is_spike, spikes = jnp.zeros_like(is_finite), ledger.spikes
    if settings.spikes and spikes:
        is_spike, measured = settings.spikes.judge(spikes, norm, _loss(ledger, totals))
        is_spike, spikes = is_spike & is_finite, _chosen(is_finite, measured, spikes)

    restarts = (ledger.history.leaf_faults == LeafFault.UPDATE_NOT_FINITE.value).any()
    is_sound, restarts = map(computed_once, (totals.is_due & is_finite & ~is_spike, restarts))
    return Verdict(is_sound, is_empty, is_spike, is_faint, restarts, norm, faults, to_mean, spikes)


def _may_have_underflowed(scaling: LossScaleState, norm: jax.Array, entries: int) -> jax.Array:
    """Whether bad data has driven the scale down to where float16 loses a typical entry."""
    typical: jax.Array = norm * scaling.loss_scale.astype(norm.dtype) / max(entries, 1) ** 0.5
    return is_far_below_trusted(scaling) & (typical < _FAINT)


def recorded(
    settings: Settings,
    plan: Plan,
    ledger: WindowLedger,
    totals: WindowTotals,
    verdict: Verdict,
    withheld: jax.Array,
) -> WindowLedger:
    """The ledger after this call. `withheld` has an entry for each leaf that moves."""

    def counted(count: jax.Array, happened: jax.Array) -> jax.Array:
        return jnp.where(happened, optax.safe_increment(count), count)

    withheld = verdict.is_sound & _in_slots(withheld, plan.moving, plan.slots)
    is_applied = verdict.is_sound & ~withheld.any()
    is_nonfinite = ~is_applied & ~verdict.is_empty & ~verdict.is_spike
    outcome = jnp.where(is_applied, Outcome.UPDATED.value, Outcome.SKIPPED.value)
    before = ledger.history
    history = before._replace(
        last_outcome=outcome.astype(jnp.int32),
        applied_steps=counted(before.applied_steps, is_applied),
        skipped_nonfinite=counted(before.skipped_nonfinite, is_nonfinite),
        skipped_empty=counted(before.skipped_empty, verdict.is_empty),
        consecutive_skips=jnp.where(is_applied, 0, optax.safe_increment(before.consecutive_skips)),
        last_grad_norm=verdict.norm.astype(before.last_grad_norm.dtype),
        leaf_faults=jnp.where(withheld, LeafFault.UPDATE_NOT_FINITE.value, verdict.leaf_faults),
        last_loss=_loss(ledger, totals),
    )
    scaling = ledger.scaling and _next_scaling(settings, ledger, totals, verdict)
    closed = _chosen(totals.is_due, WindowLedger(history, scaling, verdict.spikes), ledger)
    return with_alarm(settings, plan, closed, verdict.is_spike)


def with_alarm(
    settings: Settings, plan: Plan, ledger: WindowLedger, is_spike: jax.Array
) -> WindowLedger:
    if not settings.warn:
        return ledger
    history = ledger.history
    spikes = (
        ledger.spikes.skipped_spikes if ledger.spikes else jnp.zeros_like(history.skipped_empty)
    )
    alarm = next_alarm(history, spikes, is_spike, settings.dynamic_scale is not None, plan.paths)
    return ledger._replace(history=history._replace(alarm=alarm))


def _next_scaling(
    settings: Settings, ledger: WindowLedger, totals: WindowTotals, verdict: Verdict
) -> LossScaleState:
    scaling = ledger.scaling
    assert scaling is not None
    with jax.named_scope(markers.GUARD_SCALE_SCOPE):  # By this the checker knows the scale.
        scaling = scaling._replace(loss_scale=scaling.loss_scale + 0)
    if settings.dynamic_scale is None:
        assert settings.fixed_scale is not None
        fixed = checked_scalar(settings.fixed_scale, "loss_scale", jnp.float32, divisor=True)
        return LossScaleState(fixed, scaling.loss_scale, None)
    overflowed = (verdict.leaf_faults == LeafFault.NOT_FINITE.value).any()
    if totals.value is not None:  # The scale has no part in the forward pass.
        overflowed &= jnp.isfinite(totals.value)
    is_finite, in_a_row = verdict.is_sound | verdict.is_faint, ledger.history.consecutive_skips
    evidence = Evidence(is_finite, overflowed, verdict.is_faint, in_a_row)
    return settings.dynamic_scale.adapt(scaling, evidence)


def _loss(ledger: WindowLedger, totals: WindowTotals) -> jax.Array:
    if totals.value is None:
        return jnp.zeros_like(ledger.history.last_loss)
    return lax.stop_gradient(jnp.where(totals.divisor == 0, 0, totals.value))


def _chosen(condition: Any, new: Any, old: Any) -> Any:
    if condition is True:
        return new
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


def _in_slots(entries: jax.Array, positions: Sequence[int], slots: int) -> jax.Array:
    """A vector with an entry for each leaf: `entries` at their positions, and zeros elsewhere."""
    if len(positions) == slots:
        return entries
    sources = np.full(slots, len(entries))
    sources[list(positions)] = range(len(positions))
    return jnp.append(entries, jnp.zeros(1, entries.dtype))[sources]


class Gated(NamedTuple):
    """What the optimizer gave.

    Attributes:
        twins: The updates again, by elementwise operations that XLA does not share with the first.
            A CPU would store an update that two kernels read, and these it computes in passing.
    """

    updates: list[Any]
    twins: list[Any]
    state: PyTree


def gated(
    update: Callable[[], tuple[list[Any], PyTree]], state: PyTree, condition: jax.Array
) -> Gated:
    """`update()`'s updates, and its new state if `condition` holds or else `state`."""
    closed, (shapes, _) = jax.make_jaxpr(update, return_shape=True)()
    body, old_leaves = Body.of(closed), jax.tree.leaves(state)
    first = len(body.jaxpr.outvars) - len(old_leaves)
    state_vars = body.jaxpr.outvars[first:]

    # The select that a platform does not want has a constant condition, and XLA drops it.
    always = jnp.ones_like(condition)
    early, late = by_platform(
        cpu=lambda: (condition, always), accelerator=lambda: (always, condition)
    )
    computed = {var for eqn in body.jaxpr.eqns for var in eqn.outvars}
    selects: dict[Var, _Select] = {}
    new_values = Graph(body).outputs[first:]
    for var, value, old in zip(state_vars, new_values, old_leaves, strict=True):
        if isinstance(var, Var) and var in computed and var not in selects:
            if _is_stored_anyway(value):
                selects[var] = _Select(old, condition, always)
            else:
                selects[var] = _Select(old, early, late)

    gating = _Gating(selects)
    results = gating.run(body, [])
    updates = results[:first]
    twins = list(map(gating.twin, updates))
    new_leaves = []
    for var, new, old in zip(state_vars, results[first:], old_leaves, strict=True):
        select = selects.get(var) if isinstance(var, Var) else None
        pending = select.late if select and select.old is old else condition
        new_leaves.append(jnp.where(pending, new, old))

    treedef = jax.tree.structure(shapes)
    return Gated(
        jax.tree.unflatten(treedef, updates),
        jax.tree.unflatten(treedef, twins),
        jax.tree.unflatten(jax.tree.structure(state), new_leaves),
    )


class _Select(NamedTuple):
    """What a new leaf of the state falls back on, and its conditions before and after its use."""

    old: jax.Array
    early: jax.Array
    late: jax.Array


def _is_stored_anyway(moment: Value) -> bool:
    """Whether a reduction or a matmul reads it, as Muon's does. No one kernel does all that."""

    def later(value: Value) -> list[Value]:
        is_fused = value.operation.kind in (Kind.ELEMENTWISE, Kind.LAYOUT, Kind.IDENTITY)
        return value.users if is_fused or value is moment else []

    kinds = (value.operation.kind for value in reach([moment], later) if value is not moment)
    return bool(moment.shape) and not {Kind.REDUCTION, Kind.CONTRACTION}.isdisjoint(kinds)


class _Gating(Evaluator[Any]):
    """Selects each new leaf of the state as soon as it is computed."""

    def __init__(self, selects: dict[Var, _Select]) -> None:
        self._selects = selects
        # By the identity of an array that is computed entry by entry: it, and how.
        self._recipes: dict[int, tuple[Any, JaxprEqn, list[Any]]] = {}
        self._twins: dict[int, Any] = {}

    def equation(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name = versions.primitive_name(eqn)
        if name == "jit":
            with as_written(eqn):
                results = list(super().equation(eqn, operands))
        else:
            results = list(self.primitive(eqn, operands))
        if name in primitives.ELEMENTWISE and len(results) == 1:
            self._recipes[id(results[0])] = results[0], eqn, operands
        for index, var in enumerate(eqn.outvars):
            if select := self._selects.get(var):
                results[index] = jnp.where(select.early, results[index], select.old)
        return results

    def twin(self, x: Any) -> Any:
        """`x` again, computed anew from the nearest arrays that have to be stored anyway."""
        if not jnp.ndim(x):
            return x
        if id(x) not in self._recipes:
            return disguised(x)
        if id(x) not in self._twins:
            _, eqn, operands = self._recipes[id(x)]
            (self._twins[id(x)],) = self.primitive(eqn, list(map(self.twin, operands)))
        return self._twins[id(x)]
