"""Exact answers about sizes that depend on one name, from a few of its values.

Strides, windows and padding give sizes such as `max((h + 1)//2 - 2, 0)`. On the values of `h` that
leave one remainder by some period, such a size is a straight line, except at a few bends where a
`max` or a `min` changes sides. A comparison also changes only where its sides cross. So a few
periods around each bend and crossing stand for all values, however large the numbers are.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from jaxguard.shapes._sizes.conditions import Condition
from jaxguard.shapes._sizes.polynomials import DIVISIONS, Applied, Factor, Polynomial, applied

Values: TypeAlias = np.ndarray[Any, Any]
"""An array of Python's integers, which do not overflow."""

_LONGEST_PERIOD = 2**13
# `_FARTHEST` stands for infinity. A size that grows with its name passes `_UNBOUNDED` there, and no
# number that is written down comes near that.
_FARTHEST = 2**200
_UNBOUNDED = 2**100


@dataclasses.dataclass(frozen=True)
class _Course:
    """A size is a straight line on each remainder by `period`, between any two of its `bends`."""

    period: int = 1
    bends: frozenset[int] = frozenset({1, _FARTHEST})

    def samples(self) -> Values:
        """A row for each period near a bend, in rising order. The first has values below 1."""
        near = {bend // self.period + step for bend in self.bends for step in (-1, 0, 1)}
        rows = np.array(sorted(row for row in near if row >= 0), object)
        values: Values = np.add.outer(rows * self.period, np.arange(self.period).astype(object))
        return values


def _joint(courses: Iterable[_Course | None]) -> _Course | None:
    """A course that fits all these sizes at once, unless its period would be too long."""
    joint = _Course()
    for course in courses:
        if course is None:
            return None
        joint = _Course(math.lcm(joint.period, course.period), joint.bends | course.bends)
    return joint if joint.period <= _LONGEST_PERIOD else None


@functools.lru_cache(maxsize=4096)
def _course(size: Polynomial) -> _Course | None:
    """The size's course, unless it has several names, or multiplies or divides two sizes."""
    if len(size.names) > 1 or any(len(product) > 1 for product, _ in size.terms):
        return None
    return _joint(_factor_course(product[0]) for product, _ in size.terms if product)


def _factor_course(factor: Factor) -> _Course | None:
    if isinstance(factor, str):
        return _Course()
    left, right = factor.left, factor.right
    if factor.function not in DIVISIONS:
        return _joint([_course(left), _course(right), _sign_course(left - right)])
    dividend = _course(left)
    if dividend is None or not right.is_number or right.constant == 0:
        return None
    # After this many of its own periods, the dividend has grown by a multiple of the divisor.
    periods = abs(right.constant) // math.gcd(right.constant, (left - left.constant).content)
    return _Course(dividend.period * periods, dividend.bends)


@functools.lru_cache(maxsize=4096)
def _sign_course(size: Polynomial) -> _Course | None:
    """The size's course, with a bend wherever its sign changes."""
    course = _course(size)
    if course is None or size.is_number:
        return course
    points = course.samples()
    values = size.evaluate({size.names[0]: points})
    changes = np.sign(values[:-1]) != np.sign(values[1:])
    before, after = values[:-1][changes], values[1:][changes]
    start, end = points[:-1][changes], points[1:][changes]
    # Between two samples of one remainder the size is a straight line.
    crossings = start + (end - start) * before // (before - after)
    return _Course(course.period, course.bends | set(crossings))


def period_of_rest(size: Polynomial) -> int | None:
    """For a size that rises and falls like a remainder, the least step at which it is constant."""
    course = _course(size)
    if course is None or size.is_number:
        return None
    name = size.names[0]
    for step in (n for n in range(2, course.period + 1) if course.period % n == 0):
        multiples = Admitted(name, (Condition.of(Polynomial.of(name) % step, "==", 0),))
        bounds = multiples.bounds(size)
        if bounds and bounds[0] == bounds[1]:
            return step
    return None


def is_periodic(condition: Condition) -> bool:
    """Whether it is about one name, in a way that `Admitted` can follow."""
    return len(condition.names) == 1 and _sign_course(condition.difference) is not None


@dataclasses.dataclass(frozen=True)
class Admitted:
    """The values of one name, from 1 on, that meet some periodic conditions."""

    name: str
    conditions: tuple[Condition, ...] = ()

    def given(self, *conditions: Condition) -> "Admitted":
        return Admitted(self.name, (*self.conditions, *conditions))

    def values(self) -> Values | None:
        """Enough of them to stand for all, in rising order. `None` if that would take too many."""
        return _samples(self, _Course())

    def always(self, condition: Condition) -> bool | None:
        """Whether all of them meet the condition. `None` if that cannot be told."""
        values = _samples(self, _sign_course(condition.difference))
        return None if values is None else bool(np.all(condition.holds({self.name: values})))

    def bounds(self, size: Polynomial) -> tuple[float, float] | None:
        """The least and the greatest value of a size."""
        values = _samples(self, _course(size))
        if values is None or not len(values):
            return None
        sizes = size.evaluate({self.name: values})
        low, high = sizes.min(), sizes.max()
        return -math.inf if low < -_UNBOUNDED else low, math.inf if high > _UNBOUNDED else high

    def simplest(self, size: Polynomial) -> Polynomial:
        """The size as a number, as `a*((n + c)//d) + b`, or as that with a floor, if it is one.

        The form depends on its values alone. So two strided layers whose results agree get the very
        same size, and a deep network's sizes stay as short as its first layer's.
        """
        course = _course(size)
        values = _samples(self, course)
        if course is None or values is None or not len(values):
            return size
        sizes = size.evaluate({self.name: values})
        for guess in _simple_forms(self.name, values, sizes):
            if guess == size or self.always(Condition(guess, "==", size)):
                return guess
        return size

    def plain_forms(self, *conditions: Condition) -> list[Condition] | None:
        """Limits and a remainder that admit just as much of it as `conditions` do, if any do."""
        wanted = self.given(*conditions)
        values = wanted.values()
        if values is None or not len(values):
            return None
        for guess in descriptions(self.name, values):
            is_needed = all(map(wanted.always, guess))
            if is_needed and all(map(self.given(*guess).always, conditions)):
                return guess
        return None

    def eventual_forms(self, condition: Condition) -> list[Condition] | None:
        """A remainder and a lower limit that imply the condition, and refuse only a few more."""
        values = self.given(condition).values()
        if values is None or not len(far := values[values > _UNBOUNDED]):
            return None
        for remainder in _remainders(self.name, far):
            failing = self.given(remainder, condition.negated()).values()
            if failing is None or np.any(failing > _UNBOUNDED):
                continue
            if not len(failing):
                return [remainder]
            limit = Condition.of(self.name, ">", failing[-1])
            return self.plain_forms(remainder, limit)
        return None


@functools.lru_cache(maxsize=1024)
def _samples(admitted: Admitted, course: _Course | None) -> Values | None:
    """The admitted values that stand for all others, for a size with that course."""
    course = _joint([course, *(_sign_course(c.difference) for c in admitted.conditions)])
    if course is None:
        return None
    values = course.samples().ravel()
    values = values[values >= 1]
    for condition in admitted.conditions:
        values = values[np.broadcast_to(condition.holds({admitted.name: values}), values.shape)]
    return values


def _simple_forms(name: str, values: Values, sizes: Values) -> Iterator[Polynomial]:
    """Guesses at a short formula that gives `sizes` at `values`."""
    first = sizes[0]
    rising = sizes != first
    if not rising.any():
        yield Polynomial.of(first)
        return
    if staircase := _staircase(name, values, sizes):
        yield staircase
    if staircase := _staircase(name, values[rising], sizes[rising]):
        # It starts flat, and then rises or falls in steps.
        sign = 1 if sizes[-1] > first else -1
        yield applied("max", (staircase - first) * sign, 0) * sign + first


def _staircase(name: str, values: Values, sizes: Values) -> Polynomial | None:
    """An `a*((n + c)//d) + b` through these points, with `c` below `d` and as small as can be."""
    if sizes[-1] == sizes[0]:
        return None
    height = math.gcd(*(sizes - sizes[0])) * (1 if sizes[-1] > sizes[0] else -1)
    steps = (sizes - sizes[0]) // height
    estimate = round((values[-1] - values[0]) / steps[-1])
    if estimate > _UNBOUNDED:  # It levels off.
        return None
    # Between limits there are few steps, and the two outer ones may be cut short.
    step_starts = values[1:][steps[1:] != steps[:-1]]
    inner_width = map(int, np.diff(step_starts[:2]))
    for width in (estimate, *inner_width):
        # `(values + shift)//width` gives `steps` for each shift from `lowest` to `highest`.
        shifts = width * steps - values
        lowest, highest = shifts.max(), shifts.min() + width - 1
        if lowest > highest:
            continue
        multiple_of_width = highest - highest % width
        shift = max(lowest, multiple_of_width)
        whole, rest = divmod(shift, width)
        stairs: Polynomial = (Polynomial.of(name) + rest) // width + whole
        return stairs * height + int(sizes[0])
    return None


def descriptions(name: str, values: Values) -> Iterator[list[Condition]]:
    """Guesses at conditions that admit just these rising values, the plainest first."""
    lowest, highest = values[0], values[-1]
    if lowest == highest:
        yield [Condition.of(name, "==", lowest)]
    limits = [Condition.of(name, ">=", lowest)]
    if highest < _UNBOUNDED:
        limits.append(Condition.of(name, "<=", highest))
    for remainder in ([], *([each] for each in _remainders(name, values))):
        for count in range(len(limits) + 1):
            for chosen in itertools.combinations(limits, count):
                yield [*remainder, *chosen]


def _remainders(name: str, values: Values) -> Iterator[Condition]:
    """Guesses at a condition on a remainder that these rising values meet."""
    size, step = Polynomial.of(name), math.gcd(*(values - values[0]))
    if step > 1:
        yield Condition.of(size % step, "==", values[0] % step)
    if step != 1:
        return
    # They may come in runs, one in each period, as after a first layer that rounds.
    run_starts = values[1:][np.diff(values) > 1]
    if len(run_starts) < 2:
        return
    period = run_starts[-1] - run_starts[-2]
    if period <= _LONGEST_PERIOD:
        shift = -run_starts[-1] % period
        yield Condition.of((size + shift) % period, "<=", ((values + shift) % period).max())


def is_remainder(condition: Condition) -> bool:
    """Whether it reads `a % b == c`."""
    factor = condition.left.lone_factor
    is_mod = isinstance(factor, Applied) and factor.function == "mod"
    return is_mod and condition.relation == "==" and condition.right.is_number
