"""What a run consists of. The recorder makes these records, and a trace file stores them."""

import dataclasses
from collections.abc import Mapping
from enum import IntEnum, StrEnum, auto
from typing import NamedTuple, TypeAlias

from jaxguard._core.findings import Source

LARGEST_STEP = 2**53


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where an array lies, in a form in which equivalent shardings are equal.

    Attributes:
        splits: Each axis that is split, with its number of parts.
        devices: The devices in the order of the parts that they hold. A tracer does not know them.
    """

    splits: tuple[tuple[int, int], ...]
    devices: str | None

    def __str__(self) -> str:
        parts = ", ".join(f"axis {axis} in {count} parts" for axis, count in self.splits)
        return (parts or "whole") + (f" on {self.devices}" if self.devices else "")


class Header(NamedTuple):
    """The settings of one process's recorder. The records after it belong to that process."""

    process: int
    processes: int
    values: bool
    may_vary: Mapping[str, tuple[int, ...]]
    ignore: tuple[str, ...]


class Step(NamedTuple):
    """A call of a watched function that returned."""

    step: int


class Observation(NamedTuple):
    """One sight of a tensor. `None` means not known."""

    step: int
    id: str
    dtype: str
    device: Placement | None
    shape: tuple[int | None, ...]
    layout: tuple[int, ...] | None
    requires_grad: bool | None
    source: Source | None


@dataclasses.dataclass(frozen=True)
class Cause:
    """An attribute of an argument that differs from the nearest call that was compiled before."""

    path: str
    attribute: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"the {self.attribute} of {self.path} changed from {self.before} to {self.after}"


class Recompile(NamedTuple):
    """A compilation after a function's first. `expected` if only axes that may vary changed."""

    step: int
    function: str
    seconds: float
    causes: tuple[Cause, ...]
    expected: bool
    source: Source | None


class Role(StrEnum):
    """What a measured tensor is."""

    VALUE = auto()
    GRADIENT = auto()
    MISSING_GRADIENT = auto()
    LOSS_SCALE = auto()
    SKIPPED = auto()


class Column(NamedTuple):
    """A tensor that is measured at each step."""

    id: str
    role: Role


class Columns(NamedTuple):
    """The tensors that a compiled step measures. `Values` refer to them by `number`."""

    number: int
    columns: tuple[Column, ...]


class Statistic(IntEnum):
    """The numbers of one tensor at one step. The range and the norm cover its finite entries."""

    MIN = 0
    MAX = 1
    NORM = 2
    NONFINITE = 3
    NAN = 4
    ZERO = 5
    SATURATED = 6
    SIZE = 7


class Values(NamedTuple):
    """One step's statistics: little-endian float32, a row of `Statistic` for each column."""

    step: int
    columns: int
    data: bytes


Record: TypeAlias = Header | Step | Observation | Recompile | Columns | Values
