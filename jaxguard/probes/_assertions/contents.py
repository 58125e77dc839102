"""What a function computes on its way, and whether another one has computed the same numbers.

Two right programs lay their arrays out differently, cut them into shards or steps, and pad and mask
them in their own ways. So arrays are compared as bags of numbers, less zeros and masked entries.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxguard._ir.control import Scan, ShardMap
from jaxguard._ir.nodes import Scope, Value
from jaxguard.checks._analyses import ops
from jaxguard.probes._assertions.calls import TracedCall, widened_run
from jaxguard.probes._tapping import has_equation

MOST_ENTRIES = 2**26
_MASKED = 1e4
_MOST_TURNS_APART = 64
_MOST_AXES = 6
_LEAST_TO_SCALE = 4  # Any one number is a multiple of any other.
# How unlikely it must be that an array's numbers are among another's by chance.
_CHANCE = 1e-7


class TooLargeError(Exception):
    """The intermediate arrays have more than `MOST_ENTRIES` entries."""


def stacking(value: Value) -> list[Scope]:
    """The scans and shard_maps around it, each of which gives its recorded array an axis."""
    return [scope for scope in value.scope.chain if isinstance(scope.control, Scan | ShardMap)]


class Recording(NamedTuple):
    """Each float and mask that a call computes, and its results, in float32 where it has less."""

    call: TracedCall
    arrays: dict[Value, Any]
    results: list[Any]

    @classmethod
    def of(cls, call: TracedCall) -> "Recording":
        computed = (value for each in call.graph.operations for value in each.results)
        values = [x for x in computed if x.is_live and has_equation(x) and _is_compared(x)]
        if sum(ops.size(value.shape) * ops.repeats(value) for value in values) > MOST_ENTRIES:
            raise TooLargeError

        def run(inputs: Sequence[Any]) -> Any:
            lockstep = widened_run()
            for value in values:
                lockstep.tap(value)
            results = lockstep.start(call.body, inputs)
            kept = lockstep.kept
            return [kept.get(value) for value in values], [result for (result,) in results]

        # It runs once, and has a kernel for each operation: compiling is all that takes time.
        options = {"xla_backend_optimization_level": 0}
        arrays, results = jax.jit(run, compiler_options=options)(call.inputs)
        pairs = zip(values, arrays, strict=True)
        return cls(call, {value: np.asarray(x) for value, x in pairs if x is not None}, results)

    def everything(self) -> list[Any]:
        """With each turn's part of an array, since the other program may be unrolled."""
        found = []
        for value, array in self.arrays.items():
            found.append(array)
            if stacking(value) and len(array) <= _MOST_TURNS_APART:
                found += list(array)
        constants = filter(_is_compared, self.call.graph.values("constant"))
        return found + [np.asarray(x.data) for x in constants if ops.size(x.shape) > 1]


def _is_compared(value: Value) -> bool:
    return value.dtype is not None and (ops.is_float(value.dtype) or value.dtype == bool)


def variables_during(run: Callable[[], object]) -> list[Any]:
    """The NumPy arrays that the variables of some Python code hold as it runs."""
    seen: dict[int, Any] = {}
    room = MOST_ENTRIES

    def look(frame: FrameType, event: str, returned: Any) -> Any:
        nonlocal room
        if str(frame.f_globals.get("__name__")).partition(".")[0] in ("numpy", "jax", "jaxguard"):
            return None
        for value in (*frame.f_locals.values(), returned):
            if isinstance(value, np.ndarray | np.floating) and id(value) not in seen and room > 0:
                seen[id(value)] = value
                room -= value.size
        return look

    debugger = sys.gettrace()
    sys.settrace(look)
    try:
        run()
    finally:
        sys.settrace(debugger)
    return [np.asarray(array) for array in seen.values() if array.dtype.kind in "fb"]


class Bag:
    """An array, and the numbers in it that tell something."""

    def __init__(self, array: Any) -> None:
        self.array = np.squeeze(array)
        self.is_mask = self.array.dtype == bool

    @functools.cached_property
    def plain(self) -> Any:
        """With one number for all the ways of writing a masked score."""
        numbers = self.array.astype(np.result_type(self.array, np.float32))
        return np.where(numbers <= -0.9 * _MASKED, -np.inf, numbers)

    @functools.cached_property
    def numbers(self) -> Any:
        return np.sort(self.plain[np.isfinite(self.plain) & (self.plain != 0)])

    @functools.cached_property
    def distinct(self) -> Any:
        return np.unique(self.numbers)

    @functools.cached_property
    def typical(self) -> float:
        return float(np.mean(np.abs(self.numbers), dtype=np.float64)) if self.numbers.size else 0.0


class Reference:
    """All that the reference computes. Numbers agree within `tolerance` times their size."""

    def __init__(self, arrays: Iterable[Any], tolerance: float) -> None:
        self._bags = list(map(Bag, arrays))
        self._tolerance = tolerance
        self._numeric = [bag for bag in self._bags if not bag.is_mask and bag.numbers.size]
        self._ends = np.array([bag.numbers[[0, -1]] for bag in self._numeric]).reshape(-1, 2)

    def _slack(self, bag: Bag, numbers: Any) -> Any:
        return self._tolerance * (np.abs(numbers) + bag.typical)

    def has(self, bag: Bag) -> bool:
        """Whether its numbers are those of one of the reference's arrays, or a part of them."""
        if not bag.numbers.size:
            return not np.isnan(bag.plain).any()
        ends = bag.numbers[[0, -1]]
        low, high = ends + self._slack(bag, ends) * (1, -1)
        covering = np.flatnonzero((self._ends[:, 0] <= low) & (self._ends[:, 1] >= high))
        others = (self._numeric[place] for place in covering)
        return any(self._is_in(bag, other) for other in others)

    def factor(self, bag: Bag) -> float | None:
        """The number by which one of the reference's arrays must be multiplied to give this one."""
        if bag.is_mask or bag.distinct.size < _LEAST_TO_SCALE:
            return None
        for other in self._numeric:
            if other.numbers.size != bag.numbers.size:
                continue
            ratio = bag.typical / other.typical
            for factor in (ratio, -ratio):
                if self._has_the_numbers_of(bag, Bag(other.numbers * factor)):
                    return factor
        return None

    def _is_in(self, bag: Bag, other: Bag) -> bool:
        if self._has_the_numbers_of(bag, other):
            return True
        # The ends lie where numbers are sparse, so they rule most arrays out.
        for numbers in (bag.distinct[[0, -1]], bag.distinct):
            slack = self._slack(bag, numbers)
            if not _count_near(other, numbers, slack).all():
                return False
        if bag.distinct.size == other.distinct.size == 1:
            return True
        # How crowded the other's numbers are, further around each, gives the odds of a hit.
        odds = _count_near(other, bag.distinct, 1000 * slack) / 1000
        return bool(np.log(np.minimum(odds, 1)).sum() < np.log(_CHANCE))

    def _has_the_numbers_of(self, bag: Bag, other: Bag) -> bool:
        if bag.numbers.size != other.numbers.size:
            return False
        return bool((np.abs(bag.numbers - other.numbers) <= self._slack(bag, bag.numbers)).all())

    def equals(self, bag: Bag) -> bool | None:
        """Whether an array of the reference is this one, and none that looks like it differs.

        It is false if only a rival is there: one of its size, whose numbers lie elsewhere or are
        masked elsewhere. It is `None` if there is neither.
        """
        alike = [
            x for x in self._bags if (x.array.size, x.is_mask) == (bag.array.size, bag.is_mask)
        ]
        if bag.is_mask:
            return _equals_a_mask(bag, alike)
        if not bag.numbers.size:
            return None
        same = [x for x in alike if self._has_the_numbers_of(bag, x)]
        turned = [array for other in same for array in _transposes(other.plain, bag.array.shape)]
        if turned:
            return any(self._is_in_place(bag, array) for array in turned)
        if same:
            return True  # It is laid out in its own way.
        # A cache that is not full yet has zeros, so only masked entries make a rival.
        is_masked = np.isneginf(bag.plain).any()
        has_rival = is_masked and any(x.numbers.size and self._is_in(bag, x) for x in alike)
        return False if has_rival else None

    def _is_in_place(self, bag: Bag, other: Any) -> bool:
        ours, theirs = (np.nan_to_num(x, posinf=0, neginf=0) for x in (bag.plain, other))
        return bool((np.abs(ours - theirs) <= self._slack(bag, ours)).all())


def _equals_a_mask(bag: Bag, alike: Sequence[Bag]) -> bool | None:
    shaped = [other.array for other in alike if other.array.shape == bag.array.shape]
    if not shaped:
        return None
    # A mask may as well say what to drop as what to keep.
    return any((bag.array == other).all() or (bag.array != other).all() for other in shaped)


def _transposes(array: Any, shape: tuple[int, ...]) -> list[Any]:
    """Those that have this shape."""
    if sorted(array.shape) != sorted(shape) or array.ndim > _MOST_AXES:
        return []
    if array.shape == shape:  # To turn a square array is a fault too.
        return [array]
    turned = map(array.transpose, itertools.permutations(range(array.ndim)))
    return [each for each in turned if each.shape == shape]


def _count_near(bag: Bag, numbers: Any, slack: Any) -> Any:
    ends = (np.searchsorted(bag.distinct, numbers + side * slack) for side in (1, -1))
    return np.subtract(*ends)
