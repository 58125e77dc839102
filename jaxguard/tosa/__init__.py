"""Read, validate and write TOSA graphs, and lower JAX functions to them."""

from jaxguard.tosa.findings import (
    ArityFinding,
    GraphFinding,
    LimitFinding,
    MismatchFinding,
    RankFinding,
)
from jaxguard.tosa.target import Level, Target
from jaxguard.tosa.validation import validate

__all__ = [
    "ArityFinding",
    "GraphFinding",
    "Level",
    "LimitFinding",
    "MismatchFinding",
    "RankFinding",
    "Target",
    "validate",
]
