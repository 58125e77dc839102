"""Experiments that run a step on its real arguments, for the faults that a trace cannot show."""

from jaxguard._core.kinds import ProbeKind
from jaxguard.probes._findings import Experiment, ExperimentOutcome, Measured, ProbeReport
from jaxguard.probes._nonfinite.finding import NonfiniteOrigin, find_nonfinite
from jaxguard.probes._probing import probe

__all__ = [
    "Experiment",
    "ExperimentOutcome",
    "Measured",
    "NonfiniteOrigin",
    "ProbeKind",
    "ProbeReport",
    "find_nonfinite",
    "probe",
]
