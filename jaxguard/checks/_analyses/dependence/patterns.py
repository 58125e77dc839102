"""What is known of a value's numbers: where a mask is open, and where attention weights are zero.

A pattern is an expression that gives numbers at the positions that it is asked for, so a mask is
never built whole. An activation stands in as one ordinary number, and what data decides is NaN.
`exp(where(mask, scores, -1e9) - max)` is then zero just where the real weights are. Equal
expressions are one object, so that all layers share the work.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from enum import Enum, auto

import numpy as np

from jaxguard._ir.counters import increment, literal
from jaxguard._ir.links import Axis
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses.dependence import arithmetic, moves
from jaxguard.checks._analyses.dependence.moves import (
    ENTRYWISE,
    Grid,
    Moves,
    Numbers,
    moved_operands,
)


class Nature(Enum):
    """What decides the numbers of a value."""

    FIXED = auto()
    """Constants and positions decide it."""
    MIXED = auto()
    """They decide a part of it."""
    ORDINARY = auto()
    """An activation: neither zero nor huge."""
    TRAINED = auto()
    """A parameter that the step trains."""
    FLOATS = auto()
    """Other floats that are passed in: data, frozen weights, or a mask."""
    DISCRETE = auto()
    """Integers or flags that data decides."""
    TOKENS = auto()
    """Integers that are taken to be ordinary tokens: positive, and no special one."""
    NOISE = auto()
    """Numbers that are drawn at random."""
    CHANCE = auto()
    """Flags that are drawn at random."""
    CHOICE = auto()
    """Flags that activations decide, as those of a ReLU."""


@dataclasses.dataclass(frozen=True, eq=False)
class Pattern:
    """How to get the numbers of a value.

    Attributes:
        axes: The axes along which the numbers may vary.
        mask_axes: Those of them along which constants or discrete data make them vary.
        is_plain: Whether the value is nowhere zero.
        value: One of the values that the pattern describes, unless its nature says all.
        operands: The patterns of that value's operands.
        number: The number that fills the value, if there is one.
    """

    nature: Nature
    axes: frozenset[Axis] = frozenset()
    mask_axes: frozenset[Axis] = frozenset()
    is_plain: bool = False
    value: Value | None = None
    operands: Sequence["Pattern"] = ()
    number: float | None = None

    @functools.cached_property
    def moves(self) -> Moves:
        assert self.value is not None
        return Moves(self.value)

    @functools.cached_property
    def float_axes(self) -> frozenset[Axis]:
        """The axes along which floats that are passed in make it vary."""
        if self.nature is Nature.FLOATS:
            return self.axes
        if self.nature is not Nature.MIXED or self.value is None:
            return frozenset()
        parts = [operand.float_axes for operand in self.operands]
        if self.value.op not in ENTRYWISE:
            return self.moves.carried_from(parts)
        return frozenset[Axis]().union(*parts)

    @functools.cached_property
    def has_flags(self) -> bool:
        """Whether flags shape it, as they do a mask and not a table of sines."""
        if self.value is None or self.value.dtype == bool:
            return bool(self.mask_axes)
        places = range(len(self.operands))
        if self.operands and self.value.op not in ENTRYWISE:
            places = moved_operands(self.value)  # type: ignore[assignment]
        return any(self.operands[place].has_flags for place in places)

    @property
    def is_masked(self) -> bool:
        """Whether it may be zero for some pairs of positions."""
        return not self.is_plain and len(self.mask_axes) > 1

    def numbers(self, at: Grid, stand_ins: Mapping[Nature, float]) -> Numbers:
        """Its numbers at these positions. A nature without a stand-in gives NaN."""
        value = self.value
        if self.number is not None:
            return np.asarray(self.number)
        if value is None:
            return np.asarray(stand_ins.get(self.nature, np.nan))
        at = {axis: positions for axis, positions in at.items() if axis in self.axes}
        if not self.operands:
            return _generated(value, at)

        def lookup(operand: int, positions: Grid) -> Numbers:
            return self.operands[operand].numbers(positions, stand_ins)

        if value.op in ENTRYWISE:
            return arithmetic.apply(value, [lookup(i, at) for i in range(len(self.operands))])
        if value.op == "cumsum":
            axis = value.params["axis"]
            size, step = value.shape[axis], -1 if value.params["reverse"] else 1
            terms = np.broadcast_to(lookup(0, {axis: np.arange(size)}), size)
            return np.asarray(terms[::step].cumsum()[::step][at.get(axis, 0)])
        # An entry that no operand gives is padding. Of a write, the last operand wins.
        result = lookup(1, {}) if value.op == "pad" else np.asarray(np.nan)
        try:
            for operand in moved_operands(value):
                positions, exists = self.moves.back(operand, at, lookup)
                result = np.where(exists, lookup(operand, positions), result)
        except moves.UnknownPositionsError:
            return np.asarray(np.nan)
        return result


ORDINARY = Pattern(Nature.ORDINARY, is_plain=True)
NOISE = Pattern(Nature.NOISE, is_plain=True)
CHANCE = Pattern(Nature.CHANCE, is_plain=True)
CHOICE = Pattern(Nature.CHOICE, is_plain=True)
ONES = Pattern(Nature.FIXED, is_plain=True, number=1.0)
ZEROS = Pattern(Nature.FIXED, number=0.0)

IRREGULAR = frozenset({Nature.ORDINARY, Nature.NOISE, Nature.CHANCE, Nature.CHOICE})
"""They vary from entry to entry in no order, so moving their entries changes nothing."""


def tokens(value: Value) -> Pattern:
    """The pattern of an argument that is taken to hold ordinary tokens."""
    return Pattern(Nature.TOKENS, own_axes(value))


def filled(number: float) -> Pattern:
    return Pattern(Nature.FIXED, is_plain=number != 0, number=float(number))


def discrete(axes: frozenset[Axis]) -> Pattern:
    """The pattern of which nothing is known."""
    return Pattern(Nature.DISCRETE, axes, axes)


def own_axes(value: Value) -> frozenset[Axis]:
    return frozenset(axis for axis, size in enumerate(value.shape) if size != 1)


def counter_of(carry: Value) -> tuple[float, float] | None:
    """The start and the stride of a carry that counts the turns of its loop."""
    step = increment(carry)
    if step is None or not carry.scope.trips:
        return None
    start, stride = literal(carry.inputs[0]), literal(step.term)
    return None if start is None or stride is None else (start, stride * step.sign)


def _generated(value: Value, at: Grid) -> Numbers:
    """The numbers of a constant, an iota, a device's index or a loop's counter."""
    if value.op == "constant":
        index = tuple(at.get(axis, 0) for axis in range(len(value.shape)))
        return np.asarray(np.asarray(value.data)[index], float)
    position = np.asarray(next(iter(at.values()), 0), float)
    if value.op == "carry" and (counter := counter_of(value)):
        start, stride = counter
        loop = value.scope
        if loop.eqn and loop.eqn.params.get("reverse"):
            position = (loop.trips or 0) - 1 - position
        return np.asarray(start + stride * position)
    return position
