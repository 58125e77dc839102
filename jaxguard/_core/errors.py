"""The exceptions. Each carries findings, and each family of kinds has its own class."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any

from jaxguard._core import kinds
from jaxguard._core.findings import Finding
from jaxguard._core.rendering import plain_text
from jaxguard._core.source import caller_source

_MOST_PRINTED = 50


class GuardError(Exception):
    """The base class of jaxguard's errors. It is named after the package, not after `guard`.

    It holds one or more `findings`, and the first one's fields read as the error's own, as in
    `error.kind` and `error.path`. It can be pickled.
    """

    def __init__(self, *findings: Finding) -> None:
        super().__init__(*findings)
        self.findings = findings
        self.kind: StrEnum = findings[0].kind

    def __getattr__(self, name: str) -> Any:
        if name in self.args[0].__dataclass_fields__:
            return getattr(self.args[0], name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __str__(self) -> str:
        text, hidden = plain_text(self.findings[:_MOST_PRINTED]), self.findings[_MOST_PRINTED:]
        return f"{text}\n\n... and {len(hidden)} more in `.findings`" if hidden else text

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle drops `__cause__`, which is part of what these errors promise.
        cause = {"__cause__": self.__cause__} if isinstance(self.__cause__, GuardError) else {}
        return type(self), self.findings, self.__dict__ | cause


class GradientTransformError(GuardError):
    """Gradients or settings that a transform cannot use."""


class WeightedAccumulationError(GuardError):
    """A microbatch that a window cannot take, or a window that cannot be finished or restored."""


class ShapeGuardError(GuardError):
    """A broken shape contract or guard, or a query that the shape table cannot answer."""


class ADRuleError(GuardError):
    """A `ShapeGuardError` met inside a derivative rule, and kept as this error's `__cause__`."""

    def __setattr__(self, name: str, value: Any) -> None:
        # JAX replaces the cause of what a backward pass raises with a stack trace of its own.
        if name != "__cause__" or not isinstance(self.__cause__, ShapeGuardError):
            super().__setattr__(name, value)


class TensorConflictError(GuardError):
    """Two observations of one tensor that disagree."""


class DecodeError(GuardError):
    """Data that cannot reach the device exactly."""


class SemanticError(GuardError):
    """A TOSA graph that breaks the specification."""


class GuardWarning(UserWarning):
    """The category of everything that jaxguard sends through `warnings`."""


_ERROR_OF_KINDS: dict[type[StrEnum], type[GuardError]] = {
    kinds.GradientKind: GradientTransformError,
    kinds.AccumulationKind: WeightedAccumulationError,
    kinds.ShapeGuardKind: ShapeGuardError,
    kinds.TensorConflictKind: TensorConflictError,
    kinds.DecodeKind: DecodeError,
    kinds.SemanticKind: SemanticError,
}


def refusal(kind: StrEnum, message: str, remedy: str) -> GuardError:
    """The error for one fault at the user's line that is running now."""
    finding = Finding(kind=kind, message=message, help=remedy, source=caller_source())
    return _ERROR_OF_KINDS.get(type(kind), GuardError)(finding)


def raise_findings(findings: Sequence[Finding]) -> None:
    """Raise the findings, if there are any, as the error that the first one's kind belongs to."""
    if findings and getattr(findings[0], "derivative_rule", None):
        raise ADRuleError(*findings) from ShapeGuardError(*findings)
    if findings:
        raise _ERROR_OF_KINDS.get(type(findings[0].kind), GuardError)(*findings)
