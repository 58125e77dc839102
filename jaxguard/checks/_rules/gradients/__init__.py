"""Rules about derivatives, and the updates that are made of them."""

from jaxguard.checks._rules.gradients import (  # noqa: F401
    moves_each_microbatch,
    no_gradient,
    unsafe_gradient,
    unused_loss_scale,
    update_after_guard,
)
