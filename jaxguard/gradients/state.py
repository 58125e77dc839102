"""The state of `guard`, and what people read from it.

Checkpoints store this layout (see docs/reference/formats.md), and pickles this module's name.
A field with a default was added after the first layout: `tx.restore` fills it in.
"""

import json
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxguard._core.meta import is_concrete_array
from jaxguard.gradients._leaves import PyTree


class Outcome(IntEnum):
    """What the latest call did."""

    ACCUMULATED = 0
    UPDATED = 1
    SKIPPED = 2


class LeafFault(IntEnum):
    """Why a leaf spoilt its window."""

    NONE = 0
    NOT_FINITE = 1
    TOO_LARGE = 2
    ABSENT_AT_CLOSE = 3
    UPDATE_NOT_FINITE = 4
    FOREIGN_SUM = 5


class WindowState(NamedTuple):
    """The microbatches so far. Each field is stale while `window_microbatches` is 0.

    Attributes:
        window_origin: What the sums were gathered under, in a row for each device: whether the
            guard was weighted, the device's index, and the number of devices.
        window_unit: The count that a weight of 1 stands for, where `tx.step` weighs masked means
            for a guard that is not weighted. Otherwise 0.
    """

    window_sums: PyTree
    window_microbatches: jax.Array
    window_weight: jax.Array
    window_value: jax.Array
    window_leaves: jax.Array
    window_origin: Any = None
    window_unit: Any = None


class HistoryState(NamedTuple):
    """Counts since `init`, and what the last closed window was like.

    Attributes:
        alarm: What the host looks at to tell that a run has stalled. See `_guard/alarms.py`.
    """

    last_outcome: jax.Array
    applied_steps: jax.Array
    skipped_nonfinite: jax.Array
    skipped_empty: jax.Array
    consecutive_skips: jax.Array
    invalid_weights: jax.Array
    last_grad_norm: jax.Array
    leaf_faults: jax.Array
    last_loss: Any = None
    alarm: Any = None


class LossScaleState(NamedTuple):
    """The last two fields are `None` for a fixed scale."""

    loss_scale: jax.Array
    window_loss_scale: jax.Array
    good_windows: Any
    trusted_scale: Any = None


class SpikeState(NamedTuple):
    """The recent past of each series that is watched for spikes, newest first."""

    recent_values: jax.Array
    recent_deviations: jax.Array
    measured_windows: jax.Array
    consecutive_spikes: jax.Array
    skipped_spikes: jax.Array


class _GuardFields(NamedTuple):
    inner_state: PyTree
    master_params: PyTree
    window: WindowState | None
    scaling: LossScaleState | None
    history: HistoryState
    leaf_names: jax.Array
    spikes: SpikeState | None = None
    average_params: PyTree = None


watchers: set[Callable[["GuardState"], None]] = set()
"""Each is shown every `GuardState` that is built."""


class GuardState(_GuardFields):
    """A part that the settings do not call for is `None`.

    Field names differ from those of Optax's states, so that `optax.tree.get` still finds an
    optimizer's `count`.
    """

    __slots__ = ()

    def __new__(cls, *fields: Any, **named: Any) -> Self:
        # JAX builds a jitted step's results anew at each call. So the host gets to see every state
        # here, and the step needs no callback.
        state = super().__new__(cls, *fields, **named)
        for watch in watchers:
            watch(state)
        return state


class Status(NamedTuple):
    """What to log. All fields are arrays, so a jitted step can return it.

    Attributes:
        updated: Whether the latest call closed a window and applied its whole update.
        skipped: Whether it closed a window and withheld the update, or the part of it that the
            optimizer made non-finite.
        grad_norm: The norm of the last closed window's mean gradient, before clipping.
        loss_scale: The scale for the next microbatch; 1 without loss scaling.
        window_loss_scale: The scale that the last closed window ran at.
        microbatches: How many the open window holds.
        steps: Windows applied.
        skipped_nonfinite: Windows skipped because of their gradients, loss or update.
        skipped_empty: Windows skipped because they had no weight.
        consecutive_skips: Windows skipped since the last applied one.
        invalid_weights: Microbatches left out for a negative or non-finite weight.
        leaf_faults: A `LeafFault` for each leaf; read it through `nonfinite_leaves`.
        leaf_names: The leaves' paths, encoded.
        skipped_spikes: Windows skipped as spikes.
        loss: The last closed window's mean loss, from `tx.step` or `value=`. Otherwise 0.
    """

    updated: jax.Array
    skipped: jax.Array
    grad_norm: jax.Array
    loss_scale: jax.Array
    window_loss_scale: jax.Array
    microbatches: jax.Array
    steps: jax.Array
    skipped_nonfinite: jax.Array
    skipped_empty: jax.Array
    consecutive_skips: jax.Array
    invalid_weights: jax.Array
    leaf_faults: jax.Array
    leaf_names: jax.Array
    skipped_spikes: jax.Array
    loss: jax.Array

    @property
    def nonfinite_leaves(self) -> tuple[str, ...]:
        """The paths of the leaves that spoilt the last closed window. Read it outside jit."""
        # Under vmap and pmap there is a row for each member.
        faults = np.asarray(self.leaf_faults).reshape(-1, self.leaf_faults.shape[-1])
        paths = decoded_names(self.leaf_names)
        return tuple(paths[index] for index in np.flatnonzero(faults.any(axis=0)))

    def __repr__(self) -> str:
        shown = {k: x for k, x in self._asdict().items() if k not in ("leaf_faults", "leaf_names")}
        if isinstance(self.leaf_faults, np.ndarray) or is_concrete_array(self.leaf_faults):
            shown["nonfinite_leaves"] = self.nonfinite_leaves
        return f"Status({', '.join(f'{name}={value}' for name, value in shown.items())})"


def encoded_names(paths: Sequence[str]) -> jax.Array:
    """Paths as an array, since neither jit nor a checkpointer takes strings."""
    return jnp.asarray(np.frombuffer(json.dumps(paths).encode(), np.uint8))


def decoded_names(leaf_names: Any) -> list[str]:
    first_member = np.asarray(leaf_names).reshape(-1, leaf_names.shape[-1])[0]
    return list(json.loads(first_member.tobytes()))


def guards_in(state: PyTree) -> list[GuardState]:
    """The guards inside a chain's state, a `TrainState`, an `nnx.Optimizer` or any other pytree."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, GuardState))
    return [node for node in nodes if isinstance(node, GuardState)]


def find_guards(state: PyTree) -> list[GuardState]:
    """`guards_in`, of which there must be one at least."""
    if guards := guards_in(state):
        return guards
    raise TypeError(
        f"found no state of jaxguard.guard in this {type(state).__name__}: "
        "pass what tx.init returned, or anything that holds it"
    )


def unboxed(field: Any) -> jax.Array:
    """A field's array. NNX keeps each one in a variable."""
    array: jax.Array = jax.tree.leaves(field)[0]
    return array


def status(state: PyTree) -> Status:
    """The `Status` of the guard inside `state`, which may be a chain's or a framework's.

    >>> import jaxguard, optax
    >>> tx, params = jaxguard.guard(optax.sgd(0.1)), {"w": jnp.ones(2)}
    >>> _, state = tx.update({"w": jnp.array([1, jnp.nan])}, tx.init(params), params)
    >>> bool(status(state).updated), status(state).nonfinite_leaves
    (False, ("params['w']",))
    """
    guard, *others = find_guards(state)
    if others:
        raise ValueError(
            f"this state holds {1 + len(others)} guards: pass the part with one of them"
        )
    fields: list[Any] = [None if x is None else unboxed(x) for x in guard.history]
    history = HistoryState(*fields)
    one, zero = jnp.ones_like(history.last_grad_norm), jnp.zeros_like(history.applied_steps)
    return Status(
        updated=history.last_outcome == Outcome.UPDATED.value,
        skipped=history.last_outcome == Outcome.SKIPPED.value,
        grad_norm=history.last_grad_norm,
        loss_scale=unboxed(guard.scaling.loss_scale) if guard.scaling else one,
        window_loss_scale=unboxed(guard.scaling.window_loss_scale) if guard.scaling else one,
        microbatches=unboxed(guard.window.window_microbatches) if guard.window else zero,
        steps=history.applied_steps,
        skipped_nonfinite=history.skipped_nonfinite,
        skipped_empty=history.skipped_empty,
        consecutive_skips=history.consecutive_skips,
        invalid_weights=history.invalid_weights,
        leaf_faults=history.leaf_faults,
        leaf_names=unboxed(guard.leaf_names),
        skipped_spikes=unboxed(guard.spikes.skipped_spikes) if guard.spikes else zero,
        loss=jnp.zeros_like(one) if history.last_loss is None else history.last_loss,
    )
