"""What is checked of a tensor or shape by itself: its type, rank, size and data."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from enum import StrEnum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxguard._core.kinds import SemanticKind as Kind
from jaxguard.tosa._findings import GraphFinding, LimitFinding, MismatchFinding, RankFinding
from jaxguard.tosa._format.schema import ELEMENT_TYPES, LATER_TYPES, SHAPE, SHAPE_ENTRY, ElementType
from jaxguard.tosa._target import Level, Target

_VARIABLE_PROFILES = {"i8": "PRO-INT", "f16": "PRO-FP", "f32": "PRO-FP"}


class Provenance(StrEnum):
    RUN_TIME = auto()
    CONSTANT = auto()
    VARIABLE = auto()
    NOWHERE = auto()


@dataclasses.dataclass(eq=False)
class Operand:
    """All that a check may know of a value. Values that are alike share one, and its verdicts."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes | memoryview
    unranked: bool
    origin: Provenance
    target: Target

    @functools.cached_property
    def faults(self) -> list[GraphFinding]:
        """Their messages lack a subject: the value's name goes in front."""
        return self.form_faults + list(_data_faults(self) if self.is_sound else ())

    @functools.cached_property
    def form_faults(self) -> list[GraphFinding]:
        return list(_shape_faults(self) if self.dtype == SHAPE else _tensor_faults(self))

    @property
    def is_sound(self) -> bool:
        """Whether its type and shape can be reasoned from."""
        return not self.form_faults

    @functools.cached_property
    def numbers(self) -> NDArray[Any] | None:
        """The entries of a well-formed constant."""
        if self.origin is not Provenance.CONSTANT or self.faults:
            return None
        return decode(self.dtype, self.data, math.prod(self.shape))

    @functools.cached_property
    def extremes(self) -> tuple[int, ...]:
        """The lowest and the highest entry of a well-formed constant of integers."""
        if self.numbers is None or self.numbers.dtype.kind != "i":
            return ()
        return int(self.numbers.min()), int(self.numbers.max())

    def __str__(self) -> str:
        return f"{self.dtype}{dims(self.shape)}"


def dims(shape: Any) -> str:
    return f"[{','.join(map(str, shape[:32]))}{',...' * (len(shape) > 32)}]"


def decode(dtype: str, data: bytes | memoryview, count: int) -> NDArray[Any]:
    """The first `count` numbers in `data`.

    The checks only ask whether an i4, i48 or 8-bit float is zero, so those come as booleans.
    """
    element = _element(dtype)
    if dtype == "i4":
        pairs = np.frombuffer(data, "u1", (count + 1) // 2)
        return np.asarray(np.stack([pairs & 15, pairs >> 4], axis=1).ravel()[:count], bool)
    if element.storage is None:
        return np.asarray(np.frombuffer(data, "u1", 6 * count).reshape(count, 6).any(axis=1))
    numbers: NDArray[Any] = np.frombuffer(data, element.storage, count)
    if dtype == "bf16":
        return (numbers.astype(np.uint32) << 16).view(np.float32)
    return (numbers & 0x7F).astype(bool) if dtype.startswith("f8") else numbers


def stored_bytes(dtype: str, count: int) -> int:
    return (count * _element(dtype).bits + 7) // 8


def holds(data: bytes | memoryview, size: int) -> bool:
    """Arm's serializer pads data to a multiple of 8 bytes, and its generator an empty shape."""
    return len(data) in (size, max(size + -size % 8, 8))


def _element(dtype: str) -> ElementType:
    return SHAPE_ENTRY if dtype == SHAPE else ELEMENT_TYPES[dtype]


def _tensor_faults(tensor: Operand) -> Iterator[GraphFinding]:
    level, rank = tensor.target.level, None if tensor.unranked else len(tensor.shape)
    if tensor.dtype not in ELEMENT_TYPES:
        later = tensor.dtype.split()[-1] in LATER_TYPES.values() or "scaled" in tensor.dtype
        yield MismatchFinding(
            kind=Kind.UNSUPPORTED_TYPE_PROFILE,
            message=f"has type {tensor.dtype}, which "
            + ("belongs to a later version than TOSA 1.0" if later else "no tensor can have"),
            actual=tensor.dtype,
        )
    if rank is None or rank > level.max_rank:
        yield RankFinding(
            kind=Kind.INVALID_RANK,
            message=f"has {'no rank' if rank is None else f'rank {rank}'},"
            f" and level {level.name} allows ranks 0 to {level.max_rank}",
            rank=rank,
            minimum=0,
            maximum=level.max_rank,
        )
    elif min(tensor.shape, default=1) < 1:
        yield MismatchFinding(
            kind=Kind.INVALID_SHAPE,
            message=f"is {tensor}, but every size must be known and at least 1",
            actual=tensor.shape,
        )
    elif tensor.dtype in ELEMENT_TYPES:
        size = math.prod(tensor.shape) * stored_bytes(tensor.dtype, 1)
        if size > (limit := _largest(level)):
            yield LimitFinding(
                kind=Kind.TENSOR_SIZE_LIMIT,
                message=f"is {tensor}, {size:,} bytes, and level {level.name} allows {limit:,}",
                actual=size,
                limit=limit,
            )


def _shape_faults(shape: Operand) -> Iterator[GraphFinding]:
    level, length = shape.target.level, shape.shape[0]
    # The longest use is a padding, with two entries for each axis, or the scale of a RESIZE.
    if length > (limit := max(2 * level.max_rank, 4)):
        yield LimitFinding(
            kind=Kind.SHAPE_VALUE_LIMIT,
            message=f"has {length} entries, and level {level.name} has no use for over {limit}",
            actual=length,
            limit=limit,
        )


def _data_faults(value: Operand) -> Iterator[GraphFinding]:
    count = math.prod(value.shape)
    size, constant = stored_bytes(value.dtype, count), value.origin is Provenance.CONSTANT
    if value.origin is Provenance.VARIABLE:
        yield from _variable_faults(value)
    if not constant and (not value.data or value.origin is Provenance.NOWHERE):
        return
    kind = Kind.INVALID_CONSTANT_DATA if constant else Kind.INVALID_TENSOR_DATA
    if value.origin is Provenance.RUN_TIME:
        message = "carries data, but is neither a constant nor a variable"
        yield MismatchFinding(kind=kind, message=message, actual=len(value.data), expected=0)
    elif not holds(value.data, size):
        message = f"has {len(value.data):,} bytes of data, but {value} takes {size:,}"
        yield MismatchFinding(kind=kind, message=message, actual=len(value.data), expected=size)
    elif value.dtype == "bool" and (largest := int(decode("bool", value.data, count).max())) > 1:
        message = f"holds the byte {largest}, but a bool is 0 or 1"
        yield MismatchFinding(kind=kind, message=message, actual=largest)
    elif value.dtype == SHAPE:
        yield from _entry_faults(decode(SHAPE, value.data, count).tolist(), value.target.level)


def _entry_faults(entries: list[int], level: Level) -> Iterator[GraphFinding]:
    limit = _largest(level)
    for entry in [entry for entry in entries if not -limit - 1 <= entry <= limit][:1]:
        yield LimitFinding(
            kind=Kind.SHAPE_VALUE_LIMIT,
            message=f"holds {entry:,}, and level {level.name} allows {-limit - 1:,} to {limit:,}",
            actual=entry,
            limit=limit,
        )


def _variable_faults(variable: Operand) -> Iterator[GraphFinding]:
    if variable.dtype not in _VARIABLE_PROFILES:
        message = f"is a variable of {variable.dtype}, not of {', '.join(_VARIABLE_PROFILES)}"
        yield MismatchFinding(kind=Kind.INVALID_VARIABLE, message=message, actual=variable.dtype)
        return
    needs = frozenset({"EXT-VARIABLE", _VARIABLE_PROFILES[variable.dtype]})
    if lacking := variable.target.lacks(needs):
        yield MismatchFinding(
            kind=Kind.UNSUPPORTED_TYPE_PROFILE,
            message=f"is a variable of {variable.dtype}, which needs {' and '.join(lacking)}",
            actual=variable.dtype,
        )


def _largest(level: Level) -> int:
    return (1 << level.max_log2_size) - 1
