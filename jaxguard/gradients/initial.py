"""A new `GuardState`: empty, or around the state of an optimizer that has already run."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxguard._core.paths import named_leaves
from jaxguard.gradients.fit import require_fit
from jaxguard.gradients.leaves import Keys, PyTree, to_work_dtype, work_dtype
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


def adopted(state: GuardState, inner_state: PyTree) -> GuardState:
    """`state` with the values of `inner_state`, which may come from a chain with more links."""
    theirs, ours = _by_field(inner_state), _by_field(state.inner_state)
    remedy = "adopt the state of the optimizer that guard wraps, for these parameters"
    require_fit(theirs, ours, "state", remedy, any_float=True)
    leaves = [jnp.asarray(theirs[path], leaf.dtype) for path, leaf in ours.items()]
    counts = [count for _, count in optax.tree.get_all_with_path(inner_state, "count")]
    return state._replace(
        inner_state=jax.tree.unflatten(jax.tree.structure(state.inner_state), leaves),
        history=state.history._replace(applied_steps=jnp.array([*counts, 0][0], jnp.int32)),
    )


def _by_field(state: PyTree) -> dict[str, Any]:
    """Leaves by their paths within their own link. Links with a field in common are numbered."""

    def is_position(key: Any) -> bool:
        return isinstance(key, jax.tree_util.SequenceKey)

    def field(keys: Keys) -> str:
        return jax.tree_util.keystr(tuple(itertools.dropwhile(is_position, keys))).lstrip(".")

    leaves: dict[str, Any] = {}
    for keys, leaf in jax.tree.leaves_with_path(state):
        name = field(keys)
        spellings = itertools.chain([name], (f"{name} #{n}" for n in itertools.count(2)))
        leaves[next(s for s in spellings if s not in leaves)] = leaf
    return leaves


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
