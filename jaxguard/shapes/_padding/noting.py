"""Following bounds in a trace that is going to be compiled.

An ordinary marker stands between a value and its uses, which changes what autodiff saves. Here a
marker's result is left unused, and the analysis reads it as if all later uses went through it.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from jaxguard._core import markers, versions
from jaxguard._core.body import Body
from jaxguard._core.findings import Finding
from jaxguard._core.tracing import Trace
from jaxguard._ir.control import inner_jaxprs, walk
from jaxguard.shapes._session import checking, padding_findings, using

_noting: ContextVar["NotedBounds | None"] = ContextVar("noting", default=None)

# The functions that declared a bound outside `noting_bounds`. JAX may reuse those traces from its
# cache, and they have no markers.
_traced_unheard: set[str] = set()


class NotedBounds:
    """The bounds of one trace."""

    def __init__(self) -> None:
        self.heard_in: set[str] = set()

    def findings(self, trace: Trace, trace_again: Callable[[], Any]) -> list[Finding]:
        """Misused padding. `trace_again` gives a new `Traced`, if JAX's own lacks some bounds."""
        body = trace.body
        if self._lacks_bounds(body):
            with checking():
                body = Body.of(trace_again().jaxpr)
        return padding_findings(body, trace)

    def _lacks_bounds(self, body: Body) -> bool:
        unheard = _traced_unheard - self.heard_in
        if not unheard:
            return False
        functions = {versions.traced_function(body.jaxpr)}
        for eqn, _ in walk(body.jaxpr):
            functions.update(map(versions.traced_function, inner_jaxprs(eqn)))
        return not unheard.isdisjoint(functions)


@contextlib.contextmanager
def noting_bounds() -> Iterator[NotedBounds]:
    """Collect the bounds of the trace that runs within, and leave JAX's cache keys as they are."""
    noted = NotedBounds()
    with using(_noting, noted):
        yield noted


def note(leaf: Any, tag: markers.Tag) -> None:
    """What `bounded` and `require_exact` do with a leaf where no check has a session."""
    functions = versions.functions_being_traced()
    noted = _noting.get()
    if noted is None:
        _traced_unheard.update(functions)
        return
    noted.heard_in.update(functions)
    markers.mark_aside(leaf, tag)
