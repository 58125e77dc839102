"""The `GuardState` before the first step."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxguard._core.paths import named_leaves
from jaxguard.gradients.leaves import PyTree, to_work_dtype, work_dtype
from jaxguard.gradients.loss_scale import DynamicLossScale
from jaxguard.gradients.masters import needs_master
from jaxguard.gradients.norms import real_dtype
from jaxguard.gradients.optimizers import refuse_unsupported
from jaxguard.gradients.placement import per_device
from jaxguard.gradients.scalars import checked_scalar
from jaxguard.gradients.settings import Settings
from jaxguard.gradients.state import (
    GuardState,
    HistoryState,
    LossScaleState,
    WindowState,
    encoded_names,
)


def initial_state(settings: Settings, params: PyTree) -> GuardState:
    """`params` holds the trainable leaves only."""
    working = jax.tree.map(lambda x: to_work_dtype(x, settings.dtype), params)
    inner_state = settings.inner.init(working)
    refuse_unsupported(inner_state, settings.accumulates)
    masters = jax.tree.map(
        lambda x, wide: wide if needs_master(x, settings.dtype) else None, params, working
    )
    names = [path for path, _ in named_leaves(params, "params")]
    slots = max(len(names), 1)  # Orbax refuses empty arrays.
    real = real_dtype(jax.tree.leaves(working))
    zero = jnp.zeros((), jnp.int32)
    history = HistoryState(
        last_outcome=zero,
        applied_steps=zero,
        skipped_nonfinite=zero,
        skipped_empty=zero,
        consecutive_skips=zero,
        invalid_weights=zero,
        last_grad_norm=jnp.zeros((), real),
        leaf_faults=jnp.zeros(slots, jnp.int8),
    )
    return GuardState(
        inner_state=inner_state,
        master_params=masters if jax.tree.leaves(masters) else None,
        window=_empty_window(settings, params, slots, real) if settings.accumulates else None,
        scaling=_initial_scaling(settings.loss_scale),
        history=history,
        leaf_names=encoded_names(names),
    )


def _empty_window(settings: Settings, params: PyTree, slots: int, real: Any) -> WindowState:
    sums = jax.tree.map(lambda x: jnp.zeros_like(x, work_dtype(x, settings.dtype)), params)
    if settings.axis_names:
        sums = jax.tree.map(lambda zeros: per_device(zeros, settings.axis_names), sums)
    zero = jnp.zeros((), real)
    return WindowState(sums, jnp.zeros((), jnp.int32), zero, zero, jnp.zeros(slots, bool))


def _initial_scaling(setting: Any) -> LossScaleState | None:
    if setting is None:
        return None
    dynamic = isinstance(setting, DynamicLossScale)
    first = setting.initial if dynamic else setting
    scale = checked_scalar(first, "loss_scale", jnp.float32, divisor=True)
    return LossScaleState(scale, scale, jnp.zeros((), jnp.int32) if dynamic else None)
