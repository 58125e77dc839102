"""Run an optimizer so that its state changes only if a condition holds, at no cost in memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxguard._core.body import Body
from jaxguard.gradients.leaves import PyTree, varying_axes


def gated(
    update: Callable[[], tuple[PyTree, PyTree]], state: PyTree, condition: jax.Array
) -> tuple[PyTree, PyTree]:
    """`update()`'s updates, and its new state if `condition` holds or else `state`.

    Selecting at the end would leave the updates reading the old moments while the new ones are
    written over them, and XLA would copy every moment first. So each select goes right behind the
    equation that gives the new leaf, and the updates, unused on a skip, read the selected value.
    """
    closed, (updates, _) = jax.make_jaxpr(update, return_shape=True)()
    body, old_leaves = Body.of(closed), jax.tree.leaves(state)
    first = len(body.jaxpr.outvars) - len(old_leaves)
    pairs = list(zip(body.jaxpr.outvars[first:], old_leaves, strict=True))
    jaxpr, selected = _with_selects(body.jaxpr, pairs, condition)
    results = jax.core.eval_jaxpr(jaxpr, body.consts, condition, *old_leaves)
    new_leaves = [
        new if position in selected else jnp.where(condition, new, old)
        for position, (new, old) in enumerate(zip(results[first:], old_leaves, strict=True))
    ]
    return (
        jax.tree.unflatten(jax.tree.structure(updates), results[:first]),
        jax.tree.unflatten(jax.tree.structure(state), new_leaves),
    )


def _with_selects(
    jaxpr: core.Jaxpr, pairs: list[tuple[Any, Any]], condition: jax.Array
) -> tuple[core.Jaxpr, set[int]]:
    """The jaxpr, now taking the condition and the old leaves; and the leaves that it selects."""
    flag, *olds = (core.Var(jax.typeof(x)) for x in [condition, *(old for _, old in pairs)])
    wanted = {
        new: position
        for position, (new, old) in enumerate(pairs)
        if isinstance(new, core.Var)
        and new.aval == olds[position].aval
        and varying_axes(old) == varying_axes(condition)
    }
    eqns, selected = [], set()
    for eqn in jaxpr.eqns:
        renamed = {var: core.Var(var.aval) for var in eqn.outvars if var in wanted}
        eqns.append(eqn.replace(outvars=[renamed.get(var, var) for var in eqn.outvars]))
        for var, candidate in renamed.items():
            operands: list[Any] = [flag, olds[wanted[var]], candidate]
            eqns.append(
                eqn.replace(
                    invars=operands,
                    outvars=[var],
                    primitive=lax.select_n_p,
                    params={},
                    effects=set(),
                )
            )
            selected.add(wanted[var])
    unnamed = jaxpr.debug_info.with_unknown_names()
    return jaxpr.replace(invars=[flag, *olds], eqns=eqns, debug_info=unnamed), selected
