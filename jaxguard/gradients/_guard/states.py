"""Where a `GuardState` comes from: `init`, a checkpoint, or a run without `guard`."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from jaxguard._core.errors import refusal
from jaxguard._core.kinds import AccumulationKind
from jaxguard._core.paths import leaf_path
from jaxguard.gradients._devices import in_places_of, per_device, sharding_of
from jaxguard.gradients._guard.alarms import no_alarm
from jaxguard.gradients._guard.plan import Plan, refuse_unsupported
from jaxguard.gradients._guard.settings import Settings
from jaxguard.gradients._guard.window import origins
from jaxguard.gradients._leaves import Keys, PyTree, checked_scalar, dtype_of, owner_of, real_dtype
from jaxguard.gradients._validation import (
    Leaves,
    by_plain_path,
    in_structure_of,
    plain_path,
    require_fit,
    require_fitting_leaves,
)
from jaxguard.gradients.state import (
    GuardState,
    HistoryState,
    LossScaleState,
    WindowState,
    encoded_names,
)

_BOX = jax.tree_util.GetAttrKey("value")  # An `nnx.Optimizer` keeps each leaf in a variable.
_REMEDY = "restore a state that was saved for these parameters, by a guard with these settings"
# What a saved state may lack: the first layout did, and so does a run without these settings.
_OPTIONAL = (
    ("history", "last_loss"),
    ("history", "alarm"),
    ("scaling", "trusted_scale"),
    ("window", "window_origin"),
    ("window", "window_unit"),
    ("spikes",),
    ("average_params",),
)


def initial_state(settings: Settings, inner: Any, plan: Plan, params: PyTree) -> GuardState:
    """`params` holds the float leaves only."""
    roles = plan.roles
    working = [
        jnp.asarray(x, role.dtype) for x, role in zip(plan.listed(params), roles, strict=True)
    ]
    inner_state = inner.init(plan.tree(working))
    refuse_unsupported(inner_state, settings.accumulates)
    masters = [x if role.has_master else None for x, role in zip(working, roles, strict=True)]
    averages = None
    if settings.average is not None:
        moving = [x if role.moves else None for x, role in zip(working, roles, strict=True)]
        averages = plan.tree(moving, hole=optax.MaskedNode())

    count = jnp.zeros((), jnp.int32)
    real = jnp.zeros((), real_dtype([working[index] for index in plan.trained]))
    history = HistoryState(
        last_outcome=count,
        applied_steps=count,
        skipped_nonfinite=count,
        skipped_empty=count,
        consecutive_skips=count,
        invalid_weights=count,
        last_grad_norm=real,
        leaf_faults=jnp.zeros(plan.slots, jnp.int8),
        last_loss=real,
        alarm=no_alarm(plan.paths),
    )
    return GuardState(
        inner_state=inner_state,
        master_params=plan.tree(masters) if any(role.has_master for role in roles) else None,
        window=_empty_window(settings, plan, working, real) if settings.accumulates else None,
        scaling=_initial_scaling(settings),
        history=history,
        leaf_names=encoded_names([leaf_path("params", keys) for keys in plan.paths]),
        spikes=settings.spikes.init() if settings.spikes else None,
        average_params=averages,
    )


def _empty_window(
    settings: Settings, plan: Plan, working: list[jax.Array], zero: jax.Array
) -> WindowState:
    axes, sums = settings.axis_names, [None] * len(working)
    for index in plan.trained:
        zeros: Any = jnp.zeros_like(working[index])
        sums[index] = per_device(zeros, axes, sharding_of(zeros)) if axes else zeros
    home = sharding_of(working[0]) if axes and working else None
    home = NamedSharding(home.mesh, PartitionSpec()) if isinstance(home, NamedSharding) else None
    return WindowState(
        window_sums=plan.tree(sums, hole=optax.MaskedNode()),
        window_microbatches=jnp.zeros((), jnp.int32),
        window_weight=zero,
        window_value=zero,
        window_leaves=jnp.zeros(plan.slots, bool),
        window_origin=per_device(jnp.zeros(3, jnp.int32), axes, home),
        window_unit=zero,
    )


def _initial_scaling(settings: Settings) -> LossScaleState | None:
    first = settings.dynamic_scale.initial if settings.dynamic_scale else settings.fixed_scale
    if first is None:
        return None
    scale = checked_scalar(first, "loss_scale", jnp.float32, divisor=True)
    if settings.dynamic_scale is None:
        return LossScaleState(scale, scale, None)
    return LossScaleState(scale, scale, jnp.zeros((), jnp.int32), scale)


def members_of(saved: PyTree) -> int | None:
    """How many states `saved` stacks, if it was saved with the axis of a `pmap` or a `vmap`."""
    steps = by_plain_path(saved).get(("history", "applied_steps"))
    return None if dtype_of(steps) is None or not np.ndim(steps) else len(steps)  # type: ignore[arg-type]


def restored(settings: Settings, plan: Plan, saved: PyTree, fresh: GuardState) -> GuardState:
    """The values of `saved`, in the structure and the places of `fresh`."""
    has_origin = ("window", "window_origin") in by_plain_path(saved)
    migrate = functools.partial(_migrated, plan, by_plain_path(fresh))
    state: GuardState = in_structure_of(saved, fresh, "state", _REMEDY, migrate)
    state = state._replace(leaf_names=fresh.leaf_names)
    if state.window and fresh.window:
        window = _resumed(settings, state.window, fresh.window, has_origin)
        state = state._replace(window=window)
    require_fit(state, fresh, "state", _REMEDY)
    return in_places_of(state, fresh)


def _migrated(plan: Plan, wanted: Leaves, leaves: Leaves) -> Leaves:
    """Saved leaves in today's layout. What does not fit is left for the caller to refuse."""

    # NNX has an array in a variable or bare, depending on who saved it and what `init` was given.
    def as_wanted(path: tuple[str, ...]) -> tuple[str, ...]:
        spellings = path, path[:-1] if path[-1:] == ("value",) else (*path, "value")
        return next((spelling for spelling in spellings if spelling in wanted), path)

    leaves = {as_wanted(path): leaf for path, leaf in leaves.items()}
    if ("scaling", "loss_scale") in leaves and ("scaling", "trusted_scale") in wanted:
        leaves.setdefault(("scaling", "trusted_scale"), leaves["scaling", "loss_scale"])
    for part in _OPTIONAL:
        if not any(path[: len(part)] == part for path in leaves):
            leaves |= {path: x for path, x in wanted.items() if path[: len(part)] == part}

    # The first layout kept a master, a sum and wide moments for frozen leaves too.
    roles = dict(zip(map(plain_path, plan.paths), plan.roles, strict=True))
    roles |= {path[:-1]: role for path, role in roles.items() if path[-1:] == ("value",)}
    for path, leaf in list(leaves.items()):
        owner = owner_of(path, roles)
        if owner is None or roles[owner].is_trained or dtype_of(leaf) is None:
            continue
        if path not in wanted and path[0] in ("master_params", "window"):
            del leaves[path]
        elif path in wanted and path[0] == "inner_state":
            leaves[path] = leaf.astype(wanted[path].dtype)
    return leaves | _thawed(plan, wanted, leaves)


def _thawed(plan: Plan, wanted: Leaves, leaves: Leaves) -> Leaves:
    """What leaves need that were frozen, and so had no sum. An open window cannot take them."""
    flags, count = (leaves.get(("window", x)) for x in ("window_leaves", "window_microbatches"))
    if flags is None or np.shape(flags) != (plan.slots,) or np.any(count):  # type: ignore[arg-type]
        return {}
    paths = (plain_path(plan.paths[index]) for index in plan.trained)
    thawed = {path for path in paths if ("window", "window_sums", *path) not in leaves}
    needed = {}
    for path, fresh in wanted.items():
        if owner_of(path, thawed) is not None:
            needed[path] = leaves[path].astype(fresh.dtype) if path in leaves else fresh
    return needed


def _resumed(
    settings: Settings, window: WindowState, fresh: WindowState, has_origin: bool
) -> WindowState:
    """A saved window, for this guard's devices. An open one must be whole and weighted alike."""
    stacked = np.shape(fresh.window_microbatches)
    new = int(fresh.window_origin.shape[-2])
    old = _rows(settings, window, len(stacked))
    if old is None or np.shape(window.window_microbatches) != stacked:
        return window  # The comparison of types will say what is wrong.
    # Under `pmap` each member is a device, and holds one row.
    members = int(np.prod(stacked)) if settings.axis_names else 1
    rows, shape = origins(settings.weighted, new * members), fresh.window_origin.shape
    origin = rows.reshape(shape) if members > 1 else np.broadcast_to(rows, shape)
    if not np.any(window.window_microbatches):
        if has_origin and old == new:
            return window
    else:
        _require_resumable(settings, window, old * members, has_origin)
    window = window._replace(window_origin=origin)
    if old == new:
        return window

    # Without weights each device counts once, and earlier microbatches must count as later ones.
    factor = 1 if settings.weighted else new / old

    def in_first_row(x: Any) -> Any:
        padding = [(0, new - 1)] + [(0, 0)] * (x.ndim - 1)
        return x.__array_namespace__().pad(x.sum(0, keepdims=True) * factor, padding)

    return window._replace(
        window_sums=jax.tree.map(in_first_row, window.window_sums),
        window_weight=window.window_weight * factor,
        window_value=window.window_value * factor,
        window_unit=window.window_unit / factor,
    )


def _rows(settings: Settings, window: WindowState, axis: int) -> int | None:
    """For how many devices the saved sums have a row, or `None` if they do not agree."""
    if not settings.axis_names:
        return 1
    sums = jax.tree.leaves(window.window_sums) or [window.window_origin]
    lengths = {np.shape(x)[axis : axis + 1] for x in sums}
    return None if len(lengths) != 1 or () in lengths else lengths.pop()[0]


def _require_resumable(
    settings: Settings, window: WindowState, devices: int, has_origin: bool
) -> None:
    if has_origin:
        was_weighted, _, spread_over = np.asarray(window.window_origin.max(axis=-2)).reshape(-1, 3)[
            0
        ]
    else:  # Without weights, each device has added 1 for each microbatch.
        per_microbatch = np.max(window.window_weight) / np.max(window.window_microbatches)
        was_weighted = settings.weighted or per_microbatch != devices
        spread_over = devices
    if spread_over != devices:
        raise refusal(
            AccumulationKind.INVALID_STATE,
            f"the open window was spread over {spread_over} devices, but has the sums of {devices}",
            "under pmap, save the state with its device axis, or between windows",
        )
    if bool(was_weighted) != settings.weighted:
        raise refusal(
            AccumulationKind.INVALID_STATE,
            f"the open window's weight is not that of a guard with weighted={settings.weighted}",
            "restore it with the guard that saved it, and close it there with tx.flush",
        )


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
