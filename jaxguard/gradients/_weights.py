"""Weighted accumulation: the one way in which a microbatch joins a running sum."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxguard._core.errors import refusal
from jaxguard._core.kinds import AccumulationKind
from jaxguard.gradients._leaves import is_traced, times
from jaxguard.gradients._scalars import checked_scalar, scalar_problem


class Addition(NamedTuple):
    """How one microbatch is added to each sum. A part that is `None` costs nothing.

    Attributes:
        is_open: Whether the sums hold anything. Stale ones are dropped as they are read, which
            saves a pass to clear them.
        keep: The factor for the sums so far.
        counts: Whether the microbatch has weight. If not, even its NaNs are left out.
        factor: The factor for the microbatch.
    """

    is_open: jax.Array | None = None
    keep: jax.Array | None = None
    counts: jax.Array | None = None
    factor: jax.Array | None = None

    @classmethod
    def weighted(cls, weight: jax.Array, before: jax.Array, after: jax.Array) -> "Addition":
        """For a gradient of this `weight`, while the total weight goes from `before` to `after`."""
        unit = weight_unit(after)
        keep = jnp.where(before > 0, weight_unit(before) / unit, 1)
        return cls(keep=keep, counts=weight != 0, factor=weight / unit)

    def over(self, scale: jax.Array | None) -> "Addition":
        """The same, for gradients that are still multiplied by a loss scale."""
        if scale is None:
            return self
        reciprocal = 1 / scale  # XLA stores a quotient, but fuses a product into its users.
        factor = reciprocal if self.factor is None else times(self.factor, reciprocal)
        return self._replace(factor=factor)

    def earlier(self, total: jax.Array) -> jax.Array:
        """What remains of a sum."""
        if self.is_open is not None:
            total = jnp.where(self.is_open, total, 0)
        return total if self.keep is None else times(total, self.keep)

    def term(self, x: Any, dtype: Any) -> jax.Array:
        """What is added to a sum of `dtype`."""
        term = jnp.asarray(x, dtype)
        if self.counts is not None:
            term = jnp.where(self.counts, term, 0)
        return term if self.factor is None else times(term, self.factor)

    def add(self, total: jax.Array, x: Any) -> jax.Array:
        """The next sum. `x` is `None` for an absent gradient."""
        if x is None:
            return self.earlier(total)
        return self.earlier(total) + self.term(x, total.dtype).reshape(total.shape)


def weight_unit(total: jax.Array) -> jax.Array:
    """What weights are measured in while they add up to `total`: 1, or a smaller total itself.

    A weight of 1e-30 would otherwise flush a gradient of 1e-10 to zero.
    """
    return lax.stop_gradient(jnp.where((total > 0) & (total < 1), total, 1))


def divisor_of(total: jax.Array) -> jax.Array:
    """What sums of this total weight are divided by to give their mean. 0 if they have none."""
    return total / weight_unit(total)


def require_weight(weight: Any) -> None:
    """Refuse a weight that is no scalar, or a concrete one that is negative or not finite."""
    problem = scalar_problem(weight, jnp.finfo(jnp.float32), divisor=False)
    if not problem and not is_traced(weight) and float(weight) < 0:
        problem = f"is {weight}, which is negative"
    if problem:
        remedy = "pass one number, 0 or more, such as the microbatch's count of tokens"
        raise refusal(AccumulationKind.INVALID_WEIGHT, f"the weight {problem}", remedy)


def screened_weight(weight: ArrayLike, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """The weight in `dtype`, or 0 if it is invalid; and whether it is."""
    x = checked_scalar(weight, "the weight", dtype)
    invalid = ~(x >= 0)
    return jnp.where(invalid, 0, x), invalid
