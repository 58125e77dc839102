"""Guarded gradients: Optax transforms that check their inputs and keep their numerics sound."""

from jaxguard.gradients._differentiation.microbatching import microbatched
from jaxguard.gradients._differentiation.objective import value_and_grad
from jaxguard.gradients._guard.settings import DynamicLossScale, SpikeSkipping
from jaxguard.gradients._guard.transformation import GuardedTransformation, guard
from jaxguard.gradients._links import cast, check_gradients, clip_by_global_norm, scale, unscale
from jaxguard.gradients._models import apply_gradients, keep_finite
from jaxguard.gradients.accumulator import Accumulator, AccumulatorStatus
from jaxguard.gradients.state import GuardState, Status, status

__all__ = [
    "Accumulator",
    "AccumulatorStatus",
    "DynamicLossScale",
    "GuardState",
    "GuardedTransformation",
    "SpikeSkipping",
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
