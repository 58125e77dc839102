"""`value_and_grad` over a batch that is too large to differentiate at once."""

import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxguard._core import versions
from jaxguard.gradients._accumulation import (
    Addition,
    accumulated,
    divisor_of,
    require_weight,
    screened_weight,
)
from jaxguard.gradients._devices import axis_tuple, compiled_when_eager, true_along
from jaxguard.gradients._differentiation.batches import (
    ROW_MEAN,
    BatchArguments,
    own_key,
    read_batch,
    stacked,
)
from jaxguard.gradients._differentiation.losses import Counter
from jaxguard.gradients._differentiation.objective import (
    Objective,
    ScaleInUse,
    require_loss_function,
)
from jaxguard.gradients._leaves import PyTree, is_inexact, is_traced, to_work_dtype
from jaxguard.gradients._models import Variables, all_finite, model_of

_CHOICES = ("auto", "mean", "sum", "max", "min", "first", "concatenate", "stack")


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
    """`value_and_grad` of a loss over a batch, `size` rows at a time, summed in float32.

    Call the result as `fn(params, *batch, **shared)`. Arrays in `batch` are cut along their first
    axis, and the last microbatch may be short. Each microbatch gets its own version of every random
    key that is shared. What cannot be put together into the whole batch's value is refused.

    To know how to put the parts together, it traces `loss_fn` at two numbers of rows:

    - The loss must be a sum or a mean over the rows, or a sum divided by a count such as
      `mask.sum()`, which is then each microbatch's weight. For any other loss, give `weight`. It is
      trusted unless the loss is a plain sum. A batch with no weight gives zeros. Statistics over
      the rows, as in a batch norm, are each microbatch's own.
    - Aux values are combined in the way that they were computed. Rows are concatenated. Sums,
      means, maxima and minima are continued, also through a monotone function such as `1 -
      x.min()`. A value that is divided by the loss's own count gets the loss's weights. Others need
      `aux`, such as a variance over the rows, or a value that is normalised by statistics that the
      loss does not use.
    - A raw `PRNGKey` is recognised by its use, by position or as a keyword. Noise from a seed or a
      closed-over key would be the same in each microbatch, and is refused.

    A function that has the microbatch's size built in, or that loops over the rows in Python,
    cannot be read in this way, and needs `weight` and `aux`.

    Args:
        loss_fn: Gives a microbatch's loss, or `(loss, aux)`.
        size: The rows in a microbatch.
        weight: Takes a microbatch's `*batch` and gives what its loss is a mean over, such as its
            count of tokens. Without it the loss has to be a sum, a mean or a masked mean over the
            rows. An invalid weight makes the results NaN.
        state: Anything that holds the current state of a `guard`, whose loss scale is then used.
        has_aux: Whether `loss_fn` gives a pair.
        aux: How to combine aux values, where their own operations do not tell: `"mean"` (by
            weight), `"sum"`, `"max"`, `"min"`, `"first"`, `"concatenate"` or `"stack"`, or a tree
            of those and `"auto"`.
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
    if unknown := [choice for choice in jax.tree.leaves(aux) if choice not in _CHOICES]:
        raise ValueError(f"aux takes {', '.join(map(repr, _CHOICES))}, not {unknown[0]!r}")
    require_loss_function(loss_fn)

    def value_and_grad(params: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        scale, model = ScaleInUse(state), model_of(params, args, kwargs, state)
        objective = Objective.of(model, loss_fn, has_aux, scale.value, axis_tuple(axis_name))
        batch, reading = read_batch(objective, size)
        reading.require_own_draws()
        if weight is not None:
            reading.require_mean()
        count = reading.own_count() if weight is None else None
        is_sum = weight is None and count is None and reading.is_loss_a_sum()
        choices = reading.aux_choices(aux, is_weighted=(weight or count) is not None)

        loop = _Loop(objective, batch, reading.generators, _weighing(weight, count, is_sum))
        sums, held, groups = loop.run(reading.size)
        weights, losses = (jnp.concatenate([group[i] for group in groups]) for i in (0, 1))
        total = weights.sum()
        divisor = jnp.where(is_sum | (total == 0), 1, divisor_of(total))
        grads = objective.as_tree(objective.rescaled(sums, Addition(factor=1 / divisor)))
        model.commit(
            model.screened(
                held, model.held, lambda: true_along(all_finite(grads), objective.axis_names)
            )
        )
        scale.note(grads)

        loss = _reduced([losses], "sum" if is_sum else "mean", weights)
        if not has_aux:
            return loss, grads
        full, rest = divmod(len(batch), reading.size)
        rows = jnp.array([reading.size] * full + [rest] * bool(rest), weights.dtype)
        stacks = zip(*(jax.tree.leaves(group[2]) for group in groups), strict=True)
        values = [
            _reduced(each, choice, rows if choice == ROW_MEAN else weights, axis)
            for each, (choice, axis) in zip(stacks, choices, strict=True)
        ]
        return (loss, jax.tree.unflatten(jax.tree.structure(groups[0][2]), values)), grads

    return value_and_grad


def _weighing(
    weight: Callable[..., ArrayLike] | None, own_count: Counter | None, is_sum: bool
) -> Callable[..., jax.Array]:
    def weight_of(rows: Sequence[jax.Array], args: Sequence[Any]) -> jax.Array:
        count: ArrayLike = 1 if is_sum else len(rows[0])
        if weight is not None:
            count = weight(*args)
        elif own_count is not None:
            count = own_count(rows)
        # One that is computed from the batch is treated alike, eagerly and under jit.
        return (
            compiled_when_eager(_usable)(count) if isinstance(count, jax.Array) else _usable(count)
        )

    return weight_of


def _usable(weight: Any) -> jax.Array:
    require_weight(weight)
    screened, invalid = screened_weight(weight, jax.dtypes.result_type(float))
    return jnp.where(invalid, jnp.nan, screened)


class _Carry(NamedTuple):
    sums: list[Any]
    held: Variables
    total_weight: jax.Array


class _Loop(NamedTuple):
    """The pass over the microbatches."""

    objective: Objective
    batch: BatchArguments
    generators: Sequence[Any]
    weight_of: Callable[..., jax.Array]

    def run(self, size: int) -> tuple[list[Any], Variables, list[Any]]:
        """The sums, the last variables, and each one's weight, loss and aux, stacked by size."""
        objective, rows = self.objective, self.batch.rows
        full, rest = divmod(len(self.batch), size)
        inputs = [stacked(x, 0, full, size) for x in rows], jnp.arange(full)
        first = jax.tree.map(lambda x: x[0], inputs)
        pairs = zip(objective.free_leaves, objective.sum_dtypes, strict=True)
        sums = [jnp.zeros_like(x, dtype) for x, dtype in pairs]
        no_weight = jnp.zeros_like(self._arguments(*first)[2])
        carry = _Carry(sums, objective.model.held, no_weight)

        carry, results = _scan(self._turn, carry, inputs)
        if not rest:
            return carry.sums, carry.held, [results]
        last = [stacked(x, full * size, 1, rest)[0] for x in rows], jnp.asarray(full)
        carry, short = self._turn(carry, last)
        return (
            carry.sums,
            carry.held,
            [results, jax.tree.map(lambda x: jnp.asarray(x)[None], short)],
        )

    def _arguments(self, rows: list[jax.Array], index: jax.Array) -> tuple[Any, Any, jax.Array]:
        keys = [
            own_key(*pair, index) for pair in zip(self.batch.keys, self.generators, strict=True)
        ]
        args, kwargs = self.batch.arguments(rows, keys)
        return args, kwargs, self.weight_of(rows, args)

    def _turn(self, carry: _Carry, inputs: Any) -> tuple[_Carry, Any]:
        objective, (args, kwargs, weight) = self.objective, self._arguments(*inputs)
        total = carry.total_weight + weight
        addition = Addition.weighted(weight, carry.total_weight, total).over(objective.scale)
        is_summed = [dtype is not None for dtype in objective.sum_dtypes]
        added, (loss, aux, changes) = accumulated(
            lambda: objective.gradients(carry.held, args, kwargs),
            [x if flag else None for x, flag in zip(carry.sums, is_summed, strict=True)],
            addition,
        )
        # Flax's fp8 statistics are running maxima.
        results = zip(added, carry.sums, is_summed, strict=True)
        sums = [x if flag else jnp.maximum(x, before) for x, before, flag in results]
        changes = {path: x for path, x in changes.items() if path in carry.held}
        changes = objective.model.screened(changes, carry.held, lambda: True)
        return _Carry(sums, carry.held | changes, total), (weight, loss, aux)


def _scan(turn: Callable[..., Any], carry: _Carry, inputs: Any) -> tuple[_Carry, Any]:
    """`lax.scan`, or Python's loop in an eager call, where a scan would compile every time."""
    if versions.is_staging() or is_traced((carry, inputs)):
        final, stack = lax.scan(turn, carry, inputs)
        return final, stack
    results = []
    for index in inputs[1]:
        carry, result = turn(carry, ([x[index] for x in inputs[0]], index))
        results.append(result)
    return carry, jax.tree.map(lambda *each: jnp.stack(each), *results)


def _reduced(stacks: Sequence[jax.Array], choice: str, weights: jax.Array, axis: int = 0) -> Any:
    """One value from those of all microbatches, which are stacked by their size."""
    if choice == "concatenate":
        merged = [lax.collapse(jnp.moveaxis(_whole(x), 0, axis), axis, axis + 2) for x in stacks]
        return jnp.concatenate(merged, axis)
    if choice == "first":
        return stacks[0][0]
    values = jnp.concatenate(stacks)
    if choice == "stack":
        return values
    if choice in ("max", "min"):
        return getattr(values, choice)(0)
    values = to_work_dtype(values, None) if is_inexact(values) else values
    if choice == "sum":
        return values.sum(0)
    fractions = weights / jnp.where(weights.sum() == 0, 1, weights.sum())
    fractions = fractions.reshape(-1, *[1] * (values.ndim - 1))
    dtype = values.dtype if is_inexact(values) else fractions.dtype
    return Addition(counts=fractions != 0, factor=fractions).term(values, dtype).sum(0)


def _whole(x: jax.Array) -> Any:
    """`x` on every device, since an Explicit axis cannot be merged into another."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x
