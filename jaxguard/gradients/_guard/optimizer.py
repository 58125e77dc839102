"""Running the inner optimizer on a window's mean, and taking only the finite part of its update.

A half-precision parameter has a master: a full-precision copy, in which small updates add up.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxguard._core import markers
from jaxguard.gradients._devices import (
    LONGEST_ROW,
    Axes,
    after,
    by_platform,
    compiled_when_eager,
    device_count,
    in_shard_rows,
    known_size,
    reduced_together,
    row_axes,
)
from jaxguard.gradients._guard.plan import Plan, shaped_for_inner
from jaxguard.gradients._guard.settings import STATIC, Settings
from jaxguard.gradients._guard.skipping import Verdict, gated
from jaxguard.gradients._leaves import PyTree, owner_of, times
from jaxguard.gradients._norm import Rescaling
from jaxguard.gradients._validation import in_types_of

# One below the largest, since the rounding of an update may overshoot by half of that spacing.
_LARGEST_SAFE_FLOAT16 = 65472.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Frame:
    """What a call works on. Its lists, like all in this module, have an entry for each float leaf.

    Attributes:
        params: If the caller gave none, these only have their types.
        applies: Whether the caller wants the new parameters, and not the updates.
        shard_axes: The axes of a `shard_map` over which each leaf is split.
    """

    settings: Settings
    plan: Plan
    params: list[jax.Array]
    has_params: bool = dataclasses.field(metadata=STATIC)
    applies: bool = dataclasses.field(metadata=STATIC)
    shard_axes: tuple[Axes, ...] = dataclasses.field(metadata=STATIC)

    @property
    def is_sharded(self) -> bool:
        """Whether a reduction of a leaf may be a collective. None is put into a branch.

        A GPU's host would have to wait for the condition, and could not queue up what follows.
        """
        return any(self.shard_axes) or any(device_count(x) > 1 for x in self.params)


class Optimized(NamedTuple):
    """All that only a sound window changes. An entry that is not needed is `None`.

    Attributes:
        params: The parameters that move, if the caller wants them.
        steps: Their updates, if it wants those. They are written over the window's sums, which are
            spent by then, so no buffer is allocated.
    """

    inner_state: PyTree
    masters: list[Any]
    averages: list[Any]
    params: list[Any]
    steps: list[Any]


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The user's optimizer, and the keywords of this call for it."""

    inner: Any
    extra: Mapping[str, Any]
    takes_value: bool

    def run(
        self,
        frame: Frame,
        before: Optimized,
        sums: Sequence[Any],
        present: Sequence[Any],
        value: jax.Array | None,
        verdict: Verdict,
        *,
        may_be_unsound: bool,
    ) -> tuple[Optimized, Any]:
        """The results, and what `withheld_leaves` needs to tell whose update was not finite.

        Args:
            present: Whether any microbatch of the window had a gradient for the leaf.
            verdict: If it is traced, a skip is made here, by selecting. Even in a branch for sound
                windows a GPU needs those selects, to give each leaf one kernel.
        """
        plan = frame.plan
        sound = verdict.is_sound if isinstance(verdict.is_sound, jax.core.Tracer) else None
        doubt = sound if may_be_unsound else None
        means, precise = _in_work_dtypes(frame, before.masters, sums, verdict.to_mean, doubt)
        extra = dict(self.extra)
        if value is not None and self.takes_value:
            extra["value"] = value

        def update() -> tuple[list[Any], PyTree]:
            state = self._restarted(before.inner_state, plan.tree(precise), verdict.restarts)
            params = plan.tree(precise) if frame.has_params else None
            grads = shaped_for_inner(plan.tree(means))
            with jax.named_scope(markers.GUARD_OPTIMIZER_SCOPE):
                updates, state = self.inner.update(grads, state, params, **extra)
            state = _held_where_absent(plan, before.inner_state, state, present)
            proposed = zip(plan.listed(updates), plan.roles, strict=True)
            return [x if role.moves else None for x, role in proposed], state

        if sound is None:
            updates, inner_state = update()
            twins = updates
        else:
            updates, twins, inner_state = gated(update, before.inner_state, sound)
        present = [None if flag is True else flag for flag in present]
        before = before._replace(inner_state=None)
        result, withheld = _taken(frame, before, precise, updates, twins, present, sound)
        return result._replace(inner_state=inner_state), withheld

    def _restarted(self, state: PyTree, params: PyTree, restarts: jax.Array) -> PyTree:
        """After an update that was not finite, the entries that it spoilt begin again.

        A momentum behind the learning rate would stay infinite. Mending it as it is next read costs
        no pass of its own.
        """
        if not isinstance(restarts, jax.core.Tracer) and not restarts:
            return state

        def mended(x: jax.Array, initial: Any) -> jax.Array:
            if not jnp.issubdtype(x.dtype, jnp.inexact):
                return x
            result: jax.Array = _mended(x, jnp.asarray(initial, x.dtype), restarts)
            return result

        return jax.tree.map(mended, state, self.inner.init(params))


@jax.jit(inline=True)  # Traced once for each shape, as the other functions of one leaf are.
def _mended(x: jax.Array, initial: jax.Array, restarts: jax.Array) -> jax.Array:
    if jax.typeof(x).sharding != jax.typeof(initial).sharding:
        initial += jnp.zeros_like(x)
    return jnp.where(restarts & ~jnp.isfinite(x), initial, x)


def _held_where_absent(plan: Plan, old: PyTree, new: PyTree, present: Sequence[Any]) -> PyTree:
    """The new state, but for that of leaves which had no gradient: they took no step."""
    new = in_types_of(old, new)
    if all(flag is True for flag in present):
        return new
    flags = dict(zip(plan.paths, present, strict=True))

    def held(keys: Any, before: jax.Array, proposed: jax.Array) -> jax.Array:
        owner = owner_of(keys, flags)
        flag = True if owner is None else flags[owner]
        return proposed if flag is True else jnp.where(flag, proposed, before)

    return jax.tree.map_with_path(held, old, new)


@compiled_when_eager
def _in_work_dtypes(
    frame: Frame,
    masters: Sequence[Any],
    sums: Sequence[Any],
    to_mean: Rescaling,
    sound: jax.Array | None,
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The gradients and the parameters as the optimizer gets them."""
    means, precise = [], []
    for role, x, master, total in zip(frame.plan.roles, frame.params, masters, sums, strict=True):
        precise.append(x.astype(role.dtype) if master is None else precise_value(x, master))
        if total is None:
            means.append(jnp.zeros_like(precise[-1]))
        else:  # A line search would not end on a NaN.
            means.append(to_mean(total) if sound is None else jnp.where(sound, to_mean(total), 0))
    return means, precise


class _Proposal(NamedTuple):
    """The update of one leaf. `start` is its master's precise value, or else the parameter."""

    parameter: jax.Array | None
    start: jax.Array | None
    update: jax.Array

    @property
    def end(self) -> jax.Array:
        assert self.start is not None and self.parameter is not None
        # Rounded last: in half precision, a long step would miss a value near zero.
        wide = max(self.start.dtype, self.update.dtype, key=lambda dtype: dtype.itemsize)
        start, update = self.start.astype(wide), self.update.astype(wide)
        return moved(start, update, self.parameter.dtype).astype(self.start.dtype)

    @property
    def is_finite(self) -> jax.Array:
        """For each entry. One that was infinite before, as a mask's can be, may stay so."""
        if self.start is None:
            return jnp.isfinite(self.update)
        end = self.end
        return jnp.isfinite(end) | (end == self.start)


@jax.jit(inline=True)
def _is_withheld(proposal: _Proposal) -> jax.Array:
    return ~proposal.is_finite


@jax.jit(inline=True, static_argnames="as_step")
def _finite_part(proposal: _Proposal, sound: jax.Array | None, as_step: bool) -> jax.Array:
    """The new value, or the step to it."""
    wanted, otherwise = (proposal.update, 0) if as_step else (proposal.end, proposal.start)
    is_taken = proposal.is_finite if as_step else jnp.isfinite(wanted)
    return jnp.where(is_taken if sound is None else is_taken & sound, wanted, otherwise)  # type: ignore[arg-type]


@compiled_when_eager
def _taken(
    frame: Frame,
    before: Optimized,
    precise: Sequence[jax.Array],
    updates: Sequence[Any],
    twins: Sequence[Any],
    present: Sequence[Any],
    sound: jax.Array | None,
) -> tuple[Optimized, Any]:
    """Move by the finite entries of `updates`, and find the leaves that had others."""
    moving, roles = frame.plan.moving, frame.plan.roles
    if not moving:
        return before, none_withheld(frame)

    def proposal(index: int, update: Any) -> _Proposal:
        x = frame.params[index]
        update = jnp.zeros_like(precise[index]) if update is None else update
        update = update.astype(roles[index].dtype)
        update = update if present[index] is None else jnp.where(present[index], update, 0)
        if not frame.has_params:
            return _Proposal(None, None, update)
        return _Proposal(x, precise[index] if roles[index].has_master else x, update)

    # From the twins, since XLA would store an update that is read here as well.
    flags = [_is_withheld(proposal(index, twins[index])) for index in moving]
    withheld: Any
    if frame.is_sharded:
        withheld = list(map(any_within_shards, flags))
    else:
        withheld = by_platform(
            cpu=lambda: cpu_any(flags), accelerator=lambda: accelerator_any(flags)
        )
        if sound is not None:
            # A CPU writes the parameters in place only if nothing is left to read them.
            at_once = sound
            sound = by_platform(cpu=lambda: after(at_once, [withheld]), accelerator=lambda: at_once)

    result = Optimized(None, *map(list, before[1:]))
    for index in moving:
        each = proposal(index, updates[index])
        as_step = not frame.applies and not roles[index].has_master
        new = _finite_part(each, sound, as_step)
        if as_step:
            result.steps[index] = new
        if roles[index].has_master:
            result.masters[index] = new
        if frame.applies:
            result.params[index] = new.astype(frame.params[index].dtype)
        if (average := result.averages[index]) is not None:
            value = each._replace(update=new).end if as_step else new
            result.averages[index] = _averaged(average, value, frame.settings.average, sound)
    return result, withheld


def none_withheld(frame: Frame) -> Any:
    """What `Optimizer.run` gives beside its results if every update is finite."""
    params = [frame.params[index] for index in frame.plan.moving]
    if frame.is_sharded and params:
        return [jnp.zeros_like(any_within_shards(jnp.isnan(x))) for x in params]
    return jnp.zeros(max(len(params), 1), bool)


def withheld_leaves(frame: Frame, withheld: Any) -> jax.Array:
    """For each leaf that moves, whether an entry of its update was not finite."""
    if not isinstance(withheld, list):
        return jnp.asarray(withheld)
    axes = [frame.shard_axes[index] for index in frame.plan.moving]
    # As floats, since XLA then combines their collectives.
    return (
        jnp.stack(
            [
                lax.psum(x.sum(dtype=jnp.float32), each)
                for x, each in zip(withheld, axes, strict=True)
            ]
        )
        > 0
    )


def _averaged(average: jax.Array, value: jax.Array, decay: Any, sound: Any) -> jax.Array:
    value = value.astype(average.dtype)
    # Equal values are left alone, since infinite ones would give NaN.
    moves = value != average if sound is None else sound & (value != average)
    return jnp.where(moves, average + times(value - average, 1 - decay), average)


@compiled_when_eager
def updates_of(frame: Frame, result: Optimized, is_sound: jax.Array) -> list[Any]:
    """What `optax.apply_updates` has to add to each parameter that moves, in its dtype."""
    updates: list[Any] = [None] * len(frame.params)
    for index in frame.plan.moving:
        x, master = frame.params[index], result.masters[index]
        step = result.steps[index]
        if master is not None:  # An infinite parameter that stays so has no step to take.
            step = jnp.where(jnp.isfinite(x), step_towards(x, master), 0)
        updates[index] = jnp.where(is_sound, step, 0).astype(x.dtype)
    return updates


def accelerator_any(flags: Sequence[jax.Array]) -> jax.Array:
    """For each of these boolean arrays, which lie on one device, whether any entry is set."""
    return reduced_together(
        [
            x.any(row_axes(x))
            if known_size(x) > LONGEST_ROW or not known_size(x)
            else lax.optimization_barrier(x)
            for x in flags
        ],
        jnp.any,
    )


def cpu_any(flags: Sequence[jax.Array]) -> jax.Array:
    """The same, without storing them."""
    first, second = zip(*map(_any_in_pairs, flags), strict=True)
    return jnp.stack(first) | jnp.stack(second)


@jax.jit(inline=True)  # Traced once for each shape.
def _any_in_pairs(flags: jax.Array) -> tuple[jax.Array, jax.Array]:
    """XLA fuses a reduction with its operand only if it is one of pairs, and all of it is used."""

    def either(pair: Any, axes: Sequence[int]) -> Any:
        return lax.reduce(pair, (False, False), lambda a, b: (a[0] | b[0], a[1] | b[1]), axes)

    pair = flags, jnp.zeros_like(flags)
    if flags.ndim:
        pair = either(pair, row_axes(flags))  # The rows are shared out among the cores.
    if pair[0].ndim:
        pair = either(pair, tuple(range(pair[0].ndim)))
    return pair


def any_within_shards(flags: jax.Array) -> jax.Array:
    """`flags`, reduced as far as that needs no collective. A few are not worth a kernel."""
    return in_shard_rows(flags).any(-1) if known_size(flags) > LONGEST_ROW else flags


def precise_value(parameter: jax.Array, master: jax.Array) -> jax.Array:
    """The master where it still rounds to the parameter. Elsewhere the user has changed that."""
    stored = parameter.astype(master.dtype)
    return jnp.where(_rounded(master, parameter.dtype) == stored, master, stored)


def moved(master: jax.Array, update: jax.Array, dtype: Any) -> jax.Array:
    """`master + update`, stopping short of where a parameter of `dtype` would be infinite.

    An update that is not finite still shows in the result.
    """
    if dtype != jnp.float16:
        return master + update
    limit = jnp.maximum(jnp.abs(master), _LARGEST_SAFE_FLOAT16)
    return jnp.where(jnp.isfinite(update), jnp.clip(master + update, -limit, limit), jnp.nan)


def step_towards(parameter: jax.Array, master: jax.Array) -> jax.Array:
    """The update that takes the parameter to the value nearest to its master."""
    step = _rounded(master, parameter.dtype) - parameter.astype(master.dtype)
    if parameter.dtype != jnp.float16:
        return step
    return jnp.clip(step, -_LARGEST_SAFE_FLOAT16, _LARGEST_SAFE_FLOAT16)


def _rounded(x: jax.Array, dtype: Any) -> jax.Array:
    """`x.astype(dtype).astype(x.dtype)`, which XLA is free to leave out."""
    if jnp.iscomplexobj(x):
        return lax.complex(_rounded(x.real, dtype), _rounded(x.imag, dtype))
    narrow, wide = jnp.finfo(dtype), jnp.finfo(x.dtype)
    normal = lax.reduce_precision(x, int(wide.nexp), int(narrow.nmant))
    if narrow.nexp == wide.nexp:
        return normal
    # float16's subnormals, below 6e-5, are evenly spaced, and real weights lie among them.
    spacing = float(narrow.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(narrow.tiny), jnp.round(x / spacing) * spacing, normal)
