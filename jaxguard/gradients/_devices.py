"""Fitting a program to its devices: where arrays lie on a mesh, and the forms that XLA fuses.

Nothing here changes a value, but for the sums over a mesh's axes.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxguard._core import versions
from jaxguard._core.errors import refusal
from jaxguard._core.kinds import GradientKind
from jaxguard._core.meta import is_concrete_array
from jaxguard.gradients._leaves import Keys, PyTree, owner_of

Tree = TypeVar("Tree")
Axes: TypeAlias = tuple[Hashable, ...]

SPECS_REMEDY = (
    "pass param_specs= with the parameters' in_specs, which is jax.P() if no parameter is split"
)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
# A GPU sums a row of up to this length in one block of threads, and so in one kernel.
_SHORTEST_ROW, LONGEST_ROW = 256, 16384
_BLOCK = 256


def placed_like(state: PyTree, params: PyTree) -> PyTree:
    """Shard each copy of a parameter like that parameter, and replicate the rest beside them.

    That is where a new state's first step would leave it, so the step compiles once.
    """
    owners = dict(jax.tree.leaves_with_path(params))
    home = next((x.sharding for x in owners.values() if _is_committed(x)), None)
    if isinstance(home, NamedSharding):
        home = NamedSharding(home.mesh, PartitionSpec())

    def place(keys: Keys, x: jax.Array) -> Any:
        path = owner_of(keys, owners)
        owner: Any = None if path is None or jnp.shape(owners[path]) != x.shape else owners[path]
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


def per_device(zeros: jax.Array, axis_names: Axes, sharding: Any) -> Any:
    """A copy for each device along the named axes, stacked; inside `shard_map`, this device's."""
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


def device_count(x: jax.Array) -> int:
    """Over how many devices the compiler may spread `x`."""
    mesh = jax.typeof(x).sharding.mesh
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def varying_axes(x: Any) -> frozenset[Any]:
    """The `shard_map` axes along which `x` differs from device to device, as far as JAX tracks."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def are_bound(axis_names: Axes) -> bool:
    """Whether this runs inside a `shard_map`, `pmap` or `vmap` over these axes."""
    try:
        lax.axis_size(axis_names)
    except NameError:
        return False
    return True


def made_varying(tree: PyTree, axis_names: Any) -> PyTree:
    """Tell `shard_map` that each device has its own `tree`. Elsewhere this does nothing."""
    tracked = tracked_axes(axis_names)

    def vary(x: jax.Array) -> Any:
        missing = tuple(name for name in tracked if name not in varying_axes(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(vary, tree)


def true_along(flag: jax.Array, axis_names: Axes) -> jax.Array:
    """Whether `flag` holds on every device along these axes, so that all of them act alike."""
    failures: jax.Array = lax.psum(made_varying((~flag).astype(jnp.int32), axis_names), axis_names)
    return failures == 0


def tracked_axes(axis_names: Any) -> list[Any]:
    """Those for which JAX knows what varies: under `shard_map`, unless `check_vma=False`."""
    return [name for name in axis_names if name in varying_axes(lax.axis_index(name))]


def untracked_axes() -> list[Any]:
    """The axes of a `shard_map` with `check_vma=False`, where a shard looks like a replica.

    `pmap` is left out: its parameters are replicas, or those of runs that are independent.
    """
    mesh = jax.sharding.get_abstract_mesh()
    split = [name for name in mesh.manual_axes if mesh.shape[name] > 1]
    untracked = [name for name in split if name not in tracked_axes([name])]
    return [] if untracked and versions.is_under_pmap() else untracked


def declared_axes(param_specs: PyTree, paths: Sequence[Keys]) -> list[Axes]:
    """The axes that split each of these leaves, by specs that may stand for whole subtrees."""
    mesh = jax.sharding.get_abstract_mesh()
    specs = dict(jax.tree.leaves_with_path(param_specs))
    axes = []
    for keys in paths:
        spec = next((specs[keys[:n]] for n in range(len(keys) + 1) if keys[:n] in specs), None)
        if not isinstance(spec, PartitionSpec):
            problem = f"param_specs has no PartitionSpec for params{jax.tree_util.keystr(keys)}"
            raise refusal(GradientKind.AMBIGUOUS_SHARDING, problem, SPECS_REMEDY)
        # The compiler sums over the other axes by itself.
        axes.append(tuple(name for name in axes_in(spec) if name in mesh.manual_axes))
    return axes


def axes_in(spec: PartitionSpec) -> list[Hashable]:
    return jax.tree.leaves(spec.partitions)


def _is_committed(x: Any) -> bool:
    return is_concrete_array(x) and x.committed


def axis_tuple(axis_name: Any) -> Axes:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def by_platform(*, cpu: Callable[[], Result], accelerator: Callable[[], Result]) -> Result:
    """The form for the platform that the program is lowered for, which need not be this machine's.

    A CPU kernel has one result, and temporaries are dear there. A GPU kernel can have several
    results, a reduction among them.
    """
    result: Result = lax.platform_dependent(cpu=cpu, default=accelerator)
    return result


def branch(condition: Any, work: Callable[[], Result], idle: Callable[[], Result]) -> Result:
    """`lax.cond`, or Python's `if` in an eager call, where a `cond` would compile every time.

    `idle` hands on what `work` would change in place.
    """
    if not isinstance(condition, jax.core.Tracer) and not versions.is_staging():
        return work() if condition else idle()
    in_usual_order: Callable[[], Result] = functools.partial(lax.cond, condition, work, idle)
    if not versions.BRANCH_ORDER_CAUSES_COPIES:
        return in_usual_order()
    reversed_order = functools.partial(lax.cond, jnp.logical_not(condition), idle, work)
    return by_platform(cpu=in_usual_order, accelerator=reversed_order)


def compiled_when_eager(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`fn` as one program in an eager call. It must not call users' code, which jit would freeze.

    Under a trace it runs as it is, so that Python numbers stay constants.
    """
    compiled = jax.jit(fn)

    @functools.wraps(fn)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result: Result = (fn if versions.is_staging() else compiled)(*args, **kwargs)
        return result

    return run


def computed_once(x: jax.Array) -> jax.Array:
    """`x`, stored. Otherwise XLA repeats all that led to it inside the kernel of every leaf.

    A GPU's compiler respects the barrier. On JAX 0.10's CPU it is gone before fusion, but a
    division is never repeated there.
    """
    is_flag = x.dtype == bool
    number = x.astype(jnp.float32) if is_flag else x
    number /= lax.optimization_barrier(jnp.ones((), number.dtype))
    stored: jax.Array = lax.optimization_barrier(number != 0 if is_flag else number)
    return stored


def disguised(x: jax.Array) -> jax.Array:
    """`x` as a value that XLA knows nothing of, so that it merges no factor or expression with it.

    Merged, the factors 1e-20 and 1e-20 would be 0.
    """
    return jnp.where(lax.optimization_barrier(jnp.array(True)), x, jnp.zeros((), x.dtype))


def after(scalar: jax.Array, earlier: list[jax.Array]) -> jax.Array:
    """`scalar`, not known to XLA until the vectors in `earlier` are."""
    total = lax.stop_gradient(jnp.concatenate(earlier).sum()).astype(scalar.dtype)
    return computed_once(jnp.where(lax.optimization_barrier(jnp.array(False)), total, scalar))


def known_size(x: jax.Array) -> int:
    """0 if it is symbolic."""
    return x.size if isinstance(x.size, int) else 0


def row_axes(x: jax.Array) -> tuple[int, ...]:
    """The last axes, as many as make a row that a GPU reduces well. If none do, all."""
    axes = tuple(range(x.ndim))
    if known_size(x) <= LONGEST_ROW:
        return axes
    start = max(axis for axis in axes if math.prod(x.shape[axis:]) >= _SHORTEST_ROW)
    return axes[start:] if math.prod(x.shape[start:]) <= LONGEST_ROW else axes


def in_shard_rows(x: jax.Array) -> jax.Array:
    """`x` with its last axis cut into rows that each lie on one device, however it is sharded."""
    return x.reshape(*x.shape[:-1], math.gcd(x.shape[-1], device_count(x)), -1)


def reduced_together(parts: Sequence[jax.Array], reduce: Callable[..., jax.Array]) -> jax.Array:
    """Each array reduced to one entry of a vector, in three kernels for all, not one for each."""
    if not any(x.ndim for x in parts):
        return jnp.stack(parts)
    parts = [x.ravel() for x in parts]
    blocks = [-(-x.size // _BLOCK) for x in parts]
    padded = [jnp.pad(x, (0, n * _BLOCK - x.size)) for x, n in zip(parts, blocks, strict=True)]
    joined = lax.optimization_barrier(jnp.concatenate(padded))
    by_block = reduce(joined.reshape(-1, _BLOCK), axis=1)
    owners = np.repeat(np.arange(len(parts), dtype=np.int32), blocks)
    is_own = jnp.arange(len(parts))[:, None] == owners[None]
    return reduce(jnp.where(is_own, by_block[None], jnp.zeros((), by_block.dtype)), axis=1)
