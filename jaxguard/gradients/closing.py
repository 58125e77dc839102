"""The end of a window: judge its sums, and keep count."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxguard.gradients.compiler import computed_once
from jaxguard.gradients.leaves import varying_axes
from jaxguard.gradients.loss_scale import DynamicLossScale
from jaxguard.gradients.norms import Rescaling, global_norm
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


class Verdict(NamedTuple):
    """Whether a window can be applied, and what turns its sums into the clipped mean."""

    sound: jax.Array
    empty: jax.Array
    norm: jax.Array
    leaf_faults: jax.Array
    to_mean: Rescaling


def undecided(history: HistoryState) -> Verdict:
    """The verdict on a window that is still open."""
    no, zero = jnp.zeros_like(history.applied_steps, bool), jnp.zeros_like(history.last_grad_norm)
    return Verdict(no, no, zero, history.leaf_faults, Rescaling(zero, zero))


def recorded(settings: Settings, state: GuardState, verdict: Verdict) -> GuardState:
    """`state` with the window counted, and the loss scale adapted to it."""
    return state._replace(
        scaling=state.scaling and _next_scaling(settings, state.scaling, verdict),
        history=_next_history(state.history, verdict),
    )


def judge(settings: Settings, state: GuardState, totals: Totals) -> Verdict:
    local_axes = varying_axes(state.history.applied_steps)
    measured = global_norm(totals.sums, local_axes, stored=settings.accumulates)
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
    sound = ~empty & ~faults.any() & jnp.isfinite(to_mean.second) & jnp.isfinite(divisor)
    if totals.value is not None:
        sound &= jnp.isfinite(totals.value)
    return Verdict(computed_once(sound), empty, lax.stop_gradient(norm), faults, to_mean)


def _next_history(history: HistoryState, verdict: Verdict) -> HistoryState:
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


def _next_scaling(settings: Settings, scaling: LossScaleState, verdict: Verdict) -> LossScaleState:
    setting, used = settings.loss_scale, scaling.loss_scale
    if not isinstance(setting, DynamicLossScale):
        assert setting is not None
        return LossScaleState(checked_scalar(setting, "loss_scale", "f4", divisor=True), used, None)
    assert scaling.good_windows is not None
    overflowed = (verdict.leaf_faults == LeafFault.NOT_FINITE.value).any()
    scale, streak = setting.adapt(used, scaling.good_windows, verdict.sound, overflowed)
    return LossScaleState(scale, used, streak)
