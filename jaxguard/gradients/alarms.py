"""Log a warning when a run stalls, from a branch that a healthy step never enters."""

import itertools
import json
import logging
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxguard._core.rendering import printable
from jaxguard.gradients.state import HistoryState, LeafFault, Outcome

_logger = logging.getLogger("jaxguard")

_PATIENCE = 2
_PATIENCE_WHILE_SCALING = 8  # A dynamic scale starts high, and finds its level by skipping.
_FEWEST_SCATTERED_SKIPS = 16
_MOST_NAMES = 8
_COMPLAINTS = {
    LeafFault.NOT_FINITE: "the gradient was not finite at",
    LeafFault.TOO_LARGE: "the gradient's square would overflow (set clip=) at",
    LeafFault.ABSENT_AT_CLOSE: "the closing call had no gradient (use tx.apply, or zeros) at",
}


def with_alarms(
    before: HistoryState,
    after: HistoryState,
    leaf_names: jax.Array,
    adapts_scale: bool,
    axis_names: Sequence[Hashable],
) -> HistoryState:
    """`after`, by way of the callback. Alarms recur as counts double, so a log cannot flood."""
    skips = after.skipped_nonfinite + after.skipped_empty
    patience = _PATIENCE_WHILE_SCALING if adapts_scale else _PATIENCE
    in_a_row = (after.consecutive_skips >= patience) & _is_power_of_two(after.consecutive_skips)
    scattered = (skips >= _FEWEST_SCATTERED_SKIPS) & _is_power_of_two(skips)
    scattered &= skips > after.applied_steps // 10
    stalled = (after.last_outcome == Outcome.SKIPPED.value) & (in_a_row | scattered)
    bad_weights = lax.clz(after.invalid_weights) < lax.clz(before.invalid_weights)

    def report() -> Any:
        device = lax.axis_index(tuple(axis_names)) if axis_names else 0
        operands = lax.stop_gradient((stalled, bad_weights, device, after, leaf_names))
        result = jax.ShapeDtypeStruct((), jnp.int32)
        # Unlike a debug callback, a pure one leaves jit's fast dispatch on.
        return jax.pure_callback(_log, result, *operands, vmap_method="broadcast_all")

    def stay_quiet() -> Any:
        return jnp.zeros((), jnp.int32)

    zero = lax.cond(stalled | bad_weights, report, stay_quiet)
    return after._replace(last_outcome=after.last_outcome + zero)  # An unused callback is dropped.


def _is_power_of_two(count: jax.Array) -> jax.Array:
    return count & (count - 1) == 0


def _log(*operands: Any) -> np.ndarray[Any, Any]:
    # Under vmap both branches always run, for all members at once.
    arrays = jax.tree.map(np.asarray, operands)
    members = arrays[0].shape
    for member in np.ndindex(members):
        own = jax.tree.map(operator.itemgetter(member), arrays)
        stalled, bad_weights, device, history, names = own
        if stalled and device == 0:
            _logger.warning(_stall_message(history, json.loads(names.tobytes())))
        if bad_weights and device == 0:
            _logger.warning(
                "jaxguard: invalid_weight: left out a microbatch whose weight was negative or "
                "not finite (%d so far)",
                history.invalid_weights,
            )
    return np.zeros(members, np.int32)


def _stall_message(history: Any, names: Sequence[str]) -> str:
    reasons = []
    for fault, complaint in _COMPLAINTS.items():
        if leaves := list(itertools.compress(names, history.leaf_faults == fault)):
            more = f" and {len(leaves) - _MOST_NAMES} more" * (len(leaves) > _MOST_NAMES)
            reasons.append(f"{complaint} {printable(', '.join(leaves[:_MOST_NAMES]))}{more}")
    reason = "; ".join(reasons) or "there was no weight, or value= or clip= was not usable"
    return (
        f"jaxguard: skipped {history.consecutive_skips} window(s) in a row "
        f"({history.skipped_nonfinite} not finite and {history.skipped_empty} without weight so "
        f"far, against {history.applied_steps} applied). In the last, {reason}"
    )
