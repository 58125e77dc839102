"""The built-in rules. Each module's docstring is its section of docs/rules.md."""

from jaxguard.checks.rules import (  # noqa: F401
    captured_constant,
    constant_out_of_range,
    double_softmax,
    index_out_of_bounds,
    integer_overflow,
    key_reuse,
    lost_update,
    low_precision_accumulation,
    no_gradient,
    outer_broadcast,
    silent_upcast,
    state_drift,
    unchecked,
    unsafe_gradient,
    update_after_guard,
    wasted_donation,
)
