"""One call of `guard`, on validated leaves: add the microbatch, and close a full window."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxguard.gradients.closing import Totals, Verdict, judge, recorded, undecided
from jaxguard.gradients.inner import InnerCall, Optimized
from jaxguard.gradients.leaves import PyTree, times, work_dtype
from jaxguard.gradients.placement import made_varying
from jaxguard.gradients.scalars import in_next_unit, screened_weight, weight_unit, weighted
from jaxguard.gradients.settings import Settings
from jaxguard.gradients.state import GuardState, Outcome, WindowState


class Microbatch(NamedTuple):
    """`gradients` has an entry for each trainable leaf, `None` where it is absent."""

    gradients: Sequence[jax.Array | None]
    weight: Any
    flush: Any
    extra: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Mode:
    """What is fixed at trace time about a call.

    Attributes:
        applies: Whether to give the new parameters instead of the updates.
        has_params: Whether the caller passed parameters, or only their shapes are known.
        adds: False when a window is closed without a further microbatch.
    """

    applies: bool
    has_params: bool = True
    adds: bool = True


def step(
    settings: Settings, mode: Mode, state: GuardState, batch: Microbatch, params: PyTree
) -> tuple[list[jax.Array], GuardState]:
    """The update, or the new value, of each leaf of the trainable `params`; and the new state."""
    leaves, treedef = jax.tree.flatten(jax.tree.map(jnp.asarray, params))
    weight, invalid = _weight(settings, batch, state.history.last_grad_norm.dtype)
    history = state.history._replace(
        last_outcome=jnp.full_like(state.history.last_outcome, Outcome.ACCUMULATED.value),
        invalid_weights=state.history.invalid_weights + _over_devices(settings, invalid),
    )
    state = state._replace(history=history)
    gradients = [
        None if x is None else jnp.asarray(x, work_dtype(parameter, settings.dtype))
        for x, parameter in zip(batch.gradients, leaves, strict=True)
    ]
    extra = dict(batch.extra)
    value = extra.pop("value", None)
    value = None if value is None else jnp.asarray(value, weight.dtype)

    call = InnerCall(settings, treedef, leaves if mode.has_params else None, extra)
    if state.window is not None:
        if mode.adds:
            state = state._replace(window=_added(settings, state.window, gradients, weight, value))
        present = [x is not None for x in gradients]
        return _close_if_due(call, mode, state, leaves, present, batch.flush, value is not None)

    # With no window there is no buffer for a branch to write to, so selecting is faster.
    totals = _single(settings, gradients, leaves, weight, value)
    verdict = judge(settings, state, totals)
    before = Optimized(state.inner_state, state.master_params)
    updates, after = call.run(before, totals, verdict, known_sound=False)
    state = recorded(settings, state, verdict)._replace(**after._asdict())
    return _applied(leaves, updates) if mode.applies else updates, state


def _close_if_due(
    call: InnerCall,
    mode: Mode,
    state: GuardState,
    params: list[jax.Array],
    present: Sequence[bool],
    flush: Any,
    has_value: bool,
) -> tuple[list[jax.Array], GuardState]:
    settings, window = call.settings, state.window
    assert window is not None
    due = _is_due(settings, state.history.applied_steps, window.window_microbatches, flush)
    sums = jax.tree.leaves(window.window_sums)
    # Updates are written over the sums, which are spent by then, so no buffer is allocated.
    # Sums that differ by device have another type than the updates, and cannot take them.
    in_place = not mode.applies and not settings.axis_names
    if settings.axis_names:
        nothing = [_zeros(settings, x) for x in params]
        sums = lax.cond(due, lambda: [_over_devices(settings, x[0]) for x in sums], lambda: nothing)
    divisor = window.window_weight / weight_unit(window.window_weight)
    totals = Totals(
        sums=sums,
        divisor=divisor,
        value=window.window_value / divisor if has_value else None,
        # A constant where it is known, so that leaves of one shape share their kernels.
        present=[now or window.window_leaves[index] for index, now in enumerate(present)],
        stranded=window.window_leaves & _flags([not (now or mode.applies) for now in present]),
    )
    kept = state.scaling, state.history
    before = Optimized(state.inner_state, state.master_params)

    def close() -> tuple[Verdict, Any]:
        verdict = judge(settings, state, totals)
        counted = recorded(settings, state, verdict)
        return verdict, (counted.scaling, counted.history)

    def optimize() -> tuple[list[jax.Array], Optimized]:
        updates, after = call.run(before, totals, verdict, known_sound=True)
        return _applied(params, updates) if mode.applies else updates, after

    verdict, (scaling, history) = lax.cond(due, close, lambda: (undecided(state.history), kept))
    results, after = lax.cond(
        verdict.sound, optimize, lambda: (params if mode.applies else sums, before)
    )
    window = window._replace(window_microbatches=jnp.where(due, 0, window.window_microbatches))
    if in_place:
        window = window._replace(window_sums=jax.tree.unflatten(call.treedef, results))
    if not mode.applies:
        results = [jnp.where(verdict.sound, x, 0) for x in results]
    return results, state._replace(
        window=window, scaling=scaling, history=history, **after._asdict()
    )


def _is_due(settings: Settings, steps: jax.Array, count: jax.Array, flush: Any) -> jax.Array:
    every = settings.every(steps) if callable(settings.every) else settings.every
    is_full = count >= jnp.ceil(every).astype(count.dtype)
    return (count > 0) & (is_full | jnp.asarray(flush, bool))


def _weight(settings: Settings, batch: Microbatch, dtype: Any) -> tuple[jax.Array, jax.Array]:
    weight, invalid = screened_weight(1 if batch.weight is None else batch.weight, dtype)
    weight, invalid = made_varying((weight, invalid.astype(jnp.int32)), settings.axis_names)
    return weight, invalid


def _over_devices(settings: Settings, x: jax.Array) -> jax.Array:
    total: jax.Array = lax.psum(x, settings.axis_names) if settings.axis_names else x
    return total


def _single(
    settings: Settings,
    gradients: Sequence[jax.Array | None],
    params: Sequence[jax.Array],
    weight: jax.Array,
    value: jax.Array | None,
) -> Totals:
    """The totals of a window of one microbatch."""
    if settings.axis_names:
        divisor = _over_devices(settings, weight)
        unit = weight_unit(divisor)
        weight, divisor = weight / unit, divisor / unit
    else:  # The gradient is its own mean, and the weight only says whether it counts.
        divisor = jnp.sign(weight)

    def total(x: jax.Array) -> jax.Array:
        return _over_devices(settings, weighted(x, weight)) if settings.axis_names else x

    pairs = zip(gradients, params, strict=True)
    return Totals(
        sums=[_zeros(settings, parameter) if x is None else total(x) for x, parameter in pairs],
        divisor=divisor,
        value=None if value is None else total(value) / divisor,
        present=[x is not None for x in gradients],
        stranded=False,
    )


def _added(
    settings: Settings,
    window: WindowState,
    gradients: Sequence[jax.Array | None],
    weight: jax.Array,
    value: jax.Array | None,
) -> WindowState:
    is_open = window.window_microbatches > 0
    before, added = jnp.where(is_open, window.window_weight, 0), _over_devices(settings, weight)
    keep, per_unit = in_next_unit(before, added)
    weight *= per_unit

    def plus(total: jax.Array, x: jax.Array | None) -> jax.Array:
        # Stale sums are dropped here, as they are read, which saves a pass to clear them.
        kept = jnp.where(is_open, total, 0)
        kept = times(kept, keep) if settings.weighted else kept
        return kept if x is None else kept + x.reshape(total.shape)

    def term(x: jax.Array | None) -> jax.Array | None:
        return weighted(x, weight) if settings.weighted and x is not None else x

    sums, treedef = jax.tree.flatten(window.window_sums)
    value = None if value is None else _over_devices(settings, weighted(value, weight))
    present = _flags([x is not None for x in gradients])
    return WindowState(
        window_sums=jax.tree.unflatten(treedef, map(plus, sums, map(term, gradients))),
        window_microbatches=window.window_microbatches + 1,
        window_weight=before + added,
        window_value=plus(window.window_value, value),
        window_leaves=(is_open & window.window_leaves) | present,
    )


def _applied(params: Sequence[jax.Array], updates: Sequence[jax.Array]) -> list[jax.Array]:
    def plus(x: jax.Array, update: jax.Array) -> jax.Array:
        # Rounded last: in half precision, a long step would miss a value near zero.
        wide = max(x.dtype, update.dtype, key=lambda dtype: dtype.itemsize)
        return (x.astype(wide) + update.astype(wide)).astype(x.dtype)

    return list(map(plus, params, updates))


def _zeros(settings: Settings, parameter: jax.Array) -> jax.Array:
    return jnp.zeros_like(parameter, work_dtype(parameter, settings.dtype))


def _flags(values: Sequence[bool]) -> np.ndarray[Any, Any]:
    """One flag for each slot of the state's per-leaf vectors, of which there is at least one."""
    return np.array(values or [False])
