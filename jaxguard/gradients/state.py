"""The state of `guard`, and what people read from it."""

import json
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxguard._core.meta import is_concrete_array
from jaxguard.gradients.leaves import PyTree


class Outcome(IntEnum):
    """What the latest call did."""

    ACCUMULATED = 0
    UPDATED = 1
    SKIPPED = 2


class LeafFault(IntEnum):
    """Why a leaf's gradient spoilt its window."""

    NONE = 0
    NOT_FINITE = 1
    TOO_LARGE = 2
    ABSENT_AT_CLOSE = 3


class WindowState(NamedTuple):
    """The microbatches so far. Each field is stale while `window_microbatches` is 0."""

    window_sums: PyTree
    window_microbatches: jax.Array
    window_weight: jax.Array
    window_value: jax.Array
    window_leaves: jax.Array


class HistoryState(NamedTuple):
    """Counts since `init`, and what the last closed window was like."""

    last_outcome: jax.Array
    applied_steps: jax.Array
    skipped_nonfinite: jax.Array
    skipped_empty: jax.Array
    consecutive_skips: jax.Array
    invalid_weights: jax.Array
    last_grad_norm: jax.Array
    leaf_faults: jax.Array


class LossScaleState(NamedTuple):
    """`good_windows` is `None` for a fixed scale."""

    loss_scale: jax.Array
    window_loss_scale: jax.Array
    good_windows: jax.Array | None


class GuardState(NamedTuple):
    """Checkpoints store this layout (see docs/checkpoints.md): changing it needs a migration.

    A part that the settings do not call for is `None`. Field names differ from those of Optax's
    states, so that `optax.tree.get` still finds an optimizer's `count`.
    """

    inner_state: PyTree
    master_params: PyTree
    window: WindowState | None
    scaling: LossScaleState | None
    history: HistoryState
    leaf_names: jax.Array


class Status(NamedTuple):
    """What to log. All fields are arrays, so a jitted step can return it.

    Attributes:
        updated: Whether the latest call moved the parameters.
        skipped: Whether it closed a window and left them as they were.
        grad_norm: The norm of the last closed window's mean gradient, before clipping.
        loss_scale: The scale for the next microbatch; 1 without loss scaling.
        window_loss_scale: The scale that the last closed window ran at.
        microbatches: How many the open window holds.
        steps: Windows applied.
        skipped_nonfinite: Windows skipped because of their gradients.
        skipped_empty: Windows skipped because they had no weight.
        consecutive_skips: Windows skipped since the last applied one.
        invalid_weights: Microbatches left out for a negative or non-finite weight.
        leaf_faults: A `LeafFault` for each leaf; read it through `nonfinite_leaves`.
        leaf_names: The leaves' paths, encoded.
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

    @property
    def nonfinite_leaves(self) -> tuple[str, ...]:
        """The paths of the leaves that spoilt the last closed window. Read it outside jit."""
        # Under vmap and pmap there is a row for each member.
        faults, names = (np.asarray(x).reshape(-1, x.shape[-1]) for x in self[-2:])
        paths = json.loads(names[0].tobytes())
        return tuple(paths[index] for index in np.flatnonzero(faults.any(axis=0)))

    def __repr__(self) -> str:
        fields = [f"{name}={value}" for name, value in zip(self._fields[:-2], self, strict=False)]
        if isinstance(self.leaf_faults, np.ndarray) or is_concrete_array(self.leaf_faults):
            fields.append(f"nonfinite_leaves={self.nonfinite_leaves}")
        return f"Status({', '.join(fields)})"


def encoded_names(paths: Sequence[str]) -> jax.Array:
    """Paths as an array, since neither jit nor a checkpointer takes strings."""
    return jnp.asarray(np.frombuffer(json.dumps(paths).encode(), np.uint8))


def find_guards(state: PyTree) -> list[GuardState]:
    """The guards inside a chain's state, a `TrainState`, an `nnx.Optimizer` or any other pytree."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, GuardState))
    if guards := [node for node in nodes if isinstance(node, GuardState)]:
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
    """The `Status` of the guard inside `state`.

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
    history = HistoryState(*map(unboxed, guard.history))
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
    )
