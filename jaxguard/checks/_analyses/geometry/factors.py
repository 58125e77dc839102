"""What an axis is made of, once reshapes have merged and split it.

A position along an axis is a number in a mixed radix, and each `Factor` is one of its digits.
Flattening `(batch, time)` gives an axis of two factors. Splitting `time` into windows gives two
axes, each with one factor of the same `Dimension`.

| term | meaning |
| --- | --- |
| order | the factors of one axis, from the slowest to the fastest |
| layout | the order of each axis of a value |
| rows | examples, tokens or pixels: positions that a layer treats alike |
| features | positions that a layer's weights make or consume |
| to meet | to be taken position by position, as the axes of two terms of a sum are |
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from jaxguard._ir.nodes import Value


class Origin(Enum):
    """Where a dimension comes from, which tells whether the order of its positions matters."""

    DATA = auto()
    """An argument, or the steps of a scan."""
    LEARNED = auto()
    """A layer's weights, which can learn their outputs in any order."""
    RANDOM = auto()
    TABLE = auto()
    """A range or a constant."""
    JOINED = auto()
    """The arrays that were stacked or concatenated."""
    DERIVED = auto()
    """An operation that is not followed, such as a sort or a strided convolution."""
    SKEWED = auto()
    """Entries that were moved across axes on purpose, as relative attention does."""
    TORN = auto()
    """Several dimensions, which a reshape cut where none of them can be divided."""


@dataclasses.dataclass(eq=False)
class Dimension:
    """An axis as it first appeared: the `axis` of `source`.

    Dimensions that have met are known to be the same. They form the sets of a union-find.

    Attributes:
        parts: For a torn dimension, the factors that it was made of.
        is_slice: Whether it has only some of that axis's positions.
    """

    size: int
    origin: Origin
    source: Value
    axis: int
    parts: "Factors" = ()
    is_slice: bool = False
    _leader: "Dimension | None" = None
    _is_mapped_over: bool = False
    _is_projected: bool = False

    @property
    def identity(self) -> "Dimension":
        """The dimension that stands for all those that are known to be the same as this one."""
        leader = self
        while leader._leader:
            leader = leader._leader
        if leader is not self:
            self._leader = leader
        return leader

    @property
    def is_rows(self) -> bool:
        """Whether a layer treats each of its positions alike, as it does examples and tokens."""
        return self.identity._is_mapped_over

    @property
    def is_features(self) -> bool:
        """Whether layers only make it or consume it."""
        if self.origin is Origin.LEARNED:
            return True
        return self.identity._is_projected and not self.is_rows

    def note_mapped_over(self) -> None:
        if self.origin is not Origin.LEARNED:
            self.identity._is_mapped_over = True
        for part in dimensions(self.parts):
            part.note_mapped_over()

    def note_projected(self) -> None:
        self.identity._is_projected = True

    def note_learned(self) -> None:
        if self.origin is not Origin.TORN:
            self.origin = Origin.LEARNED
        for part in dimensions(self.parts):
            part.note_learned()

    def unite(self, other: "Dimension") -> None:
        ours, theirs = self.identity, other.identity
        if ours is not theirs:
            theirs._leader = ours
            ours._is_mapped_over |= theirs._is_mapped_over
            ours._is_projected |= theirs._is_projected


class Factor(NamedTuple):
    """The digit `position // stride % size` of a dimension. Without one, it counts copies."""

    dimension: Dimension | None
    size: int
    stride: int = 1

    @property
    def is_whole(self) -> bool:
        return self.dimension is not None and self.size == self.dimension.size

    @property
    def origin(self) -> Origin | None:
        return self.dimension.origin if self.dimension else None

    def is_akin(self, other: "Factor") -> bool:
        """Whether both are digits of dimensions that are known to be the same."""
        if self.dimension is None or other.dimension is None:
            return False
        return self.dimension.identity is other.dimension.identity

    def shared(self, other: "Factor") -> "Factor | None":
        """The digits that both have."""
        low = max(self.stride, other.stride)
        high = min(self.stride * self.size, other.stride * other.size)
        if low >= high or not self.is_akin(other):
            return None
        return Factor(self.dimension, math.ceil(high / low), low)


Factors: TypeAlias = tuple[Factor, ...]
"""From the slowest to the fastest."""


def whole(dimension: Dimension) -> Factor:
    return Factor(dimension, dimension.size)


def sizes_of(factors: Factors) -> tuple[int, ...]:
    return tuple(factor.size for factor in factors)


def dimensions(factors: Factors) -> list[Dimension]:
    return [factor.dimension for factor in factors if factor.dimension]


def origins(factors: Factors) -> list[Origin | None]:
    return [factor.origin for factor in factors]


def has_copies(factors: Factors) -> bool:
    return any(factor.dimension is None for factor in factors)


def placed(factors: Factors) -> Iterator[tuple[Factor, int]]:
    """Each factor, and how many positions of the axis one step of it is."""
    step = math.prod(sizes_of(factors))
    for factor in factors:
        step //= factor.size
        yield factor, step


def merged(factors: Sequence[Factor]) -> Factors:
    """The same factors, with neighbouring digits of one dimension joined again."""
    joined: list[Factor] = []
    for factor in factors:
        if joined and _continues(joined[-1], factor):
            factor = factor._replace(size=joined.pop().size * factor.size)
        joined.append(factor)
    if not any(map(_is_mended, joined)):
        return tuple(joined)
    # A torn dimension that is whole again gives back its parts, which may join their neighbours.
    mended: list[Factor] = []
    for factor in joined:
        if factor.dimension and _is_mended(factor):
            mended += factor.dimension.parts
        else:
            mended.append(factor)
    return merged(mended)


def _continues(slow: Factor, fast: Factor) -> bool:
    if slow.dimension is None and fast.dimension is None:
        return True
    return slow.is_akin(fast) and slow.stride == fast.stride * fast.size


def _is_mended(factor: Factor) -> bool:
    return factor.origin is Origin.TORN and factor.is_whole


def cut(factors: Factors, sizes: Sequence[int]) -> list[Factors] | None:
    """The factors of axes with these sizes, or `None` if a cut does not divide its factor."""
    left, axes = list(reversed(factors)), []
    for size in sizes:
        axis = []
        while size > 1:
            factor = left.pop()
            # The axis takes the slow digits of a larger factor, and leaves the rest for the next.
            if factor.size > size and factor.size % size == 0:
                rest = factor.size // size
                left.append(factor._replace(size=rest))
                factor = Factor(factor.dimension, size, factor.stride * rest)
            if size % factor.size:
                return None
            axis.append(factor if factor.dimension else Factor(None, factor.size))
            size //= factor.size
        axes.append(tuple(axis))
    return axes


def side_by_side(first: Factors, second: Factors) -> list[tuple[Factor, Factor]] | None:
    """The pairs of factors of two axes of one size, each cut wherever either has a border.

    `None` if the borders of one do not divide the factors of the other.
    """
    ends = {1}
    for factors in (first, second):
        ends.update(itertools.accumulate(sizes_of(factors), operator.mul))
    steps = list(itertools.pairwise(sorted(ends)))
    if any(end % start for start, end in steps):
        return None
    sizes = [end // start for start, end in steps]
    ours, theirs = cut(first, sizes) or [], cut(second, sizes) or []
    return [(one, other) for (one,), (other,) in zip(ours, theirs, strict=True)]


@dataclasses.dataclass(eq=False)
class Regrouping:
    """Factors that one operation laid out as axes with `sizes`.

    Attributes:
        around: The factors of all axes of the operand, these included.
        earlier: The regroupings that made the axes which it took.
        axes: The factors of each new axis, or `None` if it tore them.
    """

    value: Value
    factors: Factors
    sizes: tuple[int, ...]
    around: Factors
    earlier: tuple["Regrouping", ...]
    axes: list[Factors] | None

    @property
    def moves_a_border(self) -> bool:
        """Whether it both merges and splits, as a reshape from `(4, 6)` to `(8, 3)` does."""
        return len(self.factors) > 1 and len(self.sizes) > 1

    @property
    def imitates_a_transpose(self) -> bool:
        """Whether it pieces together an axis of a factor's size, as `(4, 6)` to `(6, 4)` does."""
        return self.moves_a_border and any(factor.size in self.sizes for factor in self.factors)


class Order(NamedTuple):
    """The factors of one axis, and the last regrouping that they went through."""

    factors: Factors
    made_by: Regrouping | None = None

    @property
    def is_pieced_together(self) -> bool:
        """Whether the axis comes from a regrouping that both merged and split."""
        return self.made_by is not None and self.made_by.moves_a_border


def factors_of(orders: Sequence[Order]) -> Factors:
    """The factors of all these axes, one axis after another."""
    return tuple(factor for order in orders for factor in order.factors)
