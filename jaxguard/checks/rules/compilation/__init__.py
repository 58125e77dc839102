"""Rules about what a step costs to compile and to hold in memory."""

from jaxguard.checks.rules.compilation import captured_constant, state_drift, wasted_donation  # noqa: F401
