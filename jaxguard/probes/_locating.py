"""Finding the operation at which a leak begins.

A leak shows as a result that moves with inputs that it must not read. Many operations move with
those inputs, rightly. The leak begins at the first one with an entry that moves with them, moves
with the inputs that may be read as well, and matters to the result. Masked attention scores have
the first two marks, and not the third.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxguard._core.body import Body
from jaxguard._ir import primitives
from jaxguard._ir.graph import Graph, reach
from jaxguard._ir.nodes import Value
from jaxguard._ir.primitives import Kind
from jaxguard.checks._analyses import ops
from jaxguard.probes._lockstep import Lockstep, Runs, pruned
from jaxguard.probes._tapping import has_equation

_NEVER_MIXING = primitives.UNARY | primitives.of_kind(Kind.LAYOUT, Kind.IDENTITY) | {ops.CAST}
_NEGLIGIBLE = 1e-3


class Trial(NamedTuple):
    """Three lists of inputs: as given, with what must not be read changed, and with what may."""

    given: Sequence[Any]
    forbidden: Sequence[Any]
    allowed: Sequence[Any]


def first_crossing(
    body: Body,
    graph: Graph,
    trial: Trial,
    target: Value,
    where: Any = True,
    prepare: Callable[[Lockstep], None] | None = None,
    innocent: Container[Value] = (),
) -> Value | None:
    """The first operation through which the forbidden inputs reach `target`.

    It is `None` if nothing mixes them with the allowed ones, as when rows are only reordered.

    Args:
        body: The jaxpr.
        graph: Its graph.
        trial: The inputs. Those that do not change must be the same objects in all three.
        target: A float that moves with the forbidden inputs.
        where: The entries of `target` that must not.
        prepare: Makes the edits that the runs had when the leak was found.
        innocent: Values that are known to mix the two by right.
    """
    candidates = [value for value in _candidates(graph, trial, target) if value not in innocent]
    if not candidates:
        return None
    changes = [
        {
            i: new
            for i, (new, old) in enumerate(zip(run, trial.given, strict=True))
            if new is not old
        }
        for run in (trial.forbidden, trial.allowed)
    ]

    def effect(dials: Any, given: Sequence[Any], changes: Any) -> tuple[Any, list[Any]]:
        lockstep = Lockstep(True, True, True)
        if prepare:
            prepare(lockstep)
        for number, value in enumerate(candidates):
            lockstep.edit_results(value, _dial(value, dials, number))
            lockstep.tap(value, lambda runs: jnp.any(_mixed_movement(runs) != 0))
        runs = ([each.get(i, old) for i, old in enumerate(given)] for each in changes)
        lockstep.tap(target, lambda runs: runs[:2], name="target")
        lockstep.start(body, given, *runs)
        kept = lockstep.kept
        before, after = kept["target"]
        moved = lax.stop_gradient(_finite(jnp.where(where, after - before, 0)))
        return jnp.sum(_finite(before) * moved), [kept[value].any() for value in candidates]

    args = jnp.zeros(len(candidates)), list(trial.given), changes
    needed = pruned(effect, *args)
    # JAX cannot go backwards through a `while`, or through code that is no jaxpr.
    opaque = primitives.of_kind(Kind.FOREIGN)
    before = list(reach([target], lambda value: value.inputs))
    if any(value.op in opaque or (value.op == "exit" and _is_while(value)) for value in before):
        shares, are_mixed = np.zeros(len(candidates)), jax.jit(needed)(*args)[1]
    else:
        shares, are_mixed = jax.device_get(jax.jit(jax.grad(needed, has_aux=True))(*args))

    shares = np.nan_to_num(abs(shares))
    # Rounding and comparisons pass on no gradient. Then the first mixture of all must do.
    matters = shares > _NEGLIGIBLE * shares.max() if shares.any() else are_mixed
    return next((value for value, does in zip(candidates, matters, strict=True) if does), None)


def _is_while(leaving: Value) -> bool:
    return leaving.params["loop"].condition is not None


def _candidates(graph: Graph, trial: Trial, target: Value) -> list[Value]:
    inputs = zip(graph.inputs, trial.given, trial.forbidden, strict=True)
    changed = [value for value, old, new in inputs if new is not old]
    between = set(reach(changed, lambda value: value.users))
    between &= set(reach([target], lambda value: value.inputs))
    mixing = [value for value in between if has_equation(value) and value.op not in _NEVER_MIXING]
    return sorted((x for x in mixing if ops.is_float(x.dtype)), key=lambda value: value.order)


def _dial(value: Value, dials: Any, number: int) -> Callable[[list[Runs]], list[Runs]]:
    """An edit that does nothing at 0. Its derivative is the effect of the mixed entries."""
    place = value.operation.results.index(value)

    def edit(results: list[Runs]) -> list[Runs]:
        given, *others = results[place]
        turned = given + dials[number].astype(given.dtype) * _mixed_movement(results[place])
        return [*results[:place], (turned, *others), *results[place + 1 :]]

    return edit


def _mixed_movement(runs: Runs) -> Any:
    """How far the forbidden inputs move those entries that the allowed ones move too."""
    given, forbidden, allowed = map(lax.stop_gradient, runs)
    # XLA may fuse the runs differently, which moves the last digits.
    noise = 1e-6 * (abs(_finite(given)) + jnp.mean(jnp.minimum(abs(_finite(given)), 1)))
    gap = _finite(forbidden - given)
    return jnp.where((abs(gap) > noise) & (abs(_finite(allowed - given)) > noise), gap, 0)


def _finite(array: Any) -> Any:
    return jnp.where(jnp.isfinite(array), array, 0)
