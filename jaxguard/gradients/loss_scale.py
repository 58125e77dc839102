"""How a dynamic loss scale adapts."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxguard.gradients.scalars import require_scalar


@dataclasses.dataclass(frozen=True)
class DynamicLossScale:
    """Halves after a window that is not finite, and doubles after `growth_interval` good ones.

    `loss_scale="dynamic"` stands for these defaults.
    """

    initial: float = 2.0**15
    growth_interval: int = 2000
    minimum: float = 1.0
    maximum: float = 2.0**24

    def __post_init__(self) -> None:
        for name in ("initial", "minimum", "maximum"):
            require_scalar(getattr(self, name), f"the {name} loss scale", "f4", divisor=True)
        if not self.minimum <= self.initial <= self.maximum or self.growth_interval < 1:
            raise ValueError(
                f"{self} needs minimum <= initial <= maximum, and growth_interval >= 1"
            )

    def adapt(
        self, scale: jax.Array, streak: jax.Array, updated: jax.Array, overflowed: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The next scale, and the next count of good windows at that scale."""
        streak = streak + updated.astype(streak.dtype)
        grows = streak >= self.growth_interval
        scale = jnp.where(overflowed, scale / 2, jnp.where(grows, scale * 2, scale))
        return jnp.clip(scale, self.minimum, self.maximum), jnp.where(overflowed | grows, 0, streak)
