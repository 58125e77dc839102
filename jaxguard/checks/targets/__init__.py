"""Will it run there? Every obstacle between a traced function and a target."""

from enum import StrEnum, auto

from jaxguard._core.findings import Finding
from jaxguard._core.source import equation_source
from jaxguard._core.walker import Body, walk
from jaxguard.checks.targets.target import Target, resolve_target

__all__ = ["KINDS", "Target", "resolve_target", "target_findings"]


class TargetKind(StrEnum):
    UNSUPPORTED_PRIMITIVE = auto()


KINDS: tuple[StrEnum, ...] = tuple(TargetKind)


def target_findings(body: Body, target: str | Target) -> list[Finding]:
    """Every obstacle to running `body` on `target`."""
    target = resolve_target(target)
    return [
        Finding(
            kind=TargetKind.UNSUPPORTED_PRIMITIVE,
            message=f"{target.name} has no {eqn.primitive.name}",
            source=equation_source(eqn, *enclosing),
        )
        for eqn, enclosing in walk(body.jaxpr)
        if target.primitives is not None and eqn.primitive.name not in target.primitives
    ]
