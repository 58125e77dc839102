"""Rules about which entries meet which."""

from jaxguard.checks.rules.geometry import index_out_of_bounds, outer_broadcast  # noqa: F401
