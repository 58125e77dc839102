"""The arguments of `guard`, checked."""

import dataclasses
import numbers
from collections.abc import Callable, Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxguard._core.errors import GradientTransformError
from jaxguard._core.findings import Finding
from jaxguard._core.kinds import GradientKind
from jaxguard._core.source import caller_source
from jaxguard.gradients.leaves import dtype_of, is_traced
from jaxguard.gradients.loss_scale import DynamicLossScale
from jaxguard.gradients.scalars import require_scalar


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    """Numbers may be traced, as `optax.inject_hyperparams` makes them."""

    inner: optax.GradientTransformationExtraArgs
    every: ArrayLike | Callable[[Any], ArrayLike]
    weighted: bool
    clip: ArrayLike | None
    loss_scale: ArrayLike | DynamicLossScale | None
    dtype: np.dtype[Any] | None
    warn: bool
    axis_names: tuple[Hashable, ...]

    def __post_init__(self) -> None:
        if not callable(self.every) and not _is_count(self.every):
            raise GradientTransformError(
                Finding(
                    kind=GradientKind.INVALID_SCALAR,
                    message=f"every is {self.every!r}, which is no count of microbatches",
                    source=caller_source(),
                    help="pass a whole number from 1, or a function of the steps applied",
                )
            )
        if self.clip is not None:
            require_scalar(self.clip, "clip", self.dtype, divisor=True)
        if not isinstance(self.loss_scale, DynamicLossScale | None):
            name = 'loss_scale, unless it is "dynamic",'
            require_scalar(self.loss_scale, name, jnp.float32, divisor=True)

    @property
    def accumulates(self) -> bool:
        """Whether the state has a window. An array that holds 1 counts: it may be traced next."""
        return not (isinstance(self.every, numbers.Integral) and self.every == 1)


def _is_count(every: Any) -> bool:
    if dtype_of(every) is None or isinstance(every, bool) or np.ndim(every):
        return False
    return is_traced(every) or (1 <= float(every) < 2**31 and float(every).is_integer())
