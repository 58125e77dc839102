"""One call of `guard`, on validated leaves: add the microbatch, and close a window that is due."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxguard._core import markers
from jaxguard.gradients._accumulation import Addition, divisor_of, screened_weight
from jaxguard.gradients._devices import (
    are_bound,
    branch,
    by_platform,
    compiled_when_eager,
    known_size,
    made_varying,
    varying_axes,
)
from jaxguard.gradients._guard.optimizer import (
    Frame,
    Optimized,
    Optimizer,
    none_withheld,
    updates_of,
    withheld_leaves,
)
from jaxguard.gradients._guard.settings import Settings
from jaxguard.gradients._guard.skipping import (
    Verdict,
    WindowLedger,
    WindowTotals,
    judged,
    recorded,
    with_alarm,
)
from jaxguard.gradients._leaves import real_dtype
from jaxguard.gradients._norm import Squares, accelerator_squares, leaf_squares, stored_cpu_squares
from jaxguard.gradients.state import GuardState, HistoryState, LeafFault, Outcome, WindowState


class Microbatch(NamedTuple):
    """The lists have an entry for each float leaf.

    Attributes:
        gradients: `None` where there is none, or the leaf is not trained.
        present: Whether the caller gave one, trained or not.
    """

    gradients: Sequence[jax.Array | None]
    present: Any
    weight: Any
    value: Any


class Weighed(NamedTuple):
    """A microbatch's weight on this device and on all, and the history that has counted it.

    Attributes:
        is_given: If not, it is 1 on each device.
        unit: The `window_unit` after it, if it changes that.
    """

    own: jax.Array
    total: jax.Array
    history: HistoryState
    is_given: bool
    unit: jax.Array | None = None


def weighed(
    settings: Settings, history: HistoryState, weight: Any, window: WindowState | None = None
) -> Weighed:
    own, invalid = screened_weight(1 if weight is None else weight, history.last_grad_norm.dtype)
    own, invalid = made_varying((own, invalid.astype(jnp.int32)), settings.axis_names)
    total, invalid = lax.psum((own, invalid), settings.axis_names)
    history = without_outcome(history)._replace(invalid_weights=history.invalid_weights + invalid)
    if weight is None or settings.weighted or window is None:
        return Weighed(own, total, history, weight is not None)

    # This is a masked mean's own count. Other microbatches of the window may have none and weigh
    # 1, so counts are measured against the last that opened a window.
    has_unit = (window.window_microbatches > 0) & (window.window_unit > 0)
    unit = jnp.where(has_unit, window.window_unit, total / lax.axis_size(settings.axis_names))
    divisor = jnp.where(unit > 0, unit, 1)
    # A total that rounds to just under 1 would change the scale of the sums.
    total = jnp.where(has_unit, total / divisor, jnp.round(total / divisor))
    return Weighed(own / divisor, total, history, True, unit)


def without_outcome(history: HistoryState) -> HistoryState:
    outcome = jnp.full_like(history.last_outcome, Outcome.ACCUMULATED.value)
    return history._replace(last_outcome=outcome)


def next_addition(window: WindowState, weight: Weighed) -> Addition:
    is_open = window.window_microbatches > 0
    if not weight.is_given:
        return Addition(is_open)
    before = jnp.where(is_open, window.window_weight, 0)
    return Addition.weighted(weight.own, before, before + weight.total)._replace(is_open=is_open)


def extended(
    frame: Frame,
    window: WindowState,
    weight: Weighed,
    sums: Sequence[Any],
    present: Any,
    value: Any,
) -> WindowState:
    """The window with one more microbatch, which `sums` hold already."""
    settings, is_open = frame.settings, window.window_microbatches > 0
    addition = next_addition(window, weight)
    total_value = addition.earlier(window.window_value)
    if value is not None:
        total_value += _over_devices(settings, addition.term(value, total_value.dtype))
    with jax.named_scope(markers.GUARD_WINDOW_SCOPE):
        microbatches = window.window_microbatches + 1
    return WindowState(
        window_sums=frame.plan.tree(sums, hole=optax.MaskedNode()),
        window_microbatches=microbatches,
        window_weight=jnp.where(is_open, window.window_weight, 0) + weight.total,
        window_value=total_value,
        window_leaves=(is_open & window.window_leaves) | present,
        window_origin=jnp.where(is_open, window.window_origin, _origin(settings)),
        window_unit=window.window_unit if weight.unit is None else weight.unit,
    )


def flags(values: Sequence[bool]) -> np.ndarray[Any, Any]:
    """One flag for each slot of the state's per-leaf vectors, of which there is at least one."""
    return np.array(values or [False])


def stepped(
    frame: Frame, optimizer: Optimizer, state: GuardState, batch: Microbatch, every: Any, flush: Any
) -> tuple[list[Any], GuardState]:
    """The update, or the new value, of each leaf that moves; and the new state."""
    if state.window is not None:
        history, window = _added(
            frame, state.history, state.window, batch._replace(present=flags(batch.present))
        )
        state = state._replace(history=history, window=window)
        closing = Closing(batch.present, batch.value is not None, every, flush)
        return closed_if_due(frame, optimizer, state, closing)

    history, sums, totals = _window_of_one(frame, state.history, batch._replace(present=()))
    ledger = WindowLedger(history, state.scaling, state.spikes)
    before = _before(frame, state, [None] * len(sums))
    ledger, after, is_sound = _closed(frame, optimizer, ledger, before, sums, batch.present, totals)
    return _results(frame, state, ledger, after, is_sound)


class Closing(NamedTuple):
    """What a call says about closing the window.

    Attributes:
        present: For each leaf, whether this call had a gradient for it.
        adds_now: Whether the sums come from an elementwise addition in this program, whose kernel
            can take their squares on the way.
    """

    present: Sequence[bool]
    has_value: bool
    every: Any
    flush: Any
    adds_now: bool = True


def closed_if_due(
    frame: Frame, optimizer: Optimizer, state: GuardState, closing: Closing
) -> tuple[list[Any], GuardState]:
    window, plan = state.window, frame.plan
    assert window is not None
    sums = plan.listed(window.window_sums)
    ledger = WindowLedger(state.history, state.scaling, state.spikes)
    counts = window._replace(window_sums=None)
    totals, microbatches = _totals(frame, counts, flags(closing.present), *closing[2:4])
    totals = totals if closing.has_value else totals._replace(value=None)
    # A constant where it is known, so that leaves of one shape share their kernels.
    present = [now or window.window_leaves[index] for index, now in enumerate(closing.present)]

    if frame.settings.axis_names:
        ledger, after, is_sound = _closed_over_devices(
            frame, optimizer, state, ledger, sums, present, totals
        )
    else:
        before = _before(frame, state, sums)
        judge = _judged_with_additions if closing.adds_now else _judged_when_due
        verdict = (_judged_now if frame.is_sharded else judge)(frame, ledger, totals, sums)
        ledger, after = _branched(frame, optimizer, ledger, before, sums, present, totals, verdict)
        is_sound = verdict.is_sound
        if not frame.applies:
            pairs = zip(sums, after.steps, strict=True)
            spent = [None if total is None else step for total, step in pairs]
            window = window._replace(window_sums=plan.tree(spent, hole=optax.MaskedNode()))
    state = state._replace(window=window._replace(window_microbatches=microbatches))
    return _results(frame, state, ledger, after, is_sound)


@compiled_when_eager
def _added(
    frame: Frame, history: HistoryState, window: WindowState, batch: Microbatch
) -> tuple[HistoryState, WindowState]:
    weight = weighed(frame.settings, history, batch.weight, window)
    addition = next_addition(window, weight)
    pairs = zip(frame.plan.listed(window.window_sums), batch.gradients, strict=True)
    sums = [None if total is None else addition.add(total, x) for total, x in pairs]
    return weight.history, extended(frame, window, weight, sums, batch.present, batch.value)


@compiled_when_eager
def _window_of_one(
    frame: Frame, history: HistoryState, batch: Microbatch
) -> tuple[HistoryState, list[Any], WindowTotals]:
    settings, weight = frame.settings, weighed(frame.settings, history, batch.weight)
    if settings.axis_names:
        addition = Addition.weighted(weight.own, jnp.zeros_like(weight.total), weight.total)
        divisor = divisor_of(weight.total)
    else:  # The gradient is its own mean, and the weight only says whether it counts.
        addition, divisor = Addition(), jnp.sign(weight.total)

    def total(x: Any, dtype: Any) -> jax.Array:
        return _over_devices(settings, addition.term(x, dtype))

    sums: list[Any] = []
    for role, x, parameter in zip(frame.plan.roles, batch.gradients, frame.params, strict=True):
        if not role.is_trained:
            sums.append(None)
        else:
            sums.append(
                jnp.zeros_like(parameter, role.dtype) if x is None else total(x, role.dtype)
            )
    value = None
    if batch.value is not None:
        value = total(batch.value, divisor.dtype) / jnp.where(divisor == 0, 1, divisor)
    return weight.history, sums, WindowTotals(True, divisor, value, np.int8(LeafFault.NONE))


@compiled_when_eager
def _totals(
    frame: Frame, window: WindowState, present: Any, every: Any, flush: Any
) -> tuple[WindowTotals, jax.Array]:
    """The window's totals, and how many microbatches it holds after this call."""
    count, divisor = window.window_microbatches, divisor_of(window.window_weight)
    is_full = count >= jnp.ceil(every).astype(count.dtype)
    is_due = (count > 0) & (is_full | jnp.asarray(flush, bool))

    # `update` has no place for the update of a leaf that is absent from the closing call.
    needs_place = flags([role.moves and not frame.applies for role in frame.plan.roles])
    is_stranded = window.window_leaves & needs_place & ~present
    faults = jnp.where(is_stranded, LeafFault.ABSENT_AT_CLOSE.value, LeafFault.NONE.value)
    is_foreign = _is_foreign(frame.settings, window.window_origin)
    faults = jnp.where(is_foreign, LeafFault.FOREIGN_SUM.value, faults).astype(jnp.int8)
    value = window.window_value / jnp.where(divisor == 0, 1, divisor)
    return WindowTotals(is_due, divisor, value, faults), jnp.where(is_due, 0, count)


def origins(weighted: bool, devices: int) -> np.ndarray[Any, Any]:
    """The `window_origin` of a window that is spread over this many devices."""
    return np.array([(weighted, index, devices) for index in range(devices)], np.int32)


def _origin(settings: Settings) -> Any:
    """This device's row of `origins`."""
    axes = settings.axis_names
    if not axes:
        return origins(settings.weighted, 1)
    return jnp.asarray(origins(settings.weighted, lax.axis_size(axes)))[lax.axis_index(axes)][None]


def _is_foreign(settings: Settings, origin: jax.Array) -> jax.Array:
    if not are_bound(settings.axis_names):
        return (origin != origins(settings.weighted, len(origin))).any()
    return _over_devices(settings, (origin != _origin(settings)).sum()) > 0


def _over_devices(settings: Settings, x: jax.Array) -> jax.Array:
    total: jax.Array = lax.psum(made_varying(x, settings.axis_names), settings.axis_names)
    return total


def _before(frame: Frame, state: GuardState, spare: Sequence[Any]) -> Optimized:
    """What a call leaves if no window is applied. `spare` are buffers that steps may take."""
    plan, steps = frame.plan, [None] * len(spare) if frame.applies else list(spare)
    params: list[Any] = [None] * len(steps)
    for index in plan.moving:
        if frame.applies:
            params[index] = frame.params[index]
        elif steps[index] is None and not plan.roles[index].has_master:
            steps[index] = jnp.zeros_like(frame.params[index], plan.roles[index].dtype)
    masters, averages = plan.listed(state.master_params), plan.listed(state.average_params)
    return Optimized(state.inner_state, masters, averages, params, steps)


def _results(
    frame: Frame, state: GuardState, ledger: WindowLedger, after: Optimized, is_sound: jax.Array
) -> tuple[list[Any], GuardState]:
    plan = frame.plan
    masters = None if state.master_params is None else plan.tree(after.masters)
    averages = None
    if state.average_params is not None:
        averages = plan.tree(after.averages, hole=optax.MaskedNode())
    state = GuardState(
        inner_state=after.inner_state,
        master_params=masters,
        window=state.window,
        leaf_names=state.leaf_names,
        average_params=averages,
        **ledger._asdict(),
    )
    if frame.applies:
        return after.params, state
    return updates_of(frame, Optimized(None, after.masters, [], [], after.steps), is_sound), state


def _closed(
    frame: Frame,
    optimizer: Optimizer,
    ledger: WindowLedger,
    before: Optimized,
    sums: Sequence[Any],
    present: Sequence[Any],
    totals: WindowTotals,
) -> tuple[WindowLedger, Optimized, jax.Array]:
    """Close a window that is due. With no buffer for a branch to write to, selecting is faster."""
    verdict = _judged_now(frame, ledger, totals, sums)
    if not isinstance(verdict.is_sound, jax.core.Tracer):
        ledger, after = _branched(frame, optimizer, ledger, before, sums, present, totals, verdict)
        return ledger, after, verdict.is_sound
    after, withheld = optimizer.run(
        frame, before, sums, present, totals.value, verdict, may_be_unsound=True
    )
    return _recorded(frame, ledger, totals, verdict, withheld), after, verdict.is_sound


def _branched(
    frame: Frame,
    optimizer: Optimizer,
    ledger: WindowLedger,
    before: Optimized,
    sums: Sequence[Any],
    present: Sequence[Any],
    totals: WindowTotals,
    verdict: Verdict,
) -> tuple[WindowLedger, Optimized]:
    """Run the optimizer only if the window is due and sound."""

    def optimize() -> tuple[Optimized, Any]:
        return optimizer.run(
            frame, before, sums, present, totals.value, verdict, may_be_unsound=False
        )

    def leave() -> tuple[Optimized, Any]:
        # Under shard_map the flags vary along the same axes as the verdict.
        return before, made_varying(none_withheld(frame), varying_axes(verdict.is_sound))

    after, withheld = branch(verdict.is_sound, optimize, leave)
    return _recorded(frame, ledger, totals, verdict, withheld), after


@compiled_when_eager
def _recorded(
    frame: Frame, ledger: WindowLedger, totals: WindowTotals, verdict: Verdict, withheld: Any
) -> WindowLedger:
    leaves = withheld_leaves(frame, withheld)
    return recorded(frame.settings, frame.plan, ledger, totals, verdict, leaves)


def _closed_over_devices(
    frame: Frame,
    optimizer: Optimizer,
    state: GuardState,
    ledger: WindowLedger,
    sums: Sequence[Any],
    present: Sequence[Any],
    totals: WindowTotals,
) -> tuple[WindowLedger, Optimized, jax.Array]:
    """Each device has sums of its own, and they meet only when the window closes."""
    settings, before = frame.settings, _before(frame, state, [None] * len(sums))

    def over_rows(x: jax.Array) -> jax.Array:
        # `flush` may be called after the loop, where an array holds the rows of all devices.
        return _over_devices(settings, x[0]) if are_bound(settings.axis_names) else x.sum(0)

    def close() -> tuple[WindowLedger, Optimized, jax.Array]:
        reduced, due = jax.tree.map(over_rows, sums), totals._replace(is_due=True)
        return _closed(frame, optimizer, ledger, before, reduced, present, due)

    def wait() -> tuple[WindowLedger, Optimized, jax.Array]:
        no = jnp.zeros_like(totals.is_due)
        return with_alarm(settings, frame.plan, ledger, no), before, no

    return branch(totals.is_due, close, wait)


def _trained(frame: Frame, sums: Sequence[Any]) -> tuple[list[jax.Array], list[Any]]:
    """The sums that there are, and their shards' axes. If none is trained, a zero stands in."""
    if not frame.plan.trained:
        return [jnp.zeros((), jnp.float32)], [()]
    return [sums[i] for i in frame.plan.trained], [frame.shard_axes[i] for i in frame.plan.trained]


def _judged(frame: Frame, ledger: WindowLedger, totals: WindowTotals, squares: Squares) -> Verdict:
    entries = sum(known_size(frame.params[index]) for index in frame.plan.trained)
    return judged(frame.settings, frame.plan, ledger, totals, squares, entries)


@compiled_when_eager
def _judged_now(
    frame: Frame, ledger: WindowLedger, totals: WindowTotals, sums: Sequence[Any]
) -> Verdict:
    return _judged(frame, ledger, totals, leaf_squares(*_trained(frame, sums)))


@compiled_when_eager
def _judged_when_due(
    frame: Frame, ledger: WindowLedger, totals: WindowTotals, sums: Sequence[Any]
) -> Verdict:
    leaves, axes = _trained(frame, sums)
    squares = by_platform(
        cpu=lambda: _if_due(totals, leaves, lambda: stored_cpu_squares(leaves)),
        accelerator=lambda: _if_due(totals, leaves, lambda: accelerator_squares(leaves, axes)),
    )
    return _judged(frame, ledger, totals, squares)


@compiled_when_eager
def _judged_with_additions(
    frame: Frame, ledger: WindowLedger, totals: WindowTotals, sums: Sequence[Any]
) -> Verdict:
    """A GPU takes the squares as it adds, which costs no pass of its own."""
    leaves, axes = _trained(frame, sums)
    squares = by_platform(
        cpu=lambda: _if_due(totals, leaves, lambda: stored_cpu_squares(leaves)),
        accelerator=lambda: accelerator_squares(leaves, axes),
    )
    return _judged(frame, ledger, totals, squares)


def _if_due(
    totals: WindowTotals, leaves: list[jax.Array], measure: Callable[[], Squares]
) -> Squares:
    """The squares, or zeros while the window is open."""
    zeros = jnp.zeros_like(totals.divisor, real_dtype(leaves), shape=len(leaves))
    squares: Squares = lax.cond(totals.is_due, measure, lambda: Squares(zeros, zeros))
    return squares
