"""The findings of staging and decoding, and the kind that a failure of the machine gets."""

import dataclasses
import re
from typing import Any

import numpy as np

from jaxguard._core.errors import DecodeError
from jaxguard._core.findings import Finding
from jaxguard._core.kinds import DecodeKind

# Runtimes raise one exception class for everything, so only the text tells their failures apart.
_KIND_BY_TEXT = (
    (re.compile(r"RESOURCE_EXHAUSTED|(?i:out.of.memory)"), DecodeKind.INFRASTRUCTURE),
    (re.compile(r"\bCUDA|\bcuda[A-Z]"), DecodeKind.CUDA),
    (re.compile(r"\bMetal\b|\bMETAL|\bMTL[A-Z]"), DecodeKind.METAL),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DtypeFault(Finding):
    """`unsupported_dtype`: the data's `dtype`, and the first `value` that would not survive."""

    dtype: np.dtype[Any] | None
    value: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceFault(Finding):
    """A failure of the `backend`. The `message` holds the runtime's own words."""

    backend: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class ItemFault(Finding):
    """A source that gave no image: its `index`, and for `unsupported_dtype` the type it needs."""

    index: int
    dtype: np.dtype[Any] | None = None


def refusal(kind: DecodeKind, message: str, help: str | None = None) -> DecodeError:
    return DecodeError(Finding(kind=kind, message=message, help=help))


def dtype_refusal(
    dtype: np.dtype[Any] | None, message: str, help: str, value: Any = None
) -> DecodeError:
    kind = DecodeKind.UNSUPPORTED_DTYPE
    return DecodeError(DtypeFault(kind=kind, message=message, help=help, dtype=dtype, value=value))


def kind_by_text(text: str) -> DecodeKind | None:
    for pattern, kind in _KIND_BY_TEXT:
        if pattern.search(text):
            return kind
    return None


def device_failure(
    error: Exception,
    backend: str,
    action: str,
    fallback: DecodeKind = DecodeKind.ACCELERATOR_INTEROP,
) -> DecodeError:
    """Classify what a runtime raised. The caller raises the result `from error`."""
    text = str(error) or type(error).__name__
    kind = kind_by_text(text) or fallback
    if isinstance(error, MemoryError):
        kind = DecodeKind.INFRASTRUCTURE
    return DecodeError(DeviceFault(kind=kind, message=f"{action} failed: {text}", backend=backend))


def thread_failure(error: RuntimeError) -> DecodeError:
    return refusal(DecodeKind.INFRASTRUCTURE, f"no thread could be started: {error}")
