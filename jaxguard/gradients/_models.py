"""What a model keeps beside its parameters, and how Flax's NNX and Linen hold both."""

import copy
import functools
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxguard.gradients._devices import true_along, varying_axes
from jaxguard.gradients._leaves import FLAX_FP8_COLLECTION, PyTree, Untrained, is_inexact
from jaxguard.gradients.state import GuardState, Outcome, find_guards, unboxed

Variables: TypeAlias = dict[tuple[Any, ...], Any]
"""Some of the variables of NNX's objects, by their paths."""


def keep_finite(new: PyTree, old: PyTree, state: PyTree = None) -> PyTree:
    """`new`, with the entry of `old` wherever it is not finite.

    A guard skips a bad batch's gradients, but one NaN stays in a running mean for good. Given the
    guard's `state` after its update, all of `old` stays if any entry is not finite, or if the guard
    skips the batch: its finite statistics can be as wild.

    >>> keep_finite({"mean": jnp.array([1.0, jnp.nan])}, {"mean": jnp.zeros(2)})["mean"].tolist()
    [1.0, 0.0]
    """
    if state is not None:
        is_healthy = functools.reduce(jnp.logical_and, map(took_batch, find_guards(state)))
        return _all_or_nothing(new, old, is_healthy)
    return jax.tree.map(lambda x, before: _kept(x, before, None), new, old)


def took_batch(guard: GuardState) -> jax.Array:
    """Whether the latest microbatch is in a window that was applied, or that still can be."""
    outcome = unboxed(guard.history.last_outcome)
    if guard.window is None:
        return outcome != Outcome.SKIPPED.value
    is_finite = all_finite(guard.window.window_sums)
    is_finite = true_along(is_finite, tuple(varying_axes(is_finite) - varying_axes(outcome)))
    is_pending = (outcome == Outcome.ACCUMULATED.value) & is_finite
    return is_pending | (outcome == Outcome.UPDATED.value)


def all_finite(tree: PyTree) -> jax.Array:
    flags = [jnp.isfinite(x).all() for x in jax.tree.leaves(tree) if _is_floats(x)]
    return functools.reduce(jnp.logical_and, flags, jnp.array(True))


def _all_or_nothing(new: PyTree, old: PyTree, is_healthy: Any) -> PyTree:
    is_healthy = is_healthy & all_finite(new)
    return jax.tree.map(lambda x, before: _kept(x, before, is_healthy), new, old)


def _kept(x: Any, before: Any, is_taken: Any) -> Any:
    if not _is_floats(x):
        return x
    is_taken = jnp.isfinite(x) if is_taken is None else is_taken
    return jnp.where(is_taken, x, jnp.asarray(before, x.dtype))


def _is_floats(x: Any) -> bool:
    return is_inexact(x) and hasattr(x, "dtype")


def apply_gradients(
    state: Any,
    grads: PyTree,
    *,
    weight: ArrayLike | None = None,
    flush: ArrayLike = False,
    value: ArrayLike | None = None,
    **fields: Any,
) -> Any:
    """Linen's `state.apply_gradients(grads=grads, **fields)`, which can reach the guard.

    It passes `weight`, `flush` and the loss as `value` on. A field called `batch_stats` stays as it
    was if the guard skips the batch, and so does what is not finite in the fp8 statistics.
    """
    if not callable(getattr(state, "apply_gradients", None)):
        raise TypeError(f"a Flax TrainState comes first, but got a {type(state).__name__}")
    find_guards(state.opt_state)
    if isinstance(grads, Mapping) and (name := FLAX_FP8_COLLECTION.key) in grads:
        grads = {**grads, name: keep_finite(grads[name], state.params[name])}
    keywords = {"weight": weight, "flush": flush} | ({} if value is None else {"value": value})
    update = functools.partial(state.tx.update, **keywords)
    bound = state.replace(tx=optax.GradientTransformation(state.tx.init, update))
    new = bound.apply_gradients(grads=grads, **fields).replace(tx=state.tx)
    if "batch_stats" not in fields:
        return new
    return new.replace(batch_stats=keep_finite(new.batch_stats, state.batch_stats, new.opt_state))


class Model:
    """The parameters and the other arguments of a loss function, where nothing mutates.

    Attributes:
        params: The tree whose leaves may be differentiated.
        held: The variables that a forward pass is likely to change.
    """

    def __init__(self, params: PyTree, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.params, self.args, self.kwargs = params, args, dict(kwargs)
        self.held: Variables = {}

    def call(
        self, fn: Callable[..., Any], params: PyTree, held: Variables, args: Any, kwargs: Any
    ) -> tuple[Any, Variables]:
        """What `fn` gives for other values of the attributes, and the variables that it changed."""
        return fn(params, *args, **kwargs), {}

    def screened(self, changes: Variables, before: Variables, is_healthy: Any) -> Variables:
        """`changes`, but with the running statistics of `before` unless `is_healthy()`."""
        return changes

    def commit(self, changes: Variables) -> None:
        """Write changed variables into the caller's objects."""

    def gradients(self, leaves: Sequence[Any]) -> PyTree:
        """The tree that the caller expects, from a gradient or `None` for each leaf of `params`."""
        return jax.tree.unflatten(jax.tree.structure(self.params), leaves)


def model_of(
    params: PyTree,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    state: PyTree,
    *,
    with_arrays: bool = True,
) -> Model:
    """`with_arrays` says whether arrays beside NNX's objects are parameters, as in `nnx.grad`."""
    if has_objects((params, args, kwargs)):
        return _NnxModel(params, args, kwargs, trained_variables(state), with_arrays)
    return Model(params, args, kwargs)


class _ObjectSlot:
    """Stands among the arguments for one of NNX's objects. It is a leaf, and no array."""

    def __init__(self, index: int) -> None:
        self.index = index


class _NnxModel(Model):
    """One whose arguments hold NNX's objects, in containers of any kind."""

    def __init__(self, params: PyTree, args: Any, kwargs: Any, wrt: Any, with_arrays: bool) -> None:
        nnx, others = _nnx(), []
        self._container = params

        def slot(x: Any) -> Any:
            if not _is_object(x) and not _is_variable(x):
                return x
            others.append(x)
            return _ObjectSlot(len(others) - 1)

        args, kwargs = jax.tree.map(slot, (args, kwargs), is_leaf=_is_mutable)
        self._is_plain = not has_objects(params)
        self._objects = (None if self._is_plain else params, others)
        self._graphdef, state = nnx.split(self._objects)
        self._variables: Variables = dict(nnx.to_flat_state(state))

        is_trained = nnx.filterlib.to_predicate(wrt)
        bare = {path for path, x in self._in_container() if with_arrays and not _is_object(x)}
        selected = [
            (path[1:], x)
            for path, x in self._variables.items()
            if path[0] == 0 and (path[1:] in bare or is_trained(path[1:], x))
        ]
        super().__init__(params if self._is_plain else nnx.from_flat_state(selected), args, kwargs)
        own = {(0, *path) for path, _ in selected}
        self.held = {
            path: copy.copy(x)
            for path, x in self._variables.items()
            if _is_variable(x) and not isinstance(x, nnx.Param) and path not in own
        }

    def call(
        self, fn: Callable[..., Any], params: PyTree, held: Variables, args: Any, kwargs: Any
    ) -> tuple[Any, Variables]:
        nnx, before = _nnx(), self._variables | held
        if not self._is_plain:
            before |= {(0, *path): x for path, x in nnx.to_flat_state(params)}
        # NNX lets a variable be changed only under the transformation that made it.
        objects = nnx.merge(self._graphdef, nnx.from_flat_state(before), copy=True)
        args, kwargs = jax.tree.map(
            lambda x: objects[1][x.index] if isinstance(x, _ObjectSlot) else x, (args, kwargs)
        )
        result = fn(params if self._is_plain else objects[0], *args, **kwargs)
        after = nnx.to_flat_state(nnx.state(objects))
        return result, {path: x for path, x in after if not _is_same(x, before.get(path))}

    def screened(self, changes: Variables, before: Variables, is_healthy: Any) -> Variables:
        kind = _nnx().BatchStat
        paths = [path for path, x in changes.items() if isinstance(x, kind) and path in before]
        if not paths:
            return changes
        new, old = [changes[path] for path in paths], [before[path] for path in paths]
        return changes | dict(zip(paths, _all_or_nothing(new, old, is_healthy()), strict=True))

    def commit(self, changes: Variables) -> None:
        if changes:
            _nnx().update(self._objects, _nnx().from_flat_state(changes))

    def gradients(self, leaves: Sequence[Any]) -> PyTree:
        """As `nnx.grad` gives them: the container, with a `State` for each object."""
        if self._is_plain:
            return super().gradients(leaves)
        state = super().gradients([Untrained() if x is None else x for x in leaves])
        parts = []
        for path, x in self._in_container():
            part = state
            for key in path:
                part = part.get(key, _nnx().State({}))
            parts.append(part if _is_object(x) or _is_variable(x) or is_inexact(x) else None)
        return jax.tree.unflatten(jax.tree.structure(self._container, _is_mutable), parts)

    def _in_container(self) -> list[tuple[tuple[Any, ...], Any]]:
        """The objects and the arrays that `params` is made of, by NNX's paths."""

        def plain(key: Any) -> Any:
            return next(getattr(key, name) for name in ("key", "idx", "name") if hasattr(key, name))

        leaves = jax.tree.leaves_with_path(self._container, is_leaf=_is_mutable)
        return [(tuple(map(plain, keys)), x) for keys, x in leaves]


class Unboxed:
    """Parameters and a guard's state as plain arrays, whichever way NNX holds them.

    `nnx.Optimizer` shows `update` its trees in this form.
    """

    def __init__(self, params: PyTree, state: Any, *, takes_objects: bool) -> None:
        self._params, self._state = params, state
        self._guard = state.opt_state if _is_optimizer(state) else state
        is_boxed = isinstance(self._guard, GuardState) and _is_variable(self._guard.leaf_names)
        # With a plain state, a model may also be a pytree like any other.
        self._is_nnx = is_boxed or (takes_objects and has_objects(params))
        self._in_place = self._is_nnx and has_objects(params)
        self._wrt = trained_variables(state) if self._is_nnx else None
        self.params, self.state = self.like_params(params), self._arrays(self._guard)

    def like_params(self, tree: PyTree) -> PyTree:
        if self._in_place and tree is not None:
            tree = _nnx().state(tree, self._wrt)
        return self._arrays(tree)

    def boxed(self, params: PyTree, state: GuardState) -> tuple[PyTree, Any]:
        """New values, in the form that the caller gave. NNX's objects are changed in place."""
        if not self._is_nnx:
            return params, state
        nnx = _nnx()
        if self._in_place:
            nnx.update(self._params, params)
        if _is_optimizer(self._state):
            nnx.update(self._guard, nnx.state(state))
        return (
            self._params if self._in_place else _shaped_like(params, self._params),
            self._state if _is_optimizer(self._state) else _shaped_like(state, self._guard),
        )

    def _arrays(self, tree: PyTree) -> PyTree:
        if not self._is_nnx:
            return tree
        return jax.tree.map(
            lambda x: x.get_value() if _is_variable(x) else x, tree, is_leaf=_is_variable
        )


def optimizer_specs(per_device: jax.sharding.PartitionSpec) -> Any:
    nnx = importlib.import_module("flax.nnx")
    rows = nnx.Any(nnx.PathContains("window_sums"), nnx.PathContains("window_origin"))
    return nnx.StateSharding({rows: per_device, ...: jax.sharding.PartitionSpec()})


def trained_variables(state: PyTree) -> Any:
    """The filter for what NNX differentiates: the `wrt` of the optimizers in `state`."""
    optimizers = filter(_is_optimizer, jax.tree.leaves(state, is_leaf=_is_optimizer))
    return tuple(optimizer.wrt for optimizer in optimizers) or _nnx().Param


def has_objects(tree: PyTree) -> bool:
    return _nnx() is not None and any(map(_is_object, jax.tree.leaves(tree, is_leaf=_is_object)))


def _nnx() -> Any:
    """Without it loaded, nothing can be one of its objects."""
    return sys.modules.get("flax.nnx")


def _is_object(x: Any) -> bool:
    return isinstance(x, getattr(_nnx(), "Pytree", ()))


def _is_variable(x: Any) -> bool:
    return isinstance(x, getattr(_nnx(), "Variable", ()))


def _is_optimizer(x: Any) -> bool:
    return isinstance(x, getattr(_nnx(), "Optimizer", ()))


def _is_mutable(x: Any) -> bool:
    return _is_object(x) or _is_variable(x)


def _is_same(new: Any, old: Any) -> bool:
    return list(map(id, jax.tree.leaves(new))) == list(map(id, jax.tree.leaves(old)))


def _shaped_like(tree: PyTree, model: PyTree) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(model), jax.tree.leaves(tree))
