"""The arguments of `guard`, checked, and the policies for the loss scale and for spikes."""

import dataclasses
import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxguard._core.errors import refusal
from jaxguard._core.kinds import GradientKind
from jaxguard.gradients._leaves import dtype_of, is_traced, require_scalar
from jaxguard.gradients.state import LossScaleState, SpikeState

# A scale that has been halved this often may have followed bad data, and not an overflow.
_DOUBTFUL_HALVINGS = 4
# After this many skips in a row, the tries at the trusted scale have failed too often for chance.
_FAILED_TRIES = 16

_LEVEL_WINDOWS = 16
_SPREAD_WINDOWS = 128
# Four in five deviations of a normal variable lie within 1.28 of its standard deviations.
_SPREAD_QUANTILE, _SPREAD_IN_DEVIATIONS = 0.8, 1.28
# However steady a run is, a spike doubles the norm, or adds a tenth to the loss.
_LEAST_NORM_RATIO = 2.0
_LEAST_LOSS_RISE = 0.1
_LOG_NORM, _LOSS, _LOG_LOSS = _SERIES = range(3)
# Marks a field of a pytree dataclass that is no array, and so part of a compiled program's key.
STATIC = {"static": True}


class Evidence(NamedTuple):
    """What a window says of its loss scale. An empty one, or a spike, says nothing.

    Attributes:
        is_faint: Whether it is finite, but may have underflowed.
        in_a_row: How many windows were skipped just before it.
    """

    is_finite: jax.Array
    overflowed: jax.Array
    is_faint: jax.Array
    in_a_row: jax.Array


@dataclasses.dataclass(frozen=True)
class DynamicLossScale:
    """A loss scale that halves after a window that is not finite, and doubles after good ones.

    `loss_scale="dynamic"` stands for these defaults. No scale can mend bad data, so bad data must
    not leave the scale low:

    - If the loss itself is not finite, the scale stays.
    - If the guard is not given the loss, bad data looks like an overflow. So a scale that has
      fallen 16-fold returns to where it was as soon as a window is finite, or the minimum fails
      too. If the overflow was real, that try costs one more window.
    - Only failures in a row lower the scale that it returns to. After scattered ones it tries a
      step higher, up to `initial`. If the fall was needed, that try costs about six windows.
    - A finite window at such a fallen scale is skipped if the root mean square of its scaled
      gradient is below 2^-10, since float16 may have lost a part of it. After 16 skips in a row,
      each such window halves the scale to return to, so training goes on if the fall was needed.

    Attributes:
        initial: The scale of the first window.
        growth_interval: How many good windows double the scale.
        minimum: The lowest scale.
        maximum: The highest scale.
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

    def adapt(self, state: LossScaleState, window: Evidence) -> LossScaleState:
        """The state after a window.

        Gradients do not say whether an overflow or bad data spoilt them. So after a long fall the
        scale that was trusted before it gets another try, which costs a few windows if it fails.
        """
        is_finite, overflowed, is_faint, in_a_row = window
        scale, trusted = state.loss_scale, state.trusted_scale
        streak = state.good_windows + is_finite.astype(jnp.int32)
        grows = streak >= self.growth_interval
        next_scale = jnp.where(grows, scale * 2, scale)
        next_scale = jnp.where(overflowed, jnp.minimum(scale / 2, trusted), next_scale)

        # A scale that is too high fails every time. Failures with good windows between them prove
        # nothing, and may have cost some trust before, so the try then aims a step higher.
        is_scattered = is_finite & (in_a_row < _DOUBTFUL_HALVINGS)
        aim = jnp.where(is_scattered & (2 * trusted <= self.initial), 2 * trusted, trusted)
        no_scale_helps = overflowed & (scale <= self.minimum)
        is_doubtful = is_far_below_trusted(state)
        next_scale = jnp.where(is_doubtful & (is_finite | no_scale_helps), aim, next_scale)
        # Trust that has sunk to the minimum would never be tried again, so the search starts over.
        starts_over = no_scale_helps & (trusted * 2**_DOUBTFUL_HALVINGS <= self.initial)
        next_scale = jnp.where(starts_over, self.initial, next_scale)
        trusted = jnp.where(starts_over, self.initial, trusted)

        # During the try after a run, the scale that has just worked is the one to fall back to.
        proven = jnp.where(is_doubtful & ~is_scattered, scale, jnp.maximum(scale, trusted))
        # A faint window proves too little for that. Trust wanes in the end, so that tries stop.
        waned = jnp.where(in_a_row >= _FAILED_TRIES, trusted / 2, trusted)
        proven = jnp.where(is_faint, waned, proven)
        return LossScaleState(
            loss_scale=jnp.clip(next_scale, self.minimum, self.maximum),
            window_loss_scale=scale,
            good_windows=jnp.where(overflowed | grows, 0, streak),
            trusted_scale=jnp.where(is_finite, proven, trusted),
        )


def is_far_below_trusted(state: LossScaleState) -> jax.Array:
    """Whether a dynamic scale may have followed bad data."""
    is_far: jax.Array = state.loss_scale * 2**_DOUBTFUL_HALVINGS <= state.trusted_scale
    return is_far


@dataclasses.dataclass(frozen=True)
class SpikeSkipping:
    """When a window counts as a spike. `skip_spikes=True` stands for these defaults.

    The level is a median and the spread a quantile of the deviations from it, so that no single
    outlier moves either, and a steady trend does not count as noise.

    The level is taken over the last 16 windows, and the spread over the last 128, both of the loss
    and of the logarithm of the gradient's norm. A spike must also at least double the norm, or add
    a tenth to the loss. It leaves the loss scale alone.

    Attributes:
        threshold: How many robust standard deviations above its level a spike lies.
        patience: How many spikes in a row are skipped. The next is taken as the new level.
        warmup: How many windows are applied before the first is judged.
    """

    threshold: float = 6.0
    patience: int = 4
    warmup: int = 16

    def __post_init__(self) -> None:
        counts = (self.patience, self.warmup)
        are_counts = all(isinstance(n, numbers.Integral) and n >= 1 for n in counts)
        if not (are_counts and 0 < self.threshold < np.inf):
            raise ValueError(f"{self} needs a positive threshold, and whole numbers from 1")

    def init(self) -> SpikeState:
        count = jnp.zeros((), jnp.int32)
        values = jnp.zeros((len(_SERIES), _LEVEL_WINDOWS), jnp.float32)
        deviations = jnp.zeros((len(_SERIES), _SPREAD_WINDOWS), jnp.float32)
        return SpikeState(values, deviations, count, count, count)

    def judge(
        self, state: SpikeState, norm: jax.Array, loss: jax.Array
    ) -> tuple[jax.Array, SpikeState]:
        """Whether to skip a finite window as a spike, and the state after it."""
        values = _series(norm, loss)
        level = _quantile(state.recent_values, state.measured_windows, 0.5)
        # The first window had no level to deviate from.
        spread = _quantile(state.recent_deviations, state.measured_windows - 1, _SPREAD_QUANTILE)
        least = jnp.stack([np.log(_LEAST_NORM_RATIO), _LEAST_LOSS_RISE * abs(level[_LOSS]), 0.0])
        limit = jnp.maximum(spread * (self.threshold / _SPREAD_IN_DEVIATIONS), least)
        is_high = values - level > limit

        # A small positive loss has a long upper tail, so it must stand out as a logarithm too.
        is_positive = state.recent_values[_LOSS].min() > 0
        is_loss_high = is_high[_LOSS] & (is_high[_LOG_LOSS] | ~is_positive)
        is_judged = state.measured_windows >= self.warmup
        stands_out = is_judged & (is_high[_LOG_NORM] | is_loss_high)
        is_spike = stands_out & (state.consecutive_spikes < self.patience)

        starts_level = (stands_out & ~is_spike) | (state.measured_windows == 0)
        recent = jnp.where(is_spike, state.recent_values, _pushed(state.recent_values, values))
        # A spike widens the spread by a bounded step: what keeps recurring becomes usual.
        deviations = abs(values - level)
        deviations = jnp.where(is_spike & is_high, limit, deviations)
        return is_spike, SpikeState(
            recent_values=jnp.where(starts_level, values[:, None], recent),
            recent_deviations=_pushed(state.recent_deviations, deviations),
            measured_windows=jnp.minimum(state.measured_windows, 2**30) + 1,
            consecutive_spikes=jnp.where(is_spike, state.consecutive_spikes + 1, 0),
            skipped_spikes=state.skipped_spikes + is_spike.astype(jnp.int32),
        )


def _series(norm: jax.Array, loss: jax.Array) -> jax.Array:
    limits = jnp.finfo(jnp.float32)
    pair = lax.stop_gradient(jnp.stack([norm, loss])).astype(jnp.float32)
    log_norm, log_loss = jnp.log(jnp.clip(pair, limits.tiny, limits.max))
    return jnp.stack([log_norm, pair[1], log_loss])


def _quantile(rows: jax.Array, count: jax.Array, fraction: float) -> jax.Array:
    """Of the first `count` entries of each row."""
    count = jnp.clip(count, 1, rows.shape[1])
    known = jnp.where(jnp.arange(rows.shape[1])[None] < count, rows, jnp.inf)
    # For so few entries, comparing all pairs is many times faster than XLA's sort.
    at_or_below = (known[:, None, :] <= known[:, :, None]).sum(2, dtype=jnp.int32)
    rank = jnp.round(fraction * (count - 1).astype(jnp.float32)).astype(jnp.int32)
    return jnp.where(at_or_below > rank, known, jnp.inf).min(1)


def _pushed(rows: jax.Array, newest: jax.Array) -> jax.Array:
    return jnp.concatenate([newest[:, None], rows[:, :-1]], axis=1)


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
