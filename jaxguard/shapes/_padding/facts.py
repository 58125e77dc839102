"""What is known of a value's padding: which axes have some, and what it holds."""

import dataclasses
import enum
from collections.abc import Iterable
from typing import Any, ClassVar, Literal, TypeAlias

from jaxguard._core.findings import Source
from jaxguard._core.markers import Tag
from jaxguard._core.meta import Extent, Size, UpperBound

_LOWEST_LOGIT = -1e3


@dataclasses.dataclass(frozen=True)
class Bounded(Tag):
    """`bounded` was called. `length` is `None` unless it is known while tracing."""

    axis: int
    length: int | None
    zero_padded: bool


@dataclasses.dataclass(frozen=True)
class Exact(Tag):
    """`require_exact` was called."""

    outlives_result: ClassVar[bool] = True
    path: str
    source: Source | None
    derivative_rule: str | None


class Fill(enum.IntEnum):
    """What the padding holds, if the code is right. Doubt always counts in the code's favour.

    Any array that varies along a padded axis could be its mask, so a product with one is `ZERO`
    and a sum with one is `LOW`. Where paths meet, the greater fill wins.
    """

    ZERO = enum.auto()
    """A sum may take it in."""
    LOW = enum.auto()
    """So negative that its exponential is zero."""
    CHOSEN = enum.auto()
    """Set by the code, to a value that we cannot judge."""
    RAW = enum.auto()
    """Never masked."""
    OVERWRITTEN = enum.auto()
    """Real entries may have taken the place of all of it."""
    GRADIENT = enum.auto()
    """Part of a backward pass, whose faults are those of its forward pass."""
    LOST = enum.auto()
    """It went through an operation that moves entries in an unknown way."""

    @property
    def is_judged(self) -> bool:
        """Whether uses of such padding are checked. The last three fills are only handed on."""
        return self <= Fill.RAW


@dataclasses.dataclass(frozen=True)
class Pad:
    """A padded axis.

    Attributes:
        fill: What the padding holds.
        size: The axis's size, or what that was before a reshape merged it with others.
        origin: The line that bounded it.
        length: The number of real entries, if it is known while tracing.
        is_mask: Whether the value only tells real entries from padding. Its mean is then the share
            of real ones, which people log.
        normalised_at: The line of a softmax that took the padding in. Its fault is only a common
            factor, which goes if the value is masked and normalised again.
        is_growing: Whether entries were written into it, so that a loop may fill it up.
    """

    fill: Fill
    size: Size
    origin: Source | None
    length: int | None = None
    is_mask: bool = False
    normalised_at: tuple[Source | None, ...] = ()
    is_growing: bool = False

    def holding(self, fill: Fill) -> "Pad":
        """The same axis with other contents, which are no mask and no cache."""
        return Pad(fill, self.size, self.origin, self.length, normalised_at=self.normalised_at)


AxisFact: TypeAlias = Pad | Literal["uniform", "varying"]
"""An axis without padding is `uniform` if the value is the same all along it."""


@dataclasses.dataclass(frozen=True)
class Total:
    """A sum over a padded axis. Whether that is a fault shows in what is done with it.

    Attributes:
        pad: The axis.
        bound: Its size.
        others: The sizes of the other summed axes.
        divided_at: Where it was divided by the bound, which a later factor may make good.
    """

    pad: Pad
    bound: Size
    others: tuple[Size, ...]
    divided_at: tuple[Source | None, ...] = ()

    @property
    def is_masked(self) -> bool:
        return self.pad.fill in (Fill.ZERO, Fill.CHOSEN)


@dataclasses.dataclass(frozen=True)
class PaddingFact:
    """What is known of one value of the program.

    Attributes:
        axes: What is known of each axis.
        constant: The number or symbolic size in all its entries, if there is one.
        total: Set if the value is a sum over a padded axis.
        logged_at: Where it became the log of a sum that took padding in.
    """

    axes: tuple[AxisFact, ...]
    constant: Any = None
    total: Total | None = None
    logged_at: tuple[Source | None, ...] = ()

    @property
    def pads(self) -> dict[int, Pad]:
        return {index: axis for index, axis in enumerate(self.axes) if isinstance(axis, Pad)}

    def extents(self, shape: Iterable[Size]) -> tuple[Extent, ...]:
        return tuple(map(_extent, self.axes, shape))


def plain_axes(aval: Any) -> tuple[AxisFact, ...]:
    """The axes of a value of which nothing is known."""
    return tuple("uniform" if size == 1 else "varying" for size in getattr(aval, "shape", ()))


def fill_of_constant(constant: Any) -> Fill:
    if not isinstance(constant, int | float):
        return Fill.CHOSEN
    if constant == 0:
        return Fill.ZERO
    if constant <= _LOWEST_LOGIT:
        return Fill.LOW
    return Fill.CHOSEN


def either(fills: Iterable[Fill]) -> Fill:
    """The fill of padding that may hold any of these."""
    distinct = set(fills)
    return distinct.pop() if len(distinct) == 1 else max(Fill.CHOSEN, *distinct)


def excused(axis: AxisFact) -> AxisFact:
    """The axis with its padding taken as masked, so that no later use is warned of."""
    if isinstance(axis, Pad) and axis.fill.is_judged:
        return axis.holding(Fill.CHOSEN)
    return axis


def merged(axes: Iterable[AxisFact]) -> AxisFact:
    """An axis whose entries come from any of these."""
    pads = [axis for axis in axes if isinstance(axis, Pad)]
    if not pads:
        return "varying"
    if len(pads) == 1:
        return pads[0]
    return pads[0].holding(either(pad.fill for pad in pads))


def join(first: PaddingFact, second: PaddingFact) -> PaddingFact:
    """What holds for a value that may be either."""

    def fill_of(axis: AxisFact, fact: PaddingFact) -> Fill:
        return axis.fill if isinstance(axis, Pad) else fill_of_constant(fact.constant)

    def join_axes(one: AxisFact, other: AxisFact) -> AxisFact:
        for axis in (one, other):
            if isinstance(axis, Pad):
                return axis.holding(either([fill_of(one, first), fill_of(other, second)]))
        return "varying" if "varying" in (one, other) else "uniform"

    return PaddingFact(
        tuple(map(join_axes, first.axes, second.axes)),
        first.constant if first.constant == second.constant else None,
        first.total if first.total == second.total else None,
    )


def _extent(axis: AxisFact, size: Size) -> Extent:
    if not isinstance(axis, Pad):
        return size
    return None if axis.fill is Fill.LOST else UpperBound(size)
