"""Find the silent mistakes of a training step from its jaxpr."""

from jaxguard.checks.checking import check
from jaxguard.checks.jitting import jit

__all__ = ["check", "jit"]
