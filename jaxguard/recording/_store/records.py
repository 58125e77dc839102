"""What a run consists of. The recorder makes these records, and a trace file stores them.

msgspec validates a file against these annotations. A field with a default came after version 1.
Each watched function has a `track`, on which its steps are counted: the empty string for the
first that was watched, and for any other its name.
"""

import dataclasses
from enum import IntEnum, StrEnum, auto
from typing import Annotated, Final, Literal, NamedTuple, TypeAlias

import msgspec
import numpy as np

from jaxguard._core.findings import Source

FORMAT: Final = "jaxguard-trace"
VERSION = 2
LARGEST_STEP = 2**53
MOST_PROCESSES = 2**17

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_STEP)]


class _Record(msgspec.Struct, frozen=True, omit_defaults=True, tag=str.lower):
    """A line of a trace, whose `type` is the name of its class."""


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


class Header(_Record, frozen=True):
    """The settings of one process's recorder. The records after it belong to that process."""

    format: Literal["jaxguard-trace"]
    version: Annotated[int, msgspec.Meta(ge=1, le=VERSION)]
    process: Count
    processes: Annotated[int, msgspec.Meta(ge=0, le=MOST_PROCESSES)]
    values: bool
    may_vary: dict[str, tuple[int, ...]]
    ignore: tuple[str, ...]


class Step(_Record, frozen=True):
    """A call of a watched function that returned, or a turn of the training loop inside it."""

    step: Count
    track: str = ""


class Observation(_Record, frozen=True):
    """One sight of a tensor. `None` means not known."""

    step: Count
    id: str
    dtype: str
    device: Placement | None
    shape: tuple[int | None, ...]
    layout: tuple[int, ...] | None
    requires_grad: bool | None
    source: Source | None
    track: str = ""


@dataclasses.dataclass(frozen=True)
class Cause:
    """An attribute of an argument that differs from the nearest call that was compiled before."""

    path: str
    attribute: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"the {self.attribute} of {self.path} changed from {self.before} to {self.after}"


class Recompile(_Record, frozen=True):
    """A compilation after a function's first. `expected` if only axes that may vary changed."""

    step: Count
    function: str
    seconds: Annotated[float, msgspec.Meta(ge=0, le=LARGEST_STEP)]
    causes: tuple[Cause, ...]
    expected: bool
    source: Source | None
    track: str = ""


class Role(StrEnum):
    """What a measured tensor is. The last four describe a guard."""

    VALUE = auto()
    GRADIENT = auto()
    MISSING_GRADIENT = auto()
    UPDATE = auto()
    LOSS_SCALE = auto()
    SKIPPED = auto()
    APPLIED = auto()
    PENDING = auto()


class Column(NamedTuple):
    """A tensor that is measured at each step, or with a `part`, one layer or member of it."""

    id: str
    role: Role
    part: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        """
        >>> Column("hidden", Role.VALUE, (2, 0)).name
        'hidden[2][0]'
        """
        return self.id + "".join(f"[{index}]" for index in self.part)

    def __str__(self) -> str:
        if self.role in (Role.GRADIENT, Role.UPDATE):
            return f"the {self.role} of {self.name}"
        return self.name


class Makeup(StrEnum):
    """What a value is made of, in a step that differentiates."""

    FORWARD = auto()  # The differentiated function: a loss, an activation.
    BACKWARD = auto()  # Gradients too: their norm, say.
    NEITHER = auto()  # A learning rate, a counter, a reward.


class Columns(_Record, frozen=True):
    """The tensors that a compiled step measures. `Values` refer to them by `number`."""

    number: Count
    columns: tuple[Column, ...]
    track: str = ""
    lineages: tuple[tuple[str, Makeup], ...] = ()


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


_LARGEST = np.finfo(np.float32).max
EMPTY_ROWS = np.array([[_LARGEST, -_LARGEST] + [0] * (len(Statistic) - 2)], np.float32)
"""The one row of a tensor with no entries."""


class Values(_Record, frozen=True):
    """One step's statistics: little-endian float32, a row of `Statistic` for each column."""

    step: Count
    columns: Count
    data: bytes


class Explanation(_Record, frozen=True):
    """What the replay of a step that was not finite showed, or why there was none."""

    step: Count
    track: str
    notes: tuple[str, ...]
    operation: str | None = None
    source: Source | None = None
    help: str | None = None


Record: TypeAlias = Header | Step | Observation | Recompile | Columns | Values | Explanation
