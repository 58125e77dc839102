"""Weighted accumulation for people who write their own loop."""

import copy
import dataclasses
from enum import IntEnum
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxguard._core.errors import GradientTransformError, WeightedAccumulationError, refusal
from jaxguard._core.kinds import AccumulationKind
from jaxguard.gradients._accumulation import Addition, require_weight, screened_weight, weight_unit
from jaxguard.gradients._devices import disguised, in_places_of, placed_like
from jaxguard.gradients._leaves import (
    PyTree,
    checked_dtype,
    checked_scalar,
    float_leaves,
    is_overwritten,
    is_quantized_container,
    is_traced,
    real_dtype,
    times,
    work_dtype,
)
from jaxguard.gradients._validation import Gradients, in_structure_of, require_fit, validated

_MOST_MICROBATCHES = 2**31 - 1


class AccumulatorStatus(IntEnum):
    """What would have been raised, had the values been concrete."""

    OK = 0
    INVALID_WEIGHT = 1
    COUNTER_OVERFLOW = 2
    EMPTY_WEIGHT = 3


class Finished(NamedTuple):
    """A window's unscaled gradients, and its `AccumulatorStatus`."""

    grads: PyTree
    status: jax.Array


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Accumulator:
    """An immutable window of weighted gradients. It is a pytree, and works eagerly and under jit.

    A refused microbatch leaves the window as it was. The refusal is raised if the values are
    concrete; if they are traced, the window's first refusal stays in `status`.

    >>> window = Accumulator({"w": jnp.zeros(())})
    >>> window = window.add({"w": 4.0}, weight=3).add_sum({"w": 8.0}, weight=1)
    >>> float(window.finish().grads["w"]), int(window.microbatches), window.total_weight
    (5.0, 2, 4.0)

    Attributes:
        sums: The weighted sums, times `loss_scale`, and over the total weight while it is below 1.
        microbatches: How many were added, those of weight 0 included.
        weight_parts: Two floats whose sum is the total weight, exact for integers up to 2^48.
        present: For each leaf of `sums`, whether any microbatch had a gradient for it.
        loss_scale: What the caller multiplies the loss by, and `finish` divides out.
        status: An `AccumulatorStatus`.
    """

    sums: PyTree
    microbatches: jax.Array
    weight_parts: jax.Array
    present: jax.Array
    loss_scale: jax.Array
    status: jax.Array

    def __init__(
        self, params: PyTree, *, loss_scale: ArrayLike = 1.0, dtype: DTypeLike | None = None
    ) -> None:
        """An empty window for `params`. It sums in `dtype`: by default float32, or wider."""
        work = checked_dtype(dtype)
        sums = jax.tree.map(lambda x: jnp.zeros_like(x, work_dtype(x, work)), float_leaves(params))
        leaves = jax.tree.leaves(sums)
        fields = {
            "sums": sums,
            "microbatches": jnp.zeros((), jnp.int32),
            "weight_parts": jnp.zeros(2, real_dtype(leaves)),
            "present": jnp.zeros(max(len(leaves), 1), bool),
            "loss_scale": checked_scalar(
                loss_scale, "loss_scale", real_dtype(leaves), divisor=True
            ),
            "status": jnp.zeros((), jnp.int32),
        }
        vars(self).update(placed_like(fields, params))

    @property
    def total_weight(self) -> float | jax.Array:
        """An exact Python float; under jit, the nearest value of the work dtype."""
        if is_traced(self.weight_parts):
            return self.weight_parts.sum()
        return float(np.asarray(self.weight_parts, np.float64).sum())

    def add(self, grads: PyTree, weight: ArrayLike = 1) -> Self:
        """Add the gradient of a microbatch's mean loss. Weight 0 adds nothing, not even NaN."""
        return self._add(grads, weight, is_mean=True)

    def add_sum(self, grads: PyTree, weight: ArrayLike) -> Self:
        """Add the gradient of a microbatch's summed loss."""
        return self._add(grads, weight, is_mean=False)

    def finish(self, reduction: Literal["mean", "sum"] = "mean") -> Finished:
        """The weighted mean, or the sums. Under jit, the mean of no weight is zero, and flagged.

        A leaf that never had a gradient is `None`. Under jit that is not known, and it is zero.
        """
        if reduction not in ("mean", "sum"):
            raise ValueError(f'reduction is "mean" or "sum", not {reduction!r}')
        total = self.weight_parts.sum()
        empty = (total == 0) & (reduction == "mean")
        if not is_traced(empty) and empty:
            remedy = 'add a microbatch with a positive weight, or finish("sum")'
            raise refusal(AccumulationKind.EMPTY_WEIGHT, "the window has no weight", remedy)
        divisor = jnp.where((total == 0) | (reduction == "sum"), 1, total) / weight_unit(total)
        leaves, treedef = jax.tree.flatten(self.sums)
        means = _divided(leaves, self.loss_scale, divisor)
        present = [True] * len(leaves) if is_traced(self.present) else np.asarray(self.present)
        grads = [x if used else None for x, used in zip(means, present, strict=False)]
        status = _first_refusal(self.status, (empty, AccumulatorStatus.EMPTY_WEIGHT))
        return Finished(jax.tree.unflatten(treedef, grads), status)

    def reset(self) -> Self:
        """An empty window with the same settings."""
        return jax.tree.map(jnp.zeros_like, self)._replace(loss_scale=self.loss_scale)  # type: ignore[no-any-return]

    def restore(self, saved: PyTree) -> Self:
        """`saved`, such as a checkpoint's, once it is shown to be a window of this one's kind."""
        remedy = "restore a window that was saved for these parameters, with these settings"
        window: Self = in_structure_of(saved, self, "window", remedy)
        require_fit(window, self, "window", remedy)
        window = in_places_of(window, self)
        if problem := window._inconsistency(self.loss_scale):
            raise refusal(AccumulationKind.INVALID_STATE, problem, remedy)
        return window

    def _inconsistency(self, loss_scale: jax.Array) -> str | None:
        count, weight = int(self.microbatches), self.total_weight
        if self.loss_scale != loss_scale:
            return f"window.loss_scale is {self.loss_scale}, not {loss_scale}"
        if count < 0 or not 0 <= weight < np.inf or (weight > 0 and count == 0):
            return f"the window claims {count} microbatches with a total weight of {weight}"
        if weight == 0 and any(x.any() for x in jax.tree.leaves(self.sums)):
            return "the window has sums but no weight"
        if int(self.status) not in list(AccumulatorStatus):
            return f"window.status is {self.status}, which is no AccumulatorStatus"
        return None

    def _add(self, grads: PyTree, weight: ArrayLike, is_mean: bool) -> Self:
        gradients = self._validated(grads)
        require_weight(weight)
        leaves = [gradients.get(keys) for keys, _ in jax.tree.leaves_with_path(self.sums)]
        parts = _in_two_parts(weight, self.weight_parts.dtype)
        added, overflow = _added(self, leaves, parts, is_mean)
        if not is_traced(overflow) and overflow:
            raise refusal(
                AccumulationKind.COUNTER_OVERFLOW,
                f"a window of {self.microbatches} microbatches and weight {self.total_weight} "
                f"cannot count another of weight {weight}",
                "finish this window and start a new one",
            )
        return added  # type: ignore[no-any-return]

    def _validated(self, grads: PyTree) -> Gradients:
        grads = jax.tree.map_with_path(
            lambda k, x: None if is_overwritten(k) else x, grads, is_leaf=is_quantized_container
        )
        try:
            return validated(grads, self.sums)
        except GradientTransformError as error:
            kind = AccumulationKind.GRADIENT
            findings = (dataclasses.replace(finding, kind=kind) for finding in error.findings)
            raise WeightedAccumulationError(*findings) from error

    def _replace(self, **fields: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        names = self.__dataclass_fields__
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> Self:
        window = object.__new__(cls)
        vars(window).update(zip(cls.__dataclass_fields__, children, strict=True))
        return window


@jax.jit(static_argnums=3, inline=True)
def _added(
    window: Accumulator, grads: list[Any], parts: jax.Array, is_mean: bool
) -> tuple[Accumulator, jax.Array]:
    weight, invalid = screened_weight(parts[0], parts.dtype)
    total, lost = _exact_sum(window.weight_parts, jnp.where(invalid, 0, parts))
    overflow = ~invalid & (lost | (window.microbatches == _MOST_MICROBATCHES))
    taken = ~invalid & ~overflow
    before, weight = window.weight_parts.sum(), jnp.where(taken, weight, 0)
    # The gradient of a summed loss holds its weight already.
    addition = Addition.weighted(weight if is_mean else jnp.sign(weight), before, before + weight)

    sums, treedef = jax.tree.flatten(window.sums)
    refusals = (
        (invalid, AccumulatorStatus.INVALID_WEIGHT),
        (overflow, AccumulatorStatus.COUNTER_OVERFLOW),
    )
    added = window._replace(
        sums=jax.tree.unflatten(treedef, map(addition.add, sums, grads)),
        microbatches=window.microbatches + taken.astype(jnp.int32),
        weight_parts=jnp.where(taken, total, window.weight_parts),
        present=window.present | (taken & np.array([x is not None for x in grads] or [False])),
        status=_first_refusal(window.status, *refusals),
    )
    return added, overflow


@jax.jit(inline=True)
def _divided(leaves: list[jax.Array], first: jax.Array, second: jax.Array) -> list[jax.Array]:
    return [disguised(times(x, 1 / first)) / second.astype(x.dtype) for x in leaves]


def _first_refusal(status: jax.Array, *refusals: tuple[jax.Array, AccumulatorStatus]) -> jax.Array:
    for happened, code in refusals:
        status = jnp.where(happened & (status == 0), code.value, status)
    return status


def _in_two_parts(value: Any, dtype: Any) -> Any:
    """`value` as the nearest float of `dtype`, and the remainder.

    A float32 alone stops counting ones at 2^24.
    """
    if not is_traced(value):
        high = np.dtype(dtype).type(float(value))
        return np.array([high, float(value) - float(high)], dtype)
    value = jnp.asarray(value)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        return jnp.stack([value.astype(dtype), jnp.zeros((), dtype)])
    # The low 24 bits and the rest are each exact in float32.
    value = value.astype(
        np.promote_types(value.dtype, np.int32) if value.itemsize < 4 else value.dtype
    )
    low = value & 0xFFFFFF
    return jnp.stack(_two_sum((value - low).astype(dtype), low.astype(dtype)))


def _exact_sum(total: jax.Array, term: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sum, and whether it has grown too large to be counted or divided by."""
    high, error = _two_sum(total[0], term[0])
    high, low = _two_sum(high, error + (total[1] + term[1]))
    return jnp.stack([high, low]), ~(high <= 1 / jnp.finfo(high.dtype).tiny)


def _two_sum(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rounded sum and its exact error (Knuth). The barriers keep XLA from cancelling terms."""
    a, b = lax.optimization_barrier((a, b))
    total = lax.optimization_barrier(a + b)
    b_taken = lax.optimization_barrier(total - a)
    return total, (a - (total - b_taken)) + (b - b_taken)
