"""The part of `precision_loss` that holds a step's change of its state against float32's.

A parameter that misses its update is hardly off at all, so the changes are compared, and not the
values. The checker knows which leaves are at risk, and which carry their rounding error forward.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxguard._core.kinds import ProbeKind
from jaxguard.checks._rules.numerics import lost_update
from jaxguard.probes._findings import Measured, percent
from jaxguard.probes._lockstep import Lockstep
from jaxguard.probes._subject import Inputs, Subject
from jaxguard.probes._widening import is_narrow

_MOST_OF_IT = 0.5


def rounded_away(subject: Subject) -> Measured | None:
    """A line at which most of an update leaves its narrow entries as they were."""
    suspects = {each.path: each for each in lost_update.find(subject.program)}
    pairs = [
        (i, j)
        for subtree in subject.program.subtrees
        for (i, j), slot in subtree.slots.items()
        if subject.path(i) in suspects
        and is_narrow(slot.new.dtype)
        and slot.new not in subject.after_callbacks
    ]
    if not pairs:
        return None

    def measure(inputs: Inputs) -> list[Any]:
        results = Lockstep(False, True).start(subject.body, inputs, inputs)
        return [_changes(inputs[i], *results[j]) for i, j in pairs]

    compiled = jax.jit(measure, compiler_options={"xla_allow_excess_precision": False})
    changes = np.array(jax.device_get(compiled(subject.inputs)))
    sources = [suspects[subject.path(i)].source for i, _ in pairs]
    for source in dict.fromkeys(sources):
        lost, whole = changes[[each == source for each in sources]].sum(0)
        if lost > _MOST_OF_IT * whole:
            place, _ = pairs[sources.index(source)]
            path, share = subject.path(place), float(lost / whole)
            return Measured(
                kind=ProbeKind.PRECISION_LOSS,
                message=f"{subject.inputs[place].dtype} rounds away {percent(share)} of the "
                f"update of {path} and the leaves like it",
                size=share,
                path=path,
                source=source,
                notes=("those entries come back as they were, and in float32 they move",),
                help=suspects[path].help,
            )
    return None


def _changes(old: Any, narrow: Any, wide: Any) -> Any:
    """How far the entries that stay as they are should have moved, and how far all should."""
    due = jnp.nan_to_num(abs(wide - old.astype(wide.dtype)), posinf=0)
    return jnp.stack([jnp.sum(due, where=narrow == old), jnp.sum(due)])
