"""`value_and_grad` with the guard's loss scale applied and removed again."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxguard.gradients.frameworks import is_nnx_model, nnx_grad
from jaxguard.gradients.leaves import (
    Keys,
    PyTree,
    dtype_of,
    is_inexact,
    is_overwritten,
    times,
    to_work_dtype,
)
from jaxguard.gradients.placement import axis_tuple, made_varying
from jaxguard.gradients.state import find_guards, unboxed


def value_and_grad(
    loss_fn: Callable[..., Any],
    state: PyTree,
    has_aux: bool = False,
    *,
    axis_name: Hashable | tuple[Hashable, ...] | None = None,
) -> Callable[..., tuple[Any, PyTree]]:
    """Like `jax.value_and_grad`, but the backward pass runs at the loss scale held in `state`.

    The result is the true loss, and true gradients in float32 or wider. The first argument may be
    an Equinox or NNX model; its leaves that are not floats get no gradient.

    Args:
        loss_fn: Gives the mean loss, or `(loss, aux)`.
        state: Anything that holds the state of a `guard`.
        has_aux: Whether `loss_fn` gives a pair.
        axis_name: The guard's own. Under `shard_map`, each device then keeps its own gradient.

    >>> import jaxguard, optax
    >>> w = jnp.float32(1.0)
    >>> state = jaxguard.guard(optax.sgd(0.1), loss_scale="dynamic").init(w)
    >>> tiny = lambda w: w.astype(jnp.float16).astype(jnp.float32) * 2.0**-30
    >>> float(jax.grad(tiny)(w)), float(value_and_grad(tiny, state)(w)[1]) == 2.0**-30
    (0.0, True)
    """
    scale = loss_scale_of(state)
    scaled = scaled_value_and_grad(loss_fn, scale, has_aux, axis_name)

    def unscaled(params: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        (loss, aux), grads = scaled(params, *args, **kwargs)
        if scale is not None:
            reciprocal = 1 / scale  # XLA stores a quotient, but fuses a product into its users.
            grads = map_gradients(lambda x: times(x, reciprocal), grads)
        return (loss, aux) if has_aux else loss, grads

    return unscaled


def loss_scale_of(state: PyTree) -> jax.Array | None:
    """Of several guards' scales the smallest, so that each one's backing off takes effect."""
    scales = [unboxed(guard.scaling.loss_scale) for guard in find_guards(state) if guard.scaling]
    return functools.reduce(jnp.minimum, scales) if scales else None


def scaled_value_and_grad(
    loss_fn: Callable[..., Any], scale: jax.Array | None, has_aux: bool, axis_name: Any
) -> Callable[..., tuple[tuple[jax.Array, Any], PyTree]]:
    """Gives `(loss, aux), grads`, with the gradients in their work dtype and still scaled."""
    if not callable(loss_fn):
        raise TypeError(f"the loss function comes first, but got a {type(loss_fn).__name__}")

    def scaled_loss(*args: Any, **kwargs: Any) -> tuple[Any, tuple[Any, Any]]:
        result = loss_fn(*args, **kwargs)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        loss, aux = result if has_aux and is_pair else (result, None)
        if (has_aux and not is_pair) or not is_inexact(loss) or jnp.ndim(loss):
            raise TypeError(
                f"with has_aux={has_aux}, the loss function must return "
                f"{'(loss, aux)' if has_aux else 'the loss'} with a float scalar as the loss, "
                f"not {jax.tree.map(lambda x: jax.typeof(x).str_short(), result)}"
            )
        return loss if scale is None else times(to_work_dtype(loss, None), scale), (loss, aux)

    def differentiate(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        if is_nnx_model(params):
            grads, values = nnx_grad(functools.partial(scaled_loss, **kwargs), params, *args)
        else:
            grads, values = _filtered_grad(
                lambda p: scaled_loss(p, *args, **kwargs), params, axis_name
            )
        return values, map_gradients(lambda x: to_work_dtype(x, None), grads)

    return differentiate


def map_gradients(fn: Callable[[jax.Array], jax.Array], grads: PyTree) -> PyTree:
    def apply(keys: Keys, x: Any) -> Any:
        # Narrower floats are left for `guard` to refuse.
        return x if is_overwritten(keys) or jax.dtypes.itemsize_bits(x.dtype) <= 8 else fn(x)

    return jax.tree.map_with_path(apply, grads)


def _filtered_grad(fn: Callable[[PyTree], Any], params: PyTree, axis_name: Any) -> tuple[Any, Any]:
    leaves, treedef = jax.tree.flatten(params)
    # A tree with functions or flags in it is a model, and its Python floats are settings.
    is_model = any(dtype_of(x) is None or type(x) is bool for x in leaves)
    free = [x if is_inexact(x) and not (is_model and type(x) is float) else None for x in leaves]

    def of_free(free: list[Any]) -> Any:
        merged = [x if y is None else y for x, y in zip(leaves, free, strict=True)]
        return fn(jax.tree.unflatten(treedef, merged))

    grads, values = jax.grad(of_free, has_aux=True)(made_varying(free, axis_tuple(axis_name)))
    return jax.tree.unflatten(treedef, grads), values
