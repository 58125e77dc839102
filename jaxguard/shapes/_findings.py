"""The typed details of the shape findings."""

import dataclasses
from collections.abc import Hashable

from jaxguard._core.findings import Finding, Source
from jaxguard._core.versions import running_derivative_rule


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShapeFinding(Finding):
    """`derivative_rule` names the custom rule in which it was met, and makes it `ADRuleError`."""

    derivative_rule: str | None = dataclasses.field(default_factory=running_derivative_rule)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalFinding(ShapeFinding):
    """A local id that names no value."""

    local_id: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeyFinding(ShapeFinding):
    """A key whose metadata is missing or not exact."""

    key: Hashable


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContractFinding(ShapeFinding):
    """A broken `expect`. `bound_at` holds the lines that gave its names their values."""

    bound_at: tuple[Source, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class GuardFinding(ShapeFinding):
    """Sizes that break the guard `condition`."""

    condition: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class PaddingFinding(ShapeFinding):
    """Padding that was taken for data. `bound_at` holds the line that made the bound."""

    bound_at: tuple[Source, ...] = ()
