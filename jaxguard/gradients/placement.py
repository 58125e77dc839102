"""Put a new state where its first step would leave it, so that the step compiles once."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxguard._core.meta import is_concrete_array
from jaxguard.gradients.leaves import Keys, PyTree, varying_axes

Tree = TypeVar("Tree")


def placed_like(state: PyTree, params: PyTree) -> PyTree:
    """Shard each copy of a parameter like that parameter, and replicate the rest beside them."""
    owners = dict(jax.tree.leaves_with_path(params))
    home = next((x.sharding for x in owners.values() if _is_committed(x)), None)
    if isinstance(home, NamedSharding):
        home = NamedSharding(home.mesh, PartitionSpec())

    def place(keys: Keys, x: jax.Array) -> Any:
        owner = _owner(keys, x, owners)
        if isinstance(owner, jax.core.Tracer) and jax.typeof(owner).sharding.mesh.auto_axes:
            return sharded_like(x, owner)
        if home is None or not is_concrete_array(x) or _is_committed(x):
            return x
        return jax.device_put(x, owner.sharding if _is_committed(owner) else home)

    return jax.tree.map_with_path(place, state)


def in_places_of(tree: Tree, models: Tree) -> Tree:
    """Each leaf of `tree`, on the devices of its counterpart."""

    def place(x: Any, model: jax.Array) -> Any:
        return jax.device_put(x, model.sharding) if _is_committed(model) else jnp.asarray(x)

    placed: Tree = jax.tree.map(place, tree, models)
    return placed


def sharding_of(x: jax.Array) -> Any:
    return x.sharding if is_concrete_array(x) else jax.typeof(x).sharding


def sharded_like(x: jax.Array, model: jax.Array) -> jax.Array:
    """`x`, tied to the sharding that the compiler gives `model`: Auto axes cannot be read."""
    return jnp.where(False, model.astype(x.dtype), x)


def unaliased(state: PyTree, params: PyTree) -> PyTree:
    """Strongly typed leaves with buffers of their own: no buffer can be donated twice."""
    taken = {id(x) for x in jax.tree.leaves(params)}

    def own(leaf: Any) -> jax.Array:
        x = jnp.asarray(leaf)
        x = jnp.array(x, x.dtype, copy=True) if id(x) in taken or jax.typeof(x).weak_type else x
        taken.add(id(x))
        return x

    return jax.tree.map(own, state)


def per_device(zeros: jax.Array, axis_names: tuple[Any, ...]) -> Any:
    """A copy for each device along the named axes, stacked; inside `shard_map`, this device's."""
    sharding = sharding_of(zeros)
    mesh = sharding.mesh if isinstance(sharding, NamedSharding) else None
    if mesh is None or not set(axis_names) <= set(mesh.axis_names):
        return zeros[None]
    if set(axis_names) <= set(mesh.manual_axes):
        return made_varying(zeros[None], axis_names)
    stacked = NamedSharding(mesh, PartitionSpec(axis_names, *sharding.spec))
    count = math.prod(mesh.shape[name] for name in axis_names)
    if is_concrete_array(zeros):
        return jnp.zeros((count, *zeros.shape), zeros.dtype, device=stacked)
    explicit = stacked if mesh.explicit_axes else None
    return jnp.zeros((count, *zeros.shape), zeros.dtype, out_sharding=explicit)


def made_varying(tree: PyTree, axis_names: Any) -> PyTree:
    """Tell `shard_map` that each device has its own `tree`. Elsewhere this does nothing."""
    tracked = tracked_axes(axis_names)

    def vary(x: jax.Array) -> Any:
        missing = tuple(name for name in tracked if name not in varying_axes(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(vary, tree)


def tracked_axes(axis_names: Any) -> list[Any]:
    """Those for which JAX knows what varies: under `shard_map`, unless `check_vma=False`."""
    return [name for name in axis_names if name in varying_axes(lax.axis_index(name))]


def _is_committed(x: Any) -> bool:
    return is_concrete_array(x) and x.committed


def _owner(keys: Keys, x: jax.Array, owners: Mapping[Keys, Any]) -> Any:
    """The parameter whose path ends the state leaf's path, and whose shape it has."""
    candidates = (owners.get(keys[start:]) for start in range(len(keys) + 1))
    return next((p for p in candidates if p is not None and jnp.shape(p) == x.shape), None)


def axis_tuple(axis_name: Any) -> tuple[Any, ...]:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
