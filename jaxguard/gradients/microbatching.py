"""`value_and_grad` over a batch that is too large to differentiate at once."""

import functools
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxguard.gradients.batches import Batch, stacked
from jaxguard.gradients.differentiation import loss_scale_of, map_gradients, scaled_value_and_grad
from jaxguard.gradients.frameworks import local_copy, mutable_state, set_mutable_state
from jaxguard.gradients.leaves import Keys, PyTree, is_inexact, is_overwritten, times, to_work_dtype
from jaxguard.gradients.scalars import (
    in_next_unit,
    require_weight,
    screened_weight,
    weight_unit,
    weighted,
)


def microbatched(
    loss_fn: Callable[..., Any],
    *,
    size: int,
    weight: Callable[..., ArrayLike] | None = None,
    state: PyTree = None,
    has_aux: bool = False,
    aux: PyTree = None,
    axis_name: Hashable | tuple[Hashable, ...] | None = None,
) -> Callable[..., tuple[Any, PyTree]]:
    """`value_and_grad` of a mean loss, `size` rows at a time, summed in float32.

    Call the result as `fn(params, *batch, **shared)`. Arrays in `batch` are cut along their first
    axis, and the last microbatch may be short. Each microbatch gets its own version of every
    single typed random key among the arguments, and of a raw one in a keyword whose name holds
    "key" or "rng".

    Args:
        loss_fn: Gives a microbatch's mean loss, or `(loss, aux)`.
        size: The rows in a microbatch.
        weight: Takes a microbatch's `*batch` and gives what its loss is a mean over, such as its
            count of tokens. By default, its rows. An invalid weight makes the results NaN.
        state: Anything that holds the state of a `guard`, whose loss scale is then used.
        has_aux: Whether `loss_fn` gives a pair.
        aux: How to combine aux values: `"mean"`, `"sum"`, `"concatenate"` or `"stack"`, or a tree
            of those. By default, values with a row for each example are concatenated, other floats
            get the weighted mean, and other integers are summed.
        axis_name: As in `value_and_grad`.

    >>> loss_fn = lambda w, x: jnp.mean(w * x)
    >>> loss, grad = microbatched(loss_fn, size=2)(1.0, jnp.array([1.0, 2.0, 3.0, 6.0]))
    >>> float(loss), float(grad)
    (3.0, 3.0)
    """
    if not isinstance(size, numbers.Integral) or size < 1:
        raise ValueError(f"size is the number of rows in a microbatch, 1 or more, not {size!r}")
    if weight is not None and not callable(weight):
        raise TypeError("weight is a function of a microbatch, as in lambda b: b['mask'].sum()")
    scale = None if state is None else loss_scale_of(state)
    differentiate = scaled_value_and_grad(loss_fn, scale, has_aux, axis_name)

    def value_and_grad(params: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        batch = Batch.of(args, kwargs)

        def one(held: PyTree, rows: list[jax.Array], index: jax.Array) -> tuple[PyTree, ...]:
            args, kwargs = batch.arguments(rows, index)
            model = local_copy(params)
            set_mutable_state(model, held)
            (loss, values), grads = differentiate(model, *args, **kwargs)
            count = len(rows[0]) if weight is None else weight(*args)
            require_weight(count)
            share, invalid = screened_weight(count, jax.dtypes.result_type(float))
            share = jnp.where(invalid, jnp.nan, share)
            return grads, mutable_state(model), (share, loss, values)

        sums, held, groups = _summed(one, mutable_state(params), batch, min(size, len(batch)))
        set_mutable_state(params, held)
        shares, losses = (jnp.concatenate([group[i] for group in groups]) for i in (0, 1))
        reciprocal = 1 / jnp.where(shares.sum() == 0, 1, shares.sum())
        factor = reciprocal * weight_unit(shares.sum())
        factor = factor if scale is None else times(factor, 1 / scale)
        grads = map_gradients(lambda x: times(x, factor), sums)
        loss = _mean(losses, shares * reciprocal)
        if not has_aux:
            return loss, grads

        @functools.cache
        def whole() -> list[Any]:
            shapes = jax.eval_shape(lambda: loss_fn(local_copy(params), *args, **kwargs)[1])
            return jax.tree.leaves(shapes)

        values = _combined([group[2] for group in groups], aux, shares * reciprocal, whole)
        return (loss, values), grads

    return value_and_grad


def _summed(one: Callable[..., Any], held: PyTree, batch: Batch, size: int) -> tuple[Any, ...]:
    """The summed gradients, the last `held`, and the stacked results of the full and short ones."""
    full, rest = divmod(len(batch), size)
    one = jax.jit(one, inline=True)  # The shapes and the loop then share one trace.

    def add(keys: Keys, total: jax.Array, x: jax.Array) -> jax.Array:
        # Flax's fp8 statistics are running maxima.
        return jnp.maximum(total, x) if is_overwritten(keys) else total + x

    def turn(carry: tuple[PyTree, ...], inputs: Any) -> tuple[tuple[PyTree, ...], Any]:
        sums, held, total = carry
        grads, held, (share, *others) = one(held, *inputs)
        keep, per_unit = in_next_unit(total, share)
        sums = map_gradients(lambda x: times(x, keep), sums)
        grads = map_gradients(lambda x: weighted(x, share * per_unit), grads)
        return (jax.tree.map_with_path(add, sums, grads), held, total + share), (share, *others)

    inputs = [stacked(x, 0, full, size) for x in batch.rows], jnp.arange(full)
    first = jax.tree.map(lambda x: x[0], inputs)
    grads, _, (share, *_) = jax.eval_shape(one, held, *first)
    zeros, no_weight = jax.tree.map(_zeros_of, (grads, share))
    carry, others = lax.scan(turn, (zeros, held, no_weight), inputs)
    if not rest:
        return *carry[:2], [others]
    rows = [stacked(x, full * size, 1, rest)[0] for x in batch.rows]
    carry, last = turn(carry, (rows, jnp.asarray(full, inputs[1].dtype)))
    return *carry[:2], [others, jax.tree.map(lambda x: x[None], last)]


def _zeros_of(struct: jax.ShapeDtypeStruct) -> Any:
    return jax.interpreters.ad.zeros_like_aval(jax.typeof(struct))


def _combined(
    groups: Sequence[PyTree], how: PyTree, fractions: jax.Array, whole: Callable[[], list[Any]]
) -> PyTree:
    treedef = jax.tree.structure(groups[0])
    choices = jax.tree.leaves(jax.tree.broadcast("auto" if how is None else how, groups[0]))
    results = []
    for index, (choice, *stacks) in enumerate(
        zip(choices, *map(jax.tree.leaves, groups), strict=True)
    ):
        shape, axis = stacks[0].shape[1:], 0
        if choice in ("auto", "concatenate") and shape:
            # Sizes can agree by chance, so see which axes grow with the batch.
            grown = [i for i, n in enumerate(whole()[index].shape) if n != shape[i]]
            choice, axis = ("concatenate", grown[0]) if grown else (choice, 0)
        if choice == "auto":
            choice = "mean" if is_inexact(stacks[0]) else "sum"
        results.append(_reduced(stacks, choice, axis, fractions))
    return jax.tree.unflatten(treedef, results)


def _reduced(stacks: list[jax.Array], choice: str, axis: int, fractions: jax.Array) -> jax.Array:
    if choice == "concatenate":
        merged = [
            lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2) for x in map(_whole, stacks)
        ]
        return jnp.concatenate(merged, axis)
    values = jnp.concatenate(stacks)
    if choice == "stack":
        return values
    if choice == "mean":
        return _mean(values, fractions)
    if choice == "sum":
        return (to_work_dtype(values, None) if is_inexact(values) else values).sum(0)
    raise ValueError(f'aux takes "mean", "sum", "concatenate" and "stack", not {choice!r}')


def _whole(x: jax.Array) -> Any:
    """`x` on every device, since an Explicit axis cannot be merged into another."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def _mean(values: jax.Array, fractions: jax.Array) -> jax.Array:
    values = to_work_dtype(values, None) if is_inexact(values) else values.astype(fractions.dtype)
    return weighted(values, fractions.reshape(-1, *[1] * (values.ndim - 1))).sum(0)
