"""`guard`: one wrapper that makes any Optax optimizer safe to accumulate, clip and skip with."""

import dataclasses
import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxguard._core import markers, versions
from jaxguard._core.errors import refusal
from jaxguard._core.kinds import GradientKind
from jaxguard.gradients._accumulation import Addition, Viewer, accumulated, divisor_of
from jaxguard.gradients._devices import axis_tuple, tracked_axes, true_along, untracked_axes
from jaxguard.gradients._differentiation.losses import step_weight
from jaxguard.gradients._differentiation.objective import (
    Evaluation,
    Objective,
    differentiable_leaves,
    require_loss_function,
)
from jaxguard.gradients._guard.calls import CheckedCall, GuardMethods, overwrites, require_state
from jaxguard.gradients._guard.settings import (
    DynamicLossScale,
    Settings,
    SpikeSkipping,
    require_every,
)
from jaxguard.gradients._guard.states import adopted, members_of, restored
from jaxguard.gradients._guard.window import (
    Closing,
    Microbatch,
    closed_if_due,
    extended,
    flags,
    next_addition,
    stepped,
    weighed,
)
from jaxguard.gradients._leaves import Keys, PyTree, checked_dtype, float_leaves, is_overwritten
from jaxguard.gradients._models import Unboxed, model_of, optimizer_specs, took_batch
from jaxguard.gradients._validation import mark_gradient
from jaxguard.gradients.state import GuardState, WindowState


def guard(
    inner: optax.GradientTransformation,
    *,
    every: ArrayLike | Callable[[Any], ArrayLike] = 1,
    weighted: bool = False,
    clip: ArrayLike | None = None,
    loss_scale: ArrayLike | Literal["dynamic"] | DynamicLossScale | None = None,
    skip_spikes: bool | SpikeSkipping = False,
    average: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    warn: bool = True,
    axis_name: Hashable | tuple[Hashable, ...] | None = None,
    param_specs: PyTree = None,
) -> "GuardedTransformation":
    """Validate gradients, accumulate them, clip, skip what is not finite, and then run `inner`.

    It takes the true, unscaled gradient of each microbatch's mean loss. `inner` runs once a
    window, on the weighted mean. Parameters that `inner` freezes are left out of all this.

    Args:
        inner: Any Optax optimizer. It sees parameters and gradients in the work dtype.
        every: The microbatches in a window, or a function of the steps applied that gives them.
        weighted: Whether each call brings a `weight=`, such as its count of tokens.
        clip: The largest global norm of a window's mean gradient.
        loss_scale: A number, `"dynamic"` or a `DynamicLossScale`.
        skip_spikes: Whether to skip a window whose gradient norm or loss is far above its recent
            level. A `SpikeSkipping` says how far.
        average: The decay, for each applied window, of a moving average of the parameters.
        dtype: The work dtype: by default float32, or a parameter's wider type.
        warn: Whether a stalled run logs warnings.
        axis_name: The axis of `shard_map` or `pmap` along which devices hold different data.
        param_specs: The parameters' `in_specs`, for a `shard_map` with `check_vma=False`.

    >>> import jax.numpy as jnp
    >>> tx, params = guard(optax.sgd(1.0), every=2, weighted=True), jnp.zeros(())
    >>> state = tx.init(params)
    >>> params, state, _ = tx.step(jnp.multiply, params, state, 4.0, weight=3)
    >>> params, state, _ = tx.step(jnp.multiply, params, state, 8.0, weight=1)
    >>> float(params)
    -5.0
    """
    if not all(callable(getattr(inner, name, None)) for name in ("init", "update")):
        raise TypeError(f"guard wraps an optimizer, such as optax.adam(1e-3), not {inner!r}")
    if not isinstance(skip_spikes, bool | SpikeSkipping):
        raise TypeError(f"skip_spikes is a bool or a jaxguard.SpikeSkipping, not {skip_spikes!r}")
    require_every(every)
    if isinstance(loss_scale, str) and loss_scale == "dynamic":
        loss_scale = DynamicLossScale()
    dynamic_scale = loss_scale if isinstance(loss_scale, DynamicLossScale) else None
    settings = Settings(
        clip=clip,
        fixed_scale=None if dynamic_scale else loss_scale,  # type: ignore[arg-type]
        average=average,
        dynamic_scale=dynamic_scale,
        spikes=SpikeSkipping() if skip_spikes is True else skip_spikes or None,
        # An array that holds 1 has a window too: it may be traced next.
        accumulates=not (isinstance(every, numbers.Integral) and every == 1),
        weighted=weighted,
        dtype=checked_dtype(dtype),
        warn=warn,
        axis_names=axis_tuple(axis_name),
    )
    settings.require_usable()
    methods = GuardMethods(settings, optax.with_extra_args_support(inner), every, param_specs)
    return GuardedTransformation(methods.init, methods.update)


class GuardedTransformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """What `guard` returns: Optax's `init` and `update`, and the methods below.

    `init(params)` gives a state whose types never change, so a step is traced only once.

    `update(grads, state, params, ...)` gives `(updates, state)` as in Optax, and takes the keywords
    of `apply`. The updates have their parameter's dtype, and are zero until a window closes. It is
    slower than `apply`, because `optax.apply_updates` then rewrites the parameters on every call.
    In a chain its keywords may be meant for another link, so it refuses only those that look like a
    misspelling of its own, such as `weights=`.

    The methods that take `params` and `state` also take an NNX model and its `nnx.Optimizer`, and
    change them in place. Without jit, the inner optimizer runs as plain Python, so a learning rate
    that Python computes is followed.
    """

    @property
    def _guard(self) -> GuardMethods:
        # This is a pytree of two functions, and rebuilding it would lose any other attribute.
        owner: GuardMethods = self.update.__self__
        return owner

    def step(
        self,
        loss_fn: Callable[..., Any],
        params: PyTree,
        state: Any,
        *args: Any,
        weight: ArrayLike | Callable[..., ArrayLike] | None = None,
        has_aux: bool = False,
        flush: ArrayLike = False,
        extra: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> tuple[PyTree, Any, Any]:
        """Train on one microbatch, and give the new `(params, state, loss)`.

        It differentiates `loss_fn(params, *args, **kwargs)` by the leaves that are trained, at the
        current loss scale, adds the gradients to the window, and applies a window that is full.

        With `every` above 1, each gradient is added to its sum inside the backward pass, so no
        whole gradient is ever stored. A recorder that measures gradients needs them whole, and the
        sums may then round differently.

        Args:
            loss_fn: Gives the microbatch's mean loss, or `(loss, aux)`. With an `axis_name` that is
                each device's own, and the loss that comes back is the weighted mean of all.
            params: A tree of arrays, an Equinox model, or NNX models.
            state: What `init` or the last call gave, or an `nnx.Optimizer` around this guard.
            weight: What the loss is a mean over, or a function of `*args` that gives it. A guard
                that is not `weighted` takes none, and weighs a masked mean by its own count.
            has_aux: Whether `loss_fn` gives a pair. The last result is then `(loss, aux)`.
            flush: Whether to close the window after this microbatch.
            extra: Keywords for the inner optimizer. It gets the window's mean loss as `value`.
        """
        weight = weight(*args) if callable(weight) else weight
        keywords = {"weight": weight, "flush": flush, **(extra or {})}
        return trained_once(self._guard, loss_fn, has_aux, params, state, args, kwargs, keywords)

    def apply(self, grads: PyTree, state: Any, params: PyTree, **extra: Any) -> tuple[PyTree, Any]:
        """`update` and `optax.apply_updates` in one, touching `params` only once a window.

        It gives the new `(params, state)`, for gradients that you have computed yourself. Its
        keywords:

        - `weight` and `flush` are those of `step`. `flush` may be traced.
        - `value` is the microbatch's loss. It is averaged like the gradients, and then serves
          `status`, the loss scale, the test for spikes and the inner optimizer.
        - Any other goes to the inner optimizer, from the call that closes the window. A number or
          an array that the optimizer does not read is refused.
        """
        plain = Unboxed(params, state, takes_objects=False)
        grads = plain.like_params(grads)
        return plain.boxed(*self._guard.apply(grads, plain.state, plain.params, extra))

    def flush(
        self, state: Any, params: PyTree, *, with_value: bool = False, **extra: Any
    ) -> tuple[PyTree, Any]:
        """Close a short last window, if one is open, and give the new `(params, state)`.

        `with_value` passes the window's mean loss to an optimizer that cannot do without it.
        """
        if not self._guard.settings.accumulates:
            return params, state
        plain = Unboxed(params, state, takes_objects=True)
        return plain.boxed(*self._guard.flush(plain.state, plain.params, with_value, extra))

    def averaged(self, state: Any, params: PyTree) -> PyTree:
        """`params` with the values of their moving average. For NNX, a `State` of those values."""
        plain = Unboxed(params, state, takes_objects=True)
        return self._guard.averaged(plain.state, plain.params)

    def adopt(self, inner_state: PyTree, params: PyTree) -> GuardState:
        """Like `init`, but go on from the state of a run of the inner optimizer without `guard`."""
        return adopted(inner_state, self._guard.init(params))

    def restore(self, saved: PyTree, params: PyTree) -> GuardState:
        """A checkpoint's state, checked leaf by leaf and placed as `init(params)` would be.

        `saved` is a `GuardState` or the dicts and lists that a checkpointer makes of one. It may
        come from another mesh or an earlier release. If it has the device axis of a `pmap`, then
        `params` have it too.
        """
        guard = self._guard
        if members_of(saved) is None:
            return restored(guard.settings, guard.plan(params), saved, guard.init(params))
        member = jax.tree.map(lambda x: jax.device_get(x)[0], params)
        fresh = jax.vmap(guard.init)(jax.device_get(params))
        return restored(guard.settings, guard.plan(member), saved, fresh)

    @property
    def state_specs(self) -> GuardState:
        """The state's `in_specs` and `out_specs` for a `shard_map` over replicated parameters."""
        settings = self._guard.settings
        shared: Any = PartitionSpec()
        own: Any = PartitionSpec(settings.axis_names)
        specs = GuardState(*[shared] * len(GuardState._fields))
        if not settings.accumulates:
            return specs
        window = WindowState(*[shared] * len(WindowState._fields))
        return specs._replace(window=window._replace(window_sums=own, window_origin=own))

    @property
    def nnx_specs(self) -> Any:
        """The same for an `nnx.Optimizer` around this guard, as `nnx.shard_map` takes them."""
        return optimizer_specs(PartitionSpec(self._guard.settings.axis_names))


def trained_once(
    guard: GuardMethods,
    loss_fn: Callable[..., Any],
    has_aux: bool,
    params: PyTree,
    state: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    keywords: Mapping[str, Any],
) -> tuple[PyTree, Any, Any]:
    require_loss_function(loss_fn)
    plain = Unboxed(params, state, takes_objects=True)
    require_state(plain.state)
    if isinstance(params, optax.LookaheadParams):
        raise TypeError("with optax.lookahead, differentiate params.fast and call tx.apply")
    model = model_of(params, args, kwargs, state, with_arrays=False)
    owners = dict(jax.tree.leaves_with_path(plain.params))
    can_have_gradient = dict(zip(owners, differentiable_leaves(plain.params), strict=True))
    floats = jax.tree.map_with_path(
        lambda keys, x: None if type(x) is float and not can_have_gradient[keys] else x,
        float_leaves(plain.params),
    )
    with jax.named_scope(markers.GUARD_SCOPE):
        call = guard.call(plain.state, floats, keywords)
    wanted = dict(zip(call.frame.plan.paths, call.wanted, strict=True))
    is_free = [can_have_gradient[k] and wanted.get(k, is_overwritten(k)) for k in owners]
    scale = plain.state.scaling.loss_scale if plain.state.scaling else None
    objective = Objective.of(model, loss_fn, has_aux, scale, guard.settings.axis_names, is_free)
    _require_whole_gradients(objective)
    if guard.settings.accumulates or guard.settings.axis_names:
        call = dataclasses.replace(call, weight=step_weight(objective, call.weight))
    paths = [keys for keys, flag in zip(owners, is_free, strict=True) if flag]

    adds_inside = plain.state.window is not None and versions.is_staging()
    run = _adding_inside if adds_inside else _adding_afterwards
    results, new_state, grads, (loss, aux, changes) = run(call, objective, paths, plain.state)

    with jax.named_scope(markers.GUARD_SCOPE):
        new_params = call.with_results(plain.params, results, overwrites(grads.get, owners))
        model.commit(
            model.screened(
                changes, model.held, lambda: true_along(took_batch(new_state), objective.axis_names)
            )
        )
        loss = _over_devices(call, plain.state, loss)
    return *plain.boxed(new_params, new_state), (loss, aux) if has_aux else loss


def _require_whole_gradients(objective: Objective) -> None:
    """Where JAX does not track what varies, summing gradients over devices is left to users."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    others = tuple(name for name in manual if name not in objective.axis_names)
    unclear: Any = [name for name in untracked_axes() if name in others]
    if not unclear and others and not tracked_axes(others):  # Under pmap, runs may be independent.
        model = objective.model
        unclear = objective.reduced_axes(others, model.held, model.args, model.kwargs)
    if unclear:
        raise refusal(
            GradientKind.AMBIGUOUS_SHARDING,
            f"JAX does not track {unclear[0]!r} here, so it would not sum the gradients along it",
            "make it the guard's axis_name, or use check_vma=True, or else reduce the gradients "
            "yourself and call tx.apply",
        )


def _adding_afterwards(
    call: CheckedCall, objective: Objective, paths: list[Keys], state: GuardState
) -> tuple[list[Any], GuardState, dict[Keys, Any], Evaluation]:
    model, plan = objective.model, call.frame.plan
    scaled, evaluation = objective.gradients(model.held, model.args, model.kwargs)
    grads = dict(
        zip(paths, objective.rescaled(scaled, Addition().over(objective.scale)), strict=True)
    )
    with jax.named_scope(markers.GUARD_SCOPE):
        marked = [
            mark_gradient(keys, grads[keys]) if keys in grads else None for keys in plan.paths
        ]
        batch = Microbatch(marked, [True] * len(marked), call.weight, evaluation.loss)
        results, state = stepped(call.frame, call.optimizer, state, batch, call.every, call.flush)
    return results, state, grads, evaluation


def _adding_inside(
    call: CheckedCall, objective: Objective, paths: list[Keys], state: GuardState
) -> tuple[list[Any], GuardState, dict[Keys, Any], Evaluation]:
    frame, model, window = call.frame, objective.model, state.window
    assert window is not None
    before = dict(zip(frame.plan.paths, frame.plan.listed(window.window_sums), strict=True))
    with jax.named_scope(markers.GUARD_SCOPE):
        weight = weighed(frame.settings, state.history, call.weight, window)
        addition = next_addition(window, weight).over(objective.scale)
        # With an axis_name a sum is this device's row of a stack.
        sums = [before.get(keys) for keys in paths]
        sums = jax.tree.map(lambda x: x[0], sums) if frame.settings.axis_names else sums

    added, evaluation = accumulated(
        lambda: objective.gradients(model.held, model.args, model.kwargs),
        sums,
        addition,
        _recorders_viewers(objective, paths),
    )

    with jax.named_scope(markers.GUARD_SCOPE):
        grads = dict(zip(paths, added, strict=True))
        sums = [
            None if total is None else grads.get(keys, total).reshape(total.shape)
            for keys, total in before.items()
        ]
        present = [True] * len(sums)
        window = extended(frame, window, weight, sums, flags(present), evaluation.loss)
        state = state._replace(history=weight.history, window=window)
        closing = Closing(present, True, call.every, call.flush, adds_now=False)
        results, state = closed_if_due(frame, call.optimizer, state, closing)
    return results, state, grads, evaluation


def _recorders_viewers(objective: Objective, paths: list[Keys]) -> list[Viewer]:
    """What shows each gradient, without its loss scale, to a recorder that is watching."""
    if not markers.is_listening(markers.Gradient):
        return []
    unscaling = Addition().over(objective.scale)

    def viewer(keys: Keys, dtype: Any) -> Viewer:
        return Viewer(
            whole=lambda x: mark_gradient(keys, unscaling.term(x, dtype)),
            layer=lambda x: mark_gradient(keys, unscaling.term(x, dtype), is_layer=True),
        )

    return list(map(viewer, paths, objective.sum_dtypes))


def _over_devices(call: CheckedCall, state: GuardState, loss: jax.Array) -> jax.Array:
    """The weighted mean of the devices' losses, or 0 if none has weight."""
    settings = call.frame.settings
    if not settings.axis_names:
        return loss
    own, total, *_ = weighed(settings, state.history, call.weight)
    addition = Addition.weighted(own, jnp.zeros_like(total), total)
    summed = lax.psum(addition.term(loss, total.dtype), settings.axis_names)
    mean: jax.Array = summed / jnp.where(total == 0, 1, divisor_of(total))
    return mean
