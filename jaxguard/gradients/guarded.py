"""`guard`: one wrapper that makes any Optax optimizer safe to accumulate, clip and skip with."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal

import jax
import optax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxguard._core import markers
from jaxguard.gradients import requirements
from jaxguard.gradients.alarms import with_alarms
from jaxguard.gradients.frameworks import keep_finite
from jaxguard.gradients.initial import initial_state
from jaxguard.gradients.leaves import (
    Keys,
    PyTree,
    checked_dtype,
    dtype_of,
    is_overwritten,
    is_traced,
    to_work_dtype,
    trainable,
)
from jaxguard.gradients.loss_scale import DynamicLossScale
from jaxguard.gradients.optimizers import refuse_objectives, shaped_like_params
from jaxguard.gradients.placement import axis_tuple, placed_like, unaliased
from jaxguard.gradients.restoring import adopted, restored
from jaxguard.gradients.settings import Settings
from jaxguard.gradients.state import GuardState, WindowState
from jaxguard.gradients.stepping import Microbatch, Mode, step
from jaxguard.gradients.validation import Gradients, validated


def guard(
    inner: optax.GradientTransformation,
    *,
    every: ArrayLike | Callable[[Any], ArrayLike] = 1,
    weighted: bool = False,
    clip: ArrayLike | None = None,
    loss_scale: ArrayLike | Literal["dynamic"] | DynamicLossScale | None = None,
    dtype: DTypeLike | None = None,
    warn: bool = True,
    axis_name: Hashable | tuple[Hashable, ...] | None = None,
) -> "GuardedTransformation":
    """Validate gradients, accumulate them, clip, skip what is not finite, and then run `inner`.

    It takes the true, unscaled gradient of each microbatch's mean loss. `inner` runs once a
    window, on the weighted mean.

    Args:
        inner: Any Optax optimizer. It sees parameters and gradients in the work dtype.
        every: The microbatches in a window, or a function of the steps applied that gives them.
        weighted: Whether each call brings a `weight=`, such as its count of tokens.
        clip: The largest global norm of a window's mean gradient.
        loss_scale: A number, `"dynamic"` or a `DynamicLossScale`, for `value_and_grad` to use.
        dtype: The work dtype: by default float32, or a parameter's wider type.
        warn: Whether a stalled run logs warnings. Turn it off for `jax.export`.
        axis_name: The axis of `shard_map` or `pmap` along which devices hold different data.

    >>> import jax.numpy as jnp
    >>> tx, params = guard(optax.sgd(1.0), every=2, weighted=True), jnp.zeros(())
    >>> state = tx.init(params)
    >>> params, state = tx.apply(jnp.array(4.0), state, params, weight=3)
    >>> params, state = tx.apply(jnp.array(8.0), state, params, weight=1)
    >>> float(params)
    -5.0
    """
    if not all(callable(getattr(inner, name, None)) for name in ("init", "update")):
        raise TypeError(f"guard wraps an optimizer, such as optax.adam(1e-3), not {inner!r}")
    dynamic = isinstance(loss_scale, str) and loss_scale == "dynamic"
    settings = Settings(
        inner=optax.with_extra_args_support(inner),
        every=every,
        weighted=weighted,
        clip=clip,
        loss_scale=DynamicLossScale() if dynamic else loss_scale,  # type: ignore[arg-type]
        dtype=checked_dtype(dtype),
        warn=warn,
        axis_names=axis_tuple(axis_name),
    )
    methods = _Guard(settings)
    return GuardedTransformation(methods.init, methods.update)


class GuardedTransformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """What `guard` returns: Optax's `init` and `update`, and the methods below."""

    @property
    def _guard(self) -> "_Guard":
        # This is a pytree of two functions, and rebuilding it would lose any other attribute.
        owner: _Guard = self.update.__self__
        return owner

    def apply(
        self, grads: PyTree, state: GuardState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, GuardState]:
        """`update` and `optax.apply_updates` in one, touching `params` only once a window."""
        return self._guard.apply(grads, state, params, Mode(applies=True), **extra)

    def flush(
        self, state: GuardState, params: PyTree, *, with_value: bool = False, **extra: Any
    ) -> tuple[PyTree, GuardState]:
        """Close a short last window, if one is open, and give the new `(params, state)`.

        `with_value` passes the mean of the window's `value=` to an optimizer that needs it.
        """
        if not self._guard.settings.accumulates:
            return params, state
        if with_value:
            extra["value"] = 0.0  # Nothing is added, so only its presence counts.
        mode = Mode(applies=True, adds=False)
        return self._guard.apply(None, state, params, mode, flush=True, **extra)

    def adopt(self, inner_state: PyTree, params: PyTree) -> GuardState:
        """Like `init`, but go on from the state of a run of the inner optimizer without `guard`."""
        return adopted(inner_state, self._guard.init(params))

    def restore(self, saved: PyTree, params: PyTree) -> GuardState:
        """A checkpoint's state, checked leaf by leaf and placed as `init(params)` would be.

        `saved` is a `GuardState` or the dicts and lists that a checkpointer makes of one. It may
        come from another mesh.
        """
        return restored(self._guard.settings, saved, self._guard.init(params))

    @property
    def state_specs(self) -> GuardState:
        """The state's `in_specs` and `out_specs` for a `shard_map` over replicated parameters."""
        settings, shared = self._guard.settings, PartitionSpec()
        window = WindowState(PartitionSpec(settings.axis_names), *[shared] * 4)  # type: ignore[arg-type]
        specs = GuardState(*[shared] * len(GuardState._fields))  # type: ignore[arg-type]
        return specs._replace(window=window) if settings.accumulates else specs


class _Guard:
    """Takes users' trees apart for `step`, and puts its results together."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._keeps_masters = True
        # An eager `cond` would compile on every call.
        self._compiled_step = jax.jit(self._step, static_argnums=0)

    def init(self, params: PyTree) -> GuardState:
        checked_dtype(self.settings.dtype)
        requirements.require_params(params)
        state = initial_state(self.settings, trainable(params))
        if jax.tree.leaves(params):
            self._keeps_masters = state.master_params is not None
        elif self._keeps_masters and type(params).__module__.startswith("optax"):
            # `optax.tree_map_params` probes with a leafless placeholder, which has no dtype to
            # tell whether there are masters. Answer for the parameters that were last seen.
            state = state._replace(master_params=params)
        ready: GuardState = placed_like(unaliased(state, params), params)
        return ready

    def update(
        self, updates: PyTree, state: GuardState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, GuardState]:
        """Optax's `update`. Takes `weight=`, and `flush=True` to close the window early."""
        mode = Mode(applies=False, has_params=params is not None)
        requirements.require_state(state)
        if params is None:
            params = self._stand_in_params(updates, state)
        with jax.named_scope(markers.GUARD_SCOPE):
            gradients, results, state = self._run(updates, state, params, mode, **extra)
            owners = dict(jax.tree.leaves_with_path(params))
            results |= {k: x - owners[k] for k, x in _overwrites(gradients, owners).items()}
            # Adding 0 gives each update an equation of its own, by which the checker knows it.
            with jax.named_scope(markers.GUARD_UPDATES_SCOPE):
                results = {k: x.astype(dtype_of(owners[k])) + 0 for k, x in results.items()}
        return gradients.replace(results).tree(), state

    def apply(
        self, grads: PyTree, state: GuardState, params: PyTree, mode: Mode, /, **extra: Any
    ) -> tuple[PyTree, GuardState]:
        requirements.require_state(state)
        with jax.named_scope(markers.GUARD_SCOPE):
            gradients, results, state = self._run(grads, state, params, mode, **extra)
            results |= _overwrites(gradients, dict(jax.tree.leaves_with_path(params)))
        return jax.tree.map_with_path(results.get, params), state

    def _run(
        self,
        grads: PyTree,
        state: GuardState,
        params: PyTree,
        mode: Mode,
        /,
        weight: ArrayLike | None = None,
        flush: ArrayLike = False,
        **extra: Any,
    ) -> tuple[Gradients, dict[Keys, jax.Array], GuardState]:
        gradients = validated(shaped_like_params(grads, params), params)
        if mode.adds:
            requirements.require_weight_as_set(self.settings, weight)
            requirements.require_own_gradients(self.settings, gradients)
            gradients = gradients.marked(params)
        if self.settings.accumulates:
            refuse_objectives(extra)
        params = trainable(_without_settings(params, gradients))
        keys = [keys for keys, _ in jax.tree.leaves_with_path(params)]
        if isinstance(weight, int):
            weight = float(weight)  # jit would refuse one past 2^31.
        batch = Microbatch(list(map(gradients.get, keys)), weight, flush, extra)
        all_arrays = all(isinstance(x, jax.Array) for k, x in extra.items() if k != "value")
        eager = all_arrays and not is_traced((state, batch, params))
        results, state = (self._compiled_step if eager else self._step)(mode, state, batch, params)
        return gradients, dict(zip(keys, results, strict=True)), state

    def _step(
        self, mode: Mode, state: GuardState, batch: Microbatch, params: PyTree
    ) -> tuple[list[jax.Array], GuardState]:
        settings = self.settings
        checked_dtype(settings.dtype)
        fresh = jax.eval_shape(functools.partial(initial_state, settings), params)
        requirements.require_fitting_state(settings, state, fresh, mode.has_params)
        results, new = step(settings, mode, state, batch, params)
        if not settings.warn:
            return results, new
        adapts = isinstance(settings.loss_scale, DynamicLossScale)
        history = with_alarms(
            state.history, new.history, new.leaf_names, adapts, settings.axis_names
        )
        return results, new._replace(history=history)

    def _stand_in_params(self, grads: PyTree, state: GuardState) -> PyTree:
        """A tree with the parameters' shapes, for optimizers that are called without them."""
        if state.master_params is not None or self.settings.axis_names:
            raise ValueError(
                "with half-precision parameters or an axis_name, guard needs the parameters: "
                "call tx.update(grads, state, params)"
            )
        if state.window is not None:
            return state.window.window_sums
        dtype = self.settings.dtype
        return validated(grads, None).map(lambda x: to_work_dtype(x, dtype)).tree()


def _overwrites(gradients: Gradients, owners: dict[Keys, Any]) -> dict[Keys, jax.Array]:
    """The next values of Flax's fp8 statistics: taken on every call, where they are finite."""
    values = {k: gradients.get(k) for k in gradients.leaves if is_overwritten(k)}
    return {k: keep_finite(x, owners[k]) for k, x in values.items() if x is not None}


def _without_settings(params: PyTree, gradients: Gradients) -> PyTree:
    """Drop Python floats that have no gradient, such as the rate in an Equinox `Dropout`."""
    return jax.tree.map_with_path(
        lambda keys, x: None if type(x) is float and gradients.get(keys) is None else x, params
    )
