"""A `GuardState` with values from elsewhere: a checkpoint, or a run without `guard`."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxguard._core.paths import leaf_path
from jaxguard.gradients.fit import in_structure_of, require_fit, require_fitting_leaves
from jaxguard.gradients.leaves import Keys, PyTree, dtype_of
from jaxguard.gradients.placement import in_places_of
from jaxguard.gradients.settings import Settings
from jaxguard.gradients.state import GuardState, WindowState

_BOX = jax.tree_util.GetAttrKey("value")  # An `nnx.Optimizer` keeps each leaf in a variable.


def restored(settings: Settings, saved: PyTree, fresh: GuardState) -> GuardState:
    """The values of `saved`, in the structure and the places of `fresh`."""
    remedy = "restore a state that was saved for these parameters, by a guard with these settings"
    state: GuardState = in_structure_of(saved, fresh, "state", remedy)
    state = state._replace(leaf_names=fresh.leaf_names)
    if settings.axis_names and state.window and fresh.window:
        state = state._replace(window=_regrouped(settings, state.window, fresh.window))
    require_fit(state, fresh, "state", remedy)
    return in_places_of(state, fresh)


def adopted(inner_state: PyTree, fresh: GuardState) -> GuardState:
    """`fresh` with the values of `inner_state`, which may come from a chain with more links."""
    theirs, ours = _by_field(inner_state), _by_field(fresh.inner_state)
    remedy = "adopt the state of the optimizer that guard wraps, for these parameters"
    require_fitting_leaves(theirs, ours, remedy, any_float=True)
    leaves = [jnp.array(theirs[path], leaf.dtype) for path, leaf in ours.items()]
    inner_state = jax.tree.unflatten(jax.tree.structure(fresh.inner_state), leaves)
    counts = [count for _, count in optax.tree.get_all_with_path(inner_state, "count")]
    history = fresh.history._replace(applied_steps=jnp.array([*counts, 0][0], jnp.int32))
    return in_places_of(fresh._replace(inner_state=inner_state, history=history), fresh)


def _regrouped(settings: Settings, window: WindowState, fresh: WindowState) -> WindowState:
    """A window whose sums have a row for each device of one mesh, for another mesh."""
    before, after = (
        {jnp.shape(x)[:1] for x in jax.tree.leaves(w.window_sums) if dtype_of(x) is not None}
        for w in (window, fresh)
    )
    if before == after or len(before) != 1 or () in before:
        return window  # If the rows make no sense, the comparison of types will say so.
    ((old,),), ((new,),) = before, after
    # Without weights each device counts once, and earlier microbatches must count as later ones.
    factor = 1 if settings.weighted else new / old

    def in_first_row(x: Any) -> Any:
        padding = [(0, new - 1)] + [(0, 0)] * (x.ndim - 1)
        return x.__array_namespace__().pad(x.sum(0, keepdims=True) * factor, padding)

    return window._replace(
        window_sums=jax.tree.map(in_first_row, window.window_sums),
        window_weight=window.window_weight * factor,
        window_value=window.window_value * factor,
    )


def _by_field(state: PyTree) -> dict[str, Any]:
    """Leaves by their paths within their own link. Links with a field in common are numbered."""

    def is_position(key: Any) -> bool:
        return isinstance(key, jax.tree_util.SequenceKey)

    def field(keys: Keys) -> str:
        keys = keys[:-1] if keys[-1:] == (_BOX,) else keys
        return leaf_path("state", tuple(itertools.dropwhile(is_position, keys)))

    leaves: dict[str, Any] = {}
    for keys, leaf in jax.tree.leaves_with_path(state):
        name = field(keys)
        spellings = itertools.chain([name], (f"{name} #{n}" for n in itertools.count(2)))
        leaves[next(s for s in spellings if s not in leaves)] = leaf
    return leaves
