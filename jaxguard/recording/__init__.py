"""Recording a run: conflicts, recompiles, value statistics, and where a NaN began."""

from jaxguard.probes._nonfinite.finding import NonfiniteOrigin, find_nonfinite
from jaxguard.recording._capture.observing import observe
from jaxguard.recording._capture.recorder import Recorder
from jaxguard.recording._kinds import DiffKind, RunKind, TraceFileKind
from jaxguard.recording._report.audit import Audit, GradientState
from jaxguard.recording._report.comparison import Change, compare_runs
from jaxguard.recording._report.conflicts import Conflict, Sighting
from jaxguard.recording._report.onsets import Onset
from jaxguard.recording._report.page import render_page
from jaxguard.recording._report.reading import read_run
from jaxguard.recording._report.recompiles import Recompiled
from jaxguard.recording._report.run_report import RunReport
from jaxguard.recording._store.history import Series
from jaxguard.recording._store.summaries import ValueSummary
from jaxguard.recording._store.trace_files import TraceFileError

__all__ = [
    "Audit",
    "Change",
    "Conflict",
    "DiffKind",
    "GradientState",
    "NonfiniteOrigin",
    "Onset",
    "Recompiled",
    "Recorder",
    "RunKind",
    "RunReport",
    "Series",
    "Sighting",
    "TraceFileError",
    "TraceFileKind",
    "ValueSummary",
    "compare_runs",
    "find_nonfinite",
    "observe",
    "read_run",
    "render_page",
]
