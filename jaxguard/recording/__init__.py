"""Recording a run: conflicts, recompiles, value statistics, and where a NaN began."""

from jaxguard.recording.audit import Audit, GradientState, Onset
from jaxguard.recording.comparison import Change, compare_runs
from jaxguard.recording.conflicts import Conflict, Sighting
from jaxguard.recording.kinds import DiffKind, RunKind, TraceFileKind
from jaxguard.recording.nonfinite import NonfiniteOrigin, find_nonfinite
from jaxguard.recording.observing import observe
from jaxguard.recording.page import render_page
from jaxguard.recording.recompiles import Recompiled
from jaxguard.recording.recorder import Recorder
from jaxguard.recording.run_report import RunReport
from jaxguard.recording.trace_files import TraceFileError, read_run
from jaxguard.recording.value_log import ValueSummary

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
