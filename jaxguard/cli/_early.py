"""Telling of a fault while the script still runs.

The report comes at the end. A training run ends hours later, or is killed with no time to print.
"""

import contextlib
import threading
from typing import TextIO

from jaxguard._core.findings import Finding, Severity
from jaxguard._core.report import Report
from jaxguard.cli._output import show

PATIENCE = 20.0
"""In seconds. A script that ends this soon after a finding gets only its report."""


class EarlyWarnings:
    """Prints each warning and error that it hears of, unless it is closed first."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._waiting: list[Finding] = []
        self._timer: threading.Timer | None = None

    def hear(self, finding: Finding) -> None:
        if finding.severity == Severity.NOTE:
            return
        self._waiting.append(finding)
        if self._timer is None:
            # A thread, since the script's own may by then be hours deep in one compiled loop.
            self._timer = threading.Timer(PATIENCE, self._tell)
            self._timer.daemon = True
            self._timer.start()

    def close(self) -> None:
        if timer := self._timer:
            timer.cancel()
            timer.join()

    def _tell(self) -> None:
        # No lock, which a fork could leave held. What is heard from here on starts a new timer.
        self._timer = None
        findings, self._waiting = self._waiting, []
        if findings:
            with contextlib.suppress(OSError, ValueError):  # The script may have closed the stream.
                show("\njaxguard: the script goes on, but these were found:", self._stream)
                show(Report.gravest_first(findings), self._stream)
