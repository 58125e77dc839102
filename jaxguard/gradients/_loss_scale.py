"""The loss scale: how it adapts, and that the loss is differentiated at the current one."""

import dataclasses
import functools
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxguard._core import versions
from jaxguard._core.errors import GuardWarning, refusal
from jaxguard._core.kinds import GradientKind
from jaxguard.gradients._leaves import PyTree, is_traced
from jaxguard.gradients._scalars import require_scalar
from jaxguard.gradients.state import LossScaleState, find_guards, unboxed

# A scale that has fallen by this factor may have followed bad data, and not an overflow.
_DOUBTFUL_FALL = 16
_REMEDY = "use tx.step, or pass the step's own state to value_and_grad, inside the step"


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
        self, state: LossScaleState, is_finite: jax.Array, overflowed: jax.Array
    ) -> LossScaleState:
        """The state after a window. An empty one, or a spike, is neither finite nor overflowed.

        Gradients do not say whether an overflow or bad data spoilt them. So after a long fall the
        scale that was trusted before it gets another try, which costs one window if it fails.
        """
        scale, trusted = state.loss_scale, state.trusted_scale
        is_doubtful = scale * _DOUBTFUL_FALL <= trusted
        streak = state.good_windows + is_finite.astype(jnp.int32)
        grows = streak >= self.growth_interval

        next_scale = jnp.where(grows, scale * 2, scale)
        next_scale = jnp.where(overflowed, jnp.minimum(scale / 2, trusted), next_scale)
        no_scale_helps = overflowed & (scale <= self.minimum)
        goes_back = is_doubtful & (is_finite | no_scale_helps)
        next_scale = jnp.where(goes_back, trusted, next_scale)

        # During the other try, the scale that has just worked is the one to fall back to.
        proven = jnp.where(is_doubtful, scale, jnp.maximum(scale, trusted))
        return LossScaleState(
            loss_scale=jnp.clip(next_scale, self.minimum, self.maximum),
            window_loss_scale=scale,
            good_windows=jnp.where(overflowed | grows, 0, streak),
            trusted_scale=jnp.where(is_finite, proven, trusted),
        )


class ScaleInUse:
    """The loss scale that `value_and_grad` or `microbatched` took from a state.

    Attributes:
        value: Of several guards' scales the smallest, so that each one's backing off takes effect.
    """

    # The latest gradients that were made at a concrete dynamic scale, and the scales then.
    _latest: tuple[weakref.WeakValueDictionary[int, Any], list[jax.Array]] | None = None

    def __init__(self, state: PyTree) -> None:
        guards = [] if state is None else find_guards(state)
        scalings = [guard.scaling for guard in guards if guard.scaling]
        scales = [unboxed(scaling.loss_scale) for scaling in scalings]
        self.value = functools.reduce(jnp.minimum, scales) if scales else None
        self._dynamic = [unboxed(s.loss_scale) for s in scalings if s.good_windows is not None]

    def note(self, grads: PyTree) -> None:
        """Remember that `grads` were made at this scale, if it is one that can go stale."""
        if not self._dynamic or is_traced(self._dynamic):
            return
        if versions.is_staging():
            message = f"the dynamic loss scale is closed over, so it never changes here: {_REMEDY}"
            warnings.warn(message, GuardWarning, stacklevel=3)
        made = weakref.WeakValueDictionary({id(x): x for x in jax.tree.leaves(grads)})
        ScaleInUse._latest = made, self._dynamic

    @classmethod
    def require_current(cls, gradients: Iterable[Any], scaling: LossScaleState | None) -> None:
        """Refuse gradients that are known to have been made at another scale than the state's."""
        if cls._latest is None or scaling is None or scaling.good_windows is None:
            return
        (made, scales), current = cls._latest, scaling.loss_scale
        if not any(id(x) in made for x in gradients) or any(x is current for x in scales):
            return
        if is_traced(current) or not any(not x.is_deleted() and x == current for x in scales):
            raise refusal(
                GradientKind.STALE_LOSS_SCALE,
                "these gradients were made at the loss scale of an earlier state",
                _REMEDY,
            )
