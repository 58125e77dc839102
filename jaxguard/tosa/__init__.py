"""Read, validate and write TOSA graphs, and lower JAX functions to them."""

from typing import TYPE_CHECKING

from jaxguard.tosa._findings import (
    ArityFinding,
    GraphFinding,
    LimitFinding,
    MismatchFinding,
    RankFinding,
)
from jaxguard.tosa._target import Level, Target
from jaxguard.tosa._validator.validation import validate

__all__ = [
    "ArityFinding",
    "GraphFinding",
    "Level",
    "LimitFinding",
    "MismatchFinding",
    "RankFinding",
    "Target",
    "export",
    "validate",
]

if TYPE_CHECKING:
    from jaxguard.tosa._lowering.exporting import export
else:

    def __getattr__(name):
        # Only exporting needs JAX, which takes longer to import than a file to validate.
        if name != "export":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from jaxguard.tosa._lowering.exporting import export

        return export
