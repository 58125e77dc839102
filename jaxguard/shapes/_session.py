"""What `check` enters around its trace, to hear of contracts and bounds.

A contract leaves nothing in the jaxpr: `expect` reports here while Python runs. JAX skips that
Python when it has the trace of a nested function in its cache, so a session that has heard anything
makes later sessions use another cache key. Programs without contracts keep all their caching.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import ClassVar, TypeVar

from jaxguard._core import markers
from jaxguard._core.body import Body
from jaxguard._core.errors import GuardError, raise_findings
from jaxguard._core.findings import Finding
from jaxguard._core.tracing import Trace
from jaxguard.shapes._naming.names import Names
from jaxguard.shapes._padding.facts import Bounded, Exact
from jaxguard.shapes._padding.flow import PaddingFlow, has_padding

Value = TypeVar("Value")

current_session: ContextVar["Session | None"] = ContextVar("session", default=None)
current_names: ContextVar[Names | None] = ContextVar("names", default=None)


class Session:
    """The contracts and bounds of one trace.

    Attributes:
        strict: Whether a broken contract raises at once.
    """

    _unspoilt_epoch: ClassVar[int] = 0

    def __init__(self, *, strict: bool = False) -> None:
        self.strict = strict
        self._epoch = Session._unspoilt_epoch
        self._violations: list[Finding] = []

    def findings(self, trace: Trace) -> list[Finding]:
        """Broken contracts and misused padding."""
        violations = list(dict.fromkeys(self._violations))
        return violations + padding_findings(trace.body, trace)

    def hear_contract(self, violations: Sequence[Finding]) -> None:
        self._spoil_cache()
        if self.strict:
            raise_findings(violations)
        self._violations += violations

    @contextlib.contextmanager
    def listening(self) -> Iterator["Session"]:
        with (
            using(current_session, self),
            using(current_names, Names()),
            markers.listening(Bounded, Exact, key=(Session, self._epoch)),
        ):
            try:
                yield self
            except Exception as crash:
                # A broken contract is the likely cause of what JAX refuses a few lines later.
                if not isinstance(crash, GuardError):
                    raise_findings(list(dict.fromkeys(self._violations)))
                raise

    def _spoil_cache(self) -> None:
        Session._unspoilt_epoch = max(Session._unspoilt_epoch, self._epoch + 1)


class _Nested(Session):
    """A trace within a trace, whose findings are the outer session's."""

    def findings(self, trace: Trace) -> list[Finding]:
        return []


def padding_findings(body: Body, trace: Trace) -> list[Finding]:
    """The misused padding of `body`, which has the inputs of `trace`."""
    if not has_padding(body, trace.declared):
        return []
    return PaddingFlow.over(body, trace.declared).findings()


def checking() -> contextlib.AbstractContextManager[Session]:
    """Collect the contracts and bounds of the trace that runs within."""
    return contextlib.nullcontext(_Nested()) if current_session.get() else Session().listening()


@contextlib.contextmanager
def using(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
