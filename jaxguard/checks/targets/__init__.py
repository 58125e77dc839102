"""Will it run there? Every obstacle between a traced function and a target."""

from jaxguard._ir.obstacles import Obstacle, ObstacleKind
from jaxguard.checks.targets._findings import KINDS, target_findings
from jaxguard.checks.targets._target import TARGETS, Target, resolve_target

__all__ = [
    "KINDS",
    "TARGETS",
    "Obstacle",
    "ObstacleKind",
    "Target",
    "resolve_target",
    "target_findings",
]
