"""Rules about derivatives, and the updates that are made of them."""

from jaxguard.checks.rules.gradients import no_gradient, unsafe_gradient, update_after_guard  # noqa: F401
