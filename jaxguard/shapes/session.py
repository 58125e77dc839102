"""What `check` and `jit` enter around their trace, to hear of contracts and bounds."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from jaxguard._core.findings import Finding
from jaxguard._core.walker import Body


class Session:
    """The contracts and bounds of one trace.

    Attributes:
        marked: Whether the trace holds markers, so that it must not be the one that is compiled.
    """

    marked = False

    def findings(self, body: Body, arguments: Sequence[Any] = ()) -> list[Finding]:
        return []


@contextlib.contextmanager
def checking() -> Iterator[Session]:
    yield Session()
