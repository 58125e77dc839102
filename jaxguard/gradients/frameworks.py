"""What Flax keeps beside its parameters: running statistics, RNG counts, and `TrainState`."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxguard.gradients.leaves import FLAX_FP8_COLLECTION, PyTree, is_inexact
from jaxguard.gradients.state import find_guards


def keep_finite(new: PyTree, old: PyTree) -> PyTree:
    """`new`, with the entry of `old` wherever it is not finite.

    A guard skips a bad batch's gradients, but one NaN stays in a running mean for good.

    >>> keep_finite({"mean": jnp.array([1.0, jnp.nan])}, {"mean": jnp.zeros(2)})["mean"].tolist()
    [1.0, 0.0]
    """

    def kept(x: Any, before: Any) -> Any:
        return jnp.where(jnp.isfinite(x), x, jnp.asarray(before, x.dtype)) if _is_floats(x) else x

    return jax.tree.map(kept, new, old)


def apply_gradients(
    state: Any,
    grads: PyTree,
    *,
    weight: ArrayLike | None = None,
    flush: ArrayLike = False,
    **fields: Any,
) -> Any:
    """Linen's `state.apply_gradients(grads=grads, **fields)`, which can reach the guard.

    It passes `weight` and `flush` on. What is not finite in the fp8 statistics, or in a field
    called `batch_stats`, is left as it was.
    """
    if not callable(getattr(state, "apply_gradients", None)):
        raise TypeError(f"a Flax TrainState comes first, but got a {type(state).__name__}")
    find_guards(state.opt_state)
    if isinstance(grads, Mapping) and (name := FLAX_FP8_COLLECTION.key) in grads:
        grads = {**grads, name: keep_finite(grads[name], state.params[name])}
    if "batch_stats" in fields:
        fields["batch_stats"] = keep_finite(fields["batch_stats"], state.batch_stats)
    update = functools.partial(state.tx.update, weight=weight, flush=flush)
    bound = state.replace(tx=optax.GradientTransformation(state.tx.init, update))
    return bound.apply_gradients(grads=grads, **fields).replace(tx=state.tx)


def is_nnx_model(params: PyTree) -> bool:
    return isinstance(params, getattr(sys.modules.get("flax.nnx"), "Module", ()))


def nnx_grad(fn: Callable[..., Any], model: Any, *args: Any) -> tuple[PyTree, Any]:
    """Only NNX's own transform carries a model's mutations, such as its RNG counts, out."""
    nnx = sys.modules["flax.nnx"]
    before = _values(model, nnx.BatchStat)
    grads, aux = nnx.grad(fn, has_aux=True)(model, *args)
    nnx.update(model, keep_finite(_values(model, nnx.BatchStat), before))
    return grads, aux


def mutable_state(params: PyTree) -> PyTree:
    """What a forward pass may change in an NNX model. Other parameters have no such part."""
    if not is_nnx_model(params):
        return None
    nnx = sys.modules["flax.nnx"]
    return _values(params, nnx.Not(nnx.Param))


def set_mutable_state(params: PyTree, state: PyTree) -> None:
    if is_nnx_model(params):
        sys.modules["flax.nnx"].update(params, state)


def local_copy(params: PyTree) -> PyTree:
    """NNX lets a model be changed only under the transformation that made it."""
    return sys.modules["flax.nnx"].clone(params) if is_nnx_model(params) else params


def _values(model: Any, which: Any) -> PyTree:
    # `nnx.state` holds the model's own variables, which go on changing.
    return jax.tree.map(lambda x: x, sys.modules["flax.nnx"].state(model, which))


def _is_floats(x: Any) -> bool:
    return is_inexact(x) and hasattr(x, "dtype")
