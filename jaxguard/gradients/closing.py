"""The end of a window: judge its sums, and run the inner optimizer if they are sound."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxguard.gradients.gating import gated
from jaxguard.gradients.leaves import PyTree, to_work_dtype, varying_axes
from jaxguard.gradients.loss_scale import DynamicLossScale
from jaxguard.gradients.masters import needs_master, precise_value, step_towards
from jaxguard.gradients.norms import Rescaling, global_norm
from jaxguard.gradients.optimizers import shaped_for_inner
from jaxguard.gradients.scalars import checked_scalar
from jaxguard.gradients.settings import Settings
from jaxguard.gradients.state import GuardState, HistoryState, LeafFault, LossScaleState, Outcome


@dataclasses.dataclass(frozen=True)
class Totals:
    """A full window, summed over all devices.

    Attributes:
        sums: For each trainable leaf; the mean gradient is this over `divisor`.
        divisor: 0 if the window has no weight.
        value: The mean loss, if the caller passed `value=`.
        present: For each leaf, whether any microbatch had a gradient for it.
        stranded: For each leaf, whether it had one and the caller cannot be given its update.
    """

    sums: Sequence[jax.Array]
    divisor: jax.Array
    value: jax.Array | None
    present: Any
    stranded: Any


class _Verdict(NamedTuple):
    sound: jax.Array
    empty: jax.Array
    norm: jax.Array
    leaf_faults: jax.Array
    to_mean: Rescaling


def close_window(
    settings: Settings,
    state: GuardState,
    totals: Totals,
    treedef: Any,
    params: Sequence[jax.Array] | None,
    extra: Mapping[str, Any],
) -> tuple[list[jax.Array], GuardState]:
    """The updates in the work dtype, zero on a skip; and the state, but for its window."""
    verdict = _judge(settings, totals, varying_axes(state.history.applied_steps))
    means = [jnp.where(verdict.sound, verdict.to_mean(x), 0) for x in totals.sums]
    masters = iter(jax.tree.leaves(state.master_params))
    precise = [
        precise_value(x, next(masters))
        if needs_master(x, settings.dtype)
        else to_work_dtype(x, settings.dtype)
        for x in params or ()
    ]

    def run_inner() -> tuple[PyTree, PyTree]:
        grads = shaped_for_inner(jax.tree.unflatten(treedef, means))
        inner_params = None if params is None else jax.tree.unflatten(treedef, precise)
        value = {} if totals.value is None else {"value": totals.value}
        return settings.inner.update(grads, state.inner_state, inner_params, **extra, **value)

    proposed, inner_state = gated(run_inner, state.inner_state, verdict.sound)
    updates = [
        jnp.zeros_like(mean)
        if x is None
        else jnp.where(verdict.sound & used, x, 0).astype(mean.dtype)
        for x, mean, used in zip(
            treedef.flatten_up_to(proposed), means, totals.present, strict=True
        )
    ]
    new_masters = []
    for index, x in enumerate(params or ()):
        if needs_master(x, settings.dtype):
            new_masters.append(precise[index] + updates[index])
            updates[index] = step_towards(x, new_masters[-1])
    return updates, state._replace(
        inner_state=inner_state,
        master_params=jax.tree.unflatten(jax.tree.structure(state.master_params), new_masters),
        scaling=state.scaling and _next_scaling(settings, state.scaling, verdict),
        history=_next_history(state.history, verdict),
    )


def _judge(settings: Settings, totals: Totals, local_axes: frozenset[Any]) -> _Verdict:
    measured = global_norm(totals.sums, local_axes)
    dtype = measured.root.dtype
    empty = totals.divisor == 0
    divisor = checked_scalar(jnp.where(empty, 1, totals.divisor), "weight", dtype, divisor=True)
    limit = jnp.asarray(jnp.inf, dtype)
    if settings.clip is not None:
        limit = checked_scalar(settings.clip, "clip", dtype, divisor=True)
    norm = jnp.where(empty, 0, measured.over(divisor))

    # An optimizer squares what it is given, and an infinite moment never recovers.
    largest = min((float(jnp.finfo(x.dtype).max) for x in totals.sums), default=1.0) ** 0.5
    too_large = jnp.minimum(norm, limit) > largest
    leaf_norms = measured.leaves_over(divisor)
    culprits = too_large & (leaf_norms >= jnp.minimum(leaf_norms.max(), largest))
    faults = jnp.where(totals.stranded, LeafFault.ABSENT_AT_CLOSE.value, LeafFault.NONE.value)
    faults = jnp.where(culprits, LeafFault.TOO_LARGE.value, faults)
    faults = jnp.where(measured.finite_leaves, faults, LeafFault.NOT_FINITE.value)
    faults = jnp.where(empty, LeafFault.NONE.value, faults).astype(jnp.int8)

    to_mean = measured.clipping(limit, divisor)
    sound = ~empty & ~faults.any() & jnp.isfinite(to_mean.factor) & jnp.isfinite(divisor)
    if totals.value is not None:
        sound &= jnp.isfinite(totals.value)
    return _Verdict(sound, empty, lax.stop_gradient(norm), faults, to_mean)


def _next_history(history: HistoryState, verdict: _Verdict) -> HistoryState:
    def counted(count: jax.Array, happened: jax.Array) -> jax.Array:
        return jnp.where(happened, optax.safe_increment(count), count)

    outcome = jnp.where(verdict.sound, Outcome.UPDATED.value, Outcome.SKIPPED.value)
    return history._replace(
        last_outcome=outcome.astype(jnp.int32),
        applied_steps=counted(history.applied_steps, verdict.sound),
        skipped_nonfinite=counted(history.skipped_nonfinite, ~verdict.sound & ~verdict.empty),
        skipped_empty=counted(history.skipped_empty, verdict.empty),
        consecutive_skips=jnp.where(
            verdict.sound, 0, optax.safe_increment(history.consecutive_skips)
        ),
        last_grad_norm=verdict.norm,
        leaf_faults=verdict.leaf_faults,
    )


def _next_scaling(settings: Settings, scaling: LossScaleState, verdict: _Verdict) -> LossScaleState:
    setting, used = settings.loss_scale, scaling.loss_scale
    if not isinstance(setting, DynamicLossScale):
        assert setting is not None
        return LossScaleState(checked_scalar(setting, "loss_scale", "f4", divisor=True), used, None)
    assert scaling.good_windows is not None
    overflowed = (verdict.leaf_faults == LeafFault.NOT_FINITE.value).any()
    scale, streak = setting.adapt(used, scaling.good_windows, verdict.sound, overflowed)
    return LossScaleState(scale, used, streak)
