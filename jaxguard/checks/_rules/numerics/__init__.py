"""Rules about what dtypes and formulas do to numbers."""

from jaxguard.checks._rules.numerics import (  # noqa: F401
    constant_out_of_range,
    double_softmax,
    integer_overflow,
    lost_update,
    low_precision_accumulation,
    silent_upcast,
    unsafe_value,
)
