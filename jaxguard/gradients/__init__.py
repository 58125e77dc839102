"""Guarded gradients: Optax transforms that check their inputs and keep their numerics sound."""

from jaxguard.gradients.accumulator import Accumulator, AccumulatorStatus
from jaxguard.gradients.differentiation import value_and_grad
from jaxguard.gradients.frameworks import apply_gradients, keep_finite
from jaxguard.gradients.guarded import GuardedTransformation, guard
from jaxguard.gradients.links import cast, check_gradients, clip_by_global_norm, scale, unscale
from jaxguard.gradients.loss_scale import DynamicLossScale
from jaxguard.gradients.microbatching import microbatched
from jaxguard.gradients.state import GuardState, Status, status

__all__ = [
    "Accumulator",
    "AccumulatorStatus",
    "DynamicLossScale",
    "GuardState",
    "GuardedTransformation",
    "Status",
    "apply_gradients",
    "cast",
    "check_gradients",
    "clip_by_global_norm",
    "guard",
    "keep_finite",
    "microbatched",
    "scale",
    "status",
    "unscale",
    "value_and_grad",
]
