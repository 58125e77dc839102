"""Rules about which entries meet which."""

from jaxguard.checks._rules.geometry import (  # noqa: F401
    index_out_of_bounds,
    label_leak,
    outer_broadcast,
    scrambled_axes,
    wrong_axis,
)
