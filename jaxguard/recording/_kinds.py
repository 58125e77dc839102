"""The stable codes of what a recorded run can show, beside `TensorConflictKind`."""

from enum import StrEnum, auto


class RunKind(StrEnum):
    RECOMPILE = auto()
    NONFINITE = auto()
    SPIKE = auto()
    DIVERGENCE = auto()
    STALLED = auto()
    MISSING_GRADIENT = auto()
    ZERO_GRADIENT = auto()
    SATURATED = auto()
    SKIPPED_UPDATES = auto()
    OPEN_WINDOW = auto()
    NO_GRADIENTS = auto()
    CUT_RECORD = auto()
    MISSING_PROCESS = auto()


class TraceFileKind(StrEnum):
    MALFORMED_RECORD = auto()
    NEWER_VERSION = auto()


class DiffKind(StrEnum):
    METADATA_CHANGED = auto()
    TENSORS_CHANGED = auto()
    NORM_CHANGED = auto()
    MORE_RECOMPILES = auto()
    NO_STEPS = auto()
    RESOLVED = auto()
