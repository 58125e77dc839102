"""Running the inner optimizer on a window's mean, in full precision."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxguard.gradients.closing import Totals, Verdict
from jaxguard.gradients.fit import in_types_of
from jaxguard.gradients.gating import gated
from jaxguard.gradients.leaves import PyTree, to_work_dtype
from jaxguard.gradients.masters import moved, needs_master, precise_value, step_towards
from jaxguard.gradients.optimizers import shaped_for_inner
from jaxguard.gradients.settings import Settings


class Optimized(NamedTuple):
    """The parts of the state that only a sound window changes."""

    inner_state: PyTree
    master_params: PyTree


@dataclasses.dataclass(frozen=True)
class InnerCall:
    """`params` are the leaves of `treedef`, or `None` if the caller gave none."""

    settings: Settings
    treedef: Any
    params: Sequence[jax.Array] | None
    extra: Mapping[str, Any]

    def run(
        self, before: Optimized, totals: Totals, verdict: Verdict, *, known_sound: bool
    ) -> tuple[list[jax.Array], Optimized]:
        """The updates, in the work dtype. Unless `known_sound`, a skip is made by selecting."""
        sound: Any = True if known_sound else verdict.sound
        means = [_only_if(sound, verdict.to_mean(x)) for x in totals.sums]
        precise = self._precise_params(before.master_params)

        def update() -> tuple[PyTree, PyTree]:
            grads = shaped_for_inner(jax.tree.unflatten(self.treedef, means))
            params = None if self.params is None else jax.tree.unflatten(self.treedef, precise)
            extra = {**self.extra, **({} if totals.value is None else {"value": totals.value})}
            updates, state = self.settings.inner.update(grads, before.inner_state, params, **extra)
            return updates, in_types_of(before.inner_state, state)

        proposed, inner_state = (
            update() if known_sound else gated(update, before.inner_state, sound)
        )
        leaves = zip(self.treedef.flatten_up_to(proposed), means, totals.present, strict=True)
        updates = [
            jnp.zeros_like(mean)
            if x is None
            else _only_if(sound, _only_if(used, x.astype(mean.dtype)))
            for x, mean, used in leaves
        ]
        masters = []
        for index, x in enumerate(self.params or ()):
            if needs_master(x, self.settings.dtype):
                masters.append(moved(precise[index], updates[index], x.dtype))
                updates[index] = step_towards(x, masters[-1])
        treedef = jax.tree.structure(before.master_params)
        return updates, Optimized(inner_state, jax.tree.unflatten(treedef, masters))

    def _precise_params(self, master_params: PyTree) -> list[jax.Array]:
        masters, dtype = iter(jax.tree.leaves(master_params)), self.settings.dtype
        return [
            precise_value(x, next(masters)) if needs_master(x, dtype) else to_work_dtype(x, dtype)
            for x in self.params or ()
        ]


def _only_if(condition: Any, x: jax.Array) -> jax.Array:
    return x if condition is True else jnp.where(condition, x, 0)
