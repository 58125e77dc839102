"""The commands that are running. They enter themselves here before JAX or the checker is loaded."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol

from jaxguard._core.findings import Finding
from jaxguard._core.report import Report

if TYPE_CHECKING:
    from jaxguard.checks._calls import JittedCall
    from jaxguard.checks._checking import CheckSettings
    from jaxguard.checks._hooking import Callee


class Command(Protocol):
    """`jaxguard run` or the pytest plugin, while it checks all that is jitted."""

    def settings(self) -> "CheckSettings": ...

    def add(self, findings: Iterable[Finding]) -> None: ...

    def add_at_new_lines(self, findings: Iterable[Finding]) -> None:
        """Add the findings of a trace whose parts may have been checked by themselves."""

    def hear(self, call: "JittedCall", report: Report) -> None:
        """Called for each new trace, before its call runs."""

    def meet(self, call: "JittedCall") -> None:
        """Called after that, and whenever else a call leaves jit's fast path."""

    def run(self, callee: "Callee", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call of a function that was jitted under a command."""


commands: list[Command] = []
