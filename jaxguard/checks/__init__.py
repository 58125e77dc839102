"""Find the silent mistakes of a training step from its jaxpr."""

from jaxguard._ir.nodes import Value
from jaxguard.checks._checking import check
from jaxguard.checks._jitting import jit
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule
from jaxguard.checks._silencing import SettingsError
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
