"""Recording a run: conflicts, recompiles, value statistics, and where a NaN began."""

from jaxguard.recording.observing import observe

__all__ = ["observe"]
