"""Guarded gradients and trace-time checks for JAX.

Names load on first use. The pytest plugin and the command import this package before the
user's code has set JAX's environment variables, so importing it must not import JAX.
"""

import importlib
from typing import TYPE_CHECKING

from jaxguard._core.errors import (
    ADRuleError as ADRuleError,
    DecodeError as DecodeError,
    GradientTransformError as GradientTransformError,
    GuardError as GuardError,
    GuardWarning as GuardWarning,
    SemanticError as SemanticError,
    ShapeGuardError as ShapeGuardError,
    TensorConflictError as TensorConflictError,
    WeightedAccumulationError as WeightedAccumulationError,
)
from jaxguard._core.findings import Finding as Finding, Severity as Severity, Source as Source
from jaxguard._core.kinds import (
    AccumulationKind as AccumulationKind,
    DecodeKind as DecodeKind,
    GradientKind as GradientKind,
    SemanticKind as SemanticKind,
    ShapeGuardKind as ShapeGuardKind,
    TensorConflictKind as TensorConflictKind,
)
from jaxguard._core.report import Report as Report

_AREAS = ("gradients", "checks", "shapes", "recording", "tosa", "staging")
_LAZY_NAMES = {
    "_core.meta": "TensorMeta",
    "_core.spec": "spec",
    "gradients": "Accumulator AccumulatorStatus DynamicLossScale GuardState Status"
    " cast check_gradients clip_by_global_norm guard"
    " microbatched scale status unscale value_and_grad",
    "checks": "check jit",
    "shapes": "ShapeTable bounded expect infer_shapes require_exact",
    "recording": "Recorder find_nonfinite observe",
    "staging": "decode_batch prefetch prepare_batch stage",
}
_HOMES = {name: module for module, names in _LAZY_NAMES.items() for name in names.split()}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name in _AREAS:
            return importlib.import_module(f"jaxguard.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'jaxguard' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"jaxguard.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *_HOMES, *_AREAS})
