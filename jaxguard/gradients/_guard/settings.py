"""The arguments of `guard`, checked."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxguard._core.errors import refusal
from jaxguard._core.kinds import GradientKind
from jaxguard.gradients._guard.spikes import SpikeSkipping
from jaxguard.gradients._leaves import dtype_of, is_traced
from jaxguard.gradients._loss_scale import DynamicLossScale
from jaxguard.gradients._scalars import require_scalar

# Marks a field of a pytree dataclass that is no array, and so part of a compiled program's key.
STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Settings:
    """All but the user's functions, so that guards with equal settings share their programs.

    Numbers may be traced, as `optax.inject_hyperparams` makes them.

    Attributes:
        accumulates: Whether the state has a window.
    """

    clip: ArrayLike | None
    fixed_scale: ArrayLike | None
    average: ArrayLike | None
    dynamic_scale: DynamicLossScale | None = dataclasses.field(metadata=STATIC)
    spikes: SpikeSkipping | None = dataclasses.field(metadata=STATIC)
    accumulates: bool = dataclasses.field(metadata=STATIC)
    weighted: bool = dataclasses.field(metadata=STATIC)
    dtype: np.dtype[Any] | None = dataclasses.field(metadata=STATIC)
    warn: bool = dataclasses.field(metadata=STATIC)
    axis_names: tuple[Hashable, ...] = dataclasses.field(metadata=STATIC)

    def require_usable(self) -> None:
        if self.clip is not None:
            require_scalar(self.clip, "clip", self.dtype, divisor=True)
        if self.fixed_scale is not None:
            name = 'loss_scale, unless it is "dynamic",'
            require_scalar(self.fixed_scale, name, jnp.float32, divisor=True)
        if self.average is not None:
            require_scalar(self.average, "average", jnp.float32, divisor=True)
            if not is_traced(self.average) and np.float32(self.average) >= 1:  # type: ignore[arg-type]
                problem = f"average is {self.average}, which is not below 1 in float32"
                raise refusal(GradientKind.INVALID_SCALAR, problem, "pass a decay, such as 0.999")


def require_every(every: Any) -> None:
    if callable(every) or _is_count(every):
        return
    raise refusal(
        GradientKind.INVALID_SCALAR,
        f"every is {every!r}, which is no count of microbatches",
        "pass a whole number from 1, or a function of the steps applied",
    )


def _is_count(every: Any) -> bool:
    if dtype_of(every) is None or isinstance(every, bool) or np.ndim(every):
        return False
    return is_traced(every) or (1 <= float(every) < 2**31 and float(every).is_integer())
