"""Find the silent mistakes of a training step from its jaxpr."""

from jaxguard._ir.nodes import Value
from jaxguard.checks.checking import check
from jaxguard.checks.jitting import jit
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, Suspicion, rule
from jaxguard.checks.silencing import SettingsError
from jaxguard.checks.targets import Target

__all__ = [
    "Program",
    "RuleKind",
    "SettingsError",
    "Suspicion",
    "Target",
    "Value",
    "check",
    "jit",
    "rule",
]
