"""The ways in which an axis of an operand becomes an axis of a result.

An axis is an array's, by number, or a mesh's, by name. `None` stands for no axis, and behaves like
one of size 1: a `Shifted` link without a target picks one position. A mesh axis that no link names
is kept. An array's axis of size 1 may have no link.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import TypeAlias, TypeGuard

import numpy as np

from jaxguard._core.meta import Size

Axis: TypeAlias = Hashable


def is_array_axis(axis: Axis) -> TypeGuard[int]:
    return isinstance(axis, int | np.integer)  # `vmap` leaves NumPy's integers in parameters.


@dataclasses.dataclass(frozen=True)
class New:
    """No operand has this axis. The result is the same all along it, unless it `varies`."""

    target: Axis
    varies: bool = False


@dataclasses.dataclass(frozen=True)
class Regrouped:
    """Axes that are merged or split. On both sides the factors go from slowest to fastest."""

    operand: int
    sources: tuple[Axis, ...]
    targets: tuple[Axis, ...]


@dataclasses.dataclass(frozen=True)
class Move:
    """The base of the links from one axis to one axis."""

    operand: int
    source: Axis
    target: Axis

    def reads(self, position: int, size: int) -> Sequence[int]:
        """The positions of the source, which has `size`, that one of the target can read."""
        return range(size)


@dataclasses.dataclass(frozen=True)
class Kept(Move):
    """Each position reads the same position."""

    def reads(self, position: int, size: int) -> Sequence[int]:
        return [position]


@dataclasses.dataclass(frozen=True)
class Reduced(Move):
    """All positions are combined, and there is no target.

    The axes of one `group` go in step, as the two that a matmul contracts.
    """

    group: int = 0


@dataclasses.dataclass(frozen=True)
class Shifted(Move):
    """Position `i` reads `(start + i * step) / dilation`, if there is such a position.

    With `wraps` it goes round the source again and again, as `tile` does.
    """

    start: Size = 0
    step: int = 1
    dilation: int = 1
    wraps: bool = False

    def reads(self, position: int, size: int) -> Sequence[int]:
        place = self.start + position * self.step
        return _existing([place % size if self.wraps else place], self.dilation, size)


@dataclasses.dataclass(frozen=True)
class Windowed(Move):
    """Position `i` reads `(start + i * step + k * spacing) / dilation` for each `k` in `width`."""

    width: Size = 1
    start: Size = 0
    step: int = 1
    spacing: int = 1
    dilation: int = 1

    def reads(self, position: int, size: int) -> Sequence[int]:
        first = self.start + position * self.step
        return _existing([first + k * self.spacing for k in range(self.width)], self.dilation, size)


@dataclasses.dataclass(frozen=True)
class Prefixed(Move):
    """Each position reads itself and all before it, or with `reverse` all after it."""

    reverse: bool = False

    def reads(self, position: int, size: int) -> Sequence[int]:
        return range(position, size) if self.reverse else range(position + 1)


@dataclasses.dataclass(frozen=True)
class Indexed(Move):
    """The values of the operand `by` say which positions are read or written.

    If its last axis holds an index for each of several axes, `column` is this one's.
    """

    by: int = 1
    column: int | None = None


@dataclasses.dataclass(frozen=True)
class Mixed(Move):
    """Any position can read any other."""


Link: TypeAlias = New | Regrouped | Move


def _existing(places: Sequence[int], dilation: int, size: int) -> list[int]:
    whole = [place // dilation for place in places if place % dilation == 0]
    return [place for place in whole if 0 <= place < size]
