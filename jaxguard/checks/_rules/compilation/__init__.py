"""Rules about what a step costs to compile and to hold in memory."""

from jaxguard.checks._rules.compilation import (  # noqa: F401
    captured_constant,
    state_drift,
    unrolled_loop,
    wasted_donation,
)
